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
    """Annotate a type so that `convert` reads it by calling `read(content, path)`."""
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


_OBSERVERS = ("minmax", "moving_average", "percentile", "mse", "robust")
FormatName: Any = _read_by(str, _format)
ScaleName: Any = _read_by(str, _scale_format)
BlockSize: Any = _read_by(int | tuple[int, int], _block_size)
ActivationObserver: Any = _read_by(Any, methods.reader(_OBSERVERS, methods.require_observer))
WeightObserver: Any = _read_by(
    Any, methods.reader(("minmax", "mse"), methods.require_observer, methods.observer_program)
)
Rounding: Any = _read_by(
    Any, methods.reader(("nearest", "gptq", "learned"), methods.require_rounding)
)
Transform: Any = _read_by(Any, methods.reader(("none", "hadamard"), methods.require_function))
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


class _OperandSettings(_Section, frozen=True):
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


class ActivationSettings(_OperandSettings, frozen=True):
    mode: Literal["static", "dynamic", "float"] | UnsetType = UNSET
    dtype: FormatName | UnsetType = UNSET
    observer: ActivationObserver = UNSET
    percentile: float | UnsetType = UNSET
    momentum: float | UnsetType = UNSET


class WeightSettings(_OperandSettings, frozen=True):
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
    """The settings that say which layers of a model to quantize, and how.

    Make one with `Recipe.load` or `Recipe.from_dict`. Every function that takes a recipe also
    accepts a preset's name, a path or a dict directly. A `Recipe` is immutable: to change one, edit
    the result of `to_dict`. The guide "Choose or write a recipe" lists the presets and settings.

    Attributes:
        numerics: The runtime whose integer arithmetic the model reproduces, such as `"onnx"`.
        target: `"jax"`, or `"litert"` to use only what LiteRT runs on integers.
        fuse_activations: `"runtime"` fuses only clamps such as ReLU into the layer before them, as
            runtimes do. `"all"` fuses any activation, which rounds once instead of twice.
        samples: How many calibration examples to keep for the methods that read data, or `"auto"`
            for as many as time and memory allow.
        check: Whether to measure the quantized model, and warn if it is far from the float one.
        repair: What may change if the model is inaccurate: `"none"`, `"ranges"` or `"all"`.
        default: The settings of every layer.
        rules: Settings for the layers that each rule matches. Later rules override earlier ones.

    Examples:
        Start from a preset, and change one setting:

        >>> import jqnn
        >>> settings = jqnn.Recipe.load("w4").to_dict()
        >>> settings["default"]["weights"]["block_size"] = 32
        >>> jqnn.Recipe.from_dict(settings).default.weights.block_size
        32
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
        """Make a recipe from a dict.

        Args:
            settings: The same keys and values as in a recipe's YAML file. An observer, a rounding
                rule, a transform or a format may also be an object of your own.

        Returns:
            The recipe.

        Raises:
            ValueError: If a key is unknown or a value is invalid.
        """
        return convert(settings, cls, "recipe")

    @classmethod
    def load(cls, source: PathLike) -> Self:
        """Load a preset or a YAML file.

        Keys, choices and the names of presets may be in any letter case. Layers' names may not.

        Args:
            source: A preset's name, such as `"w8a8"`, or the path of a file in UTF-8 or UTF-16.

        Returns:
            The recipe.

        Raises:
            FileNotFoundError: If the file does not exist.
            ValueError: If there is no such preset, or the file is not a valid recipe.
        """
        available = presets()
        is_bare_name = isinstance(source, str) and re.fullmatch(r"[\w-]*", source)
        if is_bare_name and (source in available or not Path(source).is_file()):
            source = lookup("recipe", str(source).lower(), available)
        file = existing_file(source, "the recipe")
        return convert(read_yaml(file), cls, f"recipe {str(source)!r}")

    def to_dict(self) -> dict[str, Any]:
        """Convert the recipe to a new dict, which you can edit and use as a recipe.

        Returns:
            The keys of its YAML file. `default` and `rules` hold only the settings that were given.
        """
        content = methods.plain(self)
        return content | {"rules": [{"match": rule["match"], **rule} for rule in content["rules"]]}

    def to_yaml(self) -> str:
        """Convert the recipe to YAML.

        Returns:
            The text. An object of your own appears by its name alone, as in `<my_rule>`.
        """
        content = msgspec.to_builtins(self.to_dict(), enc_hook=methods.as_text)
        return yaml.safe_dump(content, sort_keys=False, default_flow_style=None, width=100)

    def save(self, path: PathLike) -> None:
        """Write the recipe to a YAML file that `load` reads.

        Args:
            path: The file to write.

        Raises:
            ValueError: If the recipe holds an observer, a rounding rule or a transform of your own.
        """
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
    raise TypeError(f"recipe must be a preset's name, a path, a dict or a Recipe, got {recipe!r}")


def presets() -> dict[str, Path]:
    """Find the presets' files: inside the package in a wheel, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {file.stem: file for file in sorted(folder.glob("*.yaml"))}
