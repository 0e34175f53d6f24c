"""Convolutions and pools, on real values or on codes. LiteRT has them in two dimensions."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jqnn.interop.tflite_out.codes import dequantized
from jqnn.interop.tflite_out.writer import TFLiteWriter, integers
from jqnn.interop.writing.indexing import padded, sliced
from jqnn.interop.writing.tensors import Tensor, Unsupported, is_static
from jqnn.interop.writing.writer import Rule
from jqnn.kernels.pool import Pooling
from jqnn.kernels.windows import extent
from jqnn.ops.arguments import padding_pairs
from jqnn.ops.products.convolution import Geometry


def weight_for(w: TFLiteWriter, x: Tensor, weight: Tensor) -> Tensor:
    """As the kernel for `x` takes it: real values for real values, and else codes."""
    if x.params is None:
        return dequantized(w, weight)
    return w.in_four_bits(weight) if x.dtype == np.int8 else weight


def bias_type(x: Tensor, bias: Tensor) -> dict[str, Any]:
    """The option with which a layer of int16 codes sums in int32."""
    return {"quantized_bias_type": "INT32"} if (x.dtype, bias.dtype) == ("int16", "int32") else {}


def convolve(
    w: TFLiteWriter,
    like: Tensor,
    x: Tensor,
    kernel: Tensor,
    bias: Tensor,
    geometry: Geometry,
    clamp: str,
) -> Tensor:
    """`kernel` is `(out, *window, in // groups)`, and its scales vary along the first axis."""
    strides, padding, dilation, gaps, groups = geometry
    if x.ndim != 4:
        x, kernel, geometry = (_taller if x.ndim < 4 else _flatter)(w, like, x, kernel, geometry)
        plane = Tensor.of(
            "", like.replace(shape=(x.shape[0], *(1, *like.shape[1:])[-x.ndim + 1 :]))
        )
        y = convolve(w, plane.replace(params=like.params), x, kernel, bias, geometry, clamp)
        return w("reshape", y, shape=like.shape)
    spans = list(map(extent, kernel.shape[1:3], dilation))
    if max(gaps) > 1 and (found := _transposed(w, like, x, kernel, bias, geometry, clamp)):
        return found
    name = _padding_name(x.shape[1:3], spans, strides, padding) if max(gaps) == 1 else None
    if name is None:
        widths = [(*pair, gap - 1) for pair, gap in zip(padding, gaps, strict=True)]
        x = padded(w, x, [(0, 0, 0), *widths, (0, 0, 0)])
    options = _window(name or "VALID", strides, clamp)
    options |= {"dilation_h_factor": dilation[0], "dilation_w_factor": dilation[1]}
    if kernel.shape[-1] > 1 or groups == 1:
        options |= bias_type(x, bias)
        return w.emit("CONV_2D", like, x, weight_for(w, x, kernel), bias, **options)
    kernel = w("transpose", kernel, order=(3, 1, 2, 0))
    if kernel.params and not kernel.params.is_uniform:
        kernel = kernel.replace(params=dataclasses.replace(kernel.params, axis=3))
    options["depth_multiplier"] = kernel.shape[-1] // groups
    return w.emit("DEPTHWISE_CONV_2D", like, x, weight_for(w, x, kernel), bias, **options)


def _taller(
    w: TFLiteWriter, like: Tensor, x: Tensor, kernel: Tensor, geometry: Geometry
) -> tuple[Tensor, Tensor, Geometry]:
    """With one more axis, of length 1."""
    x, kernel = (w("reshape", t, shape=(t.shape[0], 1, *t.shape[1:])) for t in (x, kernel))
    strides, padding, dilation, gaps, groups = geometry
    sliding = (1, *strides), ((0, 0), *padding), (1, *dilation), (1, *gaps)
    return x, kernel, Geometry(*sliding, groups)


def _flatter(
    w: TFLiteWriter, like: Tensor, x: Tensor, kernel: Tensor, geometry: Geometry
) -> tuple[Tensor, Tensor, Geometry]:
    """With one axis less: its places join the batch, and its taps the channels."""
    strides, padding, dilation, gaps, groups = geometry
    stride, pair, spacing, gap = strides[0], padding[0], dilation[0], gaps[0]
    batch, _, *rest, channels = x.shape
    count, taps = like.shape[1], kernel.shape[1]
    x = w("reshape", x, shape=(batch, x.shape[1], math.prod(rest) * groups, channels // groups))
    x = padded(w, x, [(0, 0, 0), (*pair, gap - 1), (0, 0, 0), (0, 0, 0)])
    whole = [(0, size, 1) for size in x.shape]
    starts = range(0, taps * spacing, spacing)
    ranges = ([whole[0], (at, at + extent(count, stride), stride), *whole[2:]] for at in starts)
    x = w("concatenate", *(w("slice", x, ranges=each) for each in ranges), axis=3)
    x = w("reshape", x, shape=(batch * count, *rest, channels * taps))
    kernel = w("transpose", kernel, order=(0, *range(2, kernel.ndim - 1), 1, kernel.ndim - 1))
    kernel = w("reshape", kernel, shape=(*kernel.shape[:-2], math.prod(kernel.shape[-2:])))
    return x, kernel, Geometry(strides[1:], padding[1:], dilation[1:], gaps[1:], groups)


def _transposed(
    w: TFLiteWriter,
    like: Tensor,
    x: Tensor,
    kernel: Tensor,
    bias: Tensor,
    geometry: Geometry,
    clamp: str,
) -> Tensor | None:
    """With the kernel that multiplies none of the zeros, if that can do it."""
    strides, padding, dilation, gaps, groups = geometry
    window = kernel.shape[1:3]
    if max(*strides, *dilation, groups) > 1 or kernel.content is None or x.dtype == np.uint8:
        return None
    cut = [(size - 1 - a, size - 1 - b) for size, (a, b) in zip(window, padding, strict=True)]
    if not is_static(*like.shape[1:]) or np.min(cut) < 0:
        return None
    space = [size + a + b for size, (a, b) in zip(like.shape[1:3], cut, strict=True)]
    whole = like.replace(shape=(like.shape[0], *space, like.shape[3]))
    flipped = kernel.replace(source=np.flip(kernel.content, (1, 2)))
    flipped = flipped if x.params else dequantized(w, flipped)
    options = _window("VALID", gaps, clamp) | bias_type(x, bias)
    y = w.emit("TRANSPOSE_CONV", whole, integers(*whole.shape), flipped, x, bias, **options)
    return sliced(w, y, {axis: (a, y.shape[axis] - b) for axis, (a, b) in enumerate(cut, 1)})


def _window(padding: str, strides: Sequence[int], clamp: str) -> dict[str, Any]:
    steps = {"stride_h": strides[0], "stride_w": strides[1]}
    return {"padding": padding, **steps, "fused_activation_function": clamp}


def _padding_name(
    space: Sequence[Any], spans: Sequence[int], strides: Sequence[int], padding: Sequence[Any]
) -> str | None:
    """The padding of LiteRT's that meets the same values, if one does."""

    def windows(pairs: Sequence[Any]) -> list[tuple[Any, Any]]:
        """Where the first starts along each axis, and how many follow."""
        axes = zip(space, spans, strides, pairs, strict=True)
        return [(pair[0], (size + sum(pair) - span) // stride) for size, span, stride, pair in axes]

    own = {name: padding_pairs(name, space, spans, strides) for name in ("VALID", "SAME")}
    return next((name for name in own if windows(own[name]) == windows(padding)), None)


def pool(op: str, w: TFLiteWriter, like: Tensor, x: Tensor, pooling: Pooling, fill: Any) -> Tensor:
    """Padding counts as `fill`. Without one it does not count, which only "SAME" can say."""
    if max(pooling.dilation) > 1:
        raise Unsupported("LiteRT's pools have no dilation")
    like, axes = like.replace(params=x.params), pooling.axes
    if not axes:
        return x
    if x.ndim == 4 and set(axes) <= {1, 2}:
        window, strides = pooling.window[1:3], pooling.strides[1:3]
        name = _padding_name(x.shape[1:3], window, strides, pooling.padding[1:3])
        if name is None or (name == "SAME" and fill is not None and op != "MAX_POOL_2D"):
            if fill is None:
                raise Unsupported("LiteRT's pool can leave out only the padding that it calls SAME")
            x, name = w("pad", x, fill, widths=[(*p, 0) for p in pooling.padding]), "VALID"
        sizes = {"filter_height": window[0], "filter_width": window[1]}
        return w.emit(op, like, x, **_window(name, strides, "NONE"), **sizes)
    # Two neighbouring axes at a time. An average of codes would be rounded at each turn.
    first = axes[0]
    stop = first + 1 + (first + 1 in axes)
    if axes[-1] >= stop and x.params and op != "MAX_POOL_2D":
        raise Unsupported("LiteRT averages codes along at most two axes, which are neighbours")

    def plane(shape: Sequence[Any]) -> tuple[Any, ...]:
        middle = (*shape[first:stop], 1)[:2]
        return math.prod(x.shape[:first]), *middle, math.prod(x.shape[stop:])

    idle = (1, 1, (0, 0), 1)
    pairs = list(zip(pooling, idle, strict=True))
    now: Any = ((none, *(*own[first:stop], none)[:2], none) for own, none in pairs)
    later: Any = ((none,) * stop + tuple(own[stop:]) for own, none in pairs)
    flat = Tensor.of("", like.replace(shape=plane(like.shape)))
    y = pool(op, w, flat, w("reshape", x, shape=plane(x.shape)), Pooling(*now), fill)
    y = w("reshape", y, shape=(*like.shape[:stop], *x.shape[stop:]))
    return pool(op, w, like, y, Pooling(*later), fill)


def _max_pool(w: TFLiteWriter, like: Tensor, x: Tensor, *, pooling: Any) -> Tensor:
    if not (x.is_float or x.dtype.itemsize < 4):
        raise Unsupported(f"LiteRT has no pool of {x.dtype}")
    lowest = -math.inf if x.is_float else np.iinfo(x.dtype).min
    return pool("MAX_POOL_2D", w, like, x, Pooling(*pooling), lowest)


def average_pool(
    w: TFLiteWriter, like: Tensor, x: Tensor, *, pooling: Any, counts_padding: bool
) -> Tensor:
    if not (x.is_float or x.params):
        raise Unsupported(f"LiteRT has no pool of {x.dtype}")
    zero = x.params.zero_point if x.params else 0
    return pool("AVERAGE_POOL_2D", w, like, x, Pooling(*pooling), zero if counts_padding else None)


def _sum_pool(w: TFLiteWriter, like: Tensor, x: Tensor, *, pooling: Any) -> Tensor:
    means = w("avg_pool", x, pooling=pooling, counts_padding=True)
    return w("mul", means, math.prod(Pooling(*pooling).window))


RULES: dict[str, Rule] = {
    "max_pool": _max_pool,
    "min_pool": lambda w, _, x, *, pooling: w("neg", w("max_pool", w("neg", x), pooling=pooling)),
    "avg_pool": average_pool,
    "sum_pool": _sum_pool,
}
