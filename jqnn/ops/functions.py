"""Activation functions on floats, and how an op ends with one."""

import dataclasses
import functools
import math
from collections.abc import Callable
from types import MappingProxyType

import jax
import jax.numpy as jnp
from jax import Array

from jqnn._util import lookup
from jqnn.core import checks
from jqnn.core.convert import quantize
from jqnn.core.qparams import QParams, fitted
from jqnn.core.qtensor import QTensor
from jqnn.numerics.base import Grid, Numerics

Function = Callable[[Array], Array]
Activation = str | Function | None


@dataclasses.dataclass(frozen=True)
class Clamp:
    """An activation that only limits values. It commutes with rounding, so it costs nothing."""

    low: float = -math.inf
    high: float = math.inf

    def __call__(self, x: Array) -> Array:
        return jnp.clip(x, self.low, self.high)

    def narrowed(self, out: Grid, numerics: Numerics) -> Grid:
        """`out`, with only the codes that the clamp lets through."""
        low, high = (
            out.codes(numerics.steps(jnp.full(out.scale.shape, bound, jnp.float32), out))
            for bound in (self.low, self.high)
        )
        return out._replace(low=low, high=high)


FUNCTIONS: MappingProxyType[str, Function] = MappingProxyType(
    {
        "relu": Clamp(0.0),
        "relu6": Clamp(0.0, 6.0),
        "leaky_relu": jax.nn.leaky_relu,
        "elu": jax.nn.elu,
        "gelu": functools.partial(jax.nn.gelu, approximate=False),
        "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
        "silu": jax.nn.silu,
        "sigmoid": jax.nn.sigmoid,
        "tanh": jnp.tanh,
        "hardswish": jax.nn.hard_swish,
    }
)


def resolve(activation: Activation) -> Function | None:
    """The function that an `activation=` argument stands for."""
    if activation is jax.nn.relu or activation is jax.nn.relu6:
        return FUNCTIONS[activation.__name__]
    if activation is None or callable(activation):
        return activation
    return lookup("activation", activation, FUNCTIONS)


def integer_target(out: Grid | None, function: Function | None, numerics: Numerics) -> Grid | None:
    """The grid to round to directly, or None if the result has to pass through real values."""
    if out is None or function is None:
        return out
    return function.narrowed(out, numerics) if isinstance(function, Clamp) else None


def finish_reals(
    reals: Array, function: Function | None, out_qparams: QParams | None, numerics: Numerics
) -> QTensor | Array:
    """Apply the activation to real values, and round once if codes are wanted."""
    result = reals if function is None else function(reals)
    if getattr(result, "shape", None) != reals.shape:
        raise ValueError(
            f"the function must work elementwise, but it turned {checks.brief(reals)} "
            f"into {checks.brief(result)}"
        )
    if out_qparams is None:
        return result
    target = fitted(out_qparams, result.shape, "out_qparams")
    return quantize(result, target, numerics=numerics.name)
