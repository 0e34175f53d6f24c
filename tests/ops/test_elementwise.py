import math

import jax
import numpy as np
import pytest

import jqnn
from jqnn import QParams, QTensor, ops
from tests.reference import assert_rounds, random_qtensor, reals

ACTIVATIONS = {
    "relu": (ops.relu, lambda x: np.maximum(x, 0)),
    "relu6": (ops.relu6, lambda x: np.clip(x, 0, 6)),
    "clip": (lambda q, **k: ops.clip(q, -1, 2, **k), lambda x: np.clip(x, -1, 2)),
    "leaky_relu": (ops.leaky_relu, lambda x: np.where(x > 0, x, 0.01 * x)),
    "elu": (lambda q, **k: ops.elu(q, 2, **k), lambda x: np.where(x > 0, x, 2 * np.expm1(x))),
    "gelu": (ops.gelu, np.vectorize(lambda x: x * (1 + math.erf(x / 2**0.5)) / 2)),
    "gelu_tanh": (
        lambda q, **k: ops.gelu(q, True, **k),
        lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    ),
    "silu": (ops.silu, lambda x: x / (1 + np.exp(-x))),
    "sigmoid": (ops.sigmoid, lambda x: 1 / (1 + np.exp(-x))),
    "tanh": (ops.tanh, np.tanh),
    "hardswish": (ops.hardswish, lambda x: x * np.clip(x + 3, 0, 6) / 6),
    "any": (lambda q, **k: ops.elementwise(q, lambda x: x * x, **k), np.square),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_on_every_code(both_widths, name):
    op, function = ACTIVATIONS[name]
    q = QTensor(np.arange(256), QParams(0.06, 120, "uint8"))
    floats, codes = jax.jit(lambda q: (op(q), op(q, out_qparams=QParams(0.031, -90))))(q)
    np.testing.assert_allclose(floats, function(reals(q)), rtol=1e-5, atol=1e-5)
    assert_rounds(codes, function(reals(q)))


def test_leaky_relu_with_a_slope_above_one():
    assert ops.leaky_relu(QTensor([-3, 3], QParams(1.0)), 2).tolist() == [-6, 3]


@pytest.mark.parametrize(
    ("activation", "function"),
    [(None, lambda y: y), ("relu", lambda y: np.maximum(y, 0)), ("tanh", np.tanh)],
)
def test_add_broadcasts_across_parameters(rng, both_widths, activation, function):
    a, b = random_qtensor(rng, (6, 1, 5), np.uint8), random_qtensor(rng, (7, 5), axis=1)
    expected = function(reals(a) + reals(b))
    np.testing.assert_allclose(ops.add(a, b, activation=activation), expected, atol=1e-5)
    assert_rounds(ops.add(a, b, out_qparams=QParams(0.13, 5), activation=activation), expected)


def test_concatenation_honours_each_input():
    parts = [QTensor([10], QParams(0.1)), QTensor([10], QParams(1.0))]
    assert ops.concatenate(parts).tolist() == [1, 10]
    assert jqnn.dequantize(ops.concatenate(parts, out_qparams=QParams(0.5))).tolist() == [1, 10]


def test_parameters_follow_their_axis(rng):
    q = random_qtensor(rng, (2, 3, 4), axis=1)
    np.testing.assert_array_equal(reals(ops.transpose(q, (1, 2, 0))), reals(q).transpose(1, 2, 0))
    np.testing.assert_array_equal(reals(ops.reshape(q, (2, 3, 2, 2))), reals(q).reshape(2, 3, 2, 2))
    np.testing.assert_array_equal(reals(ops.reshape(q, (4, 3, 2))), reals(q).reshape(4, 3, 2))
