import jax
import numpy as np
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from PIL import Image

import jqnn
from jqnn.interop import from_onnx, verify
from jqnn.interop.onnx_in.runtime import observe
from jqnn.model.qmodel import parts
from tests.interop.onnx_files import Net, cnn, encoder, in_runtime, quantized_by_runtime

PICTURES = np.random.default_rng(1).normal(size=(32, 3, 16, 16)).astype("float32")


def tokens(batch, length):
    ids = np.random.default_rng(length).integers(0, 50, (batch, length))
    return ids, (np.arange(length) < length - np.arange(batch)[:, None]).astype("int64")


@pytest.fixture(scope="module")
def float_file(tmp_path_factory):
    return cnn(tmp_path_factory.mktemp("onnx") / "cnn.onnx")


@pytest.mark.sampled(thorough=2)
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("form", "codes", "per_channel"),
    [
        (QuantFormat.QDQ, QuantType.QUInt8, True),
        (QuantFormat.QOperator, QuantType.QUInt8, False),
        pytest.param(QuantFormat.QOperator, QuantType.QInt8, True, marks=pytest.mark.thorough),
    ],
)
def test_a_quantized_cnn_gives_the_runtimes_integers(
    float_file, tmp_path, form, codes, per_channel
):
    options = {"quant_format": form, "activation_type": codes, "per_channel": per_channel}
    path = quantized_by_runtime(float_file, tmp_path / "q.onnx", [PICTURES], **options)
    qmodel, (expected,) = from_onnx(path), in_runtime(path, PICTURES)
    np.testing.assert_array_equal(qmodel(PICTURES), expected)
    assert len(np.unique(expected)) > 30

    summary = qmodel.summary()
    assert (summary.integer_share, summary.float_ops) == (1, ())
    assert [name.removesuffix("_quant") for name in qmodel.layers] == ["stem", "dw", "fc"]
    assert [node.op for node in parts(qmodel)[0].graph.nodes].count("transpose") == 1
    jqnn.save(qmodel, tmp_path / "q.jqnn")
    stacked = jax.vmap(jqnn.load(tmp_path / "q.jqnn"))(PICTURES.reshape(4, 8, 3, 16, 16))
    np.testing.assert_array_equal(stacked.reshape(32, 5), expected)


def test_int8_in_qdq_form_rounds_as_the_uint8_that_the_runtime_makes_of_it(tmp_path):
    net, outputs, feeds = Net(), [], []
    every_a, every_b = np.meshgrid(*[np.arange(-128, 128, dtype="float32")] * 2)

    def rounded(x, scale, zero):
        parameters = float(scale), np.int8(zero)
        return net.DequantizeLinear(net.QuantizeLinear(x, *parameters), *parameters)

    for index, scale in enumerate((0.1, 0.3, 0.7, 1.1)):
        for op, gain in ((net.Add, 6), (net.Mul, 40 * scale)):
            left, right = net.input(["n", 256]), net.input(["n", 256])
            y = op(rounded(left, scale, -index), rounded(right, 2 * scale, 1))
            outputs.append(rounded(y, scale * gain, 3 + index))
            feeds += [every_a * np.float32(scale), every_b * np.float32(2 * scale)]
    path = net.save(tmp_path / "pairs.onnx", *outputs)
    kernels = [seen.kernel for seen in observe(path, feeds).values()]
    assert kernels.count("QLinearAdd") == kernels.count("QLinearMul") == 4
    for found, expected in zip(from_onnx(path)(*feeds), in_runtime(path, *feeds), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.thorough
def test_a_float_model_is_quantized_like_any_other(float_file):
    model = from_onnx(float_file)
    (expected,) = in_runtime(float_file, PICTURES)
    np.testing.assert_allclose(model(PICTURES), expected, atol=1e-5)
    recipe = jqnn.Recipe.from_dict({"rules": [{"match": "fc", "weights": {"bits": 6}}]})
    qmodel = jqnn.quantize_model(model, [PICTURES], recipe)
    assert list(qmodel.layers) == ["stem", "dw", "fc"]
    assert [layer.weight_bits for layer in qmodel.summary().layers] == [None, None, 6]
    assert "max_pool" in {node.op for node in parts(qmodel)[0].graph.nodes if not node.why_float}
    assert jqnn.compare(expected[:3], qmodel(PICTURES[:3])).sqnr_db > 25
    assert {layer.name for layer in jqnn.report(model, qmodel, [PICTURES]).layers} == {
        *qmodel.layers
    }
    with pytest.raises(ValueError, match="already quantized: its layer 'stem'"):
        jqnn.quantize_model(qmodel, [PICTURES], "w8a8")


@pytest.mark.thorough
def test_a_float_model_trains(float_file):
    qat = jqnn.prepare_qat(from_onnx(float_file), [PICTURES])
    assert list(qat.convert(qat.params, qat.state).layers) == ["stem", "dw", "fc"]


@pytest.mark.thorough
def test_a_file_for_one_example_takes_a_batch(tmp_path):
    net = Net()
    codes, scale, zero = net.DynamicQuantizeLinear(net.input([1, 3, 16, 16]), results=3)
    w, window = net.codes(4, 3, 4, 4, dtype="uint8"), {"strides": [4, 4], "pads": [1] * 4}
    x = net.Mul(net.Cast(net.ConvInteger(codes, w, zero, np.uint8(120), **window), to=1), scale)
    x = net.Concat(
        net.normal(1, 1, 4), net.Transpose(net.Reshape(x, [1, 4, 16]), perm=[0, 2, 1]), axis=1
    )
    codes, scale, zero = net.DynamicQuantizeLinear(net.Reshape(x, [17, 4]), results=3)
    y = net.Mul(net.Cast(net.MatMulInteger(codes, net.codes(4, 3), zero), to=1), scale)
    path = net.save(tmp_path / "one.onnx", net.Reshape(y, [1, -1]))
    expected = np.concatenate([in_runtime(path, x[None])[0] for x in PICTURES[:3]])
    np.testing.assert_allclose(from_onnx(path)(PICTURES[:3]), expected, rtol=1e-5)
    jqnn.interop.to_onnx(from_onnx(path), back := tmp_path / "back.onnx")
    np.testing.assert_allclose(*in_runtime(back, PICTURES[:3]), expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("shape", "step", "message"),
    [
        (["n", 2, 3], lambda net, x: net.Reshape(x, [1, 6]), "'n' open, but .* were 1"),
        (["n", "t", 3], lambda net, x: net.Reshape(x, [0, 6]), "'t' open, but .* were 2"),
        (["n", 2, 3], lambda net, x: net.Concat(x, net.normal(1, 1, 3), axis=1), "one by one"),
    ],
)
def test_a_size_that_is_only_called_open(tmp_path, shape, step, message):
    net, x = Net(), PICTURES[:4, :2, 0, :3]
    path = net.save(tmp_path / "fixed.onnx", step(net, net.input(shape)))
    with pytest.warns(UserWarning, match=message):
        model = from_onnx(path)
    np.testing.assert_array_equal(model(x), [in_runtime(path, one[None])[0][0] for one in x])


def test_open_sizes_pass_through_floats_and_get_the_bounds_that_they_need(tmp_path):
    net = Net()
    x = net.input([1, "t"])
    length = net.Cast(net.Slice(net.Shape(x), [1], [2]), to=1)
    half, third = net.Floor(net.Mul(length, 0.5)), net.Ceil(net.Div(length, 3.0))
    third = net.Clip(net.Cast(third, to=7), 0)
    outputs = [net.Slice(x, [0], net.Cast(end, to=7), [1]) for end in (half, third)]
    outputs += [net.Add(x, net.Range(0.0, net.Squeeze(length, [0]), 1.0))]
    outputs += [net.TopK(x, [3], results=2)[0], net.Pad(x, [0, 4, 0, 2], mode="reflect")]
    model = from_onnx(path := net.save(tmp_path / "sizes.onnx", *outputs))
    rows = PICTURES[:2, 0, 0, :7]
    for found, *each in zip(model(rows), *(in_runtime(path, r[None]) for r in rows), strict=True):
        np.testing.assert_allclose(found, np.concatenate(each), rtol=1e-6)
    with pytest.raises(ValueError, match="the model needs t >"):
        model(rows[:, :2])


def test_an_index_past_a_float_table_gives_nan(tmp_path):
    net = Net()
    y = net.Gather(np.float32([5, 6]), net.input(["n"], "int64"))
    found = from_onnx(net.save(tmp_path / "table.onnx", y))(np.array([-1, 0, 2]))
    np.testing.assert_array_equal(found, [6, 5, np.nan])


def test_a_constant_of_codes_follows_a_transposed_tensor(tmp_path):
    net, grid = Net(), (0.1, np.uint8(9))
    x = net.Transpose(net.input(["n", 3, 4], "uint8"), perm=[0, 2, 1])
    y = net.ms_QLinearAdd(x, *grid, net.codes(1, 4, 3, dtype="uint8"), *grid, 0.3, np.uint8(0))
    path, codes = net.save(tmp_path / "add.onnx", y), net.codes(2, 3, 4, dtype="uint8")
    np.testing.assert_array_equal(from_onnx(path)(codes), *in_runtime(path, codes))


def test_a_file_whose_result_is_one_number_keeps_its_batch_and_says_so(tmp_path):
    net = Net()
    path = net.save(tmp_path / "sum.onnx", net.ReduceSum(net.input([1, 3]), keepdims=0))
    with pytest.warns(UserWarning, match="only batches of 1"):
        assert from_onnx(path)(np.ones((1, 3))) == 3


@pytest.mark.thorough
def test_shape_arithmetic_follows_open_sizes(tmp_path):
    model = from_onnx(path := encoder(tmp_path / "encoder.onnx"))
    jqnn.save(model, tmp_path / "encoder.jqnn")
    for run, sizes in ((model, (1, 1)), (jqnn.load(tmp_path / "encoder.jqnn"), (3, 24))):
        np.testing.assert_allclose(
            run(*tokens(*sizes)), *in_runtime(path, *tokens(*sizes)), atol=1e-5
        )
    with pytest.raises(ValueError, match="length <= 24"):
        model(*tokens(1, 25))


@pytest.mark.thorough
def test_quantizing_keeps_the_files_open_sizes(tmp_path):
    model = from_onnx(encoder(tmp_path / "encoder.onnx"))
    qmodel = jqnn.quantize_model(model, [tokens(8, 12)], "w8a8")
    assert jqnn.compare(model(*tokens(2, 20)), qmodel(*tokens(2, 20))).sqnr_db > 30


@pytest.mark.thorough
def test_dynamic_quantization(tmp_path):
    quantization.quantize_dynamic(encoder(tmp_path / "float.onnx"), path := tmp_path / "q.onnx")
    qmodel = from_onnx(path)
    assert [layer.weight.dtype for layer in qmodel.layers.values()] == [np.int8] * 3
    np.testing.assert_allclose(qmodel(*tokens(2, 9)), *in_runtime(path, *tokens(2, 9)), atol=1e-5)


@pytest.mark.thorough
def test_open_picture_sizes(tmp_path):
    net = Net()
    x = net.Conv(
        net.input(["n", 3, "h", "w"]), net.normal(4, 3, 3, 3), strides=[2, 2], pads=[1] * 4
    )
    y = net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1)
    sizes = net.Concat(net.Slice(net.Shape(y), [0], [2]), net.Slice(net.Shape(x), [2], [4]), axis=0)
    y = net.Add(x, net.Resize(y, None, None, sizes, mode="linear"))
    y = net.Resize(y, None, np.float32([1, 1, 2, 2]), coordinate_transformation_mode="asymmetric")
    y = net.ConvTranspose(y, net.normal(4, 1, 3, 3), strides=[2, 2], group=2, output_padding=[1, 0])
    model = from_onnx(path := net.save(tmp_path / "open.onnx", y, net.GlobalAveragePool(y)))
    for x in (PICTURES[:2, :, :13, :10], PICTURES[:1]):
        for found, expected in zip(model(x), in_runtime(path, x), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.thorough
def test_same_padding_on_open_sizes_comes_back_from_an_export(tmp_path):
    w = np.random.default_rng(0).normal(size=(4, 3, 3, 3)).astype("float32")
    qmodel = jqnn.quantize_model(
        lambda x: jax.lax.conv(x, w, (2, 2), "SAME"), [PICTURES], "w8a8", shapes="n, 3, h, w"
    )
    jqnn.interop.to_onnx(qmodel, tmp_path / "same.onnx")
    x = PICTURES[:2, :, :9, :12]
    np.testing.assert_allclose(from_onnx(tmp_path / "same.onnx")(x), qmodel(x), atol=1e-5)


def test_shapes_fixes_or_names_sizes(float_file):
    assert "float32[5, 3, 16, 16]" in repr(from_onnx(float_file, shapes="5, ..."))
    with pytest.raises(ValueError, match=r"shapes='b, 3' does not fit the input 'x0'"):
        from_onnx(float_file, shapes="b, 3")


def test_outputs_picks_tensors_and_drops_what_they_do_not_need(tmp_path):
    net = Net()
    y = net.Neg(net.input(["n", 2]), name="early")
    path = net.save(tmp_path / "cut.onnx", net.NonZero(y))
    assert from_onnx(path, outputs=[y])(np.ones((1, 2)))[0].tolist() == [[-1, -1]]
    with pytest.raises(ValueError, match="Did you mean 'early:0'"):
        from_onnx(path, outputs=["early"])


@pytest.mark.sampled(thorough=1)
@pytest.mark.thorough
@pytest.mark.parametrize(
    "name", ["onnxzoo_mnist-12-int8.onnx", "st_mobilenet_v2_224_per_tensor.onnx"]
)
def test_real_files(shared_data, name):
    if "mnist" in name:
        x = np.load(shared_data / "mnist_test.npz")["x"][:20, None].astype("float32")
    else:
        x = np.asarray(Image.open(shared_data / "imagenet" / "0001.jpg"))[None]
    result = verify(shared_data / "models" / name, x)
    assert len(result.layers) > 5
    if "mnist" in name:
        assert result.first_difference is None
    else:  # the runtime runs some of its layers in float
        first = result.layers[result.first_difference] if result.first_difference else None
        assert first is None or (first.max_abs_diff == 1 and first.match_ratio > 0.999)
        assert sum(each.match_ratio == 1 for each in result.layers.values()) > 5
