"""Rounding the operands of a training step's products to 8 bits.

Each rounder takes a stack of matrices, whose values along `axis` share a scale. If one of those is
not finite, neither is the scale.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.core.convert import to_codes
from jqnn.core.formats import format_of
from jqnn.core.layout import Layout
from jqnn.kernels.lanes import SLICES, is_plain, materialized
from jqnn.numerics import runtime
from jqnn.numerics.exact import bits_of, power_of_two_below, round_between
from jqnn.numerics.platforms import if_cpu
from jqnn.ops.products.float_io import per_token

# Each row has its own scale, so e4m3 has range enough, and half the error of e5m2.
CODE_TYPES = {name: format_of(name).codes for name in ("int8", "fp8")}
_LEAST_PEAK = np.float32(2.0**-116)  # its scale and the inverse of that are normal numbers
_SIGN = np.int32(-(2**31))
_SHORT_AXIS = 32


class RoundedOperand(NamedTuple):
    data: Array  # int8. XLA would move float8 codes by converting them to a wider type and back.
    scale: Array
    zero: Array | None = None


Rounder = Callable[[Array, int, str], RoundedOperand]


def as_input(x: Array, axis: int, format: str) -> RoundedOperand:
    """Round as a dynamic layer rounds its input. Only this rounder uses a zero point."""
    if format != "int8":
        return as_weight(x, axis, format)
    return _as_in_layers(x, [-_largest(x, axis, _below), _largest(x, axis, bits_of)], axis, format)


def as_weight(x: Array, axis: int, format: str) -> RoundedOperand:
    """As a layer rounds its weight."""
    return _as_in_layers(x, [_largest(x, axis, _magnitude)], axis, format)


def _as_in_layers(x: Array, ends: list[Array], axis: int, format: str) -> RoundedOperand:
    """Choose parameters from the `ends` of each range alone, and round `x` with them."""
    is_symmetric = len(ends) == 1
    own = per_token(jnp.concatenate(ends, axis), format, symmetric=is_symmetric, axes=(axis,))
    layout = Layout.of(own.qparams, own.shape).moved(materialized, x.shape)
    codes, (scale, zero, _) = to_codes(x, layout.qparams(), runtime("onnx")).values, layout.leaves
    return RoundedOperand(_bytes(codes), scale, None if is_symmetric else zero.astype(jnp.int32))


def nearest(x: Array, axis: int, format: str) -> RoundedOperand:
    return _symmetric(x, axis, format, is_random=False)


def stochastic(x: Array, axis: int, format: str) -> RoundedOperand:
    """Each value goes to one of its two neighbours, with the odds that make it right on average."""
    return _symmetric(x, axis, format, is_random=True)


def _symmetric(x: Array, axis: int, format: str, is_random: bool) -> RoundedOperand:
    """No runtime has to agree with these codes, so a product replaces the slower division."""
    dtype = CODE_TYPES[format]
    largest = jnp.float32(127 if format == "int8" else jnp.finfo(dtype).max)
    peak = jnp.maximum(_largest(x, axis, _magnitude), _LEAST_PEAK)
    x = x * materialized(largest / peak)
    noise = _noise(x) if is_random else np.float32(0)
    if format == "int8":
        levels = round_between(x + noise, -largest, largest)
    else:
        info = jnp.finfo(dtype)
        step = power_of_two_below(jnp.maximum(abs(x), float(info.tiny))) * float(info.eps)
        levels = jnp.clip(jnp.round(x / step + noise) * step, -largest, largest)
    return RoundedOperand(_bytes(levels.astype(dtype)), materialized(peak / largest))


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


def _bytes(codes: Array) -> Array:
    return materialized(lax.bitcast_convert_type(codes, jnp.int8))


def _magnitude(x: Array) -> Array:
    return bits_of(x) & ~_SIGN


def _below(x: Array) -> Array:
    return bits_of(x) ^ _SIGN


def _largest(x: Array, axis: int, bits: Callable[[Array], Array]) -> Array:
    """The largest of 0 and the floats that have `bits(x)`.

    Positive floats are in the order of their bits, where NaN is the largest and cannot get lost.
    Maxima of slices make vector loops, which a CPU's own reduction does not.
    """

    def plain(x: Array, bits: Callable[[Array], Array]) -> Array:
        return lax.bitcast_convert_type(bits(x).max(axis, keepdims=True, initial=0), jnp.float32)

    def by_slices(x: Array, bits: Callable[[Array], Array]) -> Array:
        if (size := x.shape[axis]) <= _SHORT_AXIS:
            return plain(x, bits)
        length = -(-size // SLICES)
        starts = (min(start, size - length) for start in range(0, size, length))
        slices = (bits(lax.slice_in_dim(x, start, start + length, axis=axis)) for start in starts)
        return by_slices(materialized(functools.reduce(jnp.maximum, slices)), jnp.asarray)

    if not is_plain(x):
        return plain(x, bits)
    return if_cpu(lambda: by_slices(x, bits), lambda: plain(x, bits))
