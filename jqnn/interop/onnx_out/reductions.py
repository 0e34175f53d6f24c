"""Rules for the ops that reduce, scan or order values along axes."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jqnn.interop.onnx_out.elementwise import computed
from jqnn.interop.onnx_out.tensors import NoOnnxForm, Tensor, is_static
from jqnn.interop.onnx_out.writer import Rule, Writer, integers, working_type

_OPERATORS = {
    "reduce_sum": "ReduceSum",
    "reduce_prod": "ReduceProd",
    "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin",
}


def _reduce(op: str, w: Writer, like: Tensor, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    if not axes:
        return x
    dtype, places = working_type(like.dtype), integers(*(x.places[axis] for axis in axes))
    name = w.emit(op, w.unpacked(x, dtype), places, keepdims=0)
    return w.packed(name, dtype, like.replace(order=_order_without(x, axes)))


def _mean(w: Writer, like: Tensor, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    count = math.prod(x.shape[axis] for axis in axes)
    if is_static(count) and count:
        return _reduce("ReduceMean", w, like, x, axes=axes)
    # ReduceMean of nothing is 0, not NaN.
    sums = w("reduce_sum", w("convert", x, dtype=working_type(like.dtype).name), axes=axes)
    return w("convert", w("div", sums, count), dtype=like.dtype.name)


def _logical(op: str, w: Writer, like: Tensor, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    if x.dtype != bool:
        raise NoOnnxForm(f"ONNX cannot reduce the bits of {x.dtype}")
    return _reduce(op, w, like, x, axes=axes)


def _index_of(op: str, w: Writer, like: Tensor, x: Tensor, *, axis: int, dtype: str) -> Tensor:
    name = w.emit(op, w.unpacked(x, working_type(x.dtype)), axis=x.places[axis], keepdims=0)
    return w.packed(name, np.int64, like.replace(order=_order_without(x, [axis])))


def _order_without(x: Tensor, axes: Sequence[int]) -> tuple[int, ...]:
    kept = [axis for axis in x.order if axis not in [each % x.ndim for each in axes]]
    return tuple(map(sorted(kept).index, kept))


def _cumsum(w: Writer, like: Tensor, x: Tensor, *, axis: int, reverse: bool) -> Tensor:
    dtype = working_type(x.dtype)
    name = w.emit("CumSum", w.unpacked(x, dtype), np.int64(x.places[axis]), reverse=int(reverse))
    return w.packed(name, dtype, x)


def _softmax(w: Writer, like: Tensor, x: Tensor, *, axis: int) -> Tensor:
    return computed("Softmax", w, like, x, axis=x.places[axis])


def _rank(
    w: Writer, likes: list[Tensor], x: Tensor, *, k: Any, axis: int, largest: bool = True
) -> list[Tensor]:
    values, indices = (like.replace(order=x.order) for like in likes)
    dtype, count = working_type(x.dtype), w.sizes([values.shape[axis]])
    picked, places = w.emit_many(
        "TopK", 2, w.unpacked(x, dtype), count, axis=x.places[axis], largest=int(largest)
    )
    return [w.packed(picked, dtype, values), w.packed(places, np.int64, indices)]


def _sort(w: Writer, likes: list[Tensor], *inputs: Tensor, axis: int, keys: int) -> list[Tensor]:
    """TopK is stable, so sorting by each key in turn, from the last, sorts by them all."""
    tensors, order = w.aligned(*inputs)
    for key in reversed(range(keys)):
        _, places = w("rank", tensors[key], k=None, axis=axis, largest=False)
        tensors = [
            x.held_in(w.emit("GatherElements", x, places, axis=order.index(axis))) for x in tensors
        ]
    return tensors


RULES: dict[str, Rule] = {
    **{op: functools.partial(_reduce, name) for op, name in _OPERATORS.items()},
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
