"""The operators without packed weights that compute on quantized tensors."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.core import checks
from jqnn.core.convert import dequantize, quantize
from jqnn.core.qparams import QParams, grid
from jqnn.core.qtensor import QTensor
from jqnn.interop.operators import Operator
from jqnn.interop.torch_in.operators import floats
from jqnn.interop.torch_in.operators.layers import RELU_FORMS, row
from jqnn.interop.torch_in.steps import GENERAL, OpContext
from jqnn.numerics import runtime
from jqnn.numerics.base import Named
from jqnn.numerics.exact import as_float, divide, fma, pin, product, ratio
from jqnn.numerics.pytorch import scalar_codes
from jqnn.ops.arguments import narrow_codes
from jqnn.ops.shape import expand_dims

_ONE_STEP = "Can be one step off."
_TIES = "A mean that lies halfway between two codes can be one step off."
_GELU = {"none": "gelu", "tanh": "gelu_tanh"}


def _quantize(call: OpContext, x: Array, *_: Any) -> QTensor:
    return quantize(x, call.out, numerics=call.ops.numerics)


def _in_float(name: str) -> Operator:
    """Dequantize, apply the float operator, and quantize to the last two arguments."""

    def run(call: OpContext, q: QTensor, *arguments: Any) -> QTensor:
        return _quantize(call, floats.OPERATORS[name].run(call, dequantize(q), *arguments[:-2]))

    return Operator(run, _ONE_STEP)


def _instance_norm(call: OpContext, q: QTensor, *arguments: Any) -> QTensor:
    return _in_float("aten::group_norm").run(call, q, q.shape[1], *arguments)


def _activation(name: str) -> Operator:
    return Operator(lambda call, q, *_: call.ops.elementwise(q, name, call.out))


def _hardsigmoid(call: OpContext, q: QTensor) -> QTensor:
    function = Named("hardsigmoid", lambda x: divide(jnp.clip(pin(x) + 3, 0, 6), jnp.float32(6)))
    grids = grid(q.qparams, ()), grid(call.out, ())
    lowest = np.iinfo(narrow_codes("its input", q, 8).dtype).min
    every_code = jnp.arange(lowest, lowest + 256).astype(q.dtype)
    table = runtime(call.ops.numerics).activate(function, every_code, *grids)
    return QTensor(jnp.take(table, q.values.astype(jnp.int32) - lowest, mode="clip"), call.out)


def _clamp(_: OpContext, q: QTensor, low: Any, high: Any) -> QTensor:
    low, high = (
        None if x is None else scalar_codes(as_float(x), grid(q.qparams, ())) for x in (low, high)
    )
    return QTensor(jnp.clip(q.values, low, high), q.qparams)


def _known(q: QTensor) -> QParams:
    if checks.is_traced(q.qparams):
        raise ValueError("it needs to know the scale of a quantized input, which can be any")
    return q.qparams


def _add_scalar(call: OpContext, q: QTensor, number: float) -> QTensor:
    """PyTorch moves the zero point, and widens the scale if that would leave the codes' range."""
    source, out = _known(q), grid(call.out, ())
    shift = round(number / float(np.asarray(source.scale)))
    if np.asarray(source.zero_point).item() - shift == np.asarray(call.out.zero_point).item():
        return QTensor(q.values, call.out)
    steps = as_float(grid(source, ()).steps(q.values) + shift)
    return QTensor(out.codes(steps * product(source.scale, ratio(1, out.scale))), call.out)


def _mul_scalar(call: OpContext, q: QTensor, number: float) -> QTensor:
    """PyTorch changes the scale, and mirrors the codes for a negative number."""
    _known(q)
    codes = q.values if number > 0 else ~q.values if number < 0 else jnp.zeros_like(q.values)
    return QTensor(codes, call.out)


def _combine(op: str, activation: str | None, call: OpContext, a: Any, b: Any, *_: Any) -> QTensor:
    if isinstance(a, QTensor) and isinstance(b, QTensor):
        ops = call.ops if a.shape == b.shape else GENERAL  # qnnpack does not broadcast
        return ops.combine(op, a, b, call.out, activation=activation)
    q, number = (a, b) if isinstance(a, QTensor) else (b, a)
    if not isinstance(number, int | float):
        raise ValueError("its scalar must be a Python number that does not depend on the input")
    y = (_add_scalar if op == "add" else _mul_scalar)(call, q, number)
    return y if activation is None else call.ops.elementwise(y, activation, y.qparams)


def _cat(
    call: OpContext, parts: Sequence[QTensor], axis: int, scale: Any = None, *_: Any
) -> QTensor:
    out = parts[0].qparams if scale is None else call.out
    if not (call.layout.is_channels_last and parts[0].ndim == 4 and axis == 1):
        return call.ops.concatenate(parts, axis, out)
    # This kernel rounds as the activations do. A leaky ReLU of slope 1 changes nothing else.
    codes = [call.ops.elementwise(part, 1.0, out).values for part in parts]
    return QTensor(jnp.concatenate(codes, axis), out)


def _stack(call: OpContext, parts: Sequence[QTensor], axis: int) -> QTensor:
    return call.ops.concatenate([expand_dims(q, axis) for q in parts], axis, parts[0].qparams)


def _mean(call: OpContext, q: QTensor, dims: Any = None, keeps: bool = False, *_: Any) -> QTensor:
    axes = sorted(axis % q.ndim for axis in dims or range(q.ndim))
    if call.uses_qnnpack(q) and q.ndim == 4 and dims == [2, 3]:
        return call.ops.mean(q, axes, keeps, q.qparams)
    if call.layout.is_contiguous and axes[0] == q.ndim - len(axes):
        sums = q.values.sum(axes, jnp.int32, keepdims=keeps)
        count = jnp.asarray(math.prod(q.shape[axes[0] :]))
        return QTensor(grid(q.qparams, ()).rounded(ratio(sums, count)), q.qparams)
    return GENERAL.mean(q, axes, keeps, q.qparams)


def _batch_norm(
    is_relu: bool,
    call: OpContext,
    q: QTensor,
    weight: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    epsilon: float,
    *_: Any,
) -> QTensor:
    source, out = grid(q.qparams, ()), grid(call.out, ())
    inverse = ratio(1, pin(jnp.sqrt(variance + np.float32(epsilon))))
    gain = product(product(inverse, weight), ratio(source.scale, out.scale))
    shift = ratio(bias - product(product(mean, inverse), weight), out.scale)
    gain, shift = (floats.per_channel(x, q.ndim) for x in (gain, shift))
    steps = fma(gain, as_float(source.steps(q.values)), shift)
    return QTensor(out.codes(jnp.maximum(steps, 0) if is_relu else steps), call.out)


def _parameter(_: OpContext, q: QTensor) -> tuple[()]:
    _known(q)
    return ()


_NOTES = {
    "add": "Can be one step off where PyTorch uses its scalar loop, as for two memory formats.",
    **dict.fromkeys(
        ("add_scalar", "mul_scalar"), "Not directly on a quantized input of the model."
    ),
}
_CLAMP = Operator(_clamp, "Under qnnpack, PyTorch scrambles a channels-last tensor. jqnn warns.")
_RELU6 = Operator(lambda call, q, *_: _clamp(call, q, 0.0, 6.0), _CLAMP.note)

OPERATORS = {
    "aten::quantize_per_tensor": Operator(_quantize),
    **{
        f"quantized::{op}{kind}{form}": row(
            _combine, op, activation, note=_NOTES.get(op + kind, "")
        )
        for op in ("add", "mul")
        for kind in ("", "_scalar")
        for form, activation in RELU_FORMS.items()
    },
    "quantized::cat": Operator(_cat),
    "quantized::matmul": Operator(
        lambda call, a, b, *_: call.ops.matmul(a, b, call.out),
        "With exact sums. PyTorch's are floats, so it can be one step off.",
    ),
    "quantized::relu6": _RELU6,
    "quantized::clamp": _CLAMP,
    "quantized::leaky_relu": Operator(
        lambda call, q, slope, *_: call.ops.elementwise(q, float(slope), call.out)
    ),
    "quantized::elu": Operator(
        lambda call, q, _, __, alpha, *___: call.ops.elementwise(
            q, ("elu", float(alpha)), call.out
        ),
        allowed={"scale": (1,), "input_scale": (1,)},
    ),
    "quantized::hardswish": _activation("hardswish"),
    "quantized::sigmoid": _activation("sigmoid"),
    "quantized::softmax": Operator(
        lambda call, q, axis, *_: call.ops.softmax(q, axis, call.out), _ONE_STEP
    ),
    **{
        f"quantized::batch_norm{rank}{form}": row(_batch_norm, bool(form))
        for rank in ("", "1d", "2d", "3d")
        for form in RELU_FORMS
    },
    "quantized::layer_norm": _in_float("aten::layer_norm"),
    "quantized::group_norm": _in_float("aten::group_norm"),
    "quantized::instance_norm": Operator(_instance_norm, _ONE_STEP),
}

# What these operators do when their input is quantized.
OVERLOADS = {
    "aten::dequantize": Operator(lambda _, q: dequantize(q)),
    "aten::int_repr": Operator(lambda _, q: q.values),
    "aten::q_scale": Operator(_parameter),
    "aten::q_zero_point": Operator(_parameter),
    "aten::relu": Operator(lambda call, q: call.ops.elementwise(q, "relu", q.qparams)),
    "aten::relu6": _RELU6,
    "aten::hardtanh": _CLAMP,
    "aten::clamp": _CLAMP,
    "aten::leaky_relu": Operator(
        lambda call, q, slope: call.ops.elementwise(q, float(slope), q.qparams)
    ),
    "aten::gelu": Operator(lambda call, q, form: call.ops.elementwise(q, _GELU[form], q.qparams)),
    "aten::sigmoid": _activation("sigmoid"),
    "aten::tanh": _activation("tanh"),
    "aten::hardsigmoid": Operator(_hardsigmoid),
    "aten::cat": Operator(_cat),
    "aten::stack": Operator(_stack),
    "aten::mean": Operator(_mean, _TIES),
}
