"""Keeping a whole model channels-last, however it was written.

Transposes, and reshapes that only add or drop axes of length 1, are not run but remembered as a
view of the tensor before them. Ops that do not care about layout run on that tensor with their
options permuted. A view is made real only for an op that does care, and the transpose that a
convolution asks for then cancels the one that the previous convolution left behind.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jqnn.core.qparams import is_uniform
from jqnn.graph.builder import Builder, Values
from jqnn.graph.ir import Graph, Node
from jqnn.graph.ops.arrays import REDUCTIONS
from jqnn.graph.ops.op import Kind
from jqnn.graph.run import kind

Axes = tuple[int | None, ...]  # None stands for an axis of length 1 that the other side lacks

_POOLS = ("max_pool", "min_pool", "sum_pool")
# They treat each code alike, provided that one scale serves their result.
_ON_EACH_CODE = ("quantize", "qtensor", "q.requantize", "q.map", "q.add", "q.sub", "q.mul")
_IDLE_WINDOW = (1, 1, (0, 0), 1)


class _View(NamedTuple):
    base: int
    axes: Axes  # for each axis of the value, the axis of `base` that it is


def cancel_transposes(graph: Graph, values: Values, through_codes: bool = False) -> Graph:
    layout = _Rewriter(values, graph if through_codes else None)
    for node in graph.nodes:
        layout.builder.scope = node.scope
        if not layout.follow(node):
            inputs = (None if value is None else layout.real(value) for value in node.inputs)
            layout.builder.add(node.replace(inputs=tuple(inputs)))
    return layout.builder.finish(graph.inputs, [layout.real(value) for value in graph.outputs])


class _Rewriter:
    def __init__(self, values: Values, graph: Graph | None) -> None:
        self.values, self.builder = values, Builder(values)
        self._graph = graph  # None unless ops on codes follow the layout too
        self._views: dict[int, _View] = {}

    def real(self, value: int) -> int:
        """`value` in its own layout."""
        return self._arranged(value, tuple(range(len(self.values.shape(value)))))

    def follow(self, node: Node) -> bool:
        """Run `node` in the layout that its input already has, if it can be."""
        if node.op == "transpose":
            base, axes = self._view(node.input)
            self._views[node.output] = _View(base, tuple(axes[i] for i in node.options["order"]))
            return True
        if node.op == "reshape":
            return self._reshape(node)
        if kind(node) is Kind.ELEMENTWISE or self._treats_codes_alike(node):
            return self._elementwise(node)
        if not self._views.keys() & node.operands:
            return False
        if node.op in ("linear", "q.linear") and not self._views.keys() & node.operands[1:]:
            last = len(self.values.shape(node.input)) - 1
            order = (*(axis for axis in self._order(node.input) if axis != last), last)
            return self._run(node, order, [self._arranged(node.input, order), *node.inputs[1:]], {})
        return self._along_axes(node)

    def _treats_codes_alike(self, node: Node) -> bool:
        if self._graph is None or node.op not in ("codes", "dequantize", *_ON_EACH_CODE):
            return False
        if node.op not in _ON_EACH_CODE or (out := node.inputs[-1]) is None:
            return True
        if out in self.values.constants:
            return is_uniform(self.values.constants[out])
        return not self.values.shape(self._graph.producers[out].input)

    def _view(self, value: int) -> _View:
        return self._views.get(value) or _View(value, tuple(range(len(self.values.shape(value)))))

    def _order(self, value: int) -> Axes:
        """For each axis of the tensor behind `value`, the axis of `value` that it is."""
        base, axes = self._view(value)
        return _inverse(axes, len(self.values.shape(base)))

    def _arranged(self, value: int, order: Axes) -> int:
        """A tensor whose axes are those of `value` in `order`."""
        base, axes = self._view(value)
        shape = self.values.shape(value)
        wanted = [axes[axis] for axis in order if axis is not None and shape[axis] != 1]
        long_axes = iter(axis for axis in wanted if axis is not None)
        sizes = enumerate(self.values.shape(base))
        permutation = [axis if size == 1 else next(long_axes) for axis, size in sizes]
        moved = self.builder.transpose(base, permutation)
        return self.builder.reshape(moved, _picked(shape, order, 1))

    def _run(self, node: Node, order: Axes, inputs: Sequence[Any], options: dict[str, Any]) -> bool:
        """Add `node` so that the axes of its results come in `order`."""
        outputs = []
        for value in node.outputs:
            shape = self.values.shape(value)
            outputs.append(self.values.like(value, _picked(shape, order, 1)))
            self._views[value] = _View(outputs[-1], _inverse(order, len(shape)))
        changed = {**node.options, **options}
        self.builder.add(
            node.replace(inputs=tuple(inputs), outputs=tuple(outputs), options=changed)
        )
        return True

    def _reshape(self, node: Node) -> bool:
        old, new = self.values.shape(node.input), self.values.shape(node.output)
        if [size for size in old if size != 1] != [size for size in new if size != 1]:
            return False
        base, axes = self._view(node.input)
        long_axes = (axis for axis, size in zip(axes, old, strict=True) if size != 1)
        self._views[node.output] = _View(
            base, tuple(None if s == 1 else next(long_axes) for s in new)
        )
        return True

    def _elementwise(self, node: Node) -> bool:
        shape = self.values.shape(node.output)
        full = [value for value in node.operands if self.values.shape(value) == shape]
        permuted = [value for value in full if value in self._views]
        if not permuted or not shape:  # a single number has no layout to keep
            return False
        natural = tuple(range(len(shape)))
        order = next((o for o in map(self._order, permuted) if o != natural), natural)
        if any(len(self.values.shape(value)) not in (0, len(shape)) for value in node.operands):
            return False
        inputs = [
            v if v is None else self._arranged(v, order) if self.values.shape(v) else self.real(v)
            for v in node.inputs
        ]
        return self._run(node, order, inputs, {})

    def _along_axes(self, node: Node) -> bool:
        """Ops that treat each axis by itself, as their options say."""
        first = next(value for value in node.operands if value in self._views)
        order, options = self._order(first), node.options
        op, count = node.op.removeprefix("q."), len(node.inputs) - (kind(node) is Kind.INTEGER)
        tensors = node.operands[: count if op == "concatenate" else 1]
        if first not in tensors:
            return False
        shape = self.values.shape(first)
        result_order = order
        changed: dict[str, Any]
        if op in (*REDUCTIONS, "mean"):
            axes = options["axes"]
            kept = [axis for axis in range(len(shape)) if axis not in axes]
            changed = {"axes": tuple(i for i, axis in enumerate(order) if axis in axes)}
            result_order = tuple(a if a is None else kept.index(a) for a in order if a not in axes)
        elif op in ("concatenate", "split", "softmax") and options["axis"] in order:
            changed = {"axis": order.index(options["axis"])}
        elif node.op in _POOLS:
            windows = list(zip(*options["pooling"], strict=True))
            if not (moved := _reordered(windows, order, _IDLE_WINDOW)):
                return False
            changed = {"pooling": tuple(zip(*moved, strict=True))}
        elif node.op == "pad" and (moved := _reordered(options["widths"], order, (0, 0, 0))):
            changed = {"widths": moved}
        elif node.op == "slice" and (moved := _reordered(options["ranges"], order, (0, 1, 1))):
            changed = {"ranges": moved}
        else:
            return False
        inputs = [self._arranged(value, order) for value in tensors]
        rest = (v if v is None else self.real(v) for v in node.inputs[len(tensors) :])
        return self._run(node, result_order, [*inputs, *rest], changed)


def _inverse(axes: Axes, rank: int) -> Axes:
    return tuple(axes.index(axis) if axis in axes else None for axis in range(rank))


def _picked(entries: Sequence[Any], order: Axes, idle: Any) -> tuple[Any, ...]:
    return tuple(idle if axis is None else entries[axis] for axis in order)


def _reordered(entries: Sequence[Any], order: Axes, idle: Any) -> tuple[Any, ...] | None:
    """Per-axis settings in `order`, unless one acts on an axis that is not there."""
    if any(entry != idle for axis, entry in enumerate(entries) if axis not in order):
        return None
    return _picked(entries, order, idle)
