"""Products with 16-bit codes, whose sums pass int32."""

import numpy as np
import pytest

from jqnn import QParams, QTensor, ops
from tests import reference


def tensor(rng, dtype, shape, **layout):
    info, sizes = np.iinfo(dtype), layout.pop("sizes", ())
    codes = rng.integers(info.min, info.max, shape, endpoint=True).astype(dtype)
    zero = rng.choice([info.min, info.max, info.max // 3], sizes)
    return (
        QTensor(codes, QParams(np.ones(sizes), zero, dtype, **layout)),
        codes.astype(np.int64),
        zero,
    )


@pytest.mark.parametrize(
    ("inputs", "weights", "depth"),
    [("int16", "int8", 70), ("uint16", "int16", 9000), ("uint8", "uint16", 70)],
)
def test_sums_are_exact(inputs, weights, depth, rng):
    x, x_codes, x_zero = tensor(rng, inputs, (5, depth), sizes=5, axis=0)
    w, w_codes, w_zero = tensor(rng, weights, (depth, 6), sizes=6, axis=1)
    expected = (x_codes - x_zero[:, None]) @ (w_codes - w_zero)
    np.testing.assert_allclose(ops.linear(x, w), expected, rtol=2.0**-22)


@pytest.mark.sampled(quick=1, thorough=3)
@pytest.mark.parametrize("weights", ["int8", "uint16", "uint8", "int16"])
@pytest.mark.parametrize("inputs", ["uint16", "int16"])
def test_one_row_is_exact_up_to_the_largest_sums(inputs, weights, rng):
    for is_extreme in (False, True):
        x, x_codes, x_zero = tensor(rng, inputs, (1, 8192))
        w, w_codes, w_zero = tensor(rng, weights, (8192, 6), sizes=6, axis=1)
        if is_extreme:
            x_codes[:], w_codes[:] = np.iinfo(inputs).min, np.iinfo(weights).max
            x_zero = np.iinfo(inputs).max
            x = QTensor(x_codes.astype(inputs), QParams(1.0, x_zero, inputs))
            w = QTensor(w_codes.astype(weights), w.qparams)
        expected = (x_codes - x_zero) @ (w_codes - w_zero)
        np.testing.assert_allclose(ops.linear(x, w), expected, rtol=2.0**-22)


@pytest.mark.thorough
def test_large_terms_that_cancel_leave_the_last_unit():
    x = QTensor(np.int16([[32767] * 5000 + [-32767] * 5000 + [1]]), QParams(1.0, dtype="int16"))
    w = QTensor(np.int16([[32767]] * 10_000 + [[-3]]), QParams(1.0, dtype="int16"))
    assert ops.linear(x, w).item() == -3


def test_blocks_with_a_short_last_one(rng):
    x, x_codes, x_zero = tensor(rng, "int16", (3, 20))
    w, w_codes, w_zero = tensor(rng, "int8", (20, 4), sizes=(3, 4), axis=0, block_size=8)
    expected = (x_codes - x_zero) @ (w_codes - np.repeat(w_zero, 8, 0)[:20])
    np.testing.assert_allclose(ops.linear(x, w), expected, atol=8)


def test_a_convolution_pads_with_the_zero_point(rng):
    x, x_codes, x_zero = tensor(rng, "int16", (2, 7, 3))
    w, w_codes, w_zero = tensor(rng, "int8", (3, 3, 4))
    steps = np.pad(x_codes - x_zero, ((0, 0), (1, 1), (0, 0)))
    expected = sum(steps[:, tap : tap + 7] @ (w_codes - w_zero)[tap] for tap in range(3))
    np.testing.assert_allclose(ops.conv(x, w, padding="SAME"), expected, rtol=2.0**-22)


@pytest.mark.sampled(quick=1, thorough=2)
@pytest.mark.parametrize(
    ("inputs", "weights"), [("uint16", "int16"), ("int8", "uint16"), ("int16", "int8")]
)
def test_a_depthwise_convolution_is_exact(inputs, weights, rng):
    x, x_codes, x_zero = tensor(rng, inputs, (2, 9, 8, 3))
    w, w_codes, w_zero = tensor(rng, weights, (8, 8, 1, 6), sizes=6, axis=3)
    padded = np.pad(x_codes - x_zero, ((0, 0), (1, 1), (1, 1), (0, 0)))
    expected = reference.conv(padded, w_codes - w_zero, (2, 1), None, (1, 1), 3)
    found = ops.conv(x, w, strides=(2, 1), padding=1, groups=3)
    np.testing.assert_allclose(found, expected, rtol=2.0**-22)
