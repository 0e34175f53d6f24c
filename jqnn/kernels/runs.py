"""A weight `(out, depth)` as the CPU kernels read it.

Each row is cut into runs: neighbouring values that share a scale and a zero point.
"""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqnn.kernels.decoding import CodeReader
from jqnn.kernels.devices import stripe_count
from jqnn.numerics.base import static
from jqnn.numerics.exact import as_float

_SHORTEST_RUN = 32  # shorter ones cost more than padding does


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Runs:
    """A real value is `(read(data, place) - zero) * scale`, for each place in an item of `data`."""

    data: Array  # (out, runs, items)
    scale: Array  # (out, runs). Where one serves a whole row, there is one column.
    zero: Array | None  # likewise; None for formats that have no zero point
    read: CodeReader = static()

    @property
    def places(self) -> int:
        return self.read.places

    @property
    def length(self) -> int:
        """How many values a run has."""
        return self.data.shape[-1] * self.places

    @property
    def height(self) -> int:
        """How many rows of `reals` an entry of the first axis stands for."""
        return 1

    @property
    def width(self) -> int:
        """How many values a row of `reals` has."""
        return self.data.shape[1] * self.length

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
        count, items = self.width // self.length, self.data.shape[-1]
        padded = jnp.pad(x, ((0, 0), (0, self.width - x.shape[1])))
        return padded.reshape(x.shape[0], count, items, self.places).swapaxes(2, 3)

    def restored(self, y: Array) -> Array:
        """Rows in the order of `reals`, put back in that of the weight. The padding stays."""
        count, items = self.width // self.length, self.data.shape[-1]
        return y.reshape(y.shape[0], count, self.places, items).swapaxes(2, 3).reshape(y.shape)

    def levels(self) -> Array:
        """Every code, as `(out, runs, places, items)`."""
        place = lax.broadcasted_iota(jnp.int16, (1, 1, self.places, 1), 2)
        return self.read(self.data[:, :, None], place)

    def bytes(self) -> Array:
        """Packed integers as int8 `(out, runs, length)`, in the weight's own order."""
        place, bits = lax.broadcasted_iota(jnp.uint8, (1, 1, self.places), 2), self.read.bits
        shifted = data = self.data.reshape(len(self.data), -1, 1)  # a long loop is vectorized
        for own in range(1, self.places):
            shifted = jnp.where(place == own, data >> bits * own, shifted)
        sign = 2 ** (bits - 1) * (self.read.codes == jnp.int8)
        codes = ((shifted & 2**bits - 1) ^ sign).astype(jnp.int8) - sign
        return lax.optimization_barrier(codes).reshape(*self.data.shape[:2], self.length)

    def reals(self) -> Array:
        """The real values as a matrix, whose rows are in the order of `arranged`."""
        steps = self.levels()
        if self.zero is not None:
            steps -= self._spread(self.zero).astype(steps.dtype)
        reals = lax.optimization_barrier(as_float(steps) * as_float(self._spread(self.scale)))
        return reals.reshape(-1, self.width)

    def _spread(self, leaf: Array) -> Array:
        return leaf[..., None, None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ColumnRuns(Runs):
    """A weight that is stored `(depth, out)`, so that its runs go down the columns.

    `data` is `(runs, length, items)`, and the parameters are `(runs, places, items)`. It is for
    one device, since `reals` takes the places of each item far apart.
    """

    @classmethod
    def of(cls, data: Array, parameters: Any, read: CodeReader, block: int) -> Self:
        """From scales and zero points `(out, blocks)`. It may add rows, as `cut` adds values."""
        depth, items = data.shape
        run = math.gcd(block, depth)
        run = block if run < _SHORTEST_RUN else run
        count = -(-depth // run)

        def by_place(leaf: Array) -> Array:
            padded = jnp.pad(leaf.T, ((0, 0), (0, items * read.places - len(leaf))))
            own = padded.reshape(-1, items, read.places).swapaxes(1, 2)
            shape = (count, read.places, items)
            spread = jnp.broadcast_to(repeated(own, block // run, count, 0), shape)
            return lax.optimization_barrier(spread)

        data = jnp.pad(data, ((0, count * run - depth), (0, 0))).reshape(count, run, items)
        scale, zero = jax.tree.map(by_place, parameters)
        return cls(data, scale, zero, read)

    @property
    def height(self) -> int:
        return self.data.shape[1]

    @property
    def width(self) -> int:
        return self.length

    def _spread(self, leaf: Array) -> Array:
        return leaf[:, None]


def repeated(leaf: Array, times: int, count: int, axis: int) -> Array:
    """Parameters for `count` runs, each block being `times` runs. A single one broadcasts."""
    if leaf.shape[axis] == 1 or times == 1:
        return leaf
    return lax.optimization_barrier(lax.slice_in_dim(leaf.repeat(times, axis), 0, count, 1, axis))
