"""ONNX's operators along axes: reductions, orderings and normalizations."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn import ops
from jqnn.core import checks
from jqnn.interop.arrays import cumsum, group_normalized, normalized, same_rank
from jqnn.interop.onnx_in.operators.shapes import flatten
from jqnn.interop.onnx_in.values import (
    Value,
    along,
    is_known,
    known,
    listed,
    single,
    traced,
    usable,
)
from jqnn.interop.operators import Operator


def _reduction(reduce: Callable[..., Array]) -> Operator:
    def run(
        x: Value,
        given: Value = None,
        *,
        axes: Any = None,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Value:
        axes = [] if given is None and axes is None else listed("axes", axes or given)
        over = checks.axis_indices("axes", axes if axes or noop_with_empty_axes else None, x.ndim)
        if is_known(x) and x.dtype in (object, np.int64) and reduce in _ON_SIZES:
            return known(_ON_SIZES[reduce](x, over, keepdims=bool(keepdims)))
        x = traced(x)
        return reduce(x, axis=over, keepdims=bool(keepdims)).astype(x.dtype)

    return Operator(run)


_ON_SIZES: dict[Any, Callable[..., Any]] = {jnp.sum: np.sum, jnp.prod: np.prod}


def _sum_of_squares(x: Array, **options: Any) -> Array:
    return jnp.sum(x * x, **options)


def _real(x: Array) -> Array:
    return x if checks.is_float(x) else x.astype(jnp.float32)


def _extreme(reduce: Callable[..., Array], sign: int) -> Operator:
    def run(x: Array, *, axis: tuple[int, ...], keepdims: bool) -> Array:
        empty = sign > 0 if x.dtype == bool else sign * np.inf if checks.is_float(x) else None
        return reduce(x, axis, keepdims=keepdims, initial=empty if 0 in x.shape else None)

    return _reduction(run)


def _index_of(find: Callable[..., Array]) -> Operator:
    def run(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        x = traced(x)
        index = find(jnp.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
        return (x.shape[axis] - 1 - index if select_last_index else index).astype(usable(np.int64))

    return Operator(run)


def _top_k(
    x: Value, given: Value = None, *, k: Any = None, axis: int = -1, largest: int = 1
) -> tuple[Array, ...]:
    k = single("k", given if k is None else k)
    best = ops.top_k(traced(x), k, axis=axis, largest=bool(largest), index_dtype=usable(np.int64))
    return tuple(lax.slice_in_dim(y, 0, 0, axis=axis) for y in best) if k == 0 else best


def _cumsum(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Array:
    return cumsum(traced(x), single("axis", axis), exclusive=exclusive, reverse=reverse)


def _over_axis(function: Callable[[Array, int], Array]) -> Operator:
    def run(x: Value, *, opset: int, axis: int | None = None) -> Array:
        x = traced(x)
        if opset >= 13 or axis in (-1, x.ndim - 1):
            return function(x, -1 if axis is None else axis)
        rows = flatten(x, axis=1 if axis is None else axis)
        return function(rows, 1).reshape(x.shape)

    return Operator(run)


def _affine(x: Array, scale: Value, bias: Value = None) -> Array:
    scale = traced(scale)
    y = jnp.multiply(*same_rank(x.astype(scale.dtype), scale))
    return y if bias is None else jnp.add(*same_rank(y, traced(bias)))


def layer_norm(
    x: Value, scale: Value, bias: Value = None, *, axis: int = -1, epsilon: float = 1e-5
) -> list[Array]:
    y, *statistics = normalized(traced(x), tuple(range(x.ndim))[axis:], epsilon)
    return [_affine(y, scale, bias), *statistics]


def rms_norm(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5) -> list[Array]:
    y, _, inverse = normalized(traced(x), tuple(range(x.ndim))[axis:], epsilon, centres=False)
    return [_affine(y, scale), inverse]


def _group_norm(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5
) -> Array:
    y = group_normalized(traced(x), num_groups, epsilon)
    # Before opset 21, there is one scale and bias for each group.
    scale, bias = (jnp.repeat(traced(v), x.shape[1] // v.shape[0]) for v in (scale, bias))
    return _affine(y, along(scale, 1, x.ndim), along(bias, 1, x.ndim))


def _instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Array:
    y = normalized(traced(x), tuple(range(2, x.ndim)), epsilon)[0]
    return _affine(y, along(scale, 1, x.ndim), along(bias, 1, x.ndim))


def _batch_norm(x: Value, *parameters: Value, epsilon: float = 1e-5) -> Array:
    x = traced(x)
    scale, bias, mean, variance = (along(v, 1, x.ndim).astype(x.dtype) for v in parameters)
    gain = 1 / jnp.sqrt(variance + epsilon) * scale  # in the runtime's order
    return x * gain + (bias - mean * gain)


def _lp_norm(x: Value, *, axis: int = -1, p: int = 2) -> Array:
    x = traced(x)
    norm = jnp.linalg.vector_norm(x, axis=axis, keepdims=True, ord=p)
    return x / jnp.where(norm == 0, 1, norm)


def _lrn(x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Any:
    x, ones = traced(x), (1,) * (x.ndim - 2)
    padding = ((0, 0), ((size - 1) // 2, size // 2), *((0, 0),) * len(ones))
    zero = np.zeros((), x.dtype)
    power = lax.reduce_window(x * x, zero, lax.add, (1, size, *ones), (1, 1, *ones), padding)
    return x / (bias + alpha / size * power) ** beta


OPERATORS = {
    "ReduceSum": _reduction(jnp.sum),
    "ReduceProd": _reduction(jnp.prod),
    "ReduceMean": _reduction(lambda x, **options: jnp.mean(_real(x), **options)),
    "ReduceMax": _extreme(jnp.max, -1),
    "ReduceMin": _extreme(jnp.min, 1),
    "ReduceSumSquare": _reduction(_sum_of_squares),
    "ReduceL1": _reduction(lambda x, **options: jnp.sum(abs(x), **options)),
    "ReduceL2": _reduction(lambda x, **options: jnp.sqrt(_real(_sum_of_squares(x, **options)))),
    "ReduceLogSum": _reduction(lambda x, **options: jnp.log(_real(jnp.sum(x, **options)))),
    "ReduceLogSumExp": _reduction(lambda x, **options: jax.nn.logsumexp(_real(x), **options)),
    "ArgMax": _index_of(jnp.argmax),
    "ArgMin": _index_of(jnp.argmin),
    "TopK": Operator(_top_k, ignored=("sorted",)),
    "CumSum": Operator(_cumsum),
    "Softmax": _over_axis(jax.nn.softmax),
    "LogSoftmax": _over_axis(jax.nn.log_softmax),
    "LayerNormalization": Operator(layer_norm, ignored=("stash_type",)),
    "RMSNormalization": Operator(rms_norm, ignored=("stash_type",)),
    "SimplifiedLayerNormalization": Operator(rms_norm, ignored=("stash_type",)),
    "GroupNormalization": Operator(_group_norm, ignored=("stash_type",)),
    "InstanceNormalization": Operator(_instance_norm),
    "BatchNormalization": Operator(
        _batch_norm,
        allowed={"training_mode": (0,), "spatial": (1,), "outputs": (1,)},
        ignored=("momentum",),
    ),
    "LpNormalization": Operator(_lp_norm, allowed={"p": (1, 2)}),
    "LRN": Operator(_lrn),
}
