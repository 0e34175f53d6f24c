"""Hugging Face's own Flax models, small and random. They need a transformers that has them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest

import jqnn
from tests.params.common import assert_close, coded, is_codes, reals, steps

pytestmark = pytest.mark.exhaustive

SMALL = {
    **{"vocab_size": 100, "hidden_size": 32, "intermediate_size": 64},
    **{"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 48},
}


@pytest.fixture
def hf(monkeypatch):
    clip = jnp.clip

    def with_old_keywords(x, min=None, max=None, a_min=None, a_max=None):
        return clip(x, a_min if min is None else min, a_max if max is None else max)

    monkeypatch.setattr(jnp, "clip", with_old_keywords)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield pytest.importorskip("transformers")


def tokenized(hf, count, length):
    ids = np.random.default_rng(length).integers(3, 100, (count, length))
    mask = np.ones_like(ids)
    mask[0, -2:] = 0
    return hf.BatchEncoding({"input_ids": ids, "attention_mask": mask})


@pytest.mark.parametrize(
    ("family", "layer"),
    [
        ("Bert", "encoder/layer/0/attention/self/value"),
        ("GPT2", "h/0/mlp/c_fc"),
        ("Llama", "layers/0/self_attn/q_proj"),
    ],
)
def test_a_model_takes_any_length_that_it_has_positions_for(hf, family, layer, tmp_path):
    model = getattr(hf, f"Flax{family}Model")(getattr(hf, f"{family}Config")(**SMALL))
    jqnn.save(jqnn.quantize_model(model, [tokenized(hf, 8, 8)], "w8"), tmp_path / "m.jqnn")
    qmodel, batch = jqnn.load(tmp_path / "m.jqnn"), tokenized(hf, 3, 48)
    expected, found = model(**batch), qmodel(**batch, train=False)
    assert (list(found), found.attentions) == (list(expected), None)
    assert jqnn.compare(expected.last_hidden_state, found.last_hidden_state).sqnr_db > 30
    assert layer in qmodel.layers
    if family != "Bert":
        with pytest.raises(ValueError, match="needs length <= 48"):
            qmodel(**tokenized(hf, 1, 49))

    session = onnxruntime.InferenceSession(jqnn.interop.to_onnx(qmodel, tmp_path / "m.onnx").path)
    (y,) = session.run(["last_hidden_state"], {k: x.astype("int32") for k, x in batch.items()})
    assert jqnn.compare(found[0], y).sqnr_db > 80


def test_an_option_and_training(hf):
    model, batch = hf.FlaxBertModel(hf.BertConfig(**SMALL)), tokenized(hf, 8, 8)
    qat = jqnn.prepare_qat(functools.partial(model, output_hidden_states=True), [batch], "w8a8")
    evaluated, trained = (qat.apply(qat.params, qat.state, **batch, train=t)[0] for t in (0, 1))
    assert jqnn.compare(evaluated[0], trained[0]).sqnr_db < 20  # dropout
    found = qat.convert(qat.params, qat.state)(**batch)
    assert jqnn.compare(evaluated.hidden_states[-1], found.hidden_states[-1]).sqnr_db > 40


def test_generating(hf, tmp_path):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(100, **sizes, decoder_start_token_id=0, tie_word_embeddings=False)
    t5 = hf.FlaxT5ForConditionalGeneration(config)

    def translate(params, input_ids, attention_mask):
        options = {"attention_mask": attention_mask, "max_length": 4, "params": params}
        return t5.generate(input_ids, **options).sequences

    qmodel = jqnn.quantize_model(
        translate, [tokenized(hf, 4, 8)], "w8a8-dynamic", variables=t5.params
    )
    jqnn.save(qmodel, tmp_path / "m.jqnn")
    batch = tokenized(hf, 32, 11)
    found, expected = jqnn.load(tmp_path / "m.jqnn")(**batch), translate(t5.params, **batch)
    assert len(np.unique(expected)) > 10
    assert np.mean(found[:, 1:] == expected[:, 1:]) > 0.8
    assert "decoder/block/0/layer/1/EncDecAttention/q" in qmodel.layers


@pytest.mark.parametrize("family", ["BertForMaskedLM", "GPT2LMHeadModel", "LlamaForCausalLM"])
def test_quantized_parameters_run_through_lift(hf, family):
    kind = getattr(hf, f"Flax{family}")
    model, batch = (
        kind(kind.config_class(**SMALL | {"hidden_size": 64, "max_position_embeddings": 72})),
        tokenized(hf, 1, 4),
    )
    qparams = jqnn.quantize_params(model.params, "nf4")
    assert all(x.ndim == 1 or is_codes(x) for x in jax.tree.leaves(qparams, is_codes))

    def logits(params):
        return model(**batch, params=params).logits

    wanted = logits(reals(qparams))
    assert_close(jax.jit(jqnn.lift(logits))(qparams), wanted)
    assert_close(jqnn.lift(model)(**batch, params=qparams).logits, wanted)
    made = {
        var.aval.shape
        for eqn in steps(jax.make_jaxpr(jqnn.lift(logits))(qparams))
        for var in eqn.outvars
        if var.aval.dtype == np.float32
    }
    assert made.isdisjoint(q.shape for q in coded(qparams).values())
    model.params = qparams
    assert_close(jqnn.lift(model)(**batch).logits, wanted)
    if family != "BertForMaskedLM":
        options = {"max_length": 8, "pad_token_id": 0}
        found = jqnn.lift(model.generate)(batch["input_ids"], **options).sequences
        floats = model.generate(batch["input_ids"], params=reals(qparams), **options).sequences
        np.testing.assert_array_equal(found, floats)
