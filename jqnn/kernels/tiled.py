"""Products of many rows with coded weights: matrix products, a tile of the weight at a time.

`x` is `(rows, depth)`: float32, or int16 steps of 8-bit codes. The result is float32.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqnn.kernels.devices import device_count, stripe_count
from jqnn.kernels.matmul import in_rows
from jqnn.kernels.runs import SAFE_DEPTH, Runs, added, total
from jqnn.numerics.exact import as_float

_CPU_TILE = 2**19  # values, so that a tile stays in cache
_OTHER_TILE = 2**25
_FEWEST_ROWS = 64  # of a tile
_LONG_INPUT = 1024  # stands for a symbolic number of rows
_MOST_TERMS = 32  # so many runs are added in the loop that scales them


class _Bytes(NamedTuple):
    """Steps span 256 values, so moving each row brings them into int8."""

    codes: Array  # (runs, length, rows)
    shift: Array  # (rows,): steps less codes
    sums: Array  # (runs, rows), of the steps


def by_tiles(x: Array, w: Runs) -> Array:
    (out, count, _), rows, split = w.data.shape, x.shape[0], w.arranged(x)
    width, inputs = count * w.length, split.reshape(rows, count, w.length)
    stripes = stripe_count(out, device_count(x, w))
    if x.dtype == jnp.float32:
        given: Any = in_rows(inputs.reshape(rows, width))
        run = functools.partial(_looped, _of_floats, 1, stripes)
    elif count == 1 and w.data.dtype == jnp.int8:
        return _of_integers(_as_bytes(inputs), w).T  # nothing has to be decoded
    else:
        given, run = _as_bytes(inputs), functools.partial(_looped, _of_integers, 0, stripes)
        # Each run of a tile has its own sums, which take memory too.
        width = max(width, count * (rows if isinstance(rows, int) else _LONG_INPUT) // 2)
    if out <= _CPU_TILE // width:
        return run(out, given, w)
    return lax.platform_dependent(
        given,
        w,
        cpu=functools.partial(run, _CPU_TILE // width),
        default=functools.partial(run, _OTHER_TILE // width),
    )


def _looped(product: Callable, axis: int, stripes: int, most: int, x: Any, w: Runs) -> Array:
    """`product` of tiles of about `most` rows. Its result has the weight's rows along `axis`.

    A tile takes equally from each stripe, so that no device needs another's weights.
    """
    length = len(w.data) // stripes
    steps = -(-length // max(most, _FEWEST_ROWS))
    if steps == 1:
        return jnp.moveaxis(product(x, w), axis, 1)
    size = -(-length // (steps * 16)) * 16
    striped = jax.tree.map(lambda leaf: leaf.reshape(stripes, length, *leaf.shape[1:]), w)
    rows = x.shape[0] if axis else x.shift.shape[0]

    def shape(*sizes: int) -> tuple[int, ...]:
        return (rows, *sizes) if axis else (*sizes, rows)

    def step(index: Array, y: Array) -> Array:
        start = jnp.minimum(index * size, length - size)  # the last tile overlaps the one before

        def tile(leaf: Array) -> Array:
            part = lax.dynamic_slice_in_dim(leaf, start, size, 1, allow_negative_indices=False)
            return part.reshape(stripes * size, *leaf.shape[2:])

        part = product(x, jax.tree.map(tile, striped)).reshape(shape(stripes, size))
        return lax.dynamic_update_slice_in_dim(y, part, start, axis + 1)

    y = lax.fori_loop(0, -(-length // size), step, jnp.zeros(shape(stripes, length), jnp.float32))
    return jnp.moveaxis(y.reshape(shape(len(w.data))), axis, 1)


def _of_floats(x: Array, w: Runs) -> Array:
    steps = w.levels()
    if w.zero is not None:
        steps -= w.zero[..., None, None].astype(steps.dtype)
    reals = lax.optimization_barrier(as_float(steps) * as_float(w.scale)[..., None, None])
    return jnp.inner(x, in_rows(reals.reshape(len(reals), -1)))


def _as_bytes(steps: Array) -> _Bytes:
    low, high = steps.min((1, 2), initial=0), steps.max((1, 2), initial=0)
    shift = jnp.maximum(high - 127, 0) + jnp.minimum(low + 128, 0)
    codes = lax.optimization_barrier((steps - shift[:, None, None]).astype(jnp.int8))
    (sums,) = total([steps.astype(jnp.int32)])
    return _Bytes(in_rows(codes.transpose(1, 2, 0)), shift.astype(jnp.int32), in_rows(sums.T))


def _of_integers(x: _Bytes, w: Runs) -> Array:
    """The result is `(out, rows)`: with the weight on the left, XLA does not transpose it."""
    assert w.zero is not None
    out, count, _ = w.data.shape
    if w.places > 1:
        steps, zero = w.levels() - w.zero[..., None, None].astype(jnp.int16), None
    elif w.data.dtype == jnp.int8:
        steps, zero = w.data, w.zero.astype(jnp.int32)
    else:
        steps, zero = w.levels() - 128, w.zero.astype(jnp.int32) - 128
    codes = lax.optimization_barrier(steps.astype(jnp.int8).swapaxes(0, 1))
    weights = in_rows(codes.reshape(count, out, w.length))
    sums = jnp.matmul(weights, x.codes, preferred_element_type=jnp.int32)
    # Inputs are mostly symmetric, which shows only when this runs.
    w_sums = lax.cond(
        jnp.any(x.shift != 0),
        lambda: total([weights.astype(jnp.int32)])[0],
        lambda: jnp.zeros((count, out), jnp.int32),
    )
    sums += w_sums[..., None] * x.shift[None, None]
    if zero is not None:
        sums -= zero.T[..., None] * x.sums[:, None]
    if w.scale.shape[1] == 1 and count * w.length <= SAFE_DEPTH:
        return as_float(sums.sum(0, dtype=jnp.int32)) * as_float(w.scale)
    parts = as_float(sums) * as_float(w.scale).T[..., None]
    if count > _MOST_TERMS or device_count(parts) > 1:
        return parts.sum(0)
    return added(parts[run] for run in range(count))
