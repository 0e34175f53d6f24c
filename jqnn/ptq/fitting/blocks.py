"""Blocks of neighbouring layers, whose weights a rounding rule may tune together."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.graph import control
from jqnn.graph.builder import Values, on_device
from jqnn.graph.interpreter import Pause
from jqnn.graph.ir import Graph, Node
from jqnn.graph.ops.float_io import simulated
from jqnn.graph.run import OPS
from jqnn.model.straight_through import StraightThrough, passing
from jqnn.numerics.exact import as_float
from jqnn.ops.products.float_io import Parameters

_LEAST_LAYERS, _MOST_LAYERS = 2, 8


def block_results(graph: Graph, first: Node, values: Values) -> list[int]:
    """The results of the block that starts with this layer of a float graph.

    It ends where one tensor holds all that the next layers need, as after a residual connection.
    """
    start = graph.positions[first.output]
    nodes = graph.nodes[start:]
    nodes = tuple(itertools.takewhile(lambda node: node.op not in control.OPS, nodes))
    layers = [start + at for at, node in enumerate(nodes) if node.layer and node.op != "dot"]
    horizon = layers[_MOST_LAYERS] if len(layers) > _MOST_LAYERS else start + len(nodes)
    # What is read only much later, as a cache or a long skip connection is, holds no block open.
    last_read = {v: at for at in range(start, horizon) for v in graph.nodes[at].operands}
    computed = _after(graph, [node.output for node in graph.nodes if node.layer], values)
    # Before the first layer, the residual stream is recognized by its shape.
    activations = (value for value in last_read if value not in values.constants)
    computed |= {value for value in activations if values.shape(value) == values.shape(first.input)}
    own = _after(graph, [first.output], values, set(layers))

    def live(at: int) -> list[int]:
        return [
            value
            for value, last in last_read.items()
            if value in computed and graph.positions.get(value, -1) <= at < last
        ]

    for at in range(layers[:_LEAST_LAYERS][-1], horizon):
        # An activation belongs to the layer before it.
        is_followed = at + 1 < horizon and graph.nodes[at + 1].op == "clamp"
        if len(found := live(at)) == 1 and found[0] in own and not is_followed:
            return found
    is_inside = range(start, horizon).__contains__
    return [
        value
        for value in sorted(own)
        if is_inside(graph.positions[value])
        and any(r is None or not is_inside(graph.positions[r.output]) for r in graph.readers[value])
    ]


def _after(graph: Graph, roots: Sequence[int], values: Values, also: Any = ()) -> set[int]:
    """The floats that depend on the `roots`, or on the nodes at the positions `also`."""
    found = set(roots)
    for at, node in enumerate(graph.nodes):
        if at in also or not found.isdisjoint(node.operands):
            found.update(filter(values.is_float, node.outputs))
    return found


def ahead(pause: Pause, results: Sequence[int]) -> tuple[Graph, list[Any]]:
    """Return the subgraph from a pause to `results`, and its arguments."""
    nodes = pause.graph.nodes[pause.graph.positions[pause.node.output] :]
    graph = Graph((), nodes, tuple(results)).pruned()
    known: dict[Any, Any] = {
        **pause.live,
        **dict(zip(pause.node.inputs, pause.arguments, strict=True)),
    }
    defined = {*pause.graph.inputs, *pause.graph.producers}
    read = (value for node in graph.nodes for value in node.operands)
    inputs = [v for v in dict.fromkeys(read) if v in defined and v not in graph.producers]
    return Graph(tuple(inputs), graph.nodes, graph.outputs), [known[value] for value in inputs]


class _Batch(NamedTuple):
    inputs: list[Any]
    wanted: list[Array]
    sizes: tuple[tuple[str, Any], ...]


class BlockError:
    """How far a block's results are from the float model's, for any values of its weights.

    Args:
        layers: For the result of each quantized site, its options and its parameters.
    """

    def __init__(
        self,
        pauses: Sequence[tuple[Pause, Pause]],
        results: Sequence[int],
        constants: Mapping[int, Any],
        layers: Mapping[int, tuple[dict[str, Any], Parameters]],
    ) -> None:
        self._batches, self.batches = [], len(pauses)
        for pause, exact in pauses:
            (graph, inputs), (plain, given) = ahead(pause, results), ahead(exact, results)
            wanted = list(map(as_float, exact.runner.run(plain, *given)))
            self._batches.append(_Batch(inputs, wanted, tuple(pause.runner.sizes.items())))
        # Without names and with numbers of their own, like blocks share one compiled function.
        numbers: dict[int, int] = {}
        nodes = tuple(_bare(node, layers) for node in graph.nodes)
        bare = Graph(graph.inputs, nodes, graph.outputs)
        self._graph = bare.renumbered(lambda value: numbers.setdefault(value, len(numbers)))
        self._constants = on_device({numbers[value]: constants[value] for value in bare.constants})
        self._numbers = numbers
        self._parameters = {numbers[value]: own for value, (_, own) in layers.items()}

    def __call__(self, weights: Mapping[int, Array], batch: int) -> Array:
        """`weights` has real values for some of the layers, by their results."""
        parameters = dict(self._parameters)
        for value, rows in weights.items():
            at = self._numbers[value]
            parameters[at] = parameters[at]._replace(weight=rows)
        inputs, wanted, sizes = self._batches[batch]
        return _error(self._graph, sizes, self._constants, parameters, inputs, wanted)


def _bare(node: Node, layers: Mapping[int, tuple[dict[str, Any], Parameters]]) -> Node:
    if not node.outputs or node.output not in layers:
        return node.replace(scope="", layer="")
    pairs = zip(OPS[node.op].inputs, node.inputs, strict=False)
    inputs = tuple(None if name in Parameters._fields else value for name, value in pairs)
    return Node(node.op, inputs, node.outputs, layers[node.output][0])


class _Fitted(StraightThrough):
    parameters: Mapping[int, Parameters]

    def call(self, node: Node, arguments: Sequence[Any]) -> list[Any]:
        if not node.outputs or node.output not in self.parameters:
            return super().call(node, arguments)
        inputs = dict(zip(OPS[node.op].inputs, arguments, strict=True))
        inputs |= self.parameters[node.output]._asdict()
        return [simulated(node.op, inputs, self.options(node), passing)]


@jax.jit(static_argnums=(0, 1))
def _error(
    graph: Graph, sizes: Any, constants: Any, parameters: Any, inputs: Any, wanted: Any
) -> Array:
    runner = _Fitted(constants, dict(sizes))
    runner.parameters = parameters
    found = map(as_float, runner.run(graph, *inputs))
    return sum(map(_distance, found, wanted), jnp.float32(0))


def _distance(found: Array, wanted: Array) -> Array:
    """Return the mean squared error, with large rows scaled down so that a few cannot dominate."""
    is_known = jnp.isfinite(wanted)  # and not masked
    error, wanted = (jnp.atleast_2d(jnp.where(is_known, x, 0)) for x in (found - wanted, wanted))
    wanted /= (peak := jnp.maximum(abs(wanted).max(), np.finfo(np.float32).tiny))
    powers = jnp.square(wanted).mean(-1, keepdims=True)
    typical = jnp.exp(jnp.log(jnp.maximum(powers, 1e-4 * powers.mean() + 1e-30)).mean())
    return (jnp.square(error / peak) / jnp.maximum(powers, 4 * typical)).mean()
