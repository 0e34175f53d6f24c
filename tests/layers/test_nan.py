"""Training lets NaN through to the loss, in its own example."""

import jax
import numpy as np
import pytest
from flax import nnx

import jqnn
from jqnn import nnx as qnn
from tests.models import normal, weight

X = normal(0, 8, 4)
SPOILED = np.where(np.arange(32).reshape(8, 4) == 9, np.float32(np.nan), X)


def assert_only_row_2_is_nan(found, clean):
    np.testing.assert_array_equal(found, np.where(np.arange(8)[:, None] == 2, np.nan, clean))


@pytest.mark.thorough
@pytest.mark.parametrize("train", [False, True])
def test_a_prepared_model(train):
    params = {"a": weight(0, 4, 8), "b": weight(1, 8, 3)}
    qat = jqnn.prepare_qat(lambda p, x: jax.nn.relu(x @ p["a"]) @ p["b"], [X], variables=params)

    def outputs(x, **changed):
        own = qat.params | {"model": params | changed}
        return qat.apply(own, qat.state, x, train=train)[0]

    assert_only_row_2_is_nan(outputs(SPOILED), outputs(X))
    diverged = np.where(params["a"] == params["a"].max(), np.float32(np.nan), params["a"])
    assert np.isnan(outputs(X, a=diverged)).all()


@pytest.mark.thorough
def test_layers_with_frozen_ranges():
    linear = qnn.Linear(4, 3, activation="relu", rngs=nnx.Rngs(0))
    model = nnx.Sequential(qnn.Quantize(), linear, qnn.Dequantize())
    model(X)
    model.eval()
    assert_only_row_2_is_nan(model(SPOILED), model(X))


@pytest.mark.parametrize("index", [8, -1])
def test_a_traced_index_past_the_table(index):
    embed, ids = qnn.Embed(8, 4, outputs=None, rngs=nnx.Rngs(0)), np.arange(8)
    for layer in (embed, qnn.to_integer(embed)):
        found = nnx.jit(lambda layer, ids: layer(ids))(layer, np.where(ids == 2, index, ids))
        assert_only_row_2_is_nan(found, layer(ids))
