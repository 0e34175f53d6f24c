"""Rules for the ops that move values to fixed places."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jqnn.interop.onnx_out.writer import OnnxWriter, integers
from jqnn.interop.writing.indexing import spread
from jqnn.interop.writing.tensors import Tensor, is_static
from jqnn.interop.writing.writer import Rule

_BEFORE_FIRST = np.iinfo(np.int64).min


def _transpose(w: OnnxWriter, like: Tensor, x: Tensor, *, order: Sequence[int]) -> Tensor:
    return like.replace(source=x.source, order=tuple(map(list(order).index, x.order)))


def _reshape(w: OnnxWriter, like: Tensor, x: Tensor, *, shape: Sequence[Any]) -> Tensor:
    if x.shape == like.shape:
        return x
    if x.content is not None:
        return like.replace(source=x.content.reshape(shape))
    # An axis of length 1 can lie anywhere.
    spanning = [axis for axis in x.order if x.shape[axis] != 1]
    x = x if spanning == sorted(spanning) else w.arranged(x)
    if sum(not is_static(size) for size in shape) > 1:  # one may be 0 when the model runs
        return like.held_in(w.emit("Reshape", x, w.sizes(shape), allowzero=1))
    shape = [size if is_static(size) else -1 for size in shape]
    return like.held_in(w.emit("Reshape", x, w.sizes(shape)))


def _broadcast(w: OnnxWriter, like: Tensor, x: Tensor, *, shape: Sequence[Any]) -> Tensor:
    x = w("reshape", x, shape=(1,) * (like.ndim - x.ndim) + x.shape)
    if x.shape == like.shape:
        return x
    growth = [new if old == 1 else 1 for old, new in zip(x.shape, shape, strict=True)]
    return like.held_in(w.emit("Expand", x, w.sizes(x.stored(growth))), x.order)


def _tile(w: OnnxWriter, like: Tensor, x: Tensor, *, repeats: Sequence[Any]) -> Tensor:
    return like.held_in(w.emit("Tile", x, w.sizes(x.stored(repeats))), x.order)


def _reverse(w: OnnxWriter, like: Tensor, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    if not axes:
        return x
    last, end = (integers(*[index] * len(axes)) for index in (-1, _BEFORE_FIRST))
    places = integers(*(x.places[axis] for axis in axes))
    return x.held_in(w.emit("Slice", x, last, end, places, last))


def _slice(w: OnnxWriter, like: Tensor, x: Tensor, *, ranges: Sequence[Any]) -> Tensor:
    axes = [axis for axis, each in enumerate(ranges) if tuple(each) != (0, x.shape[axis], 1)]
    if not axes:
        return x
    starts, ends, steps = map(w.sizes, zip(*(ranges[axis] for axis in axes), strict=True))
    places = integers(*(x.places[axis] for axis in axes))
    return like.held_in(w.emit("Slice", x, starts, ends, places, steps), x.order)


def _split(
    w: OnnxWriter, likes: list[Tensor], x: Tensor, *, sizes: Sequence[Any], axis: int
) -> list[Tensor]:
    names = w.emit_many("Split", len(likes), x, w.sizes(sizes), axis=x.places[axis])
    return [like.held_in(name, x.order) for like, name in zip(likes, names, strict=True)]


def _concatenate(w: OnnxWriter, like: Tensor, *parts: Tensor, axis: int) -> Tensor:
    operands, order = w.aligned(*(x for x in parts if not x.is_empty))
    return like.held_in(w.emit("Concat", *operands, axis=order.index(axis % like.ndim)), order)


def _pad(w: OnnxWriter, like: Tensor, x: Tensor, fill: Tensor, *, widths: Sequence[Any]) -> Tensor:
    if x.is_empty:
        return w("broadcast", fill, shape=like.shape)
    for axis, (_, _, gap) in enumerate(widths):
        x = spread(w, x, fill, axis, gap) if gap else x
    before, after = ([width[side] for width in widths] for side in (0, 1))
    if all(size == 0 for size in (*before, *after)):
        return like.replace(source=x.source, order=x.order)
    pads = w.sizes(x.stored(before) + x.stored(after))
    if x.dtype.itemsize == 2 and not x.is_float:  # ONNX Runtime has no kernel for these
        name = w.emit("Pad", w.unpacked(x, np.int32), pads, w.unpacked(fill, np.int32))
        return w.packed(name, np.int32, like.replace(order=x.order))
    return like.held_in(w.emit("Pad", x, pads, fill), x.order)


RULES: dict[str, Rule] = {
    "transpose": _transpose,
    "reshape": _reshape,
    "broadcast": _broadcast,
    "tile": _tile,
    "reverse": _reverse,
    "slice": _slice,
    "split": _split,
    "concatenate": _concatenate,
    "pad": _pad,
}
