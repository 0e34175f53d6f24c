"""Sums over each output's weights, which the epilogue needs."""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.core import checks
from jqnn.core.qparams import grid
from jqnn.core.qtensor import QTensor
from jqnn.kernels.lanes import column_sums, in_two_stages, is_plain, materialized
from jqnn.numerics.base import Grid
from jqnn.numerics.platforms import if_cpu

INT32_MAX = 2**31 - 1
WIDEST_STEP = 255  # the most that an 8-bit code can differ from its zero point
_SMALL = 2**14  # so few weights are quickest to compile as a plain sum


class Totals(NamedTuple):
    """Each output's sums of w - zw. NumPy sums concrete weights, so that nothing compiles."""

    grid: Grid  # with one entry for each output, or one for all
    sums: Any
    sizes: Any  # the sums of |w - zw|, or None until they are needed
    codes: Array | None  # (depth, out), if `sizes` is None

    @classmethod
    def of(cls, w: QTensor) -> Self:
        if (
            checks.is_traced((w, w.values))
            or checks.is_float(w.qparams.zero_point)
            or not is_plain(w)
        ):
            found = _traced(w)
            return found._replace(sums=materialized(found.sums))
        scale, zero_point = (np.asarray(x).ravel() for x in (w.qparams.scale, w.qparams.zero_point))
        steps = np.asarray(w.values).reshape(-1, w.shape[-1]) - zero_point.astype(np.int16)
        sums, sizes = (x.sum(0, dtype=np.int32) for x in (steps, np.abs(steps)))
        own = Grid(scale, zero_point.astype(np.int32), None, None, w.qparams.format.codes)  # type: ignore[arg-type]
        return cls(own, sums, sizes, None)

    def have_room_for(self, amounts: Array) -> Array:
        """Whether int32 holds each amount on top of its output's largest sum."""
        sizes = (
            self.sizes if self.codes is None else self._sizes(self.codes, amounts.max(initial=0))
        )
        return amounts <= INT32_MAX - WIDEST_STEP * lax.broadcast_to_rank(sizes, amounts.ndim)

    def reach(self, offset: np.ndarray, x_zero_point: Any) -> tuple[np.ndarray, np.ndarray]:
        """Bounds on Σ x·(w - zw) + offset, for concrete weights and any input."""
        middle = offset + x_zero_point * self.sums.astype(np.int64)
        radius = WIDEST_STEP * self.sizes.astype(np.int64)
        return middle - radius, middle + radius

    def _sizes(self, codes: Array, amount: Array) -> Array:
        """Zeros will do if any weights would leave room, and that saves a pass over them."""
        zero_point = self.grid.zero_point.reshape(1, -1)

        def steps(rows: Array) -> Array:
            return abs(rows.astype(jnp.int32) - zero_point)

        def of(rows: Array) -> Array:
            return steps(rows).sum(0, dtype=jnp.int32)

        if not is_plain(codes) or codes.size <= _SMALL:
            return of(codes)

        def add_row(row: Array, sizes: Array) -> Array:
            return sizes + of(lax.dynamic_slice_in_dim(codes, row, 1))

        def if_needed() -> Array:
            has_room = amount <= max(INT32_MAX - WIDEST_STEP**2 * len(codes), -1)
            count = jnp.where(has_room, jnp.int32(0), jnp.int32(len(codes)))
            return lax.fori_loop(jnp.int32(0), count, add_row, of(codes[:1]) * 0)

        return if_cpu(if_needed, lambda: in_two_stages(steps(codes)))


@jax.jit
def _traced(w: QTensor) -> Any:
    own, depth = grid(w.qparams, w.shape), math.prod(w.shape[:-1])
    codes = w.values.reshape(depth, w.shape[-1])
    if is_plain(codes) and codes.size > _SMALL:
        sums = column_sums(lambda take: take(codes).astype(jnp.int32), depth)
    else:
        sums = codes.sum(0, dtype=jnp.int32)
    return Totals(own, sums - jnp.asarray(depth, jnp.int32) * own.zero_point.ravel(), None, codes)
