"""Operators that rearrange values. As in the runtime, they copy codes and read no scale."""

import itertools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.interop.tflite_in.step import Step, every_code
from jqnn.numerics.tables import rounded


def reshape(step: Step) -> Any:
    x, given, shape = step[0], step.optional(1), step.option("new_shape", ())
    if given is not None and given.ndim == 1:
        shape = step.numbers(1)
    y = x.reshape(() if shape == (0,) else shape)  # how old files write a scalar
    if isinstance(x.size, int) != isinstance(y.size, int):  # JAX would only fail when it runs
        raise ValueError(f"the shape {x.shape} does not always fit {y.shape}")
    return y


def squeeze(step: Step) -> Any:
    return step[0].squeeze(
        tuple({a % step[0].ndim for a in step.option("squeeze_dims", ())}) or None
    )


def expand_dims(step: Step) -> Any:
    return step.xp.expand_dims(step[0], step.number(1))


def along_axes(name: str, step: Step) -> Any:
    """NumPy's function of that name."""
    return getattr(step.xp, name)(step[0], step.numbers(1))


def repeated(name: str, step: Step) -> Array:
    """The same in JAX, since the result may be too large to hold."""
    return getattr(jnp, name)(step[0], step.numbers(1))


def concatenation(step: Step) -> Any:
    parts = [_rescaled(step, index) for index in range(len(step.values))]
    xp = jnp if step.out.type == "uint8" else step.xp
    return xp.concatenate(parts, step.option("axis"))


def pack(step: Step) -> Any:
    return step.xp.stack(step.values, step.option("axis"))


def _rescaled(step: Step, index: int) -> Any:
    """A part of a concatenation in the result's parameters. Only uint8 is rescaled."""
    part, out = step.tensor(index), step.out
    if step.has_wide_codes or not (step.has_codes and part.is_quantized and out.is_quantized):
        return step[index]
    if (part.scale, part.zero_point) == (out.scale, out.zero_point):
        return step[index]
    if out.type != "uint8":
        raise ValueError(f"{part.name!r} must have the scale and zero point of the result")
    ratio = part.scale * (1 / out.scale)
    steps = every_code(part).astype(np.float32) * ratio - part.zero_point * ratio
    return step.look_up(rounded(steps) + out.zero_point, index)


def unpack(step: Step) -> list[Any]:
    return list(step.xp.moveaxis(step[0], step.option("axis"), 0))


def split(step: Step) -> list[Any]:
    return step.xp.split(step[1], len(step.node.outputs), step.number(0))


def split_v(step: Step) -> list[Any]:
    x, sizes, axis = step[0], step.numbers(1), step.number(2)
    rest = x.shape[axis] - sum(sizes) - 1
    ends = list(itertools.accumulate(rest if size == -1 else size for size in sizes))
    return step.xp.split(x, ends[:-1], axis)


def pad(step: Step) -> Array:
    value = step.optional(2)
    fill = _zero(step) if value is None else value.reshape(())
    return jnp.pad(step[0], _pairs(step, 1), constant_values=fill)


def mirror_pad(step: Step) -> Array:
    pairs, mode = _pairs(step, 1), step.option("mode", "REFLECT").lower()
    if any(max(pair) > size for pair, size in zip(pairs, step[0].shape, strict=True)):
        raise ValueError(f"the padding {pairs} is wider than the shape {step[0].shape}")
    return jnp.pad(step[0], pairs, mode)


def _pairs(step: Step, index: int) -> list[tuple[int, int]]:
    numbers = step.numbers(index)
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def _zero(step: Step) -> Any:
    return step.dtype.type(step.out.zero_point if step.out.is_quantized else 0)


def depth_to_space(step: Step) -> Any:
    (n, h, w, _), block = step[0].shape, step.option("block_size")
    blocks = step[0].reshape(n, h, w, block, block, -1)
    return blocks.transpose(0, 1, 3, 2, 4, 5).reshape(n, h * block, w * block, -1)


def space_to_depth(step: Step) -> Any:
    (n, h, w, c), block = step[0].shape, step.option("block_size")
    blocks = step[0].reshape(n, h // block, block, w // block, block, c)
    return blocks.transpose(0, 1, 3, 2, 4, 5).reshape(n, h // block, w // block, -1)


def space_to_batch(step: Step) -> Array:
    blocks = step.numbers(1)
    x = jnp.pad(step[0], [(0, 0), *_pairs(step, 2), (0, 0)], constant_values=_zero(step))
    n, *space, c = x.shape
    counts = [size // block for size, block in zip(space, blocks, strict=True)]
    x = x.reshape(n, *_interleaved(counts, blocks), c)
    order = (*range(2, x.ndim - 1, 2), 0, *range(1, x.ndim - 1, 2), x.ndim - 1)
    return x.transpose(order).reshape(-1, *counts, c)


def batch_to_space(step: Step) -> Any:
    (n, *counts, c), blocks = step[0].shape, step.numbers(1)
    rank, n = len(blocks), n // math.prod(blocks)
    order = (rank, *_interleaved(range(rank + 1, 2 * rank + 1), range(rank)), 2 * rank + 1)
    space = [count * block for count, block in zip(counts, blocks, strict=True)]
    x = step[0].reshape(*blocks, n, *counts, c).transpose(order).reshape(n, *space, c)
    crops = zip(space, _pairs(step, 2), strict=True)
    return x[:, *(slice(before, size - after) for size, (before, after) in crops)]


def _interleaved(first: Any, second: Any) -> list[int]:
    return [item for pair in zip(first, second, strict=True) for item in pair]
