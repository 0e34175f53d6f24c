"""The tensors that are measured: a model's float outputs, and the scores behind its indices.

The quantized model is forced to take the float model's decisions. Otherwise one different token
would send it down another path, where nothing can be compared.
"""

import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jqnn.calibration import fidelity
from jqnn.core.convert import to_reals
from jqnn.core.qtensor import QTensor
from jqnn.frontend.trace import Traced
from jqnn.graph import control
from jqnn.graph.builder import on_device
from jqnn.graph.control import reached
from jqnn.graph.interpreter import Interpreter, Pause
from jqnn.graph.ir import Graph, Node
from jqnn.model.qmodel import QModel, flat_call, parts
from jqnn.ptq.samples import MOST_STEPS, Inputs

_MOST_VALUES = 2**23  # of one tensor, or measuring would take longer than computing
_ROUNDING = ("convert", "quantize")  # what these decide is noise like any other
# No row counts as more than `_MOST_ROW_RATIO` times this quantile of the rows' sizes.
_SMALL_ROW_QUANTILE, _MOST_ROW_RATIO = 0.2, 10

Tensors = dict[tuple[str, int], list[Any]]  # each with its value whenever it was computed


class Results(NamedTuple):
    tensors: Tensors
    decisions: dict[int, list[list[Any]]]


class OutputScore(NamedTuple):
    sqnr_db: float  # of the tensor that is furthest from the float model's
    plain_db: float  # the same, if offsets counted as signal


class ScoredOutputs:
    """Runs a trace, or a model built from it, and collects the tensors that are measured."""

    def __init__(self, traced: Traced) -> None:
        self._traced, graph = traced, traced.graph
        self._floats = [
            at
            for at, value in enumerate(graph.outputs)
            if self._is_real(value) and value in graph.from_inputs
        ]
        self._forced, self._scores = self._decisions(graph)
        nested = (n for node in graph.nodes if node.op in control.OPS for n in _inside(node))
        self.is_looped = any(self._key(node) is not None for node in nested)
        self._plain = self.run if self.is_looped else jax.jit(self.run, static_argnums=0)

    @functools.cached_property
    def constants(self) -> Mapping[int, Any]:
        return on_device(self._traced.values.constants)

    def results(self, inputs: Inputs) -> Results:
        return self._plain(self._traced.graph, self.constants, on_device(inputs))

    def expected(self, inputs: Inputs) -> Results:
        found = self.results(inputs)
        return found._replace(tensors=_thinned(found.tensors))

    def found(self, qmodel: QModel, inputs: Inputs, expected: Results) -> Tensors:
        if not (self._forced or self._scores):
            return _thinned(self._of_outputs(flat_call(qmodel, inputs)))
        program, constants = parts(qmodel)
        given = program.graph, constants, on_device(inputs), expected.decisions
        return _thinned(self._plain(*given).tensors)

    def run(
        self,
        graph: Graph,
        constants: Mapping[int, Any],
        inputs: Inputs,
        decided: Mapping[int, Any] | None = None,
        stops: Iterable[int] = (),
        visit: Callable[[Pause], list[Any]] = Pause.results,
    ) -> Results:
        """`visit` computes the nodes that give the values in `stops`."""
        sizes = self._traced.signature.sizes([x.shape for x in inputs])
        stops = {*stops, *self._forced, *self._scores}
        steps = MOST_STEPS if self._forced else None
        run, results = Interpreter(constants, sizes, stops, steps).run(graph, inputs), None
        found = Results({}, {})
        while True:
            try:
                pause = run.send(results)
            except StopIteration as end:
                return found._replace(tensors=found.tensors | self._of_outputs(end.value))
            with jax.debug_nans(False):
                results, key = visit(pause), self._key(pause.node)
            if key in self._scores:
                x = pause.arguments[self._scores[key]]
                x = to_reals(x) if isinstance(x, QTensor) else x
                found.tensors.setdefault(("scores", key), []).append(x)
            if key in self._forced:
                own = found.decisions.setdefault(key, [])
                earlier = (decided or {}).get(key, ())
                if len(own) < len(earlier):
                    pairs = zip(results, earlier[len(own)], strict=True)
                    results = [x if given is None else given for x, given in pairs]
                own.append([x if _is_choice(x) else None for x in results])

    def _of_outputs(self, outputs: Sequence[Any]) -> Tensors:
        return {("output", at): [outputs[at]] for at in self._floats}

    def _key(self, node: Node) -> Any:
        return next((v for v in node.outputs if v in self._forced or v in self._scores), None)

    def _is_real(self, value: int) -> bool:
        return bool(jnp.issubdtype(self._traced.values.dtype(value), jnp.inexact))

    def _decisions(self, graph: Graph) -> tuple[set[int], dict[int, int]]:
        """Find the integers that come from layers and steer the outputs or a loop.

        For those that reach an output, it also returns which operand holds the scores.
        """
        is_real, nodes = self._is_real, list(graph.walk())

        def following(starts: Iterable[int], pairs: Iterable[tuple[int, int]]) -> set[int]:
            steps: dict[int, list[int]] = {}
            for a, b in pairs:
                steps.setdefault(a, []).append(b)
            return reached(starts, steps)

        edges, layers = list(control.edges(graph)), [node.output for node in nodes if node.layer]
        backwards = [(b, a) for a, b in edges if not (is_real(a) or is_real(b))]
        loops = (node for node in nodes if node.op in ("scan", "while"))
        carried = (v for n in loops for v in n.options["body"].outputs[: len(control.carried(n))])
        shown = following((v for v in graph.outputs if not is_real(v)), backwards)
        steering = shown | following((v for v in carried if not is_real(v)), backwards)
        computed = following(layers, edges)
        found = {
            value: node
            for node in nodes
            if node.op not in control.OPS
            and any(is_real(v) and v in computed for v in node.operands)
            for value in [v for v in node.outputs if v in steering][:1]
        }
        # What a decision passes on, such as a beam search's scores, was measured before it.
        undecided = control.edges(graph, lambda node: found.keys().isdisjoint(node.outputs))
        fresh = following(layers, (pair for pair in undecided if all(map(is_real, pair))))
        scores = {
            value: next(places)
            for value, node in found.items()
            if value in shown and _has_scores(node, fresh, self._traced)
            for places in [(at for at, v in enumerate(node.inputs) if v in fresh)]
        }
        return {value for value, node in found.items() if node.op not in _ROUNDING}, scores


def _has_scores(node: Node, fresh: Container[int], traced: Traced) -> bool:
    """Whether the node reads a tensor of scores. A scalar, such as a solver's error, is none."""
    return any(v in fresh and traced.values.shape(v) for v in node.operands)


def _inside(node: Node) -> Iterable[Node]:
    return (inner for body in node.subgraphs for inner in body.walk())


def _is_choice(x: Any) -> bool:
    return not isinstance(x, QTensor) and not jnp.issubdtype(x.dtype, jnp.inexact)


def _thinned(tensors: Tensors) -> Tensors:
    """Copy the tensors to the host, keeping only every nth row of a very large one."""

    def thinned(x: Any, count: int) -> np.ndarray:
        x = fidelity.matrix(np.asarray(x))
        return x[..., :: -(-x.size * count // _MOST_VALUES) or 1, :].copy()

    return {key: [thinned(x, len(own)) for x in own] for key, own in tensors.items()}


def weights(expected: np.ndarray) -> np.ndarray:
    """Return a factor for each value, so that a few large rows do not dominate the SQNR."""
    is_plain = np.isfinite(expected) & ~fidelity.masks(expected)
    plain = np.where(is_plain, expected, 0)
    sizes = abs(plain).max(-1, keepdims=True, initial=0)
    # Probabilities have one unit, however small they are.
    if not sizes.any() or (plain.min() >= 0 and plain.max() <= 1):
        return np.ones((), np.float32)
    most = np.float32(_MOST_ROW_RATIO * np.quantile(sizes[sizes > 0], _SMALL_ROW_QUANTILE))
    return np.where(is_plain, most / np.maximum(sizes, most), np.float32(1))


def metered(meter: fidelity.Meter, expected: np.ndarray, found: np.ndarray) -> None:
    """Add a pair of tensors to `meter`, leaving out the places where the float model has NaN."""
    own, is_nan = weights(expected), np.isnan(expected)
    a, b = (np.where(is_nan, 0, x * own) for x in (expected, found))
    meter.add(fidelity.sums(a, [b]))


def score(pairs: Iterable[tuple[Tensors, Tensors]]) -> OutputScore | None:
    """Score pairs of the float and the quantized model's tensors, one pair for each batch."""
    meters: dict[Any, fidelity.Meter] = {}
    for expected, found in pairs:
        for key in expected.keys() & found.keys():
            count = min(len(expected[key]), len(found[key]))
            a, b = (np.concatenate(own[key][:count]) for own in (expected, found))
            if a.size:
                metered(meters.setdefault(key, fidelity.Meter()), a, b)
    usable = [meter for meter in meters.values() if meter.is_finite]
    figures = [(meter.sqnr_db(), meter.sqnr_db() + meter.offset_db()) for meter in usable]
    return OutputScore(*map(min, zip(*figures, strict=True))) if figures else None
