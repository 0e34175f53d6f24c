"""Checks of a file's description, made before anything is built from it."""

from collections.abc import Collection

from jqnn import _limits as limits
from jqnn.graph.ir import Graph


def require_within_limits(graph: Graph) -> None:
    """`save` checks this too, so that it writes nothing that `load` would refuse."""
    limits.NESTING.require("the graph", _depth(graph))
    limits.NODES.require("the graph", sum(1 for _ in graph.walk()))


def require_defined(graph: Graph, constants: Collection[int]) -> None:
    """Each value is defined once, before it is read."""
    known = set(graph.constants)
    for value in known.difference(constants):
        raise ValueError(f"its graph reads the value {value}, which nothing defines")
    steps = [((), graph.inputs), *((node.operands, node.outputs) for node in graph.nodes)]
    for reads, defines in steps:
        for value in set(reads) - known:
            raise ValueError(f"its graph reads the value {value} before that is defined")
        if len(set(defines) - known) < len(defines):
            raise ValueError(f"its graph defines one of the values {list(defines)} twice")
        known.update(defines)
    for node in graph.nodes:
        for subgraph in node.subgraphs:
            require_defined(subgraph, constants)


def require_order(what: str, order: Collection[int], *counts: int) -> None:
    for count in counts:
        if sorted(order) != list(range(count)):
            raise ValueError(f"its {what} do not name each of {count} arrays once")


def _depth(graph: Graph) -> int:
    return max((1 + _depth(inner) for node in graph.nodes for inner in node.subgraphs), default=0)
