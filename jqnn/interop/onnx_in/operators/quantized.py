"""ONNX's operators on codes, and ONNX Runtime's own."""

import functools
from typing import Any, Unpack

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.core import checks
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.interop import arrays
from jqnn.interop.arrays import channels_first, same_rank
from jqnn.interop.integer import IntegerOps
from jqnn.interop.onnx_in.operators.conversions import dynamic_quantize, output_of, tensor_of
from jqnn.interop.onnx_in.operators.layers import (
    PADDING,
    Window,
    conv_operands,
    matmul,
    pooling_of,
    swapped,
)
from jqnn.interop.onnx_in.operators.shapes import flatten
from jqnn.interop.onnx_in.values import (
    Value,
    along,
    setting,
    traced,
)
from jqnn.interop.operators import Operator

_OPS = IntegerOps("onnx")
_ONE = np.ones((), np.float32)


def _bias(codes: Value, *scales: Value) -> QTensor | None:
    """int32, in units of the sums."""
    if codes is None:
        return None
    a, b = (scale.reshape(-1) for scale in scales)
    return tensor_of(codes.reshape(-1), a * b, None)


def _conv(*inputs: Value, group: int = 1, **window: Unpack[Window]) -> Array:
    x, w = tensor_of(*inputs[:3]), tensor_of(*inputs[3:6], 0)
    bias, out = _bias((*inputs, None)[8], inputs[1], inputs[4]), output_of(inputs[6], inputs[7], x)
    x, w, geometry = conv_operands(x, w, group, window)
    return channels_first(_OPS.conv(x, w, bias, out, geometry).values)


def _conv_integer(
    x: Value,
    w: Value,
    x_zero: Value = None,
    w_zero: Value = None,
    *,
    group: int = 1,
    **window: Unpack[Window],
) -> Array:
    x, w, geometry = conv_operands(traced(x), tensor_of(w, _ONE, w_zero, 0), group, window)
    if not _is_dynamic(x_zero, w):
        x = tensor_of(x, _ONE, x_zero)
        return channels_first(_OPS.conv(x, w, None, None, geometry, dtype="int32"))
    x = lax.pad(x, x_zero.reshape(()), [(0, 0, 0), *((*p, 0) for p in geometry.padding), (0, 0, 0)])
    geometry = geometry._replace(padding=((0, 0),) * (x.ndim - 2))
    sums = _OPS.conv(tensor_of(x, _ONE, None), w, None, None, geometry, dtype="int32")
    return channels_first(_less_zero(sums, x_zero, w))


def _is_dynamic(zero: Value, w: QTensor) -> bool:
    return checks.is_traced(zero) and zero.size == 1 and not checks.is_traced(w)


def _less_zero(sums: Array, zero: Array, w: QTensor) -> Array:
    """Outside the layer, a zero point can differ by example, and the weights are summed once."""
    steps = np.asarray(w.values).reshape(-1, w.shape[-1]) - np.asarray(
        w.qparams.zero_point, np.int32
    )
    totals = along(steps.sum(0, dtype=np.int32), -1, sums.ndim)
    return sums - zero.reshape(()).astype(jnp.int32) * totals


def _product(a: QTensor, b: QTensor, out: QParams | None, **stage: Any) -> Array:
    """As in NumPy, a vector is a row on the left and a column on the right."""
    rows, columns = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
    y = _OPS.matmul(rows, columns, out, **stage)
    shape = (*y.shape[:-2], *y.shape[-2:-1] * (a.ndim > 1), *y.shape[-1:] * (b.ndim > 1))
    return (y if out is None else y.values).reshape(shape)


def _matmul(*inputs: Value) -> Array:
    a, b = tensor_of(*inputs[:3], -2), tensor_of(*inputs[3:6])
    return _product(a, b, output_of(inputs[6], inputs[7], a))


def _matmul_integer(a: Value, b: Value, a_zero: Value = None, b_zero: Value = None) -> Array:
    w = tensor_of(b, _ONE, b_zero)
    if w.ndim == 2 and _is_dynamic(a_zero, w):
        return _less_zero(_product(tensor_of(a, _ONE, None), w, None, dtype="int32"), a_zero, w)
    return _product(tensor_of(a, _ONE, a_zero, -2), w, None, dtype="int32")


def matmul_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value = None,
    b_zero: Value = None,
    bias: Value = None,
) -> Array:
    y = _product(tensor_of(a, a_scale, a_zero, -2), tensor_of(b, b_scale, b_zero), None)
    return y if bias is None else jnp.add(*same_rank(y, traced(bias)))


def _dynamic_matmul(
    x: Value, b: Value, b_scale: Value, b_zero: Value = None, bias: Value = None
) -> Array:
    a, a_scale, a_zero = dynamic_quantize(x)
    return matmul_to_float(a, b, a_scale, b_scale, a_zero, b_zero, bias)


def _gemm(*inputs: Value, transA: int = 0, transB: int = 0) -> Array:
    a, b = (
        tensor_of(swapped(inputs[0], transA), *inputs[1:3]),
        tensor_of(swapped(inputs[3], transB), *inputs[4:6]),
    )
    bias, scale, zero = (*inputs, None, None, None)[6:9]
    out = None if scale is None else output_of(scale, zero, a)
    y = _OPS.linear(a, b, _bias(bias, inputs[1], inputs[4]), out)
    return y if scale is None else y.values


def _matmul_n_bits(
    x: Value,
    packed: Value,
    scales: Value,
    zeros: Value = None,
    groups: Value = None,
    bias: Value = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
) -> Array:
    """Weights in blocks, each row packed lowest bits first. The product is in floats."""
    if groups is not None or (zeros is not None and zeros.dtype != np.uint8):
        raise ValueError("a group index and float zero points are not supported")

    def unpacked(name: str, rows: Value, length: int) -> np.ndarray:
        parts = setting(name, rows).reshape(N, -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
        return (parts & np.uint8(2**bits - 1)).reshape(N, -1)[:, :length].T

    scale = setting("scales", scales).reshape(N, -1).T
    middle = np.uint8(2 ** (bits - 1))
    zero = np.asarray(middle) if zeros is None else unpacked("zero points", zeros, len(scale))
    codes, dtype = unpacked("weights", packed, K), jnp.dtype(f"uint{bits}")
    return matmul(x, tensor_of(codes, scale, zero, 0, block_size, dtype=dtype), bias)


def _combine(op: str, *inputs: Value) -> Array:
    a, b = tensor_of(*inputs[:3]), tensor_of(*inputs[3:6])
    out = output_of(inputs[6], (*inputs, None)[7], a)
    # The kernel takes an operand that is constant along its innermost loop second.
    inner = next(
        (p for p in zip(*(q.shape[::-1] for q in same_rank(a, b)), strict=False) if p != (1, 1)), ()
    )
    if a.size == 1 != b.size or inner[:1] == (1,):
        a, b = b, a
    return _OPS.combine(op, a, b, out).values


def _unary(inputs: tuple[Value, ...]) -> tuple[QTensor, QParams]:
    x = tensor_of(*inputs[:3])
    return x, output_of(inputs[3], (*inputs, None)[4], x)


def _activation(activation: Any, *inputs: Value) -> Array:
    x, out = _unary(inputs)
    return _OPS.elementwise(x, activation, out).values


def _softmax(*inputs: Value, axis: int = -1, opset: int = 13) -> Array:
    x, out = _unary(inputs)
    if opset >= 13:
        return _OPS.softmax(x, axis, out).values
    rows = QTensor(flatten(x.values, axis=axis), x.qparams)
    return _OPS.softmax(rows, 1, out).values.reshape(x.shape)


def _global_average_pool(*inputs: Value, channels_last: int = 0) -> Array:
    x, out = _unary(inputs)
    axes = range(1, x.ndim - 1) if channels_last else range(2, x.ndim)
    return _OPS.mean(x, axes, True, out).values


def _average_pool(
    *inputs: Value,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    channels_last: int = 0,
    **window: Unpack[Window],
) -> Array:
    x, out = _unary(inputs)
    x = x if channels_last else arrays.channels_last(x)
    x, pooling, overhang = pooling_of(x, ceil_mode, window)
    y = _OPS.avg_pool(x, pooling, bool(count_include_pad), out, overhang=overhang).values
    return y if channels_last else channels_first(y)


def _concat(scale: Value, zero: Value, *inputs: Value, axis: int) -> Array:
    parts = [tensor_of(*inputs[i : i + 3]) for i in range(0, len(inputs), 3)]
    return _OPS.concatenate(parts, axis, output_of(scale, zero, parts[0])).values


def _where(condition: Value, *inputs: Value) -> Array:
    out = output_of(inputs[6], inputs[7], inputs[0])
    a, b = (_OPS.requantize(tensor_of(*inputs[i : i + 3]), out).values for i in (0, 3))
    condition, a, b = same_rank(traced(condition), a, b)
    return jnp.where(condition, a, b)


_MICROSOFT = {
    "QLinearAdd": Operator(functools.partial(_combine, "add")),
    "QLinearMul": Operator(functools.partial(_combine, "mul")),
    "QLinearSigmoid": Operator(functools.partial(_activation, "sigmoid")),
    "QLinearLeakyRelu": Operator(lambda *inputs, alpha=0.01: _activation(alpha, *inputs)),
    "QLinearSoftmax": Operator(_softmax, "can be one step off near a rounding tie"),
    "QLinearGlobalAveragePool": Operator(_global_average_pool),
    "QLinearAveragePool": Operator(_average_pool, allowed=PADDING),
    "QLinearConcat": Operator(_concat),
    "QLinearWhere": Operator(_where),
    "QGemm": Operator(_gemm, allowed={"alpha": (1.0,)}),
    "MatMulIntegerToFloat": Operator(matmul_to_float),
    "DynamicQuantizeMatMul": Operator(_dynamic_matmul),
    "MatMulNBits": Operator(
        _matmul_n_bits,
        "multiplies in float, at any `accuracy_level`",
        {"bits": (2, 4, 8)},
        ignored=("accuracy_level",),
    ),
}
OPERATORS = {
    "QLinearConv": Operator(_conv, allowed=PADDING),
    "QLinearMatMul": Operator(_matmul),
    "ConvInteger": Operator(_conv_integer, allowed=PADDING),
    "MatMulInteger": Operator(_matmul_integer),
    **{f"com.microsoft.{name}": row for name, row in _MICROSOFT.items()},
}
