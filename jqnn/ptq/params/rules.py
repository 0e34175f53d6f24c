"""Applying a recipe to named tensors, with neither the model nor data."""

import re
from collections.abc import Collection, Mapping, Sequence

import msgspec

from jqnn._util import suggest
from jqnn.core.layout import Shape
from jqnn.spec.effects import DEFAULTS, Consumer, Unread, ignored, refuse, unread_by_weights
from jqnn.spec.recipe import Recipe, Rule
from jqnn.spec.rules import Roles, explicit_keys, layer_specs
from jqnn.spec.specs import LayerSpec, Spec

TABLE = re.compile(r"(^|[./])(wte|wpe|\w*embed\w*)([./](weight|embedding))?$", re.IGNORECASE)
LEAST_BLOCK = 16  # in a kernel with fewer input channels, scales for blocks would outweigh codes
_HEAD = re.compile(r"(^|[./])lm_head([./](weight|kernel))?$")
_ADVICE = "Use jqnn.quantize_model, or a recipe such as 'w4'"


class _DottedRule(Rule, frozen=True, kw_only=True):
    def matches(self, name: str) -> bool:
        """In a checkpoint, dots separate the parts of a name too."""
        return any(Rule.matches(self, name[: cut.start()]) for cut in re.finditer(r"\.|$", name))


def is_matrix(shape: Shape) -> bool:
    return sum(size > 1 for size in shape) > 1 and 0 not in shape


def matched_tables(matrices: Collection[str], patterns: Sequence[str]) -> list[str]:
    """The matrices that an `embeddings=` argument names."""
    found: list[str] = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (matched := list(filter(_DottedRule(match=pattern).matches, matrices))):
            raise ValueError(
                f"embeddings: {pattern!r} fits no matrix. {suggest(pattern, matrices)}"
            )
        found += matched
    return found


def roles_of(
    names: Sequence[str], weights: Mapping[str, Shape], tables: list[str], heads: Sequence[str] = ()
) -> Roles:
    """Assign the tensors their roles. Without a separate head, the largest table is the head."""
    entries = max((weights[name][0] for name in tables), default=0)
    tied = [name for name in tables if weights[name][0] == entries]
    heads = list(filter(_HEAD.search, weights)) or heads or tied
    return Roles(names, [name for name in tables if name not in heads], heads)


def weight_specs(
    recipe: Recipe, roles: Roles, weights: Collection[str], source: str, is_run: bool = False
) -> dict[str, Spec]:
    """The spec of each weight that is not skipped.

    Args:
        source: What holds the tensors, for errors.
        is_run: Whether the result runs as it is, so that a preset has to hold in full.
    """
    if recipe.repair == "all":
        raise ValueError(
            f"the recipe has repair: all, as 'auto' does, which needs the model and data. {_ADVICE}"
        )
    for index, rule in enumerate(recipe.rules):
        if rule.match in (":first", ":last"):
            raise ValueError(
                f"recipe rules[{index}]: {source} does not say which layer is {rule.match!r}. "
                "Match the tensor by its name"
            )
    rules = tuple(_DottedRule(**msgspec.structs.asdict(rule)) for rule in recipe.rules)
    with_dots = msgspec.structs.replace(recipe, rules=rules)
    settings, given = (
        layer_specs(with_dots, roles),
        explicit_keys(with_dots, roles) if is_run else {},
    )

    found = {}
    for name in (name for name in weights if not settings[name].skip):
        own, keys = settings[name], given.get(name, ())
        rounds = own.activations.mode != "float" and any("activations." in key for key in keys)
        asked = {
            f"rounding: {own.weights.rounding}": own.weights.reads_data,
            f"rescale: {own.rescale}": own.rescale != "none",
            f"transform: {own.transform}": own.transform != "none",
            "equalize: true": own.equalize,
            f"{own.activations.mode} {own.activations.dtype} activations": rounds,
        }
        if any(asked.values()):
            raise ValueError(
                f"the recipe gives tensor {name!r} {' and '.join(filter(asked.get, asked))}, which "
                f"needs the model and data. {_ADVICE}"
            )
        found[name] = own.weights

    only_weights = f"in {source} only weights are rounded. Use jqnn.quantize_model"

    def unread(name: str, spec: LayerSpec) -> Unread:
        yield [k for k in DEFAULTS if not k.startswith("weights.") or "learn" in k], only_weights
        if spec.skip or name not in weights:
            yield DEFAULTS, "it fits no float matrix or kernel that is quantized"
        yield from unread_by_weights(spec.weights)

    if weights:
        own_keys = dict.fromkeys(
            ("numerics", "target", "fuse_activations", "samples"), only_weights
        )
        refuse(recipe, ignored([Consumer(roles, unread, own_keys)], with_dots))
    return found


def row_axes(shape: Shape, spec: Spec, in_axis: int, summed: range) -> tuple[range, Spec]:
    """The axes that make a row of the weight, and the spec that it then has.

    Blocks run along the input channels alone, so that `QParams` can hold them in any rank.
    """
    if spec.block:
        if len(shape) == 2 or shape[in_axis] >= LEAST_BLOCK:
            return range(in_axis, in_axis + 1), spec
        spec = spec.replace(granularity="channel", block_size=0)
    return summed, spec
