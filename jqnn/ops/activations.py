"""Activations. Each is dequantize, apply, quantize in one loop, rounded as the runtime does."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array
from jax.typing import ArrayLike

from jqnn.core import checks
from jqnn.core.convert import dequantize
from jqnn.core.qparams import QParams, require_qparams
from jqnn.core.qtensor import QTensor, require_qtensor
from jqnn.numerics import runtime
from jqnn.numerics.base import Named
from jqnn.ops import functions
from jqnn.ops.arguments import parameter
from jqnn.ops.functions import Clamp, map_codes, resolve

_compiled = jax.jit(map_codes, static_argnums=3)


def elementwise(
    q: QTensor,
    function: str | Callable[[Array], Array],
    *,
    out_qparams: QParams | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """Apply any elementwise function to the real values of a tensor.

    Args:
        q: The quantized input.
        function: A function of float32 arrays, or one of the names "relu", "relu6", "leaky_relu",
            "elu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh" and "hardswish".
        out_qparams: The parameters of the result, or None for a float32 result.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".

    Returns:
        A `QTensor` with `out_qparams`, or float32 values without them.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jqnn import QParams, QTensor, ops
        >>> q = QTensor([-4, 6], QParams(0.5))
        >>> ops.elementwise(q, jnp.square, out_qparams=QParams(1.0)).values.tolist()
        [4, 9]
    """
    q, found = require_qtensor("q", q), resolve(function, "function")
    if found is None:
        raise TypeError("function must be a function or a name, got None")
    if out_qparams is not None:
        require_qparams("out_qparams", out_qparams)
    run = _compiled if isinstance(found, Clamp | Named) else map_codes
    return run(q, found, out_qparams, runtime(numerics))


def relu(
    q: QTensor, *, out_qparams: QParams | None = None, numerics: str = "onnx"
) -> QTensor | Array:
    """Apply the rectified linear unit, `max(x, 0)`.

    Args:
        q: The quantized input.
        out_qparams: The parameters of the result, or None for a float32 result.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".

    Returns:
        A `QTensor` with `out_qparams`, or float32 values without them.
    """
    return elementwise(q, "relu", out_qparams=out_qparams, numerics=numerics)


def relu6(
    q: QTensor, *, out_qparams: QParams | None = None, numerics: str = "onnx"
) -> QTensor | Array:
    """Apply ReLU6, `min(max(x, 0), 6)`.

    Args:
        q: The quantized input.
        out_qparams: The parameters of the result, or None for a float32 result.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".

    Returns:
        A `QTensor` with `out_qparams`, or float32 values without them.
    """
    return elementwise(q, "relu6", out_qparams=out_qparams, numerics=numerics)


def clip(
    q: QTensor,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
    *,
    out_qparams: QParams | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """Limit the real values to an interval.

    Args:
        q: The quantized input.
        min: The lower bound as a real value, or None for no bound.
        max: The upper bound as a real value, or None for no bound.
        out_qparams: The parameters of the result, or None for a float32 result.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".

    Returns:
        A `QTensor` with `out_qparams`, or float32 values without them.
    """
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
    """Apply leaky ReLU: `x` where it is positive, and `negative_slope * x` elsewhere.

    Args:
        q: The quantized input.
        negative_slope: The slope below 0, which may be any number.
        out_qparams: The parameters of the result, or None for a float32 result.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".

    Returns:
        A `QTensor` with `out_qparams`, or float32 values without them.
    """
    function = functions.leaky_relu(_parameter("negative_slope", negative_slope, q))
    return elementwise(q, function, out_qparams=out_qparams, numerics=numerics)


def prelu(
    q: QTensor,
    slope: QTensor | ArrayLike,
    *,
    out_qparams: QParams | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """Apply parametric ReLU, which is `leaky_relu` with learned slopes.

    Args:
        q: The quantized input.
        slope: The slopes below 0, as floats or a `QTensor`. They broadcast against the last axes.
        out_qparams: The parameters of the result, or None for a float32 result.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".

    Returns:
        A `QTensor` with `out_qparams`, or float32 values without them.
    """
    slopes = _parameter("slope", dequantize(slope) if isinstance(slope, QTensor) else slope, q)
    return leaky_relu(q, slopes, out_qparams=out_qparams, numerics=numerics)


def elu(
    q: QTensor,
    alpha: ArrayLike = 1.0,
    *,
    out_qparams: QParams | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """Apply ELU: `x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.

    Args:
        q: The quantized input.
        alpha: The factor for negative inputs.
        out_qparams: The parameters of the result, or None for a float32 result.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".

    Returns:
        A `QTensor` with `out_qparams`, or float32 values without them.
    """
    function = functions.elu(_parameter("alpha", alpha, q))
    return elementwise(q, function, out_qparams=out_qparams, numerics=numerics)


def gelu(
    q: QTensor,
    approximate: bool = False,
    *,
    out_qparams: QParams | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """Apply GELU, which is `x` times the standard normal distribution function of `x`.

    Args:
        q: The quantized input.
        approximate: Whether to use the tanh approximation, which is the default of `jax.nn.gelu`.
        out_qparams: The parameters of the result, or None for a float32 result.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".

    Returns:
        A `QTensor` with `out_qparams`, or float32 values without them.
    """
    name = "gelu_tanh" if checks.flag("approximate", approximate) else "gelu"
    return elementwise(q, name, out_qparams=out_qparams, numerics=numerics)


def silu(
    q: QTensor, *, out_qparams: QParams | None = None, numerics: str = "onnx"
) -> QTensor | Array:
    """Apply SiLU, `x * sigmoid(x)`.

    Args:
        q: The quantized input.
        out_qparams: The parameters of the result, or None for a float32 result.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".

    Returns:
        A `QTensor` with `out_qparams`, or float32 values without them.
    """
    return elementwise(q, "silu", out_qparams=out_qparams, numerics=numerics)


def sigmoid(
    q: QTensor, *, out_qparams: QParams | None = None, numerics: str = "onnx"
) -> QTensor | Array:
    """Apply the logistic sigmoid, `1 / (1 + exp(-x))`.

    Args:
        q: The quantized input.
        out_qparams: The parameters of the result, or None for a float32 result.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".

    Returns:
        A `QTensor` with `out_qparams`, or float32 values without them.
    """
    return elementwise(q, "sigmoid", out_qparams=out_qparams, numerics=numerics)


def tanh(
    q: QTensor, *, out_qparams: QParams | None = None, numerics: str = "onnx"
) -> QTensor | Array:
    """Apply the hyperbolic tangent.

    Args:
        q: The quantized input.
        out_qparams: The parameters of the result, or None for a float32 result.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".

    Returns:
        A `QTensor` with `out_qparams`, or float32 values without them.
    """
    return elementwise(q, "tanh", out_qparams=out_qparams, numerics=numerics)


def hardswish(
    q: QTensor, *, out_qparams: QParams | None = None, numerics: str = "onnx"
) -> QTensor | Array:
    """Apply hard swish, `x * relu6(x + 3) / 6`.

    Args:
        q: The quantized input.
        out_qparams: The parameters of the result, or None for a float32 result.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".

    Returns:
        A `QTensor` with `out_qparams`, or float32 values without them.
    """
    return elementwise(q, "hardswish", out_qparams=out_qparams, numerics=numerics)


def _parameter(name: str, value: Any, q: QTensor) -> Array:
    return parameter(name, value, require_qtensor("q", q).shape)
