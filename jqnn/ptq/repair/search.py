"""The search for repairs: build and measure until the model is accurate or nothing more helps."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from jqnn._text import counted
from jqnn._util import warn
from jqnn.frontend.batches import example_count
from jqnn.model.check import Check, Repair
from jqnn.model.qmodel import QModel, with_check
from jqnn.ptq import effects
from jqnn.ptq.calibrate import Calibration
from jqnn.ptq.distributed import Peers
from jqnn.ptq.plan import Plan
from jqnn.ptq.repair.candidates import BuiltModel, Candidate, CandidateBuilder
from jqnn.ptq.repair.costs import Costs
from jqnn.ptq.repair.outputs import OutputScore
from jqnn.ptq.repair.remedies import AIM_DB, GOOD_DB, Choice, Remedies
from jqnn.ptq.repair.sensitivity import Sensitivity, measure_sensitivity
from jqnn.spec.methods import Custom, objects_in
from jqnn.spec.recipe import ActivationSettings, Recipe, Settings
from jqnn.spec.rules import changed, dotted, with_default
from jqnn.spec.specs import LayerSpec

_POOR_DB = 17  # below this, the user is warned
_POOR_NARROW_DB = 10  # the same for float8 and for fewer than 8 bits, of which less is expected
_WORTH_DB = 8  # the least gain that repairs a model which is good if offsets count as signal
_DB_PER_PRICE, _ROUNDS = 1.5, 4
_LOOP_AIM_DB, _LOOP_DB_PER_PRICE = 45, 0.5  # in a loop, one wrong token spoils all that follow
_FAIR_DB, _FEW_LAYERS = 25, 24  # a model that exceeds both is not worth building again
_MISSED_DB = 4  # an estimate that is this far off has overlooked something
_FINITE_DB = 200  # JSON has no infinity
_BETTER_DB = 1  # a slower model has to be this much better


def checked(
    calibrations: Sequence[Calibration], peers: Peers, say: Callable[[str], None]
) -> list[QModel]:
    """Build and measure the model of each entry point, with the repairs that the recipe allows."""
    search = _Search(calibrations, say)
    recipe = calibrations[0].plan.recipe
    if search.wants(recipe.repair):
        search.repair(recipe.repair)
    # Machines may round their floats differently, and so decide otherwise.
    chosen = _first_of(peers, search.recipe, objects_in(recipe.to_dict()))
    if chosen != search.recipe:
        search.best, search.repairs = search.built(chosen), ()
    search.warn_if_poor()
    return search.finished()


def _first_of(peers: Peers, recipe: Recipe, objects: list[Custom]) -> Recipe:
    """Return the first process's recipe. A user's objects are sent by their index in `objects`."""
    places = {own: f"<{at}>" for at, own in enumerate(objects)}
    sent = peers.share(jax.tree.map(lambda x: places.get(x, x), recipe.to_dict()))[0]
    own = dict(zip(places.values(), objects, strict=True))
    return Recipe.from_dict(jax.tree.map(lambda x: own.get(x, x), sent))


def repaired(calibration: Calibration, say: Callable[[str], None]) -> Calibration:
    """Return the calibration for the recipe that `checked` would build the model with."""
    search = _Search([calibration], say)
    if search.wants(extent := calibration.plan.recipe.repair):
        search.repair(extent)
    return search.best.entries[0].calibration


class _Search:
    def __init__(self, calibrations: Sequence[Calibration], say: Callable[[str], None]) -> None:
        self._calibrations, self._say = calibrations, say
        self._build = CandidateBuilder(calibrations)
        self._given = calibrations[0].plan.recipe
        self._sensitivities: list[Sensitivity] = []
        self._worst: list[str] = []
        self.repairs: tuple[Repair, ...] = ()
        say("building and measuring the model")
        self.best = self._build(calibrations)
        self._uses = [use for each in calibrations for use in each.plan.uses.values()]
        specs = [use.spec for use in self._uses]
        rounded = [s.weights for s in specs]
        rounded += [s.activations for s in specs if s.activations.mode != "float"]
        is_narrow = any(spec.bits < 8 or not spec.format.is_integer for spec in rounded)
        self.poor_db = _POOR_NARROW_DB if is_narrow else _POOR_DB

    @property
    def recipe(self) -> Recipe:
        return self.best.entries[0].calibration.plan.recipe

    def wants(self, extent: str) -> bool:
        """Whether the model is inaccurate enough to examine, given the recipe's `repair` key."""
        score = self.best.score
        if extent == "all":
            return score.sqnr_db < GOOD_DB
        is_ranged = any(use.spec.has_static_input for use in self._uses) and extent == "ranges"
        is_doubtful = (
            self.poor_db == _POOR_DB and score.sqnr_db < _FAIR_DB and not _is_good_enough(score)
        )
        return score.sqnr_db < self.poor_db or (is_ranged and is_doubtful)

    def repair(self, extent: str) -> None:
        self._say(f"{self.best.score.sqnr_db:.1f} dB from float: finding what costs the most")
        calibrations = self._calibrations
        if extent != "none" and (robust := self._robust()) is not None:
            before, after = (self._estimate(each) for each in (calibrations, robust))
            if extent == "all" and before + _BETTER_DB <= after < _FAIR_DB:
                calibrations = robust  # it will need more, so it is not built by itself
            elif before + _BETTER_DB <= after or calibrations[0].samples.has_outlier:
                is_better = self._keep_if_better(self._build(robust))
                calibrations = robust if is_better else calibrations
        if self.best.score.sqnr_db >= (GOOD_DB if extent == "all" else self.poor_db):
            return
        is_looped = any(evaluator.outputs.is_looped for evaluator in self._build.evaluators)
        aim_db, db_per_price = (
            (_LOOP_AIM_DB, _LOOP_DB_PER_PRICE) if is_looped else (AIM_DB, _DB_PER_PRICE)
        )
        remedies = Remedies(
            [each.plan for each in calibrations],
            list(map(Costs, calibrations, self._analysis())),
            [each.qmodel for each in self.best.entries],
            aim_db if extent == "all" else None,
        )
        choice = self._cheapest(remedies, db_per_price) if extent == "all" else remedies.unchanged
        self.repairs, self._worst = tuple(remedies.repairs(choice)), remedies.worst(choice, 3)

    def _cheapest(self, remedies: Remedies, db_per_price: float) -> Choice:
        """Search for remedies. Each round trusts the estimates less and accepts more cost."""
        best = last = remedies.unchanged
        overestimate_db, measured = 0.0, self.best.score
        offset_db = np.nan_to_num(measured.plain_db - measured.sqnr_db)
        for attempt in range(_ROUNDS):
            is_last_resort = attempt == _ROUNDS - 1 and self.best.score.sqnr_db < self.poor_db
            overestimate_db = max(
                overestimate_db, min(last.db - measured.sqnr_db, 60) if attempt else 0
            )
            choice = remedies.choose(
                overestimate_db, offset_db, db_per_price, has_limits=not is_last_resort
            )
            db_per_price /= 4
            if _is_good_enough(self.best.score) and (attempt or choice.db - last.db < _WORTH_DB):
                break
            is_explained = self.poor_db <= measured.sqnr_db >= min(last.db - _MISSED_DB, _FAIR_DB)
            if last is not remedies.unchanged and is_explained and len(last.remedies) > _FEW_LAYERS:
                break
            if choice.db - last.db < _BETTER_DB:
                continue
            count = counted(sum(map(bool, choice.remedies)), "layer")
            self._say(f"repairing {count}, for an estimated {choice.db:.1f} dB")
            last, candidate = choice, self.built(remedies.recipe(choice))
            measured = candidate.score
            best = choice if self._keep_if_better(candidate) else best
        return best

    def built(self, recipe: Recipe) -> Candidate:
        return self._build(self._for(recipe))

    def _for(self, recipe: Recipe) -> list[Calibration]:
        return [
            each._replace(plan=Plan(each.plan.planner, recipe), inliers=own.inliers)
            for each, own in zip(self._calibrations, self._analysis(), strict=True)
        ]

    def _analysis(self) -> list[Sensitivity]:
        pairs = zip(self._calibrations, self._build.evaluators, strict=True)
        found = (
            measure_sensitivity(each.plan, each.samples, evaluator.outputs)
            for each, evaluator in pairs
        )
        self._sensitivities = self._sensitivities or list(found)
        return self._sensitivities

    def _robust(self) -> Sequence[Calibration] | None:
        """Use the observer `robust`, if the recipe allows that and it would change a range."""
        if "activations.observer" in dotted(self._given.default):
            return None
        change = Settings(activations=ActivationSettings(observer="robust"))
        robust = self._for(with_default(self._given, change))
        return robust if any(map(_narrows, robust)) else None

    def _estimate(self, calibrations: Sequence[Calibration]) -> float:
        costs = map(Costs, calibrations, self._analysis())
        return Choice((), sum(each.total() for each in costs)).db

    def _keep_if_better(self, candidate: Candidate) -> bool:
        self._say(f"that gives {candidate.score.sqnr_db:.1f} dB")
        before, after = self.best.score.sqnr_db, candidate.score.sqnr_db
        least = _WORTH_DB if _is_good_enough(self.best.score) else _BETTER_DB
        if is_better := after >= before + least or (least == _BETTER_DB and after >= GOOD_DB):
            self.best = candidate
        return is_better

    def warn_if_poor(self) -> None:
        if (figure := self.best.score.sqnr_db) >= self.poor_db:
            return
        advice, offset = "Try the recipe 'auto', or more bits or skip: true for those layers", ""
        if self._given.repair == "all":
            advice = "No repair that the recipe allows was enough: see jqnn.report, or try training"
        if (plain := self.best.score.plain_db) > figure + _WORTH_DB:
            offset = f", beside an offset that makes the plain SQNR {plain:.0f} dB"
        worst = f" Most of the noise comes from {', '.join(self._worst)}." if self._worst else ""
        warn(
            f"the quantized model is far from float: {figure:.1f} dB on the calibration data"
            f"{offset}.{worst} {advice}"
        )

    def finished(self) -> list[QModel]:
        plans = [each.calibration.plan for each in self.best.entries]
        recipe = effects.pruned(*plans)

        def finished(each: BuiltModel, plan: Plan) -> QModel:
            own = (r for r in self.repairs if r.layer in plan.sites or r.layer in plan.tables)
            repairs, samples = (*_widened(plan), *each.narrowed, *own), each.calibration.samples
            if each.sqnr_db is None:
                return with_check(each.qmodel, Check(recipe, repairs=repairs))
            figure = float(np.clip(each.sqnr_db, -_FINITE_DB, _FINITE_DB))
            examples = sum(map(example_count, samples.checking))
            is_held_out = samples.others is not None
            return with_check(each.qmodel, Check(recipe, figure, examples, is_held_out, repairs))

        return list(map(finished, self.best.entries, plans))


def _is_good_enough(score: OutputScore) -> bool:
    return score.sqnr_db >= GOOD_DB or (score.sqnr_db >= _POOR_DB and score.plain_db >= GOOD_DB)


def _narrows(calibration: Calibration) -> bool:
    plan, inliers = calibration.plan, calibration.inliers
    if not plan.is_robust:
        return False
    tensors = (v for v in plan.placement.observed if v in inliers)
    ends = [(inliers[v], calibration.extremes(v)) for v in tensors]
    ends += [
        (inliers[n], inliers[n].seen)
        for n, u in plan.uses.items()
        if u.spec.is_robust and n in inliers
    ]
    has_unseen = calibration.samples.has_outlier and len(plan.layers) < len(plan.sites)
    return has_unseen or any(own.narrowed(seen) != seen for own, seen in ends)


def _widened(plan: Plan) -> list[Repair]:
    """List the fixed matrices that kept 8 bits although the recipe's default has fewer."""
    if changed(LayerSpec(), dotted(plan.recipe.default)).weights.bits >= 8:
        return []
    names = (n for n, site in plan.sites.items() if site.weight is not None)
    fixed = (n for n in names if plan.spec(n).weights.bits >= 8 and plan.roles.is_fixed(n))
    return [
        Repair(name, "8-bit weights", "it is a fixed matrix, and no parameter") for name in fixed
    ]
