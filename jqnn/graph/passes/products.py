"""Writing each product with a weight as a layer: `linear`, `conv` or `experts`, at any depth.

A layer reads its weight as one constant in Flax's layout, between rearrangements of its input and
its result.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jqnn.graph import control
from jqnn.graph.builder import Builder, Values
from jqnn.graph.dims import Shape, resolve
from jqnn.graph.ir import Graph, Node, Type
from jqnn.graph.passes.constants import fold_constants
from jqnn.graph.passes.rules import GATHERS
from jqnn.graph.passes.stacks import Stacks

_INDEX, _BOOL = np.dtype("int32"), np.dtype(bool)
_ROWS_BY_GROUP = ((((1,), (1,)), ((), ())), (0,), (0,))  # the axes of `lax.ragged_dot`


def find_layers(graph: Graph, values: Values) -> Graph:
    stacks = Stacks(values)

    def rewritten(graph: Graph, steps: tuple[int, ...]) -> Graph:
        finder = _Finder(graph, values, stacks)
        for node in graph.nodes:
            finder.builder.scope = node.scope
            if node.op not in control.OPS:
                stacks.follow(node)
                finder.visit(node)
                continue
            node = control.within(node, values, fold_constants)
            node = stacks.entered(node, finder.builder, steps)
            length = node.options.get("length")
            own = node.subgraphs[0].inputs[-1:] if isinstance(length, int) and length else ()
            bodies = [rewritten(body, (*steps, *own)) for body, _ in control.bindings(node)]
            finder.builder.add(control.without_unread(control.with_subgraphs(node, bodies)))
        return finder.builder.finish(graph.inputs, graph.outputs)

    return rewritten(graph, ())


class _Pick(NamedTuple):
    """An operand that a gather or a slice has taken from a weight, by indices along one axis."""

    node: Node
    axis: int
    # For each axis of the operand, the axis of the weight, or ~axis of the indices, that it is.
    sources: list[int | None]


class _Finder:
    def __init__(self, graph: Graph, values: Values, stacks: Stacks) -> None:
        self._graph, self._values, self._stacks = graph, values, stacks
        self.builder = Builder(values)

    def visit(self, node: Node) -> None:
        is_float = all(map(self._values.is_float, node.operands[:2]))
        rule = {"conv": self._conv, "dot": self._dot, "ragged_dot": self._ragged}.get(node.op)
        if rule is None or not is_float or (y := rule(node)) is None:
            self.builder.add(node)
        else:
            self.builder.alias(node.output, y)

    def _conv(self, node: Node) -> int | None:
        if not self._stacks.is_weight(weight := node.operands[1]):
            return None
        weight, steps = self._stacks.constant(weight)
        self.builder.add(node.replace(inputs=(node.input, weight, None, *steps)))
        return node.output

    def _dot(self, node: Node) -> int | None:
        def claim(value: int) -> tuple[Any, ...]:
            """In a scan over constant data, both operands are known."""
            if not self._stacks.is_weight(value):
                return ()
            shape = resolve(self._values.shape(value), {})
            return len(shape) > 1, value in self._values.constants, math.prod(shape)

        (inner, _), claims = node.options["axes"], list(map(claim, node.operands))
        if inner[0] and any(claims):
            return self._contraction(node, int(claims[0] <= claims[1]), None)
        picks = ((side, self._pick(node.operands[side])) for side in (1, 0) if inner[0])
        found = (self._contraction(node, side, pick) for side, pick in picks if pick is not None)
        return next((y for y in found if y is not None), None)

    def _contraction(self, node: Node, side: int, pick: _Pick | None) -> int | None:
        """`side` is the place of the weight. Axes of `x` count as they are, and of `w` as ~axis."""
        builder, values = self.builder, self._values
        x, w = node.operands[1 - side], node.operands[side]
        (x_inner, w_inner), (x_batch, w_batch) = (
            a[:: 1 if side else -1] for a in node.options["axes"]
        )
        sizes = dict(enumerate(values.shape(x))) | {~a: n for a, n in enumerate(values.shape(w))}
        x_free = [a for a in range(len(values.shape(x))) if a not in (*x_inner, *x_batch)]
        w_free = [a for a in range(len(values.shape(w))) if a not in (*w_inner, *w_batch)]
        pairs = dict(zip((*w_batch, *w_inner), (*x_batch, *x_inner), strict=True))
        sources = pick.sources if pick else range(len(values.shape(w)))

        def split(axes: Sequence[int]) -> tuple[list[int], list[int]]:
            """Those along which the indices vary, and the weight's own."""
            indexed = [a for a in axes if (sources[a] or 0) < 0]
            return indexed, [a for a in axes if a not in indexed]

        def shape(axes: Sequence[int]) -> list[Any]:
            return [sizes[a] for a in axes]

        (summed, depth), (spread, features) = split(w_inner), split(w_free)
        own = [[s for a in axes if (s := sources[a]) is not None] for axes in (depth, features)]
        if pick and (not all(own) or any(sources[a] is not None for a in split(w_batch)[1])):
            return None
        lead = [*x_batch, *map(pairs.__getitem__, summed)]
        rows = [*lead, *(~a for a in spread), *x_free]
        x = builder.transpose(x, (*lead, *x_free, *map(pairs.__getitem__, depth)))
        length = math.prod(shape([~a for a in depth]))
        x = builder.reshape(x, (*shape(lead), *(1 for _ in spread), *shape(x_free), length))
        if pick:
            indices, guard = self._indices(pick, (*w_batch, *summed, *spread), shape(rows))
            x = self._broadcast(x, (*shape(rows), length))
            y = self._layer(node, x, pick.node.input, ([pick.axis], *own), indices)
            y = y if guard is None else builder.emit("mul", [y, guard], values.types[y])
        elif w_batch:
            x = builder.reshape(x, (math.prod(shape(lead)), *shape(x_free), length))
            y = self._layer(node, x, w, (w_batch, *own), None)
        else:
            y = self._layer(node, x, w, own)
            values.stands_for(y, node.output)
        y = builder.reshape(y, shape(axes := [*rows, *(~a for a in features)]))
        if summed:
            over = tuple(range(len(x_batch), len(lead)))
            axes = [a for place, a in enumerate(axes) if place not in over]
            y = builder.emit(
                "reduce_sum", [y], Type(tuple(shape(axes)), values.dtype(y)), axes=over
            )
        free = (x_free, [~a for a in w_free])[:: 1 if side else -1]
        return builder.transpose(y, map(axes.index, (*x_batch, *free[0], *free[1])))

    def _layer(self, node: Node, x: int, w: int, groups: Sequence[Any], *route: int | None) -> int:
        """`groups` has the axes of `w` for the experts, if any, then the depth and the features."""
        builder, (w, steps) = self.builder, self._stacks.constant(w)
        shape, count = resolve(self._values.shape(w), {}), len(steps)
        order = [*range(count), *(count + axis for axes in groups for axis in axes)]
        w = builder.transpose(w, (*order, *(a for a in range(len(shape)) if a not in order)))
        sizes = [math.prod(shape[count + axis] for axis in axes) for axes in groups]
        inputs = [x, builder.reshape(w, (*shape[:count], *sizes)), None, *route, *steps]
        result = Type((*self._values.shape(x)[:-1], sizes[-1]), self._values.dtype(node.output))
        options = {key: node.options[key] for key in ("dtype", "precision")}
        return builder.emit("experts" if route else "linear", inputs, result, **options)

    def _ragged(self, node: Node) -> int | None:
        """Each row's expert is the number of groups that end before it."""
        emit, values, (x, w, groups) = self.builder.emit, self._values, node.operands
        if node.options["axes"] != _ROWS_BY_GROUP or not self._stacks.is_weight(w):
            return None
        rows, experts = values.shape(x)[0], values.shape(w)[0]
        ends = emit(
            "cumsum", [self._integers(groups)], Type((experts,), _INDEX), axis=0, reverse=False
        )
        row = emit("iota", [], Type((rows, 1), _INDEX), shape=(rows, 1), axis=0, dtype=_INDEX.name)
        is_past = emit(
            "ge", [row, self.builder.reshape(ends, (1, experts))], Type((rows, experts), _BOOL)
        )
        route = emit("reduce_sum", [self._integers(is_past)], Type((rows,), _INDEX), axes=(1,))
        y = self._layer(node, x, w, ([0], [1], [2]), route)
        last = ((0, rows, 1), (resolve(experts, {}) - 1, experts, 1))
        is_spare = emit("slice", [is_past], Type((rows, 1), _BOOL), ranges=last)
        zero = values.constant(np.zeros((), values.dtype(y)))
        return emit("select", [is_spare, y, zero], values.types[y])

    def _pick(self, value: int) -> _Pick | None:
        node, shape = self._graph.producers.get(value), self._values.shape(value)
        if node is None or not self._values.is_float(value):
            return None
        if node.op in (*GATHERS, "dynamic_slice"):
            return self._picked_by(node) if self._stacks.is_weight(node.input) else None
        pick = self._pick(node.input) if node.op in ("convert", "reshape", "transpose") else None
        if pick is None or node.op == "convert":
            return pick
        if node.op == "transpose":
            return pick._replace(sources=[pick.sources[axis] for axis in node.options["order"]])
        if [n for n in shape if n != 1] != [n for n in self._values.shape(node.input) if n != 1]:
            return None
        long = (source for source in pick.sources if source is not None)
        return pick._replace(sources=[None if size == 1 else next(long) for size in shape])

    def _picked_by(self, node: Node) -> _Pick | None:
        whole, shape = self._values.shape(node.input), self._values.shape(node.output)
        every, sizes = range(len(whole)), node.options["sizes"]
        offsets, collapsed, indexed, *batching = node.options.get("axes", (every, (), every))
        cut = [axis for axis in every if sizes[axis] != whole[axis]]
        if len(cut) != 1 or sizes[cut[0]] != 1 or cut[0] not in indexed or any(batching):
            return None
        if not (math.isnan(fill := node.options.get("fill", 0)) or fill == 0):
            return None
        own, others = (a for a in every if a not in collapsed), (~a for a in range(len(shape)))
        sources = [next(own if axis in offsets else others) for axis in range(len(shape))]
        return _Pick(
            node, cut[0], [None if n == 1 else s for s, n in zip(sources, shape, strict=True)]
        )

    def _indices(self, pick: _Pick, axes: Sequence[int], rows: list[Any]) -> tuple[int, int | None]:
        """The expert of each row, and what to multiply its result by.

        That is 1, picked as the expert was, so that an index past the end has its usual effect.
        """
        builder, values, node = self.builder, self._values, pick.node
        count, dtype = values.shape(node.input)[pick.axis], values.dtype(node.output)
        ones = values.constant(np.ones(count, dtype))
        if node.op == "dynamic_slice":
            index, lead = node.operands[1 + pick.axis], []
        else:
            *lead, width = values.shape(node.operands[1])
            at = node.options["axes"][2].index(pick.axis)
            ranges = (*((0, size, 1) for size in lead), (at, at + 1, 1))
            like, index = Type((*lead, 1), values.dtype(node.operands[1])), node.operands[1]
            index = index if width == 1 else builder.emit("slice", [index], like, ranges=ranges)
        order = [~source for axis in axes if (source := pick.sources[axis]) is not None]
        index = builder.reshape(index, lead)
        index = builder.transpose(index, (*order, *(a for a in range(len(lead)) if a not in order)))
        placed = (*rows[: len(axes)], *(1,) * (len(rows) - len(axes)))
        options: dict[str, Any] = {"axes": ((), (0,), (0,), (), ()), "sizes": (1,)}
        if "fill" in node.options:
            op, options = node.op, {**options, "fill": node.options["fill"]}
        else:
            op, options = "gather", {**options, "mode": "promise_in_bounds"}
        guard = None
        # `w[i]` under `vmap` is a gather that clips, though the model has not asked for that.
        if node.options.get("mode") != "clip" or not node.options["axes"][1]:
            inputs = [ones, builder.reshape(index, (*placed, 1))]
            guard = builder.reshape(
                builder.emit(op, inputs, Type(placed, dtype), **options), (*placed, 1)
            )
        route = self._broadcast(builder.reshape(index, placed), tuple(rows)) if order else index
        return route if order else builder.reshape(route, ()), guard

    def _integers(self, value: int) -> int:
        like = Type(self._values.shape(value), _INDEX)
        return self.builder.emit("convert", [value], like, dtype=_INDEX.name)

    def _broadcast(self, value: int, shape: Shape) -> int:
        if self._values.shape(value) == shape:
            return value
        return self.builder.emit(
            "broadcast", [value], Type(shape, self._values.dtype(value)), shape=shape
        )
