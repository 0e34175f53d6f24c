"""Running a module on the example, while its code is told that the open sizes are far larger.

Python does not ask a size before `range(0, n, 64)` or `0.5 * n`, so no size can report those uses.
They show here instead: the module then takes other steps, or passes numbers that the formulas do
not give. PyTorch still computes at the example's sizes, so a size of thousands costs nothing.
"""

import bisect
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from jax import export

from jqnn.graph.dims import Dim, resolve
from jqnn.graph.jaxpr import plain
from jqnn.interop.torch_in.sizes import SIZE_USE, Formulas
from jqnn.interop.torch_in.steps import Recorded, Run, Value, leaves

_GOALS = (1, 11, 37, 100, 360, 1024, 65537)


def far_sizes(
    example: Mapping[str, int], constraints: Sequence[str], named: Collection[int]
) -> list[dict[str, int]]:
    """From the least sizes to very large ones, and the `named`, as far as the constraints let."""
    bounds, found = list(map(Dim, constraints)), [dict(example)]

    def moved(sizes: dict[str, int], name: str, goal: int) -> int:
        way = range(sizes[name], goal + (step := 1 if goal > sizes[name] else -1), step)

        def fails(size: int) -> bool:
            return not all(bound.evaluate({**sizes, name: size}) for bound in bounds)

        return way[max(0, bisect.bisect(way, False, key=fails) - 1)]

    for goal in sorted({*_GOALS, *(n for n in named if 0 < n < _GOALS[-1])}):
        sizes = dict(example)
        for name in (*example, *example):  # again, for a size that another one held back
            sizes[name] = moved(sizes, name, goal)
        found += [sizes] * (sizes not in found)
    return found[1:]


class FakeSizes:
    """One such run. It has to repeat `first`, whose numbers follow the `formulas`."""

    def __init__(self, first: Run, formulas: Formulas, sizes: Mapping[str, int]) -> None:
        self._first, self._sizes = first, sizes
        self._reads, self._real_sizes = iter(formulas.reads), iter(first.sizes)
        self._steps = zip(_operators(first), formulas.arguments, strict=True)
        self.has_diverged = False  # kept here, since the module may catch the error

    def read(self) -> int:
        """What the code is told of the next size that it reads."""
        return resolve(plain(self._next(self._reads)), self._sizes)

    def real_size(self) -> int:
        """What the next size that is read or computed was in the first run."""
        return self._next(self._real_sizes)

    def restored(self, operator: str, named: Mapping[str, Any]) -> dict[str, Any]:
        """The next step's arguments, with the numbers of the first run."""
        step, formulas = self._next(self._steps)
        if step.operator.partition(" with ")[0] != operator:
            self._diverge()
        numbers = self._restored(tuple(named.values()), step.arguments, formulas)
        return dict(zip(named, numbers, strict=True))

    def repeats(self, run: Run) -> bool:
        def choices(run: Run) -> list[Any]:
            found = leaves(([step.arguments for step in _operators(run)], run.outputs))
            return [x for x in found if isinstance(x, Value | str | bool)]

        return choices(run) == choices(self._first)

    def _restored(self, given: Any, first: Any, formula: Any) -> Any:
        if isinstance(given, slice):
            return slice(*self._restored((given.start, given.stop, given.step), first, formula))
        if isinstance(given, tuple | list):
            if not isinstance(first, tuple | list) or len(given) != len(first):
                self._diverge()
            parts = list(map(self._restored, given, first, formula))
            return parts if isinstance(given, list) else tuple(parts)
        if not isinstance(given, int | float) or given == first or given != given:
            return given
        if not export.is_symbolic_dim(formula) or given != resolve(plain(formula), self._sizes):
            self._diverge()
        return first

    def _next(self, items: Iterator[Any]) -> Any:
        for item in items:
            return item
        self._diverge()

    def _diverge(self) -> NoReturn:
        self.has_diverged = True
        raise ValueError("the module left the steps of its first run")


def _operators(run: Run) -> list[Recorded]:
    return [step for step in run.steps if not step.operator.startswith(SIZE_USE)]
