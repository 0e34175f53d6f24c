"""Error-compensating weight rounding.

Rounding to nearest keeps the weights near their values. This keeps the layer's outputs near those
of the float model instead, on the inputs x̃ that the quantized layers before it really give:

1. Ridge regression moves the weights to undo what it can of the error already in x̃.
2. Weights are rounded one input at a time, and those still to come make up for each error
   (GPTQ; Frantar et al., 2023). Of several ranges, each channel keeps the one that ends best.
3. The bias takes the mean of the remaining error.

Weights are held as `(groups, blocks, depth, features)`. A layer too deep for one covariance
matrix is cut into blocks, which do not make up for each other.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.calibration import patches
from jqnn.core.qparams import QParams, grid
from jqnn.core.qtensor import QTensor
from jqnn.numerics.exact import as_float
from jqnn.ops.products.convolution import Geometry

MOST_DEPTH = 8192
_PANEL = 64  # rows rounded one by one, between matrix products
_ROWS_PER_DEPTH, _LEAST_ROWS = 16, 2**16
_DAMPING = 0.01  # of the mean variance
# Of each input's own variance, for each unit of depth / rows. Most of the error in x̃ is noise that
# no regression predicts, so that step needs far more.
_SHRINKAGE, _RIDGE = 0.25, 16.0


class Moments(NamedTuple):
    """Sums over the rows of a layer's input. `drift` is (x - x̃)·w."""

    rows: Array
    inputs: Array  # Σ (x̃ - origin)
    products: Array  # Σ (x̃ - origin)ᵀ (x̃ - origin)
    drift: Array
    cross: Array  # Σ (x̃ - origin)ᵀ drift


class Factors(NamedTuple):
    """What rounding needs of a covariance. `shares` and `costs` follow `order`."""

    order: Array  # in which the inputs' weights are rounded
    shares: Array  # of each earlier error that a weight makes up for
    costs: Array  # the deviation of an output, for each unit by which a weight misses its aim


def compensated(
    weight: np.ndarray,
    groups: int,
    inputs: Iterable[tuple[Array, Array, Geometry | None]],
    pieces: int,
    ranges: Callable[[Array], Sequence[QParams]],
    corrects_bias: bool,
) -> tuple[QTensor, Array]:
    """The rounded weight, and what to add to the bias.

    Args:
        weight: Floats in Flax's layout.
        inputs: For each of `pieces` batches, the layer's input in the float model and in the
            quantized one, and how it is convolved, if it is.
        ranges: The parameters to try for a weight.
    """
    exact = blocked(as_float(weight), groups)
    rows = -(-enough_rows(exact.shape[2]) // pieces)
    random, origin, total = np.random.default_rng(0), None, None
    for x, rounded, geometry in inputs:
        picked = patches.pick(x.shape, weight.shape[:-2], geometry, rows, random)
        if picked.size:
            found, origin = _moments(x, rounded, picked, exact, origin, geometry, corrects_bias)
            total = found if total is None else jax.tree.map(jnp.add, total, found)
    if total is None:
        raise ValueError("the calibration data gives this layer no inputs")

    target, covariance = _regress(exact, total, corrects_bias)
    tried = jax.tree.map(lambda *x: jnp.stack(x), *ranges(unblocked(target, weight.shape)))
    codes, qparams, change = _round(target, covariance, tried, exact)
    mean = origin + total.inputs / total.rows
    shift = (total.drift / total.rows - matmul("gbd,gbdf->gbf", mean, change)).sum(1)
    return QTensor(unblocked(codes, weight.shape), qparams), shift.ravel()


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


@jax.jit(static_argnums=(5, 6))
def _moments(
    x: Array,
    rounded: Array,
    picked: Array,
    weight: Array,
    origin: Any,
    geometry: Any,
    centres: bool,
) -> tuple[Moments, Array]:
    groups, blocks, size, _ = weight.shape

    def rows(x: Array) -> Array:
        return blocked_rows(patches.gathered(x, picked, geometry), groups, blocks, size)

    seen, error = rows(as_float(rounded)), rows(as_float(x) - as_float(rounded))
    # Sums about a point near the mean keep a small variance from cancelling in float32.
    origin = seen.mean(2) * float(centres) if origin is None else origin
    seen, drift = seen - origin[:, :, None], matmul("gbnd,gbdf->gbnf", error, weight)
    products, cross = (matmul("gbnd,gbnf->gbdf", seen, other) for other in (seen, drift))
    return Moments(jnp.float32(len(picked)), seen.sum(2), products, drift.sum(2), cross), origin


@jax.jit(static_argnums=2)
def _regress(weight: Array, total: Moments, centres: bool) -> tuple[Array, Array]:
    """The best float weights, and the covariance of the inputs."""
    mean = total.inputs[..., None] / total.rows * float(centres)
    covariance = total.products - mean * total.inputs[..., None, :]
    cross = total.cross - mean * total.drift[..., None, :]
    factor = jnp.linalg.cholesky(damped(covariance, total.rows, _RIDGE))
    best = weight + jax.scipy.linalg.cho_solve((factor, True), cross)
    return best, damped(covariance, total.rows)


def damped(covariance: Array, rows: Array, shrinkage: float = _SHRINKAGE) -> Array:
    """A covariance of so many `rows`, made safe to invert."""
    variance = jnp.maximum(jnp.diagonal(covariance, 0, 2, 3), 0)
    typical, size = variance.mean(-1, keepdims=True), covariance.shape[2]
    # With few rows for each input, most of what they seem to have in common is chance.
    doubt = size / rows
    extra = shrinkage * doubt * variance + jnp.where(typical > 0, _DAMPING * typical, 1)
    return covariance + extra[..., None] * jnp.eye(size, dtype=jnp.float32)[None, None]


@jax.jit
def _round(
    target: Array, covariance: Array, tried: QParams, weight: Array
) -> tuple[Array, QParams, Array]:
    """The codes and parameters that end best, and how far that is from `weight`."""
    groups, _, _, features = target.shape

    def columns(leaf: Array) -> Array:
        spread = jnp.broadcast_to(leaf.reshape(len(leaf), -1), (len(leaf), groups * features))
        return as_float(spread).reshape(-1, groups, features).swapaxes(0, 1)

    grids = jax.vmap(lambda qparams: grid(qparams, (groups * features,)))(tried)
    scale, zero, low, high = map(columns, (grids.scale, grids.zero_point, grids.low, grids.high))
    each_block = jax.vmap(_nearest_planes, (0, 0, None, None, None))
    steps, loss = jax.vmap(each_block)(target, covariance, scale, low - zero, high - zero)

    loss = loss.sum(1)  # (groups, tried, features)
    best = loss.argmin(1) if tried.axis is not None else loss.sum((0, 2)).argmin()
    index = jnp.broadcast_to(best, (groups, features))[:, None, None, None]
    steps, scale, zero = (
        jnp.take_along_axis(x, index, 3).squeeze(3)
        for x in (steps, scale[:, None, None], zero[:, None, None])
    )
    chosen = best.reshape(1, *tried.scale.shape[1:])
    qparams = jax.tree.map(lambda leaf: jnp.take_along_axis(leaf, chosen, 0)[0], tried)
    return (steps + zero).astype(tried.dtype), qparams, steps * scale - weight


def _nearest_planes(
    target: Array, covariance: Array, scale: Array, low: Array, high: Array
) -> tuple[Array, Array]:
    """Steps of shape `(depth, tried, features)`, and the variance of each output's error."""
    order, shares, costs = factored(covariance)
    wanted = (target[order][:, None] / scale[None]).reshape(len(target), -1)
    results = sweep(wanted, shares, lambda x, _: jnp.clip(jnp.round(x), low.ravel(), high.ravel()))
    steps, misses = (x.reshape(len(target), *scale.shape) for x in results)
    loss = jnp.square(misses * costs[:, None, None]).sum(0) * scale**2
    return steps[jnp.argsort(order)], loss


def factored(covariance: Array) -> Factors:
    order = jnp.argsort(jnp.diagonal(covariance))
    # Inputs that vary most are rounded first, while there are many left to make up for them.
    factor = jnp.linalg.cholesky(covariance[order][:, order]).T[::-1, ::-1]
    costs = jnp.diagonal(factor)
    return Factors(order[::-1], jnp.tril(factor / costs[:, None], -1), costs)


def sweep(
    wanted: Array, shares: Array, rounded: Callable[[Array, Array], Array]
) -> tuple[Array, Array]:
    """Round `(depth, features)` row by row. Also gives how far each missed what it aimed at.

    `rounded(row, index)` is the nearest that the codes of that row can come.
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
        made, results = lax.scan(round_row, 0 * own, (jnp.arange(panel), own, aims, within))
        return lax.dynamic_update_slice_in_dim(errors, made, start, 0), results

    _, (found, misses) = lax.scan(round_panel, jnp.zeros_like(wanted), jnp.arange(0, size, panel))
    return found.reshape(wanted.shape), misses.reshape(wanted.shape)
