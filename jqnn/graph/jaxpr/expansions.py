"""Primitives that are read as the plainer steps that they stand for.

Most exist only in some JAX releases, and a saved model has to run under the others too.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jqnn.numerics.wide import high_word_by_halves

_LN2 = math.log(2)


def _half_turns(x: Array) -> tuple[Array, Array]:
    """(-1)^n and r, for x = n + r with |r| at most a half. Both are exact."""
    whole = jnp.round(x)
    return 1 - 2 * jnp.abs(jnp.fmod(whole, 2)), x - whole


def _sinpi(x: Array) -> Array:
    sign, rest = _half_turns(x)
    return sign * jnp.sin(math.pi * rest)


def _cospi(x: Array) -> Array:
    sign, rest = _half_turns(x)
    return sign * jnp.sin(math.pi * (0.5 - jnp.abs(rest)))


def _polynomial(x: Array, *coefficients: Array) -> Array:
    return functools.reduce(lambda y, c: y * x + c, reversed(coefficients), jnp.zeros_like(x))


_FORMULAS: dict[str, Callable[..., Array]] = {
    "sinpi": _sinpi,
    "cospi": _cospi,
    "tanpi": lambda x: _sinpi(x) / _cospi(x),
    "asinpi": lambda x: jnp.arcsin(x) / math.pi,
    "acospi": lambda x: jnp.arccos(x) / math.pi,
    "atanpi": lambda x: jnp.arctan(x) / math.pi,
    "atan2pi": lambda y, x: jnp.arctan2(y, x) / math.pi,
    "exp2m1": lambda x: jnp.expm1(x * _LN2),
    "log2p1": lambda x: jnp.log1p(x) / _LN2,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "fmuladd": lambda a, b, c: a * b + c,
    "polynomial": _polynomial,
}


def expansion(name: str, eqn: Any) -> Callable[..., Any] | None:
    """A function of the equation's operands that gives its results, if there is one."""
    if name in _FORMULAS:
        return _FORMULAS[name]
    if name == "mulhi" and eqn.outvars[0].aval.dtype.itemsize == 4:
        return high_word_by_halves
    if name == "empty":
        return lambda: jnp.zeros(eqn.params["shape"], eqn.params["dtype"])
    # JAX's own composites, such as `searchsorted`. The hook is undocumented: without it they stay
    # foreign.
    lower = getattr(eqn.primitive, "to_lojax", None) if name == "call_hi_primitive" else None
    return lower and functools.partial(lower, **eqn.params)
