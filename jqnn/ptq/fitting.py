"""Fitting a model's layers one after another, each for the inputs that it really gets.

All samples run side by side through the simulated model and pause at each layer, so memory holds
their tensors at one place of the model.
"""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn._util import digest, warn, with_steps
from jqnn.calibration.bias import correction
from jqnn.calibration.fit import Sample, fit, stacked
from jqnn.calibration.observers import observer_of
from jqnn.core import checks
from jqnn.core.qparams import QParams
from jqnn.graph.interpreter import Interpreter, Pause, Run
from jqnn.graph.ir import Graph
from jqnn.graph.ops.float_io import simulated
from jqnn.graph.passes.rules import group_count
from jqnn.graph.run import OPS, steps_of
from jqnn.graph.sites import Site
from jqnn.lowering.layers import layer_options
from jqnn.lowering.placement import insert_quantizers
from jqnn.numerics.exact import as_float
from jqnn.ops.products.convolution import Geometry
from jqnn.ops.products.float_io import Parameters, rescaled
from jqnn.ptq.calibrate import Calibration
from jqnn.spec.specs import LayerSpec, Spec

Fits = dict[Any, Parameters]  # by the weight and its settings, so that entry points can share them


class Fitter:
    """A *use* is a layer at one step of the scans around it, under the name that rules match."""

    def __init__(self, calibration: Calibration, fits: Fits) -> None:
        self._calibration, self._plan, self._fits = calibration, calibration.plan, fits
        plan = self._plan
        self._uses = {use: (s, at) for s in plan.sites.values() for use, at in s.uses.items()}
        self._specs = {
            use: plan.on_samples(s.node.layer, use) for use, (s, _) in self._uses.items()
        }
        self._keys = {use: self._key(use) for use in self._uses}
        counts = collections.Counter(self._keys.values())
        # A weight that is used again waits for all its inputs, and runs in floats until then.
        self._pooled: dict[str, list[Pause]] = {
            use: []
            for use, (site, _) in self._uses.items()
            if use in plan.sampled
            and (
                site.is_repeated
                or (counts[self._keys[use]] > 1 and self._specs[use].fits_weights_to_data)
            )
        }
        self._fitted: dict[str, Parameters] = {}

    def fit_layers(self, qparams_for: Callable[[int, Spec], QParams]) -> None:
        plan, pooled = self._plan, self._pooled
        pending = {
            use
            for use in plan.sampled
            if self._specs[use].has_static_input or self._keys[use] not in self._fits
        }
        if pending:
            values = plan.traced.values.copy()
            graph = insert_quantizers(
                plan.graph, values, plan.placement, qparams_for, plan.recipe.numerics
            )
            runs = self._runs(graph, values.constants)
            self._in_order(runs, self._runs(plan.graph, values.constants), pending)
        for use in (use for use in self._uses if use not in self._fitted):
            alike = (seen for u, seen in pooled.items() if self._keys[u] == self._keys[use])
            self._fit(use, pooled.get(use, []), [_sample(each) for seen in alike for each in seen])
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
        return {name: self._table(name) for name in self._plan.tables.keys() - found.keys()} | found

    def _runs(self, graph: Graph, constants: Any) -> list[Run]:
        plan = self._plan
        stops = {site.node.output for site in plan.sites.values()}
        return [
            Interpreter(
                constants, plan.traced.signature.sizes([x.shape for x in inputs]), stops
            ).run(graph, list(map(jnp.asarray, inputs)))
            for inputs in self._calibration.samples
        ]

    def _in_order(self, runs: list[Run], float_runs: list[Run], pending: set[str]) -> None:
        def resumed(run: Run, y: Array | None) -> Any:
            try:
                while (use := _use(pause := run.send(y))) in self._pooled or self._uses[use][
                    0
                ].is_repeated:
                    self._pooled.get(use, []).append(pause)
                    y = _in_floats(pause)
            except StopIteration:
                return None
            return pause

        def float_input(index: int, use: str) -> Array:
            pause = behind[index] or next(float_runs[index])
            while _use(pause) != use:
                pause = float_runs[index].send(_in_floats(pause))
            behind[index] = pause
            return as_float(pause.arguments[0])

        pauses, behind = [resumed(run, None) for run in runs], [None] * len(runs)  # type: list[Any], list[Any]
        while pauses and pauses[0] is not None:
            use = _use(pauses[0])
            inputs = list(map(_sample, pauses)) if use in pending else []
            if self._follows_floats(use):
                inputs = [each._replace(exact=float_input(i, use)) for i, each in enumerate(inputs)]
            self._fit(use, pauses, inputs)
            del inputs
            pending.discard(use)
            if not pending:
                break
            for index, run in enumerate(runs):
                pauses[index] = resumed(
                    run, jax.block_until_ready(self._simulated(use, pauses[index]))
                )

    def _follows_floats(self, use: str) -> bool:
        """Whether a weight makes up for the error that static ranges leave in its input."""
        (site, _), spec = self._uses[use], self._plan.specs[use]
        is_plain = site.node.op in ("conv", "linear") and use not in self._plan.all_sites.tables
        return is_plain and spec.has_static_input and spec.weights.rounding == "gptq"

    def _simulated(self, use: str, pause: Pause) -> Array:
        site, rounding = self._uses[use][0], self._specs[use].activations
        node = site.node.replace(
            options=layer_options(site, rounding.input_format(self._plan.recipe.numerics))
        )
        inputs = _inputs(pause) | self._fitted[use]._asdict()
        return _simulated(inputs, node.op, tuple(pause.runner.options(node).items()))

    def _key(self, use: str) -> Any:
        (site, at), spec = self._uses[use], self._specs[use]
        if site.weight is None:
            return use
        settings = spec if spec.fits_weights_to_data else spec.weights
        return self._plan.all_sites.digest(site.node.layer, at), site.node.op, settings

    def _fit(self, use: str, own: Sequence[Pause], all_inputs: Sequence[Sample]) -> None:
        (site, at), spec, name = self._uses[use], self._specs[use], self._uses[use][0].node.layer
        operands = {
            operand: [_inputs(pause)[operand] for pause in own if use in self._plan.sampled]
            for operand in ("input", "other")[: 2 if site.weight is None else 1]
        }
        if not all(bool(jnp.isfinite(x).all()) for each in operands.values() for x in each):
            raise ValueError(
                f"the calibration data makes the model compute NaN or infinity, first in the input "
                f"of layer {use!r}"
            )
        found = Parameters()
        if site.weight is not None:
            found = self._weights(use, all_inputs if spec.fits_weights_to_data else [])
            terms = [self._plan.bias(name), found.bias]
            if (sums := self._calibration.statistics.input_sums.get(name)) and self._plan.specs[
                use
            ].correct_bias != spec.correct_bias:
                rows = site.weight[at].reshape(-1, site.weight.shape[-1]).T
                terms.append(correction(found.weight, rows, sums.mean(group_count(site.node))))
            if terms := [np.asarray(term, np.float64) for term in terms if term is not None]:
                found = found._replace(bias=jnp.asarray(sum(terms), jnp.float32))
        for operand, seen in operands.items() if spec.has_static_input else ():
            if not (seen := [x for x in seen if x.size]):
                warn(
                    f"no calibration sample reaches layer {use!r}, so it finds the range of its "
                    "input as it runs. Give batches that take every branch"
                )
            elif checks.is_float(seen[0]):
                found = found._replace(
                    **{f"{operand}_range": _range(spec.activations, seen, found)}
                )
        self._fitted[use] = found

    def _weights(self, use: str, inputs: Sequence[Sample]) -> Parameters:
        (site, at), spec, key = self._uses[use], self._specs[use], self._keys[use]
        numerics, last_fits = self._plan.recipe.numerics, self._plan.planner.last_fits
        # A sweep changes few layers from one recipe to the next.
        if (
            not spec.fits_weights_to_data
            and (last := last_fits.get(key[:2]))
            and last[0] == (key, numerics)
        ):
            self._fits.setdefault(key, last[1])
        if key not in self._fits:
            kind = {
                "is_table": use in self._plan.all_sites.tables,
                "has_experts": site.node.op == "experts",
            }
            try:
                found = fit(
                    site.weight[at].astype(np.float32, copy=False),
                    inputs,
                    spec,
                    numerics=numerics,
                    **kind,
                )
            except ValueError as error:
                raise ValueError(f"layer {use!r}: {error}") from error
            self._fits[key] = _completed(found, site, spec)
            last_fits[key[:2]] = (key, numerics), self._fits[key]
        return self._fits[key]

    def _table(self, name: str) -> Parameters:
        """A table that is no head here may be one in another entry point."""
        table, weights = self._plan.tables[name].lookups[0].weight, self._plan.specs[name].weights
        rows = table.reshape(-1, table.shape[-1])
        key = digest(rows), "linear", weights
        key = next((other for other in self._fits if other[:2] == key[:2]), key)
        if key not in self._fits:
            spec = LayerSpec(correct_bias=False, weights=weights.replace(rounding="nearest"))
            self._fits[key] = fit(rows.T, [], spec)
        return self._fits[key]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _simulated(inputs: dict[str, Any], op: str, options: Any) -> Array:
    return simulated(op, inputs, dict(options))


def _use(pause: Pause) -> str:
    steps = pause.arguments[len(pause.arguments) - len(steps_of(pause.node)) :]
    return with_steps(pause.node.layer, map(int, steps))


def _inputs(pause: Pause) -> dict[str, Any]:
    return dict(zip(OPS[pause.node.op].inputs, pause.arguments, strict=False))


def _in_floats(pause: Pause) -> Array:
    return pause.runner.call(pause.node, pause.arguments)[0]


def _sample(pause: Pause) -> Sample:
    inputs, geometry = _inputs(pause), pause.runner.options(pause.node).get("geometry")
    x, route = as_float(inputs["input"]), inputs.get("route")
    if "route" in inputs:
        route = np.arange(len(x)).reshape(-1, *(1,) * (x.ndim - 2)) if route is None else route
        route = np.broadcast_to(route, x.shape[:-1])
    return Sample(x, geometry and Geometry(*geometry), route=route)


def _range(spec: Spec, seen: Sequence[Array], fitted: Parameters) -> Array:
    state = (observer := observer_of(spec)).init()
    for x in seen:
        state = observer.update(state, rescaled(x, fitted.input_shift, fitted.input_gain))
    return jnp.stack(observer.finish(state)) * np.float32(spec.clip)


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
