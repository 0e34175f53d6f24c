"""Error-compensating rounding (GPTQ; Frantar et al., 2023).

Weights are rounded one input at a time, and those still to come make up for each error. Which range
ends best is known only after that, so `observer: mse` rounds with several and keeps the best.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.calibration import patches
from jqnn.calibration.levels import Levels
from jqnn.calibration.moments import PANEL, Factors, as_rows, in_parts, matmul
from jqnn.calibration.rounding import Rounded, Weight
from jqnn.calibration.weights import MX_CLIPS, observed
from jqnn.core.formats import Format
from jqnn.core.qparams import QParams
from jqnn.numerics.exact import as_float
from jqnn.spec.specs import Spec

_BLOCK_TRIES, _ROW_TRIES, _MOST_TRIES = 16, 6, 256
_ROW_WORK = 2**14  # tries, times the length of a row
_MIRRORED_CLIPS = np.linspace(1.05, 0.87, _BLOCK_TRIES // 2, dtype=np.float32)


@dataclasses.dataclass(frozen=True)
class GPTQ:
    """The rounding rule `gptq`, which keeps a layer's outputs close to the float model's.

    It works layer by layer, on the inputs that the quantized layers before it really produce:

    1. Ridge regression moves the weights to cancel what it can of the error in those inputs, and
       in a residual stream to which the result is added (as in GPTAQ, by Li et al., 2025, and
       Qronos, by Zhang et al., 2025). A head that is also an embedding table skips this step.
    2. The weights are rounded one input at a time, and the remaining ones compensate for each
       error (GPTQ, by Frantar et al., 2023). With `observer: mse`, each channel or block is rounded
       with several ranges and keeps the best.
    3. With `correct_bias`, the bias absorbs the mean of the remaining error.

    It covers linear layers, experts and all convolutions. A weight that several layers share is
    rounded for the inputs of all of them. Memory holds the recipe's `samples` at one layer, in the
    quantized and the float model, and a covariance matrix for every 8,192 inputs of that layer.

    Args:
        reads: `"outputs"` for all the steps, or `"inputs"` to skip the first, which is plain GPTQ.
    """

    reads: str = "outputs"

    def __call__(self, weight: Weight) -> Rounded:
        """Round one weight.

        Args:
            weight: The weight, with the covariance of its inputs.

        Returns:
            The rounded values in the shape of `weight.rows`, and their parameters.
        """
        spec, moments = weight._spec, weight._moments
        if moments is None or moments.factors is None:
            raise ValueError(f"GPTQ needs reads='inputs' or 'outputs', got {self.reads!r}")
        if moments.block is not None:
            values, low, high = _by_block(moments.factors, weight.rows, spec, weight._peak)
            return values, weight.covering(low, high)
        searches = spec.observer == "mse" and spec.block is None and weight._fixed is None
        qparams = _best_for_rows(moments.factors, weight) if searches else weight.qparams
        return _compensated(moments.factors, weight.rows, qparams)[0], qparams


def _best_for_rows(factors: Factors, weight: Weight) -> QParams:
    spec = weight._spec
    (low, high), clips = observed(weight.rows, spec), _row_clips(spec, weight.rows.shape[1])
    tried = (weight.covering(low * below, high * above) for below, above in clips)
    errors = np.array([_compensated(factors, weight.rows, each)[1] for each in tried])
    errors = np.hypot.reduce(errors, 1) if spec.axis is None else errors
    below, above = clips[np.nan_to_num(errors, nan=np.inf).argmin(0)].T
    return weight.covering(low * below, high * above)


def _row_clips(spec: Spec, depth: int) -> np.ndarray:
    """Return `(tries, 2)` shares of the ends. Short rows of few bits gain from more tries."""
    if spec.format.is_coarse:  # from weights that are levels already, to those with long tails
        return np.geomspace((1, 1), 0.1, _BLOCK_TRIES, dtype="f")
    clips, more = np.linspace((1, 1), 0.5, _ROW_TRIES, dtype="f"), _ROW_WORK // depth
    if spec.bits >= 8 or more <= _ROW_TRIES:
        return clips
    return np.concatenate([clips, 1.1 - 0.45 * _spread(min(more, _MOST_TRIES)).T])


def _spread(count: int) -> np.ndarray:
    """`(2, count)`: points that fill the unit square evenly."""
    steps = np.arange(count)
    return np.array([steps / count, steps * (5**0.5 - 1) / 2 % 1], np.float32)


@jax.jit
def _compensated(factors: Factors, rows: Array, qparams: QParams) -> tuple[Array, Array]:
    """Return the rounded values, and the relative size of each output's error."""
    (groups, parts, size), levels = factors.order.shape, Levels.of(qparams)
    scales, panel = levels.scale.shape[1], math.gcd(size, PANEL) if size > PANEL else size

    def by_group(x: Array) -> Array:
        return jnp.broadcast_to(x, (len(rows), scales)).reshape(groups, -1, scales).swapaxes(1, 2)

    def round_part(wanted: Array, factors: Factors, levels: Levels, first: Array) -> Any:
        place = jnp.minimum(
            (first + factors.order) // (qparams.block_size or parts * size), scales - 1
        )

        def tried(_: Array, start: Array) -> tuple[Levels, Any]:
            own = lax.dynamic_slice_in_dim(place, start, panel)
            return Levels(*(x[own][:, None] for x in levels)), ()

        return _sweep(wanted, factors, qparams.format, panel, tried)[:2]

    each = jax.vmap(jax.vmap(round_part, (0, 0, None, 0)), (0, 0, 0, None))
    firsts = jnp.arange(parts, dtype=factors.order.dtype) * size
    wanted = in_parts(rows, groups, parts, size)
    found, misses = each(wanted, factors, Levels(*map(by_group, levels)), firsts)
    return as_rows(found, rows.shape[1]), patches.magnitudes(as_rows(misses, parts * size))


@jax.jit
def _by_block(factors: Factors, rows: Array, spec: Spec, peak: Any) -> tuple[Array, Array, Array]:
    """Round like `_compensated`, but choose each block's range on reaching it, and return those."""
    assert spec.block is not None
    (groups, parts, size), depth = factors.order.shape, rows.shape[1]
    panel, clips = min(spec.block, depth), _block_clips(spec)

    def tried(aims: Array, _: Array) -> tuple[Levels, Any]:
        ends = aims.min(0, initial=0)[None] * clips[0], aims.max(0, initial=0)[None] * clips[1]
        if spec.mirrors:
            ends = jnp.concatenate(ends), jnp.concatenate(ends[::-1])
        levels = Levels.of(spec.covering(*ends, peak))
        return Levels(*(x[None] for x in levels)), ends

    def round_part(wanted: Array, factors: Factors) -> Any:
        found, _, ends = _sweep(wanted, factors, spec.format, panel, tried)
        return found, *(x[jnp.argsort(factors.order[::panel])] for x in ends)

    found, *ends = jax.vmap(jax.vmap(round_part))(in_parts(rows, groups, parts, size), factors)
    low, high = (as_rows(x, -(-depth // panel)) for x in ends)
    return as_rows(found, depth), low, high


def _block_clips(spec: Spec) -> Array:
    """`(2, tries, 1)`: shares of the two ends, spread evenly. Fewer levels need more clipping."""
    if spec.format.is_mx:
        return jnp.stack([MX_CLIPS] * 2)[..., None] * as_float(spec.clip)
    if spec.mirrors:  # each is tried both ways round
        return jnp.stack([_MIRRORED_CLIPS] * 2)[..., None] * as_float(spec.clip)
    places = _spread(_BLOCK_TRIES)[..., None]
    span = 0.9 if spec.format.is_coarse else 0.24 * 2 ** (0.8 * (4 - as_float(spec.bits)))
    return (1 - jnp.minimum(span, 0.9) * places) * as_float(spec.clip)


def _sweep(
    wanted: Array,
    factors: Factors,
    format: Format,
    panel: int,
    tried: Callable[[Array, Array], tuple[Levels, Any]],
) -> tuple[Array, Array, Any]:
    """Round `(depth, features)` row by row, and also return the cost of each rounding error.

    `tried(aims, start)` returns a panel's levels as `(rows or 1, tries, features)`, and arrays
    `(tries, features)` that go with them. Each feature keeps its best try, with those arrays.
    """
    wanted = wanted[factors.order]

    def round_panel(errors: Array, start: Array) -> tuple[Array, Any]:
        own, feeds, costs = (
            lax.dynamic_slice_in_dim(x, start, panel) for x in (wanted, *factors[1:])
        )
        aims = own + matmul("pd,df->pf", feeds, errors)
        levels, attached = tried(aims, start)
        shape = (panel, *levels.scale.shape[1:])

        def round_row(errors: Array, row: tuple[Array, ...]) -> tuple[Array, Any]:
            index, exact, aim, share = row
            aim = aim[None] + matmul("d,df->f", share, errors).reshape(shape[1:])
            found = Levels(*(x[index % len(x)] for x in levels)).nearest(aim, format)
            return errors.at[index].set((exact[None] - found).ravel()), (found, aim - found)

        within, none = lax.dynamic_slice_in_dim(feeds, start, panel, 1), jnp.zeros(shape, "float32")
        rows = jnp.arange(panel, dtype=start.dtype), own, aims, within
        _, (found, misses) = lax.scan(round_row, none.reshape(panel, -1), rows)
        misses *= costs[:, None, None]
        # In a unit in which squares neither overflow nor vanish.
        unit = jnp.maximum(abs(misses[:, :1]).max(0, keepdims=True), np.finfo(np.float32).tiny)
        best = jnp.nan_to_num(jnp.square(misses / unit).sum(0), nan=np.inf).argmin(0)[None]
        found, misses = (jnp.take_along_axis(x, best[None], 1)[:, 0] for x in (found, misses))
        kept = [jnp.take_along_axis(x, best, 0)[0] for x in attached]
        return lax.dynamic_update_slice_in_dim(errors, own - found, start, 0), (found, misses, kept)

    starts = jnp.arange(0, len(wanted), panel, factors.order.dtype)
    _, (found, misses, kept) = lax.scan(round_panel, jnp.zeros_like(wanted), starts)
    return (
        found.reshape(wanted.shape)[jnp.argsort(factors.order)],
        misses.reshape(wanted.shape),
        kept,
    )
