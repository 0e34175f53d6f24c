"""The ranges of a weight, as a matrix `(out, depth)` whose rows are its output channels."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.calibration.levels import Levels
from jqnn.calibration.observers import observer_of
from jqnn.core.choose import in_blocks, value_range
from jqnn.core.qparams import QParams
from jqnn.numerics.exact import as_float
from jqnn.spec.specs import Spec

# What `observer: mse` tries: close together near 1, where wide codes have their best.
_CLIPS = (1 - 0.8 * np.linspace(0, 1, 20) ** 1.5).astype(np.float32)
_COARSE_CLIPS = np.geomspace(1, 1 / 128, 43, dtype=np.float32)
MX_CLIPS = np.array([1, 2, 0.5], np.float32)  # the standard's own scale can clip, so 2 is tried
_STATES = 2**24  # elements of an observer's states, for the sets that it sees at once


def chosen(rows: Array, spec: Spec, importance: Array | None = None, peak: Any = None) -> QParams:
    """Choose the parameters of a weight that fits in memory.

    Args:
        rows: The weight `(out, depth)`.
        spec: Its settings.
        importance: `(groups, depth)`, what a squared error costs `observer: mse` in each column of
            each of several equal groups of rows.
        peak: The largest magnitude of the whole weight, if `rows` are only a part of it.
    """
    return _chosen(rows, spec.for_ranges(), importance, peak)


@jax.jit
def _chosen(rows: Array, spec: Spec, importance: Array | None, peak: Any) -> QParams:
    peak = abs(as_float(rows)).max(initial=0) if peak is None else peak
    (low, high), clip = observed(rows, spec), jnp.float32(1)
    if spec.observer == "mse":
        errors = _errors(rows, low, high, spec, importance, peak)
        clip = jnp.asarray(_clips(spec))[errors.argmin(0)]
    return spec.covering(low * clip, high * clip, peak)


def rounded(rows: Array, spec: Spec) -> Array:
    """The real values of the nearest codes, inside `jit`."""
    return by_block(Levels.nearest, rows, chosen(rows, spec))


def by_block(find: Callable[..., Any], rows: Array, qparams: QParams) -> Any:
    """What a method of `Levels` gives for each value."""
    levels = Levels(*(x[..., None] for x in Levels.of(qparams)))
    found = find(levels, _blocks(rows, qparams.block_size), qparams.format)
    return jax.tree.map(lambda x: x.reshape(len(rows), -1)[:, : rows.shape[1]], found)


def for_all(
    slabs: Callable[[], Iterator[Array]], spec: Spec, importance: Array | None, peak: Any
) -> QParams:
    """Do the same as `chosen`, for slabs that share one scale."""
    ends = np.array([jax.device_get(observed(slab, spec)) for slab in slabs()])
    low, high, clip = ends[:, 0].min(), ends[:, 1].max(), np.float32(1)
    if spec.observer == "mse":
        each = (_errors(slab, low, high, spec, importance, peak) for slab in slabs())
        clip = _clips(spec)[np.argmin(sum(map(np.asarray, each)))]
    return covering(spec, low * clip, high * clip, peak)


covering = jax.jit(Spec.covering)


@jax.jit
def observed(rows: Array, spec: Spec) -> tuple[Array, Array]:
    """The range of each set of values that shares parameters, before `mse` narrows it."""
    if isinstance(spec.observer, str):
        low, high = value_range(rows, spec.axis, spec.block)
    else:
        low, high = _by_observer(as_float(rows), spec)
    low, high = spec.shared(low, jnp.min), spec.shared(high, jnp.max)
    return low * as_float(spec.clip), high * as_float(spec.clip)


def _by_observer(rows: Array, spec: Spec) -> Array:
    """Return a user's observer's ends as `(2, *sets)`. A short block is observed unpadded."""
    observer, (out, depth) = observer_of(spec), rows.shape
    height, width = out if spec.axis is None else spec.block_rows, spec.block or depth
    at_once = max(_STATES // max(sum(map(np.size, jax.tree.leaves(observer.init()))), 1), 1)

    def ends(values: Array) -> Array:
        return as_float(jnp.stack(observer.finish(observer.update(observer.init(), values))))

    def parts(length: int, size: int) -> list[tuple[slice, int]]:
        whole = length // size * size
        both = (slice(whole), size), (slice(whole, length), length - whole)
        return [(span, own) for span, own in both if range(length)[span]]

    def tiles(x: Array, height: int, width: int) -> Array:
        sets = x.reshape(len(x) // height, height, -1, width).swapaxes(1, 2)
        flat = sets.reshape(-1, height * width)
        found = lax.map(ends, flat, batch_size=min(at_once, len(flat)))
        return found.T.reshape(2, *sets.shape[:2]).repeat(height, 1)

    columns = parts(depth, width)
    found = jnp.block(
        [[tiles(rows[a, b], h, w) for b, w in columns] for a, h in parts(out, height)]
    )
    return found if spec.block else found[:, 0, 0] if spec.axis is None else found[..., 0]


def _clips(spec: Spec) -> np.ndarray:
    if spec.mirrors:
        return np.concatenate([_CLIPS, -_CLIPS])
    return MX_CLIPS if spec.format.is_mx else _COARSE_CLIPS if spec.format.is_coarse else _CLIPS


@jax.jit
def _errors(
    rows: Array, low: Array, high: Array, spec: Spec, importance: Array | None, peak: Any
) -> Array:
    """For each clip, the squared error of each set of values that shares parameters."""
    blocks = _blocks(as_float(rows), spec.block)
    # In units of the range, squares neither overflow nor vanish.
    reach = jnp.maximum(-low, high).reshape((*low.shape, 1, 1, 1)[:3])
    unit = 1 / jnp.maximum(reach, np.finfo(np.float32).tiny)
    costs = _blocks(
        jnp.ones_like(rows[:1], "float32") if importance is None else importance, spec.block
    )
    costs = costs if len(costs) == 1 else jnp.repeat(costs, len(rows) // len(costs), 0)

    def error(clip: Array) -> Array:
        qparams = spec.covering(low * clip, high * clip, peak)
        found = Levels(*(x[..., None] for x in Levels.of(qparams))).nearest(blocks, qparams.format)
        each = (jnp.square((found - blocks) * unit) * costs).sum(2)
        return spec.shared(each.reshape(low.shape), jnp.sum) if low.ndim else each.sum()

    return jnp.nan_to_num(lax.map(error, _clips(spec)), nan=np.inf)


def _blocks(rows: Array, size: int | None) -> Array:
    """`(rows, blocks, size)`, with zeros after a short last block."""
    return rows[:, None] if size is None or rows.shape[1] <= size else in_blocks(rows, 1, size)
