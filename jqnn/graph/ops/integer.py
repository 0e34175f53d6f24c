"""The graph's ops that compute on `QTensor`s. Each calls its namesake in `jqnn.ops`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn import ops
from jqnn.core import subbyte
from jqnn.core.convert import as_real, dequantize, quantize, requantize, to_codes, to_reals
from jqnn.core.formats import format_of, storage_dtype
from jqnn.core.qparams import QParams, fitted, grid
from jqnn.core.qtensor import QTensor
from jqnn.graph.ops.arrays import ARRAY_OPS, LAYER, usable
from jqnn.graph.ops.data_movement import move
from jqnn.graph.ops.op import Kind, Op, no_axis, within_example
from jqnn.kernels.pool import Pooling
from jqnn.numerics import runtime
from jqnn.numerics.base import Average, Named
from jqnn.ops import arithmetic, functions, means
from jqnn.ops.arguments import narrow_codes, output_grid
from jqnn.ops.functions import Clamp, Function, OutputStage
from jqnn.ops.pooling import window_mean
from jqnn.ops.products import convolution, general, matmul
from jqnn.ops.products.convolution import Geometry
from jqnn.ops.products.matrix import Matrix
from jqnn.ops.products.precision import at_precision

Output = QParams | None


def activation_of(activation: Any, dtype: str) -> Function | None:
    """The function of an `activation` option."""
    match activation:
        case str(name):
            return functions.resolve(name)
        case ("elu", alpha):
            return functions.elu(alpha)
        case (low, high):
            return Clamp(low, high)
        case float(slope):
            return functions.leaky_relu(slope)
    # None, or a subgraph on `dtype`.
    return activation and Named("subgraph", lambda x: activation(as_real(x, usable(dtype)))[0])


def _stage(
    out: Output,
    *,
    activation: Any,
    dtype: str,
    numerics: str,
    within_step: bool = False,
    wraps: bool = False,
    low_bias: Sequence[int] = (),
) -> OutputStage:
    function, keeps_sums = activation_of(activation, dtype), dtype == "int32"
    # Only `jqnn.integerize` asks for `within_step`. Every other graph is a model's.
    stage = OutputStage(function, out, runtime(numerics), within_step, keeps_sums, not within_step)
    return stage._replace(wraps=wraps, low_bias=tuple(low_bias))


def _typed(y: QTensor | Array, options: dict[str, Any]) -> QTensor | Array:
    """Real values in the type that they had in the model. A subgraph sees to that itself."""
    if isinstance(y, QTensor) or callable(options["activation"]):
        return y
    return as_real(y, usable(options["dtype"]))


def _prepare_layer(
    x: QTensor, w: QTensor, bias: Any, out: Output, *, geometry: Any = None, **options: Any
) -> matmul.Prepared:
    arguments = (grid(x.qparams, ()), w, bias, output_grid(out, ()), _stage(out, **options))
    if geometry is None:
        return matmul.prepare(*arguments)
    return convolution.prepare(*arguments, Geometry(*geometry))


def _conv(
    prepared: Any, x: QTensor, w: QTensor, bias: Any, out: Output, *, geometry: Any, **options: Any
) -> QTensor | Array:
    stage = _stage(out, **options)
    return _typed(convolution.convolve(x, w, bias, Geometry(*geometry), stage, prepared), options)


def _linear(
    prepared: Any, x: QTensor, w: QTensor, bias: Any, out: Output, **options: Any
) -> QTensor | Array:
    return _typed(matmul.project(x, w, bias, _stage(out, **options), prepared), options)


def _dot(a: QTensor, b: QTensor, out: Output, *, axes: Any, **options: Any) -> QTensor | Array:
    return _typed(matmul.contract(a, b, axes, _stage(out, **options)), options)


def _prepare_add(a: QTensor, b: QTensor, out: QParams, **options: Any) -> Any:
    stage = _stage(out, **options)
    target = functions.integer_target(output_grid(out, ()), stage.function, stage.numerics)
    grids = grid(a.qparams, ()), grid(b.qparams, ())
    return target and arithmetic.prepare_add(*grids, target, stage.numerics)


def _combine(op: str, prepared: Any, a: QTensor, b: QTensor, out: QParams, **options: Any) -> Any:
    return arithmetic.combine(op, a, b, _stage(out, **options), prepared)


def _map(
    q: QTensor,
    out: Output,
    *,
    activation: Any,
    dtype: str,
    numerics: str,
    only_clamps: bool = False,
) -> Any:
    function = activation_of(activation, dtype) or Clamp()
    if only_clamps and out is not None:
        return functions.clamp_codes(q, function, out, runtime(numerics))
    return functions.map_codes(q, function, out, runtime(numerics))


def _fused(*inputs: Any, body: Callable[..., Any], dtypes: Sequence[str], numerics: str) -> QTensor:
    """An elementwise function of several tensors: one loop from codes to codes."""
    *tensors, out = inputs
    pairs = zip(tensors, map(usable, dtypes), strict=True)
    (y,) = body(*(to_reals(x, dtype) if isinstance(x, QTensor) else x for x, dtype in pairs))
    return to_codes(y, fitted(out, y.shape), runtime(numerics))


def _clip(q: QTensor, out: QParams) -> QTensor:
    """Requantizing, where the scale and zero point stay. Only the range of codes can differ."""
    target = grid(out, q.shape)
    return QTensor(
        jnp.clip(q.values, target.low.astype(target.dtype), target.high.astype(target.dtype)), out
    )


def _gather_or_fill(
    q: QTensor, indices: Array, out: Output, *, fill: float, numerics: str, **options: Any
) -> QTensor | Array:
    (picked,) = move("gather", q, [indices], {**options, "mode": "clip"})
    is_inside = ARRAY_OPS["gather_or_fill"].run(jnp.ones(q.shape, bool), indices, fill=0, **options)
    reals = jnp.where(is_inside, to_reals(picked), np.float32(fill))
    return functions.finish_reals(reals, None, out, runtime(numerics))


def _mean(q: QTensor, out: Output, *, axes: Sequence[int], numerics: str, how: Any = "mean") -> Any:
    average = Average(how, len(axes))
    return means.mean_over(
        narrow_codes("q", q, 16), tuple(axes), False, average, out, runtime(numerics)
    )


def _sum(q: QTensor, out: Output, *, axes: tuple[int, ...], numerics: str) -> Any:
    return means.sum_over(q, axes, out, runtime(numerics))


def _avg_pool(
    q: QTensor, out: Output, *, pooling: Any, counts_padding: bool, numerics: str, **options: Any
) -> Any:
    return window_mean(q, Pooling(*pooling), counts_padding, out, runtime(numerics), **options)


def _adaptive_avg_pool(q: QTensor, out: Output, *, size: Sequence[int], numerics: str) -> Any:
    return ops.adaptive_avg_pool(q, size, out_qparams=out, numerics=numerics)


def _softmax(q: QTensor, out: QParams, *, axis: int, numerics: str) -> Any:
    return ops.softmax(q, axis, out_qparams=out, numerics=numerics)


def _concatenate(*inputs: Any, axis: int, numerics: str) -> Any:
    return ops.concatenate(inputs[:-1], axis, out_qparams=inputs[-1], numerics=numerics)


def _products(
    x: Array,
    *w: Any,
    precision: str | None = None,
    reverse: bool = False,
    half: str | None = None,
    **layout: Any,
) -> Array:
    with at_precision(precision):
        return general.products(x, Matrix(*w, **layout), reverse, half)


def _qparams(
    *leaves: Array, dtype: str, axis: Any, block_size: Any, narrow: bool, rank: int
) -> Any:
    return QParams.tree_unflatten((storage_dtype(dtype), axis, block_size, narrow, rank), leaves)


INTEGER_OPS: dict[str, Op] = {
    "qparams": Op(_qparams),
    "qtensor": Op(QTensor, Kind.INTEGER, along=no_axis),
    "codes": Op(lambda q: q.values, along=no_axis),
    "pack": Op(lambda codes, *, dtype: subbyte.packed(codes, format_of(dtype))),
    "unpack": Op(lambda data, *, dtype, spare: subbyte.unpacked(data, format_of(dtype), spare)),
    "products": Op(_products),
    "quantize": Op(quantize, Kind.INTEGER, along=no_axis),
    "dequantize": Op(lambda q, *, dtype: dequantize(q, usable(dtype)), along=no_axis),
    "q.requantize": Op(requantize, Kind.INTEGER, along=no_axis),
    "q.clip": Op(_clip, Kind.INTEGER, along=no_axis),
    "q.conv": Op(_conv, Kind.INTEGER, _prepare_layer, (*LAYER, "output")),
    "q.linear": Op(_linear, Kind.INTEGER, _prepare_layer, (*LAYER, "output")),
    "q.dot": Op(_dot, Kind.INTEGER),
    "q.add": Op(functools.partial(_combine, "add"), Kind.INTEGER, _prepare_add),
    "q.sub": Op(functools.partial(_combine, "sub", None), Kind.INTEGER),
    "q.mul": Op(functools.partial(_combine, "mul", None), Kind.INTEGER),
    "q.map": Op(_map, Kind.INTEGER),
    "q.fused": Op(_fused, Kind.INTEGER),
    "q.gather_or_fill": Op(_gather_or_fill, Kind.INTEGER),
    "q.mean": Op(_mean, Kind.INTEGER),
    "q.reduce_sum": Op(_sum, Kind.INTEGER),
    "q.avg_pool": Op(_avg_pool, Kind.INTEGER),
    "q.adaptive_avg_pool": Op(_adaptive_avg_pool, Kind.INTEGER, along=within_example),
    "q.softmax": Op(_softmax, Kind.INTEGER),
    "q.concatenate": Op(_concatenate, Kind.INTEGER),
}
