"""How a layer quantizes its weights and its outputs. Settings are static and compare by value."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn._util import lookup
from jqnn.calibration.bias import kernel_qparams
from jqnn.calibration.observers import MovingAverage, Range
from jqnn.core import checks
from jqnn.core.formats import format_of
from jqnn.core.qparams import QParams, checked_bits, is_uniform, with_scale
from jqnn.numerics.exact import as_float, product
from jqnn.spec.specs import Spec

Arrays = dict[str, Array]

# A layer meets its input's scale only when it is called, so the op rounds the bias, and adds one
# that int32 cannot hold exactly. With this stand-in, only channels that are all but zero are
# widened, and their steps are fine enough to lose nothing of the bias.
_LARGE_INPUT_SCALE = 2.0**16


@dataclasses.dataclass(frozen=True)
class Weights:
    """How a layer quantizes its weights: to cover their range, whatever it is at each step.

    Args:
        dtype: The storage type of the codes: int8 or uint8.
        bits: Clamps codes to this width.
        symmetric: Centres the range on 0.
        granularity: One scale for each output "channel" or embedding row, or for the "tensor".
        learn: Multiplies each scale by a trained factor, which starts at 1.
    """

    dtype: Any = "int8"
    _: dataclasses.KW_ONLY
    bits: int | None = None
    symmetric: bool = True
    granularity: str = "channel"
    learn: bool = False

    def __post_init__(self) -> None:
        _normalize(self, most_bits=8)
        lookup("granularity", self.granularity, dict.fromkeys(("channel", "tensor")))

    def choose(self, weight: Array, bias: Array | None, axis: int) -> QParams:
        weight, bias = lax.stop_gradient((jnp.moveaxis(weight, axis, -1), bias))
        spec = Spec(self.dtype, self.bits, self.symmetric, granularity=self.granularity)
        found = kernel_qparams(weight, bias, _LARGE_INPUT_SCALE, spec)
        # Rounding would hide NaN, so the scale carries it.
        scale = jnp.where(jnp.isfinite(weight).all(), found.scale, jnp.nan)
        return self.qparams(scale, found.zero_point, axis)

    def qparams(self, scale: Array, zero_point: Array, axis: int) -> QParams:
        # The ops skip a pass over the input when they can see that the zero point is 0.
        zero = 0 if self.symmetric and self.dtype == "int8" else zero_point
        return QParams(scale, zero, self.dtype, axis=axis, bits=self.bits, narrow=self.symmetric)


@dataclasses.dataclass(frozen=True)
class Outputs:
    """How a layer quantizes its results: per tensor, to cover the range that it has observed.

    Args:
        dtype: The storage type of the codes, of 8 or 16 bits. Layers with weights read 8.
        bits: Clamps codes to this width.
        symmetric: Centres the range on 0.
        observer: One of `jqnn.calibration`'s.
        learn: Multiplies the scale by a trained factor, which starts at 1.
    """

    dtype: Any = "int8"
    _: dataclasses.KW_ONLY
    bits: int | None = None
    symmetric: bool = False
    observer: Any = dataclasses.field(default=MovingAverage(), compare=False)
    learn: bool = False
    # Observers compare by identity, which would make two equal models compile twice.
    _observer: str = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        _normalize(self, most_bits=16)
        has_methods = all(hasattr(self.observer, name) for name in ("init", "update", "finish"))
        if isinstance(self.observer, type) or not has_methods:
            raise TypeError(
                "observer must be an observer, such as jqnn.calibration.MinMax(), "
                f"got {checks.brief(self.observer)}"
            )
        object.__setattr__(self, "_observer", repr(self.observer))

    def no_ranges(self) -> Arrays:
        """The observer's first state."""
        return _named(self.observer.init())

    def observe(self, ranges: Arrays, y: Array) -> Arrays:
        return _named(self.observer.update(self._state(ranges), y))

    def choose(self, ranges: Arrays) -> QParams:
        """Traced parameters have a NaN scale unless finite values have been observed."""
        span = Range(*self.observer.finish(self._state(ranges)))
        found = span.qparams(self.dtype, symmetric=self.symmetric, bits=self.bits)
        return self.qparams(found.scale, found.zero_point)

    def qparams(self, scale: Array, zero_point: Array) -> QParams:
        return QParams(scale, zero_point, self.dtype, bits=self.bits, narrow=self.symmetric)

    def _state(self, ranges: Arrays) -> Any:
        empty = self.observer.init()
        return jax.tree.unflatten(jax.tree.structure(empty), [ranges[n] for n in _named(empty)])


@dataclasses.dataclass(frozen=True)
class Given:
    """Output parameters that the user has fixed. It stands in for an `Outputs`."""

    scale: Any  # a NumPy scalar, whose type says how it divides
    zero_point: int
    dtype: str
    bits: int
    narrow: bool

    def no_ranges(self) -> Arrays:
        # Held as arrays, they stack with the rest of a layer's state.
        zero_point = jnp.asarray(self.zero_point, self.dtype)
        return {"scale": jnp.asarray(self.scale), "zero_point": zero_point}

    def choose(self, ranges: Arrays) -> QParams:
        return self.qparams(ranges["scale"], ranges["zero_point"])

    def qparams(self, scale: Array, zero_point: Array) -> QParams:
        return QParams(scale, zero_point, self.dtype, bits=self.bits, narrow=self.narrow)


OutputsLike = Outputs | QParams | None


def checked_outputs(outputs: Any) -> Outputs | Given | None:
    """What an `outputs=` argument stands for."""
    if outputs is None or isinstance(outputs, Outputs):
        return outputs
    if not isinstance(outputs, QParams):
        raise TypeError(
            f"outputs must be an Outputs, a QParams or None, got {checks.brief(outputs)}"
        )
    _require_plain("outputs.dtype", outputs.dtype)
    if checks.is_traced(outputs) or not is_uniform(outputs) or outputs.dtype.itemsize > 2:
        raise ValueError(
            f"outputs must be concrete, per tensor and of at most 16 bits, got {outputs}"
        )
    scale, zero_point, bits = (np.asarray(leaf)[()] for leaf in jax.tree.leaves(outputs))
    return Given(scale, int(np.round(zero_point)), outputs.dtype.name, int(bits), outputs.narrow)


def stretched(qparams: QParams, log_factor: Array | None) -> QParams:
    """`qparams` with a learned factor on the scale. As a logarithm it cannot change sign."""
    if log_factor is None:
        return qparams
    # XLA's constant folding has another exp, which would move the scale by a last bit.
    factor = jnp.exp(lax.optimization_barrier(as_float(log_factor)))
    return with_scale(qparams, product(qparams.scale, factor))


def _named(state: Any) -> Arrays:
    """A flat dict, which every serializer takes."""
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="_"): x for path, x in leaves}


def _require_plain(name: str, dtype: Any) -> np.dtype:
    format = format_of(dtype)
    if not format.is_plain:
        raise ValueError(
            f"{name} must be an integer type of whole bytes in a layer, got {format.name}. Use "
            "bits= for narrow integers, or jqnn.fake_quantize to train for any other format"
        )
    return format.dtype


def _normalize(settings: Weights | Outputs, most_bits: int) -> None:
    dtype = _require_plain("dtype", settings.dtype)
    if dtype.itemsize * 8 > most_bits:
        raise ValueError(f"dtype must have at most {most_bits} bits, got {dtype}")
    bits = None if settings.bits is None else checks.integer("bits", settings.bits)
    for name in ("symmetric", "learn"):
        object.__setattr__(settings, name, checks.flag(name, getattr(settings, name)))
    object.__setattr__(settings, "dtype", dtype.name)
    object.__setattr__(settings, "bits", int(checked_bits(bits, dtype)))


# The defaults of every layer.
WEIGHTS = Weights()
OUTPUTS = Outputs()
