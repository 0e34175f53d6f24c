"""Warnings about a model or its calibration that would otherwise cost accuracy in silence."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jqnn._util import warn
from jqnn.calibration.observers import Range
from jqnn.frontend.models import TRAINING_REMEDY
from jqnn.frontend.trace import BATCH
from jqnn.graph.builder import Values
from jqnn.graph.dims import Dim
from jqnn.graph.ir import Graph
from jqnn.graph.passes.embeddings import is_multiplied
from jqnn.graph.sites import Table
from jqnn.lowering.explain import with_float_weights


def warn_of_training(graph: Graph, values: Values) -> None:
    """Warn of random numbers and batch statistics, which suggest a function in training mode."""
    for node in graph.nodes:
        if node.op == "random_bits" and node.output not in graph.from_inputs:
            return warn(f"the model draws random numbers, as in training mode. {TRAINING_REMEDY}")
    feeds_layer: set[int] = set()
    for node in reversed(graph.nodes):
        if node.layer or feeds_layer.intersection(node.outputs):
            feeds_layer.update(node.operands)
            if node.op == "mean" and _loses_batch(node.input, node.output, values):
                return warn(
                    f"the model averages over its batch, as in training mode. {TRAINING_REMEDY}"
                )


def _loses_batch(before: int, after: int, values: Values) -> bool:
    return Dim(BATCH) in values.shape(before) and Dim(BATCH) not in values.shape(after)


class ConstantInputs:
    """The value of each input that has been constant so far, until any input varies."""

    def __init__(self) -> None:
        self.constants: dict[int, Any] | None = {}  # by input, until one varies

    def see(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        for index, x in enumerate(jax.tree.leaves(args)):
            if self.constants is None or not isinstance(x, np.ndarray) or not x.size:
                continue
            if np.any(x != self.constants.setdefault(index, x.flat[0])):
                self.constants = None
        return args


def warn_of_constant_tensors(ranges: Range, labels: Sequence[str], inputs: ConstantInputs) -> None:
    low, high = map(np.asarray, ranges)
    constant = [(label, a) for label, a, b in zip(labels, low, high, strict=True) if a == b]
    constant += [("every input", value) for value in (inputs.constants or {}).values()]
    if constant:
        label, value = constant[0]
        warn(
            f"{label} is constant ({float(value):g}) over all the calibration data, so its range "
            "says nothing about real inputs. Calibrate on typical data"
        )


def warn_of_float_weights(
    graph: Graph, values: Values, unasked: Sequence[str], lookups: Collection[int]
) -> None:
    """Warn of weights that stay float although the recipe did not ask for that.

    `unasked` names such layers. `lookups` are the table look-ups that the recipe has decided on.
    """
    nodes = [node for node in graph.walk() if node.layer in unasked]
    nodes += with_float_weights(graph, values, lookups)
    if nodes:
        first = nodes[0]
        more = f" and {len(nodes) - 1} more" if len(nodes) > 1 else ""
        warn(
            f"weights stay float in {first.layer or first.scope or first.op!r}{more}: "
            f"{first.why_float}. See qmodel.summary()"
        )
    elif not lookups and not any(node.layer for node in graph.walk()):
        warn("nothing was quantized: the model has no convolution or matmul with constant weights")


def warn_of_multiplied_tables(tables: Mapping[str, Table], graph: Graph, values: Values) -> None:
    for name, table in tables.items():
        if any(is_multiplied(site.node, graph, values) for site in table.lookups):
            warn(
                f"the weights {name!r} are quantized, but their product runs in floats. To get "
                "a layer of experts, multiply by whole matrices, and apply gates to the results"
            )
