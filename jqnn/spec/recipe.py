"""Recipes: which layers to quantize, and how."""

import glob
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeVar

import msgspec
import yaml
from msgspec import UNSET, UnsetType

from jqnn._util import PathLike, existing_file, fits_layer, lookup, replacing, suggest
from jqnn.calibration.coding import WeightCoding
from jqnn.calibration.observers import MSE, MinMax, MovingAverage, Percentile
from jqnn.core.formats import MIN_BITS, format_of
from jqnn.numerics import runtime
from jqnn.spec.settings_file import convert, read_yaml

ByteType = Literal["int8", "uint8", "fp8", "float8_e4m3fn", "float8_e5m2"]
WeightType = Literal[
    ByteType, "int4", "uint4", "int2", "uint2", "nf4", "float4_e2m1fn", "mxfp4", "mxfp8"
]
Granularity = Literal["channel", "tensor", "block"]

_LIMITS = {
    "bits": (MIN_BITS, 8),
    "clip": (0.001, 16),
    "percentile": (50, 100),
    "momentum": (0, 1),
    "block_size": (1, 2**20),
}
_BLOCK_SIZE, _MX_BLOCK_SIZE = 128, 32


class _Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class _Codes(_Section, frozen=True):
    """How a tensor is quantized. A setting that is left out is inherited."""

    bits: int | UnsetType = UNSET
    symmetric: bool | UnsetType = UNSET
    clip: float | UnsetType = UNSET
    learn: bool | UnsetType = UNSET

    def __post_init__(self) -> None:
        for name, (least, most) in _LIMITS.items():
            value: Any = getattr(self, name, UNSET)
            if value is not UNSET and not least <= value <= most:
                raise ValueError(f"{name} must be from {least} to {most}, got {value}")


class Activations(_Codes, frozen=True):
    mode: Literal["static", "dynamic", "float"] | UnsetType = UNSET
    dtype: ByteType | UnsetType = UNSET
    observer: Literal["minmax", "moving_average", "percentile", "mse"] | UnsetType = UNSET
    percentile: float | UnsetType = UNSET
    momentum: float | UnsetType = UNSET


class Weights(_Codes, frozen=True):
    dtype: WeightType | UnsetType = UNSET
    granularity: Granularity | UnsetType = UNSET
    block_size: int | UnsetType = UNSET
    observer: Literal["minmax", "mse"] | UnsetType = UNSET
    rounding: Literal["nearest", "gptq"] | UnsetType = UNSET


class Settings(_Section, frozen=True):
    skip: bool | UnsetType = UNSET
    correct_bias: bool | UnsetType = UNSET
    equalize: bool | UnsetType = UNSET
    rescale: Literal["none", "smooth", "awq"] | UnsetType = UNSET
    weights: Weights | UnsetType = UNSET
    activations: Activations | UnsetType = UNSET


class Rule(Settings, frozen=True, kw_only=True):
    match: str

    def matches(self, name: str) -> bool:
        """Whether the pattern fits the name, or a part of the model that holds the layer."""
        return fits_layer(self.match, name)


_CODES: dict[str, Any] = {"dtype": "int8", "bits": 8, "clip": 1.0, "learn": True}
DEFAULTS = Settings(
    skip=False,
    correct_bias=True,
    equalize=False,
    rescale="none",
    weights=Weights(
        **_CODES, symmetric=True, granularity="channel", observer="minmax", rounding="nearest"
    ),
    activations=Activations(
        **_CODES, mode="static", symmetric=False, observer="minmax", percentile=99.99, momentum=0.9
    ),
)


class Recipe(_Section, frozen=True):
    """A default for all layers, then rules that each change the layers they match, in order.

    >>> recipe = Recipe.from_dict({"rules": [{"match": "fc", "skip": True}]})
    >>> Recipe.load("w8a8").numerics
    'onnx'
    """

    numerics: str = "onnx"
    fuse_activations: Literal["runtime", "all"] = "runtime"
    samples: int = 256
    default: Settings = Settings()
    rules: tuple[Rule, ...] = ()

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "numerics", runtime(str(self.numerics).lower()).name)
        if not isinstance(self.default, Settings) or not all(
            isinstance(r, Rule) for r in self.rules
        ):
            raise TypeError("give default and rules as plain dicts through Recipe.from_dict")
        if self.samples < 1:
            raise ValueError(f"samples must be at least 1, got {self.samples}")

    @classmethod
    def from_dict(cls, settings: Mapping[str, Any]) -> Self:
        """The recipe with the keys of a YAML file."""
        return convert(settings, cls, "recipe")

    @classmethod
    def load(cls, source: PathLike) -> Self:
        """A preset by name, or a YAML file by path."""
        available = presets()
        is_bare_name = isinstance(source, str) and re.fullmatch(r"[\w-]*", source)
        if is_bare_name and (source in available or not Path(source).is_file()):
            source = lookup("recipe", str(source).lower(), available)
        file = existing_file(source, "the recipe")
        return convert(read_yaml(file), cls, f"recipe {str(source)!r}")

    def to_dict(self) -> dict[str, Any]:
        """The keys of its YAML file."""
        content = msgspec.json.decode(msgspec.json.encode(self))
        return content | {"rules": [{"match": rule["match"], **rule} for rule in content["rules"]]}

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.to_dict(), sort_keys=False, default_flow_style=None, width=100)

    def save(self, path: PathLike) -> None:
        """Write a YAML file that `load` reads."""
        with replacing(path) as stream:
            stream.write(self.to_yaml().encode())


def as_recipe(recipe: Any) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, Mapping):
        return Recipe.from_dict(recipe)
    if isinstance(recipe, str) or hasattr(recipe, "__fspath__"):
        return Recipe.load(recipe)
    raise TypeError(f"recipe must be a preset's name, a path or a Recipe, got {recipe!r}")


def presets() -> dict[str, Path]:
    """The files of `configs/`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {file.stem: file for file in sorted(folder.glob("*.yaml"))}


class Roles(NamedTuple):
    """The names in a model that rules can match."""

    layers: Sequence[str]  # in the order in which they run
    embeddings: Sequence[str] = ()
    heads: Sequence[str] = ()  # the layers that score each entry of an embedding table

    @property
    def ends(self) -> dict[str, Sequence[str]]:
        ends = {":first": self.layers[:1], ":last": self.layers[-1:]}
        return ends | {":head": self.heads, ":embeddings": self.embeddings}

    def matched(self, rule: Rule) -> Sequence[str]:
        if rule.match in self.ends:
            return self.ends[rule.match]
        return list(filter(rule.matches, dict.fromkeys((*self.layers, *self.embeddings))))


def layer_settings(
    recipe: Recipe, names: Roles | Iterable[str], is_whole: bool = True
) -> dict[str, Any]:
    """The complete `Settings` of each layer. In a whole model, each rule has to fit some layer."""
    *_, (_, _, settings) = sections(recipe, names, is_whole)
    return settings


def sections(
    recipe: Recipe, names: Roles | Iterable[str], is_whole: bool = True
) -> Iterator[tuple[Settings, Sequence[str], dict[str, Any]]]:
    """The default and each rule, with the layers that it fits and all settings once it holds."""
    roles = names if isinstance(names, Roles) else Roles(list(names))
    settings = dict.fromkeys((*roles.layers, *roles.embeddings), _merged(DEFAULTS, recipe.default))
    yield recipe.default, list(settings), settings
    for index, rule in enumerate(recipe.rules):
        matched = roles.matched(rule)
        if is_whole and not matched and rule.match not in roles.ends:
            hint = suggest(rule.match, settings) or "The model has no layers."
            raise ValueError(f"recipe rules[{index}]: match={rule.match!r} fits no layer. {hint}")
        settings = settings | {name: _merged(settings[name], rule) for name in matched}
        yield rule, matched, settings


def dotted(settings: _Section, prefix: str = "") -> dict[str, Any]:
    """The settings that are given, as in `{"weights.bits": 4}`."""
    found: dict[str, Any] = {}
    for name, value in msgspec.structs.asdict(settings).items():
        if isinstance(value, _Section):
            found |= dotted(value, f"{name}.")
        elif value is not UNSET and name != "match":
            found[prefix + name] = value
    return found


def code_bits(settings: Any) -> int | None:
    """The `bits` of a tensor, or None if they are all that its type has."""
    return None if settings.bits == format_of(settings.dtype).bits else settings.bits


def weight_coding(settings: Any) -> WeightCoding:
    """How a mixed layer or an embedding table with these complete settings is rounded."""
    own = settings.weights
    is_mx = own.dtype.startswith("mx")
    return WeightCoding(
        dtype=own.dtype,
        bits=code_bits(own),
        symmetric=own.symmetric,
        granularity="block" if is_mx else own.granularity,
        block_size=own.block_size or (_MX_BLOCK_SIZE if is_mx else _BLOCK_SIZE),
        clip=own.clip,
        observer=own.observer,
    )


def observer_of(settings: Any) -> Any:
    """The observer of an activation's complete settings."""
    if settings.observer == "mse":
        return MSE(settings.bits, settings.symmetric)
    if settings.observer == "percentile":
        return Percentile(settings.percentile)
    return MinMax() if settings.observer == "minmax" else MovingAverage(settings.momentum)


def with_layers(recipe: Recipe, roles: Roles, changes: Mapping[str, Any]) -> Recipe:
    """`recipe`, with rules that make `changes` to the layers that they name, and to no others."""
    content, current = recipe.to_dict(), layer_settings(recipe, roles)
    names = list(current)
    given = {name: msgspec.convert(changes.get(name, {}), Settings) for name in names}
    wanted = {name: msgspec.to_builtins(_merged(current[name], given[name])) for name in names}
    # A name also matches the layers within it, whose own rules come later.
    for name in sorted(names):
        if change := _difference(msgspec.to_builtins(current[name]), wanted[name]):
            content["rules"].append({"match": glob.escape(name), **change})
            rule = msgspec.convert(content["rules"][-1], Rule)
            current |= {
                other: _merged(current[other], rule) for other in filter(rule.matches, names)
            }
    return Recipe.from_dict(content)


def with_default(recipe: Recipe, change: Settings) -> Recipe:
    """`recipe`, with its default changed as a rule would change it."""
    old, given = _merged(DEFAULTS, recipe.default), msgspec.to_builtins(change)
    given.pop("match", None)
    content = overlaid(
        overlaid(msgspec.to_builtins(recipe.default), given),
        _difference(msgspec.to_builtins(old), msgspec.to_builtins(_merged(old, change))),
    )
    return msgspec.structs.replace(recipe, default=msgspec.convert(content, Settings))


def overlaid(base: Mapping[str, Any], change: Mapping[str, Any]) -> dict[str, Any]:
    """Settings as dicts, one over the other."""
    inner = {k: overlaid(base.get(k, {}), v) for k, v in change.items() if isinstance(v, Mapping)}
    return {**base, **change, **inner}


def _difference(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """What turns `old` into `new`. It spells out whatever a change would imply otherwise."""
    changed = {key: value for key, value in new.items() if value != old.get(key)}
    for key, implied in (("dtype", "bits"), ("block_size", "granularity")):
        changed |= {implied: new[implied]} if key in changed else {}
    return {k: _difference(old[k], v) if isinstance(v, Mapping) else v for k, v in changed.items()}


S = TypeVar("S", bound=_Section)


def _merged(base: S, change: _Section) -> S:
    changed: dict[str, Any] = {}
    for name in base.__struct_fields__:
        if (new := getattr(change, name)) is not UNSET:
            changed[name] = _merged(getattr(base, name), new) if isinstance(new, _Section) else new
    implied = _implied(base, changed) if isinstance(base, _Codes) else {}
    return msgspec.structs.replace(base, **(implied | changed))


def _implied(base: Any, changed: Mapping[str, Any]) -> dict[str, Any]:
    """What has to change too, for a setting to have any effect."""
    implied: dict[str, Any] = {"granularity": "block"} if "block_size" in changed else {}
    old, new = format_of(base.dtype), format_of(changed.get("dtype", base.dtype))
    if new.bits != old.bits or not new.is_integer:
        implied["bits"] = new.bits
    elif old.is_integer and changed.get("bits", 0) > old.bits:
        implied["dtype"] = "uint8" if base.dtype.startswith("u") else "int8"
    return implied
