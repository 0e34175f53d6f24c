"""Products of many rows with coded weights: matrix products, a tile of the weight at a time.

`x` is `(rows, depth)`: float32, or int16 steps of 8-bit codes. The result is float32.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqnn.kernels.decoding import after
from jqnn.kernels.devices import device_count, stripe_count
from jqnn.kernels.matmul import BATCHED, in_rows, int8_dot
from jqnn.kernels.runs import SAFE_DEPTH, Runs, added, total
from jqnn.numerics.exact import as_float

_CPU_TILE = 2**19  # values, so that a tile stays in cache
_OTHER_TILE = 2**25
_FEWEST_ROWS = 64  # of a tile
_SUMMED_ROWS = 256  # of a tile whose product is added to the others
_LONG_INPUT = 1024  # stands for a symbolic number of rows
_MOST_TERMS = 32  # so many runs are added in the loop that scales them


class _Bytes(NamedTuple):
    """Steps span 256 values, so moving each row brings them into int8."""

    codes: Array  # (runs, length, rows), or (1, rows, length)
    shift: Array  # (rows,): steps less codes
    sums: Array  # (runs, rows), of the steps


def by_tiles(x: Array, w: Runs) -> Array:
    """`x @ w.reals().T`. Each tile gives some columns of the result."""
    rows, width, count = x.shape[0], w.width, w.width // w.length
    inputs = w.arranged(x).reshape(rows, count, w.length)
    given: Any
    if x.dtype == jnp.float32:
        given, product = in_rows(inputs.reshape(rows, width)), _of_floats
    elif count == 1 and w.data.dtype == jnp.int8:
        return _of_integers(_as_bytes(inputs), w)  # nothing has to be decoded
    else:
        given, product = _as_bytes(inputs), _of_integers  # type: ignore[assignment]
        # Each run of a tile has its own sums, which take memory too.
        width = max(width, count * (rows if isinstance(rows, int) else _LONG_INPUT) // 2)
    return _tiled(functools.partial(_joined, product, rows), given, w, width, _FEWEST_ROWS)


def by_sums(x: Array, w: Runs) -> Array:
    """`x @ w.reals()` for floats. Each tile adds to the whole result, which keeps its padding."""
    rows = x.shape[0]
    # A tile that is thinner than the result would cost more in adding than it saves in memory.
    least = max(min(rows, _SUMMED_ROWS), _FEWEST_ROWS) if isinstance(rows, int) else _SUMMED_ROWS
    padded = jnp.pad(x, ((0, 0), (0, len(w.data) * w.height - x.shape[1])))
    return w.restored(_tiled(_summed, padded, w, w.width, least))


class _Tiling(NamedTuple):
    """Each tile takes `size` entries from every stripe, so no device needs another's weights."""

    stripes: int
    length: int  # of a stripe
    size: int

    def start(self, index: Array) -> Array:
        """The last tile overlaps the one before."""
        return jnp.minimum(index * self.size, self.length - self.size)

    def tile(self, w: Runs, index: Array) -> Runs:
        def part(leaf: Array) -> Array:
            striped = leaf.reshape(self.stripes, self.length, *leaf.shape[1:])
            taken = lax.dynamic_slice_in_dim(striped, self.start(index), self.size, 1)
            return taken.reshape(self.stripes * self.size, *leaf.shape[1:])

        return jax.tree.map(part, w)

    def loop(self, step: Callable, shape: tuple[int, ...], *operands: Any) -> Array:
        # Under `shard_map`, the zeros must vary across devices as a product does.
        corners = (x[(0,) * x.ndim].astype(jnp.float32) for x in jax.tree.leaves(operands))
        empty = jnp.broadcast_to(jnp.zeros_like(added(corners)), shape)
        return lax.fori_loop(0, -(-self.length // self.size), step, empty)


def _tiled(run: Callable, x: Any, w: Runs, width: int, least: int) -> Array:
    """`run(tiling, x, w)`, with tiles of at least `least` rows, or with None for a single one."""
    stripes = stripe_count(len(w.data), device_count(x, w))
    length, unit = len(w.data) // stripes, -(-16 // w.height)

    def tiling(values: int) -> _Tiling | None:
        steps = -(-length // max(max(values // width, least) // w.height, 1))
        size = -(-length // (steps * unit)) * unit
        return _Tiling(stripes, length, size) if size < length else None

    if tiling(_CPU_TILE) is None:
        return run(None, x, w)
    cpu, other = (functools.partial(run, tiling(size)) for size in (_CPU_TILE, _OTHER_TILE))
    return lax.platform_dependent(x, w, cpu=cpu, default=other)


def _joined(product: Callable, rows: int, tiling: _Tiling | None, x: Any, w: Runs) -> Array:
    if tiling is None:
        return product(x, _after(x, w))
    stripes, length, size = tiling

    def step(index: Array, y: Array) -> Array:
        part = product(x, tiling.tile(w, index)).reshape(rows, stripes, size * w.height)
        return lax.dynamic_update_slice_in_dim(y, part, tiling.start(index) * w.height, 2)

    y = tiling.loop(step, (rows, stripes, length * w.height), x, w)
    return y.reshape(rows, stripes * length * w.height)


def _summed(tiling: _Tiling | None, x: Array, w: Runs) -> Array:
    if tiling is None:
        return in_rows(x) @ in_rows(_after(x, w).reals())
    rows, (stripes, length, size) = x.shape[0], tiling
    striped = x.reshape(rows, stripes, length, w.height)

    def step(index: Array, y: Array) -> Array:
        start = tiling.start(index)
        part = lax.dynamic_slice_in_dim(striped, start, size, 2)
        is_new = start + lax.broadcasted_iota(start.dtype, part.shape, 2) >= index * size
        part = jnp.where(is_new, part, 0).reshape(rows, stripes * size * w.height)
        return y + in_rows(part) @ in_rows(tiling.tile(w, index).reals())

    return tiling.loop(step, (rows, w.width), x, w)


def _after(x: Any, w: Runs) -> Runs:
    return w if isinstance(x, _Bytes) else dataclasses.replace(w, data=after(x, w.data))


def _of_floats(x: Array, w: Runs) -> Array:
    return jnp.inner(x, in_rows(w.reals()))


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
