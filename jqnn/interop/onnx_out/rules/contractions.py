"""The shapes of convolutions and matmuls, which their float and integer forms share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jqnn.interop.onnx_out.codes import FLOAT, padded
from jqnn.interop.onnx_out.rules.shapes import row_of, stack
from jqnn.interop.onnx_out.tensors import NoOnnxForm, Tensor, channels_first, is_static
from jqnn.interop.onnx_out.writer import Rule, Writer, float_result, working_type
from jqnn.kernels.windows import extent
from jqnn.ops.products.convolution import Geometry


def conv_result(x: Tensor, kernel: Tensor, geometry: Geometry) -> Tensor:
    """A nameless float32 result, held channels first."""
    like = float_result("conv", x, kernel, None, geometry=geometry, dtype=FLOAT, precision=None)
    return like.replace(order=channels_first(x.ndim))


def conv_operands(
    w: Writer, x: Tensor, kernel: Tensor, geometry: Geometry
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
    w: Writer, x: Tensor, kernel: Tensor, geometry: Geometry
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


def matrices(
    w: Writer, a: Tensor, b: Tensor, axes: Any
) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
    """A `dot_general`'s operands as MatMul takes them, and what shapes its result."""
    (summed_a, summed_b), (batch_a, batch_b) = axes

    def stacked(x: Tensor, batch: Sequence[int], *groups: Sequence[int]) -> Tensor:
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        moved = w("transpose", x, order=(*batch, *groups[0], *groups[1]))
        return w.arranged(w("reshape", moved, shape=(*moved.shape[: len(batch)], *sizes)))

    free_a = [axis for axis in range(a.ndim) if axis not in (*summed_a, *batch_a)]
    free_b = [axis for axis in range(b.ndim) if axis not in (*summed_b, *batch_b)]
    shape = (*(a.shape[axis] for axis in (*batch_a, *free_a)), *(b.shape[axis] for axis in free_b))
    left, right = stacked(a, batch_a, free_a, summed_a), stacked(b, batch_b, summed_b, free_b)
    return left, right, lambda y: w("reshape", y, shape=shape)


def product_of(name: str, a: Tensor, b: Tensor, dtype: Any = FLOAT) -> Tensor:
    return Tensor.of(name, jax.ShapeDtypeStruct((*a.shape[:-1], b.shape[-1]), dtype))


def unfused(w: Writer, x: Tensor) -> Tensor:
    """An operand of a float layer. ONNX Runtime would quantize the other if it saw codes here."""
    return w.fenced(x, "DequantizeLinear")


def _conv(
    w: Writer, like: Tensor, x: Tensor, kernel: Tensor, bias: Tensor | None, **options: Any
) -> Tensor:
    if working_type(x.dtype) != FLOAT:
        raise NoOnnxForm(f"ONNX Runtime has no convolution of {x.dtype}")
    geometry, kernel = Geometry(*options["geometry"]), w("convert", kernel, dtype=x.dtype.name)
    transposed = transposed_operands(w, x, kernel, geometry)
    x, kernel, attributes = transposed or conv_operands(w, x, kernel, geometry)
    op, is_whole = "ConvTranspose" if transposed else "Conv", like.dtype == FLOAT
    offset = bias and is_whole and w("convert", bias, dtype="float32")
    name = w.emit(op, unfused(w, x), unfused(w, kernel), offset or None, **attributes)
    y = w.packed(name, FLOAT, like.replace(order=x.order))
    return y if is_whole else with_bias(w, y, bias)


def _linear(
    w: Writer, like: Tensor, x: Tensor, kernel: Tensor, bias: Tensor | None, **options: Any
) -> Tensor:
    axes = (((x.ndim - 1,), (0,)), ((), ()))
    y = w("dot", x, w("convert", kernel, dtype=x.dtype.name), axes=axes, **options)
    return with_bias(w, y, bias)


def _experts(
    w: Writer, like: Tensor, x: Tensor, kernel: Tensor, bias: None, route: Any, **options: Any
) -> Tensor:
    def layer(x: Tensor, expert: int) -> Tensor:
        return w("linear", x, row_of(w, kernel, expert), None, **options)

    return by_expert(w, layer, x, kernel.shape[0], route)


def by_expert(
    w: Writer, layer: Callable[[Tensor, int], Tensor], x: Tensor, count: int, route: Tensor | None
) -> Tensor:
    """With a route, each expert runs on all the rows, and each row keeps one result."""
    if route is None:
        return stack(w, [layer(row_of(w, x, expert), expert) for expert in range(count)])
    shape = (*route.shape, *(1,) * bool(route.ndim))
    route = w("reshape", w("convert", route, dtype="int32"), shape=shape)
    return w("select", route, *(layer(x, expert) for expert in range(count)))


def _dot(w: Writer, like: Tensor, a: Tensor, b: Tensor, *, axes: Any, **_: Any) -> Tensor:
    a, b, shaped = matrices(w, a, b, axes)
    dtype = working_type(like.dtype)
    name = w.emit("MatMul", *(w.unpacked(unfused(w, x), dtype) for x in (a, b)))
    return shaped(w.packed(name, dtype, product_of("", a, b, like.dtype)))


def with_bias(w: Writer, y: Tensor, bias: Tensor | None) -> Tensor:
    return y if bias is None else per_feature(w, "add", y, w("convert", bias, dtype=y.dtype.name))


def per_feature(w: Writer, op: str, y: Tensor, values: Tensor) -> Tensor:
    """An elementwise op with a number, or with one number for each entry of the last axis."""
    shape = (1,) * (y.ndim - 1) + values.shape if values.ndim else ()
    return w(op, y, w("reshape", values, shape=shape))


RULES: dict[str, Rule] = {"conv": _conv, "linear": _linear, "dot": _dot, "experts": _experts}
