"""Activations. Each is dequantize, apply, quantize in one loop, rounded as the runtime does."""

import math
from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from jqnn.core.convert import dequantize
from jqnn.core.qparams import QParams, require_qparams
from jqnn.core.qtensor import QTensor, require_qtensor
from jqnn.numerics import runtime
from jqnn.numerics.base import Named
from jqnn.ops import functions
from jqnn.ops.arguments import parameter
from jqnn.ops.functions import Clamp, Function, map_codes, resolve

_compiled = jax.jit(map_codes, static_argnums=3)


def elementwise(
    q: QTensor,
    function: str | Function,
    *,
    out_qparams: QParams | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """Apply an elementwise function of float32 values, or an activation given by name."""
    q, found = require_qtensor("q", q), resolve(function)
    if found is None:
        raise TypeError("function must be a function or a name, got None")
    if out_qparams is not None:
        require_qparams("out_qparams", out_qparams)
    run = _compiled if isinstance(found, Clamp | Named) else map_codes
    return run(q, found, out_qparams, runtime(numerics))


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
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
    *,
    out_qparams: QParams | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """Limit the real values to `[min, max]`. Either bound may be None."""
    low = _parameter("min", -math.inf if min is None else min, q)
    high = _parameter("max", math.inf if max is None else max, q)
    return elementwise(q, Clamp(low, high), out_qparams=out_qparams, numerics=numerics)


def leaky_relu(
    q: QTensor,
    negative_slope: ArrayLike = 0.01,
    *,
    out_qparams: QParams | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """x where it is positive, else `negative_slope * x`, for any slope."""
    function = functions.leaky_relu(_parameter("negative_slope", negative_slope, q))
    return elementwise(q, function, out_qparams=out_qparams, numerics=numerics)


def prelu(
    q: QTensor,
    slope: QTensor | ArrayLike,
    *,
    out_qparams: QParams | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """`leaky_relu` with learned slopes: floats or a `QTensor`, broadcast against the last axes."""
    slopes = _parameter("slope", dequantize(slope) if isinstance(slope, QTensor) else slope, q)
    return leaky_relu(q, slopes, out_qparams=out_qparams, numerics=numerics)


def elu(
    q: QTensor,
    alpha: ArrayLike = 1.0,
    *,
    out_qparams: QParams | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """x where it is positive, else `alpha * (exp(x) - 1)`."""
    function = functions.elu(_parameter("alpha", alpha, q))
    return elementwise(q, function, out_qparams=out_qparams, numerics=numerics)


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
    return parameter(name, value, require_qtensor("q", q).shape)
