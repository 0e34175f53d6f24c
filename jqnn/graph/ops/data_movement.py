"""The graph's ops that move or order the values of a `QTensor`, and so never round."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jqnn import ops
from jqnn.core import checks
from jqnn.core.layout import Layout
from jqnn.core.qparams import QParams, is_uniform
from jqnn.core.qtensor import QTensor, comparable, zero_codes
from jqnn.graph.ops.arrays import ARRAY_OPS, usable
from jqnn.graph.ops.op import Op, its_axis, no_axis
from jqnn.kernels.pool import Pooling
from jqnn.ops.arguments import require_uniform
from jqnn.ops.ordering import ranked
from jqnn.ops.pooling import pooled


def move(op: str, q: QTensor, rest: Sequence[Any], options: Mapping[str, Any]) -> list[QTensor]:
    """An array op of `Kind.DATA_MOVEMENT`, on codes."""

    def run(x: Array) -> list[Array]:
        results = ARRAY_OPS[op].run(x, *rest, **options)
        return results if isinstance(results, list) else [results]

    is_choice = op in ("max_pool", "reduce_max", "reduce_min")
    if is_uniform(q.qparams) and is_choice:
        return [pooled(q, *run(comparable(q)))]
    if is_uniform(q.qparams):
        return [QTensor(codes, q.qparams) for codes in run(q.values)]
    if op in _FOLLOWING:
        return [_FOLLOWING[op](q, **options)]
    if op == "split":
        ends = list(itertools.accumulate(options["sizes"][:-1]))
        return ops.split(q, ends, options["axis"])
    if op == "max_pool":
        require_uniform("q", q, Pooling(*options["pooling"]).axes)
        return [pooled(q, *run(comparable(q)))]
    if op in ("reduce_max", "reduce_min"):
        require_uniform("q", q, options["axes"])
        kept = pooled(q, jnp.expand_dims(run(comparable(q))[0], options["axes"]))
        return [ops.squeeze(kept, options["axes"])]
    # Spread the parameters over the tensor, and move them alike.
    layout, (codes,) = Layout.of(q.qparams, q.shape).unblocked(), run(q.values)
    shape, own = list(q.shape), dict(options)
    if "sizes" in options:  # a slice: along an axis that shares parameters, one entry will do
        indexed = {*options["axes"][2], *options["axes"][3]} if op == "gather" else ()
        shared = [a for a in range(q.ndim) if not layout.varies(a) and a not in indexed]
        shape = [1 if axis in shared else size for axis, size in enumerate(shape)]
        own["sizes"] = [1 if a in shared else size for a, size in enumerate(options["sizes"])]
    followed = layout.moved(
        lambda leaf: ARRAY_OPS[op].run(jnp.broadcast_to(leaf, shape), *rest, **own), codes.shape
    )
    return [QTensor(codes, followed.qparams())]


_FOLLOWING: dict[str, Callable[..., QTensor]] = {
    "reshape": ops.reshape,
    "transpose": lambda q, *, order: q.transpose(order),
    "broadcast": ops.broadcast_to,
    "reverse": lambda q, *, axes: ops.flip(q, axes),
    "slice": lambda q, *, ranges: q[tuple(slice(*each) for each in ranges)],
}


def _pad_with_zero(q: QTensor, *, widths: Sequence[Any]) -> QTensor:
    if is_uniform(q.qparams):
        return QTensor(lax.pad(q.values, zero_codes(q), widths), q.qparams)
    require_uniform("q", q, [axis for axis, width in enumerate(widths) if width != (0, 0, 0)])
    zeros = zero_codes(q)
    if not zeros.ndim:
        return pooled(q, lax.pad(q.values, zeros, widths))
    # Padding with 0 between two exclusive ors pads with each channel's own zero point.
    return pooled(q, lax.pad(q.values ^ zeros, zeros.dtype.type(0), widths) ^ zeros)


def _negative(q: QTensor) -> QTensor:
    """~a - ~z = -(a - z), and unlike negation it cannot overflow."""
    (scale, zero_point, bits), static = q.qparams.tree_flatten()
    if not q.qparams.format.is_plain:
        raise TypeError(f"q must have integer codes of whole bytes to be negated, got {q.dtype}")
    if checks.is_float(zero_point):
        raise TypeError("q must have an integer zero point to be negated")
    return QTensor(~q.values, QParams.tree_unflatten(static, (scale, ~zero_point, bits)))


def _sort(q: QTensor, *others: Array, axis: int, keys: int) -> list[Any]:
    if keys != 1:
        raise ValueError(f"a sort on codes takes one key, got {keys}")
    values, indices = ranked(q, None, axis, largest=False)
    return [values, *(jnp.take_along_axis(x, indices, axis, mode="clip") for x in others)]


def _index_of(find: Callable[..., Array], q: QTensor, *, axis: int, dtype: str) -> Array:
    return find(q, axis=axis, index_dtype=usable(dtype))


DATA_MOVEMENT_OPS: dict[str, Op] = {
    "q.pad": Op(_pad_with_zero),
    "q.join": Op(
        lambda *qs, axis: QTensor(jnp.concatenate([q.values for q in qs], axis), qs[0].qparams),
        along=its_axis,
    ),
    "q.neg": Op(_negative),
    "q.relu": Op(lambda q: QTensor(jnp.maximum(q.values, zero_codes(q)), q.qparams), along=no_axis),
    "q.rank": Op(lambda q, *, k, axis, largest: list(ranked(q, k, axis % q.ndim, largest))),
    "q.top_k": Op(lambda q, *, k, axis: list(ranked(q, k, axis % q.ndim, largest=True))),
    "q.sort": Op(_sort),
    "q.argmax": Op(functools.partial(_index_of, ops.argmax)),
    "q.argmin": Op(functools.partial(_index_of, ops.argmin)),
}
