"""Which settings a layer reads. One that no layer reads is refused."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from jqnn.core.formats import format_of
from jqnn.lowering.placement import place
from jqnn.ptq.mixed_plan import needs_data
from jqnn.ptq.plan import Plan, compensated_layers
from jqnn.spec.recipe import DEFAULTS, Recipe, dotted, presets, sections

_DEFAULTS = dotted(DEFAULTS) | {"weights.block_size": None}
_ACTIVATIONS = [key for key in _DEFAULTS if key.startswith("activations.")]
_RANGING = [f"activations.{key}" for key in ("observer", "percentile", "momentum", "clip")]
_LEARN = ["weights.learn", "activations.learn"]
_FITTING = ["correct_bias", "equalize", "weights.rounding"]
# Values that ask for nothing, which is what a layer does that does not read them.
IDLE = {
    "skip": True,
    "correct_bias": False,
    "equalize": False,
    "rescale": "none",
    "activations.mode": "float",
    "weights.rounding": "nearest",
    **dict.fromkeys(_LEARN, False),
    **dict.fromkeys(("weights.clip", "activations.clip"), 1),
}


class Place(NamedTuple):
    """Where a recipe has a setting."""

    section: int | None  # 0 for the default, then the rules; None for the recipe's own keys
    key: str


def require_effects(plans: Sequence[Plan], recipe: Recipe | None = None) -> None:
    """Raise if a setting of the plans' one recipe has no effect in any of them."""
    recipe = recipe or plans[0].recipe
    refuse(recipe, ignored(plans, recipe))


def refuse(recipe: Recipe, found: Mapping[Place, str]) -> None:
    """A preset serves any model and any purpose, as far as it applies."""
    if found and recipe not in map(Recipe.load, presets()):
        (section, key), why = next(iter(found.items()))
        where = "" if section is None else f" rules[{section - 1}]" if section else " default"
        raise ValueError(f"recipe{where}: {key}={why}")


def ignored(plans: Sequence[Plan], recipe: Recipe) -> dict[Place, str]:
    """The settings that have no effect in any of the plans, each with its value and the reason."""
    found, used = dict[Place, str](), set[Place]()
    for plan in plans:
        for at, value, why in _verdicts(plan, recipe):
            if why:
                found.setdefault(at, f"{value!r} has no effect: {why}")
            else:
                used.add(at)
    return {at: why for at, why in found.items() if at not in used}


def pruned(plan: Plan) -> Recipe:
    """The plan's recipe without the settings that have no effect. It gives the same model."""
    content = plan.recipe.to_dict()
    for section, key in ignored([plan], plan.recipe):
        own = content if section is None else [content["default"], *content["rules"]][section]
        part, _, name = key.rpartition(".")
        del (own[part] if part else own)[name]
    return Recipe.from_dict(content)


def why_unused(plan: Plan, names: Iterable[str], key: str, value: Any) -> str:
    """Why none of these layers goes by this value in the end, or nothing if one does."""
    if key not in _DEFAULTS:
        return _unread_by_all(plan, is_strict=True).get(key, "")
    reasons = [
        _Reader(plan).why(name, plan.settings[name], key, value)
        if dotted(plan.settings[name]).get(key) == value
        else "rules set it otherwise for every layer"
        for name in names
    ]
    return "" if "" in reasons else next(iter(reasons), "it fits no layer")


def _verdicts(plan: Plan, recipe: Recipe) -> Iterator[tuple[Place, Any, str]]:
    """A setting counts if a layer reads it where it is written, or once all the rules hold."""
    for key, why in _unread_by_all(plan, is_strict=False).items():
        if plan.settings and (value := getattr(recipe, key)) != getattr(Recipe(), key):
            yield Place(None, key), value, why
    steps, reader = list(sections(recipe, plan.roles, is_whole=False)), _Reader(plan)
    for index, (section, names, settings) in enumerate(steps):
        for key, value in dotted(section).items():
            if index == 0 and value == _DEFAULTS[key]:
                continue  # it only spells the default out
            for name in names:
                why = reader.why(name, steps[-1][2][name], key, value)
                why = why and reader.why(name, settings[name], key, value) and why
                if why and index and _restores(steps, index, name, key):
                    why = ""
                yield Place(index, key), value, why
                if not why:
                    break


def _restores(steps: Sequence[Any], index: int, name: str, key: str) -> bool:
    """Whether a rule takes back what the one for a part around the layer has changed."""
    *earlier, before, after = (dotted(step[2][name]).get(key) for step in steps[: index + 1])
    return after != before and after in earlier


def _unread_by_all(plan: Plan, is_strict: bool) -> dict[str, str]:
    mixed = [plan.settings[name] for name in plan.mixed]
    unread = {}
    if not plan.layers:
        unread["fuse_activations"] = "only layers that pass codes on fuse, and the model has none"
        if not any(each.activations.mode == "static" for each in mixed):
            unread["numerics"] = "no layer has static activations, which a runtime would round"
    elif is_strict and not _can_fuse_more(plan):
        unread["fuse_activations"] = "no activation between two layers is more than a clamp"
    if not compensated_layers(plan) and not (any(map(needs_data, mixed)) if is_strict else mixed):
        unread["samples"] = "only rounding: gptq and mixed layers that need data keep samples"
    return unread


def _can_fuse_more(plan: Plan) -> bool:
    given = plan.traced.graph, plan.traced.values, plan.placement.layers
    return place(*given, True).observed != place(*given, False).observed


class _Reader:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def why(self, name: str, settings: Any, key: str, value: Any) -> str:
        """Why a layer with these complete settings does not go by `value`, if it does not."""
        if key == "skip" or IDLE.get(key, msgspec.UNSET) == value:
            return ""
        return next((why for keys, why in self._unread(name, settings) if key in keys), "")

    def _unread(self, name: str, settings: Any) -> Iterator[tuple[Iterable[str], str]]:
        plan, weights, activations = self._plan, settings.weights, settings.activations
        trains = plan.purpose == "training"
        if settings.skip:
            yield _DEFAULTS, f"layer {name!r} has skip: true"
        if name in plan.roles.embeddings:
            if trains:
                yield _DEFAULTS, f"training leaves the embedding table {name!r} float"
            why = f"{name!r} is an embedding table, whose weights are rounded to nearest"
            yield [*_ACTIVATIONS, *_FITTING, "rescale"], why
        if trains:
            yield _FITTING, "training does not use it"
        else:
            yield _LEARN, "only prepare_qat learns ranges"

        if activations.mode == "float":
            yield _ACTIVATIONS, "activations.mode is float, so no activation is rounded"
        if activations.mode == "dynamic":
            yield _RANGING, "activations.mode is dynamic, so ranges are found as the model runs"
        for key, observer in (("percentile", "percentile"), ("momentum", "moving_average")):
            if activations.observer != observer and not (trains and key == "momentum"):
                why = f"activations.observer is {activations.observer}, and it needs {observer}"
                yield [f"activations.{key}"], why
        if not (activations.symmetric or format_of(activations.dtype).is_integer):
            yield ["activations.symmetric"], f"{activations.dtype} is always symmetric"
        yield from unread_by_weights(weights)

        final = plan.settings[name]
        if final.equalize and not final.skip and name not in plan.equalized:
            why = "it needs two such layers with only ReLU, pooling, padding or flattening between"
            yield ["equalize"], why
        is_compensated = name in plan.layers and final.weights.rounding == "gptq"
        if is_compensated and name not in compensated_layers(plan):
            yield ["weights.rounding"], f"{name!r} shares its weight, so it is rounded to nearest"


def unread_by_weights(weights: Any) -> Iterator[tuple[Iterable[str], str]]:
    """The keys that these complete settings leave without effect, with the reason."""
    if not (weights.symmetric or format_of(weights.dtype).is_integer):
        yield ["weights.symmetric"], f"{weights.dtype} is always symmetric"
    if format_of(weights.dtype).is_mx:
        if weights.granularity != "block":
            yield ["weights.granularity"], f"{weights.dtype} is always in blocks"
    elif weights.granularity != "block":
        yield ["weights.block_size"], f"weights.granularity is {weights.granularity}"
