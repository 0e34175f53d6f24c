"""`iq4_nl` has uneven levels, which a negative scale turns round."""

import jax
import numpy as np
import pytest

import jqnn
from jqnn.core.formats import FORMATS

RANDOM = np.random.default_rng(0)
W, X = (RANDOM.normal(size=shape).astype(np.float32) for shape in ((64, 48), (1024, 64)))

pytestmark = pytest.mark.thorough


def recipe(**weights):
    weights = {"dtype": "iq4_nl", "block_size": 32, "observer": "mse", **weights}
    default = {"weights": weights, "activations": {"mode": "float"}, "correct_bias": False}
    return {"default": default, "check": False}


@pytest.mark.sampled(thorough=1)
@pytest.mark.parametrize("rounding", ["nearest", "gptq"])
def test_a_search_gains_by_both_signs(rounding):
    def sqnr(dtype):
        qmodel = jqnn.quantize_model(lambda x: x @ W, [X], recipe(dtype=dtype, rounding=rounding))
        return jqnn.compare(X @ W, qmodel(X)).sqnr_db

    assert sqnr("iq4_nl") > sqnr(list(FORMATS["iq4_nl"].codebook)) + 0.3


@pytest.mark.sampled(thorough=0)
def test_neighbours_stay_in_order():
    def below(weight):
        low, high = weight.neighbours(weight.rows)
        assert (weight.qparams.scale < 0).any()
        assert (low <= high).all()
        return low

    below.reads = "weights"
    qmodel = jqnn.quantize_model(lambda x: x @ W, [X], recipe(rounding=below))
    assert np.mean(jqnn.dequantize(qmodel.layers["linear_0"].weight) <= W) > 0.95


@pytest.mark.sampled(thorough=0)
def test_training_starts_from_the_same_codes():
    def model(p, x):
        return x @ p["w"]

    given = model, [X], "gguf-q4"
    expected = jqnn.quantize_model(*given, variables={"w": W}).layers["w"].weight
    qat = jqnn.prepare_qat(*given, variables={"w": W})
    found = qat.convert(qat.params, qat.state).layers["w"].weight
    jax.tree.map(np.testing.assert_array_equal, found, expected)
