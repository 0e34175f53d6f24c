"""Faults that other libraries have shipped, as whole models under each way of quantizing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jqnn
from tests.models import normal, weight

ROWS = normal(0, 64, 2)


def calibrated(recipe):
    return lambda model, params, x: jqnn.quantize_model(model, [x], recipe, variables=params)


def converted(model, params, x):
    qat = jqnn.prepare_qat(model, [x], variables=params)
    return qat.convert(qat.params, qat.state)


@pytest.fixture(
    params=[
        pytest.param(calibrated("w8a8"), id="nearest"),
        pytest.param(
            calibrated({"default": {"weights": {"rounding": "gptq"}}}),
            id="gptq",
            marks=pytest.mark.thorough,
        ),
        pytest.param(converted, id="training", marks=pytest.mark.thorough),
    ]
)
def quantized(request):
    return request.param


def test_a_tiny_weight_keeps_its_bias_and_a_zero_channel_gives_zero(quantized):
    params = {"w": np.float32([[1e-9, 0, 1], [0, 0, -1]]), "b": np.float32([[3, 0, 0]])}
    qmodel = quantized(lambda p, x: x @ p["w"] + p["b"], params, ROWS)
    np.testing.assert_allclose(qmodel(ROWS)[:, :2], [[3, 0]] * 64, rtol=1e-6)
    assert np.all(qmodel.layers["w"].weight.qparams.scale > 0)


def test_infinity_in_the_data_names_the_batch_and_the_tensor(quantized):
    with pytest.raises(ValueError, match=r"batch 0, input 0 must be finite.*-inf"):
        quantized(lambda p, x: x @ p["w"], {"w": weight(0, 3, 2)}, np.float32([[-np.inf, 1, 2]]))


@pytest.mark.thorough
def test_concatenation_and_a_leaky_slope_above_one(quantized):
    def model(p, x):
        return jnp.concatenate([x @ p["small"], jax.nn.leaky_relu(x @ p["big"], 2)], 1) @ p["out"]

    one, x = np.ones((1, 1), np.float32), np.linspace(-3, 3, 61, dtype=np.float32)[:, None]
    qmodel = quantized(model, {"small": one / 10, "big": one, "out": np.eye(2, dtype="f")}, x)
    np.testing.assert_allclose(qmodel(x[::60]), [[-0.3, -6], [0.3, 3]], atol=0.06)


def test_padding_holds_zero_and_groups_keep_their_channels(quantized):
    def model(p, x):
        layout = ("NWC", "WIO", "NWC")
        return lax.conv_general_dilated(x, p["w"], (1,), [(1, 0)], None, None, layout, 2)

    params = {"w": np.arange(1, 9, dtype=np.float32).reshape(4, 2).T[None]}
    qmodel = quantized(model, params, np.random.default_rng(0).uniform(0, 4.01, (999, 1, 4)))
    found = qmodel(np.float32([[[1, 2, 3, 4]]]))[0]
    np.testing.assert_allclose(found, [[0, 0, 0, 0], [5, 11, 39, 53]], atol=0.2)


def test_the_peaks_of_heavy_tailed_input_are_kept(quantized):
    x, params = (
        np.random.default_rng(0).standard_t(3, (256, 16)).astype("f"),
        {"w": weight(0, 16, 4)},
    )
    qmodel = quantized(lambda p, x: x @ p["w"], params, x)
    assert jqnn.compare(x @ params["w"], qmodel(x)).sqnr_db > 25


@pytest.mark.thorough
def test_a_zero_gamma_gives_beta_and_finite_gradients():
    rngs = nnx.Rngs(0)
    linear, norm = nnx.Linear(2, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs)
    norm.scale[...], norm.bias[...] = jnp.zeros(3), jnp.full(3, 0.5, jnp.float32)
    qat = jqnn.prepare_qat(nnx.Sequential(linear, norm), [ROWS])
    np.testing.assert_allclose(qat.convert(qat.params, qat.state)(ROWS), 0.5, rtol=1e-6)

    def loss(params):
        return (qat.apply(params, qat.state, ROWS, train=True)[0] * ROWS[:, :1]).sum()

    gradients = jax.grad(loss)(qat.params)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert np.all(gradients["model"]["layers"][1]["scale"][...] != 0)
