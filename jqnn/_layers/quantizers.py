"""The parameters of a tensor that is rounded to one range: observed, or fixed by the user."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn._layers.settings import AS_INPUTS, Outputs, activations_spec, passes_as_codes
from jqnn.calibration.observers import Range, observer_of
from jqnn.core import checks
from jqnn.core.qparams import QParams, is_uniform, with_scale
from jqnn.numerics.exact import as_float, product
from jqnn.spec.specs import Spec

Arrays = dict[str, Array]


@dataclasses.dataclass(frozen=True)
class ObservedRange:
    """A range that follows the data. `prefix` tells its state from that of the layer's others."""

    spec: Spec
    prefix: str

    def initial_ranges(self) -> Arrays:
        """The observer's first state."""
        return self._named(self._observer.init())

    def observe(self, ranges: Arrays, y: Array) -> Arrays:
        return ranges | self._named(self._observer.update(self._state(ranges), y))

    def choose(self, ranges: Arrays) -> QParams:
        """Traced parameters have a NaN scale unless finite values have been observed."""
        spec, ends = self.spec, self._observer.finish(self._state(ranges))
        span = Range(*(product(as_float(end), as_float(spec.clip)) for end in ends))
        found = span.qparams(spec.dtype, symmetric=spec.symmetric, bits=spec.bits)
        return self.qparams(found.scale, found.zero_point)

    def qparams(self, scale: Array, zero_point: Array) -> QParams:
        spec = self.spec
        return QParams(scale, zero_point, spec.dtype, bits=spec.bits, narrow=spec.symmetric)

    @property
    def _observer(self) -> Any:
        return observer_of(self.spec)

    def _state(self, ranges: Arrays) -> Any:
        empty = self._observer.init()
        leaves = [ranges[name] for name in self._named(empty)]
        return jax.tree.unflatten(jax.tree.structure(empty), leaves)

    def _named(self, state: Any) -> Arrays:
        """A flat dict, which every serializer takes."""
        return {
            self.prefix + jax.tree_util.keystr(path, simple=True, separator="_"): x
            for path, x in jax.tree.leaves_with_path(state)
        }


@dataclasses.dataclass(frozen=True)
class FixedRange:
    """Output parameters that the user has fixed."""

    scale: Any  # a NumPy scalar, whose type says how it divides
    zero_point: int
    dtype: str
    bits: int
    narrow: bool

    def initial_ranges(self) -> Arrays:
        # Held as arrays, they stack with the rest of a layer's state.
        zero_point = QParams(1.0, self.zero_point, self.dtype).zero_point
        return {"scale": jnp.asarray(self.scale), "zero_point": zero_point}

    def observe(self, ranges: Arrays, y: Array) -> Arrays:
        return ranges

    def choose(self, ranges: Arrays) -> QParams:
        return self.qparams(ranges["scale"], ranges["zero_point"])

    def qparams(self, scale: Array, zero_point: Array) -> QParams:
        return QParams(scale, zero_point, self.dtype, bits=self.bits, narrow=self.narrow)


Quantizer = ObservedRange | FixedRange


def checked_outputs(outputs: Any, takes_floats: bool) -> Spec | FixedRange | None:
    """What an `outputs=` argument stands for."""
    if isinstance(outputs, QParams):
        return _fixed(outputs)
    if getattr(outputs, "mode", None) == AS_INPUTS:
        return None if takes_floats else activations_spec(Outputs(), "outputs")
    if outputs is not None and not (isinstance(outputs, Outputs) or hasattr(outputs, "items")):
        raise TypeError(
            f"outputs must be an Outputs, a dict, a QParams or None, got {checks.brief(outputs)}"
        )
    spec = None if outputs is None else activations_spec(outputs, "outputs")
    if spec is not None and spec.mode == "dynamic":
        raise ValueError(
            "outputs cannot have mode='dynamic'. Give this layer outputs=None, and the next one "
            "activations={'mode': 'dynamic'}"
        )
    return spec if spec is not None and spec.mode == "static" else None


def _fixed(outputs: QParams) -> FixedRange:
    format = outputs.format
    is_usable = passes_as_codes(format) and is_uniform(outputs)
    if checks.is_traced(outputs) or not is_usable:
        raise ValueError(
            f"outputs must be concrete, per tensor and of a type of 8 or 16 bits, got {outputs}"
        )
    scale, zero_point, bits = (np.asarray(leaf)[()] for leaf in jax.tree.leaves(outputs))
    return FixedRange(scale, int(np.round(zero_point)), format.name, int(bits), outputs.narrow)


def scale_shape(shape: tuple[int, ...], spec: Spec) -> tuple[int, ...]:
    """The shape of the scales of a weight `(..., out, depth)`."""
    *lead, out, depth = shape
    if spec.block:
        return *lead, out, -(-depth // spec.block)
    return tuple(lead) if spec.axis is None else (*lead, out)


def with_learned_scale(qparams: QParams, log_factor: Array | None) -> QParams:
    """`qparams` with a learned factor on the scale. As a logarithm it cannot change sign."""
    if log_factor is None:
        return qparams
    # XLA's constant folding has another exp, which would move the scale by a last bit.
    factor = jnp.exp(lax.optimization_barrier(as_float(log_factor)))
    return with_scale(qparams, product(qparams.scale, factor))
