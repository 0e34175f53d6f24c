"""Products with a weight of any format and granularity: laying it out, and choosing a kernel."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqnn.core import checks
from jqnn.core.convert import to_reals
from jqnn.core.formats import code_range
from jqnn.core.layout import Layout
from jqnn.core.levels import levels_of
from jqnn.core.primitives import as_primitive
from jqnn.core.qparams import QParams, grid, is_uniform, spread
from jqnn.core.qtensor import QTensor, loose
from jqnn.kernels import fused, tiled
from jqnn.kernels.decoding import Decoder
from jqnn.kernels.devices import device_count, stripe_count
from jqnn.kernels.runs import SAFE_DEPTH, Columns, Runs
from jqnn.kernels.wide import wide_products
from jqnn.numerics.exact import as_float
from jqnn.ops.arguments import narrow_codes, require_uniform, varies

Axes = Sequence[int]

_LONG_BLOCK = 4096  # the parts of a row that is too long for one int32 sum
_WHOLE_COLUMNS = 64  # the runs of a column that has one scale
_SHORT_BLOCK = 8  # below this, a fused loop has too little to add up
_FEW_ROWS = 2  # for more, a matrix product wins. Twice as many, where that product costs more.


class Matrix(NamedTuple):
    """A weight `(..., out, depth)`, whose parameters have that layout however it is stored."""

    qparams: QParams
    data: Array
    spare: int | None  # as a `QTensor` counts it
    is_transposed: bool  # `data` is `(..., depth, out)`


def operand(
    x: Array | QTensor, w: QTensor, inner: Axes, names: str = "xw"
) -> tuple[Array, Array | None]:
    """What `products` takes of `x`, and the scale that its result then lacks."""
    if not isinstance(x, QTensor):
        return as_float(x), None
    if not (x.qparams.format.is_integer and w.qparams.format.is_integer):
        return to_reals(x), None
    require_uniform(names[0], narrow_codes(names[0], x, 16), inner)
    narrow_codes(names[1], w, 16)
    source = grid(x.qparams, x.shape)
    scale = lax.broadcast_to_rank(as_float(source.scale), x.ndim)
    return source.steps(x.values).astype(
        jnp.int16 if x.qparams.format.bits <= 8 else jnp.int32
    ), scale


def as_matrix(w: QTensor, batch: Axes, free: Axes, inner: Axes) -> Matrix:
    """`w` with each group of axes merged. Its codes move only if the groups are out of order."""
    order, stack = [*batch, *free, *inner], [w.shape[axis] for axis in batch]
    out, depth = (math.prod(w.shape[axis] for axis in axes) for axes in (free, inner))
    qparams = w.qparams
    if stack or not is_uniform(qparams):
        layout = Layout.of(qparams, w.shape).transpose(order)
        qparams = _merged(layout, len(inner), (*stack, out, depth)).qparams(len(stack))
    spare = w.tree_flatten()[1]
    for major, minor, is_transposed in ((free, inner, False), (inner, free, True)):
        if [*batch, *major, *minor] == sorted(order) and minor and (len(minor) == 1 or not spare):
            items = math.prod(w.data.shape[axis] for axis in minor)
            data = w.data.reshape(*stack, depth if is_transposed else out, items)
            return Matrix(qparams, data, spare, is_transposed)
    return Matrix(qparams, w.values.transpose(order).reshape(*stack, out, depth), None, False)


def _merged(layout: Layout, count: int, shape: tuple[int, ...]) -> Layout:
    """The last `count` axes as one, in the longest blocks that share parameters."""
    first = len(layout.shape) - count
    last = max(filter(layout.varies, range(first, len(layout.shape))), default=None)
    if layout.block is not None and layout.block[0] != last:
        layout = layout.unblocked()
    leaves, sizes, block = layout.leaves, list(layout.shape[:first]), None
    if last is not None:
        length, given = layout.shape[last], layout.block[1] if layout.block else 1
        # A short last block can stay only at the end of a row.
        unit = given if math.prod(layout.shape[first:last]) == 1 else math.gcd(given, length)
        blocks = -(-length // unit)
        repeated = (leaf.repeat(given // unit, last) for leaf in leaves)
        leaves = tuple(lax.slice_in_dim(leaf, 0, blocks, axis=last) for leaf in repeated)
        sizes += [*layout.shape[first:last], blocks]
        block = (len(shape) - 1, unit * math.prod(layout.shape[last + 1 :]))
    sizes += [1] * (len(layout.shape) - len(sizes))
    merged = (*shape[:-1], math.prod(sizes[first:]))
    leaves = tuple(jnp.broadcast_to(leaf, sizes).reshape(merged) for leaf in leaves)
    return Layout(leaves, shape, layout.like, block if merged[-1] != 1 else None)


def products(x: Array, w: Matrix, reverse: bool = False) -> Array:
    """`x @ w.T` in float32, for float32 `x` or the steps of codes, in a type twice as wide.

    The leading axes of `w` are those of `x`. It is one primitive, so that `vmap` adds to the rows
    of `x` before a kernel is chosen. With `reverse` it gives `x @ w` for floats. Each direction is
    the other's backward pass, which therefore decodes the weight again.
    """
    options: dict[str, Any] = {"spare": w.spare, "is_transposed": w.is_transposed}
    # The body is traced later, outside the caller's `jax.default_matmul_precision`.
    if checks.is_float(x):
        options |= {"precision": float_precision(), "reverse": reverse}
    is_single = w.data.ndim == 2
    return as_primitive(
        "products", _stacked, x, w.qparams, w.data, broadcasts=is_single, **options
    )[0]


def _stacked(x: Array, qparams: QParams, data: Array, **options: Any) -> list[Array]:
    if data.ndim > 2:
        # Parameters that are not stacked serve every matrix.
        axes = (0, 0 if qparams.stack_shape else None, 0)
        return jax.vmap(lambda *each: _stacked(*each, **options), axes)(x, qparams, data)
    stored = QTensor.tree_unflatten(options["spare"], (data, qparams)).shape
    reverse = options.pop("reverse", False)
    shape = (*x.shape[:-1], stored[options["is_transposed"] != reverse])
    if 0 in shape or x.shape[-1] == 0:
        return [jnp.zeros(shape, jnp.float32)]
    # Tied to the input, the decoding can neither be done early nor leave a loop over tokens.
    x, data = lax.optimization_barrier((x.reshape(math.prod(shape[:-1]), x.shape[-1]), data))
    with at_precision(options.pop("precision", None)):
        y = _of_matrix(x, Matrix(qparams, data, **options), reverse)
    return [y.reshape(shape)]


def float_precision(otherwise: str = "highest") -> str:
    """The caller's `jax.default_matmul_precision`, or else all of float32.

    Unasked, a GPU rounds the operands of a product to 11 bits, and a TPU to 8.
    """
    return jax.config.jax_default_matmul_precision or otherwise  # type: ignore[attr-defined]


def at_precision(precision: str | None) -> contextlib.AbstractContextManager[Any]:
    """For a model's product. If that names no precision, it has JAX's, as the float model does."""
    return jax.default_matmul_precision(precision or float_precision("default"))


def _of_matrix(x: Array, w: Matrix, reverse: bool) -> Array:
    rows, devices, is_integer = x.shape[0], device_count(x, w.data), x.dtype == jnp.int16
    stored = QTensor.tree_unflatten(w.spare, (w.data, w.qparams))
    out, depth = stored.shape[::-1] if w.is_transposed else stored.shape
    scale, zero, given = _parameters(w.qparams, (out, depth))
    if x.dtype == jnp.int32 or (is_integer and w.qparams.format.bits > 8):
        assert zero is not None
        codes = stored.values.T if w.is_transposed else stored.values
        return wide_products(x, codes, zero, scale, given)
    is_whole = given is None and (depth <= SAFE_DEPTH or not is_integer)
    block = given or _LONG_BLOCK
    longest = _LONG_BLOCK if block > SAFE_DEPTH else None
    run = math.gcd(depth // stripe_count(depth, devices), 0 if is_whole else block, longest or 0)
    in_columns = w.is_transposed and not is_integer and devices == 1

    def runs() -> Runs:
        q = loose(stored) if w.is_transposed or block % _decoder(stored).places else stored
        data = _readable(q).T if w.is_transposed else _readable(q)
        return Runs(data[:, None], scale, zero, _decoder(q))

    def few(x: Array) -> Array:
        x = x if is_integer else as_float(x)
        if w.is_transposed:
            parameters = scale.T, None if zero is None else zero.T
            return fused.by_columns(x, _readable(stored), *parameters, _decoder(stored), block, run)
        if is_whole and is_integer:
            return fused.whole_rows(x, runs())
        if is_integer:
            return fused.by_runs(x, runs(), block, devices)
        return fused.by_lanes(x, runs().cut(block, devices, fused.SPAN), devices)

    def many(x: Array) -> Array:
        x = x if is_integer or (is_whole and not in_columns) else as_float(x)
        if in_columns:
            parameters, size = (scale, zero), given or _WHOLE_COLUMNS
            columns = Columns.of(_readable(stored), parameters, _decoder(stored), size)
            y = (tiled.by_tiles if reverse else tiled.by_sums)(x, columns)
            return y[:, : depth if reverse else out]
        whole = runs()
        size, most = (whole.length, None) if is_whole else (block, longest)
        cut = whole.cut(size, devices, most)
        return tiled.by_sums(x, cut)[:, :depth] if reverse else tiled.by_tiles(x, cut)

    if reverse or math.gcd(run if w.is_transposed else block, fused.SPAN) < _SHORT_BLOCK:
        return many(x)
    decodes_integers = is_integer and not (is_whole and w.spare is None)
    limit = _FEW_ROWS * (2 if decodes_integers or (w.is_transposed and not in_columns) else 1)
    if isinstance(rows, int):
        if w.qparams.format.codebook and 1 < rows <= limit:
            # On a CPU, XLA stores the levels that it looks up for several rows: the whole weight.
            return lax.platform_dependent(x, cpu=many, default=few)
        return few(x) if rows <= limit else many(x)
    return lax.cond(jnp.asarray(rows) <= limit, few, many, x)


def _parameters(qparams: QParams, shape: tuple[int, int]) -> tuple[Array, Array | None, int | None]:
    """Scales and zero points `(out, blocks)`, and the size of a block if a row has several."""
    layout, format = Layout.of(qparams, shape), qparams.format
    block = (layout.block[1] if layout.block else 1) if layout.varies(1) else None
    scale, zero, bits = (jnp.broadcast_to(x, (shape[0], x.shape[1])) for x in layout.leaves)
    if checks.is_float(zero):
        span = code_range(format.dtype, bits, qparams.narrow)
        zero = jnp.clip(jnp.round(zero).astype(jnp.int32), *span)
    return scale, zero if format.is_integer else None, block


def _decoder(q: QTensor) -> Decoder:
    format = q.qparams.format
    places = 1 if q.tree_flatten()[1] is None else 8 // format.bits
    return Decoder(format.codes, format.bits, places, format.codebook)


def _readable(q: QTensor) -> Array:
    """XLA would move float8 codes by converting them to a wider type and back."""
    is_float8 = q.qparams.format.is_float and q.qparams.format.bits == 8
    return lax.bitcast_convert_type(q.data, jnp.int8) if is_float8 else q.data


@jax.jit(static_argnums=(2, 3, 4))
@functools.partial(jax.checkpoint, static_argnums=(2, 3, 4), prevent_cse=False)
def contract(
    x: Array | QTensor, w: QTensor, x_axes: tuple[Axes, ...], w_axes: tuple[Axes, ...], names: str
) -> Array:
    """`dot_general` in float32. Each operand's axes are given as batch, free and contracted.

    The backward pass lays the weight out again, or a scan would keep that copy for every step.
    """
    inputs, scale = operand(x, w, x_axes[2], names)
    if not all(isinstance(size, int) for size in w.shape):
        if scale is not None:
            raise ValueError(f"{names[1]} needs a fixed shape for integer sums, got {w.shape}")
        numbers = (x_axes[2], w_axes[2]), (x_axes[0], w_axes[0])
        return lax.dot_general(inputs, to_reals(w), numbers, float_precision())
    if _are_small_floats(x, w, x_axes[2], w_axes[2]):
        inputs, scale = _levels_and_scale(x)
    order, kept = [axis for axes in x_axes for axis in axes], x.ndim - len(x_axes[2])
    leading = [x.shape[axis] for axis in order[:kept]]
    depth = math.prod(x.shape[axis] for axis in x_axes[2])
    batch, free, inner = w_axes
    reverse = scale is None and _suits_reverse(Layout.of(w.qparams, w.shape), free, inner)
    matrix = as_matrix(w, batch, inner, free) if reverse else as_matrix(w, *w_axes)
    y = products(inputs.transpose(order).reshape(*leading, depth), matrix, reverse)
    if scale is not None:
        y *= scale.transpose(order).reshape(*(scale.shape[axis] for axis in order[:kept]), 1)
    return y.reshape((*leading, *(w.shape[axis] for axis in w_axes[1])))


def _are_small_floats(x: Any, w: QTensor, x_inner: Axes, w_inner: Axes) -> bool:
    """Whether the levels can meet as bfloat16, which holds them exactly, and be scaled after."""
    return all(
        isinstance(q, QTensor) and q.qparams.format.is_float and not any(varies(q, a) for a in axes)
        for q, axes in ((x, x_inner), (w, w_inner))
    )


def _levels_and_scale(x: Any) -> tuple[Array, Array]:
    scale = as_float(spread(x.qparams, x.qparams.scale, x.shape))
    levels = levels_of(x.values, x.qparams.format).astype(jnp.bfloat16)
    return levels, lax.broadcast_to_rank(scale, x.ndim)


def _suits_reverse(layout: Layout, free: Axes, inner: Axes) -> bool:
    """Whether values share their parameters along the result, as they do in a backward pass."""

    def run(axes: Axes) -> int:
        length = 1
        for axis in reversed(axes):
            if layout.varies(axis):
                return length * (layout.block[1] if layout.block and layout.block[0] == axis else 1)
            length *= layout.shape[axis]
        return length

    return any(map(layout.varies, inner)) and run(free) > run(inner)
