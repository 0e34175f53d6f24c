"""Matrix products."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.kernels.matmul import matmul
from jqnn.numerics import runtime
from jqnn.numerics.base import Numerics
from jqnn.ops import epilogue
from jqnn.ops.arguments import narrow_codes, output_grid, require_uniform
from jqnn.ops.functions import Activation, Function, resolve


def linear(
    x: QTensor,
    w: QTensor,
    bias: Any = None,
    *,
    out_qparams: QParams | None = None,
    activation: Activation = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """`activation(x @ w + bias)`, with exact int32 sums.

    Args:
        x: 8-bit codes of shape `(..., in)`, quantized per tensor or per row.
        w: 8-bit codes of shape `(in, out)`, quantized per tensor or per column.
        bias: Floats or an int32 `QTensor`, of shape `(out,)`.
        out_qparams: The parameters of the result. Without them the result is float32.
        activation: A name, or an elementwise function. It comes before the only rounding.
        numerics: The runtime whose rounding to reproduce.
    """
    x, w = narrow_codes("x", x, 8), narrow_codes("w", w, 8)
    if w.ndim != 2 or x.shape[-1:] != w.shape[:1]:
        raise ValueError(f"x and w must be (..., in) and (in, out), got {x.shape} and {w.shape}")
    require_uniform("x", x, [-1])
    function, arithmetic = resolve(activation), runtime(numerics)
    prepared = epilogue.prepare(
        epilogue.signed_grid(x.qparams, x.shape),
        epilogue.checked_weights(w),
        epilogue.checked_bias(bias, w.shape[1]),
        output_grid(out_qparams, (*x.shape[:-1], w.shape[1])),
        function,
        arithmetic,
    )
    return prepared_linear(x, w, prepared, function, out_qparams, arithmetic)


def prepared_linear(
    x: QTensor,
    w: QTensor,
    prepared: epilogue.Epilogue,
    function: Function | None,
    out_qparams: QParams | None,
    numerics: Numerics,
) -> QTensor | Array:
    codes = epilogue.signed(x.values)
    return epilogue.finish(
        matmul(codes, epilogue.signed(w.values)),
        lambda: codes.sum(-1, dtype=jnp.int32, keepdims=True),
        prepared,
        function,
        out_qparams,
        numerics,
    )
