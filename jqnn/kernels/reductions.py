"""Sums, minima and maxima, written so that XLA compiles each to a single loop."""

import functools
from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.numerics.exact import reinterpreted

SAFE_DEPTH = (2**31 - 1) // 255**2  # this many products of 8-bit codes never overflow int32


def added(terms: Iterable[Array]) -> Array:
    return functools.reduce(jnp.add, terms)


def total(terms: list[Array]) -> list[Array]:
    """The sums of arrays along their last axis, in one loop with whatever computes them.

    XLA would write a long sum's terms to memory first, unless it is one of several.
    """
    given = tuple(terms) if len(terms) > 1 else (terms[0], jnp.zeros_like(terms[0]))
    zeros, last = (np.zeros((), terms[0].dtype),) * len(given), terms[0].ndim - 1
    sums = lax.reduce(given, zeros, lambda a, b: tuple(map(jnp.add, a, b)), (last,))
    return list(sums) if len(terms) > 1 else [sums[0] + sums[1]]


def centring_shift(steps: Array, half: int) -> Array:
    """`(rows, 1)`: how far each row's steps move to lie from `-half` to `half - 1`, as codes do."""
    zero = np.zeros((), steps.dtype)
    low, high = lax.reduce(
        (steps, steps), (zero, zero), lambda a, b: (lax.min(a[0], b[0]), lax.max(a[1], b[1])), (1,)
    )
    return (jnp.maximum(high - half + 1, 0) + jnp.minimum(low + half, 0))[:, None]


def min_and_max(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """The minimum and maximum of float32 values along `axes`, with 0 included and the axes kept.

    Floats of one sign are in the order of their bits, where NaN is the largest and cannot get lost.
    Two reductions of integers become one vector loop, which those of floats do not.
    """
    keys = tuple(reinterpreted(x, dtype) for dtype in (jnp.uint32, jnp.int32))
    zeros = np.uint32(2**31), np.int32(0)
    found = lax.reduce(keys, zeros, lambda a, b: tuple(map(lax.max, a, b)), axes)
    low, high = (lax.bitcast_convert_type(jnp.expand_dims(y, axes), jnp.float32) for y in found)
    return low, high
