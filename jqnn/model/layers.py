"""`Layer`: the public view of a layer, however the graph stores its weight."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from jax import Array

from jqnn._util import suggest
from jqnn.core import checks
from jqnn.core.qtensor import QTensor
from jqnn.graph.ir import Graph, Node
from jqnn.graph.run import OPS, steps_of
from jqnn.model.parameters import held_by_layers
from jqnn.ops.products import float_io


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """One layer of a `QModel`: a matrix product, a convolution or an embedding table.

    Get it as `qmodel.layers[name]`. A BatchNorm that followed the layer is folded into its weight
    and bias. Each scan that steps through the layer adds a leading axis to its arrays, and an axis
    of experts comes after those.

    Attributes:
        name: The name that a recipe's rules match.
        op: `"linear"`, `"conv"`, `"experts"`, `"embed"`, or `"dot"` for a product of two
            activations.
        weight: A `QTensor` in Flax's layout, `(*window, in, out)`, however the original held it. It
            is an array if the layer stayed float, and None for a product of two activations.
        bias: A `QTensor` or an array, or None if the layer has no bias.
        gain: What equalization multiplied each output channel by, and later layers divide by, or
            None.
        input_shift: What a rescaled layer subtracts from each input channel, or None.
        input_gain: What a rescaled layer then divides each input channel by, or None.
        input_rotation: The matrix that then multiplies each block of input channels, or None.
    """

    name: str
    op: str
    weight: Any
    bias: QTensor | Array | None
    gain: Array | None
    input_shift: Array | None = None
    input_gain: Array | None = None
    input_rotation: Array | None = None


class Layers(Mapping[str, Layer]):
    """The layers by name. Each is built on demand, since that may transpose a large weight."""

    def __init__(
        self, graph: Graph, constants: Mapping[Any, Any], gains: Mapping[str, int]
    ) -> None:
        self._nodes = {node.layer: (node, held) for node, held in held_by_layers(graph)}
        self._constants, self._gains = constants, gains

    def __getitem__(self, name: str) -> Layer:
        if name not in self._nodes:
            raise KeyError(f"the model has no layer {name!r}. {suggest(name, self)}")
        node, held = self._nodes[name]
        own = {part: self._constants.get(value) for part, value in held.items()}
        weight, gain = own.get("weight"), self._constants.get(self._gains.get(name))
        if OPS[node.op].holds_rows:
            weight = float_io.as_kernel(weight, node.options.get("window", ()))
        # A table's gain belongs to the head that shares it.
        rescaling = map(own.get, float_io.CHANGES if "input" in held else ())
        return Layer(name, node.base, weight, own.get("bias"), gain, *rescaling)

    def stored(self, weights: Mapping[str, Any]) -> dict[int, Any]:
        """New weights for some layers, as the constants that they replace."""
        if not isinstance(weights, Mapping):
            raise TypeError(
                f"weights must map layers' names to weights, got {checks.brief(weights)}"
            )
        found, owners = {}, dict[int, str]()
        for name, new in weights.items():
            old, (node, held) = self[name].weight, self._nodes[name]
            what, value = f"weights[{name!r}]", held.get("weight")
            if old is None or value is None or _kind(new) != _kind(old):
                raise ValueError(
                    f"{what} must be like {checks.brief(old)}, got {checks.brief(new)}"
                )
            if owners.setdefault(value, name) != name:
                raise ValueError(f"{what} and weights[{owners[value]!r}] are one weight: give one")
            is_stacked = steps_of(node) or value not in node.inputs
            if is_stacked and form(new) != form(old):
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


def kernel_shape(node: Node, shape: tuple[int, ...]) -> tuple[int, ...]:
    """In Flax's layout, the shape of the weight that `node` holds in `shape`."""
    window = node.options.get("window", ())
    return float_io.kernel_shape(shape, window) if OPS[node.op].holds_rows else shape


def _as_stored(node: Node, kernel: Any, shape: tuple[int, ...]) -> Any:
    if not OPS[node.op].holds_rows:
        return kernel
    columns = kernel.reshape(*shape[:-2], shape[-1], shape[-2]) if node.base == "conv" else kernel
    return columns.transpose(*range(len(shape) - 2), -1, -2)


def _kind(weight: Any) -> tuple[Any, ...]:
    typed = weight.qparams if isinstance(weight, QTensor) else weight
    return (
        isinstance(weight, QTensor),
        getattr(weight, "shape", None),
        getattr(typed, "dtype", None),
    )


def form(tree: Any) -> Any:
    """What two pytrees must share for one to stand in for the other."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]
