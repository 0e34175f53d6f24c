"""The signal-to-quantization-noise ratio (SQNR) that checks, reports and sweeps share.

It is the plain SQNR, unless that would count a mask or a large offset as signal, or let large
values hide the errors in small ones. `sums` runs on the device, and the host adds its results up
in float64.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.core import checks
from jqnn.core.compare import sqnr_db

# A mask lies beyond these, and so many times as far from 0 as any other value.
_MASK_BELOW, _MASK_ABOVE, _MASK_GAP = -64.0, 8192.0, 10.0
# Whatever the larger values are, those below such a gap are also measured without them.
_GAP_FROM, _GAP = 16.0, 4.0
_MOST_OFFSET = 4.0  # the power, over that of the variation, up to which an offset is all signal
# Columns are measured apart where their power falls so far from the last or a group's first.
_STEP, _SPAN = 16.0, 1024.0
_LEAST_VALUES = 8  # that are not 0, for columns to be measured by themselves
_ROUNDING = 1e-13  # of float32, as a share of the power


class ColumnMoments(NamedTuple):
    """Each column's sums about a point near its mean, so that an offset costs no precision."""

    origin: Any
    first: Any
    second: Any


class ColumnSums(NamedTuple):
    """For each index along one axis, sums over the float values that are not masks."""

    size: Any
    nonzero: Any
    low: Any
    high: Any
    values: ColumnMoments
    centred: ColumnMoments  # the same, less the mean of each row
    noise: Any  # (results, 2, columns): of both views


class Sums(NamedTuple):
    """The sums for one batch of a float tensor, and of some approximations of it."""

    axes: tuple[ColumnSums, ...]
    masks: Any
    mask_noise: Any  # for each result, in units of the masks
    choices: Any
    equal: Any  # in the first result


def sums(exact: Any, results: Sequence[Any], rows: Any = None, is_layer: bool = False) -> Sums:
    """Compute what `Meter.add` takes. If `rows` is given, only so many leading rows count.

    If it `is_layer`, the tensor has its channels last, and top-1 agreement is not counted.
    """
    with np.errstate(all="ignore"):
        return (_sums if _xp(exact) is np else _compiled)(exact, results, rows, is_layer)


def _sums(exact: Array, results: Sequence[Array], rows: Any, is_layer: bool) -> Sums:
    xp, dtype = _xp(exact), exact.dtype if checks.is_float(exact) else jnp.float32
    a, found = matrix(exact), [matrix(b) for b in results]
    valid = xp.ones(a.shape, bool)
    if rows is not None:
        valid = lax.broadcasted_iota(jnp.int32, a.shape, 0) < jnp.int32(rows)
    masked = masks(a) & valid
    kept = valid & ~masked

    largest = min(float(jnp.finfo(dtype).max), float(np.finfo(np.float32).max))
    level = xp.where(masked, xp.clip(a, -largest, largest), 1)
    drifts = [xp.where(masked, xp.clip(b, -largest, largest) / level - 1, 0) for b in found]
    # Where a result has lost the mask, the whole difference is noise.
    counted = [kept | ~(abs(drift) < 0.5) for drift in drifts]
    errors = [xp.where(c, b, 0) - xp.where(c, a, 0) for c, b in zip(counted, found, strict=True)]

    axes = [a.ndim - 1] if is_layer or a.ndim < 3 else [a.ndim - 1, 1]
    views = [_columns(xp.where(kept, a, 0), kept, errors, axis) for axis in axes]
    if not is_layer:
        small = kept & _below_gap(xp.where(kept, abs(a), 0))
        x, *own = (xp.where(small, each, 0) for each in (a, *errors))
        views.append(_columns(x, small, own, a.ndim - 1))
    return Sums(
        tuple(views),
        masked.sum(dtype=np.float32),
        xp.stack([xp.square(drift).sum() for drift in drifts]),
        *((0, 0) if is_layer else _choices(a, found[0], kept)),
    )


_compiled = jax.jit(_sums, static_argnums=3)


def _xp(x: Any) -> Any:
    """Pick NumPy for NumPy's arrays, since one use on the host costs less than compiling."""
    return np if isinstance(x, np.ndarray | np.generic) else jnp


def _while(test: Callable[[Any], Any], step: Callable[[Any], Any], state: Any) -> Any:
    if _xp(state[0]) is jnp:
        return lax.while_loop(test, step, state)
    while test(state):
        state = step(state)
    return state


def _choices(a: Array, b: Array, kept: Array) -> tuple[Array, Array]:
    """How many rows have a best entry, and in how many of them `b` has the same."""
    is_choice = kept.any(-1) & (a.max(-1) != a.min(-1))
    is_equal = (a.argmax(-1) == b.argmax(-1)) & ~_xp(b).isnan(b).any(-1)
    return is_choice.sum(), (is_choice & is_equal).sum()


def matrix(x: Any) -> Any:
    """Convert to float32 with at least two axes."""
    xp = _xp(x)
    if xp.iscomplexobj(x):
        x = xp.concatenate([xp.atleast_1d(x.real), xp.atleast_1d(x.imag)], -1)
    return (x if x.ndim > 1 else x.reshape(-1, 1)).astype(np.float32)


def masks(a: Any) -> Any:
    """Find the masks: infinities, and values at a few levels far beyond all the others."""
    xp, is_endless = _xp(a), abs(a) > 1e38
    size = xp.where(is_endless | xp.isnan(a), -1, abs(a))
    is_far = (a <= _MASK_BELOW) | (a >= _MASK_ABOVE)
    near = xp.where(is_far, -1, size).max(initial=-1)

    def peeled(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        top, bound, _ = state
        rest = xp.where(size < 0.8 * top, size, -1).max(initial=-1)
        is_gap = (rest >= 0) & (rest * _MASK_GAP < top)
        return rest, xp.where(is_gap, 0.8 * top, bound), rest < 0.7 * top

    top = size.max(initial=-1)
    start = top, xp.float32(np.inf), xp.bool(True)
    _, bound, _ = _while(lambda s: s[2] & (s[0] > xp.maximum(near, 0)), peeled, start)
    is_filled = (a.shape[-1] > 1) & ((size == top) | is_endless).all()  # a batch of padding
    return is_endless | (is_far & ((size >= bound) | is_filled))


def _below_gap(size: Array) -> Array:
    """The values under the lowest gap in their sizes, or none if there is no gap."""
    xp = _xp(size)

    def climbed(state: tuple[Array, Array]) -> tuple[Array, Array]:
        top = state[0]
        reach = xp.where(size <= _GAP * top, size, 0).max(initial=0)
        is_few = ((size > 0) & (size <= top)).sum() < _LEAST_VALUES
        beyond = xp.where(size > top, size, np.inf).min(initial=np.inf)
        return xp.where(is_few, xp.maximum(reach, beyond), reach), top

    start = xp.where(size < _GAP_FROM, size, 0).max(initial=0), xp.float32(-1)
    top, _ = _while(lambda state: state[0] > state[1], climbed, start)
    return (size <= top) & (size > top).any()


def _columns(x: Array, kept: Array, errors: Sequence[Array], axis: int) -> ColumnSums:
    over, width = tuple(other for other in range(x.ndim) if other != axis), x.shape[axis]
    xp, count = _xp(x), kept.sum(over, np.float32, keepdims=True)

    def moments(x: Array) -> ColumnMoments:
        origin = x.sum(over, keepdims=True) / xp.maximum(count, 1)
        x = xp.where(kept, x - origin, 0)
        return ColumnMoments(origin.ravel(), x.sum(over), xp.square(x).sum(over))

    def centred(x: Array) -> Array:
        each = kept.sum(-1, np.float32, keepdims=True)
        spread = x - xp.where(kept, x, 0).sum(-1, keepdims=True) / xp.maximum(each, 1)
        return xp.where(kept, spread * xp.sqrt(each / xp.maximum(each - 1, 1)), x)

    # Here a column is one row of one example, whose mean the last axis' view has judged.
    errors = list(map(centred, errors)) if axis == 1 and x.shape[:-2] == (1,) else errors
    views = [(moments(x), xp.stack([xp.square(e).sum(over) for e in errors]))] * 2
    # What the few channels of a picture share is its brightness, which is no offset.
    if axis == x.ndim - 1 and width > (4 if x.ndim > 3 else 1):
        views[1] = moments(centred(x)), xp.stack([xp.square(centred(e)).sum(over) for e in errors])
    return ColumnSums(
        count.ravel(),
        (x != 0).sum(over, np.float32),
        xp.where(kept, x, np.inf).min(over, initial=np.inf),
        xp.where(kept, x, -np.inf).max(over, initial=-np.inf),
        views[0][0],
        views[1][0],
        xp.stack([views[0][1], views[1][1]], 1),
    )


class _ColumnGroup(NamedTuple):
    columns: Any
    power: float
    signals: np.ndarray  # as the values are, and less the mean of each row
    noise: np.ndarray  # (results, signals)

    def worst(self, result: int) -> tuple[float, float]:
        view = np.argmax(self.noise[result] / self.signals)
        return float(self.signals[view]), float(self.noise[result, view])


class _ColumnTotals(NamedTuple):
    """`ColumnSums` over any number of batches. `first` and `second` are about 0, for both views."""

    low: np.ndarray
    high: np.ndarray
    size: np.ndarray
    nonzero: np.ndarray
    first: np.ndarray
    second: np.ndarray
    noise: np.ndarray

    @classmethod
    def of(cls, found: ColumnSums) -> "_ColumnTotals":
        origin, first, second = np.stack([found.values, found.centred], 1)
        moments = first + found.size * origin, second + origin * (2 * first + found.size * origin)
        return cls(found.low, found.high, found.size, found.nonzero, *moments, found.noise)

    def plus(self, other: "_ColumnTotals") -> "_ColumnTotals":
        if len(self.low) != len(other.low):  # an open size has no columns
            return self.pooled().plus(other.pooled())
        ends = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return _ColumnTotals(*ends, *map(np.add, self[2:], other[2:]))

    def pooled(self) -> "_ColumnTotals":
        ends = self.low.min(keepdims=True), self.high.max(keepdims=True)
        return _ColumnTotals(*ends, *(x.sum(-1, keepdims=True) for x in self[2:]))

    def variation(self) -> np.ndarray:
        """The power of each column about its own mean, for both views."""
        about_mean = np.maximum(self.second - self.first**2 / np.maximum(self.size, 1), 0)
        unbiased = about_mean * self.size / np.maximum(self.size - 1, 1)
        return np.where(self.low < self.high, np.minimum(unbiased, self.second), 0)

    def parts(self, splits: bool) -> Iterator["_ColumnGroup"]:
        """Each group of columns of like size."""
        variation, power = self.variation(), self.second[0]
        if len(power) > 1 and not variation[0].any():  # one example, or copies of one
            yield from (p._replace(columns=slice(None)) for p in self.pooled().parts(splits))
            return
        # Among a few values, some columns vary little by chance.
        sizes = np.where(self.size < _LEAST_VALUES, power, _credited(variation[0], power))
        for group in self._groups(sizes) if splits else [slice(None)]:
            total, own = power[group].sum(), variation[:, group].sum(1)
            common = self.first[0, group].sum() ** 2 / max(self.size[group].sum(), 1)
            # The power that is left without a common offset, and without one for each row.
            left = np.clip([total - common, self.second[1, group].sum()], own, total)
            signals, noise = _credited(_credited(own, left), total), self.noise[..., group].sum(-1)
            noise = np.minimum(noise, noise[:, :1])  # centring adds none
            if (varies := own > _ROUNDING * total).any() and self.size.sum() >= _LEAST_VALUES:
                yield _ColumnGroup(group, total, signals[varies], noise[:, varies])
            else:
                yield _ColumnGroup(group, total, total[None], noise[:, :1])

    def _groups(self, signal: np.ndarray) -> list[np.ndarray]:
        size = signal / np.maximum(self.nonzero, 1)
        # Probabilities have one unit, however rare a class is.
        is_share = (self.low >= 0) & (self.high <= 1) & (size > 0)
        size = np.where(is_share, size.max(initial=0, where=is_share), size)
        order = np.argsort(-size, kind="stable")
        size = size[order]
        left = np.cumsum((self.nonzero[order] * (size > 0))[::-1])[::-1]
        starts = [0]
        for at in np.flatnonzero(left >= _LEAST_VALUES)[1:].tolist():
            # Of many columns with a few values each, some are small by chance.
            span = _SPAN if self.size[order[at]] >= _LEAST_VALUES else np.inf
            if size[at] < max(size[at - 1] / _STEP, size[starts[-1]] / span):
                starts.append(at)
        return np.split(order, starts[1:])


def _credited(variation: Any, power: Any) -> Any:
    """The signal in `power`. The rest of it is an offset, which fades out once it is large."""
    offset, most = np.maximum(power - variation, np.finfo(float).tiny), _MOST_OFFSET * variation
    return variation + np.minimum(offset, most * np.minimum(most / offset, 1))


class Meter:
    """The SQNR of one tensor over many batches. With `splits`, that of its worst columns."""

    def __init__(self, splits: bool = True) -> None:
        self._splits, self._axes = splits, list[_ColumnTotals]()
        self._counts: Any = 0, 0, 0, 0

    @np.errstate(all="ignore")
    def add(self, found: Sums) -> None:
        axes, *counts = jax.tree.map(lambda x: np.asarray(x, np.float64), found)
        new = list(map(_ColumnTotals.of, axes))
        self._axes = list(map(_ColumnTotals.plus, self._axes, new)) or new
        self._counts = tuple(map(np.add, self._counts, counts))

    @property
    def is_finite(self) -> bool:
        """Whether the float values were free of NaN, and small enough to square."""
        return all(np.isfinite(each.second).all() for each in self._axes)

    @np.errstate(all="ignore")
    def parts(self, result: int) -> list[tuple[float, float]]:
        """The signal and the noise of everything that is measured by itself."""
        parts = [part.worst(result) for each in self._axes for part in each.parts(self._splits)]
        masks, noise = self._counts[:2]
        return parts + ([(float(masks), float(noise[result]))] if masks else [])

    @np.errstate(all="ignore")
    def costs(self) -> tuple[np.ndarray, np.ndarray]:
        """What a squared error costs in each column, and what one that a whole row shares does."""
        found = np.zeros((2, len(self._axes[0].low)))
        for part in self._axes[0].parts(self._splits):
            found[:, part.columns] = 1 / part.signals[[-1, 0], None]
        own, shared = np.nan_to_num(found, posinf=0)
        return np.maximum(own, shared), shared

    @np.errstate(all="ignore")
    def offset_db(self) -> float:
        """How much the figure would rise if offsets counted as signal."""
        parts = self._axes[0].parts(self._splits)
        return min((sqnr_db(p.power, p.signals.min()) for p in parts if p.power), default=0.0)

    def sqnr_db(self, result: int = 0) -> float:
        return _worst(self.parts(result))

    def agreement(self) -> float | None:
        choices, equal = self._counts[2:]
        return float(equal / choices) if choices else None


def _worst(parts: Sequence[tuple[float, float]]) -> float:
    """Noise where the float model gives only zeros is held against the weakest signal."""
    stray = sum(noise for signal, noise in parts if signal == 0)
    (least, noise), *others = sorted(p for p in parts if p[0] != 0) or [(0.0, 0.0)]
    figures = [sqnr_db(*part) for part in ((least, noise + stray), *others)]
    return min(-math.inf if math.isnan(figure) else figure for figure in figures)


def output_sums(expected: Sequence[Any], found: Sequence[Any], rows: Any = None) -> list[Any]:
    """What `Fidelity.add` takes, for the leaves of both models' outputs."""
    pairs = list(zip(expected, found, strict=True))
    reals = [(a, b) for a, b in pairs if jnp.issubdtype(a.dtype, jnp.inexact)]
    # Indices and labels count only if there is nothing else to go by.
    labels = [(a, b) for a, b in pairs if checks.is_integer(a) or a.dtype == bool]
    each = [sums(a, [b], rows) if a.size else None for a, b in reals or labels]
    if each and each[0] is not None and not (reals and checks.is_float(reals[0][0])):
        each[0] = each[0]._replace(choices=0)
    return each


class Fidelity:
    """How near a model's outputs are to the float model's, over any number of batches."""

    def __init__(self) -> None:
        self._meters: list[Meter] = []

    def add(self, found: Sequence[Sums | None]) -> None:
        self._meters = self._meters or [Meter() for _ in found]
        for meter, each in zip(self._meters, found, strict=True):
            if each is not None:
                meter.add(each)
        if not all(meter.is_finite for meter in self._meters):
            raise ValueError("the float model returns NaN, or values too large to square")

    @property
    def sqnr_db(self) -> float:
        """Of the output that is furthest from float."""
        return _worst([part for meter in self._meters for part in meter.parts(0)])

    @property
    def agreement(self) -> float | None:
        """The share of equal top-1 choices along the last axis of the first float output."""
        return self._meters[0].agreement() if self._meters else None
