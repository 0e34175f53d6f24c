"""Formatting sizes, tables and progress lines."""

import sys
import time
from collections.abc import Container, Sequence

_PATIENCE = 10  # seconds


class Progress:
    """Writes progress lines to standard error.

    With `is_shown=None`, it writes only if `is_expected`, and then on a terminal or after a delay.
    """

    def __init__(self, is_shown: bool | None, is_expected: bool) -> None:
        if is_shown not in (None, True, False):
            raise TypeError(f"progress must be True, False or None, got {is_shown!r}")
        self._is_shown = is_shown if is_expected else bool(is_shown)
        self._start = time.monotonic()

    def __call__(self, text: str) -> None:
        seconds = time.monotonic() - self._start
        is_awaited = self._is_shown is None and (seconds > _PATIENCE or sys.stderr.isatty())
        if self._is_shown or is_awaited:
            print(f"jqnn, {seconds:.0f} s: {text}", file=sys.stderr, flush=True)


def printable(text: object) -> str:
    """Users' text with control characters spelled out, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def byte_size(nbytes: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= size:
            return f"{nbytes / size:.2f} {unit}"
    return f"{nbytes:.0f} bytes"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shortened(text: str, most: int) -> str:
    """At most `most` characters. Both ends stay, since either may tell two names apart."""
    head = (most - 3) // 3
    return text if len(text) <= most else f"{text[:head]}...{text[head + 3 - most :]}"


def percent(share: float) -> str:
    """A percentage that is never rounded to 0% or 100%."""
    if share in (0, 1):
        return f"{share:.0%}"
    return "<0.01%" if share < 1e-4 else ">99.99%" if share > 1 - 1e-4 else f"{share:.2%}"


def table(
    header: Sequence[str], rows: Sequence[Sequence[object]], right: Container[str] = ()
) -> str:
    """Aligned columns: integers and those named in `right` to the right, the rest to the left."""
    cells = [
        [f"{c:,}" if isinstance(c, int) else printable(c) for c in row] for row in (header, *rows)
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    first = zip(header, (rows or [header])[0], strict=True)
    sides = [">" if isinstance(cell, int) or name in right else "<" for name, cell in first]
    return "\n".join("  ".join(map("{:{}{}}".format, row, sides, widths)).rstrip() for row in cells)
