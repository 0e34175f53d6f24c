"""From the blocks of each GGUF type to codes and scales. No value is computed or rounded here."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jqnn.core.packed import PackedQTensor
from jqnn.zoo.reading.quantized.layers import real_scales

# The format, its bits, the values that share a scale, the codes, and the other parts.
Decoded = tuple[str, int, int, np.ndarray, dict[str, np.ndarray]]
_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def decoded(kind: str, blocks: np.ndarray, shape: tuple[int, ...]) -> Any:
    """An array or a `PackedQTensor`, from bytes `(rows, blocks, bytes)`."""
    if kind in _FLOATS:
        return blocks.view(_FLOATS[kind]).reshape(shape)
    if len(shape) != 2:
        raise ValueError(f"it is {kind}, which only a matrix may be, and has the shape {shape}")
    dtype, bits, block, codes, parts = _TYPES[kind](blocks.reshape(-1, blocks.shape[-1]))
    by_row = {name: part.reshape(len(blocks), -1) for name, part in parts.items()}
    return PackedQTensor.of(codes.reshape(shape), dtype, bits, block, **by_row)


def _cut(blocks: np.ndarray, *lengths: int) -> list[np.ndarray]:
    return np.split(blocks, np.cumsum(lengths[:-1]), axis=1)


def _half(data: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(data).view(np.float16)


def _fields(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Each `run` of bytes gives the lowest field of each byte, then the next, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (data.reshape(len(data), -1, 1, run) >> shifts & 2**bits - 1).reshape(len(data), -1)


def _less(fields: np.ndarray, offset: int) -> np.ndarray:
    return fields.view(np.int8) - offset


def _five_bits(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    return _fields(low, 4, 16) | np.unpackbits(high, 1, bitorder="little") << 4


def _q8_0(blocks: np.ndarray) -> Decoded:
    scale, codes = _cut(blocks, 2, 32)
    return "int8", 8, 32, codes.view(np.int8), {"scale": _half(scale)}


def _q4_0(blocks: np.ndarray) -> Decoded:
    scale, codes = _cut(blocks, 2, 16)
    return "int4", 4, 32, _less(_fields(codes, 4, 16), 8), {"scale": _half(scale)}


def _q4_1(blocks: np.ndarray) -> Decoded:
    scale, least, codes = _cut(blocks, 2, 2, 16)
    return "affine4", 4, 32, _fields(codes, 4, 16), {"scale": _half(scale), "minimum": _half(least)}


def _q5_0(blocks: np.ndarray) -> Decoded:
    scale, high, low = _cut(blocks, 2, 4, 16)
    return "int8", 5, 32, _less(_five_bits(high, low), 16), {"scale": _half(scale)}


def _q5_1(blocks: np.ndarray) -> Decoded:
    scale, least, high, low = _cut(blocks, 2, 2, 4, 16)
    return "affine8", 5, 32, _five_bits(high, low), {"scale": _half(scale), "minimum": _half(least)}


def _iq4_nl(blocks: np.ndarray) -> Decoded:
    scale, codes = _cut(blocks, 2, 16)
    return "iq4_nl", 4, 32, _fields(codes, 4, 16), {"scale": _half(scale)}


def _iq4_xs(blocks: np.ndarray) -> Decoded:
    scale, high, low, codes = _cut(blocks, 2, 2, 4, 128)
    steps = _less(_fields(low, 4, 1) | _fields(high, 2, 1) << 4, 32)
    return "iq4_nl", 4, 32, _fields(codes, 4, 16), {"scale": _half(scale), "subscale": steps}


def _mxfp4(blocks: np.ndarray) -> Decoded:
    exponent, codes = _cut(blocks, 1, 16)
    return "mxfp4", 4, 32, _fields(codes, 4, 16), {"scale": real_scales(exponent)}


def _two_levels(halves: np.ndarray, steps: np.ndarray, below: np.ndarray) -> dict[str, np.ndarray]:
    """The parts of a K type whose blocks each start some steps `below` 0."""
    scale, unit = np.split(_half(halves), 2, axis=1)
    return {"scale": scale, "subscale": steps, "minimum": -unit, "subminimum": below}


def _six_bit_pairs(data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Eight scales and eight minimums. The last four have their top bits above the first four."""
    *firsts, rest = _cut(data, 4, 4, 4)
    pairs = zip(firsts, (rest & 15, rest >> 4), strict=True)
    steps, below = (np.hstack([own & 63, low | own >> 6 << 4]) for own, low in pairs)
    return steps, below


def _q2_k(blocks: np.ndarray) -> Decoded:
    steps, codes, halves = _cut(blocks, 16, 64, 4)
    return "affine2", 2, 16, _fields(codes, 2, 32), _two_levels(halves, steps & 15, steps >> 4)


def _q3_k(blocks: np.ndarray) -> Decoded:
    high, low, low_steps, high_steps, scale = _cut(blocks, 32, 64, 8, 4, 2)
    codes = _less(_fields(low, 2, 32) | _fields(high, 1, 32) << 2, 4)
    steps = _less(_fields(low_steps, 4, 8) | _fields(high_steps, 2, 4) << 4, 32)
    return "int8", 3, 16, codes, {"scale": _half(scale), "subscale": steps}


def _q4_k(blocks: np.ndarray) -> Decoded:
    halves, steps, codes = _cut(blocks, 4, 12, 128)
    return "affine4", 4, 32, _fields(codes, 4, 32), _two_levels(halves, *_six_bit_pairs(steps))


def _q5_k(blocks: np.ndarray) -> Decoded:
    halves, steps, high, low = _cut(blocks, 4, 12, 32, 128)
    codes = _fields(low, 4, 32) | _fields(high, 1, 32) << 4
    return "affine8", 5, 32, codes, _two_levels(halves, *_six_bit_pairs(steps))


def _q6_k(blocks: np.ndarray) -> Decoded:
    low, high, steps, scale = _cut(blocks, 128, 64, 16, 2)
    codes = _less(_fields(low, 4, 64) | _fields(high, 2, 32) << 4, 32)
    return "int8", 6, 16, codes, {"scale": _half(scale), "subscale": steps.view(np.int8)}


_TYPES: dict[str, Callable[[np.ndarray], Decoded]] = {
    read.__name__[1:].upper(): read
    for read in (
        *(_q8_0, _q4_0, _q4_1, _q5_0, _q5_1, _iq4_nl, _iq4_xs, _mxfp4),
        *(_q2_k, _q3_k, _q4_k, _q5_k, _q6_k),
    )
}
KINDS = (*_FLOATS, *_TYPES)
