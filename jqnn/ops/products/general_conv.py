"""Convolution with a weight of any format and granularity."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqnn.core.convert import to_reals
from jqnn.core.layout import Layout
from jqnn.core.qparams import grid
from jqnn.core.qtensor import QTensor
from jqnn.kernels.conv import of_floats
from jqnn.kernels.conv_forms import Sliding, by_taps, channels_last, windows_in_rows
from jqnn.kernels.lanes import is_plain, materialized
from jqnn.kernels.transposed import spaced
from jqnn.kernels.wide import from_digits
from jqnn.kernels.windows import extent, is_at_most, window_count
from jqnn.numerics.exact import as_float
from jqnn.numerics.platforms import if_accelerator
from jqnn.ops.arguments import varies
from jqnn.ops.products.general import operand, products
from jqnn.ops.products.matrix import Matrix, as_matrix
from jqnn.ops.products.precision import float_precision

_FEW_POSITIONS = 16
_MOST_TAPS = 64
_CACHED_WEIGHTS, _SHORT_ROW = 250_000, 16  # XLA reads all weights again for each row of results


@jax.jit(static_argnums=(2, 3, 4, 5))
@functools.partial(jax.checkpoint, static_argnums=(2, 3, 4, 5))
def convolve(
    x: Array | QTensor,
    w: QTensor,
    window: tuple[int, ...],
    geometry: Any,
    out_axis: int,
    half: str | None,
) -> Array:
    """In float32. Without `out_axis`, the first or last, `w` is in the order of a Flax kernel.

    The backward pass decodes the weight again.
    """
    strides, padding, dilation, gaps, groups = geometry
    (inputs, scale), sliding = operand(x, w, range(1, x.ndim)), Sliding(strides, dilation, groups)
    out, first = w.shape[out_axis], int(out_axis == 0)
    spread = [
        extent(n, gap) + sum(p) for n, gap, p in zip(x.shape[1:], gaps, padding, strict=False)
    ]
    positions = (x.shape[0], *map(window_count, spread, window, strides, dilation))
    if 0 in positions or 0 in w.shape:
        return jnp.zeros((*positions, out), jnp.float32)

    def padded(x: Array) -> Array:
        return materialized(spaced(materialized(x), jnp.zeros((), x.dtype), padding, gaps))

    def by_rows(x: Array, w: QTensor) -> Array:
        patches = materialized(windows_in_rows(padded(x), window, sliding))
        matrix = as_matrix(w, (), (out_axis % w.ndim,), range(first, w.ndim - 1 + first))
        if groups == 1:
            return products(patches.squeeze(-2), matrix, half=half)
        stack = _grouped(matrix, out, patches.shape[-1], groups)
        y = products(jnp.moveaxis(patches, -2, 0), stack, half=half)
        return jnp.moveaxis(y, 0, -2).reshape(*positions, out)

    def decoded(x: Array, w: QTensor) -> tuple[Array, Array]:
        # Tied to the input, only one layer's weight is decoded at a time.
        x, w = lax.optimization_barrier((x, w))
        return x, (to_reals(w).T if first else to_reals(w)).reshape(*window, -1, out)

    def plain(x: Array, w: QTensor, dtype: Any = None) -> Array:
        x, kernel = decoded(x.astype(dtype or x.dtype), w)
        settings = strides, padding, gaps, dilation, channels_last(x.ndim), groups
        y = lax.conv_general_dilated(
            x, kernel.astype(x.dtype), *settings, precision=float_precision()
        )
        return as_float(y)

    def on_cpu(x: Array, w: QTensor) -> Array:
        is_large = math.prod(w.shape) > _CACHED_WEIGHTS and positions[-1] <= _SHORT_ROW
        if groups == 1 and (is_large or math.prod(window) == 1):
            return by_rows(x, w)  # which neither transposes the weight, nor decodes it whole
        x, kernel = decoded(x, w)
        with jax.default_matmul_precision(float_precision()):
            return of_floats(padded(x), kernel, sliding)

    if scale is not None:
        is_depthwise = 1 < groups == x.shape[-1] and math.prod(window) <= _MOST_TAPS
        if is_depthwise and not any(varies(w, a) for a in range(first, w.ndim - 1 + first)):
            return _by_taps(padded(inputs), w, window, sliding, first) * scale
        return by_rows(inputs, w) * scale
    if groups == 1 and is_at_most(math.prod(positions), _FEW_POSITIONS):
        return by_rows(inputs, w)

    def other(x: Array, w: QTensor) -> Array:
        # Decoded weights need the range of float32, which float16 lacks.
        in_bfloat16 = functools.partial(plain, dtype=jnp.bfloat16)
        return if_accelerator(in_bfloat16, plain, x, w) if half else plain(x, w)

    if max(gaps) > 1 or not is_plain(inputs, w):
        return other(inputs, w)
    return lax.platform_dependent(inputs, w, cpu=on_cpu, default=other)


def _by_taps(x: Array, w: QTensor, window: tuple[int, ...], sliding: Sliding, first: int) -> Array:
    """A depthwise convolution of steps. Those of 16 bits go in two digits, so sums fit int32."""
    own = grid(w.qparams, w.shape)
    steps = own.steps(w.values)
    kernel = (steps.T if first else steps).reshape(*window, 1, -1)
    digits = [x] if x.dtype == jnp.int16 else [x & 255, x >> 8]
    sums = from_digits([by_taps(digit.astype(jnp.int16), kernel, sliding) for digit in digits])
    return sums * lax.broadcast_to_rank(as_float(own.scale).ravel(), sums.ndim)


def _grouped(w: Matrix, out: int, depth: int, groups: int) -> Matrix:
    """A stack with a matrix for each group."""
    values, shape = w.stored.values, (groups, out // groups, depth)
    qparams = Layout.of(w.qparams, (out, depth)).reshape(shape).qparams(stack=1)
    return Matrix(qparams, (values.T if w.is_transposed else values).reshape(shape), None, False)
