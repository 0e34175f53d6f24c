"""The formats that are not evenly spaced. A real value is a level times the scale."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.core.formats import Format
from jqnn.kernels.decoding import chosen, float8_codes, float8_levels
from jqnn.numerics.exact import as_float, power_of_two_below, reinterpreted


def _table(format: Format) -> np.ndarray:
    return np.array(format.codebook, np.float32)


def _midpoints(format: Format) -> np.ndarray:
    """Rounded down to float32, so that a float32 is above both the true and this one or neither."""
    levels = every_level(format)
    nearest = (exact := (levels[:-1] + levels[1:]) / 2).astype(np.float32)
    return np.where(nearest > exact, np.nextafter(nearest, np.float32(-np.inf)), nearest)


def every_level(format: Format) -> np.ndarray:
    """The finite levels in rising order, in float64."""
    if not format.is_float:
        return _table(format).astype(np.float64)
    with np.errstate(invalid="ignore"):
        levels = np.arange(2**format.bits, dtype=np.uint8).view(format.codes).astype(np.float64)
    return np.unique(levels[np.isfinite(levels)])


def levels_of(codes: Array, format: Format) -> Array:
    """The level of each code, in float32."""
    if not format.is_float:
        return chosen(codes, _table(format))
    if format.bits == 8:
        return float8_levels(reinterpreted(codes, jnp.int8), codes.dtype)
    return lax.stop_gradient(as_float(codes))


def nearest_codes(steps: Array, format: Format) -> Array:
    """The code of each of `nearest_levels`."""
    if format.is_float:
        return float8_codes(nearest_levels(steps, format), format.codes)
    steps = jnp.where(jnp.isnan(steps), 0, steps)
    return jnp.asarray(sum((steps > edge).astype(jnp.uint8) for edge in _midpoints(format)))


def nearest_levels(steps: Array, format: Format) -> Array:
    """The level nearest to `real / scale`, in float32. It saturates.

    A tie goes to the even float, or to the lower level of a codebook. NaN stays NaN in 8 bits. The
    4-bit formats have no code for it, and give 0.
    """
    steps = lax.stop_gradient(as_float(steps))
    if not format.is_float:
        return levels_of(nearest_codes(steps, format), format)
    # XLA's own conversion does not saturate, and is skipped when a widening follows it.
    steps = _saturated(steps, format)
    spacing = _spacing(steps, format)
    return jnp.round(steps / spacing) * spacing


def neighbours(steps: Array, format: Format) -> tuple[Array, Array]:
    """The levels at or below and above each value. They are equal where it is exact or beyond."""
    steps = _saturated(lax.stop_gradient(steps), format)
    if format.is_float:
        spacing = _spacing(steps, format)
        return jnp.floor(steps / spacing) * spacing, jnp.ceil(steps / spacing) * spacing
    below = sum((steps >= level).astype(jnp.uint8) for level in _table(format)[1:])
    above = sum((steps > level).astype(jnp.uint8) for level in _table(format)[:-1])
    return levels_of(jnp.asarray(below), format), levels_of(jnp.asarray(above), format)


def _saturated(steps: Array, format: Format) -> Array:
    clamped = jnp.clip(steps, -format.largest, format.largest)
    return jnp.where(jnp.isnan(steps), np.float32(np.nan if format.bits == 8 else 0), clamped)


def _spacing(steps: Array, format: Format) -> Array:
    """The distance between the floats around each value: a power of two, so it divides exactly."""
    info = jnp.finfo(format.codes)
    binade = jnp.maximum(power_of_two_below(jnp.abs(steps)), np.float32(2.0**info.minexp))
    return binade * np.float32(2.0**-info.nmant)
