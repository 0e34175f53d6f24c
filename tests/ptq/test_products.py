"""Products of two activations, as in attention."""

import jax
import numpy as np
import pytest

import jqnn
from tests import transformers as lm
from tests.models import normal

SLOW = pytest.mark.thorough
PARAMS = {"attention": {"qkv": normal(0, 3, 32, 32) / 6}}
X, UNSEEN = normal(1, 128, 12, 32), normal(2, 16, 12, 32)


def sqnr(expected, found):
    return jqnn.compare(expected, found).sqnr_db


def attention(p, x):
    q, k, v = jax.numpy.einsum("btd,nde->nbte", x, p["attention"]["qkv"])
    return jax.nn.softmax(q @ k.swapaxes(1, 2) / 6) @ v


def asking(preset, **rule):
    recipe = jqnn.Recipe.load(preset).to_dict()
    return recipe | {"rules": [*recipe["rules"], {"match": ":products", **rule}]}


@pytest.mark.sampled(quick=0)
@pytest.mark.parametrize(
    ("recipe", "dtype", "least"),
    [
        (asking("w8a8"), "int8", 30),
        pytest.param(asking("w8a8-dynamic"), "int8", 33, marks=SLOW),
        pytest.param(
            asking("w8", activations={"mode": "dynamic", "dtype": "fp8"}), "fp8", 24, marks=SLOW
        ),
    ],
    ids=["static", "dynamic", "fp8"],
)
def test_both_products_are_quantized_when_asked(recipe, dtype, least, tmp_path):
    qmodel = jqnn.quantize_model(attention, [X], recipe, variables=PARAMS)
    assert [(x.name, x.input_dtype, x.weight_dtype) for x in qmodel.summary().layers[1:]] == [
        ("attention/product", dtype, dtype),
        ("attention/product:1", dtype, dtype),
    ]
    assert qmodel.summary().integer_share == (dtype == "int8")
    spoiled = UNSEEN.copy()
    spoiled[0, 0, 0] = np.nan
    found = qmodel(spoiled)
    assert np.isnan(found[0]).all()
    assert sqnr(attention(PARAMS, UNSEEN)[1:], found[1:]) > least
    jqnn.save(qmodel, tmp_path / "model")
    np.testing.assert_array_equal(jqnn.load(tmp_path / "model")(spoiled), found)


@pytest.mark.parametrize(
    ("recipe", "why"),
    [
        (asking("w8"), "products=True has no effect: activations.mode is float"),
        (asking("w8a8", weights={"bits": 4}), "'attention/product' has no weights"),
        ({"rules": [{"match": "*/product", "activations": {"bits": 4}}]}, "without products: true"),
    ],
)
def test_a_setting_that_no_product_reads_is_refused(recipe, why):
    with pytest.raises(ValueError, match=why):
        jqnn.quantize_model(attention, [X], recipe, variables=PARAMS)


def test_an_int8_cache_is_multiplied_as_it_is():
    def step(x, cache):
        return cache.attend(x)

    x = UNSEEN.reshape(16, 12, 4, 8)
    cache = jqnn.KVCache.create(16, 20, 2, 8, "int8").append(x[:, :, :2], x[:, :, 2:])
    recipe = {"default": {"products": True, "activations": {"mode": "dynamic"}}}
    qmodel = jqnn.quantize_model(step, [(x, cache)], recipe)
    assert qmodel.summary().integer_share == 1
    assert sqnr(step(x, cache), qmodel(x, cache)) > 38
    steps = jqnn.graph.jaxpr.operations(jax.make_jaxpr(qmodel)(x, cache))
    widened = (types[0] for name, types in steps if name == "convert_element_type")
    assert not any(each == (cache.keys.shape, np.int8) for each in widened)


@SLOW
def test_each_step_of_a_scan_has_its_own_ranges():
    params, tokens = lm.weights(), lm.tokens(8, 16)
    qmodel = jqnn.quantize_model(
        lm.scanned, [tokens], {"default": {"products": True}}, variables=params
    )
    assert qmodel.summary().integer_share == 1
    rows = jqnn.report(lm.scanned, qmodel, [tokens], variables=params).layers
    products = {row.name: row for row in rows if row.op == "dot"}
    assert sorted(products)[:3] == [f"blocks/product:1@{step}" for step in range(3)]
    assert all(row.sqnr_alone_db > 30 and row.input_clipped < 0.01 for row in products.values())
