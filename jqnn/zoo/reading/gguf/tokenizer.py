"""The `tokenizer.json` that a GGUF file's vocabulary stands for."""

import json
from typing import Any

from jqnn._util import warn
from jqnn.data import word_patterns
from jqnn.data.text import Tokenizer
from jqnn.zoo.reading.config import Config, Count

_KEY = "tokenizer.ggml."
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # the types of tokens
_ROLES = {"start": "bos", "end": "eos", "padding": "padding", "unknown": "unknown"}
_SPACE = "▁"

_LLAMA3 = ("llama-bpe", "llama3", "llama-v3", "falcon3", "pixtral")
_QWEN2 = ("qwen2", "deepseek-r1-qwen")
_BY_DIGITS = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva")
# The pattern that cuts a text into words, for each name of `pre`. None is GPT-2's own.
_PATTERNS: dict[str, str | None] = {
    **dict.fromkeys(("gpt-2", *_BY_DIGITS)),
    **dict.fromkeys((*_LLAMA3, "smaug-bpe", "dbrx"), word_patterns.LLAMA3),
    **dict.fromkeys(_QWEN2, word_patterns.QWEN2),
    "tekken": word_patterns.TEKKEN,
}


def read_tokenizer(config: Config, architecture: str) -> Tokenizer | None:
    """An unsupported tokenizer is only a warning, since the model runs on token ids without it."""
    if config.values.get(f"{_KEY}model") in (None, "none", "no_vocab"):
        return None
    try:
        return _tokenizer(config, architecture)
    except ValueError as error:
        warn(
            f"model.tokenizer is None for {config.where}. Set it to a zoo.Tokenizer of the "
            f"original model's tokenizer.json. The reason: {error}"
        )
        return None


def _tokenizer(config: Config, architecture: str) -> Tokenizer:
    kind, pre = config.get(f"{_KEY}model", str), config.get(f"{_KEY}pre", str, "default")
    if pre == "default":  # files from before that key have only the architecture to go by
        pre = {"gpt2": "gpt-2", "qwen2": "qwen2", "qwen3": "qwen2"}.get(architecture, pre)
    if (definition := config.get("tokenizer.huggingface.json", str, None)) is None:
        if config.choice(f"{_KEY}model", ("gpt2", "llama")) == "gpt2" and pre not in _PATTERNS:
            config.refuse(f"{_KEY}pre", f"but the zoo has only {', '.join(_PATTERNS)}")
        definition = json.dumps(_definition(config, kind, pre))
    defaults = {"unknown": 0, "start": 1, "end": 2} if kind == "llama" else {}
    special = {
        role: config.get(f"{_KEY}{short}_token_id", Count, defaults.get(role))
        for role, short in (_ROLES | {"end_of_turn": "eot"}).items()
    }
    adds_start = kind == "llama" or pre in (*_LLAMA3, "tekken")
    adds_start = config.get(f"{_KEY}add_bos_token", bool, adds_start)
    template = config.get("tokenizer.chat_template", str, None)
    return Tokenizer(definition, **special, adds_start=adds_start, chat_template=template)


def _definition(config: Config, kind: str, pre: str) -> dict[str, Any]:
    tokens = config.get(f"{_KEY}tokens", list[str])
    types = _per_token(config, "token_type", [_NORMAL] * len(tokens))
    vocabulary = {text: index for index, text in enumerate(tokens)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": index, "content": text, "special": types[index] != _USER_DEFINED, **flags}
        for text, index in vocabulary.items()
        if text and types[index] in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ]
    if kind == "llama":
        scores = _per_token(config, "scores", [0.0] * len(tokens))
        pieces = {text: scores[at] for text, at in vocabulary.items() if types[at] == _NORMAL}
        parts = _of_pieces(pieces, config.get(f"{_KEY}add_space_prefix", bool, True))
        parts["model"]["byte_fallback"] = all(f"<0x{n:02X}>" in vocabulary for n in range(256))
        if _UNKNOWN in types:
            parts["model"]["unk_token"] = tokens[types.index(_UNKNOWN)]
    else:
        parts = _of_bytes(config.get(f"{_KEY}merges", list[str], []), vocabulary, pre)
    parts["model"] |= {"type": "BPE", "vocab": vocabulary}
    return {"version": "1.0", "added_tokens": added, "post_processor": None, **parts}


def _per_token(config: Config, key: str, default: list[Any]) -> list[Any]:
    found = config.get(f"{_KEY}{key}", list[float], default)
    if len(found) != len(default):
        raise ValueError(f"{config.where} has {len(default)} tokens, but {len(found)} of {key}")
    return found


def _of_bytes(merges: list[str], vocabulary: dict[str, int], pre: str) -> dict[str, Any]:
    pattern, steps = _PATTERNS[pre], list[dict[str, Any]]()
    if pre in _BY_DIGITS:
        steps.append({"type": "Digits", "individual_digits": True})
    if pattern:
        split = {"pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        steps.append({"type": "Split", **split})
    plain = {"add_prefix_space": False, "trim_offsets": False, "use_regex": pattern is None}
    steps.append({"type": "ByteLevel", **plain})
    # No text can reach a merge of tokens that are not there.
    pairs = ((a, b) for a, _, b in (merge.partition(" ") for merge in merges))
    known = [
        (a, b) for a, b in pairs if a in vocabulary and b in vocabulary and a + b in vocabulary
    ]
    return {
        "normalizer": {"type": "NFC"} if pre in _QWEN2 else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps} if steps[1:] else steps[0],
        "decoder": steps[-1],
        "model": {"merges": known, "ignore_merges": pre in (*_LLAMA3, "tekken")},
    }


def _of_pieces(scores: dict[str, float], has_prefix: bool) -> dict[str, Any]:
    """SentencePiece joins the two neighbours that make the piece with the highest score."""
    longest = 64  # far more than any piece has, and it bounds the work
    merges = [
        (text[:at], text[at:])
        for text in sorted(scores, key=lambda text: -scores[text])
        for at in range(1, min(len(text), longest))
        if text[:at] in scores and text[at:] in scores
    ]

    def replace(old: str, new: str) -> dict[str, Any]:
        return {"type": "Replace", "pattern": {"String": old}, "content": new}

    before = [{"type": "Prepend", "prepend": _SPACE}] * has_prefix
    after = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * has_prefix
    decoders = [replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}, *after]
    return {
        "normalizer": {"type": "Sequence", "normalizers": [*before, replace(" ", _SPACE)]},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"merges": merges, "fuse_unk": True},
    }
