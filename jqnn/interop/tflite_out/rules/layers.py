"""Rules for products: in LiteRT's integer kernels where one fits, and else in float32."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jqnn.interop.tflite_out import codes
from jqnn.interop.tflite_out.codes import coded, dequantized, grid, is_plain, quantized, steps_of
from jqnn.interop.tflite_out.rules.epilogue import TFLiteStage, staged
from jqnn.interop.tflite_out.rules.windows import bias_type, convolve, weight_for
from jqnn.interop.tflite_out.writer import TFLiteWriter
from jqnn.interop.writing.arithmetic import matrices, per_feature, product_of, with_bias
from jqnn.interop.writing.tensors import FLOAT, Tensor, Unsupported, constant
from jqnn.interop.writing.writer import Rule, float_result
from jqnn.numerics.tables import rounded
from jqnn.ops.products.convolution import Geometry

_INT8 = np.dtype(np.int8)


def product(
    w: TFLiteWriter,
    x: Tensor,
    kernel: Tensor,
    bias: Any,
    geometry: Any,
    out: Any = None,
    clamp: str = "NONE",
) -> Tensor:
    """`kernel` has its output channels first."""
    features = kernel.shape[0]
    bias = constant(np.zeros(features, FLOAT)) if bias is None else bias
    if geometry is not None:
        flax = kernel.replace(shape=(*kernel.shape[1:], features))
        like = float_result("conv", x, flax, None, geometry=geometry, dtype=FLOAT, precision=None)
        like = like if out is None else coded(like, out)
        return convolve(w, like, x, kernel, bias, Geometry(*geometry), clamp)
    rows = x if x.ndim > 1 else w("reshape", x, shape=(1, *x.shape))
    like = rows.replace(shape=(*rows.shape[:-1], features), params=out)
    options = {"fused_activation_function": clamp, "keep_num_dims": rows.ndim > 2}
    options |= bias_type(x, bias)
    y = w.emit("FULLY_CONNECTED", like, rows, weight_for(w, x, kernel), bias, **options)
    return w("reshape", y, shape=(*x.shape[:-1], features))


def _channels_first(w: TFLiteWriter, kernel: Tensor) -> Tensor:
    if (params := kernel.params) is not None and not params.is_uniform:
        if kernel.content is None or params.block_size or params.axis not in (-1, kernel.ndim - 1):
            raise Unsupported("its weight has scales that are not those of its output channels")
        kernel = kernel.replace(params=dataclasses.replace(params, axis=0))
    return w("transpose", kernel, order=(kernel.ndim - 1, *range(kernel.ndim - 1)))


def _on_floats(
    w: TFLiteWriter,
    like: Tensor,
    x: Tensor,
    kernel: Tensor,
    bias: Any,
    geometry: Any = None,
    **_: Any,
) -> Tensor:
    if not (x.is_float and like.is_float):
        raise Unsupported(f"LiteRT has no such product of plain {x.dtype}")
    kernel = _channels_first(w, w("convert", kernel, dtype="float32"))
    return product(w, x, kernel, bias and w("convert", bias, dtype="float32"), geometry)


def _dot(w: TFLiteWriter, like: Tensor, a: Tensor, b: Tensor, *, axes: Any, **_: Any) -> Tensor:
    if not like.is_float:
        raise Unsupported(f"LiteRT has no such product of plain {a.dtype}")
    a, b = (w("convert", x, dtype="float32") for x in (a, b))
    a, b, shaped = matrices(w, a, b, axes)
    return shaped(w.emit("BATCH_MATMUL", product_of("", a, b), a, b, adj_x=False))


def _on_codes(
    w: TFLiteWriter,
    stage: TFLiteStage,
    x: Tensor,
    kernel: Tensor,
    bias: Any,
    geometry: Any = None,
    wraps: bool = False,
    low_bias: Sequence[int] = (),
) -> Tensor:
    kernel, out = _channels_first(w, kernel), stage.out
    if not (is_plain(x.params) and kernel.params and kernel.params.is_constant):
        w.float_reasons[""] = (
            "its scales are not one constant for the input, and one for each channel"
        )
        y = product(w, dequantized(w, x), kernel, bias and dequantized(w, bias), geometry)
        return stage.of_reals(w, y)
    assert x.params is not None
    unit = x.params.scale.content * kernel.params.scale.content
    whole = _bias_steps(w, bias, unit, may_round=out is not None)
    whole = whole if whole is None or not low_bias else whole + np.array(low_bias, np.int64)
    if whole is not None and not kernel.params.is_uniform and kernel.content is not None:
        kernel = _with_idle_channels_small(kernel, whole)
        unit = x.params.scale.content * kernel.params.scale.content  # type: ignore[union-attr]
    if why := _why_float(stage, x, kernel, whole):
        w.float_reasons[""] = why
        sums = float_sums(w, x, kernel, geometry)
        sums = sums if bias is None or whole is None else with_bias(w, sums, constant(whole))
        reals = per_feature(w, "mul", sums, constant(unit))
        return stage.of_reals(
            w, reals if whole is not None else with_bias(w, reals, dequantized(w, bias))
        )
    assert out is not None
    assert stage.bounds is not None
    own = out
    if x.dtype == np.uint8 and kernel.dtype == _INT8:  # the same values, in that kernel's type
        x, own = quantized(w, x, codes.in_type(x.params, _INT8)), codes.in_type(out, _INT8)
    dtype = np.dtype(np.int64 if x.dtype == np.int16 and not wraps else np.int32)
    offsets = constant(np.broadcast_to(whole, kernel.shape[0]).astype(dtype))  # type: ignore[arg-type]
    offsets = offsets.replace(params=grid(unit, np.zeros_like(unit), dtype, 0))
    clamp, passed = codes.fused_clamp(own, stage.bounds)
    y = product(w, x, kernel, offsets, geometry, own, clamp)
    if own is not out:
        return quantized(w, y, out, stage.bounds)
    return codes.clipped(w, y, codes.code_bounds(out, stage.bounds), passed)


def _bias_steps(w: TFLiteWriter, bias: Any, unit: np.ndarray, may_round: bool) -> np.ndarray | None:
    """The bias in whole units of the sums, if jqnn adds it to them.

    The ops' own `prepare` holds it only in int32, and a layer of int16 codes needs int64.
    """
    if bias is None:
        return np.zeros((), np.int64)
    if bias.content is None:
        return None
    if bias.params:  # an imported int64 is held as its leading bits
        factor = bias.params.scale.content / unit
        power = 2 ** np.round(np.log2(factor)).clip(0, 32).astype(np.int64)
        if np.allclose(factor, power, 1e-6, 0):
            return (bias.content.astype(np.int64) - bias.params.zero_point.content) * power
    with np.errstate(all="ignore"):
        steps = dequantized(w, bias).content / unit
    fits = may_round and (abs(steps) < 2.0**53).all()
    return rounded(steps).astype(np.int64) if fits else None


def _why_float(stage: TFLiteStage, x: Tensor, kernel: Tensor, bias: np.ndarray | None) -> str:
    assert kernel.params is not None
    is_centred = kernel.dtype == _INT8 and not kernel.params.zero_point.content.any()
    is_older = kernel.dtype == x.dtype == np.uint8 and kernel.params.is_uniform
    room = 2**63 if x.dtype == np.int16 else 2**31
    faults = {
        "its result is not rounded": stage.out is None,
        "its activation comes before its rounding": stage.bounds is None,
        "its input and its result are codes of two kinds": not is_plain(x.params, stage.out),
        "its weights are not symmetric int8": not (is_centred or is_older),
        "its bias does not fit the sums": bias is None or (abs(bias) >= room).any(),
    }
    if why := next(filter(faults.get, faults), ""):
        return why
    return "its result's steps are too fine for its sums" * _can_overflow(stage, x, kernel, bias)


def _steps(kernel: Tensor) -> np.ndarray:
    """For each output channel, the sum of its weights' magnitudes."""
    assert kernel.params is not None
    zero = kernel.params.zero_point.content.reshape(-1, 1).astype(np.int16)
    return abs(kernel.content.reshape(len(kernel.content), -1) - zero).sum(1, np.int64)


def _with_idle_channels_small(kernel: Tensor, bias: np.ndarray) -> Tensor:
    """Any scale suits a channel of zeros, but XNNPACK refuses one that dwarfs the result's."""
    assert kernel.params is not None
    scale = kernel.params.scale.content
    scale = np.where((_steps(kernel) == 0) & (bias == 0), scale.min(), scale)
    return kernel.replace(params=dataclasses.replace(kernel.params, scale=constant(scale)))


def _can_overflow(stage: TFLiteStage, x: Any, kernel: Any, bias: Any) -> bool:
    """LiteRT's rescaling wraps in int32, and XNNPACK takes no factor of 256."""
    assert stage.out is not None
    factor = np.float64(x.params.scale.content) * kernel.params.scale.content
    factor /= stage.out.scale.content
    steps = math.prod(kernel.shape[1:]) * 255 if kernel.content is None else _steps(kernel)
    reach = steps * 2.0 ** (8 * x.dtype.itemsize) + abs(bias)
    wraps = (factor >= 0.5 if x.dtype.itemsize == 1 else True) & (2 * factor * reach >= 2.0**31)
    return bool((wraps | (factor >= 256)).any())


def float_sums(w: TFLiteWriter, x: Tensor, kernel: Tensor, geometry: Any) -> Tensor:
    """The integer sums, in float32. The weights stay codes in the file."""
    assert kernel.params is not None
    ones = constant(np.ones_like(kernel.params.scale.content, FLOAT))
    steps = kernel.replace(params=dataclasses.replace(kernel.params, scale=ones))
    return product(w, steps_of(w, x), steps, None, geometry)


def _dot_of_codes(
    w: TFLiteWriter, stage: TFLiteStage, a: Tensor, b: Tensor, *, axes: Any
) -> Tensor:
    w.float_reasons[""] = "LiteRT's product of two activations rounds otherwise"
    return stage.of_reals(w, real_dot(w, a, b, axes))


def real_dot(w: TFLiteWriter, a: Tensor, b: Tensor, axes: Any) -> Tensor:
    options = {"axes": axes, "dtype": "float32", "precision": None}
    if not (a.params and b.params and is_plain(a.params) and is_plain(b.params)):
        return w("dot", dequantized(w, a), dequantized(w, b), **options)
    unit = constant(a.params.scale.content * b.params.scale.content)
    return w("mul", w("dot", steps_of(w, a), steps_of(w, b), **options), unit)


RULES: dict[str, Rule] = {
    "conv": _on_floats,
    "linear": _on_floats,
    "dot": _dot,
    "q.conv": staged(_on_codes),
    "q.linear": staged(_on_codes),
    "q.dot": staged(_dot_of_codes),
}
