"""Checkpoints as transformers runs them."""

import functools
import json

import jax.numpy as jnp
import numpy as np
import pytest

import jqnn
from jqnn import zoo
from jqnn.data.word_patterns import QWEN2
from tests.interop import language_models as lm

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
pytest.importorskip("compressed_tensors")

pytestmark = [pytest.mark.oracles, pytest.mark.thorough]

TOKENS = np.random.default_rng(3).integers(lm.VOCABULARY, size=40)
MODELS = lm.MODELS | {
    "mistral": functools.partial(lm.llama, windows=[8, 8], activation="gelu_new"),
    "some-windows": functools.partial(lm.llama, windows=[8, None], tokenizer=None),
    "qwen2-class": functools.partial(
        lm.MODELS["qwen2"], tokenizer=lm.tokenizer(lm.split_at(QWEN2))
    ),
    "qwen3-biases": functools.partial(
        lm.llama, normalizes_heads=True, biased=["o_proj"], windows=[None, 5]
    ),
    "gpt2-scales": functools.partial(lm.gpt2, scales=[1.0, 0.1], activation="relu"),
}
DYNAMIC = {"mode": "dynamic"}
FP8 = {"weights": {"dtype": "fp8"}, "activations": DYNAMIC | {"dtype": "fp8"}}


def agreement(model, folder):
    jqnn.interop.to_compressed_tensors(model, folder)
    theirs, notes = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(notes.values())
    with torch.no_grad():
        found = theirs(torch.tensor(TOKENS)[None]).logits[0].float().numpy()
    return lm.sqnr(lm.logits(model, TOKENS), found)


def groups(folder):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    return list(config["config_groups"].values())


@pytest.mark.sampled(thorough=4)
@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_gives_the_same_logits(name, tmp_path):
    assert agreement(jqnn.quantize_params(MODELS[name](), "w4"), tmp_path) > 90


@pytest.mark.sampled(thorough=1)
@pytest.mark.parametrize(
    "weights",
    [
        {"dtype": "uint4", "symmetric": False, "block_size": 64},
        {"dtype": "int8"},
        {"dtype": "int8", "symmetric": False, "granularity": "tensor"},
        {"bits": 3, "symmetric": False, "block_size": 32, "scale_dtype": "float16"},
        {"dtype": "fp8"},
        {"dtype": "fp8", "block_size": [32, 32]},
    ],
)
def test_each_type_of_weight(weights, tmp_path):
    model = jqnn.quantize_params(lm.llama(depth=1), {"default": {"weights": weights}})
    assert agreement(model, tmp_path) > 90
    assert all(96 % group["weights"].get("group_size", 1) == 0 for group in groups(tmp_path)[-1:])


@pytest.mark.sampled(thorough=0)
@pytest.mark.parametrize(("name", "preset"), [("llama", "w4"), ("gpt2", "w8")])
def test_saved_entry_points(name, preset, tmp_path):
    jqnn.save(lm.entries(name, preset), tmp_path / "saved")
    assert agreement(jqnn.load(tmp_path / "saved"), tmp_path / "new") > 90


@pytest.mark.sampled(thorough=1)
@pytest.mark.parametrize(
    ("name", "settings", "format"),
    [
        ("llama", {"activations": DYNAMIC}, "int-quantized"),
        ("gpt2-untied", {"activations": DYNAMIC}, "int-quantized"),
        ("llama3-untied", {"weights": lm.in_blocks("int4")}, "pack-quantized"),
        ("qwen2", {"activations": {"mode": "static"}}, "int-quantized"),
    ],
)
def test_gains_are_folded_and_inputs_are_rounded_alike(name, settings, format, tmp_path):
    model = lm.with_loud_channels(MODELS[name](depth=1))
    entries = zoo.quantize(model, lm.WINDOWS, lm.recipe(rescale="foldable", **settings))
    layers = entries["score"].layers.values()
    rescaled = [x for x in layers if x.input_gain is not None and (x.input_gain != 1).any()]
    assert len(rescaled) >= (2 if "gpt2" in name else 6)
    # A value beside a tie may round the other way, but far less than jqnn's own error results.
    own = lm.sqnr(lm.logits(model, TOKENS), lm.logits(entries, TOKENS))
    assert agreement(entries, tmp_path) > max(45, own + 15)
    assert {group["format"] for group in groups(tmp_path)} == {format}


@pytest.mark.sampled(thorough=0)
def test_a_tied_head_that_rounds_its_input_keeps_its_codes(tmp_path):
    assert agreement(zoo.quantize(lm.llama(depth=1), lm.WINDOWS, lm.recipe(**FP8)), tmp_path) > 45
    assert [group["targets"] for group in groups(tmp_path)] == [["Linear"], ["lm_head"]]


@pytest.mark.sampled(thorough=0)
def test_bfloat16(tmp_path):
    model = jqnn.quantize_params(lm.llama(depth=1, dtype=jnp.bfloat16), "w8")
    assert agreement(model, tmp_path) > 35


def test_a_start_token_without_a_post_processor_is_added(tmp_path):
    tokenizer = lm.tokenizer()
    tokenizer.adds_start = True
    model = jqnn.quantize_params(lm.llama(depth=1, tokenizer=tokenizer), "w4")
    jqnn.interop.to_compressed_tensors(model, tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert theirs.encode(lm.TEXT) == [0, *tokenizer.encode(lm.TEXT).tolist()]


@pytest.mark.parametrize("biased", [(), lm.QKV])
def test_the_tokenizer_and_its_template(biased, tmp_path):
    model = jqnn.quantize_params(lm.llama(depth=1, biased=biased), "w4")
    jqnn.interop.to_compressed_tensors(model, tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert theirs.encode(lm.TEXT) == model.tokenizer.encode(lm.TEXT).tolist()
    assert (theirs.bos_token_id, theirs.eos_token_id) == (0, 1)
    chat = theirs.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False)
    assert chat == "<|start|>user: hi<|end|>"
