"""Products with a weight of any format, as a GPU or TPU runs them.

XLA fuses any decoding into a reduction. Into a matrix product it fuses only a widening of the
codes, so zero points and scales are applied to the result wherever they can be.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.core.qparams import QParams
from jqnn.kernels.devices import device_count
from jqnn.kernels.lanes import in_two_stages, materialized
from jqnn.kernels.matmul import in_rows, int8_dot
from jqnn.kernels.reductions import SAFE_DEPTH, centring_shift
from jqnn.kernels.windows import is_at_most
from jqnn.numerics.exact import as_float
from jqnn.ops.products.epilogue import signed
from jqnn.ops.products.matrix import Matrix, code_reader, readable
from jqnn.ops.products.precision import float_precision

_FEW_ROWS = 16  # that go through one reduction, which needs no decoded copy of the weight
_LARGE = 2**20  # values of a weight that is decoded half at a time
_ALIGNED = 128  # values, at a multiple of which the second half starts


def product(x: Array, w: Matrix, reverse: bool, half: str | None) -> Array:
    """`x @ w.T`, or with `reverse` `x @ w`, for a matrix `x` of floats or of 8-bit codes' steps."""
    (scale, zero, block), format, axis = w.parameters(), w.qparams.format, _summed_axis(w, reverse)
    if block is None and x.dtype == jnp.int16 and w.shape[1] <= SAFE_DEPTH:
        return _of_steps(x, w)
    if half and x.dtype == jnp.float32 and not reverse:
        x = x.astype(half)
    if is_at_most(x.shape[0], 1):
        return _of_one_row(x, w, axis)
    # What is scaled needs the range of float32, which float16 lacks.
    scaled = jnp.bfloat16 if half or x.dtype == jnp.bfloat16 else jnp.float32
    widens = w.data.dtype == jnp.int8 or (format.is_float and format.bits == 8)
    if block is not None or not widens:
        if is_at_most(x.shape[0], _FEW_ROWS) and axis == 1 and device_count(x, w) == 1:
            return _of_few_rows(x, w)
        return _by_decoding(x.astype(scaled), w, axis)
    if reverse:
        x = (x * as_float(scale).T).astype(scaled)
        y = _dot(x, _tied(w).data.astype(x.dtype), axis)
        return y if zero is None else y - _shifts(as_float(x), zero).sum(1, keepdims=True)
    x = x.astype(scaled) if x.dtype == jnp.int16 else x
    y = _dot(x, _tied(w).data.astype(x.dtype), axis)
    if zero is not None:
        y -= _shifts(as_float(x).sum(1, keepdims=True), zero)
    return y * as_float(scale).T


def _shifts(x: Array, zero: Array) -> Array:
    """What zero points take from the sums. One that is 0 leaves an infinite sum as it is."""
    return jnp.where(zero.T == 0, 0, x * as_float(zero).T)


def _tied(w: Matrix) -> Matrix:
    """Put the codes behind a barrier, or XLA would decode constant ones at compile time."""
    return w._replace(data=lax.optimization_barrier(w.data))


def _summed_axis(w: Matrix, reverse: bool = False) -> int:
    """The axis of the stored codes along which the product sums."""
    return int(w.is_transposed == reverse)


def _dot(x: Array, w: Array, axis: int, dtype: Any = jnp.float32) -> Array:
    return lax.dot_general(x, w, (((1,), (axis,)), ((), ())), float_precision(), dtype)


def _reals(w: Matrix, axis: int = 0, start: int = 0, stop: int | None = None) -> Array:
    """The real values as they are stored, or a part of them that starts at a whole byte."""
    (scale, zero, block), read, shape = w.parameters(), code_reader(w.stored), w.stored.shape
    stop, count = stop or shape[axis], read.places if axis else 1

    def spread(leaf: Array) -> Array:
        along = int(not w.is_transposed)
        leaf = (leaf if along else leaf.T).repeat(block or 1, along)
        whole = jnp.broadcast_to(leaf[: shape[0], : shape[1]], shape)
        return as_float(lax.slice_in_dim(whole, start, stop, axis=axis))

    data = lax.slice_in_dim(readable(w.stored), start // count, -(-stop // count), axis=axis)
    places = lax.broadcasted_iota(jnp.int16, (1, 1, read.places), 2)

    def looked_up() -> Array:
        codes = (data[..., None].astype(jnp.int16) >> places * read.bits) & (2**read.bits - 1)
        return jnp.asarray(np.float32(read.table)).at[codes].get(mode="promise_in_bounds")

    def computed() -> Array:
        return as_float(read(data[..., None], places))

    # A TPU's gathers are slow. Given a tree of selects, a GPU would store a small weight's levels.
    levels = lax.platform_dependent(tpu=computed, default=looked_up) if read.table else computed()
    scale = spread(scale)
    levels = levels.reshape(len(data), -1)[:, : scale.shape[1]]
    return (levels if zero is None else levels - spread(zero)) * scale


def _of_one_row(x: Array, w: Matrix, axis: int) -> Array:
    """One loop that decodes, multiplies and adds.

    A term for each 32-bit word of codes is quicker, but for many shapes XLA stores such terms.
    """
    # XLA would store the terms if they also held the steps that make `x`.
    x, data = lax.optimization_barrier((x, w.data))
    terms = _reals(w._replace(data=data)) * as_float(x if axis else x.T)
    return (terms.sum(1) if axis else in_two_stages(terms))[None]


def _of_few_rows(x: Array, w: Matrix) -> Array:
    """The same for several rows, along rows of the stored codes."""
    # Along columns, so many sums would need more shared memory than a GPU has.
    qparams, data = jax.tree.map(in_rows, (w.qparams, w.data))
    reals = _reals(w._replace(qparams=qparams, data=data))
    return _weighted_sums(as_float(lax.optimization_barrier(x)), reals)


@jax.custom_jvp
def _weighted_sums(x: Array, w: Array) -> Array:
    """`x @ w.T` as one reduction.

    XLA would store a value that several terms share. So the reduction itself multiplies: each of
    its elements is a factor and a value for each row, and two add up to one with the factor 1.
    """

    def add(a: Sequence[Array], b: Sequence[Array]) -> tuple[Array, ...]:
        sums = (a[0] * left + b[0] * right for left, right in zip(a[1:], b[1:], strict=True))
        return lax.full_like(a[0], 1), *sums

    rows = (jnp.broadcast_to(row[None], w.shape) for row in x)
    start = np.float32(1), *np.zeros(len(x), np.float32)
    factor, *sums = lax.reduce((w, *rows), start, add, (1,))
    return jnp.stack(sums) * factor[None]  # a single element may come back as it was


_weighted_sums.defjvps(lambda t, _, x, w: _dot(t, w, 1), lambda t, _, x, w: _dot(x, t, 1))


def _by_decoding(x: Array, w: Matrix, axis: int) -> Array:
    """A large weight goes in two halves, unless the partial sums take more than that saves."""
    rows, depth = x.shape
    middle = depth // (2 * _ALIGNED) * _ALIGNED
    pays = math.prod(w.shape) >= _LARGE and is_at_most(rows, middle) and device_count(x, w) == 1
    y: Any = None
    for start, stop in ((0, middle), (middle, depth)) if pays else ((0, depth),):
        # Tied to the first half's result, the second is decoded when that one's room is free.
        y, data = lax.optimization_barrier((y, w.data))
        reals = _reals(w._replace(data=data), axis, start, stop).astype(x.dtype)
        part = _dot(x[:, start:stop], reals, axis, x.dtype if pays else jnp.float32)
        y = part if y is None else part + y
    return as_float(y)


def _of_steps(x: Array, w: Matrix) -> Array:
    """Exact sums, for one scale in each row of `w`."""
    if w.is_transposed or not is_at_most(x.shape[0], 1):
        shift = centring_shift(x, 128)
        moved, one = (x - shift).astype(jnp.int8), jnp.ones((1, 1), jnp.float32)
        return of_codes(w, moved, one, -shift.astype(jnp.int32))
    (scale, zero, _), codes = w.parameters(), _tied(w).stored.values
    assert zero is not None
    steps = codes.astype(jnp.int32) - zero.astype(jnp.int32)
    return as_float((steps * x.astype(jnp.int32)).sum(1, jnp.int32))[None] * as_float(scale).T


def can_multiply_codes(x: QParams, w: QParams, depth: int) -> bool:
    """Whether a matrix product takes the codes of both, for sums of this length."""
    a, b = x.format, w.format
    if a.is_integer and b.is_integer:
        return max(a.bits, b.bits) <= 8 and depth <= SAFE_DEPTH
    return a.is_float and b.is_float and a.bits == b.bits == 8


def of_codes(w: Matrix, x: Array, scale: Array, zero: Array | None = None) -> Array:
    """`((x - zero) * scale) @ w.T`, if `can_multiply_codes` and each row has one scale."""
    (w_scale, w_zero, _), axis = w.parameters(), _summed_axis(w)
    codes = _tied(w).stored.values
    if zero is None or w_zero is None:
        # XLA fuses a factor into the product only if it is computed apart.
        scale, w_scale = lax.optimization_barrier((scale, as_float(w_scale)))
        return _dot(materialized(x), codes, axis) * w_scale.T * scale
    zero = zero - 128 * (x.dtype == jnp.uint8)
    w_zero = w_zero.astype(jnp.int32).T - 128 * (codes.dtype == jnp.uint8)
    sums = _sums(signed(x), zero, signed(codes), w_zero, axis)
    return as_float(sums) * as_float(w_scale).T * scale


def _sums(x: Array, zero: Array, w: Array, w_zero: Array, axis: int) -> Array:
    """Σ (x - zero)(w - w_zero), from one product of int8 codes."""
    (rows, depth), numbers = x.shape, (((1,), (axis,)), ((), ()))
    if device_count(x, w) > 1:  # one more row would move all the others
        x_sums, w_sums = x.sum(1, dtype=jnp.int32), w.sum(axis, dtype=jnp.int32)[None]
        sums = int8_dot(x, w, numbers)
    else:  # a row of ones gives the weight's own sums in the same product
        x = jnp.pad(x, ((0, 1), (0, 0)), constant_values=1)
        x, x_sums = lax.optimization_barrier((x, x.sum(1, dtype=jnp.int32)))
        sums, w_sums = lax.split(int8_dot(x, w, numbers), (rows, 1))
    return sums - zero * w_sums - w_zero * (x_sums[:rows, None] - depth * zero)
