"""The tensors and quantization parameters of a file that is being written."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jqnn.core.formats import code_range, format_of
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor

FLOAT = np.dtype(np.float32)


class Unsupported(Exception):
    """The format cannot express an op with these options or types. The message says why."""


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    """`shape` and `dtype` are those in jqnn's graph. Sizes may be JAX's symbolic dimensions.

    In the file, its axis `i` is the axis `order[i]` of `shape`. So a writer can postpone a
    transpose until an op needs one order.
    """

    source: str | np.ndarray  # its name, or the content of a constant
    shape: tuple[Any, ...]
    dtype: np.dtype
    order: tuple[int, ...]
    params: "Params | None" = None  # if it holds codes

    @classmethod
    def of(cls, source: str | np.ndarray, like: Any) -> "Tensor":
        """One in the natural order, with the shape and type of `like`."""
        return cls(source, tuple(like.shape), like.dtype, tuple(range(len(like.shape))))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return bool(jnp.issubdtype(self.dtype, jnp.floating))

    @property
    def is_empty(self) -> bool:
        return any(is_static(size) and size == 0 for size in self.shape)

    @property
    def content(self) -> Any:
        """A constant's values in the natural order, or else None."""
        return None if isinstance(self.source, str) else self.source.transpose(self.places)

    @property
    def places(self) -> tuple[int, ...]:
        """Where each axis of `shape` lies in the file."""
        return tuple(self.order.index(axis) for axis in range(self.ndim))

    def stored(self, per_axis: Sequence[Any]) -> list[Any]:
        """A setting for each axis of `shape`, as one for each axis in the file."""
        return [per_axis[axis] for axis in self.order]

    def held_in(self, name: str, order: Sequence[int] | None = None) -> "Tensor":
        return self.replace(source=name, order=self.order if order is None else tuple(order))

    def replace(self, **changes: Any) -> "Tensor":
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True, eq=False)
class Params:
    """A `QParams` whose scale and zero point may be computed when the model runs."""

    scale: Tensor
    zero_point: Tensor
    low: np.ndarray  # the range of the codes
    high: np.ndarray
    axis: int | None = None
    block_size: int | None = None

    @property
    def dtype(self) -> np.dtype:
        return self.zero_point.dtype

    @property
    def is_uniform(self) -> bool:
        return self.scale.ndim == 0

    @property
    def is_constant(self) -> bool:
        return self.scale.content is not None and self.zero_point.content is not None


def integer_codes(dtype: Any) -> np.dtype:
    """The type that holds a format's codes. Narrow integers take a byte, and are clipped."""
    if not format_of(dtype).is_integer:
        raise Unsupported(f"only a layer's weights and inputs can be written as {dtype}")
    return format_of(dtype).codes


def constant(content: Any) -> Any:
    """An array or a `QTensor` as a `Tensor`, and a `QParams` as `Params`."""
    if isinstance(content, QTensor):
        return constant(content.values).replace(params=constant(content.qparams))
    if isinstance(content, QParams):
        dtype = integer_codes(content.dtype)
        low, high = code_range(content.dtype, np.asarray(content.bits), content.narrow)
        zero_point = np.asarray(content.zero_point)
        if zero_point.dtype != dtype:
            zero_point = np.clip(np.round(zero_point), low, high).astype(dtype)
        layout = (None, None) if content.scale.size == 1 else (content.axis, content.block_size)
        leaves = (np.asarray(leaf) for leaf in (content.scale, zero_point, low, high))
        scale, zero_point, low, high = (x.reshape(()) if x.size == 1 else x for x in leaves)
        return Params(constant(scale), constant(zero_point), low, high, *layout)
    array = np.asarray(content)
    return Tensor.of(array, array)


def is_static(*sizes: Any) -> bool:
    return all(isinstance(size, int) for size in sizes)
