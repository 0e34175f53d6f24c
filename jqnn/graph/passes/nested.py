"""Finding the layers inside loops and branches, and where each one's weights come from."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jqnn.graph import control
from jqnn.graph.builder import Values, has_effects
from jqnn.graph.dims import is_fixed
from jqnn.graph.ir import Graph, Node
from jqnn.graph.passes.constants import fold_constants
from jqnn.graph.passes.embeddings import is_embedding, is_lookup
from jqnn.graph.passes.layers import find_linears
from jqnn.graph.run import Runner


class Site(NamedTuple):
    """A layer or an embedding look-up, at any depth."""

    node: Node
    weight: np.ndarray  # with a leading axis for each scan that steps through it
    steps: tuple[int, ...]  # the lengths of those axes
    is_nested: bool
    is_repeated: bool  # whether one call of the model may use a weight more or less than once


def find_inner_linears(graph: Graph, values: Values) -> Graph:
    """`find_linears` in every loop and branch, where a weight may be a slice of a stack."""
    for node in graph.nodes:
        for inner, outer in _slices(node):
            if values.is_weight(outer):
                _mark(inner, [outer], values)

    def inside(body: Graph, values: Values) -> Graph:
        body = fold_constants(body, values)
        _spread_marks(body, values)
        body = find_linears(body, values)
        _spread_marks(body, values)
        return find_inner_linears(body, values)

    return control.within_subgraphs(graph, values, inside)


def sites(graph: Graph, values: Values) -> list[Site]:
    """All of them, in the order in which they first run."""
    found = _sites(graph, values, {}, (), is_nested=False, is_repeated=False)
    return [site for site in found if site.node.layer or is_embedding(site.node, graph, values)]


def _slices(node: Node) -> list[tuple[int, int]]:
    """For a scan, each input of its body that is a row of an operand, with that operand."""
    if node.op != "scan" or not is_fixed(node.options["length"]) or not node.options["length"]:
        return []
    pairs = zip(node.options["body"].inputs, node.operands, strict=True)
    return list(pairs)[control.carried(node).stop :]


def _mark(value: int, sources: list[int], values: Values) -> None:
    values.stepwise.add(value)
    named = [source for source in sources if source in values.paths]
    if named:
        largest = max(named, key=lambda source: len(values.shape(source)))
        values.paths[value] = values.paths[largest]


def _spread_marks(body: Graph, values: Values) -> None:
    for node in body.nodes:
        stepwise = [value for value in node.operands if value in values.stepwise]
        is_known = all(v in values.stepwise or v in values.constants for v in node.operands)
        is_plain = is_fixed(tuple(node.options.values())) and not node.subgraphs
        if stepwise and is_known and is_plain and not has_effects(node):
            for value in node.outputs:
                _mark(value, stepwise, values)


def _sites(
    graph: Graph,
    values: Values,
    stacks: Mapping[int, Any],
    steps: tuple[int, ...],
    *,
    is_nested: bool,
    is_repeated: bool,
) -> Iterator[Site]:
    @functools.cache
    def stack(value: int) -> Any:
        """What a stepwise value is at every step."""
        if value in stacks:
            return stacks[value]
        node = graph.producers[value]
        moving = [v for v in node.operands if v in values.stepwise]

        def at_step(*given: Any) -> Any:
            known = {**values.constants, **dict(zip(moving, given, strict=True))}
            results = Runner({}, {}).call(node, [known.get(v) for v in node.inputs])  # type: ignore[arg-type]
            return results[node.outputs.index(value)]

        run = functools.reduce(lambda function, _: jax.vmap(function), steps, at_step)
        with jax.debug_nans(False):  # a step may hold a NaN that is never selected
            return np.asarray(run(*map(stack, moving)))

    for node in graph.nodes:
        if node.layer or is_lookup(node, values):
            weight = node.operands[bool(node.layer)]
            if weight in values.stepwise:
                yield Site(node, stack(weight), steps, is_nested, is_repeated)
            else:
                yield Site(node, values.constants[weight], (), is_nested, is_nested)
        if node.op not in control.OPS:
            continue
        rows = [(inner, outer) for inner, outer in _slices(node) if inner in values.stepwise]
        is_chained = any(outer in values.stepwise for _, outer in rows)
        lead = steps if is_chained else ()
        inner_stacks = {
            inner: stack(outer)
            if outer in values.stepwise
            else np.broadcast_to(values.constants[outer], lead + values.constants[outer].shape)
            for inner, outer in rows
        }
        for body in node.subgraphs:
            yield from _sites(
                body,
                values,
                inner_stacks,
                (*lead, node.options["length"]) if rows else (),
                is_nested=True,
                is_repeated=is_repeated or not rows or (is_nested and not is_chained),
            )
