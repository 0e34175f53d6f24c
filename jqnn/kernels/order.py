"""The largest or smallest values, and their positions along the last axis.

Ties go to the lowest index. NaN counts as the largest value.
"""

import jax.numpy as jnp
from jax import Array, lax

from jqnn.kernels.windows import is_at_most


def plain_order(x: Array, k: int | None, largest: bool) -> Array:
    """The first `k` int32 positions, or all of them for None."""
    order = jnp.argsort(x, stable=True, descending=largest).astype(jnp.int32)
    return order if k is None else lax.slice_in_dim(order, 0, k, axis=-1)


def order(x: Array, k: int | None, largest: bool) -> Array:
    if 0 in x.shape:
        return plain_order(x, k, largest)
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    if k is not None:
        return lax.top_k(_float_keys(x, largest) if is_float else _integer_keys(x, largest), k)[1]
    index_bits = 31 - 8 * x.dtype.itemsize
    if is_float or index_bits < 0 or not is_at_most(x.shape[-1], 1 << index_bits):
        return plain_order(x, None, largest)
    # Sorting one array that holds both code and index takes half the time of sorting a pair.
    codes, indices = x.astype(jnp.int32), lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1)
    keys = (~codes if largest else codes) << index_bits | indices
    return lax.sort(keys, is_stable=False) & (1 << index_bits) - 1


def _integer_keys(x: Array, largest: bool) -> Array:
    """Only float32 has a fast top-k. Unlike negation, `~` cannot overflow."""
    keys = x if largest else ~x
    return keys.astype(jnp.float32) if x.dtype.itemsize <= 2 else keys


def _float_keys(x: Array, largest: bool) -> Array:
    """XLA's top-k orders by bits, in which the two zeros differ and a NaN has a sign."""
    wide = x.astype(jnp.float32) if x.dtype.itemsize < 4 else x
    keys = jnp.where(wide == 0, 0, wide if largest else -wide)
    return jnp.where(jnp.isnan(wide), jnp.nan if largest else -jnp.nan, keys)
