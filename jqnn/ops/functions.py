"""Activation functions, and the last stage of an op, which applies one and rounds."""

import dataclasses
import functools
import math
from collections.abc import Callable
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn._util import lookup
from jqnn.core import checks
from jqnn.core.convert import dequantize, has_kernels, to_codes, to_reals
from jqnn.core.qparams import QParams, fitted, grid, is_uniform
from jqnn.core.qtensor import QTensor
from jqnn.kernels.lanes import materialized
from jqnn.kernels.windows import is_at_most
from jqnn.numerics import runtime
from jqnn.numerics.base import Grid, Named, Numerics
from jqnn.numerics.exact import as_float, divide, pin, product, reinterpreted

Function = Callable[[Array], Array]
Activation = str | Function | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Clamp:
    """An activation that only limits values. It commutes with rounding, so it costs nothing."""

    low: Any = -math.inf
    high: Any = math.inf

    def __call__(self, x: Array) -> Array:
        return jnp.clip(x, self.low, self.high)

    def narrowed(self, out: Grid, numerics: Numerics) -> Grid:
        """`out`, with only the codes that the clamp lets through."""
        low, high = (
            numerics.quantize(as_float(x), out).astype(jnp.int32) for x in (self.low, self.high)
        )
        return out.replace(low=low, high=high)


def _leaky_relu(x: Array, slope: Any) -> Array:
    return jnp.where(x >= 0, x, x * slope)


@jax.custom_jvp
def _hardswish(x: Array) -> Array:
    return divide(product(x, jnp.clip(pin(x) + 3, 0, 6)), jnp.float32(6))


# A pinned 0 has no derivative, and many codes stand for 0.
_hardswish.defjvps(lambda t, _, x: jax.jvp(jax.nn.hard_swish, (x,), (t,))[1])


def leaky_relu(slope: Any) -> Named:
    return Named("leaky_relu", _leaky_relu, (slope,))


def elu(alpha: Any) -> Named:
    return Named("elu", jax.nn.elu, (alpha,))


FUNCTIONS: MappingProxyType[str, Function] = MappingProxyType(
    {
        "relu": Clamp(0.0),
        "relu6": Clamp(0.0, 6.0),
        "leaky_relu": leaky_relu(0.01),
        "elu": elu(1.0),
        "gelu": Named("gelu", functools.partial(jax.nn.gelu, approximate=False)),
        "gelu_tanh": Named("gelu_tanh", functools.partial(jax.nn.gelu, approximate=True)),
        "silu": Named("silu", jax.nn.silu),
        "sigmoid": Named("sigmoid", jax.nn.sigmoid),
        "tanh": Named("tanh", jnp.tanh),
        "hardswish": Named("hardswish", _hardswish),
    }
)


def resolve(activation: Activation, name: str = "activation") -> Function | None:
    """The function that an `activation=` argument stands for."""
    if activation is jax.nn.relu or activation is jax.nn.relu6:
        return FUNCTIONS[activation.__name__]
    if activation is None or callable(activation):
        return activation
    return lookup(name, activation, FUNCTIONS)


def integer_target(out: Grid | None, function: Function | None, numerics: Numerics) -> Grid | None:
    """The grid to round to directly, or None if the result has to pass through real values."""
    if out is None or function is None:
        return out
    return _narrowed(function, out, numerics) if isinstance(function, Clamp) else None


_narrowed = jax.jit(Clamp.narrowed, static_argnums=2)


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
    return to_codes(checks.real_array("the function's result", result), target, numerics)


class OutputStage(NamedTuple):
    """What an op does with its exact result."""

    function: Function | None
    out_qparams: QParams | None
    numerics: Numerics
    within_step: bool = False  # keep a float bias exact wherever rounding it could cost a step
    keeps_sums: bool = False  # give a contraction's int32 sums as they are
    trusts_weights: bool = False  # traced ones were checked for overflow while they were concrete
    wraps: bool = False  # sums of 16-bit codes are taken in int32, as a file may ask
    low_bias: tuple[int, ...] = ()  # the bits of an int64 bias that lie below its int32 codes

    @classmethod
    def of(
        cls, activation: Activation, out_qparams: QParams | None, numerics: str
    ) -> "OutputStage":
        return cls(resolve(activation), out_qparams, runtime(numerics))

    @property
    def is_integer(self) -> bool:
        """Whether sums become codes without passing through real values."""
        return self.out_qparams is not None and isinstance(self.function, Clamp | None)

    def of_reals(self, reals: Array) -> QTensor | Array:
        return finish_reals(reals, self.function, self.out_qparams, self.numerics)


def map_codes(
    q: QTensor, function: Function, out_qparams: QParams | None, numerics: Numerics
) -> QTensor | Array:
    """An activation by itself, with the runtime's own kernel where it has one."""
    if out_qparams is None:
        return finish_reals(dequantize(q), function, None, numerics)
    out_qparams = fitted(out_qparams, q.shape, "out_qparams")
    if not has_kernels(q.qparams, out_qparams) or not isinstance(function, Clamp | Named):
        return finish_reals(to_reals(q), function, out_qparams, numerics)
    source, out = grid(q.qparams, q.shape), grid(out_qparams, q.shape)
    if isinstance(function, Clamp):
        codes = numerics.requantize(q.values, source, function.narrowed(out, numerics))
    elif _suits_table(q, function, out_qparams, numerics):
        every_code = np.arange(256, dtype=np.uint8).view(source.dtype)
        table = numerics.activate(function, jnp.asarray(every_code), source, out)
        indices = reinterpreted(q.values, jnp.uint8).astype(jnp.int32)
        codes = lax.optimization_barrier(table).at[indices].get(mode="promise_in_bounds")
    else:
        codes = numerics.activate(function, q.values, source, out)
    return QTensor(codes, out_qparams)


def clamp_codes(q: QTensor, function: Function, out: QParams, numerics: Numerics) -> QTensor:
    """`map_codes` to the same grid, for a function that only clamps. Its bounds may be arrays."""
    ends = [function(jnp.full((1,) * q.ndim, end, jnp.float32)) for end in (-math.inf, math.inf)]
    low, high = materialized(to_codes(jnp.stack(ends), out, numerics).values)
    return QTensor(jnp.clip(q.values, low, high), out)


def _suits_table(q: QTensor, function: Named, out_qparams: QParams, numerics: Numerics) -> bool:
    """Whether one table of 256 codes serves the whole tensor, and saves time."""
    if (
        q.qparams.format.bits > 8
        or is_at_most(q.size, 1024)
        or function.name in numerics.cheap_functions
    ):
        return False
    is_scalar = jax.eval_shape(lambda: function(jnp.float32(0))).shape == ()
    return is_scalar and is_uniform(q.qparams) and is_uniform(out_qparams)
