"""Packing codes and scales for jqnn's own files, which hold them more tightly than memory does."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jqnn.core import checks
from jqnn.core.formats import Format, code_range
from jqnn.core.levels import every_level
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor

_EXPONENT_BIAS = 127  # of E8M0, the type of an MX scale


def packed_width(content: Any) -> int | None:
    """The bits that each code needs, if `content` is a `QTensor` that packing makes smaller."""
    if not isinstance(content, QTensor) or content.size == 0:
        return None
    if (format := content.qparams.format).codebook:
        return format.bits if 8 % format.bits else None
    if not format.is_integer or format.bits != 8:
        return None
    width = int(np.max(np.asarray(content.qparams.bits)))
    if width == 8:
        return None
    (low, high), codes = code_range(content.dtype, width, narrow=False), np.asarray(content.values)
    return width if low <= codes.min() and codes.max() <= high else None


def packed_nbytes(content: Any) -> int:
    """`content.nbytes`, with codes at their packed width, and each 2-D block's parameters once."""
    if not isinstance(content, QTensor):
        return content.nbytes
    width, qparams = packed_width(content), content.qparams
    codes = content.nbytes - qparams.nbytes if width is None else _bytes(content.size, width)
    repeats = repeats_of(qparams)
    if repeats is None:
        return codes + qparams.nbytes
    return codes + qparams.nbytes // repeats.length * -(-repeats.length // repeats.times)


class Repeats(NamedTuple):
    """Each entry of the parameters stands for so many along an axis, as in 2-D blocks."""

    axis: int
    times: int
    length: int

    def once(self, leaf: np.ndarray) -> np.ndarray:
        return leaf.take(range(0, self.length, self.times), self.axis)

    def restored(self, leaf: np.ndarray) -> np.ndarray:
        return leaf.take(np.arange(self.length) // self.times, self.axis)


def repeats_of(qparams: QParams) -> Repeats | None:
    if not isinstance(qparams.block_size, int) or qparams.axis not in (-1, -2):
        return None
    leaves, axis = list(map(np.asarray, qparams.tree_flatten()[0])), -3 - qparams.axis
    if leaves[0].ndim < 2 or leaves[0].size == 0:
        return None
    length = leaves[0].shape[axis]
    rows = (np.moveaxis(leaf, axis, 0).reshape(length, -1) for leaf in leaves)
    changes = np.any([(own[1:] != own[:-1]).any(1) for own in rows], 0)
    times = int(np.gcd.reduce(1 + np.flatnonzero(changes))) or length
    return Repeats(axis, times, length) if times > 1 else None


def scale_codes(scale: np.ndarray, format: Format) -> tuple[np.ndarray, np.ndarray | None]:
    """The scales as their format holds them, and the unit of each matrix if they have one.

    Scales that are no longer levels of one unit, as after joining two tensors, stay float32.
    """
    if format.is_mx:
        fraction, exponent = np.frexp(scale)
        checks.require_all("scale", scale, fraction == 0.5, f"a power of two ({format.name})")
        return np.asarray(exponent - 1 + _EXPONENT_BIAS, np.uint8), None
    if format.scales is None or scale.dtype != np.float32 or scale.size == 0:
        return scale, None
    for stack in range(max(scale.ndim, 1)):
        units = []
        for at in np.ndindex(scale.shape[:stack]):
            if (unit := _unit(scale[at], format.scales)) is None:
                break
            units.append(unit)
        else:
            each = np.reshape(units, scale.shape[:stack] + (1,) * (scale.ndim - stack))
            return np.asarray(scale / each).astype(format.scales.codes).view(np.uint8), each
    return scale, None


def scale_of(codes: np.ndarray, unit: np.ndarray | None, format: Format) -> np.ndarray:
    """The reverse of `scale_codes`."""
    if format.is_mx:
        return np.ldexp(1.0, codes.astype(np.int32) - _EXPONENT_BIAS)
    if unit is None:
        return codes
    if format.scales is None or codes.dtype != np.uint8:
        raise ValueError(f"{checks.brief(codes)} does not hold the scales' codes of {format.name}")
    return np.asarray(codes.view(format.scales.codes).astype(np.float32) * unit)


def _unit(scale: np.ndarray, codes: Format) -> np.float32 | None:
    """The number whose products with levels are exactly these scales. The largest is some level."""
    distinct, levels = np.unique(scale), every_level(codes).astype(np.float32)
    for level in levels[levels > 0][::-1]:
        near = distinct[-1] / level
        for unit in (near, *(np.nextafter(near, np.float32(end)) for end in (0, np.inf))):
            steps = np.minimum(distinct / unit, jnp.finfo(codes.codes).max.astype(np.float32))
            if np.array_equal(steps.astype(codes.codes).astype(np.float32) * unit, distinct):
                return unit
    return None


def pack(codes: np.ndarray, width: int) -> np.ndarray:
    """The low `width` bits of each code, lowest bit first, as bytes."""
    bits = np.unpackbits(codes.reshape(-1, 1).view(np.uint8), 1, width, "little")
    return np.packbits(bits, bitorder="little")


def unpack(packed: np.ndarray, width: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    count = math.prod(shape)
    if not 0 < width < 8 or packed.dtype != np.uint8 or packed.shape != (_bytes(count, width),):
        raise ValueError(f"{packed.size} bytes are not {count} codes of {width} bits")
    bits = np.unpackbits(packed, count=count * width, bitorder="little").reshape(count, width)
    codes = np.packbits(bits, 1, "little") << (8 - width)
    return (codes.view(dtype) >> (8 - width)).reshape(shape)  # the shift restores the sign


def _bytes(count: int, width: int) -> int:
    return -(-count * width // 8)
