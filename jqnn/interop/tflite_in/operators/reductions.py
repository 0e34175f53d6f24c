"""Pools, reductions along axes, and the normalizations that divide by one."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jqnn.core import checks
from jqnn.interop import arrays
from jqnn.interop.tflite_in.operators.fixed import inverse_sqrt, multiplier
from jqnn.interop.tflite_in.operators.layers import window_padding
from jqnn.interop.tflite_in.step import LITERT, Step
from jqnn.kernels.pool import Pooling
from jqnn.numerics.fixed_point import Multiplier
from jqnn.ops.pooling import spatial_pooling


def max_pool(step: Step) -> Array:
    return step.clamped(arrays.max_pool(step[0], _pooling(step)))


def average_pool(step: Step) -> Array:
    if not step.has_codes:
        return step.clamped(arrays.window_mean(step[0], _pooling(step), False))
    # The kernel averages codes, and reads no scale.
    q = step.q(0)
    return step.clamped(LITERT.avg_pool(q, _pooling(step), False, q.qparams).values)


def l2_pool(step: Step) -> Array:
    return step.clamped(jnp.sqrt(arrays.window_mean(jnp.square(step[0]), _pooling(step), False)))


def _pooling(step: Step) -> Pooling:
    window = step.option("filter_height"), step.option("filter_width")
    strides = step.option("stride_h"), step.option("stride_w")
    axes = zip(step[0].shape[1:-1], window, strides, strict=True)
    padding = [window_padding(step, *axis) for axis in axes]
    return spatial_pooling(window, strides, padding, (1, 1), ceil_mode=False)[0]


def reduce(name: str, step: Step) -> Any:
    """NumPy's reduction of that name."""
    y = getattr(step.xp, name)(step[0], _axes(step), keepdims=bool(step.option("keep_dims")))
    return y if step.is_constant else y.astype(step.dtype)


def mean(step: Step) -> Any:
    if not step.has_codes:
        return reduce("mean", step)
    return LITERT.mean(step.q(0), _axes(step), step.option("keep_dims"), step.out.qparams)


def total(step: Step) -> Any:
    if not step.has_codes:
        return reduce("sum", step)
    keepdims = bool(step.option("keep_dims"))
    sums = jnp.sum(step.centred(0), _axes(step), jnp.int32, keepdims=keepdims)
    return step.codes(multiplier(step.tensor(0).scale, over=step.out.scale)(sums))


def _axes(step: Step) -> tuple[int, ...]:
    rank = step[0].ndim
    return tuple(sorted({checks.axis_index("axis", a, rank) for a in step.numbers(1) if rank}))


def index_of(name: str, step: Step) -> Array:
    return getattr(jnp, name)(step[0], step.number(1)).astype(step.dtype)


def top_k(step: Step) -> list[Array]:
    values, indices = lax.top_k(step[0], step.number(1))
    return [values, indices.astype(step.node.outputs[1].dtype)]


def cumsum(step: Step) -> Array:
    exclusive, reverse = step.option("exclusive"), step.option("reverse")
    return arrays.cumsum(step[0], step.number(1), exclusive=exclusive, reverse=reverse)


def l2_normalization(step: Step) -> Array:
    if not step.has_codes:
        norm = jnp.sqrt(jnp.square(step[0]).sum(-1, keepdims=True))
        return step[0] / jnp.maximum(norm, 1e-6)
    steps = step.centred(0)
    mantissa, shift = inverse_sqrt(jnp.sum(steps * steps, -1, jnp.int32, keepdims=True))
    if step.out.type == "uint8":
        return step.codes(Multiplier(mantissa, shift)(steps << 7))
    return step.codes(Multiplier(mantissa, shift + 7)(steps))
