"""The trainable layers' backward passes, against PyTorch's stored ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jqnn import QParams
from jqnn import nnx as qnn
from jqnn.calibration import MinMax
from tests.layers import pytorch_gradients as cases


def require_pytorchs(name, function, *arrays):
    @jax.jit
    def run(*arrays):
        y, backward = jax.vjp(function, *arrays)
        return y, *backward(cases.cotangent(y.shape))

    (y, *gradients), (expected, *expected_gradients) = run(*arrays), cases.stored(name)
    np.testing.assert_array_equal(y, expected)
    for found, wanted in zip(gradients, expected_gradients, strict=True):
        # In the tail of GELU's tanh form, one last bit of the tanh is 3e-6 of the derivative.
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=4e-6 * abs(wanted).max())


def in_mode(mode, *layers):
    model = nnx.Sequential(*layers, qnn.Dequantize())
    getattr(model, mode)()
    return model


def mostly_thorough(values, *default):
    thorough = pytest.mark.thorough
    return [pytest.param(v, id=str(v), marks=() if v in default else thorough) for v in values]


@pytest.mark.sampled(thorough=3)
@pytest.mark.parametrize(
    "activation", mostly_thorough(cases.ACTIVATIONS, "leaky_relu", ("elu", 0.5), "gelu")
)
def test_activations_at_every_code(activation):
    def run(x):
        layer = qnn.Activation(activation, outputs=QParams(*cases.ACTIVATION_OUT))
        return in_mode("eval", qnn.Quantize(QParams(1 / 16)), layer)(x)

    require_pytorchs(activation, run, cases.EVERY_CODE)


@pytest.mark.sampled(thorough=2)
@pytest.mark.thorough
@pytest.mark.parametrize("name", mostly_thorough(cases.CONVS, "leaky_relu-2d"))
def test_fused_convolutions_with_learned_scales(name):
    activation, rank = cases.CONVS[name]
    scale, zero_point = cases.CONV_OUT

    def run(x, kernel, bias, weight_log_factor, output_log_factor):
        conv = qnn.Conv(
            *(2, 4, (2,) * rank),
            padding=1,
            activation=activation,
            weights=qnn.Weights(bits=3, learn=True),
            outputs=qnn.Outputs(observer=MinMax(), learn=True),
            kernel_init=lambda *_: kernel,
            bias_init=lambda *_: bias,
            rngs=nnx.Rngs(0),
        )
        conv.weight_log_factor[...] = weight_log_factor
        conv.output_log_factor[...] = output_log_factor
        for end, code in (("low", -128), ("high", 127)):
            conv.ranges[end][...] = jnp.float32((code - zero_point) * scale)
        return in_mode("eval", qnn.Quantize(QParams(*cases.CONV_IN)), conv)(x)

    require_pytorchs(name, run, *cases.conv_arrays(rank), np.zeros(4, "f4"), np.float32(0))


def test_a_tie_in_a_max_pool_sends_the_gradient_to_the_first():
    def run(x):
        return in_mode("train", qnn.Quantize(QParams(1.0)), qnn.MaxPool((2, 2)))(x)

    require_pytorchs("max_pool", run, cases.draw(1, 5, 5, 2))


def test_top_k_and_embeddings_pass_gradients_to_what_they_pick():
    def run(table):
        fixed = QParams(0.125)
        embed = qnn.Embed(2, 3, embedding_init=lambda *_: table, outputs=fixed, rngs=nnx.Rngs(0))
        return in_mode("eval", embed, qnn.TopK(1, returns="values"))(np.int32([1, 1])).sum()

    gradient = jax.jit(jax.jacfwd(run))(np.float32([[1, 2, 3], [4, 6, 5]]))
    assert gradient.tolist() == [[0, 0, 0], [0, 2, 0]]
