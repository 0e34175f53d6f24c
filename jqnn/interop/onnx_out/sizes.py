"""Symbolic sizes as arithmetic on the shapes of the inputs."""

import ast
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax import export

from jqnn.graph.dims import Dim
from jqnn.graph.signature import Signature, solve
from jqnn.interop.writing.tensors import is_static

_OPERATORS = {
    ast.Add: "Add",
    ast.Sub: "Sub",
    ast.Mult: "Mul",
    ast.Mod: "Mod",
    "mod": "Mod",
    "max": "Max",
    "min": "Min",
}


class Sizes:
    """Writes sizes through `emit`, as int64 vectors."""

    def __init__(
        self, signature: Signature, inputs: Sequence[str], emit: Callable[..., str]
    ) -> None:
        self._emit = emit
        self._axes: dict[str, tuple[str, int, Any]] = {}  # the input, the axis and its size
        scope, shapes = export.SymbolicScope(), []
        for index, (name, declared) in enumerate(zip(inputs, signature.types, strict=True)):
            own = {f"input{index}_{a}": (name, a, size) for a, size in enumerate(declared.shape)}
            shapes.append(tuple(export.symbolic_shape(", ".join(own), scope=scope)))
            self._axes |= own
        self._named = solve([declared.shape for declared in signature.types], shapes)

    def __call__(self, sizes: Sequence[Any]) -> str | np.ndarray:
        if is_static(*sizes):
            return np.array(sizes, np.int64)
        entries = [self._emitted(_parsed(size), False) for size in sizes]
        return entries[0] if len(entries) == 1 else self._emit("Concat", *entries, axis=0)

    def misfits(self) -> Iterator[tuple[str, str]]:
        """What an open axis must be, and by how much it is not, unless it always is."""
        for symbol, (name, axis, size) in self._axes.items():
            if isinstance(size, Dim) and str(size.evaluate(self._named)) != symbol:
                gap = self._emit("Sub", self([size]), self._emitted(_parsed(symbol), True))
                yield f"axis {axis} of {name} to be {size}", self._excess(ast.Eq(), gap)

    def breach(self, condition: Dim) -> str:
        """0 if the comparison holds, and else a positive number."""
        match _parsed(condition):
            case ast.Compare(left, [op], [right]):
                return self._excess(op, self._emitted(ast.BinOp(left, ast.Sub(), right), False))
        raise ValueError(f"the constraint {condition.text!r} is not a comparison of two sizes")

    def _excess(self, op: ast.cmpop, gap: str) -> str:
        """In arithmetic alone, which `from_onnx` can follow with open sizes."""
        emit, zero, one = self._emit, np.zeros(1, np.int64), np.ones(1, np.int64)
        if isinstance(op, ast.Eq | ast.NotEq):
            gap = emit("Max", gap, emit("Neg", gap))
        if isinstance(op, ast.GtE | ast.Gt | ast.NotEq):
            gap = emit("Neg", gap)
        if isinstance(op, ast.Lt | ast.Gt | ast.NotEq):
            gap = emit("Add", gap, one)
        return emit("Max", gap, zero)

    def _emitted(self, tree: ast.expr, is_solved: bool) -> Any:
        """`is_solved` says that names stand for axes of the inputs, not for the model's sizes."""
        emit, emitted = self._emit, functools.partial(self._emitted, is_solved=is_solved)
        match tree:
            case ast.Constant(value=number):
                return np.array([number], np.int64)
            case ast.Name(id=symbol) if is_solved:
                name, axis, _ = self._axes[symbol]
                return emit("Shape", name, start=axis, end=axis + 1)
            case ast.Name(id=name):
                return self._emitted(_parsed(self._named[name]), True)
            case ast.UnaryOp(ast.USub(), operand):
                return emit("Neg", emitted(operand))
            case ast.BinOp(base, ast.Pow(), ast.Constant(value=int(power))):
                return functools.reduce(functools.partial(emit, "Mul"), [emitted(base)] * power)
            case ast.BinOp(left, ast.FloorDiv(), right):
                return emitted(ast.Call(ast.Name("floordiv"), [left, right], []))
            case ast.BinOp(left, op, right):
                return emit(_OPERATORS[type(op)], emitted(left), emitted(right))
            case ast.Call(ast.Name(id="floordiv"), operands):
                # Div rounds towards zero, but Mod takes the sign of the divisor.
                a, b = map(emitted, operands)
                return emit("Div", emit("Sub", a, emit("Mod", a, b)), b)
            case ast.Call(ast.Name(id=name), operands):
                return emit(_OPERATORS[name], *map(emitted, operands))
        raise ValueError(f"{ast.unparse(tree)!r} is not an expression of sizes")


def _parsed(size: Any) -> ast.expr:
    return ast.parse(str(size).strip().replace("^", "**"), mode="eval").body
