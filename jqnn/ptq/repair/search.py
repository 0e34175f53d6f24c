"""Build, measure, repair, and measure again, until the model is accurate or nothing more helps."""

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
from jqnn.ptq.repair.costs import Costs
from jqnn.ptq.repair.outputs import Score
from jqnn.ptq.repair.remedies import AIM_DB, GOOD_DB, Choice, Remedies
from jqnn.ptq.repair.sensitivity import Study, study
from jqnn.ptq.repair.trials import Built, Trial, Trials
from jqnn.spec.methods import Custom, objects_in
from jqnn.spec.recipe import ActivationSettings, Recipe, Settings
from jqnn.spec.rules import changed, dotted, with_default
from jqnn.spec.specs import LayerSpec

_POOR_DB = 17
_POOR_NARROW_DB = 10  # fewer bits, or floats of one byte, are asked for with less in mind
# A model that is good if offsets count as signal is repaired only for this much.
_WORTH_DB = 8
_THRIFT, _ROUNDS = 1.5, 4
_LOOP_AIM_DB, _LOOP_THRIFT = 45, 0.5  # where one wrong token spoils all that follow
_FAIR_DB, _FEW_LAYERS = 25, 24  # past both, a model is not built again
_MISSED_DB = 4  # by which an estimate is off, if it has overlooked something
_FINITE_DB = 200  # JSON has no infinity
_BETTER_DB = 1  # a dearer model has to be this much better


def checked(
    calibrations: Sequence[Calibration], peers: Peers, say: Callable[[str], None]
) -> list[QModel]:
    """The model of each entry point, with the repairs that their one recipe allows."""
    search = _Search(calibrations, say)
    recipe = calibrations[0].plan.recipe
    if search.wants(recipe.repair):
        search.repair(recipe.repair)
    # Machines may round their floats differently, and so decide otherwise.
    chosen = _first_of(peers, search.recipe, objects_in(recipe.to_dict()))
    if chosen != search.recipe:
        search.best, search.repairs = search.tried(chosen), ()
    search.warn_if_poor()
    return search.finished()


def _first_of(peers: Peers, recipe: Recipe, objects: list[Custom]) -> Recipe:
    """The recipe of the first process. Each has the same objects, so their places are sent."""
    places = {own: f"<{at}>" for at, own in enumerate(objects)}
    sent = peers.share(jax.tree.map(lambda x: places.get(x, x), recipe.to_dict()))[0]
    own = dict(zip(places.values(), objects, strict=True))
    return Recipe.from_dict(jax.tree.map(lambda x: own.get(x, x), sent))


def repaired(calibration: Calibration, say: Callable[[str], None]) -> Calibration:
    """The same for the recipe that `checked` would build the model with."""
    search = _Search([calibration], say)
    if search.wants(extent := calibration.plan.recipe.repair):
        search.repair(extent)
    return search.best.entries[0].calibration


class _Search:
    def __init__(self, calibrations: Sequence[Calibration], say: Callable[[str], None]) -> None:
        self._calibrations, self._say, self._trials = calibrations, say, Trials(calibrations)
        self._given = calibrations[0].plan.recipe
        self._studies: list[Study] = []
        self._worst: list[str] = []
        self.repairs: tuple[Repair, ...] = ()
        say("building and measuring the model")
        self.best = self._trials(calibrations)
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
        """Whether it is worth looking into, with the recipe's leave to repair so much."""
        score = self.best.score
        if extent == "all":
            return score.sqnr_db < GOOD_DB
        is_ranged = any(use.spec.has_static_input for use in self._uses) and extent == "ranges"
        is_doubtful = self.poor_db == _POOR_DB and score.sqnr_db < _FAIR_DB and not _serves(score)
        return score.sqnr_db < self.poor_db or (is_ranged and is_doubtful)

    def repair(self, extent: str) -> None:
        self._say(f"{self.best.score.sqnr_db:.1f} dB from float: finding what costs the most")
        calibrations = self._calibrations
        if extent != "none" and (robust := self._robust()) is not None:
            before, after = (self._estimate(each) for each in (calibrations, robust))
            if extent == "all" and before + _BETTER_DB <= after < _FAIR_DB:
                calibrations = robust  # it will need more, so it is not built by itself
            elif before + _BETTER_DB <= after or calibrations[0].samples.has_outlier:
                is_better = self._keep_if_better(self._trials(robust))
                calibrations = robust if is_better else calibrations
        if self.best.score.sqnr_db >= (GOOD_DB if extent == "all" else self.poor_db):
            return
        is_looped = any(judge.outputs.is_looped for judge in self._trials.judges)
        aim_db, thrift = (_LOOP_AIM_DB, _LOOP_THRIFT) if is_looped else (AIM_DB, _THRIFT)
        remedies = Remedies(
            [each.plan for each in calibrations],
            list(map(Costs, calibrations, self._studied())),
            [each.qmodel for each in self.best.entries],
            aim_db if extent == "all" else None,
        )
        choice = self._cheapest(remedies, thrift) if extent == "all" else remedies.unchanged
        self.repairs, self._worst = tuple(remedies.repairs(choice)), remedies.worst(choice, 3)

    def _cheapest(self, remedies: Remedies, thrift: float) -> Choice:
        """Each round trusts the estimates less, and minds the prices less."""
        best = last = remedies.unchanged
        doubt, measured = 0.0, self.best.score
        offset_db = np.nan_to_num(measured.plain_db - measured.sqnr_db)
        for attempt in range(_ROUNDS):
            is_desperate = attempt == _ROUNDS - 1 and self.best.score.sqnr_db < self.poor_db
            doubt = max(doubt, min(last.db - measured.sqnr_db, 60) if attempt else 0)
            choice = remedies.choose(doubt, offset_db, thrift, has_limits=not is_desperate)
            thrift /= 4
            if _serves(self.best.score) and (attempt or choice.db - last.db < _WORTH_DB):
                break
            is_explained = self.poor_db <= measured.sqnr_db >= min(last.db - _MISSED_DB, _FAIR_DB)
            if last is not remedies.unchanged and is_explained and len(last.remedies) > _FEW_LAYERS:
                break
            if choice.db - last.db < _BETTER_DB:
                continue
            count = counted(sum(map(bool, choice.remedies)), "layer")
            self._say(f"repairing {count}, for an estimated {choice.db:.1f} dB")
            last, trial = choice, self.tried(remedies.recipe(choice))
            measured = trial.score
            best = choice if self._keep_if_better(trial) else best
        return best

    def tried(self, recipe: Recipe) -> Trial:
        return self._trials(self._for(recipe))

    def _for(self, recipe: Recipe) -> list[Calibration]:
        return [
            each._replace(plan=Plan(each.plan.planner, recipe), usual=own.usual)
            for each, own in zip(self._calibrations, self._studied(), strict=True)
        ]

    def _studied(self) -> list[Study]:
        pairs = zip(self._calibrations, self._trials.judges, strict=True)
        found = (study(each.plan, each.samples, judge.outputs) for each, judge in pairs)
        self._studies = self._studies or list(found)
        return self._studies

    def _robust(self) -> Sequence[Calibration] | None:
        """With the observer `robust`, if the recipe leaves that open and it would do anything."""
        if "activations.observer" in dotted(self._given.default):
            return None
        change = Settings(activations=ActivationSettings(observer="robust"))
        robust = self._for(with_default(self._given, change))
        return robust if any(map(_narrows, robust)) else None

    def _estimate(self, calibrations: Sequence[Calibration]) -> float:
        costs = map(Costs, calibrations, self._studied())
        return Choice((), sum(each.total() for each in costs)).db

    def _keep_if_better(self, trial: Trial) -> bool:
        self._say(f"that gives {trial.score.sqnr_db:.1f} dB")
        before, after = self.best.score.sqnr_db, trial.score.sqnr_db
        least = _WORTH_DB if _serves(self.best.score) else _BETTER_DB
        if is_better := after >= before + least or (least == _BETTER_DB and after >= GOOD_DB):
            self.best = trial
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

        def finished(each: Built, plan: Plan) -> QModel:
            own = (r for r in self.repairs if r.layer in plan.sites or r.layer in plan.tables)
            repairs, samples = (*_widened(plan), *each.narrowed, *own), each.calibration.samples
            if each.sqnr_db is None:
                return with_check(each.qmodel, Check(recipe, repairs=repairs))
            figure = float(np.clip(each.sqnr_db, -_FINITE_DB, _FINITE_DB))
            examples = sum(map(example_count, samples.checking))
            is_held_out = samples.others is not None
            return with_check(each.qmodel, Check(recipe, figure, examples, is_held_out, repairs))

        return list(map(finished, self.best.entries, plans))


def _serves(score: Score) -> bool:
    return score.sqnr_db >= GOOD_DB or (score.sqnr_db >= _POOR_DB and score.plain_db >= GOOD_DB)


def _narrows(calibration: Calibration) -> bool:
    plan, usual = calibration.plan, calibration.usual
    if not plan.is_robust:
        return False
    tensors = (v for v in plan.placement.observed if v in usual)
    ends = [(usual[v], calibration.extremes(v)) for v in tensors]
    ends += [
        (usual[n], usual[n].seen) for n, u in plan.uses.items() if u.spec.is_robust and n in usual
    ]
    has_unseen = calibration.samples.has_outlier and len(plan.layers) < len(plan.sites)
    return has_unseen or any(own.narrowed(seen) != seen for own, seen in ends)


def _widened(plan: Plan) -> list[Repair]:
    """The fixed matrices that the recipe's default would have given fewer bits."""
    if changed(LayerSpec(), dotted(plan.recipe.default)).weights.bits >= 8:
        return []
    names = (n for n, site in plan.sites.items() if site.weight is not None)
    fixed = (n for n in names if plan.spec(n).weights.bits >= 8 and plan.roles.is_fixed(n))
    return [
        Repair(name, "8-bit weights", "it is a fixed matrix, and no parameter") for name in fixed
    ]
