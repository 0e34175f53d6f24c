"""Carrying codes into and out of loops and branches."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax

from jqnn.core.qtensor import stacked
from jqnn.graph import control
from jqnn.graph.ir import Graph, Node

if TYPE_CHECKING:
    from jqnn.lowering.integerize import Rewrite


def integerize_inside(outer: "Rewrite", node: Node) -> None:
    """Integerize the subgraphs. Dequantized tensors cross into and out of them as codes."""
    coded = {place for place, value in enumerate(node.operands) if value in outer.codes}
    while (kept := _attempt(outer, node, coded)) is not None:
        coded = kept


def _attempt(outer: "Rewrite", node: Node, coded: set[int]) -> set[int] | None:
    """Add the node with codes at the places in `coded`, or return fewer places to try."""
    values, dry_run, loop = outer.values, outer.dry_run, control.carried(node)
    operands = [outer.codes[v] if i in coded else v for i, v in enumerate(node.operands)]
    parts = [_entered(outer, node, operands, coded, *each) for each in control.bindings(node)]
    givers = [inner for inner, _ in (parts if node.op == "switch" else parts[-1:])]

    leaving = set()
    for index in range(len(node.outputs)):
        found = [inner.codes.get(inner.graph.outputs[index]) for inner in givers]
        if index < len(loop):
            found.append(operands[loop[index]] if loop[index] in coded else None)
        forms = {None if codes is None else _signature(dry_run.form(codes)) for codes in found}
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
    changed = control.with_subgraphs(node, graphs).replace(
        inputs=tuple(operands), outputs=tuple(results)
    )
    if not coded and leaving:
        dry_run.run(changed)
    elif coded and not dry_run.accepts(changed, node.operands[min(coded)]):
        return coded.difference(loop) if coded.intersection(loop) else set()
    outer.builder.add(changed)
    for index in leaving:
        codes, qparams = results[index], dry_run.qparams_of(graphs[-1].outputs[index])
        is_stacked = node.op == "scan" and index >= len(loop)
        if is_stacked and qparams is not None and qparams in values.constants:
            codes = _with_qparams(outer, codes, qparams)  # not a copy of them for each step
        outer.dequantize(codes, node.outputs[index])
    return None


def _with_qparams(outer: "Rewrite", tensor: int, qparams: int) -> int:
    like = outer.values.types[tensor]
    codes = outer.builder.emit("codes", [tensor], like)
    node = Node("qtensor", (codes, qparams), (outer.values.new(*like),))
    outer.dry_run.run(node)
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
    inner, inputs, dry_run = outer.inside(graph), list(graph.inputs), outer.dry_run
    for index, place in enumerate(places):
        if place in coded:
            form = dry_run.form(operands[place])
            codes = outer.values.new(outer.values.shape(inputs[index]), form.dtype)
            if node.op == "scan" and place >= control.carried(node).stop:
                form = jax.tree.map(_one_step, jax.eval_shape(stacked, form))
            dry_run.forms[codes] = form
            inner.dequantize(codes, inputs[index])
            inputs[index] = codes
    inner.visit_all()
    return inner, inputs


def _one_step(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape[1:], x.dtype)


def _signature(form: Any) -> Any:
    leaves, structure = jax.tree.flatten(form)
    return structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
