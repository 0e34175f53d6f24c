"""`QTensor`: integer codes together with their parameters."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.core import checks
from jqnn.core.qparams import QParams, fitted, require_qparams


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class QTensor:
    """A quantized array, and a pytree.

    `values` holds one code per element, in `qparams.dtype`. `qparams` fits its shape and counts
    its axis from the end, so a stack of `QTensor`s is a valid `QTensor`. It never converts to an
    array by itself: ask for `.values` or call `dequantize`.

    >>> QTensor([1, 2, 3], QParams(0.5)).shape
    (3,)
    """

    values: Array
    qparams: QParams

    def __init__(self, values: Any, qparams: QParams) -> None:
        codes = _checked_codes(values, require_qparams("qparams", qparams).dtype)
        object.__setattr__(self, "values", codes)
        object.__setattr__(self, "qparams", fitted(qparams, codes.shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The storage type of the codes."""
        return self.qparams.dtype

    @property
    def nbytes(self) -> int:
        """The size of the codes, scales and zero points."""
        return self.size * self.dtype.itemsize + self.qparams.nbytes

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "a QTensor does not convert to an array: "
            "use jqnn.dequantize(q) for its real values, or q.values for its codes"
        )

    def __repr__(self) -> str:
        is_concrete = isinstance(self.values, Array) and not checks.is_traced(self.values)
        codes = np.array2string(np.asarray(self.values), prefix=" " * 8) if is_concrete else None
        return f"QTensor({codes or checks.brief(self.values)}, {self.qparams!r})"

    def tree_flatten(self) -> tuple[tuple[Any, Any], None]:
        return (self.values, self.qparams), None

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        key = jax.tree_util.GetAttrKey
        return [(key("values"), self.values), (key("qparams"), self.qparams)], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Iterable[Any]) -> Self:
        q = object.__new__(cls)
        for name, child in zip(("values", "qparams"), children, strict=True):
            object.__setattr__(q, name, child)
        return q


def require_qtensor(name: str, value: Any) -> QTensor:
    if not isinstance(value, QTensor):
        raise TypeError(f"{name} must be a QTensor, got {checks.brief(value)}; see jqnn.quantize")
    return value


def _checked_codes(values: Any, dtype: np.dtype) -> Array:
    if isinstance(values, Array) and values.dtype == dtype:
        return values
    codes = checks.numbers("values", values)
    if not checks.is_integer(codes) and codes.size:
        raise TypeError(
            f"values must be integer codes, got {checks.brief(codes)}; jqnn.quantize takes reals"
        )
    if not np.can_cast(codes.dtype, dtype):
        if checks.is_traced(codes):
            raise TypeError(f"values are {codes.dtype}, but qparams.dtype is {dtype}")
        info = np.iinfo(dtype)
        valid = (codes >= info.min) & (codes <= info.max)
        checks.require_all("values", codes, valid, f"from {info.min} to {info.max} ({dtype})")
    with jax.ensure_compile_time_eval():
        return jnp.asarray(codes.astype(dtype))
