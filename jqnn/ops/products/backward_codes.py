"""One product of a backward pass: both operands rounded to 8 bits, and their codes multiplied."""

import math
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim

from jqnn.kernels.lanes import materialized
from jqnn.kernels.matmul import BATCHED, WORD, in_rows, int8_dot
from jqnn.kernels.runs import added
from jqnn.numerics.exact import as_float, bits_of, power_of_two_below, round_between

# Each row has its own scale, so e4m3 has range enough, and half the error of e5m2.
CODE_TYPES = {"int8": np.dtype("int8"), "fp8": np.dtype(jnp.float8_e4m3fn)}
_LARGEST = {"int8": 127, "fp8": 448}
_LONGEST = (2**31 - 1) // 127**2  # this many products never overflow int32
_LEAST_PEAK = np.float32(2.0**-116)  # its scale and the inverse of that are normal numbers

# A name for each axis of both operands and of the result, as in `einsum`.
Labels = tuple[Sequence[Hashable], Sequence[Hashable], Sequence[Hashable]]


@jax.jit(static_argnums=(2, 3))
def rounded_product(g: Array, other: Array, labels: Labels, format: str) -> Array:
    """An `einsum` in float32, with `g` rounded stochastically and `other` to the nearest code."""
    first, second, out = labels
    sizes = dict(zip((*first, *second), (*g.shape, *other.shape), strict=True))
    inner = [label for label in first if label not in out]
    batch = [label for label in out if label in first and label in second]
    free = [label for label in out if label not in batch]
    operands = [(g, first, True), (other, second, False)]
    if free and free[0] in second:  # then the result needs no transpose
        operands.reverse()
    rows, columns = ([label for label in free if label in own] for _, own, _ in operands)

    def matrices(x: Array, own: Sequence[Hashable], is_random: bool, *groups: list) -> list[Array]:
        order = [own.index(label) for group in groups for label in group]
        shape = [math.prod(sizes[label] for label in group) for group in groups]
        codes, scale = _rounded(x, tuple(map(own.index, inner)), format, is_random)
        flat = [1 if group is inner else size for group, size in zip(groups, shape, strict=True)]
        return [codes.transpose(order).reshape(shape), scale.transpose(order).reshape(flat)]

    a, a_scale = matrices(*operands[0], batch, rows, inner)
    b, b_scale = matrices(*operands[1], batch, inner, columns)
    order = [*batch, *rows, *columns]
    y = (_sums(a, b, format) * a_scale * b_scale).reshape([sizes[label] for label in order])
    return y.transpose([order.index(label) for label in out])


def _rounded(x: Array, axes: tuple[int, ...], format: str, is_random: bool) -> tuple[Array, Array]:
    """The bytes of the codes, and a scale that the values along `axes` share.

    If one of those is not finite, neither is the scale.
    """
    x, largest = as_float(x), jnp.float32(_LARGEST[format])
    # Magnitudes are in the order of their bits, where NaN is the largest and cannot get lost.
    peak = (bits_of(x) & 0x7FFFFFFF).max(axes, keepdims=True, initial=_LEAST_PEAK.view(np.int32))
    peak = lax.bitcast_convert_type(peak, jnp.float32)
    x = x * materialized(largest / peak)
    noise = _noise(x) if is_random else np.float32(0)
    if format == "int8":
        codes = round_between(x + noise, -largest, largest).astype(jnp.int8)
    else:
        info = jnp.finfo(CODE_TYPES[format])
        step = power_of_two_below(jnp.maximum(abs(x), float(info.tiny))) * float(info.eps)
        levels = jnp.clip(jnp.round(x / step + noise) * step, -largest, largest)
        codes = lax.bitcast_convert_type(levels.astype(CODE_TYPES[format]), jnp.int8)
    return materialized((codes, peak / largest))


def _noise(x: Array) -> Array:
    """Uniform in [-0.5, 0.5): a hash of each value's bits and its position."""
    position = jnp.uint32(0)
    for axis, size in enumerate(x.shape):
        index = lax.broadcasted_iota(jnp.uint32, x.shape, axis)
        position = position * jnp.asarray(size).astype(jnp.uint32) + index
    state = lax.bitcast_convert_type(x, jnp.uint32) + position * np.uint32(0x9E3779B9)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):  # MurmurHash3's last steps
        state = (state ^ (state >> shift)) * np.uint32(factor)
    return lax.bitcast_convert_type((state >> 9) | 0x3F800000, jnp.float32) - 1.5


def _sums(a: Array, b: Array, format: str) -> Array:
    """`(batch, m, k) × (batch, k, n)` in float32."""
    if format != "int8":
        a, b = (lax.bitcast_convert_type(x, CODE_TYPES[format]) for x in (a, b))
        return lax.dot_general(a, b, BATCHED, preferred_element_type=jnp.float32)
    (_, rows, depth), columns = a.shape, b.shape[2]
    # Given one row, one column or less than a word, XLA widens both operands to int32.
    a, b = _at_least(a, (1, 2, WORD)), _at_least(b, (1, WORD, 2))
    parts = (
        int8_dot(in_rows(a[:, :, own]), in_rows(b[:, own]), BATCHED)
        for own in (slice(start, start + _LONGEST) for start in range(0, depth, _LONGEST))
    )
    return added(map(as_float, parts))[:, :rows, :columns]


def _at_least(x: Array, shape: tuple[int, ...]) -> Array:
    return jnp.pad(
        x, [(0, max_dim(least - own, 0)) for least, own in zip(shape, x.shape, strict=True)]
    )
