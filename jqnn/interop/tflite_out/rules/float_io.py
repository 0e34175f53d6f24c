"""Rules for the layers that take and give floats, and for embeddings."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from jqnn.core.choose import qparams_for_range
from jqnn.core.qtensor import QTensor
from jqnn.interop.tflite_out.codes import dequantized, quantized
from jqnn.interop.tflite_out.rules.layers import float_sums, product, real_dot
from jqnn.interop.tflite_out.writer import TFLiteWriter
from jqnn.interop.writing.arithmetic import per_feature, with_bias
from jqnn.interop.writing.indexing import filled, sliced
from jqnn.interop.writing.tensors import FLOAT, Tensor, Unsupported, constant
from jqnn.interop.writing.writer import Rule
from jqnn.ops.products.float_io import InputFormat


def _rounded(w: TFLiteWriter, x: Tensor, span: Tensor | None, format: Any) -> Tensor:
    """A layer's own rounding of its input."""
    if format is None:
        return x
    if span is None:
        raise Unsupported("it finds its input's range as it runs: use the recipe 'litert'")
    dtype, symmetric, bits, _ = InputFormat(*format)
    if dtype not in ("int2", "int4", "int8", "int16", "uint2", "uint4", "uint8"):
        raise Unsupported(f"LiteRT cannot round to {dtype}")
    low, high = span.content
    params = constant(qparams_for_range(low, high, dtype, symmetric=symmetric, bits=bits))
    if params.dtype != np.int16 or symmetric:
        return quantized(w, x, params)
    zero = params.zero_point.content  # which LiteRT's int16 lacks, so these stay real values
    steps = w("round", w("div", x, params.scale), to_even=False)
    bounds = float(params.low) - float(zero), float(params.high) - float(zero)
    return w("mul", w("clamp", steps, bounds=bounds), params.scale)


def _rows(rows: QTensor) -> Tensor:
    if not rows.qparams.format.is_integer:
        raise Unsupported(f"LiteRT has no weights of the type {rows.qparams.format.name}")
    found = constant(rows)
    if found.params.is_uniform or found.params.block_size:
        return found
    return found.replace(params=dataclasses.replace(found.params, axis=0))


def _block(rows: Tensor) -> int:
    """How many neighbours in a row share a scale."""
    return int(min(rows.shape[1], (rows.params and rows.params.block_size) or math.inf))


def _decoded(w: TFLiteWriter, rows: Tensor) -> Tensor:
    """A weight in blocks as real values. Each block is a row of the constant."""
    assert rows.params is not None
    (count, depth), size = rows.shape, _block(rows)
    whole = np.pad(rows.content, ((0, 0), (0, -depth % size)))
    layout = count, whole.shape[1] // size
    leaves = (
        np.broadcast_to(x.content, layout) for x in (rows.params.scale, rows.params.zero_point)
    )
    scale, zero_point = (constant(x.ravel()) for x in leaves)
    params = dataclasses.replace(
        rows.params, scale=scale, zero_point=zero_point, axis=0, block_size=None
    )
    reals = dequantized(w, constant(whole.reshape(-1, size)).replace(params=params))
    return sliced(w, w("reshape", reals, shape=whole.shape), {1: (0, depth)})


def _taking_floats(
    w: TFLiteWriter,
    x: Tensor,
    rows: QTensor,
    bias: Any,
    shift: Any,
    gain: Any,
    span: Any,
    *,
    codes: Any,
    geometry: Any = None,
    window: tuple[int, ...] = (),
    **_: Any,
) -> Tensor:
    w.float_reasons[""] = "it takes and returns floats"
    x = x if shift is None else per_feature(w, "sub", x, shift)
    x = _rounded(w, x if gain is None else per_feature(w, "div", x, gain), span, codes)
    kernel, shape = _rows(rows), (rows.shape[0], *window, rows.shape[1] // math.prod(window))
    assert kernel.params is not None
    kernel = w("reshape", _decoded(w, kernel) if kernel.params.block_size else kernel, shape=shape)
    if x.params is None or kernel.params is None:
        return product(w, dequantized(w, x), kernel, bias, geometry)
    unit = constant(x.params.scale.content * kernel.params.scale.content.astype(FLOAT))
    return with_bias(w, per_feature(w, "mul", float_sums(w, x, kernel, geometry), unit), bias)


def _dot_taking_floats(w: TFLiteWriter, *inputs: Any, codes: Any, axes: Any, **_: Any) -> Tensor:
    w.float_reasons[""] = "it takes and returns floats"
    a, b = map(functools.partial(_rounded, w, format=codes), inputs[:2], inputs[2:])
    return real_dot(w, a, b, axes)


def _embed(
    w: TFLiteWriter, indices: Any, rows: QTensor, gain: Any, *, row: Any, fill: Any, dtype: str
) -> Tensor:
    """Only the rows that are looked up are decoded."""
    table = _rows(rows)
    assert table.params is not None
    (count, depth), size = table.shape, _block(table)
    blocks = np.pad(table.content, ((0, 0), (0, -depth % size))).reshape(count, -1, size)
    ids = w("iota", shape=(count, 1), axis=0, dtype="int32") if indices is None else indices
    axes = (ids.ndim - 1, ids.ndim), (0,), (0,), (), ()

    def picked(content: np.ndarray) -> Tensor:
        if content.size > 1:
            content = content if content.ndim == 3 else content.reshape(count, -1, 1)
            sizes = (1, *content.shape[1:])
            found = w("gather", constant(content), ids, axes=axes, sizes=sizes, mode="clip")
        else:
            found = constant(content.reshape(()))
        return w("convert", found, dtype="float32")

    y, zero = picked(blocks), table.params.zero_point.content
    y = w("mul", w("sub", y, picked(zero)) if zero.any() else y, picked(table.params.scale.content))
    if fill is not None and indices is not None:
        y = filled(w, y, constant(blocks), ids, axes, (1, *blocks.shape[1:]), fill)
    y = w("reshape", y, shape=(*ids.shape[:-1], blocks[0].size))
    y = sliced(w, y, {y.ndim - 1: (0, depth)})
    y = y if gain is None else per_feature(w, "div", y, gain)
    return w("reshape", y, shape=row if indices is None else (*ids.shape[:-1], *row))


RULES: dict[str, Rule] = {
    "mixed.conv": _taking_floats,
    "mixed.linear": _taking_floats,
    "mixed.dot": _dot_taking_floats,
    "mixed.embed": _embed,
}
