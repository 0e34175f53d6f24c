"""A weight of any format and granularity, laid out as a matrix."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jqnn.core import checks
from jqnn.core.formats import code_range
from jqnn.core.layout import Layout
from jqnn.core.qparams import QParams, is_uniform, rounded_zero_point
from jqnn.core.qtensor import QTensor
from jqnn.kernels.decoding import CodeReader

Axes = Sequence[int]


class Matrix(NamedTuple):
    """A weight `(..., out, depth)`, whose parameters have that layout however it is stored."""

    qparams: QParams
    data: Array
    spare: int | None  # as a `QTensor` counts it
    is_transposed: bool  # `data` is `(..., depth, out)`

    @property
    def stored(self) -> QTensor:
        """The codes as they lie. If they are transposed, the parameters do not fit them."""
        return QTensor.tree_unflatten(self.spare, (self.data, self.qparams))

    @property
    def shape(self) -> tuple[int, int]:
        """`(out, depth)`."""
        *_, major, minor = self.stored.shape
        return (minor, major) if self.is_transposed else (major, minor)

    def parameters(self) -> tuple[Array, Array | None, int | None]:
        """Scales and zero points `(out, blocks)`, and the size of a block if a row has several."""
        layout = Layout.of(self.qparams, self.shape)
        format, out = self.qparams.format, self.shape[0]
        block = (layout.block[1] if layout.block else 1) if layout.varies(1) else None
        scale, zero, bits = (jnp.broadcast_to(x, (out, x.shape[1])) for x in layout.leaves)
        if format.is_integer and checks.is_float(zero):
            span = code_range(format.dtype, bits, self.qparams.narrow)
            zero = rounded_zero_point(zero, *span)
        return scale, zero if format.has_zero_point else None, block


def as_matrix(w: QTensor, batch: Axes, free: Axes, inner: Axes) -> Matrix:
    """`w` with each group of axes merged. Its codes move only if the groups are out of order."""
    order, stack = [*batch, *free, *inner], [w.shape[axis] for axis in batch]
    out, depth = (math.prod(w.shape[axis] for axis in axes) for axes in (free, inner))
    qparams = w.qparams
    if stack or not is_uniform(qparams):
        layout = Layout.of(qparams, w.shape).transpose(order)
        qparams = _merged(layout, len(inner), (*stack, out, depth)).qparams(len(stack))
    spare = w.tree_flatten()[1]
    for major, minor, is_transposed in ((free, inner, False), (inner, free, True)):
        if [*batch, *major, *minor] == sorted(order) and minor and (len(minor) == 1 or not spare):
            items = math.prod(w.data.shape[axis] for axis in minor)
            data = w.data.reshape(*stack, depth if is_transposed else out, items)
            return Matrix(qparams, data, spare, is_transposed)
    return Matrix(qparams, w.values.transpose(order).reshape(*stack, out, depth), None, False)


def _merged(layout: Layout, count: int, shape: tuple[int, ...]) -> Layout:
    """The last `count` axes as one, in the longest blocks that share parameters."""
    first = len(layout.shape) - count
    last = max(filter(layout.varies, range(first, len(layout.shape))), default=None)
    if layout.block is not None and layout.block[0] != last:
        layout = layout.unblocked()
    leaves, sizes, block = layout.leaves, list(layout.shape[:first]), None
    if last is not None:
        length, given = layout.shape[last], layout.block[1] if layout.block else 1
        # A short last block can stay only at the end of a row.
        unit = given if math.prod(layout.shape[first:last]) == 1 else math.gcd(given, length)
        blocks = -(-length // unit)
        repeated = (leaf.repeat(given // unit, last) for leaf in leaves)
        leaves = tuple(lax.slice_in_dim(leaf, 0, blocks, axis=last) for leaf in repeated)
        sizes += [*layout.shape[first:last], blocks]
        block = (len(shape) - 1, unit * math.prod(layout.shape[last + 1 :]))
    sizes += [1] * (len(layout.shape) - len(sizes))
    merged = (*shape[:-1], math.prod(sizes[first:]))
    leaves = tuple(jnp.broadcast_to(leaf, sizes).reshape(merged) for leaf in leaves)
    return Layout(leaves, shape, layout.like, block if merged[-1] != 1 else None)


def code_reader(q: QTensor) -> CodeReader:
    format = q.qparams.format
    places = 1 if q.tree_flatten()[1] is None else 8 // format.bits
    return CodeReader(format.codes, format.bits, places, format.codebook)


def readable(q: QTensor) -> Array:
    """XLA would move float8 codes by converting them to a wider type and back."""
    is_float8 = q.qparams.format.is_float and q.qparams.format.bits == 8
    return lax.bitcast_convert_type(q.data, jnp.int8) if is_float8 else q.data
