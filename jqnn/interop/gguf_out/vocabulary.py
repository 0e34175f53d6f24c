"""A tokenizer.json as GGUF's keys. llama.cpp knows the ways to split a text only by their names."""

import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import gguf
from gguf import TokenType

from jqnn.core import checks
from jqnn.data.text import Tokenizer
from jqnn.data.word_patterns import GPT2, LLAMA3, QWEN2, TEKKEN

Component = dict[str, Any]

# By the patterns that split a text in turn, and whether a whole word is looked up before merging.
_SPLITS = {
    ((GPT2,), False): "gpt-2",
    ((r"\p{N}", GPT2), False): "smollm",
    ((QWEN2,), False): "qwen2",
    ((LLAMA3,), False): "smaug-bpe",
    ((LLAMA3,), True): "llama-bpe",
    ((TEKKEN,), True): "tekken",
}
_SPACE = "▁"
_IDLE_MERGE = "\t \t"  # llama.cpp needs one. Byte-level tokens have another letter for a tab.


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Tokenizer | None, size: int) -> None:
    if tokenizer is None:
        writer.add_tokenizer_model("none")
        return
    whole = json.loads(tokenizer.definition)
    model = whole["model"]
    if model.get("type", "BPE") != "BPE" or "merges" not in model:
        _refuse("a model of the type", model.get("type"))
    for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            _refuse(key, model[key])
    tokens, kinds = _tokens(whole, size)
    merges = [each.split(" ") if isinstance(each, str) else each for each in model["merges"]]
    splits = list(_steps(whole.get("pre_tokenizer"), "pretokenizers"))
    normalizers = list(_steps(whole.get("normalizer"), "normalizers"))
    if any(step["type"] == "ByteLevel" for step in splits):
        # llama.cpp normalizes nothing, but nearly all text is in this form already.
        for step in (step for step in normalizers if step["type"] != "NFC"):
            _refuse("the normalizer", step)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_split_name(splits, bool(model.get("ignore_merges"))))
        writer.add_token_merges([" ".join(pair) for pair in merges] or [_IDLE_MERGE])
    else:
        writer.add_tokenizer_model("llama")
        _add_pieces(writer, model, merges, [*normalizers, *splits], tokens, kinds)
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    _add_special(writer, tokenizer, size)


def _refuse(what: str, value: Any) -> NoReturn:
    raise ValueError(
        f"the tokenizer has {what} {checks.brief(value)}, so llama.cpp would give other tokens"
    )


def _steps(step: Component | None, inner: str) -> Iterator[Component]:
    if step is not None and step["type"] == "Sequence":
        for each in step[inner]:
            yield from _steps(each, inner)
    elif step is not None:
        yield step


def _tokens(whole: dict[str, Any], size: int) -> tuple[list[str], list[TokenType]]:
    """One for each row of the table, which may have more rows than the tokenizer has tokens."""
    known = {index: (text, TokenType.NORMAL) for text, index in whole["model"]["vocab"].items()}
    for each in whole.get("added_tokens") or ():
        for key in filter(each.get, ("lstrip", "rstrip", "single_word")):
            _refuse(f"{key} for the token", each["content"])
        kind = TokenType.CONTROL if each.get("special") else TokenType.USER_DEFINED
        known[each["id"]] = each["content"], kind
    if (last := max(known, default=0)) >= size:
        raise ValueError(f"the tokenizer has the token {last}, but the model's table {size} rows")
    filled = [known.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)]
    return [text for text, _ in filled], [kind for _, kind in filled]


def _split_name(steps: list[Component], looks_up_words: bool) -> str:
    patterns = []
    for step in steps:
        if step["type"] == "ByteLevel" and step is steps[-1] and not step.get("add_prefix_space"):
            patterns += [GPT2] * step.get("use_regex", True)
        elif step["type"] == "Digits" and step.get("individual_digits"):
            patterns.append(r"\p{N}")
        elif step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
            patterns.append(step["pattern"].get("Regex"))
        else:
            _refuse("the pre-tokenizer", step)
    if (key := (tuple(patterns), looks_up_words)) not in _SPLITS:
        _refuse(f"ignore_merges={looks_up_words} with a pre-tokenizer that splits at", patterns)
    return _SPLITS[key]


def _add_pieces(
    writer: gguf.GGUFWriter,
    model: dict[str, Any],
    merges: list[list[str]],
    steps: list[Component],
    tokens: list[str],
    kinds: list[TokenType],
) -> None:
    """SentencePiece's kind, which merges the pair whose token has the highest score."""
    adds_space, space = False, " "
    for step in steps:
        if step == {"type": "Prepend", "prepend": _SPACE}:
            adds_space = True
        elif step == {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}:
            space = _SPACE
        elif step["type"] == "Metaspace" and step["replacement"] == _SPACE:
            if step.get("split", True):
                _refuse("the pre-tokenizer", step)
            adds_space, space = step.get("prepend_scheme") != "never", _SPACE
        else:
            _refuse("the step", step)
    if model.get("ignore_merges"):
        _refuse("ignore_merges", True)
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    writer.add_add_space_prefix(adds_space)
    writer.add_token_scores([-float(ranks.get(text, len(merges))) for text in tokens])
    for index, text in enumerate(tokens):
        if text == model.get("unk_token"):
            kinds[index] = TokenType.UNKNOWN
        elif model.get("byte_fallback") and re.fullmatch(r"<0x[0-9A-F]{2}>", text):
            kinds[index] = TokenType.BYTE
        elif kinds[index] == TokenType.NORMAL:
            tokens[index] = text.replace(space, _SPACE)


def _add_special(writer: gguf.GGUFWriter, tokenizer: Tokenizer, size: int) -> None:
    roles = {
        "start": writer.add_bos_token_id,
        "end": writer.add_eos_token_id,
        "end_of_turn": writer.add_eot_token_id,
        "padding": writer.add_pad_token_id,
        "unknown": writer.add_unk_token_id,
    }
    for role, add in roles.items():
        if (index := getattr(tokenizer, role)) is None:
            continue
        if not 0 <= index < size:
            raise ValueError(f"the tokenizer has {role}={index}, but the model's table {size} rows")
        add(index)
    writer.add_add_bos_token(bool(tokenizer.adds_start))
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)
