"""Attention against Flax's own. With 16 bits, rounding hides no other difference."""

import functools

import chex
import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jqnn
from jqnn import linen as qlinen
from jqnn import nnx as qnn
from tests.models import normal

thorough, exhaustive = pytest.mark.thorough, pytest.mark.exhaustive
FINE = {"weights": {"dtype": "int16"}, "activations": {"mode": "float"}}
X, MEMORY = normal(0, 2, 5, 8), normal(1, 2, 3, 6)
MASK = (normal(2, 2, 1, 5, 3) > 0) | (np.arange(3) == 1)
KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def _as_flax_needs_it():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def numpy_init(key, shape, dtype):
    return jax.numpy.asarray(np.random.default_rng(shape).normal(0, 0.4, shape), dtype)


def flax_layer(*sizes, **options):
    options = {"kernel_init": numpy_init, "bias_init": numpy_init, "decode": False} | options
    return nnx.MultiHeadAttention(*sizes, **options, rngs=nnx.Rngs(0))


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_nnx_with_grouped_heads_another_sequence_and_a_mask():
    flax = flax_layer(4, 8, 12, 7, 2, 6, normalize_qk=True)
    layer = qnn.MultiHeadAttention.from_float(flax, **FINE)
    run = nnx.jit(lambda layer: layer(X, MEMORY, 2 * MEMORY, mask=MASK))
    assert_close(run(layer), run(flax))


@thorough
def test_nnx_starts_with_flaxs_parameters_and_has_its_gradients_and_dropout():
    options = {"dropout_rate": 0.3, "deterministic": False, "decode": False}
    flax = nnx.MultiHeadAttention(2, 8, **options, rngs=nnx.Rngs(0, dropout=1))
    layer = qnn.MultiHeadAttention(2, 8, **options, **FINE, rngs=nnx.Rngs(0, dropout=1))
    chex.assert_trees_all_equal(*(nnx.state(each, nnx.Param) for each in (layer, flax)))
    slopes = nnx.jit(nnx.grad(lambda layer: (layer(X, is_causal=True) * X).sum()))
    chex.assert_trees_all_close(slopes(layer), slopes(flax), atol=2e-3)


@thorough
def test_linen_takes_flaxs_variables():
    options = {"qkv_features": 12, "out_features": 7, "normalize_qk": True}
    flax = nn.MultiHeadDotProductAttention(2, **options, bias_init=numpy_init)
    variables = jax.jit(flax.init)(KEY, X, MEMORY)
    own = qlinen.MultiHeadAttention(2, **options, **FINE, bias_init=numpy_init)
    chex.assert_trees_all_equal(jax.jit(own.init)(KEY, X, MEMORY), variables)

    def run(module, variables):
        given = {"mask": MASK, "sow_weights": True, "mutable": "intermediates"}
        return jax.jit(functools.partial(module.apply, **given))(variables, X, MEMORY)

    integer = qlinen.to_integer(own, variables, X, MEMORY)
    chex.assert_trees_all_close(run(own, integer), run(flax, variables), atol=1e-3)


@exhaustive
def test_both_libraries_give_the_same_integers():
    flax, options = flax_layer(2, 8), {"weights": {"bits": 6, "learn": True}, "outputs": {}}
    params = {"params": nnx.to_pure_dict(nnx.state(flax, nnx.Param))}
    module, variables = qlinen.MultiHeadAttention.from_float(
        nn.MultiHeadAttention(2).bind(params), **options
    )
    variables |= module.apply(variables, X, mutable="ranges")[1]
    layer = qnn.MultiHeadAttention.from_float(flax, **options)
    layer(X)
    layer.eval()
    found = qnn.to_integer(layer)(X)
    assert jqnn.compare(flax(X), jqnn.dequantize(found)).sqnr_db > 22
    twin = module.apply(qlinen.to_integer(module, variables, X), X)
    for other in (twin, layer(X).codes, module.apply(variables, X).codes):
        np.testing.assert_array_equal(other.values, found.values)


@exhaustive
def test_decoding_in_pieces_equals_a_causal_call():
    flax = flax_layer(2, 8)
    expected, pieces = flax(X, is_causal=True), (X[:, :3], X[:, 3:4], X[:, 4:])
    layer = qnn.to_integer(qnn.MultiHeadAttention.from_float(flax, **FINE))
    with pytest.raises(ValueError, match="call init_cache first"):
        layer(X, decode=True)
    layer.init_cache(X.shape)
    step = nnx.jit(lambda layer, x: layer(x, decode=True))
    assert_close(np.concatenate([step(layer, x) for x in pieces], 1), expected)
    with pytest.raises(ValueError, match="holds 5 positions, but this needs 6"):
        layer(pieces[1], decode=True)
    assert np.isnan(step(layer, pieces[1])).all()
    with pytest.raises(ValueError, match="a QModel keeps no state"):
        qnn.to_integer(nnx.view(layer, decode=True), X)

    module, found = qlinen.MultiHeadAttention(2, decode=True, **FINE), []
    variables = module.init(KEY, X) | {"params": nnx.to_pure_dict(nnx.state(flax, nnx.Param))}
    variables = qlinen.to_integer(module, variables, pieces[1])
    for x in pieces:
        y, cache = module.apply(variables, x, mutable="cache")
        found, variables = [*found, y], variables | cache
    assert_close(np.concatenate(found, 1), expected)


def attention(**options):
    return qnn.MultiHeadAttention(2, 8, **options, kernel_init=numpy_init, rngs=nnx.Rngs(0))


BAD = {
    "num_heads=2 must divide qkv_features=7": lambda: attention(qkv_features=7),
    "num_kv_heads=3 must divide num_heads=2": lambda: attention(num_kv_heads=3),
    "products=True has no effect": lambda: attention(**FINE, products=True),
    "products: clip=2.0 has no effect": lambda: attention(products={"mode": "dynamic", "clip": 2}),
    "inputs_v needs inputs_k": lambda: attention()(X, None, X),
    "with one batch": lambda: attention()(X, X[:1]),
    r"mask must broadcast to.*\(2, 2, 5, 5\)": lambda: attention(**FINE)(X, mask=MASK),
    "layer has attention_fn=": lambda: qnn.MultiHeadAttention.from_float(
        flax_layer(2, 8, attention_fn=max)
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_the_error_names_the_argument(message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(BAD[message])
