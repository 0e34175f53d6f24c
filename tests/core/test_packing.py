import numpy as np
import pytest

import jqnn
from jqnn.core.packing import pack, packed_nbytes, unpack


def test_the_layout_is_lowest_bit_first():
    assert pack(np.array([1, -2, 7], np.int8), 4).tolist() == [0xE1, 0x07]
    assert pack(np.array([5, 0, 7], np.uint8), 3).tolist() == [0b11_000_101, 0b1]


@pytest.mark.parametrize("dtype", [np.dtype("int8"), np.dtype("uint8")])
@pytest.mark.parametrize("width", range(2, 8))
def test_every_code_comes_back(dtype, width):
    first = -(2 ** (width - 1)) * (dtype == np.int8)
    codes = np.resize(np.arange(first, first + 2**width), (3, 43)).astype(dtype)
    np.testing.assert_array_equal(unpack(pack(codes, width), width, (3, 43), dtype), codes)
    with pytest.raises(ValueError, match="are not 172 codes"):
        unpack(pack(codes, width), width, (4, 43), dtype)


def test_codes_beyond_their_bits_are_not_packed():
    narrow, wide = (jqnn.QTensor([0, 0, 0, last], jqnn.QParams(1.0, bits=4)) for last in (7, 8))
    assert (packed_nbytes(narrow), packed_nbytes(wide)) == (narrow.nbytes - 2, wide.nbytes)
