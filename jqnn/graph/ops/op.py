"""What the graph knows about an op."""

import dataclasses
import enum
from collections.abc import Callable, Iterable, Mapping
from typing import Any

Options = Mapping[str, Any]


class Kind(enum.Enum):
    ELEMENTWISE = enum.auto()  # operands are scalars, or broadcast at equal rank
    DATA_MOVEMENT = enum.auto()  # rearranges or selects its first input, so it runs on codes
    INTEGER = enum.auto()  # reads codes; its last input is the parameters of its result, or None
    OTHER = enum.auto()


@dataclasses.dataclass(frozen=True)
class Op:
    """`run(*inputs, **options)` gives a value, or a list of them.

    Options arrive with their sizes resolved and their subgraphs as functions. If the op has
    `prepare`, that takes the same arguments but reads only constants and parameters, and `run`
    gets its result first, or None if it has not been called.

    `along(options, rank)` gives the axes of its first input along which values mix or move. Batches
    are split, and NaN is confined, on the others. An op on codes has that of its float namesake.

    A product names its `inputs`. A node may have more: the steps of the scans around it. Its
    parameters then lead with an axis for each, and `run` gets those of the present step.
    """

    run: Callable[..., Any]
    kind: Kind = Kind.OTHER
    prepare: Callable[..., Any] | None = None
    inputs: tuple[str, ...] = ()
    holds_rows: bool = False  # its weight is `(out, depth)`, and not in Flax's layout
    along: Callable[[Options, int], Iterable[int]] | None = None  # None stands for every axis


def no_axis(options: Options, rank: int) -> Iterable[int]:
    return ()


def its_axis(options: Options, rank: int) -> Iterable[int]:
    return [options["axis"] % rank]


def its_axes(options: Options, rank: int) -> Iterable[int]:
    return options["axes"]


def within_example(options: Options, rank: int) -> Iterable[int]:
    return range(1, rank)


def last_axis(options: Options, rank: int) -> Iterable[int]:
    return [rank - 1]
