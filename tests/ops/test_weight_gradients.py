"""Derivatives of products with a quantized weight: their values, and what they keep."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jqnn
from jqnn import ops
from jqnn.core.qparams import with_scale
from jqnn.core.qtensor import QTensor
from jqnn.ops.products import float_io
from jqnn.ops.products.experts import by_expert
from tests.ops.test_float_io import assert_near, weight

thorough, exhaustive = pytest.mark.thorough, pytest.mark.exhaustive
FORMATS = [("int8", None), ("uint4", 32), ("int2", 16), ("fp8", None), ("mxfp4", 32), ("int16", 7)]


@pytest.mark.parametrize(
    ("dtype", "block", "shape"),
    [
        ("nf4", 64, (37, 101)),
        pytest.param("nf4", 64, (1100, 650), marks=thorough),
        *(
            pytest.param(*each, shape, marks=exhaustive)
            for each in FORMATS
            for shape in ((37, 101), (1100, 650))
        ),
    ],
)
@pytest.mark.parametrize("axis", [0, 1])
def test_both_directions_along_either_axis(rng, dtype, block, shape, axis):
    w, reals = weight(rng, shape, dtype, block, axis=axis, channel=1 - axis)
    x, g = (np.float32(rng.normal(size=(9, size))) for size in shape)

    @jax.jit
    def run(x, g, w):
        y, pull = jax.vjp(lambda x: ops.linear(x, w), x)
        return y, pull(g)[0], jax.jvp(lambda x: ops.linear(x, w), (x,), (x[::-1],))[1]

    for found, wanted in zip(run(x, g, w), (x @ reals, g @ reals.T, x[::-1] @ reals), strict=True):
        assert_near(found, wanted)


@thorough
def test_scales_second_derivatives_and_vmap(rng):
    w, _ = weight(rng, (64, 6), "int4", 32, axis=0)
    x = np.float32(rng.normal(size=(2, 5, 64)))

    def derivatives(product):
        def loss(x, scale):
            return jnp.sin(product(x, QTensor(w.values, with_scale(w.qparams, scale)))).sum()

        first = jax.grad(loss, (0, 1))
        second = jax.grad(lambda *given: (first(*given)[0] ** 2).sum(), (0, 1))
        both = jax.vmap(lambda *given: first(*given) + second(*given), (0, None))
        return jax.jit(both)(x, w.qparams.scale)

    plain = derivatives(lambda x, w: x @ jqnn.dequantize(w))
    for found, wanted in zip(derivatives(ops.linear), plain, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5 * np.abs(wanted).max())


def share_of_floats(loss, *arguments, values):
    """The gradient's arguments and temporaries, over the bytes of so many float32 values."""
    memory = jax.jit(jax.grad(loss)).lower(*arguments).compile().memory_analysis()
    return (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / (4 * values)


def stack_of(tree, count):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype), tree)


@pytest.mark.parametrize("axis", [pytest.param(0, marks=thorough), 1])
@pytest.mark.parametrize(
    "form", ["scan", pytest.param("loop", marks=thorough), pytest.param("remat", marks=exhaustive)]
)
def test_adapters_keep_no_float_weight(rng, form, axis):
    w, _ = weight(rng, (768, 768), "nf4", 64, axis=axis)
    pair = np.zeros((768, 8), "f"), np.zeros((8, 768), "f")

    def layer(x, own):
        (a, b), w = own
        return jnp.tanh((float_io.project if axis else ops.linear)(x, w) + x @ a @ b), None

    def loss(pairs, weights, x):
        if form == "loop":
            layers = zip(pairs, weights, strict=True)
            return functools.reduce(lambda x, own: layer(x, own)[0], layers, x).sum()
        step = jax.checkpoint(layer) if form == "remat" else layer
        return lax.scan(step, x, (pairs, weights))[0].sum()

    given = ([pair] * 12, [w] * 12) if form == "loop" else stack_of((pair, w), 12)
    assert share_of_floats(loss, *given, np.zeros((16, 768), "f"), values=12 * w.size) <= 0.35


@thorough
def test_small_weights_and_experts_keep_no_float_weight(rng):
    w, _ = weight(rng, (256, 256), "nf4", 64)
    x, route = np.zeros((16, 256), "f"), np.arange(16, dtype=np.int32)

    def chain(x, weights):
        return functools.reduce(lambda x, w: jnp.tanh(float_io.project(x, w)), weights, x).sum()

    def routed(x, weights, route):
        return jnp.tanh(by_expert(float_io.project, x, (weights,), route)).sum()

    assert share_of_floats(chain, x, [w] * 16, values=16 * w.size) <= 0.35
    assert share_of_floats(routed, x, stack_of(w, 16), route, values=16 * w.size) <= 0.35


@thorough
def test_a_scanned_model_keeps_no_copy_of_its_codes(rng):
    def model(stack, x):
        return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stack)[0]

    stack, x = np.float32(rng.normal(size=(16, 256, 256))) / 16, np.ones((4, 256), "f")
    qmodel = jqnn.quantize_model(model, [x], "nf4", variables=stack)
    assert share_of_floats(lambda x, m: m(x).sum(), x, qmodel, values=stack.size) <= 0.3
