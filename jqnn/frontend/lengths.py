"""Making the length of a sequence symbolic, and finding the bounds that a model's code needs.

JAX says what a trace lacks only in the text of its error. That text serves as a hint: each
equality or bound that it suggests joins the signature, and the model is traced again under it.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from jqnn.frontend.models import TrainingModeError
from jqnn.frontend.trace import BATCH, LENGTH, Traced, with_guessed
from jqnn.graph.dims import Dim, Sizes
from jqnn.graph.signature import solve

Axis = tuple[int, int]  # an input, and one of its axes
Attempt = Callable[[list[str], list[str]], Traced]  # traces with these shapes and constraints
Seen = Sequence[Sequence[tuple[int, ...]]]  # the shapes of each batch

_MOST_BOUNDS = 4
_COMPARISON = re.compile(r"'([^']+)' ([<>]=?) '([^']+)' is inconclusive")
_EXTREME = re.compile(r"\b(?:min|max)\(([^(),]+), ([^(),]+)\)")


def with_open_lengths(
    attempt: Attempt, shapes: Sequence[str], leaves: Sequence[Any], seen: Seen
) -> Traced | None:
    """A trace in which the tokens may have any length that the model takes, if there is one."""
    sizes = [shape.split(", ") for shape in shapes]
    fixed = {
        (index, axis): leaf.shape[axis]
        for index, leaf in enumerate(leaves)
        for axis in range(1, leaf.ndim)
        if sizes[index][axis].isdecimal() and leaf.shape[axis] > 1
    }
    tokens = tuple((index, axis) for index, axis in fixed if _is_tokens(leaves[index]))
    # Masks and the like have to follow. Other axes may have that size by chance.
    alike = tuple(axis for axis in fixed if fixed[axis] in map(fixed.get, tokens))
    second = tuple(axis for axis in alike if axis[1] == 1)
    for axes in dict.fromkeys(filter(None, (alike, second, tokens))):
        if traced := _tied_as_needed(attempt, sizes, {axis: fixed[axis] for axis in axes}, seen):
            return traced
    return None


def token_limits(shapes: Sequence[str], leaves: Sequence[Any], most: int | None) -> list[str]:
    """The constraints that keep each open length of tokens within `most`."""
    pairs = zip(shapes, leaves, strict=True)
    lengths = dict.fromkeys(shape.split(", ")[1] for shape, leaf in pairs if _is_tokens(leaf))
    return [f"{name} <= {most}" for name in lengths if most and not name.isdecimal()]


def _is_tokens(leaf: Any) -> bool:
    return leaf.ndim == 2 and jnp.issubdtype(leaf.dtype, jnp.integer)


def _tied_as_needed(
    attempt: Attempt, shapes: list[list[str]], lengths: Mapping[Axis, int], seen: Seen
) -> Traced | None:
    """Give each axis its own name, and merge names only where tracing fails without that."""
    groups = [[axis] for axis in lengths]
    while True:
        named = {f"{LENGTH}{at or ''}": group for at, group in enumerate(groups)}
        names = {axis: name for name, group in named.items() for axis in group}
        spelled = [
            ", ".join(names.get((index, axis), size) for axis, size in enumerate(shape))
            for index, shape in enumerate(shapes)
        ]
        try:
            return with_guessed(with_bounds(attempt, spelled, seen), tuple(named))
        except TrainingModeError:
            raise
        except Exception as error:  # the model's own code can raise anything
            words = dict.fromkeys(re.findall(r"\w+", str(error)))
        suspects = [named[word] for word in words if word in named]
        pairs = (
            (a, b)
            for some in (suspects, groups)
            for at, a in enumerate(some)
            for b in some[at + 1 :]
        )
        if (pair := next((p for p in pairs if lengths[p[0][0]] == lengths[p[1][0]]), None)) is None:
            return None
        groups = sorted([*(group for group in groups if group not in pair), pair[0] + pair[1]])


def with_bounds(attempt: Attempt, shapes: list[str], seen: Seen) -> Traced:
    """Trace under the bounds that errors suggest and every batch meets, or raise the last."""
    symbolic = [tuple(map(Dim, filter(None, shape.split(", ")))) for shape in shapes]
    known, bounds = [solve(symbolic, each) for each in seen], list[str]()
    while True:
        try:
            return attempt(shapes, bounds)
        except Exception as error:
            bound = next((b for b in _bounds(str(error), known) if b not in bounds), None)
            if bound is None or len(bounds) == _MOST_BOUNDS:
                raise
            bounds = [*bounds, bound]


def _bounds(message: str, known: Sequence[Sizes]) -> Iterator[str]:
    """The bounds that would settle an error's comparison, or the `min` in `table[:t]`."""
    found = _COMPARISON.findall(message) + [(a, "", b) for a, b in _EXTREME.findall(message)]
    for a, op, b in found:
        if a.isdecimal():
            a, op, b = b, op.translate(str.maketrans("<>", "><")), a
        below, above = _plus(b, -(op in ("<", ">="))), _plus(b, op in (">", "<="))
        for bound in map(Dim, (f"{a} <= {below}", f"{a} >= {above}")):
            try:
                if BATCH not in bound.names and all(map(bound.evaluate, known)):
                    yield bound.text
            except (SyntaxError, ValueError):  # other text that looks like a size
                break


def _plus(size: str, step: int) -> str:
    return str(int(size) + step) if size.isdecimal() else f"{size} + {step:d}" if step else size
