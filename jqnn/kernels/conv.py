"""int8 × int8 → int32 convolution of any rank, channels last.

`x` is `(batch, *space, in)` and already padded; `w` is `(*window, in // groups, out)`.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jqnn.kernels.matmul import matmul
from jqnn.kernels.windows import all_taps, is_at_most, taps_along, window_count

_CACHE_BYTES = 1_000_000


class Sliding(NamedTuple):
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int


Form = Callable[[Array, Array, Sliding], Array]


def conv(x: Array, w: Array, sliding: Sliding) -> Array:
    """The convolution, in the form that suits the shapes and the platform."""
    shape = (x.shape[0], *_output_space(x, w, sliding), w.shape[-1])
    if 0 in shape or 0 in w.shape:
        return jnp.zeros(shape, jnp.int32)
    if w.shape[-2] == 1 and sliding.groups > 1:
        return depthwise(x, w, sliding)
    return lax.platform_dependent(
        x,
        w,
        cpu=functools.partial(on_cpu, sliding=sliding),
        # Other back ends lack an int8 convolution with int32 sums, but all have the matmul.
        default=functools.partial(as_matmul, sliding=sliding),
    )


def on_cpu(x: Array, w: Array, sliding: Sliding) -> Array:
    return _cpu_form(x, w, sliding)(x, w, sliding)


def _cpu_form(x: Array, w: Array, sliding: Sliding) -> Form:
    """XLA's fast CPU kernel takes only 2-D, ungrouped convolutions of 4n input channels."""
    *window, channels, features = w.shape
    if sliding.groups > 1 or math.prod(window) == 1:
        return as_matmul
    if len(window) == 1:
        return _as_one_row
    if len(window) > 2:
        return _with_depth_in_channels
    if max(channels, features) <= 16:
        return as_matmul  # XLA declines that kernel for so few channels
    if w.size > _CACHE_BYTES and is_at_most(_output_space(x, w, sliding)[-1], 8):
        return as_matmul  # that kernel reads all the weights again for each short row
    return _with_whole_words if channels % 4 else plain_conv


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
    patches = x.reshape(*x.shape[:-1], groups, channels)
    for axis in reversed(range(len(window))):
        taps = taps_along(patches, axis + 1, window[axis], strides[axis], dilation[axis])
        patches = jnp.concatenate(taps, axis=-1)
    *positions, _, depth = patches.shape
    if groups == 1:
        return matmul(patches.reshape(*positions, depth), w.reshape(depth, features))
    rows = patches.reshape(math.prod(positions), groups, depth).swapaxes(0, 1)
    columns = w.reshape(depth, groups, features // groups).swapaxes(0, 1)
    sums = jnp.matmul(rows, columns, preferred_element_type=jnp.int32)
    return sums.swapaxes(0, 1).reshape(*positions, features)


def depthwise(x: Array, w: Array, sliding: Sliding) -> Array:
    """A sum of shifted slices, which XLA fuses into one vector loop."""
    *window, _, features = w.shape
    if features != sliding.groups:
        x = jnp.repeat(x, features // sliding.groups, axis=-1)
    views = all_taps(x, window, sliding.strides, sliding.dilation, first=1)
    weights = w.reshape(len(views), *(1,) * (x.ndim - 1), features).astype(jnp.int32)
    products = (view.astype(jnp.int32) * weights[tap] for tap, view in enumerate(views))
    return functools.reduce(jnp.add, products)


def _as_one_row(x: Array, w: Array, sliding: Sliding) -> Array:
    flat = Sliding((1, *sliding.strides), (1, *sliding.dilation), 1)
    return on_cpu(x[:, None], w[None], flat).squeeze(1)


def _with_depth_in_channels(x: Array, w: Array, sliding: Sliding) -> Array:
    """Drop one rank: the first axis' taps join the channels, and its positions join the batch."""
    taps, *window, channels, features = w.shape
    strides, dilation, _ = sliding
    stacked = jnp.concatenate(taps_along(x, 1, taps, strides[0], dilation[0]), axis=-1)
    batch, depth, *rest = stacked.shape
    weights = jnp.moveaxis(w, 0, -3).reshape(*window, taps * channels, features)
    sums = on_cpu(
        stacked.reshape(batch * depth, *rest), weights, Sliding(strides[1:], dilation[1:], 1)
    )
    return sums.reshape(batch, depth, *sums.shape[1:])


def _with_whole_words(x: Array, w: Array, sliding: Sliding) -> Array:
    """Add zero channels up to a multiple of 4, which one VNNI lane takes at a time."""
    none, extra = (0, 0), (0, -x.shape[-1] % 4)
    x, w = jnp.pad(x, (none, none, none, extra)), jnp.pad(w, (none, none, extra, none))
    return plain_conv(x, w, sliding)


def _output_space(x: Array, w: Array, sliding: Sliding) -> tuple[int, ...]:
    return tuple(map(window_count, x.shape[1:-1], w.shape, sliding.strides, sliding.dilation))
