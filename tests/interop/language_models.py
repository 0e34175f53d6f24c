"""Tiny language models of every kind that is exported, and tokenizers for them."""

import collections
import functools
import itertools
import json

import jax.numpy as jnp
import numpy as np
from flax import nnx

import jqnn
from jqnn import zoo
from jqnn.zoo.reading.config import Config
from jqnn.zoo.reading.rope import rope_options

TEXT = (
    "The café's 12345 foxes JUMPED over the lazy dogs, didn't they?\n\n  They'LL say: a/b ☃ "
    "theThe 1999.\r\n\tif x == 100:\n        return 'the other'   "
)
TEMPLATE = "{% for m in messages %}<|start|>{{ m['role'] }}: {{ m['content'] }}<|end|>{% endfor %}"
VOCABULARY, CONTEXT = 384, 256
WINDOWS = np.random.default_rng(0).integers(VOCABULARY, size=(4, 64))
QKV = ("q_proj", "k_proj", "v_proj")
PLAIN = {"activations": {"mode": "float"}, "correct_bias": False}

_PRINTED = [*range(33, 127), *range(161, 173), *range(174, 256)]
_LETTERS = {byte: chr(byte) for byte in _PRINTED} | {
    byte: chr(256 + n) for n, byte in enumerate(sorted({*range(256)} - {*_PRINTED}))
}
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


def split_at(pattern):
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}
    steps = [split | {"invert": False}, BYTES | {"use_regex": False}]
    return {"type": "Sequence", "pretokenizers": steps}


def _merges(letters):
    """They cross the borders of words, so that only the right splits give the right tokens."""
    pieces, found = list(letters), []
    while len(found) < 70:
        found.append(pair := collections.Counter(itertools.pairwise(pieces)).most_common(1)[0][0])
        merged = []
        for piece in pieces:
            merged[-1:] = (
                ["".join(pair)] if (*merged[-1:], piece) == pair else [*merged[-1:], piece]
            )
        pieces = merged[len(found) % 3 :] + merged[: len(found) % 3]
    return found


def tokenizer(pre_tokenizer=BYTES, normalizer=None, space=None, **options):
    """With `space`, it is of SentencePiece's kind."""
    if space is None:
        alphabet, letters = [*_LETTERS.values()], [_LETTERS[byte] for byte in TEXT.encode()]
    else:
        letters = TEXT.replace(" ", space).replace("☃", "")
        alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), *sorted(set(letters))]
    merges = _merges(letters)
    texts = dict.fromkeys(["<|start|>", "<|end|>", *alphabet, *map("".join, merges)])
    vocabulary = {text: index for index, text in enumerate(texts)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = {"<|start|>": 0, "<|end|>": 1, "<tool>": len(texts)}
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": bool(space)}
    whole = {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": text, "special": index < 2, **flags}
            for text, index in added.items()
        ],
        "normalizer": normalizer,
        "pre_tokenizer": pre_tokenizer,
        "post_processor": None,
        "decoder": None if space else BYTES,
        "model": model | options,
    }
    return zoo.Tokenizer(json.dumps(whole), 1, start=0, chat_template=TEMPLATE)


def _drawn(model):
    """Norms and biases start as ones and zeros, which would hide a mistake."""
    random, state = np.random.default_rng(1), nnx.state(model)
    for path, variable in nnx.to_flat_state(state):
        x = random.normal(size=variable.shape)
        x = {"scale": np.exp(x / 4), "kernel": x / np.sqrt(len(x))}.get(path[-1], x / 4)
        variable.set_value(jnp.asarray(x.astype(variable.dtype)))
    nnx.update(model, state)
    return model


def _made(kind, **options):
    sizes = {"vocabulary": VOCABULARY, "context": CONTEXT, "width": 64, "hidden": 96, "depth": 2}
    options = sizes | {"heads": 4, "tokenizer": tokenizer()} | options
    return _drawn(nnx.eval_shape(lambda: kind(**options, rngs=nnx.Rngs(0))))


gpt2 = functools.partial(_made, zoo.GPT2)
llama = functools.partial(_made, zoo.Llama, key_heads=2, rope_base=500.0)


def rope(kind, size=16, **settings):
    scaling = {"rope_type": kind, "factor": 4.0, **settings}
    scaling |= {} if kind == "linear" else {"original_max_position_embeddings": 64}
    return rope_options(Config("", {"rope_theta": 500.0, "rope_scaling": scaling}), size, CONTEXT)


# What both formats hold.
MODELS = {
    "llama": llama,
    "gpt2": gpt2,
    "qwen3-yarn": functools.partial(llama, normalizes_heads=True, head_size=32, **rope("yarn", 32)),
    "llama3-untied": functools.partial(
        llama, tied=False, head_size=8, **rope("llama3", 8, low_freq_factor=1, high_freq_factor=4)
    ),
    "qwen2": functools.partial(llama, biased=QKV, epsilon=0.01),
    "gpt2-untied": functools.partial(gpt2, tied=False),
    "biases-linear": functools.partial(
        llama, biased=(*QKV, "o_proj", "gate_proj", "up_proj", "down_proj"), **rope("linear")
    ),
    "one-bias": functools.partial(llama, biased=["k_proj"], activation="swish"),
    "qwen2-yarn": functools.partial(llama, biased=QKV, **rope("yarn", attention_factor=1.3)),
}


def recipe(*rules, **default):
    return {"default": PLAIN | default, "rules": list(rules), "check": False}


def in_blocks(dtype, **settings):
    return {"dtype": dtype, "block_size": 32, "scale_dtype": "float16", **settings}


@functools.cache
def entries(name, preset):
    return zoo.quantize(MODELS[name](depth=1), WINDOWS, preset)


def with_loud_channels(model):
    """So that rescaling is worth its while."""
    state = nnx.state(model)
    for path, variable in nnx.to_flat_state(state):
        x = np.array(variable.get_value())
        if path[-1] == "scale" and len(path) > 2:
            x[::16] *= 20
        elif path[-2:] == ("up_proj", "kernel"):
            x[:, ::32] *= 20
        elif path[-1] == "kernel":
            x[::16] /= 20
        variable.set_value(jnp.asarray(x))
    nnx.update(model, state)
    return model


@nnx.jit
def _compiled(model, tokens):
    return model(tokens)


def logits(model, tokens):
    batch = np.asarray(tokens, np.int32)[None]
    is_entries = isinstance(model, jqnn.EntryPoints)
    return np.asarray(model["score"](batch) if is_entries else _compiled(model, batch))[0]


def sqnr(expected, found):
    expected = np.asarray(expected, np.float64)
    return 10 * np.log10(np.square(expected).sum() / (np.square(expected - found).sum() + 1e-300))
