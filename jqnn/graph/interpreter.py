"""Running a graph in Python, loops and branches included, with a pause at some of its nodes."""

import itertools
from collections.abc import Container, Generator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jqnn._util import with_steps
from jqnn.graph import control
from jqnn.graph.dims import Sizes
from jqnn.graph.ir import Graph, Node
from jqnn.graph.ops.arrays import advance_lanes
from jqnn.graph.run import OPS, Runner, steps_of


class Pause(NamedTuple):
    node: Node
    arguments: list[Any]
    runner: Runner
    graph: Graph  # which has the node
    live: Mapping[int, Any]  # what its later nodes will read, until the run goes on
    computed: list[Any] | None = None  # the results of a loop that has been stepped through

    @property
    def name(self) -> str:
        """Of a layer, at this step of the scans around it."""
        steps = self.arguments[len(self.arguments) - len(steps_of(self.node)) :]
        return with_steps(self.node.layer, map(int, steps))

    @property
    def inputs(self) -> dict[str, Any]:
        """A layer's arguments by name."""
        return dict(zip(OPS[self.node.op].inputs, self.arguments, strict=False))

    def results(self) -> list[Any]:
        return self.computed or self.runner.call(self.node, self.arguments)


Run = Generator[Pause, Any, list[Any]]  # send it each paused node's result, or a list of them


class Interpreter:
    """Pauses at the nodes that give the values in `stops`, and keeps only what is still read.

    A while loop with a pause in it is cut short after `most_steps`.
    """

    def __init__(
        self,
        constants: Mapping[int, Any],
        sizes: Sizes,
        stops: Container[int],
        most_steps: int | None = None,
    ) -> None:
        self._constants, self._stops, self._most_steps = constants, stops, most_steps
        self._runner = Runner(constants, sizes)

    def run(self, graph: Graph, inputs: Sequence[Any]) -> Run:
        live = dict(zip(graph.inputs, inputs, strict=True))

        def read(value: int | None) -> Any:
            return None if value is None else live.get(value, self._constants.get(value))

        for node in graph.nodes:
            arguments = list(map(read, node.inputs))
            for value in node.operands:
                if graph.readers[value][-1] is node:
                    live.pop(value, None)
            results = yield from self._results(Pause(node, arguments, self._runner, graph, live))
            live.update(zip(node.outputs, results, strict=True))
        return list(map(read, graph.outputs))

    def _results(self, pause: Pause) -> Run:
        computed = yield from self._stepped(node := pause.node, arguments := pause.arguments)
        if self._is_stop(node):
            sent = yield pause._replace(computed=computed or None)
            return sent if isinstance(sent, list) else [sent]
        with jax.debug_nans(False):  # a step may hold a NaN that is never selected
            return computed or self._runner.call(node, arguments)

    def _stepped(self, node: Node, arguments: list[Any]) -> Run:
        """The results of a loop or a branch with a pause in it, and none for any other node."""
        inside = (inner for body in node.subgraphs for inner in body.walk())
        if node.op not in control.OPS or not any(map(self._is_stop, inside)):
            return []
        if node.op == "switch":
            branches = node.options["branches"]
            branch = branches[min(max(int(arguments[0]), 0), len(branches) - 1)]
            return (yield from self.run(branch, arguments[1:]))
        if node.op == "while":
            return (yield from self._while(node, arguments))
        if self._runner.options(node)["length"]:
            return (yield from self._scan(node, arguments))
        return []

    def _is_stop(self, node: Node) -> bool:
        return any(value in self._stops for value in node.outputs)

    def _scan(self, node: Node, arguments: list[Any]) -> Run:
        loop, rows = control.carried(node), range(self._runner.options(node)["length"])
        carry, outputs = arguments[loop.start : loop.stop], {}
        for row in reversed(rows) if node.options["reverse"] else rows:
            inputs = [*arguments[: loop.start], *carry, *(x[row] for x in arguments[loop.stop :])]
            results = yield from self.run(node.options["body"], inputs)
            carry, outputs[row] = results[: len(loop)], results[len(loop) :]
        return [*carry, *map(jnp.stack, zip(*map(outputs.__getitem__, rows), strict=True))]

    def _while(self, node: Node, arguments: list[Any]) -> Run:
        loop, own = control.carried(node), node.options["test_fixed"]
        state = arguments[loop.start :]
        for _ in itertools.islice(itertools.count(), self._most_steps):
            (active,) = yield from self.run(node.options["test"], arguments[:own] + state)
            if not active.any():
                break
            inputs = arguments[own : loop.start] + state
            stepped = yield from self.run(node.options["body"], inputs)
            state = advance_lanes(active, stepped, state)
        return state
