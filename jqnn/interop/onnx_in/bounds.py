"""Constraints on open sizes that tracing discovers. Tracing starts again with each new one."""

import math
import re
from typing import Any

from jax.errors import InconclusiveDimensionOperation

from jqnn.graph.dims import Dim, names_in, resolve
from jqnn.graph.jaxpr import plain
from jqnn.interop.operators import NodeError

_LARGE = 5040


class NeedsBound(NodeError):
    """Shapes only work out if the open sizes obey this constraint."""


class NeedsSize(NodeError):
    """The file calls a size open, but has its value written into a shape."""

    def __init__(self, name: str, value: int) -> None:
        super().__init__(f"{name} = {value}")
        self.name, self.value = name, value


def require_same_count(old: tuple[Any, ...], new: list[Any]) -> None:
    """JAX does not compare the numbers of elements in a reshape of open sizes."""
    counts = plain((math.prod(old), math.prod(new)))
    if -1 in new or counts[0] == counts[1]:
        return

    def count(side: int, others: int, **known: int) -> int:
        return resolve(counts[side], dict.fromkeys(names_in(counts), others) | known)

    for name in sorted(names_in(counts[0]) - names_in(counts[1])):
        value = count(1, _LARGE) // max(1, count(0, _LARGE, **{name: 1}))
        if value and all(count(0, n, **{name: value}) == count(1, n) for n in (_LARGE, 2 * _LARGE)):
            raise NeedsSize(name, value)


def helpful_bounds(error: BaseException) -> list[str]:
    """Constraints that may avoid the error. A test of sizes goes as it does for large ones."""
    if isinstance(error, NeedsBound):
        return [str(error)]
    cause = error.__cause__ or error
    if advice := re.search(r"add the constraint '(.+?)'", str(cause)):
        return [advice[1]]
    test = re.search(r"comparison '(.+?)' ([<>]=?) '(.+?)' is inconclusive", str(cause))
    if test is None or not isinstance(cause, InconclusiveDimensionOperation):
        return []
    left, order, right = test.groups()
    difference = Dim(f"{left} - ({right})")
    if len(difference.names) > 1:  # a product of sizes: each has to be as long as its window
        return [f"{size} >= {cut}" for size, cut in re.findall(r"floordiv\((\w+) - (\d+),", left)]
    if difference.evaluate(dict.fromkeys(difference.names, _LARGE)) > 0:
        return [f"{left} >= {right}{' + 1' * (order in ('>', '<='))}"]
    return [f"{left} <= {right}{' - 1' * (order in ('<', '>='))}"]
