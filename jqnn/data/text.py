"""Text as a language model takes it."""

import codecs
import json
from typing import Any

import numpy as np

from jqnn import _limits as limits
from jqnn._util import PathLike, existing_file, first_line
from jqnn.core import checks

_CHARACTERS_PER_TOKEN = 8  # a first guess at how much of a long text to read
_UNSETTLED = 256  # so many tokens before a cut may differ from those of the whole text


class Tokenizer:
    """Text to tokens and back.

    Args:
        definition: The content of a `tokenizer.json` file.
        end: The token that ends a text, if there is one. So for `start`, `padding` and `unknown`.
        end_of_turn: The token that ends a turn of a chat, where that is not `end`.
        adds_start: Whether the model expects `start` before a text. `encode` never adds it.
        chat_template: The Jinja template that writes a chat as one text.
    """

    def __init__(
        self,
        definition: str,
        end: int | None = None,
        *,
        start: int | None = None,
        padding: int | None = None,
        unknown: int | None = None,
        end_of_turn: int | None = None,
        adds_start: bool = False,
        chat_template: str | None = None,
    ) -> None:
        import tokenizers

        self.definition, self.chat_template, self.adds_start = definition, chat_template, adds_start
        self.start, self.end, self.end_of_turn = start, end, end_of_turn
        self.padding, self.unknown = padding, unknown
        try:
            whole = {**json.loads(definition), "truncation": None, "padding": None}
            loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(whole))
            # Releases before 1.0, which transformers may ask for, have no separate compiled form.
            self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:  # the library raises no narrower type
            raise ValueError(
                f"definition={checks.brief(definition)} is not the content of a tokenizer.json: "
                f"{first_line(error)}"
            ) from error

    def encode(self, text: str) -> np.ndarray:
        """The tokens of `text` as int32, with none added."""
        if not isinstance(text, str):
            raise TypeError(f"text must be a str, got {checks.brief(text)}")
        return np.array(self._tokenizer.encode(text, add_special_tokens=False).ids, np.int32)

    def decode(self, tokens: Any) -> str:
        """The text of one sequence, without special tokens."""
        tokens = np.asarray(tokens)
        checks.rank("tokens", tokens, 1, "one sequence")
        known = [t >= 0 and self._tokenizer.id_to_token(t) is not None for t in tokens.tolist()]
        checks.require_all("tokens", tokens, known, "in the tokenizer's vocabulary")
        return self._tokenizer.decode(tokens.tolist(), skip_special_tokens=True)

    def windows(self, path: PathLike, length: int, count: int | None = None) -> np.ndarray:
        """A text file's first `count` runs of `length` tokens, as `(windows, length)`.

        They do not overlap. A file that has fewer gives as many whole ones as it has.
        """
        length = checks.integer("length", length, minimum=1)
        wanted = None if count is None else length * checks.integer("count", count, minimum=1)
        tokens = self._first(path, wanted)
        if len(tokens) < length:
            raise ValueError(
                f"the text {str(path)!r} is too short: it has {len(tokens)} tokens, "
                f"and one window takes {length}"
            )
        return tokens[: len(tokens) // length * length].reshape(-1, length)

    def _first(self, path: PathLike, count: int | None) -> np.ndarray:
        if count is None:
            return self.encode(read_text(path))
        most = _CHARACTERS_PER_TOKEN * (count + _UNSETTLED)
        while True:
            tokens = self.encode(text := read_text(path, most))
            if len(text) < most or len(tokens) >= count + _UNSETTLED:
                return tokens[:count]
            most *= 2


def read_text(path: PathLike, most: int | None = None, what: str = "the text") -> str:
    """The first `most` characters of a UTF-8 or UTF-16 file. Every line end becomes "\\n"."""
    file, name = existing_file(path, what), repr(str(path))
    if most is None:
        limits.require_memory(f"{what} {name}", file.stat().st_size)
    with file.open("rb") as stream:
        is_wide = stream.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    unreadable = f"{name} is not text in UTF-8, or in UTF-16 with a byte order mark"
    try:
        with file.open(encoding="utf-16" if is_wide else "utf-8-sig") as lines:
            text = lines.read(most)
    except UnicodeError as error:
        raise ValueError(f"{unreadable} ({error}). If it is text, save it as UTF-8") from error
    if "\0" in text:
        raise ValueError(f"{unreadable} (it holds zero bytes). If it is text, save it as UTF-8")
    if not text.strip():
        raise ValueError(f"{what} {name} is empty")
    return text
