"""Layers that take floats and give floats, with weights `(out, in)` of any format."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.core import checks
from jqnn.core.choose import qparams_for_range
from jqnn.core.convert import to_codes
from jqnn.core.formats import format_of
from jqnn.core.layout import Layout
from jqnn.core.qparams import checked_bits
from jqnn.core.qtensor import QTensor, require_qtensor, stacked
from jqnn.core.sharding import placed, spec_of
from jqnn.kernels.runs import SAFE_DEPTH
from jqnn.numerics import runtime
from jqnn.numerics.exact import as_float, bits_of
from jqnn.ops.arguments import codes_or_floats, varies
from jqnn.ops.functions import Ending
from jqnn.ops.products import convolution, general, general_conv
from jqnn.ops.products.matmul import is_static, product_spec


def per_token(
    x: Any, dtype: Any, *, symmetric: bool, bits: Any = None, axes: Sequence[int] = (-1,)
) -> QTensor:
    """Dynamic quantization: the values along `axes` share a range.

    If one of them is not finite their scale is NaN, so that whatever is computed from them is.
    """
    x, dtype = checks.real_array("x", x), format_of(dtype).dtype
    over = checks.axis_indices("axes", tuple(axes), x.ndim)
    return placed(
        lambda x, bits: _per_token(x, bits, dtype, bool(symmetric), over),
        (x, checked_bits(bits, dtype)),
        lambda: spec_of(x),
    )


@jax.jit(static_argnums=(2, 3, 4))
def _per_token(
    x: Array, bits: Array, dtype: Any, symmetric: bool, axes: tuple[int, ...]
) -> QTensor:
    x = as_float(x)
    # Magnitudes are in the order of their bits, where NaN is the largest and cannot get lost.
    peak = (bits_of(x) & 0x7FFFFFFF).max(axes, keepdims=True, initial=0)
    peak = lax.bitcast_convert_type(peak, jnp.float32)
    low, high = -peak, peak
    if not symmetric:
        low, high = (f(x, axes, keepdims=True, initial=0) for f in (jnp.min, jnp.max))
    like = qparams_for_range(low, high, dtype, symmetric=symmetric, bits=bits, axis=0, block_size=1)
    scale, *rest = like.tree_flatten()[0]
    leaves = (jnp.where(jnp.isfinite(peak), scale, np.float32(np.nan)), *rest)
    return to_codes(x, Layout(leaves, x.shape, like).qparams(), runtime("onnx"))


def project(x: Array | QTensor, rows: QTensor, out_sharding: Any = None) -> Array:
    """`x @ rows.T` in float32, for `x` of shape `(..., in)`.

    Float `x` is used as it is. Integer codes meet integer weights in exact int32 sums, one for each
    block of the weight.
    """
    x = codes_or_floats("x", x)
    checks.rank("rows", require_qtensor("rows", rows).data, 2, "(out, in)")
    if x.shape[-1:] != rows.shape[1:]:
        raise ValueError(f"x must have shape (..., {rows.shape[1]}), got {x.shape}")
    axes = ((), tuple(range(x.ndim - 1)), (x.ndim - 1,)), ((), (0,), (1,))
    return placed(
        lambda x, rows: general.contract(x, rows, *axes, "xw"),
        (x, rows),
        lambda: product_spec(x, rows, *axes),
        out_sharding,
    )


def convolve(
    x: Array | QTensor, rows: QTensor, window: Sequence[int], geometry: convolution.Geometry
) -> Array:
    """A convolution whose Flax kernel is given as `kernel.reshape(-1, out).T`, in float32.

    Codes in `x` have their parameters per tensor or per example.
    """
    x, (out, depth) = codes_or_floats("x", x), rows.shape
    channels = x.shape[-1] // geometry.groups
    if depth != np.prod(window) * channels:
        raise ValueError(
            f"rows of shape {rows.shape} are no window {tuple(window)} over {channels} channels"
        )
    if not is_static(x, rows, [1]) or depth > SAFE_DEPTH:
        return general_conv.convolve(x, rows, tuple(window), geometry, 0)
    assert isinstance(x, QTensor)
    kernel, ending = rows.T.reshape(*window, channels, out), Ending.of(None, None, "onnx")

    def run(x: QTensor) -> Any:
        return convolution.convolve(x, kernel, None, geometry, ending)

    if not varies(x, 0):
        return run(x)
    return jax.vmap(run)(stacked(x[:, None]))[:, 0]
