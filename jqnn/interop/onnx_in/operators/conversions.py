"""ONNX's operators between real values and codes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.core import checks
from jqnn.core.convert import dequantize, quantize
from jqnn.core.formats import FORMATS, code_range, format_of
from jqnn.core.qparams import QParams, fitted, spread, with_scale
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
_TINY = np.finfo(np.float32).tiny  # XLA takes anything less as 0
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


def tensor_of(
    codes: Value, scale: Value, zero: Value, *granularity: int, dtype: Any = None
) -> QTensor:
    """`dtype` is that of the codes in the file, if it may have fewer bits than theirs."""
    dtype = (codes if zero is None else zero).dtype if dtype is None else dtype
    signs, scale = _signs(scale, takes_zero=True)
    qparams = qparams_of(scale, zero, dtype, *granularity)
    codes = codes.astype(qparams.format.codes) if codes.dtype == dtype else codes
    return QTensor(codes, qparams) if signs is None else _mirrored(codes, qparams, signs)


def _signs(scale: Value, takes_zero: bool) -> tuple[np.ndarray | None, Value]:
    """The signs of a scale that is not positive throughout, and a positive scale in its place."""
    if checks.is_traced(scale) or np.all(np.asarray(scale).astype(np.float32) >= _TINY):
        return None, scale
    reals = np.asarray(scale).astype(np.float32)
    is_zero = (abs(reals) < _TINY) & takes_zero
    # Any scale suits codes that all stand for 0. One like the others keeps products in range.
    other = abs(reals)[~is_zero].max() if not is_zero.all() else 1
    signs = np.where(is_zero, 0, np.where(reals < 0, -1, 1)).astype(np.int8)
    return signs, np.where(is_zero, other, abs(reals)).astype(scale.dtype)


def _spread(signs: np.ndarray, qparams: QParams, shape: tuple[int, ...]) -> np.ndarray:
    with jax.ensure_compile_time_eval():
        leaf = jnp.asarray(signs.reshape(qparams.scale.shape))
        return np.asarray(spread(fitted(qparams, shape), leaf, shape))


def _mirrored(codes: Value, qparams: QParams, signs: np.ndarray) -> QTensor:
    """The same real values under a positive scale.

    ONNX Runtime's symmetric weights take the sign of each block's largest value, so that this gets
    the lowest code. A block of zeros has the scale 0.
    """
    xp, each = (
        jnp if checks.is_traced((codes, qparams)) else np,
        _spread(signs, qparams, codes.shape),
    )
    if not qparams.format.is_integer:
        return QTensor((codes.astype(np.float32) * np.float32(each)).astype(codes.dtype), qparams)
    ends = np.asarray(sum(map(int, code_range(qparams.dtype, qparams.format.bits, False))))
    ends, zero = ends.astype(codes.dtype), xp.asarray(qparams.zero_point)
    with jax.ensure_compile_time_eval():
        zeros = xp.asarray(spread(fitted(qparams, codes.shape), qparams.zero_point, codes.shape))
    codes = xp.where(each == 0, zeros, xp.where(each < 0, ends - codes, codes))
    zero = xp.where(signs.reshape(zero.shape) < 0, ends - zero, zero)
    granularity: Any = {"axis": qparams.axis, "block_size": qparams.block_size}
    return QTensor(codes, QParams(qparams.scale, zero, qparams.dtype, **granularity))


def output_of(scale: Value, zero: Value, like: Any) -> QParams:
    return qparams_of(scale, zero, like.dtype if zero is None else zero.dtype)


def _quantize(
    x: Value,
    scale: Value,
    zero: Value = None,
    *,
    types: Any,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Array:
    dtype = numpy_type(output_dtype or 2) if zero is None else types[2]
    if not saturate and dtype.name.startswith("float8"):
        raise ValueError("saturate=0 is not supported")
    signs, scale = _signs(scale, takes_zero=False)
    x, qparams = traced(x), qparams_of(scale, zero, dtype, axis, block_size)
    if signs is not None:
        x = jnp.where(_spread(signs, qparams, x.shape) < 0, -x, x)
    return quantize(x, qparams).values


def _dequantize(
    x: Value,
    scale: Value,
    zero: Value = None,
    *,
    types: Any,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    q = tensor_of(x, scale, zero, axis, block_size, dtype=types[0])
    dtype = numpy_type(output_dtype) if output_dtype else scale.dtype
    if dtype == _EXPONENT:
        raise ValueError(f"its scale is {dtype}, so it needs an output_dtype")
    return q if dtype == np.float32 and not checks.is_traced(q) else dequantize(q, dtype)


def dynamic_quantize(x: Value) -> tuple[Array, Array, Array]:
    x = traced(x)
    numbers = jnp.where(jnp.isnan(x), 0, x)  # the runtime finds the range of the others
    low, high = jnp.minimum(numbers.min(), 0), jnp.maximum(numbers.max(), 0)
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
    "DequantizeLinear": Operator(
        _dequantize, f"{_CODES} or 32 bits", {"output_dtype": _FLOAT_TYPES}
    ),
}
OPERATORS = {
    **_CONVERSIONS,
    **{f"com.microsoft.{name}": row for name, row in _CONVERSIONS.items()},
    "DynamicQuantizeLinear": Operator(dynamic_quantize),
}
