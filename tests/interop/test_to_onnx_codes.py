"""The integer ops that imported models hold, exported and run in ONNX Runtime."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jqnn
from jqnn import QParams, QTensor, dequantize, quantize
from jqnn.graph.calls import call
from jqnn.interop.building import build
from jqnn.interop.integer import IntegerOps
from jqnn.kernels.pool import Pooling
from jqnn.ops.functions import FUNCTIONS
from jqnn.ops.products.convolution import Geometry
from tests.interop.exporting import Exported
from tests.models import normal, weight

OPS = IntegerOps("onnx")
SOURCE, OTHER, OUT = QParams(0.031, -7), QParams(0.043, 99, "uint8"), QParams(0.053, 11)
SAME = Geometry((1, 1), ((1, 1), (1, 1)), (1, 1), (1, 1), 1)
CODES = np.random.default_rng(0).integers(-128, 128, (3, 6, 5, 8), np.int8)


def exported(function, folder, x=CODES, **options):
    """`function` takes the codes as a `QTensor`, and the codes of its results are returned."""

    def model(codes):
        return [getattr(y, "values", y) for y in function(QTensor(codes, SOURCE))]

    return Exported(build(model, (x,), ("b, ...",), metadata={}, **options), folder)


def weights(*shape, dtype="int8", **options):
    reals = weight(0, *shape)
    return quantize(reals, jqnn.choose_qparams(reals, dtype, **options))


def listed(model):
    return sorted(step.op for step in model.result.float_ops)


@pytest.mark.thorough
def test_ops_with_integer_kernels_give_identical_codes_and_are_not_listed(tmp_path):
    ceiling = Pooling((1, 3, 3, 1), (1, 2, 2, 1), ((0, 0), (1, 2), (1, 1), (0, 0)), (1,) * 4)

    def model(q):
        other, scaled = OPS.requantize(q, OTHER), OPS.requantize(q, OUT)
        means = OPS.mean(q, (1, 2), True, OUT)
        return [
            *(other, OPS.requantize(other, OUT), OPS.combine("mul", q, means, OUT)),
            *(OPS.elementwise(q, f, OUT) for f in ("relu6", "sigmoid", 0.2, (-1.0, 0.5))),
            OPS.combine("add", other, other[:, ::-1], OTHER, activation="relu"),
            call("q.fused", q, OUT, body=lambda x: [x * x], dtypes=("float32",), numerics="onnx"),
            OPS.concatenate([q, scaled], 1, QParams(0.07)),
            *(OPS.mean(q, axes, False, OUT) for axes in [(3,), (0, 1, 2, 3)]),
            IntegerOps("onnx-qdq").avg_pool(q, ceiling, True, OUT, overhang=(0, 1, 0, 0)),
            OPS.adaptive_avg_pool(q, (1, 1), OUT),
            OPS.matmul(q, other.transpose(0, 1, 3, 2), QParams(1.3)),
        ]

    result = exported(model, tmp_path)
    result.assert_identical(CODES)
    assert listed(result) == []
    assert not {"QuantizeLinear", "DequantizeLinear"} & result.kernels.keys()


def test_every_pair_of_codes_adds_as_in_jqnn(rng, tmp_path):
    grids = [QParams(rng.uniform(0.02, 0.08), rng.integers(-128, 60)) for _ in range(12)]
    pairs = np.mgrid[-128:128, -128:128].astype(np.int8)

    def model(pairs):
        return [
            IntegerOps("onnx-qdq")
            .combine("add", QTensor(pairs[0], a), QTensor(pairs[1], b), out)
            .values
            for a, b, out in zip(grids, grids[1:], grids[2:], strict=False)
        ]

    result = Exported(build(model, (pairs,), metadata={}), tmp_path)
    result.assert_identical(pairs)
    assert not result.warnings


@pytest.mark.thorough
def test_ops_without_one_are_listed(tmp_path):
    names = [name for name in FUNCTIONS if "relu" not in name and name != "sigmoid"]

    def model(q):
        return [
            *(OPS.elementwise(q, f, OUT) for f in (*names, ("elu", 0.5), jnp.sin)),
            call("q.reduce_sum", q, OUT, axes=(1,), numerics="onnx"),
            OPS.combine("sub", q, q[:, ::-1], OUT),
            OPS.combine("add", q, q, OUT, activation="tanh"),
            OPS.requantize(q, QParams(0.0007, 5, "int16", bits=12)),
        ]

    result = exported(model, tmp_path)
    result.assert_identical(CODES)
    result = Exported(result.qmodel, tmp_path, exact=False)  # which has no tables
    result.assert_identical(CODES)
    others = ["add", "reduce_sum", "requantize", "sub"]
    assert listed(result) == sorted(others + ["elementwise"] * (len(names) + 2))
    assert result.kernels["QuantizeLinear"] == len(listed(result))


@pytest.mark.parametrize("dtype", ["int8", pytest.param("uint8", marks=pytest.mark.thorough)])
def test_layers_with_raw_sums_float_biases_and_shared_results(dtype, tmp_path):
    kernel, matrix = weights(3, 3, 8, 4, dtype=dtype), weights(8, 4, dtype=dtype, axis=1)
    bias = normal(1, 4)

    def model(q):
        reals = OPS.linear(q, matrix, None, None)
        return [
            OPS.conv(q, kernel, None, None, SAME, dtype="int32"),
            OPS.linear(q, matrix, None, None, dtype="int32"),
            OPS.matmul(q, q.transpose(0, 1, 3, 2), None, dtype="int32"),
            *(OPS.conv(q, kernel, bias, out, SAME) for out in (OUT, None)),
            *(OPS.linear(q, matrix, bias, out, activation="relu") for out in (OUT, None)),
            OPS.conv(q, kernel, bias * np.float32(1e7), QParams(2e5), SAME),  # past int32
            *(reals, quantize(reals, OUT), OPS.linear(q, matrix, None, OUT, activation=0.1)),
        ]

    result = exported(model, tmp_path)
    result.assert_identical(CODES)
    assert (result.float_layer_count, result.result.float_layers) == (0, ())


def test_a_layer_whose_input_has_a_scale_for_each_row_runs_in_float(tmp_path):
    x, matrix = normal(0, 3, 8), weights(8, 4)
    by_row = jqnn.choose_qparams(x, axis=0)
    model = build(lambda x: OPS.linear(quantize(x, by_row), matrix, None, None), (x,), metadata={})
    result = Exported(model, tmp_path)
    result.assert_close(x)
    assert (len(result.result.float_layers), result.float_layer_count) == (1, 1)
    assert "not 8 bits with one scale" in result.warnings[0]


def test_parameters_that_are_computed_when_the_model_runs(tmp_path):
    matrix, kernel = weights(8, 4, symmetric=True, axis=1), weights(3, 3, 8, 4, symmetric=True)

    def model(x):
        # Powers of two, so that no rounding of the parameters depends on who computes them.
        scale = jnp.where(x.max() > 3, 1 / 16, 1 / 32)
        q = quantize(x, QParams(scale, (-x.min() / scale).astype(jnp.uint8), "uint8"))
        return OPS.linear(q, matrix, normal(1, 4), None), OPS.conv(q, kernel, None, None, SAME)

    result = Exported(build(model, (normal(0, 2, 4, 4, 8),), metadata={}), tmp_path)
    for gain in (0.5, 2):
        result.assert_identical(gain * normal(0, 2, 4, 4, 8))
    assert result.float_layer_count == 0


def test_parameters_for_each_channel_or_block(tmp_path):
    x = normal(0, 3, 6, 5, 8)
    by_channel, by_block = (jqnn.choose_qparams(x, axis=3, block_size=n) for n in (None, 3))
    table = weights(8, 4, axis=0, block_size=4)

    def model(x):
        y = dequantize(quantize(x, by_channel))
        return y[:, ::2].transpose(3, 0, 1, 2), quantize(x, by_block).values, y @ dequantize(table)

    Exported(build(model, (x,), metadata={}, fuse_as="onnx"), tmp_path).assert_close(x)


def test_ops_that_move_or_order_codes(tmp_path):
    def model(q):
        x = dequantize(q)
        picked = (jnp.sort(x, 2), -x, jnp.maximum(x, 0), x.max(1), jnp.concatenate([x, x], 2))
        taken = jnp.take(x, np.array([9, 1]), 1, fill_value=0.5)
        return [*picked, taken, *lax.top_k(x, 3), x.argmax(3), x.argmin(1), jnp.pad(x, 1)]

    result = exported(model, tmp_path, fuse_as="onnx")
    result.assert_identical(CODES)
    assert listed(result) == []


@pytest.mark.thorough
def test_softmax_and_adaptive_pools_are_within_a_step(tmp_path):
    def model(q):
        softmaxes = [OPS.softmax(q, axis, QParams(1 / 256, -128)) for axis in (1, 3)]
        return [*softmaxes, *(OPS.adaptive_avg_pool(q, size, OUT) for size in [(4, 2), (3, 1)])]

    result = exported(model, tmp_path)
    for found, expected in result.pairs(CODES)[2:]:
        np.testing.assert_array_equal(found, expected)
    result = Exported(result.qmodel, tmp_path, exact=False)
    for found, expected in result.pairs(CODES):
        assert jqnn.compare(found, expected).max_abs_diff <= 1
    assert (listed(result), result.kernels["QLinearSoftmax"]) == (["adaptive_avg_pool"], 2)
