"""Noticing where a model's Python code may test an open size.

JAX raises an error for `n > 4`. But it answers `n == 1` with False, `n > 0` with True, and lets
`if n % 2:` pass as true, whatever `n` will be. So the calls of its size type are watched through
Python's tracing hook, for this thread and for one call of the model.
"""

import contextlib
import dis
import itertools
import numbers
import sys
from collections.abc import Iterator, Mapping, Set
from types import FrameType
from typing import Any

import jax
from jax import export
from jax.errors import InconclusiveDimensionOperation

from jqnn.graph.dims import Dim

Equality = tuple[str, str]  # two sizes that the trace takes to be different

_EQUALITIES = ("__eq__", "__ne__")
_ORDERS = ("__lt__", "__le__", "__gt__", "__ge__")
# Python tests the truth of a result without any call, so each that can be 0 counts.
_ARITHMETIC = tuple(
    f"__{side}{name}__"
    for name in ("add", "sub", "mod", "floordiv", "divmod")
    for side in ("", "r")
)
# These are written for open sizes.
_TRUSTED = frozenset({"jax", "jqnn", *sys.stdlib_module_names})
_LOOK_UP_DEPTH = 4  # of attributes and nested dicts


@contextlib.contextmanager
def watching(size: Any) -> Iterator[dict[Equality, None]]:
    """Collects the equalities at which code would go another way, for the scope of `size`."""
    found: dict[Equality, None] = {}
    watched = (*_EQUALITIES, *_ORDERS, *_ARITHMETIC, "__hash__")
    codes = {name: getattr(getattr(type(size), name, None), "__code__", None) for name in watched}
    methods = {id(code): name for name, code in codes.items()}

    def on_call(frame: FrameType, event: str, _: Any) -> None:
        method, caller = methods.get(id(frame.f_code)), frame.f_back
        if method is None or caller is None:
            return
        if str(caller.f_globals.get("__name__")).partition(".")[0] not in _TRUSTED:
            code = frame.f_code
            operands = [frame.f_locals[name] for name in code.co_varnames[: code.co_argcount]]
            if all(_is_size(operand, size.scope) for operand in operands):
                found.update(dict.fromkeys(_equalities(method, caller, *operands)))

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield found
    finally:
        is_whole = sys.gettrace() is on_call
        sys.settrace(previous)
    # That these methods are Python functions is undocumented, and a debugger can take the hook.
    if not is_whole or None in codes.values():
        raise ValueError("jqnn could not watch whether the model's code branches on a size")


def _is_size(x: Any, scope: Any) -> bool:
    if export.is_symbolic_dim(x):
        return x.scope is scope
    return isinstance(x, numbers.Real) and float(x).is_integer()


def _equalities(method: str, caller: FrameType, size: Any, other: Any = None) -> Iterator[Equality]:
    other = other if other is None or export.is_symbolic_dim(other) else int(other)
    if method in _ARITHMETIC:
        with contextlib.suppress(ArithmeticError, InconclusiveDimensionOperation):
            results = jax.tree.leaves(getattr(size, method)(other))
            yield from ((str(each), "0") for each in results if _can_be_zero(each))
    elif method in _ORDERS:
        sides = Dim(str(size)), Dim(str(other))
        ones = dict.fromkeys(sorted(sides[0].names | sides[1].names), 1)
        for name in ones:  # JAX takes every size to be at least 1
            with contextlib.suppress(ArithmeticError):
                at = ((side.evaluate(ones | {name: n}) for side in sides) for n in (0, 1))
                if len(set(itertools.starmap(getattr(int, method), at))) > 1:
                    yield name, "0"
    else:
        for each in _keys_in_reach(caller) if other is None else [other]:
            if _can_be_zero(size - each) or (not export.is_symbolic_dim(each) and each == 0):
                yield str(size), str(each)


def _can_be_zero(size: Any) -> bool:
    for signed in (size, -size) if export.is_symbolic_dim(size) else ():
        with contextlib.suppress(InconclusiveDimensionOperation):
            if signed >= 1:
                return False
    return export.is_symbolic_dim(size)


def _keys_in_reach(frame: FrameType) -> list[int]:
    """The integer keys of the sets and dicts in which the current line may be looking a size up."""
    steps = {step.offset: step for step in dis.get_instructions(frame.f_code)}
    lines = {offset: step.positions or dis.Positions() for offset, step in steps.items()}
    now = lines[max(offset for offset in steps if offset <= frame.f_lasti)]
    span = range(now.lineno or 0, (now.end_lineno or sys.maxsize) + 1)
    words = jax.tree.leaves([steps[at].argval for at in steps if (lines[at].lineno or 0) in span])
    names = [word for word in words if isinstance(word, str)]
    objects, newest = words, list[Any]([frame.f_locals, frame.f_globals])
    for depth in range(_LOOK_UP_DEPTH):
        spaces = [getattr(y, "__dict__", {}) for x in newest for y in (x, type(x))]
        nested = [y for x in newest if depth and isinstance(x, dict) for y in x.values()]
        spaces += [x for x in newest if isinstance(x, Mapping)]
        newest = [space[name] for space in spaces for name in names if name in space]
        newest += [x for x in nested if isinstance(x, Mapping | Set)]
        objects = objects + newest
    keys = (key for x in objects if isinstance(x, Mapping | Set) for key in x)
    parts = (part for key in keys for part in (key if isinstance(key, tuple) else (key,)))
    return sorted({part for part in parts if isinstance(part, int)})
