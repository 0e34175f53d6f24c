"""Elementwise operators of one tensor, and conversions between types."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.core import convert
from jqnn.interop.tflite_in.operators.fixed import inverse_sqrt, multiplier
from jqnn.interop.tflite_in.step import LITERT, Step, every_code, has_open_sizes, traced
from jqnn.numerics import tables
from jqnn.numerics.fixed_point import Multiplier
from jqnn.numerics.tables import rounded

HostFunction = Callable[[np.ndarray], np.ndarray]


def clamp(low: float, high: float, step: Step) -> Any:
    if not step.has_codes:
        return jnp.clip(step[0], low, high)
    return LITERT.elementwise(step.q(0), (low, high), step.out.qparams)


def leaky_relu(step: Step) -> Any:
    slope = step.option("alpha", 0.0)
    if not step.has_codes:
        return jax.nn.leaky_relu(step[0], slope)
    return LITERT.elementwise(step.q(0), slope, step.out.qparams)


def hard_swish(step: Step) -> Any:
    if not step.has_codes:
        return step[0] * jnp.clip(step[0] + 3, 0, 6) / 6
    return LITERT.elementwise(step.q(0), "hardswish", step.out.qparams)


def gelu(step: Step) -> Array:
    is_approximate = bool(step.option("approximate"))

    def on_host(x: np.ndarray) -> np.ndarray:
        if is_approximate:
            inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)
            return 0.5 * x * (1 + _libm(np.tanh, inner))
        return 0.5 * x * _libm(np.vectorize(math.erfc), x * -math.sqrt(0.5))

    return _tabulated(functools.partial(jax.nn.gelu, approximate=is_approximate), on_host, step)


def _libm(function: HostFunction, x: np.ndarray) -> np.ndarray:
    return function(x.astype(np.float64)).astype(np.float32)


def _tabulated(on_floats: Callable[[Array], Array], on_host: HostFunction, step: Step) -> Array:
    """The runtime fills a table with the C library, which XLA's functions miss by a few ulps."""
    if not step.has_codes:
        return on_floats(step[0])
    with np.errstate(over="ignore", divide="ignore"):
        if step.has_wide_codes:
            return _interpolated(on_host, step)
        steps = on_host(_every_real(step)) * (1 / step.out.scale)
    return step.look_up(rounded(steps) + step.out.zero_point)


def _interpolated(function: HostFunction, step: Step) -> Array:
    grids = ((tensor.scale, tensor.zero_point) for tensor in (step.tensor(0), step.out))
    return tables.interpolated(tables.table(function, *grids), step[0]).astype(step.dtype)


def logistic(step: Step) -> Any:
    if step.has_wide_codes:
        return LITERT.elementwise(step.q(0), "sigmoid", step.out.qparams)
    return _tabulated(jax.nn.sigmoid, lambda x: 1 / (1 + _libm(np.exp, -x)), step)


def tanh(step: Step) -> Any:
    if step.has_wide_codes:
        return LITERT.elementwise(step.q(0), "tanh", step.out.qparams)
    return _tabulated(jnp.tanh, lambda x: _libm(np.tanh, x), step)


def log(step: Step) -> Array:
    def on_host(x: np.ndarray) -> np.ndarray:
        lowest = np.float32(np.iinfo(step.dtype).min - step.out.zero_point) * step.out.scale
        return np.where(x > 0, _libm(np.log, x), lowest)

    return _tabulated(jnp.log, on_host, step)


exp = functools.partial(_tabulated, jnp.exp, lambda x: _libm(np.exp, x))
elu = functools.partial(_tabulated, jax.nn.elu, lambda x: np.where(x < 0, _libm(np.expm1, x), x))


def _every_real(step: Step) -> np.ndarray:
    source = step.tensor(0)
    return (every_code(source) - source.zero_point).astype(np.float32) * source.scale


def _note_negative(step: Step) -> None:
    step.faults.note(step.centred(0) < 0, "it takes the root of a negative number")


def sqrt(step: Step) -> Array:
    if not step.has_codes:
        return jnp.sqrt(step[0])
    _note_negative(step)
    roots = np.sqrt(np.maximum(_every_real(step), 0))
    return step.look_up(np.trunc(roots / step.out.scale) + step.out.zero_point)


def rsqrt(step: Step) -> Array:
    if not step.has_codes:
        return 1 / jnp.sqrt(step[0])
    _note_negative(step)
    if step.has_wide_codes:
        highest = np.iinfo(step.dtype).max * step.out.scale
        return _interpolated(lambda x: np.where(x > 0, 1 / np.sqrt(x), highest), step)
    source = step.tensor(0)
    steps = every_code(source) - source.zero_point
    with jax.ensure_compile_time_eval():
        factor = multiplier(over=math.sqrt(source.scale) * float(step.out.scale))
        table = np.asarray(_inverse_roots(steps, factor)) + step.out.zero_point
    return step.look_up(np.where(steps > 0, table, np.iinfo(step.dtype).max))


@jax.jit
def _inverse_roots(steps: Array, factor: Multiplier) -> Array:
    mantissa, shift = inverse_sqrt(steps)
    fine = Multiplier(mantissa, shift + 20)(jnp.ones_like(steps))
    return Multiplier(factor.mantissa, factor.shift - 20)(fine)


def absolute(step: Step) -> Any:
    if not step.has_codes:
        return abs(step[0])
    return step.codes(multiplier(step.tensor(0).scale, over=step.out.scale)(abs(step.centred(0))))


def quantize(step: Step) -> Any:
    if step.tensor(0).type == "float32":
        return convert.quantize(step[0], step.out.qparams, numerics="litert")
    if "int32" in (step.tensor(0).type, step.out.type):
        return step.codes(multiplier(step.tensor(0).scale, over=step.out.scale)(step.centred(0)))
    return LITERT.requantize(step.q(0), step.out.qparams)


def dequantize(step: Step) -> Any:
    return cast(step) if step.tensor(0).type == "float16" else convert.dequantize(step.q(0))


def cast(step: Step) -> Any:
    if has_open_sizes(step[0]):
        return step[0] if step.dtype.kind == "i" else traced(step[0], step.dtype)
    if step.tensor(0).type == "float32" and step.dtype.kind in "iu":
        # It saturates as JAX does, but NaN goes to the top.
        return jnp.where(jnp.isnan(step[0]), jnp.inf, step[0]).astype(step.dtype)
    return step[0].astype(step.dtype)
