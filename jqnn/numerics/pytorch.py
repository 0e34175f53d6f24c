"""The arithmetic of PyTorch's quantized engines, as their vector loops do it, and of PT2E."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jqnn.numerics.base import (
    AddPlan,
    Average,
    Grid,
    Multiply,
    Named,
    Numerics,
    Rescale,
    RescaleInputs,
    Total,
    excess_steps,
)
from jqnn.numerics.exact import (
    ROUNDER,
    as_float,
    bits_of,
    fma,
    nan_to_lowest,
    pin,
    power_of_two_below,
    product,
    ratio,
)
from jqnn.numerics.fixed_point import shift_right

_POOL_LANES = 8  # channels past the last whole vector go through a scalar loop
_MOST_ONEDNN_GROUPS = 100
_QNNPACK_TABLES = ("hardswish", "hardsigmoid", "sigmoid", "tanh")


def _vector_reals(codes: Array, grid: Grid) -> Array:
    return fma(as_float(codes), as_float(grid.scale), -product(grid.zero_point, grid.scale))


def _vector_codes(reals: Array, out: Grid) -> Array:
    return out.codes(pin(reals) * ratio(1, out.scale))


def scalar_codes(reals: Array, out: Grid) -> Array:
    """How a single number is quantized, such as a clamp's bound or an entry of a table."""
    return out.rounded(product(reals, ratio(1, out.scale)) + as_float(out.zero_point))


class FloatAdd(NamedTuple):
    a: Grid
    b: Grid

    def codes(self, a: Array, b: Array, out: Grid) -> Array:
        return _vector_codes(_vector_reals(a, self.a) + _vector_reals(b, self.b), out)


class FloatBias(NamedTuple):
    """R(fma(bias, factor, sums) * multiplier) + z. Without a factor, the bias is in sums' units."""

    bias: Array
    factor: Array | None
    multiplier: Array

    def codes(self, sums: Array, out: Grid) -> Array:
        a = as_float(sums)
        total = pin(a + self.bias) if self.factor is None else fma(self.bias, self.factor, a)
        return out.codes(total * self.multiplier)


class Fbgemm(Numerics):
    name = "torch-fbgemm"

    def steps(self, x: Array, grid: Grid) -> Array:
        x, factor, z = as_float(x), ratio(1, grid.scale), as_float(grid.zero_point)
        position = product(x, factor) + z if grid.per_axis else fma(x, factor, z)
        return jnp.where(
            jnp.isnan(x), -jnp.inf if grid.per_axis else jnp.inf, jnp.round(position) - z
        )

    def bias_steps(self, bias: Array, sum_scale: Array) -> Array | None:
        return None

    def prepare_rescale(self, layer: RescaleInputs, out: Grid) -> Rescale:
        multiplier = ratio(layer.sum_scale, out.scale)
        if layer.bias is None:
            return Multiply(multiplier, None)
        if layer.per_channel:
            return FloatBias(ratio(layer.bias, layer.sum_scale), None, multiplier)
        return FloatBias(layer.bias, ratio(1, layer.sum_scale), multiplier)

    def prepare_add(self, a: Grid, b: Grid, out: Grid) -> AddPlan:
        return FloatAdd(a, b)

    def activate(self, function: Named, codes: Array, grid: Grid, out: Grid) -> Array:
        return _vector_codes(nan_to_lowest(function(_vector_reals(codes, grid))), out)

    def multiply(self, products: Array, a: Grid, b: Grid, out: Grid) -> Array:
        multiplier = product(product(a.scale, b.scale), ratio(1, out.scale))
        return out.codes(as_float(products) * multiplier)

    def mean(self, sums: Array, count: Array, how: Average, grid: Grid, out: Grid) -> Array:
        multiplier = ratio(ratio(grid.scale, out.scale), count)
        factor, z = ratio(1, ratio(1, multiplier)), as_float(out.zero_point)
        scalar = out.rounded(product(sums, factor) + z)
        if sums.ndim == 0 or (how.channels_first and how.rank < 3):
            return scalar
        channels = sums.shape[-1]
        in_vector = jnp.arange(channels) < channels - channels % _POOL_LANES
        if how.op == "pool":
            vector = out.codes(as_float(sums) * multiplier)
        else:
            vector = out.rounded(fma(as_float(sums), factor, z))
        return jnp.where(jnp.broadcast_to(in_vector, sums.shape), vector, scalar)


class OneDnn(NamedTuple):
    """R((sums * x_scale * w_scale + bias) * factor + z)."""

    x_scale: Array
    w_scale: Array
    bias: Array | None
    factor: Array

    def codes(self, sums: Array, out: Grid) -> Array:
        reals = product(product(sums, self.x_scale), self.w_scale)
        reals = reals if self.bias is None else pin(reals + self.bias)
        return out.rounded(product(reals, self.factor) + as_float(out.zero_point))


class Either(NamedTuple):
    is_first: Array
    first: Rescale
    second: Rescale

    def codes(self, sums: Array, out: Grid) -> Array:
        return jnp.where(self.is_first, self.first.codes(sums, out), self.second.codes(sums, out))


class X86(Fbgemm):
    """The default engine, on a CPU with VNNI. Without VNNI it is fbgemm throughout."""

    name = "torch-x86"

    def prepare_rescale(self, layer: RescaleInputs, out: Grid) -> Rescale:
        fbgemm = super().prepare_rescale(layer, out)
        is_declined = layer.groups > _MOST_ONEDNN_GROUPS or (
            layer.is_transposed and layer.per_channel
        )
        if not layer.window or is_declined:
            return fbgemm
        onednn = OneDnn(
            ratio(1, ratio(1, layer.x_scale)), layer.w_scale, layer.bias, ratio(1, out.scale)
        )
        if layer.w_zero_point is None:
            return onednn
        return Either(jnp.all(layer.w_zero_point == 0), onednn, fbgemm)


class ExactMultiply(NamedTuple):
    """`Multiply`, but the product is not rounded to float32 first."""

    multiplier: Array
    excess: Array | None

    def codes(self, sums: Array, out: Grid) -> Array:
        rounder = as_float(ROUNDER)
        steps = fma(as_float(sums), self.multiplier, rounder) - rounder
        return out.codes(steps if self.excess is None else pin(steps) + self.excess)


class ShiftAdd(NamedTuple):
    """A(((qa - za) * a_factor + (qb - zb) * b_factor) / 2**shift) + z."""

    a: Grid
    b: Grid
    a_factor: Array
    b_factor: Array
    shift: Array

    def codes(self, a: Array, b: Array, out: Grid) -> Array:
        total = self.a.steps(a) * self.a_factor + self.b.steps(b) * self.b_factor
        return out.shifted(shift_right(total, self.shift))


class Qnnpack(Fbgemm):
    name = "torch-qnnpack"

    def bias_steps(self, bias: Array, sum_scale: Array) -> Array:
        return jnp.round(product(bias, ratio(1, sum_scale)))

    def prepare_rescale(self, layer: RescaleInputs, out: Grid) -> Rescale:
        form = ExactMultiply if layer.is_depthwise and layer.window == (3, 3, 3) else Multiply
        return form(product(layer.sum_scale, ratio(1, out.scale)), excess_steps(layer, out))

    def prepare_add(self, a: Grid, b: Grid, out: Grid) -> AddPlan:
        if not a.dtype == b.dtype == jnp.uint8:  # the engine leaves other types to PyTorch
            return super().prepare_add(a, b, out)
        ratios = ratio(a.scale, out.scale), ratio(b.scale, out.scale)
        # Outside these limits, which are far wider than the engine's, every sum saturates or is 0.
        largest = power_of_two_below(jnp.clip(jnp.maximum(*ratios), 2.0**-10, 2.0**21))
        gain = 2.0**21 / largest
        factors = (jnp.round(jnp.minimum(r * gain, 2.0**22)).astype(jnp.int32) for r in ratios)
        return ShiftAdd(a, b, next(factors), next(factors), (bits_of(gain) >> 23) - 127)

    def mean(self, sums: Array, count: Array, how: Average, grid: Grid, out: Grid) -> Array:
        if grid.dtype != jnp.uint8 or how.rank > 2 or not how.is_even:
            return super().mean(sums, count, how, grid, out)
        return out.codes(as_float(sums) * ratio(grid.scale, product(out.scale, count)))

    def activate(self, function: Named, codes: Array, grid: Grid, out: Grid) -> Array:
        if grid.dtype != jnp.uint8 or function.name not in _QNNPACK_TABLES:
            return super().activate(function, codes, grid, out)
        return scalar_codes(pin(function(grid.reals(codes))), out)


class RealBias(NamedTuple):
    """R((sums * sum_scale + bias) * factor) + z.

    A bias that is rounded to the unit of the sums would miss PyTorch's code far more often.
    """

    sum_scale: Array
    bias: Array | None
    factor: Array

    def codes(self, sums: Array, out: Grid) -> Array:
        reals = product(sums, self.sum_scale)
        return out.codes((reals if self.bias is None else pin(reals + self.bias)) * self.factor)


class RealAdd(NamedTuple):
    a: Grid
    b: Grid

    def codes(self, a: Array, b: Array, out: Grid) -> Array:
        return _vector_codes(self.a.reals(a) + self.b.reals(b), out)


class Pt2e(Numerics):
    """A PT2E model as PyTorch runs it eagerly: float kernels between dequantize and quantize.

    A float kernel adds many terms in an order of its own. The exact sum stands in for that.
    """

    name = "torch-pt2e"

    def steps(self, x: Array, grid: Grid) -> Array:
        steps = product(x, ratio(1, grid.scale))
        return jnp.where(jnp.isnan(x), -as_float(grid.zero_point), steps)  # a cast gives NaN code 0

    def bias_steps(self, bias: Array, sum_scale: Array) -> Array | None:
        return None

    def prepare_rescale(self, layer: RescaleInputs, out: Grid) -> Rescale:
        return RealBias(layer.sum_scale, layer.bias, ratio(1, out.scale))

    def prepare_add(self, a: Grid, b: Grid, out: Grid) -> AddPlan:
        return RealAdd(a, b)

    def multiply(self, products: Array, a: Grid, b: Grid, out: Grid) -> Array:
        return _vector_codes(product(products, product(a.scale, b.scale)), out)

    def mean(self, sums: Array, count: Array, how: Average, grid: Grid, out: Grid) -> Array:
        return _vector_codes(ratio(product(sums, grid.scale), count), out)

    def average_pool(
        self, codes: Array, total: Total, count: Array, how: Average, grid: Grid, out: Grid
    ) -> Array:
        return _vector_codes(ratio(total(grid.reals(codes)), count), out)
