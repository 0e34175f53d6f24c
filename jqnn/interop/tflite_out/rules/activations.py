"""The rule for an elementwise function of codes: LiteRT's kernel, a table, or real values."""

from collections.abc import Callable

import numpy as np

from jqnn.interop.tflite_out.codes import (
    FUSED,
    clipped,
    code_bounds,
    coded,
    dequantized,
    fused_clamp,
    is_plain,
    quantized,
)
from jqnn.interop.tflite_out.rules.epilogue import KERNELS, TFLiteStage
from jqnn.interop.tflite_out.writer import TFLiteWriter, is_same_grid
from jqnn.interop.writing.tensors import FLOAT, Params, Tensor, constant
from jqnn.lowering.litert import fixed_grid
from jqnn.ops.functions import FUNCTIONS

# LiteRT fills its own table with the C library, whose functions miss XLA's by this share at most.
_MOST_ERROR = 2.0**-21


def map_codes(
    w: TFLiteWriter, stage: TFLiteStage, q: Tensor, table: Callable[[Params], np.ndarray] | None
) -> Tensor:
    """`table` gives jqnn's result for each code, if the function is the same everywhere."""
    source, out, activation = q.params, stage.out, stage.activation
    if source and out and is_plain(source) and is_plain(out):
        if stage.bounds is not None:
            name, passed = fused_clamp(out, stage.bounds)
            if (
                name not in ("RELU", "RELU6")
                or FUSED[name] != stage.bounds
                or not is_plain(source, out)
            ):
                return quantized(w, q, out, stage.bounds)
            return clipped(
                w, w.emit(name, coded(q, out), q), code_bounds(out, stage.bounds), passed
            )
        if isinstance(activation, float) and is_plain(source, out):
            y = w.emit("LEAKY_RELU", coded(q, out), q, alpha=activation)
            return clipped(w, y, code_bounds(out))
        if isinstance(activation, str) and _has_kernel(activation, source, out):
            op, options = KERNELS[activation]
            return clipped(w, w.emit(op, coded(q, out), q, **options), code_bounds(out))
        if table is not None:
            places = w("sub", w("convert", q, dtype="int32"), np.iinfo(q.dtype).min)
            return w.take(coded(q, out), constant(table(source)).replace(params=out), places, 0)
    w.float_reasons[""] = "LiteRT has no integer kernel for it"
    return stage.of_reals(w, dequantized(w, q))


def _has_kernel(name: str, source: Params, out: Params) -> bool:
    """Whether LiteRT has one that is sure to give jqnn's codes."""
    if name not in KERNELS or not is_plain(source, out):
        return False
    if name in ("sigmoid", "tanh") and not is_same_grid(out, constant(fixed_grid(name, out.dtype))):
        return False
    if out.dtype == np.int16:
        return name in ("sigmoid", "tanh")
    if name == "hardswish":  # in fixed point, as in jqnn
        return bool(source.scale.content < 128 * out.scale.content)
    if name == "elu" and out.dtype != np.int8:
        return False
    every = np.arange(256) + np.iinfo(source.dtype).min - source.zero_point.content.astype(int)
    steps = np.asarray(FUNCTIONS[name](every.astype(FLOAT) * source.scale.content), np.float64)
    steps = abs(steps / out.scale.content)
    return not (abs(steps % 1 - 0.5) < _MOST_ERROR * steps)[steps < 256].any()
