"""Rules for the layers that take and give floats.

ONNX has no operator that rounds each token with its own range, so that is written out. Codes of 8
bits then meet in MatMulInteger or ConvInteger. Any other layer multiplies real values.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jqnn.core.choose import qparams_for_range
from jqnn.core.convert import to_codes
from jqnn.core.formats import FLOAT8, Format, code_range, format_of, label
from jqnn.core.qtensor import QTensor
from jqnn.interop.onnx_out.codes import as_real
from jqnn.interop.onnx_out.rounding import ROUND_AS_ONNX
from jqnn.interop.onnx_out.rows import WeightRows
from jqnn.interop.onnx_out.rules import contractions, reductions
from jqnn.interop.onnx_out.rules.contractions import unfused
from jqnn.interop.onnx_out.tensors import INT8_OFFSET
from jqnn.interop.onnx_out.writer import OnnxWriter
from jqnn.interop.writing.arithmetic import by_expert, per_feature, product_of, with_bias
from jqnn.interop.writing.tensors import FLOAT, Params, Tensor, Unsupported, constant
from jqnn.interop.writing.writer import Rule
from jqnn.numerics import runtime
from jqnn.ops.products.convolution import Geometry
from jqnn.ops.products.float_io import InputFormat

_INT32 = np.dtype(np.int32)
_MOST_TERMS = 2**31 // 255**2
_WEIGHT_ONLY = "float in jqnn too: only its weights are quantized"
_ROUNDS_INPUT = "; with exact=False a session rounds its input to int8"


class _Rounded(NamedTuple):
    """A layer's input, as float32 tensors: `real = (codes - zero_point) * scale`."""

    codes: Tensor
    zero_point: Tensor
    scale: Tensor
    format: Format

    def reals(self, w: OnnxWriter) -> Tensor:
        return w("mul", w("sub", self.codes, self.zero_point), self.scale)

    def bytes(self, w: OnnxWriter) -> tuple[Tensor, Tensor]:
        """The codes in uint8, and their zero point in int32."""
        offset = INT8_OFFSET * (self.format.codes == np.int8)
        codes = w("convert", w("add", self.codes, offset), dtype="uint8")
        if self.zero_point.content is not None:
            return codes, constant(np.int32(self.zero_point.content + offset))
        return codes, w("convert", w("add", self.zero_point, offset), dtype="int32")


def _layer(
    w: OnnxWriter,
    x: Tensor,
    rows: WeightRows,
    bias: Tensor | None,
    shift: Tensor | None,
    gain: Tensor | None,
    span: Tensor | None,
    rotation: Tensor | None = None,
    *,
    codes: Sequence[Any] | None,
    dtype: str,
    window: tuple[int, ...] = (),
    geometry: Any = None,
    precision: str | None = None,  # ONNX Runtime's CPU kernels have only the highest
) -> Tensor:
    x = _rescaled(w, w("convert", x, dtype="float32"), shift, gain)
    if rotation is not None:
        size = rotation.shape[0]
        blocks = w("reshape", x, shape=(*x.shape[:-1], x.shape[-1] // size, size))
        last = ((x.ndim,), (0,)), ((), ())
        turned = w("dot", blocks, rotation, axes=last, dtype="float32", precision=None)
        x = w("reshape", turned, shape=x.shape)
    geometry = geometry and Geometry(*geometry)
    axes = tuple(range(1 if geometry else x.ndim - 1, x.ndim))
    given = None if codes is None else _rounded(w, x, span, InputFormat(*codes), axes)
    reason = _WEIGHT_ONLY if given is None else _why_float(given.format, rows, geometry)
    if reason or given is None:
        w.float_reasons[""] = reason
        y = _on_reals(w, x if given is None else given.reals(w), rows, window, geometry)
    else:
        sums = _conv_sums(w, given, rows, window, geometry) if geometry else _sums(w, given, rows)
        y = w("mul", w("convert", sums, dtype="float32"), given.scale)
        y = per_feature(w, "mul", y, constant(rows.scale.astype(FLOAT).reshape(-1)))
    return as_real(w, with_bias(w, y, bias), dtype)


def _experts(
    w: OnnxWriter, x: Tensor, rows: QTensor, bias: Any, *rest: Any, **options: Any
) -> Tensor:
    def layer(x: Tensor, expert: int) -> Tensor:
        own = bias and constant(bias.content[expert])
        return _layer(w, x, WeightRows(rows[expert], False), own, *rest[:-1], **options)

    return by_expert(w, layer, x, len(rows), rest[-1])


def _dot(
    w: OnnxWriter, *inputs: Any, codes: Any, axes: Any, dtype: str, precision: str | None = None
) -> Tensor:
    def rounded(x: Tensor, span: Tensor | None, summed: tuple[int, ...]) -> _Rounded:
        floats = w("convert", x, dtype="float32")
        if x.is_float:
            return _rounded(w, floats, span, InputFormat(*codes), summed)
        return _Rounded(
            floats, constant(np.float32(0)), constant(np.float32(1)), format_of(x.dtype)
        )

    def product(*pair: Tensor) -> Tensor:
        return w("dot", *pair, axes=axes, dtype=pair[0].dtype.name, precision=None)

    a, b = map(rounded, inputs[:2], inputs[2:], axes[0])
    if not all(each.format.is_integer and each.format.bits == 8 for each in (a, b)):
        w.float_reasons[""] = f"ONNX has no integer product of {codes[0]} codes"
        return as_real(w, product(a.reals(w), b.reals(w)), dtype)
    # MatMulInteger takes no zero point for each row of a batch, so the steps meet in int32.
    steps = (w("convert", w("sub", q.codes, q.zero_point), dtype="int32") for q in (a, b))
    y = w("convert", product(*steps), dtype="float32")
    for side, q in enumerate((a, b)):
        # A product with a 1 of the other's rank puts the scales where that side's axes go.
        if q.scale.ndim:
            batch = dict(
                zip(axes[1][1 - side], (q.scale.shape[i] for i in axes[1][side]), strict=True)
            )
            shape = tuple(batch.get(axis, 1) for axis in range(inputs[1 - side].ndim))
            pair = [q.scale, w("broadcast", constant(np.float32(1)), shape=shape)]
            q = q._replace(scale=product(*pair[:: -1 if side else 1]))
        y = w("mul", y, q.scale)
    return as_real(w, y, dtype)


def _embed(
    w: OnnxWriter,
    indices: Tensor | None,
    table: WeightRows,
    gain: Tensor | None,
    *,
    row: Any,
    fill: Any,
    dtype: str,
) -> Tensor:
    if indices is None:
        return w("reshape", as_real(w, _rescaled(w, table.reals(w), None, gain), dtype), shape=row)
    shape = indices.shape[:-1]
    first = w("slice", indices, ranges=(*((0, size, 1) for size in shape), (0, 1, 1)))
    ids = w("convert", w("reshape", first, shape=shape), dtype="int32")
    kept = w("min", w("max", ids, 0), table.q.shape[0] - 1)
    y = _rescaled(w, table.reals(w, kept), None, gain)
    if fill is not None:
        is_inside = w("reshape", w("eq", ids, kept), shape=(*shape, 1))
        y = w("select", is_inside, fill, y)
    return w("reshape", as_real(w, y, dtype), shape=(*shape, *row))


def _rescaled(w: OnnxWriter, x: Tensor, shift: Tensor | None, gain: Tensor | None) -> Tensor:
    x = x if shift is None else per_feature(w, "sub", x, shift)
    return x if gain is None else per_feature(w, "div", x, gain)


def _rounded(
    w: OnnxWriter, x: Tensor, span: Tensor | None, given: InputFormat, axes: tuple[int, ...]
) -> _Rounded:
    format = format_of(given.dtype)
    is_float8 = format.name in FLOAT8
    if not (is_float8 or (format.is_integer and format.bits <= 16)):
        raise Unsupported(f"ONNX cannot round its input to {label(format.dtype)}")
    if span is None:
        scale, zero_point = _cover(w, x, given, axes)
    else:
        low, high = span.content
        known = qparams_for_range(
            low, high, format.dtype, symmetric=given.symmetric, bits=given.bits
        )
        scale, zero_point = (
            constant(np.asarray(a, FLOAT)) for a in (known.scale, known.zero_point)
        )
        if w.exact and given.numerics not in ROUND_AS_ONNX and format.is_integer:
            codes = w.traced(lambda x: to_codes(x, known, runtime(given.numerics)).values, x)
            return _Rounded(w("convert", codes, dtype="float32"), zero_point, scale, format)
    steps = w("div", x, scale)
    if is_float8:
        grid = np.float32(1), np.zeros((), format.codes)
        levels = w.emit("DequantizeLinear", w.emit("QuantizeLinear", steps, *grid), *grid)
        return _Rounded(steps.held_in(levels), zero_point, scale, format)
    codes = w("add", w("round", steps, to_even=True), zero_point)
    return _Rounded(w("clamp", codes, bounds=_bounds(given)), zero_point, scale, format)


def _bounds(given: InputFormat) -> tuple[int, int]:
    format = format_of(given.dtype)
    return code_range(format.dtype, given.bits or format.bits, given.symmetric)


def _cover(
    w: OnnxWriter, x: Tensor, given: InputFormat, axes: tuple[int, ...]
) -> tuple[Tensor, Tensor]:
    """The scale and zero point of `per_token`, step for step."""
    format, shape = format_of(given.dtype), [1 if a in axes else n for a, n in enumerate(x.shape)]

    def reduced(op: str, x: Tensor) -> Tensor:
        return w("reshape", reductions.reduced(op, w, x, axes), shape=tuple(shape))

    first, last = _bounds(given) if format.is_integer else (-format.largest, format.largest)
    is_centred = given.symmetric or not format.is_integer
    if is_centred:
        reach = reduced("ReduceMax", w("abs", x))
    else:
        low, high = w("min", reduced("ReduceMin", x), 0), w("max", reduced("ReduceMax", x), 0)
        reach = w("sub", w("mul", high, 0.5), w("mul", low, 0.5))
    scale = w("div", reach, (last - first) / 2)
    is_zero = w("lt", scale, np.finfo(FLOAT).tiny)
    scale = w("add", scale, w("convert", is_zero, dtype="float32"))
    if is_centred:
        zero_point = constant(np.float32((first + last) // 2))
    else:
        zero_point = w("round", w("sub", first, w("div", low, scale)), to_even=True)
        zero_point = w("clamp", zero_point, bounds=(first, last))
    # This is 0 unless a value is not finite. A maximum may pass over NaN.
    return w("add", scale, reduced("ReduceSum", w("sub", x, x))), zero_point


def _why_float(format: Format, rows: WeightRows, geometry: Geometry | None) -> str:
    """Why ONNX's integer operators do not apply, or nothing if they do."""
    for each in (format, rows.format):
        if not (each.is_integer and each.bits <= 8) or (each is rows.format and each.bits < 8):
            return f"ONNX has no integer product of {label(each.dtype)} codes"
    if rows.block:
        return "ONNX has no integer product of weights in blocks"
    if geometry and np.ptp(rows.zero_point):
        return "the zero points of its weights differ between channels"
    return "its sums could overflow int32" if rows.q.shape[1] > _MOST_TERMS else ""


def _on_reals(
    w: OnnxWriter, x: Tensor, rows: WeightRows, window: tuple[int, ...], geometry: Geometry | None
) -> Tensor:
    columns = rows.columns(w)
    if geometry:
        kernel = w("reshape", columns, shape=_kernel_shape(x, rows, window, geometry))
        return w("conv", x, kernel, None, geometry=geometry, dtype="float32", precision=None)
    left, right, shaped = contractions.matrices(w, x, columns, (((x.ndim - 1,), (0,)), ((), ())))
    y = product_of(w.emit("MatMul", unfused(w, left), right), left, right)
    if rows.suits_nbits and not w.exact:
        w.float_reasons[""] += _ROUNDS_INPUT
        y = w.fenced(y, "MatMul")  # joined to the next step, it would decode its weights each run
    return shaped(y)


def _sums(w: OnnxWriter, x: _Rounded, rows: WeightRows) -> Tensor:
    """MatMulInteger takes one zero point for its input, so each token's is taken off afterwards."""
    is_signed = w.stores_signed(rows.bytes(is_signed=True)[0], rows.format.codes == np.int8)
    weights, zeros = rows.bytes(is_signed and not rows.is_table)
    codes, zero_point = x.bytes(w)
    like = Tensor("", weights.T.shape, weights.dtype, (0, 1))
    left, _, shaped = contractions.matrices(w, codes, like, (((codes.ndim - 1,), (0,)), ((), ())))
    columns = w.emit("Transpose", weights, perm=(1, 0)) if rows.is_table else weights.T
    is_fixed = zero_point.content is not None
    own = np.uint8(zero_point.content if is_fixed else 0)
    name = w.emit("MatMulInteger", left, columns, own, zeros if np.ptp(zeros) else zeros[0])
    sums = shaped(product_of(name, left, like, _INT32))
    if is_fixed:
        return sums
    totals = weights.sum(1, dtype=_INT32) - zeros.astype(_INT32) * weights.shape[1]
    return w("sub", sums, per_feature(w, "mul", zero_point, constant(totals)))


def _conv_sums(
    w: OnnxWriter, x: _Rounded, rows: WeightRows, window: tuple[int, ...], geometry: Geometry
) -> Tensor:
    weights, zeros = rows.bytes(is_signed=False)
    codes, zero_point = x.bytes(w)
    kernel = constant(weights.T.reshape(_kernel_shape(codes, rows, window, geometry)))

    def convolved(codes: Tensor, zero: np.uint8) -> Tensor:
        like = contractions.conv_result(codes, kernel, geometry)
        params = Params(constant(np.float32(1)), constant(zero), np.array(0), np.array(255))
        *operands, attributes = contractions.conv_operands(
            w, codes.replace(params=params), kernel, geometry
        )
        name = w.emit("ConvInteger", *operands, zero, zeros[0], **attributes)
        return like.replace(source=name, dtype=_INT32)

    if zero_point.content is not None:
        return convolved(codes, np.uint8(zero_point.content))
    # Padding has no zero point to take off, so the weights' totals depend on the position.
    ones = w("broadcast", constant(np.uint8(1)), shape=(1, *codes.shape[1:]))
    totals = convolved(ones, np.uint8(0))
    return w("sub", convolved(codes, np.uint8(0)), w("mul", totals, zero_point))


def _kernel_shape(
    x: Tensor, rows: WeightRows, window: tuple[int, ...], geometry: Geometry
) -> tuple[int, ...]:
    return (*window, x.shape[-1] // geometry.groups, rows.q.shape[0])


RULES: dict[str, Rule] = {
    **{f"mixed.{form}{op}": _layer for form in ("", "rotated.") for op in ("linear", "conv")},
    **dict.fromkeys(("mixed.experts", "mixed.rotated.experts"), _experts),
    "mixed.embed": _embed,
    "mixed.dot": _dot,
}
