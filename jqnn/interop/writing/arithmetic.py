"""Arithmetic that any format can write with its simpler operators."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jqnn.core.formats import code_range
from jqnn.interop.writing.indexing import row_of, stack
from jqnn.interop.writing.tensors import FLOAT, Params, Tensor, Unsupported, constant, integer_codes
from jqnn.interop.writing.writer import Rule, Writer


def _log1p(w: Writer, like: Tensor, x: Tensor) -> Tensor:
    """The quotient makes up for what rounding 1 + x lost."""
    grown = w("add", x, 1)
    kept, log = w("sub", grown, 1), w("log", grown)
    corrected = w("select", w("eq", kept, x), w("mul", log, w("div", x, kept)), log)
    return w("select", w("eq", kept, 0), corrected, x)


@functools.cache
def _erfc_polynomial() -> np.ndarray:
    """P in erfc(x) = t exp(P(t) - x^2), where t = 2 / (2 + x), as far as float32 reaches."""

    def exponent(t: float) -> float:
        x = 2 / t - 2
        return math.log(math.erfc(x) / t) + x * x

    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(exponent), 9, domain=(0.15, 1))
    return fit.convert(kind=np.polynomial.Polynomial).coef[::-1]


def erfc(w: Writer, x: Tensor) -> Tensor:
    """Unlike 1 - erf(x), this stays accurate as it nears 0."""
    t, (total, *coefficients) = w("div", 2, w("add", w("abs", x), 2)), _erfc_polynomial()
    for coefficient in coefficients:
        total = w("add", w("mul", t, total), coefficient)
    tail = w("mul", t, w("exp", w("sub", total, w("square", x))))
    return w("select", w("lt", x, 0), tail, w("sub", 2, tail))


def _integer_pow(w: Writer, like: Tensor, x: Tensor, *, power: int) -> Tensor:
    if power <= 0:
        if power < 0:
            return w("div", 1, w("integer_pow", x, power=-power))
        return w("broadcast", constant(np.ones((), like.dtype)), shape=like.shape)
    if power == 1:
        return x
    square = w("square", w("integer_pow", x, power=power // 2))
    return w("mul", x, square) if power % 2 else square


def with_ties_away(w: Writer, x: Tensor, nearest: Tensor) -> Tensor:
    """`nearest` is `x` rounded half to even."""
    is_tie = w("eq", w("abs", w("sub", x, nearest)), 0.5)
    return w("select", is_tie, nearest, w("add", x, w("mul", w("sign", x), 0.5)))


def chosen_by_index(w: Writer, index: Tensor, *cases: Tensor) -> Tensor:
    chosen = cases[0]
    for at, case in enumerate(cases[1:], 1):
        chosen = w("select", w("ge", index, at), chosen, case)
    return chosen


def _linear(
    w: Writer, like: Tensor, x: Tensor, kernel: Tensor, bias: Tensor | None, **options: Any
) -> Tensor:
    axes = (((x.ndim - 1,), (0,)), ((), ()))
    y = w("dot", x, w("convert", kernel, dtype=x.dtype.name), axes=axes, **options)
    return with_bias(w, y, bias)


def _experts(
    w: Writer, like: Tensor, x: Tensor, kernel: Tensor, bias: None, route: Any, **options: Any
) -> Tensor:
    def layer(x: Tensor, expert: int) -> Tensor:
        return w("linear", x, row_of(w, kernel, expert), None, **options)

    return by_expert(w, layer, x, kernel.shape[0], route)


def by_expert(
    w: Writer, layer: Callable[[Tensor, int], Tensor], x: Tensor, count: int, route: Tensor | None
) -> Tensor:
    """With a route, each expert runs on all the rows, and each row keeps one result."""
    if route is None:
        return stack(w, [layer(row_of(w, x, expert), expert) for expert in range(count)])
    shape = (*route.shape, *(1,) * bool(route.ndim))
    route = w("reshape", w("convert", route, dtype="int32"), shape=shape)
    return w("select", route, *(layer(x, expert) for expert in range(count)))


def with_bias(w: Writer, y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else per_feature(w, "add", y, w("convert", bias, dtype=y.dtype.name))


def per_feature(w: Writer, op: str, y: Tensor, values: Tensor) -> Tensor:
    """An elementwise op with a number, or with one number for each entry of the last axis."""
    shape = (1,) * (y.ndim - 1) + values.shape if values.ndim else ()
    return w(op, y, w("reshape", values, shape=shape))


def matrices(
    w: Writer, a: Tensor, b: Tensor, axes: Any
) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
    """A `dot_general`'s operands as stacks of matrices, and what shapes its result."""
    (summed_a, summed_b), (batch_a, batch_b) = axes

    def stacked(x: Tensor, batch: Sequence[int], *groups: Sequence[int]) -> Tensor:
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        moved = w("transpose", x, order=(*batch, *groups[0], *groups[1]))
        return w.arranged(w("reshape", moved, shape=(*moved.shape[: len(batch)], *sizes)))

    free_a = [axis for axis in range(a.ndim) if axis not in (*summed_a, *batch_a)]
    free_b = [axis for axis in range(b.ndim) if axis not in (*summed_b, *batch_b)]
    shape = (*(a.shape[axis] for axis in (*batch_a, *free_a)), *(b.shape[axis] for axis in free_b))
    left, right = stacked(a, batch_a, free_a, summed_a), stacked(b, batch_b, summed_b, free_b)
    return left, right, lambda y: w("reshape", y, shape=shape)


def product_of(name: str, a: Tensor, b: Tensor, dtype: Any = FLOAT) -> Tensor:
    return Tensor.of(name, jax.ShapeDtypeStruct((*a.shape[:-1], b.shape[-1]), dtype))


def _qparams(
    w: Writer,
    scale: Tensor,
    zero_point: Tensor,
    bits: Tensor,
    *,
    dtype: str,
    axis: Any,
    block_size: Any,
    narrow: bool,
    rank: int,
) -> Params:
    if bits.content is None:
        raise Unsupported("its number of bits is computed when the model runs")
    codes = integer_codes(dtype).name
    low, high = code_range(np.dtype(dtype), bits.content, narrow)
    if zero_point.is_float:
        zero_point = w(
            "clamp", w("round", zero_point, to_even=True), bounds=(low.min(), high.max())
        )
    if rank == 0 and scale.ndim == 1:
        axis = 0  # one for each example
    return Params(scale, w("convert", zero_point, dtype=codes), low, high, axis, block_size)


def _codes(w: Writer, q: Tensor) -> Tensor:
    if q.params is None:
        raise Unsupported("it reads codes with several scales after they were moved")
    return q.replace(params=None)


RULES: dict[str, Rule] = {
    "ne": lambda w, _, a, b: w("bitwise_not", w("eq", a, b)),
    "is_finite": lambda w, _, x: w("lt", w("abs", x), math.inf),
    "square": lambda w, _, x: w("mul", x, x),
    "cbrt": lambda w, _, x: w("mul", w("sign", x), w("pow", w("abs", x), 1 / 3)),
    "exp2": lambda w, _, x: w("pow", 2, x),
    # Unlike exp(x) - 1, this stays accurate near 0.
    "expm1": lambda w, _, x: w("mul", w("tanh", w("mul", x, 0.5)), w("add", w("exp", x), 1)),
    "log1p": _log1p,
    "integer_pow": _integer_pow,
    "linear": _linear,
    "experts": _experts,
    "qparams": _qparams,
    "codes": _codes,
    "map": lambda w, x, *, body: body(x),
}
