"""Telling embedding tables from other tables that a model looks rows up in."""

import math
from collections.abc import Callable

from jqnn.graph import control
from jqnn.graph.builder import Values
from jqnn.graph.ir import Graph, Node
from jqnn.graph.passes.regions import reached
from jqnn.graph.passes.rules import GATHERS

SMALL_TABLE = 4096  # values: too few to matter for the size of a model
_LEAST_WIDTH = 8  # a narrower table holds coordinates or the like, and would not get smaller
_MASK = 1e4  # values this large rule something out, and would round all the others to 0


def table_of(node: Node, values: Values) -> int | None:
    """The constant table of which `node` takes whole rows, or which it adds, if there is one."""
    if node.op not in (*GATHERS, "slice", "dynamic_slice", "add"):
        return None
    table = next(filter(values.is_weight, node.operands[: 2 if node.op == "add" else 1]), None)
    if table is None or is_row_lookup(node, values):
        return table
    whole = values.constants[table].shape
    taken = node.options.get("sizes", whole if node.op == "add" else values.shape(node.output))
    # Less than a matrix is a bias or a gain, which a few bits would spoil.
    is_matrix = sum(size != 1 for size in taken) > 1 and taken[-1] == whole[-1] >= _LEAST_WIDTH
    return table if is_matrix and (node.op != "add" or math.prod(whole) > SMALL_TABLE) else None


def is_row_lookup(node: Node, values: Values) -> bool:
    """Whether `node` gathers whole rows of a constant matrix, onto its last axes."""
    if node.op not in GATHERS or not values.is_weight(node.input):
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
    """Whether it reads a table whose rows are what a layer reads or the model returns.

    Masks and attention's biases only pass through a softmax, and rotary angles only multiply what
    a layer gives. Rounding those would cost much and save little.
    """
    table = values.constants.get(table_of(lookup, values))  # type: ignore[arg-type]
    if table is None or not table.size or not -_MASK < table.min() <= table.max() < _MASK:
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
