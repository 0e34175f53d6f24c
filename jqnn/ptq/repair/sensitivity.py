"""How much an error at each place of the float model costs its outputs.

One derivative of the outputs along random signs gives a vector `g` for every tensor. An error `e`
there then adds `(g · e)²` to the noise, on average, as a share of the signal. Where `g` is 0, as it
is for padding that the model masks, no output depends on the tensor.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jqnn.calibration import fidelity, patches
from jqnn.core import checks
from jqnn.frontend.batches import example_count
from jqnn.graph.builder import on_device
from jqnn.graph.interpreter import Pause
from jqnn.graph.passes.rules import group_count
from jqnn.ops.products.convolution import Geometry
from jqnn.ptq.plan import Plan
from jqnn.ptq.ranges import Inliers
from jqnn.ptq.repair.outputs import ScoredOutputs, Tensors, metered, weights
from jqnn.ptq.samples import Inputs, Samples

_ROWS, _COLUMNS = 256, 256  # the part of each layer on which remedies are estimated

Point = tuple[str, Any, int]  # a kind of tensor, its layer's name or its value, and which run of it


class LayerRows(NamedTuple):
    """A weighted sample of a layer's input rows, with their gradients."""

    x: np.ndarray  # `patches.with_extremes`
    g: np.ndarray  # `(rows, columns)`, at the layer's results
    columns: np.ndarray
    low: np.ndarray  # of each channel, over all the rows that matter
    high: np.ndarray
    weight: Any  # the `g` of the weight itself, `(columns, depth)`
    bias: Any  # and that of a bias
    total: Any  # `(2, groups, depth)`: of all the rows, and of those that matter
    count: Any


class Sensitivity(NamedTuple):
    """The findings, each by a tensor's value or by the name of a layer or a table."""

    inliers: dict[Any, Inliers]  # for a layer, of its input
    energy: dict[Any, float]  # Σ g². For a table, times the squared size of the rows.
    rows: dict[str, LayerRows]


def measure_sensitivity(
    plan: Plan, samples: Samples, outputs: ScoredOutputs | None = None
) -> Sensitivity:
    gradients_of = _Gradients(plan, outputs or ScoredOutputs(plan.traced))
    random = np.random.default_rng(0)
    found = Sensitivity({}, defaultdict(float), parts := dict[str, LayerRows]())
    examples = sum(map(example_count, samples.for_gradients))
    for inputs in samples.for_gradients:
        share, (seen, gradients) = example_count(inputs) / examples, gradients_of(inputs, random)
        runs = Counter(point[:2] for point in seen)
        while gradients:
            (kind, key, run), g = gradients.popitem()
            x = np.asarray(seen[kind, key, run], np.float32)
            if kind == "output":
                own = (
                    seen["input", key, run],
                    g * np.float32(share**0.5),
                    gradients_of.geometries[key],
                )
                count = math.ceil(_ROWS * share / runs[kind, key])
                if (rows := _rows(plan, key, *own, count, random)) is not None:
                    parts[key] = _joined([parts[key], rows]) if key in parts else rows
            elif kind == "table":
                size = abs(x).max(-1, keepdims=True)
                found.energy[key] += share * float(np.square(g * size).sum())
            else:
                found.energy[key] += share * float(np.square(g).sum())
                inliers = Inliers.of(x, g.any(-1) if g.ndim else g != 0, samples.has_outlier)
                found.inliers[key] = inliers.merge(found.inliers.get(key, inliers))
    for name, part in parts.items():
        found.inliers[name] = found.inliers[name]._replace(mean=part.total[1] / part.count[1])
    return found


def _joined(parts: Sequence[LayerRows]) -> LayerRows:
    each = LayerRows(*zip(*parts, strict=True))  # type: ignore[arg-type]
    ends = functools.reduce(np.minimum, each.low), functools.reduce(np.maximum, each.high)
    rows = np.concatenate(each.x), np.concatenate(each.g), each.columns[0]
    return LayerRows._make((*rows, *ends, *map(sum, each[5:])))


class _Gradients:
    """Differentiates the float model's outputs by each tensor that may be rounded."""

    def __init__(self, plan: Plan, outputs: ScoredOutputs) -> None:
        self._plan, self._outputs = plan, outputs
        self._tensors = {*plan.placement.measured, *plan.placement.observed}
        untied = ((name, table) for name, table in plan.tables.items() if table.head is None)
        self._tables = {site.node.output: name for name, table in untied for site in table.lookups}
        self._layers = {s.node.output for s in plan.sites.values() if s.weight is not None}
        self.geometries: dict[str, Geometry | None] = {}
        # Only Python can tell the steps of a loop apart. Anything else compiles faster as a whole.
        is_nested = any(site.is_nested for site in plan.sites.values()) or outputs.is_looped
        self._gradients = self._derivative if is_nested else jax.jit(self._derivative)
        self._shapes = (lambda f, *x: f(*x)) if is_nested else jax.eval_shape

    def __call__(
        self, inputs: Inputs, random: Any
    ) -> tuple[dict[Point, Any], dict[Point, np.ndarray]]:
        """Return each tensor, and its gradient `g`."""
        results, given = self._outputs.results(inputs), (self._outputs.constants, on_device(inputs))
        signs = _signs(results.tensors, random)
        try:
            with jax.debug_nans(False):
                gradients, seen = self._gradients(*given, signs, results.decisions)
        except (NotImplementedError, TypeError, ValueError):  # a step that JAX cannot reverse
            gradients = jax.tree.map(np.zeros_like, seen := self._tensors_of(*given)[0])
        found = {point: np.asarray(g, np.float32) for point, g in gradients.items()}
        # A tensor that acts only through a rounding or a comparison counts as an output itself.
        with_gradient = {point[:2] for point, g in found.items() if g.any()}
        for point, g in found.items():
            if point[:2] not in with_gradient or not np.isfinite(g).all():
                size = np.linalg.norm(np.asarray(seen[point], np.float64).ravel()) or np.inf
                found[point] = _random_signs(random, g.shape) / np.float32(size)
        return seen, found

    def _derivative(self, constants: Any, inputs: Inputs, signs: Tensors, decided: Any) -> Any:
        def along_signs(deltas: dict[Point, Any]) -> Any:
            seen, found = self._tensors_of(constants, inputs, deltas, decided)
            pairs = (pair for key in signs for pair in zip(found[key], signs[key], strict=True))
            terms = (jnp.vdot(v, fidelity.matrix(y), precision="highest") for y, v in pairs)
            return sum(terms, jnp.float32(0)), seen

        like = self._shapes(lambda *given: self._tensors_of(*given)[0], constants, inputs)
        zeros = {point: jnp.zeros(x.shape, x.dtype) for point, x in like.items()}
        del like
        return jax.grad(along_signs, has_aux=True)(zeros)

    def _tensors_of(
        self, constants: Any, inputs: Inputs, deltas: Any = None, decided: Any = None
    ) -> tuple[dict[Point, Any], Tensors]:
        """Run the model, and return the tensors that may be rounded and those that are measured."""
        runs, graph, seen = Counter[Any](), self._plan.traced.graph, dict[Point, Any]()

        def perturbed(kind: str, key: Any, x: Any) -> Any:
            runs[kind, key] += 1
            if not (checks.is_float(x) and x.size):
                return x
            seen[point := (kind, key, runs[kind, key] - 1)] = x
            return x + deltas[point] if deltas else x

        def tensors(values: Iterable[int], arrays: Iterable[Any]) -> list[Any]:
            pairs = zip(values, arrays, strict=True)
            return [perturbed("tensor", v, x) if v in self._tensors else x for v, x in pairs]

        def visit(pause: Pause) -> list[Any]:
            node = pause.node
            if node.output in self._layers:
                name, (x, *rest) = pause.name, pause.arguments
                geometry = pause.runner.options(node).get("geometry")
                self.geometries[name] = geometry and Geometry(*geometry)
                (y,) = pause._replace(arguments=[perturbed("input", name, x), *rest]).results()
                return tensors(node.outputs, [perturbed("output", name, y)])
            results = pause.results()
            if node.output in self._tables:
                results = [perturbed("table", self._tables[node.output], results[0])]
            return tensors(node.outputs, results)

        stops = self._layers | self._tensors | self._tables.keys()
        inputs = tensors(graph.inputs, inputs)
        return seen, self._outputs.run(graph, constants, inputs, decided, stops, visit).tensors


def _signs(tensors: Tensors, random: np.random.Generator) -> Tensors:
    """Draw a random direction in the measured tensors, scaled as the SQNR weighs their errors."""
    found: Tensors = {}
    for key, own in tensors.items():
        if not (y := np.concatenate([fidelity.matrix(np.asarray(x)) for x in own])).size:
            continue
        meter, step = fidelity.Meter(), -(-y.size // 2**22)
        metered(meter, some := y[..., ::step, :], some)
        each, shared = (
            np.sqrt(x * some.size / y.size / len(tensors) ** 0.5) for x in meter.costs()
        )
        signs = _random_signs(random, y.shape)
        means = signs.mean(-1, keepdims=True)
        signs = (signs - means) * each.astype(np.float32) + means * shared.astype(np.float32)
        signs = np.where(np.isfinite(y) & ~fidelity.masks(y), signs * weights(y), np.float32(0))
        found[key] = np.split(signs, len(own))
    return found


def _random_signs(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return (2 * random.integers(2, size=shape, dtype=np.int8) - 1).astype(np.float32)


def _rows(
    plan: Plan, name: str, x: Any, g: np.ndarray, geometry: Any, count: int, random: Any
) -> LayerRows | None:
    """Sample rows in proportion to their likely effect, and weight them to undo that bias."""
    site = plan.uses[name].site
    x = np.asarray(x, np.float32)
    g, flat = g.reshape(-1, g.shape[-1]), x.reshape(-1, x.shape[-1])
    if not (chances := np.square(g).sum(1, np.float64)).any():
        return None
    if geometry is None:
        effects = chances * np.square(flat, dtype=np.float64).sum(1)
        flat, chances = flat[chances > 0], chances / chances.sum() + effects / (effects.sum() or 1)
    chances = chances / chances.sum() + (chances > 0) / np.count_nonzero(chances) / 2
    chosen = np.sort(random.choice(len(g), count, p=(chances := chances / chances.sum())))

    window = site.weight.shape[len(site.steps) : -2] if geometry else ()
    groups = group_count(site.node)
    picked, columns = patches.pick(x.shape, window, geometry, np.arange)[1], np.arange(g.shape[1])
    if groups == 1:
        columns = np.sort(np.random.default_rng(0).permutation(columns)[:_COLUMNS])
    g = g[:, columns] * np.float32(g.shape[1] / len(columns)) ** 0.5
    own = g[chosen] / np.sqrt(count * chances[chosen, None], dtype=np.float32)

    # A weight's error affects every row, and those effects may add up.
    padded = np.asarray(x if geometry is None else patches.padded(x, geometry))
    split, gradients, sums = g.reshape(len(g), groups, -1), [], []
    counted = np.stack([np.ones(len(g)), chances > 0]).astype(np.float32)
    for tap in picked.T:
        met = padded.reshape(-1, x.shape[-1])[tap].reshape(len(g), groups, -1)
        is_depthwise = met.shape[2] == 1  # NumPy's products of single columns are slow
        gradients.append(
            np.einsum("ngf,ngc->gfc", split, met)
            if is_depthwise
            else split.transpose(1, 2, 0) @ met.swapaxes(0, 1)
        )
        sums.append((counted @ met.reshape(len(g), -1)).reshape(2, groups, -1))
    by_weight = np.concatenate(gradients, 2).reshape(len(columns), -1), g.sum(0)
    sample, ends = patches.with_extremes(x, picked[chosen], geometry), (flat.min(0), flat.max(0))
    return LayerRows(
        sample, own, columns, *ends, *by_weight, np.concatenate(sums, 2), counted.sum(1)
    )
