"""What the command prints. Results go to standard output, and progress to standard error."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec
import numpy as np
from rich.console import Console
from rich.progress import Progress

from jqnn._text import byte_size, printable, table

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

    def __str__(self) -> str:
        sizes = f"{byte_size(self.float_bytes)} -> {byte_size(self.packed_bytes)}"
        sizes += f" ({self.float_bytes / max(1, self.packed_bytes):.1f}x smaller)"
        if self.packed_bytes != self.quantized_bytes:
            sizes += f"; {byte_size(self.quantized_bytes)} in memory"
        times = (
            f"{self.float_ms:.2f} ms -> {self.quantized_ms:.2f} ms for {self.batch_size} examples"
        )
        floats = f"; {self.float_ops} ops stayed float (see jqnn inspect)" if self.float_ops else ""
        rows = {
            "model": f"{self.model}, recipe {self.recipe}",
            "data": f"calibrated on {self.calibration_examples} examples, "
            f"compared with float on {self.evaluation_examples} others",
            "size": sizes,
            "speed": f"{times} ({self.speedup:.1f}x as fast)",
            "integer": f"{self.integer_share:.1%} of multiply-adds{floats}",
            "agreement": None if self.agreement is None else f"{self.agreement:.1%} same top-1",
            "SQNR": f"{self.sqnr_db:.1f} dB",
            "saved": self.file and f"{self.file} ({byte_size(self.file_bytes or 0)})",
        }
        return "\n".join(f"{key:<11}{printable(text)}" for key, text in rows.items() if text)


def show(result: Any, as_json: bool) -> None:
    print(msgspec.json.format(msgspec.json.encode(result)).decode() if as_json else result)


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
        (name, int(y.argmax()), f"{y.max():.4g}") for name, y in zip(names, scores, strict=True)
    ]
    return table(("example", "top-1", "score"), best)
