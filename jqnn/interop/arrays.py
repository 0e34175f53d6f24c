"""Float ops and layout changes that several importers share. Windows are channels-last."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.core import checks
from jqnn.core.qparams import with_axis
from jqnn.core.qtensor import QTensor
from jqnn.graph.calls import call
from jqnn.kernels.pool import Pooling, plain_window_max, plain_window_sum
from jqnn.ops.pooling import window_sizes
from jqnn.ops.products.convolution import Geometry


def float_conv(x: Array, w: Any, bias: Any, geometry: Geometry) -> Array:
    return call("conv", x, w, bias, geometry=geometry, dtype=str(x.dtype), precision=None)


def float_linear(x: Array, w: Any, bias: Any) -> Array:
    return call("linear", x, w, bias, dtype=str(x.dtype), precision=None)


def max_pool(x: Any, pooling: Pooling) -> Any:
    """Of an array, or of a tensor that is quantized as a whole."""
    if isinstance(x, QTensor):
        return QTensor(plain_window_max(x.values, pooling), x.qparams)
    return plain_window_max(x, pooling)


def window_mean(x: Array, pooling: Pooling, counts_padding: bool, overhang: Any = None) -> Array:
    sizes = window_sizes(x.shape, pooling, counts_padding, overhang)
    return plain_window_sum(x, pooling) / sizes.astype(x.dtype)


def normalized(x: Array, axes: Any, epsilon: Any, centres: bool = True) -> list[Array]:
    """With its mean and inverse deviation."""
    mean = x.mean(axes, keepdims=True)
    x = x - mean if centres else x
    inverse = lax.rsqrt(jnp.square(x).mean(axes, keepdims=True) + epsilon)
    return [x * inverse, mean, inverse]


def group_normalized(x: Array, groups: int, epsilon: float) -> Array:
    """Of `(batch, channels, *space)`."""
    batch, channels, *space = x.shape
    grouped = x.reshape(batch, groups, channels // groups * math.prod(space))
    return normalized(grouped, 2, epsilon)[0].reshape(x.shape)


def cumsum(x: Array, axis: int, *, exclusive: int, reverse: int) -> Array:
    axis = checks.axis_index("axis", axis, x.ndim)
    if exclusive:
        shift = (-1, 1, 0) if reverse else (1, -1, 0)
        widths = [shift if each == axis else (0, 0, 0) for each in range(x.ndim)]
        x = lax.pad(x, np.zeros((), x.dtype), widths)
    return lax.cumsum(x, axis, bool(reverse))


def cast(x: Any, dtype: Any) -> Array:
    """As in ONNX Runtime and PyTorch on x86, a float becomes an int32 first, and then wraps."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if not (checks.is_float(x) and jnp.issubdtype(dtype, jnp.integer)):
        return x.astype(dtype)
    through = np.iinfo(np.int64 if dtype.itemsize > 4 else np.int32)
    x = x if x.dtype.itemsize > 2 else x.astype(np.float32)
    whole = jnp.where(abs(x) < -float(through.min), x.astype(through.dtype), through.min)
    if dtype.kind == "u" and dtype.itemsize == through.dtype.itemsize:
        return jnp.where(x > 0, x.astype(dtype), whole.astype(dtype))
    return whole.astype(dtype)


def take(x: Any, indices: Any, axis: int, xp: Any = jnp) -> Any:
    """An index past either end picks that end."""
    return xp.take(x, indices.astype(np.int32), axis, mode="clip")


def pixel_shuffle(x: Array, factor: int) -> Array:
    """Each run of `factor**2` channels becomes a square of pixels. Channels come first."""
    *batch, channels, height, width = x.shape
    blocks = x.reshape(*batch, channels // factor**2, factor, factor, height, width)
    spread = jnp.moveaxis(blocks, (-4, -3), (-3, -1))
    return spread.reshape(*batch, channels // factor**2, height * factor, width * factor)


def transposed_weight(w: Any, order: Sequence[int]) -> Any:
    """A constant stays one, where `jax.numpy` would trace the step."""
    if checks.is_traced(w) or not isinstance(w, QTensor):
        return w.transpose(order)
    if w.qparams.block_size is not None:
        with jax.ensure_compile_time_eval():
            return w.transpose(order)
    axis = w.qparams.axis
    qparams = w.qparams if axis is None else with_axis(w.qparams, list(order).index(axis % w.ndim))
    return QTensor(np.asarray(w.values).transpose(order), qparams)


def flipped_weight(w: Any, groups: int) -> Any:
    """From `(in, out // groups, *window)` to `(*reversed window, in // groups, out)`."""
    inputs, width, *window = w.shape
    split = w[(..., *[slice(None, None, -1)] * len(window))].reshape(groups, -1, width, *window)
    moved = transposed_weight(split, (*range(3, split.ndim), 1, 0, 2))
    return moved.reshape(*window, inputs // groups, groups * width)


def same_rank(*tensors: Any) -> list[Any]:
    """Ready to broadcast, however strict JAX is set to be."""
    rank = max(x.ndim for x in tensors)
    return [x.reshape((1,) * (rank - x.ndim) + x.shape) if x.ndim else x for x in tensors]


def channels_last(x: Any) -> Any:
    return x.transpose(0, *range(2, x.ndim), 1)


def channels_first(x: Any) -> Any:
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))
