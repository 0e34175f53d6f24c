"""The graph's ops on `QTensor`s. Each calls the op of the same name in `jqnn.ops`."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jqnn import ops
from jqnn.core.convert import as_real, dequantize, quantize
from jqnn.core.qparams import QParams, grid
from jqnn.core.qtensor import QTensor
from jqnn.graph.array_ops import usable
from jqnn.graph.op import Kind, Op
from jqnn.kernels.pool import Pooling
from jqnn.numerics import runtime
from jqnn.ops import arithmetic, epilogue
from jqnn.ops.arguments import output_grid
from jqnn.ops.convolution import Geometry, prepared_conv
from jqnn.ops.functions import Clamp, Function
from jqnn.ops.matmul import prepared_linear
from jqnn.ops.pooling import window_mean

Output = QParams | None


def _function(activation: Any, dtype: str) -> Function | None:
    """An `activation` option: None, the bounds of a clamp, or a subgraph on `dtype`."""
    if isinstance(activation, tuple):
        return Clamp(*activation)
    return activation and (lambda x: activation(x.astype(usable(dtype)))[0])


def _prepare_layer(
    x: QTensor, w: QTensor, bias: Any, out: Output, *, activation: Any, dtype: str, **options: Any
) -> epilogue.Epilogue:
    return epilogue.prepare(
        epilogue.signed_grid(x.qparams, ()),
        epilogue.checked_weights(w),
        epilogue.checked_bias(bias, w.shape[-1]),
        output_grid(out, ()),
        _function(activation, dtype),
        runtime(options["numerics"]),
    )


def _layer(contract: Callable[..., Any]) -> Op:
    def run(
        prepared: epilogue.Epilogue,
        x: QTensor,
        w: QTensor,
        bias: Any,
        out: Output,
        *,
        activation: Any,
        dtype: str,
        numerics: str,
        geometry: Sequence[Any] | None = None,
    ) -> QTensor | Array:
        extra = () if geometry is None else (Geometry(*geometry),)
        y = contract(x, w, *extra, prepared, _function(activation, dtype), out, runtime(numerics))
        # A subgraph gives its result in the type that it had in the model.
        return y if out is not None or callable(activation) else as_real(y, usable(dtype))

    return Op(run, Kind.INTEGER, _prepare_layer)


def _prepare_add(
    a: QTensor, b: QTensor, out: QParams, *, activation: Any, dtype: str, numerics: str
) -> Any:
    left, right = (arithmetic.storage_grid(q.qparams, ()) for q in (a, b))
    function = _function(activation, dtype)
    return arithmetic.prepare_add(left, right, output_grid(out, ()), function, runtime(numerics))


def _add(
    prepared: Any,
    a: QTensor,
    b: QTensor,
    out: QParams,
    *,
    activation: Any,
    dtype: str,
    numerics: str,
) -> Any:
    function = _function(activation, dtype)
    return arithmetic.prepared_add(a, b, prepared, function, out, runtime(numerics))


def _map(q: QTensor, out: QParams, *, activation: Any, dtype: str, numerics: str) -> Any:
    function = _function(activation, dtype) or (lambda x: x)
    return ops.elementwise(q, function, out_qparams=out, numerics=numerics)


def _mean(q: QTensor, out: QParams, *, axes: Sequence[int], numerics: str) -> Any:
    return ops.mean(q, axes, out_qparams=out, numerics=numerics)


def _avg_pool(
    q: QTensor, out: QParams, *, pooling: Sequence[Any], counts_padding: bool, numerics: str
) -> Any:
    return window_mean(q, Pooling(*pooling), counts_padding, out, runtime(numerics))


def _concatenate(*inputs: Any, axis: int, numerics: str) -> Any:
    return ops.concatenate(inputs[:-1], axis, out_qparams=inputs[-1], numerics=numerics)


def _pad_with_zero(q: QTensor, *, widths: Sequence[Any]) -> QTensor:
    zero = grid(q.qparams, q.shape).zero_point.astype(q.dtype)
    return QTensor(lax.pad(q.values, jnp.reshape(zero, ()), widths), q.qparams)


INTEGER_OPS: dict[str, Op] = {
    "quantize": Op(quantize, Kind.INTEGER),
    "dequantize": Op(lambda q, *, dtype: dequantize(q, usable(dtype))),
    "q.conv": _layer(prepared_conv),
    "q.linear": _layer(prepared_linear),
    "q.add": Op(_add, Kind.INTEGER, _prepare_add),
    "q.map": Op(_map, Kind.INTEGER),
    "q.mean": Op(_mean, Kind.INTEGER),
    "q.avg_pool": Op(_avg_pool, Kind.INTEGER),
    "q.concatenate": Op(_concatenate, Kind.INTEGER),
    "q.pad": Op(_pad_with_zero),
}
