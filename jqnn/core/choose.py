"""Choosing parameters that cover a range of values."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jqnn.core import checks
from jqnn.core.formats import HALVES, Format, code_range, scale_name, with_scales
from jqnn.core.levels import nearest_levels, neighbours
from jqnn.core.qparams import QParams, block_pair, checked_bits
from jqnn.core.sharding import placed
from jqnn.numerics.exact import as_float, divide, narrow, power_of_two_below, product, ratio

_TINY = np.finfo(np.float32).tiny
_HALF_STEP = np.float32(2.0**-24)  # between the subnormal numbers of float16


def choose_qparams(
    x: ArrayLike,
    dtype: DTypeLike = jnp.int8,
    *,
    symmetric: bool = False,
    axis: int | None = None,
    block_size: int | tuple[int, int] | None = None,
    bits: ArrayLike | None = None,
    scale_dtype: DTypeLike = "float32",
) -> QParams:
    """Choose the scales and zero points that cover the values of an array.

    The range runs from the minimum to the maximum, and always includes 0. There are two exceptions.
    The MX formats and "nvfp4" follow their standards, whose scales can clip the largest value of a
    block. A format of two or three levels uses the mean magnitude, because covering the extremes
    would lose most values.

    Args:
        x: The real values.
        dtype: The format of the codes: a JAX type, a name such as "int4" or "nf4", or a `Codebook`.
        symmetric: Whether to centre an integer range on 0. This also sets `narrow`, so int8 spans
            ±127 with the zero point 0. Other formats ignore it.
        axis: The axis along which the parameters vary. With None, the whole array shares one scale.
        block_size: How many neighbours along `axis` share a scale, or a pair for 2-D blocks over
            the last two axes. The MX formats, "nvfp4" and "iq4_nl" default to their standard blocks
            along the last axis.
        bits: A width, from 2 up, to which integer codes are clamped. It may be traced.
        scale_dtype: The type of the scales: "float32", "float16", "bfloat16" or a float8 type.
            Float8 scales are multiplied by one float32 for the whole tensor. They round to nearest
            for formats of up to 4 bits, and up for wider ones.

    Returns:
        The parameters to pass to `quantize`. If `x` is traced and not finite, the scale is NaN.

    Raises:
        ValueError: If `x` is concrete and not finite, or `axis` or `block_size` does not fit it.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jqnn
        >>> jqnn.choose_qparams([-1.0, 254.0], "uint8")
        QParams(scale=1.0, zero_point=1, dtype=uint8)

        One scale for each block of 32 values in each column:

        >>> w = jnp.ones((64, 8))
        >>> jqnn.choose_qparams(w, "int4", axis=0, block_size=32).scale.shape
        (2, 8)
    """
    x, format = checks.real_array("x", x), with_scales(dtype, scale_dtype)
    if format.block and x.ndim:
        axis = -1 if axis is None else axis
        block_size = format.block if block_size is None else block_size
    if axis is not None:
        checks.axis_index("axis", axis, x.ndim)
    if isinstance(block_size, tuple | list):
        block_size, axis = block_pair(block_size, axis, x.ndim), -1
    elif block_size is not None:
        block_size = checks.integer("block_size", block_size, minimum=1)
        if axis is None:
            raise ValueError(f"block_size={block_size} needs an axis, got axis=None")
    if not checks.is_traced(x):
        values = np.asarray(x)
        checks.require_all("x", values, np.isfinite(values), "finite")
    else:  # a maximum may pass over NaN, but infinity leaves no valid scale
        x = jnp.where(jnp.isnan(x), np.inf, as_float(x))
    ends = _typical_range if format.is_coarse else value_range
    low, high = placed(lambda x: ends(x, axis, block_size), (x,), tuple)
    options: dict[str, Any] = {"axis": axis, "block_size": block_size, "scale_dtype": scale_dtype}
    return qparams_for_range(low, high, dtype, symmetric=symmetric, bits=bits, **options)


def require_held(scale: Any, scale_dtype: Any) -> None:
    if not np.isfinite(np.asarray(scale, np.float32)).all():
        raise ValueError(f"scale_dtype={scale_name(scale_dtype)!r} cannot hold scales so large")


@jax.jit(static_argnums=(1, 2))
def value_range(x: Array, axis: int | None, block_size: Any) -> tuple[Array, Array]:
    """The minimum and maximum, with 0 included, of each set of values that shares parameters."""
    x, over = _in_sets(as_float(x), axis, block_size)
    return x.min(over, initial=0), x.max(over, initial=0)


@jax.jit(static_argnums=(1, 2))
def _typical_range(x: Array, axis: int | None, block_size: Any) -> tuple[Array, Array]:
    (sizes, over), (ones, _) = (
        _in_sets(each, axis, block_size)
        for each in (abs(as_float(x)), jnp.ones(x.shape, "float32"))
    )
    mean = (sizes / jnp.maximum(ones.sum(over, keepdims=True), 1)).sum(over)
    return -mean, mean


def _in_sets(x: Array, axis: int | None, block_size: Any) -> tuple[Array, tuple[int, ...]]:
    """`x` with zeros after short blocks, and the axes along which values share parameters."""
    if axis is None:
        return x, tuple(range(x.ndim))
    axis %= x.ndim
    if block_size is None:
        return x, tuple(other for other in range(x.ndim) if other != axis)
    if isinstance(block_size, tuple):
        x = in_blocks(in_blocks(x, axis, block_size[1]), axis - 1, block_size[0])
        return x, (axis, axis + 2)
    return in_blocks(x, axis, block_size), (axis + 1,)


def in_blocks(x: Array, axis: int, size: int) -> Array:
    """With `axis` split into blocks and their `size` values. Zeros fill a short last one."""
    blocks, padding = -(-x.shape[axis] // size), [(0, 0)] * x.ndim
    padding[axis] = (0, blocks * size - x.shape[axis])
    return jnp.pad(x, padding).reshape(*x.shape[:axis], blocks, size, *x.shape[axis + 1 :])


def qparams_for_range(
    low: Any,
    high: Any,
    dtype: Any = jnp.int8,
    *,
    symmetric: bool = False,
    axis: int | None = None,
    block_size: Any = None,
    bits: Any = None,
    scale_dtype: Any = "float32",
    peak: Any = None,
) -> QParams:
    """`choose_qparams` for a range that is already known.

    Scales that are codes count from the tensor's largest magnitude, its `peak`. By default that is
    the largest of these ranges.
    """
    format, name = with_scales(dtype, scale_dtype), scale_name(scale_dtype)
    bits, half = checked_bits(bits, format.dtype), name if name in HALVES else None
    scale, zero_point = _cover(low, high, bits, peak, format, bool(symmetric), half)
    if half and not checks.is_traced(scale):
        require_held(scale, half)
    layout: dict[str, Any] = {"axis": axis, "block_size": block_size}
    zero_point = 0 if zero_point is None else zero_point
    return QParams(scale, zero_point, format.dtype, bits=bits, narrow=symmetric, **layout)


@jax.jit(static_argnums=(4, 5, 6))
def _cover(
    low: Array, high: Array, bits: Array, peak: Any, format: Format, symmetric: bool, half: Any
) -> tuple[Array, Array | None]:
    low, high = jnp.minimum(as_float(low), 0), jnp.maximum(as_float(high), 0)
    first: Any
    last: Any
    if format.is_integer:
        first, last = code_range(format.dtype, jnp.broadcast_to(bits, low.shape), symmetric)
    else:
        first, last = format.lowest, format.largest

    def exact(low: Array, high: Array) -> Array:
        if not format.has_zero_point:
            return _level_scale(low, high, format)
        steps = jnp.broadcast_to(as_float(last) - as_float(first), low.shape)
        # Halving is exact, and keeps the widest float32 range from overflowing.
        is_centred = symmetric and format.is_integer
        return divide(jnp.maximum(-low, high) if is_centred else high / 2 - low / 2, steps / 2)

    if format.scales is None:
        scale = _usable_scale(exact(low, high), format, half)
    else:
        peak = jnp.maximum(-low, high).max(initial=0) if peak is None else as_float(peak)
        peak = jnp.broadcast_to(peak, low.shape)
        scale = _quantized_scale(exact(low, high), exact(-peak, peak), format.scales, format.bits)
    if not format.has_zero_point:
        return scale, None
    if format.is_affine:
        zero_point = jnp.minimum(divide(-low, as_float(scale)), last)
        return scale, narrow(zero_point, "float16" if half or format.scales else "float32")
    if symmetric:
        return scale, (first + last) // 2
    zero_point = jnp.round(as_float(first) - divide(low, as_float(scale))).astype(jnp.int32)
    return scale, jnp.clip(zero_point, first, last)


def _level_scale(low: Array, high: Array, format: Format) -> Array:
    peak = jnp.maximum(-low, high)
    if format.is_mx:
        # OCP Microscaling 1.0, section 6.3: the peak's exponent, less the format's highest.
        scale = power_of_two_below(peak) * np.float32(2.0 ** (1 - np.frexp(format.largest)[1]))
        return jnp.where(peak == 0, 0, jnp.maximum(scale, _TINY))
    if format.lowest == -format.largest or not format.lowest < 0 < format.largest:
        return ratio(peak, max(format.largest, -format.lowest))
    return jnp.maximum(ratio(low, format.lowest), ratio(high, format.largest))


def _usable_scale(scale: Array, format: Format, half: str | None) -> Array:
    """Replace a scale of 0 by 1, or by the smallest if no code stands for 0. Round to `half`."""
    scale = jnp.where(scale < _TINY, 1.0 if format.has_zero or format.is_affine else _TINY, scale)
    if half == "float16":  # its subnormal numbers are coarse, so a scale among them rounds up
        scale = jnp.maximum(scale + 0.49 * _HALF_STEP, _HALF_STEP)
    return scale if half is None else narrow(scale, half)


def _quantized_scale(scale: Array, top: Array, codes: Format, bits: int) -> Array:
    """Round a scale to a nonzero level of `codes`, in the unit that makes the highest level `top`.

    It rounds to nearest, as NVFP4 does. With more than 4 `bits` it rounds up, because a scale that
    is too small would clip by whole steps.
    """
    unit = ratio(jnp.where(top < _TINY, _TINY, top), codes.largest)
    least = np.float32(jnp.finfo(codes.codes).smallest_subnormal)
    unit = jnp.maximum(unit, 2 * _TINY / least)
    steps = divide(scale, unit)
    level = neighbours(steps, codes)[1] if bits > 4 else nearest_levels(steps, codes)
    return product(jnp.maximum(level, least), unit)
