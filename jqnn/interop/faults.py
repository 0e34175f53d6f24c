"""Inputs at which a runtime stops, or whose int64 results do not fit JAX's int32.

A compiled model cannot raise an error, and a quantizer would turn a NaN into a code. So an
importer records a flag at each such place, and overwrites the outputs of the flagged examples.
"""

import contextlib
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.errors import InconclusiveDimensionOperation

from jqnn.core import checks
from jqnn.core.qtensor import QTensor

OUT_OF_RANGE = "An index out of range makes that example's outputs invalid."
_LARGE_FACTOR = 2**15
_REMEDY = "int64 runs as int32 unless JAX_ENABLE_X64=1 is set"


def holds_int64_in_32_bits() -> bool:
    return jax.dtypes.canonicalize_dtype(np.int64) != np.int64


def require_small_factor(factor: Any) -> None:
    """Refuse a factor as large as a hash has, whose products would nearly all overflow int32."""
    if (largest := np.abs(factor).max(initial=0)) >= _LARGE_FACTOR:
        raise ValueError(f"it multiplies int64 data by up to {largest:,}, but {_REMEDY}")


class Faults:
    def __init__(self) -> None:
        self._flags: list[Array] = []

    def __bool__(self) -> bool:
        return bool(self._flags)

    def note(self, is_bad: Any, cause: str) -> None:
        """Flag the examples where `is_bad` holds. If it is a constant, raise an error instead."""
        if checks.is_traced(is_bad):
            self._flags.append(is_bad.any(tuple(range(1, is_bad.ndim))))
        elif np.any(is_bad):
            raise ValueError(cause)

    def note_indices(self, indices: Any, size: Any, *, wraps: bool) -> None:
        """With `wraps`, a negative index counts from the end."""
        first = -size if wraps else 0
        if not checks.is_traced(indices):
            known = np.asarray(indices)
            with contextlib.suppress(InconclusiveDimensionOperation):
                if known.size and not first <= int(known.min()) <= int(known.max()) < size:
                    shown = checks.brief(known.tolist())
                    raise ValueError(f"its indices {shown} pass {size} values")
                return
        places, low, end = (jnp.asarray(x).astype(int) for x in (indices, first, size))
        self.note((places < low) | (places >= end), f"an index passes {size} values")

    def note_divisor(self, divisor: Any) -> None:
        xp = jnp if checks.is_traced(divisor) else np
        self.note(xp.equal(divisor, 0), "it divides an integer by zero")

    def note_overflow(self, reals: Any) -> None:
        """`reals` is an int64 result, computed once more in floats."""
        self.note(~(abs(reals) < 2.0**31), f"its result passes int32, and {_REMEDY}")

    def applied(self, y: Any) -> Any:
        """An output, where each faulty example is NaN, or else the lowest value of its type."""
        if isinstance(y, QTensor):
            return QTensor(self.applied(y.values), y.qparams)
        if not self._flags:
            return y
        masks = (
            flag.reshape(flag.shape + (1,) * (y.ndim - 1))
            if flag.ndim == 1 and flag.shape == y.shape[:1]
            else flag.any()
            for flag in self._flags
        )
        return jnp.where(functools.reduce(jnp.logical_or, masks), _marker(y), y)


def _marker(y: Array) -> np.ndarray:
    if checks.is_integer(y):
        return np.asarray(jnp.iinfo(y.dtype).min, y.dtype)
    return np.asarray(y.dtype != bool and np.nan).astype(y.dtype)
