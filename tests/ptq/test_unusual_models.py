"""Models on which a simple rule for quantizing loses accuracy without a word."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jqnn
from tests import models
from tests.models import normal, weight
from tests.oracles.cases import RUNTIMES

ROWS = normal(0, 64, 16)


def sqnr_db(model, x, recipe="w8a8"):
    return jqnn.compare(model(x), jqnn.quantize_model(model, [x], recipe)(x)).sqnr_db


@pytest.mark.thorough
@pytest.mark.parametrize(
    "middle",
    [
        lambda h: (h * jnp.array([[1.0] * 4 + [1e4] * 4]))[:, :4],
        lambda h: jnp.where(np.arange(2)[None, None] > 0, h.reshape(-1, 4, 2), -jnp.inf).max(2),
        lambda h: jnp.log(h[:, :4] ** 2 + 1e-6).clip(-4) + 4,
    ],
    ids=["a slice of small channels", "a masked maximum", "a logarithm"],
)
def test_ranges_suit_what_the_next_layer_reads(middle):
    assert sqnr_db(lambda x: middle(x @ weight(0, 16, 8)) @ weight(1, 4, 4), ROWS) > 25


@pytest.mark.sampled(thorough=2)
@pytest.mark.thorough
@pytest.mark.parametrize("numerics", RUNTIMES[1:])
def test_a_recipe_gives_the_integers_of_its_runtimes_ops(numerics):
    def model(x):
        return jax.nn.leaky_relu(x @ weight(0, 16, 8), 0.1) @ weight(1, 8, 4)

    qmodel = jqnn.quantize_model(model, [ROWS], {"numerics": numerics})
    first, second = qmodel.layers.values()
    hidden, settings = qmodel.intermediates(ROWS)["linear_0"], {"numerics": numerics}
    x = jqnn.quantize(ROWS, jqnn.choose_qparams(ROWS), **settings)
    y = jqnn.ops.linear(x, first.weight, first.bias, out_qparams=hidden.qparams, **settings)
    jqnn.testing.assert_equal(y, hidden)
    out = jqnn.choose_qparams(jax.nn.leaky_relu(jnp.asarray(ROWS) @ weight(0, 16, 8), 0.1))
    y = jqnn.ops.leaky_relu(y, 0.1, out_qparams=out, **settings)
    expected = jqnn.ops.linear(y, second.weight, second.bias, **settings)
    np.testing.assert_allclose(qmodel(ROWS), expected, atol=1e-5)


@pytest.mark.thorough
def test_a_branch_on_a_size_is_not_taken_wrongly():
    def model(x):
        return models.mlp(x) * (2 if x.shape[0] % 2 == 0 else 1)

    with pytest.warns(UserWarning, match=r"takes only float32\[64, 16\].*branches on a size"):
        assert sqnr_db(model, ROWS) > 25
    with pytest.raises(ValueError, match=r"another branch for batch 1 with \(4, 16\)"):
        jqnn.quantize_model(model, [ROWS[:3], ROWS[:4]])


def test_a_reshape_to_a_fixed_size_fixes_the_batch():
    with pytest.warns(UserWarning, match=r"takes only float32\[4, 16\].*it reshapes"):
        jqnn.quantize_model(lambda x: models.mlp(x.reshape(4, 16)), [ROWS[:4]])


def test_interpolation_weights_are_not_a_layer():
    def model(x):
        return jax.image.resize(x @ weight(0, 4, 4), (x.shape[0], 8, 4), "linear")

    assert list(jqnn.quantize_model(model, [ROWS.reshape(64, 4, 4)]).layers) == ["linear_0"]


@pytest.mark.thorough
def test_attention_keeps_the_name_of_its_value_layer():
    model = nnx.MultiHeadAttention(2, 4, decode=False, rngs=nnx.Rngs(0))
    with jax.numpy_rank_promotion("allow"):
        qmodel = jqnn.quantize_model(model, [ROWS.reshape(64, 4, 4)])
    assert set(qmodel.layers) == {"query", "key", "value", "out"}


@pytest.mark.thorough
def test_a_recurrent_layer_is_not_mistaken_for_training():
    model = nnx.RNN(nnx.GRUCell(4, 4, rngs=nnx.Rngs(0)))
    with jax.numpy_rank_promotion("allow"):
        assert 30 < sqnr_db(model, ROWS.reshape(64, 4, 4)) < 60


def test_a_float_embedding_table_is_reported():
    def model(ids):
        return jnp.asarray(normal(0, 16, 999))[:, ids].T @ weight(1, 16, 4)

    with pytest.warns(UserWarning, match="no embedding of whole rows"):
        jqnn.quantize_model(model, [np.arange(9)])


def test_constant_data_is_noticed_behind_a_float_step():
    with pytest.warns(UserWarning, match=r"every input is constant \(0\)"):
        jqnn.quantize_model(lambda x: models.mlp(x - ROWS[:1]), [0 * ROWS])


def test_arguments_that_are_not_arrays_get_a_hint():
    with pytest.raises(ValueError, match=r"bind a flag with functools\.partial"):
        jqnn.quantize_model(lambda x, train: -x if train else x, [(ROWS, False)])
