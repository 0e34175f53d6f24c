"""ONNX Runtime's own operators, for which ONNX ships no cases."""

import numpy as np
import pytest

from jqnn.interop import from_onnx
from tests.interop.onnx_files import Net, in_runtime

pytestmark = pytest.mark.thorough


def assert_like_runtime(net, outputs, feeds, folder, **tolerance):
    path = net.save(folder / "ops.onnx", *outputs)
    pairs = zip(outputs, from_onnx(path)(*feeds), in_runtime(path, *feeds), strict=True)
    for name, found, expected in pairs:
        assert found.shape == expected.shape, name
        assert len(np.unique(expected)) > 1, name
        np.testing.assert_allclose(found, expected, err_msg=name, **tolerance)


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_the_runtimes_operators_on_codes(dtype, tmp_path):
    net = Net()
    x, rows = net.input(["n", 8, 9, 9], dtype), net.input(["n", 16], dtype)
    zero = np.dtype(dtype).type
    own, other, out = (0.05, zero(7)), (0.03, zero(90)), (0.1, zero(100))
    vector, matrix = net.codes(8, 1, 1, dtype=dtype), net.codes(6, 16)
    scales, bias = np.abs(net.normal(6, scale=0.002)), net.rng.integers(-999, 999, 6, "int32")
    weights = (matrix, scales, np.zeros(6, "int8"))
    outputs = [
        net.ms_QLinearAdd(x, *own, vector, *other, *out),
        net.ms_QLinearAdd(vector, *other, x, *own, *out),
        net.ms_QLinearMul(x, *own, vector, *other, *out),
        net.ms_QLinearLeakyRelu(x, *own, *out, alpha=0.2),
        net.ms_QLinearSigmoid(x, *own, 1 / 256, zero(0)),
        net.ms_QLinearGlobalAveragePool(x, *own, *out),
        net.ms_QLinearGlobalAveragePool(x, *own, *out, channels_last=1),
        net.ms_QLinearAveragePool(x, *own, *out, kernel_shape=[3, 3], pads=[1] * 4),
        net.ms_QLinearAveragePool(x, *own, *out, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
        net.ms_QLinearConcat(*out, x, *own, x, *other, axis=1),
        net.ms_QLinearWhere(net.codes(9, 9) > 0, x, *own, x, *other, *out),
        net.ms_QGemm(rows, *own, *weights, bias, *out, transB=1),
        net.QLinearMatMul(x, *own, net.Transpose(x, perm=[0, 1, 3, 2]), *own, 4.0, zero(3)),
        net.QLinearConv(x, *own, net.codes(6, 4, 3, 3), *weights[1:], *out, bias, group=2),
        net.ConvInteger(x, net.codes(6, 8, 2, 2, dtype=dtype), zero(7), zero(3), pads=[1] * 4),
    ]
    feeds = net.codes(3, 8, 9, 9, dtype=dtype), net.codes(3, 16, dtype=dtype)
    assert_like_runtime(net, outputs, feeds, tmp_path, rtol=0)


def test_the_runtimes_softmax_drops_the_fraction_of_its_output_scales_inverse(tmp_path):
    net = Net()
    x, parameters = net.input(["n", 3, 4], "uint8"), (0.02, np.uint8(9), 1 / 200.9, np.uint8(0))
    outputs = [net.ms_QLinearSoftmax(x, *parameters, axis=1, opset=opset) for opset in (11, 13)]
    assert_like_runtime(net, outputs, [net.codes(5, 3, 4, dtype="uint8")], tmp_path, rtol=0)


def test_the_runtimes_transformer_operators(tmp_path):
    net = Net()
    x, ids = net.input(["n", 6, 32]), net.input(["n", 6], "int32")
    mask, lengths = net.input(["n", 6], "int32"), net.input(["n"], "int32")
    gain, shift, w, bias = net.normal(32), net.normal(32), net.normal(32, 96), net.normal(96)
    codes, scale, zero = net.DynamicQuantizeLinear(x, results=3)
    weights, columns = net.codes(32, 96, dtype="uint8"), np.abs(net.normal(96, scale=0.01))
    blocks = net.codes(5, 2, 8, dtype="uint8"), np.abs(net.normal(10)) + 0.01
    tables = net.normal(9, 32), net.normal(8, 32), net.normal(2, 32)
    outputs = [
        *(op(x) for op in (net.ms_Gelu, net.ms_QuickGelu)),
        *(op(x, shift) for op in (net.ms_BiasGelu, net.ms_FastGelu)),
        net.SimplifiedLayerNormalization(x, gain),
        *net.ms_SkipLayerNormalization(x, x, gain, shift, gain, results=4)[::3],
        *net.ms_SkipSimplifiedLayerNormalization(x, x, gain, results=4)[::3],
        *net.ms_EmbedLayerNormalization(ids, mask, *tables, gain, shift, mask, results=2),
        net.ms_Attention(x, w, bias, mask, num_heads=4),
        net.ms_Attention(x, w, bias, lengths, num_heads=2, unidirectional=1),
        net.ms_QAttention(
            codes, weights, bias, scale, 0.002, mask, zero, np.uint8(128), num_heads=4
        ),
        net.ms_FusedMatMul(x, x, transB=1, alpha=0.5),
        net.ms_DynamicQuantizeMatMul(x, weights, columns, weights[0], bias),
        net.ms_MatMulIntegerToFloat(codes, weights, scale, 0.01, zero, np.uint8(100)),
        net.ms_MatMulNBits(x, *blocks, K=32, N=5, block_size=16, bits=4),
        net.ms_MatMulNBits(x, *blocks, net.codes(5, dtype="uint8"), K=32, N=5, block_size=16),
    ]
    kept = np.int32([6, 4])
    feeds = net.normal(2, 6, 32, scale=1), net.rng.integers(0, 9, (2, 6), "int32")
    feeds += (np.arange(6) < kept[:, None]).astype("int32"), kept
    assert_like_runtime(net, outputs, feeds, tmp_path, rtol=1e-4, atol=1e-4)
