"""Rounding to codebooks and small floats, in which a real value is a level times the scale."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.core.formats import FLOAT8, Format
from jqnn.kernels.decoding import MOST_SELECTS, chosen, float8_codes, float8_levels
from jqnn.numerics.exact import as_float, power_of_two_below, reinterpreted


def _table(format: Format) -> np.ndarray:
    return np.array(format.codebook, np.float32)


def _midpoints(format: Format) -> np.ndarray:
    """Rounded down to float32, so that a float32 is above both the true and this one or neither."""
    levels = every_level(format)
    nearest = (exact := (levels[:-1] + levels[1:]) / 2).astype(np.float32)
    is_high = nearest > exact
    if format.ties_to_even:
        is_high |= (np.arange(1, len(levels)) - format.codebook.index(0)) % 2 == 0
    return np.where(is_high, np.nextafter(nearest, np.float32(-np.inf)), nearest)


def _count_below(edges: np.ndarray, steps: Array, is_strict: bool = True) -> Array:
    """How many of the rising `edges` lie below each value."""
    if len(edges) >= MOST_SELECTS:
        side = "left" if is_strict else "right"
        return jnp.searchsorted(edges, steps, side, method="scan_unrolled").astype(jnp.uint8)
    passed = (steps > edge if is_strict else steps >= edge for edge in edges)
    return jnp.asarray(sum(each.astype(jnp.uint8) for each in passed))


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
    if format.is_affine:
        return jnp.round(_saturated(steps, format)).astype(jnp.uint8)
    return _count_below(_midpoints(format), steps)


def nearest_levels(steps: Array, format: Format) -> Array:
    """The level nearest to `real / scale`, in float32. It saturates.

    A tie goes to the even float, or to the lower level of a codebook. NaN stays NaN in float8. The
    other formats have no code for it, and give what 0 gives.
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
    below = _count_below(_table(format)[1:], steps, is_strict=False)
    return levels_of(below, format), levels_of(_count_below(_table(format)[:-1], steps), format)


def _saturated(steps: Array, format: Format) -> Array:
    clamped, has_nan = jnp.clip(steps, format.lowest, format.largest), format.codes.name in FLOAT8
    return jnp.where(jnp.isnan(steps), np.float32(np.nan if has_nan else 0), clamped)


def _spacing(steps: Array, format: Format) -> Array:
    """The distance between the floats around each value: a power of two, so it divides exactly."""
    info = jnp.finfo(format.codes)
    binade = jnp.maximum(power_of_two_below(jnp.abs(steps)), np.float32(2.0**info.minexp))
    return binade * np.float32(2.0**-info.nmant)
