"""8-bit codes that use fewer `bits`, packed as a file holds them."""

import math
from typing import Any

import numpy as np

from jqnn.core.formats import code_range
from jqnn.core.qtensor import QTensor

_BYTES = (np.dtype("int8"), np.dtype("uint8"))


def packed_width(content: Any) -> int | None:
    """The bits that each code needs, if `content` is a `QTensor` that packing makes smaller."""
    if not isinstance(content, QTensor) or content.dtype not in _BYTES or content.size == 0:
        return None
    width = int(np.max(np.asarray(content.qparams.bits)))
    if width == 8:
        return None
    (low, high), codes = code_range(content.dtype, width, narrow=False), np.asarray(content.values)
    return width if low <= codes.min() and codes.max() <= high else None


def packed_nbytes(content: Any) -> int:
    """`content.nbytes`, with codes counted at their packed width."""
    width = packed_width(content)
    return content.nbytes - (0 if width is None else content.size - _bytes(content.size, width))


def pack(codes: np.ndarray, width: int) -> np.ndarray:
    """The low `width` bits of each code, lowest bit first, as bytes."""
    bits = np.unpackbits(codes.reshape(-1, 1).view(np.uint8), 1, width, "little")
    return np.packbits(bits, bitorder="little")


def unpack(packed: np.ndarray, width: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    count = math.prod(shape)
    if not 0 < width < 8 or packed.dtype != np.uint8 or packed.shape != (_bytes(count, width),):
        raise ValueError(f"{packed.size} bytes are not {count} codes of {width} bits")
    bits = np.unpackbits(packed, count=count * width, bitorder="little").reshape(count, width)
    codes = np.packbits(bits, 1, "little") << (8 - width)
    return (codes.view(dtype) >> (8 - width)).reshape(shape)  # the shift restores the sign


def _bytes(count: int, width: int) -> int:
    return -(-count * width // 8)
