"""int8 × int8 → int32 matrix products."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jqnn.kernels.windows import is_at_most


def plain_matmul(x: Array, w: Array) -> Array:
    """`(..., k) × (k, n)`, as XLA does it unaided."""
    return lax.dot_general(x, w, (((x.ndim - 1,), (0,)), ((), ())), preferred_element_type="int32")


def matmul(x: Array, w: Array) -> Array:
    """`(..., k) × (k, n)` on the fast kernel."""
    rows = math.prod(x.shape[:-1])
    matrix = x.reshape(rows, x.shape[-1])
    if is_at_most(rows, 1):
        # With one row, JAX 0.10 widens both operands to int32 and leaves the int8 kernel.
        matrix = jnp.pad(matrix, ((0, 1), (0, 0)))
    return plain_matmul(matrix, w)[:rows].reshape(*x.shape[:-1], w.shape[1])
