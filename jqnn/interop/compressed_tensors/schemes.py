"""A linear layer's codes as compressed-tensors holds them, and the scheme that describes those."""

import math
from typing import Any

import numpy as np

from jqnn.core import packing
from jqnn.core.choose import qparams_for_range
from jqnn.core.formats import Format, code_range, format_of, label
from jqnn.interop.language.codes import QuantizedMatrix
from jqnn.interop.language.weights import Part

Tensors = dict[str, np.ndarray]  # by their names within the layer
Scheme = dict[str, Any]

_FP8, _WORD = "float8_e4m3fn", 32


def compressed(part: Part) -> tuple[Tensors, Scheme]:
    codes: QuantizedMatrix = part.weight
    is_integer = codes.format.is_integer and codes.bits <= 8
    if not is_integer and codes.format.name != _FP8:
        part.refuse(f"is {codes}, but this writer has only integers of up to 8 bits, and {_FP8}")
    if part.inputs is not None and format_of(part.inputs.dtype).is_integer != is_integer:
        part.refuse(f"multiplies {label(part.inputs.dtype)} by {codes}, which no scheme does")
    # A group must divide a row, so a block with a short one after it becomes several groups.
    codes = codes.in_blocks(math.gcd(codes.block, codes.shape[1]))
    tensors, weights = {"weight_scale": codes.scale}, _arguments(codes.format, codes.bits)
    if codes.scale.shape[1] == 1:
        weights |= {"strategy": "channel"}
    else:
        weights |= {"strategy": "group", "group_size": codes.block}
    if not is_integer:
        tensors["weight"], format = codes.values, "float-quantized"
    else:
        values, zero = (_signed(x, codes.format, codes.bits) for x in (codes.values, codes.zero))
        weights["symmetric"] = not zero.any()
        if part.inputs is not None and codes.bits == 8:
            tensors["weight"], format = values, "int-quantized"
        else:
            tensors["weight_packed"], format = _words(values, codes.bits), "pack-quantized"
            tensors["weight_shape"] = np.array(codes.shape, np.int64)
            zero = _words(zero.T, codes.bits).T
        tensors |= {} if weights["symmetric"] else {"weight_zero_point": zero}
    inputs = _inputs(part, tensors)
    return tensors, {"format": format, "weights": weights, "input_activations": inputs}


def _arguments(format: Format, bits: int) -> Scheme:
    kind = "int" if format.is_integer else "float"
    return {"num_bits": bits, "type": kind, "symmetric": True, "dynamic": False}


def _inputs(part: Part, tensors: Tensors) -> Scheme | None:
    """How the layer rounds its input. A static range goes into `tensors`."""
    if (inputs := part.inputs) is None:
        return None
    format = format_of(inputs.dtype)
    bits = inputs.bits or format.bits
    if format.name not in ("int8", "uint8", _FP8) or bits != 8:
        part.refuse(f"rounds its input to {bits} bits of {label(format.name)}, not to int8 or fp8")
    found = _arguments(format, bits) | {"symmetric": inputs.symmetric or not format.is_integer}
    if part.input_range is None:
        return found | {"strategy": "token", "dynamic": True}
    low, high = part.input_range
    qparams = qparams_for_range(low, high, format.dtype, symmetric=inputs.symmetric)
    tensors["input_scale"] = np.reshape(np.asarray(qparams.scale), 1)
    if not found["symmetric"]:
        tensors["input_zero_point"] = _signed(np.asarray(qparams.zero_point), format, 8).reshape(1)
    return found | {"strategy": "tensor"}


def _signed(codes: np.ndarray, format: Format, bits: int) -> np.ndarray:
    low = code_range(format.dtype, bits, narrow=False)[0]
    return (codes.astype(np.int16) - (low + 2 ** (bits - 1))).astype(np.int8)


def _words(codes: np.ndarray, bits: int) -> np.ndarray:
    """Each row's codes, counted from the lowest, one after another in int32 words."""
    rows, length = codes.shape
    fields = codes.view(np.uint8) + np.uint8(2 ** (bits - 1))
    fields = np.pad(fields, ((0, 0), (0, -length % _WORD)))
    packed = fields if bits == 8 else packing.pack(fields, bits)
    return (
        np.ascontiguousarray(packed).reshape(rows, -1).view("<i4")[:, : -(-length * bits // _WORD)]
    )
