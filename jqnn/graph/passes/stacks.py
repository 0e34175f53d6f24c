"""Weights that change with the step of a scan, as constants with a leading axis for each scan.

A scan that steps through weights gets one more input, which counts its steps. A layer in it reads
the whole stack and that step, however the model cut the stack or passed it into further loops.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jqnn.graph import control
from jqnn.graph.builder import Builder, Values, has_effects
from jqnn.graph.dims import is_fixed, resolve
from jqnn.graph.ir import Graph, Node, Type
from jqnn.graph.run import Runner

_STEP = np.dtype("int32")


class _Stack(NamedTuple):
    lengths: dict[int, int]  # of the leading axes, by the value that holds each one's step
    content: Callable[[], np.ndarray]
    most_size: float  # 0 if it holds no weights. A counter may pick one weight many times.


class Stacks:
    """What is known of the values that depend only on constants and steps."""

    def __init__(self, values: Values) -> None:
        self._values, self._known = values, dict[int, _Stack]()
        self._constants: dict[int, int] = {}

    def is_weight(self, value: int) -> bool:
        if (stack := self._known.get(value)) is None:
            return self._values.is_weight(value)
        size = math.prod((*stack.lengths.values(), *resolve(self._values.shape(value), {})))
        return self._values.is_float(value) and 0 < size <= stack.most_size

    def constant(self, weight: int) -> tuple[int, tuple[int, ...]]:
        """The constant that holds a weight at all its steps, and the values of those steps."""
        if (stack := self._known.get(weight)) is None:
            return weight, ()
        if weight not in self._constants:
            path = self._values.paths.get(weight, "")
            self._constants[weight] = self._values.constant(stack.content(), path)
        return self._constants[weight], tuple(stack.lengths)

    def follow(self, node: Node) -> None:
        """Note the results of a node that reads only what is known."""
        values, known = self._values, self._known
        varying = [value for value in node.operands if value in known]
        fixed = [value for value in node.operands if value not in known]
        shapes = tuple(map(values.shape, node.outputs))
        is_plain = is_fixed((*node.options.values(), *shapes)) and not node.subgraphs
        if not (varying and is_plain and values.constants.keys() >= set(fixed)) or has_effects(
            node
        ):
            return
        lengths = dict(sorted(item for value in varying for item in known[value].lengths.items()))
        most = max(known[value].most_size for value in varying)
        most += sum(values.constants[value].size for value in fixed if values.is_weight(value))

        def at_step(*given: Any) -> list[Any]:
            own = {**values.constants, **dict(zip(varying, given, strict=True))}
            return Runner({}, {}).call(node, [own.get(v) for v in node.inputs])  # type: ignore[arg-type]

        def content(place: int) -> np.ndarray:
            run = at_step
            for step in reversed(lengths):
                run = jax.vmap(run, [0 if step in known[v].lengths else None for v in varying])
            with jax.debug_nans(False):  # a step may hold a NaN that is never selected
                return np.asarray(run(*(known[value].content() for value in varying))[place])

        for place, value in enumerate(node.outputs):
            stack = _Stack(lengths, functools.cache(functools.partial(content, place)), most)
            self._note(value, stack, node.operands)

    def entered(self, node: Node, builder: Builder, outer_steps: tuple[int, ...]) -> Node:
        """A loop or branch whose subgraphs take the steps around it and, for a scan, its own."""
        loop, length = control.carried(node), node.options.get("length")
        for body, places in control.bindings(node):
            for place, inner in zip(places, body.inputs, strict=True):
                if place < loop.start and (outer := node.operands[place]) in self._known:
                    self._note(inner, self._known[outer], [outer])
        if isinstance(length, int) and length:
            body, step = node.options["body"], self._values.new((), _STEP)
            for place, (inner, outer) in enumerate(zip(body.inputs, node.operands, strict=True)):
                if place >= loop.stop:
                    self._note_rows(inner, outer, {step: length})
                elif place in loop:
                    self._note_counter(node, place, {step: length})
            options = {"shape": (length,), "axis": 0, "dtype": _STEP.name}
            steps = builder.emit("iota", [], Type((length,), _STEP), **options)
            body = Graph((*body.inputs, step), body.nodes, body.outputs)
            node = control.with_subgraphs(node, [body]).replace(inputs=(*node.inputs, steps))
        return control.with_fixed(node, outer_steps)

    def _note_rows(self, inner: int, outer: int, own: dict[int, int]) -> None:
        if (stack := self._known.get(outer)) is not None:
            self._note(inner, stack._replace(lengths=stack.lengths | own), [outer])
        elif isinstance(rows := self._values.constants.get(outer), np.ndarray):
            most = math.inf if self._values.is_weight(outer) else 0
            self._note(inner, _Stack(own, lambda: rows, most), [outer])

    def _note_counter(self, scan: Node, place: int, own: dict[int, int]) -> None:
        """A carried integer that grows by a constant, as the index of `fori_loop` does."""
        values, body = self._values, scan.options["body"]
        counter, first = body.inputs[place], values.scalar(scan.operands[place])
        update = body.producers.get(body.outputs[place - control.carried(scan).start])
        if first is None or update is None or update.op != "add" or update.input != counter:
            return
        growth, (shape, dtype) = values.scalar(update.operands[1]), values.types[counter]
        if growth is not None and not shape and not values.is_float(counter):
            counts = (first + growth * np.arange(*own.values())).astype(dtype)
            counts = counts[::-1] if scan.options["reverse"] else counts
            self._known[counter] = _Stack(own, lambda: counts, 0)

    def _note(self, value: int, stack: _Stack, sources: Any) -> None:
        self._known[value], paths = stack, self._values.paths
        if named := [source for source in sources if source in paths]:
            paths[value] = paths[max(named, key=lambda source: len(self._values.shape(source)))]
