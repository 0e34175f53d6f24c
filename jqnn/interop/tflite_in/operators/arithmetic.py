"""Elementwise operators of several tensors, which broadcast."""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jqnn.interop.arrays import same_rank
from jqnn.interop.tflite_in.operators.fixed import bit_length, multiplier, reciprocal
from jqnn.interop.tflite_in.step import LITERT, Step, has_open_sizes
from jqnn.numerics.fixed_point import multiply, shift_right
from jqnn.numerics.tables import is_near_power


def plain(name: str, step: Step) -> Any:
    """NumPy's function of that name. Codes are taken as they are."""
    return step.clamped(getattr(step.xp, name)(*same_rank(*step.values)))


def combine(op: str, name: str, step: Step) -> Any:
    if not step.has_codes:
        return plain(name, step)
    if op == "mul" and step.tensor(0).type == "int16" and not step.has_wide_codes:
        # This kernel takes fractions of 15 bits to fractions of 7, and reads no scale.
        a, b = same_rank(step.centred(0), step.centred(1))
        return step.codes(shift_right(multiply(a, b, bits=16), 8))
    if op != "mul" and step.has_wide_codes and step.option("pot_scale_int16"):
        scales = [step.tensor(0).scale, step.tensor(1).scale, step.out.scale]
        *given, wanted = powers = [round(math.log2(scale)) for scale in scales]
        # The runtime refuses other powers of two, for which the general form serves.
        if all(map(is_near_power, scales, powers)) and max(given) == wanted:
            a, b = (
                shift_right(step.centred(i), min(wanted - power, 30))
                for i, power in enumerate(given)
            )
            return step.codes(getattr(jnp, name)(*same_rank(a, b)))
    return LITERT.combine(op, step.q(0), step.q(1), step.out.qparams, activation=step.clamp)


def add_n(step: Step) -> Array:
    return functools.reduce(jnp.add, step.values)


def _note_divisor(step: Step) -> None:
    if step.dtype.kind != "f" and not has_open_sizes(step.given[1]):
        step.faults.note_divisor(step.centred(1) if step.has_codes else step[1])


def floored(name: str, step: Step) -> Any:
    _note_divisor(step)
    return plain(name, step)


def divide(step: Step) -> Array:
    _note_divisor(step)
    if step.is_constant and any(map(has_open_sizes, step.values)):
        return plain("floor_divide", step)
    if step.dtype.kind == "f":
        return plain("divide", step)
    if not step.has_codes:
        return step.clamped(lax.div(*same_rank(step[0], step[1])))
    a, b = same_rank(step.centred(0), step.centred(1))
    a, inverse = jnp.where(b < 0, -a, a), reciprocal(jnp.abs(b))
    headroom = 31 - bit_length(jnp.abs(a) - (a < 0).astype(jnp.int32))
    ratio = float(step.tensor(0).scale) / (float(step.tensor(1).scale) * float(step.out.scale))
    # Below this, the runtime's last shift can pass 31 bits, which C leaves undefined.
    if ratio < 2 ** (8 * step.dtype.itemsize - 2):
        step.inexact.append(step.node)
    factor = multiplier(ratio)
    quotient = multiply(multiply(a << headroom, inverse.mantissa), factor.mantissa)
    shift = headroom - inverse.shift - factor.shift
    return step.codes(jnp.where(shift > 31, 0, shift_right(quotient, jnp.clip(shift, 0, 31))))


def squared_difference(step: Step) -> Array:
    if not step.has_codes:
        return jnp.square(plain("subtract", step))
    scales = [float(step.tensor(index).scale) for index in (0, 1)]
    common = 2 * max(scales)
    a, b = same_rank(*(multiplier(scales[i] / common)(step.centred(i) << 7) for i in (0, 1)))
    return step.codes(multiplier(common, common, 2**-14, over=step.out.scale)(jnp.square(a - b)))


def prelu(step: Step) -> Array:
    if not step.has_codes:
        x, slope = same_rank(step[0], step[1])
        return jnp.where(x >= 0, x, x * slope)
    x, slope = same_rank(step.centred(0), step.centred(1))
    scale, slope_scale, out_scale = step.tensor(0).scale, step.tensor(1).scale, step.out.scale
    positive = multiplier(scale, over=out_scale)(x)
    negative = multiplier(scale, slope_scale, over=out_scale)(x * slope)
    return step.codes(jnp.where(x >= 0, positive, negative))


def compare(name: str, step: Step) -> Any:
    if step.tensor(0).type not in ("int8", "uint8", "int16") or not step.tensor(0).is_quantized:
        return plain(name, step)
    # The kernel rounds real values to units of 1/256, or for int16 to 2**-13 of the larger scale.
    scales, unit, shift = [step.tensor(i).scale for i in (0, 1)], 1.0, 8
    if step.tensor(0).type == "int16":
        unit, shift = 2 * float(max(scales)), 14
    sides = (multiplier(scales[i], over=unit)(step.centred(i) << shift) for i in (0, 1))
    return getattr(jnp, name)(*same_rank(*sides))


def select(step: Step) -> Array:
    """A vector of conditions picks whole rows."""
    condition, rank = step[0], step[1].ndim
    rows = condition.reshape(condition.shape + (1,) * (rank - condition.ndim))
    return step.xp.where(rows, step[1], step[2])
