"""Products with a weight of any format, as a GPU or TPU runs them.

XLA fuses any decoding into a reduction. Into a matrix product it fuses only a widening of the
codes, so zero points and scales are applied to the result wherever they can be.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.core.qparams import QParams
from jqnn.kernels.devices import device_count
from jqnn.kernels.matmul import int8_dot
from jqnn.kernels.runs import SAFE_DEPTH, added, centring_shift, total
from jqnn.kernels.windows import is_at_most
from jqnn.numerics.exact import as_float
from jqnn.ops.products.epilogue import signed
from jqnn.ops.products.matrix import Matrix, decoder, readable
from jqnn.ops.products.precision import float_precision

_FEW_ROWS = 16  # for which a reduction is quicker than decoding the weight to memory
_ROWS_AT_ONCE = 8  # for more, XLA stores what they share, which is the decoded weight
_LARGE = 2**20  # values of a weight that is decoded half at a time
_ALIGNED = 128


def product(x: Array, w: Matrix, reverse: bool, half: str | None) -> Array:
    """`x @ w.T`, or with `reverse` `x @ w`, for a matrix `x` of floats or of 8-bit codes' steps."""
    # Codes that are constants would be decoded while the program is compiled.
    w = w._replace(data=lax.optimization_barrier(w.data))
    is_whole, format = w.parameters()[2] is None, w.qparams.format
    if is_whole and x.dtype == jnp.int16 and w.shape[1] <= SAFE_DEPTH:
        return _of_steps(x, w)
    widens = is_whole and (w.data.dtype == jnp.int8 or (format.is_float and format.bits == 8))
    if is_at_most(x.shape[0], 1 if widens else _FEW_ROWS):
        groups = (x[start : start + _ROWS_AT_ONCE] for start in range(0, len(x), _ROWS_AT_ONCE))
        return jnp.stack([y for own in groups for y in _by_reduction(as_float(own), w, reverse)])
    # What is scaled needs the range of float32, which float16 lacks.
    scaled = jnp.bfloat16 if half or x.dtype == jnp.bfloat16 else jnp.float32
    if not widens:
        return _by_decoding(x.astype(scaled), w, reverse)
    scale, zero, _ = w.parameters()
    if reverse:
        x = (x * as_float(scale).T).astype(scaled)
        y = _dot(x, w.data.astype(x.dtype), _summed_axis(w, reverse))
        return y if zero is None else y - (as_float(x) * as_float(zero).T).sum(1, keepdims=True)
    x = x.astype(half or x.dtype) if x.dtype == jnp.float32 else x.astype(scaled)
    y = _dot(x, w.data.astype(x.dtype), _summed_axis(w))
    if zero is not None:
        y -= as_float(x).sum(1, keepdims=True) * as_float(zero).T
    return y * as_float(scale).T


def _summed_axis(w: Matrix, reverse: bool = False) -> int:
    """Of the codes as they are stored."""
    return int(w.is_transposed == reverse)


def _dot(x: Array, w: Array, axis: int, dtype: Any = jnp.float32) -> Array:
    return lax.dot_general(x, w, (((1,), (axis,)), ((), ())), float_precision(), dtype)


def _reals(w: Matrix, places: np.ndarray) -> Array:
    """`(rows, items, places)`: the real values at these places in each item of the stored data."""
    (scale, zero, block), read = w.parameters(), decoder(w.stored)
    data = readable(w.stored)[..., None]
    (rows, items, _), block = data.shape, block or 1

    def spread(leaf: Array) -> Array:
        leaf, height, width = (leaf.T, block, 1) if w.is_transposed else (leaf, 1, block)
        leaf = _repeated(leaf, 0, height, rows)
        if leaf.shape[1] == 1 or width % read.places == 0:
            return _repeated(leaf, 1, width // read.places, items)[..., None]
        every = _repeated(leaf, 1, width, items * read.places)
        return every.reshape(len(leaf), items, read.places)[..., places.ravel()]

    if read.table:  # XLA does not fuse a tree of selects into several sums
        codes = (data >> (places * read.bits).astype(data.dtype)) & (2**read.bits - 1)
        levels = jnp.asarray(np.float32(read.table)).at[codes].get(mode="promise_in_bounds")
    else:
        levels = read(data, places)
    steps = levels if zero is None else levels - spread(zero).astype(levels.dtype)
    return as_float(steps) * spread(as_float(scale))


def _repeated(leaf: Array, axis: int, times: int, length: int) -> Array:
    """An entry for each of `length` values, unless one serves them all."""
    if leaf.shape[axis] == 1:
        return leaf
    every = leaf.repeat(times, axis)
    widths = [(0, length - every.shape[axis] if own == axis else 0, 0) for own in range(2)]
    return lax.pad(every, jnp.zeros((), leaf.dtype), widths)


def _by_reduction(x: Array, w: Matrix, reverse: bool) -> list[Array]:
    """Each row of the result, from one loop that decodes, multiplies and adds."""
    count, length = decoder(w.stored).places, w.shape[reverse]
    w = w._replace(data=lax.optimization_barrier(w.data))  # apart from other rows' decoding
    reals = [_reals(w, np.full((1, 1, 1), place, np.int16))[..., 0] for place in range(count)]

    def summed(terms: list[Array]) -> list[Array]:
        return total(terms) if len(terms) > 1 else [terms[0].sum(1)]

    if _summed_axis(w, reverse) == 0:
        places = [summed([own.T * row[None] for row in x]) for own in reals]
        return [jnp.stack(own, 1).ravel()[:length] for own in zip(*places, strict=True)]
    x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % count)))
    return summed([added(own * row[None, at::count] for at, own in enumerate(reals)) for row in x])


def _by_decoding(x: Array, w: Matrix, reverse: bool) -> Array:
    """A large weight goes in two halves, each of which takes the memory of its int8 codes."""
    (rows, depth), shape, axis = x.shape, w.stored.shape, _summed_axis(w, reverse)
    middle = depth // (2 * _ALIGNED) * _ALIGNED
    pays = math.prod(shape) >= _LARGE and is_at_most(rows, middle) and device_count(x, w) == 1
    places = np.arange(decoder(w.stored).places, dtype=np.int16)[None, None]
    y: Any = None
    for start, stop in ((0, middle), (middle, depth)) if pays else ((0, depth),):
        # Tied to the first half's result, the second is decoded when that one's room is free.
        y, data = lax.optimization_barrier((y, w.data))
        reals = _reals(w._replace(data=data), places).reshape(shape[0], -1)[:, : shape[1]]
        own = lax.slice_in_dim(reals.astype(x.dtype), start, stop, axis=axis)
        part = _dot(x[:, start:stop], own, axis, x.dtype if pays else jnp.float32)
        y = part if y is None else part + y
    return as_float(y)


def _of_steps(x: Array, w: Matrix) -> Array:
    """Exact sums, for one scale in each row of `w`."""
    if not is_at_most(x.shape[0], 1):
        shift = centring_shift(x, 128)
        moved, one = (x - shift).astype(jnp.int8), jnp.ones((1, 1), jnp.float32)
        return of_codes(w, moved, one, -shift.astype(jnp.int32))
    (scale, zero, _), codes = w.parameters(), w.stored.values
    assert zero is not None
    steps = (codes.T if w.is_transposed else codes).astype(jnp.int32) - zero.astype(jnp.int32)
    return as_float((steps * x.astype(jnp.int32)).sum(1, jnp.int32))[None] * as_float(scale).T


def can_meet(x: QParams, w: QParams, depth: int) -> bool:
    """Whether a matrix product takes the codes of both, for sums of this length."""
    a, b = x.format, w.format
    if a.is_integer and b.is_integer:
        return max(a.bits, b.bits) <= 8 and depth <= SAFE_DEPTH
    return a.is_float and b.is_float and a.bits == b.bits == 8


def of_codes(w: Matrix, x: Array, scale: Array, zero: Array | None = None) -> Array:
    """`((x - zero) * scale) @ w.T`, for codes that `can_meet` and one scale in each row."""
    (w_scale, w_zero, _), axis = w.parameters(), _summed_axis(w)
    codes = w._replace(data=lax.optimization_barrier(w.data)).stored.values
    if zero is None or w_zero is None:
        # XLA fuses a factor into the product only if it is computed apart.
        scale, w_scale = lax.optimization_barrier((scale, as_float(w_scale)))
        return _dot(x, codes, axis) * w_scale.T * scale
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
