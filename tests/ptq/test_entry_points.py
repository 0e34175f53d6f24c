"""Several functions over one copy of the weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jqnn

RANDOM = np.random.default_rng(0)
PARAMS = {n: (RANDOM.normal(size=(128, 128)) / 11).astype(np.float32) for n in ("cell", "out")}
X = RANDOM.normal(size=(32, 5, 128)).astype(np.float32)


def prefill(p, x):
    return jnp.tanh(x @ p["cell"]).sum(1)


def decode(p, x, cache):
    cache += jnp.tanh(x @ p["cell"])
    return cache @ p["out"], cache


MODELS = {"prefill": prefill, "decode": decode}
BATCHES = {"prefill": [X], "decode": [(X[:, 0], X[:, 1])]}


def code_bytes(tree):
    return sum(x.nbytes for x in jax.tree.leaves(tree) if x.size > 128 * 32)


@pytest.mark.sampled(quick=0, thorough=1)
@pytest.mark.parametrize(
    ("preset", "bits"),
    [
        ("w8a8", 8),
        ("w4a8-dynamic", 4),
        pytest.param("w8a8-accurate", 8, marks=pytest.mark.thorough),
        pytest.param("w4-accurate", 4, marks=pytest.mark.thorough),
    ],
)
def test_entry_points_hold_each_weight_once(preset, bits, tmp_path):
    shapes = {"prefill": "b, t, 128"}
    entries = jqnn.quantize_model(MODELS, BATCHES, preset, variables=PARAMS, shapes=shapes)
    jqnn.save(entries, tmp_path / "model", metadata={"note": "two"})
    loaded, once = jqnn.load(tmp_path / "model"), 2 * 128 * 128 * bits // 8
    assert code_bytes(entries) == code_bytes(loaded) == once
    assert once < entries.nbytes < (tmp_path / "model").stat().st_size < 1.5 * once
    assert list(loaded) == ["prefill", "decode"]
    assert loaded.metadata == {"note": "two"}

    @jax.jit
    def run(entries):
        return entries["decode"](X[:, 3], entries["prefill"](X[:, :1]))

    expected = decode(PARAMS, X[:, 3], prefill(PARAMS, X[:, :1]))
    assert jqnn.compare(expected, run(entries)).sqnr_db > 3.5 * bits
    assert jqnn.compare(run(entries), run(loaded)).match_ratio == 1


def test_a_rule_needs_to_fit_only_one_entry_point():
    def quantized(match):
        recipe = jqnn.Recipe.load("w8").to_dict() | {"rules": [{"match": match, "skip": True}]}
        return jqnn.quantize_model(MODELS, BATCHES, recipe, variables=PARAMS)

    assert quantized("out")["decode"].layers["out"].weight.dtype == np.float32
    with pytest.raises(ValueError, match=r"'uot' fits no layer\. Did you mean 'out'"):
        quantized("uot")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batches": [X]}, r"batches must be a dict with the keys \['prefill', 'decode'\]"),
        ({"batches": BATCHES, "shapes": {"decod": "b"}}, "shapes='decod'.*Did you mean 'decode'"),
        ({"batches": {**BATCHES, "prefill": []}}, "entry point 'prefill': batches is empty"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        jqnn.quantize_model(MODELS, recipe="w8", variables=PARAMS, **arguments)


def test_a_table_is_shared_with_an_entry_point_in_which_it_is_the_head():
    models = {
        "embed": lambda p, ids: p["out"][ids],
        "score": lambda p, ids: p["out"][ids] @ p["out"].T,
    }
    ids = np.arange(128)
    entries = jqnn.quantize_model(models, dict.fromkeys(models, (ids,)), "w4", variables=PARAMS)
    assert code_bytes(entries) == 128 * 128
    assert jqnn.compare(PARAMS["out"], entries["embed"](ids)).sqnr_db > 40
