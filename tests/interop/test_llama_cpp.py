"""GGUF files in llama.cpp's own programs, which must be on the PATH."""

import json
import shutil
import subprocess

import gguf
import jax.numpy as jnp
import numpy as np
import pytest

import jqnn
from jqnn import zoo
from tests.interop import language_models as lm

if shutil.which("llama-results") is None:
    pytest.skip("llama.cpp's programs are not on the PATH", allow_module_level=True)

pytestmark = pytest.mark.thorough

# As published tokenizers spell them.
QWEN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3 = QWEN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DIGITS = {"type": "Digits", "individual_digits": True}
SPACES = [
    {"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
]
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
TOKENIZERS = {
    "gpt2": {},
    "smollm": {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [DIGITS, lm.BYTES]}},
    "qwen": {"pre_tokenizer": lm.split_at(QWEN), "normalizer": {"type": "NFC"}},
    "llama3": {"pre_tokenizer": lm.split_at(LLAMA3), "ignore_merges": True},
    "llama3-merging": {"pre_tokenizer": lm.split_at(LLAMA3)},
    "tekken": {"pre_tokenizer": lm.split_at(TEKKEN), "ignore_merges": True},
    "no-merges": {"merges": []},
    "llama2": {
        "pre_tokenizer": None,
        "normalizer": {"type": "Sequence", "normalizers": SPACES},
        "space": "▁",
    },
    "mistral": {"pre_tokenizer": METASPACE, "space": "▁"},
    "characters": {"pre_tokenizer": None, "space": " "},
}


def run(program, model, text, folder, *options, **settings):
    jqnn.interop.to_gguf(model, folder / "model.gguf", **settings)
    (folder / "text").write_bytes(text.encode())
    command = [program, "-m", "model.gguf", "-f", "text", "--no-escape", *options]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def agreement(model, folder, text=lm.TEXT, **settings):
    options = "-o", "results.gguf", "-t", "1", "-ctk", "f32", "-ctv", "f32", "-fa", "off"
    run("llama-results", model, text, folder, *options, **settings)
    found = {each.name: each.data for each in gguf.GGUFReader(folder / "results.gguf").tensors}
    np.testing.assert_array_equal(found["tokens"], lm.tokenizer().encode(text))
    return lm.sqnr(lm.logits(model, found["tokens"]), found["logits"].reshape(-1, lm.VOCABULARY))


@pytest.mark.sampled(thorough=5)
@pytest.mark.parametrize("name", lm.MODELS)
def test_each_architecture_gives_the_same_logits(name, tmp_path):
    # llama.cpp takes GELU from a table of float16.
    assert agreement(lm.MODELS[name](), tmp_path) > (60 if "gpt2" in name else 90)


def test_any_rates_of_rotation_and_any_gain(tmp_path):
    model = lm.llama(biased=lm.QKV, rope_stretch=np.linspace(3, 1, 8), rope_gain=0.8)
    assert agreement(model, tmp_path) > 90


@pytest.mark.sampled(thorough=0)
def test_a_sliding_window_may_be_the_context(tmp_path):
    assert agreement(lm.llama(windows=[None, 200]), tmp_path, context=200) > 90


@pytest.mark.sampled(thorough=0)
def test_bfloat16(tmp_path):
    assert agreement(lm.llama(dtype=jnp.bfloat16), tmp_path) > 30


@pytest.mark.sampled(thorough=1)
@pytest.mark.parametrize(("name", "preset"), [("llama", "gguf-q4"), ("gpt2", "gguf-q8")])
def test_the_presets(name, preset, tmp_path):
    # llama.cpp rounds each layer's input to 8 bits.
    assert agreement(lm.entries(name, preset), tmp_path) > 35


@pytest.mark.parametrize("name", TOKENIZERS)
def test_llama_cpp_gives_the_original_tokens(name, tmp_path):
    tokenizer = lm.tokenizer(**TOKENIZERS[name])
    # After a special token, SentencePiece's kinds differ among themselves over a space.
    text = lm.TEXT + "<|end|><tool> the" * ("space" not in TOKENIZERS[name])
    model = lm.llama(depth=1, tokenizer=tokenizer)
    found = json.loads(run("llama-tokenize", model, text, tmp_path, "--ids"))
    assert found == tokenizer.encode(text).tolist()
    tokenizer.adds_start = True
    assert json.loads(run("llama-tokenize", model, text, tmp_path, "--ids")) == [0, *found]


def test_a_model_without_a_tokenizer_loads(tmp_path):
    jqnn.interop.to_gguf(lm.llama(tokenizer=None), file := tmp_path / "model.gguf")
    command = ["llama-bench", "-m", file, "-p", "8", "-n", "0", "-r", "1", "-t", "1", "-o", "json"]
    assert json.loads(subprocess.check_output(command))[0]["n_prompt"] == 8


@pytest.mark.sampled(thorough=1)
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_published_tokenizers(name, tmp_path):
    tokenizer = zoo.load(name).tokenizer
    model = lm.llama(vocabulary=50304, width=32, depth=1, tokenizer=tokenizer)
    text = lm.TEXT + "<|endoftext|><|im_start|>user\n日本語, Ünï 🙂"
    found = json.loads(run("llama-tokenize", model, text, tmp_path, "--ids"))
    assert found == tokenizer.encode(text).tolist()
