"""Codes of up to 4 bits, packed along the last axis with the first in a byte's low bits."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.core.formats import Format, format_of
from jqnn.core.primitives import as_primitive
from jqnn.numerics.exact import reinterpreted


def spare_codes(shape: tuple[Any, ...], format: Format) -> int | None:
    """How many places of a row's last byte are padding, or None if such codes are not packed.

    A scalar is not, since a stack of scalars has to keep one in each row. Nor is a row whose
    symbolic length leaves the count open.
    """
    if format.bits > 4 or not shape:
        return None
    spare = -shape[-1] % (8 // format.bits)
    return spare if isinstance(spare, int) else None


def packed(codes: Array, format: Format) -> Array:
    """Bytes for codes whose `spare_codes` is a number. An integer that is too large saturates."""
    return as_primitive("pack", _pack, codes, broadcasts=True, dtype=format.name)[0]


def unpacked(data: Array, format: Format, spare: int) -> Array:
    return as_primitive("unpack", _unpack, data, broadcasts=True, dtype=format.name, spare=spare)[0]


def field_range(format: Format) -> tuple[int, int]:
    """The lowest and highest code of a format whose codes are held as integers."""
    low = -(2 ** (format.bits - 1)) if format.codes.kind == "i" else 0
    return low, low + (len(format.codebook) or 2**format.bits) - 1


def _pack(codes: Array, *, dtype: str) -> list[Array]:
    format = format_of(dtype)
    if format.is_float:
        fields = reinterpreted(codes, jnp.uint4).astype(jnp.uint8)
    else:
        fields = jnp.clip(codes, *field_range(format)).astype(jnp.uint8) & (2**format.bits - 1)
    count = 8 // format.bits
    if spare := spare_codes(codes.shape, format):
        fields = jnp.pad(fields, [*[(0, 0)] * (codes.ndim - 1), (0, spare)])
    fields = fields.reshape(*fields.shape[:-1], fields.shape[-1] // count, count)
    data = fields[..., 0]
    for place in range(1, count):
        data |= fields[..., place] << (place * format.bits)
    return [data]


def _unpack(data: Array, *, dtype: str, spare: int) -> list[Array]:
    format = format_of(dtype)
    count, unused = 8 // format.bits, 8 - format.bits
    # Each field goes to the top of its byte. Shifting it back down restores a sign.
    rise = np.arange(unused, -1, -format.bits, dtype=np.uint8).reshape(*[1] * data.ndim, count)
    fields = (data[..., None] << rise).astype(jnp.uint8 if format.is_float else format.codes)
    codes = (fields >> unused).reshape(*data.shape[:-1], data.shape[-1] * count)
    if spare:
        codes = lax.slice_in_dim(codes, 0, codes.shape[-1] - spare, axis=-1)
    if format.is_float:
        return [lax.bitcast_convert_type(codes.astype(jnp.uint4), format.codes)]
    return [codes]
