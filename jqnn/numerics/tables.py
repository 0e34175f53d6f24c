"""LiteRT's functions of int16 codes, each of which interpolates in a table."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.numerics import wide
from jqnn.numerics.exact import as_float, pin, ratio, round_away
from jqnn.numerics.fixed_point import Multiplier

_LOW, _HIGH = -(2**15), 2**15 - 1
_PIECES = 512


def rounded(x: np.ndarray) -> np.ndarray:
    """Half away from zero, in NumPy. Float32 values give float64."""
    return np.trunc(x.astype(np.float64) + np.copysign(0.5, x))


def table(function: Callable[[Any], Any], source: tuple[Any, Any], out: tuple[Any, Any]) -> Any:
    """The ends of 512 straight pieces, each moved by half its error at the middle.

    `source` and `out` are a scale and a zero point. NumPy scales keep their precision.
    """
    is_host = isinstance(source[0], np.floating)
    xp: Any = np if is_host else jnp
    held: Any = np.asarray if is_host else pin
    real = source[0].dtype

    def nearest(x: Any) -> Any:
        return rounded(x).astype(real) if is_host else round_away(x)

    def ends(scale: Any, zero: Any) -> list[Any]:
        return [held(scale * xp.asarray(code - zero).astype(real)) for code in (_LOW, _HIGH)]

    (first, last), (low, high) = ends(*source), ends(*out)
    width, gain = held(last - first) / _PIECES, (np.divide if is_host else ratio)(2**16, high - low)
    knots = held(first + held(xp.arange(_PIECES + 1, dtype=real) * width))
    points = xp.concatenate([knots, held(knots[:-1] + width / 2), last[None]])
    steps = held(held(function(points)) * gain)
    starts, middles = nearest(steps[:_PIECES]), nearest(steps[_PIECES + 1 : -1])
    errors = nearest(held(steps[1 : _PIECES + 1] + starts) / 2) - middles
    entries = xp.concatenate([starts - nearest(errors / 2), nearest(steps[-1:])])
    # Where the function overflows, the runtime's clamp passes a NaN on, and its cast gives 0.
    return xp.where(xp.isnan(entries), 0, entries.clip(_LOW, _HIGH)).astype(np.int32)


def interpolated(entries: Any, codes: Array) -> Array:
    """Look int16 codes up in a `table`, with linear interpolation. The result is int32."""
    codes = codes.astype(jnp.int32)
    base, following = _neighbours(entries, (codes >> 7) + _PIECES // 2)
    slope = (following - base).astype(jnp.int16).astype(jnp.int32)
    return (base + (slope * (codes & 127) + 64 >> 7)).astype(jnp.int16).astype(jnp.int32)


def _neighbours(entries: Any, places: Array) -> list[Array]:
    return [jnp.take(jnp.asarray(entries), places + step, mode="clip") for step in (0, 1)]


def is_near_power(scale: Any, exponent: int) -> Any:
    """Whether the runtime takes a scale for this power of two."""
    return (scale > 2.0 ** (exponent - 1e-3)) & (scale < 2.0 ** (exponent + 1e-3))


@functools.cache
def _sigmoids() -> np.ndarray:
    """At steps of 1/24, in units of 2**-16, each raised by half the error of its chords."""

    def sigmoid(x: np.ndarray) -> np.ndarray:
        return 2**16 / (1 + np.exp(-x / 24))

    x = np.arange(255.0)
    errors = sigmoid(x + 0.5) - (sigmoid(x) + sigmoid(x + 1)) / 2
    return np.append(np.round(sigmoid(x) + errors / 2), 2**16 - 1).astype(np.int32)


def sigmoid_or_tanh(is_tanh: bool, steps: Array, scale: Array) -> Array:
    """In units of 2**-15, for a scale below 5. Both read one table: tanh x = 2·sigmoid 2x - 1."""
    for exponent in (-12, -11)[: 1 + is_tanh]:
        scale = jnp.where(is_near_power(scale, exponent), 2.0**exponent, scale)
    # The input goes to steps of 2**-12 / 3, by a multiplier that is cut to 15 bits.
    digits, power = wide.frexp(scale)
    triple = wide.signed(digits * 3)
    shift = jnp.clip(2 - power - (triple > _HIGH << 10).astype(jnp.int32), 0, 30)
    x = steps * (triple >> 12 - power - shift) + (1 << shift >> 1) >> shift
    bits = 8 if is_tanh else 9
    place, rest = abs(x) >> bits, abs(x) & (1 << bits) - 1
    base, following = _neighbours(_sigmoids(), place)
    top = 0xFFFF << 8 if is_tanh else _HIGH << 10
    y = jnp.where(place < 255, (base << bits) + rest * (following - base), top)
    if is_tanh:
        return jnp.where(x >= 0, y - 2**23 + 128, 2**23 - y + 127) >> 8
    return jnp.where(x >= 0, y + 512, 2**25 - y + 511) >> 10


@functools.cache
def _softmax_tables() -> tuple[np.ndarray, np.ndarray]:
    """exp(x) from -10 to 0, and 1 / (1 + x) from 0 to 1."""
    unit = np.float64(1) / 65535
    return (
        table(np.exp, (np.float64(10) / 65535, _HIGH), (2 * unit, 0)),
        table(lambda x: 1 / (1 + x), (unit, _LOW), (2 * unit, 0)),
    )


def softmax(codes: Array, axis: int, scale: Array) -> tuple[Array, Array]:
    """In units of 2**-15, and whether each sum of exponentials fits the runtime's int32."""
    exponentials, reciprocals = _softmax_tables()
    gaps = codes.astype(jnp.int32) - codes.max(axis, keepdims=True).astype(jnp.int32)
    scaled = jnp.maximum(Multiplier.of(scale, 65535, 10)(gaps), _LOW - _HIGH)
    powers = interpolated(exponentials, scaled + _HIGH)
    total = powers.sum(axis, dtype=jnp.int32, keepdims=True)
    zeros = lax.clz(total)
    fraction = ((total << zeros - 1 >> 13) + 1 >> 1) - 3 * 2**15
    inverse = interpolated(reciprocals, jnp.clip(fraction, _LOW, _HIGH))
    fits = as_float(powers).sum(axis, keepdims=True) < 0.999 * 2.0**31
    return (powers * inverse >> 30 - zeros) + 1 >> 1, fits
