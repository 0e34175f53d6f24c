"""Sizes that are only known when a model is called, such as the batch size."""

import ast
import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

from jax import export
from jax.core import max_dim, min_dim

from jqnn import _limits as limits

Sizes = Mapping[str, Any]

_OPERATORS: Mapping[Any, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.LtE: operator.le,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": max_dim,
    "min": min_dim,
}
_HIGHEST_POWER = 16


@dataclasses.dataclass(frozen=True)
class Dim:
    """An expression of named sizes, written as `jax.export` writes them: `floordiv(h, 2) + 1`."""

    text: str

    def __repr__(self) -> str:
        return self.text

    @functools.cached_property
    def _tree(self) -> ast.expr:
        return ast.parse(self.text.strip().replace("^", "**"), mode="eval").body

    @functools.cached_property
    def names(self) -> frozenset[str]:
        found = (node.id for node in ast.walk(self._tree) if isinstance(node, ast.Name))
        return frozenset(name for name in found if name not in _OPERATORS)

    def evaluate(self, sizes: Sizes) -> Any:
        """The value for these sizes, which may themselves be JAX's symbolic dimensions."""
        return _evaluate(self._tree, sizes)


Size = int | Dim
Shape = tuple[Size, ...]


def resolve(value: Any, sizes: Sizes) -> Any:
    """`value` with every `Dim` in it, or in its nested tuples, evaluated."""
    if isinstance(value, Dim):
        return value.evaluate(sizes)
    if type(value) is tuple:
        return tuple(resolve(item, sizes) for item in value)
    return value


def for_jax(constraint: str) -> str:
    """A constraint as `jax.export` takes it, which has no `!=`."""
    left, differs, right = constraint.partition("!=")
    if not differs:
        return constraint
    a, b = export.symbolic_shape(f"{left}, {right}")
    return f"max({a - b}, {b - a}) >= 1"


def names_in(value: Any) -> frozenset[str]:
    """The named sizes in `value`, or in its nested tuples."""
    if type(value) is tuple:
        return frozenset().union(*map(names_in, value))
    return value.names if isinstance(value, Dim) else frozenset()


def is_fixed(value: Any) -> bool:
    return not names_in(value)


def product(shape: Shape) -> Size:
    """The number of elements, spelled as JAX would spell it, so that it can be compared."""
    return _spelled(functools.reduce(operator.mul, resolve(shape, symbols(shape)), 1))


def pinned(value: Any, sizes: Sizes) -> Any:
    """As `resolve`, but the sizes that are not given stay open."""
    if isinstance(value, Dim):
        return _spelled(value.evaluate({**symbols(value), **sizes}))
    return tuple(pinned(item, sizes) for item in value) if type(value) is tuple else value


def symbols(value: Any) -> Sizes:
    """Each named size in `value` as a symbolic dimension without constraints."""
    names = sorted(names_in(value))
    return dict(zip(names, export.symbolic_shape(", ".join(names)), strict=True)) if names else {}


def _spelled(size: Any) -> Size:
    return Dim(str(size)) if export.is_symbolic_dim(size) else size


def _evaluate(node: ast.expr, sizes: Sizes) -> Any:
    """Interprets arithmetic only, so a saved file cannot run code."""
    key: Any
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.Name(id=name) if name in sizes:
            return sizes[name]
        case ast.BinOp(ast.Name() | ast.Call() as base, ast.Pow(), ast.Constant(value=int(power))):
            if 0 <= power <= _HIGHEST_POWER:
                return _bounded(_evaluate(base, sizes)) ** power
            key, operands = None, []
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            key, operands = type(op), [left, right]
        case ast.UnaryOp(op, operand):
            key, operands = type(op), [operand]
        case ast.Call(ast.Name(id=name), operands, []):
            key = name
        case _:
            key, operands = None, []
    if key not in _OPERATORS:
        raise ValueError(f"{ast.unparse(node)!r} is not an expression of the sizes {list(sizes)}")
    return _OPERATORS[key](*(_evaluate(operand, sizes) for operand in operands))


def _bounded(size: Any) -> Any:
    """Powers of powers would soon fill the memory."""
    limits.require_shape([size])
    return size
