"""ONNX's operators between real values and codes."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.core import checks
from jqnn.core.convert import dequantize, quantize
from jqnn.core.formats import FORMATS, format_of
from jqnn.core.qparams import QParams, with_scale
from jqnn.core.qtensor import QTensor
from jqnn.interop.onnx_in.reading import numpy_type
from jqnn.interop.onnx_in.values import (
    Value,
    traced,
)
from jqnn.interop.operators import Operator
from jqnn.numerics.exact import divide

_CODE_TYPES = (0, 2, 3, 4, 5, 17, 18, 19, 20, 21, 22, 23, 25, 26)  # 0 is that of the zero point
_FLOAT_TYPES = (0, 1, 10, 16)
_EXPONENT = np.dtype(jnp.float8_e8m0fnu)
_MX = {"float4_e2m1fn": "mxfp4", "float8_e4m3fn": "mxfp8"}  # what such scales make of them


def qparams_of(
    scale: Value, zero: Value, dtype: Any, axis: int = -1, block_size: int = 0
) -> QParams:
    if np.dtype(dtype).name not in FORMATS:
        raise ValueError(f"jqnn does not support codes of the type {np.dtype(dtype)}")
    format = format_of(dtype)
    zero = np.zeros((), format.codes) if zero is None else zero.astype(format.codes)
    if scale.dtype == _EXPONENT:
        scale, format = scale.astype(np.float32), FORMATS[_MX.get(format.name, format.name)]
    scale, zero = (x.reshape(()) if x.size == 1 and not block_size else x for x in (scale, zero))
    qparams = QParams(scale, zero, format.dtype, axis=axis, block_size=block_size or None)
    if not checks.is_traced(scale):
        return qparams
    # The runtime computes with a scale of any sign, where jqnn's own would be NaN.
    given = jnp.broadcast_to(scale.astype(qparams.scale.dtype), qparams.scale.shape)
    return with_scale(qparams, given)


def tensor_of(codes: Value, scale: Value, zero: Value, *granularity: int) -> QTensor:
    dtype = codes.dtype if zero is None else zero.dtype
    qparams = qparams_of(scale, zero, dtype, *granularity)
    return QTensor(codes.astype(qparams.format.codes) if codes.dtype == dtype else codes, qparams)


def output_of(scale: Value, zero: Value, like: Any) -> QParams:
    return qparams_of(scale, zero, like.dtype if zero is None else zero.dtype)


def _quantize(
    x: Value,
    scale: Value,
    zero: Value = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Array:
    dtype = numpy_type(output_dtype or 2) if zero is None else zero.dtype
    if not saturate and dtype.name.startswith("float8"):
        raise ValueError("saturate=0 is not supported")
    return quantize(traced(x), qparams_of(scale, zero, dtype, axis, block_size)).values


def _dequantize(
    x: Value,
    scale: Value,
    zero: Value = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    q = tensor_of(x, scale, zero, axis, block_size)
    dtype = numpy_type(output_dtype) if output_dtype else scale.dtype
    if dtype == _EXPONENT:
        raise ValueError(f"its scale is {dtype}, so it needs an output_dtype")
    return q if dtype == np.float32 and not checks.is_traced(q) else dequantize(q, dtype)


def dynamic_quantize(x: Value) -> tuple[Array, Array, Array]:
    x = traced(x)
    low, high = jnp.minimum(x.min(), 0), jnp.maximum(x.max(), 0)
    scale = jnp.where(low == high, 1, divide(high - low, jnp.float32(255)))
    zero = jnp.round(jnp.clip(divide(-low, scale), 0, 255)).astype(jnp.uint8)
    return quantize(x, QParams(scale, zero, jnp.uint8)).values, scale, zero


_CODES = "float8, float4, and integer codes of 2 to 16 bits"
_CONVERSIONS = {
    "QuantizeLinear": Operator(
        _quantize,
        f"{_CODES}. It always saturates",
        {"output_dtype": _CODE_TYPES, "precision": (0,)},
    ),
    "DequantizeLinear": Operator(_dequantize, f"{_CODES} or of 32", {"output_dtype": _FLOAT_TYPES}),
}
OPERATORS = {
    **_CONVERSIONS,
    **{f"com.microsoft.{name}": row for name, row in _CONVERSIONS.items()},
    "DynamicQuantizeLinear": Operator(dynamic_quantize),
}
