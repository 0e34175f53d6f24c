"""Rules for the ops on codes, other than products and activations."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jqnn.interop.tflite_out.codes import (
    all_codes,
    clipped,
    code_bounds,
    coded,
    dequantized,
    fused_clamp,
    grid,
    is_plain,
    quantized,
)
from jqnn.interop.tflite_out.rules.activations import map_codes
from jqnn.interop.tflite_out.rules.arrays import softmax
from jqnn.interop.tflite_out.rules.epilogue import TFLiteStage, staged
from jqnn.interop.tflite_out.rules.windows import average_pool
from jqnn.interop.tflite_out.writer import TFLiteWriter, integers, is_same_grid
from jqnn.interop.writing.indexing import padded
from jqnn.interop.writing.tensors import Params, Tensor, Unsupported, constant, is_static
from jqnn.interop.writing.writer import Rule, float_result
from jqnn.kernels.pool import Pooling
from jqnn.kernels.windows import extent
from jqnn.lowering.litert import MOST_INT16_TERMS, fixed_grid

_NO_KERNEL = "LiteRT has no integer kernel for these scales and zero points"


def _on_reals(
    op: str, w: TFLiteWriter, stage: TFLiteStage, *inputs: Tensor, **options: Any
) -> Tensor:
    w.float_reasons[""] = _NO_KERNEL
    return stage.of_reals(w, w(op, *(dequantized(w, x) for x in inputs), **options))


def _within_range(w: TFLiteWriter, y: Tensor, out: Params) -> Tensor:
    return clipped(w, y, code_bounds(out))


def _combine(op: str, w: TFLiteWriter, stage: TFLiteStage, a: Tensor, b: Tensor) -> Tensor:
    if (out := stage.out) is None or stage.bounds is None or not is_plain(a.params, b.params, out):
        return _on_reals(op, w, stage, a, b)
    coarsest = max(x.params.scale.content for x in (a, b) if x.params)
    if op != "mul" and coarsest >= out.scale.content * 2.0 ** (19 if a.dtype.itemsize == 1 else 14):
        return _on_reals(op, w, stage, a, b)  # the kernel's last factor has to be below 1
    clamp, passed = fused_clamp(out, stage.bounds)
    options = {"fused_activation_function": clamp} | (
        {} if op == "mul" else {"pot_scale_int16": False}
    )
    y = w.emit(op.upper(), coded(float_result(op, a, b), out), a, b, **options)
    return clipped(w, y, code_bounds(out, stage.bounds), passed)


def _sum_fits(q: Tensor, sizes: Sequence[Any]) -> bool:
    """In LiteRT's int32. An open size counts as the longest that one axis of int16 may be."""
    count = math.prod(size if is_static(size) else MOST_INT16_TERMS for size in sizes)
    return q.dtype.itemsize == 1 or count <= MOST_INT16_TERMS


def _mean(
    w: TFLiteWriter, stage: TFLiteStage, q: Tensor, *, axes: Sequence[int], how: str = "mean"
) -> Tensor:
    out, fits = stage.out, _sum_fits(q, [q.shape[axis] for axis in axes])
    if out is None or q.params is None or not (fits and is_plain(q.params, out)):
        return _on_reals("mean", w, stage, q, axes=axes)
    like = coded(float_result("mean", q, axes=axes), out)
    if how == "mean" or not is_same_grid(q.params, out):
        return _within_range(w, w.emit("MEAN", like, q, integers(*axes), keep_dims=False), out)
    # On one grid a pool rounds otherwise. Its axes become one, between those before and after.
    kept = [axis for axis in range(q.ndim) if axis not in axes]
    if q.ndim != 4 or kept != [0, 3]:
        lead = like.shape[: len(kept) > 1]
        q = w("transpose", q, order=(*kept[: len(lead)], *axes, *kept[len(lead) :]))
        count = int(integers(*q.shape[len(lead) : len(lead) + len(axes)]).prod())
        q = w(
            "reshape",
            q,
            shape=(*(lead or (1,)), count, 1, np.prod(like.shape[len(lead) :], dtype=object)),
        )
    pooling = Pooling((1, *integers(*q.shape[1:3]).tolist(), 1), (1,) * 4, ((0, 0),) * 4, (1,) * 4)
    y = _avg_pool(w, stage, q, pooling=pooling, counts_padding=True)
    return w("reshape", y, shape=like.shape)


def _avg_pool(
    w: TFLiteWriter,
    stage: TFLiteStage,
    q: Tensor,
    *,
    pooling: Any,
    counts_padding: bool,
    overhang: Any = None,
    channels_first: bool = False,
) -> Tensor:
    if counts_padding and any(overhang or ()):
        raise Unsupported("it counts only a part of its padding")
    options = {"pooling": pooling, "counts_padding": counts_padding}
    out, fits = stage.out, _sum_fits(q, Pooling(*pooling).window)
    if out is None or q.params is None or not (fits and is_plain(q.params, out)):
        return _on_reals("avg_pool", w, stage, q, **options)
    like, pooling = coded(float_result("avg_pool", q, **options), out), Pooling(*pooling)
    if not is_same_grid(q.params, out):
        if counts_padding or not np.any(pooling.padding):
            return _mean_of_taps(w, like, q, pooling)
        w.differences[w.place] = "LiteRT's pool rounds to the scale of its input first"
    return quantized(w, average_pool(w, like, q, **options), out)


def _mean_of_taps(w: TFLiteWriter, like: Tensor, q: Tensor, pooling: Pooling) -> Tensor:
    """LiteRT's pool cannot change the grid, but its mean can."""
    q, taps = padded(w, q, [(*pair, 0) for pair in pooling.padding]), []
    for tap in itertools.product(*map(range, pooling.window)):
        each = zip(tap, pooling.dilation, like.shape, pooling.strides, strict=True)
        ranges = [(at * gap, at * gap + extent(n, stride), stride) for at, gap, n, stride in each]
        taps.append(w("reshape", w("slice", q, ranges=ranges), shape=(1, *like.shape)))
    y = w.emit("MEAN", like, w("concatenate", *taps, axis=0), integers(0), keep_dims=False)
    return _within_range(w, y, like.params)  # type: ignore[arg-type]


def _softmax(w: TFLiteWriter, stage: TFLiteStage, q: Tensor, *, axis: int) -> Tensor:
    out = stage.out
    if (
        out
        and q.params
        and is_plain(q.params, out)
        and q.params.scale.content > 2.0**-25  # LiteRT stops at finer steps
        and is_same_grid(out, constant(fixed_grid("softmax", out.dtype)))
    ):
        return _within_range(w, softmax(w, coded(q, out), q, axis=axis), out)
    return _on_reals("softmax", w, stage, q, axis=axis)


def _concatenate(w: TFLiteWriter, stage: TFLiteStage, *parts: Tensor, axis: int) -> Tensor:
    if stage.out is None:
        return _on_reals("concatenate", w, stage, *parts, axis=axis)
    return w("concatenate", *(quantized(w, q, stage.out) for q in parts), axis=axis)


def _fused(
    w: TFLiteWriter, stage: TFLiteStage, *inputs: Tensor, body: Callable[..., Any], dtypes: Any
) -> Tensor:
    w.float_reasons[""] = "LiteRT has no integer kernel for it"
    return stage.of_reals(w, *body(*(dequantized(w, x) for x in inputs)))


def _uniform(q: Tensor) -> Params:
    if q.params is None or not is_plain(q.params):
        raise Unsupported("LiteRT moves only codes that have one scale")
    return q.params


def _negative(w: TFLiteWriter, q: Tensor) -> Tensor:
    """The complement of the codes, under that of their zero point."""
    params, all_ones = _uniform(q), np.array(-1).astype(q.dtype)
    mirrored = grid(params.scale.content, ~params.zero_point.content, q.dtype)
    return w.labelled(w("sub", constant(all_ones), q), mirrored)


def _relu(w: TFLiteWriter, q: Tensor) -> Tensor:
    return clipped(w, q, code_bounds(all_codes(_uniform(q)), (0, np.inf)))


def _ordered(op: str, w: TFLiteWriter, q: Tensor, **options: Any) -> Any:
    params, found = _uniform(q), w(op, q, **options)
    return [w.labelled(found[0], params), found[1]] if isinstance(found, list) else found


def _dequantize(w: TFLiteWriter, q: Tensor, *, dtype: str) -> Tensor:
    w.require_type(dtype)
    return dequantized(w, q)


RULES: dict[str, Rule] = {
    "quantize": lambda w, x, out, **_: quantized(w, x, out),
    "q.requantize": lambda w, q, out, **_: quantized(w, q, out),
    "q.clip": lambda w, q, out: _within_range(w, w.labelled(q, out), out),
    "dequantize": _dequantize,
    "qtensor": lambda w, x, params: w.labelled(x, params),
    "codes": lambda w, q: q,
    **{f"q.{op}": staged(functools.partial(_combine, op)) for op in ("add", "sub", "mul")},
    **{f"q.{op}": functools.partial(_ordered, op) for op in ("rank", "top_k", "argmax", "argmin")},
    **{
        f"q.{op}": staged(functools.partial(_on_reals, op))
        for op in ("reduce_sum", "gather_or_fill")
    },
    "q.map": staged(map_codes),
    "q.fused": staged(_fused),
    "q.mean": staged(_mean),
    "q.avg_pool": staged(_avg_pool),
    "q.softmax": staged(_softmax),
    "q.concatenate": staged(_concatenate),
    "q.join": lambda w, *parts, axis: w("concatenate", *parts, axis=axis),
    "q.pad": lambda w, q, *, widths: padded(w, q.replace(params=_uniform(q)), widths),
    "q.neg": _negative,
    "q.relu": _relu,
}
