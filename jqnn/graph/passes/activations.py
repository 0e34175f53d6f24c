"""Recognizing activations: any elementwise function of one tensor, however it is written."""

import math

import jax
import numpy as np

from jqnn.graph.builder import Builder, Values
from jqnn.graph.ir import Graph, Node
from jqnn.graph.ops.op import Kind
from jqnn.graph.passes.embeddings import is_embedding
from jqnn.graph.passes.rules import ACTIVATIONS
from jqnn.graph.run import Runner, kind


def group_activations(graph: Graph, values: Values, keeps_tables: bool = False) -> Graph:
    """Turn each such function into a `clamp`, then a `leaky_relu` or a `map` of a subgraph.

    If it `keeps_tables`, adding an embedding table is no part of one, so that can be quantized.
    """
    roots = _roots(graph, values, keeps_tables)
    ends = {
        value
        for value in roots
        if values.is_float(value)
        and any(
            reader is None or not roots.keys() & reader.outputs for reader in graph.readers[value]
        )
    }
    builder = Builder(values)
    for node in graph.nodes:
        body = _region(graph, node.output, roots, ends, values) if ends & {*node.outputs} else None
        if body is not None and not _replaces_nan(body, values):
            _add_activation(builder, body, node)
        else:
            builder.add(node)
    return _before_reshapes(builder.finish(graph.inputs, graph.outputs), values)


def _roots(graph: Graph, values: Values, keeps_tables: bool) -> dict[int, int]:
    """For each value that is an elementwise function of one float tensor, that tensor."""
    roots: dict[int, int] = {}
    for node in graph.nodes:
        sources = {roots.get(v, v) for v in node.operands if v not in values.constants}
        if keeps_tables and node.op == "add" and is_embedding(node, graph, values):
            continue
        if kind(node) is Kind.ELEMENTWISE and len(sources) == 1:
            root = sources.pop()
            if values.is_float(root) and values.shape(root) == values.shape(node.output):
                roots[node.output] = root
    return roots


def _region(
    graph: Graph, end: int, roots: dict[int, int], stops: set[int], values: Values
) -> Graph:
    """The nodes that compute `end`: from another activation's result if one suffices."""
    nodes, inputs, pending = {}, set(), [end]
    while pending:
        value = pending.pop()
        if value not in roots or (value in stops and value != end):
            inputs.add(value)
        elif value not in nodes:
            nodes[value] = graph.producers[value]
            pending += [v for v in nodes[value].operands if v not in values.constants]
    if len(inputs) > 1:
        return _region(graph, end, roots, set(), values)
    ordered = sorted(nodes.values(), key=lambda node: graph.positions[node.output])
    return Graph(tuple(inputs), tuple(ordered), (end,))


def _replaces_nan(body: Graph, values: Values) -> bool:
    """Such a function, as `jnp.nan_to_num` is, has to read floats: codes hold no NaN."""
    if not any(
        node.op == "is_finite" or (node.op in ("eq", "ne") and len(set(node.operands)) == 1)
        for node in body.nodes
    ):
        return False
    nan = np.array(np.nan, values.dtype(body.inputs[0]))
    with jax.ensure_compile_time_eval(), jax.debug_nans(False):
        (result,) = Runner(values.constants, {}).run(body, nan)
    return not np.isnan(result).all()


def _add_activation(builder: Builder, body: Graph, last: Node) -> None:
    """A leading clamp is split off, because it fuses into the op before it at no cost."""
    values, start = builder.values, body.inputs[0]
    bounds, value, used = (-math.inf, math.inf), start, 0
    while (step := _clamp_step(body, value, values)) is not None:
        used += len(body.readers[value])
        (low, high), value = step
        bounds = (min(max(bounds[0], low), high), min(max(bounds[1], low), high))
    if used:
        clamped = value if value == last.output else values.like(value, values.shape(value))
        builder.add(Node("clamp", (start,), (clamped,), {"bounds": bounds}, last.scope))
        start = clamped
    if value != last.output:
        rest = Graph((value,), body.nodes[used:], body.outputs)
        slope = _leaky_slope(rest, values)
        op, options = ("map", {"body": rest}) if slope is None else ("leaky_relu", {"slope": slope})
        builder.add(Node(op, (start,), last.outputs, options, last.scope))


def _leaky_slope(body: Graph, values: Values) -> float | None:
    """The slope, if `body` is where(x > 0, x, slope * x). Runtimes have kernels for that."""
    x, steps = body.inputs[0], {node.op.replace("ge", "gt"): node for node in body.nodes}
    if len(body.nodes) != 3 or steps.keys() != {"gt", "mul", "select"}:
        return None
    test, scaled = steps["gt"], steps["mul"]
    is_sign_test = test.input == x and values.scalar(test.operands[1]) == 0
    if not is_sign_test or steps["select"].operands != (test.output, scaled.output, x):
        return None
    return values.scalar(scaled.operands[scaled.input == x]) if x in scaled.operands else None


def _clamp_step(body: Graph, value: int, values: Values) -> tuple[tuple[float, float], int] | None:
    """The bounds and the result, if all that `body` does with `value` is to limit it."""
    match body.readers[value]:
        case [Node(op="max" | "min") as node]:
            bound = values.scalar(node.operands[node.input == value])
            if bound is not None and not math.isnan(bound):
                return ((bound, math.inf) if node.op == "max" else (-math.inf, bound)), node.output
        case [Node(op="gt" | "ge") as test, Node(op="select") as node]:
            # where(x > c, x, c)
            bound, (which, otherwise, chosen) = values.scalar(test.operands[1]), node.operands[:3]
            is_its_test = which == test.output and body.sole_reader(which) is node
            if is_its_test and chosen == value and bound is not None:
                return (
                    ((bound, math.inf), node.output) if values.scalar(otherwise) == bound else None
                )
    return None


def _before_reshapes(graph: Graph, values: Values) -> Graph:
    """Move activations ahead of reshapes, where they can fuse into the op before."""
    builder = Builder(values)
    for node in graph.nodes:
        reshape = graph.producers.get(node.input) if node.op in ACTIVATIONS else None
        constants = [value for body in node.subgraphs for value in body.constants]
        if (
            reshape is not None
            and reshape.op == "reshape"
            and graph.sole_reader(reshape.output) is node
            and not any(map(values.shape, constants))
        ):
            early = values.like(node.output, values.shape(reshape.input))
            builder.add(node.replace(inputs=reshape.inputs, outputs=(early,)))
            node = reshape.replace(inputs=(early,), outputs=node.outputs)
        builder.add(node)
    return builder.finish(graph.inputs, graph.outputs)
