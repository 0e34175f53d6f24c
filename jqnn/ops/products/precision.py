"""The precision of the operands of a float product."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp


def float_precision(otherwise: str = "highest") -> str:
    """The caller's `jax.default_matmul_precision`, or else full float32.

    By default, a GPU rounds the operands of a product to 11 bits, and a TPU to 8.
    """
    return jax.config.jax_default_matmul_precision or otherwise  # type: ignore[attr-defined]


def at_precision(precision: str | None) -> contextlib.AbstractContextManager[Any]:
    """For a model's product. If that names no precision, it has JAX's, as the float model does."""
    return jax.default_matmul_precision(precision or float_precision("default"))


def half_of(x: Any) -> str | None:
    """The type of `x` if it holds half floats, in which an accelerator then multiplies it."""
    return x.dtype.name if x.dtype in (jnp.bfloat16, jnp.float16) else None
