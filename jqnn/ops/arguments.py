"""Arguments that several ops share, normalized once at the door."""

from collections.abc import Sequence
from typing import Any

from jax import lax

from jqnn._util import lookup
from jqnn.core import checks
from jqnn.core.qparams import QParams, fitted, grid
from jqnn.core.qtensor import QTensor, require_qtensor
from jqnn.kernels.windows import Pairs
from jqnn.numerics.base import Grid

PerAxis = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]


def per_axis(name: str, value: Any, rank: int) -> tuple[int, ...]:
    """One positive integer for each spatial axis."""
    sizes = tuple(value) if isinstance(value, Sequence) else (value,) * rank
    if len(sizes) != rank:
        raise ValueError(f"{name}={value!r} needs one entry for each of {rank} spatial axes")
    return tuple(checks.integer(name, size, minimum=1) for size in sizes)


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
    if require_qtensor(name, q).dtype.itemsize * 8 > most_bits:
        raise TypeError(f"{name} must have codes of at most {most_bits} bits, got {q.dtype}")
    return q


def require_uniform(name: str, q: QTensor, axes: Sequence[int]) -> None:
    """Raise unless all values along `axes` share their parameters."""
    shape = grid_shape(q)
    for axis in axes:
        if shape[axis] != 1:
            raise ValueError(
                f"{name} must have the same parameters all along axis {axis}, got {q.qparams}. "
                "Quantize it per tensor or, for a stack of tensors, use jax.vmap"
            )


def grid_shape(q: QTensor) -> tuple[int, ...]:
    """The shape of the parameters of `q`, as they broadcast against it."""
    qparams = q.qparams
    if qparams.block_size is not None:
        return qparams.scale.shape
    shape = [*qparams.stack_shape] + [1] * (q.ndim - len(qparams.stack_shape))
    if qparams.axis is not None:
        shape[qparams.axis] = qparams.scale.shape[-1]
    return tuple(shape)


def output_grid(out_qparams: QParams | None, shape: tuple[int, ...]) -> Grid | None:
    """The grid that an op's integer arithmetic rounds to, if it has one."""
    if out_qparams is None:
        return None
    fitting = fitted(out_qparams, shape, "out_qparams")
    if fitting.dtype.itemsize > 2:
        raise TypeError(f"out_qparams must have codes of at most 16 bits, got {fitting.dtype}")
    return grid(fitting, shape)
