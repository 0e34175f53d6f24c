"""Running a rewritten trace, with its layers simulated inside scans, branches and `remat`."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn._util import with_steps
from jqnn.calibration.observers import MinMax, Range
from jqnn.graph import jaxpr
from jqnn.graph.ir import Graph, Node
from jqnn.graph.run import OPS, Runner
from jqnn.training.tracing.locations import Locations
from jqnn.training.tracing.rewrite import TABLE

QUANTIZER = "quantizer"  # the op of a node that rounds an activation. It has the option `name`.
_REMAT = "remat"

Extremes = dict[str, Range]  # the extremes of each static quantizer's input, at each of its steps
Steps = tuple[Any, ...]
Observe = Callable[[str, Steps, Array], None]


class Simulator(Protocol):
    """Computes the quantized parts of a model during training."""

    def layer(
        self, name: str, at: Steps, node: Node, inputs: dict[str, Any], observe: Observe
    ) -> Array:
        """The result of the plan's site `name`, which the recipe may skip, at its steps `at`."""

    def table(self, name: str, table: Array | None) -> Array:
        """The rounded table, in any shape."""

    def activation(self, name: str, x: Array) -> Array: ...


class TrainingRunner(Runner):
    """Runs a graph, and records in `seen` the extremes of the quantizers that it names."""

    def __init__(
        self,
        constants: Mapping[int, Any],
        locations: Locations,
        simulator: Simulator,
        seen: Extremes,
        steps: Steps = (),
    ) -> None:
        super().__init__(constants, {})
        self._locations, self._simulator = locations, simulator
        self.seen, self._steps = dict(seen), steps

    def run(self, graph: Graph, *inputs: Any) -> list[Any]:
        return super().run(_with_remats(graph), *inputs)

    def call(self, node: Node, arguments: Sequence[Any]) -> list[Any]:
        if node.layer:
            return [self._layer(node, dict(zip(OPS[node.op].inputs, arguments, strict=False)))]
        if node.op == TABLE:
            return [self._table(arguments[0], **node.options)]
        if node.op == QUANTIZER:
            self._observe(node.options["name"], (), arguments[0])
            return [self._simulator.activation(node.options["name"], arguments[0])]
        if node.op == "while":  # which has no reverse derivative, so its ranges are not followed
            return Runner.call(self._inside({}), node, arguments)
        if node.op == "scan":
            self.seen, *results = self._scan(list(arguments), **node.options)
        elif node.op == "switch":
            branches = [functools.partial(self._passing, each) for each in node.options["branches"]]
            self.seen, *results = lax.switch(arguments[0], branches, self.seen, *arguments[1:])
        elif node.op == _REMAT:
            body = functools.partial(self._passing, node.options["body"])
            run = jax.checkpoint(body, **node.options["keywords"])
            self.seen, *results = run(self.seen, *arguments)
        else:
            results = super().call(node, arguments)
        return results

    def _inside(self, seen: Extremes, *step: Array) -> "TrainingRunner":
        steps = (*self._steps, *step)
        return TrainingRunner(self._constants, self._locations, self._simulator, seen, steps)

    def _passing(self, graph: Graph, seen: Extremes, *inputs: Any, step: Steps = ()) -> list[Any]:
        results = (inner := self._inside(seen, *step)).run(graph, *inputs)
        return [inner.seen, *results]

    def _scan(
        self, inputs: list[Any], *, body: Graph, fixed: int, carried: int, **options: Any
    ) -> list[Any]:
        def step(*given: Any) -> list[Any]:
            own = (*given[:fixed], *given[fixed + 1 : -1])
            return self._passing(body, given[fixed], *own, step=given[-1:])

        steps = jnp.arange(options["length"], dtype=jnp.int32)
        inputs = [*inputs[:fixed], self.seen, *inputs[fixed:], steps]
        return OPS["scan"].run(*inputs, body=step, fixed=fixed, carried=carried + 1, **options)

    def _layer(self, node: Node, inputs: dict[str, Any]) -> Array:
        """Where the plan has unrolled a scan, each step is a branch."""
        location = self._locations.layers[node.layer]
        at, index = tuple(self._steps[depth] for depth in location.stacked), 0

        def run(steps: tuple[int, ...], seen: Extremes) -> tuple[Extremes, Array]:
            name, inner = with_steps(node.layer, steps), self._inside(seen)
            y = self._simulator.layer(name, at, node, inputs, inner._observe)
            return inner.seen, y

        for depth, length in location.unrolled.items():
            index = index * length + self._steps[depth]
        branches = [
            functools.partial(run, steps) for steps in np.ndindex(*location.unrolled.values())
        ]
        self.seen, y = (
            lax.switch(index, branches, self.seen) if location.unrolled else run((), self.seen)
        )
        return y

    def _table(self, table: Array | None, *, location: Any, like: Any) -> Array:
        def arranged(x: Array) -> Array:
            return functools.reduce(
                lambda x, move: Runner.call(self, move, [x])[0], location.moves, x
            )

        like = jax.ShapeDtypeStruct(*like)
        rounded = self._simulator.table(location.name, None if table is None else arranged(table))
        rounded = rounded.astype(like.dtype).reshape(jax.eval_shape(arranged, like).shape)
        return jax.linear_transpose(arranged, like)(rounded)[0]

    def _observe(self, name: str, at: Steps, x: Array) -> None:
        if name in self.seen:
            low, high = self.seen[name]
            own = MinMax().update(Range(low[at], high[at]), lax.stop_gradient(x))
            self.seen[name] = (
                Range(low.at[at].set(own.low), high.at[at].set(own.high)) if at else own
            )


def _with_remats(graph: Graph) -> Graph:
    """The graph with the nodes of each `remat` grouped as one."""
    groups: list[list[Node]] = [[]]
    for index, node in enumerate(graph.nodes):
        if (mark := node.options.get("primitive")) == jaxpr.REMAT_START:
            groups.append([node])
        elif mark == jaxpr.REMAT_END:
            start, *nodes = groups.pop()
            made = {value for each in nodes for value in each.outputs}
            read = {value for each in nodes for value in each.operands}
            later = itertools.chain(graph.outputs, *(n.operands for n in graph.nodes[index:]))
            body = Graph(tuple(sorted(read - made)), tuple(nodes), tuple(sorted(made & {*later})))
            options = {"body": body, "keywords": start.options["keywords"]}
            groups[-1].append(Node(_REMAT, body.inputs, body.outputs, options))
        else:
            groups[-1].append(node)
    return Graph(graph.inputs, tuple(groups[0]), graph.outputs)
