"""Pooling over windows, and means over axes."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqnn.core import checks
from jqnn.core.convert import wrap
from jqnn.core.qparams import QParams, grid
from jqnn.core.qtensor import QTensor, require_qtensor
from jqnn.kernels.pool import Pooling, plain_window_sum, window_max, window_sum
from jqnn.numerics import runtime
from jqnn.numerics.base import Numerics
from jqnn.numerics.exact import as_float, divide, pin
from jqnn.ops.arguments import (
    Padding,
    PerAxis,
    narrow_codes,
    output_grid,
    padding_pairs,
    per_axis,
    require_uniform,
)


def max_pool(
    q: QTensor, window: PerAxis, *, strides: PerAxis | None = None, padding: Padding = "VALID"
) -> QTensor:
    """The largest value in each window of `(batch, *space, channels)`. Padding never wins.

    `strides` defaults to `window`, and `padding` is as for `conv`.
    """
    pooling = _pooling(require_qtensor("q", q), window, strides, padding)
    return QTensor(_window_max(q.values, pooling), q.qparams)


def avg_pool(
    q: QTensor,
    window: PerAxis,
    *,
    strides: PerAxis | None = None,
    padding: Padding = "VALID",
    count_include_pad: bool = True,
    out_qparams: QParams | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """The mean of each window of `(batch, *space, channels)`.

    Padding holds the real value 0, and counts in the divisor if `count_include_pad`.
    """
    pooling = _pooling(narrow_codes("q", q, 16), window, strides, padding)
    return window_mean(q, pooling, bool(count_include_pad), out_qparams, runtime(numerics))


def mean(
    q: QTensor,
    axis: int | Sequence[int] | None = None,
    *,
    keepdims: bool = False,
    out_qparams: QParams | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """The mean over `axis`, or over all axes, from exact integer sums."""
    q = narrow_codes("q", q, 16)
    given = range(q.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    axes = tuple(checks.axis_index("axis", one, q.ndim) for one in given)
    require_uniform("q", q, axes)
    count = math.prod(q.shape[one] for one in axes)
    if count == 0:
        raise ValueError(f"axis={axis} of shape {q.shape} has no values to average")
    if not sum_fits_int32(count, 8 * q.dtype.itemsize):
        raise ValueError(
            f"axis={axis} of shape {q.shape} holds {count} values, whose sum could overflow "
            "int32. Take the mean one axis at a time"
        )
    return _mean(q, axes, bool(keepdims), out_qparams, runtime(numerics))


def sum_fits_int32(count: int, bits: int) -> bool:
    """Whether `count` codes sum safely. A symbolic count cannot be checked, and passes."""
    return not isinstance(count, int) or count << bits <= 2**31


_window_max = jax.jit(window_max, static_argnums=1)


@functools.partial(jax.jit, static_argnums=(1, 2, 4))
def _mean(
    q: QTensor,
    axes: tuple[int, ...],
    keepdims: bool,
    out_qparams: QParams | None,
    numerics: Numerics,
) -> QTensor | Array:
    source = grid(q.qparams, q.shape)
    steps = q.values.astype(jnp.int32) - source.zero_point
    sums = steps.sum(axes, dtype=jnp.int32, keepdims=keepdims)
    source = jax.tree.map(lambda x: x.max(axes, keepdims=keepdims) if x.ndim else x, source)
    count = jnp.asarray(math.prod(q.shape[axis] for axis in axes))
    target = output_grid(out_qparams, sums.shape)
    if target is None or out_qparams is None:
        return divide(pin(as_float(sums) * as_float(source.scale)), as_float(count))
    return wrap(numerics.mean(sums, count, source, target), out_qparams)


@functools.partial(jax.jit, static_argnums=(1, 2, 4))
def window_mean(
    q: QTensor,
    pooling: Pooling,
    counts_padding: bool,
    out_qparams: QParams | None,
    numerics: Numerics,
) -> QTensor | Array:
    pooled = tuple(axis for axis, size in enumerate(pooling.window) if size != 1)
    is_global = pooling.window[1:-1] == q.shape[1:-1] and pooling.window[0] == 1
    if is_global and pooling.window[-1] == 1 and not any(map(any, pooling.padding)):
        return _mean(q, pooled, True, out_qparams, numerics)
    source, sum_windows = grid(q.qparams, q.shape), functools.partial(window_sum, pooling=pooling)
    count = window_sizes(q.shape, pooling, counts_padding)
    target = output_grid(out_qparams, jax.eval_shape(sum_windows, q.values).shape)
    if target is None or out_qparams is None:
        return divide(sum_windows(source.reals(q.values)), as_float(count))
    return wrap(numerics.average_pool(q.values, sum_windows, count, source, target), out_qparams)


def window_sizes(shape: tuple[int, ...], pooling: Pooling, counts_padding: bool) -> Array:
    """The divisor of each window's sum."""
    if counts_padding:
        return jnp.asarray(math.prod(pooling.window))
    moves = zip(pooling.window, pooling.strides, pooling.padding, strict=True)
    sizes = [1 if m == (1, 1, (0, 0)) else size for m, size in zip(moves, shape, strict=True)]
    return lax.max(plain_window_sum(jnp.ones(sizes, jnp.int32), pooling), jnp.int32(1))


def _pooling(q: QTensor, window: PerAxis, strides: PerAxis | None, padding: Padding) -> Pooling:
    if q.ndim < 3:
        raise ValueError(f"q must be (batch, *space, channels), got shape {q.shape}")
    require_uniform("q", q, range(1, q.ndim - 1))
    window = per_axis("window", window, q.ndim - 2)
    strides = window if strides is None else per_axis("strides", strides, q.ndim - 2)
    pairs = padding_pairs(padding, q.shape[1:-1], window, strides)
    return Pooling((1, *window, 1), (1, *strides, 1), ((0, 0), *pairs, (0, 0)), (1,) * q.ndim)
