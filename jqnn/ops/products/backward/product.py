"""One product of a training step: both operands rounded to 8 bits, and their codes multiplied."""

import math
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim

from jqnn.kernels.lanes import column_sums, is_plain, materialized
from jqnn.kernels.matmul import BATCHED, WORD, in_rows, int8_dot
from jqnn.kernels.reductions import added
from jqnn.kernels.windows import is_at_most
from jqnn.numerics.exact import as_float
from jqnn.numerics.platforms import if_accelerator, if_cpu
from jqnn.ops.products.backward.codes import CODE_TYPES, RoundedOperand, Rounder

_LONGEST = 2**16  # so many products of 255 and 127 stay within int32
_BAND = 32  # rows that are transposed together

# A name for each axis of both operands and of the result, as in `einsum`.
Labels = tuple[Sequence[Hashable], Sequence[Hashable], Sequence[Hashable]]


@jax.jit(static_argnums=(2, 3, 4))
def rounded_product(
    a: Array, b: Array, labels: Labels, rounders: tuple[Rounder, Rounder], format: str
) -> Array:
    """An `einsum` in float32. The values that meet in one sum share their operand's scale."""
    first, second, out = labels
    sizes = dict(zip((*first, *second), (*a.shape, *b.shape), strict=True))
    if 0 in sizes.values():
        return jnp.zeros([sizes[label] for label in out], jnp.float32)
    inner = [label for label in first if label not in out]
    if not isinstance(depth := math.prod(sizes[label] for label in inner), int):
        raise ValueError(f"an 8-bit product needs sums of a fixed length, got {depth}")
    batch = [label for label in out if label in first and label in second]
    free = [label for label in out if label not in batch]
    rows, columns = ([label for label in free if label in own] for own in (first, second))
    if free[: len(rows)] != rows and free[: len(columns)] == columns:  # saves a transpose
        return rounded_product(b, a, (second, first, out), rounders[::-1], format)

    def matrices(x: Array, own: Sequence[Hashable], kept: list, rounder: Rounder) -> tuple:
        """Codes that lie as the floats did, and the axis of their depth."""
        axis = 1 if own and own[-1] in kept else 2
        groups = (batch, inner, kept) if axis == 1 else (batch, kept, inner)
        x = materialized(x).transpose([own.index(label) for group in groups for label in group])
        x = x.reshape([math.prod(sizes[label] for label in group) for group in groups])
        return rounder(as_float(x), axis, format), axis

    left, axis = matrices(a, first, rows, rounders[0])
    left = left if axis == 2 else _transposed(left)
    right, axis = matrices(b, second, columns, rounders[1])
    if axis == 2 and not is_at_most(right.data.shape[0], 1):  # no batched kernel has this layout
        right, axis = _transposed(right), 1
    sums = _sums(left, right.data, axis) if format == "int8" else _of_floats(left, right, axis)
    y = sums * (right.scale if axis == 1 else right.scale.mT) * left.scale
    order = [*batch, *rows, *columns]
    return y.reshape([sizes[label] for label in order]).transpose(list(map(order.index, out)))


def _transposed(codes: RoundedOperand) -> RoundedOperand:
    """A CPU takes two steps, since a column of long rows evicts itself from the cache."""
    count, rows, columns = codes.data.shape

    def by_bands(data: Array) -> Array:
        bands = materialized(in_rows(data.reshape(count, -1, _BAND, columns).mT))
        return in_rows(bands.swapaxes(1, 2)).reshape(count, columns, rows)

    turned = jax.tree.map(lambda leaf: leaf.mT, codes)
    if not is_plain(codes) or rows % _BAND:
        return turned
    return turned._replace(data=if_cpu(by_bands, jnp.matrix_transpose, codes.data))


def _of_floats(a: RoundedOperand, b: RoundedOperand, axis: int) -> Array:
    """At a lower precision, FP8 units drop the low bits of a gradient's long sums."""

    def plain(data: Array) -> Array:
        return lax.bitcast_convert_type(data, CODE_TYPES["fp8"])

    def apart(data: Array) -> Array:
        """A GPU would round in the product's layout, and may fail to compile a fused transpose."""
        return materialized(plain(in_rows(data)))

    left, right = (if_accelerator(apart, plain, x.data) for x in (a, b))
    return lax.dot_general(left, right, (((2,), (axis,)), BATCHED[1]), "highest", jnp.float32)


def _sums(a: RoundedOperand, b: Array, axis: int) -> Array:
    """`(batch, m, k)` times `b`, whose `axis` is k. Exact parts are added as floats."""

    def part(start: int) -> Array:
        stop = min(start + _LONGEST, b.shape[axis])
        own = lax.slice_in_dim(b, start, stop, axis=axis)
        sums = _on_kernel(a.data[:, :, start:stop], own, axis)
        if a.zero is None:
            return sums
        if axis == 1 and is_plain(b):
            totals = column_sums(lambda take: take(own).astype(jnp.int32), stop - start)
        else:
            totals = own.sum(axis, dtype=jnp.int32)
        return sums - a.zero * materialized(totals)[:, None]

    return added(as_float(part(start)) for start in range(0, b.shape[axis], _LONGEST))


def _on_kernel(a: Array, b: Array, axis: int) -> Array:
    """Given one row, one column or less than a word, XLA would widen both operands to int32."""

    def grown(x: Array, depth_axis: int) -> Array:
        least = (1, WORD, 2) if depth_axis == 1 else (1, 2, WORD)
        return in_rows(jnp.pad(x, [(0, max_dim(n - x.shape[i], 0)) for i, n in enumerate(least)]))

    sums = int8_dot(grown(a, 2), grown(b, axis), (((2,), (axis,)), BATCHED[1]))
    return sums[:, : a.shape[1], : b.shape[3 - axis]]
