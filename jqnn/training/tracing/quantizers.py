"""Locating a plan's activation quantizers, and inserting them into another trace."""

import functools
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from jqnn.graph.builder import Builder
from jqnn.graph.ir import Node
from jqnn.ptq.plan import Plan
from jqnn.spec.specs import Spec
from jqnn.training.tracing.anchors import RESULT, Anchors, Link, Role
from jqnn.training.tracing.locations import TracedCall
from jqnn.training.tracing.runner import QUANTIZER


class Insertion(NamedTuple):
    """The quantizers on the chain that leads to one operand of an anchor."""

    length: int  # how many affine steps the chain has
    quantizers: tuple[tuple[str, int], ...]  # in order, each with the affine steps after it
    is_needed: bool  # a result may be missing in another mode


def quantizer_names(plan: Plan) -> dict[tuple[int, Spec], str]:
    """Name each quantizer as the input of a layer, or else as an output of the layer before it."""
    placement, graph = plan.placement, plan.traced.graph
    names: dict[tuple[int, Spec], str] = {}
    for name, layer in plan.layers.items():
        names.setdefault(placement.input_of(layer), f"{name}/input")
    uses = Counter[str]()
    for key in (key for key in placement.observed.items() if key not in names):
        before = [n.layer for n in graph.nodes[: graph.positions.get(key[0], -1) + 1] if n.layer]
        name = f"{before[-1]}/output" if before else "input"
        names[key] = f"{name}:{uses[name]}" if uses[name] else name
        uses[name] += 1
    return names


class Quantizers:
    """The quantizers of the codes that pass between layers, by the names of the anchors.

    The first `trained` of the model's leaves are its parameters.
    """

    def __init__(self, plan: Plan, original: TracedCall, trained: int) -> None:
        self._plan, self._trained = plan, trained
        self._anchors = self._anchors_of(original, {})
        self._insertions = self._find()

    def insert(self, call: TracedCall) -> TracedCall:
        """The call with a node for each quantizer."""
        if not self._insertions:
            return call
        anchors = self._anchors_of(call, self._anchors.names)
        for (name, _), insertion in self._insertions.items():
            if insertion.is_needed and name not in anchors.nodes:
                raise _mismatch(insertion)
        graph, values = anchors.graph, anchors.values
        builder, names = Builder(values), {id(node): n for n, node in anchors.nodes.items()}

        @functools.cache
        def rounded(value: int, name: str) -> int:
            result = builder.emit(QUANTIZER, [value], values.types[value], name=name)
            call.names.from_data.add(result)
            return result

        @functools.cache
        def repeated(value: int, step: Link) -> int:
            outputs = tuple(values.new(*values.types[v]) for v in step.node.outputs)
            call.names.from_data.update(outputs)
            inputs = tuple(value if v == step.input else v for v in step.node.inputs)
            builder.add(step.node.replace(inputs=inputs, outputs=outputs))
            return outputs[step.node.outputs.index(step.output)]

        def operand(node: Node, index: int) -> Any:
            insertion, value = (
                self._insertions.get((names.get(id(node), -1), index)),
                node.inputs[index],
            )
            if insertion is None or value is None:
                return value
            steps = anchors.chain(value)
            positions = _positions(steps, insertion, anchors)
            value = steps[positions[0][1] - 1].input if positions[0][1] else value
            for at in reversed(range(positions[0][1] + 1)):
                for name in (name for name, position in positions if position == at):
                    value = rounded(value, name)
                value = repeated(value, steps[at - 1]) if at else value
            return value

        for node in graph.nodes:
            builder.add(
                node.replace(inputs=tuple(operand(node, i) for i in range(len(node.inputs))))
            )
        results = [*(operand(node, 0) for node in anchors.results), *graph.outputs[call.results :]]
        return call._replace(graph=builder.finish(graph.inputs, results))

    def _anchors_of(self, call: TracedCall, names: Mapping[Any, int]) -> Anchors:
        weights = {value: at for at, value in enumerate(call.leaves[: self._trained])}
        return Anchors(call.graph, call.names.values, call.data, weights, call.results, names)

    def _find(self) -> dict[tuple[int, int], Insertion]:
        plan, placement, anchors = self._plan, self._plan.placement, self._anchors
        names, on_codes = quantizer_names(plan), self._on_codes()
        observed = {self._source(v): (v, spec) for v, spec in placement.observed.items()}
        insertions = {}
        for name, anchor in anchors.nodes.items():
            for index, value in enumerate(anchor.inputs):
                if value not in anchors.active:
                    continue
                found, depth = [], 0
                if anchor.layer in placement.requantized:
                    found.append((names[placement.input_of(plan.layers[anchor.layer])], 0))
                # A tensor that was computed in floats is rounded only for readers of codes.
                reads_codes = bool(on_codes.intersection(anchor.outputs))
                for step in (*anchors.chain(value), None):
                    key = observed.get(value)
                    if key is not None and (reads_codes or key[0] in placement.integer):
                        found.append((names[key], depth))
                    if step is not None:
                        reads_codes |= value in on_codes
                        value, depth = step.input, depth + (step.role is Role.AFFINE)
                if found:
                    insertions[name, index] = Insertion(
                        depth, tuple(found[::-1]), anchor.op != RESULT
                    )
        return insertions

    def _on_codes(self) -> set[int]:
        """The traced values that the plan's integer nodes compute on their way."""
        found: set[int] = set()
        for node in self._plan.traced.graph.nodes:
            if self._plan.placement.integer.intersection(node.outputs):
                stops, pending = (
                    set(map(self._source, node.operands)),
                    list(map(self._source, node.outputs)),
                )
                while pending:
                    value = pending.pop()
                    producer = self._anchors.graph.producers.get(value)
                    if producer and value in self._anchors.active and value not in found | stops:
                        found.add(value)
                        pending += producer.operands
        return found

    def _source(self, value: int) -> int:
        """The traced value with the numbers of one of the plan's values."""
        graph, sources = self._plan.traced.graph, self._plan.traced.values.sources
        while (source := sources.get(value, value)) not in self._anchors.active:
            node = graph.producers.get(value)
            if node is None or node.op not in ("reshape", "transpose"):
                break
            value = node.input
        return source


def _positions(steps: list[Link], insertion: Insertion, anchors: Anchors) -> list[tuple[str, int]]:
    """How many of `steps` follow each quantizer. It goes as late as it can, but before dropout."""
    roles = [step.role for step in steps]
    # Dropout also divides by the share that it keeps, just before or after it drops.
    for at in (i for i, step in enumerate(steps) if step.role is Role.NOISE):
        near = [
            i
            for i in (at + 1, at - 1)
            if 0 <= i < len(steps)
            and roles[i] is Role.AFFINE
            and steps[i].node.op in ("mul", "div")
            if any(anchors.values.shape(v) == () for v in steps[i].node.operands)
        ]
        if near and roles.count(Role.AFFINE) > insertion.length:
            roles[min(near, key=lambda i: steps[i].node.op)] = Role.NOISE
    affine = [i for i, role in enumerate(roles) if role is Role.AFFINE]
    positions = []
    for name, depth in insertion.quantizers:
        if 0 < depth < insertion.length != len(affine):
            raise _mismatch(insertion)
        depth = len(affine) if depth and depth == insertion.length else depth
        start, stop = [-1, *affine, len(steps)][depth : depth + 2]
        positions.append(
            (name, 1 + max([start, *(i for i in range(start + 1, stop) if roles[i] is Role.NOISE)]))
        )
    return positions


def _mismatch(insertion: Insertion) -> ValueError:
    return ValueError(
        f"cannot find the tensor {insertion.quantizers[-1][0]!r} in this call: apart from "
        "BatchNorm and dropout, the model must run the same steps in training as in evaluation"
    )
