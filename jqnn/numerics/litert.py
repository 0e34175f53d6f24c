"""The arithmetic of LiteRT's reference kernels, which TFLite Micro shares."""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.numerics import fixed_point, tables, wide
from jqnn.numerics.base import Average, Grid, Named, Numerics, Rescale, RescaleInputs, excess_steps
from jqnn.numerics.exact import as_float, divide, nan_to_lowest, pin, product, ratio, round_away
from jqnn.numerics.fixed_point import SHORT, Multiplier, ShortMultiplier, WideMultiplier


class FixedRescale(NamedTuple):
    """Double rounding with a `Multiplier`, or one rounding of a float64 product."""

    factor: Multiplier | wide.Float64
    excess: Array | None

    def codes(self, sums: Array, out: Grid) -> Array:
        factor = self.factor
        steps = factor(sums) if isinstance(factor, Multiplier) else wide.times(sums, factor)
        return _with_excess(steps, self.excess, out)


class Int64Rescale(NamedTuple):
    """`FixedRescale` for the sums of 16-bit codes."""

    factor: WideMultiplier | wide.Float64
    excess: Array | None

    def codes(self, sums: wide.Words, out: Grid) -> Array:
        by = self.factor
        steps = by(sums) if isinstance(by, WideMultiplier) else wide.wide_times(sums, by)
        return _with_excess(steps, self.excess, out)


def _with_excess(steps: Array, excess: Array | None, out: Grid) -> Array:
    return out.shifted(steps) if excess is None else out.codes(as_float(steps) + excess)


class ShortRescale(NamedTuple):
    """`FixedRescale` for sums whose bounds are known, as quick as a rescale in floats."""

    factor: ShortMultiplier  # which also adds the zero point

    @classmethod
    def of(cls, factor: Multiplier, reach: tuple[Any, Any], out: Grid) -> Self | None:
        """In NumPy. It is None if some channel's sums need all of int32."""
        z, low, high = (np.asarray(x, np.int64) for x in (out.zero_point, out.low, out.high))
        factor = jax.tree.map(lambda x: x.astype(np.int64), factor)
        short: Any = ShortMultiplier.of(factor, most_right=31)
        sums = np.clip(np.stack(reach) << short.left, -(2**31), 2**31 - 1)
        doubled, halves = sums * short.mantissa >> 30, short.halves + (z << short.right)
        ends = doubled + halves + (doubled >> 63 & short.away) >> short.right
        least, most = np.clip(ends, low, high)
        is_dead = least == most  # such a channel often has a tiny scale, and so a huge bias
        fits = (abs(sums) < SHORT) & (abs(doubled) + abs(halves) < 2**31 - 2)
        if not (fits | is_dead).all():
            return None
        short = short._replace(
            mantissa=np.where(is_dead, 0, short.mantissa),
            left=short.left if short.left.any() else None,
            halves=np.where(is_dead, least, halves),
            away=None if (low >= z).all() else short.away,
            right=np.where(is_dead, 0, short.right),
        )
        return cls(jax.tree.map(lambda x: x.astype(np.int32), short))

    def codes(self, sums: Array, out: Grid) -> Array:
        return jnp.clip(self.factor(sums), out.low, out.high).astype(out.dtype)


class FixedAdd(NamedTuple):
    a: Grid
    b: Grid
    a_factor: Multiplier
    b_factor: Multiplier
    out_factor: Multiplier

    def codes(self, a: Array, b: Array, out: Grid, sign: int = 1) -> Array:
        headroom = _headroom(self.a, self.b)

        def times(x: Array, factor: Multiplier, clamps: bool = False) -> Array:
            is_short = headroom == 20  # steps of 16 bits fill int32
            return ShortMultiplier.of(factor, clamps=clamps)(x) if is_short else factor(x)

        left = times(self.a.steps(a) << headroom, self.a_factor)
        right = times(self.b.steps(b) << headroom, self.b_factor)
        return out.shifted(times(left + sign * right, self.out_factor, clamps=True))


def _headroom(a: Grid, b: Grid) -> int:
    return 20 if a.dtype.itemsize == b.dtype.itemsize == 1 else 15


def _are_int16(*grids: Grid) -> bool:
    """Whether they suit the runtime's tables, which serve a whole tensor."""
    return all(grid.dtype == jnp.int16 and not grid.scale.ndim for grid in grids)


def _are_centred(grid: Grid, out: Grid) -> Array:
    return (grid.zero_point == 0) & (out.zero_point == 0)


def _hardswish(steps: Array, grid: Grid, out: Grid) -> Array:
    """x * clip(x / 3 + 1, 0, 2) / 2, in 16-bit fractions."""

    def factor(unit: Any) -> tuple[Array, Array]:
        mantissa, shift = Multiplier.of(ratio(product(grid.scale, 2.0**-7), unit))
        return jnp.minimum((mantissa >> 15) + 1 >> 1, 2**15 - 1), shift

    times = functools.partial(fixed_point.multiply, bits=16)

    def doubled(x: Array, shift: Array) -> Array:
        return jnp.clip(x << jnp.clip(shift, 0, 15), -(2**15), 2**15 - 1)

    (to_out, out_shift), (to_third, shift), fine = factor(out.scale), factor(3 / 2**15), steps << 7
    third = doubled(times(doubled(fine, shift - 1), to_third), jnp.minimum(shift, 1))
    gate = fixed_point.shift_right(third, jnp.maximum(-shift, 0)) + 2**15 >> 1
    gated = lax.div(gate * times(fine, to_out), jnp.int32(2**15))
    return fixed_point.shift_right(gated, jnp.maximum(-out_shift, 0))


class LiteRT(Numerics):
    name = "litert"
    product_bits = 16

    def steps(self, x: Array, grid: Grid) -> Array:
        return jnp.where(
            jnp.isnan(x), -jnp.inf, round_away(divide(as_float(x), as_float(grid.scale)))
        )

    def bias_steps(self, bias: Array, sum_scale: Array) -> Array:
        return round_away(ratio(bias, sum_scale))

    def prepare_rescale(self, layer: RescaleInputs, out: Grid) -> Rescale:
        scales, excess = (layer.x_scale, layer.w_scale, out.scale), excess_steps(layer, out)
        if not layer.window:
            return FixedRescale(wide.quotient(*scales), excess)
        factor = Multiplier.of(*scales)
        if layer.reach is None or excess is not None:
            return FixedRescale(factor, excess)
        return ShortRescale.of(factor, layer.reach, out) or FixedRescale(factor, None)

    def prepare_wide_rescale(self, layer: RescaleInputs, out: Grid) -> Int64Rescale:
        scales, excess = (layer.x_scale, layer.w_scale, out.scale), excess_steps(layer, out)
        if not layer.window and not layer.has_wide_weights:
            return Int64Rescale(wide.quotient(*scales), excess)
        return Int64Rescale(WideMultiplier.of(Multiplier.of(*scales)), excess)

    def prepare_add(self, a: Grid, b: Grid, out: Grid) -> FixedAdd:
        common = 2 * jnp.maximum(as_float(a.scale), as_float(b.scale))
        a_factor, b_factor = (Multiplier.of(grid.scale, over=common) for grid in (a, b))
        out_factor = Multiplier.of(common, 2.0 ** -_headroom(a, b), out.scale)
        return FixedAdd(a, b, a_factor, b_factor, out_factor)

    def subtract(self, a: Array, b: Array, grids: tuple[Grid, Grid], out: Grid) -> Array:
        return self.prepare_add(*grids, out).codes(a, b, out, sign=-1)

    def multiply(self, products: Array, a: Grid, b: Grid, out: Grid) -> Array:
        return out.shifted(Multiplier.of(a.scale, b.scale, out.scale)(products))

    def requantize(self, codes: Array, grid: Grid, out: Grid) -> Array:
        factor = ShortMultiplier.of(Multiplier.of(grid.scale, over=out.scale), clamps=True)
        return out.shifted(factor(grid.steps(codes)))

    def activate(self, function: Named, codes: Array, grid: Grid, out: Grid) -> Array:
        name, steps = function.name, grid.steps(codes)
        if name == "leaky_relu":
            positive, negative = (
                Multiplier.of(as_float(slope), grid.scale, out.scale)(steps)
                for slope in (1, *function.parameters)
            )
            return out.shifted(jnp.where(steps >= 0, positive, negative))
        reals = pin(nan_to_lowest(function(grid.reals(codes))))
        table = out.codes(round_away(reals * ratio(1, out.scale)))  # as the runtime fills one
        scale, out_scale = as_float(grid.scale), as_float(out.scale)
        if name == "hardswish" and grid.dtype.itemsize == out.dtype.itemsize == 1:
            # The runtime refuses an output that is finer than its own intermediate values.
            is_defined, fixed = scale < 128 * out_scale, _hardswish(steps, grid, out)
        elif name in ("sigmoid", "tanh") and _are_int16(grid, out):
            is_q15 = tables.is_near_power(out_scale, -15) if name == "tanh" else out_scale == 2**-15
            is_defined = is_q15 & (scale < 5) & _are_centred(grid, out)
            fixed = tables.sigmoid_or_tanh(name == "tanh", steps, scale)
        elif name in ("gelu", "gelu_tanh") and _are_int16(grid, out):
            entries = tables.table(function, (scale, grid.zero_point), (out_scale, out.zero_point))
            is_defined, fixed = _are_centred(grid, out), tables.interpolated(entries, codes)
        else:
            return table
        return jnp.where(is_defined, out.shifted(fixed), table)

    def mean(self, sums: Array, count: Array, how: Average, grid: Grid, out: Grid) -> Array:
        # The division by `count` goes into the multiplier.
        mantissa, shift = Multiplier.of(grid.scale, over=out.scale)
        divisor = count.astype(jnp.uint32)
        room = jnp.minimum(31 - wide.signed(lax.clz(divisor)), 31 + shift)
        widened = wide.multiply(wide.unsigned(mantissa), wide.unsigned(jnp.int32(1) << room))
        (_, divided), _ = wide.long_divide(widened, divisor, 0)
        rescaled = out.shifted(Multiplier(wide.signed(divided), shift - room)(sums))
        if how.op == "mean":
            return rescaled
        # Whole and remaining parts, since the sum of the codes themselves may not fit int32.
        whole, twice_rest = sums // count + grid.zero_point, 2 * (sums % count)
        averages = whole + (twice_rest + (whole >= 0).astype(jnp.int32) > count).astype(jnp.int32)
        # The runtime's pool cannot change the parameters. Its mean can.
        is_kept = (as_float(grid.scale) == as_float(out.scale)) & (
            grid.zero_point == out.zero_point
        )
        return jnp.where(is_kept, out.shifted(averages - out.zero_point), rescaled)

    def softmax(self, codes: Array, axis: int, grid: Grid, out: Grid) -> Array:
        floats = super().softmax(codes, axis, grid, out)
        if _are_int16(grid, out):
            steps, fits = tables.softmax(codes, axis, as_float(grid.scale))
            is_q15 = (abs(as_float(out.scale) * 2**15 - 1) <= 1e-3) & (out.zero_point == 0)
            return jnp.where(is_q15 & fits, out.shifted(steps), floats)
        if grid.dtype.itemsize > 1 or out.dtype.itemsize > 1 or grid.per_axis:
            return floats
        digits, exponent = wide.frexp(jnp.minimum(as_float(grid.scale), 31) * 2.0**26)
        factor = Multiplier(wide.signed(digits << 7), jnp.maximum(exponent, -31))
        gaps = codes.astype(jnp.int32) - codes.max(axis, keepdims=True).astype(jnp.int32)
        is_near = -gaps <= jnp.int32(31 << 26) >> jnp.maximum(factor.shift, 0)
        powers = jnp.where(is_near, fixed_point.exp_of_negative(factor(gaps)), 0)
        total = fixed_point.shift_right(powers, 12).sum(axis, dtype=jnp.int32, keepdims=True)
        zeros = lax.clz(total)
        share = fixed_point.multiply(
            powers, fixed_point.one_over_one_plus(total << zeros & 2**31 - 1)
        )
        fixed = out.shifted(fixed_point.shift_right(share, 35 - zeros))
        # The runtime has only this output scale, and its shift overflows past this total.
        is_defined = (out.scale == 1 / 256) & (
            as_float(powers).sum(axis, keepdims=True) < 511 * 2.0**31
        )
        return jnp.where(is_defined, fixed, floats)
