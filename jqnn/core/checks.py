"""Checks of arguments. Shapes and types are always checked; values whenever they are concrete."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.floating))


def is_integer(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.integer))


def numbers(name: str, value: Any) -> Any:
    """`value` as an array of real numbers: NumPy's if concrete, so that it can be checked."""
    try:
        array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of numbers, got {brief(value)}") from error
    if not (is_float(array) or is_integer(array)):
        raise TypeError(f"{name} must hold real numbers, got {brief(value)}")
    return array


def real_array(name: str, value: Any) -> Array:
    """`value` as a JAX array of floats. Integers count as the reals that they equal."""
    array = value if isinstance(value, Array) else numbers(name, value)
    if is_integer(array):
        return jnp.asarray(array.astype(np.float32))
    if not is_float(array):
        raise TypeError(f"{name} must hold real numbers, got {brief(value)}")
    return jnp.asarray(array)


def require_all(name: str, values: np.ndarray, valid: Any, requirement: str) -> None:
    """Raise, quoting the first of `values` that is not `valid`."""
    valid = np.asarray(valid)
    if not valid.all():
        index = tuple(map(int, np.unravel_index(valid.argmin(), valid.shape)))
        where = f" at index {index[0] if len(index) == 1 else index}" if index else ""
        value = np.broadcast_to(values, valid.shape)[index]
        raise ValueError(f"{name} must be {requirement}, got {value}{where}")


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    """`value` as a Python int."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {brief(value)}") from None
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {number}")
    return number


def axis_index(name: str, axis: Any, rank: int) -> int:
    """`axis` counted from the front."""
    if not -rank <= integer(name, axis) < rank:
        raise ValueError(f"{name}={axis} is out of range for a tensor of rank {rank}")
    return int(axis) % rank


def brief(value: Any) -> str:
    """A value as an error message quotes it."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        kind = "array" if isinstance(value, Array | np.ndarray) else type(value).__name__
        return f"{kind} {value.dtype}[{', '.join(map(str, value.shape))}]"
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
