"""Saying why each remaining float node is float."""

import math
from collections.abc import Container, Iterator, Mapping, Sequence

import numpy as np

from jqnn.graph import control
from jqnn.graph.builder import Values
from jqnn.graph.dims import is_fixed
from jqnn.graph.ir import Graph, Node
from jqnn.graph.ops.op import Kind
from jqnn.graph.passes.embeddings import SMALL_TABLE
from jqnn.graph.passes.rules import CONTRACTIONS, GATHERS, moves_values, quantized_inputs
from jqnn.graph.run import FOREIGN, kind
from jqnn.model.work import OPAQUE, summed_product

_PRODUCTS = (
    *CONTRACTIONS,
    "ragged_dot",
    "ragged_dot_general",
    "conv_general_dilated",
    "dot_general",
)


def explain_floats(graph: Graph, values: Values, skipped: Mapping[str, str]) -> Graph:
    """Set `why_float` on the nodes that compute in floats. `skipped` has the layers' reasons."""
    from_codes, producers = set[int](), _producers(graph)

    def explained(node: Node) -> Node:
        inputs = quantized_inputs(node, values)
        if node.op in ("dequantize", "q.conv", "q.linear", "q.dot") or (
            inputs and from_codes >= set(inputs)
        ):
            from_codes.update(() if node.layer in skipped else node.outputs)
        if node.layer in skipped:
            return node.replace(why_float=skipped[node.layer])
        if node.op not in control.OPS and computes_floats(node, values):
            if summed_product(node, producers, values.shape):
                return node.replace(why_float="it is a product written as a sum, not as a matmul")
            return node.replace(why_float=_reason(node, values, from_codes))
        return node

    return control.map_nodes(graph, explained)


def _producers(graph: Graph) -> dict[int, Node]:
    return {value: node for node in graph.walk() for value in node.outputs}


def with_float_weights(graph: Graph, values: Values, lookups: Container[int]) -> Iterator[Node]:
    """The nodes that read float weights or parts of them, but are no layers and no `lookups`."""
    known = {value for value in graph.constants if values.is_float(value)}
    weights = {v for v in known if values.is_weight(v) and len(values.shape(v)) > 1}

    def is_weight(value: int) -> bool:
        return value in weights or values.is_weight(value)

    def is_large(value: int) -> bool:
        shape: tuple = values.shape(value)
        return is_weight(value) and is_fixed(shape) and math.prod(shape) > SMALL_TABLE

    def has_weight(node: Node) -> bool:
        if node.options.get("primitive", node.op) in _PRODUCTS:
            return not node.layer and any(map(is_weight, node.operands))
        if pair := summed_product(node, producers, values.shape):
            # Rows against a matrix are a layer at any size.
            is_matrix = values.shape(pair.output) not in map(values.shape, pair.operands)
            return any(map(is_weight if is_matrix else is_large, pair.operands))
        return node.op in (*OPAQUE, "call") and any(map(is_large, node.operands))

    producers = _producers(graph)
    for node in graph.walk():
        steps: list[tuple[Sequence[int], Sequence[int]]] = []
        if node.op in control.OPS:
            for body, places in control.bindings(node):
                pairs = zip(places, body.inputs, strict=True)
                steps += [
                    ([node.operands[p]], [v]) for p, v in pairs if p not in control.carried(node)
                ]
        elif node.outputs and node.output in lookups:
            continue
        elif _is_embedding(node, values):
            if (table := values.constants[node.input]).size > SMALL_TABLE and not _is_waves(table):
                yield node
        elif kind(node) in (Kind.DATA_MOVEMENT, Kind.ELEMENTWISE):
            steps = [
                (node.operands[: 1 if kind(node) is Kind.DATA_MOVEMENT else None], node.outputs)
            ]
        elif has_weight(node):
            yield node
        for sources, results in steps:
            if known.issuperset(sources):
                known.update(results)
                weights.update(() if weights.isdisjoint(sources) else results)


def _is_embedding(node: Node, values: Values) -> bool:
    return node.op in GATHERS and values.is_weight(node.input) and len(values.shape(node.input)) > 1


def _is_waves(table: np.ndarray) -> bool:
    """Whether it holds sines and cosines of angles that start at 0, which are no weights."""
    return bool(abs(table).max() == 1 and np.isin(table[0], (0, 1)).all())


def computes_floats(node: Node, values: Values) -> bool:
    if node.op in control.OPS:
        return any(
            computes_floats(inner, values) for body in node.subgraphs for inner in body.nodes
        )
    if _is_embedding(node, values):
        return True
    if node.op.startswith("q.") or node.op in ("quantize", "dequantize", "qparams", "convert"):
        return False
    if moves_values(node, values) and node.op not in ("max_pool", "reduce_max", "reduce_min"):
        return False
    return any(values.dtype(v) is not None and values.is_float(v) for v in node.operands)


def _reason(node: Node, values: Values, from_codes: set[int]) -> str:
    if _is_embedding(node, values):
        return "the table is no embedding of whole rows, or is skipped"
    if node.op == FOREIGN:
        return "jqnn has no op for this primitive"
    if node.op in (*CONTRACTIONS, "ragged_dot"):
        if any(map(values.is_weight, node.operands)):
            if not all(map(values.is_float, node.operands[:2])):
                return "its other operand holds integers"
            return "its constant operand is not one weight matrix or kernel"
        return "neither operand is a weight, and the recipe does not ask for products"
    if node.op == "map" and not quantized_inputs(node, values) and values.is_float(node.input):
        return "it can be too steep for a rounded input"
    if not quantized_inputs(node, values):
        return "quantize_model does not run this op on integers"
    return (
        "no integer layer reads its result" if node.output in from_codes else "its input is float"
    )
