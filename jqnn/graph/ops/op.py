"""What the graph knows about an op."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any


class Kind(enum.Enum):
    ELEMENTWISE = enum.auto()  # operands are scalars, or broadcast at equal rank
    MOVE = enum.auto()  # only moves or selects values of its first input, so it runs on codes
    INTEGER = enum.auto()  # reads codes; its last input is the parameters of its result, or None
    OTHER = enum.auto()


@dataclasses.dataclass(frozen=True)
class Op:
    """`run(*inputs, **options)` gives a value, or a list of them.

    Options arrive with their sizes resolved and their subgraphs as functions. If the op has
    `prepare`, that takes the same arguments but reads only constants and parameters, and `run`
    gets its result first, or None if it has not been called.
    """

    run: Callable[..., Any]
    kind: Kind = Kind.OTHER
    prepare: Callable[..., Any] | None = None
