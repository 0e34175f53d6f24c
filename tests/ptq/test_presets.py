"""The presets whose layers take and give floats, on plain layers and on a language model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqnn
from tests import models
from tests import transformers as lm

# The least SQNR in dB of one layer with normal weights and inputs.
PRESETS = {"w8": 40, "w8a8-dynamic": 37, "w4": 19, "w4a8-dynamic": 19, "w4-accurate": 18, "fp8": 26}
RANDOM = np.random.default_rng(0)
W, X = (RANDOM.normal(size=shape).astype(np.float32) for shape in ((200, 24), (80, 200)))


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.thorough) for name in names]


def sqnr(expected, found):
    return jqnn.compare(expected, found).sqnr_db


@pytest.mark.sampled(thorough=3)
@pytest.mark.thorough
@pytest.mark.parametrize(
    "preset", ["w8a8-dynamic", "w4", *slow("w8", "w4a8-dynamic", "w4-accurate", "fp8")]
)
def test_each_preset_on_a_convolution_and_a_linear_layer(preset, tmp_path):
    random = np.random.default_rng(1)
    shapes = {"conv": (3, 3, 4, 50), "fc": (200, 24), "bias": (1, 24)}
    params = {name: random.normal(size=s).astype(np.float32) for name, s in shapes.items()}

    def model(p, x):
        numbers = ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(x, p["conv"], (2, 2), "SAME", None, None, numbers, 2)
        return y.reshape(-1, 200) @ p["fc"] + p["bias"]

    x, unseen = random.normal(size=(2, 70, 4, 4, 8)).astype(np.float32)
    qmodel = jqnn.quantize_model(model, [x], preset, variables=params)
    assert PRESETS[preset] - 4 < sqnr(model(params, unseen), qmodel(unseen)) < PRESETS[preset] + 8
    assert {n: layer.weight.shape for n, layer in qmodel.layers.items()} == {
        "conv": shapes["conv"],
        "fc": shapes["fc"],
    }
    assert qmodel.summary().integer_share == ("a8" in preset)
    jqnn.save(qmodel, tmp_path / "model")
    np.testing.assert_array_equal(jqnn.load(tmp_path / "model")(unseen), qmodel(unseen))


@pytest.mark.sampled(thorough=2)
@pytest.mark.thorough
@pytest.mark.parametrize("dtype", ["int4", "nf4", *slow("int2", "mxfp4", "mxfp8", "float8_e5m2")])
def test_a_weight_only_layer_multiplies_by_its_codes(dtype):
    weights = {"dtype": dtype, "granularity": "block"}
    recipe = {
        "default": {"weights": weights, "activations": {"mode": "float"}, "correct_bias": False}
    }
    qmodel = jqnn.quantize_model(lambda x: x @ W, [0 * X], recipe)
    weight = qmodel.layers["linear_0"].weight
    assert str(weight.dtype) == dtype
    expected = X.astype(np.float64) @ np.asarray(jqnn.dequantize(weight), np.float64)
    assert sqnr(expected, qmodel(X)) > 100


@pytest.mark.thorough
def test_dynamic_activations_give_each_token_its_own_range():
    qmodel = jqnn.quantize_model(lambda x: x @ W, [0 * X], "w8a8-dynamic")
    x = X[:3] * np.float32([[1e-6], [1], [1e6]])
    assert min(map(sqnr, x @ W, qmodel(x))) > 35


def test_four_bits_in_groups_take_at_most_4_4_bits_in_a_file(tmp_path):
    w = np.random.default_rng(0).normal(size=(576, 512)).astype(np.float32)
    qmodel = jqnn.quantize_model(lambda x: x @ w, [np.zeros((1, 576))], "w4")
    jqnn.save(qmodel, tmp_path / "model")
    assert 4 < (tmp_path / "model").stat().st_size * 8 / w.size <= 4.4
    assert qmodel.nbytes * 8 / w.size <= 4.4


@pytest.mark.thorough
def test_rescaling_rescues_a_layer_with_outlier_channels():
    loud = np.where(np.arange(200) % 50 == 0, 100, 1).astype(np.float32)
    w, x = W / loud[:, None], X * loud[None]
    unseen = np.random.default_rng(5).normal(size=X.shape).astype(np.float32) * loud[None]

    def quality(rescale):
        recipe = {
            "default": {"activations": {"mode": "dynamic"}, "rescale": rescale},
            "check": False,
        }
        qmodel = jqnn.quantize_model(lambda x: x @ w, [x], recipe)
        assert (qmodel.layers["linear_0"].input_gain is None) == (rescale == "none")
        return sqnr(unseen @ w, qmodel(unseen))

    assert quality("smooth") > quality("none") + 10


@pytest.mark.sampled(quick=0, thorough=1)
@pytest.mark.parametrize("preset", ["w4", *slow("w8a8", "w8a8-dynamic", "w4-accurate")])
def test_a_tied_head_keeps_8_bits_and_is_held_once(preset):
    params = lm.weights()

    def model(p, tokens):
        return lm.logits_of(p, p["table"][tokens]) * 0.25

    qmodel = jqnn.quantize_model(model, [lm.tokens(8, 16)], preset, variables=params)
    assert list(qmodel.layers) == ["table"]
    assert qmodel.layers["table"].weight.dtype == jnp.int8
    assert qmodel.nbytes < 1.6 * params["table"].size
    unseen = lm.tokens(4, 16, seed=2)
    assert sqnr(model(params, unseen), qmodel(unseen)) > 30


@pytest.mark.thorough
def test_an_untied_embedding_is_a_layer_and_its_head_keeps_8_bits():
    params = lm.weights(tied=False)

    def model(p, tokens):
        return lm.logits_of(p, jnp.take(p["table"], tokens, axis=0))

    qmodel = jqnn.quantize_model(model, [lm.tokens(2, 4)], "w4", variables=params)
    assert [(x.name, x.op, x.weight_dtype) for x in qmodel.summary().layers] == [
        ("table", "embed", "int4"),
        ("head", "linear", "int8"),
    ]
    ids = np.int32([[3, -1, 0, lm.WORDS]])
    rows = np.asarray(jqnn.dequantize(qmodel.layers["table"].weight))
    found = qmodel.intermediates(ids)["table"][0]
    np.testing.assert_array_equal(found[:3], rows[ids[0, :3]])
    assert np.isnan(found[3]).all()  # as `jnp.take` gives

    skipping = {"rules": [{"match": ":embeddings", "skip": True}]}
    assert list(
        jqnn.quantize_model(model, [lm.tokens(2, 4)], skipping, variables=params).layers
    ) == ["head"]


@pytest.mark.thorough
def test_layers_that_pass_codes_and_floats_work_together_and_report():
    params = {"a": W, "b": W.T.copy(), "c": W[::-1].copy()}

    def model(p, x):
        return jax.nn.relu(jax.nn.relu(x @ p["a"]) @ p["b"]) @ p["c"]

    recipe = {"rules": [{"match": "b", "weights": {"dtype": "int4", "granularity": "block"}}]}
    qmodel = jqnn.quantize_model(model, [X], recipe, variables=params)
    found = jqnn.report(model, qmodel, [X], variables=params).layers
    assert [(layer.weight_bits, layer.input_bits) for layer in found] == [(4, 8), (8, 8), (8, 8)]
    assert 15 < found[0].sqnr_alone_db < 30 < found[1].sqnr_alone_db


def test_nan_before_a_dynamic_layer_is_named():
    with pytest.raises(ValueError, match="NaN or infinity, first in the input of layer 'linear_0'"):
        jqnn.quantize_model(lambda x: jnp.log(x) @ W, [X], "w8a8-dynamic")


def test_a_block_size_alone_asks_for_blocks():
    recipe = {"default": {"weights": {"block_size": 50}, "activations": {"mode": "float"}}}
    qmodel = jqnn.quantize_model(lambda x: x @ W, [X], recipe)
    assert qmodel.layers["linear_0"].weight.qparams.scale.shape == (4, 24)


@pytest.mark.parametrize("hidden", [-np.inf, -1e9, -20])
def test_masks_and_rotary_angles_are_no_embeddings(hidden):
    mask = np.where(np.tri(200, 24, dtype=bool), 0, hidden).astype(np.float32)
    cosines = np.cos(np.arange(200 * 24, dtype=np.float32)).reshape(200, 24)

    def model(x, places):
        scores = x @ W * jnp.asarray(cosines)[places] + jnp.asarray(mask)[places]
        return jax.nn.softmax(scores)

    assert list(jqnn.quantize_model(model, [(X, np.arange(80))], "w4").layers) == ["linear_0"]


def test_more_bits_than_a_preset_has_widen_its_type():
    recipe = jqnn.Recipe.load("w4").to_dict() | {"rules": [{"match": "*", "weights": {"bits": 8}}]}
    assert sqnr(X @ W, jqnn.quantize_model(lambda x: x @ W, [X], recipe)(X)) > 40
    with pytest.raises(ValueError, match=r"layer 'linear_0': bits must be .* got 8"):
        jqnn.quantize_model(
            lambda x: x @ W, [X], {"default": {"weights": {"dtype": "int4", "bits": 8}}}
        )


@pytest.mark.thorough
def test_rescaled_models_stack_whatever_their_data(tmp_path):
    loud = X * np.where(np.arange(200) % 50 == 0, 100, 1).astype(np.float32)[None]
    qmodels = [jqnn.quantize_model(lambda x: x @ W, [x], "w8a8-dynamic") for x in (0 * X, loud)]
    ensemble = jqnn.stack(qmodels)
    assert sqnr(qmodels[1](loud), jax.vmap(lambda qmodel: qmodel(loud))(ensemble)[1]) > 100
    with pytest.raises(TypeError, match="stack of 2 models"):
        jqnn.save(ensemble, tmp_path / "model")


@pytest.mark.sampled(quick=0)
@pytest.mark.parametrize("mode", ["static", *slow("float", "dynamic")])
def test_four_bits_are_rounded_alike_however_they_are_stored(mode):
    def model(x):
        return jax.nn.relu(jax.nn.relu(x @ W) @ W.T[:, :24]) @ W[:24]

    def codes(**storage):
        weights = {"observer": "mse", "rounding": "gptq", **storage}
        recipe = {"default": {"weights": weights, "activations": {"mode": mode}}}
        layers = jqnn.quantize_model(model, [X], recipe).layers.values()
        return np.concatenate([np.ravel(layer.weight.values) for layer in layers])

    np.testing.assert_array_equal(codes(bits=4), codes(dtype="int4"))


@pytest.mark.sampled(quick=1)
@pytest.mark.parametrize(
    ("weights", "activations", "least"),
    [({"bits": 16}, {"bits": 16}, 80), ({}, {"dtype": "int16", "mode": "dynamic"}, 42)],
)
def test_sixteen_bits(weights, activations, least, tmp_path):
    recipe = {"default": {"weights": weights, "activations": activations}}
    qmodel = jqnn.quantize_model(lambda x: x @ W, [X], recipe)
    assert (qmodel.summary().layers[0].input_dtype, qmodel.summary().integer_share) == ("int16", 1)
    assert sqnr(X @ W, qmodel(X)) > least
    jqnn.save(qmodel, tmp_path / "model")
    np.testing.assert_array_equal(jqnn.load(tmp_path / "model")(X), qmodel(X))


@pytest.mark.parametrize(
    ("positions", "options"),
    [
        (lambda t, n: t[:n], {"shapes": "b, 200", "constraints": ["b <= 200"]}),
        (lambda t, n: t[:80], {"shapes": "80, 200"}),
        (lambda t, n: jax.lax.dynamic_slice_in_dim(t, jnp.abs(n - 70), 80), {"shapes": "80, 200"}),
    ],
    ids=["open size", "fixed size", "start from data"],
)
def test_a_sliced_table_is_quantized(positions, options):
    params = {"positions": (W @ W.T / 5), "w": W}

    def model(p, x):
        size = x.shape[0] if "constraints" in options else (x[0] > 0).sum()
        return (x + positions(jnp.asarray(p["positions"]), size)) @ p["w"]

    qmodel = jqnn.quantize_model(model, [X], "w8", variables=params, **options)
    assert qmodel.layers["positions"].weight.dtype == jnp.int8
    assert qmodel.nbytes < 0.3 * sum(x.nbytes for x in params.values())
    assert sqnr(model(params, X), qmodel(X)) > 35


@pytest.mark.parametrize("mode", ["static", "dynamic"])
def test_the_summary_shows_narrow_inputs_and_the_packed_size(mode):
    recipe = {
        "default": {"weights": {"bits": 4}, "activations": {"mode": mode}},
        "rules": [{"match": ":last", "activations": {"bits": 5}}],
    }
    qmodel = jqnn.quantize_model(models.mlp, [models.normal(0, 64, 16)], recipe)
    summary = qmodel.summary()
    *others, last = (layer.input_bits for layer in summary.layers)
    assert (set(others), last) == ({None}, 5)
    assert summary.packed_nbytes == qmodel.packed_nbytes < summary.nbytes
    assert "5 bits  4 bits" in str(summary).replace("   ", "  ")
    assert " in a file." in str(summary)


def test_a_setting_at_the_top_of_a_recipe_is_told_where_it_goes():
    with pytest.raises(ValueError, match=r"unknown key 'weights'\. It goes under 'default'"):
        jqnn.Recipe.from_dict({"weights": {"bits": 4}})
