"""Putting mixed layers in the place of float ones, with stacked weights fed through their scans."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from jqnn.graph import control
from jqnn.graph.builder import Builder, Values
from jqnn.graph.ir import Graph, Node


class Mixed(NamedTuple):
    """A mixed op, and what it reads after its first input."""

    op: str
    options: Mapping[str, Any]
    held: tuple[Any, ...]
    layer: str
    scans: int = 0  # how many of the scans around it step through `held`


class _Feed(NamedTuple):
    value: int
    content: Any
    scans: int  # that it has yet to enter


def mix(
    graph: Graph, constants: dict[int, Any], layers: Mapping[int, Mixed], first_free: int
) -> Graph:
    """Replace the nodes whose results `layers` names. What they hold joins `constants`."""
    numbers, known = itertools.count(first_free), dict[int, int]()

    def hold(content: Any, scans: int, feeds: list[_Feed]) -> int | None:
        if content is None:
            return None
        if scans:
            feeds.append(_Feed(next(numbers), content, scans))
            return feeds[-1].value
        if id(content) not in known:  # by identity, so that a shared weight is held once
            known[id(content)] = next(numbers)
            constants[known[id(content)]] = content
        return known[id(content)]

    def rewritten(graph: Graph) -> tuple[Graph, list[_Feed]]:
        builder, feeds = Builder(Values()), list[_Feed]()
        for node in graph.nodes:
            if node.outputs and (new := layers.get(node.output)) is not None:
                x = node.operands[new.op == "mixed.embed"]
                inputs = (x, *(hold(content, new.scans, feeds) for content in new.held))
                node = Node(new.op, inputs, node.outputs, new.options, node.scope, new.layer)
            elif node.op in control.OPS:
                bodies = [rewritten(body) for body, _ in control.bindings(node)]
                fed = [hold(feed.content, feed.scans - 1, feeds) for feed in bodies[-1][1]]
                node = control.with_subgraphs(node, [body for body, _ in bodies])
                node = _without_unread(node.replace(inputs=(*node.inputs, *fed)))
            builder.add(node)
        inputs = (*graph.inputs, *(feed.value for feed in feeds))
        return builder.finish(inputs, graph.outputs), feeds

    return rewritten(graph)[0]


def _without_unread(node: Node) -> Node:
    """A loop or branch without the operands that it no longer reads, such as float weights."""
    bindings, loop = control.bindings(node), control.carried(node)
    read = {*loop, *((0,) if node.op == "switch" else ())}
    for body, places in bindings:
        read.update(p for p, v in zip(places, body.inputs, strict=True) if body.readers.get(v))
    bodies = [
        Graph(
            tuple(v for p, v in zip(places, body.inputs, strict=True) if p in read),
            body.nodes,
            body.outputs,
        )
        for body, places in bindings
    ]
    fixed, counts = sum(place < loop.start for place in read), {}
    if node.op == "scan":
        counts = {"fixed": fixed}
    elif node.op == "while":
        for_test = sum(place < node.options["test_fixed"] for place in read)
        counts = {"test_fixed": for_test, "body_fixed": fixed - for_test}
    node = control.with_subgraphs(node, bodies)
    inputs = tuple(node.inputs[place] for place in sorted(read))
    return node.replace(inputs=inputs, options={**node.options, **counts})
