"""Writing QUANTIZE and DEQUANTIZE, and clipping codes to their range."""

import math
from collections.abc import Sequence
from types import MappingProxyType

import numpy as np

from jqnn.interop.tflite_out.writer import TFLiteWriter, is_same_grid
from jqnn.interop.writing.clamps import UNBOUNDED, Bounds
from jqnn.interop.writing.tensors import FLOAT, Params, Tensor, Unsupported, constant
from jqnn.numerics.tables import rounded

# The clamps that an operator can end with.
FUSED = MappingProxyType(
    {"NONE": UNBOUNDED, "RELU": (0, math.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}
)
_CODES = ("int8", "uint8", "int16")


def grid(scale: object, zero_point: object, dtype: np.dtype, axis: int | None = None) -> Params:
    """With all the codes of the type."""
    low, high = np.asarray(np.iinfo(dtype).min), np.asarray(np.iinfo(dtype).max)
    scales, zeros = constant(np.asarray(scale, FLOAT)), constant(np.asarray(zero_point, dtype))
    return Params(scales, zeros, low, high, axis if scales.ndim else None)


def is_plain(*params: Params | None) -> bool:
    """Whether one of LiteRT's kernels could take and give all these codes."""
    if not all(each and each.is_uniform and each.is_constant for each in params):
        return False
    types = {each.dtype.name for each in params if each}
    return len(types) == 1 and types.pop() in _CODES


def coded(like: Tensor, params: Params) -> Tensor:
    return like.replace(dtype=params.dtype, params=params)


def reals_like(x: Tensor) -> Tensor:
    return x.replace(dtype=FLOAT, params=None)


def dequantized(w: TFLiteWriter, q: Tensor) -> Tensor:
    if q.params is None:
        return q
    if q.dtype.name in _CODES:
        return w.emit(
            "DEQUANTIZE", reals_like(q), w.in_four_bits(q) if q.content is not None else q
        )
    if q.content is None or q.params.block_size:
        raise Unsupported(f"LiteRT cannot dequantize {q.dtype}")
    # A bias: one vector, or one number.
    steps = q.content.astype(np.int64) - q.params.zero_point.content
    return constant(steps.astype(FLOAT) * q.params.scale.content.astype(FLOAT))


def steps_of(w: TFLiteWriter, q: Tensor) -> Tensor:
    """q - z in float32, in which sums of products are exact up to 2**24."""
    assert q.params is not None
    return w("sub", w("convert", q, dtype="float32"), float(q.params.zero_point.content))


def quantized(w: TFLiteWriter, x: Tensor, out: Params, bounds: Bounds = UNBOUNDED) -> Tensor:
    """Real values, or other codes, as the codes of `out` within `bounds`."""
    if not is_plain(out):
        several = "several scales" if out.is_constant else "scales that the model computes"
        raise Unsupported(
            f"LiteRT cannot round to {several if out.dtype.name in _CODES else out.dtype}"
        )
    if x.params is not None and not is_plain(x.params):
        w.differences[w.place] = "LiteRT rounds codes with several scales through real values"
        x = dequantized(w, x)
    if x.params is not None and {x.dtype.name, out.dtype.name} == {"int16", "uint8"}:
        unsigned = x.params if x.dtype == np.uint8 else out
        x = quantized(w, x, in_type(unsigned, np.dtype(np.int8)))
    if x.params is None and w.is_computed(x):  # QUANTIZE wraps past int32, as at a mask of -1e9
        reach = float(out.scale.content) * 2**24
        x = w("clamp", x, bounds=(-reach, reach))
    is_kept = x.params is not None and is_same_grid(x.params, out)
    q = x.replace(params=out) if is_kept else w.emit("QUANTIZE", coded(x, out), x)
    return clipped(w, q, code_bounds(out, bounds))


def code_bounds(params: Params, bounds: Bounds = UNBOUNDED) -> tuple[int, int]:
    """The least and the greatest code that a clamp lets through."""
    with np.errstate(over="ignore"):
        steps = np.array(bounds, FLOAT) / params.scale.content.astype(FLOAT)
    codes = rounded(steps) + params.zero_point.content
    low, high = np.clip(codes, params.low, params.high)
    return int(low), int(high)


def all_codes(params: Params) -> Params:
    """The same grid, up to the ends of its type."""
    return grid(params.scale.content, params.zero_point.content, params.dtype)


def fused_clamp(out: Params, bounds: Bounds) -> tuple[str, tuple[int, int]]:
    """The tightest clamp that an operator can end with, and the codes that it lets through."""
    low, high = code_bounds(out, bounds)
    passed = {name: code_bounds(all_codes(out), own) for name, own in FUSED.items()}
    wide_enough = [name for name, own in passed.items() if own[0] <= low and high <= own[1]]
    name = min(wide_enough, key=lambda name: passed[name][1] - passed[name][0])
    return name, passed[name]


def clipped(
    w: TFLiteWriter, q: Tensor, ends: Sequence[int], known: Sequence[int] | None = None
) -> Tensor:
    """Codes within `ends`. They already lie within the `known` ones."""
    info = np.iinfo(q.dtype)
    for op, end, own in zip(
        ("MAXIMUM", "MINIMUM"), ends, known or (info.min, info.max), strict=True
    ):
        if end != own:
            q = w.emit(op, q, q, constant(np.array(end, q.dtype)).replace(params=q.params))
    return q


def in_type(params: Params, dtype: np.dtype) -> Params:
    """A grid of that type for the same range. Between int8 and uint8 it has the same steps."""
    scale, zero = float(params.scale.content), int(params.zero_point.content)
    old, new = np.iinfo(params.dtype), np.iinfo(dtype)
    if old.bits == new.bits:
        return grid(scale, zero - old.min + new.min, dtype)
    reach = scale * max(zero - old.min, old.max - zero)
    return grid(reach / 2 ** (new.bits - 1), new.min + 2 ** (new.bits - 1), dtype)
