"""Convolution with a weight of any format and granularity."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqnn.core.convert import to_reals
from jqnn.core.layout import Layout
from jqnn.core.qtensor import QTensor
from jqnn.kernels.conv_forms import channels_last
from jqnn.kernels.transposed import spaced
from jqnn.kernels.windows import all_taps, extent, is_at_most, window_count
from jqnn.ops.products.general import Matrix, as_matrix, float_precision, operand, products

_FEW_POSITIONS = 16


@jax.jit(static_argnums=(2, 3, 4))
@functools.partial(jax.checkpoint, static_argnums=(2, 3, 4))
def convolve(
    x: Array | QTensor, w: QTensor, window: tuple[int, ...], geometry: Any, out_axis: int
) -> Array:
    """In float32. Without `out_axis`, the first or last, `w` is in the order of a Flax kernel.

    The backward pass decodes the weight again.
    """
    strides, padding, dilation, gaps, groups = geometry
    inputs, scale = operand(x, w, range(1, x.ndim))
    out, first = w.shape[out_axis], int(out_axis == 0)
    spread = [
        extent(n, gap) + sum(p) for n, gap, p in zip(x.shape[1:], gaps, padding, strict=False)
    ]
    positions = (x.shape[0], *map(window_count, spread, window, strides, dilation))
    if 0 in positions or 0 in w.shape:
        return jnp.zeros((*positions, out), jnp.float32)
    if scale is None and (groups > 1 or not is_at_most(math.prod(positions), _FEW_POSITIONS)):
        # Tied to the input, only one layer's weight is decoded at a time.
        inputs, w = lax.optimization_barrier((inputs, w))
        kernel = (to_reals(w).T if first else to_reals(w)).reshape(*window, -1, out)
        numbers, precision = channels_last(x.ndim), float_precision()
        return lax.conv_general_dilated(
            inputs, kernel, strides, padding, gaps, dilation, numbers, groups, precision=precision
        )

    padded = spaced(inputs, jnp.zeros((), inputs.dtype), padding, gaps)
    split = padded.reshape(*padded.shape[:-1], groups, x.shape[-1] // groups)
    patches = jnp.concatenate(all_taps(split, window, strides, dilation, first=1), -1)
    matrix = as_matrix(w, (), (out_axis % w.ndim,), range(first, w.ndim - 1 + first))
    if groups == 1:
        y = products(patches[..., 0, :], matrix)
    else:
        y = jnp.moveaxis(
            products(
                jnp.moveaxis(patches, -2, 0), _grouped(matrix, out, patches.shape[-1], groups)
            ),
            0,
            -2,
        )
    y = y.reshape(*positions, out)
    return y if scale is None else y * scale


def _grouped(w: Matrix, out: int, depth: int, groups: int) -> Matrix:
    """A stack with a matrix for each group."""
    values = QTensor.tree_unflatten(w.spare, (w.data, w.qparams)).values
    shape = (groups, out // groups, depth)
    qparams = Layout.of(w.qparams, (out, depth)).reshape(shape).qparams(stack=1)
    return Matrix(qparams, (values.T if w.is_transposed else values).reshape(shape), None, False)
