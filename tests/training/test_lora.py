import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jqnn
from tests import experts, models, transformers
from tests.models import normal, weight
from tests.training.loops import trained
from tests.training.test_recipes import SETTINGS, TOKENS, UNSEEN, language_model

MLP, X = {"a": weight(0, 64, 64), "b": weight(1, 64, 8)}, normal(2, 96, 64)


def mlp(p, x):
    return jnp.tanh(x @ p["a"]) @ p["b"]


def with_random_adapters(lora, size=0.05):
    return {
        name: own | {"b": size * normal(seed, *own["b"].shape)}
        for seed, (name, own) in enumerate(lora.params.items())
    }


def assert_converts(lora, params, state, x):
    """The adapters matter by far more than merging them loses."""
    found, _ = lora.apply(params, state, x)
    assert jqnn.compare(found, lora.convert(params, state)(x)).sqnr_db > 40
    without = jqnn.compare(found, lora.apply(lora.params, state, x)[0]).sqnr_db
    merged = lora.convert(params, state, merge=True)
    assert not any("lora" in name for name in merged.layers)
    assert jqnn.compare(found, merged(x)).sqnr_db > without + 6


def test_it_is_the_quantized_base_plus_the_scaled_product_of_the_adapters():
    lora = jqnn.prepare_lora(mlp, [X], "nf4", rank=4, alpha=6, variables=MLP)
    assert jax.tree.map(np.shape, lora.params["b"]) == {"a": (64, 4), "b": (4, 8)}
    base = jqnn.quantize_model(mlp, [X], "nf4", variables=MLP)
    assert jqnn.compare(base(X), lora.apply(lora.params, lora.state, X)[0]).sqnr_db > 100

    def reference(adapters):
        decoded = {n: jqnn.dequantize(lora.state["base"][n]["weight"]).T for n in MLP}
        return mlp({n: decoded[n] + 1.5 * own["a"] @ own["b"] for n, own in adapters.items()}, X)

    params = with_random_adapters(lora)
    expected, found = (
        jax.value_and_grad(lambda p, f=f: jnp.square(f(p)).sum())(params)
        for f in (reference, lambda p: lora.apply(p, lora.state, X, train=True)[0])
    )
    assert jqnn.compare(expected[1], found[1]).sqnr_db > 80
    assert jqnn.compare(reference(params), lora.convert(params, lora.state)(X)).sqnr_db > 80
    assert lora.state["frozen"] == {}


@pytest.mark.thorough
def test_a_scanned_transformer_trains_saves_and_exports(tmp_path):
    lora = jqnn.prepare_lora(transformers.scanned, [TOKENS], variables=language_model())
    assert list(lora.params) == ["blocks/qkv", "blocks/up", "blocks/down"]
    params, state, losses = trained(lora, TOKENS, 0, 30)
    assert losses[-1] < losses[0] / 1.5
    assert_converts(lora, params, state, UNSEEN)
    qmodel = lora.convert(params, state)
    assert qmodel.layers["blocks/up"].weight.dtype == "nf4"
    jqnn.save(qmodel, tmp_path / "m.jqnn")
    np.testing.assert_array_equal(jqnn.load(tmp_path / "m.jqnn")(UNSEEN), qmodel(UNSEEN))
    assert "it is an adapter" in str(qmodel.summary())

    ort = pytest.importorskip("onnxruntime")
    jqnn.interop.to_onnx(qmodel, tmp_path / "m.onnx")
    session = ort.InferenceSession(str(tmp_path / "m.onnx"))
    (exported,) = session.run(None, {session.get_inputs()[0].name: UNSEEN})
    assert jqnn.compare(qmodel(UNSEEN), exported).sqnr_db > 60


def language(recipe, **options):
    return transformers.scanned, language_model(), TOKENS, recipe, options


CASES = {
    "static": lambda: language("w8a8"),
    "rescaled": lambda: language("w4-accurate"),
    "tied head": lambda: language("w4", match=[":head", "blocks/up@1"]),
    "uneven": lambda: language(SETTINGS["uneven"]),
    "products": lambda: language(SETTINGS["products"]),
    "shifted": lambda: (mlp, MLP, X + 3, SETTINGS["channel ranges"], {}),
    "float": lambda: language({"default": {"skip": True}}),
    "gathered": lambda: (
        experts.gathered,
        experts.PARAMS,
        experts.TOKENS,
        "nf4",
        {"match": ["up", "down"]},
    ),
    "stacked": lambda: (experts.stacked, experts.PARAMS, experts.TOKENS, "w4", {}),
    "ragged": lambda: (experts.ragged, experts.PARAMS, experts.TOKENS, "w4", {"match": "up"}),
    "convolutions": lambda: (models.NnxNet(dropout=0.1), None, normal(0, 32, 8, 8, 3), "w8a8", {}),
}


@pytest.mark.sampled(thorough=1)
@pytest.mark.thorough
@pytest.mark.parametrize("name", CASES)
def test_other_bases_and_models(name):
    model, variables, x, recipe, options = CASES[name]()
    lora = jqnn.prepare_lora(model, [x], recipe, variables=variables, **options)
    params, state, losses = trained(lora, x, 0, 25)
    assert losses[-1] < losses[0]
    assert_converts(lora, params, state, x)


@pytest.mark.thorough
def test_only_the_steps_that_match_change():
    lora = jqnn.prepare_lora(
        transformers.scanned, [TOKENS], match="blocks/up@1", variables=language_model()
    )
    params, *_ = trained(lora, TOKENS, 0, 2)
    assert np.asarray(params["blocks/up"]["b"]).any((1, 2)).tolist() == [False, True, False]


def test_merging_into_the_same_format_keeps_a_small_adapter_on_average():
    w, x = {"w": weight(0, 256, 256)}, np.eye(256, dtype=np.float32)
    lora = jqnn.prepare_lora(lambda p, x: x @ p["w"], [x], "w8", variables=w)
    params = with_random_adapters(lora, 5e-4)
    base, adapted = (np.asarray(lora.apply(p, lora.state, x)[0]) for p in (lora.params, params))
    change = np.asarray(lora.convert(params, lora.state, merge=True)(x)) - base
    kept = np.vdot(change, adapted - base) / np.square(adapted - base).sum()
    assert kept == pytest.approx(1, abs=0.1)
    narrow = lora.convert(params, lora.state, merge={"dtype": "int4", "block_size": 32})
    assert narrow.layers["w"].weight.qparams.block_size == 32


@pytest.mark.thorough
@pytest.mark.parametrize("is_scanned", [False, True])
def test_the_gradient_holds_no_float_weights(is_scanned):
    def model(p, x):
        if is_scanned:
            return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, p)[0]
        for w in p:
            x = jnp.tanh(x @ w)
        return x

    stack, x = normal(0, 12, 768, 768) / 28, normal(1, 16, 768)
    lora = jqnn.prepare_lora(model, [x], variables=stack if is_scanned else list(stack))
    gradient = jax.grad(lambda p, state, x: lora.apply(p, state, x, train=True)[0].sum())
    memory = jax.jit(gradient).lower(lora.params, lora.state, x).compile().memory_analysis()
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes < 0.35 * stack.nbytes


def test_the_float_model_can_be_freed():
    model = nnx.Linear(64, 8, rngs=nnx.Rngs(0))
    lora, kernel = jqnn.prepare_lora(model, [X]), weakref.ref(model.kernel[...])
    del model
    gc.collect()
    assert kernel() is None
    assert lora.convert(lora.params, lora.state)(X).shape == (96, 8)


def test_bad_input_is_named():
    def prepare(**options):
        return jqnn.prepare_lora(mlp, [X], variables=MLP, **options)

    with pytest.raises(ValueError, match=r"rank.*0"):
        prepare(rank=0)
    with pytest.raises(ValueError, match="alpha must be a positive number, got -1"):
        prepare(alpha=-1)
    with pytest.raises(TypeError, match=r"match must be a pattern.*\[\]"):
        prepare(match=[])
    with pytest.raises(ValueError, match="match='c' fits no matrix"):
        prepare(match=["a", "c"])
    lora = prepare()
    with pytest.raises(TypeError, match=r"state must be like lora\.state"):
        lora.apply(lora.params, lora.params, X)
    with pytest.raises(TypeError, match="merge must be True, False or a dict"):
        lora.convert(lora.params, lora.state, merge="int8")
    with pytest.raises(ValueError, match="holds NaN"):
        lora.convert(with_random_adapters(lora, np.nan), lora.state)


def test_the_uses_of_one_weight_share_an_adapter():
    def model(p, x):
        return jnp.tanh(x @ p["a"]) @ p["a"]

    lora = jqnn.prepare_lora(model, [X], variables=MLP)
    assert list(lora.params) == ["a"]
    params = with_random_adapters(lora)
    assert_converts(lora, params, lora.state, X)
    for merge, most in ((False, 0.45), (True, 0.3)):
        leaves = jax.tree.leaves(lora.convert(params, lora.state, merge=merge))
        assert sum(leaf.nbytes for leaf in leaves) < most * MLP["a"].nbytes


@pytest.mark.thorough
def test_static_ranges_follow_batch_norm_to_new_data():
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(
        nnx.Linear(64, 64, rngs=rngs),
        nnx.BatchNorm(64, momentum=0.8, rngs=rngs),
        nnx.Linear(64, 8, rngs=rngs),
    )
    lora = jqnn.prepare_lora(model, [X / 5], "w8a8")
    state = lora.state
    for _ in range(60):
        _, state = lora.apply(lora.params, state, X / 5, train=True)
    assert jqnn.compare(model(X / 5), lora.convert(lora.params, state)(X / 5)).sqnr_db > 30


def test_merging_into_another_format_takes_the_nearest_codes():
    w, x = {"w": weight(0, 256, 256)}, np.eye(256, dtype=np.float32)
    lora = jqnn.prepare_lora(lambda p, x: x @ p["w"], [x], "nf4", variables=w)
    params = with_random_adapters(lora, 5e-4)
    adapted = np.asarray(lora.apply(params, lora.state, x)[0])
    merged = lora.convert(params, lora.state, merge={"dtype": "int4", "block_size": 32})
    steps = np.repeat(abs(adapted).reshape(8, 32, 256).max(1) / 7, 32, axis=0)
    assert (abs(np.asarray(merged(x)) - adapted) / steps).max() < 0.51


@pytest.mark.parametrize(
    ("base", "merge"),
    [
        ("nf4", {"dtype": "nf4", "block_size": 64}),
        ("w4", jqnn.Recipe.load("w4").to_dict()["default"]["weights"]),
    ],
)
def test_merging_into_the_same_4_bits_keeps_a_small_adapter_on_average(base, merge):
    w, x = {"w": weight(0, 256, 256)}, np.eye(256, dtype=np.float32)
    lora = jqnn.prepare_lora(lambda p, x: x @ p["w"], [x], base, variables=w)
    params = with_random_adapters(lora, 5e-3)
    before, adapted = (np.asarray(lora.apply(p, lora.state, x)[0]) for p in (lora.params, params))
    change = np.asarray(lora.convert(params, lora.state, merge=merge)(x)) - before
    kept = np.vdot(change, adapted - before) / np.square(adapted - before).sum()
    assert kept == pytest.approx(1, abs=0.2)


def test_adapters_of_another_rank_are_refused_and_a_bare_name_gets_its_pattern():
    def prepare(**options):
        return jqnn.prepare_lora(
            lambda p, x: mlp(p["mlp"], x), [X], variables={"mlp": MLP}, **options
        )

    lora = prepare(rank=8)
    with pytest.raises(ValueError, match=r"params\['mlp/a'\] must have the shapes .*\(64, 8\)"):
        lora.convert(prepare(rank=4).params, lora.state)
    with pytest.raises(TypeError, match=r"got a LoRA\. Pass what its convert"):
        jqnn.interop.to_stablehlo(lora)
    with pytest.raises(ValueError, match=r"Did you mean '\*/b'"):
        prepare(match="b")
