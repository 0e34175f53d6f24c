"""ONNX's operators that pick values or place them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax
from jax.core import max_dim, min_dim
from jax.errors import InconclusiveDimensionOperation

from jqnn.core import checks
from jqnn.interop.faults import OUT_OF_RANGE, Faults
from jqnn.interop.onnx_in.bounds import NeedsBound
from jqnn.interop.onnx_in.values import Value, is_known, is_symbolic, listed, single, traced
from jqnn.interop.operators import Operator

_TO_THE_END = 2**31 - 2  # exporters write the largest integer of some type
_UPDATES = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min"}


def _position(index: Any, size: Any, lowest: int) -> Any:
    """An end of a slice, counted from the front and kept from `lowest` to `size + lowest`."""
    if isinstance(index, int) and abs(index) >= _TO_THE_END:
        return size + lowest if index > 0 else lowest
    index = index + size if index < 0 else index
    if export.is_symbolic_dim(index) and isinstance(size, int):
        # As in `positions[:length]`, whose result the model goes on to use as of that length.
        try:
            return index if index <= size + lowest else size + lowest
        except InconclusiveDimensionOperation:
            raise NeedsBound(f"{index} <= {size + lowest}") from None
    return min_dim(max_dim(index, lowest), size + lowest)


def _slice(
    x: Value, *inputs: Value, starts: Any = None, ends: Any = None, axes: Any = None
) -> Value:
    steps = None
    if inputs:
        starts, ends, axes, steps = (*inputs, None, None)[:4]
    starts, ends = listed("starts", starts), listed("ends", ends)
    along = list(range(len(starts))) if axes is None else listed("axes", axes)
    strides = [1] * len(starts) if steps is None else listed("steps", steps)
    for axis, start, end, step in zip(
        checks.axis_indices("axes", along, x.ndim), starts, ends, strides, strict=True
    ):
        size, lowest = x.shape[axis], -(step < 0)
        start, end = max_dim(_position(start, size, lowest), 0), _position(end, size, lowest)
        if step < 0:
            x = np.flip(x, axis) if is_known(x) else lax.rev(traced(x), (axis,))
            start, end = size - 1 - start, size - 1 - end
        if is_known(x) and isinstance(start, int) and isinstance(end, int):
            x = x[(slice(None),) * axis + (slice(start, end, abs(step)),)]
        else:
            x = lax.slice_in_dim(traced(x), start, max_dim(start, end), abs(step), axis)
    return x


def _from_front(indices: Value, size: Any) -> Array:
    positions = traced(indices).astype(jnp.int32)
    return jnp.where(positions < 0, positions + jnp.asarray(size, jnp.int32), positions)


def _inside(indices: Value, size: Any, faults: Faults) -> Array:
    faults.note_indices(traced(indices) if is_symbolic(indices) else indices, size, wraps=True)
    return _from_front(indices, size)


def _gather(x: Value, indices: Value, *, faults: Faults, axis: int = 0) -> Value:
    axis = checks.axis_index("axis", axis, x.ndim)
    if is_known(x, indices) and not is_symbolic(indices):
        return np.take(x, indices.reshape(-1), axis).reshape(
            x.shape[:axis] + indices.shape + x.shape[axis + 1 :]
        )
    return jnp.take(traced(x), _inside(indices, x.shape[axis], faults), axis, mode="clip")


def _elements(x: Value, indices: Value, axis: int, faults: Faults) -> Any:
    axis = checks.axis_index("axis", axis, x.ndim)
    others = [lax.broadcasted_iota(jnp.int32, indices.shape, each) for each in range(x.ndim)]
    places = _inside(indices, x.shape[axis], faults)
    return traced(x).at[(*others[:axis], places, *others[axis + 1 :])]


def _gather_elements(x: Value, indices: Value, *, faults: Faults, axis: int = 0) -> Array:
    return _elements(x, indices, axis, faults).get(mode="clip")


def _gather_nd(x: Value, indices: Value, *, faults: Faults, batch_dims: int = 0) -> Array:
    batch = (lax.broadcasted_iota(jnp.int32, indices.shape[:-1], a) for a in range(batch_dims))
    columns = _columns(indices, x.shape[batch_dims:], faults)
    return traced(x).at[(*batch, *columns)].get(mode="clip")


def _columns(indices: Value, sizes: Any, faults: Faults) -> tuple[Array, ...]:
    return tuple(_inside(indices[..., a], sizes[a], faults) for a in range(indices.shape[-1]))


def _scatter_nd(
    x: Value, indices: Value, updates: Value, *, faults: Faults, reduction: str = "none"
) -> Array:
    places = traced(x).at[_columns(indices, x.shape, faults)]
    return getattr(places, _UPDATES[reduction])(traced(updates), mode="clip")


def _scatter_elements(
    x: Value,
    indices: Value,
    updates: Value,
    *,
    faults: Faults,
    axis: int = 0,
    reduction: str = "none",
) -> Array:
    places = _elements(x, indices, axis, faults)
    return getattr(places, _UPDATES[reduction])(traced(updates), mode="clip")


def _one_hot(indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Array:
    count = single("depth", depth)
    count, axis = int(count) if isinstance(count, float) else count, axis % (indices.ndim + 1)
    positions = jnp.expand_dims(_from_front(traced(indices), count), axis)
    shape = (*indices.shape[:axis], count, *indices.shape[axis:])
    off, on = traced(values)
    return jnp.where(positions == lax.broadcasted_iota(jnp.int32, shape, axis), on, off)


OPERATORS = {
    "Slice": Operator(_slice),
    "Gather": Operator(_gather, OUT_OF_RANGE),
    "GatherElements": Operator(_gather_elements, OUT_OF_RANGE),
    "GatherND": Operator(_gather_nd, OUT_OF_RANGE),
    "ScatterND": Operator(_scatter_nd, OUT_OF_RANGE, {"reduction": tuple(_UPDATES)}),
    "ScatterElements": Operator(_scatter_elements, OUT_OF_RANGE, {"reduction": tuple(_UPDATES)}),
    "OneHot": Operator(_one_hot),
}
