"""The float steps of an imported model, which round one by one as they do in its runtime.

A node asks for that with the option `exact`. Each step is one primitive, so tracing the model again
shows the plain op, without the barriers that keep XLA from fusing it.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqnn.core.primitives import as_primitive
from jqnn.numerics.exact import fma, hold, narrow, quotient

_fma = jax.custom_jvp(fma)
_fma.defjvps(lambda t, y, a, b, c: t * b, lambda t, y, a, b, c: a * t, lambda t, y, a, b, c: t)


def _body(function: Callable[..., Array], *operands: Array) -> list[Array]:
    dtype, rank = operands[0].dtype, max(x.ndim for x in operands)
    held = (hold(x if dtype.itemsize > 4 else x.astype(jnp.float32)) for x in operands)
    # Under `vmap`, a scalar operand has only the batch's axes.
    aligned = (x.reshape(x.shape + (1,) * (rank - x.ndim)) for x in held)
    return [narrow(hold(function(*jnp.broadcast_arrays(*aligned))), dtype)]


_FUSED = functools.partial(_body, _fma)
_BODIES = {
    name: functools.partial(_body, function)
    for name, function in {"add": lax.add, "sub": lax.sub, "mul": lax.mul, "div": quotient}.items()
}
ARITHMETIC = tuple(_BODIES)


def arithmetic(name: str, a: Array, b: Array, *, exact: bool = False) -> Array:
    if not exact:
        return getattr(lax, name)(a, b)
    return as_primitive(name, _BODIES[name], a, b, broadcasts=False)[0]


def multiply_add(a: Array, b: Array, c: Array) -> Array:
    """`a * b + c` of float32, rounded once. Operands are scalars, or broadcast at equal rank."""
    return as_primitive("fma", _FUSED, a, b, c, broadcasts=False)[0]


def _narrowed(x: Array, *, dtype: str) -> list[Array]:
    return [narrow(x, dtype)]


def converted(x: Array, dtype: str) -> Array:
    return as_primitive("convert", _narrowed, x, broadcasts=True, dtype=dtype)[0]
