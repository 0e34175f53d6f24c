"""PT2E's conversions between floats and plain integer tensors.

The operators between them are floats' own. `integerize` later finds the integer op for each.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.core import checks
from jqnn.core.convert import dequantize, quantize
from jqnn.core.formats import MIN_BITS, code_range
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.interop.arrays import cast
from jqnn.interop.operators import Operator
from jqnn.interop.torch_in.steps import OpContext
from jqnn.numerics.exact import as_float
from jqnn.numerics.pytorch import Pt2e

_PT2E = "quantized_decomposed::"
_TYPES = ("int8", "uint8", "int16", "uint16", "int32")


class Conversion(NamedTuple):
    """What every form of quantize and dequantize comes to."""

    block: Sequence[Any]  # the shape of the values that share their parameters
    scale: Any
    zero_point: Any
    low: Any
    high: Any


def _per_tensor(x: Array, scale: Any, zero_point: Any, low: Any, high: Any, *_: Any) -> Conversion:
    return Conversion(x.shape, scale, zero_point, low, high)


def _per_channel(x: Array, scale: Any, zero_point: Any, axis: int, *rest: Any) -> Conversion:
    block = [1 if each == axis % x.ndim else size for each, size in enumerate(x.shape)]
    return Conversion(block, scale, zero_point, *rest[:2])


def _per_token(x: Array, scale: Any, zero_point: Any, low: int, high: int, *_: Any) -> Conversion:
    return Conversion((*[1] * (x.ndim - 1), x.shape[-1]), scale, zero_point, low, high)


def _per_group(x: Array, scale: Any, zero_point: Any, *rest: Any) -> Conversion:
    low, high, _, size = rest[:4]
    return Conversion((1, min(size, x.shape[-1])), scale, zero_point, low, high)


def _affine(_: Array, block: Any, scale: Any, zero_point: Any, *rest: Any) -> Conversion:
    return Conversion(block, scale, zero_point, *rest[1:3])


def _counts(x: Array, given: Conversion) -> tuple[Any, ...]:
    """How many blocks lie along each axis."""
    pairs = zip(x.shape, given.block, strict=True)
    return tuple(1 if n == size else n // size for n, size in pairs)


def _parameters(given: Conversion, shape: Sequence[Any]) -> list[Any]:
    return [
        0 if each is None else (each if checks.is_traced(each) else np.asarray(each)).reshape(shape)
        for each in (given.scale, given.zero_point)
    ]


def _spread(x: Array, given: Conversion) -> list[Array]:
    """The scale and the zero point as floats that broadcast against `x`."""
    counts = _counts(x, given)

    def spread(each: Any) -> Array:
        each = jnp.broadcast_to(as_float(each), counts)
        for axis, size in enumerate(given.block):
            each = each if 1 in (size, counts[axis]) else jnp.repeat(each, size, axis)
        return each

    return list(map(spread, _parameters(given, counts)))


def _bounds(given: Conversion, dtype: Any) -> tuple[int, int]:
    if checks.is_traced((given.low, given.high)):
        raise ValueError("its quant_min or quant_max is computed from the input")
    info = np.iinfo(dtype)
    low, high = (
        end if bound is None else int(np.asarray(bound).item())
        for bound, end in ((given.low, info.min), (given.high, info.max))
    )
    return low, high


def _width(given: Conversion, dtype: Any, *codes: Any) -> dict[str, Any]:
    """The `bits` and `narrow` for its range, if there are any and they hold all that is known."""
    low, high = _bounds(given, dtype)
    if checks.is_traced(given.zero_point):  # it may lie outside
        return {}
    known = (x for x in (given.zero_point, *codes) if x is not None and not checks.is_traced(x))
    if any(np.any(np.asarray(x) < low) or np.any(np.asarray(x) > high) for x in known):
        return {}
    for bits, narrow in itertools.product(range(MIN_BITS, np.iinfo(dtype).bits + 1), (False, True)):
        if code_range(dtype, bits, narrow) == (low, high):
            return {"bits": bits, "narrow": narrow}
    return {}


def _qparams(x: Array, given: Conversion, dtype: Any, width: dict[str, Any]) -> QParams:
    counts = _counts(x, given)
    varying = [axis for axis, count in enumerate(counts) if count != 1]
    blocked = [axis for axis in varying if given.block[axis] != 1]
    if not blocked and len(varying) < 2:
        shape, axis = [counts[axis] for axis in varying], next(iter(varying), None)
        scale, zero_point = _parameters(given, shape)
        return QParams(scale, zero_point, dtype, axis=axis, **width)
    axis = (blocked or varying)[0]
    if blocked and any(size != 1 for each, size in enumerate(given.block) if each != axis):
        raise ValueError(f"its blocks of shape {tuple(given.block)} span more than one axis")
    scale, zero_point = _parameters(given, counts)
    return QParams(scale, zero_point, dtype, axis=axis, block_size=given.block[axis], **width)


def _has_fractions(zero_point: Any) -> bool:
    return isinstance(zero_point, np.ndarray) and bool(np.any(zero_point % 1))


def _quantize(read: Callable[..., Conversion], call: OpContext, x: Any, *arguments: Any) -> Array:
    given, x = read(x, *arguments), as_float(x)
    bounds = _bounds(given, call.dtype)
    if checks.is_traced((given.scale, given.zero_point)) or _has_fractions(given.zero_point):
        # No integer op can end with such parameters, and every exporter can write these steps.
        scale, zero_point = _spread(x, given)
        return jnp.clip(jnp.round(x * (1 / scale)) + zero_point, *bounds).astype(call.dtype)
    width = _width(given, call.dtype)
    codes = quantize(x, _qparams(x, given, call.dtype, width), numerics=Pt2e.name).values
    return codes if width else jnp.clip(codes, *np.array(bounds, call.dtype))


def _dequantize(read: Callable[..., Conversion], call: OpContext, x: Any, *arguments: Any) -> Array:
    given = read(x, *arguments)
    if _has_fractions(given.zero_point):  # as those of an embedding table have
        scale, zero_point = _spread(x, given)
        return (dequantize(QTensor(x, QParams(1.0, 0, x.dtype))) - zero_point) * scale
    qparams = _qparams(x, given, x.dtype, _width(given, x.dtype, x))
    return dequantize(QTensor(x, qparams), call.dtype)


def _ends(x: Array, axis: int | None) -> tuple[Array, Array]:
    """The range of the values, which always holds 0."""
    least, most = (reduce(x, axis, keepdims=axis is not None) for reduce in (jnp.min, jnp.max))
    return jnp.minimum(least, 0), jnp.maximum(most, 0)


def _choose(_: OpContext, x: Array, low: int, high: int, smallest: float, dtype: str) -> Any:
    least, most = _ends(x, None)
    scale = jnp.maximum(((most - least) / (high - low)).astype(np.float32), smallest)
    zero_point = jnp.clip(low - jnp.round(least / scale), low, high)
    return scale.reshape(1), zero_point.reshape(1)


def _choose_symmetric(
    _: OpContext, x: Array, low: int, high: int, smallest: float, dtype: str
) -> Any:
    scale = jnp.maximum((abs(x).max() / ((high - low) / 2)).astype(np.float32), smallest)
    return scale.reshape(1), jnp.full(1, 128 if dtype == "uint8" else 0)


def _choose_per_token(call: OpContext, x: Array, _: str) -> Any:
    scale = jnp.maximum(abs(x).max(-1, keepdims=True).astype(call.dtype), 1e-5) / 127
    return scale, jnp.zeros_like(scale)


def _choose_per_token_asymmetric(_: OpContext, x: Array, dtype: str) -> Any:
    """The zero point comes from the end that lies further from 0. It is always one of int8."""
    least, most = _ends(x, -1)
    scale = jnp.maximum((most - least) / 255, np.finfo(np.float32).eps)
    below, above = least / scale, most / scale
    zero_point = jnp.where((below - 128) + (above + 127) > 0, -128 - below, 127 - above)
    return scale, jnp.round(jnp.clip(zero_point, -128, 127))


def _rows(verb: str, function: Callable[..., Array], setting: str) -> dict[str, Operator]:
    def row(read: Callable[..., Conversion], note: str = "", type_of: str = "dtype") -> Operator:
        return Operator(functools.partial(function, read), note, {type_of: _TYPES})

    ties = "A value within float rounding of a tie can be one step off." * (verb == "quantize")
    return {
        f"{_PT2E}{verb}_per_tensor": row(_per_tensor),
        f"{_PT2E}{verb}_per_channel": row(_per_channel),
        f"{_PT2E}{verb}_per_token": row(_per_token, ties),
        f"{_PT2E}{verb}_per_channel_group": row(_per_group, ties),
        f"torchao::{verb}_affine": row(_affine, "Blocks lie along one axis.", setting),
    }


# Applied to constants, these stay steps of the model, or its weights would become floats.
DEQUANTIZERS = _rows("dequantize", _dequantize, "input_dtype")
# These widen float32 scales to float64 at the end, which jqnn leaves out.
CHOOSERS = {
    f"{_PT2E}choose_qparams": Operator(_choose),
    f"{_PT2E}choose_qparams_symmetric": Operator(_choose_symmetric),
    f"{_PT2E}choose_qparams_per_token": Operator(_choose_per_token),
    f"{_PT2E}choose_qparams_per_token_asymmetric": Operator(_choose_per_token_asymmetric),
    f"{_PT2E}_choose_qparams_per_token_asymmetric_impl": Operator(_choose_per_token_asymmetric),
}
CONVERSIONS = {**_rows("quantize", _quantize, "output_dtype"), **DEQUANTIZERS}
OPERATORS = {
    **CONVERSIONS,
    **CHOOSERS,
    f"{_PT2E}convert_element_type": Operator(lambda call, x, _: cast(x, call.dtype)),
}
