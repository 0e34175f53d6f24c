"""Keeping sizes open, though PyTorch runs only at fixed ones.

The module runs at several sizes. A number that differs between the runs is matched with a
formula in the sizes of tensors. The runs cannot show what `if n > 100` or `n // 64` would do at
other sizes, so the module is given sizes that report such uses, and each has to be proved.
"""

import contextlib
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from typing import Any, Protocol

from jax import export
from jax.errors import InconclusiveDimensionOperation

History = tuple[int, ...]  # a number in each run

SIZE_USE = "size::"  # starts the operator of a step that is such a use
_TESTS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_DIVISIONS = ("floordiv", "mod")
_OPAQUE = ("int", "float", "hash", "truediv", "pow", "divmod", "and", "or", "lshift", "rshift")


class Watcher(Protocol):
    def report(self, use: str, *operands: Any) -> None: ...

    def real_size(self, number: int) -> int: ...


class Size(int):
    """A size, or a sum or product of sizes, that reports its uses."""

    watcher: Watcher
    actual: int  # what PyTorch gets: itself, except under `FakeSizes`

    def __new__(cls, number: int, watcher: Watcher) -> "Size":
        size = super().__new__(cls, number)
        size.watcher, size.actual = watcher, watcher.real_size(number)
        return size


def plain(x: Any) -> Any:
    if isinstance(x, slice):
        return slice(plain(x.start), plain(x.stop), plain(x.step))
    return x.actual if isinstance(x, Size) else x


def _method(name: str, is_reflected: bool) -> Callable[..., Any]:
    def method(self: Size, *others: Any) -> Any:
        if not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        given = (*others, self) if is_reflected else (self, *others)
        operands = [int.__int__(x) if isinstance(x, Size) else x for x in given]
        builtins: dict[str, Any] = {"int": int, "float": float, "hash": hash, "divmod": divmod}
        result = (builtins.get(name) or getattr(operator, f"__{name}__"))(*operands)
        if name in (*_TESTS, *_DIVISIONS, *_OPAQUE) or isinstance(result, float):
            self.watcher.report(name, *operands)
        return Size(result, self.watcher) if type(result) is int and name not in _OPAQUE else result

    return method


for _name in ("add", "sub", "mul", "neg", *_TESTS, *_DIVISIONS, *_OPAQUE):
    setattr(Size, f"__{_name}__", _method(_name, False))
    if hasattr(int, f"__r{_name}__"):
        setattr(Size, f"__r{_name}__", _method(_name, True))
Size.__bool__ = lambda self: self != 0  # type: ignore[method-assign]


class Formulas:
    """The symbolic size that each history stands for."""

    def __init__(self, trusts_runs: bool) -> None:
        self._known: dict[History, Any] = {}
        self._trusts_runs = trusts_runs  # where a size becomes a plain number
        self._guessed: set[History] = set()  # those that only an export's guards have computed
        self.reads: list[Any] = []  # each size that the code read
        self.arguments: list[Any] = []  # those of each operator

    def learn(self, history: History, size: Any) -> None:
        if history in self._guessed:  # JAX cannot tell that n // 2 is (n - 2) // 2 + 1
            self._guessed.remove(history)
            self._known[history] = size
        known = history[0] if len(set(history)) == 1 else self._known.setdefault(history, size)
        if known != size:
            raise ValueError(f"a size is {size}, which cannot be shown to be {known}")

    def find(self, values: Sequence[Any]) -> Any:
        """One argument for all runs, from what it was in each."""
        first = values[0]
        if all(value is first or value == first for value in values):
            return first
        if all(type(value) is int for value in values):
            for history, size in self._products():
                if (formula := _linear(tuple(values), history, size)) is not None:
                    return formula
        shown = ", ".join(map(str, values))
        raise ValueError(f"an argument changes with the sizes, and fits no formula: {shown}")

    def check_use(self, use: str, operands: Sequence[Sequence[Any]], is_guard: bool) -> None:
        """That what Python did with sizes in these runs, it would do with any."""
        sizes = [self.find(values) for values in zip(*operands, strict=True)]
        if use == "read":
            self.reads += sizes
        elif not any(map(export.is_symbolic_dim, sizes)):
            return
        elif use == "scale":
            numerator, denominator = sizes[1].as_integer_ratio()
            if sizes[0] * numerator % denominator != 0:
                raise ValueError(f"{sizes[1]} times the open size {sizes[0]} rounds unevenly")
        elif use in _TESTS and all(isinstance(x, int) for x in operands[0]):
            if not _is_decided(use, *sizes):
                test = f"{sizes[0]} {_TESTS[use]} {sizes[1]}"
                raise ValueError(f"the code tests whether {test}, which depends on the input")
        elif use in _DIVISIONS:
            divide = getattr(operator, use)
            history = tuple(itertools.starmap(divide, operands))
            is_new = history in self._guessed or history not in self._known
            self.learn(history, divide(*sizes))
            self._guessed.update([history] * (is_guard and is_new and history in self._known))
        elif not self._trusts_runs:
            size = next(filter(export.is_symbolic_dim, sizes))
            raise ValueError(
                f"the code applies {use} to the size {size}, and jqnn cannot see what it does "
                "with the result. If no branch depends on that, say so by passing shapes="
            )

    def _products(self) -> Iterator[tuple[History, Any]]:
        """Each known size, then the products of up to four."""
        for count in (1, 2, 3, 4):
            for factors in itertools.combinations_with_replacement(self._known.items(), count):
                histories, sizes = zip(*factors, strict=True)
                yield tuple(map(math.prod, zip(*histories, strict=True))), math.prod(sizes)


def _linear(wanted: History, history: History, size: Any) -> Any:
    """`a * size + b`, if that gives what is wanted in every run."""
    other = next((i for i, n in enumerate(history) if n != history[0]), None)
    if other is None:
        return None
    slope = Fraction(wanted[other] - wanted[0], history[other] - history[0])
    offset = wanted[0] - slope * history[0]
    if offset.denominator > 1 or wanted != tuple(slope * n + offset for n in history):
        return None
    quotient, remainder = divmod(size * slope.numerator, slope.denominator)
    return quotient + int(offset) if remainder == 0 else None


def _is_decided(test: str, a: Any, b: Any) -> bool:
    """JAX calls two sizes unequal whenever it cannot show that they are equal."""
    with contextlib.suppress(InconclusiveDimensionOperation):
        if test in ("eq", "ne"):
            return bool(a == b or a < b or a > b)
        getattr(operator, test)(a, b)
        return True
    return False
