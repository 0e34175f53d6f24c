"""Which layers need their bits: `sensitivity`, and `search_recipe` on the same measurements."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import msgspec
import numpy as np

from jqnn._util import PathLike, PyTree, Shapes
from jqnn.analysis.scoring import Metric, Scorer, kept
from jqnn.analysis.sweeps import Sweep, axes_of, nested
from jqnn.core import checks
from jqnn.frontend.models import traceable
from jqnn.frontend.shapes import Tracer
from jqnn.model.parameters import held_by_layers
from jqnn.model.qmodel import QModel, parts
from jqnn.ops.products.float_io import Parameters
from jqnn.ptq import effects
from jqnn.ptq.calibrate import Calibration, Calibrator
from jqnn.ptq.quantize import build, settled
from jqnn.spec.recipe import Recipe, Settings, as_recipe
from jqnn.spec.rules import dotted, with_layers

_FINALISTS = 3
_MOST_ON_FRONT = 4096


def sensitivity(
    model: Callable[..., Any],
    batches: Iterable[Any],
    recipe: Recipe | PathLike = "w8a8",
    *,
    over: Mapping[str, Iterable[Any]] | None = None,
    metric: Metric | None = None,
    evaluation: Iterable[Any] | None = None,
    chunk_size: int = 8,
    variables: PyTree = None,
    inputs: Callable[[Any], Any] | None = None,
    shapes: Shapes = None,
    constraints: Sequence[str] = (),
) -> Sweep:
    """A `sweep` in which one layer at a time takes the settings of `over`.

    By default that is `{"weights.bits": [4]}`. The first axis of the result is `"layer"`, from
    the layer that costs the outputs the most to the one that costs them the least. A layer that
    would not read the settings has no row, and one in a scan has a row for each step.
    """
    axes = axes_of({"weights.bits": [4]} if over is None else over)
    study = _Study(model, batches, recipe, variables, inputs, shapes, constraints, by_step=True)
    scorer = study.scorer(evaluation, metric, chunk_size)
    changes = [nested(dict(zip(axes, at, strict=True))) for at in itertools.product(*axes.values())]
    tried = [study.recipe({unit: change}) for unit in study.units for change in changes]
    if all(each == study.recipe({}) for each in tried):
        raise ValueError(f"over={axes} changes no layer: the recipe has those settings already")
    units = _affected(study.units, changes, iter(study.calibrations(tried)))
    calibrations = [each for own in units.values() for each in own]
    shape = (len(units), *map(len, axes.values()))
    recipes = np.array([effects.pruned(each.plan) for each in calibrations]).reshape(shape)
    scores = scorer.of_calibrations(calibrations, recipes.size)
    noise = -np.array([score.sqnr_db for score in scores]).reshape(shape[0], -1).mean(1)
    order = np.argsort(-noise, kind="stable")

    def arranged(*values: Any) -> np.ndarray:
        return np.array(values).reshape(*shape, *np.shape(values[0]))[order]

    names = tuple(list(units)[index] for index in order)
    return Sweep({"layer": names, **axes}, recipes[order], *jax.tree.map(arranged, *scores))


def _affected(
    units: Mapping[str, list[str]], changes: Sequence[Any], calibrations: Iterator[Calibration]
) -> dict[str, list[Calibration]]:
    """For each unit that reads all the changes, its calibration with each."""
    found, refusals = dict[str, list[Calibration]](), list[str]()
    for unit, names in units.items():
        own = list(itertools.islice(calibrations, len(changes)))
        unused = [
            f"over[{key!r}]={value!r} has no effect on any one layer: {why}"
            for change, each in zip(changes, own, strict=True)
            for key, value in dotted(msgspec.convert(change, Settings)).items()
            if (why := effects.why_unused(each.plan, names, key, value))
        ]
        found |= {} if unused else {unit: own}
        refusals += unused
    if not found:
        raise ValueError(refusals[0])
    return found


def search_recipe(
    model: Callable[..., Any],
    batches: Iterable[Any],
    recipe: Recipe | PathLike = "w8a8",
    *,
    max_bytes: float,
    bits: Iterable[int] = (2, 3, 4, 5, 6, 8),
    evaluation: Iterable[Any] | None = None,
    chunk_size: int = 8,
    variables: PyTree = None,
    inputs: Callable[[Any], Any] | None = None,
    shapes: Shapes = None,
    constraints: Sequence[str] = (),
) -> Recipe:
    """`recipe`, with the width for each layer's weights that keeps the outputs nearest to float.

    The model's `packed_nbytes` is at most `max_bytes`. The search measures the noise that each
    layer adds at each width in `bits`, and finds the mixes with the least sum. It then tries those
    and the widest uniform recipe that fits, so it never does worse than that on `evaluation`. The
    other arguments are those of `sweep`.
    """
    budget = checks.numbers("max_bytes", max_bytes)
    if budget.shape or not budget > 0:
        raise ValueError(f"max_bytes must be a positive number, got {max_bytes!r}")
    widths = sorted({checks.integer("bits", b) for b in axes_of({"bits": bits})["bits"]})
    study = _Study(model, batches, recipe, variables, inputs, shapes, constraints, by_step=False)
    scorer = study.scorer(evaluation, None, chunk_size)

    def mixed(choice: Sequence[int]) -> Recipe:
        changes = ({"weights": {"bits": widths[index]}} for index in choice)
        return study.recipe(dict(zip(study.units, changes, strict=True)))

    evenly = [(index,) * len(study.units) for index in range(len(widths))]
    uniform = list(map(build, study.calibrations(list(map(mixed, evenly)))))
    fitting = [
        c for c, qmodel in zip(evenly, uniform, strict=True) if qmodel.packed_nbytes <= budget
    ]
    if not fitting:
        raise ValueError(
            f"max_bytes={max_bytes} is less than the {uniform[0].packed_nbytes:,} bytes that the "
            f"model takes with every weight at {widths[0]} bits"
        )

    # Taking a layer from the uniform model of another width spares rounding it again.
    trials = (
        _with_layers_of(uniform[-1], m, ns) for ns in study.units.values() for m in uniform[:-1]
    )
    scores = list(
        scorer(itertools.chain(uniform[-1:], trials), len(study.units) * (len(widths) - 1) + 1)
    )
    measured = np.array([(10 ** (-max(s.sqnr_db, -100) / 10), s.packed_nbytes) for s in scores])
    changes = (measured[1:] - measured[0]).reshape(len(study.units), len(widths) - 1, 2)
    noise, size = np.pad(changes, ((0, 0), (0, 1), (0, 0))).transpose(2, 0, 1)
    # Where fewer bits seem to help, that is chance.
    noise = np.maximum.accumulate(noise[:, ::-1], axis=1)[:, ::-1]
    best = _best_choices(noise, size, budget - measured[0, 1])

    finalists = list(map(mixed, dict.fromkeys([*best, fitting[-1]])))
    scores = scorer.of_calibrations(study.calibrations(finalists), len(finalists))
    results = zip(scores, finalists, strict=True)
    return max((r for r in results if r[0].packed_nbytes <= budget), key=lambda r: r[0].sqnr_db)[1]


class _Study:
    """One model and its batches, under recipes that differ by layer."""

    def __init__(
        self,
        model: Any,
        batches: Any,
        recipe: Any,
        variables: Any,
        inputs: Any,
        shapes: Any,
        constraints: Sequence[str],
        by_step: bool,
    ) -> None:
        base, self._model = as_recipe(recipe), traceable(model, variables)
        self._batches, self._inputs = kept(batches), inputs
        options = {"variables": variables, "inputs": inputs, "shapes": shapes}
        base = settled(base, model, self._batches, constraints=constraints, **options)
        self._tracer = Tracer(self._model, shapes, constraints)
        plan = Calibrator(self._tracer, [base])(self._batches, inputs)[0].plan
        self._base, self._roles = effects.pruned(plan), plan.roles
        # Layers that share a weight change together, so that it stays one weight.
        by_weight: dict[Any, list[str]] = {}
        for name, site in plan.sites.items():
            for use, at in (
                site.uses.items() if by_step else [(name, ())] * (site.weight is not None)
            ):
                key = use if site.weight is None else (site.node.operands[1], at)
                by_weight.setdefault(key, []).append(use)
        self.units = {names[0]: names for names in by_weight.values()}
        if not self.units:
            raise ValueError("the recipe quantizes no layer of the model")

    def scorer(self, evaluation: Any, metric: Metric | None, chunk_size: int) -> Scorer:
        batches = self._batches if evaluation is None else kept(evaluation)
        return Scorer(self._model, batches, self._inputs, metric, chunk_size)

    def recipe(self, changes: Mapping[str, Any]) -> Recipe:
        by_layer = {name: change for unit, change in changes.items() for name in self.units[unit]}
        return with_layers(self._base, self._roles, by_layer)

    def calibrations(self, recipes: Sequence[Recipe]) -> list[Calibration]:
        return Calibrator(self._tracer, recipes, review=None)(self._batches, self._inputs)


def _with_layers_of(qmodel: QModel, other: QModel, names: Sequence[str]) -> QModel:
    (program, constants), (their_program, theirs) = parts(qmodel), parts(other)
    own, given = (
        {
            (node.layer, part): value
            for node, held in held_by_layers(each.graph)
            for part, value in held.items()
            if node.layer in names and part in Parameters._fields
        }
        for each in (program, their_program)
    )
    taken = {value: theirs[given[part]] for part, value in own.items()}
    return QModel(program, {**constants, **taken})


def _best_choices(noise: np.ndarray, size: np.ndarray, most: float) -> list[tuple[int, ...]]:
    """One column for each row, for the few least sums of `noise` whose `size` is at most `most`."""
    sums, choices = np.zeros((1, 2)), np.zeros((1, 0), int)
    for row in np.stack([size, noise], -1):
        sums = (sums[:, None] + row).reshape(-1, 2)
        column = np.tile(np.arange(len(row)), len(choices))
        choices = np.column_stack([choices.repeat(len(row), 0), column])
        # Keep those that no smaller one beats.
        order = np.lexsort(sums.T[::-1])
        least_before = np.minimum.accumulate(np.append(np.inf, sums[order[:-1], 1]))
        front = order[sums[order, 1] < least_before]
        front = front[:: -(-len(front) // _MOST_ON_FRONT)]
        sums, choices = sums[front], choices[front]
    return list(map(tuple, choices[sums[:, 0] <= most][::-1][:_FINALISTS].tolist()))
