"""Rules for the ops that only rearrange values. Codes keep their scale and zero point."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jqnn.interop.tflite_out.writer import TFLiteWriter, integers, is_same_grid, shape_of
from jqnn.interop.writing.indexing import sliced, spread
from jqnn.interop.writing.tensors import Tensor, Unsupported, constant, is_static
from jqnn.interop.writing.writer import Rule

_MOST_AXES = 5  # of PAD and STRIDED_SLICE


def _reshape(w: TFLiteWriter, like: Tensor, x: Tensor, *, shape: Sequence[Any]) -> Tensor:
    if x.shape == like.shape:
        return x
    if x.content is not None:
        return like.replace(source=x.content.reshape(shape))
    spanning = [size for size in x.shape if size != 1]
    if sum(not is_static(size) for size in shape) < 2 or spanning != [n for n in shape if n != 1]:
        return w.emit("RESHAPE", like, x, shape_of(shape))
    # RESHAPE works out only one size, but these need none.
    if ones := [axis for axis, size in enumerate(x.shape) if size == 1]:
        x = w.emit("SQUEEZE", x.replace(shape=tuple(spanning)), x, squeeze_dims=integers(*ones))
    for axis in (axis for axis, size in enumerate(shape) if size == 1):
        longer = x.replace(shape=(*x.shape[:axis], 1, *x.shape[axis:]))
        x = w.emit("EXPAND_DIMS", longer, x, integers(axis))
    return x


def _transpose(w: TFLiteWriter, like: Tensor, x: Tensor, *, order: Sequence[int]) -> Tensor:
    if x.content is not None:
        return like.replace(source=x.content.transpose(order))
    spanning = [axis for axis in order if x.shape[axis] != 1]
    if spanning == sorted(spanning):
        return w("reshape", x, shape=like.shape)
    return w.emit("TRANSPOSE", like, x, integers(*order))


def _broadcast(w: TFLiteWriter, like: Tensor, x: Tensor, *, shape: Sequence[Any]) -> Tensor:
    x = w("reshape", x, shape=(1,) * (like.ndim - x.ndim) + x.shape)
    if x.shape == like.shape:
        return x
    # Unlike BROADCAST_TO, TILE need not know the sizes that stay.
    repeats = [new if old == 1 else 1 for old, new in zip(x.shape, shape, strict=True)]
    return w.emit("TILE", like, x, w.sizes(*repeats))


def _reverse(w: TFLiteWriter, like: Tensor, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    for axis in axes:
        x = w.emit("REVERSE_V2", like, x, integers(axis))
    return x


def _slice(w: TFLiteWriter, like: Tensor, x: Tensor, *, ranges: Sequence[Any]) -> Tensor:
    whole = [tuple(each) == (0, size, 1) for each, size in zip(ranges, x.shape, strict=True)]
    if all(whole):
        return x
    _require_rank(x)
    kept = ((0, 0, 1) if is_whole else each for is_whole, each in zip(whole, ranges, strict=True))
    mask = sum(is_whole << axis for axis, is_whole in enumerate(whole))
    bounds = itertools.starmap(integers, zip(*kept, strict=True))
    return w.emit("STRIDED_SLICE", like, x, *bounds, begin_mask=mask, end_mask=mask)


def _split(w: TFLiteWriter, _: Any, x: Tensor, *, sizes: Sequence[Any], axis: int) -> list[Tensor]:
    ends = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [sliced(w, x, {axis: each}) for each in ends]


def _concatenate(w: TFLiteWriter, like: Tensor, *parts: Tensor, axis: int) -> Tensor:
    given = [x for x in parts if not x.is_empty]
    if (params := next((x.params for x in given if x.params), None)) is not None:
        given = [
            x if x.params and is_same_grid(x.params, params) else w.labelled(x, params)
            for x in given
        ]
    if len(given) == 1:
        return given[0]
    return w.emit("CONCATENATION", like.replace(params=params), *given, axis=axis)


def _pad(
    w: TFLiteWriter, like: Tensor, x: Tensor, fill: Tensor, *, widths: Sequence[Any]
) -> Tensor:
    if x.is_empty:
        return w("broadcast", fill, shape=like.shape)
    for axis, (_, _, gap) in enumerate(widths):
        x = spread(w, x, fill, axis, gap) if gap else x
    sides = integers(*(n for width in widths for n in width[:2])).reshape(-1, 2)
    cut = np.maximum(-sides, 0).tolist()
    x = sliced(w, x, {axis: (a, x.shape[axis] - b) for axis, (a, b) in enumerate(cut)})
    if not (sides > 0).any():
        return x
    _require_rank(x)
    like, zero = like.replace(params=x.params), x.params.zero_point.content if x.params else 0
    if fill.content is not None and fill.content == zero:
        return w.emit("PAD", like, x, np.maximum(sides, 0))
    fill = w.labelled(fill, x.params) if x.params else fill
    return w.emit("PADV2", like, x, np.maximum(sides, 0), fill)


def _dynamic_update_slice(
    w: TFLiteWriter, like: Tensor, x: Tensor, update: Tensor, *starts: Tensor
) -> Tensor:
    places = (w("reshape", w("convert", at, dtype="int32"), shape=(1,)) for at in starts)
    update = w.labelled(update, x.params) if x.params else update
    return w.emit("DYNAMIC_UPDATE_SLICE", x, x, update, w("concatenate", *places, axis=0))


def _iota(w: TFLiteWriter, like: Tensor, *, shape: Sequence[Any], axis: int, dtype: str) -> Tensor:
    along = [size if each == axis else 1 for each, size in enumerate(shape)]
    line = np.arange(*integers(shape[axis]), dtype=like.dtype).reshape(along)
    return w("broadcast", constant(line), shape=shape)


def _size(w: TFLiteWriter, like: Tensor, *, size: Any, dtype: str) -> Tensor:
    return w("convert", w("reshape", w.sizes(size), shape=()), dtype=like.dtype.name)


def _require_rank(x: Tensor) -> None:
    if x.ndim > _MOST_AXES:
        raise Unsupported(f"LiteRT's kernel takes up to {_MOST_AXES} axes, and it has {x.ndim}")


RULES: dict[str, Rule] = {
    "reshape": _reshape,
    "transpose": _transpose,
    "broadcast": _broadcast,
    "tile": lambda w, like, x, *, repeats: w.emit("TILE", like, x, w.sizes(*repeats)),
    "reverse": _reverse,
    "slice": _slice,
    "split": _split,
    "concatenate": _concatenate,
    "pad": _pad,
    "dynamic_update_slice": _dynamic_update_slice,
    "iota": _iota,
    "size": _size,
}
