"""Resizing pictures. Where each value comes from is worked out on the host, as the kernels do."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.interop.tflite_in.step import Step
from jqnn.numerics.exact import pin
from jqnn.numerics.fixed_point import shift_right
from jqnn.numerics.tables import rounded

_FRACTION_BITS = 10  # of a position, in the kernel for int8 and int16


class _Neighbour(NamedTuple):
    """One of the two neighbours of every position along an axis."""

    indices: np.ndarray
    weights: np.ndarray


def nearest(step: Step) -> Any:
    x, offset = step[0], 0.5 * step.option("half_pixel_centers")
    for axis, size, wanted in _axes(step):
        positions = (np.arange(wanted, dtype=np.float32) + offset) * _ratio(step, size, wanted)
        indices = rounded(positions) if step.option("align_corners") else np.floor(positions)
        x = _take(x, indices, axis)
    return x


def bilinear(step: Step) -> Array:
    if step.out.type == "int16":  # the sums need 36 bits, so each byte has its own
        x = step[0].astype(np.int32)
        high, low = (_weighted(step, byte, _fixed_neighbours) for byte in (x >> 8, x & 255))
        is_negative = (high + (low >> 8) < 0).astype(np.int32)
        return (high + (low - is_negative >> 8) + 2**11 >> 12).astype(step.dtype)
    if step.out.type == "int8":
        y = _weighted(step, step[0], _fixed_neighbours)
        return shift_right(y, 2 * _FRACTION_BITS).astype(step.dtype)
    y = _weighted(step, step[0], _float_neighbours)
    return (y + 0.5).astype(step.dtype) if step.has_codes else y


def _weighted(
    step: Step, x: Any, neighbours: Callable[..., tuple[_Neighbour, _Neighbour]]
) -> Array:
    rows, columns = (neighbours(step, size, wanted) for _, size, wanted in _axes(step))
    # The order of the products and of the sums decides the ties of uint8.
    terms = [
        _take(_take(x, row.indices, 1), column.indices, 2).astype(row.weights.dtype)
        * row.weights.reshape(1, -1, 1, 1)
        for column in columns
        for row in rows
    ]
    weights = [column.weights.reshape(1, 1, -1, 1) for column in columns for _ in rows]
    held = pin if step.out.type == "uint8" else jnp.asarray
    first, *rest = (held(held(term) * w) for term, w in zip(terms, weights, strict=True))
    return sum(rest, first)


def _axes(step: Step) -> list[tuple[int, int, int]]:
    (n, h, w, c), (height, width) = step[0].shape, step.numbers(1)
    if min(height, width) < 1:
        raise ValueError(f"the size {(height, width)} must be positive")
    step.require_plausible((n, height, width, c), step.out)
    return [(1, h, height), (2, w, width)]


def _take(x: Any, indices: np.ndarray, axis: int) -> Array:
    return jnp.take(x, np.clip(indices, 0, x.shape[axis] - 1).astype(np.int32), axis, mode="clip")


def _spans(step: Step, size: int, wanted: int) -> tuple[int, int]:
    return (size - 1, wanted - 1) if step.option("align_corners") and wanted > 1 else (size, wanted)


def _ratio(step: Step, size: int, wanted: int) -> np.float32:
    old, new = _spans(step, size, wanted)
    return np.float32(old) / np.float32(new)


def _float_neighbours(step: Step, size: int, wanted: int) -> tuple[_Neighbour, _Neighbour]:
    offset = 0.5 * step.option("half_pixel_centers")
    positions = (np.arange(wanted, dtype=np.float32) + offset) * _ratio(step, size, wanted) - offset
    below = np.maximum(np.floor(positions), 0)
    return _Neighbour(below, 1 - (positions - below)), _Neighbour(
        np.ceil(positions), positions - below
    )


def _fixed_neighbours(step: Step, size: int, wanted: int) -> tuple[_Neighbour, _Neighbour]:
    (old, new), one = _spans(step, size, wanted), 1 << _FRACTION_BITS
    stride = (one * old + new // 2) // new
    offset = stride // 2 - one // 2 if step.option("half_pixel_centers") else 0
    positions = np.arange(wanted, dtype=np.int32) * stride + offset
    below = np.maximum(positions // one, 0)
    past = positions - one * below
    return _Neighbour(below, one - past), _Neighbour(-(-positions // one), past)
