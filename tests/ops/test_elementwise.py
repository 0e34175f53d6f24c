import math

import jax
import numpy as np
import pytest

import jqnn
from jqnn import QParams, QTensor, ops
from tests.oracles.cases import RUNTIMES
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


@pytest.mark.parametrize("numerics", RUNTIMES)
def test_subtract_multiply_and_prelu_with_parameters_per_axis(rng, numerics):
    a, b = random_qtensor(rng, (6, 5), np.uint8, axis=0), random_qtensor(rng, (5,), axis=0)
    settings = {"out_qparams": QParams(0.4, 5), "numerics": numerics}
    found = jax.jit(
        lambda a, b: [op(a, b, **settings) for op in (ops.subtract, ops.multiply, ops.prelu)]
    )(a, b)
    x, y = reals(a), reals(b)
    for q, expected in zip(found, (x - y, x * y, np.where(x > 0, x, x * y)), strict=True):
        # Rounding twice, as LiteRT does, can add up to a quarter of a step.
        limit = 0.75 if numerics == "litert" else 0.501
        jqnn.testing.assert_within_steps(q, np.clip(expected, -133 * 0.4, 122 * 0.4), limit)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_table_gives_the_same_codes_as_computing_each(dtype):
    few = QTensor(np.arange(256).astype(dtype), QParams(0.06, 9, dtype))

    @jax.jit
    def run(q):
        settings = {"out_qparams": QParams(0.04, -20), "numerics": "torch-x86"}
        return ops.gelu(q, **settings), ops.prelu(q, np.linspace(-1, 1, 256), **settings)

    for small, large in zip(run(few), run(ops.broadcast_to(few, (5, 256))), strict=True):
        np.testing.assert_array_equal(large.values, np.tile(small.values, (5, 1)))


def test_gelu_refuses_pytorchs_name_for_the_exact_form():
    with pytest.raises(TypeError, match="approximate must be True or False, got 'none'"):
        ops.gelu(QTensor([1], QParams(1.0)), "none")


def test_an_unknown_function_is_reported_under_its_own_argument():
    with pytest.raises(ValueError, match="function='swish' is not one of"):
        ops.elementwise(QTensor([1], QParams(1.0)), "swish")
