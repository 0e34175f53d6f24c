"""Batches and calls with keywords, and outputs with attributes."""

import collections
import copy
import dataclasses
import functools

import equinox as eqx
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from flax import linen, nnx

import jqnn
from tests.models import mlp, normal, weight

thorough = pytest.mark.thorough
X, Y = normal(0, 8, 16), normal(1, 8, 16)


@flax.struct.dataclass
class Output(collections.OrderedDict):
    """As Hugging Face's, it is also a mapping of the fields that are not None."""

    last_hidden_state: jax.Array
    hidden_states: tuple = None
    average: jax.Array = None

    def __post_init__(self):
        fields = ((field.name, getattr(self, field.name)) for field in dataclasses.fields(self))
        self.update((name, value) for name, value in fields if value is not None)


class Encoder:
    """With the habits of Hugging Face's Flax models."""

    def __init__(self):
        tables = {"words": {"embedding": normal(0, 50, 16)}, "types": normal(1, 2, 16)}
        self.params = jax.tree.map(jnp.asarray, {**tables, "dense": {"kernel": weight(2, 16, 16)}})

    def __call__(
        self,
        input_ids,
        attention_mask=None,
        token_type_ids=None,
        params=None,
        dropout_rng=None,
        train=False,
        output_hidden_states=None,
    ):
        params = params or self.params
        types = jnp.zeros_like(input_ids) if token_type_ids is None else token_type_ids
        mask = jnp.ones_like(input_ids) if attention_mask is None else attention_mask
        x = params["words"]["embedding"][input_ids] + params["types"][types]
        y = x @ params["dense"]["kernel"] * mask[..., None].astype(x.dtype)
        if train:
            y = jnp.where(jax.random.bernoulli(dropout_rng, 0.5, y.shape), 2 * y, 0)
        return Output(y, (x, y) if output_hidden_states else None, y.mean(1))


def tokenized(count, length):
    """As a tokenizer's: no dict, with 64-bit arrays that are not in the parameters' order."""
    random = np.random.default_rng(length)
    highs = {"input_ids": 50, "token_type_ids": 2, "attention_mask": 2}
    return collections.UserDict(
        {k: random.integers(0, n, (count, length)) for k, n in highs.items()}
    )


ENCODER, BATCH = Encoder(), tokenized(3, 5)
IDS, TYPES, MASK = BATCH.values()


@pytest.fixture(scope="module")
def qmodel():
    return jqnn.quantize_model(ENCODER, [tokenized(16, 7)], "w8")


def reloaded(qmodel, tmp_path):
    jqnn.save(qmodel, tmp_path / "m.jqnn")
    return jqnn.load(tmp_path / "m.jqnn")


def assert_near(expected, found):
    assert jqnn.compare(expected, found).sqnr_db > 25


def test_each_call_that_the_original_took(qmodel, tmp_path):
    expected = qmodel(**BATCH).last_hidden_state
    assert_near(ENCODER(**BATCH).last_hidden_state, expected)
    assert list(qmodel.layers) == ["words/embedding", "types", "dense"]
    for model in (qmodel, reloaded(qmodel, tmp_path)):
        for found in (
            model(BATCH),
            model(IDS, MASK, TYPES),
            model(IDS, token_type_ids=TYPES, attention_mask=MASK),
            model(**BATCH, train=False, dropout_rng=None),
        ):
            np.testing.assert_array_equal(found.last_hidden_state, expected)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((IDS, MASK), {}, "'token_type_ids' is missing"),
        ((IDS,), BATCH, "got 'input_ids' both by position and by keyword"),
        ((), {**BATCH, "labels": IDS}, "got 'labels' too"),
        (({**BATCH, "labels": IDS},), {}, "got 'labels' too"),
        ((), {**BATCH, "train": True}, "got train=True for False"),
        ((IDS, MASK, TYPES, IDS), {}, "got 'input 3' too"),
    ],
)
def test_other_calls_are_refused(qmodel, args, kwargs, message):
    with pytest.raises(TypeError, match=message):
        qmodel(*args, **kwargs)


def test_a_loaded_output_is_read_as_the_original(qmodel, tmp_path):
    own, found = qmodel(**BATCH), reloaded(reloaded(qmodel, tmp_path), tmp_path)(**BATCH)
    assert type(own) is Output
    for each in (found, jax.tree.map(lambda y: y, found), copy.copy(found)):
        assert list(each) == ["last_hidden_state", "average"]
        assert each.average is each["average"] is each[1] is each[-1] is each[1:][0]
        assert each.hidden_states is None
    np.testing.assert_array_equal(found[1], own.average)
    assert jax.tree.leaves(found)[0] is found.average  # as in a plain dict
    with pytest.raises(AttributeError, match="logits"):
        _ = found.logits
    with pytest.raises(KeyError, match="logits"):
        found["logits"]


@thorough
def test_fields_with_the_names_of_a_dicts_methods(tmp_path):
    @flax.struct.dataclass
    class Best:
        values: jax.Array
        keys: jax.Array

    qmodel = jqnn.quantize_model(lambda x: [Best(*jax.lax.top_k(mlp(x), 2))], [X], "w8")
    (own,), (found,) = qmodel(X), reloaded(qmodel, tmp_path)(X)
    np.testing.assert_array_equal(found.values, own.values)
    np.testing.assert_array_equal(found.keys, own.keys)


@thorough
def test_transformations_and_exports(qmodel, tmp_path):
    loaded, batch = reloaded(qmodel, tmp_path), {k: x.astype("int32") for k, x in BATCH.items()}
    expected = loaded(**batch).average
    for found in (
        jax.jit(loaded)(**batch).average,
        jax.jit(lambda model, batch: model(**batch))(loaded, batch).average,
        jqnn.interop.to_stablehlo(loaded).call(batch)["average"],
    ):
        np.testing.assert_allclose(found, expected, atol=1e-6)
    assert loaded.intermediates(**batch)["dense"].shape == (3, 5, 16)

    export = jqnn.interop.to_onnx(loaded, tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(export.path)
    assert [x.name for x in session.get_inputs()] == [
        "input_ids",
        "attention_mask",
        "token_type_ids",
    ]
    np.testing.assert_allclose(session.run(["average"], batch)[0], expected, atol=1e-5)


@thorough
def test_an_imported_model_takes_its_inputs_by_name(tmp_path):
    qmodel = jqnn.quantize_model(lambda b, a: mlp(a - 2 * b), [{"a": X, "b": Y}], "w8")
    imported = jqnn.interop.from_onnx(jqnn.interop.to_onnx(qmodel, tmp_path / "m.onnx").path)
    assert_near(mlp(X - 2 * Y), imported(a=X, b=Y))


@thorough
def test_a_report_and_a_sweep_take_either_form(qmodel):
    forms = [BATCH], [(IDS, MASK, TYPES)]
    reports = [jqnn.report(ENCODER, qmodel, batches).sqnr_db for batches in forms]
    assert reports[0] == reports[1] > 25
    found = jqnn.sweep(
        ENCODER,
        [BATCH],
        "w8",
        over={"weights.bits": [3, 8]},
        metric=lambda _, batch: batch["attention_mask"].sum(),
    )
    assert found.sqnr_db[0] + 10 < found.sqnr_db[1]
    np.testing.assert_array_equal(found.metric, [MASK.sum()] * 2)


@thorough
def test_training():
    qat = jqnn.prepare_qat(ENCODER, [tokenized(16, 7)], "w8a8")
    evaluated, _ = qat.apply(qat.params, qat.state, IDS, MASK, token_type_ids=TYPES)
    trained, _ = qat.apply(qat.params, qat.state, **BATCH, train=True)
    assert np.mean(trained.last_hidden_state == 0) > np.mean(evaluated.last_hidden_state == 0) + 0.1
    assert_near(ENCODER(**BATCH).average, evaluated.average)
    assert_near(evaluated.average, qat.convert(qat.params, qat.state)(**BATCH).average)


@thorough
def test_entry_points_options_and_keywords_that_skip_a_parameter(tmp_path):
    skipping = {"input_ids": IDS, "token_type_ids": TYPES}
    models = {"all": functools.partial(ENCODER, output_hidden_states=True), "some": ENCODER}
    entries = jqnn.quantize_model(models, {"all": [BATCH], "some": [skipping]}, "w8")
    entries = reloaded(entries, tmp_path)
    assert_near(ENCODER(**BATCH).last_hidden_state, entries["all"](**BATCH).hidden_states[1])
    assert_near(ENCODER(**skipping).average, entries["some"](IDS, None, TYPES).average)
    with pytest.raises(TypeError, match=r"got attention_mask=.* for None"):
        entries["some"](IDS, TYPES)


class Nnx(nnx.Module):
    def __init__(self):
        self.dense = nnx.Linear(16, 4, rngs=nnx.Rngs(0))

    def __call__(self, x, y, z=None, *, train):
        return self.dense(x - 2 * y)


class Linen(linen.Module):
    @linen.compact
    def __call__(self, x, train, y):
        return linen.Dense(4)(x - 2 * y)


def libraries(name):
    """A model, its variables, and its results."""
    if name == "nnx":
        return (model := Nnx()), None, model(X, Y, train=False)
    if name == "linen":
        variables = Linen().init(jax.random.key(0), X, False, Y)
        return Linen(), variables, Linen().apply(variables, X, False, Y)
    w = weight(0, 16, 4)
    return {
        "apply": (lambda params, x, y: (x - 2 * y) @ params, w),
        "keyword-only": (lambda *, y, x: (x - 2 * y) @ w, None),
        "any keywords": (lambda **named: (named["x"] - 2 * named["y"]) @ w, None),
        "vmap": (eqx.filter_vmap(lambda x, y: (x - 2 * y) @ w), None),
    }[name] + ((X - 2 * Y) @ w,)


@thorough
@pytest.mark.parametrize("name", ["nnx", "linen", "apply", "keyword-only", "any keywords", "vmap"])
def test_a_dict_gives_keywords_in_each_library(name):
    (model, variables, expected), batch = libraries(name), {"y": Y, "x": X}
    assert_near(expected, jqnn.quantize_model(model, [batch], "w8", variables=variables)(**batch))
    if name in ("nnx", "linen", "apply"):
        qat = jqnn.prepare_qat(model, [batch], "w8a8", variables=variables)
        assert_near(expected, qat.apply(qat.params, qat.state, **batch, train=True)[0])


@thorough
@pytest.mark.parametrize(
    "model",
    [
        lambda batch: mlp(batch["x"]),
        lambda x: mlp(x["x"]),
        lambda batch, **options: mlp(batch["x"]),
        lambda *args, **kwargs: mlp(args[0]["x"]),
    ],
)
def test_a_model_that_takes_one_dict_gets_it_whole(model):
    qmodel = jqnn.quantize_model(model, [{"x": X}], "w8")
    assert_near(mlp(Y), qmodel({"x": Y}))
    with pytest.raises(TypeError, match="the model takes"):
        qmodel(x=Y)


def test_keywords_after_positional_batches(tmp_path):
    def model(x, gain=None, y=None):
        return mlp(x - 2 * y)

    qmodel = reloaded(jqnn.quantize_model(model, [(X, None, Y)], "w8"), tmp_path)
    assert_near(model(X, y=Y), qmodel(y=Y, x=X))
    with pytest.raises(TypeError, match=r"takes \['x', 'gain', 'y'\].* got 'z' too"):
        qmodel(X, z=Y)


def test_a_key_that_is_no_parameter_gets_a_hint():
    with pytest.raises(ValueError, match=r"no parameter 'labels'\. To pass keywords, drop"):
        jqnn.quantize_model(ENCODER, [{**BATCH, "labels": IDS}], "w8")


@thorough
def test_shapes_by_keyword():
    def quantized(shapes):
        return jqnn.quantize_model(lambda y, x: mlp(x) + y.sum(), [batch], "w8", shapes=shapes)

    batch, shapes = {"x": X, "y": Y}, {"x": "n, 16", "y": "8, m"}
    for each in (shapes, (shapes,), ("8, m", "n, 16")):
        assert "float32[8, m], float32[n, 16]" in repr(quantized(each))
    with pytest.raises(ValueError, match=r"must give a shape for each of \['y', 'x'\]"):
        quantized({"x": "n, 16"})
