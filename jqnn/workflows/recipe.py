"""Recipes: which layers to quantize, and how."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import msgspec
from msgspec import UNSET, UnsetType

from jqnn._util import PathLike, existing_file, lookup, suggest
from jqnn.core.formats import MIN_BITS
from jqnn.numerics import runtime
from jqnn.workflows.settings_file import convert, read_yaml

Dtype = Literal["int8", "uint8"]
Granularity = Literal["channel", "tensor"]


class _Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Activations(_Section, frozen=True):
    """How the input of a layer is quantized. A setting that is left out is inherited."""

    dtype: Dtype | UnsetType = UNSET
    bits: int | UnsetType = UNSET
    symmetric: bool | UnsetType = UNSET

    def __post_init__(self) -> None:
        if self.bits is not UNSET and not MIN_BITS <= self.bits <= 8:
            raise ValueError(f"bits must be from {MIN_BITS} to 8, got {self.bits}")


class Weights(Activations, frozen=True):
    granularity: Granularity | UnsetType = UNSET


class Settings(_Section, frozen=True):
    skip: bool | UnsetType = UNSET
    correct_bias: bool | UnsetType = UNSET
    weights: Weights | UnsetType = UNSET
    activations: Activations | UnsetType = UNSET


class Rule(Settings, frozen=True, kw_only=True):
    match: str

    def matches(self, name: str) -> bool:
        """Whether the pattern fits the name, or a part of the model that holds the layer."""
        prefixes = [name[: cut.start()] for cut in re.finditer("[/:]|$", name)]
        pattern = self.match.rstrip("/")
        return any(prefix == pattern or fnmatch.fnmatchcase(prefix, pattern) for prefix in prefixes)


_BASE = Settings(
    skip=False,
    correct_bias=True,
    weights=Weights(dtype="int8", bits=8, symmetric=True, granularity="channel"),
    activations=Activations(dtype="int8", bits=8, symmetric=False),
)


class Recipe(_Section, frozen=True):
    """A default for all layers, then rules that each change the layers they match, in order.

    >>> recipe = Recipe.from_dict({"rules": [{"match": "fc", "skip": True}]})
    >>> Recipe.load("w8a8").numerics
    'onnx'
    """

    numerics: str = "onnx"
    fuse_activations: Literal["runtime", "all"] = "runtime"
    default: Settings = Settings()
    rules: tuple[Rule, ...] = ()

    def __post_init__(self) -> None:
        runtime(self.numerics)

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
            source = lookup("recipe", source, available)
        file = existing_file(source, "the recipe")
        return convert(read_yaml(file), cls, f"recipe {str(source)!r}")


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


def layer_settings(recipe: Recipe, names: Iterable[str]) -> dict[str, Any]:
    """The complete `Settings` of each layer."""
    settings = dict.fromkeys(names, _merged(_BASE, recipe.default))
    for index, rule in enumerate(recipe.rules):
        matched = list(filter(rule.matches, settings))
        if not matched:
            hint = suggest(rule.match, settings) or "The model has no layers."
            raise ValueError(f"recipe rules[{index}]: match={rule.match!r} fits no layer. {hint}")
        settings |= {name: _merged(settings[name], rule) for name in matched}
    return settings


S = TypeVar("S", bound=_Section)


def _merged(base: S, change: _Section) -> S:
    changed = {}
    for name in base.__struct_fields__:
        if (new := getattr(change, name)) is not UNSET:
            changed[name] = _merged(getattr(base, name), new) if isinstance(new, _Section) else new
    return msgspec.structs.replace(base, **changed)
