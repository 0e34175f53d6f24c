"""The shapes of convolutions and matmuls, which their float and integer forms share."""

from typing import Any

import numpy as np

from jqnn.interop.onnx_out.tensors import channels_first
from jqnn.interop.onnx_out.writer import OnnxWriter, working_type
from jqnn.interop.writing.arithmetic import matrices, product_of, with_bias
from jqnn.interop.writing.indexing import padded
from jqnn.interop.writing.tensors import FLOAT, Tensor, Unsupported, is_static
from jqnn.interop.writing.writer import Rule, float_result
from jqnn.kernels.windows import extent
from jqnn.ops.products.convolution import Geometry


def conv_result(x: Tensor, kernel: Tensor, geometry: Geometry) -> Tensor:
    """A nameless float32 result, held channels first."""
    like = float_result("conv", x, kernel, None, geometry=geometry, dtype=FLOAT, precision=None)
    return like.replace(order=channels_first(x.ndim))


def conv_operands(
    w: OnnxWriter, x: Tensor, kernel: Tensor, geometry: Geometry
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """The input, the kernel and the attributes of a Conv or a ConvInteger."""
    strides, padding, dilation, gaps, groups = geometry
    sides = [pair[side] for side in (0, 1) for pair in padding]
    if max(gaps) > 1 or not is_static(*sides) or min(sides) < 0:
        widths = [(*pair, gap - 1) for pair, gap in zip(padding, gaps, strict=True)]
        x, sides = padded(w, x, [(0, 0, 0), *widths, (0, 0, 0)]), [0] * len(sides)
    rank = x.ndim - 2
    held = w.arranged(kernel.replace(params=None), (rank + 1, rank, *range(rank)))
    attributes = {"strides": strides, "pads": sides, "dilations": dilation, "group": groups}
    x = w.arranged(x, channels_first(x.ndim))
    return (
        x,
        held.replace(params=kernel.params),
        {"kernel_shape": kernel.shape[:rank], **attributes},
    )


def transposed_operands(
    w: OnnxWriter, x: Tensor, kernel: Tensor, geometry: Geometry
) -> tuple[Tensor, Tensor, dict[str, Any]] | None:
    """The same for a ConvTranspose, if one does this. It multiplies none of the zeros."""
    strides, padding, dilation, gaps, groups = geometry
    rank, sides = x.ndim - 2, [side for pair in padding for side in pair]
    if max(gaps) == 1 or max(strides) > 1 or groups > 1 or kernel.content is None:
        return None
    reaches = [span - 1 for span in map(extent, kernel.shape, dilation)]
    if not is_static(*sides):
        return None
    before, after = (
        [n - pair[i] for n, pair in zip(reaches, padding, strict=True)] for i in (0, 1)
    )
    extra = [max(-cropped, 0) for cropped in after]
    if min(before) < 0 or any(more >= gap for more, gap in zip(extra, gaps, strict=True)):
        return None
    flipped = Tensor.of(np.flip(kernel.content, tuple(range(rank))), kernel)
    held = w.arranged(flipped, (rank, rank + 1, *range(rank))).replace(params=kernel.params)
    attributes: dict[str, Any] = {"strides": gaps, "dilations": dilation}
    attributes |= {"pads": before + [max(cropped, 0) for cropped in after], "output_padding": extra}
    return w.arranged(x, channels_first(x.ndim)), held, attributes


def unfused(w: OnnxWriter, x: Tensor) -> Tensor:
    """An operand of a float layer. ONNX Runtime would quantize the other if it saw codes here."""
    return w.fenced(x, "DequantizeLinear")


def _conv(
    w: OnnxWriter, like: Tensor, x: Tensor, kernel: Tensor, bias: Tensor | None, **options: Any
) -> Tensor:
    if working_type(x.dtype) != FLOAT:
        raise Unsupported(f"ONNX Runtime has no convolution of {x.dtype}")
    geometry, kernel = Geometry(*options["geometry"]), w("convert", kernel, dtype=x.dtype.name)
    transposed = transposed_operands(w, x, kernel, geometry)
    x, kernel, attributes = transposed or conv_operands(w, x, kernel, geometry)
    op, is_whole = "ConvTranspose" if transposed else "Conv", like.dtype == FLOAT
    offset = bias and is_whole and w("convert", bias, dtype="float32")
    name = w.emit(op, unfused(w, x), unfused(w, kernel), offset or None, **attributes)
    y = w.packed(name, FLOAT, like.replace(order=x.order))
    return y if is_whole else with_bias(w, y, bias)


def _dot(w: OnnxWriter, like: Tensor, a: Tensor, b: Tensor, *, axes: Any, **_: Any) -> Tensor:
    a, b, shaped = matrices(w, a, b, axes)
    dtype = working_type(like.dtype)
    name = w.emit("MatMul", *(w.unpacked(unfused(w, x), dtype) for x in (a, b)))
    return shaped(w.packed(name, dtype, product_of("", a, b, like.dtype)))


RULES: dict[str, Rule] = {"conv": _conv, "dot": _dot}
