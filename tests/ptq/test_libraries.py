"""Keras, Haiku and Equinox models, and the names of their layers."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqnn
from tests.models import normal, weight

pytestmark = pytest.mark.thorough
TOKENS, X = np.random.default_rng(0).integers(0, 50, (8, 9), "int32"), normal(0, 32, 16)


@pytest.fixture(autouse=True)
def _usual_promotion():
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@pytest.fixture
def keras():
    import keras

    keras.utils.set_random_seed(0)
    return keras


def test_keras_layers_have_their_own_names(keras):
    def tower(name):
        x = keras.Input((None, 16))
        return keras.Model(x, keras.layers.Dense(16, name="dense")(x), name=name)

    tokens = keras.Input((None,), dtype="int32")
    x = keras.layers.Embedding(50, 16, name="words")(tokens)
    x = keras.layers.MultiHeadAttention(2, 8, name="attention")(x, x)
    model = keras.Model(tokens, tower("a")(x) - tower("b")(x))
    qmodel = jqnn.quantize_model(model, [TOKENS[:, :6]], "w8")
    attention = (f"attention/{part}" for part in ("query", "key", "value", "attention_output"))
    assert list(qmodel.layers) == ["words/embeddings", *attention, "dense", "dense:1"]
    assert jqnn.compare(np.asarray(model(TOKENS)), qmodel(inputs=TOKENS)).sqnr_db > 30


def test_a_keras_model_trains_in_training_mode(keras):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.norm = (
                keras.layers.Dense(8, name="dense"),
                keras.layers.BatchNormalization(name="norm"),
            )

        def call(self, x, y):
            return self.norm(self.dense(x - 2 * y))

    model, batch = Net(), {"y": X[::-1] + 1, "x": X}
    with pytest.raises(ValueError, match="is not built: call it once"):
        jqnn.quantize_model(model, [batch], "w8")
    expected = model(**batch)
    with pytest.raises(ValueError, match="a Keras model holds its own weights"):
        jqnn.quantize_model(model, [batch], "w8", variables={})
    qat = jqnn.prepare_qat(model, [batch], "w8a8")
    assert jqnn.compare(expected, qat.convert(qat.params, qat.state)(**batch)).sqnr_db > 30
    trained, state = qat.apply(qat.params, qat.state, **batch, train=True)
    assert abs(trained.mean(0)).max() < 0.05 < abs(expected.mean(0)).max()
    assert np.any(state["model"]["norm/moving_mean"])
    assert not np.any(model.norm.moving_mean.numpy())


def test_haiku_layers_have_their_modules_names():
    import haiku as hk

    def forward(tokens, is_training):
        assert is_training is False
        return hk.Linear(4, name="head")(hk.Embed(50, 16, name="words")(tokens))

    net = hk.without_apply_rng(hk.transform(forward))
    params = net.init(jax.random.key(0), TOKENS, False)
    closed = jqnn.quantize_model(lambda tokens: net.apply(params, tokens, False), [TOKENS], "w8")
    assert list(closed.layers) == ["words", "head"]
    qmodel = jqnn.quantize_model(net.apply, [{"tokens": TOKENS}], "w8", variables=params)
    assert list(qmodel.layers) == ["words/embeddings", "head/w"]
    assert jqnn.compare(net.apply(params, TOKENS, False), qmodel(tokens=TOKENS)).sqnr_db > 30


def test_an_equinox_wrapper_is_no_part_of_a_name():
    model = eqx.filter_vmap(eqx.nn.MLP(16, 4, 8, 1, key=jax.random.key(0)))
    assert list(jqnn.quantize_model(model, [X], "w8").layers) == [
        "layers/0/weight",
        "layers/1/weight",
    ]


def test_names_from_the_name_stack():
    table = jnp.asarray(normal(0, 50, 16))

    def model(tokens):
        with jax.named_scope("encoder"):
            x = table[tokens]
            with jax.named_scope("up"):
                x = jnp.einsum("...c,cd->...d", x, weight(1, 16, 16))
        return jnp.einsum("btc,cd", jnp.tanh(x), weight(2, 16, 4))

    found = jqnn.quantize_model(model, [TOKENS], "w8").layers
    assert list(found) == ["encoder/embed_0", "encoder/up", "linear_0"]
