"""Refusing a model that relies on JAX to clamp an index, since the quantized one would give NaN."""

import functools
from typing import Any

import jax
import numpy as np

from jqnn.core import checks
from jqnn.frontend.trace import Traced
from jqnn.graph.builder import Builder
from jqnn.graph.ir import Graph
from jqnn.graph.run import Runner
from jqnn.lowering.nans import carry_nans


class LookUps:
    """A check of the indices into tables. It runs the whole model only if one is out of bounds."""

    def __init__(self, traced: Traced) -> None:
        self._traced, values = traced, traced.values.copy()
        self._guarded = carry_nans(traced.graph, values)
        builder = Builder(values)
        for node in self._guarded.nodes:
            builder.add(node)
        flags = [node.operands[1] for node in self._guarded.nodes if node.op == "nan_where"]
        self._flags = builder.finish(traced.graph.inputs, flags)
        self._is_nested = sum(node.op == "nan_where" for node in self._guarded.walk()) > len(flags)
        self._compiled = jax.jit(self._results, static_argnums=0)

    def require_within_tables(self, index: int, args: tuple[Any, ...]) -> None:
        run = functools.partial(self._run, self._traced.signature.leaves(args))
        if not (self._is_nested or any(map(np.any, run(self._flags)))):
            return
        counts = (
            sum(np.isnan(y).sum() for y in run(graph) if checks.is_float(y))
            for graph in (self._guarded, self._traced.graph)
        )
        if (guarded := next(counts)) and guarded > next(counts):
            raise ValueError(
                f"batch {index} has an index past the end of a table, which JAX clamps and the "
                "quantized model would answer with NaN. If the model means to clamp it, clip the "
                'index or write jnp.take(table, indices, axis=0, mode="clip")'
            )

    def _run(self, inputs: list[Any], graph: Graph) -> list[Any]:
        constants = {value: self._traced.values.constants[value] for value in graph.constants}
        with jax.debug_nans(False):
            return self._compiled(graph, constants, inputs) if graph.outputs else []

    def _results(self, graph: Graph, constants: Any, inputs: list[Any]) -> list[Any]:
        sizes = self._traced.signature.sizes([x.shape for x in inputs])
        return Runner(constants, sizes).run(graph, *inputs)
