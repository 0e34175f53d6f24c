"""One layer in training: differentiable float arithmetic that matches its integer op."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqnn._layers.tensor import simulated
from jqnn.core.convert import to_reals, with_gradient
from jqnn.core.qparams import QParams
from jqnn.graph.ir import Node
from jqnn.graph.ops.float_io import op_for
from jqnn.graph.run import OPS
from jqnn.lowering.layers import layer_options
from jqnn.ops.products.backward.gradients import with_backward, with_conv_backward
from jqnn.ops.products.convolution import Geometry
from jqnn.ops.products.experts import by_expert
from jqnn.ops.products.float_io import InputFormat
from jqnn.ptq.plan import Plan


class LayerOp(NamedTuple):
    """The op that a quantized site has in the converted model."""

    formats: Mapping[str, InputFormat | None]  # how it rounds each activation, if it does
    options: Mapping[str, Any]  # of its op in the converted model

    @classmethod
    def of(cls, plan: Plan, name: str) -> "LayerOp":
        """Activations that are codes already stay as they are."""
        site, spec, numerics = plan.sites[name], plan.spec(name), plan.recipe.numerics
        own, is_float = spec.activations.input_format(numerics), plan.traced.values.is_float
        names = ("input", "other")[: 1 + (site.weight is None)]
        pairs = zip(names, site.node.operands, strict=False)
        formats = {operand: own if is_float(value) else None for operand, value in pairs}
        return cls(formats, layer_options(site, spec, numerics))

    @property
    def rounds_inputs(self) -> bool:
        return all(self.formats.values())

    def run(self, node: Node, inputs: Mapping[str, Any], **changes: Any) -> Array:
        """The converted model's op, at the sizes that `node` has."""
        op, sized = (
            OPS[op_for(node.op, inputs.get("input_rotation"))],
            node.options.keys() & {"geometry", "axes"},
        )
        options = {**self.options, **{key: node.options[key] for key in sized}, **changes}
        return op.run(*map(inputs.get, op.inputs), **options)

    def exact(self, node: Node, inputs: Mapping[str, Any], guide: Array) -> Array:
        """The result of the converted model's op, with the gradient of `guide`.

        Float sums differ in their last bits. That would change a code here and there, and each
        later layer would then change more.
        """
        y = self.run(node, lax.stop_gradient(inputs))
        # No static code stands for NaN, which has to reach the loss.
        axes = {"dot": None, "conv": range(1, y.ndim)}.get(node.op, [-1])
        for operand in (each for each in self.formats if f"{each}_range" in inputs):
            is_nan = jnp.isnan(inputs[operand]).any(axes and tuple(axes), keepdims=bool(axes))
            y = jnp.where(is_nan, jnp.array(jnp.nan, y.dtype), y)
        return with_gradient(y, guide)


def rounded(
    x: Array, node: Node, operand: str, format: InputFormat | None, static: QParams | None
) -> Array:
    """An activation as a layer rounds it: to `static` parameters, or else by its own range."""
    if format is None:
        return x
    if static is not None:
        return simulated(x, static, format.numerics)
    axes = range(1, x.ndim) if node.op == "conv" else (-1,)
    axes = node.options["axes"][0][operand == "other"] if node.op == "dot" else axes
    return with_gradient(to_reals(format.rounded(lax.stop_gradient(x), None, axes)), x)


def product(node: Node, inputs: Mapping[str, Any], backward: str | None = None) -> Array:
    """The float op of `node`, without a bias. Its gradient is in the format `backward`, if any."""
    x, w, options = inputs["input"], inputs["other" if node.op == "dot" else "weight"], node.options
    if node.op == "experts":
        one = node.replace(op="linear")
        return by_expert(
            lambda x, w: product(one, {"input": x, "weight": w}, backward), x, (w,), inputs["route"]
        )
    y = OPS[node.op].run(*((x, w) if node.op == "dot" else (x, w, None)), **options)
    if backward is None:
        return y
    if node.op == "conv":
        return with_conv_backward(y, x, w, Geometry(*options["geometry"]), backward)
    numbers = options.get("axes", (((x.ndim - 1,), (0,)), ((), ())))
    return with_backward(y, x, w, numbers, backward)


def in_float32(node: Node) -> Node:
    return node.replace(options={**node.options, "dtype": "float32"})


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
    return len(node.options["geometry"][0]) if node.base == "conv" else 0
