"""Calibration: one pass over the batches, for any number of recipes."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jqnn._util import digest, warn
from jqnn.calibration.observers import MinMax, Range
from jqnn.core.qparams import QParams
from jqnn.frontend.batches import arguments, example_count
from jqnn.frontend.shapes import Tracer
from jqnn.frontend.trace import Traced
from jqnn.ptq import diagnose
from jqnn.ptq.distributed import Peers, Shards
from jqnn.ptq.effects import require_effects
from jqnn.ptq.look_ups import LookUps
from jqnn.ptq.plan import Plan, Planner, Purpose
from jqnn.ptq.ranges import Inliers, unsaturated
from jqnn.ptq.repair.sensitivity import measure_sensitivity
from jqnn.ptq.samples import Reservoir, Samples
from jqnn.ptq.statistics import Collector, Needs, Statistics
from jqnn.spec.methods import Custom
from jqnn.spec.recipe import Recipe
from jqnn.spec.specs import Spec
from jqnn.storage.file import require_savable


class Calibration(NamedTuple):
    """A plan, with everything from the data that building its model needs."""

    plan: Plan
    statistics: Statistics
    tensors: tuple[int, ...]  # the values that `statistics` describes, in its order
    samples: Samples
    inliers: Mapping[Any, Inliers]  # for the observer `robust`

    def range(self, value: int, spec: Spec) -> Range:
        """Return the range that an observed tensor's codes have to cover."""
        graph, values = self.plan.graph, self.plan.traced.values

        def narrowed(tensor: int, ends: Range) -> Range:
            if spec.observer == "robust" and tensor in self.inliers:
                ends = self.inliers[tensor].narrowed(ends)
            return unsaturated(ends, tensor, graph, values)

        ranges = (
            self.statistics.range(at, spec, functools.partial(narrowed, tensor))
            for at, tensor in self._measured(value)
        )
        low, high = functools.reduce(MinMax().merge, ranges)
        return Range(low * np.float32(spec.clip), high * np.float32(spec.clip))

    def extremes(self, value: int) -> Range:
        """Return the minimum and maximum that an observed tensor has held."""
        ranges = (self.statistics.range(at, Spec()) for at, _ in self._measured(value))
        return functools.reduce(MinMax().merge, ranges)

    def mean_input(self, name: str, groups: int) -> np.ndarray:
        """Return a layer's mean input, without the rows that its range leaves out."""
        use, inliers = self.plan.uses[name], self.inliers.get(name)
        if use.spec.is_robust and inliers is not None and inliers.mean is not None:
            ends = inliers.seen
            if name in self.plan.layers:
                ends = self.extremes(self.plan.placement.input_of(use.site.node)[0])
            if self.samples.has_outlier or inliers.narrowed(ends) != ends:
                return inliers.mean
        return self.statistics.input_sums[name].mean(groups)

    def qparams(self, value: int, spec: Spec) -> QParams:
        return self.range(value, spec).qparams(spec.dtype, symmetric=spec.symmetric, bits=spec.bits)

    def _measured(self, value: int) -> list[tuple[int, int]]:
        origins = self.plan.placement.measured
        return [(at, own) for at, own in enumerate(self.tensors) if origins.get(own) == value]


class _OtherOpsError(ValueError):
    """A later batch runs other ops, so the statistics gathered so far do not apply to it."""


class Calibrator:
    """Calibrates one model for several recipes, on as many sets of batches as it is given.

    `review` sees the plans before any batch runs, and may refuse them. `say` shows the progress
    of `quantize_model`, for which samples are also kept to check the model on.
    """

    def __init__(
        self,
        tracer: Tracer,
        recipes: Sequence[Recipe],
        purpose: Purpose = "model",
        review: Callable[[Sequence[Plan]], None] | None = require_effects,
        say: Callable[[str], None] | None = None,
    ) -> None:
        self._review, self._say = review, say
        self._tracer, self._recipes, self._purpose = tracer, recipes, purpose
        self._main: _Setup | None = None

    def __call__(
        self,
        batches: Iterable[Any],
        inputs: Callable[[Any], Any] | None,
        peers: Peers | None = None,
    ) -> list[Calibration]:
        """Calibrate for each recipe. With `peers`, the result covers all their batches."""
        peers = peers or Peers()
        constant = diagnose.ConstantInputs()
        current = self._main
        shards = Shards(inputs, peers)
        found: dict[int, Statistics] = {}
        reservoirs: dict[Any, Reservoir] = {}
        for index, args in enumerate(map(constant.see, arguments(batches, shards))):
            if not example_count(args):
                continue
            try:
                current = self._setup(index, args, current)
            except _OtherOpsError:
                if type(batches) not in (list, tuple) or self._tracer.why_fixed:
                    raise
                self._main = None  # the wider trace takes the earlier batches too
                return self(batches, inputs, peers)
            if self._say and not index & (index + 1):
                self._say(f"calibrating on batch {index + 1}")
            current.look_ups.require_within_tables(index, args)
            for place, collector in enumerate(current.collectors):
                new, pieces = collector(index, args, shards.devices)
                found[place] = found[place].merge(new) if place in found else new
                for key in (
                    key for key in dict.fromkeys(self._keys(current)) if key[:1] == (place,)
                ):
                    reservoir = reservoirs.setdefault(key, Reservoir(key[1], peers.index))
                    reservoir.add(pieces, current.traced if current is self._main else None)
        if self._main is None or not found:
            raise ValueError(
                "batches is empty: calibration needs at least one batch of typical inputs"
            )
        if peers.count > 1:
            found = self._merged(peers, self._main, found, constant)
            for reservoir in reservoirs.values():
                reservoir.share(peers)
        self._diagnose(self._main, found[0], constant)
        main, inliers = self._main, dict[Any, Any]()
        samples = {key: reservoir.samples(main.traced) for key, reservoir in reservoirs.items()}
        calibrations = []
        for plan, at, key in zip(main.plans, main.places, self._keys(main), strict=True):
            own = samples.get(key, Samples())
            if key not in inliers and plan.is_robust:
                inliers[key] = measure_sensitivity(plan, own).inliers
            tensors = tuple(plan.placement.measured)
            calibrations.append(Calibration(plan, found[at], tensors, own, inliers.get(key, {})))
        return calibrations

    def _keys(self, setup: "_Setup") -> Iterator[tuple[Any, ...]]:
        """For each plan, the collector whose samples it needs and how many, if it needs any."""
        for plan, place in zip(setup.plans, setup.places, strict=True):
            if plan.reads_samples or plan.is_robust or plan.recipe.repair == "all":
                yield place, plan.recipe.samples
            else:
                yield (place, None) if self._say and plan.recipe.check else ()

    def _merged(
        self,
        peers: Peers,
        setup: "_Setup",
        found: dict[int, Statistics],
        constant: diagnose.ConstantInputs,
    ) -> dict[int, Statistics]:
        """Merge the statistics of all processes, and check that the trace takes their shapes."""
        signature = setup.traced.signature
        fingerprints = peers.share(_fingerprint(setup))
        for index, fingerprint in enumerate(fingerprints):
            if differing := [
                name for name, own in fingerprint.items() if own != fingerprints[0][name]
            ]:
                raise ValueError(
                    f"distributed=True needs the same {differing[0]} in every process, "
                    f"but process {index} differs from process 0"
                )
        leaves, structure = jax.tree.flatten(found)
        shared = peers.share((leaves, self._tracer.seen, constant.constants is None))
        for index, (_, seen, varies) in enumerate(shared):
            constant.constants = None if varies else constant.constants
            for shapes in ([tuple(shape) for shape in each] for each in seen):
                if shapes not in self._tracer.seen:
                    zeros = map(jnp.zeros, shapes, (t.dtype for t in signature.types))
                    try:
                        self._setup(0, jax.tree.unflatten(signature.arguments, zeros), None)
                    except ValueError as error:
                        raise ValueError(f"process {index} has other shapes: {error}") from error
            if self._tracer.why_fixed and seen[0] != shared[0][1][0]:
                raise ValueError(
                    f"the model's code needs fixed sizes, but the first batch of process {index} "
                    f"has the shapes {seen[0]}, and that of process 0 has {shared[0][1][0]}"
                )
        each = [jax.tree.unflatten(structure, leaves) for leaves, _, _ in shared]
        return {at: functools.reduce(Statistics.merge, (own[at] for own in each)) for at in found}

    def _setup(self, index: int, args: tuple[Any, ...], last: "_Setup | None") -> "_Setup":
        traced = self._tracer.for_batch(index, args)
        known = (setup for setup in (self._main, last) if setup and setup.traced is traced)
        setup = next(known, None) or _Setup(traced, self._recipes, self._purpose)
        if self._main is not None and setup.labels != self._main.labels:
            raise _OtherOpsError(
                f"batch {index} has new sizes, with which the model runs other ops than before. "
                "Name the sizes that vary in shapes=, or give batches of one shape"
            )
        if self._main is None and self._review is not None:
            self._review(setup.plans)
        if traced is self._tracer.traced:
            self._main = setup
        return setup

    def _diagnose(
        self, setup: "_Setup", found: Statistics, constant: diagnose.ConstantInputs
    ) -> None:
        self._tracer.warn_if_fixed()
        traced = setup.traced
        try:
            require_savable(traced.graph, traced.signature, traced.values.constants)
        except ValueError as error:
            warn(f"the model will run, but jqnn.save will refuse it ({error})")
        diagnose.warn_of_training(traced.graph, traced.values)
        setup.plans[0].warn_of_floats()
        if any(plan.has_ranges for plan in setup.plans):
            diagnose.warn_of_constant_tensors(found.ranges, setup.labels[0], constant)


class _Setup:
    """The plans for one trace, and a collector for each set of tensors that they measure."""

    def __init__(self, traced: Traced, recipes: Sequence[Recipe], purpose: Purpose) -> None:
        self.traced, planner = traced, Planner(traced, purpose)
        self.look_ups = LookUps(traced)
        tracks = traced.values.training == "weights"  # which starts from moving averages
        self.plans = [Plan(planner, recipe) for recipe in recipes]
        # Rounding codes to their own grid changes nothing, and lets the plans share a program.
        requantized = frozenset().union(*(plan.placement.requantized for plan in self.plans))
        groups: dict[Any, list[Plan]] = {}
        for plan in self.plans:
            plan.requantize(requantized)
            groups.setdefault(_measures(plan), []).append(plan)
        self.places = [list(groups).index(_measures(plan)) for plan in self.plans]
        self.collectors = [
            Collector(plans[0].traced, tensors, _needs(plans, tracks))
            for (_, tensors), plans in groups.items()
        ]
        self.labels = [collector.labels for collector in self.collectors]


def _fingerprint(setup: _Setup) -> dict[str, Any]:
    """Describe what all processes must agree on for their statistics to be comparable."""
    weights = [site.weight for site in setup.plans[0].sites.values() if site.weight is not None]
    return {
        "recipe": [plan.recipe.to_yaml() for plan in setup.plans],
        "model": [setup.labels, [list(plan.specs) for plan in setup.plans]],
        "weights": [digest(weight)[-1] for weight in weights],
    }


def _measures(plan: Plan) -> tuple[int, tuple[int, ...]]:
    return id(plan.traced), tuple(plan.placement.measured)


def _needs(plans: Sequence[Plan], tracks: bool) -> Needs:
    histograms, momentums, input_sums = set[int](), set[float](), set[str]()
    observers: dict[tuple[Custom, int], None] = {}
    for plan in plans:
        placement = plan.placement
        asked = map(placement.input_of, plan.layers.values())
        for origin, spec in (*placement.observed.items(), *asked):
            # A repair may change who observes what.
            is_open = plan.recipe.repair == "all"
            tensors = [v for v, own in placement.measured.items() if is_open or own == origin]
            if spec.observer in ("mse", "percentile"):
                histograms.update(tensors)
            if isinstance(spec.observer, Custom):
                observers |= {(spec.observer, tensor): None for tensor in tensors}
            if spec.observer == "moving_average" or tracks:
                momentums.add(spec.momentum)
        input_sums.update(n for n, use in plan.uses.items() if use.has_streamed_mean)
    return Needs(
        frozenset(histograms), frozenset(momentums), frozenset(input_sums), tuple(observers)
    )
