"""Checks of arguments. Shapes and types are always checked; values whenever they are concrete."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.numerics.host import is_traced

_SMALL_BYTES = 2**22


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


def as_array(x: Any) -> Array:
    """`jnp.asarray`, which would compile a copy for each shape of a small NumPy array."""
    if isinstance(x, np.ndarray) and x.nbytes <= _SMALL_BYTES:
        return jax.device_put(np.array(x, order="C"))  # it may keep the buffer that it is given
    return jnp.asarray(x)


def real_array(name: str, value: Any) -> Array:
    """`value` as a JAX array of floats. Integers count as the reals that they equal."""
    array = value if isinstance(value, Array) else numbers(name, value)
    if is_integer(array):
        return jnp.asarray(array.astype(np.float32))
    if not is_float(array):
        raise TypeError(f"{name} must hold real numbers, got {brief(value)}")
    return jnp.asarray(array)


def exact_array(name: str, value: Any) -> Array:
    """`value` as a JAX array. Integers that its type cannot hold are refused, not wrapped."""
    array = value if isinstance(value, Array) else numbers(name, value)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if is_integer(array) and dtype != array.dtype:
        require_all(name, np.asarray(array), array == array.astype(dtype), f"within {dtype}")
    return jnp.asarray(array.astype(dtype))


def require_all(name: str, values: np.ndarray, valid: Any, requirement: str) -> None:
    """Raise, quoting the first of `values` that is not `valid`."""
    valid = np.asarray(valid)
    if not valid.all():
        index = tuple(map(int, np.unravel_index(valid.argmin(), valid.shape)))
        where = f" at index {index[0] if len(index) == 1 else index}" if index else ""
        value = np.broadcast_to(values, valid.shape)[index]
        raise ValueError(f"{name} must be {requirement}, got {value}{where}")


def shape(name: str, x: Any, expected: Sequence[Any], meaning: str = "") -> None:
    """Raise unless `x` has the shape. In it, None is any size and `...` any number of axes."""
    message = f"{name} must have shape {meaning or tuple(expected)}, got {x.shape}"
    _expect(chex.assert_shape, x, expected, ValueError(message))


def rank(name: str, x: Any, expected: int, meaning: str) -> None:
    _expect(chex.assert_rank, x, expected, ValueError(f"{name} must be {meaning}, got {x.shape}"))


def integers(name: str, x: Any) -> None:
    """Raise unless the array `x` is of an integer type."""
    _expect(chex.assert_type, x, int, TypeError(f"{name} must hold integers, got {brief(x)}"))


def _expect(assertion: Callable[..., None], x: Any, expected: Any, error: Exception) -> None:
    """Run a chex assertion, but raise `error`, whose message names the argument."""
    dtype = x.qparams.format.codes if hasattr(x, "qparams") else x.dtype
    try:
        assertion(jax.ShapeDtypeStruct(x.shape, dtype), expected)
    except AssertionError:
        raise error from None


def integer(name: str, value: Any, minimum: int | None = None) -> int:
    """`value` as a Python int."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {brief(value)}") from None
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {number}")
    return number


def flag(name: str, value: Any) -> bool:
    """`value` as a Python bool. A string is refused, because even "false" would be true."""
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, got {brief(value)}")
    return bool(value)


def size(name: str, value: Any, minimum: int = 0) -> Any:
    """`value` as a Python int, or as the symbolic size that it is."""
    return value if jax.export.is_symbolic_dim(value) else integer(name, value, minimum)


def axis_index(name: str, axis: Any, rank: int) -> int:
    """`axis` counted from the front."""
    if not -rank <= integer(name, axis) < rank:
        raise ValueError(f"{name}={axis} is out of range for a tensor of rank {rank}")
    return int(axis) % rank


def axis_indices(name: str, axes: Any, rank: int) -> tuple[int, ...]:
    """One axis, several, or all of them for None, each counted from the front."""
    given = range(rank) if axes is None else axes if isinstance(axes, Sequence) else [axes]
    indices = tuple(axis_index(name, axis, rank) for axis in given)
    if len(set(indices)) < len(indices):
        raise ValueError(f"{name}={axes} names an axis twice")
    return indices


def brief(value: Any) -> str:
    """A value as an error message quotes it."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        kind = "array" if isinstance(value, Array | np.ndarray) else type(value).__name__
        dtype = "float0" if str(value.dtype) == str(jax.dtypes.float0) else value.dtype
        return f"{kind} {dtype}[{', '.join(map(str, value.shape))}]"
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."
