"""Operators that pick values out of a tensor, or make a tensor from a shape."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.core import checks
from jqnn.interop.arrays import take
from jqnn.interop.tflite_in.step import Step, has_open_sizes, on_host


def slice_of(step: Step) -> Any:
    x, sizes = step[0], step.numbers(2)
    if not on_host(step[1]):
        for axis, size in enumerate(sizes):
            step.faults.note_indices(step[1][axis], x.shape[axis] - size + 1, wraps=False)
        return lax.dynamic_slice(x, list(step[1]), sizes)
    spans = zip(step.numbers(1), sizes, strict=True)
    return x[tuple(slice(start, None if size == -1 else start + size) for start, size in spans)]


def strided_slice(step: Step) -> Any:
    def entry(place: int, start: int, stop: int, stride: int) -> Any:
        def has(mask: str) -> bool:
            return bool(step.option(f"{mask}_mask") >> place & 1)

        if has("ellipsis"):
            return ...
        if has("new_axis"):
            return None
        if has("shrink_axis"):
            return 0 if has("begin") else start
        stop += start if step.option("offset") else 0
        return slice(None if has("begin") else start, None if has("end") else stop, stride)

    ranges = zip(*map(step.numbers, (1, 2, 3)), strict=True)
    return step[0][tuple(entry(place, *each) for place, each in enumerate(ranges))]


def dynamic_update_slice(step: Step) -> Array:
    return lax.dynamic_update_slice(step[0], step[1], list(step[2]), allow_negative_indices=False)


def gather(step: Step) -> Any:
    x, indices = step[0], step[1]
    axis, shared = checks.axis_index("axis", step.option("axis"), x.ndim), step.option("batch_dims")
    shared += indices.ndim if shared < 0 else 0
    if not 0 <= shared <= axis:
        raise ValueError(f"batch_dims={shared} must be from 0 to axis={axis}")
    step.faults.note_indices(indices, x.shape[axis], wraps=False)
    if not shared:
        return take(x, indices, axis, step.xp)
    pick: Any = functools.partial(take, axis=axis - shared)
    for _ in range(shared):
        pick = jax.vmap(pick)
    return pick(x, indices)


def gather_nd(step: Step) -> Array:
    for axis in range(step[1].shape[-1]):
        step.faults.note_indices(step[1][..., axis], step[0].shape[axis], wraps=False)
    places = tuple(jnp.moveaxis(step[1].astype(np.int32), -1, 0))
    return jnp.asarray(step[0]).at[places].get(mode="clip")


def embedding_lookup(step: Step) -> Array:
    step.faults.note_indices(step[0], step[1].shape[0], wraps=False)
    table, rows = step.tensor(1), take(step[1], step[0], 0)
    if table.dtype == step.out.dtype:
        return rows
    if table.axis != 0 or table.zero_points.any():
        raise ValueError(f"{table.name!r} must be symmetric, with one scale or one for each row")
    scales = table.scale if table.scales.size <= 1 else take(table.scales, step[0], 0)
    # Early converters labelled symmetric int8 tables uint8.
    return rows.view(np.int8).astype(np.float32) * scales.reshape(-1, *[1] * (rows.ndim - 1))


def one_hot(step: Step) -> Array:
    hot = jax.nn.one_hot(step[0], step.number(1), dtype=bool, axis=step.option("axis"))
    return jnp.where(hot, step[2].reshape(()), step[3].reshape(()))


def shape(step: Step) -> np.ndarray:
    return np.array(step[0].shape, object)


def rank(step: Step) -> np.ndarray:
    return np.array(step[0].ndim, step.dtype)


def broadcast_args(step: Step) -> np.ndarray:
    return np.array(lax.broadcast_shapes(*(tuple(step.numbers(i)) for i in (0, 1))), object)


def fill(step: Step) -> Array:
    return jnp.broadcast_to(step[1].reshape(()), step.numbers(0))


def zeros_like(step: Step) -> Array:
    return jnp.zeros(step[0].shape, step.dtype)


def arange(step: Step) -> Any:
    start, limit, delta = map(step.number, range(3))
    if any(map(has_open_sizes, step.values)):
        return jnp.arange(start, limit, delta, step.dtype)
    step.require_plausible([abs(int((limit - start) / delta))], step.out)
    return np.arange(start, limit, delta).astype(step.dtype)
