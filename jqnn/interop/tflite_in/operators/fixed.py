"""Fixed-point steps of kernels that the graph has no op for. A saved model can hold them all."""

import math
from typing import SupportsFloat

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.numerics.fixed_point import (
    Multiplier,
    exp_of_negative,
    multiply,
    one_over_one_plus,
    shift_left,
    shift_right,
    two_over_one_plus,
)

_LARGEST = 2**31 - 1


def multiplier(*factors: SupportsFloat, over: SupportsFloat = 1) -> Multiplier:
    real = math.prod(map(float, factors)) / float(over)
    return Multiplier(*map(jnp.int32, Multiplier.nearest(real)))


def bit_length(x: Array) -> Array:
    """Of int32 values that are not negative."""
    length = jnp.zeros_like(x)
    for width in (16, 8, 4, 2, 1):
        length += jnp.where(x >> length + width > 0, np.int32(width), np.int32(0))
    return length + (x > 0).astype(jnp.int32)


def reciprocal(x: Array) -> Multiplier:
    """1 / x, for positive x."""
    length = bit_length(x)
    return Multiplier(one_over_one_plus(x << 32 - length & _LARGEST), 1 - length)


def inverse_sqrt(x: Array) -> Multiplier:
    """1 / sqrt(x) by five of Newton's steps in Q3, once pairs of bits bring x to 28 or 29 bits."""
    pairs = 29 - bit_length(x) >> 1
    normal = x << 2 * jnp.maximum(pairs, 0) >> 2 * jnp.maximum(-pairs, 0)
    half, estimate = shift_right(normal >> 1, 1), jnp.full_like(x, 1 << 28)
    for _ in range(5):
        cube = shift_left(multiply(multiply(estimate, estimate), estimate), 6)
        estimate = shift_left(multiply(estimate, jnp.int32(3 << 27)) - multiply(half, cube), 3)
    mantissa = multiply(estimate, jnp.int32(round(2**30.5))) << jnp.maximum(pairs - 11, 0)
    return Multiplier(jnp.where(x > 1, mantissa, _LARGEST), jnp.minimum(pairs - 11, 0))


def logistic(x: Array) -> Array:
    """In Q0, of Q3, for int16 values."""
    y = one_over_one_plus(exp_of_negative(-abs(x), 3, bits=16), bits=16)
    return jnp.where(x == 0, 2**14, jnp.where(x > 0, y, 2**15 - 1 - y))


def tanh(x: Array, integer_bits: int) -> Array:
    """In Q0, for int16 values."""
    power = exp_of_negative(-abs(x), integer_bits + 1, bits=16)
    y = shift_left(two_over_one_plus(power, bits=16) - 2**13, 2, bits=16)
    return jnp.where(x == 0, 0, jnp.where(x > 0, y, -y))


def logarithm(x: Array) -> Array:
    """log(x) in Q5, for x >= 1 in Q12.

    x is split into r * 2**n, with n an odd number of quarters and r near 2**-0.25, where a ratio
    of polynomials is accurate.
    """
    centre, root = jnp.int32(round(2**30.75)), jnp.int32(round(2**30.5))
    length, lower = bit_length(x), bit_length(multiply(x, root))
    r = jnp.minimum(shift_left(multiply(x << 31 - length, root), 1), shift_left(x, 31 - lower))
    n = jnp.maximum(4 * length - 79, 4 * lower - 77) << 23  # Q6
    mean, q = (r >> 1) + (centre >> 1) + ((r | centre) & 1), 2 * (r - centre)
    square = multiply(q, q)
    above = multiply(q, r) + multiply(multiply(q, square), jnp.int32(117049297))
    below = multiply(mean, 1057819769 + q + multiply(square, jnp.int32(127690142)))
    inverse = one_over_one_plus(below + multiply(q, jnp.int32(638450708)))
    whole = multiply(n, jnp.int32(round(math.log(2) * 2**31)))
    return shift_left(whole + multiply(shift_right(above, 6), inverse), 1)
