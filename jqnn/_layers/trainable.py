"""A layer's trainable form, and its conversion to the integer one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn._layers import activations, integer
from jqnn._layers.layer import LayerConfig, Trainable
from jqnn._layers.norm import unfolded
from jqnn._layers.operations import Lookup, SumOfProducts, Weighted
from jqnn._layers.quantizers import Arrays, with_learned_scale
from jqnn._layers.tensor import (
    FakeQTensor,
    codes_of,
    keeping_nan,
    reals_of,
    simulated,
    with_float_gradient,
)
from jqnn.calibration.bias import with_room
from jqnn.calibration.weights import chosen
from jqnn.core import checks
from jqnn.core.convert import quantize, with_gradient
from jqnn.core.qparams import QParams, with_axis
from jqnn.graph.calls import TRAINABLE
from jqnn.numerics import runtime
from jqnn.numerics.exact import as_float, product
from jqnn.ops.functions import finish_reals

# A layer meets its input's scale only when it is called, so the op rounds the bias, and adds one
# that int32 cannot hold exactly. With this stand-in, only channels that are all but zero are
# widened, and their steps are fine enough to lose nothing of the bias.
_LARGE_INPUT_SCALE = 2.0**16

_NO_RANGE = (
    "it has observed no data, or NaN or infinity. "
    "Run the model on some batches while it updates its ranges"
)
_FAULTS = {
    "weight_scale": "has weights that are not finite",
    "bias": "has a bias that is not finite",
    "input_scale": f"has no finite range for its input: {_NO_RANGE}",
    "other_scale": f"has no finite range for its input: {_NO_RANGE}",
    "output_scale": f"has no finite range: {_NO_RANGE}",
}


@jax.named_scope(TRAINABLE)
def train(
    layer: LayerConfig,
    state: Trainable,
    inputs: Sequence[Any],
    observes: bool,
    normalize: Callable[[Array], Array] | None = None,
) -> tuple[Any, Arrays]:
    """The trainable form's result, and its ranges.

    While statistics change, the layer runs in floats. Otherwise its values are those of the
    integer form, and floats give only the gradient.

    Args:
        observes: Whether a tensor updates its range before it is rounded.
        normalize: The BatchNorm, if it takes the statistics of this batch.
    """
    inputs = layer.accept(inputs)
    y, ranges, scales = _before_activation(layer, state, inputs, observes, normalize is not None)
    state = state._replace(ranges=ranges)
    y, ranges = _output_stage(layer, state, y if normalize is None else normalize(y), observes)
    if not observes:
        scales |= {"output_scale": y.qparams.scale} if isinstance(y, FakeQTensor) else {}
        require_sound("this layer", scales)
    if observes or normalize is not None:
        return y, ranges
    return with_float_gradient(
        _exact(layer, convert(layer, state), tuple(map(codes_of, inputs))), y
    ), ranges


_exact = jax.jit(integer.on_codes, static_argnums=0)


def convert(layer: LayerConfig, state: Trainable) -> Arrays:
    """The arrays of the integer form. Leading axes that stack layers are kept."""
    state = lax.stop_gradient(state)
    arrays = dict(state.settings)
    if isinstance(layer.op, Weighted):
        stack = state.params[layer.op.weight_name].ndim - len(layer.shape)
        arrays |= _stacked(stack, _integer_weights, layer)(state._replace(ranges={}))
    if first := layer.initial_ranges():
        stack = max(state.ranges[name].ndim - x.ndim for name, x in first.items())
        names = (f"{role}_log_factor" for role in layer.quantizers)
        factors = {name: state.params[name] for name in names if name in state.params}
        own = Trainable(factors, state.ranges, state.settings)
        arrays |= _stacked(stack, _integer_ranges, layer)(own)
    return arrays


def require_sound(where: str, arrays: Arrays) -> None:
    """Raise if the arrays of an integer form show that its layer was not fit to convert."""
    for name, reason in _FAULTS.items():
        array = arrays.get(name, 0)
        if not checks.is_traced(array) and not np.isfinite(np.asarray(array)).all():
            raise ValueError(f"{where} {reason}")


def _stacked(
    depth: int, function: Callable[..., Arrays], layer: LayerConfig
) -> Callable[..., Arrays]:
    mapped: Callable[..., Arrays] = functools.partial(function, layer)
    for _ in range(depth):
        mapped = jax.vmap(mapped)
    return mapped


class _Folded(NamedTuple):
    weight: Array  # with its output channels last
    bias: Array | None
    held: Array  # the same weight, in the layout of its codes
    qparams: QParams
    before: tuple[Array, Array | None, Array] | None  # weight, bias and factor, with a BatchNorm


def _folded(layer: LayerConfig, state: Trainable) -> _Folded:
    op = layer.op
    assert isinstance(op, Weighted)
    weight, bias, before = as_float(state.params[op.weight_name]), state.params.get("bias"), None
    if state.mask is not None:
        checks.shape("mask", state.mask, weight.shape)
        weight *= as_float(state.mask)
    weight, bias = op.arranged(weight), None if bias is None else as_float(bias).reshape(-1)
    if state.norm is not None:
        *folded, factor = state.norm.fold(layer.epsilon, weight, bias)
        before, (weight, bias) = (weight, bias, factor), folded
    rows = weight.reshape(-1, weight.shape[-1]).T
    found = chosen(lax.stop_gradient(rows), layer.weights)
    if not layer.holds_rows:
        found = found if found.axis is None else with_axis(found, -1)
        found = with_room(found, *lax.stop_gradient((weight, bias)), _LARGE_INPUT_SCALE)
    # Rounding would hide NaN, so the scale carries it.
    scale = jnp.where(jnp.isfinite(weight).all(), lax.stop_gradient(found.scale), jnp.nan)
    qparams = integer.weight_qparams(layer, scale, found.zero_point)
    qparams = with_learned_scale(qparams, state.params.get("weight_log_factor"))
    return _Folded(weight, bias, rows if layer.holds_rows else weight, qparams, before)


@jax.jit(static_argnums=(0, 3, 4))
def _before_activation(
    layer: LayerConfig,
    state: Trainable,
    inputs: Sequence[Any],
    observes: bool,
    is_normalized_later: bool,
) -> tuple[Array, Arrays, Arrays]:
    """The result, the ranges, and the scales to which it has rounded its inputs."""
    layer, scales = layer.joined(state.settings), {}
    op, inputs = layer.op, list(inputs)
    if isinstance(op, SumOfProducts) and not isinstance(op, Lookup):
        for at, (role, axes) in enumerate(zip(op.roles, op.summed_axes(*inputs), strict=True)):
            if layer.mode == "static":
                inputs[at], ranges = _rounded(layer, state, role, inputs[at], observes)
                state = state._replace(ranges=ranges)
                scales[f"{role}_scale"] = inputs[at].qparams.scale
            elif layer.mode == "dynamic":
                x = inputs[at]
                inputs[at] = keeping_nan(with_gradient(integer.per_token(layer, x, axes), x), x)
    operands = list(map(reals_of, inputs))
    if isinstance(op, Weighted):
        operands += _rounded_parameters(layer, state, inputs[0], is_normalized_later)
    return op.on_reals(*operands), state.ranges, scales


def _rounded_parameters(
    layer: LayerConfig, state: Trainable, x: Any, is_normalized_later: bool
) -> tuple[Array, Array | None]:
    if is_normalized_later:  # folding then only sets the grid, and is undone
        state = state._replace(norm=lax.stop_gradient(state.norm))
    exact, bias, held, qparams, before = _folded(layer, state)
    weight = simulated(held, qparams, layer.numerics)
    weight = weight.T.reshape(exact.shape) if layer.holds_rows else weight
    if is_normalized_later and before is not None:
        return unfolded(weight, before[0], before[2]), before[1]
    if bias is not None and layer.outputs is not None and layer.sums_codes(x):
        bias = _rounded_bias(bias, x.qparams.scale.reshape(()), qparams.scale, layer.numerics)
    return weight, bias


def _rounded_bias(bias: Array, input_scale: Array, weight_scale: Array, numerics: str) -> Array:
    """The bias as the op adds it: in whole steps of the sums, if the runtime's int32 holds it."""
    step = product(input_scale, weight_scale)
    steps = runtime(numerics).bias_steps(bias, step)
    if steps is None:
        return bias
    rounded = jnp.where(abs(steps) < 2.0**31, steps * step, bias)
    return keeping_nan(with_gradient(lax.stop_gradient(rounded), bias), bias)


@jax.jit(static_argnums=(0, 3))
def _output_stage(
    layer: LayerConfig, state: Trainable, y: Any, observes: bool
) -> tuple[Any, Arrays]:
    function = activations.differentiable(layer.activation)
    y = finish_reals(as_float(y), function, None, runtime(layer.numerics))
    if layer.outputs is None:
        return y, state.ranges
    return _rounded(layer.joined(state.settings), state, "output", y, observes)


def _rounded(
    layer: LayerConfig, state: Trainable, role: str, x: Array, observes: bool
) -> tuple[FakeQTensor, Arrays]:
    ranges = layer.quantizers[role].observe(state.ranges, x) if observes else state.ranges
    state = state._replace(ranges=lax.stop_gradient(ranges))
    qparams = _qparams(layer, state, role)
    codes = quantize(*lax.stop_gradient((x, qparams)), numerics=layer.numerics)
    return FakeQTensor(codes, simulated(x, qparams, layer.numerics)), state.ranges


def _qparams(layer: LayerConfig, state: Trainable, role: str) -> QParams:
    found = layer.quantizers[role].choose(state.ranges)
    return with_learned_scale(found, state.params.get(f"{role}_log_factor"))


@jax.jit(static_argnums=0)
def _integer_weights(layer: LayerConfig, state: Trainable) -> Arrays:
    assert isinstance(layer.op, Weighted)
    _, bias, held, qparams, _ = _folded(layer.joined(state.settings), state)
    arrays = {layer.op.weight_name: quantize(held, qparams, numerics=layer.numerics).data}
    arrays |= {"weight_scale": qparams.scale} | ({} if bias is None else {"bias": bias})
    return arrays | (
        {"weight_zero_point": qparams.zero_point} if qparams.format.has_zero_point else {}
    )


@jax.jit(static_argnums=0)
def _integer_ranges(layer: LayerConfig, state: Trainable) -> Arrays:
    arrays, layer = Arrays(), layer.joined(state.settings)
    for role in layer.quantizers:
        qparams = _qparams(layer, state, role)
        arrays |= {f"{role}_scale": qparams.scale, f"{role}_zero_point": qparams.zero_point}
    return arrays
