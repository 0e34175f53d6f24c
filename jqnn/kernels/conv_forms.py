"""The ways to compute a convolution. Each gives the same sums.

`x` is `(batch, *space, in)` and already padded; `w` is `(*window, in // groups, out)`.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jqnn.kernels.lanes import materialized, taps_in_channels
from jqnn.kernels.matmul import matmul
from jqnn.kernels.runs import added
from jqnn.kernels.windows import all_taps, window_count


class Sliding(NamedTuple):
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


Form = Callable[[Array, Array, Sliding], Array]


def output_shape(x: Array, w: Array, sliding: Sliding) -> tuple[int, ...]:
    space = map(window_count, x.shape[1:-1], w.shape, sliding.strides, sliding.dilation)
    return (x.shape[0], *space, w.shape[-1])


def channels_last(rank: int) -> lax.ConvDimensionNumbers:
    activations, weights = (
        (0, rank - 1, *range(1, rank - 1)),
        (rank - 1, rank - 2, *range(rank - 2)),
    )
    return lax.ConvDimensionNumbers(activations, weights, activations)


def plain_conv(x: Array, w: Array, sliding: Sliding) -> Array:
    """The convolution as XLA does it unaided."""
    return lax.conv_general_dilated(
        x,
        w,
        sliding.strides,
        "VALID",
        rhs_dilation=sliding.dilation,
        dimension_numbers=channels_last(x.ndim),
        feature_group_count=sliding.groups,
        preferred_element_type=jnp.int32,
    )


def as_matmul(x: Array, w: Array, sliding: Sliding) -> Array:
    """Copy each window into a row, and multiply matrices: one product per group."""
    *window, channels, features = w.shape
    strides, dilation, groups = sliding
    patches = materialized(x).reshape(*x.shape[:-1], groups, channels)
    for axis in reversed(range(len(window))):
        if window[axis] * strides[axis] > 1:
            patches = taps_in_channels(
                patches, axis + 1, window[axis], strides[axis], dilation[axis]
            )
    *positions, _, depth = patches.shape
    if groups == 1:
        return matmul(patches.reshape(*positions, depth), w.reshape(depth, features))
    rows = patches.reshape(math.prod(positions), groups, depth).swapaxes(0, 1)
    columns = w.reshape(depth, groups, features // groups).swapaxes(0, 1)
    sums = jnp.matmul(rows, columns, preferred_element_type=jnp.int32)
    return sums.swapaxes(0, 1).reshape(*positions, features)


def by_taps(x: Array, w: Array, sliding: Sliding) -> Array:
    """A sum of shifted slices, which XLA fuses into one vector loop with the epilogue.

    It takes one group, or one input channel in each.
    """
    *window, channels, features = w.shape
    if 1 < sliding.groups < features:
        x = jnp.repeat(x, features // sliding.groups, axis=-1)
    views = all_taps(materialized(x), window, sliding.strides, sliding.dilation, first=1)
    if channels > 1:
        views = [view[..., c : c + 1] for view in views for c in range(channels)]
    weights = materialized(w.astype(jnp.int32)).reshape(len(views), *(1,) * (x.ndim - 1), features)
    return added(view.astype(jnp.int32) * weights[tap] for tap, view in enumerate(views))
