"""Fitting a model's layers one after another, each for the inputs that it really gets.

All samples run side by side through the simulated model and pause at each layer, so memory holds
their tensors at one place of the model.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Sequence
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
from jqnn.core import checks
from jqnn.core.qparams import QParams
from jqnn.graph.builder import Values, on_device
from jqnn.graph.interpreter import Interpreter, Pause, Run
from jqnn.graph.ir import Graph
from jqnn.graph.ops.float_io import simulated
from jqnn.graph.passes.rules import group_count
from jqnn.graph.sites import Site
from jqnn.lowering.layers import layer_options
from jqnn.lowering.placement import insert_quantizers
from jqnn.numerics.exact import as_float
from jqnn.ops.products.convolution import Geometry
from jqnn.ops.products.float_io import Parameters, rescaled
from jqnn.ptq.calibrate import Calibration
from jqnn.ptq.plan import Use
from jqnn.spec.specs import LayerSpec, Spec

Fits = dict[Any, Parameters]  # by the weight and its settings, so that entry points can share them


class Fitter:
    def __init__(self, calibration: Calibration, fits: Fits) -> None:
        self._calibration, self._plan, self._fits = calibration, calibration.plan, fits
        self._uses, self._fitted = self._plan.uses, dict[str, Parameters]()
        self.narrowed: list[str] = []  # the layers whose ranges leave some rows out
        # For each use and operand with a static range, the mean of each sample's extremes.
        self.extremes: dict[tuple[str, str], np.ndarray] = {}
        self._keys = {name: self._key(use) for name, use in self._uses.items()}
        counts = collections.Counter(self._keys.values())
        # A weight that is used again waits for all its inputs, and runs in floats until then.
        self._pooled: dict[str, list[Pause]] = {}
        for name, use in self._uses.items():
            is_shared = counts[self._keys[name]] > 1 and use.on_samples.fits_weights_to_data
            self._pooled |= {name: []} if use.site.is_repeated or is_shared else {}

    def fit_layers(self, qparams_for: Callable[[int, Spec], QParams]) -> None:
        plan, pooled, values = self._plan, self._pooled, self._plan.traced.values.copy()
        pending = {
            name
            for name, use in self._uses.items()
            if use.on_samples.has_static_input
            or (use.reads_samples and self._keys[name] not in self._fits)
        }
        if pending:
            numerics = plan.recipe.numerics
            graph = insert_quantizers(plan.graph, values, plan.placement, qparams_for, numerics)
            self._in_order(
                *(self._runs(each, values) for each in (graph, plan.graph)), pending=pending
            )
        for name in (name for name in self._uses if name not in self._fitted):
            alike = (
                seen for other, seen in pooled.items() if self._keys[other] == self._keys[name]
            )
            self._fit(
                name, pooled.get(name, []), [_sample(each) for seen in alike for each in seen]
            )
        pooled.clear()

    def parameters(self) -> dict[str, Parameters]:
        """Each site's, for all its steps, and each table's."""
        found, stacks = {}, dict[Any, Any]()

        def of_all_steps(parts: Sequence[Any], steps: tuple[int, ...]) -> Any:
            # By identity, so that two scans share one stack.
            if (key := (steps, *map(id, parts))) not in stacks:
                stacks[key] = None if any(p is None for p in parts) else stacked(parts, steps)
            return stacks[key]

        for name, site in self._plan.sites.items():
            each = zip(*map(self._fitted.__getitem__, site.uses), strict=True)
            found[name] = Parameters(*(of_all_steps(parts, site.steps) for parts in each))
        return found | {name: self._table(name) for name in self._plan.tables if name not in found}

    def _runs(self, graph: Graph, values: Values) -> list[Run]:
        stops, runs = {site.node.output for site in self._plan.sites.values()}, []
        for inputs in self._calibration.samples.fitting:
            sizes = self._plan.traced.signature.sizes([x.shape for x in inputs])
            runs.append(Interpreter(values.constants, sizes, stops).run(graph, on_device(inputs)))
        return runs

    def _in_order(self, runs: list[Run], float_runs: list[Run], *, pending: set[str]) -> None:
        def resumed(run: Run, y: Any) -> Any:
            with contextlib.suppress(StopIteration):
                while (name := (pause := run.send(y)).name) in self._pooled:
                    self._pooled[name] += [pause] if self._uses[name].reads_samples else []
                    y = pause.results()
                return pause

        def float_input(index: int, name: str) -> Array:
            pause = float_pauses.get(index) or next(float_runs[index])
            while pause.name != name:
                pause = float_runs[index].send(pause.results())
            float_pauses[index] = pause
            return as_float(pause.arguments[0])

        pauses, float_pauses = [resumed(run, None) for run in runs], dict[int, Pause]()
        while pauses and pauses[0] is not None:
            name = pauses[0].name
            inputs = list(map(_sample, pauses)) if name in pending else []
            if self._follows_floats(name):
                inputs = [x._replace(exact=float_input(i, name)) for i, x in enumerate(inputs)]
            self._fit(name, pauses if name in pending else [], inputs)
            del inputs
            pending.discard(name)
            if not pending:
                break
            for index, run in enumerate(runs):
                y = jax.block_until_ready(self._simulated(name, pauses[index]))
                pauses[index] = resumed(run, y)

    def _follows_floats(self, name: str) -> bool:
        """Whether a weight makes up for the error that static ranges leave in its input."""
        site, _, spec, _ = self._uses[name]
        is_plain = site.node.op in ("conv", "linear") and name not in self._plan.all_sites.tables
        return is_plain and spec.has_static_input and spec.weights.rounding == "gptq"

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
        usual = self._calibration.usual.get(name) if self._uses[name].spec.is_robust else None
        if usual is not None and own:
            seen, operands["input"] = operands["input"], usual.replaced(operands["input"])
            self.narrowed += [name] * (operands["input"][0] is not seen[0])
        if usual is not None and all_inputs:
            pairs = zip(all_inputs, usual.replaced([each.x for each in all_inputs]), strict=True)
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
                    self.extremes[name, operand] = _usual_extremes(given[operand], found)
        self._fitted[name] = found

    def _with_bias(self, name: str, inputs: Sequence[Sample]) -> Parameters:
        """The weight with the layer's own bias, and all corrections of it."""
        use, found = self._uses[name], self._weight(name, inputs)
        terms = [self._plan.bias(use.site.node.layer), found.bias]
        if use.has_streamed_mean:
            groups = group_count(use.site.node)
            mean = self._calibration.mean_input(name, groups)
            rows = use.site.weight.reshape(-1, use.site.weight.shape[-1]).T
            if found.input_gain is not None:
                gain = np.asarray(found.input_gain)
                rows = Rescaling(gain=gain).rows(rows, groups)
                mean = Rescaling(gain=1 / gain).rows(mean, groups)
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
                found = fit(kernel, inputs, spec, numerics, is_table, site.node.op == "experts")
            except ValueError as error:
                raise ValueError(f"layer {name!r}: {error}") from error
            self._fits[key] = _completed(found, site, spec)
            if not spec.fits_weights_to_data:
                last_fits[*key[:2], numerics] = {key: found}
        return self._fits[key]

    def _table(self, name: str) -> Parameters:
        """A table that is no head here may be one in another entry point."""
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


def _sample(pause: Pause) -> Sample:
    inputs, geometry = pause.inputs, pause.runner.options(pause.node).get("geometry")
    x, route = as_float(inputs["input"]), inputs.get("route")
    if "route" in inputs:
        route = np.arange(len(x)).reshape(-1, *(1,) * (x.ndim - 2)) if route is None else route
        route = np.broadcast_to(route, x.shape[:-1])
    return Sample(x, geometry and Geometry(*geometry), route=route)


def _range(spec: LayerSpec, seen: Sequence[Array], fitted: Parameters) -> Array:
    state = (observer := observer_of(spec.activations)).init()
    for x in seen:
        state = observer.update(state, rescaled(x, fitted.input_shift, fitted.input_gain))
    return jnp.stack(observer.finish(state)) * np.float32(spec.activations.clip)


def _usual_extremes(seen: Sequence[Array], fitted: Parameters) -> np.ndarray:
    each = (np.asarray(rescaled(x, fitted.input_shift, fitted.input_gain)) for x in seen if x.size)
    return np.mean([(x.min(), x.max()) for x in each], 0)


def _completed(fitted: Parameters, site: Site, spec: LayerSpec) -> Parameters:
    """With idle values where the data called for none, so that it never decides the program."""
    if spec.rescale == "none":
        return fitted
    channels = site.weight.shape[-2] * group_count(site.node)
    idle = {"input_gain": jnp.ones(channels, jnp.float32)}
    if site.node.op != "conv":
        idle["input_shift"] = jnp.zeros(channels, jnp.float32)
        idle["bias"] = jnp.zeros(fitted.weight.shape[:-1], jnp.float32)
    return fitted._replace(**{name: x for name, x in idle.items() if getattr(fitted, name) is None})
