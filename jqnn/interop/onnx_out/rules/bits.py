"""Rules for shifts and bit casts, which other runtimes' exact arithmetic is written with.

ONNX shifts only unsigned types and cannot read a float's bits, so both become exact arithmetic.
"""

import functools
import math

import numpy as np

from jqnn.interop.onnx_out.rules.elementwise import is_negative
from jqnn.interop.onnx_out.writer import OnnxWriter
from jqnn.interop.writing.tensors import Tensor, Unsupported
from jqnn.interop.writing.writer import Rule

_ONE, _INFINITY, _NAN = 2**23, 0x7F800000, 0x7FC00000  # a step of the exponent, and two patterns
# What each biased exponent of float32 stands for.
_POWERS = np.array([0, *(2.0**n for n in range(-126, 128)), math.inf], np.float32)


def _shift(op: str, w: OnnxWriter, like: Tensor, x: Tensor, count: Tensor) -> Tensor:
    width = 8 * x.dtype.itemsize
    if width > 32:
        raise Unsupported(f"ONNX cannot shift {x.dtype}")
    # A negative count is a large one, and the width is as good as any larger.
    count = w("min", w("convert", count, dtype=f"uint{width}"), width)
    x = w("convert", x, dtype=f"uint{width}" if op == "logical" else f"int{width}")
    (x, count), order = w.aligned(x, count)
    wide = w.unpacked(x, np.int64)
    factor = w.emit("Gather", 2 ** np.arange(33, dtype=np.int64), w.unpacked(count, np.int32))
    if op == "left":
        name = w.emit("Mul", wide, factor)
    else:
        name = w.emit("Div", w.emit("Sub", wide, w.emit("Mod", wide, factor)), factor)
    return w.packed(name, np.int64, like.replace(order=order))


def _bitcast(w: OnnxWriter, like: Tensor, x: Tensor, *, dtype: str) -> Tensor:
    is_single = all(each.dtype == np.float32 for each in (x, like) if each.is_float)
    if not is_single or x.dtype.itemsize != like.dtype.itemsize:
        raise Unsupported(f"ONNX cannot read the bits of {x.dtype} as {dtype}")
    whole = _bits_of(w, x) if x.is_float else x
    if like.is_float:
        return _from_bits(w, w("convert", whole, dtype="int32"))
    return w("convert", whole, dtype=dtype)


def _power(w: OnnxWriter, exponent: Tensor) -> Tensor:
    return exponent.replace(source=w.emit("Gather", _POWERS, exponent), dtype=_POWERS.dtype)


def _bits_of(w: OnnxWriter, x: Tensor) -> Tensor:
    """Every NaN gives the same bits."""
    size = w("abs", x)
    # The nearest whole logarithm is the exponent, or one more.
    nearest = w("round", w("add", w("div", w("log", size), math.log(2)), 127), to_even=True)
    guess = w("convert", w("clamp", nearest, bounds=(1, 254)), dtype="int32")
    excess = w("convert", w("lt", size, _power(w, guess)), dtype="int32")
    exponent = w("max", w("sub", guess, excess), 1)
    steps = w("convert", w("mul", w("div", size, _power(w, exponent)), _ONE), dtype="int32")
    bits = w("add", w("mul", w("sub", exponent, 1), _ONE), w("min", steps, 2 * _ONE))
    bits = w("select", w("eq", x, x), _NAN, bits)
    return w("select", is_negative(w, x), bits, w("bitwise_or", bits, -(2**31)))


def _from_bits(w: OnnxWriter, bits: Tensor) -> Tensor:
    unsigned = w("bitwise_and", bits, 2**31 - 1)
    exponent = w("max", w("div", unsigned, _ONE), 1)
    steps = w("sub", unsigned, w("mul", w("sub", exponent, 1), _ONE))
    size = w("mul", w("div", w("convert", steps, dtype="float32"), _ONE), _power(w, exponent))
    size = w("select", w("le", unsigned, _INFINITY), math.nan, size)
    # ONNX Runtime's Where loses the sign of a zero, so the sign is a factor.
    return w("mul", size, w("sub", 1, w("mul", w("convert", w("lt", bits, 0), dtype="float32"), 2)))


def _leading_zeros(w: OnnxWriter, x: Tensor) -> Tensor:
    width = 8 * x.dtype.itemsize
    unsigned = w("convert", x, dtype=f"uint{width}")
    tests = (w("convert", w("lt", unsigned, 2**n), dtype=x.dtype.name) for n in range(width))
    return functools.reduce(functools.partial(w, "add"), tests)


RULES: dict[str, Rule] = {
    "shift_left": functools.partial(_shift, "left"),
    "shift_right_arithmetic": functools.partial(_shift, "arithmetic"),
    "shift_right_logical": functools.partial(_shift, "logical"),
    "clz": _leading_zeros,
    "bitcast": _bitcast,
}
