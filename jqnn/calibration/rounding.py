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

from jqnn.core.qparams import QParams, grid
from jqnn.core.qtensor import QTensor
from jqnn.kernels.transposed import spaced
from jqnn.kernels.windows import window_count
from jqnn.numerics.exact import as_float
from jqnn.ops.convolution import Geometry

MOST_DEPTH = 8192
_PANEL = 64  # rows rounded one by one, between matrix products
_ROWS_PER_DEPTH, _LEAST_ROWS = 16, 2**16  # more rows than this hardly change the covariance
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
    exact = _blocked(as_float(weight), groups)
    rows = -(-max(_ROWS_PER_DEPTH * exact.shape[2], _LEAST_ROWS) // pieces)
    random, origin, total = np.random.default_rng(0), None, None
    for x, rounded, geometry in inputs:
        picked = _pick(x.shape, weight.shape[:-2], geometry, rows, random)
        if picked.size:
            found, origin = _moments(x, rounded, picked, exact, origin, geometry, corrects_bias)
            total = found if total is None else jax.tree.map(jnp.add, total, found)
    if total is None:
        raise ValueError("the calibration data gives this layer no inputs")

    target, covariance = _regress(exact, total, corrects_bias)
    tried = jax.tree.map(lambda *x: jnp.stack(x), *ranges(_unblocked(target, weight.shape)))
    codes, qparams, change = _round(target, covariance, tried, exact)
    mean = origin + total.inputs / total.rows
    shift = (total.drift / total.rows - _matmul("gbd,gbdf->gbf", mean, change)).sum(1)
    return QTensor(_unblocked(codes, weight.shape), qparams), shift.ravel()


def _matmul(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, precision="highest")


def _blocked(weight: Array, groups: int) -> Array:
    depth = math.prod(weight.shape[:-1])
    blocks = -(-depth // MOST_DEPTH)
    panel = min(depth, _PANEL)
    size = -(-depth // (blocks * panel)) * panel
    padded = jnp.pad(weight.reshape(depth, -1), ((0, blocks * size - depth), (0, 0)))
    return padded.reshape(blocks, size, groups, -1).transpose(2, 0, 1, 3)


def _unblocked(blocked: Array, shape: tuple[int, ...]) -> Array:
    rows = blocked.transpose(1, 2, 0, 3).reshape(-1, shape[-1])
    return rows[: math.prod(shape[:-1])].reshape(shape)


def _pick(
    shape: tuple[int, ...], window: tuple[int, ...], geometry: Any, most: int, random: Any
) -> np.ndarray:
    """For some of the layer's positions, the rows of its padded input that each tap reads."""
    if geometry is None:
        outputs, steps, taps = [math.prod(shape[:-1])], [1], np.zeros(1, int)
    else:
        like = jax.ShapeDtypeStruct(shape, np.float32)
        batch, *space, _ = jax.eval_shape(lambda x: _padded(x, geometry), like).shape
        outputs = [batch, *map(window_count, space, window, geometry.strides, geometry.dilation)]
        spans = np.array([math.prod(space[axis:]) for axis in range(len(space) + 1)])
        steps = spans * (1, *geometry.strides)
        taps = spans[1:] * geometry.dilation @ np.indices(window).reshape(len(window), -1)
    count = math.prod(outputs)
    chosen = np.sort(random.choice(count, min(count, most), replace=False))
    starts: Any = np.dot(steps, np.unravel_index(chosen, outputs)) if count else chosen
    return (starts[:, None] + taps).astype(np.int32)


def _padded(x: Array, geometry: Geometry | None) -> Array:
    if geometry is None:
        return x
    return spaced(x, jnp.float32(0), geometry.padding, geometry.input_dilation)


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
        taps = _padded(x, geometry).reshape(-1, groups, x.shape[-1] // groups)[picked]
        flat = taps.transpose(2, 0, 1, 3).reshape(groups, len(picked), -1)
        flat = jnp.pad(flat, ((0, 0), (0, 0), (0, blocks * size - flat.shape[-1])))
        return flat.reshape(groups, -1, blocks, size).swapaxes(1, 2)

    seen, error = rows(as_float(rounded)), rows(as_float(x) - as_float(rounded))
    # Sums about a point near the mean keep a small variance from cancelling in float32.
    origin = seen.mean(2) * float(centres) if origin is None else origin
    seen, drift = seen - origin[:, :, None], _matmul("gbnd,gbdf->gbnf", error, weight)
    products, cross = (_matmul("gbnd,gbnf->gbdf", seen, other) for other in (seen, drift))
    return Moments(jnp.float32(len(picked)), seen.sum(2), products, drift.sum(2), cross), origin


@jax.jit(static_argnums=2)
def _regress(weight: Array, total: Moments, centres: bool) -> tuple[Array, Array]:
    """The best float weights, and the covariance of the inputs."""
    mean = total.inputs[..., None] / total.rows * float(centres)
    covariance = total.products - mean * total.inputs[..., None, :]
    cross = total.cross - mean * total.drift[..., None, :]
    variance = jnp.maximum(jnp.diagonal(covariance, 0, 2, 3), 0)
    typical, size = variance.mean(-1, keepdims=True), weight.shape[2]
    # With few rows for each input, most of what they seem to have in common is chance.
    doubt = size / total.rows

    def damped(shrinkage: float) -> Array:
        extra = shrinkage * doubt * variance + jnp.where(typical > 0, _DAMPING * typical, 1)
        return covariance + extra[..., None] * jnp.eye(size, dtype=jnp.float32)[None, None]

    factor = jnp.linalg.cholesky(damped(_RIDGE))
    return weight + jax.scipy.linalg.cho_solve((factor, True), cross), damped(_SHRINKAGE)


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
    order = jnp.argsort(jnp.diagonal(covariance))
    # Inputs that vary most are rounded first, while there are many left to make up for them.
    factor = jnp.linalg.cholesky(covariance[order][:, order]).T[::-1, ::-1]
    order, (size, panel) = order[::-1], (len(target), min(len(target), _PANEL))
    shares = jnp.tril(factor / jnp.diagonal(factor)[:, None], -1)
    wanted = (target[order][:, None] / scale[None]).reshape(size, -1)

    def round_panel(errors: Array, start: Array) -> tuple[Array, Any]:
        own, feeds = (lax.dynamic_slice_in_dim(x, start, panel) for x in (wanted, shares))
        within = lax.dynamic_slice_in_dim(feeds, start, panel, axis=1)

        def round_row(errors: Array, row: tuple[Array, ...]) -> tuple[Array, Any]:
            index, exact, aim, share = row
            aim += _matmul("d,df->f", share, errors)
            steps = jnp.clip(jnp.round(aim), low.ravel(), high.ravel())
            return errors.at[index].set(exact - steps), (steps, aim - steps)

        aims = own + _matmul("pd,df->pf", feeds, errors)
        made, results = lax.scan(round_row, 0 * own, (jnp.arange(panel), own, aims, within))
        return lax.dynamic_update_slice_in_dim(errors, made, start, 0), results

    _, results = lax.scan(round_panel, jnp.zeros_like(wanted), jnp.arange(0, size, panel))
    steps, misses = (x.reshape(size, *scale.shape) for x in results)
    loss = jnp.square(misses * jnp.diagonal(factor)[:, None, None]).sum(0) * scale**2
    return steps[jnp.argsort(order)], loss
