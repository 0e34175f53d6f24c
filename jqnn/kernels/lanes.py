"""Barriers and reshapes that make XLA vectorize a loop: a long last axis, and simple indices."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jqnn.kernels.devices import device_count
from jqnn.kernels.reductions import added
from jqnn.kernels.windows import taps_along, window_count
from jqnn.numerics.platforms import if_cpu

SLICES = 8  # how many one loop adds up: more of them evict each other from the cache
_LONGEST_ROW = 1024
_COLUMN = 32  # terms of a first stage

Term = Callable[[Callable[[Array], Array]], Array]


def materialized(x: Any) -> Any:
    """`x`, computed by a loop of its own.

    XLA would compute it inside the loop that reads it: once for each tap of a window, and one
    value at a time behind a reshape.
    """
    return jax.tree.map(lambda leaf: lax.optimization_barrier(leaf) if jnp.ndim(leaf) else leaf, x)


def is_plain(*arrays: Any) -> bool:
    """Whether the arrays lie on one device, and all their sizes are fixed and not 0."""
    sizes = (size for x in jax.tree.leaves(arrays) for size in x.shape)
    return all(isinstance(size, int) and size for size in sizes) and device_count(arrays) == 1


def fills_lanes(channels: int) -> bool:
    """Whether a loop of this length is too long to be unrolled, and leaves little over."""
    return channels >= 32 and (channels % 8 == 0 or channels >= 128)


def per_channel(function: Callable[[Any, Any], Array], x: Any, parameters: Any) -> Array:
    """An elementwise `function(x, parameters)`, where `x` is an array or a list of arrays alike.

    Few channels run several positions at a time.
    """
    shape = jax.tree.leaves(x)[0].shape
    if not is_plain(x, parameters) or fills_lanes(channels := shape[-1]):
        return function(x, parameters)
    rows = math.prod(shape[:-1])
    joined = max(n for n in range(1, _LONGEST_ROW // channels + 1) if rows % n == 0)
    if joined == 1 or any(math.prod(leaf.shape[:-1]) > 1 for leaf in jax.tree.leaves(parameters)):
        return function(x, parameters)

    def tiled(leaf: Array) -> Array:
        row = leaf.reshape(1, -1)
        return row if leaf.size == 1 else materialized(jnp.tile(row, joined))

    def in_long_rows(x: Any, parameters: Any) -> Array:
        rows = jax.tree.map(lambda each: each.reshape(-1, joined * channels), materialized(x))
        return materialized(function(rows, jax.tree.map(tiled, parameters))).reshape(shape)

    return if_cpu(in_long_rows, function, x, parameters)


def taps_in_channels(x: Array, axis: int, taps: int, stride: int, dilation: int) -> Array:
    """`taps_along`, side by side in the last axis. Each is copied in runs as long as can be."""
    x, leading, rest = materialized(x), x.shape[:axis], x.shape[axis + 1 :]
    if not is_plain(x):
        return jnp.concatenate(taps_along(x, axis, taps, stride, dilation), axis=-1)
    run, count = math.prod(rest), window_count(x.shape[axis], taps, stride, dilation)
    if stride > 1:
        views = taps_along(x.reshape(*leading, -1, run), axis, taps, stride, dilation)
    else:
        flat, starts = x.reshape(*leading, -1), (tap * dilation * run for tap in range(taps))
        views = [flat[..., start : start + count * run] for start in starts]
    return jnp.concatenate(
        [view.reshape(*leading, count, *rest) for view in materialized(views)], -1
    )


def column_sums(term: Term, depth: int, is_wide: bool = False) -> Array:
    """The sum of `depth` int32 rows along axis -2, which a CPU's own reduction walks by columns.

    `term(take)` computes some of the rows, where `take` picks them from its operands. The partial
    sums of rows that are wide would not stay in the cache.
    """
    tuned = functools.partial(_running_sums if is_wide else _sums_of_slices, term, depth)
    return if_cpu(tuned, lambda: in_two_stages(term(lambda x: x)))


def in_two_stages(terms: Array) -> Array:
    """The sum along axis -2. On a GPU, XLA would store the terms of long columns first."""
    *leading, depth, width = terms.shape
    if is_plain(terms) and depth > _COLUMN:
        count = -(-depth // _COLUMN)
        padded = jnp.pad(terms, [*[(0, 0)] * len(leading), (0, count * _COLUMN - depth), (0, 0)])
        terms = materialized(padded.reshape(*leading, count, _COLUMN, width).sum(-2, terms.dtype))
    return terms.sum(-2, terms.dtype)


def _sums_of_slices(term: Term, depth: int) -> Array:
    def part(start: int, stop: int) -> Array:
        return term(lambda x: lax.slice_in_dim(x, start, stop, axis=-2))

    length = max(depth // SLICES, 1)
    count = min(depth, SLICES)
    partial = added(part(index * length, (index + 1) * length) for index in range(count))
    if length > 1:
        rows = materialized(partial)
        partial = _sums_of_slices(lambda take: take(rows), length)[..., None, :]
    rest = (part(row, row + 1) for row in range(count * length, depth))
    return added([partial, *rest])[..., 0, :]


def _running_sums(term: Term, depth: int) -> Array:
    first = (depth - 1) % SLICES + 1

    def add_rows(index: Array, sums: Array) -> Array:
        start = first + index * SLICES
        return sums + _sums_of_slices(
            lambda pick: term(lambda x: pick(lax.dynamic_slice_in_dim(x, start, SLICES, -2))),
            SLICES,
        )

    if depth == first:
        return _sums_of_slices(term, depth)
    return lax.fori_loop(0, (depth - first) // SLICES, add_rows, _sums_of_slices(term, first))


@custom_vmap
def any_in_batch(flags: Array) -> Array:
    """`flags.any()`, over the axes of `vmap` too. So a `cond` on it still runs only one branch."""
    return flags.any()


@any_in_batch.def_vmap
def _(size: int, is_mapped: list[bool], flags: Array) -> tuple[Array, bool]:
    return any_in_batch(flags), False
