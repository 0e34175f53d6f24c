"""The cases that ONNX ships with its specification, for every type that jqnn has."""

import warnings

import jax
import numpy as np
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.case import node

import jqnn
from jqnn import QParams, QTensor, ops


def qparams(scale, zero_point, dtype, axis=1, block_size=None):
    zero_point = np.asarray(0 if zero_point is None else zero_point).astype(int)
    zero_point = zero_point.reshape(()) if zero_point.size == 1 else zero_point
    scale = scale.reshape(()) if scale.size == 1 and not block_size else scale
    return QParams(scale, zero_point, dtype, axis=axis, block_size=block_size)


def tensor(codes, scale=np.float32(1), zero_point=None, **granularity):  # noqa: B008
    return QTensor(codes, qparams(scale, zero_point, codes.dtype, **granularity))


def quantize_linear(expected, x, scale, zero_point=None, output_dtype=None, **granularity):
    return [jqnn.quantize(x, qparams(scale, zero_point, expected.dtype, **granularity)).values]


def dequantize_linear(expected, *inputs, **granularity):
    return [jqnn.dequantize(tensor(*inputs, **granularity), expected.dtype)]


def dynamic_quantize_linear(expected, x):
    q = jqnn.quantize(x, jqnn.choose_qparams(x, "uint8"))
    return [q.values, q.qparams.scale, q.qparams.zero_point]


def qlinear_conv(expected, *inputs):
    x, w, out = (
        tensor(*inputs[:3]),
        tensor(*inputs[3:6], axis=0),
        qparams(*inputs[6:], expected.dtype),
    )
    return [ops.conv(x, w, channels_first=True, out_qparams=out).values]


def qlinear_matmul(expected, *inputs):
    a, b, out = tensor(*inputs[:3]), tensor(*inputs[3:6]), qparams(*inputs[6:], expected.dtype)
    return [ops.einsum("...ij,...jk", a, b, out_qparams=out).values]


def conv_integer(expected, x, w, x_zero, w_zero=None, pads=(0,) * 4):
    x, w = tensor(x, zero_point=x_zero), tensor(w, zero_point=w_zero, axis=0)
    return [ops.conv(x, w, padding=list(zip(pads[:2], pads[2:], strict=True)), channels_first=True)]


def matmul_integer(expected, a, b, a_zero, b_zero):
    return [ops.linear(tensor(a, zero_point=a_zero), tensor(b, zero_point=b_zero))]


def top_k(expected, x, k, axis=-1, largest=1, sorted=1):
    return ops.top_k(x, k, axis=axis, largest=largest)


OPS = {
    "QuantizeLinear": quantize_linear,
    "DequantizeLinear": dequantize_linear,
    "DynamicQuantizeLinear": dynamic_quantize_linear,
    "QLinearConv": qlinear_conv,
    "QLinearMatMul": qlinear_matmul,
    "ConvInteger": conv_integer,
    "MatMulInteger": matmul_integer,
    "TopK": top_k,
}


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        every = node.collect_testcases(None)
    return [case for case in every if case.model and len(case.model.graph.node) == 1]


@pytest.mark.thorough
def test_every_case(cases, subtests):
    ran = set()
    for case in cases:
        (call,) = case.model.graph.node
        if call.op_type not in OPS:
            continue
        inputs, outputs = (
            [numpy_helper.to_array(x) if hasattr(x, "data_type") else np.asarray(x) for x in side]
            for side in case.data_sets[0]
        )
        if any(x.dtype.name.startswith("float6") for x in inputs + outputs):
            continue
        attributes = {each.name: helper.get_attribute_value(each) for each in call.attribute}
        with subtests.test(case.name):
            found = jax.device_get(OPS[call.op_type](outputs[0], *inputs, **attributes))
            for a, b in zip(found, outputs, strict=True):
                np.testing.assert_array_equal(np.float64(a), b.astype(np.float64), strict=True)
        ran.add(call.op_type)
    assert ran == set(OPS)
