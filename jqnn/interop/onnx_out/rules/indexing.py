"""Rules for the ops that move values to places that other values name."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from jqnn.interop.onnx_out.rules.elementwise import is_nan
from jqnn.interop.onnx_out.rules.shapes import sliced
from jqnn.interop.onnx_out.tensors import Tensor, constant
from jqnn.interop.onnx_out.writer import Rule, Writer, working_type

_REDUCTIONS = {
    "scatter": "none",
    "scatter_add": "add",
    "scatter_mul": "mul",
    "scatter_min": "min",
    "scatter_max": "max",
}


def _gather(
    w: Writer, like: Tensor, x: Tensor, indices: Tensor, *, axes: Any, sizes: Any, mode: str = ""
) -> Tensor:
    """The axes that indices choose along become one, and each window a list of places in it."""
    numbers = lax.GatherDimensionNumbers(*axes)
    chosen = sorted((*numbers.start_index_map, *numbers.operand_batching_dims))
    others = [axis for axis in range(x.ndim) if axis not in chosen]
    x = sliced(w, x, {axis: (0, sizes[axis]) for axis in others})
    batch, wide = indices.shape[:-1], [axis for axis in chosen if sizes[axis] != 1]
    shape = (*batch, *(sizes[axis] for axis in wide))

    def counting(axis: int) -> Tensor:
        along = tuple(size if each == axis else 1 for each, size in enumerate(shape))
        return w("iota", shape=along, axis=axis, dtype="int32")

    starts = {
        axis: w("reshape", w("min", w("max", start, 0), last), shape=batch + (1,) * len(wide))
        for axis, (start, last) in _starts(w, x, indices, numbers, sizes).items()
    }
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    starts |= {axis: counting(source) for axis, source in pairs}
    places = None if chosen else constant(np.int32(0))
    for axis in chosen:
        place = starts[axis]
        if axis in wide:
            place = w("add", place, counting(len(batch) + wide.index(axis)))
        places = place if places is None else w("add", w("mul", places, x.shape[axis]), place)

    first = chosen[0] if chosen else 0
    rows = w("transpose", x, order=(*others[:first], *chosen, *others[first:]))
    length = math.prod(x.shape[axis] for axis in chosen)
    rows = w("reshape", rows, shape=(*x.shape[:first], length, *rows.shape[first + len(chosen) :]))
    name = w.emit(
        "Gather", w.arranged(rows), w.arranged(w("broadcast", places, shape=shape)), axis=first
    )

    # Each axis of that result is an axis of the batch, or else of a window.
    held = [*others[:first], *(~axis for axis in range(len(batch))), *wide, *others[first:]]
    found = Tensor.of(
        name, like.replace(shape=(*rows.shape[:first], *shape, *rows.shape[first + 1 :]))
    )
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    windows = iter(axis for axis in range(x.ndim) if axis not in dropped)
    batches = iter(~axis for axis in range(len(batch)))
    wanted = [next(windows if a in numbers.offset_dims else batches) for a in range(like.ndim)]
    order = [held.index(axis) for axis in (*wanted, *dropped) if axis in held]
    found = w("transpose", found.replace(params=like.params), order=order)
    return w("reshape", found, shape=like.shape)


def _starts(
    w: Writer, x: Tensor, indices: Tensor, numbers: Any, sizes: Sequence[Any]
) -> dict[int, tuple[Tensor, Any]]:
    """For each indexed axis, where the windows start, and the last start that stays inside."""
    indices, last = _narrowed(w, indices), indices.ndim - 1
    return {
        axis: (sliced(w, indices, {last: (index, index + 1)}), x.shape[axis] - sizes[axis])
        for index, axis in enumerate(numbers.start_index_map)
    }


def _narrowed(w: Writer, indices: Tensor) -> Tensor:
    """In int32. An index too large for it must not wrap around into the table."""
    if not np.can_cast(indices.dtype, np.int32):
        indices = w("min", indices, np.iinfo(np.int32).max)
        indices = w("max", indices, -1) if indices.dtype.kind == "i" else indices
    return w("convert", indices, dtype="int32")


def _gather_or_fill(
    w: Writer, like: Tensor, x: Tensor, indices: Tensor, *, axes: Any, sizes: Any, fill: Any
) -> Tensor:
    picked = w("gather", x, indices, axes=axes, sizes=sizes, mode="clip")
    return filled(w, picked, x, indices, axes, sizes, fill)


def filled(
    w: Writer, picked: Tensor, x: Tensor, indices: Tensor, axes: Any, sizes: Any, fill: Any
) -> Tensor:
    """What a gather picked from `x`, with `fill` for each window that lay outside."""
    numbers = lax.GatherDimensionNumbers(*axes)
    tests = [
        test
        for start, last in _starts(w, x, indices, numbers, sizes).values()
        for test in (w("ge", start, 0), w("le", start, last))
    ]
    if not tests:
        return picked
    shape = tuple(1 if a in numbers.offset_dims else n for a, n in enumerate(picked.shape))
    is_inside = functools.reduce(functools.partial(w, "bitwise_and"), tests)
    return w("select", w("reshape", is_inside, shape=shape), fill, picked)


def _dynamic_slice(
    w: Writer, like: Tensor, x: Tensor, *starts: Tensor, sizes: Sequence[Any]
) -> Tensor:
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        if size != x.shape[axis]:
            inside = w("min", w("max", _narrowed(w, start), 0), x.shape[axis] - size)
            places = w("add", w("iota", shape=(size,), axis=0, dtype="int32"), inside)
            x = x.held_in(w.emit("Gather", x, places, axis=x.places[axis]))
    return x.replace(shape=like.shape)


def _positions(w: Writer, x: Tensor) -> Tensor:
    """The number of each element. Reading these as an update would, tells where it goes."""
    flat = w("iota", shape=(math.prod(x.shape),), axis=0, dtype="int32")
    return w("reshape", flat, shape=x.shape)


def _updated(w: Writer, x: Tensor, positions: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """The position -1 drops its update: it names a spare element after the last."""
    flat, positions, updates = (
        w("reshape", each, shape=(math.prod(each.shape),)) for each in (x, positions, updates)
    )
    roomy, dtype = w("pad", flat, 0, widths=[(0, 1, 0)]), working_type(x.dtype)
    operands = w.unpacked(roomy, dtype), positions, w.unpacked(updates, dtype)
    result = w.packed(w.emit("ScatterElements", *operands, reduction=reduction), dtype, roomy)
    return w("reshape", sliced(w, result, {0: (0, flat.shape[0])}), shape=x.shape)


def _dynamic_update_slice(
    w: Writer, like: Tensor, x: Tensor, update: Tensor, *starts: Tensor
) -> Tensor:
    positions = w("dynamic_slice", _positions(w, x), *starts, sizes=update.shape)
    return _updated(w, x, positions, update, "none")


def _scatter(
    reduction: str,
    w: Writer,
    like: Tensor,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axes: Any,
    mode: str,
) -> Tensor:
    numbers = lax.ScatterDimensionNumbers(*axes)
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = iter(numbers.update_window_dims)
    sizes = [1 if axis in dropped else updates.shape[next(windows)] for axis in range(x.ndim)]
    op, outside = ("gather", {"mode": mode}) if mode == "clip" else ("gather_or_fill", {"fill": -1})
    positions = w(op, _positions(w, x), indices, axes=axes, sizes=sizes, **outside)
    y = _updated(w, x, positions, updates, reduction)
    if not (reduction in ("min", "max") and x.is_float and w.exact):
        return y
    nans = [w("convert", is_nan(w, each), dtype="int32") for each in (x, updates)]
    return w("select", w("gt", _updated(w, nans[0], positions, nans[1], "max"), 0), y, math.nan)


RULES: dict[str, Rule] = {
    **{op: functools.partial(_scatter, reduction) for op, reduction in _REDUCTIONS.items()},
    "gather": _gather,
    "gather_or_fill": _gather_or_fill,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
}
