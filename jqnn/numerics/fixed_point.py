"""Fixed-point arithmetic in int32, as a microcontroller does it.

Qn means n integer bits: the int32 stands for itself over 2**(31 - n). With `bits=16`, it holds
an int16 that stands for itself over 2**(15 - n).
"""

import functools
import math
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.numerics import wide
from jqnn.numerics.host import is_traced

_LARGEST = 2**31 - 1
SHORT = 2**29


class Multiplier(NamedTuple):
    """mantissa / 2**31 * 2**shift."""

    mantissa: Array
    shift: Array

    @classmethod
    def of(cls, a: Any, b: Any = 1, over: Any = 1) -> Self:
        """The multiplier nearest to `a * b / over`, as float64 computes that."""
        if not is_traced((a, b, over)):
            a, b, over = (np.asarray(x).astype(np.float32).astype(np.float64) for x in (a, b, over))
            return cls.nearest(a * b / over)
        high, low, exponent = wide.quotient(jnp.abs(a), b, over)
        mantissa = high + (low >> 31)
        carry = mantissa >> 31
        mantissa, shift = wide.signed(mantissa >> carry), exponent + wide.signed(carry)
        is_tiny = shift < -31
        mantissa = jnp.where(is_tiny, 0, jnp.where(jnp.less(a, 0), -mantissa, mantissa))
        return cls(mantissa, jnp.where(is_tiny, 0, shift))

    @classmethod
    def nearest(cls, real: Any) -> Self:
        """The same for float64 values on the host."""
        fraction, shift = np.frexp(real)
        mantissa = np.floor(abs(fraction) * 2**31 + 0.5).astype(np.int64)
        carry = mantissa >> 31
        mantissa, shift = np.sign(fraction) * (mantissa >> carry), shift + carry
        return cls(*(np.where(shift < -31, 0, x).astype(np.int32) for x in (mantissa, shift)))

    def __call__(self, x: Array) -> Array:
        """`x` times the multiplier, rounded twice: after the product, and after the shift."""
        scaled = multiply(shift_left(x, jnp.clip(self.shift, 0, 30)), self.mantissa)
        return shift_right(scaled, jnp.maximum(-self.shift, 0))


class ShortMultiplier(NamedTuple):
    """A `Multiplier` in half the steps, for an `x` that is below 2**29 after any left shift.

    The high word of 4x * mantissa has the one extra bit that the first rounding reads. So both
    roundings add their halves at once, and share a shift.
    """

    mantissa: Array
    left: Array | None  # None if it is known to be 0
    halves: Array
    away: Array | None  # takes a negative tie away from zero. None if negative results are clamped.
    right: Array
    limit: Array | None = None  # clamps `x`, so that a result past 2**27 stays past it

    @classmethod
    def of(cls, factor: Multiplier, *, clamps: bool = False, most_right: int = 30) -> Self:
        """A right shift of 30 leaves nothing of such an `x`, and a longer one would overflow."""
        left, right = factor.shift.clip(0, 28), (-factor.shift).clip(0, most_right)
        limit = (SHORT - 1) >> left if clamps else None
        return cls(factor.mantissa, left, 1 << right | 1, -2 * right.clip(0, 1), right + 1, limit)

    def __call__(self, x: Array) -> Array:
        x = x if self.limit is None else jnp.clip(x, -self.limit, self.limit)
        doubled = wide.high_word(x << (2 if self.left is None else self.left + 2), self.mantissa)
        halves = self.halves if self.away is None else self.halves + (doubled >> 31 & self.away)
        return doubled + halves >> self.right


class WideMultiplier(NamedTuple):
    """A `Multiplier` for int64 values. It keeps 15 bits of the mantissa, and rounds once."""

    mantissa: Array
    right: Array  # the shift that leaves one bit of the fraction

    @classmethod
    def of(cls, factor: Multiplier) -> Self:
        """On the host or traced. A factor of 2**15 or more saturates int16, whatever it is."""
        mantissa = ((factor.mantissa >> 15) + 1 >> 1).clip(None, 2**15 - 1)
        excess = (factor.shift - 14).clip(0, 2)
        return cls((mantissa << excess).clip(None, 2**16), (14 - factor.shift).clip(0, None))

    def __call__(self, x: wide.Words) -> Array:
        """Rounds half up, and saturates at 2**30."""
        carried, low = wide.multiply(x[1], wide.unsigned(self.mantissa))
        high, right = wide.signed(x[0]) * self.mantissa + wide.signed(carried), self.right
        top = high << jnp.maximum(32 - right, 0) >> jnp.maximum(right - 32, 0)
        doubled = top | wide.signed(low >> wide.unsigned(right))
        doubled = jnp.where(high >> right == doubled >> 31, doubled, high >> 31 ^ _LARGEST)
        return (doubled >> 1) + (doubled & 1)


def multiply(a: Array, b: Array, bits: int = 32) -> Array:
    """The product of two fractions of that width: floor((a * b + 2**30) / 2**31) for 32."""
    if bits == 16:
        return a * b + 2**14 >> 15
    return (wide.high_word(a, b) << 1) + wide.signed((wide.unsigned(a * b) >> 30) + 1 >> 1)


def shift_right(x: Array, shift: Any) -> Array:
    """x / 2**shift, rounded half away from zero."""
    mask = (jnp.int32(1) << shift) - 1
    return (x >> shift) + ((x & mask) > (mask >> 1) - (x >> 31)).astype(jnp.int32)


def shift_left(x: Array, shift: Any, bits: int = 32) -> Array:
    """x * 2**shift, saturating."""
    limit = jnp.int32(_largest(bits)) >> shift
    return jnp.where(x > limit, _largest(bits), jnp.maximum(x, -limit - 1) << shift)


def exp_of_negative(x: Array, integer_bits: int = 5, bits: int = 32) -> Array:
    """exp(x) in Q0, for x <= 0: a polynomial, then one factor for each high bit."""
    times, fixed = functools.partial(multiply, bits=bits), functools.partial(_fixed, bits=bits)
    point = bits - 1 - integer_bits
    quarter = 1 << point - 2
    part = (x & quarter - 1) - quarter
    t = (part << integer_bits) + (1 << bits - 4)  # Q0, from the middle of that quarter
    square = times(t, t)
    cubic = shift_right(times(square, square), 2) + times(square, t)
    higher = shift_right(times(cubic, fixed(1 / 3)) + square, 1)
    middle = fixed(math.exp(-1 / 8))
    result = middle + times(middle, t + higher)
    result = result if bits == 32 else jnp.minimum(result, _largest(bits))
    for power in range(-2, min(integer_bits, 5)):
        is_set = (part - x) & 1 << point + power != 0
        result = jnp.where(is_set, times(result, fixed(math.exp(-(2.0**power)))), result)
    if integer_bits > 5:
        result = jnp.where(x < -32 << point, 0, result)
    return jnp.where(x == 0, _largest(bits), result)


def two_over_one_plus(x: Array, bits: int = 32) -> Array:
    """2 / (1 + x) in Q2, for x from 0 to 1 in Q0, by three of Newton's steps."""
    half = (x >> 1) + (1 << bits - 2)
    estimate = _fixed(48 / 17, 2, bits) + multiply(half, _fixed(-32 / 17, 2, bits), bits)
    for _ in range(3):
        error = _fixed(1, 2, bits) - multiply(half, estimate, bits)
        estimate += shift_left(multiply(estimate, error, bits), 2, bits)
    return estimate


def one_over_one_plus(x: Array, bits: int = 32) -> Array:
    """1 / (1 + x) in Q0, for x from 0 to 1 in Q0."""
    return shift_left(two_over_one_plus(x, bits), 1, bits)


def _largest(bits: int) -> int:
    return 2 ** (bits - 1) - 1


def _fixed(value: float, integer_bits: int = 0, bits: int = 32) -> Array:
    return jnp.int32(round(value * 2 ** (bits - 1 - integer_bits)))
