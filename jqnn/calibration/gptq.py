"""Error-compensating weight rounding.

Rounding to nearest keeps the weights near their values. This keeps the layer's outputs near those
of the float model instead, on the inputs x̃ that the quantized layers before it really give:

1. Where the float model's inputs x are known too, ridge regression moves the weights to undo what
   it can of the error already in x̃.
2. Weights are rounded one input at a time, and those still to come make up for each error
   (GPTQ; Frantar et al., 2023). Ranges are fixed before, so blocks need not follow that order.

Weights are held as `(groups, blocks, depth, features)`. A layer too deep for one covariance
matrix is cut into blocks, which do not make up for each other.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqnn.calibration import patches
from jqnn.calibration.weights import Levels
from jqnn.core.qparams import QParams

MOST_DEPTH = 8192
_PANEL = 64  # rows rounded one by one, between matrix products
_ROWS_PER_DEPTH, _LEAST_ROWS = 16, 2**16
_DAMPING = 0.01  # of the mean variance
# Of each input's own variance, for each unit of depth / rows. Most of the error in x̃ is noise that
# no regression predicts, so that step needs far more.
_SHRINKAGE, _RIDGE = 0.25, 16.0


class Factors(NamedTuple):
    """What rounding needs of a covariance. `shares` and `costs` follow `order`."""

    order: Array  # in which the inputs' weights are rounded
    shares: Array  # of each earlier error that a weight makes up for
    costs: Array  # the deviation of an output, for each unit by which a weight misses its aim


def matmul(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, precision="highest")


def blocking(depth: int) -> tuple[int, int]:
    """How many blocks the depth is cut into, and their size."""
    blocks, panel = -(-depth // MOST_DEPTH), min(depth, _PANEL)
    return blocks, -(-depth // (blocks * panel)) * panel


def enough_rows(size: int) -> int:
    """More rows than this hardly change the covariance of a block."""
    return max(_ROWS_PER_DEPTH * size, _LEAST_ROWS)


def blocked(weight: Array, groups: int) -> Array:
    depth = math.prod(weight.shape[:-1])
    blocks, size = blocking(depth)
    padded = jnp.pad(weight.reshape(depth, -1), ((0, blocks * size - depth), (0, 0)))
    return padded.reshape(blocks, size, groups, -1).transpose(2, 0, 1, 3)


def unblocked(blocked: Array, shape: tuple[int, ...]) -> Array:
    rows = blocked.transpose(1, 2, 0, 3).reshape(-1, shape[-1])
    return rows[: math.prod(shape[:-1])].reshape(shape)


def blocked_rows(rows: Array, groups: int, blocks: int, size: int) -> Array:
    """`(positions, taps, channels)` as `(groups, blocks, positions, depth)`."""
    flat = patches.by_group(rows, groups)
    flat = jnp.pad(flat, ((0, 0), (0, 0), (0, blocks * size - flat.shape[-1])))
    return flat.reshape(groups, -1, blocks, size).swapaxes(1, 2)


def regressed(covariance: Array, cross: Array, rows: Array) -> Array:
    """What to add to the weights, given the covariance of the inputs with each output's error."""
    factor = jnp.linalg.cholesky(damped(covariance, rows, _RIDGE))
    return jax.scipy.linalg.cho_solve((factor, True), cross)


def damped(covariance: Array, rows: Array, shrinkage: float = _SHRINKAGE) -> Array:
    """A covariance of so many `rows`, made safe to invert."""
    variance = jnp.maximum(jnp.diagonal(covariance, 0, 2, 3), 0)
    typical, size = variance.mean(-1, keepdims=True), covariance.shape[2]
    # With few rows for each input, most of what they seem to have in common is chance.
    doubt = size / rows
    extra = shrinkage * doubt * variance + jnp.where(typical > 0, _DAMPING * typical, 1)
    return covariance + extra[..., None] * jnp.eye(size, dtype=jnp.float32)[None, None]


def factored(covariance: Array) -> Factors:
    order = jnp.argsort(jnp.diagonal(covariance))
    # Inputs that vary most are rounded first, while there are many left to make up for them.
    factor = jnp.linalg.cholesky(covariance[order][:, order]).T[::-1, ::-1]
    costs = jnp.diagonal(factor)
    return Factors(order[::-1], jnp.tril(factor / costs[:, None], -1), costs)


@jax.jit
def compensated(factors: Factors, rows: Array, qparams: QParams) -> tuple[Array, Array]:
    """Values that `qparams` can code, of which each makes up for the errors before it.

    It also gives the deviation of the error that is left in each output, in some fixed unit.
    """
    groups, blocks, size = factors.order.shape
    target, levels = blocked(rows.T, groups), Levels.of(qparams)
    scales = levels.scale.shape[1]

    def by_group(x: Array) -> Array:
        return jnp.broadcast_to(x, (len(rows), scales)).reshape(groups, -1, scales).swapaxes(1, 2)

    def round_block(target: Array, factors: Factors, levels: Levels, start: Array) -> Any:
        place = (start + factors.order) // (qparams.block_size or blocks * size)

        def rounded(row: Array, index: Array) -> Array:
            own = Levels(*(x[jnp.minimum(place[index], scales - 1)] for x in levels))
            return own.nearest(row, qparams.format)

        found, misses = _sweep(target[factors.order], factors.shares, rounded)
        return found[jnp.argsort(factors.order)], misses * factors.costs[:, None]

    each_group = jax.vmap(jax.vmap(round_block, (0, 0, None, 0)), (0, 0, 0, None))
    starts = jnp.arange(blocks, dtype=factors.order.dtype) * size
    found, misses = each_group(target, factors, Levels(*map(by_group, levels)), starts)
    misses = misses.transpose(0, 3, 1, 2).reshape(len(rows), -1)
    return unblocked(found, rows.T.shape).T, patches.magnitudes(misses)


def _sweep(wanted: Array, shares: Array, rounded: Callable[[Array, Array], Array]) -> Any:
    """Round `(depth, features)` row by row, and give by how much each value missed its aim.

    `rounded(row, index)` gives a row's nearest values.
    """
    size, panel = len(wanted), min(len(wanted), _PANEL)

    def round_panel(errors: Array, start: Array) -> tuple[Array, Any]:
        own, feeds = (lax.dynamic_slice_in_dim(x, start, panel) for x in (wanted, shares))
        within = lax.dynamic_slice_in_dim(feeds, start, panel, axis=1)

        def round_row(errors: Array, row: tuple[Array, ...]) -> tuple[Array, Any]:
            index, exact, aim, share = row
            aim += matmul("d,df->f", share, errors)
            found = rounded(aim, start + index)
            return errors.at[index].set(exact - found), (found, aim - found)

        aims = own + matmul("pd,df->pf", feeds, errors)
        made, found = lax.scan(round_row, 0 * own, (jnp.arange(panel), own, aims, within))
        return lax.dynamic_update_slice_in_dim(errors, made, start, 0), found

    _, found = lax.scan(round_panel, jnp.zeros_like(wanted), jnp.arange(0, size, panel))
    return [x.reshape(wanted.shape) for x in found]
