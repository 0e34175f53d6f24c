"""Means over whole axes, from exact integer sums."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jqnn.core import checks
from jqnn.core.convert import to_reals
from jqnn.core.qparams import QParams, grid
from jqnn.core.qtensor import QTensor
from jqnn.kernels.lanes import materialized
from jqnn.numerics import runtime
from jqnn.numerics.base import Average, Numerics
from jqnn.numerics.exact import as_float, product, ratio
from jqnn.ops.arguments import (
    has_levels,
    narrow_codes,
    output_grid,
    require_rescalable,
    require_uniform,
)
from jqnn.ops.functions import finish_reals


def mean(
    q: QTensor,
    axis: int | Sequence[int] | None = None,
    *,
    keepdims: bool = False,
    out_qparams: QParams | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """Compute the mean along some axes. Integer codes are summed exactly.

    Args:
        q: The quantized input. Its parameters must not vary along `axis`.
        axis: The axis or axes to average over, or None for all of them.
        keepdims: Whether to keep those axes, with length 1.
        out_qparams: The parameters of the result, or None for a float32 result.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".

    Returns:
        A `QTensor` with `out_qparams`, or float32 values without them.

    Raises:
        ValueError: If the parameters vary along `axis`, or the sum could overflow int32.
    """
    axes = checks.axis_indices("axis", axis, narrow_codes("q", q, 16).ndim)
    return mean_over(
        q, axes, bool(keepdims), Average("mean", len(axes)), out_qparams, runtime(numerics)
    )


def mean_over(
    q: QTensor,
    axes: tuple[int, ...],
    keepdims: bool,
    how: Average,
    out_qparams: QParams | None,
    numerics: Numerics,
) -> QTensor | Array:
    require_uniform("q", q, axes)
    count = math.prod(q.shape[axis] for axis in axes)
    if count == 0:
        raise ValueError(f"axis={axes} of shape {q.shape} has no values to average")
    require_summable(count, q, out_qparams, numerics)
    return _mean(q, axes, keepdims, how, out_qparams, numerics)


def sum_over(
    q: QTensor, axes: tuple[int, ...], out_qparams: QParams | None, numerics: Numerics
) -> QTensor | Array:
    require_uniform("q", narrow_codes("q", q, 16), axes)
    require_summable(math.prod(q.shape[axis] for axis in axes), q, out_qparams, numerics)
    return _mean(q, axes, False, Average("mean", len(axes)), out_qparams, numerics, divides=False)


def sum_fits_int32(count: int, bits: int) -> bool:
    return count << bits <= 2**31


def require_summable(
    count: int, q: QTensor, out_qparams: QParams | None, numerics: Numerics | None = None
) -> None:
    """Raise if a sum of `count` codes could overflow int32.

    `from_sums` handles two cases at run time instead: a symbolic count, and LiteRT's int16 codes.
    """
    if isinstance(out_qparams, QParams):
        require_rescalable([q.qparams], out_qparams)
    format = q.qparams.format
    if numerics is not None and format.bits == numerics.product_bits == 16:
        return
    if format.is_integer and isinstance(count, int) and not sum_fits_int32(count, format.bits):
        raise ValueError(
            f"a sum of {count} values of q, which has shape {q.shape}, could overflow int32. "
            "Take the mean one axis at a time"
        )


def from_sums(
    q: QTensor,
    total: Callable[[Array], Array],
    count: Array,
    how: Average,
    out_qparams: QParams | None,
    numerics: Numerics,
    per_sum: Callable[[Array], Array] = lambda leaf: leaf,
) -> QTensor | Array:
    """`total(values) / count`. `per_sum` brings a parameter of `q` to the axes of the sums."""
    if has_levels(q.qparams, out_qparams):
        return finish_reals(ratio(total(to_reals(q)), count), None, out_qparams, numerics)
    own = grid(q.qparams, q.shape)
    source, steps = jax.tree.map(per_sum, own), own.steps(materialized(q.values))
    sums = total(steps)
    may_wrap = not isinstance(q.size, int) or not sum_fits_int32(
        q.size // max(sums.size, 1), q.qparams.format.bits
    )
    # A float sum is near enough to tell how often int32 has wrapped.
    wraps = jnp.round((total(as_float(steps)) - as_float(sums)) / 2.0**32) if may_wrap else 0.0
    reals = ratio(product(as_float(sums) + wraps * 2.0**32, source.scale), count)
    out = output_grid(out_qparams, sums.shape)
    if out is None or out_qparams is None:
        return reals
    codes = numerics.mean(sums, count, how, source, out)
    if may_wrap:
        codes = jnp.where(wraps == 0, codes, numerics.quantize(reals, out))
    return QTensor(codes, out_qparams)


@jax.jit(static_argnums=(1, 2, 3, 5, 6))
def _mean(
    q: QTensor,
    axes: tuple[int, ...],
    keepdims: bool,
    how: Average,
    out_qparams: QParams | None,
    numerics: Numerics,
    divides: bool = True,
) -> QTensor | Array:
    count = jnp.asarray(math.prod(q.shape[axis] for axis in axes) if divides else 1, jnp.int32)

    def total(x: Array) -> Array:
        return x.sum(axes, dtype=x.dtype, keepdims=keepdims)

    def per_sum(leaf: Array) -> Array:
        return leaf.max(axes, keepdims=keepdims) if leaf.ndim else leaf

    return from_sums(q, total, count, how, out_qparams, numerics, per_sum)
