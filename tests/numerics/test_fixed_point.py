"""The 32-bit words against Python's own integers and floats."""

import functools
import itertools
import math

import jax
import numpy as np
import pytest

from jqnn import QParams, QTensor, ops
from jqnn.core.qparams import grid
from jqnn.numerics import fixed_point, wide
from jqnn.numerics.litert import ShortRescale
from jqnn.ops.functions import OutputStage
from jqnn.ops.products import epilogue
from tests.reference import random_codes, steps


def away(x):
    return math.copysign(math.floor(abs(x) + 0.5), x)


def twice_rounded(x, real):
    fraction, shift = math.frexp(real)
    if shift < -31:
        return 0
    high = (x << max(shift, 0)) * int(away(fraction * 2**31)) + 2**30 >> 31
    return int(away(high / 2 ** max(-shift, 0)))


def test_multipliers_round_twice(rng, both_widths):
    a, b, c = np.float32(10 ** rng.uniform(-2, 1, (3, 2000)))
    sums = rng.integers(-(2**15), 2**15, 2000, dtype=np.int32)
    found = jax.jit(lambda a, b, c, x: fixed_point.Multiplier.of(a, b, c)(x))(a, b, c, sums)
    expected = list(map(twice_rounded, sums.tolist(), np.float64(a) * b / c))
    np.testing.assert_array_equal(found, expected)


def test_a_float64_product_without_float64(rng):
    # Short decimals put many products within an ulp of a tie.
    a, b, c = np.float32(rng.integers(1, 13, (3, 4000)) / 10)
    sums = rng.integers(-(2**15), 2**15, 4000, dtype=np.int32)
    found = jax.jit(lambda a, b, c, x: wide.times(x, wide.quotient(a, b, c)))(a, b, c, sums)
    np.testing.assert_array_equal(found, list(map(away, sums * (np.float64(a) * b / c))))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32])
@pytest.mark.parametrize("form", [wide.high_word, wide.high_word_by_halves])
def test_the_high_word_of_a_product(rng, form, dtype):
    info = np.iinfo(dtype)
    a, b = rng.integers(info.min, info.max, (2, 500), dtype, endpoint=True)
    a[:16], b[:16] = np.array(list(itertools.product([info.min, info.max, 0, 1], repeat=2))).T
    expected = [x * y >> 32 for x, y in zip(a.tolist(), b.tolist(), strict=True)]
    assert jax.jit(form)(a, b).tolist() == expected


def test_long_division_mends_each_guess(rng):
    divisors = (2 ** rng.uniform(0, 24, 3000)).astype(np.uint32).tolist() + [2**24, 2**24 - 1] * 50
    # Beside a multiple of the divisor, floats cannot tell on which side a number lies.
    numbers = [
        int(rng.integers(1, 2**32 - 1)) * each + int(rng.integers(-1, 2)) for each in divisors
    ]
    words = np.uint32([divmod(number, 2**32) for number in numbers]).T
    (high, low), rest = jax.jit(wide.long_divide, static_argnums=2)(
        tuple(words), np.uint32(divisors), 1
    )
    found = zip(high.tolist(), low.tolist(), rest.tolist(), strict=True)
    expected = [divmod(n << 16, d) for n, d in zip(numbers, divisors, strict=True)]
    assert [(top << 32 | bottom, own) for top, bottom, own in found] == expected


def test_the_host_finds_the_same_multipliers(rng):
    a, b, c = np.float32(2 ** rng.uniform(-20, 8, (3, 4000)))
    a[:2], b[:2], c[:2] = 1 - 2.0**-20, 1 + 2.0**-20, (1, 2.0**32)  # the mantissa carries
    found = fixed_point.Multiplier.nearest(np.float64(a) * b / c)
    np.testing.assert_array_equal(found, jax.jit(fixed_point.Multiplier.of)(a, b, c))


def test_a_short_multiplier_rounds_twice_at_every_shift(rng, both_widths):
    shifts = np.repeat(np.arange(-33, 33), 200)
    # Mantissas of few bits put many products on the ties of both roundings.
    fractions = np.where(rng.random(shifts.size) < 0.5, rng.integers(4, 8, shifts.size) / 8, 0)
    reals = np.ldexp(np.where(fractions, fractions, rng.uniform(0.5, 1, shifts.size)), shifts)
    near = np.round((rng.integers(-300, 300, shifts.size) + 0.5) / reals)
    x = np.clip(near + rng.integers(-3, 4, shifts.size), 1 - 2**29, 2**29 - 1).astype(np.int32)
    factor = fixed_point.Multiplier.nearest(reals)
    found = jax.jit(lambda m, x: fixed_point.ShortMultiplier.of(m, clamps=True)(x))(factor, x)
    expected = np.array(list(map(twice_rounded, x.tolist(), reals)), float)
    np.testing.assert_array_equal(*(np.clip(y, -(2**26), 2**26) for y in (found, expected)))


LAYERS = {  # the logarithms of the multipliers and of the biases, and whether the short form serves
    "usual": ((-12, -1), (0, 12), True),
    "above 1": ((-3, 3), (0, 4), True),
    "nearly dead": ((-22, -13), (18, 27), True),
    "dead": ((-33, -28), (29, 30.9), True),
    "too long": ((-23, -22), (29, 30), False),
}


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("kind", LAYERS)
def test_a_convolution_rounds_twice_whatever_its_sums(rng, kind, activation):
    (multipliers, biases, is_short), count = LAYERS[kind], 64
    x = QTensor(random_codes(rng, (1, 40, 40, 4)), QParams(1.0, 5))
    scales = np.float32(2 ** rng.uniform(*multipliers, count))
    scales[::2] = 2 ** np.round(np.log2(scales[::2]))
    most = 127 if kind in ("usual", "nearly dead", "too long") else 1
    w = QTensor(rng.integers(-most, most + 1, (1, 1, 4, count)), QParams(scales, axis=-1))
    codes = (2 ** rng.uniform(*biases, count)).astype(int) * rng.choice([-1, 1], count)
    if most > 1:  # the sums then lie on both sides of a tie
        codes = ((np.floor(codes * scales) + 0.5) / scales).astype(int)
    bias, out = QTensor(codes, QParams(scales, 0, "int32", axis=0)), QParams(1.0, -3)

    sums = (steps(x).reshape(-1, 4) @ steps(w)[0, 0] + codes).astype(int).tolist()
    rounded = np.array([list(map(twice_rounded, row, scales.tolist())) for row in sums])
    expected = np.clip(rounded - 3, -3 if activation else -128, 127)
    run = functools.partial(ops.conv, activation=activation, numerics="litert")
    for form in (run, jax.jit(run)):
        found = form(x, w, bias, out_qparams=out).values
        np.testing.assert_array_equal(found.reshape(-1, count), expected)
    stage = OutputStage.of(activation, out, "litert")
    prepared = epilogue.prepare(grid(x.qparams, ()), w, bias, grid(out, ()), stage)
    assert isinstance(prepared.rescale, ShortRescale) == is_short
