"""ONNX Runtime's arithmetic on x86. The formulas are in docs/arithmetic.md."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jqnn.numerics.base import Grid, Numerics, WindowSum
from jqnn.numerics.exact import (
    as_float,
    divide,
    fma,
    narrow,
    pin,
    power_of_two_below,
    round_between,
)


class AddPlan(NamedTuple):
    """The terms of R(fma(qa, a, fma(qb, b, offset)))."""

    a: Array
    b: Array
    offset: Array
    unit: Array  # a power of two: every partial sum is below 2**23 units
    splits: Array  # whether `_add_by_splitting` is exact


class Onnx(Numerics):
    name = "onnx"

    def steps(self, x: Array, grid: Grid) -> Array:
        dtype = grid.scale.dtype
        quotient = divide(as_float(narrow(x, dtype)), as_float(grid.scale))
        return as_float(narrow(quotient, dtype))

    def prepare_rescale(self, sum_scale: Array, out: Grid) -> Array:
        return divide(sum_scale, as_float(out.scale))

    def rescale(self, sums: Array, plan: Array, out: Grid, excess: Array | None) -> Array:
        steps = as_float(sums) * plan
        if excess is not None:
            steps = pin(steps) + divide(excess, as_float(out.scale))
        return out.codes(steps)

    def prepare_add(self, a: Grid, b: Grid, out: Grid) -> AddPlan:
        ratio_a, ratio_b = (divide(as_float(g.scale), as_float(out.scale)) for g in (a, b))
        zeros = fma(ratio_a, as_float(a.zero_point), pin(ratio_b * as_float(b.zero_point)))
        offset = as_float(out.zero_point) - zeros
        reach_a, reach_b = (as_float(jnp.maximum(-g.low, g.high)) for g in (a, b))
        largest = reach_a * ratio_a + reach_b * ratio_b + jnp.abs(offset)
        unit = power_of_two_below(largest) * 2.0**-22
        finest = jnp.minimum(ratio_a, ratio_b) >= unit * (jnp.maximum(reach_a, reach_b) + 1)
        return AddPlan(ratio_a, ratio_b, offset, unit, jnp.all(finest & (unit <= 1)))

    def add(self, a: Array, b: Array, plan: AddPlan, out: Grid, dtype: DTypeLike) -> Array:
        def codes(total: Array) -> Array:
            return round_between(total, out.low, out.high).astype(dtype)

        return lax.cond(
            plan.splits,
            lambda: codes(_add_by_splitting(as_float(a), as_float(b), plan)),
            lambda: codes(fma(as_float(a), plan.a, fma(as_float(b), plan.b, plan.offset))),
        )

    def mean(self, sums: Array, count: Array, grid: Grid, out: Grid) -> Array:
        multiplier = divide(as_float(grid.scale), pin(as_float(out.scale) * as_float(count)))
        return out.codes(as_float(sums) * multiplier)

    def average_pool(
        self, codes: Array, window_sum: WindowSum, count: Array, grid: Grid, out: Grid
    ) -> Array:
        means = divide(window_sum(grid.reals(codes)), as_float(count))
        shifted = divide(means, as_float(out.scale)) + as_float(out.zero_point)
        return round_between(shifted, out.low, out.high)


def _add_by_splitting(a: Array, b: Array, plan: AddPlan) -> Array:
    """Both fused multiply-adds, at a quarter of the cost of the general form.

    Counted in `plan.unit`, the whole parts of the terms add exactly, and so do their fractions
    unless one ratio is far below the other. Only the sum of the two parts rounds.
    """

    def fused(codes: Array, ratio: Array, addend: Array) -> Array:
        ratio_whole, addend_whole = jnp.round(ratio), jnp.round(addend)
        fractions = codes * (ratio - ratio_whole) + (addend - addend_whole)
        return pin(codes * ratio_whole + addend_whole) + fractions

    inner = fused(b, plan.b / plan.unit, plan.offset / plan.unit)
    return fused(a, plan.a / plan.unit, inner) * plan.unit
