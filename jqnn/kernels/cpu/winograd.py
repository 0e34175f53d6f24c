"""Winograd's F(2×2, 3×3) on codes, in float32: 16 products where a convolution takes 36.

It pays on a CPU whose float products are nearly as quick as its int8 ones. The transforms are
scaled to integers, so the sums are exact for as long as float32 holds every integer.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jqnn.kernels.conv_forms import Sliding, output_shape
from jqnn.kernels.lanes import is_plain, materialized
from jqnn.kernels.reductions import added
from jqnn.numerics.exact import as_float

_DEPTH = 128  # of one product. Trained weights would pass the bound in a longer one.
_LARGEST_INPUT = 4 * 128  # after its transform
_MOST_WEIGHTS = 600_000  # each takes seven bytes after its transform
_FEWEST_CHANNELS, _FEWEST_POSITIONS = 32, 144

Mix = Callable[[Sequence[Array]], list[Array]]


def suits(x: Array, w: Array, sliding: Sliding) -> bool:
    if w.shape[:-2] != (3, 3) or sliding != Sliding((1, 1), (1, 1), 1) or not is_plain(x, w):
        return False
    _, height, width, _ = output_shape(x, w, sliding)
    is_large = min(w.shape[2:]) >= _FEWEST_CHANNELS and height * width >= _FEWEST_POSITIONS
    return is_large and w.size <= _MOST_WEIGHTS


def conv(x: Array, w: Array, otherwise: Callable[[], Array]) -> Array:
    """For a padded `x`. Weights whose sums could pass 2²⁴ take the other form."""
    starts = range(0, w.shape[2], _DEPTH)
    weights = [_of_weights(w[:, :, start : start + _DEPTH]) for start in starts]
    sizes = materialized(jnp.stack([abs(own).sum(1).max(1) for own in weights]))

    def by_tiles() -> Array:
        batch, height, width = x.shape[0], x.shape[1] - 2, x.shape[2] - 2
        rows, columns = -(-height // 2), -(-width // 2)
        even = materialized(jnp.pad(x, ((0, 0), (0, height % 2), (0, width % 2), (0, 0))))
        parts = (_of_inputs(even[..., start : start + _DEPTH]) for start in starts)
        pairs = zip(parts, weights, strict=True)
        products = (jnp.matmul(a, as_float(b), precision="highest") for a, b in pairs)
        sums = added(own.astype(jnp.int32) for own in products)
        tiles = materialized(_mixed(_results, sums.reshape(4, 4, batch, rows, 1, columns, -1), 3))
        y = materialized(_mixed(_results, tiles[..., None, :], 4) >> 2)
        return y.reshape(batch, 2 * rows, 2 * columns, -1)[:, :height, :width]

    return lax.cond(sizes.max() <= 2**24 // _LARGEST_INPUT, by_tiles, otherwise)


def _of_weights(w: Array) -> Array:
    """`(16, in, out)`. The halves of the usual transform are left to the results."""
    for _ in range(2):
        a, b, c = w.astype(jnp.int32)
        w = jnp.stack([a, a + b + c, a - b + c, c], 1)
    return w.reshape(16, *w.shape[2:])


def _of_inputs(x: Array) -> Array:
    """`(16, tiles, in)`, for tiles of 4×4 that lie two apart."""

    def taps(x: Array, axis: int) -> list[Array]:
        return [lax.slice_in_dim(x, tap, x.shape[axis] - 3 + tap, 2, axis) for tap in range(4)]

    rows = materialized(_mixed(_inputs, taps(x.astype(jnp.int16)[None], 2), 0))
    tiles = materialized(as_float(_mixed(_inputs, taps(rows[:, None], 4), 1)))
    return tiles.reshape(16, -1, x.shape[-1])


def _inputs(d: Sequence[Array]) -> list[Array]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _results(m: Sequence[Array]) -> list[Array]:
    """Twice the true ones."""
    return [2 * m[0] + m[1] + m[2], m[1] - m[2] - 2 * m[3]]


def _mixed(mix: Mix, parts: Sequence[Array] | Array, axis: int) -> Array:
    """`mix(parts)`, side by side along an axis of size 1. Selects make one loop, unlike a stack."""
    first, *others = mix(list(parts))
    shape = tuple(len(others) + 1 if own == axis else 1 for own in range(first.ndim))
    place = lax.broadcasted_iota(jnp.int32, shape, axis)
    for index, other in enumerate(others, 1):
        first = jnp.where(place == index, other, first)
    return first
