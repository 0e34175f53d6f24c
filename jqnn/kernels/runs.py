"""A weight `(out, depth)` as the kernels read it: in runs that share their parameters."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqnn.kernels.decoding import Decoder
from jqnn.kernels.devices import stripe_count
from jqnn.numerics.base import static

SAFE_DEPTH = (2**31 - 1) // 255**2  # this many products of 8-bit codes never overflow int32
_SHORTEST_RUN = 32  # shorter ones cost more than padding does


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Runs:
    """A real value is `(read(data, place) - zero) * scale`, for each place in an item of `data`."""

    data: Array  # (out, runs, items)
    scale: Array  # (out, runs). Where one serves a whole row, there is one column.
    zero: Array | None  # likewise; None for formats that have no zero point
    read: Decoder = static()

    @property
    def places(self) -> int:
        return self.read.places

    @property
    def length(self) -> int:
        """How many values a run has."""
        return self.data.shape[-1] * self.places

    def cut(self, block: int, devices: int, longest: int | None = None) -> Self:
        """From one run a row, whose parameters change every `block` values, to true runs.

        No run straddles two devices. Zeros in the input cancel whatever this adds to a row.
        """
        out, _, items = self.data.shape
        whole, stripes = block // self.places, stripe_count(items, devices)
        most = whole if longest is None else math.gcd(whole, longest // self.places)
        run = math.gcd(most, items // stripes)
        if run * self.places < _SHORTEST_RUN and stripes == 1:
            run = most
        count, data = -(-items // run), self.data
        if extra := count * run - items:
            data = lax.optimization_barrier(jnp.pad(data, ((0, 0), (0, 0), (0, extra))))
        scale, zero = jax.tree.map(
            lambda leaf: repeated(leaf, whole // run, count, 1), (self.scale, self.zero)
        )
        return dataclasses.replace(self, data=data.reshape(out, count, run), scale=scale, zero=zero)

    def arranged(self, x: Array) -> Array:
        """An input `(rows, depth)` as `(rows, runs, places, items)`."""
        _, count, items = self.data.shape
        padded = jnp.pad(x, ((0, 0), (0, count * self.length - x.shape[1])))
        return padded.reshape(x.shape[0], count, items, self.places).swapaxes(2, 3)

    def levels(self) -> Array:
        """Every code, as `(out, runs, places, items)`."""
        place = lax.broadcasted_iota(jnp.int16, (1, 1, self.places, 1), 2)
        return self.read(self.data[:, :, None], place)


def repeated(leaf: Array, times: int, count: int, axis: int) -> Array:
    """Parameters for `count` runs, each block being `times` runs. A single one broadcasts."""
    if leaf.shape[axis] == 1 or times == 1:
        return leaf
    return lax.optimization_barrier(lax.slice_in_dim(leaf.repeat(times, axis), 0, count, 1, axis))


def added(terms: Iterable[Array]) -> Array:
    return functools.reduce(jnp.add, terms)


def total(terms: list[Array]) -> list[Array]:
    """The sums of int32 arrays along their last axis, in one loop with whatever computes them.

    XLA would write a long sum's terms to memory first, unless it is one of several.
    """
    given = tuple(terms) if len(terms) > 1 else (terms[0], jnp.zeros_like(terms[0]))
    zeros, last = (jnp.int32(0),) * len(given), terms[0].ndim - 1
    sums = lax.reduce(given, zeros, lambda a, b: tuple(map(jnp.add, a, b)), (last,))
    return list(sums) if len(terms) > 1 else [sums[0] + sums[1]]
