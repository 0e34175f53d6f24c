"""A layer's input as the rows that its weight multiplies: tokens, or a convolution's windows."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.kernels.transposed import spaced
from jqnn.kernels.windows import window_count
from jqnn.numerics.exact import as_float
from jqnn.ops.products.convolution import Geometry


def pick(
    shape: tuple[int, ...],
    window: tuple[int, ...],
    geometry: Any,
    choose: Callable[[int], np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """Sample a layer's positions, and find the row of its padded input that each tap reads there.

    `choose(count)` returns the indices of the sampled positions, out of `count`.
    """
    if geometry is None:
        outputs, steps, taps = [math.prod(shape[:-1])], [1], np.zeros(1, int)
    else:
        like = jax.ShapeDtypeStruct(shape, np.float32)
        batch, *space, _ = jax.eval_shape(lambda x: padded(x, geometry), like).shape
        outputs = [batch, *map(window_count, space, window, geometry.strides, geometry.dilation)]
        spans = np.array([math.prod(space[axis:]) for axis in range(len(space) + 1)])
        steps = spans * (1, *geometry.strides)
        taps = spans[1:] * geometry.dilation @ np.indices(window).reshape(len(window), -1)
    chosen = choose(count := math.prod(outputs))
    starts: Any = np.dot(steps, np.unravel_index(chosen, outputs)) if count else chosen
    return chosen.astype(np.int32), (starts[:, None] + taps).astype(np.int32)


def gathered(x: Array, picked: Array, geometry: Geometry | None) -> Array:
    """The rows at the `picked` positions, as `(positions, taps, channels)`."""
    return padded(as_float(x), geometry).reshape(-1, x.shape[-1])[picked]


def with_extremes(x: Any, picked: np.ndarray, geometry: Geometry | None) -> np.ndarray:
    """Do `gathered` on the host, with each example's channel extremes as two more taps.

    A convolution's input has one range for each example, and these taps make a row span it.
    """
    x = np.asarray(x, np.float32)
    if geometry is None:
        return x.reshape(-1, x.shape[-1])[picked]
    if any(map(any, geometry.padding)) or set(geometry.input_dilation) != {1}:
        x = np.asarray(padded(x, geometry))
    flat = x.reshape(len(x), -1, x.shape[-1])
    extremes = np.stack([flat.min(1), flat.max(1)], 1)[picked[:, 0] // flat.shape[1]]
    return np.concatenate([flat.reshape(-1, x.shape[-1])[picked], extremes], 1)


def by_group(rows: Any, groups: int) -> Any:
    """`(positions, taps, channels)` as `(groups, positions, depth)`, in the order of a weight."""
    count, taps, channels = rows.shape
    split = rows.reshape(count, taps, groups, channels // groups).transpose(2, 0, 1, 3)
    return split.reshape(groups, count, taps * channels // groups)


@jax.jit
def magnitudes(rows: Array) -> Array:
    """The root mean square of each row, even where its squares would leave float32."""
    flat = rows.reshape(len(rows), -1)
    peak = abs(flat).max(1, keepdims=True)
    return peak[:, 0] * jnp.sqrt(jnp.square(flat / jnp.where(peak > 0, peak, 1)).mean(1))


@jax.jit(static_argnums=1)
def padded(x: Array, geometry: Geometry | None) -> Array:
    if geometry is None:
        return x
    return spaced(x, jnp.float32(0), geometry.padding, geometry.input_dilation)
