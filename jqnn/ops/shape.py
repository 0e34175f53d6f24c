"""Ops that only move values. The parameters follow their axis."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from jqnn.core import checks
from jqnn.core.convert import dequantize
from jqnn.core.qparams import QParams, with_axis
from jqnn.core.qtensor import QTensor, require_qtensor
from jqnn.numerics import runtime
from jqnn.ops.functions import finish_reals


def reshape(q: QTensor, shape: int | Sequence[int]) -> QTensor:
    """The same values in another shape. An axis along which parameters vary must survive."""
    qparams = require_qtensor("q", q).qparams
    try:
        values = jnp.reshape(q.values, shape)
    except TypeError as error:
        raise ValueError(f"shape={shape} does not fit a tensor of shape {q.shape}") from error
    if qparams.axis is None or values.shape == q.shape:
        return QTensor(values, qparams)
    if qparams.block_size is None:
        for axis in range(-1, len(qparams.stack_shape) - values.ndim - 1, -1):
            if _position(values.shape, axis) == _position(q.shape, qparams.axis):
                return QTensor(values, with_axis(qparams, axis))
    raise ValueError(
        f"shape={shape} mixes values of a {q.shape} tensor that have different parameters: "
        f"{qparams}. Quantize it per tensor first"
    )


def transpose(q: QTensor, axes: Sequence[int] | None = None) -> QTensor:
    """Permute the axes; by default, reverse them."""
    qparams, rank = require_qtensor("q", q).qparams, q.ndim
    order = [
        checks.axis_index("axes", a, rank) for a in (range(rank)[::-1] if axes is None else axes)
    ]
    if sorted(order) != list(range(rank)):
        raise ValueError(f"axes={axes} is not a permutation of the {rank} axes of q")
    stacked = len(qparams.stack_shape)
    if order[:stacked] != list(range(stacked)):
        raise ValueError(f"axes={axes} moves the {stacked} stack dimensions of q, which must lead")
    if qparams.block_size is not None:
        leaves, static = qparams.tree_flatten()
        qparams = qparams.tree_unflatten(static, [leaf.transpose(order) for leaf in leaves])
    if qparams.axis is not None:
        qparams = with_axis(qparams, order.index(qparams.axis % rank) - rank)
    return QTensor(q.values.transpose(order), qparams)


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
    reals = [dequantize(require_qtensor(f"parts[{i}]", part)) for i, part in enumerate(parts)]
    axis = checks.axis_index("axis", axis, reals[0].ndim)
    if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in reals}) > 1:
        shapes = [x.shape for x in reals]
        raise ValueError(f"parts may differ only along axis={axis}, got shapes {shapes}")
    return finish_reals(jnp.concatenate(reals, axis), None, out_qparams, runtime(numerics))


def _position(shape: tuple[int, ...], axis: int) -> tuple[int, int]:
    """What identifies an axis across a reshape: its length, and the elements from it on."""
    return shape[axis], math.prod(shape[axis:])
