import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jqnn
from jqnn import zoo
from jqnn.zoo import generation
from jqnn.zoo.generation import Decoder
from tests import language
from tests.models import normal, unchecked

TOKENS = language.tokenizer().encode(language.TEXT)[:48].reshape(4, 12)
score = jax.jit(lambda model, tokens: model(tokens))
step = jax.jit(lambda model, tokens, cache: model.step(tokens, cache))


@pytest.fixture(scope="module", params=[language.gpt2, language.llama])
def model(request):
    return request.param()


@pytest.fixture(scope="module")
def small():
    return language.gpt2()


@pytest.mark.thorough
def test_steps_give_the_logits_of_the_whole_sequence(model):
    expected, cache = score(model, TOKENS), model.cache(4, 12)
    for start, end in ((0, 10), (10, 11), (11, 12)):
        logits, cache = step(model, TOKENS[:, start:end], cache)
        np.testing.assert_allclose(logits, expected[:, end - 1], atol=1e-4)
    assert np.isnan(step(model, TOKENS[:, :1], cache)[0]).all()
    with pytest.raises(ValueError, match="the cache is full"):
        model.step(TOKENS[:, :1], cache)


@pytest.mark.thorough
@pytest.mark.parametrize(("cache_dtype", "atol"), [(None, 1e-4), ("int8", 0.05)])
def test_steps_keep_to_a_window(cache_dtype, atol):
    model = language.llama(windows=[3, None])
    expected, cache = score(model, TOKENS), model.cache(4, 16, cache_dtype)
    for start, end in ((0, 10), (10, 11), (11, 12)):
        logits, cache = step(model, TOKENS[:, start:end], cache)
        np.testing.assert_allclose(logits, expected[:, end - 1], atol=atol)


@pytest.mark.sampled(quick=1)
@pytest.mark.parametrize("token", [-1, 31])
def test_a_traced_token_outside_the_vocabulary_spoils_only_its_sequence(model, token):
    tokens = TOKENS.copy()
    tokens[1, 5] = token
    found, others = np.asarray(score(model, tokens)), [0, 2, 3]
    assert np.isnan(found[1, 5:]).all()
    np.testing.assert_array_equal(found[others], np.asarray(score(model, TOKENS))[others])
    _, cache = step(model, tokens[:, :10], model.cache(4, 12))
    logits, _ = step(model, tokens[:, 10:11], cache)
    assert np.isnan(logits).sum(1).tolist() == [0, 31, 0, 0]


@pytest.mark.parametrize("logits", [[0, np.nan], [0, np.inf], [-np.inf, -np.inf]])
def test_no_token_is_sampled_from_chances_that_are_nan(logits):
    class Broken(nnx.Module):
        context = 8

        def cache(self, *_):
            return ()

        def step(self, tokens, cache):
            return jnp.float32([logits]), cache

    with pytest.raises(ValueError, match="hold NaN"):
        zoo.generate(Broken(), [0], 2)


def test_tokens_of_64_bits_do_not_wrap(small):
    with jax.enable_x64(True), pytest.raises(ValueError, match="prompt must be within int32"):
        zoo.generate(small, np.int64([2**32 + 1]), 1)


@pytest.mark.thorough
def test_open_sizes_need_no_constraints_and_overruns_are_nan(model):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t"), np.int32)
    exported = jax.export.export(jax.jit(lambda tokens: model(tokens)))(spec)
    b, t, capacity = jax.export.symbolic_shape("b, t, capacity")
    cache = jax.eval_shape(lambda: (jqnn.KVCache.create(b, capacity, *model.cache_shape[1:]),) * 2)
    assert step.eval_shape(model, jax.ShapeDtypeStruct((b, t), np.int32), cache)[0].shape == (b, 31)
    assert np.isnan(exported.call(TOKENS.reshape(1, 48))[:, 24:]).all()
    with pytest.raises(ValueError, match="length 48, but the model takes 1 to 24"):
        model(TOKENS.reshape(1, 48))


@pytest.mark.thorough
def test_a_step_copies_neither_the_table_nor_the_cache():
    decoder = Decoder(language.llama(vocabulary=1024, context=1024, width=256, depth=1))
    cache = decoder.cache(1, 1024)
    memory = decoder.lower(TOKENS[:1, :1], cache).compile().memory_analysis()
    assert memory.alias_size_in_bytes >= 2 * cache[0].keys.nbytes
    assert memory.temp_size_in_bytes < cache[0].keys.nbytes / 2


def test_perplexity(small):
    logits = np.asarray(score(small, TOKENS), np.float64)[:, :-1]
    chances = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    expected = np.exp(-np.log(np.take_along_axis(chances, TOKENS[:, 1:, None], -1)).mean())
    assert zoo.perplexity(small, TOKENS) == pytest.approx(expected, rel=1e-4)


@pytest.mark.thorough
def test_sampling_stays_within_the_top_k(small):
    for k in (1, 3):
        new = zoo.generate(small, TOKENS[:, :4], 8, top_k=k, temperature=5.0)
        logits = np.asarray(score(small, np.concatenate([TOKENS[:, :4], new], 1)))[:, 3:-1]
        ranks = (logits > np.take_along_axis(logits, new[..., None], -1) + 1e-4).sum(-1)
        assert ranks.max() == k - 1
    stop = new[0, 2]
    stopped = zoo.generate(small, TOKENS[:, :4], 8, top_k=3, temperature=5.0, stop=stop)
    expected = np.where(np.cumsum(new == stop, 1) > 0, stop, new)
    np.testing.assert_array_equal(stopped, expected[:, : stopped.shape[1]])
    assert stopped.shape[1] == min(8, (expected != stop).sum(1).max() + 1)


@pytest.mark.thorough
def test_tokens_do_not_depend_on_how_many_one_loop_samples(small, monkeypatch):
    options = {"top_k": 9, "temperature": 5.0, "seed": 3}
    whole = zoo.generate(small, TOKENS[:, :4], 20, **options)
    monkeypatch.setattr(generation, "_TOKENS_AT_ONCE", 3)
    np.testing.assert_array_equal(zoo.generate(small, TOKENS[:, :4], 20, **options), whole)
    assert len(np.unique(whole)) > 9


@pytest.mark.thorough
def test_the_loop_over_tokens_keeps_no_wide_copy_of_the_weights():
    sizes = {"vocabulary": 31, "context": 64, "width": 256, "hidden": 256, "heads": 4}
    model = zoo.Llama(**sizes, key_heads=4, depth=1, rngs=nnx.Rngs(0))
    entries = zoo.quantize(model, TOKENS, unchecked("w8a8"))
    zoo.generate(entries, TOKENS[0], 3)
    (loop,) = (
        found
        for key, found in entries["step"]._executables._calls.items()
        if "Sampling" in repr(key[0])
    )
    assert loop[0].run.func.memory_analysis().temp_size_in_bytes < entries.nbytes


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: zoo.generate(m, TOKENS, 14), "at most 24 tokens in all, not 25"),
        (lambda m: zoo.generate(m, [], 1), "prompt must be"),
        (lambda m: zoo.generate(m, TOKENS, 1, temperature=0), "temperature must be above 0"),
        (lambda m: zoo.generate(m, -TOKENS[:, :4], 8), "prompt must be from 0 to 30"),
        (lambda m: zoo.generate(m, TOKENS, 1, temperature=1e-50), "within float32"),
        (lambda m: zoo.generate(m, TOKENS, 1, seed=2**32), "seed must fit 32 bits"),
        (lambda m: zoo.generate(m, TOKENS[:, :4], 8, stop=31), "stop must be from 0 to 30"),
        (lambda m: m.tokenizer.decode([1, 31]), "vocabulary, got 31"),
        (lambda m: zoo.perplexity(m, TOKENS[0]), "window 0 must be one sequence"),
        (lambda m: zoo.perplexity(m, TOKENS + 30), "window 0 must be from 0 to 30"),
        (lambda m: zoo.quantize(m, []), "no sequence"),
        (lambda m: m.cache(1, 25), "capacity=25"),
        (lambda m: zoo.load("openai-community/gpt2", dtype="int8"), "dtype='int8'"),
    ],
)
def test_bad_input(small, call, message):
    with pytest.raises(ValueError, match=message):
        call(small)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("make", "dtype", "cache_dtype"),
    [(language.gpt2, jnp.bfloat16, None), (language.llama, jnp.float32, "int8")],
)
def test_saved_entry_points_score_and_generate(make, dtype, cache_dtype, tmp_path):
    model = make(dtype=dtype, depth=1)
    jqnn.save(zoo.quantize(model, TOKENS, cache_dtype=cache_dtype), tmp_path / "m.jqnn")
    entries, prompt = jqnn.load(tmp_path / "m.jqnn"), TOKENS[1:3, :5]
    assert zoo.perplexity(entries, TOKENS) == pytest.approx(zoo.perplexity(model, TOKENS), rel=0.03)
    new = zoo.generate(entries, prompt, 19, top_k=1)
    logits = np.asarray(score(model, np.concatenate([prompt, new], 1)))[:, 4:-1]
    assert (logits.max(-1) - np.take_along_axis(logits, new[..., None], -1)[..., 0]).max() < 0.3
    assert Decoder(entries).cache(1, 8)[0].keys.dtype == np.dtype(cache_dtype or dtype)
    with pytest.raises(ValueError, match="24"):
        zoo.generate(entries, prompt, 21)
    with pytest.raises(ValueError, match="24"):
        entries["score"](TOKENS.reshape(1, 48))


@pytest.fixture(scope="module")
def bert():
    sizes = {"vocabulary": 31, "context": 12, "width": 32, "hidden": 32, "depth": 1, "heads": 2}
    return zoo.BERT(**sizes, rngs=nnx.Rngs(0))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"input_ids": -TOKENS}, "input_ids must be from 0 to 30"),
        ({"input_ids": TOKENS.reshape(2, 24)}, "length 24, but the model takes 1 to 12"),
        ({"input_ids": TOKENS, "attention_mask": TOKENS[:1]}, r"mask has shape \(1, 12\)"),
        ({"input_ids": TOKENS, "token_type_ids": TOKENS}, "token_type_ids must be from 0 to 1"),
    ],
)
def test_bad_input_for_bert(bert, given, message):
    with pytest.raises(ValueError, match=message):
        bert(**given)


@pytest.mark.thorough
def test_a_tiny_bert_quantizes_for_any_length(bert):
    mask = np.int32(np.arange(12) < np.array([[12], [5], [2], [0]]))
    qmodel = jqnn.quantize_model(bert, [(TOKENS, mask)], "w8a8-dynamic", shapes=("b, n",) * 2)
    given = TOKENS[:, :7], mask[:, :7]
    assert jqnn.compare(jax.jit(lambda m: m(*given))(bert), qmodel(*given)).sqnr_db > 25
    assert np.isnan(qmodel(TOKENS.reshape(2, 24), mask.reshape(2, 24))).all()


@pytest.mark.thorough
def test_a_tiny_vit_quantizes():
    model = zoo.ViT(size=8, patch=4, width=32, hidden=32, depth=1, heads=2, rngs=nnx.Rngs(0))
    x = normal(0, 8, 8, 8, 3)
    qmodel = jqnn.quantize_model(model, [x], "w8a8-dynamic")
    assert jqnn.compare(score(model, x[:3]), qmodel(x[:3])).sqnr_db > 25


# The numbers below are those of transformers 5.27 with PyTorch, in float32.
@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "tokens", "logits"),
    [
        (
            "distilbert/distilgpt2",
            [464, 2068, 7586, 21831, 11, 41492],
            [-54.8244, -57.0930, -62.6690, -67.2205],
        ),
        (
            "HuggingFaceTB/SmolLM2-135M-Instruct",
            [504, 2365, 6354, 16438, 28, 15486],
            [0.5808, 15.1604, 10.8045, 1.9616],
        ),
    ],
)
def test_pretrained_language_models_match_transformers(name, tokens, logits):
    model = zoo.load(name)
    assert model.tokenizer.encode("The quick brown fox, naïve")[:6].tolist() == tokens
    found = np.asarray(score(model, np.int32([tokens])))[0, -1, [13, 262, 1000, 30000]]
    np.testing.assert_allclose(found, logits, atol=5e-3)


@pytest.mark.thorough
def test_the_pretrained_vit_matches_transformers():
    x = np.sin(np.arange(224 * 224 * 3) / 50).astype(np.float32).reshape(1, 224, 224, 3)
    found = score(zoo.load("google/vit-base-patch16-224"), x)[0, :4]
    np.testing.assert_allclose(found, [-1.5006, -0.2104, -1.2192, -0.6194], atol=2e-3)


@pytest.mark.thorough
def test_the_pretrained_minilm_matches_transformers():
    model, tokens = zoo.load("sentence-transformers/all-MiniLM-L6-v2"), [[101, 7592, 2088, 102, 0]]
    found = jax.jit(lambda m: m(input_ids=tokens, attention_mask=[[1, 1, 1, 1, 0]]))(model)
    np.testing.assert_allclose(found[0, 1, :4], [-0.4514, 0.2848, 0.4309, -0.1681], atol=2e-4)
