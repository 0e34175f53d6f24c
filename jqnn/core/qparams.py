"""`QParams`: how codes stand for real numbers."""

import dataclasses
import functools
import json
from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jqnn.core import checks
from jqnn.core.formats import MIN_BITS, Format, code_range, format_of, label, storage_dtype
from jqnn.numerics.base import Grid
from jqnn.numerics.exact import as_float, power_of_two_below

NO_BITS = 0  # stands for a traced width that the type does not have
_LEAVES = ("scale", "zero_point", "bits")
_STATIC = ("dtype", "axis", "block_size", "narrow", "_rank")


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class QParams:
    """Quantization parameters, which map codes to real values.

    For integer formats, `real = (code - zero_point) * scale`. In codebooks and float formats, a
    code selects a level, `real = level * scale`, and the zero point is 0. Use `choose_qparams` to
    find parameters from data.

    `QParams` is a pytree. `scale`, `zero_point` and `bits` are leaves of one shape, so `vmap` can
    map over them and new values need no new compilation. The other attributes are static. Leading
    axes that `vmap` or stacking adds to the leaves line up with the leading axes of the tensor.

    An invalid value, such as a negative scale, raises an error. A traced value cannot be checked,
    so an invalid one makes the scale NaN instead. `jqnn.testing.assert_valid` detects that.

    Args:
        scale: The real distance between neighbouring codes. It is a scalar for per-tensor
            parameters, a vector with `axis`, or an array of the tensor's rank with `block_size`.
        zero_point: The code that stands for 0. A float zero point is trainable, and is rounded and
            clamped when it is used. Only the formats "affine2" to "affine8" keep its fraction.
        dtype: The format of the codes: a JAX type, a name such as "int4" or "nvfp4", or a
            `Codebook`.
        axis: The axis along which the parameters vary, as in ONNX. Scalar parameters ignore it.
        block_size: How many neighbours along `axis` share parameters. The last block may be short.
            A pair means 2-D blocks over the last two axes, and needs no `axis`.
        bits: A width, from 2 up, to which integer codes are clamped without changing their storage.
            It may be traced.
        narrow: Whether to drop the lowest integer code, so that int8 spans ±127.

    Attributes:
        scale: The scales, in float32 unless they were given in half precision.
        zero_point: The zero points, in the shape of `scale`.
        bits: The width of the codes, as int32 in the shape of `scale`.
        dtype: The NumPy type of the format, or its name if it has no such type.
        axis: The axis along which the parameters vary, or None.
        block_size: The size of a block, or None.
        narrow: Whether the lowest integer code is unused.

    Examples:
        >>> import jqnn
        >>> jqnn.QParams(0.5, 128, "uint8")
        QParams(scale=0.5, zero_point=128, dtype=uint8)

        One scale for each row:

        >>> jqnn.QParams([0.5, 0.25], axis=0)
        QParams(scale=float32[2], zero_point=int8[2], dtype=int8, axis=0)
    """

    scale: Array
    zero_point: Array
    bits: Array
    dtype: Any  # a NumPy type, or the name of a format that has none
    axis: int | None
    block_size: Any  # None, a number, or a pair until `fitted` gives each row its parameters
    narrow: bool
    _rank: int  # of the leaves, without stack dimensions

    def __init__(
        self,
        scale: ArrayLike | Sequence[Any],
        zero_point: ArrayLike | Sequence[Any] = 0,
        dtype: DTypeLike = jnp.int8,
        *,
        axis: int | None = None,
        block_size: int | tuple[int, int] | None = None,
        bits: ArrayLike | Sequence[Any] | None = None,
        narrow: bool = False,
    ) -> None:
        format = format_of(dtype)
        dtype, narrow = format.dtype, narrow and format.is_integer
        leaves = _checked_leaves(scale, zero_point, bits, format)
        shape = leaves[0].shape
        if shape == () or (shape == (1,) and axis is None and block_size is None):
            shape, axis, block_size = (), None, None
        else:
            axis, block_size = _checked_granularity(shape, axis, block_size)
        # Concrete parameters stay concrete inside `jit`, so that later checks can read them.
        with jax.ensure_compile_time_eval():
            arrays = [checks.as_array(leaf.reshape(shape)) for leaf in leaves]
        self._fill(arrays, (dtype, axis, block_size, bool(narrow), len(shape)))

    @property
    def format(self) -> Format:
        """A description of the format.

        It has a `name`, a number of `bits`, the flag `is_integer`, and `codes`, which is the type
        of `QTensor.values`.
        """
        return format_of(self.dtype)

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """The leading axes that `vmap` or stacking has added to the leaves."""
        return self.scale.shape[: self.scale.ndim - self._rank]

    @property
    def nbytes(self) -> int:
        """The size of the scales and zero points in bytes. An MX or float8 scale counts as one."""
        format = self.format
        scale = 1 if format.is_mx or format.scales else self.scale.dtype.itemsize
        zero_point = self.zero_point.dtype.itemsize if format.has_zero_point else 0
        return self.scale.size * (scale + zero_point)

    def _fill(self, leaves: Iterable[Any], static: Iterable[Any]) -> None:
        for name, value in zip(_LEAVES + _STATIC, (*leaves, *static), strict=True):
            object.__setattr__(self, name, value)

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        static = (self.dtype, self.axis, self.block_size, self.narrow, self._rank)
        return (self.scale, self.zero_point, self.bits), static

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        leaves, static = self.tree_flatten()
        return list(zip(map(jax.tree_util.GetAttrKey, _LEAVES), leaves, strict=True)), static

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], leaves: Iterable[Any]) -> Self:
        qparams = object.__new__(cls)
        qparams._fill(leaves, static)
        return qparams

    def __repr__(self) -> str:
        parts = [f"scale={_show(self.scale)}", f"zero_point={_show(self.zero_point)}"]
        parts.append(f"dtype={label(self.dtype)}")
        parts += [f"{n}={getattr(self, n)}" for n in _STATIC[1:3] if getattr(self, n) is not None]
        if not _has_values(self.bits) or np.any(np.asarray(self.bits) != self.format.bits):
            parts.append(f"bits={_show(self.bits)}")
        if self.narrow:
            parts.append("narrow=True")
        return f"QParams({', '.join(parts)})"


def static_of(dtype: str, axis: int | None, block: Any, *rest: Any) -> tuple[Any, ...]:
    """The static part of a `QParams`, from JSON's values."""
    return storage_dtype(dtype), axis, tuple(block) if isinstance(block, list) else block, *rest


jax.export.register_pytree_node_serialization(
    QParams,
    serialized_name="jqnn.QParams",
    serialize_auxdata=lambda static: json.dumps(static, default=str).encode(),
    deserialize_auxdata=lambda text: static_of(*json.loads(text)),
)


def require_qparams(name: str, value: Any) -> QParams:
    if not isinstance(value, QParams):
        raise TypeError(f"{name} must be a QParams, got {checks.brief(value)}")
    return value


def with_axis(qparams: QParams, axis: int) -> QParams:
    """The same parameters along another axis."""
    leaves, (dtype, _, *rest) = qparams.tree_flatten()
    return QParams.tree_unflatten((dtype, axis, *rest), leaves)


def with_scale(qparams: QParams, scale: Array) -> QParams:
    """The same parameters with another scale, which is not checked."""
    (_, *rest), static = qparams.tree_flatten()
    return QParams.tree_unflatten(static, (scale, *rest))


def is_uniform(qparams: QParams) -> bool:
    """Whether one scale and zero point serve a tensor of any shape."""
    return qparams.scale.ndim == 0


def fitted(qparams: QParams, shape: tuple[int, ...], name: str = "qparams") -> QParams:
    """`qparams` with its axis counted from the end, once it is known to fit `shape`."""
    stack = require_qparams(name, qparams).stack_shape
    if shape[: len(stack)] != stack:
        raise ValueError(f"{name} is a stack of {stack}, which does not lead the shape {shape}")
    if qparams.axis is None:
        return qparams
    if isinstance(qparams.block_size, tuple):
        qparams = _by_row(qparams, shape, name)
    assert qparams.axis is not None
    inner, given = shape[len(stack) :], qparams.scale.shape[len(stack) :]
    axis = checks.axis_index(f"{name}.axis", qparams.axis, len(inner))
    if qparams.block_size is None:
        needed: tuple[int, ...] = (inner[axis],)
    else:
        needed = (*inner[:axis], -(-inner[axis] // qparams.block_size), *inner[axis + 1 :])
    if qparams.block_size == 1 and len(given) == len(needed):  # the other axes may broadcast
        needed = tuple(1 if given[a] == 1 and a != axis else n for a, n in enumerate(needed))
    if given not in (needed, (1,) * len(needed)):
        blocks = f" and block_size={qparams.block_size}" if qparams.block_size else ""
        raise ValueError(
            f"{name}.scale has shape {given}, but axis={qparams.axis}{blocks} "
            f"of a tensor of shape {inner} needs {needed}"
        )
    return with_axis(qparams, axis - len(inner))


def _by_row(qparams: QParams, shape: tuple[int, ...], name: str) -> QParams:
    """2-D blocks as blocks along the last axis, which is all that ops and kernels know."""
    (leaves, (dtype, _, sizes, *rest)), given = qparams.tree_flatten(), qparams.scale.shape
    needed = (*shape[:-2], *(-(-n // size) for n, size in zip(shape[-2:], sizes, strict=False)))
    if given != needed:
        raise ValueError(
            f"{name}.scale has shape {given}, but block_size={sizes} "
            f"of a tensor of shape {shape} needs {needed}"
        )
    each = (jnp.repeat(leaf, sizes[0], -2)[..., : shape[-2], :] for leaf in leaves)
    return QParams.tree_unflatten((dtype, -1, sizes[1], *rest), each)


def spread(qparams: QParams, leaf: Array, shape: tuple[int, ...]) -> Array:
    """A leaf of `fitted` parameters, arranged to broadcast against `shape`."""
    stack = qparams.stack_shape
    if leaf.ndim == 0:
        return leaf
    if qparams.axis is not None and qparams.block_size is not None:
        if leaf.shape[qparams.axis] == 1:
            return leaf
        repeated = jnp.repeat(leaf, qparams.block_size, axis=qparams.axis)
        return jax.lax.slice_in_dim(repeated, 0, shape[qparams.axis], axis=qparams.axis)
    inner = [1] * (len(shape) - len(stack))
    if qparams.axis is not None:
        inner[qparams.axis] = leaf.shape[-1]
    return leaf.reshape((*stack, *inner))


def grid(qparams: QParams, shape: tuple[int, ...]) -> Grid:
    """What the arithmetic needs of `fitted` parameters, for a tensor of `shape`.

    It raises a TypeError for a format that is not an integer, so that no op misreads one.
    """
    low, high = code_range(qparams.dtype, qparams.bits, qparams.narrow)
    zero_point = qparams.zero_point
    if checks.is_float(zero_point):
        zero_point = rounded_zero_point(zero_point, low, high)
    leaves = (qparams.scale, zero_point.astype(jnp.int32), low, high)
    scale, zero_point, low, high = (spread(qparams, leaf, shape) for leaf in leaves)
    return Grid(scale, zero_point, low, high, qparams.format.codes, qparams.axis is not None)


def rounded_zero_point(zero_point: Array, low: Any, high: Any) -> Array:
    """The int32 code that a trainable float zero point stands for."""
    return jnp.clip(jnp.round(zero_point).astype(jnp.int32), low, high)


def offset(qparams: QParams, shape: tuple[int, ...]) -> Any:
    """The zero point of an affine format, and 0 for other non-integer ones. `qparams` is fitted."""
    return as_float(spread(qparams, qparams.zero_point, shape)) if qparams.format.is_affine else 0


def reach(qparams: QParams, shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """The lowest and highest real value of the codes, and the margin past them before clipping."""
    qparams, format = fitted(qparams, shape), qparams.format
    steps: list[Any]
    if format.is_integer:
        codes = grid(qparams, shape)
        steps = [
            as_float(codes.low - codes.zero_point),
            as_float(codes.high - codes.zero_point),
            0.5,
        ]
    else:
        zero = offset(qparams, shape)
        steps = [format.lowest - zero, format.largest - zero, format.margin]
    scale = as_float(spread(qparams, qparams.scale, shape))
    low, high, margin = (jax.lax.broadcast_to_rank(scale * each, len(shape)) for each in steps)
    if format.is_mirrored:
        return jnp.minimum(low, high), jnp.maximum(low, high), abs(margin)
    return low, high, margin


def checked_bits(bits: Any, dtype: Any) -> Any:
    """A `bits=` argument as int32. A traced one that is not valid becomes `NO_BITS`."""
    most = format_of(dtype).bits
    least = MIN_BITS if format_of(dtype).is_integer else most
    array = checks.numbers("bits", most if bits is None else bits)
    if checks.is_traced(array):
        array = as_float(array)
        valid = (array >= least) & (array <= most) & (array == jnp.round(array))
        return jnp.where(valid, array, NO_BITS).astype(jnp.int32)
    valid = (array >= least) & (array <= most) & (array == np.round(array))
    span = f"a whole number from {least} to {most}" if least < most else most
    checks.require_all("bits", array, valid, f"{span} ({dtype})")
    return array.astype(np.int32)


def _checked_leaves(scale: Any, zero_point: Any, bits: Any, format: Format) -> list[Any]:
    """The scale, zero point and width, checked and broadcast to one shape."""
    bits = checked_bits(bits, format.dtype)
    leaves = [_checked_scale(scale, format), checks.numbers("zero_point", zero_point), bits]
    shape = _common_shape(leaves)
    scale, given, bits = (_broadcast(leaf, shape) for leaf in leaves)
    zero_point = _checked_zero_point(given, bits, format)
    if conditions := _traced_checks(scale, given, bits, format):
        # A traced value cannot be refused, so all that is computed with it is NaN.
        is_valid = functools.reduce(jnp.logical_and, conditions)
        scale = jnp.where(is_valid, scale, np.array(np.nan, scale.dtype))
    if checks.is_traced(bits):
        bits = jnp.where(bits == NO_BITS, format.bits, bits)
    return [scale, zero_point, bits]


def _checked_scale(scale: Any, format: Format) -> Any:
    array = checks.numbers("scale", scale)
    is_half = checks.is_float(array) and array.dtype.itemsize == 2 and not format.is_mx
    dtype = array.dtype if is_half else np.dtype(np.float32)
    if not checks.is_traced(array):
        # XLA computes in float32 and flushes its subnormals to zero.
        least, wide = np.finfo(np.float32), array.astype(np.float64)
        wide, sign = (abs(wide), "other than 0") if format.is_mirrored else (wide, "positive")
        valid = (wide >= least.tiny) & (wide <= least.max)
        checks.require_all("scale", array, valid, f"{sign}, finite and not subnormal in float32")
        if format.is_mx:
            is_power = np.frexp(wide)[0] == 0.5
            checks.require_all("scale", array, is_power, f"a power of two ({format.name})")
    return array.astype(dtype)


def _checked_zero_point(zero_point: Any, bits: Any, format: Format) -> Any:
    dtype = format.dtype
    if format.is_affine:
        held = zero_point.astype(np.float16 if zero_point.dtype == np.float16 else np.float32)
        if not checks.is_traced(held):
            checks.require_all("zero_point", zero_point, np.isfinite(held), "finite")
        return held
    if not format.is_integer:
        if not checks.is_traced(zero_point):
            checks.require_all("zero_point", zero_point, zero_point == 0, f"0 ({dtype})")
        return _broadcast(np.int8(0), zero_point.shape)
    if not checks.is_traced(zero_point):
        width = format.bits if checks.is_traced(bits) else bits
        low, high = code_range(dtype, width, narrow=False)
        rounded = np.round(zero_point.astype(np.float64))
        span = f"from {np.max(low)} to {np.min(high)} ({dtype})" if rounded.size else ""
        checks.require_all("zero_point", zero_point, (rounded >= low) & (rounded <= high), span)
    elif checks.is_integer(zero_point):
        zero_point = zero_point.astype(jnp.int8) if zero_point.dtype.kind == "V" else zero_point
        given, stored = jnp.iinfo(zero_point.dtype), jnp.iinfo(format.integers)
        zero_point = jnp.clip(zero_point, max(given.min, stored.min), min(given.max, stored.max))
    return zero_point.astype(np.float32 if checks.is_float(zero_point) else format.codes)


def _traced_checks(scale: Any, zero_point: Any, bits: Any, format: Format) -> list[Array]:
    """The conditions for valid parameters that could not be checked, because they are traced."""
    sound, is_open = [], checks.is_traced(bits)
    if checks.is_traced(scale):
        limits, wide = np.finfo(np.float32), as_float(scale)
        wide = abs(wide) if format.is_mirrored else wide
        sound.append((wide >= limits.tiny) & (wide <= limits.max))
        sound += [power_of_two_below(wide) == wide] if format.is_mx else []
    sound += [bits != NO_BITS] if is_open else []
    if is_open or checks.is_traced(zero_point):
        if not format.has_zero_point:
            sound.append(as_float(zero_point) == 0)
        elif format.is_affine or checks.is_float(zero_point):  # training may push it past an end
            sound.append(jnp.isfinite(zero_point))
        elif is_open or zero_point.dtype != format.integers or np.any(bits < format.bits):
            low, high = map(as_float, code_range(format.dtype, bits, narrow=False))
            sound.append((as_float(zero_point) >= low) & (as_float(zero_point) <= high))
    return sound


def _common_shape(leaves: list[Any]) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(*(leaf.shape for leaf in leaves))
    except (ValueError, TypeError):
        shapes = ", ".join(f"{n} {leaf.shape}" for n, leaf in zip(_LEAVES, leaves, strict=True))
        raise ValueError(f"the shapes of {shapes} do not broadcast together") from None


def _broadcast(leaf: Any, shape: tuple[int, ...]) -> Any:
    is_concrete = isinstance(leaf, np.ndarray | np.generic)
    if is_concrete and all(isinstance(size, int) for size in shape):
        return np.broadcast_to(leaf, shape)
    return jnp.broadcast_to(leaf, shape)


def _checked_granularity(shape: tuple[int, ...], axis: Any, block_size: Any) -> tuple[int, Any]:
    if isinstance(block_size, tuple | list):
        return -1, block_pair(block_size, axis, len(shape))
    if axis is None:
        raise ValueError(
            f"axis=None needs scalar parameters, got shape {shape}. Name the axis that they "
            "vary along or, for a stack of parameters, build them under jax.vmap"
        )
    if block_size is not None:
        checks.axis_index("axis", axis, len(shape))
        return int(axis), checks.integer("block_size", block_size, minimum=1)
    if len(shape) != 1:
        raise ValueError(f"axis={axis} without block_size needs 1-D parameters, got shape {shape}")
    return checks.integer("axis", axis), None


def block_pair(block_size: Any, axis: Any, rank: int) -> tuple[int, int]:
    """The sizes of 2-D blocks, once they are known to fit."""
    if len(block_size) != 2 or rank < 2 or axis not in (None, -1, rank - 1):
        raise ValueError(
            f"block_size={block_size} must be one number, or a pair for the last two axes, "
            f"got axis={axis} of {rank}"
        )
    rows, columns = (checks.integer("block_size", size, minimum=1) for size in block_size)
    return rows, columns


def _has_values(leaf: Any) -> bool:
    """Whether it has values to show. The gradient of an integer has none."""
    is_array = isinstance(leaf, Array | np.ndarray | np.generic)
    return is_array and not checks.is_traced(leaf) and leaf.dtype != jax.dtypes.float0


def _show(leaf: Any) -> str:
    if _has_values(leaf) and leaf.ndim == 0:
        return str(np.asarray(leaf))
    return checks.brief(leaf).removeprefix("array ")
