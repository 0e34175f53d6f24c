"""Pooling and interpolation, of floats and of quantized tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.core.qparams import grid
from jqnn.core.qtensor import QTensor
from jqnn.interop.arrays import channels_first, channels_last, max_pool, window_mean
from jqnn.interop.operators import Operator
from jqnn.interop.torch_in.operators.shapes import on_codes
from jqnn.interop.torch_in.steps import GENERAL, OpContext
from jqnn.kernels.pool import Pooling
from jqnn.numerics.exact import as_float, product, ratio
from jqnn.ops.pooling import spatial_pooling

Sizes = Sequence[int]


def _spatial(function: Callable[..., Any], rank: int) -> Callable[..., Any]:
    """An operator from a function of `(batch, *space, channels)`. PyTorch's batch is optional."""

    def run(call: OpContext, x: Any, *arguments: Any) -> Any:
        if x.ndim == rank + 1:
            return run(call, x.reshape(1, *x.shape), *arguments)[0]
        return channels_first(function(call, channels_last(x), *arguments))

    return run


def _pooling(
    rank: int, window: Sizes, strides: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> tuple[Pooling, tuple[int, ...]]:
    """With how far `ceil_mode` lets the last window hang over the padding."""
    window, strides, padding, dilation = (
        np.broadcast_to(sizes, rank).tolist()
        for sizes in (window, strides or window, padding, dilation)
    )
    pairs = [(side, side) for side in padding]
    return spatial_pooling(window, strides, pairs, dilation, ceil_mode)


def _max_pool(_: OpContext, x: Any, *settings: Any) -> Any:
    return max_pool(x, _pooling(x.ndim - 2, *settings)[0])


def _avg_pool(
    call: OpContext,
    x: Any,
    window: Sizes,
    strides: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    counts_padding: bool,
    _: None,
) -> Any:
    pooling, overhang = _pooling(x.ndim - 2, window, strides, padding, [1], ceil_mode)
    if not isinstance(x, QTensor):
        return window_mean(x, pooling, counts_padding, overhang)
    if call.uses_qnnpack(x) and x.ndim == 4 and not ceil_mode:
        return call.ops.avg_pool(x, pooling, True, x.qparams)  # whatever it was asked to count
    options = {"overhang": overhang, "channels_first": not call.layout.is_channels_last}
    return GENERAL.avg_pool(x, pooling, counts_padding, x.qparams, **options)


def _adaptive(reduce: Callable[..., Array], x: Array, sizes: Sizes) -> Array:
    for axis, m in enumerate(sizes, 1):
        n = x.shape[axis]
        windows = (
            lax.slice_in_dim(x, i * n // m, -(-(i + 1) * n // m), axis=axis) for i in range(m)
        )
        x = jnp.concatenate([reduce(window, axis, keepdims=True) for window in windows], axis)
    return x


def _adaptive_avg_pool(call: OpContext, x: Any, sizes: Sizes) -> Any:
    if not isinstance(x, QTensor):
        if all(size == 1 for size in sizes):
            return x.mean(tuple(range(1, x.ndim - 1)), keepdims=True)
        pairs = list(zip(x.shape[1:-1], sizes, strict=True))
        if any(not isinstance(n, int) or n % m for n, m in pairs):
            return _adaptive(jnp.mean, x, sizes)
        return _avg_pool(call, x, [n // m for n, m in pairs], (), [0], False, True, None)
    if call.layout.is_channels_last:
        return call.ops.adaptive_avg_pool(x, sizes, x.qparams)
    # One channel at a time, as PyTorch's scalar loop takes them.
    planes = channels_first(x).reshape(x.shape[0] * x.shape[-1], *x.shape[1:-1], 1)
    y = call.ops.adaptive_avg_pool(planes, sizes, x.qparams)
    return channels_last(y.reshape(x.shape[0], x.shape[-1], *sizes))


def _max_pool_with_indices(rank: int, call: OpContext, *arguments: Any) -> tuple[Any, None]:
    return _spatial(_max_pool, rank)(call, *arguments), None


def _adaptive_max_pool(call: OpContext, x: Any, sizes: Sizes) -> tuple[Any, None]:
    pool = _spatial(on_codes(functools.partial(_adaptive, jnp.max)), len(sizes))
    return pool(call, x, sizes), None


def _step(n: Any, m: Any, factor: float | None, follows_sizes: Any) -> Array:
    """How far the input moves for each output."""
    by_sizes = ratio(jnp.asarray(n), jnp.asarray(m))
    return jnp.where(follows_sizes, by_sizes, np.float32(1 / factor)) if factor else by_sizes


def _are_equal(these: Sizes, those: Sizes) -> Array:
    """Open sizes are compared when the model runs."""
    return (jnp.stack([jnp.asarray(a - b) for a, b in zip(these, those, strict=True)]) == 0).all()


def _nearest(offset: float, call: OpContext, x: Any, sizes: Sizes, *factors: float | None) -> Any:
    """Some kernels ignore a factor that leaves a size as it is, or that only doubles it."""
    is_coded, y = isinstance(x, QTensor), x
    has_shortcuts = call.layout.is_channels_last and x.shape[1] > 3
    if len(sizes) == 2 and not has_shortcuts:
        has_shortcuts = jnp.asarray(sum(sizes)) <= 128
    for axis, (m, factor) in enumerate(zip(sizes, factors, strict=True), 2):
        n = x.shape[axis]
        if is_coded:
            follows_sizes = _are_equal(sizes, x.shape[2:])
        else:
            is_plain = _are_equal([m], [n]) | _are_equal([m], [2 * n])
            follows_sizes = is_plain & has_shortcuts & (offset == 0)
        step = _step(n, m, factor, follows_sizes)
        positions = product(as_float(jnp.arange(m)) + offset, step).astype(jnp.int32)
        y = on_codes(functools.partial(jnp.take, mode="clip"))(call, y, positions, axis)
    return y


def _linear(call: OpContext, x: Any, sizes: Sizes, aligns: bool, *factors: float | None) -> Any:
    y = as_float(x.values) if isinstance(x, QTensor) else x
    for axis, (m, factor) in reversed(list(enumerate(zip(sizes, factors, strict=True), 2))):
        n, i = x.shape[axis], as_float(jnp.arange(m))
        if aligns:
            positions = product(i, ratio(jnp.asarray(n - 1), jnp.maximum(jnp.asarray(m - 1), 1)))
        else:
            # Floats keep each axis whose size stays. Codes are kept only whole, and channels first.
            is_kept = _are_equal([m], [n])
            if isinstance(x, QTensor):
                is_kept = _are_equal(sizes, x.shape[2:]) & (not call.layout.is_channels_last)
            positions = jnp.maximum(product(i + 0.5, _step(n, m, factor, is_kept)) - 0.5, 0)
        below = positions.astype(jnp.int32)
        low, high = (jnp.take(y, index, axis, mode="clip") for index in (below, below + 1))
        y = low + (high - low) * lax.broadcast_in_dim(positions - below, low.shape, (axis,))
    return QTensor(grid(x.qparams, ()).rounded(y), x.qparams) if isinstance(x, QTensor) else y


_ALSO_1D = {2: "It covers the 1-D form too.", 3: ""}
_QNNPACK_PADDING = "Under qnnpack, padding always counts unless `ceil_mode` is set."
_ONE_STEP = "Quantized results can be one step off."

OPERATORS = {
    **{f"aten::max_pool{n}d": Operator(_spatial(_max_pool, n)) for n in (1, 2, 3)},
    **{f"quantized::max_pool{n}d": Operator(_spatial(_max_pool, n)) for n in (1, 2)},
    **{
        f"aten::avg_pool{n}d": Operator(_spatial(_avg_pool, n), note, {"divisor_override": (None,)})
        for n, note in {2: f"{_ALSO_1D[2]} {_QNNPACK_PADDING}", 3: ""}.items()
    },
    **{
        f"aten::{name}{n}d": Operator(_spatial(_adaptive_avg_pool, n), note)
        for name in ("adaptive_avg_pool", "_adaptive_avg_pool")
        for n, note in _ALSO_1D.items()
    },
    **{
        f"aten::max_pool{n}d_with_indices": Operator(
            functools.partial(_max_pool_with_indices, n), "Its indices are not returned."
        )
        for n in (2, 3)
    },
    **{
        f"aten::adaptive_max_pool{n}d": Operator(
            _adaptive_max_pool, "Its indices are not returned."
        )
        for n in (1, 2, 3)
    },
    **{
        f"aten::{name}{n}d": Operator(functools.partial(_nearest, offset))
        for name, offset in (("upsample_nearest", 0.0), ("_upsample_nearest_exact", 0.5))
        for n in (1, 2, 3)
    },
    "aten::upsample_linear1d": Operator(_linear),
    "aten::upsample_bilinear2d": Operator(_linear, _ONE_STEP),
    "aten::upsample_trilinear3d": Operator(_linear),
}
