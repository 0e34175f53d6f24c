"""Convolutions written as others that are nearer to XLA's fast kernel. `inner` runs those."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jqnn.kernels.conv_forms import Form, Sliding, output_shape
from jqnn.kernels.lanes import materialized, taps_in_channels
from jqnn.kernels.matmul import in_rows
from jqnn.kernels.windows import extent

WORD = 4  # how many channels one lane of an integer dot product takes
WIDTH = 32  # of the results that the kernel computes together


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
