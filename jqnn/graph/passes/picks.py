"""Tracing an operand back to the stack of weights that it was gathered from, as experts are."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jqnn.graph.builder import Values
from jqnn.graph.dims import is_fixed
from jqnn.graph.ir import Graph, Node
from jqnn.graph.passes.rules import GATHERS

Range = tuple[Any, Any, Any]


class Pick(NamedTuple):
    """An operand that a gather or a slice has taken from a weight, by indices along some axes."""

    node: Node
    axes: tuple[int, ...]
    # For each axis of the operand, the axis of the weight, or ~axis of the indices, that it is.
    sources: list[int | None]
    cuts: tuple[tuple[int, Range], ...] = ()  # the part that is used of such an axis
    factor: float = 1.0

    def part_of(self, weight: np.ndarray, steps: int) -> np.ndarray:
        """What is used of the weight, which may lead with axes for `steps`."""
        for source, span in (cut for cut in self.cuts if cut[0] >= 0):
            weight = weight[(slice(None),) * (steps + source) + (slice(*span),)]
        return weight if self.factor == 1 else weight.astype(np.float32) * np.float32(self.factor)


def picked(
    value: int, graph: Graph, values: Values, is_weight: Callable[[int], bool]
) -> Pick | None:
    node, shape = graph.producers.get(value), values.shape(value)
    if node is None or not node.operands or not values.is_float(value):
        return None
    if node.op in (*GATHERS, "dynamic_slice") and is_weight(node.input):
        return _picked_by(node, values)
    if node.op in ("mul", "div"):
        (source, factor), is_mul = node.operands, node.op == "mul"
        if is_mul and source in values.constants:
            source, factor = factor, source
        if not (number := values.scalar(factor)) or not math.isfinite(number):
            return None
        pick, number = picked(source, graph, values, is_weight), number if is_mul else 1 / number
        return pick and pick._replace(factor=pick.factor * number)
    is_followed = node.op in ("convert", "reshape", "transpose", "slice", *GATHERS)
    is_followed |= node.op == "split" and is_fixed(node.options["sizes"])
    pick = picked(node.input, graph, values, is_weight) if is_followed else None
    if pick is None or node.op == "convert":
        return pick
    if node.op == "transpose":
        return pick._replace(sources=[pick.sources[axis] for axis in node.options["order"]])
    before = values.shape(node.input)
    if node.op == "reshape":
        if [n for n in shape if n != 1] != [n for n in before if n != 1]:
            return None
        long = (source for source in pick.sources if source is not None)
        return pick._replace(sources=[None if size == 1 else next(long) for size in shape])
    if 0 in shape or (part := _as_slice(node, value, values)) is None:
        return None
    ranges, axes = part
    pairs = zip(pick.sources, ranges, before, strict=True)
    cuts = [(own, span) for own, span, size in pairs if own is not None and span != (0, size, 1)]
    if not is_fixed(tuple(span for _, span in cuts)):
        return None
    sources = [None if n == 1 else pick.sources[a] for a, n in zip(axes, shape, strict=True)]
    return pick._replace(sources=sources, cuts=(*pick.cuts, *cuts))


def _as_slice(node: Node, value: int, values: Values) -> tuple[list[Range], Sequence[int]] | None:
    """The range taken of each axis of the input, and which of these the result's axes are."""
    whole = values.shape(node.input)
    every = range(len(whole))
    if node.op == "slice":
        return node.options["ranges"], every
    if node.op == "split":
        ends = list(itertools.pairwise([0, *itertools.accumulate(node.options["sizes"])]))
        own = (*ends[node.outputs.index(value)], 1)
        return [own if a == node.options["axis"] else (0, whole[a], 1) for a in every], every
    # JAX writes a slice as a gather if the array has an open size.
    offsets, collapsed, indexed, *batching = node.options["axes"]
    indices, ranges = (
        values.constants.get(node.operands[1]),
        [(0, n, 1) for n in node.options["sizes"]],
    )
    if indices is None or any(batching) or indices.ndim > 1 + (len(indexed) == 1):
        return None
    for axis, starts in zip(indexed, np.atleast_2d(indices).T.tolist(), strict=True):
        size, step = ranges[axis][1], starts[1] - starts[0] if starts[1:] else 1
        if step < 1 or not is_fixed((size, whole[axis])) or (starts[1:] and size != 1):
            return None
        ranges[axis] = (starts[0], starts[-1] + size, step)
        is_inside = starts[0] >= 0 and starts[-1] + size <= whole[axis]
        if not is_inside or starts != list(range(starts[0], starts[-1] + 1, step)):
            return None
    kept = (axis for axis in every if axis not in collapsed)
    result = range(len(values.shape(value)))
    return ranges, [next(kept) if axis in offsets else indexed[0] for axis in result]


def _picked_by(node: Node, values: Values) -> Pick | None:
    whole, shape = values.shape(node.input), values.shape(node.output)
    every, sizes = range(len(whole)), node.options["sizes"]
    offsets, collapsed, indexed, *batching = node.options.get("axes", (every, (), every))
    cut = tuple(axis for axis in every if sizes[axis] != whole[axis])
    is_indexed = cut[0] in indexed if len(cut) == 1 else cut and cut == indexed
    if not is_indexed or any(sizes[axis] != 1 for axis in cut) or any(batching):
        return None
    if not (math.isnan(fill := node.options.get("fill", 0)) or fill == 0):
        return None
    own, others = (a for a in every if a not in collapsed), (~a for a in range(len(shape)))
    sources = [next(own if axis in offsets else others) for axis in range(len(shape))]
    return Pick(node, cut, [None if n == 1 else s for s, n in zip(sources, shape, strict=True)])
