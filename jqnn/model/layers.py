"""A model's layers as users see them, wherever in the graph their weights are held."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax import Array

from jqnn._util import suggest
from jqnn.core import checks
from jqnn.core.qtensor import QTensor
from jqnn.core.sharding import placed
from jqnn.graph import control
from jqnn.graph.ir import Graph, Node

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

    def stored(self, weights: Mapping[str, Any]) -> dict[int, Any]:
        """New weights for some layers, as the constants that they replace."""
        if not isinstance(weights, Mapping):
            raise TypeError(
                f"weights must map layers' names to weights, got {checks.brief(weights)}"
            )
        found, owners = {}, dict[int, str]()
        for name, new in weights.items():
            old, (node, (value, *_)) = self[name].weight, self._nodes[name]
            what = f"weights[{name!r}]"
            if old is None or value is None or _kind(new) != _kind(old):
                raise ValueError(
                    f"{what} must be like {checks.brief(old)}, got {checks.brief(new)}"
                )
            if owners.setdefault(value, name) != name:
                raise ValueError(f"{what} and weights[{owners[value]!r}] are one weight: give one")
            # A scan steps through the parameters too.
            if value not in node.inputs and form(new) != form(old):
                raise ValueError(f"{what} is stacked, so it needs the granularity that it has now")
            found[value] = _as_stored(node, new, self._constants[value].shape)
        return found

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


def _as_stored(node: Node, kernel: Any, shape: tuple[int, ...]) -> Any:
    if node.op not in ("mixed.linear", "mixed.conv"):
        return kernel
    columns = kernel.reshape(*shape[:-2], shape[-1], shape[-2]) if node.base == "conv" else kernel
    return columns.transpose(*range(len(shape) - 2), -1, -2)


def _kind(weight: Any) -> tuple[Any, ...]:
    coding = weight.qparams if isinstance(weight, QTensor) else weight
    return (
        isinstance(weight, QTensor),
        getattr(weight, "shape", None),
        getattr(coding, "dtype", None),
    )


def form(tree: Any) -> Any:
    """What two pytrees must share for one to stand in for the other."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]
