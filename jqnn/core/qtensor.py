"""`QTensor`: codes together with their parameters."""

import contextlib
import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jqnn.core import checks, subbyte
from jqnn.core.formats import Format, label
from jqnn.core.layout import Layout
from jqnn.core.qparams import QParams, fitted, grid, is_uniform, require_qparams
from jqnn.core.state_dicts import register_with_flax

_ADVICE = (
    "pass it to jqnn.lift(function) to run code that takes arrays. "
    "jqnn.dequantize(q) returns its real values, and q.values holds its codes"
)


class _HintInName(type):
    """Puts a hint in the text of the class, which is all that errors of `jnp.einsum` quote."""

    def __str__(cls) -> str:
        return "<class 'jqnn.QTensor'> (to pass one for an array, use jqnn.lift)"


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class QTensor(metaclass=_HintInName):
    """A quantized array: low-precision codes together with their `QParams`.

    `quantize` makes one from real values, and the constructor wraps codes that you already have. A
    `QTensor` is a pytree, and a stack of them is a `QTensor` too, so it passes through `jit`,
    `vmap` and `scan`. It indexes, reshapes and transposes like an array, and each value keeps its
    parameters.

    `x @ q` and `q @ x` follow NumPy's `matmul`. They return float32, or the type of `x` if that is
    a 16-bit float. A `QTensor` never converts to an array by itself. Call `dequantize` for its real
    values, compute with `jqnn.ops`, or pass it to a function that `lift` has wrapped.

    Args:
        values: The codes, one for each element.
        qparams: Parameters that fit the shape of `values`.

    Attributes:
        data: The array that is stored. Codes of up to 4 bits are packed into bytes along the last
            axis. For wider codes it is the same as `values`.
        qparams: The parameters, with their `axis` counted from the end.

    Raises:
        TypeError: If `values` holds floats and the format needs integer codes.
        ValueError: If a code is outside the format, or `qparams` does not fit the shape.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jqnn
        >>> q = jqnn.QTensor([[1, 2], [3, 4]], jqnn.QParams([0.5, 2.0], axis=0))
        >>> q[1]
        QTensor([3 4], QParams(scale=2.0, zero_point=0, dtype=int8))
        >>> (jnp.ones(2) @ q).tolist()
        [6.5, 9.0]
    """

    data: Array
    qparams: QParams
    _spare: int | None  # the places in a row's last byte that hold no code; None if not packed

    def __init__(self, values: ArrayLike | Sequence[Any], qparams: QParams) -> None:
        format = require_qparams("qparams", qparams).format
        codes = _checked_codes(values, format)
        qparams, spare = fitted(qparams, codes.shape), subbyte.spare_codes(codes.shape, format)
        if spare is not None:
            with (
                contextlib.nullcontext()
                if checks.is_traced(codes)
                else jax.ensure_compile_time_eval()
            ):
                codes = subbyte.packed(codes, format)
        self._fill(codes, qparams, spare)

    @property
    def values(self) -> Array:
        """The codes, one for each element: integers of 8 bits or more, indices or small floats."""
        if self._spare is None:
            return self.data
        return subbyte.unpacked(self._bytes(), self.qparams.format, self._spare)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `values`."""
        if self._spare is None:
            return self.data.shape
        *leading, length = self._bytes().shape
        return *leading, length * (8 // self.qparams.format.bits) - self._spare

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def dtype(self) -> Any:
        """The format of the codes, as a NumPy type or a name."""
        return self.qparams.dtype

    @property
    def nbytes(self) -> int:
        """The size of the codes, scales and zero points in bytes."""
        return self.data.size * self.data.dtype.itemsize + self.qparams.nbytes

    @property
    def T(self) -> "QTensor":
        """The tensor with its axes reversed."""
        return self.transpose()

    def reshape(self, *shape: Any) -> "QTensor":
        """Change the shape. Each value keeps its parameters.

        Args:
            *shape: The new shape, as one tuple or as separate sizes. One size may be -1.

        Returns:
            A `QTensor` with the same values in the same order.
        """
        try:
            values = self.values.reshape(*shape)
        except (TypeError, ZeroDivisionError) as error:
            given = shape[0] if len(shape) == 1 else shape
            raise ValueError(
                f"shape={given} does not fit a tensor of shape {self.shape}"
            ) from error
        return moved(self, values, lambda layout: layout.reshape(values.shape))

    def transpose(self, *axes: Any) -> "QTensor":
        """Permute the axes. Each value keeps its parameters.

        Args:
            *axes: The new order, as one tuple or as separate axes. The default reverses them.

        Returns:
            The transposed `QTensor`.
        """
        given = axes[0] if len(axes) == 1 and np.ndim(axes[0]) else axes
        if not axes or axes[0] is None:
            given = range(self.ndim)[::-1]
        order = [checks.axis_index("axes", axis, self.ndim) for axis in given]
        if sorted(order) != list(range(self.ndim)):
            raise ValueError(f"axes={given} is not a permutation of the {self.ndim} axes of q")
        return moved(self, self.values.transpose(order), lambda layout: layout.transpose(order))

    def __getitem__(self, key: Any) -> "QTensor":
        given = key if isinstance(key, tuple) else (key,)
        entries = [np.asarray(e) if isinstance(e, list) else e for e in given]
        if self._spare is not None:
            key = _spelled_out(entries, self.ndim)
            last = next(entry for entry in reversed(key) if entry is not Ellipsis)
            if isinstance(last, slice) and last == slice(None):
                # Only the leading axes are indexed, so nothing has to be unpacked.
                data, qparams = self.data[tuple(entries)], self.qparams
                if not is_uniform(qparams):
                    shape = (*data.shape[:-1], self.shape[-1])
                    layout = Layout.of(qparams, self.shape).index(key, shape)
                    qparams = fitted(layout.qparams(), shape)
                return QTensor.tree_unflatten(self._spare, (data, qparams))
        values = self.values[tuple(entries)]
        return moved(
            self, values, lambda own: own.index(_spelled_out(entries, self.ndim), values.shape)
        )

    def __len__(self) -> int:
        return self.shape[0] if self.shape else len(self.data)

    def __iter__(self) -> Iterator["QTensor"]:
        return (self[index] for index in range(len(self)))

    def __matmul__(self, other: Any) -> Array:
        return _matmul(self, other)

    def __rmatmul__(self, other: Any) -> Array:
        return _matmul(other, self)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Array:
        """NumPy's `x @ q` comes here."""
        is_product = ufunc is np.matmul and method == "__call__" and not options
        return _matmul(*operands) if is_product else self.__array__()

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"a QTensor does not convert to an array: {_ADVICE}")

    __bool__ = __neg__ = __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = __array__
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __array__

    if not TYPE_CHECKING:  # or any name would pass for an attribute

        def __getattr__(self, name: str) -> NoReturn:
            advice = f": {_ADVICE}" if hasattr(np.ndarray, name) else ""
            raise AttributeError(f"a QTensor has no attribute {name!r}{advice}")

    def __repr__(self) -> str:
        codes = (
            checks.brief(self.data) if self._spare is None else f"data={checks.brief(self.data)}"
        )
        if isinstance(self.data, Array) and self.data.ndim >= (self._spare is not None):
            with jax.ensure_compile_time_eval():
                if not checks.is_traced(self.data):
                    codes = np.array2string(np.asarray(self.values), prefix=" " * 8)
        return f"QTensor({codes}, {self.qparams!r})"

    def _bytes(self) -> Array:
        if not self.data.shape:
            raise ValueError(
                f"vmap or scan has split a vector of {self.dtype} codes, which share their bytes. "
                "Map over its .values instead"
            )
        return self.data

    def _fill(self, *fields: Any) -> None:
        for name, field in zip(("data", "qparams", "_spare"), fields, strict=True):
            object.__setattr__(self, name, field)
        if "flax.serialization" in sys.modules:
            register_with_flax(QTensor)

    def tree_flatten(self) -> tuple[tuple[Any, Any], int | None]:
        return (self.data, self.qparams), self._spare

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], int | None]:
        key, name = jax.tree_util.GetAttrKey, "values" if self._spare is None else "data"
        return [(key(name), self.data), (key("qparams"), self.qparams)], self._spare

    @classmethod
    def tree_unflatten(cls, spare: int | None, children: Iterable[Any]) -> Self:
        q = object.__new__(cls)
        q._fill(*children, spare)
        return q


jax.export.register_pytree_node_serialization(
    QTensor,
    serialized_name="jqnn.QTensor",
    serialize_auxdata=lambda spare: b"" if spare is None else bytes([spare]),
    deserialize_auxdata=lambda text: text[0] if text else None,
)


def _matmul(a: Any, b: Any) -> Array:
    from jqnn.ops.products.einsum import matmul  # the ops are built on this module

    return matmul(a, b)


def require_qtensor(name: str, value: Any) -> QTensor:
    if not isinstance(value, QTensor):
        raise TypeError(f"{name} must be a QTensor, got {checks.brief(value)}; see jqnn.quantize")
    return value


def moved(q: QTensor, values: Array, follow: Callable[[Layout], Layout]) -> QTensor:
    """The rearranged codes of `q`, with its parameters rearranged by `follow`."""
    if is_uniform(q.qparams):
        return QTensor(values, q.qparams)
    return QTensor(values, follow(Layout.of(q.qparams, q.shape)).qparams())


def loose(q: QTensor) -> QTensor:
    """`q` with its unpacked `values` as its leaf, which is how the graph's ops see it."""
    return QTensor.tree_unflatten(None, (q.values, q.qparams))


def zero_codes(q: QTensor) -> Array:
    """The codes that stand for 0, arranged to broadcast against `q`."""
    format = q.qparams.format
    if not format.has_zero:
        raise ValueError(
            f"this op needs a code for 0, which {label(format.dtype)} does not have. "
            "Compute on jqnn.dequantize(q)"
        )
    if not format.is_integer:
        return jnp.asarray(0 if format.is_float else format.codebook.index(0), format.codes)
    return grid(q.qparams, q.shape).zero_point.astype(format.codes)


def comparable(q: QTensor) -> Array:
    """The codes in a type that XLA orders, and that has a value below all of them."""
    if q.qparams.format.is_mirrored:
        raise TypeError(
            f"this op orders codes, and those of {q.dtype} fall where a scale is negative. "
            "Compute on jqnn.dequantize(q)"
        )
    return q.values.astype(jnp.float32) if q.qparams.format.is_float else q.values


def stacked(q: QTensor) -> QTensor:
    """`q` as a stack of its rows: each leaf leads with that axis, as `scan` needs."""
    layout = Layout.of(q.qparams, q.shape)
    is_split = layout.block is not None and layout.block[0] == 0
    qparams = fitted((layout.unblocked() if is_split else layout).qparams(stack=1), q.shape)
    (data, _), spare = (loose(q) if q.ndim == 1 else q).tree_flatten()
    return QTensor.tree_unflatten(spare, (data, qparams))


def stacked_leaves(tensors: Iterable[Any]) -> list[Any]:
    """Arrays and `QTensor`s, with every leaf leading with its tensor's first axis."""
    return [stacked(x) if isinstance(x, QTensor) else x for x in tensors]


def member(tensors: Iterable[Any], index: Any) -> list[Any]:
    """`x[index]` of each tensor, as a slice of its leaves. The index is clamped."""
    take = functools.partial(jax.lax.dynamic_index_in_dim, allow_negative_indices=False)
    return jax.tree.map(lambda leaf: take(leaf, index, keepdims=False), stacked_leaves(tensors))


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


def _checked_codes(values: Any, format: Format) -> Array:
    dtype, is_traced = format.codes, checks.is_traced(values)
    # The type of a narrow integer or an index says nothing of its range.
    is_proof = format.is_plain or format.is_float or is_traced
    if (
        isinstance(values, Array)
        and values.dtype == dtype
        and (is_proof or not values.is_fully_addressable)
    ):
        return values
    codes = checks.numbers("values", values)
    if not format.is_float and not checks.is_integer(codes) and codes.size:
        raise TypeError(
            f"values must be integer codes, got {checks.brief(codes)}; jqnn.quantize takes reals"
        )
    if is_traced:
        if codes.dtype.name not in (dtype.name, str(format.integers)) and (
            format.is_float or not np.can_cast(codes.dtype, dtype)
        ):
            raise TypeError(f"values are {codes.dtype}, but qparams.dtype is {format.name}")
    elif format.is_float:
        exact = codes.astype(np.float64)
        valid = (codes.dtype == dtype) | (exact.astype(dtype).astype(np.float64) == exact)
        checks.require_all("values", codes, valid, f"values of {dtype} (jqnn.quantize rounds)")
    else:
        low, high = subbyte.field_range(format)
        codes = codes.astype(np.int8) if codes.dtype.kind == "V" else codes
        if codes.size and not (low <= codes.min() and codes.max() <= high):
            valid = (codes >= low) & (codes <= high)
            checks.require_all("values", codes, valid, f"from {low} to {high} ({format.name})")
    if isinstance(values, Array) and values.dtype == dtype:
        return values  # where it is, on its devices
    with jax.ensure_compile_time_eval():
        return checks.as_array(codes.astype(dtype))
