"""Fitting one layer's weight to its inputs: rescale, find the ranges, round, correct the bias.

A sample of the input's rows chooses the rescaling. Their mean and covariance choose the rest.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.calibration import gptq, patches
from jqnn.calibration.bias import correction
from jqnn.calibration.rescaling import Rescaling, Use, best_rescaling, by_channel, extremes
from jqnn.calibration.weights import joined, quantized_slabs
from jqnn.core.qtensor import QTensor
from jqnn.ops.products.convolution import Geometry
from jqnn.ops.products.float_io import Parameters
from jqnn.spec.specs import LayerSpec

_SAMPLE_ROWS = 512
_MOST_AT_ONCE = 2**24  # elements of gathered rows
# No row counts as more than so many times the typical size. Language models have a few tokens
# thousands of times larger than the rest, which would otherwise decide the mean and the damping.
_LOUDEST = 4
_MOST_DRIFT = 0.75  # beyond this share of its size, a row is another one, as after a sort


class Sample(NamedTuple):
    x: Array  # the layer's input, from the layers before it as they are already quantized
    geometry: Geometry | None = None
    exact: Array | None = None  # the same in the float model
    route: Any = None  # for a layer of experts, the one that each row of `x` meets


class _Sums(NamedTuple):
    """Over rows that are rescaled, then taken from an origin in units of their typical size."""

    rows: Array  # Σ of the rows' weights
    inputs: Array  # (groups, blocks, depth)
    products: Array  # of each input with every other, or only with itself
    drift: Array | None  # of each output: Σ (exact - x)·w
    cross: Array | None  # of each input with each output's drift


def fit(
    kernel: np.ndarray,
    inputs: Sequence[Sample],
    spec: LayerSpec,
    numerics: str = "onnx",
    is_table: bool = False,
    has_experts: bool = False,
) -> Parameters:
    """Round a weight in Flax's layout. Without `inputs`, it is rounded to nearest.

    The result's bias is what has to be added to the layer's own. If it `has_experts`, `kernel` is
    `(experts, depth, out)`. The experts share a rescaling, and each is rounded for its own rows.
    """
    geometry, rescaling = next((each.geometry for each in inputs), None), Rescaling()
    groups, window = (geometry.groups, kernel.shape[:-2]) if geometry else (1, ())
    kernel = np.asarray(kernel, np.float32)
    matrices = [w.reshape(-1, w.shape[-1]).T for w in (kernel if has_experts else [kernel])]
    if spec.rescale != "none" and inputs:
        rows = np.concatenate(matrices) if has_experts else matrices[0]
        use = Use(groups, spec, spec.activations.input_format(numerics), is_table, not geometry)
        if spec.rescale == "channel":
            rescaling = by_channel(rows, *extremes(each.x for each in inputs), use)
        else:
            rescaling = best_rescaling(rows, _sample(inputs, window, rows.shape[1] * groups), use)
    found = [
        _rounded(rows, own, window, groups, rescaling, spec, numerics)
        for rows, own in zip(matrices, _by_expert(inputs, len(matrices)), strict=True)
    ]
    weight, bias = stacked(found, (len(found),) if has_experts else ())
    return Parameters(weight, bias, *jax.tree.map(jnp.asarray, rescaling))


def stacked(trees: Sequence[Any], shape: tuple[int, ...]) -> Any:
    """Like pytrees as one, whose tensors lead with the axes `shape`."""
    if not shape:
        return trees[0]
    whole = jax.tree.map(lambda *x: jnp.stack(x).reshape(*shape, *x[0].shape), *trees)
    # Moving a tensor turns stack dimensions into axes of its parameters, as a file holds them.
    is_tensor = QTensor.__instancecheck__
    return jax.tree.map(lambda x: x[:] if is_tensor(x) else x, whole, is_leaf=is_tensor)


def _by_expert(inputs: Sequence[Sample], count: int) -> Iterator[Sequence[Sample]]:
    if all(each.route is None for each in inputs):
        yield from [inputs] * count
        return
    rows = np.concatenate([np.reshape(each.x, (-1, each.x.shape[-1])) for each in inputs])
    # A row of zeros fills an expert's spare capacity, and is no token.
    route = np.where(rows.any(1), np.concatenate([np.ravel(each.route) for each in inputs]), -1)
    for expert in range(count):
        # Repeated up to a power of two, the experts' rows come in few shapes to compile.
        own = np.flatnonzero(route == expert)
        picked = np.resize(own, 2 ** (len(own) - 1).bit_length())
        yield [Sample(jnp.asarray(rows[picked]))] if len(own) >= _SAMPLE_ROWS // 16 else []


def _rounded(
    rows: np.ndarray,
    inputs: Sequence[Sample],
    window: tuple[int, ...],
    groups: int,
    rescaling: Rescaling,
    spec: LayerSpec,
    numerics: str,
) -> tuple[QTensor, Array | None]:
    exact = wanted = rescaling.rows(rows, groups)
    compensates, importance, moved = spec.weights.rounding == "gptq", None, None
    if has_sums := bool(inputs) and (compensates or spec.correct_bias):
        sums, origin, unit = _sums(inputs, window, groups, exact, rescaling, spec)
        solved = _solved(sums, origin, unit, rows.shape[1], spec.correct_bias)
        mean, factors, importance, change, drift = solved
        if not np.isfinite(importance).all():
            raise ValueError("the layer's inputs must be finite, and within 1e18 of each other")
        moved = functools.partial(gptq.compensated, factors) if compensates else None
        wanted = exact if change is None else exact + np.asarray(change)
    q = joined(list(quantized_slabs(wanted, spec.weights, numerics, importance, moved)))

    bias = np.zeros(len(rows))
    if has_sums and spec.correct_bias:
        bias += correction(q, exact, np.asarray(mean)) + np.asarray(drift)
    if rescaling.shift is not None:
        (channels,) = np.nonzero(rescaling.shift)
        bias += rows[:, channels].astype(np.float64) @ rescaling.shift[channels]
    has_bias = spec.correct_bias or rescaling.shift is not None
    return q, jnp.asarray(bias, jnp.float32) if has_bias else None


def _picks(
    inputs: Sequence[Sample], window: tuple[int, ...], most: int
) -> Iterator[tuple[Sample, np.ndarray]]:
    """About `most` of the layer's positions, of which each input has its share."""
    random, total = np.random.default_rng(0), sum(each.x.size for each in inputs)

    def choose(share: int, count: int) -> np.ndarray:
        return np.sort(random.choice(count, min(count, share), replace=False))

    for each in inputs:
        own = functools.partial(choose, -(-most * each.x.size // max(total, 1)))
        if (picked := patches.pick(each.x.shape, window, each.geometry, own)).size:
            yield each, picked


def _sample(inputs: Sequence[Sample], window: tuple[int, ...], width: int) -> np.ndarray:
    most = min(_SAMPLE_ROWS, max(_MOST_AT_ONCE // width, _SAMPLE_ROWS // 4))
    parts = [patches.with_extremes(s.x, at, s.geometry) for s, at in _picks(inputs, window, most)]
    if not parts:
        raise ValueError("the calibration data gives this layer no inputs")
    return np.concatenate(parts)


def _sums(
    inputs: Sequence[Sample],
    window: tuple[int, ...],
    groups: int,
    rows: np.ndarray,
    rescaling: Rescaling,
    spec: LayerSpec,
) -> tuple[_Sums, Array, np.float32]:
    """The sums over many rows, and the origin and unit that they are in."""
    sample = _sample(inputs, window, rows.shape[1] * groups)[:, : int(np.prod(window))]
    sizes = np.asarray(patches.magnitudes(sample := rescaling.inputs(sample)))
    unit = np.median(sizes[sizes > 0]) if sizes.any() else np.float32(1)
    layout, is_full = (groups, *gptq.blocking(rows.shape[1])), spec.weights.rounding == "gptq"
    # Sums about a point near the mean keep a small variance from cancelling in float32.
    centre = sample[sizes <= _LOUDEST * unit].mean(0, keepdims=True) * spec.correct_bias
    origin = gptq.blocked_rows(jnp.asarray(centre / unit), *layout)
    weight = None if inputs[0].exact is None else gptq.blocked(jnp.asarray(rows.T), groups)
    at_once, total = max(_MOST_AT_ONCE // sample[0].size, 1), None
    for (x, geometry, exact, _), picked in _picks(inputs, window, gptq.enough_rows(layout[2])):
        for part in np.array_split(picked, -(-len(picked) // at_once)):
            total = _added(
                total, x, exact, part, weight, rescaling, origin, unit, geometry, is_full
            )
    assert total is not None
    return total, origin[:, :, 0], unit


@jax.jit(static_argnames=("geometry", "is_full"), donate_argnums=0)
def _added(
    total: _Sums | None,
    x: Array,
    exact: Array | None,
    picked: Array,
    weight: Array | None,
    rescaling: Rescaling,
    origin: Array,
    unit: Array,
    geometry: Geometry | None,
    is_full: bool,
) -> _Sums:
    groups, blocks, _, size = origin.shape
    rows = rescaling.inputs(patches.gathered(x, picked, geometry)) / unit
    sizes, drift, cross = patches.magnitudes(rows), None, None
    share = (_LOUDEST / jnp.maximum(sizes, _LOUDEST))[None, None, :, None]
    seen = (gptq.blocked_rows(rows, groups, blocks, size) - origin) * share
    products = gptq.matmul("gbnd,gbnf->gbdf", seen, seen) if is_full else jnp.square(seen).sum(2)
    if exact is not None and weight is not None:
        error = rescaling.inputs(patches.gathered(exact, picked, geometry)) / unit - rows
        is_same_row = patches.magnitudes(error) <= _MOST_DRIFT * jnp.maximum(sizes, 1)
        error = gptq.blocked_rows(
            jnp.where(is_same_row[:, None, None], error, 0), groups, blocks, size
        )
        each = gptq.matmul("gbnd,gbdf->gbnf", error * share, weight)
        drift, cross = (each * share).sum(2), gptq.matmul("gbnd,gbnf->gbdf", seen, each)
    found = _Sums(jnp.square(share).sum(), (seen * share).sum(2), products, drift, cross)
    return found if total is None else jax.tree.map(jnp.add, total, found)


@jax.jit(static_argnums=(3, 4))
def _solved(sums: _Sums, origin: Array, unit: Array, depth: int, centres: bool) -> tuple[Any, ...]:
    """Each input's mean, GPTQ's factors, each input's importance, and what undoes the drift.

    That is a change of the weight, and of each output.
    """
    mean, factors, change, drift = sums.inputs / sums.rows * float(centres), None, None, 0.0
    if sums.products.ndim == 3:
        importance = jnp.maximum(sums.products - mean * sums.inputs, 0)
        # An input may be quiet only in calibration, so its weights must not be clipped at will.
        typical = importance.mean(2, keepdims=True)
        importance += jnp.where(typical > 0, typical / 4, 1)
    else:
        covariance = sums.products - mean[..., None] * sums.inputs[..., None, :]
        factors = jax.vmap(jax.vmap(gptq.factored))(gptq.damped(covariance, sums.rows))
        importance = jnp.take_along_axis(factors.costs**2, jnp.argsort(factors.order), 2)
        if sums.drift is not None and sums.cross is not None:
            cross = sums.cross - mean[..., None] * sums.drift[..., None, :]
            drift = (sums.drift.sum(1) * unit / sums.rows).ravel()  # type: ignore[assignment]
            change = gptq.regressed(covariance, cross, sums.rows)
            change = gptq.unblocked(change, (depth, np.size(drift))).T
    mean, importance = (x.reshape(len(x), -1)[:, :depth] for x in (origin + mean, importance))
    return mean * unit, factors, importance / sums.rows, change, drift
