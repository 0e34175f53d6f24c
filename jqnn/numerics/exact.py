"""Float32 steps that round exactly as written, despite XLA's optimizations.

XLA turns a division into a product with the reciprocal, fuses a product into the sum that follows
it, and regroups constants. On a GPU its division is approximate. Each changes the last bit, and so
some codes. All defences against that live here, and each has a test that fails if a new compiler
sees through it. Imported models use them through `graph/ops/exact_steps.py`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jqnn.numerics.platforms import if_accelerator

# Adding 1.5 * 2**23 leaves a float32 no fraction bits, so its low bits are the rounded integer.
ROUNDER = np.float32(1.5 * 2**23)


def as_float(x: ArrayLike) -> Array:
    return jnp.asarray(x).astype(jnp.float32)


def pin(x: Array) -> Array:
    """`x`, rounded now: the select hides it from fusion and regrouping."""
    return jnp.where(x == 0, jnp.zeros_like(x), x)


def hold(x: Array) -> Array:
    """`pin` for a model's own floats: at 0 it keeps the sign and the gradient."""
    return jnp.where(x == x, x, jnp.full_like(x, jnp.nan))


def divide(x: Array, divisor: Array) -> Array:
    """A true division, rounded before anything else uses it."""
    return pin(quotient(x, divisor))


def quotient(x: Array, divisor: Array) -> Array:
    """`x / divisor`. A divisor that depends on `x` cannot be inverted ahead of time."""
    # Nor may it be a broadcast along any axis, as it would be if `x` were one.
    position = sum(lax.broadcasted_iota(jnp.int32, x.shape, axis) for axis in range(x.ndim))
    is_number = (x == x) & (position != -1)
    divisor = jnp.where(is_number, divisor, jnp.ones_like(divisor))
    return _division(x, divisor) if x.dtype == jnp.float32 else x / divisor


@jax.jit
def _division(x: Array, divisor: Array) -> Array:
    """The float32 nearest to `x / divisor`. A GPU's own quotient can be two floats from it."""
    return if_accelerator(_corrected_division, lax.div, *jnp.broadcast_arrays(x, divisor))


@jax.custom_jvp
def _corrected_division(x: Array, divisor: Array) -> Array:
    """Divides the 24 digits of each, and corrects that by the remainder, which int32 holds exactly.

    The device's division may be 30 floats off. Its own quotient serves where an operand or the
    result is not a normal number.
    """
    bits = reinterpreted(x, jnp.int32), bits_of(divisor)
    (a, a_power), (b, b_power) = ((each & 0x7FFFFF | 0x800000, each >> 23 & 0xFF) for each in bits)
    is_less = (a < b).astype(jnp.int32)
    a, power = a << is_less, a_power - b_power - is_less + 127
    # A float from 1 to 2 has the digits as its bits, which saves converting them.
    inverse = lax.div(np.float32(1), _from_bits(b + (126 << 23)))
    digits = bits_of(_from_bits((a >> is_less) + (126 + is_less << 23)) * inverse) - (126 << 23)
    remainder = (a << 23) - digits * b  # the products wrap, but not their difference
    steps = bits_of(as_float(remainder) * inverse * 2.0**-23 + ROUNDER) - ROUNDER.view(np.int32)
    twice = 2 * (remainder - steps * b)  # no quotient lies on a tie
    digits += steps + (twice > b).astype(jnp.int32) - (twice < -b).astype(jnp.int32)
    nearest = _from_bits(((power - 1 << 23) + digits) | ((bits[0] ^ bits[1]) >> 31 << 31))
    a_fits, b_fits, fits = ((each > 0) & (each < 0xFF) for each in (a_power, b_power, power))
    return jnp.where(a_fits & b_fits & fits, nearest, lax.div(x, divisor))


_corrected_division.defjvps(
    lambda t, y, x, divisor: t / divisor, lambda t, y, x, divisor: -t * y / divisor
)


@jax.jit
def ratio(a: ArrayLike, b: ArrayLike) -> Array:
    """`divide` for parameters, which may be of any type and shape."""
    return divide(*jnp.broadcast_arrays(as_float(a), as_float(b)))


def product(a: ArrayLike, b: ArrayLike) -> Array:
    """`a * b` in float32, rounded before anything else uses it."""
    return pin(as_float(a) * as_float(b))


def nan_to_lowest(x: Array) -> Array:
    return jnp.where(jnp.isnan(x), -jnp.inf, x)


def round_away(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.AWAY_FROM_ZERO)


def narrow(x: Array, dtype: DTypeLike) -> Array:
    """`x` really rounded to `dtype`. XLA otherwise skips a rounding that a widening follows."""
    rounded = x.astype(dtype)
    return rounded if rounded.dtype.itemsize >= 4 else lax.optimization_barrier(rounded)


def round_between(x: Array, low: Array, high: Array) -> Array:
    """`x` clamped to integer bounds below 2**22 and rounded half to even, as int32.

    This vectorizes better than `round` and a saturating cast. Each select is one instruction,
    where `maximum` takes three to pass a NaN on. Here NaN gives `low`.
    """
    raised = jnp.where(x > as_float(low), x, as_float(low))
    clamped = jnp.where(raised < as_float(high), raised, as_float(high))
    # Negated twice, so that an integer step comes last. Given the low byte of a float to store,
    # NVIDIA's assembler converts the float's value instead, which saturates to 255.
    return ROUNDER.view(np.int32) - bits_of(ROUNDER - clamped)


@jax.jit
def fma(a: Array, b: Array, c: Array) -> Array:
    """`a * b + c` with a single rounding, in float32.

    The product and the sum are each split into a result and its error. Rounding the sum of the
    errors to odd makes the last addition round as one operation would (Boldo and Melquiond).
    """
    rounded, product_error = _two_product(a, b)
    total, total_error = _two_sum(rounded, c)
    exact = total + _sum_rounded_to_odd(total_error, product_error)
    return jnp.where(jnp.isfinite(exact), exact, total)


def power_of_two_below(x: Array) -> Array:
    """The largest power of two that is at most the positive `x`."""
    return _from_bits(bits_of(x) & 0x7F800000)


def reinterpreted(x: Array, dtype: DTypeLike) -> Array:
    """The bits of an argument as another type of the same width.

    If that is a transposed constant, XLA would fold this with its values in the wrong order. A flat
    array has only one order, and XLA takes the reshapes out again. On a mesh they would gather it.
    """
    if x.ndim < 2 or not jax.typeof(x).sharding.mesh.empty:
        return lax.bitcast_convert_type(x, dtype)
    return lax.bitcast_convert_type(x.ravel(), dtype).reshape(x.shape)


def bits_of(x: Array) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _from_bits(bits: Array) -> Array:
    return lax.bitcast_convert_type(bits, jnp.float32)


def _halves(x: Array) -> tuple[Array, Array]:
    """Two parts of 12 bits, so that the product of any two is exact."""
    high = _from_bits((reinterpreted(x, jnp.int32) + 0x800) & ~0xFFF)
    return high, x - high


def _two_product(a: Array, b: Array) -> tuple[Array, Array]:
    rounded = product(a, b)
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return rounded, a_high * b_high - rounded + a_high * b_low + a_low * b_high + a_low * b_low


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = pin(a + b)
    b_part = pin(total - a)
    return total, (a - pin(total - b_part)) + (b - b_part)


def _sum_rounded_to_odd(a: Array, b: Array) -> Array:
    total, error = _two_sum(a, b)
    bits = bits_of(total)
    toward_zero = bits + ((bits ^ bits_of(error)) >> 31)
    return jnp.where(error == 0, total, _from_bits(toward_zero | 1))
