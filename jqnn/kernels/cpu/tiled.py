"""Products of many rows with quantized weights, which decode one tile of the weight at a time.

`x` is `(rows, depth)`: float32, int16 steps of 8-bit codes, or, for a weight with one scale in each
row, the bfloat16 levels of small floats. The result is float32.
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
from jqnn.kernels.lanes import materialized
from jqnn.kernels.matmul import in_rows, int8_dot
from jqnn.kernels.reductions import SAFE_DEPTH, added, centring_shift, total
from jqnn.kernels.runs import Runs
from jqnn.numerics.exact import as_float

_TILE = 2**19  # values, so that a tile stays in cache
_FEWEST_ROWS = 64  # a tile has a multiple of these, as XLA's widest kernel has
_SUMMED_ROWS = 256  # of a tile whose product is added to the others
_LONG_INPUT = 1024  # stands for a symbolic number of rows
_MOST_TERMS = 32  # so many runs are added in the loop that scales them


class _Bytes(NamedTuple):
    """Steps span 256 values, so moving each row brings them into int8."""

    codes: Array  # (runs, rows, length). On one device a row of ones follows.
    shift: Array  # (1, rows, 1): steps less codes
    sums: Array  # (runs, rows, 1), of the steps


def by_tiles(x: Array, w: Runs) -> Array:
    """`x @ w.reals().T`. Each tile gives some columns of the result."""
    rows, width, count = x.shape[0], w.width, w.width // w.length
    if x.dtype != jnp.int16:
        given = in_rows(w.arranged(x).reshape(rows, width))
        return _tiled(functools.partial(_joined, _of_floats, rows), given, w, _FEWEST_ROWS)
    if count == 1 and w.data.dtype == jnp.int8:
        return _of_integers(_as_bytes(x, w), w)  # nothing has to be decoded
    sums = count * (rows if isinstance(rows, int) else _LONG_INPUT)
    run = functools.partial(_joined, _of_integers, rows)
    return _tiled(run, _as_bytes(x, w), w, _FEWEST_ROWS, sums)


def by_sums(x: Array, w: Runs) -> Array:
    """`x @ w.reals()` for floats. Each tile adds to the whole result, which keeps its padding."""
    rows = x.shape[0]
    # A tile that is thinner than the result would cost more in adding than it saves in memory.
    least = max(min(rows, _SUMMED_ROWS), _FEWEST_ROWS) if isinstance(rows, int) else _SUMMED_ROWS
    padded = jnp.pad(x, ((0, 0), (0, len(w.data) * w.height - x.shape[1])))
    return w.restored(_tiled(_summed, padded, w, least))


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

    def loop(self, step: Callable, shape: tuple[int, ...], x: Any, w: Runs) -> Array:
        # Under `shard_map`, the zeros must vary across devices as a product does.
        corners = [leaf[(0,) * leaf.ndim].astype(jnp.float32) for leaf in jax.tree.leaves((x, w))]
        zero = jnp.zeros_like(added(corners))
        # Unless they seem to depend on the input, XLA makes every layer's zeros at the start.
        never = after(jax.tree.leaves(x)[0], jnp.int32(0)) if device_count(x, w) == 1 else 0
        empty = jnp.broadcast_to(zero + as_float(never), shape)
        return lax.fori_loop(0, -(-self.length // self.size), step, empty)


def _tiled(run: Callable, x: Any, w: Runs, least: int, sums: int = 0) -> Array:
    """`run(tiling, x, w)`, with tiles of at least `least` rows, or with None for a single one.

    Each row of a tile has so many int32 `sums`, which take memory too.
    """
    stripes = stripe_count(len(w.data), device_count(x, w))
    length, unit = len(w.data) // stripes, -(-_FEWEST_ROWS // w.height)
    steps = -(-length // max(max(_TILE // max(w.width, 3 * sums), least) // w.height, 1))
    sizes = [-(-length // (more * unit)) * unit for more in range(steps, 2 * steps)]
    size = min(sizes, key=lambda size: -length % size // unit)  # the last tile repeats least
    return run(_Tiling(stripes, length, size) if size < length else None, x, w)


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
    if x.dtype == jnp.float32:
        return jnp.inner(x, in_rows(w.reals()))
    levels = in_rows(materialized(w.levels().astype(x.dtype)).reshape(-1, w.width))
    return jnp.inner(x, levels, preferred_element_type=jnp.float32) * as_float(w.scale).T


def _as_bytes(x: Array, w: Runs) -> _Bytes:
    rows, count = x.shape[0], w.width // w.length
    steps = jnp.pad(x, ((0, 0), (0, w.width - x.shape[1])))
    shift = centring_shift(steps, 128)
    codes = (steps - shift).astype(jnp.int8)
    if device_count(steps, w) == 1:  # that row gives the weight's own sums in the same product
        codes = jnp.pad(codes, ((0, 1), (0, 0)), constant_values=1)
    codes = _by_run(materialized(codes).reshape(codes.shape[0], count, w.length))
    (sums,) = total([steps.reshape(rows, count, w.length).astype(jnp.int32)])
    return _Bytes(in_rows(codes), shift.astype(jnp.int32)[None], in_rows(sums.T)[..., None])


def _by_run(codes: Array) -> Array:
    """`(rows, runs, length)` with the runs first."""
    rows, count, length = codes.shape
    return codes.reshape(1, rows, length) if count == 1 else materialized(codes.swapaxes(0, 1))


def _for_columns(leaf: Array) -> Array:
    """Parameters `(out, runs)` as `(runs, 1, out)`."""
    return (leaf.T if leaf.shape[1] == 1 else in_rows(leaf.T))[:, None]


def _of_integers(x: _Bytes, w: Runs) -> Array:
    assert w.zero is not None
    (out, count, _), rows = w.data.shape, x.shift.shape[1]
    data = w.data
    zero: Any = _for_columns(w.zero).astype(jnp.int32)
    if w.places > 1:  # so few bits leave room to take off the zero point
        data, zero = w.bytes() - w.zero.astype(jnp.int8)[..., None], None
    elif data.dtype != jnp.int8:
        data, zero = (data.astype(jnp.int16) - 128).astype(jnp.int8), zero - 128
    data = _by_run(data)
    weights = in_rows(data)
    if count == 1:
        left, right = x.codes.reshape(x.codes.shape[1:]), weights.reshape(out, w.length)
        sums = int8_dot(left, right, (((1,), (1,)), ((), ())))[None]
    else:
        sums = int8_dot(x.codes, weights, (((2,), (2,)), ((0,), (0,))))
    if sums.shape[1] == rows:
        w_sums = total([weights.astype(jnp.int32)])[0][:, None]
    else:
        sums, w_sums = lax.split(sums, (rows, 1), 1)
    scale = as_float(_for_columns(w.scale))

    def exact(runs: Any) -> Array:
        own = sums[runs] + w_sums[runs] * x.shift
        return (
            own if zero is None else own - jnp.broadcast_to(zero, w_sums.shape)[runs] * x.sums[runs]
        )

    if len(scale) == 1 and count * w.length <= SAFE_DEPTH:
        return as_float(exact(slice(None)).sum(0, dtype=jnp.int32)) * scale[0]
    if count > _MOST_TERMS or device_count(sums) > 1:
        return (as_float(exact(slice(None))) * scale).sum(0)
    # Each term starts from the raw sums, or XLA writes all the corrected ones to memory first.
    runs = (slice(run, run + 1) for run in range(count))
    scale = jnp.broadcast_to(scale, w_sums.shape)
    return added(as_float(exact(run)) * scale[run] for run in runs)[0]
