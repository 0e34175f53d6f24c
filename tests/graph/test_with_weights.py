import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqnn
from tests import transformers
from tests.models import normal, weight

PICTURES = np.abs(normal(0, 4, 5, 5, 4))  # so that the zero point meets the weights' sums
PARAMS = {"conv": weight(0, 3, 3, 4, 8), "fc": weight(1, 72, 4)}


def net(params, x):
    y = jax.lax.conv_general_dilated(
        x, params["conv"], (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return y.reshape(x.shape[0], -1) @ params["fc"]


def quantized(preset, params=PARAMS):
    recipe = jqnn.Recipe.load(preset).to_dict()
    recipe["default"] |= {"correct_bias": False, "rescale": "none"}
    return jqnn.quantize_model(net, [PICTURES], recipe, variables=params)


@pytest.mark.thorough
@pytest.mark.parametrize(("preset", "names"), [("w8a8", ["fc"]), ("w4", ["conv", "fc"])])
def test_it_is_the_model_that_those_weights_would_give(preset, names):
    others = PARAMS | {name: 2 * PARAMS[name][::-1] for name in names}
    qmodel, expected = quantized(preset), quantized(preset, others)
    before = qmodel(PICTURES)
    changed = qmodel.with_weights({name: expected.layers[name].weight for name in names})
    np.testing.assert_array_equal(changed(PICTURES), expected(PICTURES))
    np.testing.assert_array_equal(qmodel(PICTURES), before)


@pytest.mark.thorough
def test_widths_under_vmap():
    qmodel = quantized("w8a8")

    def outputs(bits):
        qparams = jqnn.choose_qparams(PARAMS["conv"], symmetric=True, axis=-1, bits=bits)
        return qmodel.with_weights({"conv": jqnn.quantize(PARAMS["conv"], qparams)})(PICTURES)

    narrow, wide = jax.jit(jax.vmap(outputs))(jnp.int32([4, 8]))
    np.testing.assert_array_equal(wide, qmodel(PICTURES))
    np.testing.assert_array_equal(narrow, outputs(4))
    assert 10 < jqnn.compare(wide, narrow).sqnr_db < 30


@pytest.mark.sampled(quick=1)
@pytest.mark.parametrize("granularity", [{}, {"axis": -2, "block_size": 2}, {"axis": 0}])
def test_a_mixed_layer_takes_any_granularity(granularity):
    weights = {
        name: jqnn.quantize(w, jqnn.choose_qparams(w, **granularity)) for name, w in PARAMS.items()
    }
    expected = net({name: jqnn.dequantize(w) for name, w in weights.items()}, PICTURES)
    np.testing.assert_allclose(quantized("w8").with_weights(weights)(PICTURES), expected, atol=1e-5)


@pytest.mark.thorough
def test_stacked_layers_and_tables():
    tokens = transformers.tokens(2, 4)
    qmodel, other = (
        jqnn.quantize_model(transformers.scanned, [tokens], "w4", variables=transformers.weights(i))
        for i in (0, 1)
    )
    changed = qmodel.with_weights({name: layer.weight for name, layer in other.layers.items()})
    np.testing.assert_array_equal(changed(tokens), other(tokens))
    name, w = next((k, x.weight) for k, x in qmodel.layers.items() if x.weight.ndim == 3)
    with pytest.raises(ValueError, match="is stacked"):
        qmodel.with_weights({name: jqnn.requantize(w, jqnn.QParams(1.0, 0, w.qparams.dtype))})


def test_weights_that_do_not_fit():
    qmodel = quantized("w8a8")
    w = qmodel.layers["fc"].weight
    for wrong in (PARAMS["fc"], w.T, jqnn.requantize(w, jqnn.QParams(1.0, 0, "uint8"))):
        with pytest.raises(ValueError, match=r"weights\['fc'\] must be like"):
            qmodel.with_weights({"fc": wrong})
    with pytest.raises(KeyError, match="Did you mean 'fc'"):
        qmodel.with_weights({"fc1": w})


def scaled(w, gain):
    w = jqnn.dequantize(w) * jnp.asarray(gain, "float32")
    return jqnn.quantize(w, jqnn.choose_qparams(w, symmetric=True, axis=-1))


ONE_CHANNEL = np.float32([[[[1, 1, 4, 1, 1, 1, 1, 1]]]])


@pytest.mark.parametrize("gain", [4, 1 / 8, -1, ONE_CHANNEL], ids=str)
def test_weights_that_the_ranges_do_not_suit_are_refused(gain):
    qmodel = quantized("w8a8")
    with pytest.raises(ValueError, match=r"weights\['conv'\] is too far.*call quantize_model"):
        qmodel.with_weights({"conv": scaled(qmodel.layers["conv"].weight, gain)})


@pytest.mark.thorough
def test_traced_weights_that_the_ranges_do_not_suit_give_nan():
    qmodel = quantized("w8a8")

    def outputs(gain):
        return qmodel.with_weights({"conv": scaled(qmodel.layers["conv"].weight, gain)})(PICTURES)

    near, far = jax.jit(jax.vmap(outputs))(jnp.float32([1.05, 4]))
    assert jqnn.compare(1.05 * net(PARAMS, PICTURES), near).sqnr_db > 30
    assert np.isnan(far).all()


@pytest.mark.thorough
def test_traced_widths_that_do_not_exist_give_nan():
    def outputs(bits):
        qparams = jqnn.choose_qparams(PARAMS["conv"], symmetric=True, axis=-1, bits=bits)
        return qmodel.with_weights({"conv": jqnn.quantize(PARAMS["conv"], qparams)})(PICTURES)

    qmodel = quantized("w8a8")
    assert np.isnan(jax.vmap(outputs)(jnp.int32([2, 12]))).all((1, 2)).tolist() == [False, True]


def test_growth_adds_up_over_layers():
    def deep(params, x):
        for w in params:
            x = x @ w
        return x

    params = [weight(seed, 16, 16) for seed in range(5)]
    qmodel = jqnn.quantize_model(deep, [normal(0, 64, 16)], "w8a8", variables=params)
    with pytest.raises(ValueError, match="is too far"):
        qmodel.with_weights({n: scaled(layer.weight, 1.2) for n, layer in qmodel.layers.items()})
    (name, layer), (other, later), *_ = qmodel.layers.items()
    grown = qmodel.with_weights({name: scaled(layer.weight, 1.2)})
    for weights in ({name: scaled(layer.weight, 1.44)}, {other: scaled(later.weight, 1.2)}):
        with pytest.raises(ValueError, match="is too far"):
            grown.with_weights(weights)


@pytest.mark.parametrize("change", [lambda w: w + 0.012, lambda w: np.maximum(w, 0)])
def test_small_changes_of_one_sign_add_up(change):
    w, last = weight(0, 512, 16), weight(1, 16, 4)
    qmodel = jqnn.quantize_model(lambda x: x @ w @ last, [abs(normal(0, 64, 512))], "w8a8")
    new = jqnn.quantize(change(w), jqnn.choose_qparams(change(w), symmetric=True, axis=-1))
    with pytest.raises(ValueError, match="is too far"):
        qmodel.with_weights({next(iter(qmodel.layers)): new})


@pytest.mark.parametrize("bits", [2, 3, 4])
@pytest.mark.parametrize("axis", [None, -1])
def test_any_rounding_or_pruning_suits(bits, axis):
    qmodel, w = quantized("w8a8"), PARAMS["conv"]
    for kept in (w, w * (abs(w) > np.median(abs(w)))):
        q = jqnn.quantize(kept, jqnn.choose_qparams(kept, symmetric=True, axis=axis, bits=bits))
        jqnn.testing.assert_equal(qmodel.with_weights({"conv": q}).layers["conv"].weight, q)
