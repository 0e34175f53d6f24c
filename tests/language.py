"""Tiny language models, whose tokens are single characters."""

import json
import string

from flax import nnx

from jqnn import zoo

CHARACTERS = string.ascii_lowercase + " .\né☃"
TEXT = "the quick brown fox jumps over the lazy dog.\nthe café has a ☃ in it.\n"
_SIZES = {"vocabulary": len(CHARACTERS), "context": 24, "width": 32, "depth": 2, "heads": 4}


def tokenizer():
    vocabulary = {character: index for index, character in enumerate(CHARACTERS)}
    parts = dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor", "padding"))
    cut = {"max_length": 4, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    parts |= {"model": model, "decoder": {"type": "Fuse"}, "truncation": cut, "added_tokens": []}
    return zoo.Tokenizer(json.dumps({"version": "1.0", **parts}))


def gpt2(**options):
    return zoo.GPT2(**_SIZES | options, tokenizer=tokenizer(), rngs=nnx.Rngs(0))


def shallow():
    return gpt2(depth=1)


def llama(**options):
    sizes = {**_SIZES, "hidden": 32, "key_heads": 2, **options}
    return zoo.Llama(**sizes, tokenizer=tokenizer(), rngs=nnx.Rngs(0))
