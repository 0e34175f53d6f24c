"""Rare settings, types and inputs, at which ONNX Runtime has a behaviour of its own."""

import itertools

import jax
import ml_dtypes
import numpy as np
import pytest

import jqnn
from jqnn.interop import from_onnx
from tests.interop.onnx_files import Net, in_runtime


def assert_same(path, *feeds, atol=0):
    pairs = zip(jax.tree.leaves(from_onnx(path)(*feeds)), in_runtime(path, *feeds), strict=True)
    for index, (found, expected) in enumerate(pairs):
        assert found.shape == expected.shape, index
        np.testing.assert_allclose(found, expected, 0, atol, err_msg=str(index))


@pytest.mark.parametrize("name", ["int4", "uint4", "int2", "uint2"])
def test_a_zero_point_that_is_an_input_keeps_its_width(name, tmp_path):
    net, dtype = Net(opset=25), getattr(ml_dtypes, name)
    x, zero = net.input([2]), net.input([], dtype)
    codes = net.QuantizeLinear(x, 1.0, zero)
    moved = net.QuantizeLinear(x, 1.0, net.Identity(zero))
    path = net.save(tmp_path / "narrow.onnx", codes, net.DequantizeLinear(moved, 2.0, zero))
    found, reals = from_onnx(path)(np.float32([-100, 100]), np.zeros((), dtype))
    ends = [int(ml_dtypes.iinfo(dtype).min), int(ml_dtypes.iinfo(dtype).max)]
    assert found.tolist() == ends
    assert reals.tolist() == [2 * end for end in ends]


def test_a_cast_like_a_narrow_input_is_refused(tmp_path):
    net = Net()
    y = net.CastLike(net.input([2]), net.input([2], ml_dtypes.int4))
    with pytest.raises(ValueError, match="a cast to int4 is not supported"):
        from_onnx(net.save(tmp_path / "cast.onnx", y))


@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("width", [12, "w"])
def test_same_padding_under_strides_wider_than_the_window(mode, width, tmp_path):
    net, outputs = Net(), []
    x, codes = net.input(["n", 8, 8, width]), net.input(["n", 8, 8, width], "uint8")
    own = (0.05, np.uint8(7))
    for taps, stride in ((1, 4), (2, 6)):
        window = {"kernel_shape": [taps] * 2, "strides": [stride] * 2, "auto_pad": mode}
        w, w_codes = net.normal(8, 8, taps, taps), net.codes(8, 8, taps, taps, dtype="uint8")
        outputs += [
            net.Conv(x, w, **window),
            net.ConvTranspose(x, w, **window),
            net.AveragePool(x, **window),
            net.QLinearConv(codes, *own, w_codes, 0.002, np.uint8(128), *own, **window),
            net.ms_QLinearAveragePool(codes, *own, *own, **window),
        ]
    path = net.save(tmp_path / "strided.onnx", *outputs)
    for size in [12] if width == 12 else [11, 12]:
        feeds = net.normal(2, 8, 8, size), net.codes(2, 8, 8, size, dtype="uint8")
        assert_same(path, *feeds, atol=1e-5)


def test_a_dilated_pool_with_same_padding_is_refused(tmp_path):
    net = Net()
    y = net.MaxPool(net.input([2, 1, 9]), kernel_shape=[3], dilations=[2], auto_pad="SAME_UPPER")
    with pytest.raises(ValueError, match=r"dilations=\(2,\) with auto_pad='SAME_UPPER'"):
        from_onnx(net.save(tmp_path / "dilated.onnx", y))


def test_weights_with_negative_and_zero_scales(tmp_path):
    net = Net()
    x, scales = net.input(["n", 32]), net.normal(2, 6)
    scales[0, :2] = 0
    packed, codes = net.codes(6, 2, 8, dtype="uint8"), (net.codes(32, 6) >> 4)
    blocks = {"K": 32, "N": 6, "block_size": 16}
    weights = [
        net.DequantizeLinear(codes.astype(ml_dtypes.int4), scales, axis=0, block_size=16),
        net.DequantizeLinear(codes, scales[0], net.codes(6) >> 4, axis=1),
        net.DequantizeLinear(codes.astype(ml_dtypes.float8_e4m3fn), scales[0], axis=1),
    ]
    outputs = [
        net.ms_MatMulNBits(x, packed, scales.T.ravel(), **blocks),
        net.ms_MatMulNBits(x, packed, scales.T.ravel(), net.codes(6, dtype="uint8"), **blocks),
        *(net.Add(w, net.ReduceMax(x)) for w in weights),
        net.Relu(net.DequantizeLinear(net.QuantizeLinear(x, -0.01, np.int8(5)), -0.01, np.int8(5))),
    ]
    path = net.save(tmp_path / "signed.onnx", *outputs)
    assert_same(path, net.normal(3, 32), atol=1e-5)
    assert all(isinstance(each.weight, jqnn.QTensor) for each in from_onnx(path).layers.values())


def test_an_integer_layer_with_negative_and_zero_scales(tmp_path):
    net = Net()
    x, scales = net.input(["n", 4, 3, 3], "uint8"), np.float32([-0.002, 0, 0.003])
    w, bias = (net.codes(3, 4, 1, 1), scales, np.zeros(3, "int8")), np.int32([900, -700, 500])
    y = net.QLinearConv(x, 0.05, np.uint8(99), *w, 0.04, np.uint8(120), bias)
    assert_same(net.save(tmp_path / "conv.onnx", y), net.codes(4, 4, 3, 3, dtype="uint8"))


def _through_codes(net, ids):
    rows = net.Gather(net.normal(5, 4), ids)
    return net.DequantizeLinear(net.QuantizeLinear(rows, 0.01), 0.01)


LOOK_UPS = {
    "a table of codes": lambda net, ids: net.DequantizeLinear(net.Gather(net.codes(5), ids), 0.1),
    "before a quantizer": _through_codes,
    "elements": lambda net, ids: net.GatherElements(net.normal(3, 5), ids, axis=1),
    "ND": lambda net, ids: net.GatherND(net.normal(5, 4), net.Unsqueeze(ids, [2])),
    "a scatter": lambda net, ids: net.ScatterElements(
        net.normal(3, 5), ids, net.normal(3, 2), axis=1
    ),
}


@pytest.mark.parametrize(("kind", "index"), list(itertools.product(LOOK_UPS, (5, -6))))
def test_an_index_past_a_table_spoils_its_example_alone(kind, index, tmp_path):
    net, ids = Net(), np.array([[0, 4], [1, 2], [-5, -1]])
    path = net.save(tmp_path / "table.onnx", LOOK_UPS[kind](net, net.input([3, 2], "int64")))
    (expected,) = in_runtime(path, ids)
    ids[1, 1], expected[1] = index, np.nan
    np.testing.assert_array_equal(from_onnx(path)(ids), expected)


@pytest.mark.parametrize(
    "grow",
    [
        lambda net, x: net.Mul(x, x),
        lambda net, x: net.Add(x, 2**31 - 50_000),
        lambda net, x: net.Pow(x, 2),
        lambda net, x: net.ReduceProd(x, [1]),
        lambda net, x: net.Cast(net.Mul(net.Cast(x, to=1), 1e5), to=7),
        lambda net, x: net.Div(x, net.Sub(x, 70_000)),
    ],
)
def test_int64_that_int32_cannot_give_spoils_its_example(grow, tmp_path):
    net, x = Net(), np.array([[3, 4], [70_000, 70_000]])
    y = grow(net, net.input(["n", 2], "int64"))
    path = net.save(tmp_path / "wide.onnx", net.Cast(y, to=1), y)
    reals, integers = from_onnx(path)(x)
    np.testing.assert_array_equal(integers[:1], in_runtime(path, x[:1])[1])
    assert np.isfinite(reals[0]).all()
    assert np.isnan(reals[1]).all()
    assert np.all(integers[1] == -(2**31))


def test_int32_wraps_as_in_the_runtime(tmp_path):
    net = Net()
    x = net.input([2], "int32")
    outputs = net.Mul(x, np.int32(1_000_003)), net.Pow(net.Mod(x, np.int32(4)), np.int32(-1))
    assert_same(net.save(tmp_path / "hash.onnx", *outputs), np.int32([70_003, 5]))
