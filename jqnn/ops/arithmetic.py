"""Elementwise arithmetic between tensors with different parameters."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqnn.core.convert import dequantize, wrap
from jqnn.core.qparams import QParams, grid
from jqnn.core.qtensor import QTensor
from jqnn.numerics import runtime
from jqnn.numerics.base import Grid, Numerics
from jqnn.ops.arguments import narrow_codes, output_grid
from jqnn.ops.functions import Activation, Function, finish_reals, integer_target, resolve


class PreparedAdd(NamedTuple):
    target: Grid
    plan: Any


def add(
    a: QTensor,
    b: QTensor,
    *,
    out_qparams: QParams | None = None,
    activation: Activation = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """`activation(a + b)`, broadcasting as NumPy does."""
    a, b = narrow_codes("a", a, 16), narrow_codes("b", b, 16)
    out = output_grid(out_qparams, _common_shape(a, b))
    function, arithmetic = resolve(activation), runtime(numerics)
    grids = storage_grid(a.qparams, a.shape), storage_grid(b.qparams, b.shape)
    prepared = prepare_add(*grids, out, function, arithmetic)
    return prepared_add(a, b, prepared, function, out_qparams, arithmetic)


def storage_grid(qparams: QParams, shape: tuple[int, ...]) -> Grid:
    """An input's grid, bounded by what its storage can hold rather than by `bits`."""
    info = jnp.iinfo(qparams.dtype)
    return grid(qparams, shape)._replace(low=jnp.int32(info.min), high=jnp.int32(info.max))


def prepare_add(
    a: Grid, b: Grid, out: Grid | None, function: Function | None, numerics: Numerics
) -> PreparedAdd | None:
    """The multipliers of a sum, or None if it has to pass through real values."""
    target = integer_target(out, function, numerics)
    return None if target is None else PreparedAdd(target, _plan(a, b, target, numerics))


def prepared_add(
    a: QTensor,
    b: QTensor,
    prepared: PreparedAdd | None,
    function: Function | None,
    out_qparams: QParams | None,
    numerics: Numerics,
) -> QTensor | Array:
    if prepared is None or out_qparams is None:
        left, right = _same_rank(dequantize(a), dequantize(b))
        return finish_reals(left + right, function, out_qparams, numerics)
    return wrap(_codes(a.values, b.values, prepared, numerics, out_qparams.dtype), out_qparams)


@functools.partial(jax.jit, static_argnums=3)
def _plan(a: Grid, b: Grid, target: Grid, numerics: Numerics) -> Any:
    return numerics.prepare_add(*_same_rank(a, b, target))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _codes(a: Array, b: Array, prepared: PreparedAdd, numerics: Numerics, dtype: Any) -> Array:
    a, b, prepared = _same_rank(a, b, prepared)
    return numerics.add(a, b, prepared.plan, prepared.target, dtype)


def _same_rank(*trees: Any) -> Any:
    """Give every array but the scalars the highest rank among them."""
    rank = max(leaf.ndim for leaf in jax.tree.leaves(trees))
    return jax.tree.map(lambda x: lax.broadcast_to_rank(x, rank) if x.ndim else x, trees)


def _common_shape(a: QTensor, b: QTensor) -> tuple[int, ...]:
    try:
        return lax.broadcast_shapes(a.shape, b.shape)
    except (TypeError, ValueError):
        raise ValueError(f"a and b must broadcast together, got {a.shape} and {b.shape}") from None
