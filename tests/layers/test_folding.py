"""BatchNorm, and the weights and biases that break other libraries."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jqnn
from jqnn import QParams, QTensor
from jqnn import linen as qlinen
from jqnn import nnx as qnn

thorough = pytest.mark.thorough
f32 = np.float32
CODES = QTensor(np.random.default_rng(0).integers(-30, 30, (8, 5, 2)), QParams(0.1))
X = f32(CODES.values) * f32(0.1)
# Folded, the first two channels have one scale, and lie on its grid.
KERNEL = f32(np.random.default_rng(1).integers(-126, 127, (3, 2, 4)) / 64)
KERNEL[0, 0] = 127 / 64
BIAS = f32([0.1, -0.2, 0.3, 0.4])
GAMMA, BETA = f32([1, -1.5, 0, 1e-30]), f32([0.2, 0.3, 0.5, -0.25])
MEAN, VAR = f32([0.5, -1, 2, 0]), f32([3.9, 8.9, 1, 2])


def constant(value):
    return lambda *_: jnp.asarray(value)


def floats():
    rngs = nnx.Rngs(0)
    conv = nnx.Conv(2, 4, 3, kernel_init=constant(KERNEL), bias_init=constant(BIAS), rngs=rngs)
    affine = {"scale_init": constant(GAMMA), "bias_init": constant(BETA)}
    norm = nnx.BatchNorm(4, momentum=0.5, epsilon=0.1, **affine, rngs=rngs)
    norm.mean[...], norm.var[...] = MEAN, VAR
    return conv, norm


def with_gradients(model):
    def loss(model):
        y = model(CODES)
        return jnp.square(y - jnp.tanh(X[..., :1])).sum(), y

    return nnx.jit(nnx.grad(loss, has_aux=True))(model)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("mode", "per_channel"), [("train", True), pytest.param("eval", False, marks=thorough)]
)
def test_a_fused_batch_norm_follows_flaxs_even_with_a_zero_gamma(mode, per_channel):
    conv, norm = floats()
    weights = qnn.Weights(granularity="channel" if per_channel else "tensor")
    fused = qnn.Conv.from_float(conv, norm, weights=weights, outputs=None)
    if mode == "train":  # off the grid, so that the result shows whether the weights are rounded
        fused.kernel[...] += np.where(abs(KERNEL) < 1, f32([0.005, -0.005, 0, 0]), f32(0))
    plain = nnx.Sequential(lambda _: X, conv, norm)
    for model in (fused, plain):
        getattr(model, mode)()
    (gradients, y), (expected_gradients, expected) = map(with_gradients, (fused, plain))

    np.testing.assert_allclose(y, expected, atol=1e-5)
    np.testing.assert_allclose(y[..., 2:], np.broadcast_to(BETA[2:], (8, 5, 2)), rtol=1e-6)
    wanted = nnx.to_pure_dict(expected_gradients)["layers"]
    assert np.all(wanted[2]["scale"] != 0)
    chex.assert_trees_all_close(
        nnx.to_pure_dict(gradients), wanted[1] | {"batch_norm": wanted[2]}, rtol=1e-5, atol=1e-4
    )
    assert np.all(fused.batch_norm.var[...] != VAR) == (mode == "train")
    chex.assert_trees_all_close(nnx.state(fused.batch_norm), nnx.state(norm), rtol=1e-5)


def test_linen_folds_as_numpy_does():
    conv = nn.Conv(4, (3,)).bind({"params": {"kernel": KERNEL, "bias": BIAS}})
    stats = {"params": {"scale": GAMMA, "bias": BETA}, "batch_stats": {"mean": MEAN, "var": VAR}}
    norm = nn.BatchNorm(epsilon=0.1).bind(stats)
    module, variables = qlinen.Conv.from_float(conv, norm, outputs=QParams(0.05))
    converted = qlinen.to_integer(module, variables, CODES)
    assert set(converted) == {"integer"}
    integer, factor = converted["integer"], GAMMA / np.sqrt(VAR + 0.1)
    folded = (KERNEL * factor)[..., :2]
    codes = np.round(folded / abs(folded).max((0, 1)) * 127)
    np.testing.assert_array_equal(integer["kernel"], np.pad(codes, ((0, 0), (0, 0), (0, 2))))
    np.testing.assert_allclose(integer["bias"], (BIAS - MEAN) * factor + BETA, rtol=1e-6)
    y = jax.jit(module.apply)(converted, CODES)
    np.testing.assert_array_equal(y.values[..., 2:], np.broadcast_to([10, -5], (8, 5, 2)))


@pytest.mark.parametrize(
    "numerics", ["onnx", *(pytest.param(n, marks=thorough) for n in ("litert", "torch-x86"))]
)
def test_tiny_and_zero_channels_keep_their_bias(numerics):
    inits = {"kernel_init": constant([[1e-9, 0.0, 0.0, 1]]), "bias_init": constant([3, 0.53, 0, 0])}
    layer = qnn.Linear(
        1, 4, **inits, outputs=QParams(0.01, 0, "int16"), numerics=numerics, rngs=nnx.Rngs(0)
    )
    integer, x = qnn.to_integer(layer), QTensor([[10]], QParams(0.1))
    assert np.all(integer.weight_scale[...] > 0)
    for codes in jax.jit(lambda: (layer(x).codes, integer(x)))():
        assert codes.values.tolist() == [[300, 53, 0, 100]]


@pytest.mark.thorough
@pytest.mark.parametrize("numerics", ["onnx", pytest.param("torch-x86", marks=thorough)])
def test_training_mode_simulates_the_rounding_of_the_bias(rng, numerics):
    # With 3-bit weights a step of the bias is about one of the output.
    inits = {"kernel_init": constant(f32(rng.normal(size=(2, 64))))}
    inits["bias_init"] = constant(f32(rng.normal(size=64)))
    weights = qnn.Weights("uint8", bits=3, symmetric=False)
    options = {"weights": weights, "outputs": QParams(0.0437), "numerics": numerics}
    layer = qnn.Linear(2, 64, **inits, **options, rngs=nnx.Rngs(0))
    simulated, exact = jax.jit(lambda: (layer(CODES).codes, qnn.to_integer(layer)(CODES)))()
    assert jqnn.compare(exact, simulated).match_ratio > 0.999


def test_weights_that_are_not_finite_are_refused():
    conv, _ = floats()
    conv.kernel[...] = np.where(KERNEL > 1, np.nan, KERNEL)
    with pytest.raises(ValueError, match="layer 'Conv' has weights that are not finite"):
        qnn.to_integer(qnn.Conv.from_float(conv, outputs=None))
