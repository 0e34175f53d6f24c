"""A model's layers as users see them, wherever in the graph their weights are held."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from jax import Array

from jqnn._util import suggest
from jqnn.core.qtensor import QTensor
from jqnn.core.sharding import placed
from jqnn.graph.ir import Graph, Node
from jqnn.graph.passes import control

Held = tuple[int | None, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """A convolution, a linear layer or an embedding table, with any BatchNorm after it folded in.

    `weight` is in Flax's layout, however the model held it. Each scan that steps through the layer
    gives its arrays a leading axis. `weight` is a `QTensor`, or an array if the layer stayed float.
    `gain` is what equalization multiplied each output channel by, and the next layers divide by.
    A rescaled layer applies its weight to `(x - input_shift) / input_gain`.
    """

    name: str
    op: str
    weight: QTensor | Array
    bias: QTensor | Array | None
    gain: Array | None
    input_shift: Array | None = None
    input_gain: Array | None = None


class Layers(Mapping[str, Layer]):
    """Each is made when it is asked for, since that may transpose a large weight."""

    def __init__(
        self, graph: Graph, constants: Mapping[Any, Any], gains: Mapping[str, int]
    ) -> None:
        self._nodes = {node.layer: (node, held) for node, held in held_by_layers(graph)}
        self._constants, self._gains = constants, gains

    def __getitem__(self, name: str) -> Layer:
        if name not in self._nodes:
            raise KeyError(f"the model has no layer {name!r}. {suggest(name, self)}")
        node, held = self._nodes[name]
        contents: list[Any] = [self._constants.get(value) for value in held]
        weight, bias, *rest = contents
        gain = self._constants.get(self._gains.get(name))
        if node.op == "mixed.embed":
            return Layer(name, node.base, weight, None, None)
        if node.op.startswith("mixed."):
            return Layer(name, node.base, _as_kernel(node, weight), bias, gain, *rest[:2])
        return Layer(name, node.base, weight, bias, gain)

    def __contains__(self, name: object) -> bool:
        return name in self._nodes

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)

    def __repr__(self) -> str:
        return f"Layers({list(self)})"


def held_by_layers(
    graph: Graph, outer: Mapping[Any, int] | None = None
) -> Iterator[tuple[Node, Held]]:
    """Each layer, with the values of its weight, bias and the like. A stack stands for its rows."""
    outer = outer or {}
    for node in graph.nodes:
        if node.layer:
            own = node.inputs[1:] if node.op.startswith("mixed.") else node.inputs[1:3]
            yield node, tuple(outer.get(value, value) for value in own)
        for body, places in control.bindings(node) if node.op in control.OPS else ():
            given = (outer.get(node.operands[place], node.operands[place]) for place in places)
            yield from held_by_layers(body, dict(zip(body.inputs, given, strict=True)))


def kernel_shape(node: Node, shape: tuple[int, ...]) -> tuple[int, ...]:
    """In Flax's layout, the shape of the weight that `node` holds in `shape`."""
    if node.op not in ("mixed.linear", "mixed.conv"):
        return shape
    (*steps, features, depth), window = shape, node.options.get("window", ())
    for size in window:
        depth //= size
    return (*steps, *window, depth, features)


def _as_kernel(node: Node, rows: Any) -> QTensor:
    columns = rows.transpose(*range(rows.ndim - 2), -1, -2)
    if node.base != "conv":
        return columns
    return placed(lambda q: q.reshape(kernel_shape(node, rows.shape)), (columns,), tuple)
