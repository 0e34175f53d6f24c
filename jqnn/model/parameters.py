"""The paths of a model's constants in its pytree, such as `["fc"]["weight"]`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.dtypes import extended

from jqnn.graph import control
from jqnn.graph.ir import Graph, Node
from jqnn.graph.run import inputs_of

Paths = Mapping[int, tuple[str, str]]
Tree = dict[str, dict[str, Any]]

OTHERS = ":others"  # stands for a layer's name, where a constant belongs to no layer


def held_by_layers(
    graph: Graph, outer: Mapping[Any, int] | None = None
) -> Iterator[tuple[Node, dict[str, int]]]:
    """Each layer with its inputs by name. A stack that a scan steps through stands for its rows."""
    outer = outer or {}
    for node in graph.nodes:
        if node.layer:
            yield node, {name: outer.get(value, value) for name, value in inputs_of(node).items()}
        for body, places in control.bindings(node) if node.op in control.OPS else ():
            given = (outer.get(node.operands[place], node.operands[place]) for place in places)
            yield from held_by_layers(body, dict(zip(body.inputs, given, strict=True)))


def paths_of(graph: Graph, gains: Iterable[tuple[str, int]]) -> Paths:
    """Name each constant by the first layer that reads it, or else by the op that does."""
    paths, counts = {value: (name, "gain") for name, value in gains}, Counter[str]()
    for node, held in held_by_layers(graph):
        for name, value in held.items():
            # A conversion holds what a layer reads: its input's parameters, or its weight.
            source = graph.producers.get(value)
            is_converted = source is not None and source.op in ("quantize", "dequantize")
            value = source.operands[-1] if source and is_converted else value
            if value in graph.constants:
                paths.setdefault(value, (node.layer, name))
    reads = ((node.base, value) for node in graph.walk() for value in node.operands)
    for op, value in (*reads, *(("output", value) for value in sorted(graph.constants))):
        if value in graph.constants and value not in paths:
            paths[value] = OTHERS, f"{op}_{counts[op]}"
            counts[op] += 1
    return paths


def with_literals_shared(graph: Graph, paths: Paths, constants: Mapping[int, Any]) -> Graph:
    """Merge the equal scalars of a model's code into one constant.

    XLA then sees that layers repeat a step, such as making a mask, and computes it once.
    """
    first, same = dict[Any, int](), dict[int, int]()
    for value, (layer, _) in paths.items():
        x = constants[value]
        is_number = isinstance(x, Array) and x.size == 1 and not jnp.issubdtype(x.dtype, extended)
        if layer == OTHERS and is_number:
            same[value] = first.setdefault((x.shape, x.dtype, np.asarray(x).tobytes()), value)
    return graph if len(first) == len(same) else graph.renumbered(lambda v: same.get(v, v))


def nested(paths: Paths, constants: Mapping[int, Any]) -> Tree:
    tree: Tree = {}
    for value, (layer, name) in paths.items():
        tree.setdefault(layer, {})[name] = constants[value]
    return tree
