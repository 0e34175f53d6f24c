"""The summary counts every product."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas

import jqnn
from tests.models import normal, weight

X, W = normal(0, 8, 16), weight(0, 16, 16)
LAYER = 8 * 16 * 16


def summary(rest, recipe="w8a8"):
    """Of one layer and then `rest`, and the warnings about weights."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        qmodel = jqnn.quantize_model(lambda x: rest(x @ W), [X], recipe, shapes="8, 16")
    return qmodel.summary(), [w for w in caught if "weights stay float" in str(w.message)]


@pytest.mark.thorough
def test_experts_after_a_router():
    router, experts = weight(1, 16, 8), weight(2, 8, 16, 512)

    def model(x):
        chosen = (x @ router).argmax(-1)
        sizes = jnp.bincount(chosen, length=8).astype("int32")
        return lax.ragged_dot(x[jnp.argsort(chosen)], experts, sizes)

    def summary(recipe):
        return jqnn.quantize_model(model, [normal(0, 64, 16)], recipe).summary()

    assert summary("w8a8").integer_share == 1
    found = summary({"rules": [{"match": ":last", "skip": True}]})
    assert found.integer_share == 8 / (8 + 512)
    (op,) = (op for op in found.float_ops if op.op == "experts")
    assert op.multiply_adds == found.multiply_adds * 512 // 520


def _ragged_columns(y):
    numbers = lax.RaggedDotDimensionNumbers((((1,), (0,)), ((), ())), [1], [])
    return lax.ragged_dot_general(y, weight(1, 16, 5), np.int32([4, 12]), numbers)


def _batch_groups(y):
    return lax.conv_general_dilated(
        y[:, None], weight(1, 4, 1, 3), (1,), "VALID", None, None, None, 1, 2
    )


def _counted(y):
    def step(state):
        return state[0] + 2, state[1] @ (state[1].T @ state[1])

    return lax.while_loop(lambda state: state[0] < 9, step, (0, y / 9))[1]


def _kernel(y):
    def kernel(a, b, out):
        out[...] = a[...] @ b[...]

    rows, whole = pallas.BlockSpec((2, 16), lambda i: (i, 0)), pallas.BlockSpec()
    options = {"grid": (4,), "in_specs": [rows, whole], "out_specs": rows, "interpret": True}
    return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(y.shape, y.dtype), **options)(y, W + 1)


BIG, TRIANGLE = weight(1, 16, 300), np.tril(weight(1, 80, 80)) + 9 * np.eye(80, dtype="f")
CASES = {
    "ragged columns": (_ragged_columns, 8 * 16 * 5, True),
    "batch groups": (_batch_groups, 4 * 4 * 14 * 3, True),
    "multiply and sum": (lambda y: (y[:, :, None] * BIG[None]).sum(1), 8 * 16 * 300, True),
    "multiply and mean": (lambda y: (2 * (y[:, None] * W[None])).mean(-1), LAYER, True),
    "distances": (lambda y: jnp.square(y[:, None] - BIG.T[None]).sum(-1), 8 * 16 * 300, True),
    "two activations": (lambda y: (y * y[::-1]).sum(-1), 8 * 16, False),
    "a variance": (lambda y: y.var(-1) + (y * y).sum(-1) + (y * W[:1]).sum(0)[0], 0, False),
    "a counted loop": (_counted, 5 * 2 * LAYER, False),
    "complex": (lambda y: (z := lax.complex(y, -y)) @ z.T, 8 * 8 * 16, False),
    "a kernel": (_kernel, LAYER, False),
    "triangular": (
        lambda y: jax.scipy.linalg.solve_triangular(TRIANGLE, jnp.tile(y, 5).T, lower=True),
        8 * 80 * 81 // 2,
        True,
    ),
    "solve": (lambda y: jnp.linalg.solve(TRIANGLE, jnp.tile(y, 5).T), 8 * 80 * 81, True),
    "fft": (jnp.fft.fft, 8 * 2 * 16 * 4, False),
}


@pytest.mark.parametrize("case", CASES)
def test_a_float_product_is_counted_and_listed(case):
    rest, work, warns = CASES[case]
    found, warned = summary(rest)
    assert (found.multiply_adds, found.integer_share) == (LAYER + work, LAYER / (LAYER + work))
    assert sum(op.multiply_adds for op in found.float_ops) == work
    assert (bool(warned), found.has_open_loops) == (warns, False)


@pytest.mark.thorough
def test_a_loop_of_unknown_length_is_named():
    found, _ = summary(lambda y: lax.while_loop(lambda y: y.max() > 1, lambda y: y @ W / 9, y))
    assert (found.multiply_adds, found.has_open_loops) == (2 * LAYER, True)
    assert "counts as one step" in str(found)


def test_a_transposed_convolution_multiplies_no_zeros():
    found, _ = summary(lambda y: lax.conv_transpose(y[..., None], weight(1, 2, 1, 3), (2,), "SAME"))
    assert found.layers[1].multiply_adds == 8 * 16 * 2 * 3


@pytest.mark.parametrize("recipe", ["w4", "fp8"])
def test_layers_that_multiply_floats_are_not_called_integer(recipe):
    found, _ = summary(lambda y: y, recipe)
    assert (found.multiply_adds, found.integer_share) == (LAYER, 0)
    assert "Nothing stayed float" not in str(found)


def test_the_summary_has_the_bits_of_narrowed_int4():
    found, _ = summary(lambda y: y, {"default": {"weights": {"dtype": "int4", "bits": 3}}})
    assert found.layers[0].weight_bits == 3


@pytest.mark.thorough
def test_the_report_has_the_clipped_share_of_a_mixed_layer():
    def model(x):
        return x @ W

    qmodel = jqnn.quantize_model(model, [X], {"default": {"weights": {"dtype": "int4"}}})
    step = (X.max() - X.min()) / 255
    codes = np.round(2 * X / step) - np.round(X.min() / step)
    (layer,) = jqnn.report(model, qmodel, [2 * X]).layers
    assert layer.input_clipped == np.mean((codes < 0) | (codes > 255)) > 0
