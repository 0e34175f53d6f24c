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
from jqnn.kernels.matmul import BATCHED, in_rows, int8_dot
from jqnn.kernels.runs import SAFE_DEPTH, Runs, added, total
from jqnn.numerics.exact import as_float

_CPU_TILE = 2**19  # values, so that a tile stays in cache
_OTHER_TILE = 2**25
_FEWEST_ROWS = 64  # of a tile
_LONG_INPUT = 1024  # stands for a symbolic number of rows
_MOST_TERMS = 32  # so many runs are added in the loop that scales them


class _Bytes(NamedTuple):
    """Steps span 256 values, so moving each row brings them into int8."""

    codes: Array  # (runs, length, rows), or (1, rows, length)
    shift: Array  # (rows,): steps less codes
    sums: Array  # (runs, rows), of the steps


def by_tiles(x: Array, w: Runs) -> Array:
    (out, count, _), rows = w.data.shape, x.shape[0]
    width, inputs = count * w.length, w.arranged(x).reshape(rows, count, w.length)
    given: Any
    if x.dtype == jnp.float32:
        given, product = in_rows(inputs.reshape(rows, width)), _of_floats
    elif count == 1 and w.data.dtype == jnp.int8:
        return _of_integers(_as_bytes(inputs), w)  # nothing has to be decoded
    else:
        given, product = _as_bytes(inputs), _of_integers  # type: ignore[assignment]
        # Each run of a tile has its own sums, which take memory too.
        width = max(width, count * (rows if isinstance(rows, int) else _LONG_INPUT) // 2)
    if out <= _CPU_TILE // width:
        return product(given, w)
    run = functools.partial(_looped, product, rows, stripe_count(out, device_count(x, w)))
    return lax.platform_dependent(
        given,
        w,
        cpu=functools.partial(run, _CPU_TILE // width),
        default=functools.partial(run, _OTHER_TILE // width),
    )


def _looped(product: Callable, rows: int, stripes: int, most: int, x: Any, w: Runs) -> Array:
    """`product` with tiles that take about `most` of the weight's rows from each stripe.

    So no device needs another's weights.
    """
    out = len(w.data)
    length = out // stripes
    steps = -(-length // max(most, _FEWEST_ROWS))
    if steps == 1:
        return product(x, w)
    size = -(-length // (steps * 16)) * 16
    striped = jax.tree.map(lambda leaf: leaf.reshape(stripes, length, *leaf.shape[1:]), w)

    def part(start: Any) -> Array:
        def tile(leaf: Array) -> Array:
            taken = lax.dynamic_slice_in_dim(leaf, start, size, 1)
            return taken.reshape(stripes * size, *leaf.shape[2:])

        return product(x, jax.tree.map(tile, striped)).reshape(rows, stripes, size)

    def step(index: Array, y: Array) -> Array:
        start = jnp.minimum(index * size, length - size)  # the last tile overlaps the one before
        return lax.dynamic_update_slice_in_dim(y, part(start), start, 2)

    # Under `shard_map`, the zeros must vary across devices as a product does.
    corners = (leaf[(0,) * leaf.ndim].astype(jnp.float32) for leaf in jax.tree.leaves((x, w)))
    empty = jnp.broadcast_to(jnp.zeros_like(added(corners)), (rows, stripes, length))
    return lax.fori_loop(0, -(-length // size), step, empty).reshape(rows, out)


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
    order = (1, 0, 2) if steps.shape[1] == 1 else (1, 2, 0)
    return _Bytes(in_rows(codes.transpose(order)), shift.astype(jnp.int32), in_rows(sums.T))


def _of_integers(x: _Bytes, w: Runs) -> Array:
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
    # Inputs are mostly symmetric, which shows only when this runs.
    w_sums = lax.cond(
        jnp.any(x.shift != 0),
        lambda: total([weights.astype(jnp.int32)])[0],
        lambda: jnp.zeros_like(weights[..., 0], jnp.int32),
    )
    # XLA transposes the right operand of a batched product, so there the weight goes on the left.
    rows, columns = (1, 2) if count == 1 else (2, 1)
    if count == 1:
        sums = int8_dot(x.codes[0], weights[0], (((1,), (1,)), ((), ())))[None]
    else:
        sums = int8_dot(weights, x.codes, BATCHED)
    sums += jnp.expand_dims(w_sums, rows) * jnp.expand_dims(x.shift, (0, columns))
    if zero is not None:
        sums -= jnp.expand_dims(zero.T, rows) * jnp.expand_dims(x.sums, columns)
    y = _scaled(sums, jnp.expand_dims(as_float(w.scale).T, rows), count * w.length)
    return y if count == 1 else in_rows(lax.optimization_barrier(y).T)


def _scaled(sums: Array, scale: Array, depth: int) -> Array:
    """The sum of the runs along the first axis, in real values."""
    if len(scale) == 1 and depth <= SAFE_DEPTH:
        return as_float(sums.sum(0, dtype=jnp.int32)) * scale[0]
    parts = as_float(sums) * scale
    if len(parts) > _MOST_TERMS or device_count(parts) > 1:
        return parts.sum(0)
    return added(parts[run] for run in range(len(parts)))
