"""The parameters of a layer's weight and bias. A weight's output channels are its last axis."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.core.choose import qparams_for_range
from jqnn.core.convert import quantize, to_codes, to_reals
from jqnn.core.qparams import QParams, fitted
from jqnn.core.qtensor import QTensor
from jqnn.numerics import runtime
from jqnn.numerics.exact import as_float

# A bias is an int32 in steps of (input scale × weight scale). Those steps must be coarse enough
# to reach it with room to spare, and must not be subnormal.
_MOST_BIAS_STEPS = 2.0**29
_LEAST_STEP = 2.0**-100
_CLIPS = (2.0 ** np.linspace(0, -2.5, 41)).astype(np.float32)


def weight_qparams(
    weight: Any,
    bias: Any,
    input_scale: Any,
    *,
    dtype: Any,
    bits: Any,
    symmetric: bool,
    per_channel: bool,
    clip: Any = 1.0,
) -> QParams:
    """Parameters that cover `clip` of the weight's range, or more if it is tiny beside its bias."""
    low, high = _span(weight, bias, input_scale, bits, clip, per_channel)
    axis = -1 if per_channel else None
    return qparams_for_range(low, high, dtype, symmetric=symmetric, axis=axis, bits=bits)


@jax.jit(static_argnames=("dtype", "symmetric", "per_channel"))
def least_error_clip(
    weight: Any, *, dtype: Any, bits: Any, symmetric: bool, per_channel: bool
) -> Array:
    """The `clip` with which rounding to nearest has the least squared error."""
    rows = as_float(weight).reshape(-1, weight.shape[-1])
    coding = {"dtype": dtype, "bits": bits, "symmetric": symmetric, "per_channel": per_channel}

    def error(clip: Array) -> Array:
        qparams = fitted(weight_qparams(rows, None, 1.0, clip=clip, **coding), rows.shape)
        rounded = to_reals(to_codes(rows, qparams, runtime("onnx")))
        return jnp.square(rounded - rows).sum(0 if per_channel else None)

    return jnp.asarray(_CLIPS)[lax.map(error, _CLIPS).argmin(0)]


def quantize_bias(bias: Any, input_qparams: QParams, weight: QTensor) -> QTensor:
    step = as_float(input_qparams.scale) * as_float(weight.qparams.scale)
    return quantize(as_float(bias), QParams(step, dtype="int32", axis=weight.qparams.axis))


@jax.jit(static_argnums=5)
def _span(
    weight: Array, bias: Array | None, input_scale: Any, bits: Any, clip: Any, per_channel: bool
) -> tuple[Array, Array]:
    rows, clip = as_float(weight).reshape(-1, weight.shape[-1]), as_float(clip)
    low, high = rows.min(0, initial=0) * clip, rows.max(0, initial=0) * clip
    reach = jnp.zeros_like(high) if bias is None else abs(as_float(bias))
    least_scale = jnp.maximum(reach / _MOST_BIAS_STEPS, _LEAST_STEP) / as_float(input_scale)
    least_span = least_scale * 2 ** as_float(bits)
    high = jnp.where((high - low < least_span) & ((high > low) | (reach > 0)), least_span, high)
    return (low, high) if per_channel else (low.min(initial=0), high.max(initial=0))
