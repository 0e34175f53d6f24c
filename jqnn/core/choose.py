"""Choosing parameters that cover a range of values."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jqnn.core import checks
from jqnn.core.formats import MX_BLOCK, Format, code_range, format_of
from jqnn.core.qparams import QParams, checked_bits
from jqnn.core.sharding import placed
from jqnn.numerics.exact import as_float, divide, power_of_two_below, ratio


def choose_qparams(
    x: ArrayLike,
    dtype: DTypeLike = jnp.int8,
    *,
    symmetric: bool = False,
    axis: int | None = None,
    block_size: int | None = None,
    bits: ArrayLike | None = None,
) -> QParams:
    """Parameters that cover the minimum and maximum of `x`, and hold 0 exactly.

    `symmetric` centres the range on 0 and sets `narrow`. A tensor, channel or block that is all
    zero gets scale 1. The other arguments are those of `QParams`.

    NF4 and the float formats are always symmetric. The MX formats default to blocks of 32 along
    the last axis, and take the scale that their standard gives, which may clip a block's maximum.

    >>> choose_qparams([-1.0, 254.0], "uint8")
    QParams(scale=1.0, zero_point=1, dtype=uint8)
    """
    x = checks.real_array("x", x)
    if format_of(dtype).is_mx and x.ndim:
        axis = -1 if axis is None else axis
        block_size = MX_BLOCK if block_size is None else block_size
    if axis is not None:
        checks.axis_index("axis", axis, x.ndim)
    if block_size is not None:
        block_size = checks.integer("block_size", block_size, minimum=1)
        if axis is None:
            raise ValueError(f"block_size={block_size} needs an axis, got axis=None")
    if not checks.is_traced(x):
        values = np.asarray(x)
        checks.require_all("x", values, np.isfinite(values), "finite")
    else:  # a maximum may pass over NaN, but infinity leaves no valid scale
        x = jnp.where(jnp.isnan(x), np.inf, as_float(x))
    low, high = placed(lambda x: value_range(x, axis, block_size), (x,), tuple)
    return qparams_for_range(
        low, high, dtype, symmetric=symmetric, axis=axis, block_size=block_size, bits=bits
    )


@jax.jit(static_argnums=(1, 2))
def value_range(x: Array, axis: int | None, block_size: int | None) -> tuple[Array, Array]:
    """The minimum and maximum, with 0 included, of each set of values that shares parameters."""
    x = as_float(x)
    if axis is None:
        over = tuple(range(x.ndim))
    elif block_size is None:
        over = tuple(other for other in range(x.ndim) if other != axis % x.ndim)
    else:
        axis %= x.ndim
        blocks = -(-x.shape[axis] // block_size)
        padding = [(0, 0)] * x.ndim
        padding[axis] = (0, blocks * block_size - x.shape[axis])
        x = jnp.pad(x, padding).reshape(*x.shape[:axis], blocks, block_size, *x.shape[axis + 1 :])
        over = (axis + 1,)
    return x.min(over, initial=0), x.max(over, initial=0)


def qparams_for_range(
    low: Any,
    high: Any,
    dtype: Any = jnp.int8,
    *,
    symmetric: bool = False,
    axis: int | None = None,
    block_size: int | None = None,
    bits: Any = None,
) -> QParams:
    """`choose_qparams` for a range that is already known."""
    format = format_of(dtype)
    bits = checked_bits(bits, format.dtype)
    if format.is_integer:
        scale, zero_point = _cover(low, high, bits, format.dtype, bool(symmetric))
    else:
        scale, zero_point = _cover_levels(low, high, format), 0
    return QParams(
        scale, zero_point, dtype, axis=axis, block_size=block_size, bits=bits, narrow=symmetric
    )


@jax.jit(static_argnums=(3, 4))
def _cover(
    low: Array, high: Array, bits: Array, dtype: np.dtype, symmetric: bool
) -> tuple[Array, Array]:
    bits = jnp.broadcast_to(bits, low.shape)
    low, high = jnp.minimum(as_float(low), 0), jnp.maximum(as_float(high), 0)
    first, last = code_range(dtype, bits, narrow=symmetric)
    steps = as_float(last) - as_float(first)
    if symmetric:
        return _usable(divide(jnp.maximum(-low, high), steps / 2)), (first + last) // 2
    # Halving is exact, and keeps the widest float32 range from overflowing.
    scale = _usable(divide(high / 2 - low / 2, steps / 2))
    zero_point = jnp.round(as_float(first) - divide(low, scale)).astype(jnp.int32)
    return scale, jnp.clip(zero_point, first, last)


@jax.jit(static_argnums=2)
def _cover_levels(low: Array, high: Array, format: Format) -> Array:
    peak = jnp.maximum(jnp.maximum(-as_float(low), as_float(high)), 0)
    if not format.is_mx:
        return _usable(ratio(peak, format.largest))
    # OCP Microscaling 1.0, section 6.3: the peak's exponent, less the format's highest.
    scale = power_of_two_below(peak) * np.float32(2.0 ** (1 - jnp.finfo(format.codes).maxexp))
    return jnp.where(peak == 0, 1.0, jnp.maximum(scale, np.finfo(np.float32).tiny))


def _usable(scale: Array) -> Array:
    return jnp.where(scale < np.finfo(np.float32).tiny, 1.0, scale)
