"""Which settings a plan's layers read. One that no layer reads is refused."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from jqnn._text import counted
from jqnn.calibration.rotations import rotation_for
from jqnn.core.formats import label
from jqnn.lowering.placement import place
from jqnn.ptq.plan import Plan
from jqnn.spec.effects import (
    DEFAULTS,
    STATIC_KEYS,
    Consumer,
    Place,
    Unread,
    ignored,
    refuse,
    unread_by_weights,
)
from jqnn.spec.recipe import Recipe
from jqnn.spec.rules import dotted
from jqnn.spec.specs import LayerSpec

_WEIGHTS, _ACTIVATIONS = (
    [k for k in DEFAULTS if k.startswith(p)] for p in ("weights", "activations")
)
_FITTING = ["correct_bias", "equalize", "rescale", "transform"]


def require_effects(plans: Sequence[Plan], recipe: Recipe | None = None) -> None:
    """Raise if a setting of the plans' one recipe has no effect in any of them."""
    recipe = recipe or plans[0].recipe
    refuse(recipe, ignored(map(_consumer, plans), recipe))


def ignored_by(plan: Plan) -> dict[Place, str]:
    return ignored([_consumer(plan)], plan.recipe)


def pruned(*plans: Plan) -> Recipe:
    """Return the plans' recipe without ignored settings or repairs. It builds the same model."""
    content: dict[str, Any] = plans[0].recipe.to_dict() | {"repair": "none"}
    for section, key in ignored(map(_consumer, plans), plans[0].recipe):
        own = content if section is None else [content["default"], *content["rules"]][section]
        part, _, name = key.rpartition(".")
        del (own[part] if part else own)[name]
    return Recipe.from_dict(content)


def why_unused(plan: Plan, names: Iterable[str], key: str, value: Any) -> str:
    """Explain why none of these layers ends up using this value, or return "" if one does."""
    consumer = _consumer(plan, is_strict=key not in DEFAULTS)
    if key not in DEFAULTS:
        return consumer.unread_by_all.get(key, "")
    reasons = [
        consumer.why(name, plan.specs[name], key, value)
        if dotted(plan.specs[name]).get(key) == value
        or (key == "transform" and name in plan.folded)
        else "rules set it otherwise for every layer"
        for name in names
    ]
    return "" if "" in reasons else next(iter(reasons), "it fits no layer")


def _consumer(plan: Plan, is_strict: bool = False) -> Consumer:
    """Unless `is_strict`, a key counts as read if other data or activations would read it."""
    unread = {}
    if not plan.layers:
        unread["fuse_activations"] = "only layers that pass codes on can fuse, and there are none"
    elif is_strict and not _can_fuse_more(plan):
        unread["fuse_activations"] = "no activation between two layers is more than a clamp"
    if not any(plan.spec(name).has_static_input for name in plan.sites):
        unread["numerics"] = "no layer has static activations, which a runtime would round"
    reads_samples = plan.reads_samples or plan.recipe.samples == "auto"
    if not reads_samples and (is_strict or len(plan.layers) == len(plan.sites)):
        unread["samples"] = "no layer is fitted on samples, as one with rounding: gptq would be"
    return Consumer(plan.roles, functools.partial(_unread, plan), unread)


def _can_fuse_more(plan: Plan) -> bool:
    given = plan.traced.graph, plan.traced.values, plan.placement.layers
    return place(*given, True).observed != place(*given, False).observed


def _unread(plan: Plan, name: str, spec: LayerSpec) -> Unread:
    activations, training = spec.activations, plan.traced.values.training
    if spec.skip:
        yield DEFAULTS, f"layer {name!r} has skip: true"
    if name not in plan.roles.products:
        yield ["products"], f"{name!r} is not a product of two activations"
    elif not spec.products:
        yield DEFAULTS, f"the product {name!r} stays float without products: true"
    else:
        yield [*_WEIGHTS, *_FITTING], f"the product {name!r} has no weights"
    if name in plan.roles.embeddings:
        why = f"{name!r} is an embedding table, whose weights are rounded to nearest"
        yield [*_ACTIVATIONS, *_FITTING, *["weights.rounding"] * spec.weights.reads_data], why
    elif name in plan.all_sites.tables:
        yield ["transform"], f"{name!r} is also an embedding table, whose rows are read as they are"
    weight = plan.sites[name].weight if name in plan.sites else None
    if (
        spec.transform == "hadamard"
        and weight is not None
        and rotation_for(weight.shape[-2]) is None
    ):
        channels = counted(weight.shape[-2], "channel")
        yield ["transform"], f"an output of {name!r} reads {channels}, which no rotation fits"
    if training:
        yield ["equalize"], "training keeps each channel at the size that the model gives it"
    if training != "weights":
        yield ["weights.learn", "activations.learn"], "only prepare_qat learns ranges"

    if activations.mode == "float":
        yield [*_ACTIVATIONS, "products"], "activations.mode is float, so no activation is rounded"
    if activations.mode == "dynamic":
        why = "activations.mode is dynamic, so ranges are found as the model runs"
        yield [*STATIC_KEYS, "activations.learn"], why
    for key, observer in (("percentile", "percentile"), ("momentum", "moving_average")):
        if activations.observer != observer and not (training and key == "momentum"):
            why = f"activations.observer is {activations.observer}, and it needs {observer}"
            yield [f"activations.{key}"], why
    if not (activations.symmetric or activations.format.has_zero_point):
        yield ["activations.symmetric"], f"{label(activations.dtype)} is always symmetric"
    yield from unread_by_weights(spec.weights)

    final = plan.specs[name]
    if final.equalize and not final.skip and name not in plan.equalized:
        why = "it needs two such layers with only ReLU, pooling, padding or flattening between"
        yield ["equalize"], why
