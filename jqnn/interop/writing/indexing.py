"""Slices, pads and gathers that any format can write with its simpler operators."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from jqnn.interop.writing.tensors import Tensor, constant
from jqnn.interop.writing.writer import Rule, Writer


def sliced(w: Writer, x: Tensor, ranges: dict[int, tuple[Any, Any]]) -> Tensor:
    """`x` from a start to an end, along some of its axes."""
    return w("slice", x, ranges=[(*ranges.get(a, (0, n)), 1) for a, n in enumerate(x.shape)])


def spread(w: Writer, x: Tensor, fill: Tensor, axis: int, gap: int) -> Tensor:
    """`x` with `gap` copies of `fill` between neighbours along `axis`."""
    head, length, tail = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    columns = w("reshape", x, shape=(*head, length, 1, *tail))
    widths = [(0, gap * (each == axis + 1), 0) for each in range(columns.ndim)]
    joined = w(
        "reshape", w("pad", columns, fill, widths=widths), shape=(*head, length * (gap + 1), *tail)
    )
    return sliced(w, joined, {axis: (0, joined.shape[axis] - gap)})


def row_of(w: Writer, x: Tensor, index: int) -> Tensor:
    if x.content is not None:
        return constant(x.content[index])
    return w("reshape", sliced(w, x, {0: (index, index + 1)}), shape=x.shape[1:])


def stack(w: Writer, rows: Sequence[Tensor]) -> Tensor:
    return w("concatenate", *(w("reshape", x, shape=(1, *x.shape)) for x in rows), axis=0)


def padded(w: Writer, x: Tensor, widths: Any) -> Tensor:
    """Codes or real values, padded with the real value 0."""
    fill = 0 if x.params is None else x.params.zero_point
    return w("pad", x, fill, widths=widths).replace(params=x.params)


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
    found = _taken(w, rows, w("broadcast", places, shape=shape), first)

    # Each axis of that result is an axis of the batch, or else of a window.
    held = [*others[:first], *(~axis for axis in range(len(batch))), *wide, *others[first:]]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    windows = iter(axis for axis in range(x.ndim) if axis not in dropped)
    batches = iter(~axis for axis in range(len(batch)))
    wanted = [next(windows if a in numbers.offset_dims else batches) for a in range(like.ndim)]
    order = [held.index(axis) for axis in (*wanted, *dropped) if axis in held]
    found = w("transpose", found, order=order)
    return w("reshape", found, shape=like.shape)


def _taken(w: Writer, x: Tensor, places: Tensor, axis: int) -> Tensor:
    shape = (*x.shape[:axis], *places.shape, *x.shape[axis + 1 :])
    return w.take(Tensor.of("", x.replace(shape=shape)).replace(params=x.params), x, places, axis)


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
            x = _taken(w, x, places, axis)
    return x


RULES: dict[str, Rule] = {
    "gather": _gather,
    "gather_or_fill": _gather_or_fill,
    "dynamic_slice": _dynamic_slice,
    "barrier": lambda w, _, *inputs: list(inputs),
}
