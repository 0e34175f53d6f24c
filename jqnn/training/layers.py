"""One layer in training: float arithmetic that gives what its codes will give, with gradients."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqnn._layers.tensor import simulated
from jqnn.core.convert import quantize, to_reals, with_gradient
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.graph.ir import Node
from jqnn.graph.run import OPS
from jqnn.ops.products import float_io
from jqnn.ops.products.backward import with_backward, with_conv_backward
from jqnn.ops.products.convolution import Geometry
from jqnn.ops.products.experts import by_expert
from jqnn.ops.products.float_io import InputFormat
from jqnn.ptq.plan import Plan


class Rounded(NamedTuple):
    reals: Array  # with the straight-through gradient
    codes: QTensor | None  # None where floats are used as they are


def input_formats(plan: Plan, name: str) -> dict[str, InputFormat | None]:
    """How a site rounds each of its activations. Those that are codes already stay as they are."""
    site, values = plan.sites[name], plan.traced.values
    own = plan.spec(name).activations.input_format(plan.recipe.numerics)
    operands = zip(
        ("input", "other")[: 1 + (site.weight is None)], site.node.operands, strict=False
    )
    return {operand: own if values.is_float(value) else None for operand, value in operands}


def rounded(
    x: Array, node: Node, operand: str, format: InputFormat | None, static: QParams | None
) -> Rounded:
    """An activation as a layer rounds it: to `static` parameters, or else by its own range."""
    if format is None:
        return Rounded(x, None)
    if static is not None:
        codes = quantize(*lax.stop_gradient((x, static)), numerics=format.numerics)
        return Rounded(simulated(x, static, format.numerics), codes)
    axes = range(1, x.ndim) if node.op == "conv" else (-1,)
    axes = node.options["axes"][0][operand == "other"] if node.op == "dot" else axes
    codes = format.rounded(lax.stop_gradient(x), None, axes)
    return Rounded(with_gradient(to_reals(codes), x), codes)


def product(
    node: Node, inputs: Mapping[str, Any], backward: str | None = None, y: Array | None = None
) -> Array:
    """The float op of `node`, without a bias. Its gradient is in the format `backward`, if any.

    With that, `y` may be its result as the codes have given it.
    """
    x, w, options = inputs["input"], inputs["other" if node.op == "dot" else "weight"], node.options
    if node.op == "experts":
        one = node.replace(op="linear")
        return by_expert(
            lambda x, w: product(one, {"input": x, "weight": w}, backward), x, (w,), inputs["route"]
        )
    if y is None:
        y = OPS[node.op].run(*((x, w) if node.op == "dot" else (x, w, None)), **options)
    if backward is None:
        return y
    if node.op == "conv":
        return with_conv_backward(y, x, w, Geometry(*options["geometry"]), backward)
    numbers = options.get("axes", (((x.ndim - 1,), (0,)), ((), ())))
    return with_backward(y, x, w, numbers, backward)


def in_float32(node: Node) -> Node:
    return node.replace(options={**node.options, "dtype": "float32"})


def on_codes(
    node: Node, x: Array | QTensor, rows: QTensor, window: tuple[int, ...], route: Any
) -> Array:
    """The product with a weight `(..., out, depth)` by the kernels of the converted model."""
    if node.op == "conv":
        return float_io.convolve(x, rows, window, Geometry(*node.options["geometry"]))
    if node.op == "experts":
        assert isinstance(x, jax.Array)
        return by_expert(float_io.project, x, (rows,), route)
    return float_io.project(x, rows)


def at_steps(tree: Any, at: tuple[Any, ...]) -> Any:
    return jax.tree.map(lambda x: x[at], tree) if at else tree


def by_row(bias: Array, y: Array, route: Array | None) -> Array:
    """A bias, which may have one row for each expert, as it is added to `y`."""
    if route is not None:
        bias = jnp.take(bias, route, 0, mode="clip")
    elif bias.ndim > 1:
        return lax.expand_dims(bias, range(1, y.ndim - 1))
    return lax.broadcast_to_rank(bias, y.ndim)


def as_rows(kernel: Any, window: int) -> Any:
    """A weight in Flax's layout, with a window of that many axes, as `(..., out, depth)`."""
    lead = kernel.shape[: kernel.ndim - 2 - window]
    return kernel.reshape(*lead, -1, kernel.shape[-1]).swapaxes(-1, -2)


def window_of(node: Node) -> int:
    return len(node.options["geometry"][0]) if node.op == "conv" else 0
