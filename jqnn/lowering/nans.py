"""Carrying NaN past the codes, which cannot hold it.

Where floats are rounded, a mask notes which of them were not finite. It follows the codes through
the integer ops, and puts NaN back wherever they become floats again. An index past a table starts a
mask too. A mask has its tensor's rank, and size 1 along each axis that an op has mixed. So it soon
holds one value for each example or token, whichever axis those lie on.
"""

import functools
import math
from collections.abc import Container, Iterable
from typing import Any

import numpy as np

from jqnn.core.qtensor import QTensor
from jqnn.graph import control
from jqnn.graph.builder import Builder, Values
from jqnn.graph.dims import Dim, Shape, Size
from jqnn.graph.ir import Graph, Node, Type
from jqnn.graph.ops.op import Kind
from jqnn.graph.run import kind, mixed_axes
from jqnn.lowering.forms import ORDERING

_BOOL, _INDEX = np.dtype(bool), np.dtype("int32")


def carry_nans(graph: Graph, values: Values, rounding: Container[str] = ()) -> Graph:
    """Add the masks. The layers in `rounding` take floats, but round them to fixed ranges."""
    masks = _Masks(graph, values)
    for node in graph.nodes:
        if node.op in control.OPS:
            bodies = [carry_nans(body, values, rounding) for body, _ in control.bindings(node)]
            node = control.with_subgraphs(node, bodies)
        masks.visit(node, rounds=node.op == "quantize" or node.layer in rounding)
    return masks.builder.finish(graph.inputs, graph.outputs)


class _Masks:
    def __init__(self, graph: Graph, values: Values) -> None:
        self.builder, self._graph, self._values = Builder(values), graph, values
        self._masks: dict[int, int] = {}  # for codes, where their real values are NaN
        self._codes = {v for v in graph.constants if isinstance(values.constants[v], QTensor)}

    def visit(self, node: Node, rounds: bool) -> None:
        builder, values = self.builder, self._values
        builder.scope = node.scope
        builder.add(node)
        if not node.operands or not node.outputs or node.op in control.OPS:
            return
        given = [self._masks.get(value) for value in node.operands]
        for place, value in enumerate(node.operands[: rounds + (rounds and node.op == "dot")]):
            if value not in values.constants and values.is_float(value):
                finite = self._emit("is_finite", [value], values.shape(value))
                given[place] = self._emit("bitwise_not", [finite], values.shape(finite))
        results = [value for value in node.outputs if self._holds_values(node, value)]
        self._codes.update(value for value in results if not values.is_float(value))
        if not results:
            return
        has_masks = any(mask is not None for mask in given)
        followed = self._followed(node, given) if has_masks else [None] * len(results)
        for value, own in zip(results, followed, strict=True):
            if (mask := self._either([own, self._past_table(node)])) is None:
                continue
            if value in self._codes:
                self._masks[value] = mask
            else:
                builder.alias(value, builder.emit("nan_where", [value, mask], values.types[value]))

    def _holds_values(self, node: Node, value: int) -> bool:
        """Whether a result is floats or codes, and not indices or other integers."""
        if node.base in ORDERING:
            return node.input in self._codes and value == node.output and "arg" not in node.op
        if self._values.is_float(value) or node.op == "quantize":
            return True
        return node.input in self._codes and (
            node.op.startswith("q.") or kind(node) is Kind.DATA_MOVEMENT
        )

    def _followed(self, node: Node, given: list[Any]) -> list[Any]:
        """The masks of a node's results, from those of its operands."""
        op, mask, rank = node.base, given[0], len(self._values.shape(node.input))
        if op in ("concatenate", "join"):
            return [self._joined(node, given)]
        if op == "dot":
            return [self._either(self._of_factor(node, side, given[side]) for side in (0, 1))]
        if op in ("add", "sub", "mul", "fused") or mask is None:
            return [self._either(given)]
        is_choice = op in ("max_pool", "reduce_max", "reduce_min")
        if (kind(node) is Kind.DATA_MOVEMENT and not is_choice) or op in ("pad", "gather_or_fill"):
            return self._moved(node, mask)
        keeps_rank = len(self._values.shape(node.output)) == rank
        return [(self._mixed if keeps_rank else self._reduced)(mask, mixed_axes(node, rank))]

    def _moved(self, node: Node, mask: int) -> list[int]:
        builder, values, op, options = self.builder, self._values, node.base, node.options
        own, before = values.shape(mask), values.shape(node.input)
        after = values.shape(node.output)
        varying = [axis for axis, size in enumerate(own) if size != 1]
        if op == "transpose":
            return [builder.transpose(mask, options["order"])]
        if op == "reshape" and before[: (kept := max(varying, default=-1) + 1)] == after[:kept]:
            return [builder.reshape(mask, (*own[:kept], *(1,) * (len(after) - kept)))]
        keeps_axes = op not in ("reshape", "gather", "gather_or_fill")
        if keeps_axes and all(_leaves_alone(node, axis, before) for axis in varying):
            return [mask] * len(node.outputs)
        rest = node.operands[1:]
        if op == "pad":
            rest = (self._number(0, _BOOL),)
        elif op == "gather_or_fill":
            rest, options = rest[:1], {key: options[key] for key in ("axes", "sizes")} | {"fill": 0}
        results = [values.new(values.shape(value), _BOOL) for value in node.outputs]
        inputs = (self._spread(mask, before), *rest)
        builder.add(Node(op, inputs, tuple(results), options, node.scope))
        return results

    def _joined(self, node: Node, given: list[Any]) -> int | None:
        values, axis = self._values, node.options["axis"]
        shapes = [values.shape(mask) for mask in given if mask is not None]
        shape, parts = _common(shapes), []
        for value, mask in zip(node.operands, given, strict=True):
            if value in self._codes:
                own = (*shape[:axis], values.shape(value)[axis], *shape[axis + 1 :])
                parts.append(self._spread(self._number(0, _BOOL) if mask is None else mask, own))
        whole = (*shape[:axis], values.shape(node.output)[axis], *shape[axis + 1 :])
        return self._emit("concatenate", parts, whole, axis=axis)

    def _of_factor(self, node: Node, side: int, mask: int | None) -> int | None:
        """Lay an operand's mask out as the product is: the batch, then each side's free axes."""
        if mask is None:
            return None
        inner, batch = (axes[side] for axes in node.options["axes"])
        mask = self._mixed(mask, inner)
        shape = self._values.shape(mask)
        free = [axis for axis in range(len(shape)) if axis not in (*inner, *batch)]
        ones = [1] * (len(self._values.shape(node.output)) - len(batch) - len(free))
        sizes = [shape[axis] for axis in free]
        placed = (*(shape[axis] for axis in batch), *(ones + sizes if side else sizes + ones))
        return self.builder.reshape(self.builder.transpose(mask, (*batch, *free, *inner)), placed)

    def _past_table(self, node: Node) -> int | None:
        """Where a look-up's row, or part of its window of rows, is outside its table."""
        values, options = self._values, node.options
        if not self._is_look_up(node):
            return None
        table, shape = values.shape(node.input), values.shape(node.output)
        if node.op == "dynamic_slice":
            picks = zip(node.operands[1:], table, options["sizes"], strict=True)
            masks = (self._outside(*pick) for pick in picks if pick[0] not in values.constants)
            return self._either(self.builder.reshape(mask, (1,) * len(shape)) for mask in masks)
        (offsets, _, indexed, *_), indices = options["axes"], node.operands[1]
        *lead, count = values.shape(indices)
        found = []
        for place, axis in enumerate(indexed):
            ranges = (*((0, size, 1) for size in lead), (place, place + 1, 1))
            index, like = indices, Type((*lead, 1), values.dtype(indices))
            if count != 1:
                index = self.builder.emit("slice", [indices], like, ranges=ranges)
            found.append(self._outside(index, table[axis], options["sizes"][axis]))
        placed = [1 if axis in offsets else size for axis, size in enumerate(shape)]
        return self._either(self.builder.reshape(mask, placed) for mask in found)

    def _is_look_up(self, node: Node) -> bool:
        """Whether it may hide a bad index, which the model has not asked it to clamp or fill."""
        if node.op == "q.gather_or_fill":
            return math.isnan(node.options["fill"])
        if node.input in self._graph.from_inputs:
            return False
        if node.op == "gather":
            is_mapped_slice = not node.options["axes"][1]  # `table[i]` under `vmap`
            return is_mapped_slice or node.options["mode"] == "promise_in_bounds"
        return node.op == "dynamic_slice"

    def _outside(self, index: int, length: Size, window: Size) -> int:
        shape, dtype = self._values.types[index]
        if dtype.itemsize < _INDEX.itemsize:  # which may not hold the length
            dtype = _INDEX
            index = self.builder.emit("convert", [index], Type(shape, dtype), dtype=str(dtype))
        below = self._emit("lt", [index, self._number(0, dtype)], shape)
        is_known = isinstance(length, int) and isinstance(window, int)
        last = length - window if is_known else Dim(f"{length} - ({window})")  # type: ignore[operator]
        beyond = self._emit("gt", [index, self._number(last, dtype)], shape)
        return self._emit("bitwise_or", [below, beyond], shape)

    def _either(self, masks: Iterable[int | None]) -> int | None:
        def either(a: int, b: int) -> int:
            shape = _common([self._values.shape(a), self._values.shape(b)])
            return self._emit("bitwise_or", [a, b], shape)

        distinct = [mask for mask in dict.fromkeys(masks) if mask is not None]
        return functools.reduce(either, distinct) if distinct else None

    def _mixed(self, mask: int, axes: Iterable[int]) -> int:
        shape = self._values.shape(mask)
        axes = [axis for axis in axes if shape[axis] != 1]
        kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
        return self.builder.reshape(self._reduced(mask, axes), kept) if axes else mask

    def _reduced(self, mask: int, axes: Iterable[int]) -> int:
        shape, axes = self._values.shape(mask), tuple(axes)
        kept = tuple(size for axis, size in enumerate(shape) if axis not in axes)
        if all(shape[axis] == 1 for axis in axes):
            return self.builder.reshape(mask, kept)
        return self._emit("reduce_or", [mask], kept, axes=axes)

    def _spread(self, mask: int, shape: Shape) -> int:
        if not self._values.shape(mask):
            mask = self.builder.reshape(mask, (1,) * len(shape))
        is_whole = self._values.shape(mask) == shape
        return mask if is_whole else self._emit("broadcast", [mask], shape, shape=shape)

    def _number(self, number: Size, dtype: Any) -> int:
        """Emit a number as a node, so that programs which differ only in constants stay equal."""
        return self.builder.emit("size", [], Type((), dtype), size=number, dtype=str(dtype))

    def _emit(self, op: str, inputs: list[int], result: Shape, /, **options: Any) -> int:
        return self.builder.emit(op, inputs, Type(result, _BOOL), **options)


def _common(shapes: Iterable[Shape]) -> Shape:
    """What these broadcast to. Each is a scalar's, or has the rank of the others."""
    sizes = zip(*filter(None, shapes), strict=True)
    return tuple(next((size for size in each if size != 1), 1) for each in sizes)


def _leaves_alone(move: Node, axis: int, shape: Shape) -> bool:
    if move.op == "slice":
        return move.options["ranges"][axis] == (0, shape[axis], 1)
    if move.op == "dynamic_slice":
        return move.options["sizes"][axis] == shape[axis]
    return axis not in mixed_axes(move, len(shape))
