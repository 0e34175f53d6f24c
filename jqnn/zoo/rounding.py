"""A layer that rounds its input as a published checkpoint says."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from jqnn.core.convert import with_gradient
from jqnn.core.formats import format_of
from jqnn.core.levels import nearest_levels
from jqnn.numerics.exact import as_float, divide, power_of_two_below

_NVFP4_SCALES = format_of("float8_e4m3fn")


class Scheme(NamedTuple):
    """How a checkpoint quantizes inputs. Its formulas differ from those of `choose_qparams`."""

    dtype: str  # "int8" for all integers, or a float format
    bits: int
    over: str | int  # what shares a range: "static", "tensor", "token", or a group size
    symmetric: bool = True


class InputRounding(NamedTuple):
    scheme: Scheme
    scale: float = 1.0  # the static one, or what NVFP4's scales are multiplied by
    zero_point: float = 0.0


class RoundingLinear(nnx.Linear):
    """`layer`, with an input that is rounded to codes and back. Gradients pass straight through."""

    def __init__(self, layer: nnx.Linear, rounding: InputRounding) -> None:
        held: Any = layer
        super().__init__(
            layer.in_features,
            layer.out_features,
            use_bias=layer.use_bias,
            dtype=layer.dtype,
            param_dtype=layer.param_dtype,
            kernel_init=lambda *_, **__: held.kernel.get_value(),
            bias_init=lambda *_, **__: held.bias.get_value(),
            rngs=nnx.Rngs(0),
        )
        self.scheme = nnx.static(rounding.scheme)
        self.input_scale = nnx.Variable(jnp.float32(rounding.scale))
        self.input_zero_point = nnx.Variable(jnp.float32(rounding.zero_point))

    def __call__(self, inputs: Array, *args: Any, **kwargs: Any) -> Array:
        x, given = lax.stop_gradient(as_float(inputs)), (self.input_scale, self.input_zero_point)
        rounded = _rounded(x, self.scheme, *(each[...] for each in given)).astype(inputs.dtype)
        return super().__call__(with_gradient(rounded, inputs), *args, **kwargs)


def _rounded(x: Array, scheme: Scheme, scale: Array, zero: Array) -> Array:
    format, shape, half = format_of(scheme.dtype), x.shape, 2 ** (scheme.bits - 1)
    if isinstance(scheme.over, int):
        size = min(scheme.over, shape[-1])
        x = jnp.pad(x, [*[(0, 0)] * (x.ndim - 1), (0, -shape[-1] % size)])
        x = x.reshape(*shape[:-1], x.shape[-1] // size, size)
    if scheme.over != "static":
        scale, zero = _measured(x, scheme, scale)
    steps = divide(x, scale) + zero
    if format.is_integer:
        levels = jnp.clip(jnp.round(steps), -half, half - 1)
    else:
        levels = nearest_levels(steps, format)
    reals = jnp.where(jnp.isnan(x), x, (levels - zero) * scale)
    return lax.collapse(reals, len(shape) - 1)[..., : shape[-1]]


def _measured(x: Array, scheme: Scheme, unit: Array) -> tuple[Array, Array]:
    """The scale and zero point of each range."""
    format, half = format_of(scheme.dtype), 2 ** (scheme.bits - 1)
    axis = None if scheme.over == "tensor" else -1
    low, high = x.min(axis, keepdims=True, initial=0), x.max(axis, keepdims=True, initial=0)
    peak = jnp.maximum(-low, high) if scheme.symmetric else (high - low) / 2
    scale = divide(peak, jnp.float32(half - 0.5 if format.is_integer else format.largest))
    if format.is_mx:
        below = power_of_two_below(peak)
        scale = jnp.where(peak >= 1.75 * below, 2 * below, below)
        scale *= np.float32(2.0 ** (1 - np.frexp(format.largest)[1]))
    elif format.scales:
        level = nearest_levels(scale * unit, _NVFP4_SCALES)
        scale = divide(
            jnp.where(level == 0, float(jnp.finfo(_NVFP4_SCALES.codes).eps), level), unit
        )
    scale = jnp.where(scale == 0, 1, scale)
    if scheme.symmetric:
        return scale, jnp.zeros_like(scale)
    return scale, jnp.round(jnp.clip(-half - divide(low, scale), -half, half - 1))
