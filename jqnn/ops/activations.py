"""Activations. Each one is dequantize, apply, quantize, which XLA fuses into a single loop."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jqnn.core import checks
from jqnn.core.convert import dequantize
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor, require_qtensor
from jqnn.numerics import runtime
from jqnn.numerics.exact import as_float
from jqnn.ops.functions import Function, finish_reals, resolve


def elementwise(
    q: QTensor,
    function: str | Function,
    *,
    out_qparams: QParams | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """Apply an elementwise function of float32 values, or an activation given by name."""
    return finish_reals(dequantize(q), resolve(function), out_qparams, runtime(numerics))


def relu(
    q: QTensor, *, out_qparams: QParams | None = None, numerics: str = "onnx"
) -> QTensor | Array:
    """max(x, 0)."""
    return elementwise(q, "relu", out_qparams=out_qparams, numerics=numerics)


def relu6(
    q: QTensor, *, out_qparams: QParams | None = None, numerics: str = "onnx"
) -> QTensor | Array:
    """min(max(x, 0), 6)."""
    return elementwise(q, "relu6", out_qparams=out_qparams, numerics=numerics)


def clip(
    q: QTensor,
    min: Any = None,
    max: Any = None,
    *,
    out_qparams: QParams | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """Limit the real values to `[min, max]`. Either bound may be None."""
    low = None if min is None else _parameter("min", min, q)
    high = None if max is None else _parameter("max", max, q)
    return elementwise(
        q, lambda x: jnp.clip(x, low, high), out_qparams=out_qparams, numerics=numerics
    )


def leaky_relu(
    q: QTensor,
    negative_slope: Any = 0.01,
    *,
    out_qparams: QParams | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """x where it is positive, else `negative_slope * x`, for any slope."""
    slope = _parameter("negative_slope", negative_slope, q)
    return elementwise(
        q, lambda x: jnp.where(x >= 0, x, x * slope), out_qparams=out_qparams, numerics=numerics
    )


def elu(
    q: QTensor, alpha: Any = 1.0, *, out_qparams: QParams | None = None, numerics: str = "onnx"
) -> QTensor | Array:
    """x where it is positive, else `alpha * (exp(x) - 1)`."""
    factor = _parameter("alpha", alpha, q)
    return elementwise(
        q, lambda x: jax.nn.elu(x, factor), out_qparams=out_qparams, numerics=numerics
    )


def gelu(
    q: QTensor,
    approximate: bool = False,
    *,
    out_qparams: QParams | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """x times the normal distribution function of x; its tanh form if `approximate`."""
    name = "gelu_tanh" if approximate else "gelu"
    return elementwise(q, name, out_qparams=out_qparams, numerics=numerics)


def silu(
    q: QTensor, *, out_qparams: QParams | None = None, numerics: str = "onnx"
) -> QTensor | Array:
    """x * sigmoid(x)."""
    return elementwise(q, "silu", out_qparams=out_qparams, numerics=numerics)


def sigmoid(
    q: QTensor, *, out_qparams: QParams | None = None, numerics: str = "onnx"
) -> QTensor | Array:
    """1 / (1 + exp(-x))."""
    return elementwise(q, "sigmoid", out_qparams=out_qparams, numerics=numerics)


def tanh(
    q: QTensor, *, out_qparams: QParams | None = None, numerics: str = "onnx"
) -> QTensor | Array:
    """The hyperbolic tangent."""
    return elementwise(q, "tanh", out_qparams=out_qparams, numerics=numerics)


def hardswish(
    q: QTensor, *, out_qparams: QParams | None = None, numerics: str = "onnx"
) -> QTensor | Array:
    """x * relu6(x + 3) / 6."""
    return elementwise(q, "hardswish", out_qparams=out_qparams, numerics=numerics)


def _parameter(name: str, value: Any, q: QTensor) -> Array:
    """A number, or an array that broadcasts against the last axes of `q`."""
    array, shape = as_float(checks.real_array(name, value)), require_qtensor("q", q).shape
    sizes = zip(reversed(array.shape), reversed(shape), strict=False)
    if array.ndim > len(shape) or any(given not in (1, size) for given, size in sizes):
        raise ValueError(f"{name} has shape {array.shape}, which does not broadcast to {shape}")
    return jax.lax.broadcast_to_rank(array, len(shape))
