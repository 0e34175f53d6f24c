"""QDQ models whose codes are narrow integers or small floats."""

import jax
import numpy as np
import pytest

import jqnn
from jqnn.interop import from_onnx
from tests.interop.exporting import Exported
from tests.interop.onnx_files import Net, in_runtime


def layer(path, dtype, **attributes):
    net, scale = Net(), np.float32([0.11, 0.23, 0.05])
    zero, zeros = np.zeros((), dtype), np.zeros(3, dtype)
    x = net.Reshape(net.input(["n", 7]), [-1, 7])
    x = net.DequantizeLinear(net.QuantizeLinear(x, 0.3, zero, **attributes), 0.3, zero)
    codes = net.rng.integers(-7, 8, (7, 3)).astype(dtype)
    return net.save(path, net.Mul(net.MatMul(x, net.DequantizeLinear(codes, scale, zeros)), 2.0))


@pytest.mark.parametrize("dtype", ["int4", "float8_e4m3fn"])
def test_the_weights_keep_their_type_through_a_file(dtype, rng, tmp_path):
    path, x = layer(tmp_path / "model.onnx", dtype), rng.normal(size=(5, 7)).astype("float32")
    jqnn.save(from_onnx(path), tmp_path / "model.safetensors")
    qmodel = jqnn.load(tmp_path / "model.safetensors")
    np.testing.assert_allclose(qmodel(x), in_runtime(path, x)[0], atol=1e-5)
    leaves = jax.tree.leaves(qmodel, lambda node: isinstance(node, jqnn.QTensor))
    assert [q.dtype for q in leaves if isinstance(q, jqnn.QTensor)] == [np.dtype(dtype)]
    if dtype == "int4":
        Exported(qmodel, tmp_path).assert_close(x)


def test_rounding_without_saturation_is_refused(tmp_path):
    with pytest.raises(ValueError, match="saturate=0 is not supported"):
        from_onnx(layer(tmp_path / "model.onnx", "float8_e5m2", saturate=0))


def test_exponent_scales_make_mx(tmp_path):
    net = Net(opset=24)
    codes = np.float32([[0.5, -6, 1.5]]).astype("float4_e2m1fn")
    scale = np.float32([[4, 0.25]]).astype("float8_e8m0fnu")
    w = net.DequantizeLinear(codes, scale, axis=1, block_size=2, output_dtype=1)
    qmodel = from_onnx(net.save(tmp_path / "model.onnx", net.Mul(net.input(["n", 3]), w)))
    assert qmodel(np.ones((1, 3), "float32")).tolist() == [[2, -24, 0.375]]
    assert qmodel.nbytes == 4


def test_a_scale_that_is_computed_may_be_negative(tmp_path):
    net = Net(opset=21)
    scale = net.Neg(net.ReduceMax(net.input(["n", 3]), keepdims=0))
    path = net.save(tmp_path / "model.onnx", net.DequantizeLinear(np.int8([[1, -2, 3]]), scale))
    assert from_onnx(path)(np.float32([[0, 2, 1]])).tolist() == [[-2, 4, -6]]
