"""A layer's activation: as the ops take it, and as training differentiates it."""

import math
import numbers
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jqnn._util import lookup
from jqnn.ops import functions
from jqnn.ops.functions import Function

ActivationLike = str | tuple[str, float] | Function | None

_PARAMETRIC = {"leaky_relu": functions.leaky_relu, "elu": functions.elu}

# Quantized values land on a kink often, so its derivative matters. These have PyTorch's.
_KINKED: dict[str, Callable[..., Array]] = {
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "leaky_relu": lambda x, slope: jnp.where(x > 0, x, x * slope),
    "hardswish": jax.nn.hard_swish,
}


def for_ops(activation: ActivationLike) -> Function | None:
    """The `activation=` of the integer op."""
    if not isinstance(activation, tuple):
        return functions.resolve(activation)
    name, value = activation if len(activation) == 2 else (None, None)
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ValueError(f"activation={activation!r} must be a pair of a name and a finite number")
    return lookup("activation[0]", name, _PARAMETRIC)(float(value))


def differentiable(activation: ActivationLike) -> Function | None:
    function = for_ops(activation)
    name = activation[0] if isinstance(activation, tuple) else activation
    if isinstance(name, str) and name in _KINKED:
        return lambda x: _KINKED[name](x, *getattr(function, "parameters", ()))
    return activation if callable(activation) else function
