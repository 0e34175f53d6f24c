"""How a weight is coded, for a matrix `(out, in)` whose rows are its output channels.

A large weight goes through in slabs of rows. They have one shape, so each step compiles once.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn._util import lookup
from jqnn.core import checks
from jqnn.core.choose import qparams_for_range, value_range
from jqnn.core.convert import nearest_levels, to_codes
from jqnn.core.formats import Format, code_range, format_of
from jqnn.core.qparams import QParams, fitted
from jqnn.core.qtensor import QTensor
from jqnn.numerics import runtime
from jqnn.numerics.exact import as_float

SLAB = 2**22  # elements
_AXES = {"tensor": None, "channel": 0, "block": 1}
# What `observer: mse` tries: close together near 1, where wide codes have their best.
_CLIPS = (1 - 0.8 * np.linspace(0, 1, 20) ** 1.5).astype(np.float32)
_MX_CLIPS = np.array([1, 2, 0.5], np.float32)  # the standard's own scale can clip, so 2 is tried


@dataclasses.dataclass(frozen=True)
class WeightCoding:
    """The `weights` settings of a recipe that need no data."""

    dtype: str = "int8"
    bits: int | None = None
    symmetric: bool = True
    granularity: str = "channel"
    block_size: int = 128
    clip: float = 1.0
    observer: str = "minmax"

    def __post_init__(self) -> None:
        format_of(self.dtype)
        lookup("granularity", self.granularity, _AXES)
        lookup("observer", self.observer, dict.fromkeys(("minmax", "mse")))
        checks.integer("block_size", self.block_size, minimum=1)
        if not 0 < self.clip < np.inf:
            raise ValueError(f"clip must be positive and finite, got {self.clip}")

    @property
    def block(self) -> int | None:
        """How many neighbours in a row share parameters, unless the whole row does."""
        return self.block_size if self.granularity == "block" else None

    @property
    def clips(self) -> np.ndarray:
        return _MX_CLIPS if format_of(self.dtype).is_mx else _CLIPS

    def covering(self, low: Array, high: Array) -> QParams:
        options: dict[str, Any] = {"axis": _AXES[self.granularity], "block_size": self.block}
        return qparams_for_range(
            low, high, self.dtype, symmetric=self.symmetric, bits=self.bits, **options
        )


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


def nearest(rows: Any, coding: WeightCoding) -> QTensor:
    """The weight, rounded to nearest."""
    return joined(list(coded_slabs(rows, coding)))


def coded_slabs(
    rows: Any,
    coding: WeightCoding,
    importance: Array | None = None,
    moved: Callable[[Array, QParams], Array] | None = None,
) -> Iterator[QTensor]:
    """The codes of each slab in turn, with NumPy leaves.

    Args:
        rows: Needs only `.shape` and slices of its first axis, so it may stay in a file.
        importance: `(groups, in)`, what a squared error costs `observer: mse` in each column of
            each of several equal groups of rows.
        moved: Gives the values to round in place of a slab, once its parameters are chosen.
    """
    if len(rows.shape) != 2:
        raise ValueError(f"rows must be a matrix (out, in), got shape {tuple(rows.shape)}")
    is_whole = importance is not None and len(importance) > 1
    spans = slab_spans(rows.shape, is_whole)

    def slabs() -> Iterator[Array]:
        return (_slab(rows, span, len(spans[0])) for span in spans)

    shared = None
    if coding.granularity == "tensor" and len(spans) > 1:
        shared = _for_all(slabs, coding, importance)
    for span, slab in zip(spans, slabs(), strict=True):
        qparams = chosen(slab, coding, importance) if shared is None else shared
        q = _codes(slab if moved is None else moved(slab, qparams), qparams)
        yield _first_rows(q, len(span))


def slab_spans(shape: tuple[int, ...], is_whole: bool = False) -> list[range]:
    """The rows of each slab. Only the last may be shorter than the first."""
    count, depth = shape
    most = count if is_whole else SLAB // max(depth, 1)
    if count <= max(most, 1):
        return [range(count)]
    size = -(-count // -(-count // max(most, 1)))
    return [range(at, min(at + size, count)) for at in range(0, count, size)]


def joined(slabs: Sequence[QTensor]) -> QTensor:
    def join(*leaves: np.ndarray) -> Array:
        return jnp.asarray(np.concatenate(leaves) if leaves[0].ndim else leaves[0])

    return jax.tree.map(join, *slabs)


@jax.jit(static_argnums=1)
def chosen(rows: Array, coding: WeightCoding, importance: Array | None = None) -> QParams:
    """The parameters for floats that fit in memory."""
    low, high = _range(rows, coding)
    errors = _errors(rows, low, high, coding, importance) if coding.observer == "mse" else None
    return _best(low, high, errors, coding)


def rounded(rows: Array, coding: WeightCoding, importance: Array | None = None) -> Array:
    """The real values of `nearest`, inside `jit`."""
    values = _nearest_in_blocks(_blocks(rows, coding), chosen(rows, coding, importance))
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


def _first_rows(q: QTensor, count: int) -> QTensor:
    return jax.tree.map(lambda x: x[:count] if x.ndim else x, jax.device_get(q))


def _for_all(
    slabs: Callable[[], Iterator[Array]], coding: WeightCoding, importance: Array | None
) -> QParams:
    """`chosen`, for slabs that share one scale."""
    ends = np.array([jax.device_get(_range(slab, coding)) for slab in slabs()])
    low, high, errors = ends[:, 0].min(), ends[:, 1].max(), None
    if coding.observer == "mse":
        errors = sum(np.asarray(_errors(slab, low, high, coding, importance)) for slab in slabs())
    return _best(low, high, errors, coding)


@jax.jit(static_argnums=1)
def _range(rows: Array, coding: WeightCoding) -> tuple[Array, Array]:
    low, high = value_range(rows, _AXES[coding.granularity], coding.block)
    return low * np.float32(coding.clip), high * np.float32(coding.clip)


@jax.jit(static_argnums=3)
def _errors(
    rows: Array, low: Array, high: Array, coding: WeightCoding, importance: Array | None
) -> Array:
    """For each clip, the squared error of each set of values that shares parameters."""
    blocks = _blocks(rows, coding)
    # In units of the range, squares neither overflow nor vanish.
    reach = jnp.maximum(-low, high).reshape((*low.shape, 1, 1, 1)[:3])
    unit = 1 / jnp.maximum(reach, np.finfo(np.float32).tiny)
    costs: Any = 1.0
    if importance is not None:
        costs = _blocks(importance, coding)
        costs = costs if len(costs) == 1 else jnp.repeat(costs, len(rows) // len(costs), 0)

    def error(clip: Array) -> Array:
        found = _nearest_in_blocks(blocks, coding.covering(low * clip, high * clip))
        each = (jnp.square((found - blocks) * unit) * costs).sum(2)
        return each.reshape(low.shape) if low.ndim else each.sum()

    return jnp.nan_to_num(lax.map(error, coding.clips), nan=np.inf)


@jax.jit(static_argnums=3)
def _best(low: Array, high: Array, errors: Array | None, coding: WeightCoding) -> QParams:
    clip = 1.0 if errors is None else jnp.asarray(coding.clips)[errors.argmin(0)]
    return coding.covering(low * clip, high * clip)


@jax.jit
def _codes(rows: Array, qparams: QParams) -> QTensor:
    return to_codes(rows, fitted(qparams, rows.shape), runtime("onnx"))


def _blocks(rows: Array, coding: WeightCoding) -> Array:
    """`(rows, blocks, size)`, with zeros after a short last block."""
    count, depth = rows.shape
    if coding.block is None or depth <= coding.block:
        return rows[:, None]
    blocks = -(-depth // coding.block)
    padded = jnp.pad(rows, ((0, 0), (0, blocks * coding.block - depth)))
    return padded.reshape(count, blocks, coding.block)


def _nearest_in_blocks(blocks: Array, qparams: QParams) -> Array:
    return Levels(*(x[..., None] for x in Levels.of(qparams))).nearest(blocks, qparams.format)
