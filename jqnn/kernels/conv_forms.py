"""The ways to compute a convolution. Each gives the same sums.

`x` is `(batch, *space, in)` and already padded; `w` is `(*window, in // groups, out)`. A form
that takes `inner` writes the convolution as one nearer to XLA's fast kernel, and `inner` runs that.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jqnn.kernels.lanes import materialized, taps_in_channels
from jqnn.kernels.matmul import BATCHED, WORD, in_rows, int8_dot, matmul
from jqnn.kernels.reductions import added
from jqnn.kernels.windows import all_taps, extent, window_count

WIDTH = 32  # of the results that the kernel computes together


class Sliding(NamedTuple):
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


Form = Callable[[Array, Array, Sliding], Array]


def output_shape(x: Array, w: Array, sliding: Sliding) -> tuple[int, ...]:
    space = map(window_count, x.shape[1:-1], w.shape, sliding.strides, sliding.dilation)
    return (x.shape[0], *space, w.shape[-1])


def sum_type(x: Array) -> Any:
    return jnp.float32 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int32


def channels_last(rank: int) -> lax.ConvDimensionNumbers:
    activations, weights = (
        (0, rank - 1, *range(1, rank - 1)),
        (rank - 1, rank - 2, *range(rank - 2)),
    )
    return lax.ConvDimensionNumbers(activations, weights, activations)


def plain_conv(x: Array, w: Array, sliding: Sliding, dtype: Any = None) -> Array:
    """The convolution as XLA does it unaided."""
    return lax.conv_general_dilated(
        x,
        w,
        sliding.strides,
        "VALID",
        rhs_dilation=sliding.dilation,
        dimension_numbers=channels_last(x.ndim),
        feature_group_count=sliding.groups,
        precision="default" if sum_type(x) == jnp.int32 else None,  # for floats the caller sets it
        preferred_element_type=dtype or sum_type(x),
    )


def windows_in_rows(x: Array, window: Sequence[int], sliding: Sliding) -> Array:
    """`(batch, *positions, groups, depth)`: each window, copied into a row for each group."""
    strides, dilation, groups = sliding
    patches = materialized(x).reshape(*x.shape[:-1], groups, x.shape[-1] // groups)
    for axis in reversed(range(len(window))):
        if window[axis] * strides[axis] > 1:
            patches = taps_in_channels(
                patches, axis + 1, window[axis], strides[axis], dilation[axis]
            )
    return patches


def as_matmul(x: Array, w: Array, sliding: Sliding) -> Array:
    """Copy each window into a row, and multiply matrices: one product per group."""
    patches = windows_in_rows(x, w.shape[:-2], sliding)
    features, groups = w.shape[-1], sliding.groups
    *positions, _, depth = patches.shape
    if groups == 1:
        return matmul(patches.reshape(*positions, depth), w.reshape(depth, features))
    rows = patches.reshape(math.prod(positions), groups, depth).swapaxes(0, 1)
    columns = w.reshape(depth, groups, features // groups).swapaxes(0, 1)
    return int8_dot(rows, columns, BATCHED).swapaxes(0, 1).reshape(*positions, features)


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
    weights = materialized(w.astype(sum_type(x))).reshape(
        len(views), *(1,) * (x.ndim - 1), features
    )
    return added(view.astype(sum_type(x)) * weights[tap] for tap, view in enumerate(views))


def as_one_row(inner: Form, x: Array, w: Array, sliding: Sliding) -> Array:
    flat = Sliding((1, *sliding.strides), (1, *sliding.dilation), 1)
    return inner(x[:, None], w[None], flat).squeeze(1)


def with_rows_joined(inner: Form, x: Array, w: Array, sliding: Sliding) -> Array:
    """Drop one rank: the last axis' taps join the channels, and its positions the axis before.

    The weights stay as they lie. That axis must have a stride of 1.
    """
    *window, taps, _, features = w.shape
    (*strides, stride), (*dilation, step), _ = sliding
    stacked = taps_in_channels(x, x.ndim - 2, taps, stride, step)
    *leading, height, width, depth = stacked.shape
    sums = inner(
        materialized(stacked).reshape(*leading, height * width, depth),
        w.reshape(*window, depth, features),
        Sliding(tuple(strides), (*dilation[:-1], dilation[-1] * width), 1),
    )
    return sums.reshape(output_shape(x, w, sliding))


def with_depth_in_channels(inner: Form, x: Array, w: Array, sliding: Sliding) -> Array:
    """Drop one rank: the first axis' taps join the channels, and its positions join the batch."""
    taps, *window, channels, features = w.shape
    strides, dilation, _ = sliding
    stacked = taps_in_channels(x, 1, taps, strides[0], dilation[0])
    batch, depth, *rest = stacked.shape
    sums = inner(
        materialized(stacked).reshape(batch * depth, *rest),
        jnp.moveaxis(w, 0, -3).reshape(*window, taps * channels, features),
        Sliding(strides[1:], dilation[1:], 1),
    )
    return sums.reshape(output_shape(x, w, sliding))


def with_whole_words(inner: Form, x: Array, w: Array, sliding: Sliding) -> Array:
    """Add zero channels up to a multiple of `WORD`."""
    return inner(_grown(x, -1, -x.shape[-1] % WORD), _grown(w, -2, -x.shape[-1] % WORD), sliding)


def with_strides_in_channels(inner: Form, x: Array, w: Array, sliding: Sliding) -> Array:
    """Widen few channels: each block of one stride by one stride counts as one position.

    It takes two axes and no dilation.
    """
    (rows, columns), (batch, *space, features) = sliding.strides, output_shape(x, w, sliding)
    reach = [-(-taps // stride) for taps, stride in zip(w.shape, sliding.strides, strict=False)]
    height, width = (count + taps - 1 for count, taps in zip(space, reach, strict=True))
    x = _grown(_grown(x, 1, height * rows - x.shape[1]), 2, width * columns - x.shape[2])
    w = _grown(_grown(w, 0, -w.shape[0] % rows), 1, -w.shape[1] % columns)
    blocks = materialized(x).reshape(batch, height, rows, width, columns * x.shape[-1])
    return inner(
        jnp.concatenate([blocks[:, :, row] for row in range(rows)], -1),
        w.reshape(reach[0], rows, reach[1], -1).swapaxes(1, 2).reshape(*reach, -1, features),
        Sliding((1, 1), (1, 1), 1),
    )


def with_pixels_joined(inner: Form, x: Array, w: Array, sliding: Sliding) -> Array:
    """Widen few channels: neighbours along the last axis count as one position.

    Each result of a position gets the weights shifted to its own place, among zeros.
    """
    *window, taps, channels, features = w.shape
    (*strides, stride), (*dilation, step), _ = sliding
    *leading, width, _ = output_shape(x, w, sliding)
    least = WORD // math.gcd(channels * stride, WORD)
    results = least * -(-WIDTH // (least * max(channels * stride, features)))
    inputs, count, span = results * stride, -(-width // results), extent(taps, step)
    reach = -(-(inputs - stride + span) // inputs)
    shifts = range(0, inputs, stride)
    shifted = [_grown(w, -3, reach * inputs - span - shift, shift, step - 1) for shift in shifts]
    padded = materialized(_grown(x, -2, (count + reach - 1) * inputs - x.shape[-2]))
    sums = inner(
        padded.reshape(*x.shape[:-2], count + reach - 1, inputs * channels),
        jnp.concatenate(shifted, -1).reshape(*window, reach, inputs * channels, -1),
        Sliding((*strides, 1), (*dilation, 1), 1),
    )
    return sums.reshape(*leading, count * results, features)[..., :width, :]


def with_groups_joined(inner: Form, x: Array, w: Array, sliding: Sliding) -> Array:
    """One ungrouped convolution for each few groups, whose weights lie along a diagonal."""
    (*window, channels, features), groups = w.shape, sliding.groups
    width = features // groups
    divisors = (n for n in range(1, groups) if groups % n == 0)
    joined = next((n for n in divisors if n * width >= WIDTH), groups)
    count, ungrouped = groups // joined, sliding._replace(groups=1)
    blocks = jnp.moveaxis(w.reshape(*window, 1, channels, count, joined * width), -2, 0)
    rows, columns = (
        lax.broadcasted_iota(jnp.int32, (joined, 1, joined * width), a) for a in (0, 2)
    )
    is_own = lax.broadcast_to_rank(rows == columns // width, blocks.ndim)
    weights = jnp.where(is_own, blocks, jnp.int8(0)).reshape(count, *window, joined * channels, -1)
    if count == 1:
        return inner(x, weights[0], ungrouped)
    parts = in_rows(
        jnp.moveaxis(materialized(x).reshape(*x.shape[:-1], count, joined * channels), -2, 0)
    )
    sums = lax.map(lambda pair: inner(pair[0], pair[1], ungrouped), (parts, weights))
    return materialized(in_rows(jnp.moveaxis(sums, 0, -2))).reshape(output_shape(x, w, sliding))


def _grown(x: Array, axis: int, after: int, before: int = 0, between: int = 0) -> Array:
    widths = [(0, 0, 0)] * x.ndim
    widths[axis] = (before, after, between)
    return lax.pad(x, jnp.int8(0), widths)
