"""Rules for the other ops on codes. Most are their float namesake between two conversions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jqnn.interop.onnx_out.codes import as_real, clipped, dequantized, is_plain, movable, quantized
from jqnn.interop.onnx_out.rules import pools
from jqnn.interop.onnx_out.rules.epilogue import FUSED, OnnxStage, staged
from jqnn.interop.onnx_out.writer import OnnxWriter
from jqnn.interop.writing.indexing import filled, padded
from jqnn.interop.writing.tensors import Params, Tensor, is_static
from jqnn.interop.writing.writer import Rule, float_result
from jqnn.kernels.pool import Pooling

# ONNX Runtime would merge a rounding with these: into an integer kernel, or with the one before.
_ABSORBING = (*FUSED, "DequantizeLinear", "Gemm", "MatMul", "Where", "Relu", "Clip")


def _quantize(w: OnnxWriter, x: Tensor, out: Params, **_: Any) -> Tensor:
    return quantized(w, w.fenced(x, *_ABSORBING), out)


def _map(w: OnnxWriter, stage: OnnxStage, q: Tensor, only_clamps: bool = False) -> Tensor:
    reals = dequantized(w, q)
    if stage.bounds is not None:
        # A slope of 1 changes nothing, has an integer kernel, and keeps two roundings apart.
        reals = w("leaky_relu", reals, slope=1.0)
    return stage.noted(w, reals, q)


def _clip(w: OnnxWriter, q: Tensor, out: Params) -> Tensor:
    if q.params is None:
        return quantized(w, q, out)
    return clipped(w, q.replace(params=out), out.low, out.high)


def _combine(op: str, w: OnnxWriter, stage: OnnxStage, a: Tensor, b: Tensor) -> Tensor:
    rank = max(a.ndim, b.ndim)
    ranked = [movable(w, x) for x in (a, b)]
    ranked = [w("reshape", x, shape=(1,) * (rank - x.ndim) + x.shape) for x in ranked]
    y = w(op, *(dequantized(w, x) for x in w.aligned(*ranked)[0]))
    return stage.noted(w, y, a, b)


def _concatenate(w: OnnxWriter, stage: OnnxStage, *parts: Tensor, axis: int) -> Tensor:
    aligned, _order = w.aligned(*(movable(w, x) for x in parts))
    y = w("concatenate", *(dequantized(w, x) for x in aligned), axis=axis)
    return stage.noted(w, y, *parts)


def _fused(
    w: OnnxWriter,
    stage: OnnxStage,
    *tensors: Tensor,
    body: Callable[..., Any],
    dtypes: Sequence[str],
) -> Tensor:
    (y,) = body(
        *(
            as_real(w, dequantized(w, x), dtype) if x.params or x.is_float else x
            for x, dtype in zip(tensors, dtypes, strict=True)
        )
    )
    return stage.noted(w, w.fenced(y, "DequantizeLinear"))


def _between(op: str, w: OnnxWriter, stage: OnnxStage, q: Tensor, **options: Any) -> Tensor:
    return stage.noted(w, w(op, dequantized(w, q), **options), q)


def _gather_or_fill(
    w: OnnxWriter, stage: OnnxStage, q: Tensor, indices: Tensor, *, axes: Any, sizes: Any, fill: Any
) -> Tensor:
    picked = w("gather", movable(w, q), indices, axes=axes, sizes=sizes, mode="clip")
    y = filled(w, dequantized(w, picked), q, indices, axes, sizes, fill)
    return y if stage.out is None else stage.noted(w, y, q)


def _mean(w: OnnxWriter, stage: OnnxStage, q: Tensor, *, axes: Sequence[int], **_: Any) -> Tensor:
    """As a GlobalAveragePool, which has an integer kernel where ReduceMean has none."""
    if not (is_plain(q.params) and is_plain(stage.out)):
        return _between("mean", w, stage, q, axes=axes)
    kept = [axis for axis in range(q.ndim) if axis not in axes]
    x, shape = w("transpose", q, order=(*kept, *sorted(axes))), tuple(q.shape[a] for a in kept)
    if len(kept) != 2 or not axes:
        x = w("reshape", x, shape=(math.prod(shape), 1, math.prod(x.shape[len(kept) :])))
    reals = dequantized(w, w.arranged(x))
    y = reals.replace(shape=x.shape[:2] + (1,) * (x.ndim - 2))
    y = stage.noted(w, y.held_in(w.emit("GlobalAveragePool", reals)), q)
    return w("reshape", y, shape=shape)


def _avg_pool(
    w: OnnxWriter, stage: OnnxStage, q: Tensor, *, pooling: Any, **options: Any
) -> Tensor:
    pooling = Pooling(*pooling)
    like = float_result("sum_pool", q, pooling=pooling)
    if pools.is_global(q, pooling):
        means = _mean(w, stage, q, axes=pooling.axes)
        return w("reshape", movable(w, means), shape=like.shape)
    options.pop("channels_first", None)  # it only says how PyTorch rounds
    return stage.noted(w, pools.average(w, like, movable(w, q), pooling=pooling, **options), q)


def _adaptive_avg_pool(
    w: OnnxWriter, stage: OnnxStage, q: Tensor, *, size: Sequence[int]
) -> Tensor:
    space = q.shape[1:-1]
    if all(m == 1 or (is_static(n) and n % m == 0) for n, m in zip(space, size, strict=True)):
        window = (1, *(n // m for n, m in zip(space, size, strict=True)), 1)
        pooling = Pooling(window, window, ((0, 0),) * q.ndim, (1,) * q.ndim)
        return _avg_pool(w, stage, q, pooling=pooling, counts_padding=True)
    return stage.noted(w, pools.adaptive_average(w, dequantized(w, q), size), q)


def _selecting(op: str, w: OnnxWriter, q: Tensor, *others: Tensor, **options: Any) -> Any:
    """An array op whose first result, unless it holds indices, is picked from the codes."""
    q = movable(w, q)
    results = w(op, q, *others, **options)
    if op in ("argmax", "argmin"):
        return results
    first, *rest = results if isinstance(results, list) else [results]
    return [first.replace(params=q.params), *rest]


def _relu(w: OnnxWriter, q: Tensor) -> Tensor:
    q = movable(w, q)
    if q.params is None or q.params.zero_point.content is None:
        return w("max", q, q.params.zero_point if q.params else 0).replace(params=q.params)
    return clipped(w, q, q.params.zero_point.content, np.iinfo(q.dtype).max)


def _negative(w: OnnxWriter, q: Tensor) -> Tensor:
    q = movable(w, q)
    if q.params is None:
        return w("neg", q)
    zero = q.params.zero_point
    zero = (
        w("bitwise_not", zero) if zero.content is None else Tensor.of(np.array(~zero.content), zero)
    )
    params = Params(q.params.scale, zero, q.params.low, q.params.high)
    return w("bitwise_not", q).replace(params=params)


_SELECTING = ("rank", "top_k", "sort", "argmax", "argmin")

RULES: dict[str, Rule] = {
    **{f"q.{op}": staged(_combine, op) for op in ("add", "sub", "mul")},
    **{f"q.{op}": staged(_between, op) for op in ("reduce_sum", "softmax")},
    **{f"q.{op}": functools.partial(_selecting, op) for op in _SELECTING},
    "qtensor": lambda w, codes, params: codes.replace(params=params),
    "quantize": _quantize,
    "dequantize": lambda w, q, *, dtype: as_real(w, dequantized(w, q), dtype),
    "q.requantize": staged(_map),
    "q.clip": _clip,
    "q.map": staged(_map),
    "q.fused": staged(_fused),
    "q.gather_or_fill": staged(_gather_or_fill),
    "q.mean": staged(_mean),
    "q.avg_pool": staged(_avg_pool),
    "q.adaptive_avg_pool": staged(_adaptive_avg_pool),
    "q.concatenate": staged(_concatenate),
    "q.join": functools.partial(_selecting, "concatenate"),
    "q.pad": lambda w, q, *, widths: padded(w, movable(w, q), widths),
    "q.relu": _relu,
    "q.neg": _negative,
}
