"""Running the float graph over batches, to learn the range of each tensor that is to be codes."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.calibration.observers import MinMax, Range
from jqnn.graph.ir import Graph
from jqnn.graph.run import Runner
from jqnn.graph.trace import Traced


class Probe:
    """A compiled function from one batch to the ranges of some tensors."""

    def __init__(self, traced: Traced, tensors: Sequence[int]) -> None:
        graph, self._signature = traced.graph, traced.signature
        self.labels = [_label(graph, self._signature.names, value) for value in tensors]
        self._graph = Graph(graph.inputs, graph.nodes, tuple(tensors))
        self._constants = jax.tree.map(jnp.asarray, traced.values.constants)
        self._ranges = jax.jit(self._measure)

    def __call__(self, index: int, args: tuple[Any, ...]) -> Range:
        ranges, finite = self._ranges(self._constants, *self._signature.leaves(args))
        if not (finite := np.asarray(finite)).all():
            raise ValueError(
                f"batch {index} makes the model compute NaN or infinity, "
                f"first in {self.labels[finite.argmin()]}"
            )
        return ranges

    def _measure(self, constants: Any, *inputs: Array) -> tuple[Range, Array]:
        sizes = self._signature.sizes([x.shape for x in inputs])
        tensors, observer = Runner(constants, sizes).run(self._graph, *inputs), MinMax()
        ranges = [observer.update(observer.init(), x) for x in tensors]
        # The minimum and maximum of some XLA back ends pass over NaN.
        finite = jnp.array([jnp.isfinite(x).all() for x in tensors], bool)
        return Range(
            jnp.array([r.low for r in ranges]), jnp.array([r.high for r in ranges])
        ), finite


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
            relation if node.op in ("clamp", "map", "reshape", "transpose") else "a tensor after"
        )
    name = input_names[graph.inputs.index(value)]
    return name if relation == "the output of" else f"{relation} {name}"
