"""The graph's ops for complex numbers, special functions and linear algebra. All stay float."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jqnn.graph.ops.op import Op

# Each is the `lax` function of that name, and has no options.
SPECIAL = (
    *("complex", "real", "imag", "population_count", "clz"),
    *("bessel_i0e", "bessel_i1e", "igamma", "igammac", "betainc", "polygamma", "zeta"),
)
# Each is the `lax.linalg` function of that name, with these keywords as its options.
LINEAR_ALGEBRA = {
    "cholesky": (),
    "eig": ("compute_left_eigenvectors", "compute_right_eigenvectors"),
    "eigh": ("lower", "sort_eigenvalues", "subset_by_index"),
    "householder_product": (),
    "lu": (),
    "lu_pivots_to_permutation": ("permutation_size",),
    "qr": ("pivoting", "full_matrices"),
    "svd": ("full_matrices", "compute_uv", "subset_by_index"),
    "triangular_solve": ("left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"),
    "tridiagonal_solve": (),
}
# Comparisons in the order that sorting uses, where NaN is the largest.
TOTAL_ORDER = ("eq_to", "lt_to", "le_to")


def _linear_algebra(name: str) -> Op:
    def run(*operands: Array, **options: Any) -> Any:
        results = getattr(lax.linalg, name)(*operands, **options)
        return list(results) if isinstance(results, tuple) else results

    return Op(run)


# The graph holds these functions' inner step alone, which gives its results in its own order.
def _eigh(x: Array, **options: Any) -> list[Array]:
    return list(lax.linalg.eigh(x, symmetrize_input=False, **options))


def _svd(x: Array, **options: Any) -> list[Array]:
    results: Any = lax.linalg.svd(x, **options)
    return [results[1], results[0], results[2]] if options["compute_uv"] else [results]


_OTHERS: dict[str, Callable[..., Any]] = {
    "cholesky": lambda x: lax.linalg.cholesky(x, symmetrize_input=False),
    "eigh": _eigh,
    "svd": _svd,
    "conj": jnp.conj,
    "log2": jnp.log2,
    "fft": lambda x, *, kind, lengths: lax.fft(x, lax.FftType[kind.upper()], lengths),
}

MATH_OPS: dict[str, Op] = {
    **{name: Op(getattr(lax, name)) for name in SPECIAL},
    **{name: Op(getattr(lax, f"{name}_p").bind) for name in TOTAL_ORDER},
    **{name: _linear_algebra(name) for name in LINEAR_ALGEBRA},
    **{name: Op(run) for name, run in _OTHERS.items()},
}
