"""Fitting one layer's weight to its inputs: transform, find the ranges, round, correct the bias.

A sample of the input's rows chooses the rescaling. Their mean and covariance choose the rest.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.calibration import moments, patches
from jqnn.calibration.bias import correction
from jqnn.calibration.moments import Moments, MomentSums, inputs_in_parts, matmul
from jqnn.calibration.rescaling import LayerContext, Rescaling, best_rescaling, by_channel, extremes
from jqnn.calibration.rotations import hadamard
from jqnn.calibration.slabs import joined, quantized_slabs
from jqnn.core import checks
from jqnn.core.qtensor import QTensor
from jqnn.ops.products.convolution import Geometry
from jqnn.ops.products.float_io import Parameters
from jqnn.spec.methods import method_of
from jqnn.spec.specs import LayerSpec, Spec

_SAMPLE_ROWS = 512
_MOST_AT_ONCE = 2**24  # elements of gathered rows
# No row counts as more than so many times the typical size. Language models have a few tokens
# thousands of times larger than the rest, which would otherwise decide the mean and the damping.
_MOST_ROW_RATIO = 4
_MOST_DRIFT = 0.75  # beyond this share of its size, a row is another one, as after a sort


class Sample(NamedTuple):
    x: Array  # the layer's input, from the layers before it as they are already quantized
    geometry: Geometry | None = None
    exact: Array | None = None  # the same in the float model
    route: Any = None  # for a layer of experts, the one that each row of `x` meets
    # If the layer's result is added to a tensor, that in this model and in the float one.
    addends: tuple[Array, Array] | None = None


def fit(
    kernel: np.ndarray,
    inputs: Sequence[Sample],
    spec: LayerSpec,
    numerics: str = "onnx",
    is_table: bool = False,
    has_experts: bool = False,
    shared: Sequence[np.ndarray] = (),
) -> Parameters:
    """Round a weight in Flax's layout. Without `inputs`, it is rounded to nearest.

    The result's bias is what has to be added to the layer's own. If it `has_experts`, `kernel` is
    `(experts, depth, out)`. The experts share a rescaling, and each is rounded for its own rows.
    `rescale: foldable` gives one gain for all the `shared` kernels, and none without them.
    """
    geometry, rescaling = next((each.geometry for each in inputs), None), Rescaling()
    groups, window = (geometry.groups, kernel.shape[:-2]) if geometry else (1, ())
    kernel = np.asarray(kernel, np.float32)
    matrices = [w.reshape(-1, w.shape[-1]).T for w in (kernel if has_experts else [kernel])]
    if spec.transform != "none" and not is_table:
        rescaling = _transformed(kernel, inputs, window, groups, spec)
    folds = spec.rescale == "foldable"
    if spec.rescale != "none" and inputs and (shared or not folds):
        rows = np.concatenate(matrices) if has_experts else matrices[0]
        rows = np.concatenate(shared, 1, dtype=np.float32).T if folds else rows
        can_shift = not geometry and not folds
        context = LayerContext(
            groups, spec, spec.activations.input_format(numerics), is_table, can_shift
        )
        if spec.rescale == "channel":
            own = by_channel(rows, *extremes(each.x for each in inputs), context)
        else:
            sample = _sample(inputs, window, rows.shape[1] * groups)
            own = best_rescaling(rows, sample, context, rescaling.rotation)
        rescaling = own._replace(rotation=rescaling.rotation)
    found = [
        _rounded(rows, own, window, groups, rescaling, spec, numerics)
        for rows, own in zip(matrices, _by_expert(inputs, len(matrices)), strict=True)
    ]
    weight, bias = stacked(found, (len(found),) if has_experts else ())
    return Parameters(weight, bias, *jax.tree.map(jnp.asarray, rescaling))


def _transformed(
    kernel: np.ndarray, inputs: Sequence[Sample], window: Any, groups: int, spec: LayerSpec
) -> Rescaling:
    """Call the recipe's transform, and check that its result preserves the layer's function."""
    channels = kernel.shape[-2] * groups
    sample = _sample(inputs, window, channels)[:, 0] if inputs else np.ones((1, channels), "f")
    found = method_of(spec.transform, {"hadamard": hadamard})(kernel, sample)
    if not isinstance(found, Rescaling):
        raise TypeError(f"a transform must return a Rescaling, got {checks.brief(found)}")
    shift, gain, rotation = found = Rescaling(*(x if x is None else np.float32(x) for x in found))
    for name, vector in (("shift", shift), ("gain", gain)):
        if vector is not None:
            if spec.rescale != "none":
                raise ValueError(f"the transform and rescale: {spec.rescale} both give a {name}")
            checks.shape(f"the transform's {name}", vector, (channels,))
            checks.require_all(f"the transform's {name}", vector, np.isfinite(vector), "finite")
    if gain is not None:
        checks.require_all("the transform's gain", gain, gain > 0, "positive")
    if shift is not None and window:
        raise ValueError("the transform gives a shift, which a convolution's padding would not get")
    if rotation is not None:
        size = len(rotation) if rotation.ndim == 2 else 0
        fits = size and rotation.shape == (size, size) and kernel.shape[-2] % size == 0
        if not fits or not np.allclose(rotation @ rotation.T, np.eye(size), atol=1e-4):
            raise ValueError(
                "the transform's rotation must be an orthogonal matrix whose size divides "
                f"{kernel.shape[-2]}, got {checks.brief(rotation)}"
            )
    return found


def stacked(trees: Sequence[Any], shape: tuple[int, ...]) -> Any:
    """Stack pytrees of one structure along the new leading axes `shape`."""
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

    def in_rows(tensors: Iterable[Any]) -> np.ndarray:
        return np.concatenate([np.reshape(x, (-1, x.shape[-1])) for x in tensors])

    rows = in_rows(each.x for each in inputs)
    exact = None if inputs[0].exact is None else in_rows(each.exact for each in inputs)
    # A row of zeros fills an expert's spare capacity, and is no token.
    route = np.where(rows.any(1), np.concatenate([np.ravel(each.route) for each in inputs]), -1)
    for expert in range(count):
        # Repeated up to a power of two, the experts' rows come in few shapes to compile.
        own = np.flatnonzero(route == expert)
        picked = np.resize(own, 2 ** (len(own) - 1).bit_length())
        sample = Sample(jnp.asarray(rows[picked]), exact=None if exact is None else exact[picked])
        yield [sample] if len(own) >= _SAMPLE_ROWS // 16 else []


def _rounded(
    rows: np.ndarray,
    inputs: Sequence[Sample],
    window: tuple[int, ...],
    groups: int,
    rescaling: Rescaling,
    spec: LayerSpec,
    numerics: str,
) -> tuple[QTensor, Array | None]:
    exact, known = np.asarray(rescaling.rows(rows, groups)), None
    if inputs and (spec.weights.reads_data or spec.correct_bias):
        known = _moments(inputs, window, groups, exact, rescaling, spec)
    q = joined(list(quantized_slabs(exact, spec.weights, numerics, known)))

    bias = np.zeros(len(rows))
    if known is not None and spec.correct_bias:
        bias += correction(q, exact, np.asarray(known.mean)) + known.drift
    if rescaling.shift is not None:
        (channels,) = np.nonzero(rescaling.shift)
        bias += rows[:, channels].astype(np.float64) @ rescaling.shift[channels]
    has_bias = spec.correct_bias or rescaling.shift is not None
    return q, jnp.asarray(bias, jnp.float32) if has_bias else None


def _picks(
    inputs: Sequence[Sample], window: tuple[int, ...], most: int
) -> Iterator[tuple[Sample, np.ndarray, np.ndarray]]:
    """Sample about `most` of the layer's positions, from each input in proportion to its size."""
    random, total = np.random.default_rng(0), sum(each.x.size for each in inputs)

    def choose(share: int, count: int) -> np.ndarray:
        return np.sort(random.choice(count, min(count, share), replace=False))

    for each in inputs:
        own = functools.partial(choose, -(-most * each.x.size // max(total, 1)))
        positions, picked = patches.pick(each.x.shape, window, each.geometry, own)
        if picked.size:
            yield each, positions, picked


def _sample(inputs: Sequence[Sample], window: tuple[int, ...], width: int) -> np.ndarray:
    most = min(_SAMPLE_ROWS, max(_MOST_AT_ONCE // width, _SAMPLE_ROWS // 4))
    parts = [
        patches.with_extremes(s.x, at, s.geometry) for s, _, at in _picks(inputs, window, most)
    ]
    if not parts:
        raise ValueError("the calibration data gives this layer no inputs")
    return np.concatenate(parts)


def _moments(
    inputs: Sequence[Sample],
    window: tuple[int, ...],
    groups: int,
    rows: np.ndarray,
    rescaling: Rescaling,
    spec: LayerSpec,
) -> Moments:
    (out, depth), is_full, block = rows.shape, spec.weights.reads_data, _ordered(spec.weights)
    row = moments.RowLayout(taps := math.prod(window), depth // taps, bool(window))
    sample = _sample(inputs, window, depth * groups)[:, :taps]
    sizes = np.asarray(patches.magnitudes(sample := np.asarray(rescaling.inputs(sample))))
    unit = np.median(sizes[sizes > 0]) if sizes.any() else np.float32(1)
    layout = groups, *moments.parting(depth, block)
    # Sums about a point near the mean keep a small variance from cancelling in float32.
    centre = sample[sizes <= _MOST_ROW_RATIO * unit].mean(0, keepdims=True) * spec.correct_bias
    origin = inputs_in_parts(jnp.asarray(centre / unit), *layout)
    weight = None if inputs[0].exact is None else moments.in_parts(jnp.asarray(rows), *layout)
    at_once, total = max(_MOST_AT_ONCE // max(sample[0].size, out * (weight is not None)), 1), None
    for each, *places in _picks(inputs, window, moments.enough_rows(layout[2])):
        count, tensors = -(-len(places[0]) // at_once), (each.x, each.exact, each.addends)
        for part in zip(*(np.array_split(own, count) for own in places), strict=True):
            total = _added(
                total, tensors, part, weight, rescaling, origin, unit, each.geometry, is_full
            )
    assert total is not None
    return Moments.of(total, origin[:, :, 0], unit, row, spec.correct_bias, block)


def _ordered(spec: Spec) -> int | None:
    """Return the block size if GPTQ searches each block's range on reaching it, or else None."""
    searches = spec.reads_data and spec.observer == "mse" and spec.block_rows == 1
    return spec.block if searches and (spec.block or 0) <= moments.MOST_PANEL else None


@jax.jit(static_argnames=("geometry", "is_full"), donate_argnums=0)
def _added(
    total: MomentSums | None,
    tensors: tuple[Any, ...],
    places: tuple[Array, Array],
    weight: Array | None,
    rescaling: Rescaling,
    origin: Array,
    unit: Array,
    geometry: Geometry | None,
    is_full: bool,
) -> MomentSums:
    (x, exact, addends), (positions, picked), (groups, parts, _, size) = (
        tensors,
        places,
        origin.shape,
    )
    rows = rescaling.inputs(patches.gathered(x, picked, geometry)) / unit
    sizes, drift, cross = patches.magnitudes(rows), None, None
    share = (_MOST_ROW_RATIO / jnp.maximum(sizes, _MOST_ROW_RATIO))[None, None, :, None]
    seen = (inputs_in_parts(rows, groups, parts, size) - origin) * share
    products = matmul("gbnd,gbnf->gbdf", seen, seen) if is_full else jnp.square(seen).sum(2)
    if exact is not None and weight is not None:
        error = rescaling.inputs(patches.gathered(exact, picked, geometry)) / unit - rows
        is_same_row = patches.magnitudes(error) <= _MOST_DRIFT * jnp.maximum(sizes, 1)
        error = jnp.where(is_same_row[:, None, None], error, 0)
        each = matmul("gbnd,gbdf->gbnf", inputs_in_parts(error, groups, parts, size), weight)
        if addends is not None:  # each part makes up for its share
            own, wanted = (patches.gathered(y, positions[:, None], None) / unit for y in addends)
            lost = jnp.where(is_same_row[:, None, None], wanted - own, 0) / parts
            each += patches.by_group(lost, groups)[:, None]
        each *= share
        drift, cross = (each * share).sum(2), matmul("gbnd,gbnf->gbdf", seen, each)
    found = MomentSums(jnp.square(share).sum(), (seen * share).sum(2), products, drift, cross)
    return found if total is None else jax.tree.map(jnp.add, total, found)
