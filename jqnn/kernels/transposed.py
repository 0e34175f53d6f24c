"""Convolution of an input with gaps between its values, without multiplying the gaps.

Every `gap`-th output meets the input with the same few taps. Each such phase is one plain
convolution, and the phases interleave.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jqnn.kernels.conv import conv
from jqnn.kernels.conv_forms import Sliding
from jqnn.kernels.windows import Pairs, extent

_MOST_PHASES = 4096  # each is traced, and an imported file can declare any stride


class _Phase(NamedTuple):
    taps: range  # those that meet values, not gaps
    dilation: int
    padding: tuple[int, int]


def spaced(x: Array, fill: Array, padding: Pairs, gaps: Sequence[int]) -> Array:
    spatial = ((*pair, gap - 1) for pair, gap in zip(padding, gaps, strict=True))
    return lax.pad(x, fill, [(0, 0, 0), *spatial, (0, 0, 0)])


def transposed(
    x: Array, fill: Array, w: Array, padding: Pairs, gaps: Sequence[int], sliding: Sliding
) -> Array:
    """The convolution of `x` with `fill` in its gaps and its padding."""
    # An axis of n values has n * gap + spare outputs.
    axes = list(zip(w.shape, sliding.dilation, gaps, padding, strict=False))
    spares = [sum(pair) - extent(taps, step) + 2 - gap for taps, step, gap, pair in axes]
    space = [n * gap + spare for n, gap, spare in zip(x.shape[1:], gaps, spares, strict=False)]
    is_empty = any(isinstance(size, int) and size <= 0 for size in (*space, *x.shape, *w.shape))
    if (
        is_empty
        or not 1 < math.prod(gaps) <= _MOST_PHASES
        or math.prod(sliding.strides) > 1
        or min(map(min, padding)) < 0
    ):
        return conv(spaced(x, fill, padding, gaps), w, sliding)

    extras = [-(-spare // gap) for spare, gap in zip(spares, gaps, strict=True)]
    shape = (x.shape[0], *(n + e for n, e in zip(x.shape[1:], extras, strict=False)), w.shape[-1])
    phases = [
        [_phase(offset - pair[0], taps, step, gap, extra) for offset in range(gap)]
        for (taps, step, gap, pair), extra in zip(axes, extras, strict=True)
    ]
    parts = [_sums(x, fill, w, each, sliding, shape) for each in itertools.product(*phases)]

    rank = len(gaps)
    stacked = jnp.stack(parts, -2).reshape(*shape[:-1], *gaps, shape[-1])
    order = [axis for a in range(1, rank + 1) for axis in (a, a + rank)]
    merged = [size * gap for size, gap in zip(shape[1:], gaps, strict=False)]
    whole = stacked.transpose(0, *order, 2 * rank + 1).reshape(shape[0], *merged, shape[-1])
    return lax.slice(whole, (0,) * whole.ndim, (shape[0], *space, shape[-1]))


def _phase(start: int, taps: int, dilation: int, gap: int, extra: int) -> _Phase:
    """For outputs whose first window starts at `start`, in the input with its gaps."""
    hits = [tap for tap in range(taps) if (start + tap * dilation) % gap == 0]
    if not hits:
        return _Phase(range(0), 1, (0, 0))
    common = math.gcd(dilation, gap)
    first, last = ((start + tap * dilation) // gap for tap in (hits[0], hits[-1]))
    return _Phase(range(hits[0], taps, gap // common), dilation // common, (-first, last + extra))


def _sums(
    x: Array, fill: Array, w: Array, phases: Sequence[_Phase], sliding: Sliding, shape: tuple
) -> Array:
    met = w[tuple(slice(p.taps.start, p.taps.stop, p.taps.step) for p in phases)]
    window = tuple(range(w.ndim - 1))
    on_gaps = w.sum(window, dtype=jnp.int32) - met.sum(window, dtype=jnp.int32)
    constant = jnp.broadcast_to(fill.astype(jnp.int32) * on_gaps, shape)
    if not all(phase.taps for phase in phases):
        return constant
    # Cutting comes after padding, since it may take more than the input has.
    grown, cut = (
        tuple((f(p.padding[0], 0), f(p.padding[1], 0)) for p in phases) for f in (max, min)
    )
    padded = spaced(spaced(x, fill, grown, sliding.strides), fill, cut, sliding.strides)
    return constant + conv(
        padded, met, sliding._replace(dilation=tuple(p.dilation for p in phases))
    )
