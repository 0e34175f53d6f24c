"""A lazy view of a `QTensor`, which postpones slices, transposes, reshapes and casts."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.core.convert import to_reals
from jqnn.core.layout import Layout, Shape
from jqnn.core.packed import PackedQTensor
from jqnn.core.qparams import fitted
from jqnn.core.qtensor import QTensor, loose
from jqnn.numerics.base import static


class Factor(NamedTuple):
    """An axis of the stored tensor, or a part into which a reshape has split one."""

    path: tuple[int, ...]  # the axis, then 0 for the major or 1 for the minor part of each split
    size: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class View:
    """An array of `dtype`, whose values are those of `stored()` in another arrangement.

    Transposes and reshapes only regroup `axes`, so a product can read the codes where they lie.
    Slices wait in `steps`, so that a backward pass can take them again.
    """

    q: QTensor
    indices: tuple[Any, ...]  # for each step: an array, or None
    steps: tuple[tuple[Any, ...], ...] = static()  # each a function and its options
    sizes: Shape = static()  # of `stored()`
    axes: tuple[tuple[Factor, ...], ...] = static()  # an axis of length 1 has no factor
    dtype: np.dtype = static()

    @classmethod
    def of(cls, q: QTensor, dtype: Any) -> Self:
        return cls(q, (), (), q.shape, _whole(q.shape), jnp.dtype(dtype))

    @property
    def shape(self) -> Shape:
        return tuple(map(size_of, self.axes))

    @property
    def is_unmoved(self) -> bool:
        """Whether it has the values of `q` in their own places."""
        return not self.steps and self.shape == self.sizes and self._is_in_order

    @property
    def _is_in_order(self) -> bool:
        return self.factors() == sorted(self.factors())

    def factors(self, axes: Iterable[int] | None = None) -> list[Factor]:
        chosen = self.axes if axes is None else (self.axes[axis] for axis in axes)
        return [factor for own in chosen for factor in own]

    def stored(self) -> QTensor:
        q = self.q
        for (step, *options), indices in zip(self.steps, self.indices, strict=True):
            q = step(q, *options) if indices is None else step(q, indices, *options)
        return q

    def reals(self) -> Array:
        values = to_reals(self.stored(), self.dtype)
        return regrouped(values, sorted(self.factors()), self.factors()).reshape(self.shape)

    def stored_axis(self, axis: int) -> int | None:
        """The axis of `stored()` that this one is, if it is a whole one."""
        own = list(self.axes[axis])
        place = own[0].path[0] if own else None
        return place if own == sorted(f for f in self.factors() if f.path[0] == place) else None

    def astype(self, dtype: Any) -> Self:
        return dataclasses.replace(self, dtype=jnp.dtype(dtype))

    def transpose(self, order: Sequence[int]) -> Self:
        return dataclasses.replace(self, axes=tuple(self.axes[axis] for axis in order))

    def reshape(self, shape: Shape) -> Self:
        pending, axes = self.factors(), []
        for size in shape:
            own: list[Factor] = []
            while (missing := size // size_of(own)) != 1:
                path, length = pending.pop(0)
                if missing % length != 0:
                    if length % missing != 0:
                        return self._arranged(shape)
                    pending.insert(0, Factor((*path, 1), length // missing))
                    path, length = (*path, 0), missing
                own.append(Factor(path, length))
            axes.append(tuple(own))
        return dataclasses.replace(self, axes=tuple(axes))

    def split(self) -> Self:
        """The same view, of a tensor that has an axis for each factor."""
        ordered = sorted(self.factors())
        parts = [[f.size for f in ordered if f.path[0] == a] for a in range(len(self.sizes))]
        step = _split, tuple(tuple(own or [1]) for own in parts)
        sizes = tuple(size for own in step[1] for size in own)
        new = dict(zip(ordered, (own[0] for own in _whole(sizes) if own), strict=True))
        return self._then(step, None, sizes, tuple(tuple(new[f] for f in own) for own in self.axes))

    def arranged(self) -> QTensor:
        """As a `QTensor`, for which codes may have to move."""
        is_ready = self.shape == self.sizes and self._is_in_order
        return (self if is_ready else self._arranged(self.shape)).stored()

    def slice(self, axis: int, kept: range) -> Self:
        if kept == range(self.shape[axis]):
            return self
        return self._picked(axis, len(kept), (_sliced, kept), None)

    def take(self, axis: int, indices: Array, valid: Array | None = None) -> Self:
        """Along `axis`, in the flat order of the indices. What is not `valid` is NaN."""
        return self._picked(axis, indices.size, (_taken,), (indices, valid))

    def _picked(self, axis: int, size: int, step: tuple[Any, ...], indices: Any) -> Self:
        view = self
        if view.stored_axis(axis) is None:
            view = view.split() if len(view.axes[axis]) == 1 else view._arranged(view.shape)
        place = view.stored_axis(axis)
        place = axis if place is None else place  # an axis of length 1, which is arranged now
        sizes = (*view.sizes[:place], size, *view.sizes[place + 1 :])
        axes = (*view.axes[:axis], _whole(sizes)[place], *view.axes[axis + 1 :])
        return view._then((*step, place), indices, sizes, axes)

    def _arranged(self, shape: Shape) -> Self:
        view = self if all(len(f.path) == 1 for f in self.factors()) else self.split()
        order = [factor.path[0] for factor in view.factors()]
        order = [*(axis for axis in range(len(view.sizes)) if axis not in order), *order]
        return view._then((_moved, tuple(order), shape), None, shape, _whole(shape))

    def _then(self, step: tuple[Any, ...], indices: Any, sizes: Shape, axes: Any) -> Self:
        """The view with one more postponed step."""
        steps = (*self.steps, step)
        return type(self)(self.q, (*self.indices, indices), steps, sizes, axes, self.dtype)


def size_of(factors: Iterable[Factor]) -> int:
    return math.prod(factor.size for factor in factors)


def regrouped(x: Array, old: Sequence[Factor], new: Sequence[Factor]) -> Array:
    """`x`, whose values are in the order `old`, with an axis for each factor of `new`."""
    return x.reshape([factor.size for factor in old]).transpose(list(map(old.index, new)))


def _whole(shape: Shape) -> tuple[tuple[Factor, ...], ...]:
    return tuple(() if n == 1 else (Factor((axis,), n),) for axis, n in enumerate(shape))


def _places(q: QTensor, axis: int) -> int:
    """How many codes along `axis` share an item of the data."""
    is_packed = axis == q.ndim - 1 and q.tree_flatten()[1] is not None
    return 8 // q.qparams.format.bits if is_packed else 1


def _assembled(like: QTensor, data: Array, layout: Layout) -> QTensor:
    """With data that is packed as that of `like` is."""
    spare = like.tree_flatten()[1]
    spare = spare if spare is None else -layout.shape[-1] % _places(like, like.ndim - 1)
    return QTensor.tree_unflatten(spare, (data, fitted(layout.qparams(), layout.shape)))


def _moved(q: QTensor, order: tuple[int, ...], shape: Shape) -> QTensor:
    return (q if list(order) == sorted(order) else q.transpose(order)).reshape(shape)


def _split(q: QTensor, parts: tuple[Shape, ...]) -> QTensor:
    """A reshape that only splits axes. Unlike `QTensor.reshape`, it keeps blocks."""
    shape, layout = tuple(n for own in parts for n in own), Layout.of(q.qparams, q.shape)
    sizes = [own if layout.varies(axis) else (1,) * len(own) for axis, own in enumerate(parts)]
    leaves, block = layout.leaves, None
    if layout.block is not None:
        (axis, given), (*major, minor) = layout.block, parts[layout.block[0]]
        unit = math.gcd(given, minor) if major else given
        sizes[axis] = (*major, -(-minor // unit))
        repeated = (leaf.repeat(given // unit, axis) for leaf in leaves)
        leaves = tuple(lax.slice_in_dim(x, 0, math.prod(sizes[axis]), axis=axis) for x in repeated)
        block = (sum(map(len, parts[: axis + 1])) - 1, unit) if minor > unit else None
    leaves = tuple(leaf.reshape([n for own in sizes for n in own]) for leaf in leaves)
    q = loose(q) if len(parts[-1]) > 1 and shape[-1] % _places(q, q.ndim - 1) else q
    return _assembled(q, q.data.reshape(*shape[:-1], -1), Layout(leaves, shape, q.qparams, block))


def _sliced(q: QTensor, kept: range, axis: int) -> QTensor:
    """Blocks get as much shorter as it takes for the slice to start with one."""
    if kept.step != 1:
        return _taken(q, (np.asarray(kept, np.int32), None), axis)
    layout = Layout.of(q.qparams, q.shape)
    leaves, block = layout.leaves, layout.block

    def cut(x: Array, unit: int, first: int = 0) -> Array:
        """The entries that the slice needs, if each holds `unit` values, from the value `first`."""
        start, stop = kept.start - first, kept.stop - first
        return lax.slice_in_dim(x, start // unit, -(-stop // unit), axis=axis)

    if block is not None and block[0] == axis:
        given, offset = block[1], kept.start % block[1]
        leaves, unit = tuple(cut(leaf, given) for leaf in leaves), math.gcd(given, offset)
        block = (axis, unit) if leaves[0].shape[axis] > 1 else None
        if block is not None:
            repeated = (leaf.repeat(given // unit, axis) for leaf in leaves)
            leaves = tuple(cut(leaf, unit, kept.start - offset) for leaf in repeated)
    elif layout.varies(axis):
        leaves = tuple(cut(leaf, 1) for leaf in leaves)
    q = loose(q) if kept.start % _places(q, axis) else q
    shape = (*q.shape[:axis], len(kept), *q.shape[axis + 1 :])
    return _assembled(q, cut(q.data, _places(q, axis)), Layout(leaves, shape, q.qparams, block))


def _taken(q: QTensor, given: tuple[Any, Array | None], axis: int) -> QTensor:
    if isinstance(q, PackedQTensor) and axis == q.packing.is_transposed:
        return q.rows(given[0].ravel(), given[1])
    layout, indices, valid = Layout.of(q.qparams, q.shape), given[0].ravel(), given[1]
    q, block, unit = loose(q) if _places(q, axis) > 1 else q, layout.block, 1
    if layout.block is not None and layout.block[0] == axis:
        block, unit = None, layout.block[1]
    leaves = layout.leaves
    if layout.varies(axis) or valid is not None:
        leaves = tuple(jnp.take(leaf, indices // unit, axis, mode="clip") for leaf in leaves)
    if valid is not None:
        valid = valid.reshape([indices.size if own == axis else 1 for own in range(q.ndim)])
        leaves = (jnp.where(valid, leaves[0], np.array(np.nan, leaves[0].dtype)), *leaves[1:])
    shape = (*q.shape[:axis], indices.size, *q.shape[axis + 1 :])
    data = jnp.take(q.data, indices, axis, mode="clip")
    return _assembled(q, data, Layout(leaves, shape, q.qparams, block))
