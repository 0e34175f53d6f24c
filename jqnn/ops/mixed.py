"""Layers that take floats and give floats, with weights of any format."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jqnn.core.choose import qparams_for_range
from jqnn.core.convert import to_codes, to_reals
from jqnn.core.layout import Layout
from jqnn.core.qtensor import QTensor
from jqnn.kernels.conv import channels_last
from jqnn.numerics import runtime
from jqnn.numerics.exact import as_float


def per_token(
    x: Array, dtype: Any, *, symmetric: bool, bits: Any = None, axes: Sequence[int] = (-1,)
) -> QTensor:
    """Dynamic quantization: the values along `axes` share a range."""
    x = as_float(x)
    low, high = (f(x, tuple(axes), keepdims=True, initial=0) for f in (jnp.min, jnp.max))
    flat = qparams_for_range(
        low.ravel(), high.ravel(), dtype, symmetric=symmetric, bits=bits, axis=0
    )
    leaves = tuple(leaf.reshape(low.shape) for leaf in flat.tree_flatten()[0])
    return to_codes(x, Layout(leaves, x.shape, flat).qparams(), runtime("onnx"))


def project(x: Array | QTensor, rows: QTensor, out_sharding: Any = None) -> Array:
    """`x @ rows.T` in float32."""
    return jnp.matmul(_reals(x), to_reals(rows).T)


def convolve(x: Array | QTensor, rows: QTensor, window: tuple, geometry: Any) -> Array:
    """A convolution whose Flax kernel is given as `kernel.reshape(-1, out).T`."""
    kernel = to_reals(rows).T.reshape(*window, -1, rows.shape[0])
    strides, padding, dilation, gaps, groups = geometry
    return lax.conv_general_dilated(
        _reals(x), kernel, strides, padding, gaps, dilation, channels_last(x.ndim), groups
    )


def _reals(x: Array | QTensor) -> Array:
    return to_reals(x) if isinstance(x, QTensor) else as_float(x)
