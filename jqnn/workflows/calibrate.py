"""Running the float graph over batches, to learn what quantization needs to know."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.calibration.bias import InputSums, sums_per_example
from jqnn.calibration.observers import MinMax, Range
from jqnn.graph.chunks import can_split
from jqnn.graph.dims import resolve
from jqnn.graph.ir import Graph, Node
from jqnn.graph.passes.rules import ACTIVATIONS
from jqnn.graph.run import Runner
from jqnn.graph.trace import Traced
from jqnn.ops.convolution import Geometry

# A larger batch runs in pieces, since a model's tensors take many times the memory of its input.
_MOST_INPUT_BYTES = 16_000_000


class Statistics(NamedTuple):
    """What some batches have shown. Its size does not depend on how many there were."""

    ranges: Range  # with one entry for each tensor
    input_sums: dict[str, InputSums]  # by layer

    def merge(self, other: "Statistics") -> "Statistics":
        sums = {name: own.merge(other.input_sums[name]) for name, own in self.input_sums.items()}
        return Statistics(MinMax().merge(self.ranges, other.ranges), sums)


class Probe:
    """A compiled function from one batch to the ranges of `tensors` and the inputs of `layers`."""

    def __init__(self, traced: Traced, tensors: Sequence[int], layers: Sequence[Node]) -> None:
        graph, self._signature, self._layers = traced.graph, traced.signature, layers
        self.labels = [_label(graph, self._signature.names, value) for value in tensors]
        self._graph = Graph(graph.inputs, graph.nodes, (*tensors, *(n.input for n in layers)))
        self._constants = jax.tree.map(jnp.asarray, traced.values.constants)
        self._can_split = can_split(self._graph, self._signature)
        self._compiled = jax.jit(self._measure)

    def __call__(self, index: int, args: tuple[Any, ...]) -> Statistics:
        leaves = self._signature.leaves(args)
        pieces = -(-sum(x.nbytes for x in leaves) // _MOST_INPUT_BYTES) if self._can_split else 1
        if pieces <= 1:
            return self._statistics(index, leaves)
        batch, size = len(leaves[0]), -(-len(leaves[0]) // pieces)
        parts = ([x[start : start + size] for x in leaves] for start in range(0, batch, size))
        return functools.reduce(Statistics.merge, (self._statistics(index, p) for p in parts))

    def _statistics(self, index: int, inputs: list[Any]) -> Statistics:
        ranges, finite, sums = jax.device_get(self._compiled(self._constants, *inputs))
        if not finite.all():
            raise ValueError(
                f"batch {index} makes the model compute NaN or infinity, "
                f"first in {self.labels[finite.argmin()]}"
            )
        totals = {n: InputSums(x.sum(0, np.float64), int(uses)) for n, (x, uses) in sums.items()}
        return Statistics(ranges, totals)

    def _measure(self, constants: Any, *inputs: Array) -> tuple[Range, Array, dict[str, Any]]:
        sizes = self._signature.sizes([x.shape for x in inputs])
        results, observer = Runner(constants, sizes).run(self._graph, *inputs), MinMax()
        tensors, sums = results[: len(self.labels)], {}
        ranges = [observer.finish(observer.update(observer.init(), x)) for x in tensors]
        # The minimum and maximum of some XLA back ends pass over NaN.
        finite = jnp.array([jnp.isfinite(x).all() for x in tensors], bool)
        for layer, x in zip(self._layers, results[len(tensors) :], strict=True):
            geometry = resolve(layer.options.get("geometry"), sizes)
            window = constants[layer.inputs[1]].shape[:-2]
            sums[layer.layer] = sums_per_example(x, window, geometry and Geometry(*geometry))
        low, high = jnp.array([r.low for r in ranges]), jnp.array([r.high for r in ranges])
        return Range(low, high), finite, sums


def _label(graph: Graph, input_names: list[str], value: int) -> str:
    """A tensor as a message names it: by the nearest layer or input before it."""
    relation = "the output of"
    while (node := graph.producers.get(value)) is not None:
        if node.layer:
            return f"{relation} layer {node.layer!r}"
        sources = [v for v in node.operands if v not in graph.constants]
        if not sources:
            return f"the output of {node.op}"
        value = sources[0]
        relation = (
            relation if node.op in (*ACTIVATIONS, "reshape", "transpose") else "a tensor after"
        )
    name = input_names[graph.inputs.index(value)]
    return name if relation == "the output of" else f"{relation} {name}"
