"""Writing each product with a weight as a layer: `linear`, `conv` or `experts`, at any depth.

A layer reads its weight as one constant in Flax's layout, between rearrangements of its input and
its result.
"""

import math
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import numpy as np

from jqnn.graph import control
from jqnn.graph.builder import Builder, Values
from jqnn.graph.dims import Shape, resolve
from jqnn.graph.ir import Graph, Node, Type
from jqnn.graph.passes.constants import fold_constants
from jqnn.graph.passes.picks import Pick, picked
from jqnn.graph.passes.stacks import Stacks
from jqnn.graph.run import FOREIGN, calling

_INDEX, _BOOL = np.dtype("int32"), np.dtype(bool)


def find_layers(graph: Graph, values: Values) -> Graph:
    stacks = Stacks(values)

    def rewritten(graph: Graph, steps: tuple[int, ...]) -> Graph:
        finder = Finder(graph, values, stacks)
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

    return rewritten(control.pruned(graph), ())


class WeightSource(Protocol):
    """Which values are weights, and what a layer reads for one: see `Stacks`."""

    def is_weight(self, value: int) -> bool: ...

    def constant(self, weight: int) -> tuple[int, tuple[int, ...]]: ...


class Finder:
    """Copies the nodes that it visits to `builder`. A product keeps its name as a layer."""

    def __init__(self, graph: Graph, values: Values, stacks: WeightSource) -> None:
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
        known = self._graph, self._values, self._stacks.is_weight
        picks = ((side, picked(node.operands[side], *known)) for side in (1, 0) if inner[0])
        found = (self._contraction(node, side, pick) for side, pick in picks if pick is not None)
        return next((y for y in found if y is not None), None)

    def _contraction(self, node: Node, side: int, pick: Pick | None) -> int | None:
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
            y = self._layer(node, x, pick.node.input, (pick.axes, *own), indices, pick=pick)
            y = y if guard is None else builder.emit("mul", [y, guard], values.types[y])
        elif w_batch:
            x = builder.reshape(x, (math.prod(shape(lead)), *shape(x_free), length))
            y = self._layer(node, x, w, (w_batch, *own), None)
        else:
            y = self._layer(node, x, w, own)
        y = builder.reshape(y, shape(axes := [*rows, *(~a for a in features)]))
        if summed:
            over = tuple(range(len(x_batch), len(lead)))
            axes = [a for place, a in enumerate(axes) if place not in over]
            y = builder.emit(
                "reduce_sum", [y], Type(tuple(shape(axes)), values.dtype(y)), axes=over
            )
        free = (x_free, [~a for a in w_free])[:: 1 if side else -1]
        return builder.transpose(y, map(axes.index, (*x_batch, *free[0], *free[1])))

    def _layer(
        self, node: Node, x: int, w: int, groups: Any, *route: int | None, pick: Pick | None = None
    ) -> int:
        """`groups` has the axes of `w` for the experts, if any, then the depth and the features."""
        builder, (w, steps) = self.builder, self._stacks.constant(w)
        if pick and (pick.factor != 1 or any(source >= 0 for source, _ in pick.cuts)):
            w = self._part(w, pick, len(steps))
        shape, count = resolve(self._values.shape(w), {}), len(steps)
        order = [*range(count), *(count + axis for axes in groups for axis in axes)]
        w = builder.transpose(w, (*order, *(a for a in range(len(shape)) if a not in order)))
        sizes = [math.prod(shape[count + axis] for axis in axes) for axes in groups]
        inputs = [x, builder.reshape(w, (*shape[:count], *sizes)), None, *route, *steps]
        result = Type((*self._values.shape(x)[:-1], sizes[-1]), self._values.dtype(node.output))
        options = {key: node.options[key] for key in ("dtype", "precision")}
        op, y = "experts" if route else "linear", self._values.new(*result)
        builder.add(Node(op, tuple(inputs), (y,), options, builder.scope, node.layer))
        self._values.stands_for(y, node.output)
        return y

    def _part(self, w: int, pick: Pick, steps: int) -> int:
        values = self._values
        if w in values.constants:
            return values.constant(
                pick.part_of(values.constants[w], steps), values.paths.get(w, "")
            )
        like = jax.eval_shape(lambda w: pick.part_of(w, 0), jax.ShapeDtypeStruct(*values.types[w]))
        options = calling(lambda w: pick.part_of(w, 0))
        return self.builder.emit(FOREIGN, [w], Type(like.shape, like.dtype), **options)

    def _ragged(self, node: Node) -> int | None:
        """Each row's expert is the number of groups that end before it."""
        emit, values, (x, w, groups) = self.builder.emit, self._values, node.operands
        ((x_inner, w_inner), (batch, _)), ragged, grouped = node.options["axes"]
        ranks = [len(values.shape(value)) for value in node.operands]
        is_by_rows = (x_inner, batch, ragged, ranks) == ((1,), (), (0,), [2, 3, 1])
        if not (is_by_rows and self._stacks.is_weight(w)):
            return None
        rows, experts = values.shape(x)[0], values.shape(groups)[0]
        ends = emit(
            "cumsum", [self._integers(groups)], Type((experts,), _INDEX), axis=0, reverse=False
        )
        row = emit("iota", [], Type((rows, 1), _INDEX), shape=(rows, 1), axis=0, dtype=_INDEX.name)
        is_past = emit(
            "ge", [row, self.builder.reshape(ends, (1, experts))], Type((rows, experts), _BOOL)
        )
        route = emit("reduce_sum", [self._integers(is_past)], Type((rows,), _INDEX), axes=(1,))
        y = self._layer(node, x, w, (grouped, w_inner, {0, 1, 2} - {*grouped, *w_inner}), route)
        last = ((0, rows, 1), (resolve(experts, {}) - 1, experts, 1))
        is_spare = emit("slice", [is_past], Type((rows, 1), _BOOL), ranges=last)
        zero = values.constant(np.zeros((), values.dtype(y)))
        return emit("select", [is_spare, y, zero], values.types[y])

    def _indices(self, pick: Pick, axes: Sequence[int], rows: list[Any]) -> tuple[int, int | None]:
        """The expert of each row, and what to multiply its result by.

        That is 1, picked as the expert was, so that an index past the end has its usual effect.
        """
        builder, values, node = self.builder, self._values, pick.node
        counts = resolve(tuple(values.shape(node.input)[axis] for axis in pick.axes), {})
        if node.op == "dynamic_slice":
            index = builder.reshape(node.operands[1 + pick.axes[0]], (1,))
        else:
            index, first = node.operands[1], node.options["axes"][2].index(pick.axes[0])
            for source, span in (cut for cut in pick.cuts if cut[0] < 0):
                index = self._sliced(index, ~source, span)
            index = self._sliced(
                index, len(values.shape(index)) - 1, (first, first + len(counts), 1)
            )
        order = [~own for axis in axes if (own := pick.sources[axis]) is not None]
        others = (axis for axis in range(len(values.shape(index))) if axis not in order)
        placed = (*rows[: len(axes)], *(1,) * (len(rows) - len(axes)))
        index = builder.reshape(builder.transpose(index, (*order, *others)), (*placed, len(counts)))

        def entries(table: np.ndarray, op: str = "gather", **options: Any) -> int:
            every = tuple(range(table.ndim))
            options |= {"axes": ((), every, every, (), ()), "sizes": (1,) * table.ndim}
            inputs = [values.constant(table), index]
            return builder.emit(op, inputs, Type(placed, table.dtype), **options)

        ones, guard = np.ones(counts, values.dtype(node.output)), None
        if "fill" in node.options:
            guard = entries(ones, node.op, fill=node.options["fill"])
        # `w[i]` under `vmap` is a gather that clips, though the model has not asked for that.
        elif node.options.get("mode") != "clip" or not node.options["axes"][1]:
            guard = entries(ones, mode="promise_in_bounds")
        if len(counts) > 1:
            index = entries(np.arange(ones.size, dtype=_INDEX).reshape(counts), mode="clip")
        route = builder.reshape(index, placed if order else ())
        guard = None if guard is None else builder.reshape(guard, (*placed, 1))
        return self._broadcast(route, tuple(rows)) if order else route, guard

    def _sliced(self, value: int, axis: int, span: tuple[int, int, int]) -> int:
        shape, dtype = self._values.types[value]
        if span == (0, shape[axis], 1):
            return value
        ranges = tuple(span if at == axis else (0, size, 1) for at, size in enumerate(shape))
        like = Type((*shape[:axis], len(range(*span)), *shape[axis + 1 :]), dtype)
        return self.builder.emit("slice", [value], like, ranges=ranges)

    def _integers(self, value: int) -> int:
        like = Type(self._values.shape(value), _INDEX)
        return self.builder.emit("convert", [value], like, dtype=_INDEX.name)

    def _broadcast(self, value: int, shape: Shape) -> int:
        if self._values.shape(value) == shape:
            return value
        return self.builder.emit(
            "broadcast", [value], Type(shape, self._values.dtype(value)), shape=shape
        )
