"""Recipes: which layers to quantize, and how."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import jax
import msgspec
import numpy as np
import yaml
from msgspec import UNSET, UnsetType

from jqnn._util import PathLike, existing_file, fits_layer, lookup, replacing
from jqnn.core.checks import brief
from jqnn.core.formats import MIN_BITS, Codebook, format_of, scale_name
from jqnn.numerics import runtime
from jqnn.spec import methods
from jqnn.spec.settings_file import convert, read_yaml, whole_number


def _read_by(kind: Any, read: Callable[[Any, str], Any]) -> Any:
    """A type for which `convert` calls `read(content, path)`."""
    return Annotated[kind, msgspec.Meta(extra={"read": read})]


def _format(content: Any, path: str) -> str:
    if isinstance(content, list | tuple | np.ndarray | jax.Array):
        try:  # YAML 1.1 reads -.5 and 1e-1 as text
            levels: list[Any] = [float(x) if isinstance(x, str) else x for x in content]
            content = Codebook(levels)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path}: {error}") from None
    try:
        format = format_of(content.lower() if isinstance(content, str) else content)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path.removesuffix('dtype')}{error}") from None
    if format.bits > 16 or "*" in format.name:
        raise ValueError(f"{path} must be a format of at most 16 bits, got {brief(content)}")
    return "fp8" if str(content).lower() == "fp8" else format.name


def _scale_format(content: Any, path: str) -> str:
    try:
        return scale_name(content.lower() if isinstance(content, str) else content)
    except ValueError as error:
        raise ValueError(f"{path.removesuffix('scale_dtype')}{error}") from None


def _block_size(content: Any, path: str) -> Any:
    if isinstance(content, list | tuple) and len(content) == 2:
        return tuple(whole_number(size, path) for size in content)
    return whole_number(content, path)


def _method(names: tuple[str, ...], require: Callable[[str, Any], Any]) -> Any:
    return _read_by(Any, methods.reader(names, require))


_OBSERVERS = ("minmax", "moving_average", "percentile", "mse", "robust")
FormatName: Any = _read_by(str, _format)
ScaleName: Any = _read_by(str, _scale_format)
BlockSize: Any = _read_by(int | tuple[int, int], _block_size)
ActivationObserver: Any = _method(_OBSERVERS, methods.require_observer)
WeightObserver: Any = _method(("minmax", "mse"), methods.require_weight_observer)
Rounding: Any = _method(("nearest", "gptq", "learned"), methods.require_rounding)
Transform: Any = _method(("none", "hadamard"), methods.require_function)
Granularity = Literal["channel", "tensor", "block"]

_LIMITS = {
    "bits": (MIN_BITS, 16),
    "clip": (0.001, 16),
    "percentile": (50, 100),
    "momentum": (0, 1),
    "block_size": (1, 2**20),
}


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
            each = () if value is UNSET else value if isinstance(value, tuple) else (value,)
            if not all(least <= own <= most for own in each):
                raise ValueError(f"{name} must be from {least} to {most}, got {value}")


class ActivationSettings(_Codes, frozen=True):
    mode: Literal["static", "dynamic", "float"] | UnsetType = UNSET
    dtype: FormatName | UnsetType = UNSET
    observer: ActivationObserver = UNSET
    percentile: float | UnsetType = UNSET
    momentum: float | UnsetType = UNSET


class WeightSettings(_Codes, frozen=True):
    dtype: FormatName | UnsetType = UNSET
    scale_dtype: ScaleName | UnsetType = UNSET
    granularity: Granularity | UnsetType = UNSET
    block_size: BlockSize | UnsetType = UNSET
    observer: WeightObserver = UNSET
    rounding: Rounding = UNSET


class Settings(_Section, frozen=True):
    skip: bool | UnsetType = UNSET
    correct_bias: bool | UnsetType = UNSET
    equalize: bool | UnsetType = UNSET
    rescale: Literal["none", "smooth", "awq", "channel", "foldable"] | UnsetType = UNSET
    transform: Transform = UNSET
    products: bool | UnsetType = UNSET
    weights: WeightSettings | UnsetType = UNSET
    activations: ActivationSettings | UnsetType = UNSET


class Rule(Settings, frozen=True, kw_only=True):
    match: str

    def __post_init__(self) -> None:
        if self.match == ":products" and self.products is UNSET:
            msgspec.structs.force_setattr(self, "products", True)

    def matches(self, name: str) -> bool:
        """Whether the pattern fits the name, or a part of the model that holds the layer."""
        return fits_layer(self.match, name)


class Recipe(_Section, frozen=True):
    """A default for all layers, then rules that each change the layers they match, in order.

    >>> recipe = Recipe.from_dict({"rules": [{"match": "fc", "skip": True}]})
    >>> Recipe.load("w8a8").numerics
    'onnx'
    """

    numerics: str = "onnx"
    target: Literal["jax", "litert"] = "jax"
    fuse_activations: Literal["runtime", "all"] = "runtime"
    samples: int | Literal["auto"] = 256
    check: bool = True
    repair: Literal["none", "ranges", "all"] = "ranges"
    default: Settings = Settings()
    rules: tuple[Rule, ...] = ()

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "numerics", runtime(str(self.numerics).lower()).name)
        if not isinstance(self.default, Settings) or not all(
            isinstance(r, Rule) for r in self.rules
        ):
            raise TypeError("give default and rules as plain dicts through Recipe.from_dict")
        if self.samples != "auto" and self.samples < 1:
            raise ValueError(f"samples must be at least 1, got {self.samples}")
        if self.target == "litert" and self.numerics != "litert":
            raise ValueError(f"target: litert needs numerics: litert, got {self.numerics}")
        if self.target == "litert" and self.fuse_activations != "runtime":
            raise ValueError("target: litert needs fuse_activations: runtime, got all")
        if self.repair == "all" and not self.check:
            raise ValueError("repair: all needs check: true, since it goes by what is measured")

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
        """The keys of its YAML file, with any objects that it holds."""
        content = methods.plain(self)
        return content | {"rules": [{"match": rule["match"], **rule} for rule in content["rules"]]}

    def to_yaml(self) -> str:
        """An object appears by its name alone, as in `<my_rule>`."""
        content = msgspec.to_builtins(self.to_dict(), enc_hook=methods.as_text)
        return yaml.safe_dump(content, sort_keys=False, default_flow_style=None, width=100)

    def save(self, path: PathLike) -> None:
        """Write a YAML file that `load` reads. It cannot hold objects, but for formats."""
        for method in methods.objects_in(self.to_dict()):
            raise ValueError(f"cannot save a recipe that holds {method}: a file holds no code")
        with replacing(path) as stream:
            stream.write(self.to_yaml().encode())


def as_recipe(recipe: Any) -> Recipe:
    if isinstance(recipe, Recipe):
        recipe = recipe.to_dict()  # one from a model's file may lack its objects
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
