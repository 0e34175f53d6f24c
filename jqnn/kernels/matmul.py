"""int8 × int8 → int32 matrix products."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jqnn.kernels.devices import device_count
from jqnn.kernels.windows import is_at_most


def plain_matmul(x: Array, w: Array) -> Array:
    """`(..., k) × (k, n)`, as XLA does it unaided."""
    return lax.dot_general(x, w, (((x.ndim - 1,), (0,)), ((), ())), preferred_element_type="int32")


def matmul(x: Array, w: Array) -> Array:
    """`(..., k) × (k, n)` on the fast kernel."""
    rows, columns = math.prod(x.shape[:-1]), w.shape[1]
    matrix = x.reshape(rows, x.shape[-1])
    # Given a single row or column, XLA widens both operands to int32 and leaves the int8 kernel.
    if is_at_most(rows, 1):
        matrix = jnp.pad(matrix, ((0, 1), (0, 0)))
    if is_at_most(columns, 1):
        w = jnp.pad(w, ((0, 0), (0, 1)))
    return plain_matmul(in_rows(matrix), in_rows(w))[:rows, :columns].reshape(
        *x.shape[:-1], columns
    )


def in_rows(matrix: Array) -> Array:
    """Keeps XLA from folding a transpose into the product, which has no int8 kernel."""
    if device_count(matrix) > 1:  # flattening would gather it
        return lax.optimization_barrier(matrix)
    return lax.optimization_barrier(matrix.ravel()).reshape(matrix.shape)
