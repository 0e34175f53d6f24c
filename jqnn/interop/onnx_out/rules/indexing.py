"""Rules for the ops that write values to places that other values name."""

import functools
import math
from typing import Any

from jax import lax

from jqnn.interop.onnx_out.rules.elementwise import is_nan
from jqnn.interop.onnx_out.writer import OnnxWriter, working_type
from jqnn.interop.writing.indexing import sliced
from jqnn.interop.writing.tensors import Tensor
from jqnn.interop.writing.writer import Rule

_REDUCTIONS = {
    "scatter": "none",
    "scatter_add": "add",
    "scatter_mul": "mul",
    "scatter_min": "min",
    "scatter_max": "max",
}


def _positions(w: OnnxWriter, x: Tensor) -> Tensor:
    """The number of each element. Reading these as an update would, tells where it goes."""
    flat = w("iota", shape=(math.prod(x.shape),), axis=0, dtype="int32")
    return w("reshape", flat, shape=x.shape)


def _updated(
    w: OnnxWriter, x: Tensor, positions: Tensor, updates: Tensor, reduction: str
) -> Tensor:
    """The position -1 drops its update: it names a spare element after the last."""
    flat, positions, updates = (
        w("reshape", each, shape=(math.prod(each.shape),)) for each in (x, positions, updates)
    )
    roomy, dtype = w("pad", flat, 0, widths=[(0, 1, 0)]), working_type(x.dtype)
    operands = w.unpacked(roomy, dtype), positions, w.unpacked(updates, dtype)
    result = w.packed(w.emit("ScatterElements", *operands, reduction=reduction), dtype, roomy)
    return w("reshape", sliced(w, result, {0: (0, flat.shape[0])}), shape=x.shape)


def _dynamic_update_slice(
    w: OnnxWriter, like: Tensor, x: Tensor, update: Tensor, *starts: Tensor
) -> Tensor:
    positions = w("dynamic_slice", _positions(w, x), *starts, sizes=update.shape)
    return _updated(w, x, positions, update, "none")


def _scatter(
    reduction: str,
    w: OnnxWriter,
    like: Tensor,
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axes: Any,
    mode: str,
) -> Tensor:
    numbers = lax.ScatterDimensionNumbers(*axes)
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = iter(numbers.update_window_dims)
    sizes = [1 if axis in dropped else updates.shape[next(windows)] for axis in range(x.ndim)]
    op, outside = ("gather", {"mode": mode}) if mode == "clip" else ("gather_or_fill", {"fill": -1})
    positions = w(op, _positions(w, x), indices, axes=axes, sizes=sizes, **outside)
    y = _updated(w, x, positions, updates, reduction)
    if not (reduction in ("min", "max") and x.is_float and w.exact):
        return y
    nans = [w("convert", is_nan(w, each), dtype="int32") for each in (x, updates)]
    return w("select", w("gt", _updated(w, nans[0], positions, nans[1], "max"), 0), y, math.nan)


RULES: dict[str, Rule] = {
    **{op: functools.partial(_scatter, reduction) for op, reduction in _REDUCTIONS.items()},
    "dynamic_update_slice": _dynamic_update_slice,
}
