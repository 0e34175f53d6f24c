"""Loops and branches: how values enter and leave their subgraphs."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax

from jqnn.graph.builder import Builder, Values, has_effects
from jqnn.graph.ir import Graph, Node

OPS = ("scan", "while", "switch")


def bindings(node: Node) -> list[tuple[Graph, Sequence[int]]]:
    """Each subgraph, with the places of the operands that it takes. A loop's body is last."""
    options, places = node.options, range(len(node.inputs))
    if node.op == "switch":
        return [(branch, places[1:]) for branch in options["branches"]]
    if node.op == "scan":
        return [(options["body"], places)]
    own = options["test_fixed"]
    return [(options["test"], [*places[:own], *carried(node)]), (options["body"], places[own:])]


def carried(node: Node) -> range:
    """The places of the operands that a loop's first results replace at each step."""
    options = node.options
    if node.op == "scan":
        return range(options["fixed"], options["fixed"] + options["carried"])
    if node.op == "while":
        return range(options["test_fixed"] + options["body_fixed"], len(node.inputs))
    return range(len(node.inputs), len(node.inputs))


def step_of(node: Node) -> int | None:
    """The last row that a scan's body takes. If a layer reads it, it counts the steps."""
    has_rows = node.op == "scan" and len(node.inputs) > carried(node).stop
    return node.options["body"].inputs[-1] if has_rows else None


def flows(node: Node) -> Iterator[tuple[int, int]]:
    """Each pair of values of which the first becomes the second."""
    for graph, places in bindings(node):
        inner = dict(zip(places, graph.inputs, strict=True))
        yield from ((node.operands[place], value) for place, value in inner.items())
        if graph is not node.options.get("test"):
            yield from zip(graph.outputs, node.outputs, strict=True)
            yield from zip(graph.outputs, map(inner.__getitem__, carried(node)), strict=False)


def edges(
    graph: Graph, passes: Callable[[Node], bool] = lambda node: True
) -> Iterator[tuple[int, int]]:
    """Each value with each one that it leads to, through the nodes that `passes` accepts."""
    for node in graph.walk():
        if node.op in OPS:
            yield from flows(node)
        elif passes(node):
            yield from itertools.product(node.operands, node.outputs)


def steps_between(edges: Iterable[tuple[int, int]]) -> dict[int, list[int]]:
    """For each value, the values to which an edge leads from it."""
    steps: dict[int, list[int]] = {}
    for a, b in edges:
        steps.setdefault(a, []).append(b)
    return steps


def reached(starts: Iterable[int], steps: Mapping[int, list[int]]) -> set[int]:
    """`starts`, and every value to which `steps` lead from them."""
    seen, pending = set[int](), list(starts)
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            pending += steps.get(value, ())
    return seen


def with_subgraphs(node: Node, graphs: Sequence[Graph]) -> Node:
    if node.op == "switch":
        return node.replace(options={"branches": tuple(graphs)})
    names = ("test", "body")[-len(graphs) :]
    return node.replace(options={**node.options, **dict(zip(names, graphs, strict=True))})


def map_nodes(graph: Graph, change: Callable[[Node], Node | list[Node]]) -> Graph:
    """Change each node in the order in which they run, inside loops and branches too."""
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.op in OPS:
            node = with_subgraphs(node, [map_nodes(body, change) for body, _ in bindings(node)])
        nodes += new if isinstance(new := change(node), list) else [new]
    return Graph(graph.inputs, tuple(nodes), graph.outputs)


def within(node: Node, values: Values, rewrite: Callable[[Graph, Values], Graph]) -> Node:
    """Rewrite a node's subgraphs, which now read its constant operands directly."""

    def inner(subgraph: Graph, places: Sequence[int]) -> Graph:
        builder, given = Builder(values), list(subgraph.inputs)
        for index, place in enumerate(places):
            if place < carried(node).start and node.operands[place] in values.constants:
                given[index] = node.operands[place]
        return rewrite(builder.finish(subgraph.inputs, builder.inline(subgraph, given)), values)

    return (
        with_subgraphs(node, [inner(*each) for each in bindings(node)]) if node.op in OPS else node
    )


def with_fixed(node: Node, values: Sequence[int]) -> Node:
    """A loop or branch whose subgraphs also take these values, under the same numbers."""
    bodies = [
        Graph((*values, *body.inputs), body.nodes, body.outputs) for body, _ in bindings(node)
    ]
    node, inputs = with_subgraphs(node, bodies), list(node.inputs)
    for place in (node.options["test_fixed"], 0) if node.op == "while" else [node.op == "switch"]:
        inputs[place:place] = values
    counts = {key: n + len(values) for key, n in node.options.items() if key.endswith("fixed")}
    return node.replace(inputs=tuple(inputs), options={**node.options, **counts})


def without_unread(node: Node) -> Node:
    """A loop or branch without the operands that it does not read."""
    loop = carried(node)
    read = {*loop, *((0,) if node.op == "switch" else ())}
    for body, places in bindings(node):
        read.update(p for p, v in zip(places, body.inputs, strict=True) if body.readers.get(v))
    bodies = [
        Graph(tuple(itertools.compress(b.inputs, map(read.__contains__, own))), b.nodes, b.outputs)
        for b, own in bindings(node)
    ]
    fixed, counts = sum(place < loop.start for place in read), {}
    if node.op == "scan":
        counts = {"fixed": fixed}
    elif node.op == "while":
        for_test = sum(place < node.options["test_fixed"] for place in read)
        counts = {"test_fixed": for_test, "body_fixed": fixed - for_test}
    node, inputs = with_subgraphs(node, bodies), tuple(node.inputs[place] for place in sorted(read))
    return node.replace(inputs=inputs, options={**node.options, **counts})


def pruned(graph: Graph) -> Graph:
    """Without what the outputs do not need, down to single results of scans."""
    needed, nodes = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if needed.intersection(node.outputs) or has_effects(node):
            if node.op == "scan":
                node = _giving_only(node, needed)
            if node.op in OPS:
                node = without_unread(with_subgraphs(node, [pruned(b) for b, _ in bindings(node)]))
            needed.update(node.operands)
            nodes.append(node)
    return Graph(graph.inputs, tuple(reversed(nodes)), graph.outputs)


def _giving_only(scan: Node, needed: set[int]) -> Node:
    """It keeps the carried values that the `needed` results depend on."""
    body, loop = scan.options["body"], carried(scan)
    kept, grown = None, {at for at, value in enumerate(scan.outputs) if value in needed}
    while kept != grown:
        kept, inner = grown, pruned(body.giving(body.outputs[at] for at in sorted(grown)))
        grown = kept | {
            at for at, place in enumerate(loop) if inner.readers.get(body.inputs[place])
        }
    places = [p for p in range(len(scan.inputs)) if p not in loop or p - loop.start in kept]
    inner = Graph(tuple(body.inputs[place] for place in places), inner.nodes, inner.outputs)
    return scan.replace(
        inputs=tuple(scan.inputs[place] for place in places),
        outputs=tuple(scan.outputs[at] for at in sorted(kept)),
        options={**scan.options, "body": inner, "carried": sum(at < len(loop) for at in kept)},
    )


def exposed(
    graph: Graph, wanted: Callable[[Node, Graph], Any], numbers: Iterator[int]
) -> tuple[Graph, dict[str, Any]]:
    """A graph in which the values that are `wanted` of each layer leave the scans around them.

    It also gives those values by the layer's name. Each has a leading axis for each scan. A
    layer in a branch or a while loop is left out, since its number of runs depends on the data.
    """
    nodes, found = [], {}
    for node in graph.nodes:
        if node.layer:
            found[node.layer] = wanted(node, graph)
        elif node.op == "scan":
            body, inner = exposed(node.options["body"], wanted, numbers)
            outer = {
                name: jax.tree.map(lambda _: next(numbers), own) for name, own in inner.items()
            }
            body = Graph(body.inputs, body.nodes, (*body.outputs, *jax.tree.leaves(inner)))
            outputs = (*node.outputs, *jax.tree.leaves(outer))
            node, found = with_subgraphs(node, [body]).replace(outputs=outputs), found | outer
        nodes.append(node)
    return Graph(graph.inputs, tuple(nodes), graph.outputs), found
