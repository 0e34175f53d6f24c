"""The few 64-bit operations that LiteRT's multipliers need, in 32-bit words.

They give the same bits whether or not JAX's 64-bit mode is on, and on any platform.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jqnn.numerics.exact import as_float, reinterpreted

Words = tuple[Array, Array]  # the high and low uint32 of a number


class Float64(NamedTuple):
    """A float64 that is not negative: (high * 2**32 + low) / 2**63 * 2**exponent.

    The fraction is from 1/2 to 1, or 0.
    """

    high: Array
    low: Array
    exponent: Array


def unsigned(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.uint32)


def signed(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def widened(x: Array, shift: Array | int = 0) -> Words:
    """The int64 `x << shift`, of an int32 and a shift of up to 32."""
    return unsigned(x >> 32 - shift), unsigned(x << shift)


def add(a: Words, b: Words) -> Words:
    low = a[1] + b[1]
    return a[0] + b[0] + (low < b[1]).astype(jnp.uint32), low


def magnitude(x: Words) -> Words:
    """The absolute value of an int64."""
    sign = unsigned(signed(x[0]) >> 31)
    return add((x[0] ^ sign, x[1] ^ sign), (jnp.uint32(0), sign >> 31))


def as_real(x: Words) -> Array:
    """An int64 as float32, within an ulp."""
    high, low = map(as_float, magnitude(x))
    return jnp.where(signed(x[0]) < 0, -(high * 2.0**32 + low), high * 2.0**32 + low)


def multiply(a: Array, b: Array) -> Words:
    """The whole product of two uint32."""
    return high_word(a, b), a * b


def high_word(a: Array, b: Array) -> Array:
    """floor(a * b / 2**32), of two int32 or two uint32. JAX has it as one step from 0.10.2 on."""
    return getattr(lax, "mulhi", high_word_by_halves)(*jnp.broadcast_arrays(a, b))


def high_word_by_halves(a: Array, b: Array) -> Array:
    if a.dtype == jnp.int32:
        top = signed(high_word_by_halves(unsigned(a), unsigned(b)))
        return top - (a >> 31 & b) - (b >> 31 & a)
    (a_high, a_low), (b_high, b_low) = ((x >> 16, x & 0xFFFF) for x in (a, b))
    first = a_high * b_low + (a_low * b_low >> 16)
    second = a_low * b_high + (first & 0xFFFF)
    return a_high * b_high + (first >> 16) + (second >> 16)


def long_divide(number: Words, divisor: Array, zero_digits: int) -> tuple[Words, Array]:
    """Quotient and remainder of `number * 65536**zero_digits` by a divisor of at most 2**24.

    The number's high word must be below the divisor. Floats guess each digit of 16 bits, at most
    one too low. Unlike a loop of integer divisions, that compiles to a few kernels.
    """
    (remainder, word), inverse = number, 1 / as_float(divisor)
    high = low = jnp.uint32(0)
    for digit in (word >> 16, word & 0xFFFF, *[jnp.uint32(0)] * zero_digits):
        guess = (as_float(remainder) * 65536 + as_float(digit)) * inverse - 0.5
        whole = unsigned(guess.astype(jnp.int32))
        remainder = (remainder << 16 | digit) - whole * divisor
        more = (remainder >= divisor).astype(jnp.uint32)
        remainder -= more * divisor
        high, low = high << 16 | low >> 16, low << 16 | whole + more
    return lax.optimization_barrier(((high, low), remainder))


@jax.jit
def quotient(a: ArrayLike, b: ArrayLike, c: ArrayLike) -> Float64:
    """`a * b / c` in float64, of three float32 that are not negative."""
    (a_digits, a_power), (b_digits, b_power), (c_digits, c_power) = map(frexp, (a, b, c))
    words, remainder = long_divide(multiply(a_digits << 3, b_digits << 3), c_digits, 2)
    return _rounded(words, remainder != 0, a_power + b_power - c_power + 1)


def times(integers: Array, factor: Float64) -> Array:
    """`integers * factor` in float64, then rounded half away from zero. Saturates near 2**24."""
    size = unsigned(jnp.abs(integers))
    zeros = lax.clz(size)
    top, bottom = _times_word(size << zeros, factor)
    product = _rounded(top, bottom != 0, factor.exponent + 32 - signed(zeros))
    return jnp.sign(integers) * _nearest_integer(product)


def wide_times(integers: Words, factor: Float64) -> Array:
    """`times` for int64 values below 2**53, which float64 holds."""
    high, low = magnitude(integers)
    is_short = high == 0
    high, low = jnp.where(is_short, low, high), jnp.where(is_short, jnp.uint32(0), low)
    zeros = lax.clz(high)
    top, third = _times_word(high << zeros | low >> 32 - zeros, factor)
    (carried, lower), bottom = _times_word(low << zeros, factor)
    carry, third = add((carried, lower), (jnp.uint32(0), third))
    exponent = factor.exponent + 64 - 32 * is_short.astype(jnp.int32) - signed(zeros)
    product = _rounded(add(top, (jnp.uint32(0), carry)), (third | bottom) != 0, exponent)
    return (signed(integers[0]) >> 31 | 1) * jnp.where(high == 0, 0, _nearest_integer(product))


def _times_word(word: Array, factor: Float64) -> tuple[Words, Array]:
    """The two high words of a product with the factor's digits, and the low one."""
    carried, bottom = multiply(word, factor.low)
    return add(multiply(word, factor.high), (jnp.uint32(0), carried)), bottom


def _nearest_integer(x: Float64) -> Array:
    return signed(x.high >> unsigned(jnp.clip(30 - x.exponent, 6, 32))) + 1 >> 1


def frexp(x: ArrayLike) -> tuple[Array, Array]:
    """The 24 digits of a float32, and the exponent that goes with a fraction below 1."""
    bits = reinterpreted(as_float(x), jnp.int32)
    return unsigned(jnp.where(bits >> 23 > 0, bits & 0x7FFFFF | 0x800000, 0)), (bits >> 23) - 126


def _rounded(words: Words, has_more: Array, exponent: Array) -> Float64:
    """Normalize a number of 61 to 63 bits, and round it to 53, half to even."""
    high, low = words
    shift = lax.clz(high) - 1
    high, low = high << shift | low >> 1 >> (31 - shift), low << shift | has_more.astype(jnp.uint32)
    raised = low + 0x1FF + (low >> 10 & 1)
    high += (raised < low).astype(jnp.uint32)
    return Float64(high, raised & np.uint32(0xFFFFFC00), exponent - signed(shift))
