"""Each case as one operator in ONNX Runtime."""

import numpy as np
import onnxruntime
from onnx import helper

from tests.oracles.cases import Q


def run(case):
    return globals()[f"_{case.op}"](*case.inputs, case.out, **case.options)


def operator(op, inputs, dtype, domain="", **attributes):
    feeds = {f"in{i}": np.asarray(x, order="C") for i, x in enumerate(inputs)}

    def info(name, dtype):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)

    node = helper.make_node(op, list(feeds), ["y"], domain=domain, **attributes)
    graph = helper.make_graph(
        [node], op, [info(n, x.dtype) for n, x in feeds.items()], [info("y", dtype)]
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0]


def _contrib(op, tensors, out, **attributes):
    inputs = [array for q in tensors for array in (q.codes, *q.p[:2])]
    return operator(op, [*inputs, *out[:2]], out.zero_point.dtype, "com.microsoft", **attributes)


def _first(q):
    return q._replace(codes=np.moveaxis(q.codes, -1, 1))


def _bias_codes(x, w, bias):
    steps = np.zeros(w.codes.shape[-1]) if bias is None else bias / (x.p.scale * w.p.scale)
    return np.round(steps).astype(np.int32)


def _after(y, out, activation):
    """Its optimizer folds a ReLU into the range of the codes."""
    return np.maximum(y, out.zero_point) if activation else y


def _quantize(x, out):
    return operator("QuantizeLinear", [x, *out[:2]], out.zero_point.dtype, axis=out.axis or 0)


def _reals(q):
    return operator("DequantizeLinear", [q.codes, *q.p[:2]], np.dtype("float32"))


def _requantize(q, out):
    return _quantize(_reals(q), out)


def _in_floats(op, **attributes):
    """An op that it has no integer kernel for."""

    def between_conversions(*inputs, **options):
        *tensors, out = inputs
        reals = [_reals(x) if isinstance(x, Q) else x for x in tensors]
        return _quantize(operator(op, reals, np.dtype("float32"), **attributes, **options), out)

    return between_conversions


_relu, _elu, _gelu, _tanh = map(_in_floats, ("Relu", "Elu", "Gelu", "Tanh"))
_hardswish, _subtract, _layer_norm = map(_in_floats, ("HardSwish", "Sub", "LayerNormalization"))


def _linear(x, w, bias, out, activation=None):
    inputs = [x.codes, *x.p[:2], w.codes, *w.p[:2], _bias_codes(x, w, bias), *out[:2]]
    return _after(operator("QGemm", inputs, out.zero_point.dtype, "com.microsoft"), out, activation)


def _conv(x, w, bias, out, strides=1, padding=0, groups=1, activation=None):
    rank = x.codes.ndim - 2
    kernel = w.codes.transpose(-1, -2, *range(rank))
    inputs = [_first(x).codes, *x.p[:2], kernel, *w.p[:2], *out[:2], _bias_codes(x, w, bias)]
    geometry = {"strides": [strides] * rank, "pads": [padding] * 2 * rank, "group": groups}
    y = operator("QLinearConv", inputs, out.zero_point.dtype, **geometry)
    return _after(np.moveaxis(y, 1, -1), out, activation)


def _add(a, b, out, activation=None):
    return _after(_contrib("QLinearAdd", [a, b], out), out, activation)


def _multiply(a, b, out):
    return _contrib("QLinearMul", [a, b], out)


def _concatenate(parts, out, axis):
    inputs = [*out[:2], *(array for q in parts for array in (q.codes, *q.p[:2]))]
    return operator("QLinearConcat", inputs, out.zero_point.dtype, "com.microsoft", axis=axis)


def _leaky_relu(q, out, negative_slope):
    return _contrib("QLinearLeakyRelu", [q], out, alpha=negative_slope)


def _sigmoid(q, out):
    return _contrib("QLinearSigmoid", [q], out)


def _softmax(q, out):
    return _contrib("QLinearSoftmax", [q], out, axis=-1, opset=13)


def _avg_pool(q, out, window, strides, padding, count_include_pad):
    rank = q.codes.ndim - 2
    geometry = {"kernel_shape": [window] * rank, "strides": [strides] * rank}
    geometry |= {"pads": [padding] * 2 * rank, "count_include_pad": int(count_include_pad)}
    return _contrib("QLinearAveragePool", [q], out, channels_last=1, **geometry)


def _global_avg_pool(q, out, keepdims, axis=None):
    return _contrib("QLinearGlobalAveragePool", [q], out, channels_last=1)


_mean = _global_avg_pool


def _resize(q, out, size, method):
    x = _reals(_first(q))
    inputs = [x, np.float32([]), np.float32([]), np.int64([*x.shape[:2], size, size])]
    return _quantize(np.moveaxis(operator("Resize", inputs, x.dtype, mode=method), 1, -1), out)
