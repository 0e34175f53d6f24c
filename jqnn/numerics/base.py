"""What a runtime's arithmetic has to provide."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jqnn.numerics.exact import as_float, pin, round_between


class Grid(NamedTuple):
    """The values that codes stand for. Each array broadcasts against the tensor."""

    scale: Array
    zero_point: Array  # int32, as are the bounds
    low: Array
    high: Array

    def codes(self, steps: Array) -> Array:
        """R(steps) + z, clamped, for codes of at most 16 bits."""
        z = self.zero_point
        return round_between(steps, self.low - z, self.high - z) + z

    def reals(self, codes: Array) -> Array:
        """(q - z) * s in float32."""
        return pin(as_float(codes.astype(jnp.int32) - self.zero_point) * as_float(self.scale))


# Sums a function of the codes over each pooling window, in row-major order, padding with 0.
WindowSum = Callable[[Array], Array]


class Numerics(abc.ABC):
    """One runtime's rounding. Methods take and return int32 codes.

    A `prepare_*` method depends only on parameters, so a model calls it once. It returns a
    pytree, which its partner takes as `plan`.
    """

    name: str

    @abc.abstractmethod
    def steps(self, x: Array, grid: Grid) -> Array:
        """Real values in steps of the grid, as float32 that rounds half to even to q - z."""

    @abc.abstractmethod
    def prepare_rescale(self, sum_scale: Array, out: Grid) -> Any:
        """Plan to turn sums of products, in steps of `sum_scale`, into codes."""

    @abc.abstractmethod
    def rescale(self, sums: Array, plan: Any, out: Grid, excess: Array | None) -> Array:
        """Codes for sums that include their bias, but for a real `excess` too large for int32."""

    @abc.abstractmethod
    def prepare_add(self, a: Grid, b: Grid, out: Grid) -> Any:
        """Plan to add codes on two grids."""

    @abc.abstractmethod
    def add(self, a: Array, b: Array, plan: Any, out: Grid, dtype: DTypeLike) -> Array:
        """Codes for the sum of two tensors, in `dtype`."""

    @abc.abstractmethod
    def mean(self, sums: Array, count: Array, grid: Grid, out: Grid) -> Array:
        """Codes for the means of whole axes, from the sums of q - z."""

    @abc.abstractmethod
    def average_pool(
        self, codes: Array, window_sum: WindowSum, count: Array, grid: Grid, out: Grid
    ) -> Array:
        """Codes for the means of windows that hold `count` values."""
