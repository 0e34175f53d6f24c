"""Matrix products."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jqnn.core import checks
from jqnn.core.layout import Layout
from jqnn.core.qparams import QParams, grid, is_uniform, require_qparams
from jqnn.core.qtensor import QTensor, require_qtensor
from jqnn.core.sharding import Spec, joined_spec, placed, spec_of
from jqnn.kernels.matmul import is_vector, matmul, of_vector
from jqnn.kernels.reductions import SAFE_DEPTH
from jqnn.numerics.base import Grid
from jqnn.ops.arguments import (
    codes_or_floats,
    has_levels,
    narrow_codes,
    output_grid,
    require_rescalable,
    require_uniform,
    varies,
)
from jqnn.ops.functions import OutputStage
from jqnn.ops.products import epilogue, general, wide
from jqnn.ops.products.precision import half_of

Axes = Sequence[int]
Prepared = epilogue.Epilogue | wide.WideEpilogue


def linear(
    x: QTensor | ArrayLike,
    w: QTensor,
    bias: QTensor | ArrayLike | None = None,
    *,
    out_qparams: QParams | None = None,
    activation: str | Callable[[Array], Array] | None = None,
    numerics: str = "onnx",
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> QTensor | Array:
    """Apply a dense layer with a quantized weight: `activation(x @ w + bias)`.

    If both operands are integer codes, their products are summed exactly. If `x` is floats, the
    layer is weight-only: it computes in floats, and has a gradient for `x`.

    Args:
        x: Floats or a `QTensor`, of shape `(..., in)`. Integer codes have at most 16 bits, and
            their parameters must not vary along the last axis.
        w: The weight, of shape `(in, out)` and of any format. It is best quantized per tensor, per
            column, or in blocks along `in`.
        bias: Floats or an int32 `QTensor`, of shape `(out,)`.
        out_qparams: The parameters of the result, or None for a float32 result.
        activation: A name such as "relu", or any elementwise function. It is applied before the
            result is rounded.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".
        out_sharding: How the result is split across devices.

    Returns:
        A `QTensor` with `out_qparams`, or float32 values without them. Its shape is `(..., out)`.

    Raises:
        ValueError: If the shapes do not fit, or a sum of integers could overflow int32.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jqnn import QParams, QTensor, ops
        >>> w = QTensor([[2, -4], [6, 8]], QParams([0.5, 0.25], axis=1))
        >>> ops.linear(jnp.array([[1.0, 2.0]]), w).tolist()
        [[7.0, 3.0]]

        The same layer on integers, with an int8 result:

        >>> x = QTensor([[10, 20]], QParams(0.1))
        >>> ops.linear(x, w, out_qparams=QParams(0.5)).values.tolist()
        [[14, 6]]
    """
    inputs, stage = codes_or_floats("x", x), OutputStage.of(activation, out_qparams, numerics)
    _check_shapes(inputs, require_qtensor("w", w))
    axes = ((), tuple(range(inputs.ndim - 1)), (inputs.ndim - 1,)), ((), (1,), (0,))

    def run(x: Any, w: QTensor, bias: Any, out: QParams | None) -> QTensor | Array:
        own = stage._replace(out_qparams=out)
        if has_kernel(x, w, [0], own):
            return project(x, w, bias, own)
        return epilogue.of_reals(general.contract(x, w, *axes, "xw", half_of(x)), bias, own)

    operands = (inputs, w, epilogue.checked_bias(bias, w.shape[1]), out_qparams)
    return placed(run, operands, lambda: product_spec(inputs, w, *axes), out_sharding)


def dot_general(
    a: QTensor | ArrayLike,
    b: QTensor,
    dimension_numbers: lax.DotDimensionNumbers,
    *,
    out_qparams: QParams | None = None,
    activation: str | Callable[[Array], Array] | None = None,
    numerics: str = "onnx",
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> QTensor | Array:
    """Compute `jax.lax.dot_general` with a quantized second operand.

    The arithmetic is that of `linear`.

    Args:
        a: Floats or a `QTensor`. The parameters of integer codes must not vary along a contracted
            axis.
        b: A `QTensor` of any format.
        dimension_numbers: `((a_contracted, b_contracted), (a_batch, b_batch))`, as in JAX.
        out_qparams: The parameters of the result, or None for a float32 result.
        activation: A name such as "relu", or any elementwise function. It is applied before the
            result is rounded.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".
        out_sharding: How the result is split across devices.

    Returns:
        A `QTensor` with `out_qparams`, or float32 values without them. It has the batch axes, then
        the other axes of `a`, and then those of `b`.

    Examples:
        >>> from jqnn import QParams, QTensor, ops
        >>> a = QTensor([[1, 2], [3, 4]], QParams(0.5))
        >>> ops.dot_general(a, a, (((1,), (1,)), ((), ()))).tolist()  # a @ a.T
        [[1.25, 2.75], [2.75, 6.25]]
    """
    first, stage = codes_or_floats("a", a), OutputStage.of(activation, out_qparams, numerics)
    axes = split_axes(first, require_qtensor("b", b), dimension_numbers)

    def run(a: Any, b: QTensor, out: QParams | None) -> QTensor | Array:
        return multiply(a, b, dimension_numbers, stage._replace(out_qparams=out))

    return placed(run, (first, b, out_qparams), lambda: product_spec(first, b, *axes), out_sharding)


def has_int32_sums(x: Any, w: QTensor, inner: Axes, out_qparams: QParams | None = None) -> bool:
    """Whether one int32 sum makes each result, so that a runtime's own rounding applies."""
    if not isinstance(x, QTensor) or has_levels(x.qparams, w.qparams, out_qparams):
        return False
    is_wide = 16 in (x.qparams.format.bits, w.qparams.format.bits)
    return not is_wide and not any(varies(w, axis) for axis in inner)


def has_kernel(x: Any, w: QTensor, inner: Axes, stage: OutputStage) -> bool:
    """`has_int32_sums`, or else 16-bit codes that the runtime rounds straight to other codes."""
    if has_int32_sums(x, w, inner, stage.out_qparams):
        return True
    if not isinstance(x, QTensor) or has_levels(x.qparams, w.qparams, stage.out_qparams):
        return False
    if not stage.is_integer or not isinstance(stage.out_qparams, QParams):
        return False
    bits = max(each.format.bits for each in (x.qparams, w.qparams, stage.out_qparams))
    if bits > stage.numerics.product_bits or w.qparams.block_size or w.qparams.stack_shape:
        return False
    depth = math.prod(w.shape[axis] for axis in inner)
    is_long = isinstance(depth, int) and depth > SAFE_DEPTH
    is_layer = list(inner) == list(range(w.ndim - 1)) and not wide.is_wide(w)
    if any(varies(w, axis) for axis in inner):
        return False
    return not is_long or (is_layer and not epilogue.can_overflow(w))


def multiply(
    a: Any, b: QTensor, dimension_numbers: Any, stage: OutputStage, order: Axes | None = None
) -> QTensor | Array:
    """`contract` for operands of any kind."""
    a_axes, b_axes = split_axes(a, b, dimension_numbers)
    if has_kernel(a, b, b_axes[2], stage):
        return contract(a, b, dimension_numbers, stage, order)
    y = general.contract(a, b, a_axes, b_axes, "ab", half_of(a))
    return stage.of_reals(y if order is None else y.transpose(order))


def product_spec(a: Any, b: Any, a_axes: Sequence[Axes], b_axes: Sequence[Axes]) -> Spec:
    """The default sharding of a product's result."""
    left, right = spec_of(a), spec_of(b)
    batch = [(right[j], left[i]) for i, j in zip(a_axes[0], b_axes[0], strict=True)]
    rows, columns = [(None, left[i]) for i in a_axes[1]], [(right[j], None) for j in b_axes[1]]
    return joined_spec([*batch, *rows, *columns])


def prepare(source: Grid, w: QTensor, bias: Any, out: Grid | None, stage: OutputStage) -> Prepared:
    if wide.is_wide(source, narrow_codes("w", w, stage.numerics.product_bits)):
        return wide.prepare(source, w, bias, out, stage)
    return epilogue.prepare(source, w, bias, out, stage)


def project(
    x: QTensor, w: QTensor, bias: Any, stage: OutputStage, prepared: Prepared | None = None
) -> QTensor | Array:
    """`linear` with its arguments normalized."""
    bits = stage.numerics.product_bits
    x, w = narrow_codes("x", x, bits), narrow_codes("w", w, bits)
    _check_shapes(x, w)
    require_uniform("x", x, [-1])
    if prepared is None:
        out = output_grid(stage.out_qparams, (*x.shape[:-1], w.shape[1]))
        if checks.is_traced(w) and not wide.is_wide(x, w) and is_vector(x.values, w.values):
            return _in_one_pass(x, w, bias, out, stage)
        prepared = prepare(grid(x.qparams, x.shape), w, bias, out, stage)
    if isinstance(w.shape[0], int) or stage.keeps_sums:
        return _at_once(x, w, prepared, stage)
    return lax.cond(
        jnp.asarray(w.shape[0]) <= SAFE_DEPTH,
        lambda: _at_once(x, w, prepared, stage),
        lambda: _in_parts(x, w, bias, stage),
    )


def contract(
    a: QTensor, b: QTensor, dimension_numbers: Any, stage: OutputStage, order: Axes | None = None
) -> QTensor | Array:
    """`dot_general` as a stack of `linear`s. The axes of its result come in `order`, if given."""
    bits = stage.numerics.product_bits
    a, b = narrow_codes("a", a, bits), narrow_codes("b", b, bits)
    (a_batch, a_free, a_inner), (b_batch, b_free, b_inner) = split_axes(a, b, dimension_numbers)
    require_uniform("a", a, a_inner)
    require_uniform("b", b, b_inner)
    batch, rows, columns = _sizes(a, a_batch), _sizes(a, a_free), _sizes(b, b_free)
    natural = (*batch, *rows, *columns)
    order = list(range(len(natural)) if order is None else order)
    shape = tuple(natural[axis] for axis in order)
    stack, depth = (math.prod(batch),) * bool(batch), math.prod(_sizes(a, a_inner))
    m, n = math.prod(rows), math.prod(columns)

    def arranged(qparams: QParams, own: Any, axes: Axes, sizes: tuple[int, int]) -> QParams:
        if is_uniform(qparams) and not stack:
            return qparams
        layout = Layout.of(qparams, own, "out_qparams").transpose(axes)
        return layout.reshape((*stack, *sizes)).qparams(len(stack))

    def matrix(q: QTensor, axes: Axes, sizes: tuple[int, int]) -> QTensor:
        codes = q.values.transpose(axes).reshape(*stack, *sizes)
        return QTensor(codes, arranged(q.qparams, q.shape, axes, sizes))

    def run(x: QTensor, w: QTensor, out: QParams | None) -> Any:
        y = project(x, w, None, stage._replace(function=fused, out_qparams=out))
        return y.values if isinstance(y, QTensor) else y

    # A function may hold arrays of the result's shape, so it runs in that shape.
    fused = stage.function if stage.is_integer else None
    out = require_qparams("out_qparams", stage.out_qparams) if stage.is_integer else None
    require_rescalable([a.qparams, b.qparams], out)
    y = (jax.vmap(run) if stack else run)(
        matrix(a, (*a_batch, *a_free, *a_inner), (m, depth)),
        matrix(b, (*b_batch, *b_inner, *b_free), (depth, n)),
        out and arranged(out, shape, [order.index(axis) for axis in range(len(order))], (m, n)),
    )
    y = y.reshape(natural).transpose(order)
    return stage.of_reals(y) if out is None else QTensor(y, out)


def _check_shapes(x: Any, w: QTensor) -> None:
    if w.ndim != 2:
        raise ValueError(f"w must be (in, out), got {w.shape}")
    if x.shape[-1:] != w.shape[:1]:
        raise ValueError(
            f"x must have shape (..., {w.shape[0]}) for w of shape {w.shape}, got {x.shape}"
        )


def _at_once(x: QTensor, w: QTensor, prepared: Prepared, stage: OutputStage) -> Any:
    if isinstance(prepared, wide.WideEpilogue):
        return wide.contract(_at_once, x, w, prepared, stage)
    codes = epilogue.signed(x.values)
    sums = matmul(codes, epilogue.signed(w.values))
    return epilogue.finish(
        sums, lambda: codes.sum(-1, dtype=jnp.int32, keepdims=True), prepared, stage
    )


def _in_one_pass(x: QTensor, w: QTensor, bias: Any, out: Grid | None, stage: OutputStage) -> Any:
    """The kernel takes off the zero point, so the weights are not read again for their sums."""
    source, codes = grid(x.qparams, x.shape), epilogue.signed(x.values)
    zero = epilogue.signed_zero(source).reshape(())
    centred = source.replace(zero_point=jnp.int32(0), dtype=codes.dtype)
    return epilogue.finish(
        of_vector(codes, zero, epilogue.signed(w.values)),
        lambda: source.steps(x.values).sum(-1, dtype=jnp.int32, keepdims=True),
        epilogue.prepare(centred, w, bias, out, stage),
        stage,
    )


def _in_parts(x: QTensor, w: QTensor, bias: Any, stage: OutputStage) -> Any:
    """For a symbolic depth that turns out too long for int32: exact parts, added as floats."""
    source, plain = grid(x.qparams, x.shape), OutputStage(None, None, stage.numerics)
    prepared = prepare(source, w, None, None, plain)
    parts = lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1) // SAFE_DEPTH

    def add_part(part: Array, total: Array) -> Array:
        codes = jnp.where(parts == part, x.values, source.zero_point.astype(source.dtype))
        return total + _at_once(QTensor(codes, x.qparams), w, prepared, plain)

    start = jnp.broadcast_to(epilogue.bias_reals(bias, w.shape[1]), (*x.shape[:-1], w.shape[1]))
    return stage.of_reals(lax.fori_loop(jnp.int32(0), parts.max(initial=0) + 1, add_part, start))


def _sizes(q: QTensor, axes: Axes) -> tuple[int, ...]:
    return tuple(q.shape[axis] for axis in axes)


def split_axes(a: Any, b: Any, numbers: Any) -> list[tuple[Axes, Axes, Axes]]:
    """The batch, free and contracted axes of each operand."""
    try:
        (a_inner, b_inner), (a_batch, b_batch) = numbers
        given = [(a, list(a_batch), list(a_inner)), (b, list(b_batch), list(b_inner))]
    except (TypeError, ValueError):
        raise TypeError(
            "dimension_numbers must be ((a's contracted axes, b's), (a's batch axes, b's)), "
            f"got {numbers!r}"
        ) from None
    split: list[tuple[Axes, Axes, Axes]] = []
    for q, batch, inner in given:
        used = checks.axis_indices("dimension_numbers", batch + inner, q.ndim)
        free = [axis for axis in range(q.ndim) if axis not in used]
        split.append((used[: len(batch)], tuple(free), used[len(batch) :]))
    if any(_sizes(a, split[0][part]) != _sizes(b, split[1][part]) for part in (0, 2)):
        raise ValueError(
            f"dimension_numbers={numbers} pairs axes of unequal lengths in {a.shape} and {b.shape}"
        )
    return split
