"""Finding the integer op that computes a float tensor from codes."""

from collections.abc import Mapping
from typing import Any

from jqnn.graph.builder import Values
from jqnn.graph.ir import Graph, Node
from jqnn.graph.ops.op import Kind
from jqnn.graph.passes.rules import ACTIVATIONS, CONTRACTIONS
from jqnn.graph.run import OPS, kind

ORDERING = ("rank", "top_k", "sort", "argmax", "argmin")
_TAKING_ACTIVATIONS = (*CONTRACTIONS, "add", "sub", "mul")
_SPREADING = (*ACTIVATIONS, "broadcast")


def integer_form(value: int, graph: Graph, values: Values, codes: Mapping[int, int]) -> Node | None:
    """The integer op for `value`, still without its output's parameters and its numerics.

    `codes` has the codes of each dequantized tensor.
    """
    node, activations = graph.producers.get(value), list[Node]()
    while node is not None and node.op in ACTIVATIONS:
        activations.insert(0, node)
        if node.input in codes:
            options = _activation(activations, node.input, values)
            return node.replace(op="q.map", inputs=(codes[node.input],), options=options)
        node = graph.producers.get(node.input) if graph.sole_reader(node.input) else None
    if node is None or not values.is_float(node.output):
        return None

    count = 2 if node.op in CONTRACTIONS else 1 if node.op == "gather_or_fill" else None
    if not codes.keys() >= set(node.operands[:count]):
        return None
    if node.op in _TAKING_ACTIVATIONS:
        options = {key: node.options[key] for key in ("geometry", "axes") if key in node.options}
        options |= _activation(activations, node.output, values)
    elif not activations and getattr(OPS.get(f"q.{node.op}"), "kind", None) is Kind.INTEGER:
        options = dict(node.options)
    else:
        return None
    inputs = tuple(None if v is None else codes.get(v, v) for v in node.inputs)
    return node.replace(op=f"q.{node.op}", inputs=inputs, options=options)


def _activation(nodes: list[Node], source: int, values: Values) -> dict[str, Any]:
    activation = None
    if len(nodes) == 1:
        (activation,) = nodes[0].options.values()
    elif nodes:
        activation = Graph((source,), tuple(nodes), nodes[-1].outputs)
    return {"activation": activation, "dtype": str(values.dtype(source))}


def elementwise_region(value: int, graph: Graph, values: Values, stops: set[int]) -> Graph:
    """All the elementwise steps that lead to `value`, as far back as the values in `stops`."""
    nodes, inputs, pending = dict[int, Node](), dict[int, None](), [value]
    while pending:
        value = pending.pop()
        node = None if value in stops else graph.producers.get(value)
        if node is not None and (kind(node) is Kind.ELEMENTWISE or node.op in _SPREADING):
            if value not in nodes:
                nodes[value] = node
                pending += node.operands
        elif value not in values.constants:
            inputs[value] = None
    ordered = sorted(nodes.values(), key=lambda node: graph.positions[node.output])
    return Graph(tuple(inputs), tuple(ordered), ordered[-1].outputs if ordered else tuple(inputs))
