"""`sensitivity` and `search_recipe`, which change the settings of one layer at a time."""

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
    """Measure how much the model's outputs suffer when one layer at a time takes some settings.

    Layers that share a weight change together. A layer on which the settings have no effect has no
    row, and a layer in a scan has a row for each step.

    Args:
        model: The float model, as for `quantize_model`.
        batches: Typical inputs to calibrate on, as for `quantize_model`.
        recipe: The recipe to start from. "auto" stands for the settings that it chooses.
        over: The settings to try, as in `sweep`. The default is `{"weights.bits": [4]}`.
        metric: A function `(outputs, batch)` that returns further scores, as in `sweep`.
        evaluation: The batches to score on, by default `batches`. They are held in memory.
        chunk_size: How many quantized models are in memory at a time.
        variables: The weights of a Linen module, or the first argument of a function.
        inputs: A function that picks the model's arguments from each batch, such as to drop labels.
        shapes: The symbolic shape of each argument, as in `quantize_model`.
        constraints: Bounds on the sizes that `shapes` names, such as `"t <= 1024"`.

    Returns:
        A `Sweep` whose first axis is `over["layer"]`, with the most sensitive layer first.
    """
    axes = axes_of({"weights.bits": [4]} if over is None else over)
    variants = _LayerVariants(
        model, batches, recipe, variables, inputs, shapes, constraints, by_step=True
    )
    scorer = variants.scorer(evaluation, metric, chunk_size)
    changes = [nested(dict(zip(axes, at, strict=True))) for at in itertools.product(*axes.values())]
    tried = [variants.recipe({unit: change}) for unit in variants.units for change in changes]
    if all(each == variants.recipe({}) for each in tried):
        raise ValueError(f"over={axes} changes no layer: the recipe has those settings already")
    units = _affected(variants.units, changes, iter(variants.calibrations(tried)))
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
    """The calibrations, one for each change, of each group of layers that all changes affect."""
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
    """Find the bit width for each layer's weights that is most accurate within a size.

    The search measures the noise that each layer adds at each width, and solves the knapsack
    problem for the sum. It then builds the three best mixes and the widest uniform recipe that
    fits, and returns the best of those. This takes about one pass over `evaluation` for each layer
    and width.

    Args:
        model: The float model, as for `quantize_model`.
        batches: Typical inputs to calibrate on, as for `quantize_model`.
        recipe: The recipe to start from. "auto" stands for the settings that it chooses.
        max_bytes: The limit on the model's `packed_nbytes`. A saved file is some kilobytes larger.
        bits: The widths to choose from.
        evaluation: The batches to score on, by default `batches`. They are held in memory.
        chunk_size: How many quantized models are in memory at a time.
        variables: The weights of a Linen module, or the first argument of a function.
        inputs: A function that picks the model's arguments from each batch, such as to drop labels.
        shapes: The symbolic shape of each argument, as in `quantize_model`.
        constraints: Bounds on the sizes that `shapes` names, such as `"t <= 1024"`.

    Returns:
        `recipe` with the chosen widths, for `quantize_model` or `prepare_qat`.

    Raises:
        ValueError: If the model exceeds `max_bytes` even at the smallest width.

    Examples:
        >>> import numpy as np, jqnn
        >>> x, w = np.random.default_rng(0).normal(size=(2, 32, 32)).astype("float32")
        >>> model = lambda x: x @ w
        >>> recipe = jqnn.search_recipe(model, [x], max_bytes=1100, bits=[4, 8])
        >>> jqnn.quantize_model(model, [x], recipe).packed_nbytes <= 1100
        True
    """
    budget = checks.numbers("max_bytes", max_bytes)
    if budget.shape or not budget > 0:
        raise ValueError(f"max_bytes must be a positive number, got {max_bytes!r}")
    widths = sorted({checks.integer("bits", b) for b in axes_of({"bits": bits})["bits"]})
    variants = _LayerVariants(
        model, batches, recipe, variables, inputs, shapes, constraints, by_step=False
    )
    scorer = variants.scorer(evaluation, None, chunk_size)

    def mixed(choice: Sequence[int]) -> Recipe:
        changes = ({"weights": {"bits": widths[index]}} for index in choice)
        return variants.recipe(dict(zip(variants.units, changes, strict=True)))

    evenly = [(index,) * len(variants.units) for index in range(len(widths))]
    uniform = list(map(build, variants.calibrations(list(map(mixed, evenly)))))
    fitting = [
        c for c, qmodel in zip(evenly, uniform, strict=True) if qmodel.packed_nbytes <= budget
    ]
    if not fitting:
        raise ValueError(
            f"max_bytes={max_bytes} is less than the {uniform[0].packed_nbytes:,} bytes that the "
            f"model takes with every weight at {widths[0]} bits"
        )

    # Taking a layer from the uniform model of another width spares rounding it again.
    candidates = (
        _with_layers_of(uniform[-1], m, ns) for ns in variants.units.values() for m in uniform[:-1]
    )
    scores = list(
        scorer(
            itertools.chain(uniform[-1:], candidates), len(variants.units) * (len(widths) - 1) + 1
        )
    )
    measured = np.array([(10 ** (-max(s.sqnr_db, -100) / 10), s.packed_nbytes) for s in scores])
    changes = (measured[1:] - measured[0]).reshape(len(variants.units), len(widths) - 1, 2)
    noise, size = np.pad(changes, ((0, 0), (0, 1), (0, 0))).transpose(2, 0, 1)
    # Where fewer bits seem to help, that is chance.
    noise = np.maximum.accumulate(noise[:, ::-1], axis=1)[:, ::-1]
    best = _best_choices(noise, size, budget - measured[0, 1])

    finalists = list(map(mixed, dict.fromkeys([*best, fitting[-1]])))
    scores = scorer.of_calibrations(variants.calibrations(finalists), len(finalists))
    results = zip(scores, finalists, strict=True)
    return max((r for r in results if r[0].packed_nbytes <= budget), key=lambda r: r[0].sqnr_db)[1]


class _LayerVariants:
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
    """The few choices of one column per row with the least `noise` and a `size` within `most`."""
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
