"""Convolutions and matrix products: on codes, on floats, or on floats with integer weights."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import tflite
from jax import Array

from jqnn.core import checks
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.interop.arrays import float_conv, float_linear, same_rank
from jqnn.interop.tflite_in.operators.fixed import multiplier
from jqnn.interop.tflite_in.operators.hybrid import hybrid
from jqnn.interop.tflite_in.step import LITERT, Step, on_host
from jqnn.kernels.windows import extent
from jqnn.ops.arguments import padding_pairs
from jqnn.ops.products.convolution import Geometry

_WIDEST_PADDING = 2**14


def window_padding(step: Step, size: int, span: int, stride: int) -> tuple[int, int]:
    """What the node's `padding` puts around one axis."""
    if min(span, stride) < 1:
        raise ValueError(f"a window of {span} and a stride of {stride} must both be positive")
    is_same = step.option("padding") == "SAME"
    if isinstance(size, int) and span > size + _WIDEST_PADDING * is_same:
        raise ValueError(f"a window of {span} does not fit an axis of {size}")
    return padding_pairs("SAME" if is_same else "VALID", [size], [span], [stride])[0]


def conv(step: Step) -> Any:
    w = _weights(step, (1, 2, 3, 0))
    is_per_channel = step.tensor(1).scales.size > 1
    return _convolve(step, 0, w, 2, _geometry(step, w.shape), is_asymmetric=is_per_channel)


def depthwise_conv(step: Step) -> Any:
    # The shapes give the depth multiplier. The runtime, too, ignores the option.
    w = _weights(step, (1, 2, 0, 3))
    return _convolve(step, 0, w, 2, _geometry(step, w.shape), is_asymmetric=True)


def transpose_conv(step: Step) -> Any:
    w, strides = _weights(step, (1, 2, 3, 0), flips=(0, 1)), _strides(step)
    padding = []
    for size, wanted, span, stride in zip(
        step[2].shape[1:3], step.numbers(0)[1:3], w.shape[:2], strides, strict=True
    ):
        before = span - 1 - window_padding(step, wanted, span, stride)[0]
        padding.append((before, wanted + span - 1 - extent(size, stride) - before))
    geometry = Geometry((1, 1), tuple(padding), (1, 1), strides, 1)
    return _convolve(step, 2, w, 3, geometry, is_asymmetric=True)


def fully_connected(step: Step) -> Any:
    w, bias = _weights(step, (1, 0)), step.optional(2)
    rows = step[0].shape[:-1] if step.option("keep_num_dims") else (-1,)
    x = step[0].reshape(*rows, w.shape[0])
    if on_host(step[1]):
        linear: Callable[..., Any] = LITERT.linear
        on_floats: Callable[..., Any] = float_linear
    else:  # not a layer: its weights differ between examples
        linear, on_floats = _product_of_codes, _product_of_floats
        bias = None if on_host(bias) and not bias.any() else bias
    if not isinstance(w, QTensor):
        return step.clamped(on_floats(x, w, bias))
    if not step.has_codes:
        is_asymmetric = step.option("asymmetric_quantize_inputs")
        return hybrid(step, linear, x, w, bias, (x.ndim - 1,), is_asymmetric)
    q = QTensor(x, step.tensor(0).qparams)
    if not (step.tensor(1).is_sparse and step.out.type == "int8"):
        return _on_codes(step, linear, q, w, bias)
    # The sparse kernel rounds twice, as a convolution does.
    if step.tensor(1).axis:
        raise ValueError(f"{step.tensor(1).name!r} must have one scale, or one for each output")
    kernel = functools.partial(LITERT.conv, geometry=Geometry((1,), ((0, 0),), (1,), (1,), 1))
    taps = QTensor(step[1].T[None], step.tensor(1).qparams_along(2))
    y = _on_codes(step, kernel, QTensor(x.reshape(1, -1, w.shape[0]), q.qparams), taps, bias)
    return y.values.reshape(*x.shape[:-1], -1)


def batch_matmul(step: Step) -> Any:
    a = step[0].swapaxes(-1, -2) if step.option("adj_x") else step[0]
    *stack, rows, columns = range(step[1].ndim)
    b = _weights(step, (*stack, columns, rows) if step.option("adj_y") else (*stack, rows, columns))
    if not isinstance(b, QTensor):
        is_layer = on_host(b) and b.ndim == 2
        return (float_linear if is_layer else _product_of_floats)(a, b, None)
    if step.out.type == "float32":
        is_asymmetric = step.option("asymmetric_quantize_inputs")
        return hybrid(step, _product_of_codes, a, b, None, (a.ndim - 1,), is_asymmetric)
    if step.has_wide_codes:  # only int16 weights round as this kernel does
        codes = b.values if checks.is_traced(b.values) else np.asarray(b.values)
        own = QParams(step.tensor(1).scale, step.tensor(1).zero_point, np.int16)
        b = QTensor(codes.astype(np.int16), own)
        return LITERT.matmul(QTensor(a, step.tensor(0).qparams), b, step.out.qparams)
    sums = LITERT.matmul(QTensor(a, step.tensor(0).qparams), b, None, dtype="int32")
    if step.out.type == "int32":
        return sums
    # It rounds twice, unlike FULLY_CONNECTED.
    factor = multiplier(step.tensor(0).scale, step.tensor(1).scale, over=step.out.scale)
    return step.codes(factor(sums))


def _product_of_codes(x: QTensor, w: QTensor, bias: Any, out: Any, **stage: Any) -> Any:
    if bias is None:
        return LITERT.matmul(x, w, out, **stage)
    return LITERT.linear(x, w, bias, out, **stage)


def _product_of_floats(a: Array, b: Array, bias: Any) -> Array:
    y = jnp.matmul(*same_rank(a, b))
    return y if bias is None else jnp.add(*same_rank(y, bias))


def _weights(step: Step, order: Sequence[int], flips: Sequence[int] = ()) -> Any:
    """Input 1 in the layout of jqnn's ops, where output channels come last."""
    tensor, w = step.tensor(1), step[1].transpose(order)
    if flips:
        w = (np if on_host(w) else jnp).flip(w, flips)
    if tensor.type == "float32":
        return w
    if tensor.type == "int16" and not step.has_wide_codes:
        raise ValueError(f"the int16 weights {tensor.name!r} need a result of int16 codes")
    if tensor.type == "uint8" and step.out.type == "float32":
        # Early converters labelled symmetric int8 weights so.
        return QTensor(w.view(np.int8), QParams(tensor.scale))
    return QTensor(w, tensor.qparams_along(list(order).index(tensor.axis)))


def _strides(step: Step) -> tuple[int, int]:
    return step.option("stride_h"), step.option("stride_w")


def _geometry(step: Step, kernel: Sequence[int]) -> Geometry:
    _, *space, channels = step[0].shape
    dilation = step.option("dilation_h_factor"), step.option("dilation_w_factor")
    if min(dilation) < 1:
        raise ValueError(f"the dilation {dilation} must be positive")
    spans, strides = map(extent, kernel[:2], dilation), _strides(step)
    padding = tuple(window_padding(step, *axis) for axis in zip(space, spans, strides, strict=True))
    return Geometry(strides, padding, dilation, (1, 1), channels // kernel[2])


def _convolve(
    step: Step, x_at: int, w: Any, bias_at: int, geometry: Geometry, *, is_asymmetric: bool
) -> Any:
    x, bias = step[x_at], step.optional(bias_at)
    if not isinstance(w, QTensor):
        return step.clamped(float_conv(x, w, bias, geometry))
    kernel = functools.partial(LITERT.conv, geometry=geometry)
    if not step.has_codes:
        return hybrid(step, kernel, x, w, bias, (1, 2, 3), is_asymmetric)
    return _on_codes(step, kernel, step.q(x_at), w, bias)


def _on_codes(step: Step, kernel: Callable[..., Any], x: QTensor, w: QTensor, bias: Any) -> Any:
    options: dict[str, Any] = {"activation": step.clamp}
    bias_type = "" if bias is None else step.node.operands[-1].type
    if bias_type not in ("", "int32", "int64"):
        raise ValueError(f"the bias of a layer of codes must be int32 or int64, got {bias_type}")
    asks_int32 = step.option("quantized_bias_type") == tflite.TensorType.INT32
    if x.dtype == np.int16 and w.dtype != np.int16 and (asks_int32 or bias_type == "int32"):
        options["wraps"] = True
    if bias is not None:
        # The runtime adds the bias to the sums, whatever scale the file gives it.
        unit = np.asarray(x.qparams.scale) * np.asarray(w.qparams.scale)
        unit, bias = np.maximum(unit, np.finfo(np.float32).tiny), bias.reshape(-1)
        if bias_type == "int64" and on_host(bias):
            bias, unit = _in_int32(bias.astype(np.int64), unit, options)
        bias = QTensor(bias.astype(np.int32), QParams(unit, 0, np.int32, axis=0))
    return kernel(x, w, bias, step.out.qparams, **options)


def _in_int32(bias: np.ndarray, unit: np.ndarray, options: dict[str, Any]) -> tuple[Any, Any]:
    """The highest bits of an int64 bias, and their scale. Any others become an option."""
    shifts = np.array([max((b ^ b >> 63).bit_length() - 31, 0) for b in bias.tolist()], np.int64)
    if not shifts.any():
        return bias, unit
    if (rest := bias - (bias >> shifts << shifts)).any():
        options["low_bias"] = tuple(rest.tolist())
    return bias >> shifts, np.ldexp(unit, shifts)
