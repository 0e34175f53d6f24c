"""How JAX's rearrangements and products act on a `View` of a quantized weight.

A rule takes the equation and its operands. It returns the results, or None if it needs real values.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.core import checks
from jqnn.core.convert import with_gradient
from jqnn.core.qtensor import QTensor
from jqnn.core.sharding import placed
from jqnn.core.views import View
from jqnn.ops.products import of_views
from jqnn.ops.products.convolution import Geometry
from jqnn.ops.products.precision import at_precision

Results = Sequence[Any] | None


def reals(x: Any, var: Any) -> Any:
    """`x` as an array, of the type that the jaxpr gives it."""
    return _computed(var, View.reals, x) if isinstance(x, View) else x


def _computed(var: Any, function: Callable[..., Array], *operands: Any) -> Array:
    def run(*operands: Any) -> Array:
        return function(*operands).astype(var.aval.dtype)

    if any(isinstance(x, View) and x.steps for x in operands):
        # The backward pass slices the codes again, and so keeps no copy of them.
        run = jax.checkpoint(run)
    return placed(run, operands, lambda: var.aval.sharding.spec)


def _same(eqn: Any, *operands: Any) -> Results:
    return operands


def _cast(eqn: Any, w: View) -> Results:
    out = eqn.outvars[0].aval
    return [w.astype(out.dtype)] if checks.is_float(out) and out.dtype.itemsize > 1 else None


def _reshaped(eqn: Any, w: View) -> Results:
    """Also a broadcast that only adds axes of length 1."""
    shape, order = eqn.outvars[0].aval.shape, None
    if eqn.primitive is lax.reshape_p:
        order = eqn.params["dimensions"]
    fits = math.prod(shape) == math.prod(w.shape)
    return [(w if order is None else w.transpose(order)).reshape(shape)] if fits else None


def _slice(eqn: Any, w: View) -> Results:
    p = eqn.params
    ends = zip(
        p["start_indices"], p["limit_indices"], p["strides"] or [1] * len(w.shape), strict=True
    )
    for axis, (start, limit, step) in enumerate(ends):
        size = eqn.outvars[0].aval.shape[axis]
        if _is_fixed(start, limit, w.shape[axis]):
            w = w.slice(axis, range(start, limit, step))
        elif size != w.shape[axis]:
            w = w.take(axis, start + step * jnp.arange(size, dtype=jnp.int32))
    return [w]


def _dynamic_slice(eqn: Any, w: View, *starts: Array) -> Results:
    for axis, (start, size) in enumerate(zip(starts, eqn.params["slice_sizes"], strict=True)):
        if size != w.shape[axis]:
            first = jnp.clip(jnp.asarray(start).astype(jnp.int32), 0, w.shape[axis] - size)
            w = w.take(axis, first + jnp.arange(size, dtype=jnp.int32))
    return [w]


def _parts(eqn: Any, w: View) -> Results:
    """Of `split` and `unstack`."""
    axis, shapes = eqn.params["axis"], [var.aval.shape for var in eqn.outvars]
    sizes = eqn.params.get("sizes", [1] * len(shapes))
    if not _is_fixed(*sizes):
        return None
    spans = itertools.pairwise([0, *itertools.accumulate(map(int, sizes))])
    return [w.slice(axis, range(*span)).reshape(s) for span, s in zip(spans, shapes, strict=True)]


def _reversed(eqn: Any, w: View) -> Results:
    for axis in eqn.params["dimensions"]:
        w = w.take(axis, jnp.arange(w.shape[axis], dtype=jnp.int32)[::-1])
    return [w]


def _gather(eqn: Any, w: View, indices: Array) -> Results:
    """A look-up, which takes single entries along some axes and the others whole."""
    p, out = eqn.params, eqn.outvars[0]
    numbers, sizes = p["dimension_numbers"], p["slice_sizes"]
    cut = [axis for axis, size in enumerate(sizes) if size != w.shape[axis]]
    indexed = numbers.start_index_map
    if numbers.operand_batching_dims or any(sizes[a] != 1 or a not in indexed for a in cut):
        return None
    starts = {axis: indices[..., at].astype(jnp.int32) for at, axis in enumerate(indexed)}
    flat, valid = jnp.zeros_like(indices[..., 0], jnp.int32), None
    for axis in cut:
        flat = flat * w.shape[axis] + jnp.clip(starts[axis], 0, w.shape[axis] - 1)
    if p["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        inside = ((at >= 0) & (at <= w.shape[axis] - sizes[axis]) for axis, at in starts.items())
        valid = functools.reduce(jnp.logical_and, inside)
    whole = [axis for axis in range(len(sizes)) if axis not in cut]
    table = w.transpose([*cut, *whole])
    table = table.reshape((math.prod(table.shape[: len(cut)]), *table.shape[len(cut) :]))
    order = sorted(range(out.aval.ndim), key=numbers.offset_dims.__contains__)
    rows = table.take(0, flat, valid).reshape(tuple(out.aval.shape[axis] for axis in order))
    rows = rows.transpose(np.argsort(order).tolist())
    if valid is None or np.isnan(p["fill_value"]):
        return [rows]
    fill = np.array(p["fill_value"], out.aval.dtype)
    return [jnp.where(lax.expand_dims(valid, numbers.offset_dims), reals(rows, out), fill)]


def _product(eqn: Any, function: Callable[..., Array], *operands: Any) -> Results:
    """A product keeps the precision that the function gave it."""
    if not checks.is_float(eqn.outvars[0].aval):
        return None
    precision = eqn.params["precision"]
    sides = precision if type(precision) is tuple else ()
    name = max(sides, key=lambda side: side.value).name.lower() if sides else None

    def run(x: Array, w: View, *rest: Array) -> Array:
        if w.steps:  # or XLA slices every layer's codes before it runs the first
            tied, data = lax.optimization_barrier(lax.stop_gradient((x, w.q.data)))
            q = QTensor.tree_unflatten(w.q.tree_flatten()[1], (data, w.q.qparams))
            x, w = with_gradient(tied, x), dataclasses.replace(w, q=q)
        return function(x, w, *rest)

    with at_precision("highest" if precision and not sides else name):
        return [_computed(eqn.outvars[0], run, *operands)]


def _dot(eqn: Any, a: Any, b: Any) -> Results:
    """Of two weights, the smaller becomes the input."""
    numbers, (left, right) = eqn.params["dimension_numbers"], eqn.invars
    both = isinstance(a, View) and isinstance(b, View) and _is_fixed(*a.shape, *b.shape)
    w = a if not isinstance(b, View) or (both and left.aval.size > right.aval.size) else b
    if not _is_fixed(*w.shape):
        return None
    if w is b:
        return _product(eqn, lambda x, w: of_views.dot(x, w, numbers), reals(a, left), b)

    def mirrored(x: Array, w: View) -> Array:
        y = of_views.dot(x, w, tuple(pair[::-1] for pair in numbers))
        batch, kept = len(numbers[1][0]), x.ndim - len(numbers[0][0])
        return y.transpose(*range(batch), *range(kept, y.ndim), *range(batch, kept))

    return _product(eqn, mirrored, reals(b, right), a)


def _ragged_dot(eqn: Any, x: Any, w: Any, group_sizes: Array) -> Results:
    numbers = eqn.params["ragged_dot_dimension_numbers"]
    (x_inner, w_inner), (batch, _) = numbers.dot_dimension_numbers
    groups, ranks = tuple(numbers.rhs_group_dimensions), [var.aval.ndim for var in eqn.invars]
    is_plain = ranks == [2, 3, 1] and len(groups) == len(w_inner) == 1 and not batch
    if not (isinstance(w, View) and is_plain) or eqn.params["group_offset"] is not None:
        return None
    x = reals(x, eqn.invars[0]).transpose(1 - x_inner[0], x_inner[0])
    w = w.transpose((*groups, *w_inner, 3 - groups[0] - w_inner[0]))
    return _product(eqn, of_views.ragged_dot, x, w, group_sizes)


def _conv(eqn: Any, x: Any, w: Any) -> Results:
    p = eqn.params
    if not isinstance(w, View) or p["batch_group_count"] != 1:
        return None
    steps = (p[key] for key in ("window_strides", "padding", "rhs_dilation", "lhs_dilation"))
    geometry = Geometry._make([*map(tuple, steps), p["feature_group_count"]])
    own, kernel, result = p["dimension_numbers"]

    def run(x: Array, w: View) -> Array:
        x, w = x.transpose(own[0], *own[2:], own[1]), w.transpose((*kernel[2:], *kernel[1::-1]))
        y = of_views.convolve(x, w, geometry)
        return y.transpose(np.argsort((result[0], *result[2:], result[1])).tolist())

    return _product(eqn, run, reals(x, eqn.invars[0]), w)


def _is_fixed(*sizes: Any) -> bool:
    return not any(map(jax.export.is_symbolic_dim, sizes))


RULES: dict[str, Callable[..., Results]] = {
    # Codes stay on the devices that hold them.
    **dict.fromkeys(("copy", "name", "device_put", "sharding_constraint", "reshard"), _same),
    **dict.fromkeys(("pvary", "mesh_cast"), _same),
    "stop_gradient": lambda _, w: [dataclasses.replace(w, q=lax.stop_gradient(w.q))],
    "convert_element_type": _cast,
    "transpose": lambda eqn, w: [w.transpose(eqn.params["permutation"])],
    **dict.fromkeys(("reshape", "squeeze", "broadcast_in_dim"), _reshaped),
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    **dict.fromkeys(("split", "unstack"), _parts),
    "rev": _reversed,
    "gather": _gather,
    "dot_general": _dot,
    "ragged_dot_general": _ragged_dot,
    "conv_general_dilated": _conv,
}
