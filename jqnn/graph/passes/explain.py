"""Saying why each remaining float node is float."""

from collections.abc import Mapping

from jqnn.graph.builder import Values
from jqnn.graph.ir import Graph, Node
from jqnn.graph.passes.rules import CONTRACTIONS, GATHERS, coded_inputs, moves_values
from jqnn.graph.run import FOREIGN

_SMALL_TABLE = 4096  # values: too few to be worth a warning


def explain_floats(graph: Graph, values: Values, skipped: Mapping[str, str]) -> Graph:
    """Set `why_float` on the nodes that compute in floats. `skipped` has the layers' reasons."""
    nodes, from_codes = [], set[int]()
    for node in graph.nodes:
        inputs = coded_inputs(node, values)
        if node.op in ("dequantize", "q.conv", "q.linear", "q.dot") or (
            inputs and from_codes >= set(inputs)
        ):
            from_codes.update(() if node.layer in skipped else node.outputs)
        if node.layer in skipped:
            node = node.replace(why_float=skipped[node.layer])
        elif computes_floats(node, values):
            node = node.replace(why_float=_reason(node, values, from_codes))
        nodes.append(node)
    return Graph(graph.inputs, tuple(nodes), graph.outputs)


def has_float_weights(node: Node, values: Values) -> bool:
    """Whether `node` is not a layer, but reads float weights or holds a step that may."""
    if node.layer:
        return False
    if _is_embedding(node, values):
        return values.constants[node.input].size > _SMALL_TABLE
    if node.op in CONTRACTIONS:
        return any(map(values.is_weight, node.operands))
    nested = (inner for graph in node.subgraphs for inner in graph.walk())
    return any(inner.op in CONTRACTIONS and values.is_float(inner.output) for inner in nested)


def _is_embedding(node: Node, values: Values) -> bool:
    return node.op in GATHERS and values.is_weight(node.input) and len(values.shape(node.input)) > 1


def computes_floats(node: Node, values: Values) -> bool:
    if _is_embedding(node, values):
        return True
    if node.op.startswith("q.") or node.op in ("quantize", "dequantize", "qparams", "convert"):
        return False
    if moves_values(node, values) and node.op not in ("max_pool", "reduce_max", "reduce_min"):
        return False
    return any(values.dtype(v) is not None and values.is_float(v) for v in node.operands)


def _reason(node: Node, values: Values, from_codes: set[int]) -> str:
    if _is_embedding(node, values):
        return "embedding tables are not quantized"
    if node.op == FOREIGN:
        return "jqnn has no op for this primitive"
    if node.op in CONTRACTIONS:
        if has_float_weights(node, values):
            if not all(map(values.is_float, node.operands)):
                return "its other operand holds integers"
            return "its constant operand is not one weight matrix or kernel"
        return "neither operand is a constant weight"
    if node.op in ("scan", "while", "switch"):
        return "loops and branches are not quantized"
    if node.op == "map" and not coded_inputs(node, values) and values.is_float(node.input):
        return "it can be too steep for a rounded input"
    if not coded_inputs(node, values):
        return "it has no integer form"
    return (
        "no integer layer reads its result" if node.output in from_codes else "its input is float"
    )
