"""Constant folding, and the passes that prepare for it."""

import math
from typing import Any

import jax

from jqnn import _limits as limits
from jqnn.graph import control
from jqnn.graph.builder import Builder, Values, has_effects, on_host
from jqnn.graph.dims import is_fixed
from jqnn.graph.ir import Graph, Node
from jqnn.graph.ops.op import Kind
from jqnn.graph.run import Runner, kind


def inline_kept(graph: Graph, values: Values) -> Graph:
    """Replace each step that was kept whole for its gradient with what it computes."""
    builder = Builder(values)
    for node in graph.nodes:
        if node.op in control.OPS:
            bodies = [inline_kept(body, values) for body, _ in control.bindings(node)]
            node = control.with_subgraphs(node, bodies)
        if (body := node.options.get("computes")) is None:
            builder.add(node)
            continue
        builder.inline(body, node.operands)
        for outer, inner in zip(node.outputs, body.outputs, strict=True):
            builder.alias(outer, inner)
            if inner in body.producers:
                values.stands_for(inner, outer)
    return builder.finish(graph.inputs, graph.outputs)


def postpone_broadcasts(graph: Graph, values: Values) -> Graph:
    """Run elementwise ops before their operands are broadcast.

    A bias that the model spreads over the batch is then a constant again.
    """
    builder, narrow = Builder(values), dict[int, int]()
    for node in graph.nodes:
        if node.op == "broadcast":
            narrow[node.output] = narrow.get(node.input, node.input)
        elif kind(node) is Kind.ELEMENTWISE and narrow.keys() & node.operands:
            operands = [narrow.get(value, value) for value in node.operands]
            full = values.types[node.output]
            shapes = [values.shape(value) for value in operands if values.shape(value)]
            shape = tuple(
                next((s for s in sizes if s != 1), 1) for sizes in zip(*shapes, strict=True)
            )
            node = node.replace(inputs=tuple(operands))
            if shape != full.shape:
                narrow[node.output] = values.like(node.output, shape)
                builder.add(node.replace(outputs=(narrow[node.output],)))
                node = Node(
                    "broadcast", (narrow[node.output],), node.outputs, {"shape": full.shape}
                )
        builder.add(node)
    return builder.finish(graph.inputs, graph.outputs)


def fold_constants(graph: Graph, values: Values, keep: tuple[str, ...] = ()) -> Graph:
    """Replace nodes that read only constants with their results, and drop those that do nothing."""
    builder, runner = Builder(values), Runner(values.constants, {})
    folded: dict[Any, tuple[int, ...]] = {}
    for node in graph.nodes:
        operands = [builder[value] for value in node.operands]
        if _is_identity(node, operands, values):
            builder.alias(node.output, operands[0])
        elif node.op in keep or not _is_constant(node, operands, values):
            builder.add(node)
        else:
            # Equal calls share one result, so that a weight that is used twice stays one weight.
            key = (node.op, *operands, *node.options.items())
            if key not in folded:
                contents = [
                    None if v is None else values.constants[builder[v]] for v in node.inputs
                ]
                path = _main_path(operands, values)
                shapes: list[Any] = [values.shape(value) for value in node.outputs]
                count = sum(math.prod(shape) for shape in shapes)
                limits.require_memory(f"the constant result of {node.op!r}", count)
                # A NaN that only fills in for bad input, as in `jnp.take`, is no fault.
                with jax.ensure_compile_time_eval(), jax.debug_nans(False):
                    results = runner.call(node, contents)
                folded[key] = tuple(values.constant(on_host(x), path) for x in results)
                arrays = {value for value in operands if set(values.shape(value)) - {1}}
                if node.op == "iota" or (arrays and arrays <= values.formulas):
                    values.formulas.update(folded[key])
                for old, new in zip(node.outputs, folded[key], strict=True):
                    values.stands_for(new, old)
            for old, new in zip(node.outputs, folded[key], strict=True):
                builder.alias(old, new)
    return builder.finish(graph.inputs, graph.outputs)


def _is_constant(node: Node, operands: list[int], values: Values) -> bool:
    if node.op == "qparams" and len(values.shape(node.input)) > node.options["rank"]:
        return False  # a file cannot hold a stack of parameters as one constant
    nested = [inner for graph in node.subgraphs for inner in graph.walk()]
    options = tuple(option for each in (node, *nested) for option in each.options.values())
    options += tuple(map(values.shape, node.outputs))
    return (
        all(v in values.constants for v in operands) and is_fixed(options) and not has_effects(node)
    )


def _is_identity(node: Node, operands: list[int], values: Values) -> bool:
    if not operands or not node.outputs or values.types[operands[0]] != values.types[node.output]:
        return False
    if node.op in ("mul", "div"):
        return values.scalar(operands[1]) == 1
    return node.op == "convert" or (
        node.op.startswith("reduce_") and node.options.get("axes") == ()
    )


def _main_path(operands: list[int], values: Values) -> str:
    """A value computed from weights is named after the largest of them."""
    named = [value for value in operands if value in values.paths]
    return (
        values.paths[max(named, key=lambda v: getattr(values.constants[v], "size", 0))]
        if named
        else ""
    )
