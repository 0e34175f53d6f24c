"""Quantizing the weight and bias of a layer."""

from typing import Any

import numpy as np

from jqnn.core.choose import qparams_for_range
from jqnn.core.convert import quantize
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor

# A bias is an int32 in steps of (input scale × weight scale). Those steps must be coarse enough
# to reach it with room to spare, and must not be subnormal.
_MOST_BIAS_STEPS = 2.0**29
_LEAST_STEP = 2.0**-100


def weight_qparams(
    weight: np.ndarray, bias: np.ndarray | None, input_scale: float, settings: Any
) -> QParams:
    """Parameters that cover the weight, widened where it is too small beside its bias."""
    rows = weight.reshape(-1, weight.shape[-1]).astype(np.float32, copy=False)
    low, high = rows.min(0, initial=0), rows.max(0, initial=0)
    reach = np.zeros_like(high) if bias is None else np.abs(bias)
    least_scale = np.maximum(reach.astype(np.float64) / _MOST_BIAS_STEPS, _LEAST_STEP) / input_scale
    least_span = least_scale * 2**settings.bits
    is_tiny = (high - low < least_span) & ((high > low) | (reach > 0))
    high = np.where(is_tiny, least_span, high).astype(np.float32)
    axis = -1 if settings.granularity == "channel" else None
    if axis is None:
        low, high = np.array(low.min(initial=0)), np.array(high.max(initial=0))
    return qparams_for_range(
        low, high, settings.dtype, symmetric=settings.symmetric, axis=axis, bits=settings.bits
    )


def quantize_bias(bias: np.ndarray, input_qparams: QParams, weight: QTensor) -> QTensor:
    step = np.asarray(input_qparams.scale) * np.asarray(weight.qparams.scale)
    return quantize(bias.astype(np.float32), QParams(step, dtype="int32", axis=weight.qparams.axis))
