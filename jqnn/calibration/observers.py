"""Observers as pure functions of an explicit state, whose size does not grow with the data."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jqnn.numerics.exact import as_float


class Range(NamedTuple):
    low: Array
    high: Array


class MinMax:
    """The smallest and the largest value seen."""

    def init(self) -> Range:
        return Range(jnp.float32(jnp.inf), jnp.float32(-jnp.inf))

    def update(self, state: Range, x: Array) -> Range:
        x = as_float(x)
        return self.merge(state, Range(x.min(initial=jnp.inf), x.max(initial=-jnp.inf)))

    def merge(self, a: Range, b: Range) -> Range:
        return Range(jnp.minimum(a.low, b.low), jnp.maximum(a.high, b.high))

    def finish(self, state: Range) -> Range:
        return state
