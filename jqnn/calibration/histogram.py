"""A histogram with one bin for each bfloat16 value.

Its bins cover every float32 and never move, so it needs no first pass for the range, and the
counts do not depend on the order or the batching of the data. A bin is at most 1/128 as wide as
its distance from 0.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.numerics.exact import bits_of

BINS = 2**16
_HALF, _PER_OCTAVE = BINS // 2, 128
_MOST_AT_ONCE = 2**30  # counted in int32


def counts(x: Array) -> Array:
    """How many of the float32 values `x` fall in each bin, from the lowest bin to the highest."""
    top = bits_of(x.ravel()) >> 16
    index = jnp.where(top < 0, top ^ (_HALF - 1), top) + _HALF
    total = jnp.zeros(BINS, jnp.float32)
    for start in range(0, x.size, _MOST_AT_ONCE):
        part = jnp.zeros(BINS, jnp.int32).at[index[start : start + _MOST_AT_ONCE]]
        total += part.add(1, mode="promise_in_bounds").astype(jnp.float32)
    return total


def edges() -> Array:
    """The `BINS + 1` bounds of the bins."""
    largest = np.finfo(np.float32).max.view(np.uint32)
    positive = np.minimum(np.arange(_HALF + 1, dtype=np.uint32) << 16, largest).view(np.float32)
    return jnp.asarray(np.concatenate([-positive[:0:-1], positive]))


def quantile(counts: Array, share: Array) -> Array:
    """The value below which `share` of the data lies, taking each bin as evenly filled."""
    below, bounds = jnp.cumsum(counts), edges()
    rank = share * below[-1]
    index = jnp.argmax((below >= rank) & (counts > 0))
    within = jnp.clip(1 - (below[index] - rank) / counts[index], 0, 1)
    return bounds[index] + within * (bounds[index + 1] - bounds[index])


def outer_bins(counts: Array, reach: Array, octaves: int) -> tuple[Array, Array, Array]:
    """The count, start and end of each bin within `octaves` of `reach`, on both sides of 0."""
    steps = (bits_of(reach) >> 16) - jnp.arange(octaves * _PER_OCTAVE, dtype=jnp.int32)
    index = jnp.concatenate([_HALF - 1 - steps, _HALF + steps])
    exists, bounds = jnp.tile(steps >= 0, 2), edges()
    return jnp.where(exists, counts[index], 0), bounds[index], bounds[index + 1]
