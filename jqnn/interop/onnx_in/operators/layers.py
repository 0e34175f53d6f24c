"""ONNX's convolutions, matrix products and pools on floats, and the geometry of their windows."""

from typing import Any, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim

from jqnn.core.qtensor import QTensor
from jqnn.graph.calls import call
from jqnn.interop.arrays import (
    channels_first,
    channels_last,
    flipped_weight,
    float_conv,
    float_linear,
    max_pool,
    same_rank,
    transposed_weight,
    window_mean,
)
from jqnn.interop.onnx_in.operators.shapes import reshaped
from jqnn.interop.onnx_in.values import Value, is_known, traced
from jqnn.interop.operators import Operator
from jqnn.kernels.pool import Pooling
from jqnn.kernels.windows import Pairs, extent
from jqnn.ops.arguments import padding_pairs, per_axis
from jqnn.ops.pooling import spatial_pooling
from jqnn.ops.products.convolution import Geometry

_AUTO_PADS = {"VALID": "VALID", "SAME_UPPER": "SAME", "SAME_LOWER": "SAME_LOWER"}
PADDING = {"auto_pad": ("NOTSET", *_AUTO_PADS)}
_POOL_LIMIT = "not with both dilations and SAME padding"


class Window(TypedDict, total=False):
    """The attributes that every sliding operator has."""

    auto_pad: str
    dilations: tuple[int, ...]
    kernel_shape: tuple[int, ...]
    pads: tuple[int, ...]
    strides: tuple[int, ...]


def _sliding(space: Any, taps: Any, window: Window) -> tuple[Any, Pairs, Any]:
    """The strides, padding and dilation."""
    rank = len(space)
    strides = per_axis("strides", window.get("strides", 1), rank)
    dilation = per_axis("dilations", window.get("dilations", 1), rank)
    pads = window.get("pads", (0,) * 2 * rank)
    explicit = list(zip(pads[:rank], pads[rank:], strict=True))
    padding = _AUTO_PADS.get(window.get("auto_pad", ""), explicit)
    return (
        strides,
        padding_pairs(padding, space, list(map(extent, taps, dilation)), strides),
        dilation,
    )


def _from_first_window(x: Any, taps: Any, window: Window, lag: int) -> Any:
    """A channels-last tensor, from where its first window starts.

    Strides that are wider than the window make the padding of SAME negative, and the runtime skips
    about half of that. Its convolutions have a `lag` of one beside its pools.
    """
    if not (mode := window.get("auto_pad", "")).startswith("SAME"):
        return x
    lag += mode == "SAME_LOWER"
    strides = per_axis("strides", window.get("strides", 1), len(taps))
    codes = x.values if isinstance(x, QTensor) else x
    for axis, (span, stride) in enumerate(zip(taps, strides, strict=True), 1):
        if stride - span - lag > 1:
            size = x.shape[axis]
            start = max_dim(0, (size - 1) % stride + 1 - span - lag) // 2
            # Its end is filled up, so that an open size stays as it is. No window gets there.
            widths = [(0, stride * (a == axis), 0) for a in range(x.ndim)]
            filled = lax.pad(traced(codes), np.zeros((), codes.dtype), widths)
            codes = lax.slice_in_dim(filled, start, start + size, axis=axis)
    return QTensor(codes, x.qparams) if isinstance(x, QTensor) else codes


def conv_operands(x: Any, w: Any, group: int, window: Window) -> tuple[Any, Any, Geometry]:
    """Channels last."""
    geometry = Geometry(*_sliding(x.shape[2:], w.shape[2:], window), (1,) * (x.ndim - 2), group)
    spans = list(map(extent, w.shape[2:], geometry.dilation))
    x = _from_first_window(channels_last(x), spans, window, lag=1)
    return x, transposed_weight(w, (*range(2, w.ndim), 1, 0)), geometry


def pooling_of(x: Any, ceil_mode: int, window: Window) -> tuple[Any, Pooling, tuple[int, ...]]:
    """For a channels-last tensor: what to pool, how, and the padding that `ceil_mode` added."""
    taps, is_same = window["kernel_shape"], window.get("auto_pad", "").startswith("SAME")
    strides, pairs, dilation = _sliding(x.shape[1:-1], taps, window)
    if is_same and any(gap > 1 < size for gap, size in zip(dilation, taps, strict=True)):
        raise ValueError(
            f"dilations={dilation} with auto_pad={window['auto_pad']!r} is not supported: "
            "ONNX Runtime pads that otherwise than the standard"
        )
    pooling, overhang = spatial_pooling(taps, strides, pairs, dilation, ceil_mode and not is_same)
    return _from_first_window(x, taps, window, lag=0), pooling, overhang


def _is_weight(value: Value) -> bool:
    return isinstance(value, QTensor) or is_known(value)


def _convolved(x: Value, w: Value, bias: Value, geometry: Geometry) -> Array:
    bias = None if bias is None else traced(bias)
    return channels_first(float_conv(x, traced(w), bias, geometry))


def _conv(
    x: Value, w: Value, bias: Value = None, *, group: int = 1, **window: Unpack[Window]
) -> Any:
    x, w, geometry = conv_operands(traced(x), w, group, window)
    return _convolved(x, w, bias, geometry)


def _conv_transpose(
    x: Value,
    w: Value,
    bias: Value = None,
    *,
    group: int = 1,
    output_padding: Any = None,
    output_shape: Any = None,
    **window: Unpack[Window],
) -> Array:
    """A convolution of the spread input with the reversed kernel."""
    taps, space, rank = w.shape[2:], x.shape[2:], x.ndim - 2
    mode = window.pop("auto_pad", "NOTSET")
    strides, cuts, dilation = _sliding(space, taps, window)
    padding = []
    for axis, (before, after) in enumerate(cuts):
        reach = extent(taps[axis], dilation[axis]) - 1
        extra = output_padding[axis] if output_padding else 0
        if output_shape is not None or mode.startswith("SAME"):
            whole = extent(space[axis], strides[axis]) + reach + extra
            # For SAME the runtime only cuts, even where that leaves less than size * stride.
            same = max(0, reach + extra + 1 - strides[axis])
            cut = same if output_shape is None else whole - output_shape[axis - rank]
            before = max(0, cut // 2 if mode == "SAME_UPPER" else cut - cut // 2)
            after = cut - before
        padding.append((reach - before, reach - after + extra))
    with jax.ensure_compile_time_eval():
        w = flipped_weight(w, group)
    geometry = Geometry((1,) * rank, tuple(padding), dilation, strides, group)
    return _convolved(channels_last(traced(x)), w, bias, geometry)


def matmul(a: Value, b: Value, bias: Value = None) -> Array:
    """`bias` is a vector."""
    a, bias = traced(a), None if bias is None else traced(bias)
    if _is_weight(b) and b.ndim == 2:
        return float_linear(a, traced(b), bias)
    b = traced(b).astype(a.dtype)
    y = jnp.matmul(*(same_rank(a, b) if min(a.ndim, b.ndim) > 1 else (a, b)))
    return y if bias is None else jnp.add(*same_rank(y, bias))


def swapped(x: Value, is_swapped: int) -> Value:
    return transposed_weight(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)) if is_swapped else x


def _gemm(
    a: Value,
    b: Value,
    c: Value = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    a, b = swapped(a, transA), swapped(b, transB)
    if c is not None and alpha == beta == 1 and c.shape in ((b.shape[1],), (1, b.shape[1])):
        return matmul(a, b, reshaped(c, b.shape[1:]))
    y = matmul(a, b) if alpha == 1 else matmul(a, b) * alpha
    return y if c is None or beta == 0 else jnp.add(*same_rank(y, traced(c) * beta))


def _max_pool(x: Value, *, ceil_mode: int = 0, **window: Unpack[Window]) -> Array:
    x, pooling, _ = pooling_of(channels_last(traced(x)), ceil_mode, window)
    return channels_first(max_pool(x, pooling))


def _average_pool(
    x: Value, *, ceil_mode: int = 0, count_include_pad: int = 0, **window: Unpack[Window]
) -> Array:
    x, pooling, overhang = pooling_of(channels_last(traced(x)), ceil_mode, window)
    counts_padding = bool(count_include_pad) and any(
        sum(pair) > extra for pair, extra in zip(pooling.padding, overhang, strict=True)
    )
    if counts_padding and any(overhang):
        return channels_first(window_mean(x, pooling, True, overhang))
    return channels_first(call("avg_pool", x, pooling=pooling, counts_padding=counts_padding))


def _global(reduce: Any) -> Operator:
    return Operator(lambda x: reduce(traced(x), tuple(range(2, x.ndim)), keepdims=True))


OPERATORS = {
    "Conv": Operator(_conv, allowed=PADDING),
    "ConvTranspose": Operator(_conv_transpose, allowed=PADDING),
    "MatMul": Operator(lambda a, b: matmul(a, b)),
    "Gemm": Operator(_gemm),
    "Einsum": Operator(lambda *xs, equation: jnp.einsum(equation, *map(traced, xs))),
    "MaxPool": Operator(_max_pool, _POOL_LIMIT, {**PADDING, "outputs": (1,)}, ("storage_order",)),
    "AveragePool": Operator(_average_pool, _POOL_LIMIT, PADDING),
    "GlobalAveragePool": _global(jnp.mean),
    "GlobalMaxPool": _global(jnp.max),
    "com.microsoft.FusedMatMul": Operator(
        lambda a, b, *, alpha=1.0, transA=0, transB=0: (
            matmul(swapped(a, transA), swapped(b, transB)) * alpha
        ),
        allowed={"transBatchA": (0,), "transBatchB": (0,)},
    ),
}
