"""The codes of a weight, as a matrix `(out, depth)` whose rows are its output channels.

A large weight goes through in slabs of rows. They have one shape, so each step compiles once.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.calibration.gptq import GPTQ
from jqnn.calibration.learned import Learned
from jqnn.calibration.moments import Moments
from jqnn.calibration.rounding import Weight, codes_of, nearest
from jqnn.calibration.weights import for_all
from jqnn.core.qparams import checked_bits
from jqnn.core.qtensor import QTensor
from jqnn.spec.methods import method_of
from jqnn.spec.specs import Spec

SLAB = 2**22  # elements
_RULES = {"nearest": nearest, "gptq": GPTQ(), "learned": Learned()}


def rule_of(spec: Spec) -> Any:
    return method_of(spec.rounding, _RULES)


def quantized_slabs(
    rows: Any, spec: Spec, numerics: str = "onnx", moments: Moments | None = None
) -> Iterator[QTensor]:
    """The codes of each slab in turn, with NumPy leaves.

    Args:
        rows: Needs only `.shape` and slices of its first axis, so it may stay in a file.
        moments: Of the layer's inputs. Without them, a rule that reads data gives way to `nearest`.
    """
    checked_bits(spec.bits, spec.dtype)
    rule = nearest if moments is None and spec.reads != "weights" else rule_of(spec)
    is_whole = moments is not None and moments.groups > 1
    is_whole |= spec.axis is None and not isinstance(spec.observer, str)
    spans, spec = slab_spans(rows.shape, is_whole, spec.block_rows), spec.for_ranges()

    def slabs(rows: Any) -> Iterator[Array]:
        return (_slab(rows, span, len(spans[0])) for span in spans)

    peak = shared = None
    if spec.format.scales is not None:
        peak = np.float32(max(abs(slab).max(initial=0) for slab in slabs(rows)))
    if moments is not None and moments.change is not None:
        rows = rows + moments.change
    if spec.axis is None and len(spans) > 1:
        shared = for_all(lambda: slabs(rows), spec, moments.importance if moments else None, peak)
    for span, slab in zip(spans, slabs(rows), strict=True):
        weight = Weight(slab, spec, moments, peak, shared)
        yield rows_of(codes_of(weight, rule(weight), numerics), range(len(span)))


def slab_spans(shape: tuple[int, ...], is_whole: bool = False, unit: int = 1) -> list[range]:
    """The rows of each slab, a multiple of `unit`. Only the last may be shorter than the first."""
    count, depth = shape
    most = count if is_whole else SLAB // max(depth, 1)
    if count <= max(most, unit):
        return [range(count)]
    size = -(-count // (-(-count // max(most, 1)) * unit)) * unit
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


def _slab(rows: Any, span: range, size: int) -> Array:
    """Read a slab, padded with rows of zeros, which change neither a range nor an error."""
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
