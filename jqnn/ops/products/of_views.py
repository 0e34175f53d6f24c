"""Products of floats with a `View` of a weight, as `lax` defines them. The results are float32."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from jqnn.core.views import Factor, View, regrouped
from jqnn.ops.products import general, general_conv
from jqnn.ops.products.convolution import Geometry
from jqnn.ops.products.experts import by_expert
from jqnn.ops.products.precision import half_of


def dot(x: Array, w: View, numbers: Any) -> Array:
    """`dot_general`. The input and the result are rearranged to suit the codes, which stay."""
    (x_inner, w_inner), (x_batch, w_batch) = numbers
    x_free = [axis for axis in range(x.ndim) if axis not in (*x_inner, *x_batch)]
    w_free = [axis for axis in range(len(w.shape)) if axis not in (*w_inner, *w_batch)]
    stored_axes = _stored_axes(w, (w_batch, w_free, w_inner))
    if stored_axes is None:
        return dot(x, w.split(), numbers)
    batch, free, inner = map(w.factors, (w_batch, w_free, w_inner))
    rows = [Factor((-1, axis), x.shape[axis]) for axis in x_free]
    leading = [*(w.sizes[axis] for axis in stored_axes[0]), *(row.size for row in rows)]
    inputs = regrouped(
        x.transpose(*x_batch, *x_free, *x_inner),
        [*batch, *rows, *inner],
        [*sorted(batch), *rows, *sorted(inner)],
    ).reshape(*leading, math.prod(x.shape[axis] for axis in x_inner))
    count, axes = len(stored_axes[0]), tuple(range(inputs.ndim))
    y = general.contract(
        inputs, w.stored(), (axes[:count], axes[count:-1], axes[-1:]), stored_axes, "xw", half_of(x)
    )
    y = regrouped(y, [*sorted(batch), *rows, *sorted(free)], [*batch, *rows, *free])
    return y.reshape([*(x.shape[a] for a in (*x_batch, *x_free)), *(w.shape[a] for a in w_free)])


def _stored_axes(w: View, kinds: Sequence[Sequence[int]]) -> tuple[tuple[int, ...], ...] | None:
    """The stored axes of each kind, unless one of them has factors of several kinds."""
    pairs = {(f.path[0], kind) for kind, axes in enumerate(kinds) for f in w.factors(axes)}
    if len(known := dict(pairs)) < len(pairs):
        return None
    # An axis of length 1 joins its neighbour, so that the kinds stay in order.
    axes = range(len(w.sizes))
    own = [known[min(known, key=lambda other: abs(other - a))] if known else 1 for a in axes]
    return tuple(tuple(axis for axis in axes if own[axis] == kind) for kind in range(len(kinds)))


def ragged_dot(x: Array, w: View, group_sizes: Array) -> Array:
    """`x` is `(rows, in)` and `w` is `(groups, in, out)`. Rows past the last group give zeros."""
    ends, rows = jnp.cumsum(group_sizes.astype(jnp.int32)), jnp.arange(x.shape[0], dtype=jnp.int32)
    route = (rows[:, None] >= ends[None]).sum(1, jnp.int32)
    order = (1, 0) if w.stored_axis(1) == 2 else (0, 1)

    def layer(x: Array, q: Any) -> Array:
        return dot(x, View.of(q, w.dtype).transpose(order), (((1,), (0,)), ((), ())))

    stack = w.transpose((0, *(axis + 1 for axis in order))).arranged()
    return jnp.where((route < len(ends))[:, None], by_expert(layer, x, (stack,), route), 0)


def convolve(x: Array, w: View, geometry: Geometry) -> Array:
    """A convolution, with the input and the kernel in Flax's layouts."""
    return general_conv.convolve(x, w.arranged(), w.shape[:-2], geometry, -1, half_of(x))
