"""A layer's `weights`, `activations` and `outputs`, each as the `Spec` that recipes use."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jqnn.calibration.observers import MSE, MinMax, MovingAverage, Percentile, observer_of
from jqnn.core import checks
from jqnn.core.formats import FLOAT8, Format, format_of
from jqnn.core.qparams import QParams, checked_bits
from jqnn.spec import rules
from jqnn.spec.effects import unread_by_weights
from jqnn.spec.methods import plain
from jqnn.spec.recipe import ActivationSettings, WeightSettings
from jqnn.spec.settings_file import convert
from jqnn.spec.specs import LayerSpec, Spec

LEAVES = ("bits", "clip")  # the fields of a `Spec` that may be traced

_DEFAULTS = LayerSpec(
    weights=Spec(learn=False),
    activations=Spec(symmetric=False, observer="moving_average", learn=False),
)
_SECTIONS: dict[str, Any] = {"weights": WeightSettings, "activations": ActivationSettings}
_OBSERVERS = {
    MinMax: "minmax",
    MovingAverage: "moving_average",
    Percentile: "percentile",
    MSE: "mse",
}
_RANGE_KEYS = ("observer", "percentile", "momentum", "clip", "learn")


@dataclasses.dataclass(frozen=True, repr=False)
class _Settings:
    """Settings that are written with keywords, and read as attributes."""

    _spec: Spec

    def __getattr__(self, name: str) -> Any:
        if name not in Spec.__dataclass_fields__:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self._spec, name)

    def __repr__(self) -> str:
        keys = inspect.signature(type(self)).parameters
        return f"{type(self).__name__}({', '.join(f'{k}={getattr(self, k)!r}' for k in keys)})"


class Weights(_Settings):
    """The settings with which a layer quantizes its weights.

    The range follows the weights at each step, and they are rounded to the nearest code. A dict
    with the same keys, which are those of a recipe's `weights`, means the same. A setting that
    would have no effect is an error.

    Args:
        dtype: The format of the codes, such as "int8", "int4", "nf4", "nvfp4" or a `Codebook`.
        bits: Clamps integer codes to this width, though they are stored as `dtype`. It may be
            traced, and then gives NaN if `dtype` is narrower.
        symmetric: Whether the range is centred on 0.
        granularity: One scale for each output "channel" or embedding row, for each "block" of
            one, or for the "tensor".
        learn: Multiplies each scale by a trained factor, as in learned step size quantization. The
            parameter `weight_log_factor` holds its logarithm. MX scales cannot be learned.
        block_size: How many of a channel's weights share a scale, or a pair for 2-D blocks of
            channels and weights. Giving it implies "block".
        observer: "minmax", "mse" for the range with the least squared error, or an observer.
            The default is "minmax", but "mse" for formats of 2 or 3 levels.
        clip: Multiplies the range. It may be traced.
        scale_dtype: A half-precision or float8 type for the scales, in place of float32.

    Examples:
        >>> from jqnn.nnx import Weights
        >>> Weights("int4", block_size=32).granularity
        'block'
    """

    dtype: str
    bits: Any
    symmetric: bool
    granularity: str
    learn: bool

    def __init__(
        self,
        dtype: Any = "int8",
        *,
        bits: Any = None,
        symmetric: bool = True,
        granularity: str = "channel",
        learn: bool = False,
        block_size: int | tuple[int, int] | None = None,
        observer: Any = None,
        clip: Any = 1.0,
        scale_dtype: Any = None,
    ) -> None:
        own = {"dtype": dtype, "bits": bits, "symmetric": symmetric, "learn": learn, "clip": clip}
        own |= {"block_size": block_size, "observer": observer, "scale_dtype": scale_dtype}
        own |= {} if granularity == "channel" else {"granularity": granularity}
        super().__init__(weights_spec(own))


class Outputs(_Settings):
    """The settings with which a layer quantizes its results: per tensor, to an observed range.

    A dict with the same keys, which are those of a recipe's `activations`, means the same. Unlike
    in a recipe, the range is by default a moving average, and is not learned.

    Args:
        dtype: The format of the codes: an integer of 8 or 16 bits, or a float8 type.
        bits: Clamps integer codes to this width. It may be traced.
        symmetric: Whether the range is centred on 0.
        observer: An observer of `jqnn.calibration`, or its name in a recipe, except "robust".
        learn: Multiplies the scale by a trained factor, as in learned step size quantization. The
            parameter `output_log_factor` holds its logarithm.
        clip: Multiplies the range. It may be traced.

    Examples:
        >>> from jqnn.calibration import Percentile
        >>> from jqnn.nnx import Outputs
        >>> Outputs(bits=4, observer=Percentile(99)).percentile
        99.0
    """

    dtype: str
    bits: Any
    symmetric: bool
    observer: Any
    learn: bool

    def __init__(
        self,
        dtype: Any = "int8",
        *,
        bits: Any = None,
        symmetric: bool = False,
        observer: Any = MovingAverage(),  # noqa: B008 (it is frozen)
        learn: bool = False,
        clip: Any = 1.0,
    ) -> None:
        own = {"dtype": dtype, "bits": bits, "symmetric": symmetric, "learn": learn, "clip": clip}
        super().__init__(activations_spec(own | {"observer": observer}, "outputs"))


OutputsLike = Outputs | Mapping[str, Any] | QParams | None


def weights_spec(given: Any) -> Spec:
    """What a `weights=` argument stands for."""
    spec = _spec("weights", given, "weights")
    unread = [(key.partition(".")[2], why) for keys, why in unread_by_weights(spec) for key in keys]
    unread.append(("rounding", "a layer rounds its weights to nearest at each step"))
    if spec.format.is_mx or spec.format.scales or spec.block_rows > 1:
        unread.append(("learn", "its scales are powers of two, codes, or shared by 2-D blocks"))
    _refuse("weights", spec, _DEFAULTS.weights, unread)
    return spec


def activations_spec(given: Any, name: str = "activations") -> Spec:
    """What an `activations=` argument stands for, or another one with the same keys."""
    spec, unread = _spec(name, given, "activations"), []
    if name == "outputs" and not passes_as_codes(spec.format):
        raise ValueError(
            "outputs: dtype must be an integer of 8 or 16 bits or a float8 type, "
            f"got {spec.dtype!r}"
        )
    if spec.observer == "robust":
        raise ValueError(f"{name}: observer='robust' needs all the data at once. Use 'percentile'")
    if spec.mode != "static":
        keys = _RANGE_KEYS + ("dtype", "bits", "symmetric") * (spec.mode == "float")
        unread += [(key, f"its mode is {spec.mode}") for key in keys]
    for key, owner in (("percentile", "percentile"), ("momentum", "moving_average")):
        unread += [(key, f"its observer is not {owner}")] * (spec.observer != owner)
    _refuse(name, spec, _DEFAULTS.activations, unread)
    return spec


def passes_as_codes(format: Format) -> bool:
    return (format.is_plain and format.bits <= 16) or format.name in FLOAT8


def _refuse(name: str, spec: Spec, default: Spec, unread: list[tuple[str, str]]) -> None:
    for key, why in unread:
        if checks.is_traced(value := getattr(spec, key)) or value != getattr(default, key):
            raise ValueError(f"{name}: {key}={checks.brief(value)} has no effect, since {why}")


def _spec(name: str, given: Any, section: str) -> Spec:
    if isinstance(given, Spec | _Settings):
        return given if isinstance(given, Spec) else given._spec
    if not isinstance(given, Mapping):
        kinds = "a Weights or a dict" if section == "weights" else "a dict"
        hint = ". For a function, write activation=" * (name == "activations")
        raise TypeError(
            f"{name} must be {kinds} with the keys of a recipe's {section}, "
            f"got {checks.brief(given)}{hint}"
        )
    own = {key: _plain(key, value) for key, value in given.items() if value is not None}
    apart = {key: own.pop(key) for key in LEAVES if checks.is_traced(own.get(key))}
    observer = own.get("observer", "")
    if not isinstance(observer, str) and section == "activations":
        apart["observer"] = _checked_observer(own.pop("observer"))
    own = plain(convert(own, _SECTIONS[section], name))
    merged = rules.changed(_DEFAULTS, {f"{section}.{key}": value for key, value in own.items()})
    spec = getattr(merged, section)
    spec = spec.replace(dtype=format_of(spec.dtype).name, **apart)
    for key in LEAVES:
        checks.shape(f"{name}.{key}", checks.numbers(key, getattr(spec, key)), ())
    checked_bits(spec.bits, spec.dtype)
    return _by_name(spec)


def _plain(key: str, value: Any) -> Any:
    if key in ("symmetric", "learn"):
        return checks.flag(key, value)
    is_number = isinstance(value, np.generic | np.ndarray | jax.Array) and not value.ndim
    return value.item() if is_number and not checks.is_traced(value) else value


def _checked_observer(observer: Any) -> Any:
    has_methods = all(hasattr(observer, name) for name in ("init", "update", "finish"))
    if isinstance(observer, type) or not has_methods:
        raise TypeError(
            "observer must be an observer, such as jqnn.calibration.MinMax(), or its name, "
            f"got {checks.brief(observer)}"
        )
    return observer


def _by_name(spec: Spec) -> Spec:
    """Observers compare by identity, which would make two equal models compile twice."""
    name = _OBSERVERS.get(type(observer := spec.observer))  # type: ignore[arg-type]
    if name is None or checks.is_traced((vars(observer), spec.bits if name == "mse" else None)):
        return spec
    own = {key: float(value) for key, value in vars(observer).items() if key in _RANGE_KEYS}
    named = spec.replace(observer=name, **own)
    return named if vars(observer_of(named)) == vars(observer) else spec


# The defaults of every layer.
WEIGHTS = Weights()
OUTPUTS = Outputs()
# A layer with `activations` takes floats, and then gives floats unless it is told otherwise.
AS_INPUTS = "as the inputs"
object.__setattr__(OUTPUTS, "_spec", OUTPUTS._spec.replace(mode=AS_INPUTS))
