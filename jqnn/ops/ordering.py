"""Sorting and top-k, on `QTensor`s and on plain arrays.

The order is that of the real values. Ties go to the lowest index. NaN sorts as the largest value,
and `argmax` and `argmin` both find it, as NumPy's do.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, export, lax
from jax.errors import InconclusiveDimensionOperation
from jax.typing import ArrayLike, DTypeLike

from jqnn._util import lookup
from jqnn.core import checks
from jqnn.core.convert import to_reals
from jqnn.core.primitives import as_primitive
from jqnn.core.qtensor import QTensor, comparable, zero_codes
from jqnn.kernels.order import order
from jqnn.ops.arguments import varies
from jqnn.ops.shape import take_along_axis

RETURNS: dict[str, Any] = {"both": slice(None), "values": 0, "indices": 1}


def top_k(
    q: QTensor | ArrayLike,
    k: ArrayLike,
    *,
    axis: int = -1,
    largest: bool = True,
    returns: str = "both",
    index_dtype: DTypeLike = jnp.int32,
    max_k: int | None = None,
) -> Any:
    """Find the `k` largest or smallest values along an axis, and their indices.

    The order is that of the real values, with the most extreme first. Ties go to the lowest index,
    and NaN counts as the largest value.

    A traced `k` cannot set a shape, so the result then has `max_k` entries. Past `k`, the indices
    are -1 and the values are 0. Inside `jit`, an array made with `jnp` is traced, and one made with
    NumPy is not.

    Args:
        q: A `QTensor` or a plain array.
        k: How many values to keep, as an int or an array of one whole number. A number below 1
            means the whole axis. To export with a symbolic axis `n`, add the constraint `n >= k`.
        axis: The axis to search.
        largest: Whether to find the largest values, or else the smallest.
        returns: "values", "indices" or "both".
        index_dtype: The type of the indices: any integer or float type that holds them exactly.
        max_k: The length of the result for a traced `k`, even if `k` is larger. The default is the
            length of the axis.

    Returns:
        The pair `(values, indices)`, or the one that `returns` names. The values are a `QTensor` if
        `q` is one.

    Examples:
        >>> from jqnn import QParams, QTensor, ops
        >>> values, indices = ops.top_k(QTensor([3, 0, 100, 3], QParams(0.5)), 2)
        >>> values.values.tolist(), indices.tolist()
        ([100, 3], [2, 0])
    """
    q, axis = _operand(q, axis)
    part, k, size = lookup("returns", returns, RETURNS), _count(k), q.shape[axis]
    is_traced = checks.is_traced(k)
    dtype = _index_dtype(index_dtype, size, is_traced)
    if max_k is not None:
        max_k = checks.size("max_k", max_k, minimum=1)
        _require_within("max_k", max_k, size, f"axis={axis} has")
    if is_traced:
        length = max_k
    else:
        length = None if isinstance(k, int) and k < 1 else k
        _require_within("k", 0 if length is None else k, size, f"axis={axis} has")
        if max_k is not None:
            name = f"k={k} means the whole axis, and its length" if length is None else "k"
            _require_within(name, size if length is None else k, max_k, "max_k allows")
    values, indices = ranked(q, length, axis, bool(largest))
    if is_traced:
        is_kept = (lax.broadcasted_iota(jnp.int32, indices.shape, axis) < k) | (k < 1)
        values, indices = _zeroed(values, is_kept), jnp.where(is_kept, indices, -1)
    return (values, indices.astype(dtype))[part]


def sort(q: QTensor | ArrayLike, *, axis: int = -1, descending: bool = False) -> QTensor | Array:
    """Sort by real value along an axis. NaN counts as the largest value.

    Args:
        q: A `QTensor` or a plain array.
        axis: The axis to sort.
        descending: Whether the largest value comes first.

    Returns:
        The sorted values, as a `QTensor` if `q` is one.
    """
    return top_k(q, 0, axis=axis, largest=descending, returns="values")


def argsort(
    q: QTensor | ArrayLike,
    *,
    axis: int = -1,
    descending: bool = False,
    index_dtype: DTypeLike = jnp.int32,
) -> Array:
    """Find the indices that sort an axis by real value.

    Args:
        q: A `QTensor` or a plain array.
        axis: The axis to sort.
        descending: Whether the largest value comes first.
        index_dtype: The type of the indices: any integer or float type that holds them exactly.

    Returns:
        The indices, in the shape of `q`. Equal values keep their order in both directions.
    """
    return top_k(q, 0, axis=axis, largest=descending, returns="indices", index_dtype=index_dtype)


def argmax(
    q: QTensor | ArrayLike,
    *,
    axis: int | None = -1,
    keepdims: bool = False,
    index_dtype: DTypeLike = jnp.int32,
) -> Array:
    """Find the index of the largest real value along an axis.

    Args:
        q: A `QTensor` or a plain array.
        axis: The axis to search, or None for the flattened tensor.
        keepdims: Whether to keep that axis, with length 1.
        index_dtype: The type of the indices: any integer or float type that holds them exactly.

    Returns:
        The indices. Ties go to the lowest index, and a NaN wins, as in NumPy.
    """
    return _extreme(jnp.argmax, q, axis, keepdims, index_dtype)


def argmin(
    q: QTensor | ArrayLike,
    *,
    axis: int | None = -1,
    keepdims: bool = False,
    index_dtype: DTypeLike = jnp.int32,
) -> Array:
    """Find the index of the smallest real value along an axis.

    Args:
        q: A `QTensor` or a plain array.
        axis: The axis to search, or None for the flattened tensor.
        keepdims: Whether to keep that axis, with length 1.
        index_dtype: The type of the indices: any integer or float type that holds them exactly.

    Returns:
        The indices. Ties go to the lowest index, and a NaN wins, as in NumPy.
    """
    return _extreme(jnp.argmin, q, axis, keepdims, index_dtype)


def ranked(q: QTensor | Array, k: int | None, axis: int, largest: bool) -> tuple[Any, Array]:
    """`top_k` with its arguments normalized: the whole axis for None, and int32 indices."""
    if isinstance(q, QTensor):
        indices = _indices(_keys(q, [axis]), k, axis, largest)
        return take_along_axis(q, indices, axis), indices
    options: dict[str, Any] = {"k": k, "axis": axis % q.ndim - q.ndim, "largest": largest}
    values, indices = as_primitive("rank", _ranked_array, q, broadcasts=True, **options)
    return values, indices


def _ranked_array(x: Array, *, k: int | None, axis: int, largest: bool) -> list[Array]:
    indices = _indices(x, k, axis, largest)
    return [jnp.take_along_axis(x, indices, axis, mode="clip"), indices]


def _indices(keys: Array, k: int | None, axis: int, largest: bool) -> Array:
    return jnp.moveaxis(order(jnp.moveaxis(keys, axis, -1), k, largest), -1, axis)


def _keys(q: QTensor | Array, axes: Any) -> Array:
    """An array in the order of the real values. Codes are one only if they share a scale."""
    if not isinstance(q, QTensor):
        return q
    return to_reals(q) if any(varies(q, axis) for axis in axes) else comparable(q)


def _extreme(find: Any, q: Any, axis: int | None, keepdims: bool, index_dtype: DTypeLike) -> Array:
    if axis is None and not np.shape(getattr(q, "values", q)):
        return jnp.zeros((), _index_dtype(index_dtype, 1, False))
    q, index = _operand(q, -1 if axis is None else axis)
    size = q.size if axis is None else q.shape[index]
    if size == 0:
        raise ValueError(f"axis={axis} of shape {q.shape} has no values to choose from")
    keys = _keys(q, range(q.ndim) if axis is None else [index])
    return find(keys, axis, keepdims=keepdims).astype(_index_dtype(index_dtype, size, False))


def _operand(q: Any, axis: int) -> tuple[Any, int]:
    if not isinstance(q, QTensor):
        q = checks.exact_array("q", q)
    return q, checks.axis_index("axis", axis, q.ndim)


def _count(k: Any) -> Any:
    """A Python int, a symbolic size, or a traced int32 scalar."""
    if export.is_symbolic_dim(k):
        return k
    array = checks.numbers("k", k)
    if array.size != 1:
        raise ValueError(f"k must be a single number, got {checks.brief(k)}")
    if checks.is_traced(array):
        return array.reshape(()).astype(jnp.int32)
    checks.require_all(
        "k", array, np.isfinite(array) & (array == np.round(array)), "a whole number"
    )
    return int(array.reshape(()))


def _require_within(name: str, count: Any, most: Any, limit: str) -> None:
    try:
        is_within = count <= most
    except InconclusiveDimensionOperation:
        raise ValueError(
            f"{name}={count} may be more than the {most} values that {limit}: "
            f"add the constraint '{most} >= {count}' to the symbolic shape"
        ) from None
    if not is_within:
        raise ValueError(f"{name}={count} is more than the {most} values that {limit}")


def _index_dtype(given: DTypeLike, size: int, needs_negative: bool) -> Any:
    dtype = jnp.dtype(jnp.int32 if given is None else given)
    if jnp.issubdtype(dtype, jnp.floating):
        least, most = -1, 2 ** (jnp.finfo(dtype).nmant + 1)
    elif jnp.issubdtype(dtype, jnp.integer):
        least, most = jnp.iinfo(dtype).min, jnp.iinfo(dtype).max
    else:
        raise TypeError(f"index_dtype must be an integer or float type, got {dtype}")
    if needs_negative and least == 0:
        raise ValueError(f"index_dtype={dtype} cannot hold the -1 that pads for a traced k")
    if isinstance(size, int) or most < 2**24:
        _require_within("the axis length", size, most + 1, f"index_dtype={dtype} can index")
    return dtype


def _zeroed(values: Any, is_kept: Array) -> Any:
    if not isinstance(values, QTensor):
        return jnp.where(is_kept, values, jnp.zeros_like(values))
    return QTensor(jnp.where(is_kept, values.values, zero_codes(values)), values.qparams)
