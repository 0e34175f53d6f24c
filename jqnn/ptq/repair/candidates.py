"""Building a model, or all its entry points, for one recipe, and measuring the result."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jqnn.model.check import Repair
from jqnn.model.qmodel import QModel
from jqnn.ops.products.float_io import Parameters
from jqnn.ptq.calibrate import Calibration
from jqnn.ptq.fitting.fitter import Fits, Fitter
from jqnn.ptq.ranges import width
from jqnn.ptq.repair.outputs import OutputScore, Results, ScoredOutputs, score
from jqnn.ptq.statistics import label

# Ranges from fewer examples clip more than the final ones, so their SQNR may be this much lower.
_SLACK_DB, _HOPELESS_DB = 5, 10


class BuiltModel(NamedTuple):
    calibration: Calibration
    qmodel: QModel
    score: OutputScore | None
    sqnr_db: float | None  # as it is reported
    narrowed: tuple[Repair, ...]


class Candidate(NamedTuple):
    """The models of all the entry points, built with one recipe."""

    entries: list[BuiltModel]

    @property
    def score(self) -> OutputScore:
        """The score of the entry point that is furthest from float."""
        scores = [each.score for each in self.entries if each.score is not None]
        return OutputScore(*map(min, zip(OutputScore(math.inf, math.inf), *scores, strict=True)))


class CandidateBuilder:
    """Builds and measures candidates. It computes the float model's results only once."""

    def __init__(self, calibrations: Sequence[Calibration]) -> None:
        self.evaluators = [_Evaluator(each) for each in calibrations]

    def __call__(self, calibrations: Sequence[Calibration]) -> Candidate:
        fits = Fits()
        fitters = [Fitter(each, fits) for each in calibrations]
        qparams = [functools.cache(each.qparams) for each in calibrations]
        for fitter, ranges in zip(fitters, qparams, strict=True):
            fitter.fit_layers(ranges)
        entries = []
        # Tables come last, since another entry point's head may be one.
        for own, fitter, ranges, evaluator in zip(
            calibrations, fitters, qparams, self.evaluators, strict=True
        ):
            qmodel = own.plan.lowered(ranges, fitted := fitter.parameters())
            narrowed = tuple(_narrowed(own, fitter.narrowed))
            entries.append(BuiltModel(own, qmodel, *evaluator(own, qmodel, fitted), narrowed))
        return Candidate(entries)


class _Evaluator:
    def __init__(self, calibration: Calibration) -> None:
        self._samples = calibration.samples.checking if calibration.plan.recipe.check else ()
        self._traced = calibration.plan.traced

    @functools.cached_property
    def outputs(self) -> ScoredOutputs:
        return ScoredOutputs(self._traced)

    @functools.cached_property
    def _expected(self) -> list[Results]:
        return list(map(self.outputs.expected, self._samples))

    def __call__(
        self, calibration: Calibration, qmodel: QModel, fitted: Mapping[str, Parameters]
    ) -> tuple[OutputScore | None, float | None]:
        """Return the score that the search goes by, and the SQNR that the summary shows.

        The model's ranges include the checked examples, so it is also measured without them.
        """
        plan, statistics, _, samples, _ = calibration
        if (own := self._score(qmodel)) is None:
            return None, None
        is_hopeless = own.sqnr_db < _HOPELESS_DB
        if (
            is_hopeless
            or samples.others is None
            or np.array_equal(samples.others, statistics.ranges)
        ):
            return own, own.sqnr_db
        others = calibration._replace(statistics=statistics._replace(ranges=samples.others))
        unseen = self._score(plan.lowered(functools.cache(others.qparams), fitted)) or own
        both = (min(a, b + _SLACK_DB) for a, b in zip(own, unseen, strict=True))
        return OutputScore(*both), min(own.sqnr_db, unseen.sqnr_db)

    def _score(self, qmodel: QModel) -> OutputScore | None:
        pairs = zip(self._samples, self._expected, strict=True)
        return score((own.tensors, self.outputs.found(qmodel, x, own)) for x, own in pairs)


def _narrowed(calibration: Calibration, layers: Sequence[str]) -> Iterator[Repair]:
    """List the ranges that leave out part of the calibration data without being asked to."""
    plan, padding = calibration.plan, "padding or one stray example would set the range"
    named = set[str]()
    for value, spec in plan.placement.observed.items():
        extremes = spec.replace(observer="minmax", clip=1.0)
        seen, unmasked = calibration.extremes(value), calibration.range(value, extremes)
        if width(unmasked) < width(seen):
            place = label(plan.graph, plan.traced.signature.names, value)
            name = next((n for n in plan.layers if repr(n) in place), place)
            times = f"{width(seen) / width(unmasked):.3g} times as wide"
            reason = f"values that its activation cannot tell apart would make the range {times}"
            yield Repair(name, "an output range without masks", reason)
    for name, node in plan.layers.items():
        value, spec = plan.placement.input_of(node)
        plain, own = (
            calibration.range(value, each) for each in (spec.replace(observer="minmax"), spec)
        )
        if spec.observer == "robust" and width(own) < width(plain):
            named.add(name)
            times = f"{width(plain) / width(own):.3g} times as wide"
            yield Repair(name, "a robust range", f"{padding}, {times}")
    yield from (Repair(name, "a robust range", padding) for name in layers if name not in named)
