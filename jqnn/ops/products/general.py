"""Products with a weight of any format and granularity, on any platform."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqnn.core import checks
from jqnn.core.convert import to_reals, with_gradient
from jqnn.core.layout import Layout
from jqnn.core.levels import levels_of
from jqnn.core.packed import PackedQTensor
from jqnn.core.primitives import as_primitive
from jqnn.core.qparams import QParams, grid, spread
from jqnn.core.qtensor import QTensor
from jqnn.kernels.decoding import after
from jqnn.kernels.wide import wide_products
from jqnn.kernels.windows import is_at_most
from jqnn.numerics.exact import as_float
from jqnn.numerics.platforms import if_accelerator
from jqnn.ops.arguments import narrow_codes, require_uniform, varies
from jqnn.ops.products import on_accelerator, on_cpu
from jqnn.ops.products.matrix import Axes, Matrix, as_matrix
from jqnn.ops.products.precision import at_precision, float_precision


def operand(
    x: Array | QTensor, w: QTensor, inner: Axes, names: str = "xw"
) -> tuple[Array, Array | None]:
    """`x` as `products` takes it, and the scale by which the result must still be multiplied."""
    if not isinstance(x, QTensor):
        return as_float(x), None
    if not (x.qparams.format.is_integer and w.qparams.format.is_integer):
        return to_reals(x), None
    require_uniform(names[0], narrow_codes(names[0], x, 16), inner)
    narrow_codes(names[1], w, 16)
    source = grid(x.qparams, x.shape)
    scale = lax.broadcast_to_rank(as_float(source.scale), x.ndim)
    dtype = jnp.int16 if x.qparams.format.bits <= 8 else jnp.int32
    return source.steps(x.values).astype(dtype), scale


def products(x: Array, w: Matrix, reverse: bool = False, half: str | None = None) -> Array:
    """`x @ w.T` in float32, for float32 `x` or the steps of codes, in a type twice as wide.

    The leading axes of `w` are those of `x`. It is one primitive, so that `vmap` adds to the rows
    of `x` before a kernel is chosen. With `reverse` it gives `x @ w` for floats. Each direction is
    the other's backward pass, which therefore decodes the weight again. An accelerator may round
    the operands to the type `half`.
    """
    options: dict[str, Any] = {"spare": w.spare, "is_transposed": w.is_transposed, "half": half}
    # The body is traced later, outside the caller's `jax.default_matmul_precision`.
    if checks.is_float(x):
        options |= {"precision": float_precision(), "reverse": reverse}
    is_single = w.data.ndim == 2
    return as_primitive(
        "products", _products, x, w.qparams, w.data, broadcasts=is_single, **options
    )[0]


def _products(
    x: Array,
    qparams: QParams,
    data: Array,
    *,
    half: str | None,
    precision: str = "highest",
    reverse: bool = False,
    **layout: Any,
) -> list[Array]:
    def product(w: Matrix, x: Array) -> Array:
        if x.dtype == jnp.int32 or (x.dtype == jnp.int16 and qparams.format.bits > 8):
            return _of_wide_codes(x, w)
        return if_accelerator(
            lambda: on_accelerator.product(x, w, reverse, half),
            lambda: on_cpu.product(x, w, reverse),
        )

    with at_precision(precision):
        return [_by_matrix(product, Matrix(qparams, data, **layout), reverse, x)]


def _by_matrix(product: Callable[..., Array], w: Matrix, reverse: bool, *inputs: Array) -> Array:
    """`product(w, *inputs)` for each matrix of a stack, with the rows of each input in one axis."""
    if w.data.ndim > 2:

        def each(qparams: QParams, data: Array, inputs: Any) -> Array:
            return _by_matrix(product, w._replace(qparams=qparams, data=data), reverse, *inputs)

        # Parameters that are not stacked serve every matrix.
        axes = (0 if w.qparams.stack_shape else None, 0, 0)
        return jax.vmap(each, axes)(w.qparams, w.data, inputs)
    *leading, depth = inputs[0].shape
    shape = (*leading, w.shape[reverse])
    if 0 in shape or depth == 0:
        return jnp.zeros(shape, jnp.float32)
    return product(w, *(x.reshape(math.prod(leading), x.shape[-1]) for x in inputs)).reshape(shape)


def _of_wide_codes(x: Array, w: Matrix) -> Array:
    # Tied to the input, the weight is not split into bytes ahead of a loop over tokens.
    x, data = lax.optimization_barrier((x, w.data))
    (scale, zero, block), codes = w.parameters(), w._replace(data=data).stored.values
    assert zero is not None
    return wide_products(x, codes.T if w.is_transposed else codes, zero, scale, block)


@jax.jit(static_argnums=(2, 3, 4, 5))
@functools.partial(jax.checkpoint, static_argnums=(2, 3, 4, 5), prevent_cse=False)
def contract(
    x: Array | QTensor,
    w: QTensor,
    x_axes: tuple[Axes, ...],
    w_axes: tuple[Axes, ...],
    names: str,
    half: str | None,
) -> Array:
    """`dot_general` in float32. Each operand's axes are given as batch, free and contracted.

    The backward pass lays the weight out again, or a scan would keep that copy for every step.
    """
    if isinstance(w, PackedQTensor) and not isinstance(x, QTensor):
        x, w, w_axes = _as_stored(x, w, x_axes[2], w_axes)
    inputs, scale = operand(x, w, x_axes[2], names)
    if not all(isinstance(size, int) for size in w.shape):
        if scale is not None:
            raise ValueError(f"{names[1]} needs a fixed shape for integer sums, got {w.shape}")
        numbers = (x_axes[2], w_axes[2]), (x_axes[0], w_axes[0])
        return lax.dot_general(inputs, to_reals(w), numbers, float_precision())
    # The codes of both operands can be multiplied directly if each sum has one scale.
    sides = (x, x_axes[2]), (w, w_axes[2])
    is_whole = all(isinstance(q, QTensor) and not any(varies(q, a) for a in on) for q, on in sides)
    q = x if isinstance(x, QTensor) and is_whole else None
    if q is not None and q.qparams.format.is_float and w.qparams.format.is_float:
        inputs, scale = _levels_and_scale(q)
    order, kept = [axis for axes in x_axes for axis in axes], x.ndim - len(x_axes[2])
    leading = [x.shape[axis] for axis in order[:kept]]
    depth = math.prod(x.shape[axis] for axis in x_axes[2])
    batch, free, inner = w_axes
    reverse = scale is None and _suits_reverse(Layout.of(w.qparams, w.shape), free, inner)
    matrix = as_matrix(w, batch, inner, free) if reverse else as_matrix(w, *w_axes)

    def in_rows(array: Array) -> Array:
        return array.transpose(order).reshape(*leading, depth)

    def per_row(leaf: Array) -> Array:
        leaf = lax.broadcast_to_rank(leaf, x.ndim).transpose(order)
        return leaf.reshape(*leaf.shape[:kept], 1)

    def of_steps() -> Array:
        # What a reversed product's backward pass multiplies needs more range than float16 has.
        y = products(in_rows(inputs), matrix, reverse, "bfloat16" if half and reverse else half)
        return y if scale is None else y * per_row(scale)

    def of_codes(q: QTensor) -> Array:
        own = [as_float(spread(q.qparams, q.qparams.scale, q.shape))]
        if q.qparams.format.is_integer:
            own.append(grid(q.qparams, q.shape).zero_point)
        leaves = (jnp.broadcast_to(per_row(leaf), (*leading, 1)) for leaf in own)
        return _by_matrix(on_accelerator.of_codes, matrix, False, in_rows(q.values), *leaves)

    is_one_row = is_at_most(math.prod(leading[len(batch) :]), 1)  # to which `vmap` may still add
    if (
        q is None
        or is_one_row
        or not on_accelerator.can_multiply_codes(q.qparams, w.qparams, depth)
    ):
        y = of_steps()
    else:
        y = if_accelerator(functools.partial(of_codes, q), of_steps)
    return y.reshape((*leading, *(w.shape[axis] for axis in w_axes[1])))


def _as_stored(
    x: Array, w: PackedQTensor, inner: Axes, w_axes: tuple[Axes, ...]
) -> tuple[Array, QTensor, tuple[Axes, ...]]:
    """If the sums run along the stored rows: the input in their order, the rows, and their axes."""
    along = int(not w.packing.is_transposed)
    if tuple(map(tuple, w_axes)) != ((), (1 - along,), (along,)):
        return x, w, w_axes
    if "order" in w.parts:
        x = jnp.take(x, w.parts["order"], inner[0], mode="clip")
    if w.packing.has_planes and all(size != 0 for size in x.shape):
        # Without the barrier, XLA joins every layer's planes before it runs the first.
        tied, codes = lax.optimization_barrier((lax.stop_gradient(x), w.parts["codes"]))
        x, w = with_gradient(tied, x), w.replace(codes=after(tied, codes))
    return x, w.stored(), ((), (0,), (1,))


def _levels_and_scale(x: QTensor) -> tuple[Array, Array]:
    """Small floats meet as bfloat16, which holds their levels exactly, and are scaled after."""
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
