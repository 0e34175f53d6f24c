"""Moving magnitude from a layer's inputs into its weights, channel by channel.

`x · w` equals `((x - shift) / gain) · (gain w) + shift · w`. A gain on a large channel spares the
other channels' codes (SmoothQuant; Xiao et al., 2023), and gives finer steps to the weights that
matter most (AWQ; Lin et al., 2024). The two differ only in the magnitudes that they start from.
Several gains are tried on a sample, and the least output error wins.

Each row counts relative to its own size, as it does for a scale per token.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.calibration import patches
from jqnn.calibration.moments import matmul
from jqnn.calibration.slabs import slab_spans
from jqnn.calibration.weights import rounded
from jqnn.core.convert import to_reals
from jqnn.ops.products.float_io import InputFormat, rotated
from jqnn.spec.specs import LayerSpec

_MAGNITUDES: dict[str, Any] = {"smooth": np.max, "awq": np.mean}
# Each pair is `(alpha, beta)` in gain = inputs**alpha / weights**beta.
_EXPONENTS = ((0.25, 0.25), (0.5, 0.0), (0.5, 0.5), (0.75, 0.25), (1.0, 0.0))
_LEAST_ROWS, _COLUMNS = 64, 256
_WEIGHT_SPREAD = 16  # channels of weights count as at most this far from the typical one
# A channel is shifted if its centre is so many times the typical channel, and its own variation.
_OUTLIER_RATIO, _STEADY_RATIO = 4, 2
# A gain and a shift each cost time, and trust the sample: each must cut the error by this factor.
_WORTH = 1.1
_SIDES, _LEAST_EFFECT_RATIO, _LEAST_WEIGHT = 16, 16, 1e-8


class Rescaling(NamedTuple):
    """A change of a layer's input before it is rounded, as a transform returns it.

    The layer applies the parts in the order below, and each may be None. jqnn changes the weight
    and the bias so that the float function stays the same.

    Attributes:
        shift: A vector `(channels,)` to subtract. A convolution cannot take one, since its padding
            would not be shifted.
        gain: A positive vector `(channels,)` to divide by.
        rotation: An orthogonal matrix `(n, n)`, which multiplies each block of `n` channels.
    """

    shift: Any = None
    gain: Any = None
    rotation: Any = None

    def inputs(self, x: Any) -> Any:
        """Apply the change to a layer's inputs.

        Args:
            x: The inputs as `(positions, window, channels)`. A linear layer has a window of 1.

        Returns:
            The shifted, divided and rotated inputs, in the same shape.
        """
        x = x if self.shift is None else x - self.shift[None, None]
        return rotated(x if self.gain is None else x / self.gain[None, None], self.rotation)

    def rows(self, rows: Any, groups: int) -> Any:
        """Change a weight to compensate for the gain and the rotation.

        Args:
            rows: The weight as `(outputs, inputs)`.
            groups: The number of groups of a convolution, or 1.

        Returns:
            The weight that multiplies the changed inputs, in the same shape.
        """
        if self.gain is not None:
            split = rows.reshape(groups, len(rows) // groups, -1, len(self.gain) // groups)
            rows = (split * self.gain.reshape(groups, 1, 1, -1)).reshape(rows.shape)
        return rotated(rows, self.rotation)


class LayerContext(NamedTuple):
    """How a layer rounds and uses its operands."""

    groups: int
    spec: LayerSpec
    input_format: InputFormat | None
    is_table: bool  # the weight is also an embedding table, read as `rows[ids] / gain`
    can_shift: bool


def best_rescaling(
    rows: np.ndarray, sample: np.ndarray, context: LayerContext, rotation: Any = None
) -> Rescaling:
    """Search for the gain and shift with the least output error, given the `rotation` to follow.

    `rows` is the weight `(out, depth)`, and `sample` is from `patches.with_extremes`.
    """
    usual = "awq" if context.input_format is None else "smooth"
    magnitude = _MAGNITUDES.get(context.spec.rescale, _MAGNITUDES[usual])
    sizes = np.asarray(patches.magnitudes(sample))
    is_live = sizes >= np.finfo(np.float32).tiny
    if not _has_enough_variety(sample[is_live] / sizes[is_live, None, None]):
        return Rescaling()
    relative = is_live / np.where(is_live, sizes, np.float32(1))

    features, depth = len(rows) // context.groups, rows.shape[1]
    picked = np.random.default_rng(0).permutation(features)[: -(-_COLUMNS // context.groups)]
    columns = rows[(np.arange(context.groups)[:, None] * features + picked).ravel()]
    peak = np.float32(abs(columns).max())
    if not 0 < peak < np.inf:
        return Rescaling()
    operands = jax.device_put((sample, relative, columns.astype(np.float32) / peak))
    weights = _weight_magnitudes(rows, context.groups, sample.shape[-1], magnitude)
    taps = depth * context.groups // sample.shape[-1]
    plain = np.zeros(sample.shape[-1], np.float32), np.ones(sample.shape[-1], np.float32)

    def cost(tried: Rescaling) -> float:
        # One compiled function serves all that are tried.
        filled = Rescaling(
            *(b if a is None else a for a, b in zip(tried, (*plain, rotation), strict=True))
        )
        error = float(_error(*operands, filled, taps, context))
        return np.nan_to_num(error, nan=np.inf) * _WORTH ** sum(x is not None for x in tried)

    return min(
        _candidates(sample[is_live], relative[is_live], weights, magnitude, context), key=cost
    )


def extremes(inputs: Iterable[Any]) -> tuple[np.ndarray, np.ndarray]:
    """The least and the most of each channel."""
    rows = (np.asarray(x, np.float32).reshape(-1, x.shape[-1]) for x in inputs)
    ends = np.array([(x.min(0, initial=np.inf), x.max(0, initial=-np.inf)) for x in rows])
    return ends[:, 0].min(0), ends[:, 1].max(0)


def by_channel(
    rows: np.ndarray, low: np.ndarray, high: np.ndarray, context: LayerContext
) -> Rescaling:
    """Give each channel its own range, as far as the weight `(out, depth)` can absorb that.

    The input and the weight each take the square root of a channel's size. Groups have separate
    weights, so they are all brought to one range. A depthwise layer thus absorbs all of it.
    """
    if not (low < high).any():
        return Rescaling()
    is_apart = ((low > 0) | (high < 0)) & context.can_shift
    shift = np.where(is_apart, low / 2 + high / 2, np.float32(0))
    below, above = (np.maximum(x, 0).astype(np.float64) for x in (shift - low, high - shift))
    # All share a zero point, so the typical channel decides how far each side reaches.
    reach = np.maximum(below, above)
    sides = [max(np.median(x[reach > 0] / reach[reach > 0]), 1 / _SIDES) for x in (below, above)]
    sizes = np.maximum(below / sides[0], above / sides[1]).reshape(context.groups, -1)

    split = (
        abs(rows).reshape(context.groups, len(rows) // context.groups, -1, sizes.shape[1]).max(2)
    )
    weights = (split / np.maximum(split.max(2, keepdims=True), np.finfo(np.float32).tiny)).max(1)
    weights = np.maximum(weights, _LEAST_WEIGHT)
    # A channel may be quiet only in calibration, so it gets the room that costs next to nothing.
    effects = sizes * weights
    sizes = np.maximum(effects, np.median(effects[effects > 0]) / _LEAST_EFFECT_RATIO) / weights
    gain = np.sqrt(sizes / weights)
    gain *= (sizes / gain).max(1, keepdims=True)
    gain = (gain / np.median(gain)).ravel().astype(np.float32)
    return Rescaling(shift if is_apart.any() else None, gain)


def _has_enough_variety(unit_rows: np.ndarray) -> bool:
    """Whether there are enough rows, which differ by more than their size and float noise."""
    if len(unit_rows) < _LEAST_ROWS:
        return False
    flat = unit_rows.reshape(len(unit_rows), -1)
    spread = np.maximum(np.sqrt(np.square(flat).mean(0)), np.float32(1e-10))
    direction = np.random.default_rng(0).standard_normal(flat.shape[1], np.float32)
    along = (flat * (direction / spread)).sum(1) / np.linalg.norm(direction)
    return len(np.unique(np.round(along * 256))) >= _LEAST_ROWS // 2


def _candidates(
    sample: np.ndarray,
    relative: np.ndarray,
    weights: np.ndarray,
    magnitude: Any,
    context: LayerContext,
) -> Iterator[Rescaling]:
    shift = _steady_outliers(sample[:, 0]) if context.can_shift else None
    for tried in [Rescaling()] if shift is None else [Rescaling(), Rescaling(shift)]:
        yield tried
        inputs = magnitude(abs(tried.inputs(sample)) * relative[:, None, None], (0, 1))
        # A channel may be quiet only in calibration, so none counts as less than the mean.
        inputs = np.maximum(inputs / inputs.mean(), 1)
        for alpha, beta in _EXPONENTS:
            yield tried._replace(gain=(inputs**alpha / weights**beta).astype(np.float32))


def _steady_outliers(x: np.ndarray) -> np.ndarray | None:
    """The centre of each channel that stays near a huge value, and 0 for the others."""
    x = x[:: len(x) // _LEAST_ROWS]  # medians are slow, and need few rows
    centre = np.median(x, 0)
    variation = np.median(abs(x - centre), 0)
    typical = (abs(centre) + variation).mean()
    is_outlier = abs(centre) > np.maximum(_OUTLIER_RATIO * typical, _STEADY_RATIO * variation)
    return np.where(is_outlier, centre, np.float32(0)) if is_outlier.any() else None


def _weight_magnitudes(rows: np.ndarray, groups: int, channels: int, magnitude: Any) -> np.ndarray:
    """Return the magnitude of each input channel's weights, relative to the median."""
    parts = []
    for span in slab_spans(rows.shape, is_whole=groups > 1):
        slab = abs(rows[span.start : span.stop].astype(np.float32, copy=False))
        parts.append(magnitude(slab.reshape(groups, -1, channels // groups), 1).ravel())
    found = magnitude(parts, 0)
    return np.clip(found / np.median(found[found > 0]), 1 / _WEIGHT_SPREAD, _WEIGHT_SPREAD)


@jax.jit(static_argnums=(4, 5))
def _error(
    sample: Array, relative: Array, rows: Array, tried: Rescaling, taps: int, context: LayerContext
) -> Array:
    exact = seen = tried.inputs(sample)
    if context.input_format is not None:
        span = jnp.stack([exact.min(), exact.max()]) if context.spec.has_static_input else None
        seen = to_reals(context.input_format.rounded(exact, span, (1, 2)))
    wanted = tried.rows(rows, context.groups)
    coded = rounded(wanted, context.spec.weights)

    def outputs(x: Array, rows: Array) -> Array:
        weight = rows.reshape(context.groups, -1, rows.shape[1])
        x = patches.by_group(x[:, :taps] * relative[:, None, None], context.groups)
        return matmul("gnd,gfd->gnf", x, weight)

    errors = outputs(seen, coded) - outputs(exact, wanted)
    if context.spec.correct_bias:
        share = (relative / relative.max())[None, :, None]
        errors -= share * (errors * share).sum(1, keepdims=True) / jnp.square(share).sum()
    error = jnp.square(errors).mean()
    # Gains coarsen the rows that are looked up. A decibel of either costs as much.
    if context.is_table:
        error = jnp.sqrt(error * jnp.square((coded - wanted) / tried.gain[None]).mean())
    return error
