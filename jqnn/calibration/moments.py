"""What fitting knows of a layer's inputs: their mean and covariance, and their drift from float.

The inputs x̃ are those that the quantized layers before it really give. Where the float model's are
known too, ridge regression moves the weights to undo what it can of the error in x̃, and of that in
a tensor to which the layer's result is added. Rounding then aims at the float model's outputs
(GPTAQ, Li et al., 2025; Qronos, Zhang et al., 2025).

Weights are held as `(groups, parts, depth, features)`. A layer too deep for one covariance matrix
is cut into parts, which count as unrelated.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.calibration import patches

MOST_DEPTH = 8192
PANEL, MOST_PANEL = 64, 256  # inputs whose weights are rounded one by one, between matrix products
_ROWS_PER_DEPTH, _LEAST_ROWS = 16, 2**16
_DAMPING = 0.01  # of the mean variance
# Damping as a share of each input's own variance, for each unit of depth / rows. Most of the error
# in x̃ is noise that no regression predicts, so the ridge regression needs far more.
_SHRINKAGE, _RIDGE = 0.25, 8
# A convolution's neighbouring rows are much alike, so they tell less. Its separable covariance is
# added too, and then does the ridge's work.
_SPATIAL_SHRINKAGE, _SEPARABLE = 1.5, 4


class RowLayout(NamedTuple):
    """The layout of the inputs that one output reads."""

    taps: int
    channels: int
    is_spatial: bool


class MomentSums(NamedTuple):
    """Sums over rescaled rows, measured from an origin in units of their typical size."""

    rows: Array  # Σ of the rows' weights
    inputs: Array  # (groups, parts, depth)
    products: Array  # of each input with every other, or only with itself
    drift: Array | None  # of each output: Σ (float result - this one)
    cross: Array | None  # of each input with each output's drift


class Factors(NamedTuple):
    """What GPTQ needs of a covariance. `shares` and `costs` follow `order`."""

    order: Array  # in which the inputs' weights are rounded
    shares: Array  # of each earlier error that a weight makes up for
    costs: Array  # the deviation of an output, for each unit by which a weight misses its aim


@dataclasses.dataclass(frozen=True, eq=False)
class Moments:
    mean: Array  # (groups, depth)
    importance: Array  # likewise: what a squared error in each input's weight costs
    products: Array | None  # the covariance of each part, if the rule reads it
    factors: Factors | None
    block: int | None  # the order keeps so many neighbours together, if it does
    change: np.ndarray | None  # of the weight `(out, depth)`, to undo the drift
    drift: Any  # the mean of that in each output

    @classmethod
    def of(
        cls,
        sums: MomentSums,
        origin: Array,
        unit: Any,
        row: RowLayout,
        centres: bool,
        block: int | None,
    ) -> "Moments":
        *found, change, drift = _solved(sums, origin, unit, row, centres, block)
        mean, importance, products, factors = found
        if not np.isfinite(importance).all():
            raise ValueError("the layer's inputs must be finite, and within 1e18 of each other")
        return cls(mean, importance, products, factors, block, *jax.device_get((change, drift)))

    @property
    def groups(self) -> int:
        return len(self.mean)

    @property
    def covariance(self) -> Array:
        assert self.products is not None
        whole = jax.vmap(lambda parts: jax.scipy.linalg.block_diag(*parts))(self.products)
        return whole[:, : self.mean.shape[1], : self.mean.shape[1]]


def matmul(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, precision="highest")


def parting(depth: int, block: int | None) -> tuple[int, int]:
    """How many parts the depth is cut into, and their size: whole blocks, or whole panels."""
    parts, panel = -(-depth // MOST_DEPTH), min(depth, block or PANEL)
    return parts, -(-depth // (parts * panel)) * panel


def enough_rows(size: int) -> int:
    """More rows than this hardly change the covariance of a part."""
    return max(_ROWS_PER_DEPTH * size, _LEAST_ROWS)


def in_parts(rows: Array, groups: int, parts: int, size: int) -> Array:
    """A weight `(out, depth)` as `(groups, parts, size, features)`."""
    padded = jnp.pad(rows.T, ((0, parts * size - rows.shape[1]), (0, 0)))
    return padded.reshape(parts, size, groups, -1).transpose(2, 0, 1, 3)


def as_rows(parted: Array, depth: int) -> Array:
    groups, parts, size, features = parted.shape
    return parted.transpose(0, 3, 1, 2).reshape(groups * features, parts * size)[:, :depth]


def inputs_in_parts(rows: Array, groups: int, parts: int, size: int) -> Array:
    """`(positions, taps, channels)` as `(groups, parts, positions, size)`."""
    flat = patches.by_group(rows, groups)
    flat = jnp.pad(flat, ((0, 0), (0, 0), (0, parts * size - flat.shape[-1])))
    return flat.reshape(groups, -1, parts, size).swapaxes(1, 2)


@jax.jit(static_argnums=(3, 4, 5))
def _solved(
    sums: MomentSums, origin: Array, unit: Array, row: RowLayout, centres: bool, block: int | None
) -> tuple[Any, ...]:
    mean, depth = sums.inputs / sums.rows * float(centres), row.taps * row.channels
    covariance = factors = change = None
    drift: Any = 0.0
    if sums.products.ndim == 3:
        importance = jnp.maximum(sums.products - mean * sums.inputs, 0)
        # An input may be quiet only in calibration, so its weights must not be clipped at will.
        typical = importance.mean(2, keepdims=True)
        importance += jnp.where(typical > 0, typical / 4, 1)
    else:
        raw = sums.products - mean[..., None] * sums.inputs[..., None, :]
        if is_separable := row.taps > 1 and raw.shape[1] == 1:
            raw += _SEPARABLE * depth / sums.rows * jax.vmap(_separable, (0, None))(raw, row)
        covariance = _damped(raw, sums.rows, _SPATIAL_SHRINKAGE if row.is_spatial else _SHRINKAGE)
        panel = min(depth, block or 1)
        factors = jax.vmap(jax.vmap(lambda own: _factored(own, panel)))(covariance)
        importance = jnp.take_along_axis(factors.costs**2, jnp.argsort(factors.order), 2)
        if sums.drift is not None and sums.cross is not None:
            cross = sums.cross - mean[..., None] * sums.drift[..., None, :]
            drift = (sums.drift.sum(1) * unit / sums.rows).ravel()
            ridged = covariance if is_separable else _damped(raw, sums.rows, _RIDGE)
            factor = jnp.linalg.cholesky(ridged)
            change = as_rows(jax.scipy.linalg.cho_solve((factor, True), cross), depth)
    mean, importance = (x.reshape(len(x), -1)[:, :depth] for x in (origin + mean, importance))
    return mean * unit, importance / sums.rows, covariance, factors, change, drift


def _separable(covariance: Array, row: RowLayout) -> Array:
    """Approximate a window's covariance by a Kronecker product, which needs fewer rows."""
    depth = row.taps * row.channels
    split = covariance[0, :depth, :depth].reshape(row[:2] * 2)
    taps, channels = jnp.trace(split, axis1=1, axis2=3), jnp.trace(split, axis1=0, axis2=2)
    product = jnp.kron(taps / jnp.maximum(jnp.trace(taps), np.finfo(np.float32).tiny), channels)
    return jnp.pad(product, (0, covariance.shape[-1] - depth))[None]


def _damped(covariance: Array, rows: Array, shrinkage: float) -> Array:
    """A covariance of so many `rows`, made safe to invert."""
    variance = jnp.maximum(jnp.diagonal(covariance, 0, 2, 3), 0)
    typical, size = variance.mean(-1, keepdims=True), covariance.shape[2]
    # With few rows for each input, most of what they seem to have in common is chance.
    doubt = size / rows
    extra = shrinkage * doubt * variance + jnp.where(typical > 0, _DAMPING * typical, 1)
    return covariance + extra[..., None] * jnp.eye(size, dtype=jnp.float32)[None, None]


def _factored(covariance: Array, block: int) -> Factors:
    # Inputs that vary most are rounded first, while there are many left to make up for them.
    variance = jnp.diagonal(covariance).reshape(-1, block)
    blocks = jnp.argsort(variance.max(1))
    order = (jnp.argsort(variance[blocks], 1) + blocks[:, None] * block).ravel()
    factor = jnp.linalg.cholesky(covariance[order][:, order]).T[::-1, ::-1]
    costs = jnp.diagonal(factor)
    return Factors(order[::-1], jnp.tril(factor / costs[:, None], -1), costs)
