"""The graph's ops for mixed layers, which take and give floats but hold their weights as codes.

A weight is a matrix `(out, depth)`, so an output head and an embedding table can be one tensor.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.core.choose import qparams_for_range
from jqnn.core.convert import as_real, has_kernels, to_codes, to_reals
from jqnn.core.qtensor import QTensor
from jqnn.graph.ir import Node
from jqnn.graph.ops.arrays import usable
from jqnn.graph.ops.op import Op
from jqnn.numerics import runtime
from jqnn.numerics.exact import as_float
from jqnn.ops.products import float_io
from jqnn.ops.products.convolution import Geometry
from jqnn.ops.products.general import at_precision


@dataclasses.dataclass(frozen=True)
class InputCoding:
    """The codes of a mixed layer's input. Its fields, in order, are the op's option `codes`."""

    dtype: str
    symmetric: bool
    bits: int | None
    numerics: str

    def rounded(self, x: Array, span: Array | None, axes: Sequence[int] = (-1,)) -> QTensor:
        """With the range in `span`, or else with the range that `x` has over `axes`."""
        coding: dict[str, Any] = {"symmetric": self.symmetric, "bits": self.bits}
        if span is None:
            return float_io.per_token(x, self.dtype, axes=tuple(axes), **coding)
        qparams = qparams_for_range(span[0], span[1], self.dtype, **coding)
        return to_codes(x, qparams, runtime(self.numerics))


def has_span(node: Node) -> bool:
    """Whether it is a mixed layer with a static range for its input."""
    return node.op in ("mixed.linear", "mixed.conv") and node.inputs[5] is not None


def rescaled(x: Array, shift: Array | None, gain: Array | None) -> Array:
    """The input for which a layer's weight was rounded."""
    x = as_float(x)
    x = x if shift is None else x - lax.broadcast_to_rank(shift, x.ndim)
    return x if gain is None else x / lax.broadcast_to_rank(gain, x.ndim)


@jax.jit(static_argnames=("codes", "dtype", "window", "geometry", "precision"))
def _layer(
    x: Array,
    rows: QTensor,
    bias: Array | None,
    shift: Array | None,
    gain: Array | None,
    span: Array | None,
    *,
    codes: tuple[Any, ...] | None,
    dtype: str,
    window: tuple[int, ...] = (),
    geometry: Any = None,
    precision: str | None = None,
) -> Array:
    x = rescaled(x, shift, gain)
    axes = (-1,) if geometry is None else range(1, x.ndim)
    given = x if codes is None else InputCoding(*codes).rounded(x, span, axes)
    is_exact = isinstance(given, QTensor) and has_kernels(given.qparams, rows.qparams)
    with at_precision(None if is_exact else precision):
        if geometry is None:
            y = float_io.project(given, rows)
        else:
            y = float_io.convolve(given, rows, window, Geometry(*geometry))
    return as_real(y if bias is None else y + lax.broadcast_to_rank(bias, y.ndim), usable(dtype))


def _embed(
    indices: Array, table: QTensor, gain: Array | None, *, row: Any, fill: Any, dtype: str
) -> Array:
    """A gather of whole rows, each of shape `row`. Without `fill`, indices are clamped."""
    ids, last = indices[..., 0].astype(jnp.int32), table.shape[0] - 1
    y = rescaled(to_reals(table[jnp.clip(ids, 0, last)]), None, gain)
    if fill is not None:
        y = jnp.where(((ids >= 0) & (ids <= last))[..., None], y, np.float32(fill))
    return as_real(y, usable(dtype)).reshape(*ids.shape, *row)


MIXED_OPS: dict[str, Op] = {
    "mixed.linear": Op(_layer),
    "mixed.conv": Op(_layer),
    "mixed.embed": Op(_embed),
}
