"""Elementwise arithmetic between tensors with different parameters. Shapes broadcast."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqnn.core.convert import to_reals
from jqnn.core.qparams import QParams, grid
from jqnn.core.qtensor import QTensor
from jqnn.kernels.lanes import is_plain, materialized
from jqnn.numerics import host
from jqnn.numerics.base import AddPlan, Grid, Numerics
from jqnn.numerics.exact import as_float
from jqnn.ops.arguments import has_levels, narrow_codes, output_grid, require_rescalable
from jqnn.ops.functions import OutputStage, integer_target

_ON_REALS = {"add": jnp.add, "sub": jnp.subtract, "mul": jnp.multiply}


class PreparedAdd(NamedTuple):
    plan: AddPlan
    target: Grid


def add(
    a: QTensor,
    b: QTensor,
    *,
    out_qparams: QParams | None = None,
    activation: str | Callable[[Array], Array] | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """Add two quantized tensors: `activation(a + b)`.

    Args:
        a: The first operand, with codes of at most 16 bits.
        b: The second operand, which may have other parameters. The shapes broadcast.
        out_qparams: The parameters of the result, or None for a float32 result.
        activation: A name such as "relu", or any elementwise function. It is applied before the
            result is rounded.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".

    Returns:
        A `QTensor` with `out_qparams`, or float32 values without them.

    Examples:
        >>> from jqnn import QParams, QTensor, ops
        >>> a, b = QTensor([2, -6], QParams(0.5)), QTensor([8, 4], QParams(0.25))
        >>> ops.add(a, b).tolist()
        [3.0, -2.0]
        >>> ops.add(a, b, activation="relu", out_qparams=QParams(0.1)).values.tolist()
        [30, 0]
    """
    return combine("add", a, b, OutputStage.of(activation, out_qparams, numerics))


def subtract(
    a: QTensor,
    b: QTensor,
    *,
    out_qparams: QParams | None = None,
    activation: str | Callable[[Array], Array] | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """Subtract one quantized tensor from another: `activation(a - b)`.

    Args:
        a: The first operand, with codes of at most 16 bits.
        b: The second operand, which may have other parameters. The shapes broadcast.
        out_qparams: The parameters of the result, or None for a float32 result.
        activation: A name such as "relu", or any elementwise function. It is applied before the
            result is rounded.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".

    Returns:
        A `QTensor` with `out_qparams`, or float32 values without them.
    """
    return combine("sub", a, b, OutputStage.of(activation, out_qparams, numerics))


def multiply(
    a: QTensor,
    b: QTensor,
    *,
    out_qparams: QParams | None = None,
    activation: str | Callable[[Array], Array] | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """Multiply two quantized tensors elementwise: `activation(a * b)`.

    Args:
        a: The first operand, with codes of at most 16 bits.
        b: The second operand, which may have other parameters. The shapes broadcast.
        out_qparams: The parameters of the result, or None for a float32 result.
        activation: A name such as "relu", or any elementwise function. It is applied before the
            result is rounded.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".

    Returns:
        A `QTensor` with `out_qparams`, or float32 values without them.
    """
    return combine("mul", a, b, OutputStage.of(activation, out_qparams, numerics))


def combine(
    op: str, a: QTensor, b: QTensor, stage: OutputStage, prepared: PreparedAdd | None = None
) -> QTensor | Array:
    a, b = narrow_codes("a", a, 16), narrow_codes("b", b, 16)
    if prepared is not None and stage.out_qparams is not None:
        return QTensor(_add(a.values, b.values, prepared), stage.out_qparams)
    shape, on_levels = common_shape(a, b), has_levels(a.qparams, b.qparams, stage.out_qparams)
    out = None if on_levels else output_grid(stage.out_qparams, shape)
    target = integer_target(out, stage.function, stage.numerics)
    may_overflow = op == "mul" and a.qparams.format.bits == b.qparams.format.bits == 16

    def through_reals() -> Any:
        return stage.of_reals(_ON_REALS[op](*_same_rank(to_reals(a), to_reals(b))))

    has_kernel = not may_overflow or stage.numerics.product_bits == 16
    if stage.out_qparams is None or target is None or not has_kernel:
        return through_reals()
    require_rescalable([a.qparams, b.qparams], stage.out_qparams, adds=op != "mul")
    codes = _codes(op, a, b, target, stage.numerics)
    if may_overflow:  # only with zero points, which the runtime's kernel does not take
        steps = _same_rank(*(as_float(grid(q.qparams, q.shape).steps(q.values)) for q in (a, b)))
        codes = jnp.where(abs(steps[0] * steps[1]) < 2.0**31, codes, through_reals().values)
    return QTensor(codes, stage.out_qparams)


def prepare_add(a: Grid, b: Grid, target: Grid, numerics: Numerics) -> PreparedAdd:
    prepared = PreparedAdd(numerics.prepare_add(a, b, target), target)
    return prepared if host.is_traced(prepared) else host.beside(target.scale, prepared)


@jax.jit
def _add(a: Array, b: Array, prepared: PreparedAdd) -> Array:
    """In a loop of its own: fused, each sum of a residual chain computes all before it again."""
    (a, b), shape = materialized(_same_rank(a, b)), lax.broadcast_shapes(a.shape, b.shape)
    if a.shape == b.shape and is_plain(a, b):  # few channels would leave lanes empty
        a, b = a.ravel(), b.ravel()
    return materialized(prepared.plan.codes(a, b, prepared.target)).reshape(shape)


@jax.jit(static_argnums=(0, 4))
def _codes(op: str, a: QTensor, b: QTensor, out: Grid, numerics: Numerics) -> Array:
    grids = grid(a.qparams, a.shape), grid(b.qparams, b.shape)
    x, y, (x_grid, y_grid), out = _same_rank(a.values, b.values, grids, out)
    if op == "add":
        return numerics.prepare_add(x_grid, y_grid, out).codes(x, y, out)
    if op == "sub":
        return numerics.subtract(x, y, (x_grid, y_grid), out)
    return numerics.multiply(x_grid.steps(x) * y_grid.steps(y), x_grid, y_grid, out)


def _same_rank(*trees: Any) -> Any:
    """Give every array but the scalars the highest rank among them."""
    rank = max(leaf.ndim for leaf in jax.tree.leaves(trees))
    return jax.tree.map(lambda x: lax.broadcast_to_rank(x, rank) if x.ndim else x, trees)


def common_shape(a: QTensor, b: QTensor) -> tuple[int, ...]:
    try:
        return lax.broadcast_shapes(a.shape, b.shape)
    except (TypeError, ValueError):
        raise ValueError(f"a and b must broadcast together, got {a.shape} and {b.shape}") from None
