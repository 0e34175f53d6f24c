"""Running the float graph on a batch to gather the statistics that calibration needs."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jqnn.calibration import histogram
from jqnn.calibration.bias import InputSums, sums_per_example
from jqnn.calibration.observers import (
    Averages,
    Distribution,
    MinMax,
    MovingAverage,
    Range,
    observer_of,
)
from jqnn.frontend.batches import example_count
from jqnn.frontend.trace import Traced
from jqnn.graph.builder import on_device
from jqnn.graph.dims import Sizes, resolve
from jqnn.graph.ir import Graph, Node
from jqnn.graph.passes.rules import ACTIVATIONS, addend_before_relu
from jqnn.graph.run import Runner
from jqnn.model.chunks import can_split
from jqnn.numerics.base import static
from jqnn.numerics.exact import as_float
from jqnn.ops.products.convolution import Geometry
from jqnn.spec.methods import Custom
from jqnn.spec.specs import Spec

# A larger batch runs in pieces, since a model's tensors take many times the memory of its input.
_MOST_INPUT_BYTES = 16_000_000

Devices = tuple[Any, ...]


class Needs(NamedTuple):
    """What to gather besides each tensor's minimum and maximum."""

    histograms: frozenset[int]  # of these tensors
    momentums: frozenset[float]  # a moving average with each
    input_sums: frozenset[str]  # of these layers
    observers: tuple[tuple[Custom, int], ...] = ()  # the user's own, each with a tensor


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Observation:
    """The state of a user's observer, for the tensor at a position."""

    state: Any
    observer: Custom = static()
    position: int = static()

    def merge(self, later: "Observation") -> "Observation":
        return dataclasses.replace(self, state=self.observer.method.merge(self.state, later.state))


class Statistics(NamedTuple):
    """The statistics of some batches, in a size that does not depend on their number."""

    ranges: Range  # with one entry for each tensor
    counts: dict[int, Array]  # by the tensor's position
    averages: dict[float, Averages]  # by momentum
    input_sums: dict[str, InputSums]  # by layer
    observations: list[Observation]

    def merge(self, later: "Statistics") -> "Statistics":
        return Statistics(
            MinMax().merge(self.ranges, later.ranges),
            {position: own + later.counts[position] for position, own in self.counts.items()},
            {m: MovingAverage(m).merge(own, later.averages[m]) for m, own in self.averages.items()},
            {name: own.merge(later.input_sums[name]) for name, own in self.input_sums.items()},
            list(map(Observation.merge, self.observations, later.observations)),
        )

    def range(
        self, position: int, spec: Spec, narrowed: Callable[[Range], Range] = lambda ends: ends
    ) -> Range:
        """Apply the observer of `spec` to one tensor, after `narrowed` has trimmed its extremes."""
        for own in self.observations:
            if (own.observer, own.position) == (spec.observer, position):
                return Range(*map(as_float, own.observer.method.finish(own.state)))
        is_averaged = spec.observer == "moving_average"
        ranges = self.averages[spec.momentum].current if is_averaged else self.ranges
        seen = Range(*(np.asarray(ends)[position] for ends in ranges))
        found = narrowed(seen)
        if spec.observer not in ("mse", "percentile"):
            return found
        # The histogram cannot tell what lay beyond a narrowed end, so that end stays.
        ends = observer_of(spec).finish(Distribution(found, self.counts[position]))
        return Range(*(b if a != b else c for a, b, c in zip(seen, found, ends, strict=True)))


class Piece(NamedTuple):
    """A part of a batch."""

    inputs: list[Any]
    ranges: Range  # `(examples, tensors)`


class Collector:
    """A compiled function from one batch to the `Statistics` of `tensors`."""

    def __init__(self, traced: Traced, tensors: Sequence[int], needs: Needs) -> None:
        graph, self._signature, self._needs = traced.graph, traced.signature, needs
        self._layers = [node for node in graph.nodes if node.layer in needs.input_sums]
        self.labels = [label(graph, self._signature.names, value) for value in tensors]
        self._addends = {
            value: addend
            for value in needs.histograms
            if (addend := addend_before_relu(value, graph)) is not None
        }
        read = (*tensors, *(layer.input for layer in self._layers), *self._addends.values())
        self._graph = Graph(graph.inputs, graph.nodes, read)
        self._constants = on_device(traced.values.constants if read else {})
        self._copies: dict[Devices, Any] = {}
        self._can_split = can_split(self._graph, self._signature)
        self._compiled = jax.jit(self._measure)

    def __call__(
        self, index: int, args: tuple[Any, ...], devices: Devices = ()
    ) -> tuple[Statistics, list[Piece]]:
        """With several `devices`, each takes its share of the examples."""
        pieces = self._pieces(args, len(devices) or 1)
        parts, seen = zip(*(self._statistics(index, x, devices) for x in pieces), strict=True)
        found = functools.reduce(Statistics.merge, parts)
        once = Averages(jnp.float32(1), found.ranges, found.ranges)
        return found._replace(averages=dict.fromkeys(self._needs.momentums, once)), list(seen)

    def _pieces(self, args: tuple[Any, ...], multiple: int = 1) -> Iterator[list[Any]]:
        """The graph's inputs for each part of a batch, in a `multiple` of examples if it can be."""
        leaves = self._signature.leaves(args)
        pieces = -(-sum(x.nbytes for x in leaves) // _MOST_INPUT_BYTES) if self._can_split else 1
        if pieces <= 1:
            yield leaves
        else:
            batch, size = len(leaves[0]), -(-len(leaves[0]) // (pieces * multiple)) * multiple
            yield from ([x[at : at + size] for x in leaves] for at in range(0, batch, size))

    def _run(self, inputs: list[Any], devices: Devices) -> Any:
        if len(devices) < 2:
            return self._compiled(self._constants, *inputs)
        mesh = Mesh(np.array(devices), ("examples",), axis_types=(AxisType.Auto,))
        whole, split = (NamedSharding(mesh, spec) for spec in (P(), P("examples")))
        places = [split if x.ndim and len(x) % len(devices) == 0 else whole for x in inputs]
        with jax.set_mesh(mesh):  # in place of the caller's, which may span other devices
            if devices not in self._copies:
                self._copies = {devices: jax.device_put(self._constants, whole)}
            return self._compiled(self._copies[devices], *jax.device_put(inputs, places))

    def _statistics(
        self, index: int, inputs: list[Any], devices: Devices
    ) -> tuple[Statistics, Piece]:
        ends, counts, sums, observed = jax.device_get(self._run(inputs, devices))
        each = np.empty((2, example_count(inputs), len(ends)), np.float32)
        for position, own in enumerate(ends):
            each[..., position] = np.reshape(own, (2, -1))
        ranges = Range(each[0].min(0), each[1].max(0))
        if not (finite := (ranges.low > -np.inf) & (ranges.high < np.inf)).all():
            raise ValueError(
                f"batch {index} makes the model compute NaN or infinity, "
                f"first in {self.labels[finite.argmin()]}"
            )
        totals = {n: InputSums(x.sum(0, np.float64), int(uses)) for n, (x, uses) in sums.items()}
        return Statistics(ranges, counts, {}, totals, observed), Piece(inputs, Range(*each))

    def _measure(self, constants: Any, *inputs: Array) -> tuple[Any, ...]:
        sizes = self._signature.sizes([x.shape for x in inputs])
        results = Runner(constants, sizes).run(self._graph, *inputs) if self._graph.outputs else []
        extremes = functools.partial(MinMax().update, MinMax().init())
        found = dict(zip(self._graph.outputs, results, strict=True))
        ends, counts, sums, observed = [], {}, {}, []
        for position, value in enumerate(self._graph.outputs[: len(self.labels)]):
            is_batched = (x := as_float(found[value])).shape[:1] == (example_count(inputs),)
            ends.append((jax.vmap(extremes) if is_batched else extremes)(x))
            for own in (own for own, tensor in self._needs.observers if tensor == value):
                observed.append(Observation(own.method.update(own.method.init(), x), own, position))
            if value in self._addends:
                x = as_far_as_it_matters(x, found[self._addends[value]])
            if value in self._needs.histograms:
                counts[position] = histogram.counts(x)
        for layer in self._layers:
            window, geometry = constants[layer.inputs[1]].shape[:-2], geometry_of(layer, sizes)
            sums[layer.layer] = sums_per_example(found[layer.input], window, geometry)
        return ends, counts, sums, observed


def as_far_as_it_matters(x: Array, addend: Array) -> Array:
    """Move `x` as near to 0 as possible without changing relu(x + addend)."""
    return jnp.maximum(x, jnp.minimum(-as_float(addend), 0)) if x.shape == addend.shape else x


def geometry_of(layer: Node, sizes: Sizes) -> Geometry | None:
    geometry = resolve(layer.options.get("geometry"), sizes)
    return geometry and Geometry(*geometry)


def label(graph: Graph, input_names: list[str], value: int) -> str:
    """Name a tensor for a message, by the nearest layer or input before it."""
    relation = "the output of"
    while (node := graph.producers.get(value)) is not None:
        if node.layer:
            return f"{relation} layer {node.layer!r}"
        sources = [v for v in node.operands if v in graph.from_inputs]
        if not sources:
            return f"the output of {node.op}"
        value = sources[0]
        relation = (
            relation if node.op in (*ACTIVATIONS, "reshape", "transpose") else "a tensor after"
        )
    name = input_names[graph.inputs.index(value)]
    return name if relation == "the output of" else f"{relation} {name}"
