"""`QTensor`: integer codes together with their parameters."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.core import checks
from jqnn.core.layout import Layout
from jqnn.core.qparams import QParams, fitted, grid, is_uniform, require_qparams


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class QTensor:
    """A quantized array, and a pytree.

    `values` holds one code per element, in `qparams.dtype`. `qparams` fits its shape and counts
    its axis from the end, so a stack of `QTensor`s is a valid `QTensor`. It indexes, reshapes and
    transposes like an array, and each value keeps its parameters. It never converts to an array
    by itself: ask for `.values` or call `dequantize`.

    >>> QTensor([[1, 2], [3, 4]], QParams([0.5, 2.0], axis=0))[1]
    QTensor([3 4], QParams(scale=2.0, zero_point=0, dtype=int8))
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

    @property
    def T(self) -> "QTensor":
        return self.transpose()

    def reshape(self, *shape: Any) -> "QTensor":
        """The same values in another shape, given as one tuple or as its sizes."""
        try:
            values = self.values.reshape(*shape)
        except (TypeError, ZeroDivisionError) as error:
            given = shape[0] if len(shape) == 1 else shape
            raise ValueError(
                f"shape={given} does not fit a tensor of shape {self.shape}"
            ) from error
        return moved(self, values, lambda layout: layout.reshape(values.shape))

    def transpose(self, *axes: Any) -> "QTensor":
        """Permute the axes; by default, reverse them."""
        given = axes[0] if len(axes) == 1 and np.ndim(axes[0]) else axes
        if not axes or axes[0] is None:
            given = range(self.ndim)[::-1]
        order = [checks.axis_index("axes", axis, self.ndim) for axis in given]
        if sorted(order) != list(range(self.ndim)):
            raise ValueError(f"axes={given} is not a permutation of the {self.ndim} axes of q")
        return moved(self, self.values.transpose(order), lambda layout: layout.transpose(order))

    def __getitem__(self, key: Any) -> "QTensor":
        entries = [np.asarray(e) if isinstance(e, list) else e for e in _as_tuple(key)]
        values = self.values[tuple(entries)]
        return moved(
            self, values, lambda own: own.index(_spelled_out(entries, self.ndim), values.shape)
        )

    def __len__(self) -> int:
        return len(self.values)

    def __iter__(self) -> Iterator["QTensor"]:
        return (self[index] for index in range(len(self)))

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "a QTensor does not convert to an array: "
            "use jqnn.dequantize(q) for its real values, or q.values for its codes"
        )

    __bool__ = __array__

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


jax.export.register_pytree_node_serialization(
    QTensor,
    serialized_name="jqnn.QTensor",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: None,
)


def require_qtensor(name: str, value: Any) -> QTensor:
    if not isinstance(value, QTensor):
        raise TypeError(f"{name} must be a QTensor, got {checks.brief(value)}; see jqnn.quantize")
    return value


def moved(q: QTensor, values: Array, follow: Callable[[Layout], Layout]) -> QTensor:
    """The rearranged codes of `q`, with its parameters rearranged by `follow`."""
    if is_uniform(q.qparams):
        return QTensor(values, q.qparams)
    return QTensor(values, follow(Layout.of(q.qparams, q.shape)).qparams())


def zero_codes(q: QTensor) -> Array:
    """The codes that stand for 0, arranged to broadcast against `q`."""
    return grid(q.qparams, q.shape).zero_point.astype(q.dtype)


def stacked(q: QTensor) -> QTensor:
    """`q` as a stack of its rows: each leaf leads with that axis, as `scan` needs."""
    layout = Layout.of(q.qparams, q.shape)
    is_split = layout.block is not None and layout.block[0] == 0
    return QTensor(q.values, (layout.unblocked() if is_split else layout).qparams(stack=1))


def _as_tuple(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _spelled_out(entries: list[Any], rank: int) -> list[Any]:
    """An index with one entry for each axis. An Ellipsis stays, since it separates arrays."""
    key: list[Any] = []
    for entry in entries:
        is_mask = isinstance(entry, bool) or getattr(entry, "dtype", None) == np.dtype(bool)
        if is_mask and not np.ndim(entry):
            raise TypeError(f"a QTensor cannot be indexed by the single truth value {entry}")
        key += np.nonzero(entry) if is_mask else [entry]
    missing = rank - sum(entry is not None and entry is not Ellipsis for entry in key)
    at = next((i for i, entry in enumerate(key) if entry is Ellipsis), len(key))
    return [*key[:at], *[slice(None)] * missing, *key[at:]]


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
