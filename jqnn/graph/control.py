"""Loops and branches: how values enter and leave their subgraphs, and carrying codes across."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import jax

from jqnn.core.qtensor import stacked
from jqnn.graph.builder import Builder, Values
from jqnn.graph.ir import Graph, Node

if TYPE_CHECKING:
    from jqnn.lowering.integerize import Rewrite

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


def with_subgraphs(node: Node, graphs: Sequence[Graph]) -> Node:
    if node.op == "switch":
        return node.replace(options={"branches": tuple(graphs)})
    names = ("test", "body")[-len(graphs) :]
    return node.replace(options={**node.options, **dict(zip(names, graphs, strict=True))})


def map_nodes(graph: Graph, change: Callable[[Node], Node]) -> Graph:
    """Change each node in the order in which they run, inside loops and branches too."""

    def changed(node: Node) -> Node:
        if node.op in OPS:
            node = with_subgraphs(node, [map_nodes(body, change) for body, _ in bindings(node)])
        return change(node)

    return Graph(graph.inputs, tuple(map(changed, graph.nodes)), graph.outputs)


def within_subgraphs(
    graph: Graph, values: Values, rewrite: Callable[[Graph, Values], Graph]
) -> Graph:
    """Rewrite each subgraph, which now reads its constant operands directly."""

    def inner(node: Node, subgraph: Graph, places: Sequence[int]) -> Graph:
        builder = Builder(values)
        for place, value in zip(places, subgraph.inputs, strict=True):
            if place < carried(node).start and node.operands[place] in values.constants:
                builder.alias(value, node.operands[place])
        for step in subgraph.nodes:
            builder.add(step)
        return rewrite(builder.finish(subgraph.inputs, subgraph.outputs), values)

    nodes = (
        with_subgraphs(n, [inner(n, *each) for each in bindings(n)]) if n.op in OPS else n
        for n in graph.nodes
    )
    return Graph(graph.inputs, tuple(nodes), graph.outputs)


def rewrite(outer: "Rewrite", node: Node) -> None:
    """Integerize the subgraphs. Dequantized tensors cross into and out of them as codes."""
    coded = {place for place, value in enumerate(node.operands) if value in outer.codes}
    while (kept := _attempt(outer, node, coded)) is not None:
        coded = kept


def _attempt(outer: "Rewrite", node: Node, coded: set[int]) -> set[int] | None:
    """Add the node with codes at the places in `coded`, or give fewer places to try."""
    values, trial, loop = outer.values, outer.trial, carried(node)
    operands = [outer.codes[v] if i in coded else v for i, v in enumerate(node.operands)]
    parts = [_entered(outer, node, operands, coded, *each) for each in bindings(node)]
    givers = [inner for inner, _ in (parts if node.op == "switch" else parts[-1:])]

    leaving = set()
    for index in range(len(node.outputs)):
        found = [inner.codes.get(inner.graph.outputs[index]) for inner in givers]
        if index < len(loop):
            found.append(operands[loop[index]] if loop[index] in coded else None)
        forms = {None if codes is None else _signature(trial.form(codes)) for codes in found}
        if len(forms) == 1 and None not in forms:
            leaving.add(index)
    if lost := {place for i, place in enumerate(loop) if place in coded and i not in leaving}:
        return coded - lost

    graphs = []
    for inner, inputs in parts:
        as_codes = leaving if inner in givers else set()
        ends = [inner.codes[v] if i in as_codes else v for i, v in enumerate(inner.graph.outputs)]
        graphs.append(inner.builder.finish(inputs, ends))
    results = list(node.outputs)
    for index in leaving:
        dtype = values.dtype(graphs[-1].outputs[index])
        results[index] = values.new(values.shape(node.outputs[index]), dtype)
    changed = with_subgraphs(node, graphs).replace(inputs=tuple(operands), outputs=tuple(results))
    if not coded and leaving:
        trial.run(changed)
    elif coded and not trial.accepts(changed, node.operands[min(coded)]):
        return coded.difference(loop) if coded.intersection(loop) else set()
    outer.builder.add(changed)
    for index in leaving:
        codes, qparams = results[index], trial.qparams_of(graphs[-1].outputs[index])
        is_stacked = node.op == "scan" and index >= len(loop)
        if is_stacked and qparams is not None and qparams in values.constants:
            codes = _with_qparams(outer, codes, qparams)  # not a copy of them for each step
        outer.dequantize(codes, node.outputs[index])
    return None


def _with_qparams(outer: "Rewrite", tensor: int, qparams: int) -> int:
    like = outer.values.types[tensor]
    codes = outer.builder.emit("codes", [tensor], like)
    node = Node("qtensor", (codes, qparams), (outer.values.new(*like),))
    outer.trial.run(node)
    outer.builder.add(node)
    return node.output


def _entered(
    outer: "Rewrite",
    node: Node,
    operands: list[int],
    coded: set[int],
    graph: Graph,
    places: Sequence[int],
) -> tuple["Rewrite", list[int]]:
    """A subgraph rewritten for codes at the places in `coded`, and its new inputs."""
    inner, inputs, trial = outer.inside(graph), list(graph.inputs), outer.trial
    for index, place in enumerate(places):
        if place in coded:
            form = trial.form(operands[place])
            codes = outer.values.new(outer.values.shape(inputs[index]), form.dtype)
            if node.op == "scan" and place >= carried(node).stop:
                form = jax.tree.map(_one_step, jax.eval_shape(stacked, form))
            trial.forms[codes] = form
            inner.dequantize(codes, inputs[index])
            inputs[index] = codes
    inner.visit_all()
    return inner, inputs


def _one_step(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape[1:], x.dtype)


def _signature(form: Any) -> Any:
    leaves, structure = jax.tree.flatten(form)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
