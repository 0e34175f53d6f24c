"""Finding the settings of a recipe that no layer reads, so that they can be refused."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jqnn.core.formats import label
from jqnn.spec.recipe import Recipe, presets
from jqnn.spec.rules import Roles, dotted, sections
from jqnn.spec.specs import LayerSpec, Spec

DEFAULTS = dotted(LayerSpec())
STATIC_KEYS = tuple(f"activations.{key}" for key in ("observer", "percentile", "momentum", "clip"))
# These values switch a feature off, so a layer that ignores them behaves as they ask.
_IDLE = {
    **dict.fromkeys(("rescale", "transform"), "none"),
    "activations.mode": "float",
    "weights.rounding": "nearest",
    **dict.fromkeys(("correct_bias", "equalize", "products"), False),
    **dict.fromkeys(("weights.learn", "activations.learn"), False),
    **dict.fromkeys(("weights.clip", "activations.clip"), 1),
}

Unread = Iterator[tuple[Iterable[str], str]]  # keys, and why they have no effect


class Place(NamedTuple):
    """Where a recipe has a setting."""

    section: int | None  # 0 for the default, then the rules; None for the recipe's own keys
    key: str


class Consumer(NamedTuple):
    """A model or a checkpoint, described by which settings it reads."""

    roles: Roles
    unread: Callable[[str, LayerSpec], Unread]  # by a layer with these complete settings
    unread_by_all: Mapping[str, str]  # for each of the recipe's own keys, the reason or ""

    def why(self, name: str, spec: LayerSpec, key: str, value: Any) -> str:
        """Explain why a layer ignores `value`, or return "" if it does not."""
        if key == "skip" or (key in _IDLE and _IDLE[key] == value):
            return ""
        return next((why for keys, why in self.unread(name, spec) if key in keys), "")


def refuse(recipe: Recipe, found: Mapping[Place, str]) -> None:
    """Raise for the first ignored setting. A preset is exempt, since it has to serve any model."""
    if found and recipe not in map(Recipe.load, presets()):
        (section, key), why = next(iter(found.items()))
        where = "" if section is None else f" rules[{section - 1}]" if section else " default"
        raise ValueError(f"recipe{where}: {key}={why}")


def ignored(consumers: Iterable[Consumer], recipe: Recipe) -> dict[Place, str]:
    """Find the settings that no consumer reads, each with its value and the reason."""
    found, used = dict[Place, str](), set[Place]()
    for consumer in consumers:
        for at, value, why in _verdicts(consumer, recipe):
            if why:
                found.setdefault(at, f"{value!r} has no effect: {why}")
            else:
                used.add(at)
    return {at: why for at, why in found.items() if at not in used}


def unread_by_weights(weights: Spec) -> Unread:
    if not (weights.symmetric or weights.format.has_zero_point):
        yield ["weights.symmetric"], f"{label(weights.dtype)} is always symmetric"
    if weights.symmetric and weights.format.is_affine:
        yield ["weights.symmetric"], f"{weights.dtype} is never symmetric"
    if weights.format.block and weights.granularity != "block":
        yield ["weights.granularity"], f"{weights.dtype} is always in blocks"
    if weights.block is None:
        yield ["weights.block_size"], f"weights.granularity is {weights.granularity}"


def _verdicts(consumer: Consumer, recipe: Recipe) -> Iterator[tuple[Place, Any, str]]:
    """Yield each setting with the reason why a layer ignores it, or with "" if one reads it.

    A layer may read a setting right after its rule, or once all the rules are applied.
    """
    for key, why in consumer.unread_by_all.items():
        if consumer.roles.names and (value := getattr(recipe, key)) != getattr(Recipe(), key):
            yield Place(None, key), value, why
    steps = list(sections(recipe, consumer.roles, is_whole=False))
    for index, (section, names, specs) in enumerate(steps):
        for key, value in dotted(section).items():
            if index == 0 and value == DEFAULTS[key]:
                continue  # it only spells the default out
            for name in names:
                why = consumer.why(name, steps[-1][2][name], key, value)
                why = why and consumer.why(name, specs[name], key, value) and why
                if why and index and _restores(steps, index, name, key):
                    why = ""
                yield Place(index, key), value, why
                if not why:
                    break


def _restores(steps: Sequence[Any], index: int, name: str, key: str) -> bool:
    """Whether a rule undoes an earlier rule's change to the layer."""
    *earlier, before, after = (dotted(step[2][name]).get(key) for step in steps[: index + 1])
    return after != before and after in earlier
