"""Running a quantized model beside its float original, and adding up each layer's errors."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn._util import with_steps
from jqnn.analysis.report_pairs import MismatchError, Pair, Paired
from jqnn.calibration import fidelity
from jqnn.core.convert import to_reals
from jqnn.core.qparams import QParams, reach
from jqnn.core.qtensor import QTensor
from jqnn.frontend.batches import example_count
from jqnn.graph import control
from jqnn.graph.builder import on_device
from jqnn.graph.ir import Graph, Node
from jqnn.graph.ops.integer import activation_of
from jqnn.graph.passes.rules import addend_before_relu
from jqnn.graph.run import OPS, Runner, inputs_of, prepare_all, static_operands, steps_of
from jqnn.model.chunks import can_split
from jqnn.model.qmodel import QModel, parts
from jqnn.numerics.exact import as_float
from jqnn.ptq.statistics import as_far_as_it_matters

# A larger batch runs in pieces, since the layers' tensors take many times the memory of the input.
_MOST_INPUT_BYTES = 4_000_000
# Values of a layer's own little graph, whose inputs come below these. A model's are never negative.
_QPARAMS, _CODES = -1, -2
_DATA = ("input", "other", "route")


class Tally(NamedTuple):
    """A layer's errors at one step, alone and then accumulated, and its counts of elements."""

    errors: fidelity.Meter
    counts: np.ndarray  # of inputs that are clipped, all inputs, and the same for outputs


class ReportMeter:
    """Keeps only sums, so its memory does not depend on the number of batches."""

    def __init__(self, paired: Paired, qmodel: QModel) -> None:
        program, constants = parts(qmodel)
        self._paired, self._graph, self._signature = paired, program.graph, program.signature
        self.layers, self._alone = (
            paired.layers,
            [_by_itself(pair, program.graph) for pair in paired.layers],
        )
        # Preparing checks that sums cannot overflow, which takes concrete weights.
        sizes = dict(self._signature.example)
        prepared = [
            prepare_all(graph, {**constants, _QPARAMS: pair.input_qparams}, sizes)
            for pair, graph in zip(paired.layers, self._alone, strict=True)
        ]
        self._held = (
            on_device(dict(paired.constants)),
            (dict(constants), prepare_all(program.graph, constants, sizes)),
            [(pair.input_qparams, own) for pair, own in zip(paired.layers, prepared, strict=True)],
        )
        self._can_split = all(can_split(g, self._signature) for g in (paired.graph, program.graph))
        self._piece_sizes: dict[Any, int] = {}
        self._compiled = jax.jit(self._measure)
        # Codes between layers have one range, and a channel that is lost in it may well be unused.
        self.tallies = [
            {
                at: Tally(fidelity.Meter(pair.output_qparams is None), np.zeros(4))
                for at in pair.exact.uses.values()
            }
            for pair in paired.layers
        ]
        self.fidelity, self.examples = fidelity.Fidelity(), 0

    def add(self, index: int, leaves: Sequence[Any]) -> None:
        self.examples += example_count(leaves)
        for piece, rows in self._pieces(leaves):
            layers, outputs = jax.device_get(self._compiled(*self._held, rows, *piece))
            for pair, tallies, runs in zip(self.layers, self.tallies, layers, strict=True):
                for run in range(len(runs[1][0])):
                    sums, counts, steps = jax.tree.map(operator.itemgetter(run), runs)
                    errors, totals = tallies[tuple(steps)]
                    totals += [np.sum(each[:rows], dtype=np.float64) for each in counts]
                    if sums is not None:
                        errors.add(sums)
                    if not errors.is_finite:
                        raise ValueError(
                            f"batch {index} makes the model compute NaN or values too large to "
                            f"square, first in layer {with_steps(pair.quantized.layer, steps)!r}"
                        )
            try:
                self.fidelity.add(outputs)
            except ValueError as error:
                raise ValueError(f"batch {index}: {error}") from None

    def _pieces(self, leaves: Sequence[Any]) -> Iterator[tuple[Sequence[Any], int | None]]:
        """Pieces of a batch, and how many rows count. A short one is padded, to compile once."""
        if not self._can_split:
            yield leaves, None
            return
        batch, shapes = len(leaves[0]), tuple(x.shape[1:] for x in leaves)
        most = max(1, _MOST_INPUT_BYTES * batch // max(1, sum(x.nbytes for x in leaves)))
        size = max(-(-batch // -(-batch // most)), self._piece_sizes.get(shapes, 0))
        self._piece_sizes[shapes] = size
        for start in range(0, batch, size):
            rows = np.minimum(np.arange(start, start + size), batch - 1)
            yield [x[rows] for x in leaves], batch - start

    def _measure(self, floats: Any, integers: Any, own: Any, rows: Any, *inputs: Array) -> Any:
        sizes, (constants, prepared) = self._signature.sizes([x.shape for x in inputs]), integers
        exact, expected = _run(Runner(floats, sizes), self._paired.graph, inputs)
        quantized, found = _run(Runner(constants, sizes, prepared), self._graph, inputs)
        tallies = []
        for pair, graph, (qparams, ready) in zip(self.layers, self._alone, own, strict=True):
            name, alone = (
                pair.quantized.layer,
                Runner({**constants, _QPARAMS: qparams}, sizes, ready),
            )
            (data, _, y, _), (codes, _, accumulated, _) = exact[name], quantized[name]
            what = f"the input and output of layer {name!r}"
            _require_same_shapes(what, (data[0], y), (codes[0], accumulated))
            measure = functools.partial(_compared, pair, graph, alone, rows)
            tallies.append(
                _each_run(measure, (*exact[name], accumulated), y.shape[: y.ndim - pair.rank])
            )
        _require_same_shapes("the outputs", expected, found)
        expected, found = ([ys[i] for i in self._paired.output_order] for ys in (expected, found))
        return tallies, fidelity.output_sums(expected, found, rows)


def _each_run(function: Callable[..., Any], arguments: Any, scans: tuple[int, ...]) -> Any:
    """The results for each time that a layer runs, on a leading axis."""
    if not scans:
        return jax.tree.map(lambda y: jnp.asarray(y)[None], function(*arguments))
    runs = jax.tree.map(lambda x: x.reshape(math.prod(scans), *x.shape[len(scans) :]), arguments)
    return lax.map(lambda run: function(*run), runs)


def _compared(pair: Pair, graph: Graph, runner: Runner, rows: Any, *tensors: Any) -> Any:
    """The sums of a layer's errors, its counts of elements, and its step."""
    data, steps, y, addend, accumulated = tensors
    rounded: list[tuple[Array, Any]] = []

    def watch(node: Node, arguments: list[Any], _: Any) -> None:
        rounded.extend(static_operands(node, arguments, runner.options(node)))

    (alone,) = runner.watched(watch).run(graph, *data, *steps)
    y, out = as_float(_activated(y, pair.quantized, runner)), getattr(accumulated, "qparams", None)
    if addend is not None:  # what the ReLU after an add hides is neither signal nor noise
        y, alone, accumulated = (
            as_far_as_it_matters(_reals(z), addend) for z in (y, alone, accumulated)
        )
    inputs = [_clipped(x, qparams) for x, qparams in rounded] or [_clipped(data[0], None)]
    counts = (*map(jnp.concatenate, zip(*inputs, strict=True)), *_clipped(y, out))
    results = [_reals(alone), _reals(accumulated)]
    return fidelity.sums(y, results, rows, is_layer=True) if y.size else None, counts, steps


def _by_itself(pair: Pair, model: Graph) -> Graph:
    """The graph of one layer from float inputs to real results, without rounding those."""
    node, held, numbers = pair.quantized, inputs_of(pair.quantized), itertools.count(_CODES - 1, -1)
    data = {name: next(numbers) for name in _DATA if name in held}
    steps, given = [next(numbers) for _ in pair.exact.steps], {**held, **data, "output": None}
    before = [model.producers[v] for k, v in held.items() if k not in data and v in model.producers]
    if pair.input_qparams is not None:
        numerics = {"numerics": node.options["numerics"]}
        before, given["input"] = (
            [Node("quantize", (data["input"], _QPARAMS), (_CODES,), numerics)],
            _CODES,
        )
    node = node.replace(inputs=(*map(given.get, OPS[node.op].inputs), *steps))
    return Graph((*data.values(), *steps), (*before, node), node.outputs)


def _run(runner: Runner, graph: Graph, inputs: Sequence[Array]) -> tuple[Mapping[str, Any], Any]:
    """Each layer's activations, steps, output and `addend_before_relu`, and the graph's outputs."""

    def wanted(node: Node, graph: Graph) -> Any:
        data = [value for name, value in inputs_of(node).items() if name in _DATA]
        return data, steps_of(node), node.output, addend_before_relu(node.output, graph)

    graph, layers = control.exposed(graph, wanted, itertools.count(-1, -1))
    values, structure = jax.tree.flatten((layers, graph.outputs))
    return jax.tree.unflatten(structure, runner.run(graph.giving(values), *inputs))


def _activated(y: Array, layer: Node, runner: Runner) -> Array:
    """A float layer's output after the activation that is fused into its integer form."""
    options = runner.options(layer)
    function = activation_of(options.get("activation"), options["dtype"])
    return y if function is None else function(y)


def _require_same_shapes(what: str, expected: Sequence[Any], found: Sequence[Any]) -> None:
    shapes = [[x.shape for x in side] for side in (expected, found)]
    if shapes[0] != shapes[1]:
        raise MismatchError(f"{what} have shapes {shapes[0]} in model, but {shapes[1]} in qmodel")


def _reals(x: QTensor | Array) -> Array:
    return to_reals(x) if isinstance(x, QTensor) else as_float(x)


def _by_row(x: Array) -> Array:
    """Sums for each example, which the host adds up in float64."""
    return jnp.atleast_1d(x.sum(tuple(range(1, x.ndim))))


def _clipped(x: Array, qparams: QParams | None) -> tuple[Array, Array]:
    """How many values would round to a code past the range, and how many values there are."""
    outside = jnp.zeros(x.shape, bool)
    if qparams is not None:
        low, high, margin = reach(qparams, x.shape)
        outside = (as_float(x) < low - margin) | (as_float(x) > high + margin)
    counts = _by_row(outside)
    return counts, jnp.full(counts.shape, math.prod(x.shape[1:]))
