"""Checks and normalization of the arguments that several ops share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import Array, lax

from jqnn._util import lookup
from jqnn.core import checks
from jqnn.core.convert import exceeds_16_bits
from jqnn.core.formats import require_integer
from jqnn.core.layout import Layout
from jqnn.core.qparams import QParams, fitted, grid, is_uniform, require_qparams, with_axis
from jqnn.core.qtensor import QTensor, require_qtensor
from jqnn.kernels.windows import Pairs
from jqnn.numerics.base import Grid
from jqnn.numerics.exact import as_float


def per_axis(name: str, value: Any, rank: int) -> tuple[int, ...]:
    """One positive integer for each spatial axis."""
    sizes = tuple(value) if isinstance(value, Sequence | np.ndarray) else (value,) * rank
    if len(sizes) != rank:
        raise ValueError(f"{name}={value!r} needs one entry for each of {rank} spatial axes")
    return tuple(checks.size(name, size, minimum=1) for size in sizes)


def padding_pairs(
    padding: Any, space: Sequence[int], extents: Sequence[int], strides: Sequence[int]
) -> Pairs:
    """The padding before and after each spatial axis."""
    if isinstance(padding, str):
        kinds = {kind: kind for kind in ("VALID", "SAME", "SAME_LOWER")}
        kind = lookup("padding", padding.upper(), kinds)
        return tuple(lax.padtype_to_pads(space, extents, strides, kind))
    entries = tuple(padding) if isinstance(padding, Sequence) else (padding,) * len(space)
    pairs = [tuple(entry) if isinstance(entry, Sequence) else (entry, entry) for entry in entries]
    if len(pairs) != len(space) or any(len(pair) != 2 for pair in pairs):
        raise ValueError(
            f"padding={padding!r} needs a number or a (before, after) pair "
            f"for each of {len(space)} spatial axes"
        )
    return tuple((checks.integer("padding", a), checks.integer("padding", b)) for a, b in pairs)


def narrow_codes(name: str, q: Any, most_bits: int) -> QTensor:
    """`q`, once its codes are known to be narrow enough for an op's integer sums."""
    if require_qtensor(name, q).qparams.format.bits > most_bits:
        raise TypeError(f"{name} must have codes of at most {most_bits} bits, got {q.dtype}")
    return q


def codes_or_floats(name: str, x: Any) -> QTensor | Array:
    """The first operand of a contraction. Bare integers would be codes without parameters."""
    if isinstance(x, QTensor):
        return x
    if not checks.is_float(x if isinstance(x, Array) else checks.numbers(name, x)):
        raise TypeError(f"{name} must be a QTensor or floats, got {checks.brief(x)}")
    return checks.real_array(name, x)


def has_levels(*qparams: QParams | None) -> bool:
    """Whether any has a non-integer format, in which case an op works on real values."""
    return any(isinstance(each, QParams) and not each.format.is_integer for each in qparams)


def varies(q: QTensor, axis: int) -> bool:
    """Whether the values along `axis` may have different parameters."""
    if is_uniform(q.qparams):
        return False
    if q.qparams.block_size is None and not q.qparams.stack_shape:  # a layout reshapes each leaf
        return q.qparams.scale.size != 1 and (axis - q.qparams.axis) % q.ndim == 0  # type: ignore[operator]
    return Layout.of(q.qparams, q.shape).varies(axis)


def require_uniform(name: str, q: QTensor, axes: Sequence[int]) -> None:
    """Raise unless all values along `axes` share their parameters."""
    for axis in axes:
        if varies(q, axis):
            raise ValueError(
                f"{name} must have the same parameters all along axis {axis}, got {q.qparams}. "
                "Quantize it per tensor or, for a stack of tensors, use jax.vmap"
            )


def output_grid(out_qparams: QParams | None, shape: tuple[int, ...]) -> Grid | None:
    """The grid that an op's integer arithmetic rounds to, if it has one."""
    if out_qparams is None:
        return None
    fitting = fitted(out_qparams, shape, "out_qparams")
    require_integer("out_qparams", fitting.dtype)
    if exceeds_16_bits(fitting):
        raise TypeError(f"out_qparams must have codes of at most 16 bits, got {fitting.dtype}")
    return grid(fitting, shape)


def require_rescalable(inputs: Sequence[Any], out: Any, *, adds: bool = False) -> None:
    """Raise if the op's multiplier would leave float32. Each argument has a `scale`, or is None.

    The inputs' scales multiply, unless the op `adds`.
    """
    if checks.is_traced([each.scale for each in (*inputs, out) if each is not None]):
        return
    scales = [float(np.asarray(each.scale).astype(np.float64).max(initial=0)) for each in inputs]
    unit = max(scales) if adds else math.prod(scales)
    step = 1.0 if out is None else np.asarray(out.scale).astype(np.float64).min(initial=np.inf)
    # A sum of scaled codes cancels, so it needs far more room than a product does.
    most, info = 2.0**64 if adds and out is not None else 2.0**127, np.finfo(np.float32)
    is_lost = out is not None and unit < float(info.tiny) and unit * 2**31 > step
    if is_lost or unit > float(info.max) or unit / step > most:
        given = " and ".join(f"{scale:.3g}" for scale in scales)
        result = "" if out is None else f" and out_qparams.scale={step:.3g}"
        raise ValueError(f"the inputs' scales {given}{result} give a multiplier outside float32")


def parameter(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    """A number, or an array that broadcasts against the last axes of `shape`, as float32."""
    array = as_float(checks.real_array(name, value))
    sizes = zip(reversed(array.shape), reversed(shape), strict=False)
    if array.ndim > len(shape) or any(given not in (1, size) for given, size in sizes):
        raise ValueError(f"{name} has shape {array.shape}, which does not broadcast to {shape}")
    return lax.broadcast_to_rank(array, len(shape)) if array.ndim else array


def spatial_rank(name: str, q: QTensor) -> int:
    return array_rank(name, require_qtensor(name, q))


def array_rank(name: str, x: QTensor | Array) -> int:
    """How many spatial axes codes or floats have."""
    checks.shape(name, x, (None, None, ..., None), "(batch, *space, channels)")
    return x.ndim - 2


def in_channels_last(
    op: Callable[[QTensor, Any], Any], x: QTensor, out_qparams: QParams | None, channels_first: bool
) -> Any:
    """`op(x, out_qparams)` for an op that takes and gives `(batch, *space, channels)`."""
    if not channels_first:
        return op(x, out_qparams)
    rank = array_rank("x", x) if isinstance(x, Array) else spatial_rank("x", x)
    order = [0, *range(2, rank + 2), 1]
    if out_qparams is not None and not is_uniform(require_qparams("out_qparams", out_qparams)):
        if out_qparams.axis is None or out_qparams.block_size is not None:
            raise ValueError(
                f"channels_first needs out_qparams per tensor or per axis, got {out_qparams}"
            )
        axis = checks.axis_index("out_qparams.axis", out_qparams.axis, x.ndim)
        out_qparams = with_axis(out_qparams, order.index(axis))
    return op(x.transpose(order), out_qparams).transpose([order.index(a) for a in range(x.ndim)])
