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
from jqnn.core.convert import to_reals
from jqnn.core.qparams import grid
from jqnn.core.qtensor import QTensor, loose
from jqnn.kernels.lanes import any_in_batch, materialized, per_channel
from jqnn.kernels.reductions import SAFE_DEPTH
from jqnn.numerics import host
from jqnn.numerics.base import Grid, Numerics, Rescale, RescaleInputs
from jqnn.numerics.exact import as_float, pin, product
from jqnn.numerics.platforms import if_cpu
from jqnn.ops.arguments import narrow_codes, require_rescalable, require_uniform
from jqnn.ops.functions import OutputStage, integer_target
from jqnn.ops.products.totals import INT32_MAX, WIDEST_STEP, Totals


class Epilogue(NamedTuple):
    offset: Array  # int32: the bracket above
    weight_zero: Array | None  # None if it is known to be 0
    sum_scale: Array  # the real value of one unit of the sums
    real_bias: Array | None  # the part of the bias that is not in `offset`
    target: Grid | None  # None if the result passes through real values
    rescale: Any
    is_asymmetric: Array | None = None  # None unless only a run can show it


def signed(codes: Array) -> Array:
    """8-bit codes as int8, the only type with a fast kernel. uint8 moves down by 128."""
    if codes.dtype == jnp.int8:
        return codes
    return lax.bitcast_convert_type(codes ^ np.uint8(128), jnp.int8)


def signed_zero(source: Grid) -> Array:
    """The zero point of `signed` codes."""
    return source.zero_point - 128 * (source.dtype == jnp.uint8)


def checked_weights(w: Any, is_trusted: bool = False) -> QTensor:
    require_uniform("w", narrow_codes("w", w, 8), range(w.ndim - 1))
    if not (is_trusted and checks.is_traced(w)) and can_overflow(w):
        raise ValueError(
            f"w has shape {w.shape}: a sum of {math.prod(w.shape[:-1])} products could overflow "
            "int32. Split the contraction and add the parts"
        )
    return w


def can_overflow(w: QTensor) -> bool:
    """Whether some input makes a sum pass int32. Traced weights are taken at their worst."""
    depth = math.prod(w.shape[:-1])
    if not isinstance(depth, int) and w.ndim == 2:
        return False  # `linear` splits a symbolic depth when it runs
    if depth <= SAFE_DEPTH:
        return False
    if checks.is_traced(w):
        return True
    zero_point = np.round(np.asarray(w.qparams.zero_point)).astype(np.int16).reshape(1, -1)
    steps = np.abs(np.asarray(w.values).reshape(-1, w.shape[-1]) - zero_point)
    return bool(steps.sum(0, dtype=np.int64).max(initial=0) * WIDEST_STEP > INT32_MAX)


def checked_bias(bias: Any, features: int) -> QTensor | Array | None:
    if bias is None:
        return None
    if isinstance(bias, QTensor):
        checked: QTensor | Array = bias
    elif hasattr(bias, "dtype") and checks.is_integer(bias):
        raise TypeError(f"bias must be floats or a QTensor, got {checks.brief(bias)}")
    else:
        checked = as_float(checks.real_array("bias", bias))
    checks.shape("bias", checked, (features,))
    return checked


def bias_reals(bias: Any, features: int) -> Array:
    checked = checked_bias(bias, features)
    if checked is None:
        return jnp.zeros(features, jnp.float32)
    return to_reals(checked) if isinstance(checked, QTensor) else checked


def of_reals(y: Array, bias: Any, stage: OutputStage) -> QTensor | Array:
    """`finish` for a product that is already in real values."""
    if bias is not None:
        y += lax.broadcast_to_rank(bias_reals(bias, y.shape[-1]), y.ndim)
    return stage.of_reals(y)


def prepare(
    source: Grid,
    w: QTensor,
    bias: Any,
    out: Grid | None,
    stage: OutputStage,
    *,
    groups: int = 1,
    is_transposed: bool = False,
) -> Epilogue:
    """Everything that `finish` needs. `source` is the grid of the input."""
    w, bias = checked_weights(w, stage.trusts_weights), checked_bias(bias, w.shape[-1])
    require_rescalable([source, w.qparams], out)
    target = integer_target(out, stage.function, stage.numerics)
    coarsest = coarsest_unit(out, target, stage)
    totals, features = Totals.of(w), w.shape[-1]
    given = source, totals, loose(bias) if isinstance(bias, QTensor) else bias, coarsest
    on_host = totals.codes is None and host.is_per_channel((given, out, target), features)
    terms = functools.partial(
        _terms, out_rank=0 if out is None else out.scale.ndim, numerics=stage.numerics
    )
    offset, x_scale, w_scale, sum_scale, real_bias, weight_zero = (
        host.at_common_length(terms, features, *given) if on_host else terms(*given)
    )
    if is_known_to_be(w.qparams.zero_point, 128 * (w.qparams.format.codes == jnp.uint8)):
        weight_zero = None
    if is_known_to_be(real_bias, 0):
        real_bias = None
    layer = RescaleInputs(
        *(x_scale, w_scale, sum_scale, real_bias, weight_zero),
        window=w.shape[:-2],
        groups=groups,
        is_depthwise=groups > 1 and w.shape[-2:] == (1, groups),
        is_transposed=is_transposed,
        per_channel=w.qparams.axis is not None,
        reach=totals.reach(offset, signed_zero(jax.device_get(source))) if on_host else None,
    )
    if not on_host:
        rescale = target and _rescale(layer, target, stage.numerics)
        tested = weight_zero != 0 if checks.is_traced(weight_zero) else None
        return Epilogue(offset, weight_zero, sum_scale, real_bias, target, rescale, tested)
    rescale = target and host.at_common_length(
        stage.numerics.prepare_rescale, features, layer, target
    )
    return host.beside(w.data, Epilogue(offset, weight_zero, sum_scale, real_bias, target, rescale))


def coarsest_unit(out: Grid | None, target: Grid | None, stage: OutputStage) -> Any:
    """The largest unit of the sums to which a float bias may be rounded, or None."""
    if stage.within_step:
        return target and as_float(target.scale)
    return None if out is None else np.float32(np.inf)


def is_known_to_be(array: Any, value: int) -> bool:
    return not checks.is_traced(array) and bool(np.all(np.asarray(array) == value))


@jax.jit(static_argnums=(4, 5))
def _terms(
    source: Grid,
    w: Totals,
    bias: QTensor | Array | None,
    coarsest: Array | None,
    out_rank: int,
    numerics: Numerics,
) -> tuple[Any, ...]:
    """A float bias joins the sums where their unit is at most `coarsest`, if the runtime's does."""
    weights, features, rank = w.grid, len(w.sums), max(1, source.scale.ndim, out_rank)

    def per_feature(array: Array) -> Array:
        return lax.broadcast_to_rank(jnp.broadcast_to(array.reshape(-1), (features,)), rank)

    x_scale, w_scale = as_float(source.scale), per_feature(weights.scale)
    sum_scale, offset = product(x_scale, w_scale), -signed_zero(source) * per_feature(w.sums)

    real_bias = (
        None if bias is None else per_feature(to_reals(bias) if isinstance(bias, QTensor) else bias)
    )
    rounded = None if real_bias is None else numerics.bias_steps(real_bias, sum_scale)
    if real_bias is not None and rounded is not None:
        codes, joins = rounded.astype(jnp.int32), coarsest is not None and sum_scale <= coarsest
        if isinstance(bias, QTensor):
            own = grid(bias.qparams, bias.shape)
            is_on_grid = jnp.isclose(per_feature(as_float(own.scale)), sum_scale, 1e-6, 0)
            codes = jnp.where(is_on_grid, per_feature(own.steps(bias.values)), codes)
            joins |= is_on_grid
        joins &= (abs(rounded) < 2.0**31) & w.have_room_for(abs(codes))
        offset, real_bias = offset + jnp.where(joins, codes, 0), jnp.where(joins, 0, real_bias)
    return offset, x_scale, w_scale, sum_scale, real_bias, per_feature(signed_zero(weights))


@jax.jit(static_argnums=2)
def _rescale(layer: RescaleInputs, target: Grid, numerics: Numerics) -> Rescale:
    return numerics.prepare_rescale(layer, target)


def finish(
    sums: Array, input_sums: Callable[[], Array], epilogue: Epilogue, stage: OutputStage
) -> QTensor | Array:
    """Add the bias, apply the activation and rescale. `input_sums` gives each output's Σ x."""
    # Unless they are materialized, XLA computes each channel's terms again for every position.
    epilogue = jax.tree.map(
        lambda leaf: lax.broadcast_to_rank(leaf, sums.ndim), materialized(epilogue)
    )
    has_codes = stage.out_qparams is not None and epilogue.target is not None
    last = _sums if stage.keeps_sums else _codes if has_codes else _reals

    def symmetric() -> Array:
        return last(sums, epilogue)

    def asymmetric() -> Array:
        return last(sums - epilogue.weight_zero * input_sums(), epilogue)

    if epilogue.weight_zero is None:
        y = symmetric()
    elif (flags := epilogue.is_asymmetric) is None:
        y = asymmetric()
    else:
        # Weights are mostly symmetric, which a traced zero point shows only when it runs. An
        # accelerator would have to wait for its host to take that branch.
        y = if_cpu(lambda: lax.cond(any_in_batch(flags), asymmetric, symmetric), asymmetric)
    if stage.keeps_sums:
        return y
    return QTensor(y, stage.out_qparams) if has_codes else stage.of_reals(y)  # type: ignore[arg-type]


def _sums(sums: Array, epilogue: Epilogue) -> Array:
    return sums + epilogue.offset


@jax.jit
def _reals(sums: Array, epilogue: Epilogue) -> Array:
    reals = product(sums + epilogue.offset, epilogue.sum_scale)
    return reals if epilogue.real_bias is None else pin(reals + epilogue.real_bias)


@jax.jit
def _codes(sums: Array, epilogue: Epilogue) -> Array:
    def codes(sums: Array, own: Epilogue) -> Array:
        return own.rescale.codes(sums + own.offset, own.target)

    return per_channel(codes, sums, epilogue)
