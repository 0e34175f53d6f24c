"""Simplifying the steps between two roundings to the same grid, which need no arithmetic.

A file in QDQ form rounds after each Pad, Min or Relu, mostly to the parameters that it had before.
"""

import numpy as np

from jqnn.graph.builder import Builder, Values
from jqnn.graph.ir import Graph, Node
from jqnn.lowering.dry_run import DryRun


def clamp_codes(graph: Graph, values: Values, dry_run: DryRun) -> Graph:
    """Drop each `q.clip` that clips nothing, and mark each run of `q.map`s that only clamps."""
    builder, clamps = Builder(values), dict[int, Node]()
    for node in graph.nodes:
        if node.op not in ("q.clip", "q.map") or not _keeps_codes(node, values, dry_run):
            builder.add(node)
        elif node.op == "q.clip":
            builder.alias(node.output, node.input)
        elif (body := _clamping(node, values)) is None:
            builder.add(node)
        else:
            if node.input in clamps and graph.sole_reader(node.input):
                before = clamps[node.input]
                body = _chained(before.options["activation"], body, values)
                node = node.replace(inputs=(before.input, *node.inputs[1:]))
            options = {**node.options, "activation": body, "only_clamps": True}
            clamps[node.output] = node.replace(options=options)
            builder.add(clamps[node.output])
    return builder.finish(graph.inputs, graph.outputs)


def _keeps_codes(node: Node, values: Values, dry_run: DryRun) -> bool:
    """Whether dequantizing and quantizing again would give back every code."""
    codes, out = node.operands
    own, other = (values.constants.get(v) for v in (dry_run.qparams_of(codes), out))  # type: ignore[arg-type]
    if own is None or other is None or not dry_run.has_grid(codes, out):
        return False
    is_exact = own.scale.dtype == other.scale.dtype == np.float32 and own.scale.item() < 2.0**100
    is_narrow = own.format.is_integer and own.format.bits <= 16
    return (
        is_exact
        and is_narrow
        and (own.bits.item(), own.narrow) == (other.bits.item(), other.narrow)
    )


def _clamping(node: Node, values: Values) -> Graph | None:
    """Its activation as a subgraph, if that only takes minima and maxima with constants."""
    activation = node.options["activation"]
    if node.options["dtype"] != "float32":
        return None
    if isinstance(activation, tuple) and not isinstance(activation[0], str):
        x, y = (values.new(values.shape(node.output), np.dtype("float32")) for _ in range(2))
        return Graph((x,), (Node("clamp", (x,), (y,), {"bounds": activation}),), (y,))
    return activation if isinstance(activation, Graph) and _only_clamps(activation) else None


def _only_clamps(body: Graph) -> bool:
    return all(
        _only_clamps(node.options["body"])
        if node.op == "map"
        else node.op in ("min", "max", "clamp")
        for node in body.nodes
    )


def _chained(first: Graph, second: Graph, values: Values) -> Graph:
    builder = Builder(values)
    return builder.finish(first.inputs, builder.inline(second, builder.inline(first, first.inputs)))
