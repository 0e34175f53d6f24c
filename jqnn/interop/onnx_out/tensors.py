"""The types and layouts in which the ONNX graph holds tensors."""

import numpy as np

INT8_OFFSET = 128
ASK_INEXACT = "exact=False accepts that"

# ONNX Runtime on x86 fuses only unsigned activations, and has few kernels for half floats.
_CARRIERS = {"int8": "uint8", "bfloat16": "float32", "float16": "float32"}


def carrier(dtype: np.dtype) -> np.dtype:
    """The type that holds `dtype` inside the ONNX graph. int8 moves up by `INT8_OFFSET`."""
    return np.dtype(_CARRIERS.get(dtype.name, dtype))


def carried(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.int8:
        return np.asarray(array.view(np.uint8) ^ np.uint8(INT8_OFFSET))
    return array.astype(carrier(array.dtype), copy=False)


def channels_first(rank: int) -> tuple[int, ...]:
    """The `order` in which ONNX's convolutions hold `(batch, *space, channels)`."""
    return (0, rank - 1, *range(1, rank - 1))
