"""Rules for pooling. ONNX pools all axes but the first two, so those have to hold still."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jqnn.interop.onnx_out.codes import dequantized
from jqnn.interop.onnx_out.rules.elementwise import is_nan
from jqnn.interop.onnx_out.writer import OnnxWriter
from jqnn.interop.writing.indexing import padded
from jqnn.interop.writing.tensors import Tensor, Unsupported, constant, is_static
from jqnn.interop.writing.writer import Rule
from jqnn.kernels.pool import Pooling

_IDLE = (1, 1, (0, 0), 1)  # the settings of an axis that is not pooled


def _pooled(
    op: str, w: OnnxWriter, like: Tensor, x: Tensor, pooling: Pooling, **attributes: Any
) -> Tensor:
    """The operator alone. An average reads codes as real values."""
    if not is_static(*pooling.window, *pooling.strides):
        raise Unsupported(f"ONNX needs a window of fixed size, got {pooling.window}")
    still = [axis for axis in range(x.ndim) if axis not in pooling.axes]
    if len(still) < 2 or x.ndim < 3:
        x, taller = w("reshape", x, shape=(1, *x.shape)), like.replace(shape=(1, *like.shape))
        settings: Any = ((idle, *rest) for idle, rest in zip(_IDLE, pooling, strict=True))
        pooling = Pooling(*settings)
        return w("reshape", _pooled(op, w, taller, x, pooling, **attributes), shape=like.shape)
    if x.ndim > 5:
        raise Unsupported(f"ONNX Runtime pools tensors of up to 5 axes, got {x.ndim}")
    lead = x.order[:2] if set(still) >= set(x.order[:2]) else (still[0], still[-1])
    x = w.arranged(x, (*lead, *(axis for axis in x.order if axis not in lead)))
    window, strides, padding, dilation = (x.stored(setting)[2:] for setting in pooling)
    attributes |= {"kernel_shape": window, "strides": strides}
    attributes["pads"] = [pair[side] for side in (0, 1) for pair in padding]
    if op == "AveragePool":
        x = dequantized(w, x)
    if max(dilation) > 1:
        attributes["dilations"] = dilation
        x = w.fenced(x, "DequantizeLinear")  # the integer kernel would refuse them
    return like.held_in(w.emit(op, w.fenced(x, "Pad") if x.is_float else x, **attributes), x.order)


def _fits(pooling: Pooling) -> bool:
    """Whether the operator can do the padding itself."""
    return is_static(*pooling.window) and all(
        is_static(side) and 0 <= side < window
        for window, pair in zip(pooling.window, pooling.padding, strict=True)
        for side in pair
    )


def _padded_apart(
    pooling: Pooling, pad: Callable[[Any], Tensor], kept: Sequence[Any] = ()
) -> tuple[Tensor, Pooling]:
    """Padding as a step of its own, but for the last `kept` of each axis."""
    pairs = list(zip(pooling.padding, kept or (0,) * len(pooling.padding), strict=True))
    x = pad([(before, after - extra, 0) for (before, after), extra in pairs])
    return x, pooling._replace(padding=tuple((0, extra) for _, extra in pairs))


def _covers_axes(x: Tensor, pooling: Pooling) -> bool:
    """Whether each window is the whole of every axis that it moves along."""
    return all(
        (pooling.window[axis], tuple(pooling.padding[axis])) == (x.shape[axis], (0, 0))
        for axis in pooling.axes
    )


def is_global(x: Tensor, pooling: Pooling) -> bool:
    return _covers_axes(x, pooling) and pooling.window[1:-1] == x.shape[1:-1]


def _max_pool(w: OnnxWriter, like: Tensor, x: Tensor, *, pooling: Sequence[Any]) -> Tensor:
    pooling = Pooling(*pooling)
    if not is_static(*pooling.window) and _covers_axes(x, pooling):
        return w("reshape", w("reduce_max", x, axes=pooling.axes), shape=like.shape)
    if not x.is_float and x.dtype not in (np.int8, np.uint8):
        if x.dtype.itemsize > 2:
            raise Unsupported(f"ONNX cannot pool {x.dtype}")
        maxima = w("max_pool", w("convert", x, dtype="float32"), pooling=pooling)
        return w("convert", maxima, dtype=x.dtype.name).replace(params=x.params)
    y = _maxima(w, like, x, pooling)
    if not (x.is_float and w.exact):
        return y
    # MaxPool passes over NaN, and never gives less than the lowest finite number.
    kinds = w("select", is_nan(w, x), w("convert", w("gt", x, -math.inf), dtype="uint8"), 2)
    found = w("max_pool", kinds, pooling=pooling)
    return w("select", w("eq", found, 2), w("select", w("eq", found, 0), y, -math.inf), math.nan)


def _maxima(w: OnnxWriter, like: Tensor, x: Tensor, pooling: Pooling) -> Tensor:
    if not _fits(pooling):
        lowest = -math.inf if x.is_float else jnp.iinfo(x.dtype).min
        x, pooling = _padded_apart(pooling, lambda widths: w("pad", x, lowest, widths=widths))
        x = w.fenced(x, "Pad").replace(params=like.params)
    return _pooled("MaxPool", w, like, x, pooling)


def _min_pool(w: OnnxWriter, like: Tensor, x: Tensor, *, pooling: Sequence[Any]) -> Tensor:
    flip = "neg" if x.is_float else "bitwise_not"
    return w(flip, w("max_pool", w(flip, x), pooling=pooling))


def average(
    w: OnnxWriter,
    like: Tensor,
    x: Tensor,
    *,
    pooling: Sequence[Any],
    counts_padding: bool,
    overhang: Sequence[int] | None = None,
) -> Tensor:
    """The means of real values or codes, in float32. The `overhang` of padding never counts."""
    pooling, like = Pooling(*pooling), like.replace(params=None)
    if not is_static(*pooling.window) and _covers_axes(x, pooling):
        return w("reshape", w("mean", dequantized(w, x), axes=pooling.axes), shape=like.shape)
    if counts_padding and (any(overhang or ()) or not _fits(pooling)):
        x, pooling = _padded_apart(pooling, lambda widths: padded(w, x, widths), overhang or ())
        counts_padding = False
    if _fits(pooling):
        return _pooled("AveragePool", w, like, x, pooling, count_include_pad=int(counts_padding))
    along = [size if axis in pooling.axes else 1 for axis, size in enumerate(x.shape)]
    reals = dequantized(w, x)
    ones = w("broadcast", constant(np.float32(1)), shape=along)
    sums, counts = (w("sum_pool", each, pooling=pooling) for each in (reals, ones))
    return w("div", sums, w("max", w("convert", counts, dtype=sums.dtype.name), 1))


def adaptive_average(w: OnnxWriter, x: Tensor, size: Sequence[int]) -> Tensor:
    """Uneven windows, as a product with a matrix of their shares along each spatial axis."""
    for m in size:
        n, shape = x.shape[1], (x.shape[1], m)
        place, window = (w("iota", shape=shape, axis=axis, dtype="int32") for axis in (0, 1))
        after_start = w("gt", w("mul", w("add", place, 1), m), w("mul", window, n))
        before_end = w("lt", w("mul", place, m), w("mul", w("add", window, 1), n))
        inside = w("convert", w("bitwise_and", after_start, before_end), dtype="float32")
        counts = w("reshape", w("reduce_sum", inside, axes=(0,)), shape=(1, m))
        axes = (((1,), (0,)), ((), ()))
        x = w("dot", x, w("div", inside, counts), axes=axes, dtype="float32", precision=None)
    return w("transpose", x, order=(0, *range(2, x.ndim), 1))


def _sum_pool(w: OnnxWriter, like: Tensor, x: Tensor, *, pooling: Sequence[Any]) -> Tensor:
    if not x.is_float:
        return _sum_of_slices(w, like, x, Pooling(*pooling))
    means = average(w, like, x, pooling=pooling, counts_padding=True)
    return w("mul", means, math.prod(Pooling(*pooling).window))


def _sum_of_slices(w: OnnxWriter, like: Tensor, x: Tensor, pooling: Pooling) -> Tensor:
    if not is_static(*pooling.window):
        raise Unsupported(f"ONNX needs a window of fixed size, got {pooling.window}")
    x = w("pad", x, 0, widths=[(*pair, 0) for pair in pooling.padding])
    for axis in pooling.axes:
        stride, gap = pooling.strides[axis], pooling.dilation[axis]
        reach, whole = (like.shape[axis] - 1) * stride + 1, [(0, size, 1) for size in x.shape]
        taps = [
            w("slice", x, ranges=[*whole[:axis], (i, i + reach, stride), *whole[axis + 1 :]])
            for i in range(0, pooling.window[axis] * gap, gap)
        ]
        x = functools.reduce(functools.partial(w, "add"), taps)
    return x


RULES: dict[str, Rule] = {
    "max_pool": _max_pool,
    "min_pool": _min_pool,
    "avg_pool": average,
    "sum_pool": _sum_pool,
}
