"""Running a quantized model beside its float original, and adding up each layer's errors."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.analysis import fidelity
from jqnn.analysis.report_pairs import MismatchError, Pair, Paired
from jqnn.core.convert import to_reals
from jqnn.core.qparams import QParams, fitted, grid
from jqnn.core.qtensor import QTensor
from jqnn.data.batches import example_count
from jqnn.graph.builder import on_device
from jqnn.graph.ir import Graph, Node
from jqnn.graph.ops.float_io import InputCoding, has_span, rescaled
from jqnn.graph.passes.rules import addend_before_relu
from jqnn.graph.run import Runner, prepare_all
from jqnn.model.chunks import can_split
from jqnn.model.qmodel import QModel, parts
from jqnn.numerics.exact import as_float
from jqnn.ptq.statistics import as_far_as_it_matters

# A larger batch runs in pieces, since the layers' tensors take many times the memory of the input.
_MOST_INPUT_BYTES = 4_000_000
# Values of a layer's own little graph. A model's are never negative.
_INPUT, _QPARAMS, _CODES = -1, -2, -3


class Tally(NamedTuple):
    """One layer's errors, alone and then accumulated, and counts of elements."""

    errors: fidelity.Meter
    inputs_clipped: Any
    inputs: Any
    outputs_clipped: Any
    outputs: Any


class Meter:
    """Keeps only sums, so its memory does not depend on the number of batches."""

    def __init__(self, paired: Paired, qmodel: QModel) -> None:
        program, constants = parts(qmodel)
        self._paired, self._graph, self._signature = paired, program.graph, program.signature
        self._alone = [_by_itself(pair, program.graph) for pair in paired.layers]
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
        self._errors = [fidelity.Meter(pair.output_qparams is None) for pair in paired.layers]
        self._counts = np.zeros((len(paired.layers), len(Tally._fields) - 1))
        self.fidelity, self.examples = fidelity.Fidelity(), 0

    def add(self, index: int, leaves: Sequence[Any]) -> None:
        self.examples += example_count(leaves)
        for piece, rows in self._pieces(leaves):
            layers, outputs = jax.device_get(self._compiled(*self._held, rows, *piece))
            for at, (sums, counts) in enumerate(layers):
                self._counts[at] += [np.sum(each[:rows], dtype=np.float64) for each in counts]
                if sums is not None:
                    self._errors[at].add(sums)
                if not self._errors[at].is_finite:
                    raise ValueError(
                        f"batch {index} makes the model compute NaN or values too large to "
                        f"square, first in layer {self._paired.layers[at].exact.layer!r}"
                    )
            try:
                self.fidelity.add(outputs)
            except ValueError as error:
                raise ValueError(f"batch {index}: {error}") from None

    def tallies(self) -> Iterator[tuple[Pair, Tally]]:
        tallies = map(Tally, self._errors, *self._counts.T)
        return zip(self._paired.layers, tallies, strict=True)

    def _pieces(self, leaves: Sequence[Any]) -> Iterator[tuple[Sequence[Any], int | None]]:
        """Inputs, and how many of their rows count. A short piece is filled, not compiled."""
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
        runner = Runner(constants, sizes, prepared)
        exact, expected = _run(Runner(floats, sizes), self._paired.graph, inputs)
        quantized, found = _run(runner, self._graph, inputs)
        tallies = []
        for pair, graph, (qparams, ready) in zip(
            self._paired.layers, self._alone, own, strict=True
        ):
            name = pair.exact.layer
            (x, y, addend), (codes, accumulated, _) = exact[name], quantized[name]
            _require_same_shapes(
                f"the input and output of layer {name!r}", (x, y), (codes, accumulated)
            )
            y = _activated(y, pair.quantized, runner)
            (alone,) = Runner({**constants, _QPARAMS: qparams}, sizes, ready).run(graph, x)
            y, out = as_float(y), getattr(accumulated, "qparams", None)
            if addend is not None:  # what the ReLU after an add hides is neither signal nor noise
                y, alone, accumulated = (
                    as_far_as_it_matters(_reals(z), addend) for z in (y, alone, accumulated)
                )
            counts = (*_clipped(*_rounded_input(x, qparams, pair, constants)), *_clipped(y, out))
            results = [_reals(alone), _reals(accumulated)]
            sums = fidelity.sums(y, results, rows, is_layer=True) if y.size else None
            tallies.append((sums, counts))
        _require_same_shapes("the outputs", expected, found)
        expected, found = ([ys[i] for i in self._paired.output_order] for ys in (expected, found))
        return tallies, fidelity.output_sums(expected, found, rows)


def _by_itself(pair: Pair, model: Graph) -> Graph:
    """A layer from float inputs to real results. The layers after it answer for rounding those."""
    node = pair.quantized
    if pair.input_qparams is None:
        before = tuple(model.producers[v] for v in node.operands[1:] if v in model.producers)
        inputs = (_INPUT, *node.inputs[1:])
    else:
        before = (
            Node("quantize", (_INPUT, _QPARAMS), (_CODES,), {"numerics": node.options["numerics"]}),
        )
        inputs = (_CODES, *node.inputs[1:3], None)
    return Graph((_INPUT,), (*before, node.replace(inputs=inputs)), node.outputs)


def _run(runner: Runner, graph: Graph, inputs: Sequence[Array]) -> tuple[Mapping[str, Any], Any]:
    """Each layer's input, output and `addend_before_relu` by name, and the graph's outputs."""
    layers = {
        node.layer: (node.input, node.output, addend_before_relu(node.output, graph))
        for node in graph.nodes
        if node.layer
    }
    wanted, structure = jax.tree.flatten((layers, graph.outputs))
    results = runner.run(Graph(graph.inputs, graph.nodes, tuple(wanted)), *inputs)
    return jax.tree.unflatten(structure, results)


def _activated(y: Array, layer: Node, runner: Runner) -> Array:
    """A float layer's output after the activation that is fused into its integer form."""
    match layer.options.get("activation"):
        case None:
            return y
        case tuple() as bounds:
            op, options = "clamp", dict[str, Any](bounds=bounds)
        case float() as slope:
            op, options = "leaky_relu", {"slope": slope}
        case body:
            op, options = "map", {"body": body}
    return runner.call(Node(op, (_INPUT,), layer.outputs, options), [y])[0]


def _require_same_shapes(what: str, expected: Sequence[Any], found: Sequence[Any]) -> None:
    shapes = [[x.shape for x in side] for side in (expected, found)]
    if shapes[0] != shapes[1]:
        raise MismatchError(f"{what} have shapes {shapes[0]} in model, but {shapes[1]} in qmodel")


def _reals(x: QTensor | Array) -> Array:
    return to_reals(x) if isinstance(x, QTensor) else as_float(x)


def _by_row(x: Array) -> Array:
    """Sums for each example, which the host adds up in float64."""
    return jnp.atleast_1d(x.sum(tuple(range(1, x.ndim))))


def _rounded_input(
    x: Array, qparams: QParams | None, pair: Pair, constants: Mapping[Any, Any]
) -> tuple[Array, QParams | None]:
    """What a layer rounds, and to which codes. A mixed layer holds their range."""
    if not has_span(pair.quantized):
        return x, qparams
    shift, gain, span = map(constants.get, pair.quantized.inputs[3:6])
    x = rescaled(x, shift, gain)
    return x, InputCoding(*pair.quantized.options["codes"]).rounded(x, span).qparams


def _clipped(x: Array, qparams: QParams | None) -> tuple[Array, Array]:
    """How many values would round to a code past the range, and how many values there are."""
    outside = jnp.zeros(x.shape, bool)
    if qparams is not None and not qparams.format.is_integer:
        outside = abs(as_float(x) / qparams.scale) > qparams.format.reach
    elif qparams is not None:
        target = grid(fitted(qparams, x.shape), x.shape)
        steps, z = as_float(x) / as_float(target.scale), target.zero_point
        outside = (steps < as_float(target.low - z) - 0.5) | (
            steps > as_float(target.high - z) + 0.5
        )
    counts = _by_row(outside)
    return counts, jnp.full(counts.shape, math.prod(x.shape[1:]))
