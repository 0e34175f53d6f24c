"""What the command does with language models."""

import base64
import dataclasses
import statistics
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import jax
import msgspec
import numpy as np
from typer import Argument, Option

from jqnn._text import printable
from jqnn.cli import model_files, output, sources
from jqnn.cli.job import Job
from jqnn.cli.options import Json, app, refuse
from jqnn.data.examples import Examples, from_arrays
from jqnn.data.text import Tokenizer
from jqnn.interop.loading import open_any
from jqnn.model.entries import EntryPoints
from jqnn.model.language import description_of
from jqnn.model.qmodel import QModel

_WINDOW, _CALIBRATION_WINDOWS, _EVAL_WINDOWS = 512, 16, 16
_TIMED_TOKENS = 32
_KEY = "language"  # in a saved file's metadata


class _Language(msgspec.Struct):
    """The window that a saved model was scored with. Early files keep the tokenizer here."""

    window: int
    tokenizer: str | None = None  # its definition, compressed
    end: int | None = None


@dataclasses.dataclass(frozen=True)
class Options:
    """The options that only a text takes, under their own names."""

    eval_data: Path | None = None
    window: int | None = None
    calibration_windows: int | None = None
    eval_windows: int | None = None
    int8_cache: bool | None = None

    def refuse(self, data: Path) -> None:
        why = f"is for a language model and a text, but {str(data)!r} is read as examples"
        refuse(why, **dataclasses.asdict(self))


def is_text_for(model: Any, data: Path) -> bool:
    """Whether `model` is a language model, as loaded or saved, and `data` is not its tokens."""
    return _reads_text(model) and data.suffix.lower() not in (".npy", ".npz")


def pick(found: QModel | EntryPoints, file: Path, entry: str | None) -> QModel:
    """`sources.pick`, with "score" as the default entry point of a language model."""
    has_default = entry is None and isinstance(found, EntryPoints) and _reads_text(found)
    return sources.pick(found, file, "score" if has_default else entry)


def examples(model: Any, data: Path, window: int | None) -> Examples:
    """The first windows of a text, for `jqnn report`."""
    length = _window(model, window)
    return from_arrays([model.tokenizer.windows(data, length, _EVAL_WINDOWS)], repr(str(data)))


def _split(model: Any, data: Path, options: Options) -> tuple[np.ndarray, np.ndarray]:
    """The windows that calibrate, and others to compare on."""
    length, tokenizer = _window(model, options.window), model.tokenizer
    first = options.calibration_windows or _CALIBRATION_WINDOWS
    rest = options.eval_windows or _EVAL_WINDOWS
    if (other := options.eval_data) is not None:
        windows = tokenizer.windows(data, length, first)
        if other.exists() and other.samefile(data):
            refuse("is --data itself. Leave it out to compare on the rest", eval_data=other)
        if len(windows) < first:
            why = f"is more than the {len(windows)} windows of {length} tokens in {str(data)!r}"
            refuse(why, calibration_windows=options.calibration_windows)
        return windows, tokenizer.windows(other, length, rest)
    windows = tokenizer.windows(data, length, first + rest)
    if options.calibration_windows is None:
        first = min(first, max(1, len(windows) // 2, len(windows) - rest))
    if len(windows) <= first:
        raise ValueError(
            f"the text {str(data)!r} is too short: it needs {first + 1} windows of {length} "
            f"tokens, {first} to calibrate and one to compare, but has {len(windows)}. "
            "Give a smaller --window, or another text as --eval-data"
        )
    return windows[:first], windows[first:]


def quantize(
    name: str, model: Any, job: Job, data: Path, out: Path | None, options: Options
) -> output.TextOutcome:
    from jqnn import zoo

    if out is not None and model_files.format_for(out) not in ("jqnn", "gguf"):
        why = "cannot hold a language model's tokenizer and two entry points"
        refuse(f"{why}. Save it as .jqnn, then use jqnn export with --entry", out=out)
    calibration, others = _split(model, data, options)
    dtype = "int8" if options.int8_cache else None
    windows = _tracked(calibration, "Calibrating")
    entries = zoo.quantize(model, windows, job.recipe, cache_dtype=dtype)
    job.save_recipe(summary := entries["score"].summary())
    if out is not None:
        language = msgspec.json.encode({"window": others.shape[1]}).decode()
        model_files.write(entries, out, {_KEY: language})
    exact = zoo.perplexity(model, _tracked(others, "Scoring the float model"))
    found = zoo.perplexity(entries, _tracked(others, "Scoring the quantized model"))
    float_rate, rate = _tokens_per_second([model, entries], others[0, :_TIMED_TOKENS])
    return output.TextOutcome(
        model=name,
        recipe=job.recipe,
        window=others.shape[1],
        calibration_windows=len(calibration),
        evaluation_windows=len(others),
        float_bytes=sum(weight.nbytes for weight in jax.tree.leaves(model)),
        quantized_bytes=entries.nbytes,
        packed_bytes=entries.packed_nbytes,
        file=None if out is None else str(out),
        file_bytes=None if out is None else out.stat().st_size,
        float_perplexity=exact,
        quantized_perplexity=found,
        float_tokens_per_second=float_rate,
        quantized_tokens_per_second=rate,
        repairs=summary.repairs,
    )


def score(entries: Any, data: Path, options: Options, as_json: bool) -> None:
    """`jqnn run`, for a text."""
    from jqnn import zoo

    tokenizer, length = _saved(entries)
    windows = tokenizer.windows(data, options.window or length, options.eval_windows)
    perplexity = zoo.perplexity(entries, _tracked(windows, "Scoring"))
    count, length = windows.shape
    if as_json:
        output.show({"perplexity": perplexity, "windows": count, "window": length}, True)
    else:
        print(f"perplexity {perplexity:.2f} on {output.windows(count, length)}")


@app.command()
def generate(
    model: Annotated[
        str,
        Argument(
            metavar="MODEL",
            help="A language model: a file that jqnn saved, a GGUF file, a folder or a hub name.",
        ),
    ],
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The text to continue.")],
    tokens: Annotated[int, Option(min=1, help="The most tokens to add.")] = 50,
    top_k: Annotated[
        int, Option(min=1, help="Sample from this many of the likeliest tokens. 1 is greedy.")
    ] = 40,
    temperature: Annotated[float, Option(help="Divide the logits by this before sampling.")] = 1.0,
    seed: Annotated[int, Option(min=0, max=2**31 - 1, help="The random seed.")] = 0,
    as_json: Json = False,
) -> None:
    """Continue a text with a language model."""
    from jqnn import zoo

    found: Any = open_any(model) if sources.is_saved(model) else sources.load_model(model)[0]
    if not _reads_text(found):
        raise ValueError(
            f"{model!r} is not a language model with a tokenizer. "
            "Save one with: jqnn quantize MODEL --data TEXT --out FILE"
        )
    tokenizer = _saved(found)[0] if isinstance(found, QModel | EntryPoints) else found.tokenizer
    if not len(given := tokenizer.encode(prompt)):
        raise ValueError(f"the prompt {prompt!r} has no tokens")
    starts = tokenizer.adds_start and tokenizer.start not in (None, given[0])
    fed = np.concatenate([np.int32([tokenizer.start]), given]) if starts else given
    new = zoo.generate(
        found, fed, tokens, top_k=top_k, temperature=temperature, seed=seed, stop=tokenizer.end
    )
    text = tokenizer.decode(np.concatenate([given, new]))
    if as_json:
        output.show({"text": text, "tokens": new.tolist()}, True)
    else:
        print("\n".join(map(printable, text.expandtabs().split("\n"))))


def _saved(entries: QModel | EntryPoints) -> tuple[Tokenizer, int]:
    language, description = _language(entries), description_of(entries)
    if language.tokenizer is not None:
        definition = zlib.decompress(base64.b85decode(language.tokenizer)).decode()
        return Tokenizer(definition, language.end), language.window
    assert description is not None
    tokenizer: Any = description.tokenizer()
    return tokenizer, min(language.window, description.architecture.context)


def _language(entries: QModel | EntryPoints) -> _Language:
    text = entries.metadata.get(_KEY)
    return _Language(_WINDOW) if text is None else msgspec.json.decode(text, type=_Language)


def _reads_text(model: Any) -> bool:
    if isinstance(model, QModel | EntryPoints):
        description = description_of(model)
        return bool(_language(model).tokenizer or (description and description.definition))
    return isinstance(getattr(model, "tokenizer", None), Tokenizer)


def _window(model: Any, window: int | None) -> int:
    if window is not None and window > model.context:
        raise ValueError(f"--window {window} is more than the model's context of {model.context}")
    return window or min(_WINDOW, model.context)


def _tracked(windows: np.ndarray, verb: str) -> Iterator[np.ndarray]:
    return output.tracked(windows, f"{verb} on {output.windows(*windows.shape)}", len(windows))


def _tokens_per_second(models: list[Any], tokens: np.ndarray) -> list[float]:
    """Decoding at batch 1. The models take turns, so that a busy machine slows them alike."""
    from jqnn.zoo.generation import Decoder

    decoders, seconds = list(map(Decoder, models)), [list[float]() for _ in models]
    for _ in output.tracked(range(3), "Timing"):
        for decoder, own in zip(decoders, seconds, strict=True):
            cache = decoder.cache(1, len(tokens))
            for token in tokens.reshape(-1, 1, 1):
                start = time.perf_counter()
                logits, cache = decoder(token, cache)
                logits.block_until_ready()
                own.append(time.perf_counter() - start)
    return [1 / statistics.median(own) for own in seconds]
