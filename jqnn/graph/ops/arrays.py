"""The graph's ops on plain arrays.

Saved files hold these names and options, which are jqnn's own and never change meaning. JAX's
primitives do change between releases.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqnn.core.qtensor import stacked_leaves
from jqnn.graph.ops.exact_steps import ARITHMETIC, arithmetic, converted, multiply_add
from jqnn.graph.ops.op import (
    Kind,
    Op,
    Options,
    its_axes,
    its_axis,
    last_axis,
    no_axis,
    within_example,
)
from jqnn.kernels.conv_forms import channels_last
from jqnn.kernels.matmul import int8_dot
from jqnn.kernels.pool import Pooling, plain_window_sum, window_max
from jqnn.numerics.exact import hold
from jqnn.ops.functions import Clamp, leaky_relu
from jqnn.ops.ordering import ranked
from jqnn.ops.pooling import window_sizes
from jqnn.ops.products.experts import by_expert

Body = Callable[..., list[Array]]
LAYER = ("input", "weight", "bias")

# Each is the `lax` function of that name.
SIMPLE_ELEMENTWISE = (
    *("add", "sub", "mul", "div", "rem", "pow", "max", "min", "atan2", "nextafter"),
    *("eq", "ne", "lt", "le", "gt", "ge", "is_finite"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"),
    *("shift_left", "shift_right_arithmetic", "shift_right_logical"),
    *("neg", "abs", "sign", "floor", "ceil", "square", "sqrt", "rsqrt", "cbrt"),
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "erf", "erfc", "erf_inv"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "lgamma", "digamma"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
REDUCTIONS = tuple(f"reduce_{name}" for name in ("sum", "prod", "max", "min", "and", "or", "xor"))
SCANS = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
SCATTERS = ("scatter", "scatter_add", "scatter_sub", "scatter_mul", "scatter_min", "scatter_max")


def usable(dtype: str) -> Any:
    """The type by that name, or its 32-bit form if 64-bit mode is off."""
    return jax.dtypes.canonicalize_dtype(jnp.dtype(dtype))


def _select(which: Array, *cases: Array) -> Array:
    shape = lax.broadcast_shapes(which.shape, *(case.shape for case in cases))
    return lax.select_n(*(jnp.broadcast_to(x, shape) for x in (which, *cases)))


def _with_bias(y: Array, bias: Array | None) -> Array:
    return y if bias is None else y + lax.broadcast_to_rank(bias.astype(y.dtype), y.ndim)


def _conv(
    x: Array, w: Array, bias: Array | None, *, geometry: Sequence[Any], dtype: str, precision: Any
) -> Array:
    strides, padding, dilation, input_dilation, groups = geometry
    if any(jax.export.is_symbolic_dim(n) for pair in padding for n in pair):  # lax refuses those
        widths = [(*pair, gap - 1) for pair, gap in zip(padding, input_dilation, strict=True)]
        x = lax.pad(x, x.dtype.type(0), [(0, 0, 0), *widths, (0, 0, 0)])
        padding, input_dilation = "VALID", None
    y = lax.conv_general_dilated(
        *(x, w.astype(x.dtype), strides, padding, input_dilation, dilation),
        dimension_numbers=channels_last(x.ndim),
        feature_group_count=groups,
        precision=precision,
        preferred_element_type=usable(dtype),
    )
    return _with_bias(y, bias)


def _linear(x: Array, w: Array, bias: Array | None, *, dtype: str, precision: Any) -> Array:
    axes = (((x.ndim - 1,), (0,)), ((), ()))
    return _with_bias(_dot(x, w.astype(x.dtype), axes=axes, dtype=dtype, precision=precision), bias)


def _experts(x: Array, w: Array, bias: Array | None, route: Array | None, **options: Any) -> Array:
    return by_expert(functools.partial(_linear, **options), x, (w, bias), route)


def _dot(a: Array, b: Array, *, axes: Any, dtype: str, precision: Any) -> Array:
    if a.dtype == b.dtype == jnp.int8 and dtype == "int32":
        return int8_dot(a, b, axes)
    (a_inner, b_inner), (a_batch, b_batch) = axes
    if b.ndim - 1 in b_inner and a.ndim - 1 not in (*a_inner, *a_batch) and a_inner:
        # As `einsum` writes attention's second product. A CPU would transpose both operands.
        y = lax.dot_general(
            b, a, ((b_inner, a_inner), (b_batch, a_batch)), _swapped(precision), usable(dtype)
        )
        first, end = len(b_batch), b.ndim - len(b_inner)
        return y.transpose(*range(first), *range(end, y.ndim), *range(first, end))
    return lax.dot_general(a, b, axes, precision, usable(dtype))


def _swapped(precision: Any) -> Any:
    return precision[::-1] if isinstance(precision, tuple) else precision


def _rsqrt(x: Array) -> Array:
    """A CPU's own estimate depends on the width of its vectors, and its last bit turns codes."""
    return 1 / hold(lax.sqrt(x)) if x.dtype == jnp.float32 else lax.rsqrt(x)


def _ragged_dot(
    a: Array, b: Array, group_sizes: Array, *, axes: Any, dtype: str, precision: Any
) -> Array:
    numbers = lax.RaggedDotDimensionNumbers(*axes)
    return lax.ragged_dot_general(a, b, group_sizes, numbers, precision, usable(dtype))


def _convert(x: Array, *, dtype: str, exact: bool = False) -> Array:
    return converted(x, dtype) if exact else lax.convert_element_type(x, usable(dtype))


def _mean(x: Array, *, axes: Sequence[int], exact: bool = False) -> Array:
    if not exact:
        return jnp.mean(x, axes)
    count = jnp.asarray(math.prod(x.shape[axis] for axis in axes)).astype(x.dtype)
    return arithmetic("div", x.sum(axes), count, exact=True)


def _avg_pool(
    x: Array, *, pooling: Sequence[Any], counts_padding: bool, exact: bool = False
) -> Array:
    sizes = window_sizes(x.shape, Pooling(*pooling), counts_padding).astype(x.dtype)
    return arithmetic("div", plain_window_sum(x, Pooling(*pooling)), sizes, exact=exact)


def _window_min(x: Array, *, pooling: Sequence[Any]) -> Array:
    window, strides, padding, dilation = pooling
    highest = jnp.iinfo(x.dtype).max if jnp.issubdtype(x.dtype, jnp.integer) else jnp.inf
    start = x.dtype.type(highest)
    return lax.reduce_window(x, start, lax.min, window, strides, padding, None, dilation)


def _gather(
    x: Array, indices: Array, *, axes: Any, sizes: Any, mode: str, fill: Any = None
) -> Array:
    numbers = lax.GatherDimensionNumbers(*axes)
    return lax.gather(x, indices, numbers, sizes, mode=mode, fill_value=fill)


def _scatter(name: str, x: Array, indices: Array, updates: Array, *, axes: Any, mode: str) -> Array:
    return getattr(lax, name)(x, indices, updates, lax.ScatterDimensionNumbers(*axes), mode=mode)


def _scan(*inputs: Array, body: Body, fixed: int, carried: int, length: Any, reverse: bool) -> Any:
    def step(carry: list[Array], slices: Sequence[Any]) -> tuple[list[Array], list[Array]]:
        results = body(*inputs[:fixed], *carry, *slices)
        return results[:carried], results[carried:]

    rows = stacked_leaves(inputs[fixed + carried :])
    final, outputs = lax.scan(
        step, list(inputs[fixed : fixed + carried]), rows, None if rows else length, reverse
    )
    return [*final, *outputs]


def _while(*inputs: Array, test: Body, body: Body, test_fixed: int, body_fixed: int) -> Any:
    first = test_fixed + body_fixed

    def step(state: list[Array]) -> list[Array]:
        active = test(*inputs[:test_fixed], *state)[0]
        return advance_lanes(active, body(*inputs[test_fixed:first], *state), state)

    return lax.while_loop(
        lambda state: test(*inputs[:test_fixed], *state)[0].any(), step, list(inputs[first:])
    )


def advance_lanes(active: Array, stepped: list[Array], state: list[Array]) -> list[Array]:
    """A loop that `vmap` made has one test per lane, and finished lanes keep their state."""
    if active.ndim == 0:
        return stepped
    masks = [lax.broadcast_in_dim(active, x.shape, range(active.ndim)) for x in state]
    return list(map(lax.select, masks, stepped, state))


def _by_axis(name: str) -> Op:
    return Op(lambda x, *, axis, reverse: getattr(lax, name)(x, axis, reverse), along=its_axis)


def _index_of(name: str) -> Op:
    return Op(lambda x, *, axis, dtype: getattr(lax, name)(x, axis, usable(dtype)), along=its_axis)


def _pooled(options: Options, rank: int) -> Iterable[int]:
    each = enumerate(zip(*options["pooling"], strict=True))
    return (axis for axis, sliding in each if sliding != (1, 1, (0, 0), 1))


def _padded(options: Options, rank: int) -> Iterable[int]:
    return (axis for axis, width in enumerate(options["widths"]) if width != (0, 0, 0))


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(lax, name) for name in SIMPLE_ELEMENTWISE},
    **{name: functools.partial(arithmetic, name) for name in ARITHMETIC},
    "fma": multiply_add,
    "rsqrt": _rsqrt,
    "convert": _convert,
    "integer_pow": lambda x, *, power: lax.integer_pow(x, power),
    "round": lambda x, *, to_even: lax.round(x, lax.RoundingMethod(int(to_even))),
    "reduce_precision": lambda x, *, bits: lax.reduce_precision(x, *bits),
    "select": _select,
    # Compiled, so that `jax_debug_nans` sees only the result.
    "nan_where": jax.jit(lambda x, mask: _select(mask, x, x.dtype.type(jnp.nan))),
}

_movement = functools.partial(Op, kind=Kind.DATA_MOVEMENT)
_DATA_MOVEMENT: dict[str, Op] = {
    "reshape": _movement(lambda x, *, shape: lax.reshape(x, shape)),
    "transpose": _movement(lambda x, *, order: lax.transpose(x, order)),
    "broadcast": _movement(lambda x, *, shape: jnp.broadcast_to(x, shape), along=no_axis),
    "tile": _movement(
        lambda x, *, repeats: jnp.tile(x, repeats),
        along=lambda options, _: (axis for axis, n in enumerate(options["repeats"]) if n != 1),
    ),
    "reverse": _movement(lambda x, *, axes: lax.rev(x, axes), along=its_axes),
    "slice": _movement(
        lambda x, *, ranges: lax.slice(x, *zip(*ranges, strict=True)) if ranges else x
    ),
    "split": _movement(lambda x, *, sizes, axis: list(lax.split(x, sizes, axis)), along=its_axis),
    "dynamic_slice": _movement(
        lambda x, *starts, sizes: lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)
    ),
    "gather": _movement(_gather),
    "max_pool": _movement(lambda x, *, pooling: window_max(x, Pooling(*pooling)), along=_pooled),
    "reduce_max": _movement(lambda x, *, axes: lax.reduce_max(x, axes), along=its_axes),
    "reduce_min": _movement(lambda x, *, axes: lax.reduce_min(x, axes), along=its_axes),
}

ARRAY_OPS: dict[str, Op] = {
    **{name: Op(getattr(lax, name), along=its_axes) for name in REDUCTIONS},
    **{name: _by_axis(name) for name in SCANS},
    **{name: _index_of(name) for name in ("argmax", "argmin")},
    **{name: Op(functools.partial(_scatter, name)) for name in SCATTERS},
    **{name: Op(run, Kind.ELEMENTWISE, along=no_axis) for name, run in _ELEMENTWISE.items()},
    **_DATA_MOVEMENT,
    "conv": Op(_conv, inputs=LAYER, along=within_example),
    "linear": Op(_linear, inputs=LAYER, along=last_axis),
    "experts": Op(_experts, inputs=(*LAYER, "route"), along=last_axis),
    "dot": Op(_dot, inputs=("input", "other")),
    "ragged_dot": Op(_ragged_dot),
    "clamp": Op(lambda x, *, bounds: Clamp(*bounds)(x), along=no_axis),
    "leaky_relu": Op(lambda x, *, slope: leaky_relu(slope)(x), along=no_axis),
    "softmax": Op(lambda x, *, axis: jax.nn.softmax(x, axis), along=its_axis),
    "barrier": Op(lambda *xs: list(lax.optimization_barrier(xs))),
    "rank": Op(lambda x, *, k, axis, largest: list(ranked(x, k, axis, largest)), along=its_axis),
    "map": Op(lambda x, *, body: body(x), along=no_axis),
    "call": Op(lambda *inputs, body: body(*inputs)),
    "mean": Op(_mean, along=its_axes),
    "avg_pool": Op(_avg_pool, along=_pooled),
    "sum_pool": Op(lambda x, *, pooling: plain_window_sum(x, Pooling(*pooling)), along=_pooled),
    "min_pool": Op(_window_min, along=_pooled),
    "concatenate": Op(lambda *parts, axis: lax.concatenate(parts, axis), along=its_axis),
    "pad": Op(lambda x, fill, *, widths: lax.pad(x, fill, widths), along=_padded),
    "gather_or_fill": Op(functools.partial(_gather, mode="fill")),
    "dynamic_update_slice": Op(
        lambda x, update, *starts: lax.dynamic_update_slice(
            x, update, starts, allow_negative_indices=False
        )
    ),
    "sort": Op(lambda *xs, axis, keys: list(lax.sort(xs, axis, True, keys)), along=its_axis),
    "top_k": Op(lambda x, *, k, axis: list(lax.top_k(x, k, axis=axis)), along=its_axis),
    "approx_top_k": Op(
        lambda x, *, largest, settings: list(
            (lax.approx_max_k if largest else lax.approx_min_k)(x, *settings)
        )
    ),
    "iota": Op(lambda *, shape, axis, dtype: lax.broadcasted_iota(usable(dtype), shape, axis)),
    "size": Op(lambda *, size, dtype: jnp.asarray(size, usable(dtype))),
    "bitcast": Op(lambda x, *, dtype: lax.bitcast_convert_type(x, usable(dtype))),
    "scan": Op(_scan),
    "while": Op(_while),
    "switch": Op(lambda index, *inputs, branches: lax.switch(index, branches, *inputs)),
}
