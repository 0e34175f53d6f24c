"""Pooling over the spatial axes of `(batch, *space, channels)`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqnn.core import checks
from jqnn.core.qparams import QParams, grid
from jqnn.core.qtensor import QTensor, comparable, moved
from jqnn.core.subbyte import field_range
from jqnn.kernels.pool import Pooling, plain_window_sum, window_max, window_sum
from jqnn.kernels.windows import extent
from jqnn.numerics import runtime
from jqnn.numerics.base import Average, Numerics
from jqnn.numerics.exact import ratio
from jqnn.ops.arguments import (
    has_levels,
    in_channels_last,
    narrow_codes,
    output_grid,
    padding_pairs,
    per_axis,
    require_uniform,
    spatial_rank,
)
from jqnn.ops.means import from_sums, mean_over, require_summable


def max_pool(
    q: QTensor,
    window: int | Sequence[int],
    *,
    strides: int | Sequence[int] | None = None,
    padding: str | int | Sequence[int | Sequence[int]] = "VALID",
    dilation: int | Sequence[int] = 1,
    ceil_mode: bool = False,
    channels_first: bool = False,
) -> QTensor:
    """Take the largest value in each sliding window. Padding is ignored.

    Args:
        q: The quantized input, of shape `(batch, *space, channels)`. Its parameters must not vary
            along the spatial axes.
        window: The size of a window: one number, or one for each spatial axis.
        strides: The step between windows. The default is `window`.
        padding: "VALID", "SAME", "SAME_LOWER", a number, or a number or `(before, after)` pair for
            each spatial axis. It must be less than the window.
        dilation: The step between the values in a window.
        ceil_mode: Whether to keep a last window that extends past the end, as PyTorch does.
        channels_first: Whether the input and the result are `(batch, channels, *space)`.

    Returns:
        A `QTensor` with the parameters of `q`.
    """

    def run(q: QTensor, _: None) -> QTensor:
        pooling, _overhang = _pooling(q, window, strides, padding, dilation, ceil_mode)
        return pooled(q, _window_max(comparable(q), pooling))

    return in_channels_last(run, q, None, channels_first)


def avg_pool(
    q: QTensor,
    window: int | Sequence[int],
    *,
    strides: int | Sequence[int] | None = None,
    padding: str | int | Sequence[int | Sequence[int]] = "VALID",
    count_include_pad: bool = True,
    ceil_mode: bool = False,
    channels_first: bool = False,
    out_qparams: QParams | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """Take the mean of each sliding window. Padding holds the real value 0.

    Args:
        q: The quantized input, of shape `(batch, *space, channels)`. Its parameters must not vary
            along the spatial axes.
        window: The size of a window: one number, or one for each spatial axis.
        strides: The step between windows. The default is `window`.
        padding: "VALID", "SAME", "SAME_LOWER", a number, or a number or `(before, after)` pair for
            each spatial axis. It must be less than the window.
        count_include_pad: Whether padding counts in the divisor. What `ceil_mode` adds never does.
        ceil_mode: Whether to keep a last window that extends past the end, as PyTorch does.
        channels_first: Whether the input and the result are `(batch, channels, *space)`.
        out_qparams: The parameters of the result, or None for a float32 result.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".

    Returns:
        A `QTensor` with `out_qparams`, or float32 values without them.
    """

    def run(q: QTensor, out_qparams: QParams | None) -> QTensor | Array:
        pooling, overhang = _pooling(q, window, strides, padding, 1, ceil_mode)
        counted = bool(count_include_pad)
        return window_mean(
            q, pooling, counted, out_qparams, runtime(numerics), overhang, bool(channels_first)
        )

    return in_channels_last(run, q, out_qparams, channels_first)


def adaptive_max_pool(
    q: QTensor, size: int | Sequence[int], *, channels_first: bool = False
) -> QTensor:
    """Take the largest value in each of a given number of windows.

    For `n` inputs and `m` outputs, window `i` runs from `floor(i * n / m)` to
    `ceil((i + 1) * n / m)`, as in PyTorch.

    Args:
        q: The quantized input, of shape `(batch, *space, channels)`. Its parameters must not vary
            along the spatial axes.
        size: The spatial size of the result: one number, or one for each axis.
        channels_first: Whether the input and the result are `(batch, channels, *space)`.

    Returns:
        A `QTensor` with the parameters of `q`.
    """

    def run(q: QTensor, _: None) -> QTensor:
        sizes, codes = _adaptive_sizes(q, size), comparable(q)
        lowest = -math.inf if checks.is_float(codes) else jnp.iinfo(codes.dtype).min
        return pooled(q, _adaptive(codes, sizes, jnp.max, lowest))

    return in_channels_last(run, q, None, channels_first)


def adaptive_avg_pool(
    q: QTensor,
    size: int | Sequence[int],
    *,
    channels_first: bool = False,
    out_qparams: QParams | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """Take the mean of each of a given number of windows, as `adaptive_max_pool` places them.

    Args:
        q: The quantized input, of shape `(batch, *space, channels)`. Its parameters must not vary
            along the spatial axes.
        size: The spatial size of the result: one number, or one for each axis.
        channels_first: Whether the input and the result are `(batch, channels, *space)`.
        out_qparams: The parameters of the result, or None for a float32 result.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".

    Returns:
        A `QTensor` with `out_qparams`, or float32 values without them.
    """

    def run(q: QTensor, out_qparams: QParams | None) -> QTensor | Array:
        sizes = _adaptive_sizes(narrow_codes("q", q, 16), size)
        spans = [n if m == 1 else n // m + 2 for n, m in zip(q.shape[1:], sizes, strict=False)]
        require_summable(math.prod(spans), q, out_qparams)
        total = functools.partial(_adaptive, sizes=sizes, reduce=_sum, neutral=0)
        count = total(jnp.ones((1, *q.shape[1:-1], 1), jnp.int32))
        is_even = all(n % m == 0 for n, m in zip(q.shape[1:], sizes, strict=False))
        how = Average("adaptive", len(sizes), is_even)
        return from_sums(q, total, count, how, out_qparams, runtime(numerics))

    return in_channels_last(run, q, out_qparams, channels_first)


def global_max_pool(q: QTensor, *, keepdims: bool = False, channels_first: bool = False) -> QTensor:
    """Take the largest value of each channel over all spatial axes.

    Args:
        q: The quantized input, of shape `(batch, *space, channels)`. Its parameters must not vary
            along the spatial axes.
        keepdims: Whether to keep the spatial axes, with length 1.
        channels_first: Whether the input and the result are `(batch, channels, *space)`.

    Returns:
        A `QTensor` with the parameters of `q`. Its shape is `(batch, channels)` unless `keepdims`
        is set.
    """
    y = adaptive_max_pool(q, 1, channels_first=channels_first)
    return y if keepdims else y.reshape(q.shape[0], q.shape[1 if channels_first else -1])


def global_avg_pool(
    q: QTensor,
    *,
    keepdims: bool = False,
    channels_first: bool = False,
    out_qparams: QParams | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """Take the mean of each channel over all spatial axes.

    Args:
        q: The quantized input, of shape `(batch, *space, channels)`. Its parameters must not vary
            along the spatial axes.
        keepdims: Whether to keep the spatial axes, with length 1.
        channels_first: Whether the input and the result are `(batch, channels, *space)`.
        out_qparams: The parameters of the result, or None for a float32 result.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".

    Returns:
        A `QTensor` with `out_qparams`, or float32 values without them. Its shape is
        `(batch, channels)` unless `keepdims` is set.
    """
    first = 2 if channels_first else 1
    axes = tuple(range(first, first + spatial_rank("q", narrow_codes("q", q, 16))))
    return mean_over(
        q, axes, bool(keepdims), Average("adaptive", len(axes)), out_qparams, runtime(numerics)
    )


def pooled(q: QTensor, codes: Array) -> QTensor:
    """`codes`, which were selected along axes where the parameters of `q` do not vary.

    They may be `comparable` ones. A window that holds only padding gets the lowest code.
    """
    format = q.qparams.format
    if format.is_float:
        codes = jnp.maximum(codes.astype(jnp.float32), -format.largest).astype(format.codes)
    elif not format.is_plain:
        codes = jnp.maximum(codes, field_range(format)[0])
    return moved(q, codes, lambda layout: layout.resized(codes.shape))


def window_mean(
    q: QTensor,
    pooling: Pooling,
    counts_padding: bool,
    out_qparams: QParams | None,
    numerics: Numerics,
    overhang: tuple[int, ...] | None = None,
    channels_first: bool = False,
) -> QTensor | Array:
    axes, how = pooling.axes, Average("pool", q.ndim - 2, channels_first=channels_first)
    require_uniform("q", narrow_codes("q", q, 16), axes)
    is_global = pooling.window[1:-1] == q.shape[1:-1] and pooling.window[0] == 1
    if is_global and pooling.window[-1] == 1 and not any(map(any, pooling.padding)):
        return mean_over(q, axes, True, how, out_qparams, numerics)
    require_summable(math.prod(pooling.window), q, out_qparams)
    return _window_mean(q, pooling, counts_padding, overhang, how, out_qparams, numerics)


@jax.jit(static_argnums=(1, 2, 3, 4, 6))
def _window_mean(
    q: QTensor,
    pooling: Pooling,
    counts_padding: bool,
    overhang: tuple[int, ...] | None,
    how: Average,
    out_qparams: QParams | None,
    numerics: Numerics,
) -> QTensor | Array:
    total = functools.partial(window_sum, pooling=pooling)
    count = window_sizes(q.shape, pooling, counts_padding, overhang)
    if has_levels(q.qparams, out_qparams):
        return from_sums(q, total, count, how, out_qparams, numerics)
    source = grid(q.qparams, q.shape)
    out = output_grid(out_qparams, jax.eval_shape(total, q.values).shape)
    if out is None or out_qparams is None:
        return ratio(total(source.reals(q.values)), count)
    return QTensor(numerics.average_pool(q.values, total, count, how, source, out), out_qparams)


def window_sizes(
    shape: tuple[int, ...], pooling: Pooling, counts_padding: bool, overhang: Any = None
) -> Array:
    """The divisor of each window's sum. The last `overhang` of each axis' padding never counts."""
    if counts_padding and not any(overhang or ()):
        return jnp.asarray(math.prod(pooling.window), jnp.int32)
    sizes = [size if axis in pooling.axes else 1 for axis, size in enumerate(shape)]
    if counts_padding:
        sizes = [
            n + sum(pair) - e for n, pair, e in zip(sizes, pooling.padding, overhang, strict=True)
        ]
        pooling = pooling._replace(padding=tuple((0, extra) for extra in overhang))
    return lax.max(plain_window_sum(jnp.ones(sizes, jnp.int32), pooling), jnp.int32(1))


_window_max = jax.jit(window_max, static_argnums=1)


def _pooling(
    q: QTensor, window: Any, strides: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> tuple[Pooling, tuple[int, ...]]:
    rank = spatial_rank("q", q)
    require_uniform("q", q, range(1, rank + 1))
    window, dilation = per_axis("window", window, rank), per_axis("dilation", dilation, rank)
    strides = window if strides is None else per_axis("strides", strides, rank)
    extents = list(map(extent, window, dilation))
    pairs = padding_pairs(padding, q.shape[1:-1], extents, strides)
    sides = [(side, span) for pair, span in zip(pairs, extents, strict=True) for side in pair]
    if not isinstance(padding, str) and any(not 0 <= side < span for side, span in sides):
        raise ValueError(f"padding={padding} must be from 0 to less than the window {window}")
    is_same = str(padding).upper() in ("SAME", "SAME_LOWER")
    return spatial_pooling(window, strides, pairs, dilation, ceil_mode and not is_same)


def spatial_pooling(
    window: Sequence[int],
    strides: Sequence[int],
    pairs: Any,
    dilation: Sequence[int],
    ceil_mode: Any,
) -> tuple[Pooling, tuple[int, ...]]:
    """For `(batch, *space, channels)`, with how much of each axis' padding `ceil_mode` added."""
    # A last window counts if it starts before the padding.
    sides = zip(strides, map(extent, window, dilation), pairs, strict=True)
    overhang = [max(0, min(s - 1, n - 1 - p[1])) if ceil_mode else 0 for s, n, p in sides]
    grown = ((a, b + extra) for (a, b), extra in zip(pairs, overhang, strict=True))
    pooling = Pooling(
        (1, *window, 1), (1, *strides, 1), ((0, 0), *grown, (0, 0)), (1, *dilation, 1)
    )
    return pooling, (0, *overhang, 0)


def _adaptive_sizes(q: QTensor, size: Any) -> tuple[int, ...]:
    rank = spatial_rank("q", q)
    require_uniform("q", q, range(1, rank + 1))
    if 0 in q.shape[1:-1]:
        raise ValueError(f"q has no values to pool: got {checks.brief(q)}")
    return per_axis("size", size, rank)


def _sum(x: Array, axis: int) -> Array:
    return x.sum(axis, dtype=x.dtype)


@jax.jit(static_argnames=("sizes", "reduce", "neutral"))
def _adaptive(
    x: Array, sizes: tuple[int, ...], reduce: Callable[..., Array], neutral: float
) -> Array:
    for axis, m in enumerate(sizes, 1):
        before, n, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if n % m == 0:
            x = reduce(x.reshape(*before, m, n // m, *after), axis + 1)
            continue
        # Gather the widest window at each start, and blank what lies past its end.
        i, length = jnp.arange(m, dtype=jnp.int32)[:, None], jnp.asarray(n, jnp.int32)
        indices = i * length // m + jnp.arange(n // m + 2, dtype=jnp.int32)[None]
        windows = jnp.take(x, indices, axis, mode="clip")
        inside = lax.broadcast_in_dim(
            indices * m < (i + 1) * length, windows.shape, (axis, axis + 1)
        )
        x = reduce(jnp.where(inside, windows, x.dtype.type(neutral)), axis + 1)
    return x
