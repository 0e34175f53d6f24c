"""Convolution in any number of dimensions."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqnn.core import checks
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.kernels import conv as kernels
from jqnn.kernels.windows import Pairs, extent, window_count
from jqnn.numerics import runtime
from jqnn.numerics.base import Numerics
from jqnn.ops import epilogue
from jqnn.ops.arguments import (
    Padding,
    PerAxis,
    narrow_codes,
    output_grid,
    padding_pairs,
    per_axis,
    require_uniform,
)
from jqnn.ops.functions import Activation, Function, resolve


class Geometry(NamedTuple):
    strides: tuple[int, ...]
    padding: Pairs
    dilation: tuple[int, ...]
    input_dilation: tuple[int, ...]  # zeros between the inputs, for a transposed convolution
    groups: int


def conv(
    x: QTensor,
    w: QTensor,
    bias: Any = None,
    *,
    strides: PerAxis = 1,
    padding: Padding = "VALID",
    dilation: PerAxis = 1,
    groups: int = 1,
    out_qparams: QParams | None = None,
    activation: Activation = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """`activation(convolution(x, w) + bias)`, with exact int32 sums.

    Args:
        x: 8-bit codes of shape `(batch, *space, in)`, quantized per tensor.
        w: 8-bit codes of shape `(*window, in // groups, out)`, per tensor or per output channel.
        bias: Floats or an int32 `QTensor`, of shape `(out,)`.
        strides: The step between windows: one number, or one per spatial axis.
        padding: "VALID", "SAME", a number, or a number or `(before, after)` pair per axis.
        dilation: The step between the taps of a window.
        groups: How many independent sets the channels form.
        out_qparams: The parameters of the result. Without them the result is float32.
        activation: A name, or an elementwise function. It comes before the only rounding.
        numerics: The runtime whose rounding to reproduce.
    """
    x, w = narrow_codes("x", x, 8), narrow_codes("w", w, 8)
    rank = _spatial_rank(x, w, groups)
    strides, dilation = per_axis("strides", strides, rank), per_axis("dilation", dilation, rank)
    extents = list(map(extent, w.shape, dilation))
    pairs = padding_pairs(padding, x.shape[1:-1], extents, strides)
    geometry = Geometry(strides, pairs, dilation, (1,) * rank, groups)

    require_uniform("x", x, range(x.ndim))
    function, arithmetic = resolve(activation), runtime(numerics)
    prepared = epilogue.prepare(
        epilogue.signed_grid(x.qparams, x.shape),
        epilogue.checked_weights(w),
        epilogue.checked_bias(bias, w.shape[-1]),
        output_grid(out_qparams, _output_shape(x, w, geometry)),
        function,
        arithmetic,
    )
    return prepared_conv(x, w, geometry, prepared, function, out_qparams, arithmetic)


def prepared_conv(
    x: QTensor,
    w: QTensor,
    geometry: Geometry,
    prepared: epilogue.Epilogue,
    function: Function | None,
    out_qparams: QParams | None,
    numerics: Numerics,
) -> QTensor | Array:
    def input_sums() -> Array:
        groups = geometry.groups
        sums = _accumulate(x, jnp.ones((*w.shape[:-1], groups), jnp.int8), geometry)
        return sums if groups == 1 else jnp.repeat(sums, w.shape[-1] // groups, axis=-1)

    sums = _accumulate(x, w.values, geometry)
    return epilogue.finish(sums, input_sums, prepared, function, out_qparams, numerics)


@functools.partial(jax.jit, static_argnums=2)
def _accumulate(x: QTensor, w: Array, geometry: Geometry) -> Array:
    # Padding stands for the real value 0, so it holds the zero point.
    zero = epilogue.signed_grid(x.qparams, x.shape).zero_point.astype(jnp.int8).reshape(())
    codes = epilogue.signed(x.values)
    if x.shape[-1] < 16:
        # Fused with the padding, the op before would loop over these few channels, unvectorized.
        codes = lax.optimization_barrier(codes)
    padded = pad_input(codes, zero, geometry)
    sliding = kernels.Sliding(geometry.strides, geometry.dilation, geometry.groups)
    return kernels.conv(padded, epilogue.signed(w), sliding)


def pad_input(x: Array, fill: Array, geometry: Geometry) -> Array:
    spatial = zip(geometry.padding, geometry.input_dilation, strict=True)
    return lax.pad(x, fill, [(0, 0, 0), *((*pair, gap - 1) for pair, gap in spatial), (0, 0, 0)])


def _spatial_rank(x: QTensor, w: QTensor, groups: int) -> int:
    if x.ndim < 3 or x.ndim != w.ndim:
        raise ValueError(
            "x and w must be (batch, *space, in) and (*window, in // groups, out), "
            f"got {x.shape} and {w.shape}"
        )
    inputs, outputs = x.shape[-1], w.shape[-1]
    if inputs % checks.integer("groups", groups, minimum=1) or outputs % groups:
        raise ValueError(
            f"groups={groups} must divide {inputs} input and {outputs} output channels"
        )
    if w.shape[-2] * groups != inputs:
        raise ValueError(
            f"w has shape {w.shape}, so with groups={groups} it reads {w.shape[-2] * groups} "
            f"channels, but x has shape {x.shape}"
        )
    return x.ndim - 2


def _output_shape(x: QTensor, w: QTensor, geometry: Geometry) -> tuple[int, ...]:
    dilated = map(extent, x.shape[1:-1], geometry.input_dilation)
    padded = [size + sum(pair) for size, pair in zip(dilated, geometry.padding, strict=True)]
    space = map(window_count, padded, w.shape, geometry.strides, geometry.dilation)
    return (x.shape[0], *space, w.shape[-1])
