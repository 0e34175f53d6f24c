"""Random operands of every format, each with its real values in float64."""

import ml_dtypes
import numpy as np

from jqnn import QParams, QTensor
from jqnn.core.formats import format_of

FLOATS = {
    "fp8": ml_dtypes.float8_e4m3fn,
    "mxfp8": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "float8_e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "mxfp4": ml_dtypes.float4_e2m1fn,
}


def weight(rng, shape, dtype, block=None, axis=-1, channel=0):
    """Random codes and parameters, and their real values."""
    sizes = [n if block or a == channel % len(shape) else 1 for a, n in enumerate(shape)]
    if block:
        sizes[axis] = -(-shape[axis] // block)
    scale, zero = np.float32(2.0 ** rng.integers(-9, -5, sizes)), np.zeros(sizes, int)
    if dtype in FLOATS:
        every = np.arange(2 ** ml_dtypes.finfo(FLOATS[dtype]).bits, dtype=np.uint8)
        every = every.view(FLOATS[dtype])
        codes = rng.choice(every[np.isfinite(every.astype(np.float32))], shape)
        levels = codes.astype(np.float64)
    elif dtype == "nf4":
        codes = rng.integers(0, 16, shape)
        levels = np.array(format_of("nf4").codebook)[codes]
    else:
        info = ml_dtypes.iinfo(np.dtype(dtype))
        codes, zero = (rng.integers(info.min, info.max + 1, size) for size in (shape, sizes))
        levels = codes
    if not block:
        qparams = QParams(scale.ravel(), zero.ravel(), dtype, axis=channel)
        return QTensor(codes, qparams), (levels - zero) * scale.astype(np.float64)
    q = QTensor(codes, QParams(scale, zero, dtype, axis=axis, block_size=block))
    scale, zero = (np.take(a, np.arange(shape[axis]) // block, axis) for a in (scale, zero))
    return q, (levels - zero) * scale.astype(np.float64)


def inputs(rng, shape, dtype):
    """Floats, or codes with parameters for each index of the first axis, and their real values."""
    if dtype is not None:
        return weight(rng, shape, dtype)
    x = rng.normal(size=shape).astype(np.float32)
    return x, x.astype(np.float64)
