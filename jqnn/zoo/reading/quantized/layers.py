"""What the readers of quantized checkpoints share."""

import math
from typing import Any

import numpy as np

from jqnn.core import checks
from jqnn.core.formats import FLOAT8
from jqnn.storage.checkpoint_files import Stored
from jqnn.zoo.reading.config import Config
from jqnn.zoo.reading.weights import LazyTensor

SCALES = ("float32", "float16", "bfloat16", *FLOAT8, "float8_e8m0fnu")


class LayerTensors:
    """One layer's tensors. Each that is taken leaves `tensors`, so that none goes unnoticed."""

    def __init__(self, name: str, tensors: dict[str, Stored]) -> None:
        self.name, self._tensors = name, tensors

    def __contains__(self, part: str) -> bool:
        return f"{self.name}.{part}" in self._tensors

    def take(self, part: str, *dtypes: str, rank: int | None = None) -> Stored:
        if part not in self:
            raise ValueError(f"it has no {part}")
        tensor = self._tensors.pop(f"{self.name}.{part}")
        if tensor.dtype.name not in dtypes or rank not in (None, len(tensor.shape)):
            wanted = " or ".join(dtypes) + (f" of rank {rank}" if rank else "")
            raise ValueError(f"its {part} is {checks.brief(tensor)}, but must be {wanted}")
        if 0 in tensor.shape:
            raise ValueError(f"its {part} is empty, with the shape {tensor.shape}")
        return tensor

    def optional(self, part: str, *dtypes: str, rank: int | None = None) -> Stored | None:
        return self.take(part, *dtypes, rank=rank) if part in self else None

    def number(self, part: str, *dtypes: str) -> float:
        tensor = self.take(part, *dtypes)
        if math.prod(tensor.shape) != 1:
            raise ValueError(f"its {part} has the shape {tensor.shape}, but must be one number")
        return float(tensor.whole().ravel()[0])

    def scale(self, part: str) -> float:
        scale, limits = self.number(part, *SCALES), np.finfo(np.float32)
        if not limits.tiny <= scale <= 1 / limits.tiny:
            raise ValueError(f"its {part} must be positive and finite, got {scale}")
        return scale


class QuantMethod:
    """Reads the layers of one `quant_method`."""

    identifying_parts: tuple[str, ...]  # a layer with one of these tensors is quantized
    unapplied: tuple[str, ...] = ()  # the settings that jqnn does not follow

    def __init__(self, config: Config) -> None:
        raise NotImplementedError

    def entry(self, layer: LayerTensors) -> LazyTensor:
        raise NotImplementedError


def fields(words: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` fields in each row of integers, which is a stream from its lowest bit."""
    if words.shape[1] != -(-count * bits // (8 * words.itemsize)):
        raise ValueError(f"{checks.brief(words)} does not hold rows of {count} {bits}-bit codes")
    data = np.ascontiguousarray(words).view(np.uint8)
    groups = np.pad(data, ((0, 0), (0, -data.shape[1] % bits))).reshape(len(data), -1, bits)
    found = np.empty((*groups.shape[:2], 8), np.uint8)
    for place in range(8):
        byte, shift = divmod(place * bits, 8)
        found[..., place] = groups[..., byte] >> shift
        if shift + bits > 8:
            found[..., place] |= groups[..., byte + 1] << 8 - shift
    return found.reshape(len(data), -1)[:, :count] & 2**bits - 1


def integer_type(bits: int, is_signed: bool) -> str:
    return f"{'' if is_signed else 'u'}int{bits if bits in (2, 4) else 8}"


def by_row(part: np.ndarray, shape: tuple[int, ...], block: tuple[int, int] | None) -> np.ndarray:
    """A scale or zero point with a row for each of the weight's, or one for all."""
    if block is None:
        if part.size != 1 and part.shape not in ((shape[0],), (shape[0], 1)):
            raise ValueError(f"{checks.brief(part)} is not one number, or one for each of {shape}")
        return part.reshape(-1, 1)
    needed = tuple(-(-length // size) for length, size in zip(shape, block, strict=True))
    if part.shape != needed:
        raise ValueError(f"blocks of {block} in {shape} need {needed}, not {checks.brief(part)}")
    return part[np.arange(shape[0]) // min(block[0], shape[0])]


def real_scales(scales: np.ndarray) -> np.ndarray:
    """An exponent becomes the bfloat16 that holds its power of two."""
    if scales.dtype.name not in ("uint8", "float8_e8m0fnu"):
        return scales
    return (scales.view(np.uint8).astype(np.uint16) << 7).view("bfloat16")


def in_groups(codes: np.ndarray, groups: Stored | None, size: int) -> tuple[np.ndarray, Any]:
    """The columns sorted by their `groups`, and their order if that has moved any."""
    given = None if groups is None else groups.whole()
    if given is None or (given == -1).all():  # which stands for none
        return codes, None
    order, places = np.argsort(given, kind="stable"), np.arange(codes.shape[1])
    if not np.array_equal(given[order], places // min(size, len(places))):
        raise ValueError(f"its g_idx does not put {len(places)} columns in groups of {size}")
    is_same = np.array_equal(order, places)
    return (codes, None) if is_same else (codes.take(order, 1), order.astype(np.int32))
