"""Models that round otherwise than ONNX Runtime's kernels keep their own codes in the file."""

import jax.numpy as jnp
import numpy as np
import pytest

import jqnn
from jqnn import QParams, QTensor, quantize
from jqnn.graph.calls import call
from jqnn.interop import to_onnx
from jqnn.interop.building import build
from jqnn.interop.integer import IntegerOps
from jqnn.kernels.pool import Pooling
from jqnn.numerics import RUNTIMES
from tests.interop.exporting import Exported
from tests.interop.test_to_onnx import PICTURES, quantized, small_cnn
from tests.interop.test_to_onnx_codes import CODES, SAME, weights
from tests.models import normal

# Scales in simple ratios put many results on and beside ties.
SOURCE, OTHER, OUT = QParams(0.03, -7), QParams(0.045, 20), QParams(0.06, 11)
SQUARES = Pooling((1, 2, 2, 1), (1, 1, 1, 1), ((0, 0), (1, 0), (0, 1), (0, 0)), (1,) * 4)


def but_thorough(*quick):
    """Every runtime, of which only these are in the default run."""
    return [pytest.param(n, marks=() if n in quick else pytest.mark.thorough) for n in RUNTIMES]


def exported(function, folder, shape="b, 6, 5, 8"):
    def model(codes):
        return [y.values for y in function(QTensor(codes, SOURCE), QTensor(codes[:, ::-1], OTHER))]

    return Exported(build(model, (CODES,), (shape,), metadata={}), folder)


@pytest.mark.sampled(quick=0, thorough=3)
@pytest.mark.parametrize("numerics", but_thorough("onnx", "litert"))
def test_layers(numerics, tmp_path):
    ops, bias = IntegerOps(numerics), normal(1, 4)
    kernel, matrix = weights(3, 3, 8, 4, symmetric=True, axis=3), weights(8, 4)
    whole = QTensor(np.int8(normal(2, 3, 3, 8, 4)), QParams(0.25))

    def model(q, other):
        return [
            ops.conv(q, kernel, bias, OUT, SAME, activation="relu"),
            ops.conv(q, whole, None, OUT, SAME),
            ops.conv(q, weights(3, 3, 8, 4, axis=3), bias, OUT, SAME),
            ops.conv(q, weights(3, 3, 4, 4, axis=3), bias, OUT, SAME._replace(groups=2)),
            *(ops.linear(q, matrix, bias, OUT, activation=f) for f in (None, 0.1)),
            ops.matmul(q, other.transpose(0, 1, 3, 2), QParams(0.27)),
        ]

    result = exported(model, tmp_path)
    result.assert_identical(CODES)
    assert (result.float_layer_count, result.saturating, result.warnings) == (0, [], [])


@pytest.mark.sampled(quick=0, thorough=2)
@pytest.mark.parametrize("numerics", but_thorough("onnx", "torch-fbgemm"))
def test_other_ops(numerics, tmp_path):
    ops = IntegerOps(numerics)

    def model(q, other):
        x = jqnn.dequantize(q)
        return [
            *(quantize(x, out, numerics=numerics) for out in (OUT, QParams(0.06, 3, "int16"))),
            *(ops.combine(op, q, other, OUT) for op in ("add", "sub", "mul")),
            ops.combine("add", q, other[:, :1], OUT, activation="relu"),
            *(ops.elementwise(q, f, OUT) for f in ("relu6", "hardswish", "tanh", 0.2)),
            *(ops.requantize(q, OUT), ops.concatenate([q, other], 1, OUT)),
            *(ops.mean(q, (1, 2), False, SOURCE), ops.avg_pool(q, SQUARES, False, SOURCE)),
            ops.adaptive_avg_pool(q, (4, 2), SOURCE),
            call("q.reduce_sum", q, OUT, axes=(1,), numerics=numerics),
        ]

    result = exported(model, tmp_path)
    result.assert_identical(CODES)
    assert not result.warnings


@pytest.mark.thorough
def test_litert_s_integer_softmax(tmp_path):
    softmax = IntegerOps("litert").softmax
    result = exported(lambda q, _: [softmax(q, 3, QParams(1 / 256, -128))], tmp_path)
    result.assert_identical(CODES)


def test_an_activation_beside_ties_is_looked_up(tmp_path):
    def model(q, _):
        # Both leave a positive value as it is, so that its last bits decide each odd code.
        return [
            IntegerOps("onnx-qdq").elementwise(q, f, OUT)
            for f in ("elu", lambda x: jnp.log(jnp.exp(x)))
        ]

    result = exported(model, tmp_path)
    result.assert_identical(CODES)
    assert result.result.float_ops == ()


@pytest.mark.thorough
def test_a_recipe_s_numerics_hold_in_the_file_unless_it_is_the_quick_one(tmp_path):
    qmodel = quantized(small_cnn, recipe={"numerics": "litert"})
    Exported(qmodel, tmp_path).assert_identical(normal(1, 64, *PICTURES[1:]))
    with pytest.warns(UserWarning, match="rounds as 'litert'.*a step apart"):
        to_onnx(qmodel, tmp_path / "model.onnx", exact=False)


@pytest.mark.thorough
def test_a_mean_in_fixed_point_over_open_sizes(tmp_path):
    def model(q, _):
        return [IntegerOps("litert").mean(q, (1, 2), False, OUT)]

    file = exported(model, tmp_path, "b, h, w, 8")
    for codes in (CODES, CODES[:, :5, :3], CODES[:, :1, :1]):
        file.assert_identical(codes)


def test_a_rounding_that_cannot_be_written_is_refused(tmp_path):
    def model(q, other):
        matrix = QTensor(other.values[0, 0].T, OTHER)
        return [IntegerOps("litert").linear(q, matrix, None, OUT)]

    with pytest.raises(ValueError, match=r"q.linear .*cannot round as 'litert'.*exact=False"):
        exported(model, tmp_path)
    assert not list(tmp_path.iterdir())
