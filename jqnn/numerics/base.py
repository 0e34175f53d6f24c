"""The interface of a runtime's arithmetic, with the defaults that runtimes share."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.numerics.exact import as_float, pin, ratio, round_between

Total = Callable[[Array], Array]


def static(default: Any = dataclasses.MISSING) -> Any:
    """A field of a pytree dataclass that is not a leaf."""
    return dataclasses.field(default=default, metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Grid:
    """The values that codes stand for. Each array broadcasts against the tensor."""

    scale: Array
    zero_point: Array  # int32, as are the bounds
    low: Array
    high: Array
    dtype: np.dtype = static()
    per_axis: bool = static(False)

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    def codes(self, steps: Array) -> Array:
        """R(steps) + z, clamped, for codes of at most 16 bits."""
        z = self.zero_point
        return (round_between(steps, self.low - z, self.high - z) + z).astype(self.dtype)

    def rounded(self, position: Array) -> Array:
        """R(position), clamped, for a position that already includes z."""
        return round_between(position, self.low, self.high).astype(self.dtype)

    def shifted(self, steps: Array) -> Array:
        """Whole steps + z, clamped."""
        z = self.zero_point
        return (jnp.clip(steps, self.low - z, self.high - z) + z).astype(self.dtype)

    def steps(self, codes: Array) -> Array:
        """q - z in int32."""
        return codes.astype(jnp.int32) - self.zero_point

    def reals(self, codes: Array) -> Array:
        """(q - z) * s in float32."""
        return pin(as_float(self.steps(codes)) * as_float(self.scale))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Named:
    """An elementwise function for which a runtime may have a kernel of its own."""

    name: str = static()
    function: Callable[..., Array] = static()
    parameters: tuple[Any, ...] = ()

    def __call__(self, x: Array) -> Array:
        return self.function(x, *self.parameters)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RescaleInputs:
    """What a runtime needs to know of a convolution or matmul in order to round its sums."""

    x_scale: Array
    w_scale: Array
    sum_scale: Array  # their product
    bias: Array | None  # the part that is not in the sums, as real values
    w_zero_point: Array | None  # None if it is known to be 0
    window: tuple[int, ...] = static()  # empty for a matmul
    groups: int = static()
    is_depthwise: bool = static()
    is_transposed: bool = static()
    per_channel: bool = static()
    # If all is concrete: the least and the greatest sum of each channel, with its bias, in int64.
    reach: tuple[np.ndarray, np.ndarray] | None = None
    has_wide_weights: bool = static(False)  # of 16 bits


class Rescale(Protocol):
    def codes(self, sums: Array, out: Grid) -> Array: ...


class WideRescale(Protocol):
    def codes(self, sums: tuple[Array, Array], out: Grid) -> Array:
        """From the high and low uint32 of int64 sums."""


class AddPlan(Protocol):
    def codes(self, a: Array, b: Array, out: Grid) -> Array: ...


class Multiply(NamedTuple):
    """R(sums * multiplier) + z."""

    multiplier: Array
    excess: Array | None  # in steps: a bias that int32 cannot hold

    def codes(self, sums: Array, out: Grid) -> Array:
        steps = as_float(sums) * self.multiplier
        return out.codes(steps if self.excess is None else pin(steps) + self.excess)


class Average(NamedTuple):
    """Which op takes a mean. Runtimes have a kernel for each, and they round differently."""

    op: Literal["mean", "pool", "adaptive"]
    rank: int  # how many axes it averages over
    is_even: bool = True  # whether the windows of an adaptive pool tile the input
    channels_first: bool = False


class Numerics(abc.ABC):
    """One runtime's rounding, for codes of at most 16 bits.

    A `prepare_*` method depends only on parameters, so a model calls it once. It returns a
    pytree with a `codes` method. Where a runtime has no integer kernel for an op, it dequantizes,
    computes and quantizes; so do the methods here.
    """

    name: str
    cheap_functions: tuple[str, ...] = ()  # quicker to compute than to look up in a table
    product_bits: int = 8  # the widest codes for whose products the runtime has integer kernels

    @abc.abstractmethod
    def steps(self, x: Array, grid: Grid) -> Array:
        """Real values in steps of the grid, as float32 that rounds half to even to q - z.

        NaN becomes the infinity on the side where the runtime puts it.
        """

    @abc.abstractmethod
    def bias_steps(self, bias: Array, sum_scale: Array) -> Array | None:
        """A bias in whole units of the sums, or None if the runtime adds it as a float."""

    @abc.abstractmethod
    def prepare_rescale(self, layer: RescaleInputs, out: Grid) -> Rescale: ...

    def prepare_wide_rescale(self, layer: RescaleInputs, out: Grid) -> WideRescale:
        """For sums of 64 bits. Only a runtime whose `product_bits` are 16 has them."""
        raise NotImplementedError(f"numerics={self.name!r} has no sums of 64 bits")

    @abc.abstractmethod
    def prepare_add(self, a: Grid, b: Grid, out: Grid) -> AddPlan: ...

    @abc.abstractmethod
    def multiply(self, products: Array, a: Grid, b: Grid, out: Grid) -> Array:
        """Codes from (qa - za)(qb - zb)."""

    @abc.abstractmethod
    def mean(self, sums: Array, count: Array, how: Average, grid: Grid, out: Grid) -> Array:
        """Codes from the sums of q - z, and the divisor of each."""

    def average_pool(
        self, codes: Array, total: Total, count: Array, how: Average, grid: Grid, out: Grid
    ) -> Array:
        """A pool whose windows slide. `total` sums each in row-major order, padding with 0."""
        return self.mean(total(grid.steps(codes)), count, how, grid, out)

    def quantize(self, x: Array, out: Grid) -> Array:
        return out.codes(self.steps(x, out))

    def requantize(self, codes: Array, grid: Grid, out: Grid) -> Array:
        return self.quantize(grid.reals(codes), out)

    def activate(self, function: Named, codes: Array, grid: Grid, out: Grid) -> Array:
        return self.quantize(pin(function(grid.reals(codes))), out)

    def subtract(self, a: Array, b: Array, grids: tuple[Grid, Grid], out: Grid) -> Array:
        return self.quantize(grids[0].reals(a) - grids[1].reals(b), out)

    def softmax(self, codes: Array, axis: int, grid: Grid, out: Grid) -> Array:
        return self.quantize(jax.nn.softmax(grid.reals(codes), axis), out)


def excess_steps(layer: RescaleInputs, out: Grid) -> Array | None:
    """In a runtime with an int32 bias, what that could not hold, in steps of the output."""
    return None if layer.bias is None else ratio(layer.bias, out.scale)
