"""The operators whose weights are packed: convolutions, linear layers and embeddings."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.core.convert import dequantize, quantize
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.interop.arrays import (
    channels_first,
    channels_last,
    flipped_weight,
    float_linear,
    transposed_weight,
)
from jqnn.interop.faults import OUT_OF_RANGE
from jqnn.interop.operators import Operator
from jqnn.interop.torch_in.packed import PackedEmbedding, PackedWeights
from jqnn.interop.torch_in.steps import OpContext
from jqnn.numerics.exact import as_float, fma, pin, product, ratio
from jqnn.ops.products.convolution import Geometry

_SMALLEST_SCALE = np.float32(6.1e-5)  # of a dynamically quantized input


def convolution(
    w: Any,
    strides: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    is_transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> tuple[Any, Geometry]:
    """PyTorch's weight and settings as those of a channels-last convolution."""
    rank = w.ndim - 2
    strides, padding, dilation, output_padding = (
        tuple(np.broadcast_to(sizes, rank).tolist())
        for sizes in (strides, padding, dilation, output_padding)
    )
    ones, space = (1,) * rank, range(2, w.ndim)
    if not is_transposed:
        pairs = tuple((side, side) for side in padding)
        return transposed_weight(w, (*space, 1, 0)), Geometry(
            strides, pairs, dilation, ones, groups
        )
    sides = [d * (k - 1) - p for k, d, p in zip(w.shape[2:], dilation, padding, strict=True)]
    pairs = tuple((side, side + extra) for side, extra in zip(sides, output_padding, strict=True))
    return _flipped(w, groups), Geometry(ones, pairs, dilation, strides, groups)


def _flipped(w: Any, groups: int) -> Any:
    if not isinstance(w, QTensor):
        return flipped_weight(w, groups)
    scale, zero_point = np.asarray(w.qparams.scale), np.asarray(w.qparams.zero_point)
    if scale.ndim:  # every group has the same parameters
        scale, zero_point = np.tile(scale, groups), np.tile(zero_point, groups)
    qparams = QParams(scale, zero_point, w.dtype, axis=-1)
    return QTensor(flipped_weight(np.asarray(w.values), groups), qparams)


def _convolved(call: OpContext, x: QTensor, layer: PackedWeights, out: Any, **stage: Any) -> Any:
    w, geometry = layer.weight, layer.geometry
    if x.ndim < w.ndim:
        w = QTensor(np.asarray(w.values)[:, :, 0], _on_leading_axes(w))
        geometry = tuple(part[1:] if isinstance(part, list) else part for part in geometry)
    kernel, sliding = convolution(w, *geometry)
    return channels_first(
        call.ops.conv(channels_last(x), kernel, layer.bias, out, sliding, **stage)
    )


def _on_leading_axes(w: QTensor) -> QParams:
    axis = w.qparams.axis and w.qparams.axis % w.ndim
    return QParams(w.qparams.scale, w.qparams.zero_point, w.dtype, axis=axis)


def _conv(
    activation: str | None, call: OpContext, x: QTensor, layer: PackedWeights, *_: Any
) -> QTensor:
    return _convolved(call, x, layer, call.out, activation=activation)


def _conv_add(
    is_relu: bool, call: OpContext, x: QTensor, other: QTensor, layer: PackedWeights, *_: Any
) -> Any:
    total = _convolved(call, x, layer, None) + dequantize(other)
    return quantize(jax.nn.relu(total) if is_relu else total, call.out, numerics=call.ops.numerics)


def _linear(activation: Any, call: OpContext, x: QTensor, layer: PackedWeights, *_: Any) -> Any:
    w = transposed_weight(layer.weight, (1, 0))
    return call.ops.linear(x, w, layer.bias, call.out, activation=activation)


def _dynamic_qparams(x: Array, highest: int) -> QParams:
    """Parameters for the range of `x`. PyTorch works them out in float64."""
    below, above = -jnp.minimum(x.min(), 0), jnp.maximum(x.max(), 0)
    large, small = jnp.maximum(below, above), jnp.minimum(below, above)
    span = pin(large + small)
    lost, steps = small - pin(span - large), as_float(highest)
    rough = ratio(span, steps)
    rest = ratio(fma(-rough, steps, span) + lost, steps)
    scale = jnp.where(span == 0, np.float32(0.1), jnp.maximum(rough + rest, _SMALLEST_SCALE))
    share = ratio(below, jnp.where(span == 0, 1, span))
    zero_point = jnp.round(share * steps).astype(jnp.uint8)
    return QParams(scale, zero_point, "uint8")


def _dynamic_linear(
    activation: str | None, call: OpContext, x: Array, layer: PackedWeights, reduces_range: bool
) -> Array:
    is_qnnpack = call.ops.numerics == "torch-qnnpack"  # which ignores `reduce_range`
    qparams = _dynamic_qparams(x, 127 if reduces_range and not is_qnnpack else 255)
    q = quantize(x, qparams, numerics=call.ops.numerics)
    if is_qnnpack or layer.bias is None:
        return _linear(activation, call, q, layer)
    # fbgemm adds the bias without rounding the product first.
    sums = call.ops.linear(q, transposed_weight(layer.weight, (1, 0)), None, None, dtype="int32")
    y = fma(as_float(sums), product(qparams.scale, layer.weight.qparams.scale), layer.bias)
    return jax.nn.relu(y) if activation else y


def _half_linear(is_relu: bool, _: OpContext, x: Array, layer: PackedWeights) -> Array:
    y = float_linear(x, layer.weight.T, layer.bias)
    return jax.nn.relu(y) if is_relu else y


def _embedding(call: OpContext, table: PackedEmbedding, ids: Array, is_pruned: bool) -> Array:
    call.faults.note_indices(ids, len(table.codes), wraps=False)
    codes, scales, offsets = (
        jnp.take(part, ids, 0, mode="clip") for part in (table.codes, table.scales, table.offsets)
    )
    return fma(as_float(codes), scales[..., None], offsets[..., None])


def row(function: Callable[..., Any], *settings: Any, note: str = "") -> Operator:
    return Operator(functools.partial(function, *settings), note)


RELU_FORMS = {"": None, "_relu": "relu"}
_ONEDNN = "Only the onednn engine has it. Can be one step off."
_DYNAMIC = (
    "The input's zero point can be one off if it lies halfway between two codes, as it does for "
    "a range like -c to c."
)
_NO_UNPACKING = {3: "PyTorch cannot read back weights that it packed for qnnpack."}

OPERATORS = {
    **{
        f"quantized::conv{n}d{form}": row(_conv, activation, note=_NO_UNPACKING.get(n, ""))
        for n in (1, 2, 3)
        for form, activation in RELU_FORMS.items()
    },
    "quantized::conv_transpose1d": row(_conv, None),
    "quantized::conv_transpose2d": row(
        _conv,
        None,
        note="Refused where fbgemm loses the weights, as for 2×2 kernels on 8n channels.",
    ),
    "quantized::conv_transpose3d": row(_conv, None, note=_NO_UNPACKING[3]),
    "quantized::conv2d_add": row(_conv_add, False, note=_ONEDNN),
    "quantized::conv2d_add_relu": row(_conv_add, True, note=_ONEDNN),
    "quantized::linear": row(_linear, None),
    "quantized::linear_relu": row(_linear, "relu"),
    "quantized::linear_tanh": row(_linear, "tanh", note=_ONEDNN),
    "quantized::linear_leaky_relu": Operator(
        lambda call, x, layer, *rest: _linear(float(rest[-1]), call, x, layer), _ONEDNN
    ),
    "quantized::linear_dynamic": row(_dynamic_linear, None, note=_DYNAMIC),
    "quantized::linear_relu_dynamic": row(_dynamic_linear, "relu", note=_DYNAMIC),
    "quantized::linear_dynamic_fp16": row(_half_linear, False, note="In float32."),
    "quantized::linear_relu_dynamic_fp16": row(_half_linear, True, note="In float32."),
    "quantized::embedding_byte": Operator(_embedding, OUT_OF_RANGE, {"pruned_weights": (False,)}),
}
