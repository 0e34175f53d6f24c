"""ONNX Runtime's arithmetic on x86."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jqnn.numerics.base import (
    Average,
    Contraction,
    Grid,
    Multiply,
    Named,
    Numerics,
    Total,
    excess_steps,
)
from jqnn.numerics.exact import (
    as_float,
    divide,
    fma,
    narrow,
    pin,
    power_of_two_below,
    product,
    ratio,
)


class FusedAdd(NamedTuple):
    """R(fma(qa, a, fma(qb, b, offset)))."""

    a: Array
    b: Array
    offset: Array
    unit: Array  # a power of two: every partial sum is below 2**23 units
    splits: Array  # whether `_by_splitting` is exact

    def codes(self, a: Array, b: Array, out: Grid) -> Array:
        return lax.cond(
            self.splits,
            lambda: out.rounded(self._by_splitting(as_float(a), as_float(b))),
            lambda: out.rounded(fma(as_float(a), self.a, fma(as_float(b), self.b, self.offset))),
        )

    def _by_splitting(self, a: Array, b: Array) -> Array:
        """Both fused multiply-adds, at a quarter of the cost of the general form.

        Counted in `unit`, the whole parts of the terms add exactly, and so do their fractions
        unless one ratio is far below the other. Only the sum of the two parts rounds.
        """

        def fused(codes: Array, factor: Array, addend: Array) -> Array:
            factor_whole, addend_whole = jnp.round(factor), jnp.round(addend)
            fractions = codes * (factor - factor_whole) + (addend - addend_whole)
            return pin(codes * factor_whole + addend_whole) + fractions

        inner = fused(b, self.b / self.unit, self.offset / self.unit)
        return fused(a, self.a / self.unit, inner) * self.unit


class Onnx(Numerics):
    name = "onnx"
    cheap_functions = ("leaky_relu",)

    def steps(self, x: Array, grid: Grid) -> Array:
        dtype = grid.scale.dtype
        quotient = divide(as_float(narrow(x, dtype)), as_float(grid.scale))
        return jnp.where(jnp.isnan(x), -jnp.inf, as_float(narrow(quotient, dtype)))

    def bias_steps(self, bias: Array, sum_scale: Array) -> Array:
        return jnp.round(ratio(bias, sum_scale))

    def prepare_rescale(self, layer: Contraction, out: Grid) -> Multiply:
        return Multiply(ratio(layer.sum_scale, out.scale), excess_steps(layer, out))

    def prepare_add(self, a: Grid, b: Grid, out: Grid) -> FusedAdd:
        ratio_a, ratio_b = ratio(a.scale, out.scale), ratio(b.scale, out.scale)
        zeros = fma(ratio_a, as_float(a.zero_point), product(ratio_b, b.zero_point))
        offset = as_float(out.zero_point) - zeros
        reach_a, reach_b = (max(-i.min, i.max) for i in map(jnp.iinfo, (a.dtype, b.dtype)))
        largest = reach_a * ratio_a + reach_b * ratio_b + jnp.abs(offset)
        unit = power_of_two_below(largest) * 2.0**-22
        finest = jnp.minimum(ratio_a, ratio_b) >= unit * (max(reach_a, reach_b) + 1)
        return FusedAdd(ratio_a, ratio_b, offset, unit, jnp.all(finest & (unit <= 1)))

    def activate(self, function: Named, codes: Array, grid: Grid, out: Grid) -> Array:
        if function.name != "hardswish":
            return super().activate(function, codes, grid, out)
        x = grid.reals(codes)
        return self.quantize(product(x, jnp.clip(product(x, 1 / 6) + 0.5, 0, 1)), out)

    def multiply(self, products: Array, a: Grid, b: Grid, out: Grid) -> Array:
        multiplier = ratio(product(a.scale, b.scale), out.scale)
        return out.rounded(product(products, multiplier) + as_float(out.zero_point))

    def mean(self, sums: Array, count: Array, how: Average, grid: Grid, out: Grid) -> Array:
        return out.codes(as_float(sums) * ratio(grid.scale, product(out.scale, count)))

    def average_pool(
        self, codes: Array, total: Total, count: Array, how: Average, grid: Grid, out: Grid
    ) -> Array:
        means = divide(total(grid.reals(codes)), as_float(count))
        return out.rounded(divide(means, as_float(out.scale)) + as_float(out.zero_point))
