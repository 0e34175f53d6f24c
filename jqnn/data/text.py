"""Turning text into tokens."""

import contextlib
import json
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from jqnn import _limits as limits
from jqnn._util import PathLike, existing_file, extra, first_line
from jqnn.core import checks

_CHARACTERS_PER_TOKEN = 8  # a first guess at how much of a long text to read
_MARGIN = 256  # the last tokens of a text that was cut may differ from those of the whole text


class Tokenizer:
    """A tokenizer, which turns text into token ids and back.

    `zoo.load` puts one in `model.tokenizer` if the model's files have one. Each argument is kept
    as an attribute. The methods need the extra `zoo`.

    Args:
        definition: The content of a `tokenizer.json` file. Its own padding and truncation
            settings are not used.
        end: The id of the token that ends a text, if there is one.
        start: The id of the token that starts a text.
        padding: The id of the padding token.
        unknown: The id of the token for unknown text.
        end_of_turn: The id of the token that ends a turn of a chat, if that is not `end`.
        adds_start: Whether the model expects `start` before each text.
        chat_template: The Jinja template that writes a chat as one text. It is kept for export.

    Examples:
        >>> import json
        >>> from jqnn import zoo
        >>> model = {"type": "BPE", "vocab": {"a": 0, "b": 1, "c": 2}, "merges": []}
        >>> tokenizer = zoo.Tokenizer(json.dumps({"version": "1.0", "model": model}))
        >>> tokenizer.encode("cab").tolist()
        [2, 0, 1]
        >>> tokenizer.encode_batch(["cab", "b"])["attention_mask"].tolist()
        [[1, 1, 1], [1, 0, 0]]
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
        self.definition, self.chat_template, self.adds_start = definition, chat_template, adds_start
        self.start, self.end, self.end_of_turn = start, end, end_of_turn
        self.padding, self.unknown = padding, unknown
        self._by_length: dict[int | None, Any] = {}
        # Without the extra, a model still loads, runs on token ids and exports its tokenizer.
        with contextlib.suppress(ImportError):
            self._backend()

    def encode(self, text: str) -> np.ndarray:
        """Tokenize one text, and add no special tokens.

        Args:
            text: The text, such as a prompt. If `adds_start` is true, put `start` before the result
                when you pass it to a model.

        Returns:
            The token ids, as an int32 array of shape `(length,)`.
        """
        if not isinstance(text, str):
            raise TypeError(
                f"text must be a str, got {checks.brief(text)}. For several, use encode_batch"
            )
        return np.array(self._backend().encode(text, add_special_tokens=False).ids, np.int32)

    def encode_batch(
        self, texts: Iterable[str], max_length: int | None = None
    ) -> dict[str, np.ndarray]:
        """Tokenize several texts into one padded batch, as an encoder such as `BERT` takes it.

        Each text gets the special tokens that the definition asks for, such as `[CLS]` and `[SEP]`.
        Shorter texts are padded at the end with `padding`, or with 0 if that is None.

        Args:
            texts: The texts, one for each row.
            max_length: If given, longer texts are cut to this many tokens, including the special
                ones. Pass `model.context` to fit any text into the model.

        Returns:
            A dict of the int32 arrays `"input_ids"` and `"attention_mask"`, each of shape
            `(batch, length)`, where `length` is that of the longest text. The mask is 0 for padding
            and 1 elsewhere.
        """
        given = [] if isinstance(texts, str) or not isinstance(texts, Iterable) else list(texts)
        if not given or not all(isinstance(text, str) for text in given):
            raise TypeError(f"texts must be a list of one or more str, got {checks.brief(texts)}")
        if max_length is not None:
            special = len(self._backend().encode("").ids)
            max_length = checks.integer("max_length", max_length, minimum=special + 1)
        rows = [each.ids for each in self._backend(max_length).encode_batch(list(map(str, given)))]
        lengths = np.array([len(row) for row in rows])
        mask = np.arange(lengths.max()) < lengths[:, None]
        ids = np.full(mask.shape, self.padding or 0, np.int32)
        ids[mask] = np.concatenate(rows)
        return {"input_ids": ids, "attention_mask": mask.astype(np.int32)}

    def decode(self, tokens: ArrayLike) -> str:
        """Turn one sequence of token ids into text.

        Args:
            tokens: The ids, of shape `(length,)`.

        Returns:
            The text, without special tokens.
        """
        ids, backend = np.asarray(tokens), self._backend()
        checks.rank("tokens", ids, 1, "one sequence")
        known = [t >= 0 and backend.id_to_token(t) is not None for t in ids.tolist()]
        checks.require_all("tokens", ids, known, "in the tokenizer's vocabulary")
        return backend.decode(ids.tolist(), skip_special_tokens=True)

    def windows(self, path: PathLike, length: int, count: int | None = None) -> np.ndarray:
        """Cut a text file into consecutive sequences of equal length, for a language model.

        The windows do not overlap. If `adds_start` is true, each one is the `start` token and
        `length - 1` tokens of the text, since such a model predicts worse without that token.

        Args:
            path: A text file in UTF-8.
            length: The number of tokens in each window.
            count: The most windows to return. By default the whole file is read.

        Returns:
            An int32 array of shape `(windows, length)`. Tokens that fill no window are dropped.

        Raises:
            ValueError: If the file is not UTF-8, or is too short for one window.
        """
        start = [self.start] if self.adds_start and self.start is not None else []
        width = checks.integer("length", length, minimum=1 + len(start)) - len(start)
        wanted = None if count is None else width * checks.integer("count", count, minimum=1)
        tokens = self._first_tokens(path, wanted)
        if len(tokens) < width:
            raise ValueError(
                f"the text {str(path)!r} is too short: it has {len(tokens)} tokens, "
                f"and one window takes {width}"
            )
        rows = tokens[: len(tokens) // width * width].reshape(-1, width)
        return np.insert(rows, 0, start[0], axis=1) if start else rows

    def _first_tokens(self, path: PathLike, count: int | None) -> np.ndarray:
        if count is None:
            return self.encode(read_text(path))
        most = _CHARACTERS_PER_TOKEN * (count + _MARGIN)
        while True:
            tokens = self.encode(text := read_text(path, most))
            if len(text) < most or len(tokens) >= count + _MARGIN:
                return tokens[:count]
            most *= 2

    def _backend(self, max_length: int | None = None) -> Any:
        """The library's tokenizer, which cuts texts to `max_length` and pads none."""
        if max_length in self._by_length:
            return self._by_length[max_length]
        tokenizers = extra("tokenizers", "zoo")
        cut = {"max_length": max_length, "stride": 0, "strategy": "LongestFirst"}
        settings = {"truncation": max_length and {**cut, "direction": "Right"}, "padding": None}
        try:
            whole = {**json.loads(self.definition), **settings}
            loaded = tokenizers.Tokenizer.from_str(json.dumps(whole))
            # Releases before 1.0, which transformers may ask for, have no separate compiled form.
            backend = loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:  # the library raises no narrower type
            raise ValueError(
                f"definition={checks.brief(self.definition)} is not the content of a "
                f"tokenizer.json: {first_line(error)}"
            ) from error
        return self._by_length.setdefault(max_length, backend)


def read_text(path: PathLike, most: int | None = None) -> str:
    """Return the first `most` characters of a UTF-8 file. Every line end becomes "\\n"."""
    file, name = existing_file(path, "the text"), repr(str(path))
    if most is None:
        limits.require_memory(f"the text {name}", file.stat().st_size)
    unreadable = f"{name} is not text in UTF-8"
    try:
        with file.open(encoding="utf-8-sig") as lines:
            text = lines.read(most)
    except UnicodeError as error:
        raise ValueError(f"{unreadable} ({error}). If it is text, save it as UTF-8") from error
    if "\0" in text:
        raise ValueError(f"{unreadable} (it holds zero bytes). If it is text, save it as UTF-8")
    if not text.strip():
        raise ValueError(f"the text {name} is empty")
    return text
