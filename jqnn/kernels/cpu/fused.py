"""Products of a few rows with quantized weights, which decode each code as they multiply it.

`x` is `(rows, depth)`: float32, or int16 steps of 8-bit codes. The result is float32.

XLA vectorizes an innermost loop only if it is too long to unroll, and never a sum of floats. So the
loop runs across lanes, and its body adds up slices.
"""

import itertools
import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.kernels.decoding import CodeReader, after
from jqnn.kernels.devices import stripe_count
from jqnn.kernels.matmul import in_rows
from jqnn.kernels.reductions import added, total
from jqnn.kernels.runs import Runs, repeated
from jqnn.numerics.exact import as_float

SPAN = 128  # the values that one pass across the lanes takes
_LANES = 16
_SLICES = 16


def whole_rows(x: Array, w: Runs) -> Array:
    """The product of integers, for a weight with one scale in each row."""
    assert w.zero is not None
    inputs, data = in_rows(w.arranged(x))[:, 0].astype(jnp.int32), w.data[None, :, 0]
    zero = lax.optimization_barrier(w.zero.astype(jnp.int16))[None]
    # Reading the weight bounds this loop, so taking off its zero point there is free.
    steps = ((w.read(data, p) - zero) for p in range(w.places))
    sums = total([own.astype(jnp.int32) * inputs[:, None, p] for p, own in enumerate(steps)])
    return as_float(added(sums)) * as_float(w.scale).T


def by_runs(x: Array, w: Runs, block: int, devices: int) -> Array:
    """For integers whose parameters change every `block` values, in a `w` with one run a row.

    One loop sums each block's products, and scales that sum. Nothing is masked: a byte that is
    shifted down to one code still holds the codes above it, so the next place takes their share
    out of its input.
    """
    cut = w.cut(block, devices, SPAN)
    # A short last block cuts all into pieces, but a sum for each piece would cost the most.
    pieces = block // cut.length if block <= SPAN and devices == 1 else 1
    scale, zero = (w.scale, w.zero) if pieces > 1 else (cut.scale, cut.zero)
    assert zero is not None
    (out, count, items), rows, bits = cut.data.shape, x.shape[0], w.read.bits
    lanes, blocks = math.gcd(items, 2 * _LANES), -(-count // pieces)
    steps = jnp.pad(cut.arranged(x), ((0, 0), (0, blocks * pieces - count), (0, 0), (0, 0)))
    data, zero = cut.data.reshape(out, count, items // lanes, lanes), zero.astype(jnp.int32)
    whole = jnp.pad(x, ((0, 0), (0, blocks * pieces * cut.length - x.shape[1])))
    (x_sums,) = total([whole.reshape(rows, blocks, pieces * cut.length).astype(jnp.int32)])
    # Flipping its sign bit makes a packed code unsigned.
    sign = 2 ** (bits - 1) * (w.places > 1 and w.read.codes == jnp.int8)
    signs = sum(sign << bits * place for place in range(w.places))
    if w.places > 1:
        steps -= jnp.pad(steps[:, :, :-1], ((0, 0), (0, 0), (1, 0), (0, 0))) << bits
    inputs = in_rows(steps).reshape(rows, 1, blocks, pieces, w.places, items // lanes, lanes)

    def products(piece: int, part: int) -> Iterator[Array]:
        own = data[:, :, part]
        if pieces > 1:  # past the end it reads the last piece again, for inputs of 0
            index = jnp.minimum(jnp.arange(blocks, dtype=jnp.int32) * pieces + piece, count - 1)
            own = own.at[:, index].get(mode="promise_in_bounds")
        for place in range(w.places):
            codes = (own[None].astype(jnp.int16) ^ signs) >> bits * place
            yield codes.astype(jnp.int32) * inputs[:, :, :, piece, place, part].astype(jnp.int32)

    every = itertools.product(range(pieces), range(items // lanes))
    sums = added(term for at in every for term in products(*at)).sum(-1, dtype=jnp.int32)
    sums -= lax.optimization_barrier(zero + sign)[None] * x_sums[:, None]
    return total([as_float(sums) * as_float(scale)[None]])[0]


def by_lanes(x: Array, w: Runs, devices: int) -> Array:
    """For floats, and runs of at most `SPAN` values. Several short ones are joined to a span."""
    out, count, items = w.data.shape
    local = count // stripe_count(count, devices)
    most = min(_most_slices(w.read) * _LANES * w.places // w.length, _SLICES)
    fitting = [n for n in range(1, most + 1) if local % n == 0]
    # The lanes go to memory, so they take longer spans where that is cheap to compile.
    span = 2 * SPAN if w.places == 1 and w.zero is not None else SPAN
    joined = next((n for n in fitting if n * w.length >= span), fitting[-1])
    spans, lanes = count // joined, math.gcd(items, _LANES)
    parts = items // lanes
    inputs = in_rows(w.arranged(x)).reshape(x.shape[0], 1, spans, joined, w.places, parts, lanes)
    data = w.data.reshape(1, out, spans, joined, parts, lanes)

    def of_run(leaf: Array, run: int) -> Array:
        own = leaf if leaf.shape[1] == 1 else leaf.reshape(out, spans, joined)[:, :, run]
        return own[None, ..., None]

    def products(run: int) -> Iterator[Array]:
        for part in range(parts):
            for place in range(w.places):
                steps = w.read(data[:, :, :, run, part], place)
                if w.zero is not None:
                    steps -= of_run(w.zero, run).astype(steps.dtype)
                yield as_float(steps) * inputs[:, :, :, run, place, part]

    partial = added(added(products(run)) * as_float(of_run(w.scale, run)) for run in range(joined))
    return _materialized(partial).sum((2, 3))


def _most_slices(read: CodeReader) -> int:
    """Float8 codes have a cast before their slices, which XLA fuses into 15 of them at most."""
    is_cast = read.bits == 8 and jnp.issubdtype(read.codes, jnp.floating)
    return 15 if is_cast else 24 // read.places


def _materialized(partial: Array) -> Array:
    """Keeps the sum that follows from taking in the products, and so from needing decoded codes.

    JAX 0.10 drops the barrier too early for that, but its library of sums has no select.
    """
    if partial.dtype == jnp.float32:
        partial = jnp.where(partial == partial, partial, np.float32(np.nan))
    return lax.optimization_barrier(partial)


def by_columns(
    x: Array, data: Array, scale: Array, zero: Array | None, read: CodeReader, block: int, run: int
) -> Array:
    """For a weight `(depth, out)`, packed along `out`, with parameters `(blocks, out)`.

    `run` divides both `block` and the depth.
    """
    (depth, items), out = data.shape, scale.shape[1]
    slices = math.gcd(run, _SLICES if _most_slices(read) >= _SLICES else _SLICES // 2)
    count, parts = depth // run, run // slices
    dtype = jnp.float32 if x.dtype == jnp.float32 else jnp.int32
    inputs = in_rows(x).reshape(x.shape[0], count, parts, slices, 1).astype(dtype)
    data = (after(x, data) if read.table else data).reshape(1, count, parts, slices, items)

    def at(leaf: Array, place: int) -> Array:
        padded = jnp.pad(leaf, ((0, 0), (0, items * read.places - out)))
        return in_rows(repeated(padded[:, place :: read.places], block // run, count, 0))[None]

    def columns(place: int) -> Array:
        offset = None if zero is None else at(zero, place)[:, :, None]

        def steps(index: int) -> Array:
            levels = read(data[:, :, :, index], place)
            return (levels if offset is None else levels - offset.astype(levels.dtype)).astype(
                dtype
            )

        partial = added(steps(index) * inputs[:, :, :, index] for index in range(slices))
        sums = _materialized(partial).sum(2, dtype=dtype)
        return (as_float(sums) * as_float(at(scale, place))).sum(1)

    y = jnp.stack(list(map(columns, range(read.places))), -1)
    return y.reshape(x.shape[0], items * read.places)[:, :out]
