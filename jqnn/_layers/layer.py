"""A layer without its arrays: the trainable form, the integer form, and the step between them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn._layers import activations
from jqnn._layers.activations import ActivationLike
from jqnn._layers.norm import Norm, unfolded
from jqnn._layers.operations import Attention, Elementwise, Operation, Rounding, Weighted
from jqnn._layers.settings import (
    WEIGHTS,
    Arrays,
    Given,
    Outputs,
    Weights,
    checked_outputs,
    stretched,
)
from jqnn._layers.tensor import FakeQTensor, codes_of, reals_of, simulated, steered
from jqnn.core import checks
from jqnn.core.convert import fake_quantize, quantize, with_gradient
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.numerics import runtime
from jqnn.numerics.exact import as_float, product
from jqnn.ops.functions import finish_reals


class Trainable(NamedTuple):
    """The arrays of the trainable form."""

    params: Arrays
    ranges: Arrays
    mask: Array | None = None
    norm: Norm | None = None


@dataclasses.dataclass(frozen=True)
class Layer:
    """Everything static. Build it with `of`, which checks the arguments."""

    op: Operation
    outputs: Outputs | Given | None
    numerics: str
    activation: ActivationLike
    weights: Weights
    epsilon: float  # of the BatchNorm

    @classmethod
    def of(
        cls,
        op: Operation,
        outputs: Any,
        numerics: str,
        activation: ActivationLike = None,
        weights: Weights = WEIGHTS,
        batch_norm: Any = None,
    ) -> "Layer":
        if not isinstance(weights, Weights):
            raise TypeError(f"weights must be a Weights, got {checks.brief(weights)}")
        if activations.for_ops(activation) is None and isinstance(op, Elementwise):
            raise TypeError("function must be a name, a pair or a function, got None")
        if outputs is None and isinstance(op, Rounding):
            raise TypeError("Quantize needs outputs: an Outputs or a QParams, got None")
        epsilon = 0.0 if batch_norm is None else float(batch_norm.epsilon)
        name = runtime(numerics).name
        return cls(op, checked_outputs(outputs), name, activation, weights, epsilon)

    @property
    def observes(self) -> bool:
        """Whether training changes its ranges."""
        return isinstance(self.outputs, Outputs)

    def attending(self) -> "Layer":
        """The layer that multiplies by the table of this embedding."""
        return dataclasses.replace(self, op=Attention(), outputs=None)

    def first_factors(self, channels: int) -> Arrays:
        """The learned factors on the scales. Each is a logarithm, and starts at 0."""
        factors: Arrays = {}
        if isinstance(self.op, Weighted) and self.weights.learn:
            is_shared = self.weights.granularity == "tensor"
            factors["weight_log_factor"] = jnp.zeros(() if is_shared else channels, jnp.float32)
        if isinstance(self.outputs, Outputs) and self.outputs.learn:
            factors["output_log_factor"] = jnp.zeros((), jnp.float32)
        return factors

    def no_ranges(self) -> Arrays:
        return {} if self.outputs is None else self.outputs.no_ranges()

    def train(
        self,
        state: Trainable,
        inputs: Sequence[Any],
        observes: bool,
        normalize: Callable[[Array], Array] | None = None,
    ) -> tuple[Any, Arrays]:
        """The trainable form's result, and its ranges.

        While statistics change, the layer runs in floats. Otherwise its values are those of the
        integer form, and floats give only the gradient.

        Args:
            observes: Whether the result updates the ranges before it is rounded.
            normalize: The BatchNorm, if it takes the statistics of this batch.
        """
        inputs = self.op.accept(*inputs)
        y = _before_activation(self, state, inputs, normalize is not None)
        y, ranges = _output_stage(self, state, y if normalize is None else normalize(y), observes)
        if not observes and not checks.is_traced(y) and isinstance(y, FakeQTensor):
            require_sound("this layer", {"output_scale": y.qparams.scale})
        if observes or normalize is not None:
            return y, ranges
        exact = _run(self, self.convert(state), tuple(map(codes_of, inputs)))
        return steered(exact, y), ranges

    def convert(self, state: Trainable) -> Arrays:
        """The arrays of the integer form. Leading axes that stack layers are kept."""
        state = lax.stop_gradient(state)
        integer: Arrays = {}
        if isinstance(self.op, Weighted):
            stack = state.params[self.op.weight_name].ndim - self.op.weight_rank
            integer |= _stacked(stack, _integer_weights, self, self.op)(state._replace(ranges={}))
        if self.outputs is not None:
            first = self.no_ranges()
            stack = max(state.ranges[name].ndim - x.ndim for name, x in first.items())
            factor = state.params.get("output_log_factor")
            integer |= _stacked(stack, _integer_outputs, self.outputs)(state.ranges, factor)
        return integer

    def run(self, integer: Arrays, inputs: Sequence[Any]) -> QTensor | Array:
        """The integer form's result."""
        if any(isinstance(x, FakeQTensor) for x in inputs):
            raise TypeError(
                "an integer layer got the result of a trainable one, whose gradient it would "
                "lose. Convert the whole model with to_integer"
            )
        return _on_codes(self, integer, self.op.accept(*inputs))


def require_sound(where: str, integer: Arrays) -> None:
    """Raise if the arrays of an integer form show that its layer was not fit to convert."""
    reasons = {
        "weight_scale": "has weights that are not finite",
        "bias": "has a bias that is not finite",
        "output_scale": "has no finite range: it has observed no data, or NaN or infinity. "
        "Run the model on some batches while it updates its ranges",
    }
    for name, reason in reasons.items():
        array = integer.get(name, 0)
        if not checks.is_traced(array) and not np.isfinite(np.asarray(array)).all():
            raise ValueError(f"{where} {reason}")


def _stacked(depth: int, function: Callable[..., Arrays], *static: Any) -> Callable[..., Arrays]:
    mapped: Callable[..., Arrays] = functools.partial(function, *static)
    for _ in range(depth):
        mapped = jax.vmap(mapped)
    return mapped


class _Folded(NamedTuple):
    weight: Array
    bias: Array | None
    qparams: QParams
    before: tuple[Array, Array | None, Array] | None  # weight, bias and factor, with a BatchNorm


def _folded(layer: Layer, op: Weighted, state: Trainable) -> _Folded:
    weight, bias, before = as_float(state.params[op.weight_name]), state.params.get("bias"), None
    if state.mask is not None:
        checks.shape("mask", state.mask, weight.shape)
        weight *= as_float(state.mask)
    weight, bias = op.arranged(weight), None if bias is None else as_float(bias)
    if state.norm is not None:
        *folded, factor = state.norm.fold(layer.epsilon, weight, bias)
        before, (weight, bias) = (weight, bias, factor), folded
    qparams = layer.weights.choose(weight, bias, op.channel_axis)
    return _Folded(weight, bias, stretched(qparams, state.params.get("weight_log_factor")), before)


@jax.jit(static_argnums=(0, 3))
def _before_activation(
    layer: Layer, state: Trainable, inputs: Sequence[Any], is_normalized_later: bool
) -> Array:
    if not isinstance(layer.op, Weighted):
        return layer.op.on_reals(*map(reals_of, inputs))
    if is_normalized_later:  # folding then only sets the grid, and is undone
        state = state._replace(norm=lax.stop_gradient(state.norm))
    (x,), (weight, bias, qparams, before) = inputs, _folded(layer, layer.op, state)
    weight = fake_quantize(weight, qparams, numerics=layer.numerics)
    if is_normalized_later and before is not None:
        weight, bias = unfolded(weight, before[0], before[2]), before[1]
    elif bias is not None and layer.outputs is not None:
        bias = _rounded_bias(bias, x.qparams.scale.reshape(()), qparams.scale, layer.numerics)
    return layer.op.on_reals(reals_of(x), weight, bias)


def _rounded_bias(bias: Array, input_scale: Array, weight_scale: Array, numerics: str) -> Array:
    """The bias as the op adds it: in whole steps of the sums, if the runtime's int32 holds it."""
    step = product(input_scale, weight_scale)
    steps = runtime(numerics).bias_steps(bias, step)
    if steps is None:
        return bias
    rounded = jnp.where(abs(steps) < 2.0**31, steps * step, bias)
    return with_gradient(lax.stop_gradient(rounded), bias)


@jax.jit(static_argnums=(0, 3))
def _output_stage(layer: Layer, state: Trainable, y: Any, observes: bool) -> tuple[Any, Arrays]:
    function = activations.differentiable(layer.activation)
    y, ranges = finish_reals(as_float(y), function, None, runtime(layer.numerics)), state.ranges
    if layer.outputs is None:
        return y, ranges
    if observes and isinstance(layer.outputs, Outputs):
        ranges = layer.outputs.observe(ranges, y)
    ranges = lax.stop_gradient(ranges)
    qparams = stretched(layer.outputs.choose(ranges), state.params.get("output_log_factor"))
    codes = quantize(*lax.stop_gradient((y, qparams)), numerics=layer.numerics)
    return FakeQTensor(codes, simulated(y, qparams, layer.numerics)), ranges


@jax.jit(static_argnums=(0, 1))
def _integer_weights(layer: Layer, op: Weighted, state: Trainable) -> Arrays:
    weight, bias, qparams, _ = _folded(layer, op, state)
    return {
        op.weight_name: quantize(weight, qparams, numerics=layer.numerics).values,
        "weight_scale": qparams.scale,
        "weight_zero_point": qparams.zero_point,
    } | ({} if bias is None else {"bias": bias})


@jax.jit(static_argnums=0)
def _integer_outputs(outputs: Outputs | Given, ranges: Arrays, log_factor: Array | None) -> Arrays:
    qparams = stretched(outputs.choose(ranges), log_factor)
    return {"output_scale": qparams.scale, "output_zero_point": qparams.zero_point}


def _on_codes(layer: Layer, integer: Arrays, operands: Sequence[Any]) -> QTensor | Array:
    if isinstance(layer.op, Weighted):
        leaves = integer["weight_scale"], integer["weight_zero_point"]
        qparams = layer.weights.qparams(*leaves, layer.op.channel_axis)
        operands = (*operands, QTensor(integer[layer.op.weight_name], qparams), integer.get("bias"))
    out = layer.outputs and layer.outputs.qparams(
        integer["output_scale"], integer["output_zero_point"]
    )
    activation = activations.for_ops(layer.activation)
    stage = {} if activation is None else {"activation": activation}
    return layer.op.on_codes(*operands, out_qparams=out, numerics=layer.numerics, **stage)


_run = jax.jit(_on_codes, static_argnums=0)
