"""Fitting a model's layers one after another, each for the inputs that it really gets.

All samples run side by side through the simulated model and pause at each layer, so memory holds
their tensors at one place of the model.
"""

import collections
import functools
from collections.abc import Callable, Iterator, Sequence, Set
from itertools import starmap
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn._util import digest, warn
from jqnn.calibration.bias import correction
from jqnn.calibration.fit import Sample, fit, stacked
from jqnn.calibration.observers import observer_of
from jqnn.calibration.rescaling import Rescaling
from jqnn.calibration.slabs import rule_of
from jqnn.core import checks
from jqnn.core.qparams import QParams
from jqnn.graph.builder import on_device
from jqnn.graph.dims import Sizes
from jqnn.graph.interpreter import Interpreter, Pause
from jqnn.graph.ir import Graph
from jqnn.graph.ops.float_io import simulated
from jqnn.graph.passes.rules import group_count
from jqnn.graph.sites import Site
from jqnn.lowering.layers import layer_options
from jqnn.lowering.placement import insert_quantizers
from jqnn.ops.products.float_io import Parameters, rescaled
from jqnn.ptq.calibrate import Calibration
from jqnn.ptq.fitting.blocks import BlockError, ahead, block_results
from jqnn.ptq.fitting.gains import sharing_gain
from jqnn.ptq.fitting.runs import PausedRun, sample_at
from jqnn.ptq.fitting.tuning import tuned
from jqnn.ptq.plan import Use
from jqnn.spec.methods import attribute
from jqnn.spec.specs import LayerSpec, Spec

Fits = dict[Any, Parameters]  # by the weight and its settings, so that entry points can share them
Pair = tuple[PausedRun, PausedRun]  # of the quantized model, and of the float one


class Fitter:
    """Fits the parameters of each layer of one plan. `fits` is shared between entry points."""

    def __init__(self, calibration: Calibration, fits: Fits) -> None:
        self._calibration, self._plan, self._fits = calibration, calibration.plan, fits
        self._uses, self._fitted = self._plan.uses, dict[str, Parameters]()
        self.narrowed: list[str] = []  # the layers whose ranges leave some rows out
        # For each use and operand with a static range, the mean of each sample's extremes.
        self.extremes: dict[tuple[str, str], np.ndarray] = {}
        self._keys = {name: self._key(use) for name, use in self._uses.items()}
        counts = collections.Counter(self._keys.values())
        # A weight that is used again waits for all its inputs, and runs in floats until then.
        self._pooled = {
            name
            for name, use in self._uses.items()
            if use.site.is_repeated
            or (counts[self._keys[name]] > 1 and use.on_samples.fits_weights_to_data)
        }
        self._stops = {site.node.output for site in self._plan.sites.values()}
        self._values = self._plan.traced.values.copy()

    def fit_layers(self, qparams_for: Callable[[int, Spec], QParams]) -> None:
        plan, runs = self._plan, list[Pair]()
        pending = {
            name
            for name, use in self._uses.items()
            if use.on_samples.has_static_input
            or (use.reads_samples and self._keys[name] not in self._fits)
        }
        if pending:
            placed = plan.placement, qparams_for, plan.recipe.numerics
            graphs = insert_quantizers(plan.graph, self._values, *placed), plan.graph
            kept = {name for name in self._pooled if self._uses[name].reads_samples}
            for inputs in map(on_device, self._calibration.samples.fitting):
                sizes = plan.traced.signature.sizes([x.shape for x in inputs])
                runs.append(self._pair([(graph, inputs) for graph in graphs], sizes, kept))
            self._in_order(runs, pending)
        if any(map(self._follows_floats, pending)):
            for _, exact in runs:
                exact.at(None)
        for name in (name for name in self._uses if name not in self._fitted):
            alike = [other for other in self._uses if self._keys[other] == self._keys[name]]
            inputs = [x for other in alike for pair in runs for x in _pooled(pair, other)]
            self._fit(name, [pause for own, _ in runs for pause in own.seen[name]], inputs)

    def parameters(self) -> dict[str, Parameters]:
        """Return the parameters of each site, stacked over its steps, and of each table."""
        found, stacks = {}, dict[Any, Any]()

        def of_all_steps(parts: Sequence[Any], steps: tuple[int, ...]) -> Any:
            # By identity, so that two scans share one stack.
            if (key := (steps, *map(id, parts))) not in stacks:
                if len({np.shape(part) for part in parts}) > 1:
                    raise ValueError(
                        f"layer {name!r}: the transform must give all steps the same parts"
                    )
                stacks[key] = None if any(p is None for p in parts) else stacked(parts, steps)
            return stacks[key]

        for name, site in self._plan.sites.items():
            each = zip(*map(self._fitted.__getitem__, site.uses), strict=True)
            found[name] = Parameters(*(of_all_steps(parts, site.steps) for parts in each))
        return found | {name: self._table(name) for name in self._plan.tables if name not in found}

    def _pair(self, calls: Sequence[tuple[Graph, Any]], sizes: Sizes, kept: Set[str]) -> Pair:
        own, exact = (
            Interpreter(self._values.constants, sizes, self._stops).run(*call) for call in calls
        )
        followed = set(filter(self._follows_floats, kept))
        return PausedRun(own, self._pooled, kept), PausedRun(exact, self._pooled, followed)

    def _in_order(self, runs: Sequence[Pair], pending: set[str], tunes: bool = True) -> None:
        """Fit the `pending` layers that the runs meet, and take them from that set."""
        for own, _ in runs:
            own.resume()
        while runs and runs[0][0].pause is not None:
            name = runs[0][0].pause.name
            if name in pending and tunes and self._tuner(name):
                self._fit_block([(own.at(name), exact.at(name)) for own, exact in runs], pending)
            elif name in pending:
                follows = self._follows_floats(name)
                pauses = [
                    (own.at(name), exact.at(name) if follows else None) for own, exact in runs
                ]
                self._fit(name, [own for own, _ in pauses], list(starmap(sample_at, pauses)))
                del pauses
            elif name not in self._fitted:
                self._fit(name, [], [])
            pending.discard(name)
            if not pending and tunes:
                break
            for own, _ in runs:
                own.resume(jax.block_until_ready(self._simulated(name, own.at(name))))

    def _follows_floats(self, name: str) -> bool:
        """Whether a weight compensates for the error of earlier layers. A table never does."""
        site, _, _, spec = self._uses[name]
        is_table = name in self._plan.all_sites.tables
        return site.weight is not None and not is_table and spec.weights.reads == "outputs"

    def _tuner(self, name: str) -> Any:
        is_open = self._follows_floats(name) and self._keys[name] not in self._fits
        return is_open and attribute(rule_of(self._uses[name].spec.weights), "tune")

    def _fit_block(self, pauses: Sequence[tuple[Pause, Pause]], pending: set[str]) -> None:
        """Fit the layers of the block that starts here, then let their rules tune them together."""
        first, numerics = pauses[0][1], self._plan.recipe.numerics
        results = block_results(first.graph, first.node, self._values)
        tuners = {name: self._tuner(name) for name in pending - self._pooled}
        fitted = {*self._fitted}
        runs = [
            self._pair([ahead(each, results) for each in pair], pair[0].runner.sizes, set())
            for pair in pauses
        ]
        self._in_order(runs, pending, tunes=False)
        names = [name for name in self._fitted if name not in fitted]
        for tune in dict.fromkeys(filter(None, map(tuners.get, names))):
            layers = {
                site.node.output: (layer_options(site, spec, numerics), self._fitted[name])
                for name in names
                for site, _, _, spec in [self._uses[name]]
            }
            error = BlockError(pauses, results, self._values.constants, layers)
            own = {n: (self._uses[n], self._fitted[n]) for n in names if tuners.get(n) == tune}
            for name, weight in tuned(tune, own, error, numerics).items():
                self._fitted[name] = self._fitted[name]._replace(weight=weight)
                self._fits[self._keys[name]] = self._fits[self._keys[name]]._replace(weight=weight)

    def _simulated(self, name: str, pause: Pause) -> Array:
        site, _, _, spec = self._uses[name]
        node = site.node.replace(options=layer_options(site, spec, self._plan.recipe.numerics))
        inputs = pause.inputs | self._fitted[name]._asdict()
        return _simulated(inputs, node.op, tuple(pause.runner.options(node).items()))

    def _key(self, use: Use) -> Any:
        site, at, _, spec = use
        if site.weight is None:
            return site.node.layer, at
        settings = spec if spec.fits_weights_to_data else spec.weights
        return self._plan.all_sites.digest(site.node.layer, at), site.node.op, settings

    def _fit(self, name: str, own: Sequence[Pause], all_inputs: Sequence[Sample]) -> None:
        site, _, _, spec = self._uses[name]
        names = ("input", "other") if site.weight is None else ("input",)
        operands = {operand: [pause.inputs[operand] for pause in own] for operand in names}
        if not all(bool(jnp.isfinite(x).all()) for each in operands.values() for x in each):
            raise ValueError(
                f"the calibration data makes the model compute NaN or infinity, first in the input "
                f"of layer {name!r}"
            )
        given = dict(operands)
        inliers = self._calibration.inliers.get(name) if self._uses[name].spec.is_robust else None
        if inliers is not None and own:
            seen, operands["input"] = operands["input"], inliers.replaced(operands["input"])
            self.narrowed += [name] * (operands["input"][0] is not seen[0])
        if inliers is not None and all_inputs:
            pairs = zip(all_inputs, inliers.replaced([each.x for each in all_inputs]), strict=True)
            all_inputs = [each._replace(x=x) for each, x in pairs]
        found = Parameters() if site.weight is None else self._with_bias(name, all_inputs)
        for operand, seen in operands.items() if spec.has_static_input else ():
            if not (seen := [x for x in seen if x.size]):
                warn(
                    f"no calibration sample reaches layer {name!r}, so it finds the range of its "
                    "input as it runs. Give batches that take every branch"
                )
            elif checks.is_float(seen[0]):
                found = found._replace(**{f"{operand}_range": _range(spec, seen, found)})
                if self._plan.traced.values.training:
                    self.extremes[name, operand] = _mean_extremes(given[operand], found)
        self._fitted[name] = found

    def _with_bias(self, name: str, inputs: Sequence[Sample]) -> Parameters:
        """Fit the weight, and add all the bias corrections to the layer's own bias."""
        use, found = self._uses[name], self._weight(name, inputs)
        terms = [self._plan.bias(use.site.node.layer), found.bias]
        if use.has_streamed_mean:
            groups = group_count(use.site.node)
            mean = self._calibration.mean_input(name, groups)
            rows = use.site.weight.reshape(-1, use.site.weight.shape[-1]).T
            own = Rescaling(*jax.device_get(found.changes))
            rows = np.asarray(own.rows(rows, groups))
            mean = np.asarray(
                own._replace(gain=None if own.gain is None else 1 / own.gain).rows(mean, groups)
            )
            terms.append(correction(found.weight, rows, mean))
        terms = [np.asarray(term, np.float64) for term in terms if term is not None]
        return found._replace(bias=jnp.asarray(sum(terms), jnp.float32) if terms else None)

    def _weight(self, name: str, inputs: Sequence[Sample]) -> Parameters:
        (site, at, _, spec), key = self._uses[name], self._keys[name]
        numerics, last_fits = self._plan.recipe.numerics, self._plan.planner.last_fits
        # A sweep changes few layers from one recipe to the next.
        self._fits.update(last_fits.get((*key[:2], numerics), {}))
        if key not in self._fits:
            kernel, is_table = site.weight[at], name in self._plan.all_sites.tables
            try:
                shared = sharing_gain(self._plan, site) if spec.rescale == "foldable" else []
                has_experts = site.node.op == "experts"
                found = fit(kernel, inputs, spec, numerics, is_table, has_experts, shared)
            except ValueError as error:
                raise ValueError(f"layer {name!r}: {error}") from error
            self._fits[key] = _completed(found, site, spec)
            if not spec.fits_weights_to_data:
                last_fits[*key[:2], numerics] = {key: found}
        return self._fits[key]

    def _table(self, name: str) -> Parameters:
        """Fit a table, or reuse its fit from another entry point in which it is the head."""
        table, weights = self._plan.tables[name].lookups[0].weight, self._plan.specs[name].weights
        rows = table.reshape(-1, table.shape[-1])
        key = digest(rows), "linear", weights
        key = next((other for other in self._fits if other[:2] == key[:2]), key)
        if key not in self._fits:
            self._fits[key] = fit(rows.T, [], LayerSpec(correct_bias=False, weights=weights))
        return self._fits[key]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _simulated(inputs: dict[str, Any], op: str, options: Any) -> Array:
    return simulated(op, inputs, dict(options))


def _pooled(pair: Pair, name: str) -> Iterator[Sample]:
    """Yield a layer's samples, with the float model's inputs if it ran the layer as often."""
    own, exact = (run.seen[name] for run in pair)
    return map(sample_at, own, exact if len(exact) == len(own) else [None] * len(own))


def _range(spec: LayerSpec, seen: Sequence[Array], fitted: Parameters) -> Array:
    state = (observer := observer_of(spec.activations)).init()
    for x in seen:
        state = observer.update(state, rescaled(x, *fitted.changes))
    return jnp.stack(observer.finish(state)) * np.float32(spec.activations.clip)


def _mean_extremes(seen: Sequence[Array], fitted: Parameters) -> np.ndarray:
    each = (np.asarray(rescaled(x, *fitted.changes)) for x in seen if x.size)
    return np.mean([(x.min(), x.max()) for x in each], 0)


def _completed(fitted: Parameters, site: Site, spec: LayerSpec) -> Parameters:
    """Fill in neutral gains and shifts, so that the data never decides the program's structure."""
    if spec.rescale == "none":
        return fitted
    channels = site.weight.shape[-2] * group_count(site.node)
    idle = {"input_gain": jnp.ones(channels, jnp.float32)}
    if site.node.op != "conv":
        idle["input_shift"] = jnp.zeros(channels, jnp.float32)
        idle["bias"] = jnp.zeros(fitted.weight.shape[:-1], jnp.float32)
    return fitted._replace(**{name: x for name, x in idle.items() if getattr(fitted, name) is None})
