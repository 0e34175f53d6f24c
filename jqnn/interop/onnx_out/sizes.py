"""Symbolic sizes as arithmetic on the shapes of the inputs."""

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import export

from jqnn.graph.signature import Signature, solve
from jqnn.interop.onnx_out.tensors import is_static

_OPERATORS = {
    ast.Add: "Add",
    ast.Sub: "Sub",
    ast.Mult: "Mul",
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
        axes = [
            {f"input{index}_{axis}": (name, axis) for axis in range(len(declared.shape))}
            for index, (name, declared) in enumerate(zip(inputs, signature.types, strict=True))
        ]
        self._axes = {symbol: place for each in axes for symbol, place in each.items()}
        scope = export.SymbolicScope()
        shapes = [tuple(export.symbolic_shape(s, scope=scope)[0] for s in each) for each in axes]
        self._named = solve([declared.shape for declared in signature.types], shapes)

    def __call__(self, sizes: Sequence[Any]) -> str | np.ndarray:
        if is_static(*sizes):
            return np.array(sizes, np.int64)
        entries = [self._written(_parsed(size), False) for size in sizes]
        return entries[0] if len(entries) == 1 else self._emit("Concat", *entries, axis=0)

    def _written(self, tree: ast.expr, is_solved: bool) -> Any:
        """`is_solved` says that names stand for axes of the inputs, not for the model's sizes."""
        emit, written = self._emit, functools.partial(self._written, is_solved=is_solved)
        match tree:
            case ast.Constant(value=number):
                return np.array([number], np.int64)
            case ast.Name(id=symbol) if is_solved:
                name, axis = self._axes[symbol]
                return emit("Shape", name, start=axis, end=axis + 1)
            case ast.Name(id=name):
                return self._written(_parsed(self._named[name]), True)
            case ast.UnaryOp(ast.USub(), operand):
                return emit("Neg", written(operand))
            case ast.BinOp(base, ast.Pow(), ast.Constant(value=int(power))):
                return functools.reduce(functools.partial(emit, "Mul"), [written(base)] * power)
            case ast.BinOp(left, op, right):
                return emit(_OPERATORS[type(op)], written(left), written(right))
            case ast.Call(ast.Name(id="floordiv"), operands):
                # Div rounds towards zero, but Mod takes the sign of the divisor.
                a, b = map(written, operands)
                return emit("Div", emit("Sub", a, emit("Mod", a, b)), b)
            case ast.Call(ast.Name(id=name), operands):
                return emit(_OPERATORS[name], *map(written, operands))
        raise ValueError(f"{ast.unparse(tree)!r} is not an expression of sizes")


def _parsed(size: Any) -> ast.expr:
    return ast.parse(str(size).strip().replace("^", "**"), mode="eval").body
