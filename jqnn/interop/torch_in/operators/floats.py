"""The float operators that are left around quantized ones. They agree to float rounding."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, export, lax

from jqnn.graph.ops.exact_steps import multiply_add
from jqnn.interop.arrays import (
    cast,
    channels_first,
    channels_last,
    float_conv,
    float_linear,
    group_normalized,
    normalized,
    same_rank,
)
from jqnn.interop.faults import OUT_OF_RANGE
from jqnn.interop.operators import Operator
from jqnn.interop.torch_in.operators.layers import convolution
from jqnn.interop.torch_in.steps import OpContext


def per_channel(x: Array, rank: int) -> Array:
    return x.reshape(-1, *[1] * (rank - 2))


def _number(x: Any) -> Any:
    return jnp.asarray(x) if export.is_symbolic_dim(x) else x


def _plain(function: Callable[..., Any], note: str = "", **allowed: tuple[Any, ...]) -> Operator:
    return Operator(lambda _, *arguments: function(*map(_number, arguments)), note, allowed)


def _times(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor


def _plus_product(c: Any, a: Any, b: Any) -> Array:
    """PyTorch's vector loops fuse the two."""
    if jnp.result_type(a, b, c) != jnp.float32:
        return c + a * b
    return multiply_add(*same_rank(*(jnp.asarray(x, jnp.float32) for x in (a, b, c))))


def _add(a: Any, b: Any, alpha: Any) -> Array:
    return jnp.add(a, b) if alpha == 1 else _plus_product(a, b, alpha)


def _subtract(a: Any, b: Any, alpha: Any) -> Array:
    return jnp.subtract(a, b) if alpha == 1 else _plus_product(a, b, -alpha)


def _dividing(function: Callable[..., Array]) -> Operator:
    def run(call: OpContext, a: Any, b: Any, *rounding: Any) -> Array:
        if not jnp.issubdtype(call.dtype, jnp.floating) and not export.is_symbolic_dim(b):
            call.faults.note_divisor(b)
        return function(*(jnp.asarray(_number(x)).astype(call.dtype) for x in (a, b)), *rounding)

    return Operator(run)


def _divide(a: Array, b: Array, rounding: str | None = None) -> Array:
    if rounding == "floor":
        return a // b
    quotient = lax.div(*same_rank(a, b))
    return jnp.trunc(quotient) if rounding else quotient


def _embedding(call: OpContext, table: Array, ids: Array, *_: Any) -> Array:
    call.faults.note_indices(ids, table.shape[0], wraps=False)
    return jnp.take(table, ids, 0, mode="clip")


def _reduction(function: Callable[..., Array]) -> Operator:
    def run(call: OpContext, x: Array, dims: Any = None, keeps: bool = False, *_: Any) -> Array:
        axes = dims if isinstance(dims, int) else tuple(dims) if isinstance(dims, list) else ()
        return function(x.astype(call.dtype), None if axes == () else axes, keepdims=keeps)

    return Operator(run)


def _variance(x: Array, dims: Any, correction: Any, keeps: bool) -> Array:
    return jnp.var(x, dims or None, ddof=1 if correction is None else correction, keepdims=keeps)


def _norm(x: Array, order: Any, dims: Any, keeps: bool, *_: Any) -> Array:
    return jnp.linalg.vector_norm(x, axis=tuple(dims) if dims else None, keepdims=keeps, ord=order)


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _layer_norm(x: Array, shape: Any, weight: Any, bias: Any, epsilon: float, *_: Any) -> Array:
    return _affine(normalized(x, tuple(range(-len(shape), 0)), epsilon)[0], weight, bias)


def _rms_norm(x: Array, shape: Any, weight: Any, epsilon: float | None) -> Array:
    small = jnp.finfo(x.dtype).eps if epsilon is None else epsilon
    y = normalized(x, tuple(range(-len(shape), 0)), small, centres=False)[0]
    return _affine(y, weight, None)


def _group_norm(x: Array, groups: int, weight: Any, bias: Any, epsilon: float, *_: Any) -> Array:
    y = group_normalized(x, groups, epsilon)
    return _affine(y, *(None if v is None else per_channel(v, x.ndim) for v in (weight, bias)))


def _batch_norm(
    x: Array, weight: Any, bias: Any, mean: Array, variance: Array, *rest: Any
) -> Array:
    _, _, epsilon, _ = rest
    gain = _affine(1 / jnp.sqrt(variance + epsilon), weight, None)
    shift = _plus_product(0 if bias is None else bias, -mean, gain)
    return _plus_product(per_channel(shift, x.ndim), x, per_channel(gain, x.ndim))


def _convolution(x: Array, w: Array, bias: Array | None, *settings: Any) -> Array:
    kernel, geometry = convolution(w, *settings)
    return channels_first(float_conv(channels_last(x), kernel, bias, geometry))


def _add_product(c: Array, a: Array, b: Array, beta: Any, alpha: Any) -> Array:
    product = _times(a @ b, alpha)
    return product if beta == 0 else product + _times(c, beta)


def _attention(
    q: Array, k: Array, v: Array, mask: Any, _: float, is_causal: bool, scale: Any, *grouped: bool
) -> Array:
    if any(grouped):
        k, v = (jnp.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = jnp.where(jnp.tri(q.shape[-2], k.shape[-2], dtype=bool), scores, -jnp.inf)
    if mask is not None:
        scores = jnp.where(mask, scores, -jnp.inf) if mask.dtype == bool else scores + mask
    is_empty = scores.max(-1, keepdims=True) == -jnp.inf
    return jnp.where(is_empty, 0, jax.nn.softmax(scores)) @ v


def _arange(call: OpContext, *arguments: Any) -> Array:
    bounds = arguments[:-4]  # the rest say where and how to store it
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return jnp.arange(start, stop, step).astype(call.dtype)


def _filled(shape_at: int, fill: int | None) -> Operator:
    """The value is `fill`, or else follows the shape. A tensor there stands for its shape."""

    def run(call: OpContext, *arguments: Any) -> Array:
        shape = getattr(arguments[shape_at], "shape", arguments[shape_at])
        value = _number(arguments[shape_at + 1]) if fill is None else fill
        return jnp.full(shape, value, call.dtype)

    return Operator(run)


def _cat(parts: Sequence[Array], axis: int) -> Array:
    return jnp.concatenate([x for x in parts if x.shape != (0,)], axis)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(jnp, name)
        for name in (
            *("abs", "floor", "ceil", "sqrt", "square", "exp", "expm1"),
            *("log", "log1p", "log2", "sin", "cos", "tanh", "isnan", "isinf", "maximum", "minimum"),
            *("logical_and", "logical_or", "logical_not", "bitwise_and", "bitwise_or"),
            *("bitwise_not", "pow", "where", "tril", "triu", "matmul"),
            "stack",
        )
    },
    **{name: getattr(jax.nn, name) for name in ("relu", "relu6", "sigmoid", "silu", "mish")},
    "neg": jnp.negative,
    "sign": lambda x: jnp.where(jnp.isnan(x), 0, jnp.sign(x)),
    "round": jnp.round,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
    "erf": lax.erf,
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
    "add": _add,
    "sub": _subtract,
    "rsub": lambda a, b, alpha: _subtract(b, a, alpha),
    "mul": jnp.multiply,
    **dict.fromkeys(("clamp", "hardtanh"), jnp.clip),
    "clamp_min": jnp.maximum,
    "clamp_max": jnp.minimum,
    "masked_fill": lambda x, mask, value: jnp.where(mask, jnp.asarray(value).astype(x.dtype), x),
    "leaky_relu": jax.nn.leaky_relu,
    "prelu": lambda x, slopes: jnp.where(x > 0, x, x * per_channel(slopes, x.ndim)),
    "elu": lambda x, alpha, gain, rate: gain * jnp.where(x > 0, x, alpha * jnp.expm1(x * rate)),
    "gelu": lambda x, form: jax.nn.gelu(x, approximate=form == "tanh"),
    "hardswish": lambda x: x * jnp.clip(x + 3, 0, 6) / 6,
    "hardsigmoid": jax.nn.hard_sigmoid,
    "softplus": lambda x, beta, top: jnp.where(x * beta > top, x, jax.nn.softplus(x * beta) / beta),
    "glu": jax.nn.glu,
    "_softmax": lambda x, axis, _: jax.nn.softmax(x, axis),
    "_log_softmax": lambda x, axis, _: jax.nn.log_softmax(x, axis),
    "argmax": lambda x, axis, keeps: jnp.argmax(x, axis, keepdims=keeps),
    "argmin": lambda x, axis, keeps: jnp.argmin(x, axis, keepdims=keeps),
    "var": _variance,
    "std": lambda *arguments: jnp.sqrt(_variance(*arguments)),
    "linalg_vector_norm": _norm,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "linear": lambda x, w, bias: float_linear(x, w.T, bias),
    "convolution": _convolution,
    **dict.fromkeys(("mm", "bmm"), jnp.matmul),
    **dict.fromkeys(("addmm", "baddbmm"), _add_product),
    "einsum": lambda equation, operands, _: jnp.einsum(equation, *operands),
    "cat": _cat,
    "copy": lambda x, source, _: jnp.broadcast_to(source, x.shape),
    "dequantize": lambda x: x,
}

_REDUCTIONS = ("sum", "mean", "amax", "amin", "any", "all")
_ALONE = "Its statistics are not returned."
_FILLS = {"zeros": 0, "ones": 1, "empty": 0, "full": None}

OPERATORS = {
    **{f"aten::{name}": _plain(function) for name, function in _FUNCTIONS.items()},
    **{f"aten::{name}": _reduction(getattr(jnp, name)) for name in _REDUCTIONS},
    **{f"aten::{name}": _filled(0, fill) for name, fill in _FILLS.items()},
    **{f"aten::{name}_like": _filled(0, fill) for name, fill in _FILLS.items()},
    **{f"aten::new_{name}": _filled(1, fill) for name, fill in _FILLS.items()},
    "aten::scalar_tensor": Operator(lambda call, x, *_: jnp.asarray(_number(x), call.dtype)),
    "aten::_assert_tensor_metadata": Operator(lambda *_: ()),
    "aten::fill": _filled(0, None),
    "aten::zero": _filled(0, 0),
    "aten::arange": Operator(_arange),
    "aten::_to_copy": Operator(lambda call, x, *_: cast(x, call.dtype)),
    "aten::div": _dividing(_divide),
    "aten::remainder": _dividing(jnp.remainder),
    "aten::floor_divide": _dividing(jnp.floor_divide),
    "aten::embedding": Operator(_embedding, OUT_OF_RANGE),
    "aten::cumsum": Operator(lambda call, x, axis, _: jnp.cumsum(x, axis, call.dtype)),
    "aten::batch_norm": _plain(_batch_norm, training=(False,)),
    "aten::_native_batch_norm_legit_no_training": _plain(
        lambda x, *rest: (_batch_norm(x, *rest[:4], False, *rest[4:], False), None, None), _ALONE
    ),
    "aten::native_layer_norm": _plain(lambda *given: (_layer_norm(*given), None, None), _ALONE),
    "aten::native_group_norm": _plain(
        lambda x, weight, bias, *rest: (_group_norm(x, rest[3], weight, bias, rest[4]), None, None),
        _ALONE,
    ),
    "aten::scaled_dot_product_attention": _plain(_attention, dropout_p=(0,)),
}
