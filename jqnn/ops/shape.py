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

Axes = int | Sequence[int]

PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "edge", "circular": "wrap"}


def reshape(q: QTensor, shape: Axes) -> QTensor:
    """The same values in another shape."""
    return require_qtensor("q", q).reshape(shape)


def transpose(q: QTensor, axes: Sequence[int] | None = None) -> QTensor:
    """Permute the axes; by default, reverse them."""
    return require_qtensor("q", q).transpose(axes)


def squeeze(q: QTensor, axis: Axes | None = None) -> QTensor:
    """Drop axes of length 1: those given, or all of them."""
    axes = checks.axis_indices("axis", axis, require_qtensor("q", q).ndim)
    if axis is not None and any(q.shape[one] != 1 for one in axes):
        raise ValueError(f"axis={axis} of shape {q.shape} does not have length 1")
    return q.reshape([size for one, size in enumerate(q.shape) if one not in axes or size != 1])


def expand_dims(q: QTensor, axis: Axes) -> QTensor:
    """Insert axes of length 1."""
    rank = require_qtensor("q", q).ndim + np.size(axis)
    axes, sizes = checks.axis_indices("axis", axis, rank), iter(q.shape)
    return q.reshape([1 if one in axes else next(sizes) for one in range(rank)])


def broadcast_to(q: QTensor, shape: Sequence[int]) -> QTensor:
    """Repeat the values along new leading axes and axes of length 1."""
    shape, own = tuple(shape), require_qtensor("q", q).shape
    own = (1,) * (len(shape) - len(own)) + own
    if len(own) != len(shape) or any(a not in (1, b) for a, b in zip(own, shape, strict=True)):
        raise ValueError(f"shape={shape} is not one that {q.shape} broadcasts to")
    values = jnp.broadcast_to(q.values, shape)
    return moved(q, values, lambda layout: layout.reshape(own).resized(shape))


def flip(q: QTensor, axis: Axes | None = None) -> QTensor:
    """Reverse the order along `axis`, or along all axes."""
    for one in checks.axis_indices("axis", axis, require_qtensor("q", q).ndim):
        q = q[(slice(None),) * one + (slice(None, None, -1),)]
    return q


def split(q: QTensor, indices_or_sections: Axes, axis: int = 0) -> list[QTensor]:
    """Cut into that many equal parts, or at the given positions."""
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
    """The entries at `indices` along `axis`. A traced index past the end is clamped."""
    axis = checks.axis_index("axis", axis, require_qtensor("q", q).ndim)
    return q[(slice(None),) * axis + (_indices("indices", indices, q.shape[axis], wraps=True),)]


def take_along_axis(q: QTensor, indices: ArrayLike, axis: int = -1) -> QTensor:
    """As NumPy's: `indices` has the rank of `q`, and picks along `axis` in each row."""
    axis = checks.axis_index("axis", axis, require_qtensor("q", q).ndim)
    positions = _indices("indices", indices, q.shape[axis], wraps=True)
    checks.rank("indices", positions, q.ndim, f"of the rank of q, {q.ndim}")
    pick = functools.partial(jnp.take_along_axis, indices=positions, axis=axis, mode="clip")
    values = pick(q.values)
    return moved(q, values, lambda layout: layout.along(axis, pick, values.shape))


def embedding(
    table: QTensor, ids: ArrayLike, *, out_qparams: QParams | None = None, numerics: str = "onnx"
) -> QTensor:
    """The rows of `table` at `ids`, each with its own parameters. A traced id is clamped."""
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
    """Pad as NumPy does, in mode "constant", "reflect", "edge" or "circular".

    The constant is the real `value`, rounded to the parameters of its nearest neighbour.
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
    """Join tensors with any parameters: the real values, rounded to `out_qparams` if given."""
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
