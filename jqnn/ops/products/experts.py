"""Running a layer with other weights for different rows, as a mixture of experts does."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqnn.core.qtensor import member, stacked_leaves
from jqnn.numerics.platforms import if_accelerator

_MOST_ROWS = 256  # of a tile
_USUAL_ROWS = 64  # of a tile, if the number of rows is symbolic

# The backward pass picks an expert's weight again, and so keeps no copy of it.
_recomputed = functools.partial(jax.checkpoint, prevent_cse=False)


def by_expert(
    layer: Callable[..., Array], x: Array, parameters: tuple[Any, ...], route: Array | None
) -> Array:
    """`layer(rows, *own)` for each row of `x`, where `own` are the parameters of the row's expert.

    Args:
        parameters: Tensors whose first axis has the experts.
        route: The expert of each row, or one for all. It is clamped, as JAX's indices are. Without
            it, the first axis of `x` has the experts.
    """
    if route is None:
        return jax.vmap(layer)(x, *stacked_leaves(parameters))
    route = jnp.clip(route.astype(jnp.int32), 0, len(parameters[0]) - 1)
    if not route.ndim:
        return _recomputed(lambda: layer(x, *member(parameters, route)))()
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    y = _in_tiles(layer, rows, parameters, route.ravel())
    return y.reshape(*x.shape[:-1], y.shape[-1])


def _in_tiles(layer: Callable[..., Array], x: Array, parameters: Any, route: Array) -> Array:
    """Rows are grouped into tiles that each have one expert, so an idle expert costs nothing."""
    (count, depth), experts = x.shape, len(parameters[0])
    size, tiles = _USUAL_ROWS, count // _USUAL_ROWS + experts
    if isinstance(count, int):
        size = min(2 ** max((count // experts).bit_length() - 1, 0), _MOST_ROWS)
        tiles = min(count // size + experts, count)
    is_own = (route[:, None] == jnp.arange(experts, dtype=jnp.int32)[None]).astype(jnp.int32)
    needed = -(-is_own.sum(0, dtype=jnp.int32) // size)
    ends = lax.cumsum(needed)
    places = (is_own * (lax.cumsum(is_own) - 1 + size * (ends - needed)[None])).sum(1, jnp.int32)
    owners = (jnp.arange(tiles, dtype=jnp.int32)[:, None] >= ends[None]).sum(1, jnp.int32)
    grouped = jnp.zeros((tiles * size, depth), x.dtype).at[places].set(x)

    def run(owner: Array, rows: Array) -> Array:
        return layer(rows, *member(parameters, owner))

    like = jax.eval_shape(run, jnp.int32(0), jax.ShapeDtypeStruct((size, depth), x.dtype))

    def run_if_used(owner: Array, rows: Array) -> Array:
        return lax.cond(
            owner < experts, run, lambda *_: jnp.zeros(like.shape, like.dtype), owner, rows
        )

    def in_turn(step: Callable[[Array, Array], Array], owners: Array) -> Array:
        given = owners, grouped.reshape(tiles, size, depth)
        return lax.map(_recomputed(lambda tile: step(*tile)), given)

    # An accelerator would have to wait for its host at each branch, so it runs idle tiles too.
    y = if_accelerator(
        lambda: in_turn(run, jnp.minimum(owners, experts - 1)), lambda: in_turn(run_if_used, owners)
    )
    return y.reshape(tiles * size, like.shape[1])[places]
