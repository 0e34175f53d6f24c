"""Calibration: one pass over the batches, for any number of recipes."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jqnn._util import warn
from jqnn.calibration.observers import MinMax, Range
from jqnn.data.batches import arguments, example_count
from jqnn.graph.passes.placement import Coding
from jqnn.graph.trace import Traced
from jqnn.workflows import diagnose
from jqnn.workflows.mixed_plan import needs_data
from jqnn.workflows.plan import Plan, Planner, Purpose
from jqnn.workflows.probe import Needs, Probe, Statistics
from jqnn.workflows.recipe import Recipe
from jqnn.workflows.shapes import Tracer


class Calibration(NamedTuple):
    """All that building a model needs."""

    plan: Plan
    statistics: Statistics
    samples: list[list[Any]]  # some of the graph's inputs, if the recipe's rounding needs them

    def range(self, value: int, coding: Coding) -> Range:
        """What an observed tensor has to cover."""
        origins = enumerate(self.plan.placement.measured.values())
        found = (self.statistics.range(at, coding) for at, origin in origins if origin == value)
        low, high = functools.reduce(MinMax().merge, found)
        return Range(low * np.float32(coding.ranging.clip), high * np.float32(coding.ranging.clip))


class Calibrator:
    """Calibrates one model for several recipes, on as many sets of batches as it is given."""

    def __init__(
        self, tracer: Tracer, recipes: Sequence[Recipe], purpose: Purpose = "model"
    ) -> None:
        self._tracer, self._recipes, self._purpose = tracer, recipes, purpose
        self._main: _Stage | None = None

    def __call__(
        self, batches: Iterable[Any], inputs: Callable[[Any], Any] | None
    ) -> list[Calibration]:
        variety, current = diagnose.Variety(), self._main
        found: dict[int, Statistics] = {}
        samples = {recipe.samples: _Reservoir(recipe.samples) for recipe in self._recipes}
        for index, args in enumerate(map(variety.see, arguments(batches, inputs))):
            if not example_count(args):
                continue
            current = self._stage(index, args, current)
            for place, probe in enumerate(current.probes):
                new = probe(index, args)
                found[place] = found[place].merge(new) if place in found else new
            if current is self._main and any(map(keeps_samples, current.plans)):
                for reservoir in samples.values():
                    reservoir.add(current.probes[0].pieces(args))
        if self._main is None or not found:
            raise ValueError(
                "batches is empty: calibration needs at least one batch of typical inputs"
            )
        self._diagnose(self._main, found[0], variety)
        pairs = zip(self._main.plans, self._main.places, strict=True)
        return [Calibration(p, found[at], samples[p.recipe.samples].pieces) for p, at in pairs]

    def _stage(self, index: int, args: tuple[Any, ...], last: "_Stage | None") -> "_Stage":
        traced = self._tracer.for_batch(index, args)
        known = (stage for stage in (self._main, last) if stage and stage.traced is traced)
        stage = next(known, None) or _Stage(traced, self._recipes, self._purpose)
        if self._main is not None and stage.labels != self._main.labels:
            raise ValueError(
                f"batch {index} has new sizes, with which the model runs other ops than before. "
                "Name the sizes that vary in shapes=, or give batches of one shape"
            )
        if traced is self._tracer.traced:
            self._main = stage
        return stage

    def _diagnose(self, stage: "_Stage", found: Statistics, variety: diagnose.Variety) -> None:
        if self._tracer.why_fixed:
            warn(
                f"the model takes only {', '.join(map(str, stage.traced.signature.types))}, since "
                f"its code needs fixed sizes ({self._tracer.why_fixed}). If it takes one example "
                "at a time, quantize jax.vmap(model); else see shapes= and constraints="
            )
        diagnose.warn_of_training(stage.traced.graph, stage.traced.values)
        stage.plans[0].warn_of_floats()
        if any(plan.has_ranges for plan in stage.plans):
            diagnose.warn_of_constant_tensors(found.ranges, stage.labels[0], variety)


def keeps_samples(plan: Plan) -> bool:
    return bool(compensated_layers(plan)) or any(needs_data(plan.settings[n]) for n in plan.mixed)


def compensated_layers(plan: Plan) -> list[str]:
    """The layers with `rounding: gptq`. A weight that several share has no one input to suit."""
    return [
        name
        for name, layer in plan.layers.items()
        if plan.settings[name].weights.rounding == "gptq"
        and len(plan.traced.graph.readers[layer.operands[1]]) == 1
        and layer not in plan.placement.tables.values()
    ]


class _Stage:
    """The plans for one trace, and a probe for each set of tensors that some of them measure."""

    def __init__(self, traced: Traced, recipes: Sequence[Recipe], purpose: Purpose) -> None:
        self.traced, planner = traced, Planner(traced, purpose)
        tracks = purpose == "training"  # it starts from a moving average of every tensor
        self.plans = [Plan(planner, recipe) for recipe in recipes]
        # Rounding codes to their own grid changes nothing, and lets the plans share a program.
        requantized = frozenset().union(*(plan.placement.requantized for plan in self.plans))
        groups: dict[Any, list[Plan]] = {}
        for plan in self.plans:
            plan.requantize(requantized)
            groups.setdefault(_measures(plan), []).append(plan)
        self.places = [list(groups).index(_measures(plan)) for plan in self.plans]
        self.probes = [
            Probe(plans[0].traced, tensors, _needs(plans, tracks))
            for (_, tensors), plans in groups.items()
        ]
        self.labels = [probe.labels for probe in self.probes]


def _measures(plan: Plan) -> tuple[int, tuple[int, ...]]:
    return id(plan.traced), tuple(plan.placement.measured)


def _needs(plans: Sequence[Plan], tracks: bool) -> Needs:
    histograms, momentums, input_sums = set[int](), set[float](), set[str]()
    for plan in plans:
        placement = plan.placement
        asked = map(placement.input_of, plan.layers.values())
        for origin, coding in (*placement.observed.items(), *asked):
            ranging = coding.ranging
            if ranging.observer in ("mse", "percentile"):
                histograms.update(v for v, own in placement.measured.items() if own == origin)
            if ranging.observer == "moving_average" or tracks:
                momentums.add(ranging.momentum)
        input_sums.update(name for name in plan.layers if plan.settings[name].correct_bias)
    return Needs(frozenset(histograms), frozenset(momentums), frozenset(input_sums))


class _Reservoir:
    """A seeded choice among all the pieces of batches: the fewest that hold `size` examples."""

    def __init__(self, size: int) -> None:
        self._size, self._random = size, np.random.default_rng(0)
        self._held: list[tuple[float, list[Any]]] = []

    @property
    def pieces(self) -> list[list[Any]]:
        return [piece for _, piece in self._held]

    def add(self, pieces: Iterable[list[Any]]) -> None:
        for piece in pieces:
            # A copy, since a loader may fill the same array again.
            own = [x.copy() for x in piece]
            self._held = sorted([*self._held, (self._random.random(), own)], key=lambda e: e[0])
            counts = np.cumsum([example_count(inputs) for _, inputs in self._held])
            del self._held[int(np.searchsorted(counts, self._size)) + 1 :]
