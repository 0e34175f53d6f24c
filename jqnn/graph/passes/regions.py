"""Passes for a function that quantizes by itself: biases, softmaxes, and what stays float."""

import itertools
import math
from collections.abc import Iterator

from jqnn.graph import control
from jqnn.graph.builder import Builder, Values, rewrite_each
from jqnn.graph.control import reached, steps_between
from jqnn.graph.ir import Graph, Node
from jqnn.graph.ops.op import Kind
from jqnn.graph.passes.rules import CONTRACTIONS
from jqnn.graph.run import kind


def attach_biases(graph: Graph, values: Values) -> Graph:
    """Make a vector that is added to a convolution or a plain matmul its bias."""
    builder = Builder(values)
    for node in graph.nodes:
        builder.scope = node.scope
        orders = (node.operands, node.operands[::-1]) if node.op == "add" else ()
        layers = (_with_bias(node, y, bias, graph, builder) for y, bias in orders)
        builder.add(next(filter(None, layers), node))
    return builder.finish(graph.inputs, graph.outputs)


def _with_bias(add: Node, y: int, bias: int, graph: Graph, builder: Builder) -> Node | None:
    values, layer = builder.values, graph.producers.get(y)
    shape = values.shape(y)
    if layer is None or layer.op not in CONTRACTIONS or graph.sole_reader(y) is None:
        return None
    if len(layer.operands) > 2:
        return None  # it has a bias
    if not shape or values.shape(bias) != (*(1,) * (len(shape) - 1), shape[-1]):
        return None
    (x, w), options = layer.operands[:2], dict(layer.options)
    if layer.op == "dot":
        (x_inner, w_inner), (batch, _) = options.pop("axes")
        if batch or x_inner != (len(values.shape(x)) - 1,) or len(values.shape(w)) != 2:
            return None
        w = builder.transpose(w, (w_inner[0], 1 - w_inner[0]))
    op, inputs = (
        "conv" if layer.op == "conv" else "linear",
        (x, w, builder.reshape(bias, shape[-1:])),
    )
    return layer.replace(op=op, inputs=inputs, outputs=add.outputs, options=options)


def find_softmaxes(graph: Graph, values: Values) -> Graph:
    return rewrite_each(graph, values, "div", _as_softmax)


def _as_softmax(division: Node, graph: Graph, values: Values) -> Node | None:
    """e / sum(e), where e = exp(x - max(x))."""

    def axis_of(value: int, op: str, source: int) -> int | None:
        """The axis, if `value` is that reduction of `source` with the axis kept."""
        kept = values.shape(value)
        while (node := graph.producers.get(value)) is not None and node.op != op:
            rest = [v for v in node.operands if values.scalar(v) != -math.inf]
            is_idle = node.options.get("bounds") == (-math.inf, math.inf)
            if not (node.op in ("reshape", "max") or is_idle) or len(rest) != 1:
                return None
            value = rest[0]
        if node is None or node.input != source or len(axes := node.options["axes"]) != 1:
            return None
        shape = values.shape(source)
        return axes[0] if kept == (*shape[: axes[0]], 1, *shape[axes[0] + 1 :]) else None

    powers, total = division.operands
    power = graph.producers.get(powers)
    steps = power.options["body"].nodes if power is not None and power.op == "map" else [power]
    is_power = [step and step.op for step in steps] == ["exp"]
    shift = graph.producers.get(power.input) if power is not None and is_power else None
    if shift is None or shift.op != "sub":
        return None
    axis = axis_of(total, "reduce_sum", powers)
    if axis is None or axis != axis_of(shift.operands[1], "reduce_max", shift.input):
        return None
    return division.replace(op="softmax", inputs=(shift.input,), options={"axis": axis})


def float_steps(graph: Graph, values: Values) -> list[Node]:
    """The nodes that read floats on a path from codes to codes."""
    nodes, edges = list(_nodes(graph)), list[tuple[int, int]]()
    sources, sinks = list[int](), list[int]()
    for node in nodes:
        if kind(node) is Kind.INTEGER or node.op == "dequantize":
            sources += filter(values.is_float, node.outputs)
            sinks += node.operands[:-1] if node.op in ("quantize", "q.fused") else ()
        elif node.op != "qparams":
            pairs = itertools.product(node.operands, node.outputs)
            edges += control.flows(node) if node.op in control.OPS else pairs
    from_codes = reached(sources, steps_between(edges))
    to_codes = reached(sinks, steps_between((b, a) for a, b in edges))
    return [
        node
        for node in nodes
        if kind(node) is not Kind.INTEGER
        and node.op not in control.OPS
        and any(v in from_codes and values.is_float(v) for v in node.operands)
        and to_codes.intersection(node.outputs)
    ]


def _nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for subgraph in node.subgraphs if node.op in control.OPS else ():
            yield from _nodes(subgraph)
