"""Rules for the elementwise ops and the reductions on plain arrays."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jqnn.interop.tflite_out.codes import FUSED
from jqnn.interop.tflite_out.writer import Operand, TFLiteWriter, integers
from jqnn.interop.writing.arithmetic import chosen_by_index, erfc, with_ties_away
from jqnn.interop.writing.tensors import Tensor, Unsupported
from jqnn.interop.writing.writer import Rule

_INT32 = np.dtype(np.int32)


def _computed(op: str, w: TFLiteWriter, like: Tensor, *inputs: Operand, **options: Any) -> Tensor:
    """LiteRT takes narrow integers for codes, so plain ones are widened."""
    given = [_wide(w, x) if isinstance(x, Tensor) else x for x in inputs]
    y = w.emit(op, like.replace(dtype=_INT32) if _is_narrow(like) else like, *given, **options)
    return w("convert", y, dtype=like.dtype.name)


def _wide(w: TFLiteWriter, x: Tensor) -> Tensor:
    return w("convert", x, dtype="int32") if _is_narrow(x) else x


def _is_narrow(x: Tensor) -> bool:
    return x.dtype.kind in "iu" and x.dtype.itemsize < 4


def _arithmetic(op: str, w: TFLiteWriter, like: Tensor, *inputs: Tensor) -> Tensor:
    return _computed(op, w, like, *inputs, fused_activation_function="NONE")


def _logical(op: str, w: TFLiteWriter, like: Tensor, *inputs: Tensor) -> Tensor:
    if like.dtype != bool:
        raise Unsupported(f"LiteRT has it for booleans, and not for {like.dtype}")
    return w.emit(op, like, *inputs)


def _convert(w: TFLiteWriter, like: Tensor, x: Tensor, *, dtype: str) -> Tensor:
    if x.dtype == like.dtype:
        return x
    if x.is_float and like.dtype.kind in "iu":  # JAX saturates, where a cast is undefined
        info = np.iinfo(like.dtype)
        highest = min(info.max, float(np.nextafter(np.float32(info.max + 1), np.float32(0))))
        x = w("clamp", x, bounds=(info.min, highest))
    return w.emit("CAST", like, x)


def _select(w: TFLiteWriter, like: Tensor, which: Tensor, *cases: Tensor) -> Tensor:
    if which.dtype != bool:
        return chosen_by_index(w, which, *cases)
    return _computed("SELECT_V2", w, like, which, cases[1], cases[0])


def _clamp(w: TFLiteWriter, like: Tensor, x: Tensor, *, bounds: tuple[float, float]) -> Tensor:
    name = next((name for name, own in FUSED.items() if own == tuple(bounds)), None)
    if name is not None and x.is_float:
        return x if name == "NONE" else w.emit(name, like, x)
    for op, bound in zip(("max", "min"), bounds, strict=True):
        x = x if math.isinf(bound) else w(op, x, bound)
    return x


def _round(w: TFLiteWriter, like: Tensor, x: Tensor, *, to_even: bool) -> Tensor:
    nearest = w.emit("ROUND", like, x)
    return nearest if to_even else with_ties_away(w, x, nearest)


def _remainder(w: TFLiteWriter, like: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return w("mul", w("sign", x), _computed("FLOOR_MOD", w, like, w("abs", x), w("abs", y)))


def _reduce(op: str, w: TFLiteWriter, like: Tensor, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    if not axes:
        return x
    if like.params:  # the largest or the least of some codes
        return w.emit(op, like, x, integers(*axes), keep_dims=False)
    return _computed(op, w, like, x, integers(*axes), keep_dims=False)


def _index_of(
    op: str, w: TFLiteWriter, like: Tensor, x: Tensor, *, axis: int, dtype: str
) -> Tensor:
    x = x if x.dtype.itemsize == 1 else _wide(w, x)
    y = w.emit(op, like.replace(dtype=_INT32), x, integers(axis), output_type="INT32")
    return w("convert", y, dtype=like.dtype.name)


def _last(w: TFLiteWriter, x: Tensor, axis: int) -> tuple[Tensor, list[int]]:
    """`x` with that axis and the last one swapped, and the order that swaps them back."""
    order = list(range(x.ndim))
    order[axis], order[-1] = order[-1], order[axis]
    return w("transpose", x, order=order), order


def softmax(w: TFLiteWriter, like: Tensor, x: Tensor, *, axis: int) -> Tensor:
    x, order = _last(w, x, axis)
    y = w.emit("SOFTMAX", like.replace(shape=x.shape), x, beta=1.0)
    return w("transpose", y, order=order)


def _rank(
    w: TFLiteWriter, likes: list[Tensor], x: Tensor, *, k: Any, axis: int, largest: bool = True
) -> list[Tensor]:
    keys, order = _last(w, _wide(w, x), axis)
    keys = keys if largest else w("neg", keys)
    count = integers(keys.shape[-1] if k is None else k)[0]
    found = keys.replace(shape=(*keys.shape[:-1], int(count)))
    values, indices = w.emit_many("TOPK_V2", [found, found.replace(dtype=_INT32)], keys, count)
    values = w("convert", values if largest else w("neg", values), dtype=x.dtype.name)
    return [w("transpose", y, order=order) for y in (values, indices)]


def _cumsum(w: TFLiteWriter, like: Tensor, x: Tensor, *, axis: int, reverse: bool) -> Tensor:
    return _computed("CUMSUM", w, like, x, integers(axis)[0], exclusive=False, reverse=reverse)


_NAMESAKES = (
    *("neg", "abs", "sign", "floor", "ceil", "sqrt", "rsqrt", "exp", "log", "sin", "cos"),
    *("tanh", "logistic", "atan2"),
)
_OPERATORS = {
    **{op: op.upper() for op in _NAMESAKES},
    "max": "MAXIMUM",
    "min": "MINIMUM",
    "eq": "EQUAL",
    "ne": "NOT_EQUAL",
    "lt": "LESS",
    "le": "LESS_EQUAL",
    "gt": "GREATER",
    "ge": "GREATER_EQUAL",
}
_REDUCTIONS = {
    "mean": "MEAN",
    "reduce_sum": "SUM",
    "reduce_and": "REDUCE_ALL",
    "reduce_or": "REDUCE_ANY",
    **{f"reduce_{op}": f"REDUCE_{op.upper()}" for op in ("max", "min", "prod")},
}

RULES: dict[str, Rule] = {
    **{op: functools.partial(_computed, name) for op, name in _OPERATORS.items()},
    **{op: functools.partial(_arithmetic, op.upper()) for op in ("add", "sub", "mul", "div")},
    **{op: functools.partial(_reduce, name) for op, name in _REDUCTIONS.items()},
    **{
        f"bitwise_{op}": functools.partial(_logical, f"LOGICAL_{op.upper()}")
        for op in ("and", "or", "not")
    },
    "bitwise_xor": functools.partial(_logical, "NOT_EQUAL"),
    "pow": lambda w, like, x, y: w.emit("POW", like, x, w("convert", y, dtype=x.dtype.name)),
    "erfc": lambda w, _, x: erfc(w, x),
    "erf": lambda w, _, x: w("sub", 1, erfc(w, x)),
    "tan": lambda w, _, x: w("div", w("sin", x), w("cos", x)),
    "leaky_relu": lambda w, like, x, *, slope: w.emit("LEAKY_RELU", like, x, alpha=float(slope)),
    "rem": _remainder,
    "round": _round,
    "convert": _convert,
    "select": _select,
    "clamp": _clamp,
    "softmax": softmax,
    "argmax": functools.partial(_index_of, "ARG_MAX"),
    "argmin": functools.partial(_index_of, "ARG_MIN"),
    "cumsum": _cumsum,
    "rank": _rank,
    "top_k": _rank,
}
