"""Codes of 3, 5, 6 or 7 bits, as planes that each hold 4, 2 or 1 of those bits.

A row is cut into eighths, and a byte holds bits from the same place in several of them. So joining
the planes is one long loop that XLA vectorizes, with nothing to interleave.
"""

import functools
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def _planes(bits: int) -> Iterator[tuple[int, int]]:
    """Each plane's lowest bit, and its width."""
    return ((bits & -2 * width, width) for width in (4, 2, 1) if bits & width)


def split(fields: np.ndarray, bits: int) -> np.ndarray:
    """Rows of uint8 below `2**bits` as rows of bytes. Zeros fill them up to whole eighths."""
    padded, found = np.pad(fields, ((0, 0), (0, -fields.shape[1] % 8))), []
    for first, width in _planes(bits):
        places = np.split(padded >> first & 2**width - 1, 8 // width, axis=1)
        found.append(_merged(places, width))
    return np.concatenate(found, axis=1)


def joined(data: Array, bits: int, low: np.integer) -> Array:
    """The reverse of `split`, with its padding, as codes that count from `low` in its type."""
    rows, eighth, found = data.shape[0], data.shape[1] // bits, []
    for first, width in _planes(bits):
        own = width.bit_length() - 1  # of the three axes that count the eighths
        plane = data[:, first * eighth : (first + width) * eighth]
        plane = plane.reshape(rows, *[1] * (3 - own), *[2] * own, eighth)
        places = lax.iota(jnp.uint8, 8 // width).reshape(1, *[2] * (3 - own), *[1] * own, 1)
        found.append((plane >> places * width & 2**width - 1) << first)
    codes = functools.reduce(jnp.bitwise_or, found).astype(low.dtype) + low
    # With the reshape in it, the loop would divide to find each byte.
    return lax.optimization_barrier(codes).reshape(rows, 8 * eighth)


def interleaved(fields: np.ndarray, bits: int) -> np.ndarray:
    """Rows of codes of 2 or 4 bits as `subbyte.packed` gives them, with nothing to compile."""
    count = 8 // bits
    padded = np.pad(fields & 2**bits - 1, ((0, 0), (0, -fields.shape[1] % count)))
    return _merged([padded[:, place::count] for place in range(count)], bits)


def _merged(places: list[np.ndarray], width: int) -> np.ndarray:
    return functools.reduce(np.bitwise_or, (x << width * at for at, x in enumerate(places)))
