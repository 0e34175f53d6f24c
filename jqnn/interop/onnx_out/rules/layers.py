"""Rules for the integer convolution, linear layer and matmul.

Each takes one of three forms. QDQ is the usual one. ONNX Runtime fuses it only under conditions,
so elsewhere ConvInteger or MatMulInteger give the sums, and plain arithmetic rescales them. Where
those do not apply either, the layer runs on real values.
"""

from typing import Any, NamedTuple

import numpy as np

from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.interop.onnx_out.codes import dequantized, is_plain, quantized, signed
from jqnn.interop.onnx_out.rules import contractions
from jqnn.interop.onnx_out.rules.contractions import unfused
from jqnn.interop.onnx_out.rules.epilogue import OnnxStage, staged
from jqnn.interop.onnx_out.writer import OnnxWriter
from jqnn.interop.writing.arithmetic import per_feature, product_of, with_bias
from jqnn.interop.writing.clamps import UNBOUNDED
from jqnn.interop.writing.tensors import FLOAT, Params, Tensor, Unsupported, constant
from jqnn.ops.products.convolution import Geometry

_INT32 = np.dtype(np.int32)
_STEM_CHANNELS = 4
_VARYING = "its input is not 8 bits with one scale"


class _Bias(NamedTuple):
    codes: Tensor | None  # int32, in units of the sums
    reals: Tensor | None  # the part that is added after rescaling


def _conv(
    w: OnnxWriter,
    stage: OnnxStage,
    x: Tensor,
    kernel: Tensor,
    bias: Tensor | None,
    *,
    geometry: Any,
) -> Tensor:
    geometry = Geometry(*geometry)
    if not is_plain(x.params) or kernel.params is None:
        return _in_float(w, "conv", _VARYING, stage, x, kernel, bias, geometry=geometry)
    kernel = _centred(kernel)
    zero = _zero_point(kernel).content
    zeros_differ = not _params(kernel).is_uniform and (zero is None or np.ptp(zero) > 0)
    if zeros_differ and not w.exact:
        reason = "the zero points of its weights differ between channels"
        return _in_float(w, "conv", reason, stage, x, kernel, bias, geometry=geometry)

    parts = _split_bias(w, x, kernel, bias, stage)
    like = contractions.conv_result(x, kernel, geometry)
    is_qdq = _suits_qdq(x, kernel, parts, stage.dtype) and not zeros_differ
    may_be_float = is_qdq and not w.exact
    transposed = may_be_float and contractions.transposed_operands(w, x, kernel, geometry)
    x, kernel, attributes = transposed or contractions.conv_operands(w, x, kernel, geometry)
    if transposed:
        w.float_reasons[""] = "ONNX Runtime has no integer ConvTranspose"
    elif may_be_float and stage.out is not None and stage.bounds is None:
        w.float_reasons[""] = "its activation comes before its rounding (fuse_activations: all)"
    elif not (is_qdq and stage.is_direct):
        sums = _conv_sums(w, like.replace(dtype=_INT32), x, kernel, attributes)
        return _rescaled(w, sums, x, kernel, parts, stage)
    op = "ConvTranspose" if transposed else "Conv"
    return stage.of(w, like.held_in(w.emit(op, *_reals(w, x, kernel, parts), **attributes)))


def _centred(kernel: Tensor) -> Tensor:
    """With zero points of 0, if they differ and the codes have room. Conv kernels take only one."""
    params = _params(kernel)
    if kernel.content is None or not params.is_constant or not np.ptp(params.zero_point.content):
        return kernel
    steps = kernel.content.astype(np.int16) - params.zero_point.content
    if np.any(steps != steps.astype(np.int8)):
        return kernel
    return constant(QTensor(steps.astype(np.int8), QParams(params.scale.content, axis=-1)))


def _conv_sums(
    w: OnnxWriter, like: Tensor, x: Tensor, kernel: Tensor, attributes: dict[str, Any]
) -> Tensor:
    """ConvInteger is fast only with unsigned weights, and takes one zero point for them all."""

    def convolved(weights: Tensor, zero: Tensor | None) -> Tensor:
        return like.held_in(w.emit("ConvInteger", x, weights, _zero_point(x), zero, **attributes))

    zeros = _zero_point(kernel)
    if not zeros.ndim or (zeros.content is not None and not np.ptp(zeros.content)):
        return convolved(kernel, constant(zeros.content.flat[0]) if zeros.ndim else zeros)
    # Σ (x - zx)(w - zw) = Σ (x - zx) w - zw Σ (x - zx), and the last sum is a group's own.
    groups, zero = attributes["group"], constant(np.zeros((), kernel.dtype))
    ones = w.arranged(constant(np.ones((*kernel.shape[:-1], groups), kernel.dtype)), kernel.order)
    totals = convolved(ones, zero).replace(shape=(*like.shape[:-1], groups))
    if 1 < groups < like.shape[-1]:
        owners = np.arange(groups).repeat(like.shape[-1] // groups)
        totals = like.held_in(w.emit("Gather", totals, owners, axis=1))
    excess = per_feature(w, "mul", totals, w("convert", zeros, dtype="int32"))
    return w("sub", convolved(kernel, zero), excess)


def _linear(
    w: OnnxWriter, stage: OnnxStage, x: Tensor, kernel: Tensor, bias: Tensor | None
) -> Tensor:
    if not is_plain(x.params) or kernel.params is None:
        return _in_float(w, "linear", _VARYING, stage, x, kernel, bias)
    parts = _split_bias(w, x, kernel, bias, stage)
    axes = (((x.ndim - 1,), (0,)), ((), ()))
    rows, columns, shaped = contractions.matrices(w, x, kernel.replace(params=None), axes)
    if not _suits_qdq(x, kernel, parts, stage.dtype):
        weights: list[Any] = [columns, _zero_point(kernel)]
        if _is_signed(w, x, kernel):
            weights = list(map(signed, weights))
        name = w.emit("MatMulInteger", rows, weights[0], _zero_point(x), weights[1])
        sums = shaped(product_of(name, rows, columns, _INT32))
        return _rescaled(w, sums, x, kernel, parts, stage)
    name = w.emit("Gemm", *_reals(w, rows, w.arranged(kernel, (1, 0)), parts), transB=1)
    y = product_of(name, rows, columns)
    if stage.is_direct:
        return shaped(stage.of(w, y))
    return _apart(w, shaped(y), stage)


def _dot(w: OnnxWriter, stage: OnnxStage, a: Tensor, b: Tensor, *, axes: Any) -> Tensor:
    if not (is_plain(a.params) and is_plain(b.params)):
        return _in_float(w, "dot", _VARYING, stage, a, b, axes=axes)
    left, right, shaped = contractions.matrices(w, a, b, axes)
    if stage.is_direct and _has_constant_params(a, b):
        name = w.emit("MatMul", dequantized(w, left), dequantized(w, right))
        return shaped(stage.of(w, product_of(name, left, right)))
    name = w.emit("MatMulInteger", left, right, _zero_point(a), _zero_point(b))
    sums = shaped(product_of(name, left, right, _INT32))
    return _rescaled(w, sums, a, b, _Bias(None, None), stage)


def _suits_qdq(x: Tensor, kernel: Tensor, bias: _Bias, dtype: str) -> bool:
    is_fixed = _has_constant_params(x, kernel) and kernel.content is not None
    return is_fixed and bias.reals is None and dtype != "int32"


def _is_signed(w: OnnxWriter, x: Tensor, kernel: Tensor) -> bool:
    if kernel.content is None or _zero_point(kernel).content is None:
        return False
    # A stem reads pictures, whose codes are large enough to saturate all the time. It is also a
    # small part of the work.
    is_stem = kernel.ndim > 2 and x.shape[-1] <= _STEM_CHANNELS
    return w.stores_signed(signed(kernel), kernel.dtype == np.int8 and not is_stem)


def _reals(w: OnnxWriter, x: Tensor, kernel: Tensor, bias: _Bias) -> list[Tensor | None]:
    """The operands of the QDQ form."""
    offset = bias.codes and dequantized(w, bias.codes)
    return [dequantized(w, x), dequantized(w, kernel, _is_signed(w, x, kernel)), offset]


def _rescaled(
    w: OnnxWriter, sums: Tensor, x: Tensor, kernel: Tensor, bias: _Bias, stage: OnnxStage
) -> Tensor:
    sums = with_bias(w, sums, bias.codes and bias.codes.replace(params=None))
    if stage.dtype == "int32":
        if bias.reals is not None:
            raise Unsupported("its bias is not in units of its int32 sums")
        return sums
    scales = [w("convert", _params(q).scale, dtype="float32") for q in (x, kernel)]
    unit = constant(_unit(x, kernel)) if _has_constant_params(x, kernel) else w("mul", *scales)
    y, out = w("convert", sums, dtype="float32"), stage.out
    if out is not None and stage.is_direct and unit.content is not None:
        # One multiplier, as in jqnn. Two steps would round some ties the other way.
        y = per_feature(w, "mul", y, constant(unit.content / out.scale.content))
        y = with_bias(w, y, bias.reals and w("div", bias.reals, out.scale))
        return quantized(w, y, out, stage.bounds or UNBOUNDED, in_steps=True)
    y = per_feature(w, "mul", y, unit)
    return _apart(w, with_bias(w, y, bias.reals), stage)


def _apart(w: OnnxWriter, y: Tensor, stage: OnnxStage) -> Tensor:
    """The output stage of a layer whose kernel gives real values."""
    if stage.activation is not None and (stage.out is None or stage.bounds is None):
        w.float_reasons["activation"] = "it takes the layer's real result, as in jqnn"
    return stage.of(w, y if stage.out is None else w.fenced(y, "Gemm"))


def _in_float(
    w: OnnxWriter, op: str, reason: str, stage: OnnxStage, *inputs: Tensor | None, **options: Any
) -> Tensor:
    if stage.dtype == "int32":
        raise Unsupported(f"ONNX cannot give its int32 sums, since {reason}")
    w.float_reasons[""] = reason
    reals = [x and unfused(w, dequantized(w, x)) for x in inputs]
    return stage.of(w, w(op, *reals, dtype="float32", precision=None, **options))


def _split_bias(
    w: OnnxWriter, x: Tensor, kernel: Tensor, bias: Tensor | None, stage: OnnxStage
) -> _Bias:
    """The bias joins the sums where it does in `ops.epilogue`."""
    if bias is None:
        return _Bias(None, None)
    if not _has_constant_params(x, kernel, bias) or bias.content is None:
        return _Bias(None, dequantized(w, bias))
    unit, out = _unit(x, kernel), stage.out
    reals, is_on_grid, steps = bias.content.astype(FLOAT), np.False_, bias.content
    if bias.params is not None:
        scale = bias.params.scale.content
        steps = steps.astype(np.int64) - bias.params.zero_point.content
        reals, is_on_grid = steps.astype(FLOAT) * scale, np.isclose(scale, unit, 1e-6, 0)
    rounds: Any = out is not None
    if stage.within_step and out is not None:
        rounds = stage.is_direct and unit <= out.scale.content
    steps = np.where(is_on_grid, steps, np.round(reals / unit))
    joins = (is_on_grid | rounds) & (np.abs(steps) <= _room(kernel))
    grid = QParams(unit, 0, _INT32, axis=0)
    codes = constant(QTensor(np.where(joins, steps, 0).astype(_INT32), grid))
    rest = np.where(joins, FLOAT.type(0), reals)
    return _Bias(codes if joins.any() else None, constant(rest) if rest.any() else None)


def _room(kernel: Tensor) -> Any:
    """What int32 has left for a bias, beside the largest sum that these weights can give."""
    codes, zero = kernel.content, _params(kernel).zero_point.content
    steps = np.full(kernel.shape, 255) if codes is None else np.abs(codes.astype(np.int16) - zero)
    return 2**31 - 1 - 255 * steps.sum(tuple(range(kernel.ndim - 1)), np.int64)


def _unit(x: Tensor, kernel: Tensor) -> np.ndarray:
    """The real value of one unit of the sums."""
    a, b = (np.asarray(_params(q).scale.content, FLOAT) for q in (x, kernel))
    return a * b


def _has_constant_params(*tensors: Tensor) -> bool:
    return all(x.params is None or x.params.is_constant for x in tensors)


def _params(q: Tensor) -> Params:
    assert q.params is not None
    return q.params


def _zero_point(q: Tensor) -> Tensor:
    return _params(q).zero_point


RULES = {"q.conv": staged(_conv), "q.linear": staged(_linear), "q.dot": staged(_dot)}
