"""The ranges and codes of a weight, as a matrix `(out, depth)` whose rows are its output channels.

A large weight goes through in slabs of rows. They have one shape, so each step compiles once.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.core.choose import value_range
from jqnn.core.convert import nearest_levels, to_codes
from jqnn.core.formats import Format, code_range
from jqnn.core.qparams import QParams, checked_bits, fitted
from jqnn.core.qtensor import QTensor
from jqnn.numerics import runtime
from jqnn.numerics.exact import as_float
from jqnn.spec.specs import Spec

SLAB = 2**22  # elements
# What `observer: mse` tries: close together near 1, where wide codes have their best.
_CLIPS = (1 - 0.8 * np.linspace(0, 1, 20) ** 1.5).astype(np.float32)
_SWEPT_CLIPS = np.linspace(1, 0.5, 6, dtype=np.float32)  # few, since each costs a GPTQ sweep
_MX_CLIPS = np.array([1, 2, 0.5], np.float32)  # the standard's own scale can clip, so 2 is tried

# Gives the values to round in place of a slab, and the error that they leave in each output.
Mover = Callable[[Array, QParams], tuple[Array, Array]]


class Levels(NamedTuple):
    """The values that codes can stand for. Each array is `(rows or 1, blocks or 1)`."""

    scale: Array
    low: Array  # in steps of the scale, for integer codes
    high: Array

    @classmethod
    def of(cls, qparams: QParams) -> "Levels":
        scale = as_float(qparams.scale)
        low = high = scale
        if qparams.format.is_integer:
            ends = code_range(qparams.dtype, qparams.bits, qparams.narrow)
            low, high = (as_float(end) - as_float(qparams.zero_point) for end in ends)
        return cls(*(x.reshape((*scale.shape, 1, 1)[:2]) for x in (scale, low, high)))

    def nearest(self, x: Array, format: Format) -> Array:
        steps = x / self.scale
        if format.is_integer:
            return jnp.clip(jnp.round(steps), self.low, self.high) * self.scale
        return nearest_levels(steps, format) * self.scale


def quantized_slabs(
    rows: Any,
    spec: Spec,
    numerics: str = "onnx",
    importance: Array | None = None,
    moved: Mover | None = None,
) -> Iterator[QTensor]:
    """The codes of each slab in turn, with NumPy leaves.

    Args:
        rows: Needs only `.shape` and slices of its first axis, so it may stay in a file.
        importance: `(groups, depth)`, what a squared error costs `observer: mse` in each column of
            each of several equal groups of rows.
    """
    checked_bits(spec.bits, spec.dtype)
    spans = slab_spans(rows.shape, is_whole=importance is not None and len(importance) > 1)

    def slabs() -> Iterator[Array]:
        return (_slab(rows, span, len(spans[0])) for span in spans)

    shared = _for_all(slabs, spec, importance) if spec.axis is None and len(spans) > 1 else None
    for span, slab in zip(spans, slabs(), strict=True):
        if shared is not None:
            qparams = shared
        elif moved and spec.observer == "mse" and spec.block is None:
            qparams = _best_once_moved(slab, spec, moved)
        else:
            qparams = chosen(slab, spec, importance)
        q = _codes(slab if moved is None else moved(slab, qparams)[0], qparams, numerics)
        yield rows_of(jax.device_get(q), range(len(span)))


def slab_spans(shape: tuple[int, ...], is_whole: bool = False) -> list[range]:
    """The rows of each slab. Only the last may be shorter than the first."""
    count, depth = shape
    most = count if is_whole else SLAB // max(depth, 1)
    if count <= max(most, 1):
        return [range(count)]
    size = -(-count // -(-count // max(most, 1)))
    return [range(at, min(at + size, count)) for at in range(0, count, size)]


def rows_of(q: QTensor, span: range) -> QTensor:
    return jax.tree.map(lambda x: x[span.start : span.stop] if x.ndim else x, q)


def joined(slabs: Sequence[QTensor]) -> QTensor:
    def join(*leaves: np.ndarray) -> Array:
        return jnp.asarray(np.concatenate(leaves) if leaves[0].ndim else leaves[0])

    return jax.tree.map(join, *slabs)


def from_rows(rows: QTensor, shape: tuple[int, ...], own: range) -> QTensor:
    """The tensor of `shape` whose axes `own` made each row."""
    axes = range(len(shape))
    order = [*axes[: own.start], *axes[own.stop :], *own]
    if len(order) > 2 or rows.size != math.prod(shape):
        rows = rows.reshape([shape[axis] for axis in order])
    return rows if order == list(axes) else rows.transpose(np.argsort(order).tolist())


@jax.jit
def chosen(rows: Array, spec: Spec, importance: Array | None = None) -> QParams:
    """The parameters for floats that fit in memory."""
    return _covering(spec, *_range(rows, spec), observed_clip(rows, spec, importance))


@jax.jit
def observed_clip(rows: Array, spec: Spec, importance: Array | None = None) -> Array:
    """The share of each range that the observer keeps, on top of the spec's own `clip`."""
    if spec.observer == "minmax":
        return jnp.float32(1)
    return jnp.asarray(_clips(spec))[_errors(rows, *_range(rows, spec), spec, importance).argmin(0)]


def rounded(rows: Array, spec: Spec) -> Array:
    """The real values of the nearest codes, inside `jit`."""
    values = _nearest_in_blocks(_blocks(rows, spec), chosen(rows, spec))
    return values.reshape(len(rows), -1)[:, : rows.shape[1]]


def _slab(rows: Any, span: range, size: int) -> Array:
    """Filled up with rows of zeros, which change neither a range nor an error."""
    slab = np.zeros((size, rows.shape[1]), np.float32)
    with np.errstate(over="ignore"):
        slab[: len(span)] = rows[span.start : span.stop]
    if not (finite := np.isfinite(slab)).all():
        row, column = np.unravel_index(finite.argmin(), slab.shape)
        raise ValueError(
            f"a weight must be finite in float32, got {slab[row, column]} "
            f"for output {span.start + row} and input {column}"
        )
    return jnp.asarray(slab)


def _for_all(slabs: Callable[[], Iterator[Array]], spec: Spec, importance: Array | None) -> QParams:
    """`chosen`, for slabs that share one scale."""
    ends = np.array([jax.device_get(_range(slab, spec)) for slab in slabs()])
    low, high, clip = ends[:, 0].min(), ends[:, 1].max(), np.float32(1)
    if spec.observer == "mse":
        errors = sum(np.asarray(_errors(slab, low, high, spec, importance)) for slab in slabs())
        clip = _clips(spec)[np.argmin(errors)]
    return _covering(spec, low, high, clip)


def _best_once_moved(slab: Array, spec: Spec, moved: Mover) -> QParams:
    """Where a row has one scale, the range that ends best is known only after compensation."""
    low, high = _range(slab, spec)
    errors = np.array([moved(slab, _covering(spec, low, high, clip))[1] for clip in _SWEPT_CLIPS])
    errors = np.hypot.reduce(errors, 1) if spec.axis is None else errors
    return _covering(spec, low, high, _SWEPT_CLIPS[np.nan_to_num(errors, nan=np.inf).argmin(0)])


@jax.jit
def _covering(spec: Spec, low: Array, high: Array, clip: Any) -> QParams:
    return spec.covering(low * clip, high * clip)


def _clips(spec: Spec) -> np.ndarray:
    return _MX_CLIPS if spec.format.is_mx else _CLIPS


@jax.jit
def _range(rows: Array, spec: Spec) -> tuple[Array, Array]:
    low, high = value_range(rows, spec.axis, spec.block)
    return low * as_float(spec.clip), high * as_float(spec.clip)


@jax.jit
def _errors(rows: Array, low: Array, high: Array, spec: Spec, importance: Array | None) -> Array:
    """For each clip, the squared error of each set of values that shares parameters."""
    blocks = _blocks(as_float(rows), spec)
    # In units of the range, squares neither overflow nor vanish.
    reach = jnp.maximum(-low, high).reshape((*low.shape, 1, 1, 1)[:3])
    unit = 1 / jnp.maximum(reach, np.finfo(np.float32).tiny)
    costs: Any = 1.0
    if importance is not None:
        costs = _blocks(importance, spec)
        costs = costs if len(costs) == 1 else jnp.repeat(costs, len(rows) // len(costs), 0)

    def error(clip: Array) -> Array:
        found = _nearest_in_blocks(blocks, spec.covering(low * clip, high * clip))
        each = (jnp.square((found - blocks) * unit) * costs).sum(2)
        return each.reshape(low.shape) if low.ndim else each.sum()

    return jnp.nan_to_num(lax.map(error, _clips(spec)), nan=np.inf)


@jax.jit(static_argnums=2)
def _codes(rows: Array, qparams: QParams, numerics: str) -> QTensor:
    return to_codes(rows, fitted(qparams, rows.shape), runtime(numerics))


def _blocks(rows: Array, spec: Spec) -> Array:
    """`(rows, blocks, size)`, with zeros after a short last block."""
    count, depth = rows.shape
    if spec.block is None or depth <= spec.block:
        return rows[:, None]
    blocks = -(-depth // spec.block)
    padded = jnp.pad(rows, ((0, 0), (0, blocks * spec.block - depth)))
    return padded.reshape(count, blocks, spec.block)


def _nearest_in_blocks(blocks: Array, qparams: QParams) -> Array:
    return Levels(*(x[..., None] for x in Levels.of(qparams))).nearest(blocks, qparams.format)
