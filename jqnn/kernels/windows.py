"""The geometry of sliding windows, shared by convolution and pooling.

A tap is one position within a window, as in a digital filter.
"""

from collections.abc import Sequence
from typing import Any

from jax import Array, lax
from jax.core import max_dim

Pairs = tuple[tuple[int, int], ...]


def is_at_most(size: Any, limit: int) -> bool:
    """Whether a size is known to be small. A symbolic size counts as large."""
    return isinstance(size, int) and size <= limit


def extent(taps: int, dilation: int) -> int:
    """How many positions a dilated window spans."""
    return (taps - 1) * dilation + 1


def window_count(size: int, taps: int, stride: int, dilation: int) -> int:
    """How many windows fit in an axis that is already padded."""
    return max_dim((size - extent(taps, dilation)) // stride + 1, 0)


def taps_along(x: Array, axis: int, taps: int, stride: int, dilation: int) -> list[Array]:
    """For each position in the window, what it sees as the window slides along `axis`."""
    span = extent(window_count(x.shape[axis], taps, stride, dilation), stride)
    starts = (tap * dilation for tap in range(taps))
    return [lax.slice_in_dim(x, start, start + span, stride, axis) for start in starts]


def all_taps(
    x: Array, window: Sequence[int], strides: Sequence[int], dilation: Sequence[int], first: int
) -> list[Array]:
    """`taps_along` each axis from `first` on, in row-major order of the window."""
    views = [x]
    for axis, geometry in enumerate(zip(window, strides, dilation, strict=True), first):
        views = [tap for view in views for tap in taps_along(view, axis, *geometry)]
    return views
