"""Writing QuantizeLinear and DequantizeLinear, and clipping codes to their range."""

from typing import Any

import numpy as np

from jqnn.interop.onnx_out.tensors import INT8_OFFSET, carried
from jqnn.interop.onnx_out.writer import OnnxWriter
from jqnn.interop.writing.clamps import UNBOUNDED, Bounds
from jqnn.interop.writing.tensors import FLOAT, Params, Tensor, Unsupported, constant


def dequantized(w: OnnxWriter, q: Tensor, is_signed: bool = False) -> Tensor:
    """The real values in float32. `is_signed` stores a constant's 8-bit codes as int8."""
    params = q.params
    if params is None:
        return q
    if q.dtype.itemsize > 2 and not np.all(params.zero_point.content == 0):
        raise Unsupported(f"ONNX needs a zero point of 0 for {q.dtype} codes")
    scale, zero_point, layout = _grid(w, params, q)
    codes, zero = (signed(q), signed(zero_point)) if is_signed else (q, zero_point)
    name = w.emit("DequantizeLinear", codes, scale, zero, **layout)
    return q.replace(source=name, dtype=FLOAT, params=None)


def signed(x: Tensor) -> np.ndarray:
    """Constant 8-bit codes as int8. uint8 moves down, and so must its zero point."""
    return np.asarray(carried(np.asarray(x.source)) ^ np.uint8(INT8_OFFSET)).view(np.int8)


def quantized(
    w: OnnxWriter, x: Tensor, out: Params, bounds: Bounds = UNBOUNDED, in_steps: bool = False
) -> Tensor:
    """The codes for `x` clamped to `bounds`. `in_steps` says that it is divided by the scale.

    Clamping commutes with rounding, so it comes afterwards, where it cannot hinder a fusion.
    """
    if out.dtype.itemsize > 2:
        raise Unsupported(f"ONNX cannot quantize to {out.dtype}")
    if out.scale.dtype != FLOAT:
        raise Unsupported(f"ONNX Runtime cannot divide by a {out.scale.dtype} scale in that type")
    low, high = out.low, out.high
    if out.is_uniform and out.is_constant:
        scale, zero = out.scale.content, out.zero_point.content
        with np.errstate(over="ignore"):
            low, high = np.clip(np.round(np.array(bounds, FLOAT) / scale) + zero, low, high)
    elif bounds != UNBOUNDED:
        x = w("clamp", x, bounds=bounds)
    scale, zero_point, layout = _grid(w, out, x)
    if in_steps:
        scale = constant(FLOAT.type(1))
    name = w.emit("QuantizeLinear", w.unpacked(x, FLOAT), scale, zero_point, **layout)
    return clipped(w, x.replace(source=name, dtype=out.dtype, params=out), low, high)


def clipped(w: OnnxWriter, q: Tensor, low: Any, high: Any) -> Tensor:
    """`q` within a range of codes."""
    if np.ptp(low) or np.ptp(high):
        raise Unsupported("its codes have a different number of bits in each channel")
    ends, info = (int(np.min(low)), int(np.max(high))), np.iinfo(q.dtype)
    if ends == (info.min, info.max):
        return q
    if q.dtype.itemsize > 1:
        return w("min", w("max", q, ends[0]), ends[1]).replace(params=q.params)
    return q.held_in(w.emit("Clip", q, *(constant(np.array(end, q.dtype)) for end in ends)))


def as_real(w: OnnxWriter, x: Tensor, dtype: str) -> Tensor:
    """Float32 results in the model's float type, saturating as jqnn does."""
    if dtype == "float16":
        largest = float(np.finfo(np.float16).max)
        x = w("clamp", x, bounds=(-largest, largest))
    return w("convert", x, dtype=dtype)


def movable(w: OnnxWriter, q: Tensor) -> Tensor:
    """Parameters that vary would have to follow each move, so real values move instead."""
    return q if q.params is None or q.params.is_uniform else dequantized(w, q)


def is_plain(params: Params | None) -> bool:
    """Whether these are the codes that ONNX Runtime's kernels take and give."""
    return params is not None and params.is_uniform and params.dtype.itemsize == 1


def _grid(w: OnnxWriter, params: Params, x: Tensor) -> tuple[Tensor, Tensor, dict[str, int]]:
    """The scale, the zero point and the attributes that fit `x` as it is held."""
    leaves = [w("convert", params.scale, dtype="float32"), params.zero_point]
    if params.is_uniform:
        return leaves[0], leaves[1], {}
    if params.axis is None or params.scale.ndim != (x.ndim if params.block_size else 1):
        raise Unsupported("its quantization parameters are a stack")
    axis = params.axis % x.ndim
    if params.block_size is None:
        return leaves[0], leaves[1], {"axis": x.places[axis]}
    shape = [-(-n // params.block_size) if a == axis else n for a, n in enumerate(x.shape)]
    scale, zero_point = (w.arranged(w("broadcast", leaf, shape=shape), x.order) for leaf in leaves)
    return scale, zero_point, {"axis": x.places[axis], "block_size": params.block_size}
