"""A layer's activation: as the graph's ops take it, and as training differentiates it."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn._util import lookup
from jqnn.core import checks
from jqnn.core.convert import quantize
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.graph.calls import call_of_layer
from jqnn.numerics import runtime
from jqnn.ops import functions
from jqnn.ops.functions import Clamp, Function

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
    if hasattr(activation, "items"):
        raise TypeError(
            f"activation must be a name or a function, got {checks.brief(activation)}. "
            "For how the input is quantized, write activations="
        )
    if not isinstance(activation, tuple):
        return functions.resolve(activation)
    name, value = activation if len(activation) == 2 else (None, None)
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ValueError(f"activation={activation!r} must be a pair of a name and a finite number")
    return lookup("activation[0]", name, _PARAMETRIC)(float(value))


def refuse_module(activation: Any, module_type: type) -> None:
    if isinstance(activation, module_type):
        kind = type(activation).__name__
        raise TypeError(f"activation must be a name or a pure function, got a {kind} module")


def differentiable(activation: ActivationLike) -> Function | None:
    function = for_ops(activation)
    name = activation[0] if isinstance(activation, tuple) else activation
    if isinstance(name, str) and name in _KINKED:
        return lambda x: _KINKED[name](x, *getattr(function, "parameters", ()))
    return activation if callable(activation) else function


class LayerOutput(NamedTuple):
    """The last steps of an integer layer: its activation, and the rounding of its result."""

    activation: ActivationLike
    out: QParams | None
    numerics: str

    def fused(self, op: str, *operands: Any, **options: Any) -> QTensor | Array:
        """One of the graph's integer ops that take an activation."""
        options |= {"dtype": "float32", "numerics": self.numerics}
        if _holds_arrays(self.activation):
            return self.of_reals(call_of_layer(op, *operands, None, activation=None, **options))
        option = _option(self.activation)
        return call_of_layer(op, *operands, self.out, activation=option, **options)

    def of_reals(self, y: Array) -> QTensor | Array:
        function, numerics = for_ops(self.activation), runtime(self.numerics)
        reals: Any = functions.finish_reals(y, function, None, numerics)
        return reals if self.out is None else quantize(reals, self.out, numerics=self.numerics)


@dataclasses.dataclass(frozen=True)
class _FunctionOption:
    """A function as an option of the graph. It compares as the function does."""

    function: Function

    def __call__(self, x: Array) -> list[Array]:
        return [self.function(x)]


def _option(activation: ActivationLike) -> Any:
    function: Any = for_ops(activation)
    if isinstance(function, Clamp):
        return float(function.low), float(function.high)
    if function is None or callable(activation):
        return function and _FunctionOption(function)
    if function.name == "leaky_relu":
        return function.parameters[0]
    return (function.name, *function.parameters) if function.parameters else function.name


def _holds_arrays(activation: ActivationLike) -> bool:
    """Whether it closes over more than plain numbers, which an op's option cannot."""
    if not callable(activation):
        return False
    closed = jax.make_jaxpr(activation)(np.float32(0))
    return any(checks.is_traced(x) or np.ndim(x) for x in closed.consts)
