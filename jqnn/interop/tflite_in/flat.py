"""Reading a flatbuffer's tables, of which any may be damaged."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tflite


class Fault(Exception):
    """The file contradicts itself."""


def each(table: Any, field: str) -> Iterator[Any]:
    return map(getattr(table, field), range(getattr(table, f"{field}Length")()))


def numbers(table: Any, field: str) -> np.ndarray:
    """A view of a vector, so a false length allocates nothing."""
    is_absent = table is None or getattr(table, f"{field}IsNone")()
    return np.zeros(0, np.uint8) if is_absent else getattr(table, f"{field}AsNumpy")()


def pick(items: Sequence[Any], index: int, kind: str) -> Any:
    if not 0 <= index < len(items):
        raise Fault(f"it refers to {kind} {index:,}, and has {len(items):,}")
    return items[index]


def text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def enum_name(enum: type, number: int) -> str:
    names = (name for name, value in vars(enum).items() if value == number and name[0] != "_")
    return next(names, f"number {number}")


def union(enum: type, number: int, table: Any) -> Any:
    """The reader of a union's table, or None if it is absent or of an unknown kind."""
    kind = getattr(tflite, enum_name(enum, number), None)
    if kind is None or table is None:
        return None
    reader = kind()
    reader.Init(table.Bytes, table.Pos)
    return reader
