"""How quantization parameters are rearranged when their tensor is reshaped or indexed."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.core.qparams import QParams, fitted, spread

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """The parameters of a tensor, as leaves of its rank with length 1 where values share them."""

    leaves: tuple[Array, ...]
    shape: Shape  # of the tensor
    like: QParams  # for the type of the codes
    block: tuple[int, int] | None = None  # an axis, and how many of its values share an entry

    @classmethod
    def of(cls, qparams: QParams, shape: Shape, name: str = "qparams") -> Self:
        qparams = fitted(qparams, shape, name)
        leaves = qparams.tree_flatten()[0]
        if qparams.axis is None or qparams.block_size is None:
            ranked = (lax.broadcast_to_rank(spread(qparams, x, shape), len(shape)) for x in leaves)
            return cls(tuple(ranked), shape, qparams)
        axis = qparams.axis % len(shape)
        is_blocked = qparams.block_size > 1 and qparams.scale.shape[axis] != 1
        return cls(leaves, shape, qparams, (axis, qparams.block_size) if is_blocked else None)

    def varies(self, axis: int) -> bool:
        return self.leaves[0].shape[axis] != 1

    def qparams(self, stack: int = 0) -> QParams:
        """The simplest parameters with this layout, whose first `stack` axes are stack axes."""
        rank, sizes = len(self.shape), self.leaves[0].shape
        varying = [axis for axis in range(stack, rank) if self.varies(axis)]
        block = self.block or ((varying[-1], 1) if len(varying) > 1 else None)
        if self.block is not None:
            sizes = tuple(sizes[a] if a == self.block[0] else self.shape[a] for a in range(rank))
        sizes = (*self.shape[:stack], *sizes[stack:])
        kept = sizes if block else (*sizes[:stack], *(sizes[axis] for axis in varying))
        leaves = [jnp.broadcast_to(leaf, sizes).reshape(kept) for leaf in self.leaves]
        axis = (block[0] if block else varying[0]) - rank if varying else None
        static = (self.like.dtype, axis, block and block[1], self.like.narrow, len(kept) - stack)
        return QParams.tree_unflatten(static, leaves)

    def moved(self, move: Callable[[Array], Array], shape: Shape, block_axis: int = 0) -> Self:
        block = self.block and (block_axis, self.block[1])
        return type(self)(tuple(map(move, self.leaves)), shape, self.like, block)

    def resized(self, shape: Shape) -> Self:
        """For a tensor that differs only in axes along which nothing varies."""
        return dataclasses.replace(self, shape=shape)

    def unblocked(self) -> Self:
        """With an entry for each value of a block."""
        if self.block is None:
            return self
        axis, size = self.block
        repeated = (jnp.repeat(leaf, size, axis) for leaf in self.leaves)
        leaves = (lax.slice_in_dim(leaf, 0, self.shape[axis], axis=axis) for leaf in repeated)
        return type(self)(tuple(leaves), self.shape, self.like)

    def along(self, axis: int, move: Callable[[Array], Array], shape: Shape) -> Self:
        """After a move that rearranges `axis` alone."""
        if not self.varies(axis):
            return self.resized(shape)
        block_axis = self.block[0] if self.block else 0
        return (self.unblocked() if axis == block_axis else self).moved(move, shape, block_axis)

    def transpose(self, order: Sequence[int]) -> Self:
        block_axis = list(order).index(self.block[0]) if self.block else 0
        shape = tuple(self.shape[axis] for axis in order)
        return self.moved(lambda leaf: leaf.transpose(order), shape, block_axis)

    def reshape(self, shape: Shape) -> Self:
        if 0 in shape:  # with no values, any parameters will do
            plain = zip((1, 0, self.like.format.bits), self.leaves, strict=True)
            leaves = tuple(jnp.full((1,) * len(shape), value, x.dtype) for value, x in plain)
            return type(self)(leaves, shape, self.like)
        sizes, before, after, block_axis = self.leaves[0].shape, list[int](), list[int](), 0
        for old, new in _groups(self.shape, shape):
            if self.block and self.block[0] in old:
                if len(old) > 1 or len(new) > 1:
                    return self.unblocked().reshape(shape)
                before.append(sizes[old[0]])
                after.append(sizes[old[0]])
                block_axis = new[0]
            else:
                varies = any(map(self.varies, old))
                before += [self.shape[axis] if varies else 1 for axis in old]
                after += [shape[axis] if varies else 1 for axis in new]
        return self.moved(lambda x: jnp.broadcast_to(x, before).reshape(after), shape, block_axis)

    def index(self, key: Sequence[Any], shape: Shape) -> Self:
        """After NumPy indexing. `key` has one entry for each axis, and any Nones and Ellipsis."""
        axes = iter(range(len(self.shape)))
        entries = [(e, None if e is None or e is Ellipsis else next(axes)) for e in key]
        block_axis = 0
        if self.block is not None:
            entry = next(entry for entry, axis in entries if axis == self.block[0])
            if not isinstance(entry, slice) or entry != slice(None):
                return self.unblocked().index(key, shape)
            dummy = np.zeros([2 if axis == self.block[0] else 1 for axis in range(len(self.shape))])
            block_axis = dummy[tuple(map(_first, key))].shape.index(2)
        own = tuple(e if axis is None or self.varies(axis) else _first(e) for e, axis in entries)
        return self.moved(lambda leaf: leaf[own], shape, block_axis)


def _first(entry: Any) -> Any:
    """What an index is for an axis of length 1."""
    if entry is None or entry is Ellipsis:
        return entry
    return (
        slice(None) if isinstance(entry, slice) else np.zeros((1,) * getattr(entry, "ndim", 0), int)
    )


def _groups(old: Shape, new: Shape) -> Iterator[tuple[range, range]]:
    """The smallest runs of axes that hold the same elements before and after a reshape."""
    i = j = 0
    while i < len(old) or j < len(new):
        ends = [(a, b) for a in range(i, len(old) + 1) for b in range(j, len(new) + 1)][1:]
        fitting = (e for e in ends if math.prod(old[i : e[0]]) == math.prod(new[j : e[1]]))
        a, b = min(fitting, key=sum)
        yield range(i, a), range(j, b)
        i, j = a, b
