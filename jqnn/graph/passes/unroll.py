"""Unrolling the scans whose steps a recipe quantizes too differently to share one op."""

import functools
from collections.abc import Set

from jqnn._util import with_steps
from jqnn.graph import control
from jqnn.graph.builder import Builder, Values
from jqnn.graph.ir import Graph, Node
from jqnn.graph.run import steps_of


def unrolled(graph: Graph, values: Values, steps: Set[int]) -> Graph:
    """Without the scans that count these `steps`. Their layers get the step in their names."""
    builder = Builder(values)
    for node in graph.nodes:
        if node.op == "scan" and control.step_of(node) in steps:
            _unroll(node, builder, steps)
        elif node.op in control.OPS:
            bodies = [unrolled(body, values, steps) for body, _ in control.bindings(node)]
            builder.add(control.with_subgraphs(node, bodies))
        else:
            builder.add(node)
    return builder.finish(graph.inputs, graph.outputs)


def _unroll(scan: Node, builder: Builder, steps: Set[int]) -> None:
    values, loop, rows = builder.values, control.carried(scan), range(scan.options["length"])
    carry, outputs = scan.operands[loop.start : loop.stop], {}

    def row_of(stack: int, row: int) -> int:
        like, shape = values.types[stack], values.shape(stack)[1:]
        if stack in values.constants:
            return values.constant(values.constants[stack][row, ...])
        ranges = ((row, row + 1, 1), *((0, size, 1) for size in shape))
        piece = builder.emit("slice", [stack], like._replace(shape=(1, *shape)), ranges=ranges)
        return builder.reshape(piece, shape)

    for row in reversed(rows) if scan.options["reverse"] else rows:
        kept = {*values.constants, *scan.operands}  # outer steps keep their numbers in a body
        number = functools.cache(
            lambda v, kept=kept: v if v in kept else values.new(*values.types[v])
        )
        body = scan.options["body"].renumbered(number)
        body = control.map_nodes(body, functools.partial(_at_row, values, body.inputs[-1], row))
        body = unrolled(body, values, set(map(number, steps)))
        given = (
            *scan.operands[: loop.start],
            *carry,
            *(row_of(x, row) for x in scan.operands[loop.stop :]),
        )
        results = builder.inline(body, given)
        carry, outputs[row] = results[: len(loop)], results[len(loop) :]
    for old, *parts in zip(scan.outputs[len(loop) :], *map(outputs.__getitem__, rows), strict=True):
        parts = [builder.reshape(part, (1, *values.shape(old)[1:])) for part in parts]
        builder.add(Node("concatenate", tuple(parts), (old,), {"axis": 0}, scan.scope))
    for old, new in zip(scan.outputs, carry, strict=False):
        builder.alias(old, new)
        if new not in scan.operands:
            values.stands_for(new, old)


def _at_row(values: Values, step: int, row: int, node: Node) -> Node:
    inputs = list(node.inputs)
    if step in steps_of(node):
        whole = values.constants[node.operands[1]]
        inputs[1] = values.constant(whole[(slice(None),) * steps_of(node).index(step) + (row,)])
        inputs.remove(step)
    return node.replace(inputs=tuple(inputs), layer=node.layer and with_steps(node.layer, [row]))
