"""Rules for the ops that reduce, scan or order values along axes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jqnn.interop.onnx_out.rules.elementwise import computed, is_nan, is_negative
from jqnn.interop.onnx_out.tensors import ASK_INEXACT
from jqnn.interop.onnx_out.writer import OnnxWriter, integers, working_type
from jqnn.interop.writing.tensors import Tensor, Unsupported, is_static
from jqnn.interop.writing.writer import Rule


def reduced(op: str, w: OnnxWriter, x: Tensor, axes: Sequence[int], dtype: Any = None) -> Tensor:
    """The ONNX operator alone, which works in `dtype`."""
    if not axes:
        return x
    dtype, places = dtype or working_type(x.dtype), integers(*(x.places[axis] for axis in axes))
    name = w.emit(op, w.unpacked(x, dtype), places, keepdims=0)
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    return w.packed(name, dtype, x.replace(shape=shape, order=_order_without(x, axes)))


def _sum(w: OnnxWriter, like: Tensor, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    # ONNX Runtime's sums of integers saturate, where XLA's wrap around as the cast back does.
    return reduced("ReduceSum", w, x, axes, None if x.is_float else np.dtype(np.int64))


def _product(w: OnnxWriter, like: Tensor, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    """Its products saturate too, so those of integers are made by halves."""
    if x.is_float or x.is_empty or not w.exact:
        return reduced("ReduceProd", w, x, axes)
    for axis in axes:
        if not is_static(x.shape[axis]):
            raise Unsupported(f"ONNX Runtime saturates a product of {x.dtype}; {ASK_INEXACT}")
        while (length := x.shape[axis]) > 1:
            x = w("pad", x, 1, widths=[(0, length % 2 * (a == axis), 0) for a in range(x.ndim)])
            x = w("mul", *w("split", x, sizes=(x.shape[axis] // 2,) * 2, axis=axis))
    return w("reshape", x, shape=like.shape)


def _extreme(op: str, w: OnnxWriter, like: Tensor, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    y = reduced(op, w, x, axes)
    if not (x.is_float and w.exact):
        return y
    return w("select", w("reduce_or", is_nan(w, x), axes=axes), y, math.nan)


def _mean(w: OnnxWriter, like: Tensor, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    count = math.prod(x.shape[axis] for axis in axes)
    if is_static(count) and count:
        return reduced("ReduceMean", w, w("convert", x, dtype=like.dtype.name), axes)
    # ReduceMean of nothing is 0, not NaN.
    sums = w("reduce_sum", w("convert", x, dtype=working_type(like.dtype).name), axes=axes)
    return w("convert", w("div", sums, count), dtype=like.dtype.name)


def _logical(op: str, w: OnnxWriter, like: Tensor, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    if x.dtype != bool:
        raise Unsupported(f"ONNX cannot reduce the bits of {x.dtype}")
    # The maximum of nothing is negative.
    return w("gt", reduced(op, w, w("convert", x, dtype="int32"), axes), 0)


def _index_of(op: str, w: OnnxWriter, like: Tensor, x: Tensor, *, axis: int, dtype: str) -> Tensor:
    name = w.emit(op, w.unpacked(x, working_type(x.dtype)), axis=x.places[axis], keepdims=0)
    index = w.packed(name, np.int64, like.replace(order=_order_without(x, [axis])))
    if not (x.is_float and w.exact):
        return index
    nans = is_nan(w, x)
    first = w("argmax", nans, axis=axis, dtype=dtype)
    return w("select", w("reduce_or", nans, axes=(axis % x.ndim,)), index, first)


def _order_without(x: Tensor, axes: Sequence[int]) -> tuple[int, ...]:
    kept = [axis for axis in x.order if axis not in [each % x.ndim for each in axes]]
    return tuple(map(sorted(kept).index, kept))


def _cumsum(w: OnnxWriter, like: Tensor, x: Tensor, *, axis: int, reverse: bool) -> Tensor:
    dtype = working_type(x.dtype)
    name = w.emit("CumSum", w.unpacked(x, dtype), np.int64(x.places[axis]), reverse=int(reverse))
    return w.packed(name, dtype, x)


def _softmax(w: OnnxWriter, like: Tensor, x: Tensor, *, axis: int) -> Tensor:
    return computed("Softmax", w, like, x, axis=x.places[axis])


def _rank(
    w: OnnxWriter, likes: list[Tensor], x: Tensor, *, k: Any, axis: int, largest: bool | None = None
) -> list[Tensor]:
    """Without `largest` it is `lax.top_k`, for which -0.0 is less than 0.0."""
    values, indices = (like.replace(order=x.order) for like in likes)
    dtype, count = working_type(x.dtype), w.sizes([values.shape[axis]])
    is_keyed = x.is_float and w.exact
    keys = _keys(w, x, signs_zeros=largest is None) if is_keyed else w.unpacked(x, dtype)
    picked, places = w.emit_many(
        "TopK", 2, keys, count, axis=x.places[axis], largest=int(largest is not False)
    )
    if is_keyed:
        values = values.held_in(w.emit("GatherElements", x, places, axis=x.places[axis]))
    else:
        values = w.packed(picked, dtype, values)
    return [values, w.packed(places, np.int64, indices)]


def _keys(w: OnnxWriter, x: Tensor, signs_zeros: bool) -> str:
    """In float64, which has room for NaN above infinity. ONNX does not say where NaN sorts."""
    limits = np.finfo(np.float64)
    keys = w.emit("Min", w.unpacked(x, np.float64), limits.max)
    if signs_zeros:
        keys = w.emit("Sub", keys, w.emit("Where", is_negative(w, x), limits.tiny, np.float64(0)))
    return w.emit("Where", is_nan(w, x), np.float64(math.inf), keys)


def _sort(
    w: OnnxWriter, likes: list[Tensor], *inputs: Tensor, axis: int, keys: int
) -> list[Tensor]:
    """TopK is stable, so sorting by each key in turn, from the last, sorts by them all."""
    tensors, order = w.aligned(*inputs)
    for key in reversed(range(keys)):
        _, places = w("rank", tensors[key], k=None, axis=axis, largest=False)
        tensors = [
            x.held_in(w.emit("GatherElements", x, places, axis=order.index(axis))) for x in tensors
        ]
    return tensors


RULES: dict[str, Rule] = {
    "reduce_sum": _sum,
    "reduce_prod": _product,
    "reduce_max": functools.partial(_extreme, "ReduceMax"),
    "reduce_min": functools.partial(_extreme, "ReduceMin"),
    "mean": _mean,
    "reduce_and": functools.partial(_logical, "ReduceMin"),
    "reduce_or": functools.partial(_logical, "ReduceMax"),
    "argmax": functools.partial(_index_of, "ArgMax"),
    "argmin": functools.partial(_index_of, "ArgMin"),
    "cumsum": _cumsum,
    "softmax": _softmax,
    "rank": _rank,
    "top_k": _rank,
    "sort": _sort,
}
