"""Layers with any of a recipe's settings, in both forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jqnn
from jqnn import linen as qlinen
from jqnn import nnx as qnn
from tests import methods
from tests.models import normal

thorough, exhaustive = pytest.mark.thorough, pytest.mark.exhaustive
X, KERNEL, BIAS = normal(0, 2, 5, 41), normal(1, 41, 7), normal(2, 7)
FLOAT, DYNAMIC = {"mode": "float"}, {"mode": "dynamic"}
call = nnx.jit(lambda model, x: model(x))


def linear(**options):
    inits = {
        "kernel_init": lambda *_: jnp.asarray(KERNEL),
        "bias_init": lambda *_: jnp.asarray(BIAS),
    }
    return qnn.Linear(41, 7, **inits, **options, rngs=nnx.Rngs(0))


def case(weights, activations, marks=exhaustive):
    return pytest.param(weights, activations, marks=marks, id=f"{weights}-{activations}")


SETTINGS = [
    case({"dtype": "nf4", "block_size": 16}, FLOAT, ()),
    case({"dtype": "uint4", "block_size": 8, "symmetric": False}, DYNAMIC, thorough),
    case({"dtype": "int2", "observer": "mse"}, DYNAMIC | {"bits": 6, "symmetric": True}),
    case({"dtype": "mxfp4"}, DYNAMIC | {"dtype": "fp8"}),
    case({"dtype": "mxfp8"}, FLOAT),
    case({"dtype": "fp8", "granularity": "tensor"}, {"dtype": "fp8", "observer": "minmax"}),
    case({"dtype": "int4", "block_size": 16, "clip": 0.9}, {"bits": 5, "observer": "minmax"}),
    case({"dtype": "int16"}, {"dtype": "int16", "observer": "minmax"}),
    case({"dtype": "int4"}, {"dtype": "uint8", "observer": "minmax"}),
    case({}, DYNAMIC),
    case({"dtype": "nvfp4"}, {"dtype": "nvfp4"}, thorough),
    case({"dtype": methods.LEVELS, "observer": methods.Sigmas()}, FLOAT, thorough),
    case({"dtype": "affine4", "block_size": 16, "scale_dtype": "float16"}, FLOAT),
    case({"dtype": "fp8", "block_size": (4, 16)}, DYNAMIC | {"dtype": "int4"}),
    case({"dtype": "ternary"}, DYNAMIC),
]


@pytest.mark.parametrize(("weights", "activations"), SETTINGS)
def test_a_layer_is_what_the_same_recipe_makes_of_flaxs(weights, activations):
    settings = {"weights": weights, "activations": activations}
    recipe = {"default": settings | {"correct_bias": False}, "check": False, "repair": "none"}
    expected = jqnn.quantize_model(lambda x: x @ KERNEL, [X], recipe)
    (kernel,) = (layer.weight for layer in expected.layers.values())
    reference = np.asarray(expected(X)) + BIAS

    layer = linear(**settings)
    training = call(layer, X)
    layer.eval()
    integer = qnn.to_integer(layer)
    np.testing.assert_allclose(training, reference, atol=2e-4)
    np.testing.assert_allclose(found := call(integer, X), reference, atol=2e-4)
    np.testing.assert_array_equal(call(layer, X), found)
    assert integer.kernel[...].nbytes <= 7 * 44 * kernel.qparams.format.bits // 8 + 41
    (held,) = qnn.to_integer(layer, X).layers.values()
    np.testing.assert_array_equal(jqnn.dequantize(held.weight), jqnn.dequantize(kernel))


@thorough
def test_gradients_pass_the_rounding_and_reach_each_blocks_scale():
    weights = qnn.Weights("int4", block_size=16, learn=True)
    layer = linear(weights=weights, activations=DYNAMIC)
    own, of_x = nnx.jit(nnx.grad(lambda layer, x: layer(x).sum(), argnums=(0, 1)))(layer, X)
    rounded = jqnn.dequantize(qnn.to_integer(layer, X).layers["linear_0"].weight)
    np.testing.assert_allclose(of_x, np.broadcast_to(rounded.sum(1), X.shape), atol=1e-5)
    np.testing.assert_allclose(own["kernel"][...][:, 0], X.sum((0, 1)), atol=0.05)
    assert own["weight_log_factor"].shape == (7, 3)
    assert np.all(own["weight_log_factor"][...] != 0)


@exhaustive
def test_a_frozen_weight_passes_gradients_to_its_input():
    integer = qnn.to_integer(linear(weights={"dtype": "nf4"}, activations=FLOAT))
    kernel = call(integer, np.eye(41, dtype=np.float32)) - BIAS[None]
    found = jax.jit(jax.grad(lambda x: integer(x).sum()))(X[0, 0])
    np.testing.assert_allclose(found, kernel.sum(1), atol=1e-5)


@pytest.mark.parametrize(
    "dtype", [pytest.param("int8", marks=thorough), pytest.param("int16", marks=exhaustive)]
)
@pytest.mark.parametrize(
    "weights", [{"dtype": "int4", "block_size": 16}, pytest.param({}, marks=exhaustive)]
)
def test_codes_meet_any_weight_in_integers(weights, dtype):
    q = jqnn.quantize(X, jqnn.choose_qparams(X, dtype, bits=5))
    layer = linear(weights=weights, outputs=None)
    qmodel = qnn.to_integer(nnx.Sequential(qnn.Quantize(q.qparams), layer), X)
    kernel = np.asarray(jqnn.dequantize(qmodel.layers["layers/1"].weight), np.float64)
    np.testing.assert_allclose(qmodel(X), np.asarray(jqnn.dequantize(q)) @ kernel + BIAS, atol=2e-5)
    assert qmodel.summary().integer_share == 1


@exhaustive
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize("activations", [FLOAT, DYNAMIC, {"dtype": "fp8"}])
def test_convolutions_follow_flaxs_on_the_rounded_operands(kind, activations):
    x, options = normal(3, 2, 2, 6, 5, 4), {"strides": (2, 1), "padding": "CIRCULAR"}
    options |= {"feature_group_count": 2} if kind == "Conv" else {"transpose_kernel": True}
    flax = getattr(nnx, kind)(4, 6, (3, 2), **options, rngs=nnx.Rngs(0))
    weights = {"dtype": "int8", "block_size": 8}
    layer = getattr(qnn, kind).from_float(flax, weights=weights, activations=activations)
    training = call(layer, x)
    assert jqnn.compare(flax(x), training).sqnr_db > (28 if "dtype" in activations else 38)
    for integer in (qnn.to_integer(layer), qnn.to_integer(layer, x)):
        np.testing.assert_allclose(integer(x), training, atol=1e-5)


class Widths(nn.Module):
    bits: object
    mode: str

    @nn.compact
    def __call__(self, x):
        own = {"weights": qlinen.Weights(bits=self.bits), "outputs": {"bits": self.bits}}
        dense = qlinen.Dense(7, **own, activations={"mode": self.mode, "bits": self.bits})
        return qlinen.Dequantize()(dense(x))


@pytest.mark.parametrize(
    "mode", [pytest.param("static", marks=thorough), pytest.param("dynamic", marks=exhaustive)]
)
def test_traced_bits_give_what_each_width_gives(mode):
    params = {"params": {"Dense_0": {"kernel": KERNEL, "bias": BIAS}}}

    def with_linen(bits):
        model = Widths(bits, mode)
        training, ranges = model.apply(params, X, mutable="ranges")
        return training, model.apply(qlinen.to_integer(model, params | ranges, X), X)

    @nnx.vmap
    def stacked(bits):
        own = {"weights": {"bits": bits}, "outputs": qnn.Outputs(bits=bits)}
        layer = linear(**own, activations={"mode": mode, "bits": bits})
        return nnx.Sequential(layer, qnn.Dequantize())

    widths = np.int32([3, 9, 6])  # int8 has no 9 bits
    each = nnx.jit(nnx.vmap(lambda model: model(X)))
    models = stacked(widths)
    with_nnx = [each(models)]
    first = jax.tree.map(lambda x: x[0], models)
    with_nnx.append(each(nnx.jit(qnn.to_integer)(models)))
    for found in (jax.jit(jax.vmap(with_linen))(widths), with_nnx):
        assert np.isnan(np.stack(found)[:, 1]).all()
        for at in (0, 2):
            expected = jax.jit(with_linen, static_argnums=0)(int(widths[at]))
            np.testing.assert_allclose(np.stack(found)[:, at], expected, rtol=1e-6)
    assert len(np.unique(with_nnx[1][0])) <= 8 < len(np.unique(with_nnx[1][2]))
    np.testing.assert_array_equal(qnn.to_integer(first, X)(X), with_nnx[1][0])
