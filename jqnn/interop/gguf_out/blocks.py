"""A weight as the bytes of one of GGUF's types, with the same real values."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type

from jqnn.core.formats import FORMATS
from jqnn.interop.language.codes import QuantizedMatrix
from jqnn.interop.language.weights import Part

Fields = tuple[Any, ...] | None  # the bytes of each field of the blocks, and then their type
BLOCK = 32
_HINT = "The presets gguf-q4 and gguf-q8 keep to its types"
_FLOATS = {"float32": Type.F32, "float16": Type.F16, "bfloat16": Type.BF16}
_EVEN = {4: Type.Q4_0, 5: Type.Q5_0, 8: Type.Q8_0}


def packed(part: Part) -> tuple[np.ndarray, Type]:
    """A row of bytes for each row of the weight, and their type."""
    weight = part.weight
    if not isinstance(weight, QuantizedMatrix):
        dtype = np.dtype("float32") if weight.ndim == 1 else weight.dtype  # as llama.cpp needs
        if dtype.name not in _FLOATS:
            part.refuse(f"is {dtype}, which llama.cpp does not compute in")
        return np.ascontiguousarray(weight, dtype).view(np.uint8), _FLOATS[dtype.name]
    out, depth = weight.shape
    if depth % BLOCK:
        part.refuse(
            f"has {depth} inputs, which GGUF's blocks of {BLOCK} do not divide. Give it skip: true"
        )
    pack = _packer(weight) if weight.block % BLOCK == 0 else None
    if pack is None or (found := pack(part, weight.in_blocks(BLOCK))) is None:
        part.refuse(f"is {weight}, for which GGUF has no type. {_HINT}")
    *fields, kind = found
    return np.concatenate(fields, -1).reshape(out, -1), kind


def _packer(codes: QuantizedMatrix) -> Callable[[Part, QuantizedMatrix], Fields] | None:
    if codes.format.is_integer and codes.bits <= 8:
        return _even
    if codes.format.codebook == FORMATS["iq4_nl"].codebook:
        return _iq4_nl
    return _mxfp4 if codes.format.name == "mxfp4" else None


def _even(part: Part, codes: QuantizedMatrix) -> Fields:
    """The narrowest type that has as many bits. Each block may take its levels either way round."""
    bits = min(width for width in _EVEN if width >= codes.bits)
    half = 2 ** (bits - 1)
    steps = _blocks(codes.values).astype(np.int16) - codes.zero.astype(np.int16)[..., None]
    sign = np.where(steps.max(-1) == half, np.int16(-1), np.int16(1))
    steps *= sign[..., None]
    if steps.min() < -half or steps.max() >= half:
        return None
    scale = _halves(part, codes.scale * sign)
    if bits == 8:
        return scale, steps.astype(np.int8).view(np.uint8), Type.Q8_0
    fields = (steps + half).astype(np.uint8)
    fifth = [np.packbits(fields >> 4, -1, "little")] if bits == 5 else []
    return scale, *fifth, _nibbles(fields & 15), _EVEN[bits]


def _iq4_nl(part: Part, codes: QuantizedMatrix) -> Fields:
    return _halves(part, codes.scale), _nibbles(_blocks(codes.values)), Type.IQ4_NL


def _mxfp4(_: Part, codes: QuantizedMatrix) -> Fields:
    fraction, exponent = np.frexp(codes.scale)
    if (fraction != 0.5).any():  # a gain has been folded into them
        return None
    biased = (exponent + 126).astype(np.uint8)[..., None]
    return biased, _nibbles(_blocks(codes.values.view(np.uint8))), Type.MXFP4


def _halves(part: Part, scale: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        halves = scale.astype("<f2")
    # A loaded file's scale of 0 is held as the least float32.
    if ((halves != scale) & (abs(scale) > np.finfo(np.float32).tiny)).any():
        part.refuse(f"has scales that GGUF's float16 would round again. {_HINT}")
    return np.ascontiguousarray(halves)[..., None].view(np.uint8)


def _blocks(x: np.ndarray) -> np.ndarray:
    return x.reshape(len(x), -1, BLOCK)


def _nibbles(fields: np.ndarray) -> np.ndarray:
    """A block's first half lies in the low halves of its bytes."""
    return fields[..., : BLOCK // 2] | fields[..., BLOCK // 2 :] << 4
