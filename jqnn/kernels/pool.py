"""Maxima and sums over sliding windows. Each setting has one entry per axis of `x`."""

import functools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.kernels.lanes import materialized
from jqnn.kernels.windows import Pairs, all_taps, extent, is_at_most, window_count
from jqnn.numerics.platforms import if_cpu

# Up to here, slices that XLA fuses into one vector loop beat `reduce_window` several times over.
_MOST_SLICES = 64


class Pooling(NamedTuple):
    window: tuple[int, ...]
    strides: tuple[int, ...]
    padding: Pairs
    dilation: tuple[int, ...]

    @property
    def axes(self) -> tuple[int, ...]:
        """The axes that are pooled, strided or padded."""
        settings = enumerate(zip(self.window, self.strides, self.padding, strict=True))
        return tuple(axis for axis, own in settings if own != (1, 1, (0, 0)))


def plain_window_max(x: Array, pooling: Pooling) -> Array:
    window, strides, padding, dilation = pooling
    return lax.reduce_window(x, _lowest(x), lax.max, window, strides, padding, None, dilation)


def window_max(x: Array, pooling: Pooling) -> Array:
    padded = _pad(x, _lowest(x), pooling)
    if not _suits_slices(padded, pooling):
        return plain_window_max(x, pooling)
    return if_cpu(
        lambda: functools.reduce(jnp.maximum, _slices(padded, pooling)),
        lambda: plain_window_max(x, pooling),
    )


def plain_window_sum(x: Array, pooling: Pooling) -> Array:
    window, strides, padding, dilation = pooling
    zero = np.zeros((), x.dtype)
    return lax.reduce_window(x, zero, lax.add, window, strides, padding, None, dilation)


def window_sum(x: Array, pooling: Pooling) -> Array:
    """Sums in row-major order of the window, so that floats round as in a runtime's loop."""
    padded = _pad(x, np.zeros((), x.dtype), pooling)
    if _suits_slices(padded, pooling):
        return functools.reduce(jnp.add, _slices(padded, pooling))
    shape = _output_shape(padded, pooling)
    if 0 in shape or jnp.issubdtype(x.dtype, jnp.integer):
        return plain_window_sum(x, pooling)
    spans = list(map(extent, shape, pooling.strides))

    def add_tap(tap: Array, total: Array) -> Array:
        position = jnp.unravel_index(tap, pooling.window)
        starts = [index * step for index, step in zip(position, pooling.dilation, strict=True)]
        view = lax.dynamic_slice(padded, starts, spans)
        return total + lax.slice(view, (0,) * x.ndim, spans, pooling.strides)

    return lax.fori_loop(0, math.prod(pooling.window), add_tap, jnp.zeros(shape, x.dtype))


def _lowest(x: Array) -> np.ndarray:
    is_integer = jnp.issubdtype(x.dtype, jnp.integer)
    return np.array(jnp.iinfo(x.dtype).min if is_integer else -np.inf, x.dtype)


def _pad(x: Array, fill: np.ndarray, pooling: Pooling) -> Array:
    return lax.pad(x, fill, [(low, high, 0) for low, high in pooling.padding])


def _output_shape(padded: Array, pooling: Pooling) -> tuple[int, ...]:
    return tuple(map(window_count, padded.shape, pooling.window, pooling.strides, pooling.dilation))


def _suits_slices(padded: Array, pooling: Pooling) -> bool:
    is_small = is_at_most(math.prod(pooling.window), _MOST_SLICES)
    return is_small and 0 not in _output_shape(padded, pooling)


def _slices(padded: Array, pooling: Pooling) -> list[Array]:
    if jnp.issubdtype(padded.dtype, jnp.integer):
        padded = materialized(padded)
    return all_taps(padded, pooling.window, pooling.strides, pooling.dilation, first=0)
