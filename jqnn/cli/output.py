"""What the command prints. Results go to standard output, and progress to standard error."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

import msgspec
import numpy as np
from rich.console import Console
from rich.progress import Progress

from jqnn._text import byte_size, counted, percent, printable, table
from jqnn.cli.ranges import OutOfRange
from jqnn.model.check import Repair

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The result of `jqnn quantize`. Its fields are the keys of `--json`."""

    model: str
    recipe: str
    calibration_examples: int
    evaluation_examples: int
    float_bytes: int
    quantized_bytes: int  # in memory
    packed_bytes: int  # as saved, where codes of fewer than 8 bits are packed
    file: str | None
    file_bytes: int | None
    integer_share: float
    float_ops: int
    batch_size: int
    float_ms: float
    quantized_ms: float
    speedup: float
    agreement: float | None
    sqnr_db: float
    out_of_range: list[OutOfRange]
    repairs: tuple[Repair, ...]

    def __str__(self) -> str:
        times = (
            f"{self.float_ms:.2f} ms -> {self.quantized_ms:.2f} ms for {self.batch_size} examples"
        )
        floats = f"; {self.float_ops} ops stayed float (see jqnn inspect)" if self.float_ops else ""
        rows = {
            "model": f"{self.model}, recipe {self.recipe}",
            "data": f"calibrated on {self.calibration_examples} examples, "
            f"compared with float on {self.evaluation_examples} others",
            "size": _sizes(self),
            "speed": f"{times} ({self.speedup:.1f}x as fast)",
            "integer": f"{percent(self.integer_share)} of multiply-adds{floats}",
            "agreement": None
            if self.agreement is None
            else f"{percent(self.agreement)} same top-1",
            "SQNR": f"{self.sqnr_db:.1f} dB",
        }
        return _lines(self, rows)


@dataclasses.dataclass(frozen=True)
class TextOutcome:
    """The same for a language model."""

    model: str
    recipe: str
    window: int
    calibration_windows: int
    evaluation_windows: int
    float_bytes: int
    quantized_bytes: int
    packed_bytes: int
    file: str | None
    file_bytes: int | None
    float_perplexity: float
    quantized_perplexity: float
    float_tokens_per_second: float
    quantized_tokens_per_second: float
    repairs: tuple[Repair, ...]

    def __str__(self) -> str:
        before, after = self.float_tokens_per_second, self.quantized_tokens_per_second
        exact, found = self.float_perplexity, self.quantized_perplexity
        rows = {
            "model": f"{self.model}, recipe {self.recipe}",
            "data": f"calibrated on {windows(self.calibration_windows, self.window)}, "
            f"compared with float on {counted(self.evaluation_windows, 'other')}",
            "size": _sizes(self),
            "speed": f"{before:.1f} -> {after:.1f} tokens a second ({after / before:.1f}x as fast)",
            "perplexity": f"{exact:.2f} -> {found:.2f} ({found / exact - 1:+.1%})",
        }
        return _lines(self, rows)


def windows(count: int, length: int) -> str:
    return f"{counted(count, 'window')} of {length:,} tokens"


def _sizes(outcome: Outcome | TextOutcome) -> str:
    sizes = f"{byte_size(outcome.float_bytes)} -> {byte_size(outcome.packed_bytes)}"
    sizes += f" ({outcome.float_bytes / max(1, outcome.packed_bytes):.1f}x smaller)"
    if outcome.packed_bytes != outcome.quantized_bytes:
        sizes += f"; {byte_size(outcome.quantized_bytes)} in memory"
    return sizes


def _lines(outcome: Outcome | TextOutcome, rows: Mapping[str, str | None]) -> str:
    saved = outcome.file and f"{outcome.file} ({byte_size(outcome.file_bytes or 0)})"
    layers = {repair.layer for repair in outcome.repairs}
    repaired = f"{counted(len(layers), 'layer')} (see jqnn inspect)" if layers else None
    rows = {**rows, "repaired": repaired, "saved": saved}
    return "\n".join(f"{key:<11}{printable(text)}" for key, text in rows.items() if text)


def show(result: Any, as_json: bool) -> None:
    if as_json:
        result = msgspec.json.encode(_with_failures(msgspec.to_builtins(result)))
    print(msgspec.json.format(result).decode() if as_json else result)


def _with_failures(data: Any) -> Any:
    """JSON has only null for infinities, which would make the worst SQNR look like the best."""
    if isinstance(data, list | tuple):
        return list(map(_with_failures, data))
    if not isinstance(data, dict):
        return data
    return {
        key: "-inf" if key.endswith("_db") and value == -np.inf else _with_failures(value)
        for key, value in data.items()
    }


def entries(summaries: Mapping[str, Any], nbytes: int) -> str:
    parts = [f"Entry point {name!r}\n{summary}" for name, summary in summaries.items()]
    return "\n\n".join([*parts, f"Together, with each weight once: {byte_size(nbytes)}"])


def tracked(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """`items`, with a progress bar on a terminal and one plain line elsewhere."""
    console = Console(stderr=True)
    if not console.is_terminal:
        console.print(f"{description}...", markup=False, highlight=False)
        yield from items
        return
    with Progress(console=console) as progress:
        yield from progress.track(items, total, description=description)


def predictions(names: list[str], outputs: dict[str, np.ndarray]) -> str:
    """The top choice for each example, or the shapes of outputs that are not scores."""
    scores = next(iter(outputs.values()))
    if scores.ndim != 2 or len(scores) != len(names) or scores.shape[1] < 2:
        rows = [(name, f"{y.dtype}{list(y.shape)}") for name, y in outputs.items()]
        return f"{table(('output', 'type'), rows)}\nWrite the values with --out or --json."
    best = [
        (name, "none" if np.isnan(y).any() else int(y.argmax()), f"{y.max():.4g}")
        for name, y in zip(names, scores, strict=True)
    ]
    return table(("example", "top-1", "score"), best)
