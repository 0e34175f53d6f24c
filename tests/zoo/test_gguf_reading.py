"""GGUF files load with the values that the `gguf` package decodes, and stay as small."""

import os
import random
import shutil

import gguf
import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jqnn
from jqnn import zoo
from jqnn.zoo.generation import Decoder
from tests.zoo import gguf_files, references
from tests.zoo.gguf_files import KINDS, write

TOKENS = np.array([[3, 1, 4, 1, 5, 9, 2, 6]])
TIMES = int(os.environ.get("JQNN_FUZZ", "1"))
run = jax.jit(lambda model, tokens: model(tokens))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.gguf"


def assert_close(found, expected, share=1e-5):
    np.testing.assert_allclose(found, expected, rtol=0, atol=share * np.abs(expected).max())


def with_floats(path, kind, width=256, **options):
    """A quantized model, and the float one with the values that the package decodes."""
    keys, tensors, reals = gguf_files.quantized(kind, width)
    floats = zoo.load(write(path.with_name("floats.gguf"), keys, reals), **options)
    return zoo.load(write(path, keys, tensors), **options), floats


def is_codes(x):
    return isinstance(x, jqnn.QTensor)


@pytest.mark.sampled(quick=2, thorough=11)
@pytest.mark.parametrize("kind", KINDS)
def test_each_type_has_the_values_that_gguf_decodes_in_little_memory(path, kind):
    keys, tensors, reals = gguf_files.quantized(kind)
    model = zoo.load(write(path, keys, tensors))
    assert sum(x.nbytes for x in jax.tree.leaves(model)) < 1.2 * path.stat().st_size
    kernel, expected = model.layers[0].mlp.up_proj.kernel[...], reals["blk.0.ffn_up.weight"].T
    assert is_codes(kernel)
    np.testing.assert_array_equal(jqnn.dequantize(kernel), expected, strict=True)
    rows = np.random.default_rng(0).normal(size=(5, 256)).astype("f")
    for x in (rows[:1], rows):
        assert_close(x @ kernel, x @ expected)


@pytest.mark.sampled(quick=0, thorough=2)
@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", *(k for k in KINDS if k not in ("Q4_K", "Q6_K"))])
def test_a_model_of_codes_gives_the_logits_of_their_values(path, kind):
    model, floats = with_floats(path, kind)
    assert_close(run(model, TOKENS), run(floats, TOKENS), 1e-4)


@pytest.mark.sampled(quick=1, thorough=4)
@pytest.mark.parametrize(
    "case",
    ["llama-tied", "gpt2", "qwen2", "qwen3", "llama-linear", "llama", "llama3"],
)
def test_models_match_transformers(path, case):
    config, tensors, expected = references.stored(case)
    keys, tensors = gguf_files.converted(config, tensors)
    if case == "llama3":  # the converter writes what divides each rate
        rope, size = config["rope_parameters"], config["head_dim"]
        rates = rope["rope_theta"] ** -(np.arange(0, size, 2) / size)
        turns = rope["original_max_position_embeddings"] * rates / (2 * np.pi)
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((turns - low) / (high - low), 0, 1)
        tensors["rope_freqs.weight"] = np.float32(1 / ((1 - kept) / rope["factor"] + kept))
    assert_close(run(zoo.load(write(path, keys, tensors)), references.TOKENS), expected)


def test_yarn_has_the_rates_of_its_config(path):
    config, tensors, _ = references.stored("llama")
    config = config | {"rope_parameters": {"rope_type": "yarn", "factor": 4} | references.OLD}
    expected = zoo.load(references.write(path.parent / "folder", config, tensors))
    found = zoo.load(write(path, *gguf_files.converted(config, tensors)))
    assert (found.rates, found.rope_gain) == (expected.rates, expected.rope_gain)
    assert found.rope_gain > 1


@pytest.mark.thorough
def test_a_loaded_model_steps_generates_and_saves(path):
    model, floats = with_floats(path, "Q5_0", 32)
    expected = run(floats, TOKENS)
    logits, cache = model.step(TOKENS, model.cache(1, 8))
    assert_close(logits, expected[:, -1], 1e-4)
    assert cache[0].keys.dtype == jnp.float32
    text = np.hstack([[3, 1], zoo.generate(model, [3, 1], 6, top_k=1)])
    np.testing.assert_array_equal(run(floats, np.int64(text[None]))[0, 1:-1].argmax(-1), text[2:])
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 8"), np.int32)
    assert jax.eval_shape(model, batch).shape == (*batch.shape, 32)
    assert zoo.perplexity(model, TOKENS) == pytest.approx(zoo.perplexity(floats, TOKENS), 1e-4)
    with pytest.raises(ValueError, match="from 0 to 31"):
        model(TOKENS + 30)
    assert np.isnan(run(model, TOKENS * 4)[:, 5:]).all()

    jqnn.save(model, saved := path.with_suffix(".jqnn"))
    assert saved.stat().st_size < path.stat().st_size + 8000
    np.testing.assert_array_equal(run(jqnn.load(saved, like=model), TOKENS), run(model, TOKENS))


def test_to_quantize_again_it_must_be_dequantized(path):
    model, floats = with_floats(path, "Q4_0", 32)
    for call in (zoo.quantize, jqnn.quantize_model, jqnn.prepare_lora, jqnn.prepare_qat):
        with pytest.raises(ValueError, match=r"already quantized.*dequantize=True"):
            call(model, [TOKENS])
    pairs = zip(*map(jax.tree.leaves, (zoo.load(path, dequantize=True), floats)), strict=True)
    for found, expected in pairs:
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.exhaustive
def test_bfloat16_is_the_type_of_the_activations(path):
    model, floats = with_floats(path, "Q8_0", 32, dtype=jnp.bfloat16)
    assert model.cache(1, 4)[0].keys.dtype == jnp.bfloat16
    assert jqnn.compare(run(floats, TOKENS), run(model, TOKENS)).sqnr_db > 25
    assert zoo.generate(model, [3, 1], 3).shape == (3,)


@pytest.mark.sampled(quick=0, thorough=1)
@pytest.mark.parametrize("kind", ["F16", "BF16"])
def test_matrices_of_half_floats_stay_so_and_compute_in_float32(path, kind):
    keys, tensors = gguf_files.converted(*gguf_files.llama(64))
    for name, x in tensors.items():
        tensors[name] = (kind, gguf.quantize(x, gguf_files.Type[kind])) if x.ndim == 2 else x
    model = zoo.load(write(path, keys, tensors))
    assert sum(x.nbytes for x in jax.tree.leaves(model)) < path.stat().st_size
    floats = zoo.load(path, dequantize=True)
    assert {x.dtype for x in jax.tree.leaves(floats)} == {np.dtype(np.float32)}
    expected = run(floats, TOKENS)
    assert_close(run(model, TOKENS), expected)
    assert_close(Decoder(model)(TOKENS, model.cache(1, 8))[0], expected[:, -1])


def test_a_folder_a_split_file_and_a_file_on_the_hub(tmp_path, monkeypatch):
    keys, tensors, _ = gguf_files.quantized("Q8_0", 32)
    (folder := tmp_path / "parts").mkdir()
    write(folder / "m.gguf", keys, tensors, split_max_tensors=7)
    first, last = sorted(folder.iterdir())
    expected = jax.tree.leaves(zoo.load(write(tmp_path / "whole.gguf", keys, tensors)))
    served = {("owner/model", f"q8/{file.name}"): file for file in (first, last)}
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *asked: served[asked])
    blob = shutil.copyfile(tmp_path / "whole.gguf", tmp_path / "blob")
    for name in (tmp_path, blob, folder, first, str(last), f"owner/model/q8/{first.name}"):
        for a, b in zip(jax.tree.leaves(zoo.load(name)), expected, strict=True):
            np.testing.assert_array_equal(a, b)
    last.unlink()
    with pytest.raises(ValueError, match=f"has no {last.name}"):
        zoo.load(first)
    with pytest.raises(ValueError, match=r"has split\.count=2"):
        zoo.load(first.rename(tmp_path / "one.gguf"))
    with pytest.raises(ValueError, match=r"Give one of one\.gguf, whole\.gguf"):
        zoo.load(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"none\.gguf"):
        zoo.load(tmp_path / "none.gguf")


BYTES = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.tokens": ["a", "b", "Ġ", "1", "ab", "Ġab", "11", "111", "<|end|>", "<x>"],
    "tokenizer.ggml.token_type": [1] * 8 + [3, 4],
    "tokenizer.ggml.merges": ["a b", "Ġ ab", "1 1", "11 1"],
    "tokenizer.ggml.eos_token_id": 8,
    "tokenizer.chat_template": "{{ messages }}",
}
PIECES = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "c", "▁", "a", "b", "▁a", "ab", "ba"]
    + [f"<0x{byte:02X}>" for byte in range(256)],
    "tokenizer.ggml.token_type": [2, 3, 3] + [1] * 7 + [6] * 256,
    "tokenizer.ggml.scores": [0.0] * 7 + [-3.0, -2.0, -1.0] + [0.0] * 256,
}


def tokenizer_of(path, keys):
    own, tensors, _ = gguf_files.quantized("Q8_0", 32)
    return zoo.load(write(path, own | keys, tensors)).tokenizer


@pytest.mark.parametrize(
    ("pre", "digits"),
    [("gpt-2", [6, 6]), ("smollm", [3] * 4), ("qwen2", [3] * 4), ("llama-bpe", [7, 3])],
)
def test_the_tokenizer_cuts_words_as_its_name_says(path, pre, digits):
    tokenizer = tokenizer_of(path, BYTES | {"tokenizer.ggml.pre": pre})
    tokens = tokenizer.encode("ab ab1111<x><|end|>")
    assert tokens.tolist() == [4, 5, *digits, 9, 8]
    assert tokenizer.decode(tokens) == "ab ab1111<x>"
    assert (tokenizer.end, tokenizer.chat_template) == (8, "{{ messages }}")
    assert tokenizer.adds_start == (pre == "llama-bpe")


def test_sentencepiece_joins_by_score_and_falls_back_on_bytes(path):
    tokenizer = tokenizer_of(path, PIECES)
    tokens = tokenizer.encode("aba ab!")
    assert tokens.tolist() == [7, 9, 4, 8, 10 + ord("!")]
    assert tokenizer.decode(tokens) == "aba ab!"
    assert (tokenizer.start, tokenizer.end, tokenizer.adds_start) == (1, 2, True)


def test_an_unknown_tokenizer_is_left_out_with_a_warning(path):
    with pytest.warns(UserWarning, match="pre='viking'"):
        assert tokenizer_of(path, BYTES | {"tokenizer.ggml.pre": "viking"}) is None


NAN = np.full((32, 34), 255, np.uint8)


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.architecture": "gemma"}, {}, "architecture='gemma'"),
        ({"general.type": "adapter"}, {}, "type='adapter'"),
        ({"llama.expert_count": 8}, {}, "expert_count=8"),
        ({"llama.rope.dimension_count": 4}, {}, "dimension_count=4"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "type='longrope'"),
        ({"llama.block_count": 10**9}, {}, "block_count=1000000000"),
        ({"llama.attention.key_length": 2**30}, {}, "heads of 1073741824"),
        ({"llama.attention.head_count_kv": 3}, {}, "do not fit together"),
        ({"llama.context_length": None}, {}, "no llama.context_length"),
        ({}, {"output.weight": ("IQ2_XXS", np.zeros((32, 66), np.uint8))}, "output.* IQ2_XXS"),
        ({}, {"output.weight": ("Q8_0", NAN)}, "output.weight .* scale must be finite"),
        ({}, {"blk.0.ffn_up.weight": None}, "lack blk.0.ffn_up.weight"),
        ({}, {"blk.0.ffn_up.scale": np.ones(1, "f")}, "hold blk.0.ffn_up.scale"),
    ],
)
def test_what_the_model_cannot_follow_is_refused_by_name(path, keys, tensors, message):
    own, held, _ = gguf_files.quantized("Q8_0", 32)
    with pytest.raises(ValueError, match=message) as raised:
        zoo.load(write(path, own | keys, held | tensors))
    assert "m.gguf" in str(raised.value)


def test_a_big_endian_file_is_refused(path):
    write(path, *gguf_files.quantized("Q8_0", 32)[:2], endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(ValueError, match="is big-endian"):
        zoo.load(path)


@pytest.mark.filterwarnings("ignore:model.tokenizer is None")
@pytest.mark.sampled(quick=0, thorough=1)
@pytest.mark.parametrize("vocabulary", [BYTES | {"tokenizer.ggml.pre": "qwen2"}, PIECES])
def test_any_damage_loads_or_is_refused_by_name(path, vocabulary):
    keys, tensors, _ = gguf_files.quantized("Q5_1", 32)
    content = write(path, keys | vocabulary, tensors).read_bytes()
    draw, errors, header = random.Random(0), [], gguf.GGUFReader(path).data_offset
    for trial in range(150 * TIMES):
        at = draw.randrange(header if trial % 8 else len(content))
        changed = bytes([draw.choice([0, 1, 9, 255, content[at] ^ 1 << draw.randrange(8)])])
        path.write_bytes(content[:at] + (changed + content[at + 1 :] if trial % 8 else b""))
        try:
            assert isinstance(zoo.load(path), nnx.Module)
            assert trial % 8 or at > len(content) - 32  # only padding may be cut
        except ValueError as error:
            errors.append(str(error))
    assert len(errors) > 20 * TIMES
    assert all("m.gguf" in error for error in errors)
