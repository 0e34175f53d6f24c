"""The float steps of an imported file round as they do in ONNX Runtime."""

import re

import jax
import numpy as np
import pytest

import jqnn
from jqnn.interop import from_onnx, to_onnx
from tests.compiled import lowered
from tests.interop.onnx_files import Net, cnn, in_runtime

PIXELS = np.arange(256, dtype="float32").reshape(2, 1, 128).repeat(3, 1)
MEAN, DEVIATION = np.float32([[0.485], [0.456], [0.406]]), np.float32([[0.229], [0.224], [0.225]])
STEPS = {
    "x / 255": lambda net, x: net.Div(x, 255.0),
    "x * (1 / 127.5) - 1": lambda net, x: net.Sub(net.Mul(x, 1 / 127.5), 1.0),
    "a division by 127.5 in two nodes": lambda net, x: net.Mul(x, net.Div(1.0, 127.5)),
    "two factors": lambda net, x: net.Mul(net.Mul(x, 0.1), 1 / 25.5),
    "two terms": lambda net, x: net.Add(net.Add(net.Div(x, 255.0), 0.3), -0.3),
    "by channel": lambda net, x: net.Div(net.Sub(net.Div(x, 255.0), MEAN), DEVIATION),
    "a folded constant": lambda net, x: net.Add(
        net.Div(x, 255.0), net.Div(net.Expand(PIXELS[0, 0], [3, 128]), 255.0)
    ),
    "after codes": lambda net, x: net.Sub(
        net.DequantizeLinear(net.Cast(x, to=2), 1 / 127.5, np.uint8(0)), 1.0
    ),
    "BatchNorm": lambda net, x: net.BatchNormalization(
        x, *(v.ravel() for v in (DEVIATION, MEAN, 255 * MEAN, 9999 * DEVIATION))
    ),
    "means": lambda net, x: net.Mean(
        net.ReduceMean(net.Mul(x, np.float32([[1], [2], [4]])), [1]),
        net.AveragePool(x, kernel_shape=[3], pads=[1, 1]),
        x,
    ),
    "activations": lambda net, x: net.Softsign(net.HardSwish(net.Div(x, 99.0))),
}


def assert_identical(found, expected):
    for a, b in zip(jax.tree.leaves(found), expected, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


@pytest.mark.sampled(quick=6)
@pytest.mark.parametrize("steps", STEPS)
def test_steps_before_a_quantizer(steps, tmp_path):
    floats, codes = Net(), Net()
    y = STEPS[steps](floats, floats.input(["n", 3, 128]))
    q = codes.QuantizeLinear(STEPS[steps](codes, codes.input(["n", 3, 128])), 2 / 255, np.int8(0))
    for path in (codes.save(tmp_path / "codes.onnx", q), floats.save(tmp_path / "floats.onnx", y)):
        assert_identical(from_onnx(path)(PIXELS), in_runtime(path, PIXELS))


@pytest.mark.parametrize("batch", ["n", 1])
def test_steps_stay_exact_when_saved_mapped_and_exported(batch, tmp_path):
    net = Net()
    x = net.input([batch, 3, 128])
    outputs = [STEPS[name](net, x) for name in ("x * (1 / 127.5) - 1", "by channel")]
    path = net.save(tmp_path / "steps.onnx", *outputs)
    jqnn.save(from_onnx(path), tmp_path / "steps.jqnn")
    model, example = jqnn.load(tmp_path / "steps.jqnn"), PIXELS[1:]
    expected = in_runtime(path, example)
    assert_identical(jax.jit(lambda x: model(x))(example), expected)
    assert_identical([y[0] for y in jax.vmap(model)(example[None])], expected)
    to_onnx(model, tmp_path / "again.onnx")
    assert_identical(in_runtime(tmp_path / "again.onnx", example), expected)


def test_the_gradient_passes_at_zero(tmp_path):
    net = Net()
    model = from_onnx(net.save(tmp_path / "scaled.onnx", net.Div(net.input(["n", 2]), 4.0)))
    assert jax.grad(lambda x: model(x).sum())(np.float32([[0, 1]])).tolist() == [[0.25, 0.25]]


@pytest.mark.sampled(thorough=2)
@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_float_file_quantizes_with_its_batch_norm_folded(dtype, is_wrapped, tmp_path):
    net = Net()
    x, w = net.input(["n", 4, 6, 6], dtype), net.normal(8, 4, 3, 3).astype(dtype)
    vectors = [(abs(net.normal(8)) + 0.5).astype(dtype) for _ in range(4)]
    y = net.HardSwish(net.BatchNormalization(net.Conv(x, w, name="conv"), *vectors))
    y = net.MatMul(net.Flatten(net.GlobalAveragePool(y)), net.normal(8, 3).astype(dtype))
    model, data = from_onnx(net.save(tmp_path / "cnn.onnx", y)), net.normal(32, 4, 6, 6, scale=1)
    data = data.astype(dtype)
    qmodel = jqnn.quantize_model((lambda x: model(x)) if is_wrapped else model, [data], "w8a8")
    layer = next(iter(qmodel.layers.values()))
    gain = vectors[0] / np.sqrt(vectors[3].astype("float32") + 1e-5)
    np.testing.assert_allclose(
        jqnn.dequantize(layer.weight), w.transpose(2, 3, 1, 0) * gain, atol=0.01
    )
    assert qmodel.summary().integer_share == 1
    assert jqnn.compare(model(data), qmodel(data)).sqnr_db > 35


def half(*values):
    return np.float16(values)


HALVES = {
    "BatchNorm": lambda net, x: net.BatchNormalization(
        x, half(1, 2), half(0, 1), np.float32([5, 9]), np.float32([9e4, 9e4])
    ),
    "a square": lambda net, x: net.Sqrt(net.ReduceMean(net.Pow(x, half(2)), [2])),
    "across a move": lambda net, x: net.Div(net.Reshape(net.Mul(x, x), [-1, 8]), half(999)),
    "a cast": lambda net, x: net.Cast(net.Mul(x, x), to=1),
    "two casts": lambda net, x: net.Cast(net.Cast(net.Div(net.Cast(x, to=1), 7.0), to=10), to=1),
    "a pool": lambda net, x: net.AveragePool(net.Mul(x, half(150)), kernel_shape=[4]),
    "a product": lambda net, x: net.Div(net.MatMul(x, np.full((4, 2), 99, "float16")), half(64)),
    "a norm": lambda net, x: net.LpNormalization(x),
    "a sum": lambda net, x: net.Div(net.CumSum(net.Mul(x, half(150)), 2), half(99)),
    "an activation": lambda net, x: net.Log(net.Exp(net.Div(x, half(20)))),
}


@pytest.mark.parametrize("steps", HALVES)
def test_float16_is_computed_in_float32(steps, tmp_path):
    net, x = Net(), np.arange(290, 306, dtype="float16").reshape(2, 2, 4)
    path = net.save(tmp_path / "half.onnx", HALVES[steps](net, net.input(["n", 2, 4], "float16")))
    expected = in_runtime(path, x)
    assert np.isfinite(expected).all()
    assert_identical(from_onnx(path)(x), expected)


def test_casts_and_quantizers_treat_nan_and_large_values_as_the_runtime_does(tmp_path):
    net = Net()
    x = net.input([2, 4])
    outputs = [net.Cast(x, to=kind) for kind in (2, 3, 4, 5, 6, 9)]
    outputs += [net.QuantizeLinear(x, 2.0, np.int8(3)), *net.DynamicQuantizeLinear(x, results=3)]
    path = net.save(tmp_path / "casts.onnx", *outputs)
    values = np.float32([[np.nan, -2.5, 300.7, 7e4], [1, -200, 0, 99]])
    assert_identical(from_onnx(path)(values), in_runtime(path, values))


def test_products_ask_an_accelerator_for_all_of_float32(tmp_path):
    qmodel, x = from_onnx(cnn(tmp_path / "cnn.onnx")), np.zeros((2, 3, 16, 16), np.float32)
    text = lowered("cuda", lambda qmodel, x: qmodel(x), qmodel, x)
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert products
    assert all(line.count("HIGHEST") == 2 for line in products)
