"""A setting has an effect, or is refused by name."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqnn
from jqnn.spec.recipe import presets
from jqnn.spec.rules import Roles, layer_specs, with_layers
from tests.models import normal, unchecked, weight

X, IDS = normal(0, 64, 16), np.arange(64, dtype="int32") % 20
PARAMS = {"a": weight(0, 16, 32), "b": weight(1, 32, 4)}
TEXT = {"table": normal(2, 20, 16), "a": weight(0, 16, 32), "head": weight(1, 32, 20)}


def mlp(params, x):
    return jax.nn.relu(x @ params["a"]) @ params["b"]


def text(params, ids):
    return jax.nn.relu(jnp.asarray(params["table"])[ids] @ params["a"]) @ params["head"]


def sweep(recipe, over, **options):
    return jqnn.sweep(mlp, [X], recipe, over=over, variables=PARAMS, **options)


def quantized(recipe):
    return jqnn.quantize_model(mlp, [X], recipe, variables=PARAMS)


@pytest.mark.parametrize(
    ("recipe", "key", "values"),
    [
        ("w8a8", "activations.percentile", [99, 99.9]),
        ("w8a8-dynamic", "activations.clip", [0.5, 1]),
        ("w4", "activations.bits", [4, 8]),
        ("w4", "b:activations.bits", [8]),
        ("w8a8", "activations.momentum", [0.5, 0.9]),
        ("w8a8", "weights.learn", [True, False]),
        ("w8a8", "samples", [8, 64]),
        ("w8", "samples", [8, 64]),
        ("w4", "numerics", ["onnx", "litert"]),
        ("w8a8-dynamic", "fuse_activations", ["runtime", "all"]),
        ("w8a8", "fuse_activations", ["runtime", "all"]),
        ("fp8", "weights.symmetric", [True, False]),
        ("w4a8", "weights.bits", [2, 4]),  # rules decide for both layers
        ("w8a8", ":head:weights.bits", [4]),
        ("w8a8", "a:equalize", [False, True]),
        ({"rules": [{"match": "a", "skip": True}]}, "a:weights.bits", [4, 8]),
    ],
)
def test_a_sweep_that_would_give_equal_rows_is_refused(recipe, key, values):
    with pytest.raises(ValueError, match=rf"over\['{re.escape(key)}'\]=.* has no effect"):
        sweep(recipe, {key: values})


def test_a_sweep_over_data_that_the_recipe_never_reads_is_refused():
    with pytest.raises(ValueError, match=r"over\['calibration'\] has no effect"):
        sweep("w8", {"calibration": [[X[:8]], [X[8:]]]})


@pytest.mark.thorough
def test_a_sweep_widens_the_type_for_more_bits():
    swept = sweep("w4", {"weights.bits": [4, 8]})
    weights = [quantized(recipe).layers["a"].weight for recipe in swept.recipes]
    assert [(w.qparams.format.name, int(w.qparams.bits.max())) for w in weights] == [
        ("int4", 4),
        ("int8", 8),
    ]
    assert swept.sqnr_db[1] > swept.sqnr_db[0] + 20


@pytest.mark.thorough
def test_a_sweep_fuses_a_smooth_activation():
    def model(x):
        return jax.nn.gelu(x @ PARAMS["a"]) @ PARAMS["b"]

    apart, fused = jqnn.sweep(model, [X], over={"fuse_activations": ["runtime", "all"]}).sqnr_db
    assert fused > apart


@pytest.mark.thorough
def test_a_head_keeps_its_bits_when_the_rest_is_widened():
    swept = jqnn.sweep(text, [IDS], "w4", over={"weights.bits": [6]}, variables=TEXT)
    layers = jqnn.quantize_model(text, [IDS], swept.recipes[0], variables=TEXT).layers
    assert [int(layers[name].weight.qparams.bits.max()) for name in TEXT] == [6, 6, 8]


@pytest.mark.sampled(quick=0, thorough=1)
@pytest.mark.parametrize(
    ("recipe", "over"),
    [
        ("w8", {"weights.block_size": [4, 16]}),
        ("w8a8", {"weights.block_size": [4, 16]}),
        ("w4", {"weights.dtype": ["int4", "nf4"]}),
        ("w8a8", {"a:weights.bits": [2, 3], "a:weights.dtype": ["int4"]}),
        ({"default": {"weights": {"bits": 3}}}, {"weights.dtype": ["int8", "fp8"]}),
        (
            {"default": {"activations": {"percentile": 90}}},
            {"activations.observer": ["minmax", "percentile"]},
        ),
    ],
    ids=str,
)
def test_each_row_differs_and_is_what_its_recipe_gives(recipe, over):
    swept = sweep(recipe, over, metric=lambda y, _: y)
    assert len(np.unique(swept.sqnr_db)) == 2
    for found, each in zip(swept.metric.reshape(2, 64, 4), swept.recipes.flat, strict=True):
        np.testing.assert_allclose(found, quantized(unchecked(each))(X), atol=1e-5)


FLOAT, DYNAMIC = {"mode": "float"}, {"mode": "dynamic"}
OTHER_VALUES = {
    "dtype": "uint8",
    "bits": 4,
    "symmetric": True,
    "observer": "mse",
    "percentile": 90,
    "momentum": 0.5,
    "clip": 0.5,
}
IGNORED = [
    *(({"activations": FLOAT | {k: v}}, f"activations.{k}") for k, v in OTHER_VALUES.items()),
    *(
        ({"activations": DYNAMIC | {k: OTHER_VALUES[k]}}, f"activations.{k}")
        for k in ("observer", "percentile", "momentum", "clip")
    ),
    ({"activations": {"percentile": 90}}, "activations.percentile"),
    ({"activations": {"observer": "mse", "momentum": 0.5}}, "activations.momentum"),
    ({"weights": {"dtype": "nf4", "symmetric": False}}, "weights.symmetric"),
    ({"weights": {"dtype": "mxfp4", "granularity": "tensor"}}, "weights.granularity"),
    ({"weights": {"granularity": "channel", "block_size": 8}}, "weights.block_size"),
    ({"skip": True, "weights": {"bits": 4}}, "weights.bits"),
]


@pytest.mark.sampled(quick=11, thorough=2)
@pytest.mark.parametrize(("settings", "key"), IGNORED, ids=str)
def test_a_setting_that_no_layer_reads_is_refused(settings, key):
    with pytest.raises(ValueError, match=f"recipe default: {key}=.* has no effect"):
        quantized({"default": settings})
    with pytest.raises(ValueError, match=rf"recipe rules\[0\]: {key}=.* has no effect"):
        quantized({"rules": [{"match": "b", **settings}]})


@pytest.mark.parametrize(
    "recipe",
    [
        {"samples": 8},
        {"numerics": "litert", "default": {"activations": DYNAMIC}},
        {"fuse_activations": "all", "default": {"activations": FLOAT}},
    ],
    ids=lambda recipe: next(iter(recipe)),
)
def test_so_is_a_key_of_the_recipe_itself(recipe):
    with pytest.raises(ValueError, match=f"recipe: {next(iter(recipe))}=.* has no effect"):
        quantized(recipe)


@pytest.mark.parametrize(
    "settings",
    [
        {"activations": {"bits": 4}},
        {"weights": {"rounding": "gptq"}},
        {"rescale": "awq"},
        {"equalize": True},
        {"correct_bias": True},
    ],
    ids=str,
)
def test_an_embedding_table_takes_only_the_codes_of_its_weights(settings):
    recipe = {"rules": [{"match": ":embeddings", **settings}]}
    with pytest.raises(ValueError, match="has no effect: 'table' is an embedding table"):
        jqnn.quantize_model(text, [IDS], recipe, variables=TEXT)


def test_what_the_model_itself_rules_out_is_refused():
    w = weight(0, 16, 16)
    with pytest.raises(ValueError, match="equalize=True has no effect"):
        jqnn.quantize_model(lambda x: jnp.tanh(x @ w) @ w, [X], {"default": {"equalize": True}})


def test_a_setting_may_be_inherited_completed_or_switched_off():
    default = {"activations": {"percentile": 90, "clip": 0.9}, "weights": {"bits": 4}}
    rules = [
        {"match": "a", "activations": {"observer": "percentile"}},
        {"match": "b", "activations": FLOAT},
        {"match": "b", "skip": True, "correct_bias": False},
    ]
    layers = quantized({"default": default, "rules": rules, "check": False}).layers
    assert (abs(layers["a"].weight.values).max(), layers["b"].weight.dtype) == (7, np.float32)


@pytest.mark.thorough
def test_a_setting_needs_an_effect_in_only_one_entry_point():
    def entries(recipe):
        models = {"all": mlp, "first": lambda params, x: x @ params["a"]}
        return jqnn.quantize_model(models, dict.fromkeys(models, (X,)), recipe, variables=PARAMS)

    default = {"activations": {"percentile": 90}}
    with pytest.raises(ValueError, match=r"activations\.percentile=90\.0 has no effect"):
        entries({"default": default})
    rules = [{"match": "b", "activations": {"observer": "percentile"}}]
    with pytest.warns(UserWarning, match="far from float.* 'b' "):  # it clips a tenth of the values
        assert list(entries({"default": default, "rules": rules})) == ["all", "first"]


@pytest.mark.sampled(thorough=3)
@pytest.mark.thorough
@pytest.mark.parametrize("preset", presets())
def test_every_setting_of_a_preset_is_read(preset):
    recipe = jqnn.Recipe.load(preset).to_dict()
    recipe["rules"].append({"match": "*"})  # so that it is no preset
    assert list(jqnn.quantize_model(text, [IDS], recipe, variables=TEXT).layers) == list(TEXT)


CHANGES = {
    **{f"activations.{key}": value for key, value in OTHER_VALUES.items() if key != "dtype"},
    "activations.dtype": "float8_e5m2",
    "weights.dtype": "nf4",
    "weights.bits": 3,
    "weights.granularity": "tensor",
    "weights.block_size": 8,
    "weights.observer": "mse",
    "weights.clip": 0.5,
    "weights.rounding": "gptq",
    "equalize": True,
    "skip": True,
}


@pytest.mark.sampled(thorough=12)
@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["static", "dynamic", "float"])
@pytest.mark.parametrize("key", CHANGES)
def test_every_setting_changes_the_outputs_or_is_refused(mode, key):
    def outputs(part="", name=""):
        own = {"activations": {"mode": mode, "bits": 5}, "weights": {"bits": 4}}
        own["activations"] = FLOAT if mode == "float" else own["activations"]
        change = {part: {name: CHANGES[key]}} if name else {part: CHANGES[key]} if part else {}
        return quantized({"default": own, "rules": [{"match": "*", **change}], "check": False})(X)

    try:
        changed = outputs(*key.split("."))
    except ValueError as error:
        assert f"{key}=" in str(error)  # noqa: PT017
    else:
        assert not np.array_equal(changed, outputs())


@pytest.mark.parametrize(
    "settings",
    [
        {"equalize": True},
        {"activations": {"percentile": 90}},
    ],
    ids=str,
)
def test_training_refuses_what_it_does_not_use(settings):
    with pytest.raises(ValueError, match=r"recipe default: .* has no effect"):
        jqnn.prepare_qat(mlp, [X], {"default": settings}, variables=PARAMS)


@pytest.mark.thorough
def test_sensitivity_has_rows_only_for_the_layers_that_read_the_setting():
    recipe, over = {"rules": [{"match": "a", "activations": FLOAT}]}, {"activations.bits": [4]}
    assert jqnn.sensitivity(mlp, [X], recipe, over=over, variables=PARAMS).over["layer"] == ("b",)
    with pytest.raises(ValueError, match=r"over\['activations.bits'\]=4 has no effect"):
        jqnn.sensitivity(mlp, [X], "w4", over=over, variables=PARAMS)


@pytest.mark.parametrize(
    "weights", [{"dtype": "uint8", "bits": 4}, {"granularity": "block", "block_size": 8}]
)
def test_a_layer_gets_each_value_that_it_is_given(weights):
    recipe = with_layers(jqnn.Recipe.load("w4"), Roles(["a"]), {"a": {"weights": weights}})
    found = layer_specs(recipe, Roles(["a"]))["a"].weights
    assert {key: getattr(found, key) for key in weights} == weights
