"""Narrowing ranges that masks, padding or outliers would make too wide."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jqnn.calibration.observers import Range
from jqnn.graph.builder import Values
from jqnn.graph.ir import Graph, Node
from jqnn.graph.passes.rules import ACTIVATIONS
from jqnn.graph.run import Runner

_WORTH = 2  # a range has to shrink by this factor to be worth changing
_ROOM = 1.25  # a margin beyond the extremes of a sample
LEAST_GAP, _TAIL = 4, 1.5  # the gap before an outlier, and how it grows with the others' spread
_FLAT = 2.0**-11  # of an activation's range: an eighth of a step
_SIZES = np.float32(2.0 ** np.arange(-8, 127, 1 / 8))
_GRID = np.concatenate([-_SIZES[::-1], np.zeros(1, np.float32), _SIZES])


def width(ends: Range) -> float:
    """Return the width of the codes' range, which includes 0."""
    return max(float(ends.high), 0) - min(float(ends.low), 0)


def outlier_gap(largest: Any, sizes: np.ndarray) -> Any:
    """Return the factor by which an outlier exceeds `largest`. Heavy-tailed `sizes` raise it."""
    typical = np.quantile(sizes, 0.5, 0, method="higher").astype(np.float64)
    return np.maximum((largest / np.where(typical > 0, typical, np.inf)) ** _TAIL, LEAST_GAP)


class Inliers(NamedTuple):
    """The ranges of a tensor on samples that hold no outlier."""

    seen: Range
    needed: Range  # in the rows on which some output depends
    gap: float  # `outlier_gap` of those rows, or infinity if the data has no outlier
    mean: Any = None  # of those rows, for a layer's input: `(groups, depth)`

    @classmethod
    def of(cls, x: np.ndarray, is_needed: np.ndarray, has_outlier: bool) -> "Inliers":
        rows = x[is_needed]
        seen, needed = (Range(y.min(initial=np.inf), y.max(initial=-np.inf)) for y in (x, rows))
        if not has_outlier:
            return cls(seen, needed, np.inf)
        sizes = np.pad(np.ravel(abs(rows).max(-1, initial=0)), (0, 1))  # never empty
        return cls(seen, needed, float(outlier_gap(sizes.max(), sizes)))

    def merge(self, other: "Inliers") -> "Inliers":
        pairs = zip(self[:2], other[:2], strict=True)
        seen, needed = (Range(min(a[0], b[0]), max(a[1], b[1])) for a, b in pairs)
        return Inliers(seen, needed, max(self.gap, other.gap))

    def narrowed(self, ends: Range) -> Range:
        """Narrow `ends` if padding or outliers have made them far too wide."""
        low, high = min(self.needed.low, 0) * _ROOM, max(self.needed.high, 0) * _ROOM
        own = Range(max(ends.low, np.float32(low)), min(ends.high, np.float32(high)))
        has_padding = width(self.seen) > _WORTH * width(own)
        has_outlier = width(ends) / self.gap > width(own)
        return own if width(own) > 0 and (has_padding or has_outlier) else ends

    def replaced(self, inputs: Sequence[Any]) -> list[Any]:
        """Replace the rows of `inputs` that lie outside the narrowed range with rows inside it."""
        rows = [np.asarray(x, np.float32).reshape(-1, x.shape[-1]) for x in inputs]
        every = np.concatenate(rows)
        low, high = self.narrowed(Range(every.min(initial=0), every.max(initial=0)))
        is_usual = ((every >= low) & (every <= high)).all(1)
        if is_usual.all() or not is_usual.any():
            return list(inputs)
        every[~is_usual] = np.resize(every[is_usual], every[~is_usual].shape)
        parts = np.split(every, np.cumsum(list(map(len, rows)))[:-1])
        return [jax.device_put(own.reshape(x.shape)) for own, x in zip(parts, inputs, strict=True)]


def unsaturated(ends: Range, value: int, graph: Graph, values: Values) -> Range:
    """Trim the parts of `ends` where all the activations that read `value` are saturated."""
    readers = graph.readers[value]
    if not all(_is_one_function(node, values) for node in readers):
        return ends
    grid, is_flat = np.clip(_GRID, *ends), np.ones((2, len(_GRID)), bool)
    for node in filter(None, readers):
        with jax.debug_nans(False):
            (y,) = Runner(values.constants, {}).call(node, [grid.astype(values.dtype(value))])
        if not np.isfinite(y := np.asarray(y, np.float64)).all():
            return ends
        is_flat &= abs(np.stack([y - y[0], y[::-1] - y[-1]])) <= _FLAT * np.ptp(y)
    first, last = np.minimum.accumulate(is_flat, 1).sum(1)
    own = Range(grid[first - 1], grid[-last])
    return own if own.low < own.high and _WORTH * width(own) < width(ends) else ends


def _is_one_function(node: Node | None, values: Values) -> bool:
    """Whether it is an activation that treats every position alike."""
    if node is None or node.op not in ACTIVATIONS:
        return False
    return not any(values.shape(value) for body in node.subgraphs for value in body.constants)
