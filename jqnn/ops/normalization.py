"""Softmax, layer norm and RMS norm."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jqnn.core import checks
from jqnn.core.convert import has_kernels, to_reals
from jqnn.core.qparams import QParams, grid
from jqnn.core.qtensor import QTensor, require_qtensor
from jqnn.numerics import runtime
from jqnn.numerics.base import Numerics
from jqnn.numerics.exact import as_float
from jqnn.ops.arguments import has_levels, output_grid, parameter, varies
from jqnn.ops.functions import finish_reals


def softmax(
    q: QTensor, axis: int = -1, *, out_qparams: QParams | None = None, numerics: str = "onnx"
) -> QTensor | Array:
    """Compute the softmax, `exp(x) / sum(exp(x))`, along an axis.

    Args:
        q: The quantized input.
        axis: The axis along which the results sum to 1.
        out_qparams: The parameters of the result, or None for a float32 result.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".

    Returns:
        A `QTensor` with `out_qparams`, or float32 values without them.
    """
    axis = checks.axis_index("axis", axis, require_qtensor("q", q).ndim)
    if not has_levels(out_qparams):
        output_grid(out_qparams, q.shape)
    return _softmax(q, axis, out_qparams, runtime(numerics))


def layer_norm(
    q: QTensor,
    scale: QTensor | ArrayLike | None = None,
    bias: QTensor | ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: ArrayLike = 1e-6,
    out_qparams: QParams | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """Apply layer normalization: `(x - mean) / sqrt(variance + epsilon) * scale + bias`.

    Args:
        q: The quantized input.
        scale: The learned gain, as floats or a `QTensor`. It broadcasts against the last axes.
        bias: The learned offset, in the same form.
        axis: The axis or axes over which the mean and variance are taken.
        epsilon: A small number that is added to the variance.
        out_qparams: The parameters of the result, or None for a float32 result.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".

    Returns:
        A `QTensor` with `out_qparams`, or float32 values without them.
    """
    y = _normalize(q, scale, bias, axis, epsilon, centres=True)
    return finish_reals(y, None, out_qparams, runtime(numerics))


def rms_norm(
    q: QTensor,
    scale: QTensor | ArrayLike | None = None,
    *,
    axis: int | Sequence[int] = -1,
    epsilon: ArrayLike = 1e-6,
    out_qparams: QParams | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """Apply root mean square normalization: `x / sqrt(mean(x * x) + epsilon) * scale`.

    Args:
        q: The quantized input.
        scale: The learned gain, as floats or a `QTensor`. It broadcasts against the last axes.
        axis: The axis or axes over which the mean is taken.
        epsilon: A small number that is added to the mean.
        out_qparams: The parameters of the result, or None for a float32 result.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".

    Returns:
        A `QTensor` with `out_qparams`, or float32 values without them.
    """
    y = _normalize(q, scale, None, axis, epsilon, centres=False)
    return finish_reals(y, None, out_qparams, runtime(numerics))


@jax.jit(static_argnums=(1, 3))
def _softmax(q: QTensor, axis: int, out_qparams: QParams | None, numerics: Numerics) -> Any:
    out = None if has_levels(out_qparams) else output_grid(out_qparams, q.shape)
    if (
        out is None
        or out_qparams is None
        or not has_kernels(q.qparams)
        or varies(q, axis)
        or q.size == 0
    ):
        return finish_reals(jax.nn.softmax(to_reals(q), axis), None, out_qparams, numerics)
    return QTensor(numerics.softmax(q.values, axis, grid(q.qparams, q.shape), out), out_qparams)


def _normalize(q: QTensor, scale: Any, bias: Any, axis: Any, epsilon: Any, centres: bool) -> Array:
    axes = checks.axis_indices("axis", axis, require_qtensor("q", q).ndim)
    gain, shift = (
        parameter(name, to_reals(x) if isinstance(x, QTensor) else x, q.shape)
        for name, x in (
            ("scale", 1 if scale is None else scale),
            ("bias", 0 if bias is None else bias),
        )
    )
    small = checks.numbers("epsilon", epsilon)
    if not checks.is_traced(small):
        checks.require_all("epsilon", small, small >= 0, "at least 0")
    return _normalized(q, gain, shift, as_float(small), axes, centres)


@jax.jit(static_argnums=(4, 5))
def _normalized(
    q: QTensor, gain: Array, shift: Array, epsilon: Array, axes: tuple[int, ...], centres: bool
) -> Array:
    if any(varies(q, axis) for axis in axes) or not has_kernels(q.qparams):
        x, unit = to_reals(q), jnp.float32(1)
    else:  # whole steps, so that equal codes have exactly no variance
        source = grid(q.qparams, q.shape)
        x, unit = as_float(source.steps(q.values)), as_float(source.scale)
    if centres:
        x -= lax.slice(
            x,
            [0] * x.ndim,
            [jax.core.min_dim(n, 1) if a in axes else n for a, n in enumerate(x.shape)],
        )
        x -= x.mean(axes, keepdims=True)
    x *= unit
    power = jnp.square(x).mean(axes, keepdims=True) + epsilon
    return x * lax.rsqrt(jnp.where(power == 0, 1, power)) * gain + shift
