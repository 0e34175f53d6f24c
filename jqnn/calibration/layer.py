"""All that calibration data decides for one mixed layer.

A sample of its input's rows chooses the rescaling. Their mean and covariance then choose the
ranges, the codes (GPTQ, as in `rounding.py`) and the bias. Ranges are fixed before any weight is
rounded, so blocks of scales need not follow the order of rounding.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn._util import lookup
from jqnn.calibration import patches
from jqnn.calibration import rounding as gptq
from jqnn.calibration.coding import Levels, WeightCoding, coded_slabs, joined
from jqnn.calibration.rescaling import MAGNITUDES, Rescaling, Use, best_rescaling
from jqnn.core.convert import to_reals
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.ops.products.convolution import Geometry

_SAMPLE_ROWS = 512
_MOST_AT_ONCE = 2**24  # elements of gathered rows
# No row counts as more than so many times the typical size. Language models have a few tokens
# thousands of times larger than the rest, which would otherwise decide the mean and the damping.
_LOUDEST = 4


class Sample(NamedTuple):
    x: Array  # the layer's input, from the layers before it as they are already quantized
    geometry: Geometry | None


class Fitted(NamedTuple):
    """The layer computes `((x - shift) / gain) · rows + bias`, plus its own bias."""

    rows: QTensor  # (out, depth)
    bias: Array | None = None  # (out,)
    shift: Array | None = None  # (channels of x,). Never for a convolution, whose padding is 0.
    gain: Array | None = None  # (channels of x,)


class _Sums(NamedTuple):
    """Over rows that are rescaled, then taken from an origin in units of their typical size."""

    rows: Array  # Σ of the rows' weights
    inputs: Array  # (groups, blocks, depth)
    products: Array  # of each input with every other, or only with itself


def fit(
    weight: np.ndarray,
    groups: int,
    inputs: Sequence[Sample],
    coding: WeightCoding,
    *,
    rounding: str = "nearest",
    rescale: str = "none",
    activations: Callable[[Array], Array] | None = None,
    corrects_bias: bool = False,
    is_table: bool = False,
) -> Fitted:
    """Round a weight in Flax's layout for the inputs that it meets.

    Args:
        activations: Gives `(n, channels)` floats the rounding that the layer's input will get. It
            is a pure JAX function that hashes by value, so it can be a static argument.
        is_table: The weight is also an embedding table, read as `rows[ids] / gain`.
    """
    compensates = lookup("rounding", rounding, {"nearest": False, "gptq": True})
    rescales = lookup("rescale", rescale, MAGNITUDES) is not None
    rows = np.asarray(weight).reshape(-1, weight.shape[-1]).T
    if not (compensates or rescales or corrects_bias):
        return Fitted(joined(list(coded_slabs(rows, coding))))

    window, depth = weight.shape[:-2], rows.shape[1]
    sample = _sample(inputs, window, depth * groups)
    is_linear = all(geometry is None for _, geometry in inputs)
    use = Use(groups, coding, activations, corrects_bias, is_table, is_linear)
    rescaling = best_rescaling(rows, sample, use, rescale)
    wanted = rescaling.rows(rows, groups)

    mean, importance, moved = None, None, None
    if compensates or corrects_bias:
        taps = int(np.prod(window))
        sums, origin, unit = _sums(inputs, window, sample[:, :taps], rescaling, use, compensates)
        mean, factors, importance = _solved(sums, origin, unit, depth, corrects_bias)
        if not np.isfinite(importance).all():
            raise ValueError("the layer's inputs must be finite, and within 1e18 of each other")
        moved = functools.partial(_swept, factors) if compensates else None
    slabs = list(coded_slabs(wanted, coding, importance, moved))

    bias = None
    if corrects_bias:
        ends = np.cumsum([len(q) for q in slabs])
        pairs = zip(slabs, np.split(wanted, ends[:-1]), strict=True)
        bias = np.concatenate([_lost(q, exact, mean) for q, exact in pairs])
    if rescaling.shift is not None:
        (channels,) = np.nonzero(rescaling.shift)
        restored = rows[:, channels].astype(np.float64) @ rescaling.shift[channels]
        bias = (restored if bias is None else restored + bias).astype(np.float32)
    return Fitted(joined(slabs), *jax.tree.map(jnp.asarray, (bias, *rescaling)))


def _picks(
    inputs: Sequence[Sample], window: tuple[int, ...], most: int
) -> Iterator[tuple[Array, np.ndarray, Geometry | None]]:
    """About `most` of the layer's positions, of which each input has its share."""
    random, total = np.random.default_rng(0), sum(x.size for x, _ in inputs)
    for x, geometry in inputs:
        share = -(-most * x.size // max(total, 1))
        if (picked := patches.pick(x.shape, window, geometry, share, random)).size:
            yield x, picked, geometry


def _sample(inputs: Sequence[Sample], window: tuple[int, ...], width: int) -> np.ndarray:
    most = min(_SAMPLE_ROWS, max(_MOST_AT_ONCE // width, _SAMPLE_ROWS // 4))
    parts = [np.asarray(patches.with_extremes(*each)) for each in _picks(inputs, window, most)]
    if not parts:
        raise ValueError("the calibration data gives this layer no inputs")
    if not np.isfinite(sample := np.concatenate(parts)).all():
        raise ValueError("the layer's inputs must be finite, with no NaN or infinity")
    return sample


def _sums(
    inputs: Sequence[Sample],
    window: tuple[int, ...],
    sample: np.ndarray,
    rescaling: Rescaling,
    use: Use,
    is_full: bool,
) -> tuple[_Sums, Array, np.float32]:
    """The sums over many rows, and the origin and unit that they are in."""
    sample = rescaling.inputs(sample)
    sizes = np.asarray(patches.magnitudes(sample))
    unit = np.median(sizes[sizes > 0]) if sizes.any() else np.float32(1)
    layout = (use.groups, *gptq.blocking(sample[0].size // use.groups))
    # Sums about a point near the mean keep a small variance from cancelling in float32.
    centre = sample[sizes <= _LOUDEST * unit].mean(0, keepdims=True) * use.corrects_bias
    origin = gptq.blocked_rows(jnp.asarray(centre / unit), *layout)
    at_once, total = max(_MOST_AT_ONCE // sample[0].size, 1), None
    for x, picked, geometry in _picks(inputs, window, gptq.enough_rows(layout[2])):
        for part in np.array_split(picked, -(-len(picked) // at_once)):
            total = _added(total, x, part, rescaling, origin, unit, geometry, is_full)
    assert total is not None
    return total, origin[:, :, 0], unit


@jax.jit(static_argnums=(6, 7), donate_argnums=0)
def _added(
    total: _Sums | None,
    x: Array,
    picked: Array,
    rescaling: Rescaling,
    origin: Array,
    unit: Array,
    geometry: Geometry | None,
    is_full: bool,
) -> _Sums:
    rows = rescaling.inputs(patches.gathered(x, picked, geometry)) / unit
    share = (_LOUDEST / jnp.maximum(patches.magnitudes(rows), _LOUDEST))[None, None, :, None]
    groups, blocks, _, size = origin.shape
    seen = (gptq.blocked_rows(rows, groups, blocks, size) - origin) * share
    products = gptq.matmul("gbnd,gbnf->gbdf", seen, seen) if is_full else jnp.square(seen).sum(2)
    found = _Sums(jnp.square(share).sum(), (seen * share).sum(2), products)
    return found if total is None else jax.tree.map(jnp.add, total, found)


@jax.jit(static_argnums=(3, 4))
def _solved(
    sums: _Sums, origin: Array, unit: Array, depth: int, centres: bool
) -> tuple[Array, gptq.Factors | None, Array]:
    """Each input's mean and importance, as `(groups, depth)`, and the factors of a full `sums`."""
    mean, factors = sums.inputs / sums.rows * float(centres), None
    if sums.products.ndim == 3:
        importance = jnp.maximum(sums.products - mean * sums.inputs, 0)
        # An input may be quiet only in calibration, so its weights must not be clipped at will.
        typical = importance.mean(2, keepdims=True)
        importance += jnp.where(typical > 0, typical / 4, 1)
    else:
        covariance = sums.products - mean[..., None] * sums.inputs[..., None, :]
        factors = jax.vmap(jax.vmap(gptq.factored))(gptq.damped(covariance, sums.rows))
        importance = jnp.take_along_axis(factors.costs**2, jnp.argsort(factors.order), 2)
    mean, importance = (x.reshape(len(x), -1)[:, :depth] for x in (origin + mean, importance))
    return mean * unit, factors, importance / sums.rows


@jax.jit
def _swept(factors: Any, rows: Array, qparams: QParams) -> Array:
    """Values that `qparams` can code, of which each makes up for the errors before it."""
    groups, blocks, size = factors.order.shape
    target, levels = gptq.blocked(rows.T, groups), Levels.of(qparams)
    scales = levels.scale.shape[1]

    def by_group(x: Array) -> Array:
        return jnp.broadcast_to(x, (len(rows), scales)).reshape(groups, -1, scales).swapaxes(1, 2)

    def round_block(target: Array, factors: Any, levels: Levels, start: Array) -> Array:
        place = (start + factors.order) // (qparams.block_size or blocks * size)

        def rounded(row: Array, index: Array) -> Array:
            own = Levels(*(x[jnp.minimum(place[index], scales - 1)] for x in levels))
            return own.nearest(row, qparams.format)

        found, _ = gptq.sweep(target[factors.order], factors.shares, rounded)
        return found[jnp.argsort(factors.order)]

    each_group = jax.vmap(jax.vmap(round_block, (0, 0, None, 0)), (0, 0, 0, None))
    starts = jnp.arange(blocks, dtype=factors.order.dtype) * size
    found = each_group(target, factors, Levels(*map(by_group, levels)), starts)
    return gptq.unblocked(found, rows.T.shape).T


@jax.jit
def _lost(q: QTensor, exact: Array, mean: Array) -> Array:
    """What rounding takes from each output, on average."""
    error = (exact.astype(jnp.float32) - to_reals(q)).reshape(len(mean), -1, mean.shape[1])
    return gptq.matmul("gfd,gd->gf", error, mean).ravel()
