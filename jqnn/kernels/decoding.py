"""From stored codes to their levels, by steps that XLA vectorizes."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.kernels.devices import device_count
from jqnn.numerics.exact import as_float, bits_of


@dataclasses.dataclass(frozen=True)
class Decoder:
    """Reads one format. Codes of a float8 type come as int8."""

    codes: np.dtype  # the type of one code
    bits: int
    places: int  # how many codes an item of the data holds
    table: tuple[float, ...] = ()  # the levels, if codes are indices

    def __call__(self, data: Array, place: Any) -> Array:
        """The level at `place` in each item: int16 for integers of up to 8 bits, else float32."""
        if self.places > 1:
            data = (data.astype(jnp.int16) >> (place * self.bits)) & (2**self.bits - 1)
        if self.table:
            levels = jnp.asarray(self.table, jnp.float32)
            return levels.at[data.astype(jnp.int32)].get(mode="promise_in_bounds")
        if jnp.issubdtype(self.codes, jnp.floating):
            return self._floats(data)
        if self.places > 1 and self.codes == jnp.int8:
            sign = 2 ** (self.bits - 1)
            return (data ^ sign) - sign
        return data.astype(jnp.int16 if self.bits <= 8 else jnp.float32)

    def _floats(self, data: Array) -> Array:
        """A small float's fields are moved into a float16, which converts in one instruction."""
        if self.places > 1:
            return _half(((data & 7) << 9) | ((data & 8) << 12)) * 2.0**14
        if self.codes == jnp.float8_e5m2:
            return _half(data.astype(jnp.int16) << 8)
        if self.codes == jnp.float8_e4m3fn:
            fields = (data.astype(jnp.int16) << 7) & ~0x4000
            is_nan = (fields + 0x80) & 0x4000  # all ones carry into the exponent's top bit
            return _half(fields | is_nan) * 2.0**8
        return as_float(lax.bitcast_convert_type(data, self.codes))


def after(x: Array, data: Array) -> Array:
    """`data`, which now seems to depend on the float32 matrix `x`.

    JAX 0.10 drops barriers early. It would decode every small weight of a model at the start, and
    keep it for the backward pass.
    """
    if device_count(x, data) > 1 or data.dtype.kind not in "iu":
        return data
    never = (bits_of(lax.stop_gradient(x[0, 0])) | 1) == 0
    return data | never.astype(data.dtype)


def _half(bits: Array) -> Array:
    return as_float(lax.bitcast_convert_type(bits, jnp.float16))
