"""`sweep`: one model under many settings."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import msgspec
import numpy as np

from jqnn._text import table
from jqnn._util import PathLike, PyTree, Shapes
from jqnn.analysis.scoring import Metric, Scorer, kept
from jqnn.core import checks
from jqnn.core.formats import label
from jqnn.frontend.models import traceable
from jqnn.frontend.shapes import Tracer
from jqnn.ptq import effects
from jqnn.ptq.calibrate import Calibrator
from jqnn.ptq.plan import Plan
from jqnn.ptq.quantize import settled
from jqnn.spec import methods
from jqnn.spec.effects import Place, refuse
from jqnn.spec.recipe import Recipe, Rule, Settings, as_recipe
from jqnn.spec.rules import dotted, overlaid, with_default
from jqnn.spec.settings_file import convert

_CALIBRATION, _RECIPE = "calibration", "recipe"


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Sweep:
    """The result of `sweep` or `sensitivity`. It prints as a table.

    Each array has one axis for each key of `over`, in the same order.

    Attributes:
        over: The values along each axis. Sets of calibration batches, and recipes that are not
            names, appear as their positions.
        recipes: The `Recipe` with which `quantize_model` makes each model. Each has `repair: none`.
        sqnr_db: The signal-to-quantization-noise ratio of the outputs, measured as in `report`.
        agreement: The share of top-1 choices that equal the float model's, or NaN if the outputs
            are not scores.
        packed_nbytes: The size of each model's parameters in a file.
        metric: The pytree that `metric` returns, averaged over all examples, or None without one.
    """

    over: Mapping[str, Sequence[Any]]
    recipes: np.ndarray
    sqnr_db: np.ndarray
    agreement: np.ndarray
    packed_nbytes: np.ndarray
    metric: Any

    def __repr__(self) -> str:
        metrics = {
            "metric" + jax.tree_util.keystr(path): x
            for path, x in jax.tree.leaves_with_path(self.metric)
            if x.shape == self.sqnr_db.shape
        }
        rows = [
            (
                *(_shown(values[i]) for values, i in zip(self.over.values(), at, strict=True)),
                f"{self.sqnr_db[at]:.1f}",
                "" if np.isnan(self.agreement[at]) else f"{self.agreement[at]:.1%}",
                int(self.packed_nbytes[at]),
                *(f"{x[at]:.4g}" for x in metrics.values()),
            )
            for at in np.ndindex(self.sqnr_db.shape)
        ]
        return table((*self.over, "SQNR dB", "agreement", "bytes", *metrics), rows)


def _shown(value: Any) -> str:
    """A format by its label, and a function or an object by its name unless it has a `repr`."""
    if isinstance(value, functools.partial):
        given = (*map(repr, value.args), *(f"{key}={x!r}" for key, x in value.keywords.items()))
        return f"{_shown(value.func)}({', '.join(given)})"
    is_unnamed = callable(value) or hasattr(value, "finish")
    if is_unnamed and (hasattr(value, "__name__") or type(value).__repr__ is object.__repr__):
        return getattr(value, "__name__", type(value).__name__)
    return label(value) if isinstance(value, str) else str(value)


def sweep(
    model: Callable[..., Any],
    batches: Iterable[Any],
    recipe: Recipe | PathLike = "w8a8",
    *,
    over: Mapping[str, Iterable[Any]],
    metric: Metric | None = None,
    evaluation: Iterable[Any] | None = None,
    chunk_size: int = 8,
    variables: PyTree = None,
    inputs: Callable[[Any], Any] | None = None,
    shapes: Shapes = None,
    constraints: Sequence[str] = (),
) -> Sweep:
    """Quantize and score a model for every combination of some settings.

    Each model is the one that `quantize_model` would return without repairs. Models that differ
    only in bit widths, clips, observers, rounding or calibration data share one compiled function.

    Args:
        model: The float model, as for `quantize_model`.
        batches: Typical inputs to calibrate on, as for `quantize_model`.
        recipe: The recipe to start from. "auto" stands for the settings that it chooses.
        over: The values to try for each key. A key is a setting such as `"weights.bits"`, a setting
            for some layers such as `"layer4/*:weights.bits"`, a top-level key of a recipe,
            `"recipe"` for whole recipes, or `"calibration"` for sets of batches. A value implies
            what it would in a rule: for example, a `block_size` brings blocks.
        metric: A function `(outputs, batch)` in `jax.numpy`, which returns a pytree of means over
            the batch. `batch` includes any labels, and text in it is None.
        evaluation: The batches to score on, by default `batches`. They are held in memory.
        chunk_size: How many quantized models are in memory at a time.
        variables: The weights of a Linen module, or the first argument of a function.
        inputs: A function that picks the model's arguments from each batch, such as to drop labels.
        shapes: The symbolic shape of each argument, as in `quantize_model`.
        constraints: Bounds on the sizes that `shapes` names, such as `"t <= 1024"`.

    Returns:
        The scores and the recipe of each combination.

    Raises:
        ValueError: If a value has no effect on any layer in some combination.

    Examples:
        >>> import numpy as np, jqnn
        >>> x, w = np.random.default_rng(0).normal(size=(2, 32, 32)).astype("float32")
        >>> result = jqnn.sweep(lambda x: x @ w, [x], over={"weights.bits": [2, 4, 8]})
        >>> result.sqnr_db.argsort().tolist()
        [0, 1, 2]
    """
    axes = axes_of(over)
    shape, sets = tuple(map(len, axes.values())), axes.get(_CALIBRATION)
    points = [dict(zip(axes, at, strict=True)) for at in np.ndindex(shape)]
    first = [point for point in points if point.get(_CALIBRATION, 0) == 0]
    original, batches = traceable(model, variables), kept(batches)
    options = {"variables": variables, "inputs": inputs, "shapes": shapes}
    plain = functools.cache(
        lambda recipe: settled(recipe, model, batches, constraints=constraints, **options)
    )
    base = as_recipe(recipe)
    changes = [_Change(base, {key: axes[key][i] for key, i in p.items()}, plain) for p in first]
    recipes = list[Recipe]()

    def review(plans: Sequence[Plan]) -> None:
        _require_effects(changes, plans)
        if sets is not None and not any(plan.has_ranges or plan.reads_samples for plan in plans):
            raise ValueError("over['calibration'] has no effect: the recipe reads no data")
        # A sweep repairs nothing, and each recipe has to give the model that was scored.
        recipes[:] = list(map(effects.pruned, plans))

    tracer = Tracer(original, shapes, constraints)
    calibrator = Calibrator(tracer, [change.recipe for change in changes], review=review)
    runs: Any = (calibrator(each, inputs) for each in ([batches] if sets is None else sets))
    runs = itertools.chain([next(runs)], runs)  # its errors say the most, so it comes first
    scorer = Scorer(
        original, batches if evaluation is None else kept(evaluation), inputs, metric, chunk_size
    )
    scores = scorer.of_calibrations(itertools.chain.from_iterable(runs), len(points))

    # The calibration set changed slowest.
    order = np.argsort(np.argsort([p.get(_CALIBRATION, 0) for p in points], kind="stable"))

    def arranged(*values: Any) -> np.ndarray:
        return np.array(values)[order].reshape(*shape, *np.shape(values[0]))

    shown = {k: tuple(range(len(v))) if k == _CALIBRATION else v for k, v in axes.items()}
    if _RECIPE in shown:
        shown[_RECIPE] = tuple(r if isinstance(r, str) else i for i, r in enumerate(axes[_RECIPE]))
    every_recipe = arranged(*recipes * (len(points) // len(recipes)))
    return Sweep(shown, every_recipe, *jax.tree.map(arranged, *scores))


def axes_of(over: Any) -> dict[str, tuple[Any, ...]]:
    if not isinstance(over, Mapping) or not over or not all(isinstance(k, str) for k in over):
        raise TypeError(
            f'over must be a dict such as {{"weights.bits": [4, 8]}}, got {checks.brief(over)}'
        )
    axes = {}
    for key, values in over.items():
        is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
        listed = list(values) if is_list and getattr(values, "ndim", None) != 0 else []
        if not listed:
            raise ValueError(f"over[{key!r}] must be a list of values, got {checks.brief(values)}")
        axes[key] = tuple(x.item() if getattr(x, "ndim", None) == 0 else x for x in listed)
    return axes


def nested(point: Mapping[str, Any]) -> dict[str, Any]:
    """`{"weights.bits": 4}` as `{"weights": {"bits": 4}}`, once each is known to be a setting."""
    settings: dict[str, Any] = {}
    for key, value in point.items():
        section, _, name = key.partition(".")
        own = {section: {name: value} if name else value}
        checked = convert(own, Settings, f"over[{key!r}]")
        if twice := dotted(checked).keys() & dotted(msgspec.convert(settings, Settings)).keys():
            raise ValueError(f"over gives {min(twice)!r} twice")
        settings = overlaid(settings, methods.plain(checked))
    return settings


class _Change:
    """One combination. A setting for all layers changes the default, so the rules still hold."""

    def __init__(
        self, recipe: Recipe, point: Mapping[str, Any], plain: Callable[..., Recipe]
    ) -> None:
        content = plain(as_recipe(point.get(_RECIPE, recipe))).to_dict()
        by_match = dict[str, dict[str, Any]]({"": {}})
        for key, value in point.items():
            match, _, path = key.rpartition(":")
            if key not in (*content, _CALIBRATION, _RECIPE):
                by_match.setdefault(match, {})[path] = value
        for key in point.keys() & {"check", "repair"}:
            raise ValueError(f"over[{key!r}] has no effect: a sweep scores recipes as they are")
        content |= {key: point[key] for key in ("default", "rules") if key in point}
        self.base = Recipe.from_dict(content)
        self._own = {k: point[k] for k in content if k in point and k not in ("default", "rules")}
        self._rules = [
            msgspec.convert({"match": match, **nested(own)}, Rule)
            for match, own in by_match.items()
        ]
        changed = with_default(Recipe.from_dict(content | self._own), self._rules[0])
        self.recipe = msgspec.structs.replace(changed, rules=(*changed.rules, *self._rules[1:]))

    def require_effects(self, plan: Plan) -> None:
        for rule in self._rules:
            names = plan.roles.matched(rule) if rule.match else plan.specs
            for key, value in (dotted(rule) | ({} if rule.match else self._own)).items():
                if why := effects.why_unused(plan, names, key, value):
                    key = f"{rule.match}:{key}" if rule.match else key
                    raise ValueError(f"over[{key!r}]={value!r} has no effect: {why}")


def _require_effects(changes: Sequence[_Change], plans: Sequence[Plan]) -> None:
    """A swept value has to count in every row, and the recipe's own settings in one."""
    by_base: dict[Recipe, list[dict[Place, str]]] = {}
    for change, plan in zip(changes, plans, strict=True):
        change.require_effects(plan)
        by_base.setdefault(change.base, []).append(effects.ignored_by(plan))
    for base, (first, *others) in by_base.items():
        refuse(base, {p: why for p, why in first.items() if all(p in o for o in others)})
