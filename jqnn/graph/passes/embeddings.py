"""Telling embedding tables from other tables that a model looks rows up in."""

from collections.abc import Callable

from jqnn.graph import control
from jqnn.graph.builder import Values
from jqnn.graph.ir import Graph, Node
from jqnn.graph.passes.regions import reached
from jqnn.graph.passes.rules import GATHERS

_LEAST_WIDTH = 8  # a narrower table holds coordinates or the like, and would not get smaller
_MASK = 1e4  # values this large rule something out, and would round all the others to 0


def is_lookup(node: Node, values: Values) -> bool:
    """Whether `node` gathers whole rows of a constant table, onto its last axes."""
    if node.op not in GATHERS or node.input in values.stepwise or not values.is_weight(node.input):
        return False
    shape, rank = values.constants[node.input].shape, len(values.shape(node.output))
    offsets, _, indexed, *batching = node.options["axes"]
    return (
        len(shape) == 2
        and shape[1] >= _LEAST_WIDTH
        and node.options["sizes"] == (1, shape[1])
        and (indexed == (0,) or (indexed == (0, 1) and node.op == "gather"))
        and offsets == tuple(range(rank - len(offsets), rank))
        and not any(batching)
    )


def is_embedding(lookup: Node, graph: Graph, values: Values) -> bool:
    """Whether the rows are what a layer reads or the model returns.

    Masks and attention's biases only pass through a softmax, and rotary angles only multiply what
    a layer gives. Rounding those would cost much and save little.
    """
    table = values.constants[lookup.input]
    if not table.size or not -_MASK < table.min() <= table.max() < _MASK:
        return False
    own = _reached(graph, {lookup.output}, lambda node: not node.layer)
    results = {node.output for node in graph.walk() if node.layer}
    others = _reached(graph, results, lambda node: True) - own

    def passes(node: Node) -> bool:
        steps = (node, *(inner for body in node.subgraphs for inner in body.nodes))
        is_factor = node.op == "mul" and not others.isdisjoint(node.operands)
        return not (node.layer or is_factor or any(step.op == "exp" for step in steps))

    readers = (node.input for node in graph.walk() if node.layer)
    return not _reached(graph, {lookup.output}, passes).isdisjoint((*readers, *graph.outputs))


def _reached(graph: Graph, starts: set[int], passes: Callable[[Node], bool]) -> set[int]:
    """The values that `starts` lead to, through the nodes that `passes` accepts."""
    steps: dict[int, list[int]] = {}
    for a, b in control.edges(graph, passes):
        steps.setdefault(a, []).append(b)
    return reached(starts, steps)
