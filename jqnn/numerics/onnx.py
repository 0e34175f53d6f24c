"""ONNX Runtime's arithmetic on x86."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqnn.numerics.base import (
    AddPlan,
    Average,
    Grid,
    Multiply,
    Named,
    Numerics,
    RescaleInputs,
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
from jqnn.numerics.host import is_traced
from jqnn.numerics.platforms import if_cpu


class FusedAdd(NamedTuple):
    """R(fma(qa, a, fma(qb, b, offset)))."""

    a: Array
    b: Array
    offset: Array
    unit: Array  # a power of two: every partial sum is below 2**23 units
    gain: Array  # its reciprocal
    splits: Array | None  # whether `_by_splitting` is exact. None if it is known to be.

    def codes(self, a: Array, b: Array, out: Grid) -> Array:
        def split() -> Array:
            return out.rounded(self._by_splitting(as_float(a), as_float(b)))

        def general() -> Array:
            return out.rounded(fma(as_float(a), self.a, fma(as_float(b), self.b, self.offset)))

        if self.splits is None:
            return split()
        return if_cpu(lambda: lax.cond(self.splits, split, general), general)

    def _by_splitting(self, a: Array, b: Array) -> Array:
        """Both fused multiply-adds, at a quarter of the cost of the general form.

        Counted in `unit`, the whole parts of the terms add exactly, and so do their fractions
        unless one ratio is far below the other. Only the sum of the two parts rounds.
        """

        def fused(codes: Array, factor: Array, addend: Array) -> Array:
            factor_whole, addend_whole = jnp.round(factor), jnp.round(addend)
            fractions = codes * (factor - factor_whole) + (addend - addend_whole)
            return pin(codes * factor_whole + addend_whole) + fractions

        inner = fused(b, self.b * self.gain, self.offset * self.gain)
        return fused(a, self.a * self.gain, inner) * self.unit


@jax.jit
def _fused_add(a: Grid, b: Grid, out: Grid) -> FusedAdd:
    ratio_a, ratio_b = ratio(a.scale, out.scale), ratio(b.scale, out.scale)
    zeros = fma(ratio_a, as_float(a.zero_point), product(ratio_b, b.zero_point))
    offset = as_float(out.zero_point) - zeros
    reach_a, reach_b = (max(-i.min, i.max) for i in map(jnp.iinfo, (a.dtype, b.dtype)))
    largest = reach_a * ratio_a + reach_b * ratio_b + jnp.abs(offset)
    unit = power_of_two_below(largest) * 2.0**-22
    finest = jnp.minimum(ratio_a, ratio_b) >= unit * (max(reach_a, reach_b) + 1)
    # A GPU keeps a subnormal unit, whose reciprocal overflows.
    splits = jnp.all(finest & (unit >= 2.0**-126) & (unit <= 1))
    return FusedAdd(ratio_a, ratio_b, offset, unit, 1 / unit, splits)


def _quotient(x: Array, grid: Grid) -> Array:
    dtype = grid.scale.dtype
    return as_float(narrow(divide(as_float(narrow(x, dtype)), as_float(grid.scale)), dtype))


class Onnx(Numerics):
    name = "onnx"
    cheap_functions = ("leaky_relu",)

    def steps(self, x: Array, grid: Grid) -> Array:
        return jnp.where(jnp.isnan(x), -jnp.inf, _quotient(x, grid))

    def quantize(self, x: Array, out: Grid) -> Array:
        return out.codes(_quotient(x, out))  # which puts NaN at the lowest code by itself

    def bias_steps(self, bias: Array, sum_scale: Array) -> Array:
        return jnp.round(ratio(bias, sum_scale))

    def prepare_rescale(self, layer: RescaleInputs, out: Grid) -> Multiply:
        return Multiply(ratio(layer.sum_scale, out.scale), excess_steps(layer, out))

    def prepare_add(self, a: Grid, b: Grid, out: Grid) -> AddPlan:
        add = _fused_add(a, b, out)
        return add._replace(splits=None) if not is_traced(add) and add.splits else add

    def activate(self, function: Named, codes: Array, grid: Grid, out: Grid) -> Array:
        if function.name == "leaky_relu":  # it ends in a select, so it needs no `pin`
            return self.quantize(function(grid.reals(codes)), out)
        if function.name != "hardswish":
            return super().activate(function, codes, grid, out)
        x = grid.reals(codes)
        return self.quantize(product(x, jnp.clip(product(x, 1 / 6) + 0.5, 0, 1)), out)

    def multiply(self, products: Array, a: Grid, b: Grid, out: Grid) -> Array:
        multiplier = ratio(product(a.scale, b.scale), out.scale)
        return out.rounded(product(products, multiplier) + as_float(out.zero_point))

    def softmax(self, codes: Array, axis: int, grid: Grid, out: Grid) -> Array:
        if max(grid.dtype.itemsize, out.dtype.itemsize) > 1 or out.per_axis:
            return super().softmax(codes, axis, grid, out)
        # The kernel multiplies by a whole number.
        return out.codes(jax.nn.softmax(grid.reals(codes), axis) * jnp.floor(ratio(1, out.scale)))

    def mean(self, sums: Array, count: Array, how: Average, grid: Grid, out: Grid) -> Array:
        return out.codes(as_float(sums) * ratio(grid.scale, product(out.scale, count)))

    def average_pool(
        self, codes: Array, total: Total, count: Array, how: Average, grid: Grid, out: Grid
    ) -> Array:
        means = divide(total(grid.reals(codes)), as_float(count))
        return out.rounded(divide(means, as_float(out.scale)) + as_float(out.zero_point))


class UnsignedAdd(NamedTuple):
    add: AddPlan

    def codes(self, a: Array, b: Array, out: Grid) -> Array:
        a, b = (x.astype(jnp.uint8) ^ jnp.uint8(128) if _shift(x) else x for x in (a, b))
        return _signed_again(self.add.codes(a, b, _unsigned(out)), out)


class OnnxQdq(Onnx):
    """The same for a model in QDQ form, whose int8 tensors the runtime first moves up to uint8.

    That changes the ops that add a zero point before they round.
    """

    name = "onnx-qdq"

    def prepare_add(self, a: Grid, b: Grid, out: Grid) -> AddPlan:
        return UnsignedAdd(super().prepare_add(*map(_unsigned, (a, b, out))))

    def multiply(self, products: Array, a: Grid, b: Grid, out: Grid) -> Array:
        return _signed_again(super().multiply(products, a, b, _unsigned(out)), out)

    def average_pool(
        self, codes: Array, total: Total, count: Array, how: Average, grid: Grid, out: Grid
    ) -> Array:
        means = super().average_pool(codes, total, count, how, grid, _unsigned(out))
        return _signed_again(means, out)


def _shift(x: Array | Grid) -> int:
    return 128 if x.dtype == jnp.int8 else 0


def _unsigned(grid: Grid) -> Grid:
    if not _shift(grid):
        return grid
    moved = {name: getattr(grid, name) + 128 for name in ("zero_point", "low", "high")}
    return grid.replace(dtype=jnp.dtype(jnp.uint8), **moved)


def _signed_again(codes: Array, out: Grid) -> Array:
    return (codes.astype(jnp.int32) - 128).astype(jnp.int8) if _shift(out) else codes
