"""Each case as one operator in ONNX Runtime."""

import numpy as np
import onnxruntime
from onnx import helper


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
    return np.round(bias / (x.p.scale * w.p.scale)).astype(np.int32)


def _quantize(x, out):
    return operator("QuantizeLinear", [x, *out[:2]], out.zero_point.dtype, axis=out.axis or 0)


def _linear(x, w, bias, out):
    inputs = [x.codes, *x.p[:2], w.codes, *w.p[:2], _bias_codes(x, w, bias), *out[:2]]
    return operator("QGemm", inputs, out.zero_point.dtype, "com.microsoft")


def _conv(x, w, bias, out, strides=1, padding=0, groups=1):
    rank = x.codes.ndim - 2
    kernel = w.codes.transpose(-1, -2, *range(rank))
    inputs = [_first(x).codes, *x.p[:2], kernel, *w.p[:2], *out[:2], _bias_codes(x, w, bias)]
    geometry = {"strides": [strides] * rank, "pads": [padding] * 2 * rank, "group": groups}
    return np.moveaxis(operator("QLinearConv", inputs, out.zero_point.dtype, **geometry), 1, -1)


def _add(a, b, out):
    return _contrib("QLinearAdd", [a, b], out)


def _leaky_relu(q, out, negative_slope):
    return _contrib("QLinearLeakyRelu", [q], out, alpha=negative_slope)


def _avg_pool(q, out, window, strides, padding, count_include_pad):
    rank = q.codes.ndim - 2
    geometry = {"kernel_shape": [window] * rank, "strides": [strides] * rank}
    geometry |= {"pads": [padding] * 2 * rank, "count_include_pad": int(count_include_pad)}
    return _contrib("QLinearAveragePool", [q], out, channels_last=1, **geometry)


def _mean(q, out, axis, keepdims):
    return _contrib("QLinearGlobalAveragePool", [q], out, channels_last=1)
