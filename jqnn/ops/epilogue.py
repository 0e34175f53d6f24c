"""The second half of every contraction: from int32 sums to the op's result.

A kernel gives Σ x·w of signed codes. The op needs Σ (x - zx)(w - zw) + bias, which is

    Σ x·w  -  zw·Σ x  +  (bias - zx·Σ (w - zw)).

`prepare` computes the bracket and the multipliers, none of which depends on the data.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.core import checks
from jqnn.core.convert import dequantize, wrap
from jqnn.core.qparams import QParams, grid
from jqnn.core.qtensor import QTensor
from jqnn.numerics.base import Grid, Numerics
from jqnn.numerics.exact import as_float, divide, pin
from jqnn.ops.arguments import narrow_codes, require_uniform
from jqnn.ops.functions import Function, finish_reals, integer_target

_INT32_MAX = 2**31 - 1
_WIDEST_STEP = 255  # the most that an 8-bit code can differ from its zero point
SAFE_DEPTH = _INT32_MAX // _WIDEST_STEP**2  # this many products never overflow


class Epilogue(NamedTuple):
    offset: Array  # int32: the bracket above
    weight_zero: Array | None  # None if it is known to be 0
    sum_scale: Array  # the real value of one unit of the sums
    real_bias: Array | None  # the part of the bias that is not in `offset`
    target: Grid | None  # None if the result passes through real values
    rescale: Any


def signed(codes: Array) -> Array:
    """8-bit codes as int8, the only type with a fast kernel. uint8 moves down by 128."""
    if codes.dtype == jnp.int8:
        return codes
    return lax.bitcast_convert_type(codes ^ np.uint8(128), jnp.int8)


def signed_grid(qparams: QParams, shape: tuple[int, ...]) -> Grid:
    """The grid of `signed` codes."""
    source = grid(qparams, shape)
    return source._replace(zero_point=source.zero_point - 128 * (qparams.dtype == jnp.uint8))


def checked_weights(w: Any) -> QTensor:
    require_uniform("w", narrow_codes("w", w, 8), range(w.ndim - 1))
    if can_overflow(w):
        raise ValueError(
            f"w has shape {w.shape}: a sum of {math.prod(w.shape[:-1])} products could overflow "
            "int32. Split the contraction and add the parts"
        )
    return w


def can_overflow(w: QTensor) -> bool:
    """Whether some input makes a sum pass int32. Traced weights are taken at their worst."""
    if math.prod(w.shape[:-1]) <= SAFE_DEPTH:
        return False
    if checks.is_traced(w):
        return True
    zero_point = np.round(np.asarray(w.qparams.zero_point)).astype(np.int16).reshape(1, -1)
    steps = np.abs(np.asarray(w.values).reshape(-1, w.shape[-1]) - zero_point)
    return bool(steps.sum(0, dtype=np.int64).max(initial=0) * _WIDEST_STEP > _INT32_MAX)


def checked_bias(bias: Any, features: int) -> QTensor | Array | None:
    if bias is None:
        return None
    if isinstance(bias, QTensor):
        checked: QTensor | Array = bias
    elif hasattr(bias, "dtype") and checks.is_integer(bias):
        raise TypeError(f"bias must be floats or a QTensor, got {checks.brief(bias)}")
    else:
        checked = as_float(checks.real_array("bias", bias))
    if checked.shape != (features,):
        raise ValueError(f"bias must have shape ({features},), got {checked.shape}")
    return checked


def prepare(
    source: Grid,
    w: QTensor,
    bias: QTensor | Array | None,
    out: Grid | None,
    function: Function | None,
    numerics: Numerics,
) -> Epilogue:
    """Everything that `finish` needs. `source` is the `signed_grid` of the input."""
    target = integer_target(out, function, numerics)
    epilogue = _prepare(source, w, bias, target, out is not None, numerics)
    middle = 128 * (w.dtype == jnp.uint8)
    if _is_known_to_be(w.qparams.zero_point, middle):
        epilogue = epilogue._replace(weight_zero=None)
    if _is_known_to_be(epilogue.real_bias, 0):
        epilogue = epilogue._replace(real_bias=None)
    return epilogue


def _is_known_to_be(array: Any, value: int) -> bool:
    return not checks.is_traced(array) and bool(np.all(np.asarray(array) == value))


@functools.partial(jax.jit, static_argnums=(4, 5))
def _prepare(
    source: Grid,
    w: QTensor,
    bias: QTensor | Array | None,
    target: Grid | None,
    rounds_bias: bool,
    numerics: Numerics,
) -> Epilogue:
    features, rank = w.shape[-1], max(1, source.scale.ndim, target.scale.ndim if target else 0)

    def per_feature(array: Array) -> Array:
        return lax.broadcast_to_rank(jnp.broadcast_to(array.reshape(-1), (features,)), rank)

    weights = signed_grid(w.qparams, w.shape)
    steps = signed(w.values).astype(jnp.int32) - weights.zero_point
    contracted = tuple(range(w.ndim - 1))
    sum_scale = pin(as_float(source.scale) * per_feature(as_float(weights.scale)))
    offset = -source.zero_point * per_feature(steps.sum(contracted, dtype=jnp.int32))

    real_bias = None
    if bias is not None:
        real_bias = per_feature(dequantize(bias) if isinstance(bias, QTensor) else bias)
    if real_bias is not None and (rounds_bias or isinstance(bias, QTensor)):
        rounded = jnp.round(divide(*jnp.broadcast_arrays(real_bias, sum_scale)))
        codes = rounded.astype(jnp.int32)
        if isinstance(bias, QTensor):
            own = grid(bias.qparams, bias.shape)
            given = per_feature(bias.values.astype(jnp.int32) - own.zero_point)
            is_on_grid = jnp.isclose(per_feature(as_float(own.scale)), sum_scale, 1e-6, 0)
            codes = jnp.where(is_on_grid, given, codes)
        room = _INT32_MAX - _WIDEST_STEP * per_feature(abs(steps).sum(contracted, dtype=jnp.int32))
        fits = (abs(rounded) < 2.0**31) & (abs(codes) <= room)
        offset, real_bias = offset + jnp.where(fits, codes, 0), jnp.where(fits, 0, real_bias)

    rescale = None if target is None else numerics.prepare_rescale(sum_scale, target)
    return Epilogue(offset, per_feature(weights.zero_point), sum_scale, real_bias, target, rescale)


def finish(
    sums: Array,
    input_sums: Callable[[], Array],
    epilogue: Epilogue,
    function: Function | None,
    out_qparams: QParams | None,
    numerics: Numerics,
) -> QTensor | Array:
    """Add the bias, apply the activation and rescale. `input_sums` gives each output's Σ x."""
    epilogue = jax.tree.map(lambda leaf: lax.broadcast_to_rank(leaf, sums.ndim), epilogue)
    if epilogue.weight_zero is not None:
        # Weights are mostly symmetric, which a traced zero point shows only when it runs.
        shape = jax.eval_shape(input_sums).shape
        is_needed = jnp.any(epilogue.weight_zero != 0)
        totals = lax.cond(is_needed, input_sums, lambda: jnp.zeros(shape, jnp.int32))
        sums -= epilogue.weight_zero * totals
    if out_qparams is None or epilogue.target is None:
        return finish_reals(_reals(sums, epilogue), function, out_qparams, numerics)
    return wrap(_codes(sums, epilogue, numerics), out_qparams)


@jax.jit
def _reals(sums: Array, epilogue: Epilogue) -> Array:
    reals = pin(as_float(sums + epilogue.offset) * epilogue.sum_scale)
    return reals if epilogue.real_bias is None else pin(reals + epilogue.real_bias)


@functools.partial(jax.jit, static_argnums=2)
def _codes(sums: Array, epilogue: Epilogue, numerics: Numerics) -> Array:
    assert epilogue.target is not None
    total = sums + epilogue.offset
    return numerics.rescale(total, epilogue.rescale, epilogue.target, epilogue.real_bias)
