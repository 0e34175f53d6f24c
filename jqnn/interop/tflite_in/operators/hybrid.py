"""Dynamic-range layers: floats in and out, with the input rounded to int8 as the model runs."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.interop.arrays import same_rank
from jqnn.interop.tflite_in.step import Step
from jqnn.numerics.exact import divide, pin


def hybrid(
    step: Step,
    kernel: Callable[..., Array],
    x: Array,
    w: QTensor,
    bias: Any,
    axes: tuple[int, ...],
    is_asymmetric: bool,
) -> Array:
    """The values along `axes` share their parameters."""

    def sums(codes: Array) -> Array:
        return kernel(QTensor(codes.astype(jnp.int8), QParams(1.0)), w, None, None, dtype="int32")

    if is_asymmetric:
        codes, scale, zero_point = _asymmetric(x, axes)
        # The sums of the weights alone leave out the padding, as the zero point has to.
        ones = jnp.ones([n if axis in axes else 1 for axis, n in enumerate(x.shape)], jnp.int8)
        total = sums(codes) - jnp.multiply(*same_rank(zero_point.astype(jnp.int32), sums(ones)))
    else:
        codes, scale = _symmetric(x, axes)
        total = sums(codes)
    total, scale, w_scale = same_rank(total, scale, np.asarray(w.qparams.scale))
    y = total.astype(jnp.float32) * (scale * w_scale)
    return step.clamped(y if bias is None else jnp.add(*same_rank(y, bias)))


def _symmetric(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    largest = abs(x).max(axes, keepdims=True)
    largest, limit = jnp.where(largest == 0, 127, largest), jnp.float32(127)
    return jnp.clip(lax.round(x * divide(limit, largest)), -127, 127), divide(largest, limit)


def _asymmetric(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array, Array]:
    low = jnp.minimum(x.min(axes, keepdims=True), 0)
    high = jnp.maximum(x.max(axes, keepdims=True), 0)
    scale = jnp.where(low == high, 1, divide(high - low, jnp.float32(255)))
    zero_point = jnp.clip(lax.round(-128 - low / scale), -128, 127)
    codes = lax.round(zero_point + pin(x * divide(jnp.float32(1), scale)))
    return jnp.clip(codes, -128, 127), scale, zero_point
