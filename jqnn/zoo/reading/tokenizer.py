"""A tokenizer with its special tokens and chat template, from the files of transformers."""

import json
from pathlib import Path
from typing import Any

from jqnn._util import first_line, warn
from jqnn.data.text import Tokenizer
from jqnn.zoo.reading.config import Config
from jqnn.zoo.reading.files import Files

_SETTINGS = "tokenizer_config.json"
_ROLES = {"start": "bos", "end": "eos", "padding": "pad", "unknown": "unk"}


def read_tokenizer(config: Config, files: Files) -> Tokenizer | None:
    if (path := files.find("tokenizer.json")) is None:
        return None
    tokenizer = Tokenizer(path.read_text("utf-8-sig"))
    settings = files.config(_SETTINGS) if _optional(files, _SETTINGS) else Config(_SETTINGS, {})
    whole = json.loads(tokenizer.definition)
    ids = _ids(whole)
    for role, short in _ROLES.items():
        text = settings.get(f"{short}_token", str | dict[str, Any], None)
        named = ids.get(str(text.get("content")) if isinstance(text, dict) else text)
        given = config.get(f"{short}_token_id", int | list[int], None)
        numbered = next(iter(given), None) if isinstance(given, list) else given
        if numbered is not None and numbered < 0:  # some configs write -1 for no token
            numbered = None
        if role == "end" and numbered is not None:
            tokenizer.end = numbered
            tokenizer.end_of_turn = None if named == numbered else named
        else:
            setattr(tokenizer, role, numbered if named is None else named)
    leads = _leading_token(whole.get("post_processor"))
    adds_start = leads is not None and ids.get(leads) == tokenizer.start
    tokenizer.adds_start = settings.get("add_bos_token", bool, adds_start)
    tokenizer.chat_template = _chat_template(files, settings)
    return tokenizer


def _optional(files: Files, file: str) -> Path | None:
    try:
        return files.find(file)
    except OSError as error:  # offline, with a cache that holds only what the model needs to run
        warn(f"the tokenizer may lack special tokens or its chat template: {first_line(error)}")
        return None


def _ids(whole: dict[str, Any]) -> dict[str | None, int]:
    vocabulary = whole["model"].get("vocab", {})
    if isinstance(vocabulary, list):  # a Unigram's pairs of text and score
        vocabulary = {text: index for index, (text, _) in enumerate(vocabulary)}
    return vocabulary | {each["content"]: each["id"] for each in whole.get("added_tokens") or ()}


def _leading_token(processor: dict[str, Any] | None) -> str | None:
    """The special token that a post-processor puts before a text."""
    if not processor:
        return None
    inner = filter(None, map(_leading_token, processor.get("processors", ())))
    first: Any = next(iter(processor.get("single", ())), {})
    return next(inner, first.get("SpecialToken", {}).get("id"))


def _chat_template(files: Files, settings: Config) -> str | None:
    if path := _optional(files, "chat_template.jinja"):
        return path.read_text("utf-8-sig")
    given = settings.get("chat_template", str | list[dict[str, str]], None)
    if isinstance(given, list):
        return next((each.get("template") for each in given if each.get("name") == "default"), None)
    return given
