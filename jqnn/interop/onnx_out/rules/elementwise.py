"""Rules for the ops that work on each element by itself."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jqnn.interop.onnx_out.writer import OnnxWriter, integers, working_type
from jqnn.interop.writing.arithmetic import chosen_by_index, erfc, with_ties_away
from jqnn.interop.writing.tensors import Tensor, constant
from jqnn.interop.writing.writer import Rule


def computed(op: str, w: OnnxWriter, like: Tensor, *inputs: Tensor, **attributes: Any) -> Tensor:
    """One ONNX operator on operands of one type."""
    if kept := _unchanged(op, like, *inputs):
        return kept
    operands, order = w.aligned(*inputs)
    dtype = working_type(inputs[-1].dtype)
    name = w.emit(op, *(w.unpacked(x, dtype) for x in operands), **attributes)
    return w.packed(name, bool if op in _TESTS else dtype, like.replace(order=order))


def _unchanged(op: str, like: Tensor, *inputs: Tensor) -> Tensor | None:
    """The operand of a step such as `x + 0`. ONNX Runtime drops that, so it keeps nothing apart."""
    if op not in _NEUTRAL:
        return None
    for x, other in (inputs, inputs[::-1])[: 1 + (op in ("Add", "Mul"))]:
        is_number = other.content is not None and other.content.size == 1
        if is_number and other.content == _NEUTRAL[op] and x.shape == like.shape:
            return x.replace(params=None)
    return None


def _bitwise(op: str, w: OnnxWriter, like: Tensor, *inputs: Tensor) -> Tensor:
    if like.dtype != bool:
        return computed(f"Bitwise{op}", w, like, *inputs)
    operands, order = w.aligned(*inputs)
    return like.held_in(w.emit(op, *operands), order)


def _convert(w: OnnxWriter, like: Tensor, x: Tensor, *, dtype: str) -> Tensor:
    if x.dtype == like.dtype:
        return x
    like, held = like.replace(order=x.order), working_type(x.dtype)
    if not (x.is_float and like.dtype.kind in "iu"):
        return w.packed(w.unpacked(x, held), held, like)
    # JAX saturates and takes NaN to 0, where Cast is undefined.
    info, whole, real = np.iinfo(like.dtype), working_type(like.dtype), held.type
    is_exact = int(real(info.max)) == info.max
    highest = real(info.max) if is_exact else np.nextafter(real(info.max), real(0))
    numbers = w.emit("Where", w.emit("IsNaN", x), real(0), x)
    name = w.cast(w.emit("Clip", numbers, real(info.min), highest), whole)
    if not is_exact:
        name = w.emit("Where", w.emit("Greater", x, highest), whole.type(info.max), name)
    return w.packed(name, whole, like)


def _select(w: OnnxWriter, like: Tensor, which: Tensor, *cases: Tensor) -> Tensor:
    if which.dtype != bool:
        return chosen_by_index(w, which, *cases)
    (which, otherwise, chosen), order = w.aligned(which, *cases)
    dtype = working_type(like.dtype)
    name = w.emit("Where", which, w.unpacked(chosen, dtype), w.unpacked(otherwise, dtype))
    return w.packed(name, dtype, like.replace(order=order))


def _fma(w: OnnxWriter, like: Tensor, *inputs: Tensor) -> Tensor:
    """ONNX has none, but the product of two float32 is exact in float64."""
    operands, order = w.aligned(*inputs)
    a, b, c = (w.cast(w.name(x), np.dtype(np.float64)) for x in operands)
    return like.held_in(w.cast(w.emit("Add", w.emit("Mul", a, b), c), like.dtype), order)


def is_nan(w: OnnxWriter, x: Tensor) -> Tensor:
    return x.replace(source=w.emit("IsNaN", x), dtype=np.dtype(bool))


def _divide(op: str, w: OnnxWriter, like: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """XLA defines the two integer divisions on which the processor would stop the process."""
    attributes = {"fmod": 1} if op == "Mod" else {}
    traps = (0, -1) if y.dtype.kind == "i" else (0,)
    if x.is_float or (y.content is not None and not np.isin(y.content, traps).any()):
        return computed(op, w, like, x, y, **attributes)
    is_zero, all_ones = w("eq", y, 0), constant(np.array(-1).astype(y.dtype))
    is_flip = w("eq", y, traps[-1])
    result = computed(
        op, w, like, x, w("select", w("bitwise_or", is_zero, is_flip), y, 1), **attributes
    )
    if op == "Mod":
        return w("select", is_zero, result, x)
    return w("select", is_zero, w("select", is_flip, result, w("neg", result)), all_ones)


def _logistic(w: OnnxWriter, like: Tensor, x: Tensor) -> Tensor:
    """Only the absolute error of ONNX Runtime's Sigmoid is small: it is 0 below -18."""
    if not w.exact:
        return computed("Sigmoid", w, like, x)
    return _in_one_rounding(
        w, x, lambda x: computed("Reciprocal", w, x, w("add", w("exp", w("neg", x)), 1))
    )


def _erfc(w: OnnxWriter, like: Tensor, x: Tensor) -> Tensor:
    if not w.exact:
        return w("sub", 1, w("erf", x))
    return _in_one_rounding(w, x, functools.partial(erfc, w))


def _in_one_rounding(w: OnnxWriter, x: Tensor, steps: Callable[[Tensor], Tensor]) -> Tensor:
    """Half floats would be rounded after each step."""
    y = steps(w("convert", x, dtype=working_type(x.dtype).name))
    return w("convert", y, dtype=x.dtype.name)


def _round(w: OnnxWriter, like: Tensor, x: Tensor, *, to_even: bool) -> Tensor:
    nearest = computed("Round", w, like, x)
    return nearest if to_even else with_ties_away(w, x, nearest)


def is_negative(w: OnnxWriter, x: Tensor) -> Tensor:
    """True of -0.0 too."""
    return w("lt", w("add", x, w("div", 1, x)), 0)


def _atan2(w: OnnxWriter, like: Tensor, y: Tensor, x: Tensor) -> Tensor:
    is_diagonal = w("eq", w("abs", x), w("abs", y))  # also where both are infinite
    slope = w("select", is_diagonal, w("div", y, x), w("mul", w("sign", y), w("sign", x)))
    is_flat = w("bitwise_and", w("eq", y, 0), w("eq", x, x))
    angle = w("select", is_flat, w("atan", slope), y)
    turned = w("select", is_negative(w, y), w("add", angle, math.pi), w("sub", angle, math.pi))
    return w("select", is_negative(w, x), angle, turned)


def _clamp(w: OnnxWriter, like: Tensor, x: Tensor, *, bounds: tuple[float, float]) -> Tensor:
    if tuple(bounds) == (0, math.inf):
        return computed("Relu", w, like, x)
    low, high = (np.array(bound, x.dtype).astype(working_type(x.dtype)) for bound in bounds)
    return x.held_in(w.emit("Clip", x, low, high))


def _iota(w: OnnxWriter, like: Tensor, *, shape: tuple[Any, ...], axis: int, dtype: str) -> Tensor:
    length = w.emit("Squeeze", w.sizes([shape[axis]]), integers(0))
    steps = w.emit("Range", np.int64(0), length, np.int64(1))
    line = w.packed(steps, np.int64, like.replace(shape=(shape[axis],), order=(0,)))
    along = tuple(size if each == axis else 1 for each, size in enumerate(shape))
    return w("broadcast", w("reshape", line, shape=along), shape=shape)


def _size(w: OnnxWriter, like: Tensor, *, size: Any, dtype: str) -> Tensor:
    return w.packed(w.emit("Squeeze", w.sizes([size]), integers(0)), np.int64, like)


_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
_TESTS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
_NAMESAKES = (
    *("add", "sub", "mul", "max", "min", "neg", "abs", "sign", "floor", "ceil", "sqrt"),
    *("exp", "log", "erf", "sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
_OPERATORS = {
    **{op: op.title() for op in _NAMESAKES},
    **dict(zip(("eq", "lt", "le", "gt", "ge"), _TESTS, strict=True)),
}

RULES: dict[str, Rule] = {
    **{op: functools.partial(computed, name) for op, name in _OPERATORS.items()},
    **{f"bitwise_{op.lower()}": functools.partial(_bitwise, op) for op in ("And", "Or", "Xor")},
    "bitwise_not": functools.partial(_bitwise, "Not"),
    "div": functools.partial(_divide, "Div"),
    "rem": functools.partial(_divide, "Mod"),
    "leaky_relu": lambda w, like, x, *, slope: computed(
        "LeakyRelu", w, like, x, alpha=float(slope)
    ),
    "fma": _fma,
    "rsqrt": lambda w, like, x: computed("Reciprocal", w, like, w("sqrt", x)),
    "erfc": _erfc,
    "logistic": _logistic,
    "atan2": _atan2,
    "pow": lambda w, like, x, y: computed("Pow", w, like, x, w("convert", y, dtype=x.dtype.name)),
    "round": _round,
    "convert": _convert,
    "select": _select,
    "nan_where": lambda w, _, x, mask: w("select", mask, x, math.nan),
    "clamp": _clamp,
    "iota": _iota,
    "size": _size,
}
