"""The three forms of a tensor while a model is traced.

A NumPy array is known beforehand: a weight, or arithmetic on shapes, which may hold symbolic
sizes. A `QTensor` is a dequantized weight that still has its codes. The rest are JAX's.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, export

from jqnn.core import checks
from jqnn.core.convert import dequantize, has_kernels
from jqnn.core.qparams import is_uniform
from jqnn.core.qtensor import QTensor
from jqnn.interop.onnx_in.real_sizes import RealSize

Value = Any


def is_known(*values: Value) -> bool:
    return all(value is None or isinstance(value, np.ndarray) for value in values)


def is_symbolic(value: Value) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == object


def is_real(value: Value) -> bool:
    """Whether it holds sizes that have been cast to float."""
    return is_symbolic(value) and any(isinstance(x, RealSize | float) for x in value.flat)


def each(function: Callable[..., Any], *arrays: np.ndarray) -> np.ndarray:
    """A function of sizes, on arrays of them."""
    return known(np.frompyfunc(function, len(arrays), 1)(*arrays))


def known(value: Any) -> np.ndarray:
    """Numbers or sizes as an array. Only one with a symbolic size holds objects."""
    if isinstance(value, np.ndarray | np.generic | Array) and value.dtype != object:
        return np.asarray(value)
    sizes = np.array(value, object)
    if any(export.is_symbolic_dim(getattr(size, "numerator", size)) for size in sizes.flat):
        return sizes
    if is_real(sizes):
        reals = (getattr(x, "numerator", x) / getattr(x, "denominator", 1) for x in sizes.flat)
        return np.fromiter(reals, np.float32).reshape(sizes.shape)
    return sizes.astype(np.int64)


def traced(value: Value) -> Array:
    """As JAX holds it, where int64 is int32 unless 64-bit mode is on."""
    if isinstance(value, QTensor):
        return dequantize(value)
    if is_real(value):
        reals = [x if isinstance(x, RealSize) else RealSize(x) for x in value.flat]
        floats = [jnp.asarray(x.numerator, jnp.float32) / x.denominator for x in reals]
        return jnp.stack(floats).reshape(value.shape)
    if is_symbolic(value):
        sizes = [jnp.asarray(size, usable(np.int64)) for size in value.flat]
        return jnp.stack(sizes).reshape(value.shape)
    if isinstance(value, np.ndarray) and checks.is_integer(value):
        return checks.exact_array("an integer constant", value.astype(byte_sized(value.dtype)))
    return jnp.asarray(value)


def usable(dtype: Any) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(byte_sized(dtype))


def byte_sized(dtype: Any) -> np.dtype:
    """Integers of 2 or 4 bits take a byte."""
    if jnp.issubdtype(dtype, jnp.integer) and (info := jnp.iinfo(dtype)).bits < 8:
        return np.dtype(np.int8 if info.min else np.uint8)
    return np.dtype(dtype)


def library(*values: Value) -> tuple[Any, ...]:
    """NumPy and the values if all are known, or else `jax.numpy` and the values traced."""
    return (np, *values) if is_known(*values) else (jnp, *map(traced, values))


def along(vector: Value, axis: int, rank: int) -> Array:
    """One number for each position along an axis."""
    return traced(vector).reshape([-1 if a == axis % rank else 1 for a in range(rank)])


def setting(name: str, value: Value) -> np.ndarray:
    """An input that has to be known, because it decides a shape or a kernel."""
    if isinstance(value, QTensor):
        if (
            is_uniform(qparams := value.qparams)
            and has_kernels(qparams)
            and qparams.format.is_plain
        ):
            # NumPy gives the same floats, and compiles nothing.
            codes, zero, scale = map(np.asarray, (value.values, qparams.zero_point, qparams.scale))
            return np.asarray((codes.astype(np.float32) - zero) * scale, np.float32)
        with jax.ensure_compile_time_eval():
            return np.asarray(dequantize(value))
    if not isinstance(value, np.ndarray):
        raise ValueError(f"its {name} must follow from constants and plain arithmetic on sizes")
    return value


def listed(name: str, value: Value) -> list[Any]:
    """A setting that is an input in some versions of an operator, and an attribute in others."""
    if is_real(value):
        raise ValueError(f"its {name} must not be floats that depend on open sizes")
    return list(value) if isinstance(value, tuple) else setting(name, value).reshape(-1).tolist()


def single(name: str, value: Value) -> Any:
    numbers = [value] if isinstance(value, int | float) else listed(name, value)
    if len(numbers) != 1:
        raise ValueError(f"its {name} must be one number, got {len(numbers)}")
    return numbers[0]
