"""Telling embedding tables from other tables that a model looks rows up in."""

import math
from collections.abc import Callable
from itertools import chain

from jqnn.graph import control
from jqnn.graph.builder import Values
from jqnn.graph.ir import Graph, Node
from jqnn.graph.ops.op import Kind
from jqnn.graph.passes.rules import CONTRACTIONS, GATHERS
from jqnn.graph.run import kind

SMALL_TABLE = 4096  # values: too few to matter for the size of a model
_LEAST_WIDTH = 8  # a narrower table holds coordinates or the like, and would not get smaller
_SCALING = ("convert", "mul", "div", "reduce_sum")
_MASK = 1e4  # values this large are a mask, and would make all the others round to 0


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
    is_wide = bool(taken) and isinstance(taken[-1], int) and taken[-1] >= _LEAST_WIDTH
    is_matrix = sum(size != 1 for size in taken) > 1 and is_wide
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
    """Whether it reads a table whose rows are what a product reads or the model returns.

    Masks and attention's biases only pass through a softmax, and rotary angles only multiply what
    a layer gives. Rounding those, or experts' biases, would cost much and save little.
    """
    table = values.constants.get(table_of(lookup, values))  # type: ignore[arg-type]
    if table is None or not table.size or not -_MASK < table.min() <= table.max() < _MASK:
        return False
    own = _reached(graph, {lookup.output}, lambda node: not node.layer)
    results = {node.output for node in graph.walk() if node.layer}
    others = _reached(graph, results, lambda node: True) - own

    unmixed = _reached(graph, {lookup.output}, lambda node: node.op not in ("add", *CONTRACTIONS))
    alone = set[int]() if lookup.op == "add" else unmixed & own
    experts = {node.output for node in graph.walk() if node.op == "experts"}
    experts = _reached(graph, experts, _only_scales)

    def passes(node: Node) -> bool:
        steps = (node, *(inner for body in node.subgraphs for inner in body.nodes))
        met = set(node.operands) - alone if alone.intersection(node.operands) else ()
        is_factor = node.op == "mul" and any(v in others and _has_rows(v, values) for v in met)
        is_bias = node.op == "add" and not experts.isdisjoint(met)
        return not (node.layer or is_factor or is_bias or any(s.op == "exp" for s in steps))

    read = [node.input for node in graph.walk() if node.layer]
    if not _reached(graph, {lookup.output}, passes).isdisjoint((*read, *graph.outputs)):
        return True
    return is_multiplied(lookup, graph, values)


def is_multiplied(lookup: Node, graph: Graph, values: Values) -> bool:
    """Whether it picks matrices from a stack for a product that is no layer."""
    sizes = lookup.options.get("sizes", ())
    if sum(size != 1 for size in sizes) < 2 or 1 not in sizes:
        return False

    def keeps_matrices(node: Node) -> bool:
        rows = (_has_rows(value, values) for value in node.operands)
        return _only_scales(node) and (node.op not in ("mul", "div") or sum(rows) < 2)

    factors = (n.operands[:2] for n in graph.walk() if n.op in CONTRACTIONS and not n.layer)
    return not _reached(graph, {lookup.output}, keeps_matrices).isdisjoint(chain(*factors))


def _has_rows(value: int, values: Values) -> bool:
    """False for a gate, which has one value for a whole row."""
    return values.shape(value)[-1:] not in ((), (1,))


def _only_scales(node: Node) -> bool:
    return kind(node) is Kind.DATA_MOVEMENT or node.op in _SCALING


def _reached(graph: Graph, starts: set[int], passes: Callable[[Node], bool]) -> set[int]:
    """The values that `starts` lead to, through the nodes that `passes` accepts."""
    return control.reached(starts, control.steps_between(control.edges(graph, passes)))
