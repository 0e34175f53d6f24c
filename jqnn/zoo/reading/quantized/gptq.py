"""GPTQ and AWQ checkpoints. Both hold a weight as `(in, out)`, in int32 words."""

from typing import Annotated, Literal

import msgspec
import numpy as np

from jqnn.core.packed import PackedQTensor
from jqnn.storage.checkpoint_files import Stored
from jqnn.zoo.reading.config import Config
from jqnn.zoo.reading.quantized.layers import (
    SCALES,
    LayerTensors,
    QuantMethod,
    by_row,
    fields,
    in_groups,
    integer_type,
)
from jqnn.zoo.reading.weights import LazyTensor

_GroupSize = Annotated[int, msgspec.Meta(ge=-1)]  # -1 is a whole row
_BITS = (2, 3, 4, 8)
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word holds each of its eight columns


class GPTQ(QuantMethod):
    identifying_parts = ("qweight",)

    def __init__(self, config: Config) -> None:
        self._bits = config.get("bits", Literal[2, 3, 4, 8])
        self._size = config.get("group_size", _GroupSize, 128)
        key = "checkpoint_format" if "checkpoint_format" in config.values else "format"
        self._is_first = config.choice(key, ("gptq", "gptq_v2"), "gptq") == "gptq"
        # Rules there may give a layer other bits and groups, which its shapes then tell.
        self._varies = bool(config.values.get("dynamic") or config.values.get("extra_config"))
        config.require(is_marlin_format=False, adapter=None, rotation=None)

    def entry(self, layer: LayerTensors) -> LazyTensor:
        words, zeros, scales = _tensors(layer)
        groups = layer.optional("g_idx", "int32", "int64", rank=1)
        (count, out), bits = scales.shape, self._bits
        if self._varies and (bits := 32 * zeros.shape[1] // out) not in _BITS:
            raise ValueError(f"its qzeros {zeros.shape} and scales {scales.shape} mean {bits} bits")
        depth = groups.shape[0] if groups else 32 * words.shape[0] // bits
        size = self._size if self._size > 0 else depth
        if self._varies and -(-depth // size) != count:
            size = -(-depth // count)

        def read() -> PackedQTensor:
            codes, order = in_groups(fields(words.whole().T, bits, depth), groups, size)
            # The first format holds each zero point less one.
            zero = fields(zeros.whole(), bits, out) + np.uint8(self._is_first) & 2**bits - 1
            return _matrix(codes, scales, zero, bits, size, order)

        return LazyTensor(read)


class AWQ(QuantMethod):
    identifying_parts = ("qweight",)

    def __init__(self, config: Config) -> None:
        config.require(bits=4, zero_point=True)
        self._size = config.get("group_size", _GroupSize, 128)
        for key in ("version", "format", "checkpoint_format"):
            config.choice(key, ("gemm", "GEMM"), "gemm")
        if config.values.get("backend") == "llm-awq":
            config.refuse("backend", "whose layout the zoo does not read")

    def entry(self, layer: LayerTensors) -> LazyTensor:
        words, zeros, scales = _tensors(layer)

        def columns(tensor: Stored) -> np.ndarray:
            found = fields(tensor.whole(), 4, 8 * tensor.shape[1])
            return found.reshape(len(found), -1, 8)[..., _AWQ_PLACES].reshape(found.shape)

        size = self._size if self._size > 0 else words.shape[0]
        return LazyTensor(lambda: _matrix(columns(words).T, scales, columns(zeros), 4, size))


def _tensors(layer: LayerTensors) -> tuple[Stored, Stored, Stored]:
    words, zeros = (layer.take(part, "int32", rank=2) for part in ("qweight", "qzeros"))
    return words, zeros, layer.take("scales", *SCALES[:3], rank=2)


def _matrix(
    codes: np.ndarray,
    scales: Stored,
    zeros: np.ndarray,
    bits: int,
    size: int,
    order: np.ndarray | None = None,
) -> PackedQTensor:
    scale, zero = (by_row(part.T, codes.shape, (1, size)) for part in (scales.whole(), zeros))
    dtype = integer_type(bits, is_signed=False)
    return PackedQTensor.of(codes, dtype, bits, size, scale=scale, zero_point=zero, order=order)
