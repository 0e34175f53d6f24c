"""The 32-bit words against Python's own integers and floats."""

import math

import jax
import numpy as np

from jqnn.numerics import fixed_point, wide


def away(x):
    return math.copysign(math.floor(abs(x) + 0.5), x)


def test_multipliers_round_twice(rng, both_widths):
    a, b, c = np.float32(10 ** rng.uniform(-2, 1, (3, 2000)))
    sums = rng.integers(-(2**15), 2**15, 2000, dtype=np.int32)
    found = jax.jit(lambda a, b, c, x: fixed_point.Multiplier.of(a, b, c)(x))(a, b, c, sums)
    expected = []
    for real, x in zip(np.float64(a) * b / c, sums.tolist(), strict=True):
        fraction, shift = math.frexp(real)
        high = (x << max(shift, 0)) * int(away(fraction * 2**31)) + 2**30 >> 31
        expected.append(away(high / 2 ** max(-shift, 0)))
    np.testing.assert_array_equal(found, expected)


def test_a_float64_product_without_float64(rng):
    # Short decimals put many products within an ulp of a tie.
    a, b, c = np.float32(rng.integers(1, 13, (3, 4000)) / 10)
    sums = rng.integers(-(2**15), 2**15, 4000, dtype=np.int32)
    found = jax.jit(lambda a, b, c, x: wide.times(x, wide.quotient(a, b, c)))(a, b, c, sums)
    np.testing.assert_array_equal(found, list(map(away, sums * (np.float64(a) * b / c))))
