import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jqnn
from tests.models import normal, weight

A, B, K = weight(0, 16, 16), weight(1, 16, 4), weight(2, 3, 16, 16)
X = normal(3, 16, 8, 16)
STATIC_INT8_BLOCKS = {"default": {"weights": {"block_size": 8}}}


def mlp(x):
    return jax.nn.relu(x @ A) @ B


def cnn(x):
    def conv(x):
        return lax.conv_general_dilated(x, K, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))

    y = jax.nn.gelu(conv(jnp.pad(x, ((0, 0), (1, 1), (0, 0)))))
    y = jnp.concatenate([jnp.tanh(y + conv(y)), y[:, ::-1]], 1)
    y = lax.reduce_window(y, 0.0, lax.add, (1, 2, 1), (1, 2, 1), "VALID") / 2
    return y.mean(1) @ B + x[:, 0, :4] / 9


def scanned(x):
    return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, K)[0] @ B


def cosine(a, b):
    return np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)


@pytest.mark.sampled(quick=0, thorough=2)
@pytest.mark.parametrize(
    ("model", "recipe"),
    [
        (mlp, "w8a8-dynamic"),
        (mlp, "w8a8"),
        (mlp, "fp8"),
        (cnn, "w8a8"),
        (cnn, STATIC_INT8_BLOCKS),
        (scanned, "w8a8"),
    ],
)
def test_the_gradient_passes_straight_through(model, recipe):
    qmodel = jqnn.quantize_model(model, [X], recipe)
    y, pull_back = jax.vjp(qmodel, X)
    seed = normal(4, *y.shape)
    (found,), (expected,) = pull_back(seed), jax.vjp(model, X)[1](seed)
    assert cosine(expected, found) > 0.98
    assert np.linalg.norm(found) == pytest.approx(np.linalg.norm(expected), rel=0.05)
    np.testing.assert_allclose(y, qmodel(X), atol=1e-6)


def test_a_clamped_input_has_no_gradient():
    qmodel, x = jqnn.quantize_model(lambda x: x @ B, [X], "w8a8"), X.copy()
    x[0, 0, 0] = 100
    found = jax.vmap(jax.grad(lambda x: qmodel(x[None]).sum()))(x)
    np.testing.assert_allclose(found, np.where(x == 100, 0, B.sum(1)), atol=0.02)


@pytest.mark.sampled(quick=1, thorough=1)
@pytest.mark.parametrize("recipe", ["w4", "fp8"])
@pytest.mark.parametrize("op", ["dot_general", "convolution"])
def test_a_models_own_precision_is_kept(recipe, op):
    def lowered(precision):
        def model(x):
            if op == "dot_general":
                return jnp.matmul(x, A, precision=precision)
            numbers = ("NWC", "WIO", "NWC")
            return lax.conv_general_dilated(
                x, K, (1,), "SAME", None, None, numbers, precision=precision
            )

        text = jax.jit(jqnn.quantize_model(model, [X], recipe)).lower(X).as_text()
        return ["HIGHEST" in line for line in text.splitlines() if f"stablehlo.{op}" in line]

    assert set(lowered("highest")) == {True}
    assert set(lowered(None)) == {False}


def test_an_op_keeps_the_precision_around_it():
    w = jqnn.quantize(A, jqnn.choose_qparams(A, "int4", axis=0, block_size=8))

    def product(x):
        with jax.default_matmul_precision("highest"):
            return jqnn.ops.linear(x, w)

    for function in (product, jqnn.integerize(product)):
        assert "HIGHEST" in jax.jit(function).lower(X).as_text()


def test_a_call_on_known_values_leaves_out_the_derivative_and_gives_the_same_result():
    qmodel, x = jqnn.quantize_model(mlp, [X], "w8a8"), jnp.asarray(X)
    assert "custom_jvp" in str(jax.make_jaxpr(qmodel)(x))
    assert "custom_jvp" not in str(jax.make_jaxpr(lambda: qmodel(x))())
    np.testing.assert_array_equal(jax.jvp(qmodel, [x], [x])[0], qmodel(x))
