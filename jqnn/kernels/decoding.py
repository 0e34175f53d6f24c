"""From stored codes to their levels, by steps that XLA vectorizes.

On a CPU, a small float's fields are moved into a float16, which converts in one instruction. That
passes through subnormal numbers, which a TPU flushes, so no other platform does it.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.kernels.devices import device_count
from jqnn.numerics.exact import as_float, bits_of
from jqnn.numerics.platforms import if_cpu

MOST_SELECTS = 16  # levels, beyond which a table is looked up
_WITHIN_HALF = (jnp.float8_e5m2, jnp.float8_e4m3fn)  # their fields fit those of a float16


@dataclasses.dataclass(frozen=True)
class CodeReader:
    """Turns the stored codes of one format into levels. Float8 codes arrive as int8."""

    codes: np.dtype  # the type of one code
    bits: int
    places: int  # how many codes an item of the data holds
    table: tuple[float, ...] = ()  # the levels, if codes are indices

    def __call__(self, data: Array, place: Any) -> Array:
        """The level at `place` in each item: int16 for integers of up to 8 bits, else float32."""
        if self.places > 1:
            data = (data.astype(jnp.int16) >> (place * self.bits)) & (2**self.bits - 1)
        if self.table:
            return chosen(data.astype(jnp.int32), np.float32(self.table))
        if jnp.issubdtype(self.codes, jnp.floating):
            return self._floats(data)
        if self.places > 1 and self.codes == jnp.int8:
            sign = 2 ** (self.bits - 1)
            return (data ^ sign) - sign
        return data.astype(jnp.int16 if self.bits <= 8 else jnp.float32)

    def _floats(self, data: Array) -> Array:
        if self.places == 1:
            return float8_levels(data, self.codes)

        def plain(data: Array) -> Array:
            sizes = np.arange(8, dtype=np.uint8).view(self.codes)
            size = chosen(data & 7, sizes.astype(np.float32))
            return jnp.where(data < 8, size, -size)

        return if_cpu(lambda x: _half(((x & 7) << 9) | ((x & 8) << 12)) * 2.0**14, plain, data)


def float8_levels(data: Array, dtype: Any) -> Array:
    """The float32 values of float8 codes, whose bytes are given as int8."""

    def plain(data: Array) -> Array:
        return as_float(lax.bitcast_convert_type(data, dtype))

    def through_half(data: Array) -> Array:
        if dtype == jnp.float8_e5m2:
            return _half(data.astype(jnp.int16) << 8)
        fields = (data.astype(jnp.int16) << 7) & ~0x4000
        is_nan = (fields + 0x80) & 0x4000  # all ones carry into the exponent's top bit
        return _half(fields | is_nan) * 2.0**8

    return if_cpu(through_half, plain, data) if dtype in _WITHIN_HALF else plain(data)


def float8_codes(levels: Array, dtype: Any) -> Array:
    """Convert values that float8 holds exactly. A CPU's own cast would not be vectorized."""

    def through_half(levels: Array) -> Array:
        gain, shift = (1.0, 8) if dtype == jnp.float8_e5m2 else (2.0**-8, 7)
        bits = lax.bitcast_convert_type((levels * gain).astype(jnp.float16), jnp.int16)
        fields = jnp.where(jnp.isnan(levels), 0x7F, bits >> shift & 0x7F)
        return lax.bitcast_convert_type((bits >> 8 & 0x80 | fields).astype(jnp.uint8), dtype)

    if dtype not in _WITHIN_HALF:
        return levels.astype(dtype)
    return if_cpu(through_half, lambda levels: levels.astype(dtype), levels)


def chosen(codes: Array, table: np.ndarray) -> Array:
    """`table[codes]`. A short one is a tree of selects, which vectorizes and shards."""
    if len(table) > 2 and np.array_equal(table, np.arange(len(table))):
        return as_float(codes)
    if len(table) > MOST_SELECTS:
        return jnp.asarray(table).at[codes].get(mode="clip")
    return _selected(codes, table)


def _selected(codes: Array, table: np.ndarray) -> Array:
    if (half := 2 ** (len(table) - 1).bit_length() // 2) == 0:
        return table[0]
    is_upper = (codes & half) != 0
    return jnp.where(is_upper, _selected(codes, table[half:]), _selected(codes, table[:half]))


def after(x: Array, data: Array) -> Array:
    """`data`, which now seems to depend on the array `x`.

    JAX 0.10 drops barriers early. It would decode every small weight of a model at the start, and
    keep it for the backward pass.
    """
    if device_count(x, data) > 1 or data.dtype.kind not in "iu":
        return data
    never = (bits_of(as_float(lax.stop_gradient(x[(0,) * x.ndim]))) | 1) == 0
    return data | never.astype(data.dtype)


def _half(bits: Array) -> Array:
    return as_float(lax.bitcast_convert_type(bits, jnp.float16))
