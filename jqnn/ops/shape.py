"""Ops that only move values. Each value keeps its parameters."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jqnn._util import lookup
from jqnn.core import checks
from jqnn.core.convert import requantize, to_codes, to_reals
from jqnn.core.layout import Layout
from jqnn.core.qparams import QParams, fitted, is_uniform
from jqnn.core.qtensor import QTensor, moved, require_qtensor
from jqnn.core.sharding import joined_spec, placed, spec_of
from jqnn.numerics import runtime
from jqnn.ops.arguments import parameter

PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "edge", "circular": "wrap"}


def reshape(q: QTensor, shape: int | Sequence[int]) -> QTensor:
    """Change the shape of a tensor, as `numpy.reshape` does.

    Args:
        q: The quantized input.
        shape: The new shape. One size may be -1.

    Returns:
        A `QTensor` with the same values in the same order.
    """
    return require_qtensor("q", q).reshape(shape)


def transpose(q: QTensor, axes: Sequence[int] | None = None) -> QTensor:
    """Permute the axes of a tensor.

    Args:
        q: The quantized input.
        axes: The new order of the axes. The default reverses them.

    Returns:
        The transposed `QTensor`.
    """
    return require_qtensor("q", q).transpose(axes)


def squeeze(q: QTensor, axis: int | Sequence[int] | None = None) -> QTensor:
    """Remove axes of length 1.

    Args:
        q: The quantized input.
        axis: The axis or axes to remove, or None for all that have length 1.

    Returns:
        A `QTensor` with the same values and fewer axes.
    """
    axes = checks.axis_indices("axis", axis, require_qtensor("q", q).ndim)
    if axis is not None and any(q.shape[one] != 1 for one in axes):
        raise ValueError(f"axis={axis} of shape {q.shape} does not have length 1")
    return q.reshape([size for one, size in enumerate(q.shape) if one not in axes or size != 1])


def expand_dims(q: QTensor, axis: int | Sequence[int]) -> QTensor:
    """Insert axes of length 1.

    Args:
        q: The quantized input.
        axis: The position or positions of the new axes in the result.

    Returns:
        A `QTensor` with the same values and more axes.
    """
    rank = require_qtensor("q", q).ndim + np.size(axis)
    axes, sizes = checks.axis_indices("axis", axis, rank), iter(q.shape)
    return q.reshape([1 if one in axes else next(sizes) for one in range(rank)])


def broadcast_to(q: QTensor, shape: Sequence[int]) -> QTensor:
    """Repeat a tensor along new leading axes and axes of length 1.

    Args:
        q: The quantized input.
        shape: The shape of the result.

    Returns:
        A `QTensor` of that shape.
    """
    shape, own = tuple(shape), require_qtensor("q", q).shape
    own = (1,) * (len(shape) - len(own)) + own
    if len(own) != len(shape) or any(a not in (1, b) for a, b in zip(own, shape, strict=True)):
        raise ValueError(f"shape={shape} is not one that {q.shape} broadcasts to")
    values = jnp.broadcast_to(q.values, shape)
    return moved(q, values, lambda layout: layout.reshape(own).resized(shape))


def flip(q: QTensor, axis: int | Sequence[int] | None = None) -> QTensor:
    """Reverse the order of the values along some axes.

    Args:
        q: The quantized input.
        axis: The axis or axes to reverse, or None for all of them.

    Returns:
        A `QTensor` with the shape of `q`.
    """
    for one in checks.axis_indices("axis", axis, require_qtensor("q", q).ndim):
        q = q[(slice(None),) * one + (slice(None, None, -1),)]
    return q


def split(q: QTensor, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[QTensor]:
    """Split a tensor along an axis, as `numpy.split` does.

    Args:
        q: The quantized input.
        indices_or_sections: The number of equal parts, or the positions at which to cut.
        axis: The axis to split.

    Returns:
        A list of the parts.
    """
    axis = checks.axis_index("axis", axis, require_qtensor("q", q).ndim)
    cuts: Any = indices_or_sections
    if not np.ndim(cuts):
        count, size = checks.integer("indices_or_sections", cuts, minimum=1), q.shape[axis]
        if size % count:
            raise ValueError(f"indices_or_sections={count} does not divide an axis of {size}")
        cuts = [part * (size // count) for part in range(1, count)]
    bounds = itertools.pairwise([None, *cuts, None])
    return [q[(slice(None),) * axis + (slice(*pair),)] for pair in bounds]


def take(q: QTensor, indices: ArrayLike, axis: int = 0) -> QTensor:
    """Select entries along an axis, as `numpy.take` does.

    Args:
        q: The quantized input.
        indices: Integers of any shape. Negative ones count from the end. An index out of range is
            an error if it is concrete, and is clamped if it is traced.
        axis: The axis to select from.

    Returns:
        A `QTensor` in which the axes of `indices` replace `axis`.
    """
    axis = checks.axis_index("axis", axis, require_qtensor("q", q).ndim)
    return q[(slice(None),) * axis + (_indices("indices", indices, q.shape[axis], wraps=True),)]


def take_along_axis(q: QTensor, indices: ArrayLike, axis: int = -1) -> QTensor:
    """Select other entries from each row, as `numpy.take_along_axis` does.

    Args:
        q: The quantized input.
        indices: Integers with the rank of `q`, such as those of `argsort`. An index out of range is
            an error if it is concrete, and is clamped if it is traced.
        axis: The axis to select from.

    Returns:
        A `QTensor` of the selected values.
    """
    axis = checks.axis_index("axis", axis, require_qtensor("q", q).ndim)
    positions = _indices("indices", indices, q.shape[axis], wraps=True)
    checks.rank("indices", positions, q.ndim, f"of the rank of q, {q.ndim}")
    pick = functools.partial(jnp.take_along_axis, indices=positions, axis=axis, mode="clip")
    values = pick(q.values)
    return moved(q, values, lambda layout: layout.along(axis, pick, values.shape))


def embedding(
    table: QTensor, ids: ArrayLike, *, out_qparams: QParams | None = None, numerics: str = "onnx"
) -> QTensor:
    """Look up rows of a quantized embedding table.

    Args:
        table: The table, of shape `(entries, features)`.
        ids: Row numbers of any shape. A number out of range, or a negative one, is an error if it
            is concrete, and is clamped if it is traced.
        out_qparams: The parameters of the result. With None, each row keeps its own.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".

    Returns:
        A `QTensor` of shape `(*ids.shape, features)`.
    """
    checks.rank("table", require_qtensor("table", table), 2, "(entries, features)")
    at = jnp.maximum(_indices("ids", ids, table.shape[0], wraps=False), 0)
    claims = [*((None, entry) for entry in spec_of(at)), (spec_of(table)[1], None)]
    rows = placed(QTensor.__getitem__, (table, at), lambda: joined_spec(claims))
    return rows if out_qparams is None else requantize(rows, out_qparams, numerics=numerics)


def pad(
    q: QTensor,
    pad_width: int | Sequence[int] | Sequence[Sequence[int]],
    mode: str = "constant",
    *,
    value: ArrayLike = 0,
    numerics: str = "onnx",
) -> QTensor:
    """Pad a tensor, as `numpy.pad` does.

    Args:
        q: The quantized input.
        pad_width: A number, a `(before, after)` pair, or a pair for each axis.
        mode: "constant", "reflect", "edge" or "circular".
        value: The real value for the mode "constant". It is rounded with the parameters of the
            nearest value of `q`.
        numerics: The runtime whose rounding of `value` to reproduce.

    Returns:
        The padded `QTensor`.
    """
    name, shape = lookup("mode", mode, PAD_MODES), require_qtensor("q", q).shape
    widths = _pad_widths(pad_width, q.ndim)
    values = jnp.pad(q.values, widths, name)

    def follow(layout: Layout) -> Layout:
        for axis, pair in enumerate(widths):
            only = [pair if other == axis else (0, 0) for other in range(q.ndim)]
            grow = functools.partial(
                jnp.pad, pad_width=only, mode="edge" if mode == "constant" else name
            )
            sizes = (*values.shape[: axis + 1], *shape[axis + 1 :])
            layout = layout if pair == (0, 0) else layout.along(axis, grow, sizes)
        return layout

    padded = moved(q, values, follow)
    if mode != "constant":
        return padded
    fill, qparams = parameter("value", value, ()), padded.qparams
    if is_uniform(qparams):
        code = to_codes(fill, qparams, runtime(numerics)).values
        return QTensor(lax.pad(q.values, code, [(*pair, 0) for pair in widths]), qparams)
    codes = to_codes(jnp.full(values.shape, fill), qparams, runtime(numerics)).values
    return QTensor(lax.dynamic_update_slice(codes, q.values, [low for low, _ in widths]), qparams)


def concatenate(
    parts: Sequence[QTensor],
    axis: int = 0,
    *,
    out_qparams: QParams | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """Join tensors along an existing axis.

    Args:
        parts: The tensors, which may have different parameters and formats.
        axis: The axis along which to join them.
        out_qparams: The parameters of the result, or None for a float32 result.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".

    Returns:
        A `QTensor` with `out_qparams`, or float32 values without them.
    """
    if isinstance(parts, QTensor) or not parts:
        raise ValueError(f"parts must be a list of QTensors, got {checks.brief(parts)}")
    shapes = [require_qtensor(f"parts[{i}]", part).shape for i, part in enumerate(parts)]
    axis = checks.axis_index("axis", axis, len(shapes[0]))
    if len({(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1:
        raise ValueError(f"parts may differ only along axis={axis}, got shapes {shapes}")
    runtime(numerics)
    if out_qparams is None:
        return jnp.concatenate(list(map(to_reals, parts)), axis)
    ends = list(itertools.accumulate(shape[axis] for shape in shapes))
    shape = (*shapes[0][:axis], ends[-1], *shapes[0][axis + 1 :])
    out_qparams = fitted(out_qparams, shape, "out_qparams")
    targets = [out_qparams] * len(parts)
    if not is_uniform(out_qparams):
        slots = split(
            QTensor(jnp.zeros(shape, out_qparams.format.codes), out_qparams), ends[:-1], axis
        )
        targets = [slot.qparams for slot in slots]
    codes = [
        requantize(*pair, numerics=numerics).values for pair in zip(parts, targets, strict=True)
    ]
    return QTensor(jnp.concatenate(codes, axis), out_qparams)


def _indices(name: str, indices: Any, size: int, wraps: bool) -> Array:
    array = checks.numbers(name, indices)
    if 0 not in array.shape:
        checks.integers(name, array)
    if not checks.is_traced(array) and isinstance(size, int):
        low, wide = -size if wraps else 0, array.astype(np.int64)
        checks.require_all(name, array, (wide >= low) & (wide < size), f"from {low} to {size - 1}")
    return jnp.asarray(array.astype(np.int32))


def _pad_widths(pad_width: Any, rank: int) -> list[tuple[int, int]]:
    try:
        pairs = np.broadcast_to(np.array(pad_width, object), (rank, 2)).tolist()
    except ValueError:
        raise ValueError(
            f"pad_width={pad_width!r} needs a number, a (before, after) pair, "
            f"or a pair for each of {rank} axes"
        ) from None
    return [(checks.size("pad_width", a), checks.size("pad_width", b)) for a, b in pairs]
