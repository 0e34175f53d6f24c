"""Contractions of 16-bit codes, for a runtime that rounds sums of 64 bits.

Each byte of one operand meets each byte of the other in the 8-bit kernels. Those int32 sums and the
bias are added in two words, so JAX's 64-bit mode is not needed.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.core import checks
from jqnn.core.convert import to_reals
from jqnn.core.formats import code_range
from jqnn.core.qparams import QParams, grid, rounded_zero_point
from jqnn.core.qtensor import QTensor, loose
from jqnn.kernels.lanes import materialized, per_channel
from jqnn.numerics import host, wide
from jqnn.numerics.base import Grid, Numerics, RescaleInputs
from jqnn.numerics.exact import as_float, pin, product, ratio
from jqnn.ops.arguments import require_rescalable, require_uniform
from jqnn.ops.functions import OutputStage, integer_target
from jqnn.ops.products import epilogue

_LARGEST_BIAS = 2.0**46  # its product with a multiplier of 15 bits stays within int64


class WideEpilogue(NamedTuple):
    parts: tuple[epilogue.Epilogue, ...]  # one for each pair of bytes
    bias: wide.Words  # in units of the sums
    sum_scale: Array
    real_bias: Array | None  # the part of the bias that is not in `bias`
    target: Grid | None
    rescale: Any


def is_wide(*operands: QTensor | Grid) -> bool:
    return any(
        (x.dtype if isinstance(x, Grid) else x.qparams.format.codes).itemsize == 2 for x in operands
    )


def prepare(
    source: Grid, w: QTensor, bias: Any, out: Grid | None, stage: OutputStage
) -> WideEpilogue:
    """As `epilogue.prepare`."""
    require_uniform("w", w, range(w.ndim - 1))
    require_rescalable([source, w.qparams], out)
    features, numerics = w.shape[-1], stage.numerics
    bias = epilogue.checked_bias(bias, features)
    with jax.ensure_compile_time_eval():
        zeros = _split(source.zero_point.astype(source.dtype))
        sources = [source.replace(zero_point=z.astype(jnp.int32), dtype=z.dtype) for z in zeros]
        pairs = list(itertools.product(sources, _bytes(w)))
    parts = tuple(epilogue.prepare(*pair, None, None, _raw(stage)) for pair in pairs)

    target = integer_target(out, stage.function, numerics)
    rank = max(1, source.scale.ndim, 0 if out is None else out.scale.ndim)
    given = (
        (source.scale, w.qparams.scale, out and out.scale),
        loose(bias) if isinstance(bias, QTensor) else bias,
        np.array(stage.low_bias or 0, np.uint32),
        epilogue.coarsest_unit(out, target, stage),
    )
    on_host = host.is_per_channel((given, target), features)

    def call(function: Callable[..., Any], *operands: Any) -> Any:
        if on_host:
            return host.at_common_length(function, features, *operands)
        return function(*operands)

    terms = functools.partial(_terms, rank=rank, numerics=numerics)
    x_scale, w_scale, sum_scale, words, real_bias = call(terms, *given)
    if epilogue.is_known_to_be(real_bias, 0):
        real_bias = None
    layer = RescaleInputs(
        *(x_scale, w_scale, sum_scale, real_bias, None),
        window=w.shape[:-2],
        groups=1,
        is_depthwise=False,
        is_transposed=False,
        per_channel=w.qparams.axis is not None,
        has_wide_weights=is_wide(w),
    )
    rescale = numerics.prepare_rescale if stage.wraps else numerics.prepare_wide_rescale
    rest = words, sum_scale, real_bias, target, target and call(rescale, layer, target)
    return WideEpilogue(parts, *(host.beside(w.data, rest) if on_host else rest))


@jax.jit(static_argnames=("rank", "numerics"))
def _terms(
    scales: tuple[Array, Array, Array | None],
    bias: QTensor | Array | None,
    low_bias: Array,
    coarsest: Array | None,
    *,
    rank: int,
    numerics: Numerics,
) -> tuple[Any, ...]:
    """Codes whose scale is that of the sums, times a power of two, join them as they are."""

    def per_feature(array: Array) -> Array:
        return lax.broadcast_to_rank(array.reshape(-1), rank)

    x_scale, w_scale = as_float(scales[0]), per_feature(as_float(scales[1]))
    sum_scale = product(x_scale, w_scale)
    if bias is None:
        nothing = jnp.zeros(sum_scale.shape, jnp.uint32)
        return x_scale, w_scale, sum_scale, (nothing, nothing), None
    reals = per_feature(to_reals(bias) if isinstance(bias, QTensor) else bias)
    steps: Any = numerics.bias_steps(reals, sum_scale)
    joins = coarsest is not None and sum_scale <= coarsest
    # The runtime takes a multiplier below 2**-32 for 0, which would lose a bias past int32.
    is_kept = scales[2] is not None and sum_scale * 2.0**31 >= as_float(scales[2])
    joins &= (abs(steps) < 2.0**31) | (is_kept & (abs(steps) < _LARGEST_BIAS))
    shift = jnp.clip(wide.frexp(abs(steps))[1] - 31, 0, 31)
    codes = (steps * _power_of_two(-shift)).astype(jnp.int32)
    if isinstance(bias, QTensor):
        own = grid(bias.qparams, bias.shape)
        factor = ratio(per_feature(own.scale), sum_scale)
        power = jnp.clip(wide.frexp(factor * 1.5)[1] - 1, 0, 32)
        is_on_grid = jnp.isclose(factor, _power_of_two(power), 1e-6, 0)
        codes = jnp.where(is_on_grid, per_feature(own.steps(bias.values)), codes)
        shift, joins = jnp.where(is_on_grid, power, shift), joins | is_on_grid
    high, low = wide.widened(jnp.where(joins, codes, 0), shift)
    words = high, low | per_feature(low_bias)
    return x_scale, w_scale, sum_scale, words, jnp.where(joins, 0, reals)


def _power_of_two(exponent: Array) -> Array:
    return lax.bitcast_convert_type(exponent + 127 << 23, jnp.float32)


def contract(
    sums_of: Callable[..., Any], x: QTensor, w: QTensor, prepared: WideEpilogue, stage: OutputStage
) -> QTensor | Array:
    """The whole op. `sums_of(x, w, prepared, stage)` is the same op of 8-bit codes."""
    pairs = itertools.product(enumerate(_bytes(x)), enumerate(_bytes(w)))
    sums, shifts = [], []
    for ((i, a), (j, b)), part in zip(pairs, prepared.parts, strict=True):
        sums.append(sums_of(a, b, part, _raw(stage)))
        shifts.append(8 * (i + j))
    own = jax.tree.map(
        lambda leaf: lax.broadcast_to_rank(leaf, sums[0].ndim),
        materialized(prepared._replace(parts=())),
    )
    has_codes = stage.out_qparams is not None and own.target is not None
    y = _finish(sums, own, _Result(tuple(shifts), stage.wraps, stage.keeps_sums, has_codes))
    if stage.keeps_sums:
        return y
    return QTensor(y, stage.out_qparams) if has_codes else stage.of_reals(y)  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class _Result:
    shifts: tuple[int, ...]
    wraps: bool
    is_sums: bool
    is_codes: bool


@jax.jit(static_argnums=2)
def _finish(sums: list[Array], prepared: WideEpilogue, result: _Result) -> Array:
    def finish(sums: list[Array], own: WideEpilogue) -> Array:
        total = functools.reduce(wide.add, map(wide.widened, sums, result.shifts), own.bias)
        low = wide.signed(total[1])
        if result.is_sums:
            return low
        if result.is_codes:
            return own.rescale.codes(low if result.wraps else total, own.target)
        reals = product(low if result.wraps else wide.as_real(total), own.sum_scale)
        return reals if own.real_bias is None else pin(reals + own.real_bias)

    return per_channel(finish, sums, prepared)


def _raw(stage: OutputStage) -> OutputStage:
    return OutputStage(None, None, stage.numerics, False, True, stage.trusts_weights)


def _split(codes: Array) -> list[Array]:
    """The bytes of codes, lowest first. Only the highest has a sign."""
    if codes.dtype.itemsize == 1:
        return [codes]
    top = jnp.int8 if codes.dtype == jnp.int16 else jnp.uint8
    return [(codes & 255).astype(jnp.uint8), (codes >> 8).astype(top)]


def _bytes(q: QTensor) -> list[QTensor]:
    """Tensors whose steps, as digits in base 256, are those of `q`."""
    if not is_wide(q):
        return [q]
    (scale, zero, bits), (_, axis, block, _, rank) = q.qparams.tree_flatten()
    with jax.ensure_compile_time_eval():
        if checks.is_float(zero):
            ends = code_range(q.qparams.dtype, bits, q.qparams.narrow)
            zero = rounded_zero_point(zero, *ends).astype(q.values.dtype)
        zeros, bits = _split(zero), jnp.full_like(bits, 8)
    return [
        QTensor(
            codes, QParams.tree_unflatten((z.dtype, axis, block, False, rank), (scale, z, bits))
        )
        for codes, z in zip(_split(q.values), zeros, strict=True)
    ]
