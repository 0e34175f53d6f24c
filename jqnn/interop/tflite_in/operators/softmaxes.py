"""SOFTMAX and LOG_SOFTMAX. On codes, both are in fixed point throughout."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.interop.tflite_in.operators.fixed import bit_length, logarithm, multiplier
from jqnn.interop.tflite_in.step import LITERT, Step
from jqnn.numerics.fixed_point import exp_of_negative, multiply, one_over_one_plus, shift_right


class _Row(NamedTuple):
    gaps: Array  # Q5: how far each value lies below the largest
    is_near: Array  # whether that fits
    powers: Array  # Q0: the exponentials of the gaps
    total: Array  # Q12: their sum


def _row(step: Step, scale: float) -> _Row:
    factor, codes = multiplier(min(scale * 2**26, 2**31 - 1)), step[0].astype(jnp.int32)
    steps = codes - codes.max(-1, keepdims=True)
    is_near, gaps = -steps <= jnp.int32(31 << 26) >> jnp.maximum(factor.shift, 0), factor(steps)
    powers = jnp.where(is_near, exp_of_negative(gaps), 0)
    return _Row(gaps, is_near, powers, shift_right(powers, 12).sum(-1, jnp.int32, keepdims=True))


def _codes(step: Step, steps: Array) -> Array:
    """From steps above the lowest code. The kernels never read the result's scale."""
    info = np.iinfo(step.dtype)
    return (jnp.clip(steps, 0, info.max - info.min) + info.min).astype(step.dtype)


def softmax(step: Step) -> Any:
    beta = step.option("beta", 0.0)
    if not step.has_codes:
        return jax.nn.softmax(step[0] * beta)
    if step.tensor(0).type == "int16":
        q = QTensor(step[0], QParams(step.tensor(0).scale * np.float32(beta), 0, np.int16))
        return LITERT.softmax(q, -1, QParams(2.0**-15, 0, np.int16))
    source, scale = step.tensor(0), float(step.tensor(0).scale) * beta
    if float(np.float32(scale)) == scale and not step.has_wide_codes:  # the op takes a float32
        q = QTensor(step[0], QParams(scale, source.zero_point, source.dtype))
        return LITERT.softmax(q, -1, QParams(1 / 256, np.iinfo(step.dtype).min, step.dtype))
    row = _row(step, scale)
    length = bit_length(row.total)
    shares = multiply(row.powers, one_over_one_plus(row.total << 32 - length & 2**31 - 1))
    shift = length + 11 - 8 * step.dtype.itemsize
    return _codes(step, jnp.where(shift > 31, 0, shift_right(shares, jnp.minimum(shift, 31))))


def log_softmax(step: Step) -> Any:
    if not step.has_codes:
        return jax.nn.log_softmax(step[0])
    row = _row(step, float(step.tensor(0).scale))
    # The codes are sixteenths, so they end at -16.
    steps = shift_right(jnp.maximum(row.gaps, -17 << 26) - logarithm(row.total), 22)
    return _codes(step, jnp.where(row.is_near, steps + 255, 0))
