"""Rounding the mixed layers one after another, each for the inputs that it really gets.

All samples run side by side and pause at each layer, so memory holds their tensors at one place
of the model. A scan over stacked layers is stepped through here, and stays a scan in the result.
"""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn._util import warn
from jqnn.calibration.coding import nearest
from jqnn.calibration.layer import Fitted, Sample, fit
from jqnn.core.convert import to_reals
from jqnn.core.qtensor import QTensor
from jqnn.graph.interpreter import Pause, Run, Stepper
from jqnn.graph.ir import Graph, Node
from jqnn.graph.ops.float_io import InputCoding, rescaled
from jqnn.graph.passes.nested import Site
from jqnn.graph.passes.rules import group_count
from jqnn.lowering.mixing import Mixed, mix
from jqnn.model.entries import digest
from jqnn.model.qmodel import Program, QModel
from jqnn.numerics.exact import as_float
from jqnn.ops.products.convolution import Geometry
from jqnn.ptq.mixed_plan import needs_data
from jqnn.ptq.plan import Plan
from jqnn.spec.recipe import code_bits, observer_of, weight_coding

Fits = dict[Any, Fitted]  # by the weight and its settings, so that entry points can share them

_PRECISIONS = ("default", "high", "highest")


class _Use(NamedTuple):
    layer: str
    steps: tuple[int, ...]


class Mixer:
    """Takes a program whose mixed layers and tables are still float: `calibrate`, then `model`."""

    def __init__(self, plan: Plan, program: Program, constants: dict[int, Any], fits: Fits) -> None:
        self._plan, self._program, self._constants = plan, program, constants
        self._fits, self._held = fits, dict[_Use, tuple[Any, ...]]()
        self._keys = {
            _Use(name, steps): (digest(site.weight[steps].T), plan.settings[name], site.node.op)
            for name, site in plan.mixed.items()
            for steps in np.ndindex(site.steps)
        }
        self._unreached: set[str] = set()

    def calibrate(self, samples: Sequence[list[Any]]) -> None:
        program, constants = self._program, self._constants
        plan, counts = self._plan, collections.Counter(self._keys.values())
        # A weight that is used again waits for all its inputs, and runs in floats until then.
        gathered: dict[_Use, list[Sample]] = {
            use: []
            for use, key in self._keys.items()
            if needs_data(plan.settings[use.layer])
            and (plan.mixed[use.layer].is_repeated or counts[key] > 1)
        }
        pending = {use for use in self._keys if self._looks_at_data(use)}
        stops = {node.output for node in program.graph.walk() if node.layer in plan.mixed}

        def resumed(run: Run, y: Array | None) -> Pause | None:
            try:
                while (use := self._use(pause := run.send(y))) in gathered or (
                    plan.mixed[use.layer].is_repeated
                ):
                    gathered.get(use, []).append(_sample(pause))
                    (y,) = pause.runner.call(pause.node, pause.arguments)
            except StopIteration:
                return None
            return pause

        runs = [
            Stepper(constants, program.signature.sizes([x.shape for x in inputs]), stops).run(
                program.graph, list(map(jnp.asarray, inputs))
            )
            for inputs in (samples if pending else ())
        ]
        pauses: list[Any] = [resumed(run, None) for run in runs]
        while pauses and pauses[0] is not None:
            use = self._use(pauses[0])
            inputs = list(map(_sample, pauses))
            self._decide(use, inputs, inputs)
            del inputs
            pending.discard(use)
            if not pending:
                break
            node = pauses[0].node.replace(**self._op(use.layer))
            for index, run in enumerate(runs):
                arguments = [pauses[index].arguments[0], *self._held[use]]
                (y,) = pauses[index].runner.call(node, arguments)
                pauses[index] = resumed(run, jax.block_until_ready(y))

        for use in (use for use in self._keys if use not in self._held):
            alike = (seen for u, seen in gathered.items() if self._keys[u] == self._keys[use])
            self._decide(use, gathered.get(use, []), [each for seen in alike for each in seen])

    def model(self) -> QModel:
        graph, constants = self._program.graph, self._constants
        if self._plan.mixed or self._plan.tables:
            used = (value for node in graph.walk() for value in node.outputs)
            first_free = 1 + max(*used, *constants, len(self._plan.traced.values.types))
            graph = mix(graph, constants, self._replacements(graph), first_free)
        return QModel(dataclasses.replace(self._program, graph=graph), constants)

    def _replacements(self, graph: Graph) -> dict[int, Mixed]:
        """The mixed op for each float node of the integer program."""
        plan, new = self._plan, dict[int, Mixed]()
        stacks: dict[Any, Any] = {}  # by identity, so that two scans share one stack

        def stacked(parts: Sequence[Any], steps: tuple[int, ...]) -> Any:
            if (key := (steps, *map(id, parts))) not in stacks:
                stacks[key] = _stacked(parts, steps) if steps else parts[0]
            return stacks[key]

        if self._unreached:
            warn(
                f"no calibration sample reaches layer {min(self._unreached)!r}, so it finds the "
                "range of its input as it runs. Give batches that take every branch"
            )
        for node in (node for node in graph.walk() if node.layer in plan.mixed):
            steps = plan.mixed[node.layer].steps
            each = [self._held[_Use(node.layer, at)] for at in np.ndindex(steps)]
            held = tuple(stacked(parts, steps) for parts in zip(*each, strict=True))
            new[node.output] = Mixed(
                **self._op(node.layer), held=held, layer=node.layer, scans=len(steps)
            )
        for name, (lookups, head) in plan.tables.items():
            fitted = self._fits[self._keys[_Use(head, ())]] if head else self._table(name)
            for site in lookups:
                layer = name if head is None and site is lookups[0] else ""
                held = fitted.rows, fitted.gain
                new[site.node.output] = Mixed("mixed.embed", _lookup_options(site), held, layer)
        return new

    def _table(self, name: str) -> Fitted:
        """A table that is no head here may be one in another entry point."""
        table = self._plan.tables[name].lookups[0].weight
        key = digest(table), self._plan.settings[name], "linear"
        key = next((other for other in self._fits if other[::2] == key[::2]), key)
        if key not in self._fits:
            coding = weight_coding(self._plan.settings[name])
            self._fits[key] = Fitted(nearest(table.astype(np.float32, copy=False), coding))
        return self._fits[key]

    def _use(self, pause: Pause) -> _Use:
        scans = len(self._plan.mixed[pause.node.layer].steps)
        return _Use(pause.node.layer, pause.steps[len(pause.steps) - scans :])

    def _looks_at_data(self, use: _Use) -> bool:
        settings = self._plan.settings[use.layer]
        is_static = settings.activations.mode == "static"
        return is_static or (needs_data(settings) and self._keys[use] not in self._fits)

    def _coding(self, name: str) -> InputCoding | None:
        own = self._plan.settings[name].activations
        if own.mode == "float":
            return None
        return InputCoding(own.dtype, own.symmetric, code_bits(own), self._plan.recipe.numerics)

    def _op(self, name: str) -> dict[str, Any]:
        site, coding = self._plan.mixed[name], self._coding(name)
        options = {"codes": coding and dataclasses.astuple(coding)}
        options["dtype"] = site.node.options["dtype"]
        if precision := site.node.options["precision"]:
            is_pair = isinstance(precision, tuple)
            options["precision"] = max(precision, key=_PRECISIONS.index) if is_pair else precision
        if site.node.op == "conv":
            options["window"] = site.weight.shape[len(site.steps) : -2]
            options["geometry"] = site.node.options["geometry"]
        return {"op": f"mixed.{site.node.op}", "options": options}

    def _decide(self, use: _Use, own: Sequence[Sample], all_uses: Sequence[Sample]) -> None:
        site, settings = self._plan.mixed[use.layer], self._plan.settings[use.layer]
        if not all(bool(jnp.isfinite(sample.x).all()) for sample in own):
            raise ValueError(
                f"the calibration data makes the model compute NaN or infinity, first in the input "
                f"of layer {use.layer!r}"
            )
        if self._keys[use] not in self._fits:
            try:
                self._fits[self._keys[use]] = _completed(self._fit(use, all_uses), site, settings)
            except ValueError as error:
                raise ValueError(f"layer {use.layer!r}: {error}") from error
        rows, correction, shift, gain = self._fits[self._keys[use]]
        bias = self._plan.traced.values.constants.get(site.node.inputs[2])  # type: ignore[arg-type]
        terms = [as_float(term) for term in (bias, correction) if term is not None]
        span = None
        if settings.activations.mode == "static":
            own = [sample for sample in own if sample.x.size]
            self._unreached.update(() if own else [use.layer])
            span = _span(settings.activations, own, shift, gain) if own else None
        total = functools.reduce(jnp.add, terms) if terms else None
        self._held[use] = rows, total, shift, gain, span

    def _fit(self, use: _Use, inputs: Sequence[Sample]) -> Fitted:
        site, settings = self._plan.mixed[use.layer], self._plan.settings[use.layer]
        weight = site.weight[use.steps].astype(np.float32, copy=False)
        if not inputs or not needs_data(settings):
            return Fitted(nearest(weight.reshape(-1, weight.shape[-1]).T, weight_coding(settings)))
        coding, is_static = self._coding(use.layer), settings.activations.mode == "static"
        return fit(
            weight,
            group_count(site.node),
            inputs,
            weight_coding(settings),
            rounding=settings.weights.rounding,
            rescale=settings.rescale,
            activations=None if coding is None else _Simulated(coding, is_static),
            corrects_bias=settings.correct_bias,
            is_table=use.layer in self._plan.tables,
        )


@dataclasses.dataclass(frozen=True)
class _Simulated:
    coding: InputCoding
    is_static: bool

    def __call__(self, x: Array) -> Array:
        span = jnp.stack([x.min(), x.max()]) if self.is_static else None
        return to_reals(self.coding.rounded(x, span))


def _sample(pause: Pause) -> Sample:
    geometry = pause.runner.options(pause.node).get("geometry")
    return Sample(as_float(pause.arguments[0]), geometry and Geometry(*geometry))


def _span(settings: Any, inputs: Sequence[Sample], shift: Any, gain: Any) -> Array:
    observer = observer_of(settings)
    state = observer.init()
    for sample in inputs:
        state = observer.update(state, rescaled(sample.x, shift, gain))
    return jnp.stack(observer.finish(state)) * np.float32(settings.clip)


def _stacked(parts: Sequence[Any], steps: tuple[int, ...]) -> Any:
    """One of the things that each step of a layer holds, for all the steps."""
    if any(part is None for part in parts):
        return None
    whole = jax.tree.map(lambda *x: jnp.stack(x).reshape(*steps, *x[0].shape), *parts)
    # Moving it turns stack dimensions into axes of its parameters, as a file holds them.
    return whole[:] if isinstance(whole, QTensor) else whole


def _completed(fitted: Fitted, site: Site, settings: Any) -> Fitted:
    """With idle values where the data called for none, so that it never decides the program."""
    rows, bias, shift, gain = fitted
    channels = site.weight.shape[-2] * group_count(site.node)
    rescales = settings.rescale != "none"
    shifts = rescales and site.node.op == "linear"
    if bias is None and (shifts or settings.correct_bias):
        bias = jnp.zeros(len(rows), jnp.float32)
    if shift is None and shifts:
        shift = jnp.zeros(channels, jnp.float32)
    if gain is None and rescales:
        gain = jnp.ones(channels, jnp.float32)
    return Fitted(rows, bias, shift, gain)


def _lookup_options(site: Site) -> Mapping[str, Any]:
    node: Node = site.node
    collapsed = node.options["axes"][1]
    row = tuple(size for axis, size in enumerate(node.options["sizes"]) if axis not in collapsed)
    return {"row": row, "fill": node.options.get("fill"), "dtype": str(site.weight.dtype)}
