"""int8 × int8 → int32 matrix products."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jqnn.kernels.devices import device_count
from jqnn.kernels.lanes import column_sums, is_plain, materialized
from jqnn.kernels.windows import is_at_most
from jqnn.numerics.platforms import if_accelerator

_FEWEST_WEIGHTS, _FEWEST_COLUMNS = 2**16, 64  # that make a loop of our own worth compiling
_CACHED_WEIGHTS, _LONG_ROW = 2**21, 1024
WORD = 4  # how many codes one lane of an integer dot product takes
BATCHED = (((2,), (1,)), ((0,), (0,)))  # the axes of `(b, m, k) × (b, k, n)`


@jax.jit(static_argnums=2)
def int8_dot(a: Array, b: Array, axes: Any) -> Array:
    """`lax.dot_general` with int32 sums. Every matrix product of codes goes through here.

    On an NVIDIA GPU, XLA's int8 kernel doubles every sum if its tile is 16 deep (JAX 0.11.2). The
    autotuner avoids that tile only for a depth of whole words, so zeros are added up to one.
    """
    (a_inner, b_inner), _ = axes

    def plain(a: Array, b: Array) -> Array:
        # JAX's setting may name an algorithm for floats.
        return lax.dot_general(a, b, axes, "default", jnp.int32)

    def in_words(x: Array, axis: int) -> Array:
        widths = [(0, -size % WORD if own == axis else 0) for own, size in enumerate(x.shape)]
        return materialized(jnp.pad(x, widths))

    if not a_inner or is_at_most(math.prod(a.shape[axis] for axis in a_inner) % WORD, 0):
        return plain(a, b)
    return if_accelerator(
        lambda a, b: plain(in_words(a, a_inner[0]), in_words(b, b_inner[0])), plain, a, b
    )


def plain_matmul(x: Array, w: Array) -> Array:
    """`(..., k) × (k, n)`, with its operands as they are."""
    return int8_dot(x, w, (((x.ndim - 1,), (0,)), ((), ())))


def matmul(x: Array, w: Array) -> Array:
    """`(..., k) × (k, n)`, in the form that suits the shapes."""
    return of_vector(x, jnp.int32(0), w) if is_vector(x, w) else on_kernel(x, w)


def is_vector(x: Array, w: Array) -> bool:
    """Whether `x` is one row, which does not pay for the fast kernel's packing of the weights."""
    if not is_plain(x, w):
        return False
    return x.size == len(w) and w.size >= _FEWEST_WEIGHTS and w.shape[1] >= _FEWEST_COLUMNS


@custom_vmap
def of_vector(x: Array, zero: Array, w: Array) -> Array:
    """`(x - zero) × w` for one row and a scalar `zero`, in one pass over the weights."""
    return _by_slices(x, zero, w)


@of_vector.def_vmap
def _of_vectors(size: int, is_mapped: list[bool], *operands: Array) -> tuple[Array, bool]:
    if is_mapped[2] or not is_mapped[0] or is_at_most(size, 1):
        return jax.vmap(_by_slices, [0 if own else None for own in is_mapped])(*operands), True
    x, zero, w = operands
    sums, totals = on_kernel(x, w), column_sums(lambda take: take(w).astype(jnp.int32), len(w))
    shifts = zero.reshape(-1, *(1,) * (x.ndim - 1)) * lax.broadcast_to_rank(totals, x.ndim)
    return sums - shifts, True


def _by_slices(x: Array, zero: Array, w: Array) -> Array:
    # Tied to the input, the weight is not widened ahead of a loop over tokens.
    steps, w = lax.optimization_barrier((x.astype(jnp.int32) - zero, w))
    column, w = steps.reshape(-1, 1), in_rows(w)
    is_wide = w.size > _CACHED_WEIGHTS and w.shape[1] >= _LONG_ROW
    sums = column_sums(lambda take: take(column) * take(w).astype(jnp.int32), len(w), is_wide)
    return sums.reshape(*x.shape[:-1], -1)


def on_kernel(x: Array, w: Array) -> Array:
    """The product by XLA's fast int8 kernel."""
    rows, columns = math.prod(x.shape[:-1]), w.shape[1]
    matrix = materialized(x).reshape(rows, x.shape[-1])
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
