"""ONNX's operators that make tensors or rearrange them."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim

from jqnn import _limits as limits
from jqnn.core import checks
from jqnn.core.qtensor import QTensor
from jqnn.interop.arrays import pixel_shuffle, transposed_weight
from jqnn.interop.onnx_in.bounds import require_same_count
from jqnn.interop.onnx_in.real_sizes import RealSize
from jqnn.interop.onnx_in.values import (
    Value,
    is_known,
    is_symbolic,
    known,
    library,
    listed,
    setting,
    single,
    traced,
)
from jqnn.interop.operators import Operator

_PAD_MODES = ("constant", "reflect", "edge", "wrap")


def reshaped(x: Value, shape: Any) -> Value:
    """A weight keeps its codes."""
    if isinstance(x, QTensor):
        with jax.ensure_compile_time_eval():
            return x.reshape(shape)
    return (x if all(isinstance(size, int) for size in shape) else traced(x)).reshape(shape)


def _constant(
    *,
    value: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
) -> np.ndarray:
    if value is not None:
        return value
    if value_int is not None or value_ints is not None:
        return np.array(value_ints if value_int is None else value_int, np.int64)
    return np.array(value_floats if value_float is None else value_float, np.float32)


def _reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    sizes = enumerate(listed("shape", shape))
    new = [x.shape[i] if n == 0 and not allowzero else n for i, n in sizes]
    require_same_count(x.shape, new)
    return reshaped(x, new)


def flatten(x: Value, *, axis: int = 1) -> Value:
    return reshaped(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _squeeze(x: Value, given: Value = None, *, axes: Any = None) -> Value:
    if given is None and axes is None:
        if not all(isinstance(size, int) for size in x.shape):
            raise ValueError(f"without axes, its result's rank depends on the sizes {x.shape}")
        return reshaped(x, [size for size in x.shape if size != 1])
    dropped = checks.axis_indices("axes", listed("axes", given if axes is None else axes), x.ndim)
    return reshaped(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


def _unsqueeze(x: Value, given: Value = None, *, axes: Any = None) -> Value:
    axes, sizes = listed("axes", given if axes is None else axes), iter(x.shape)
    added = checks.axis_indices("axes", axes, rank := x.ndim + len(axes))
    return reshaped(x, [1 if axis in added else next(sizes) for axis in range(rank)])


def _transpose(x: Value, *, perm: Any = None) -> Value:
    return transposed_weight(x, tuple(range(x.ndim))[::-1] if perm is None else perm)


def _concat(*parts: Value, axis: int) -> Value:
    xp, *arrays = library(*parts)
    return xp.concatenate(arrays, axis)


def _split(
    x: Value, given: Value = None, *, outputs: int, axis: int = 0, split: Any = None
) -> list[Value]:
    if given is None and split is None:
        size = -(-x.shape[axis] // outputs)
        sizes = [*[size] * (outputs - 1), x.shape[axis] - size * (outputs - 1)]
    else:
        sizes = listed("split", given if split is None else split)
    if is_known(x) and not is_symbolic(known(sizes)):
        return np.split(x, np.cumsum(sizes)[:-1], axis)
    return list(lax.split(traced(x), sizes, axis % x.ndim))


def _stretched(x: Value, shape: Any) -> Value:
    """Only what could be a shape is made now. The rest would take room in the model."""
    if is_known(x) and all(isinstance(size, int) for size in shape):
        if math.prod(shape) <= 64:
            return np.broadcast_to(x, shape)
        limits.require_memory("its result", x.dtype.itemsize * math.prod(shape))
    return jnp.broadcast_to(traced(x), shape)


def _expand(x: Value, shape: Value) -> Value:
    return _stretched(x, lax.broadcast_shapes(x.shape, tuple(listed("shape", shape))))


def _constant_of_shape(shape: Value, *, value: Any = None) -> Value:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return _stretched(fill, tuple(listed("shape", shape)))


def _tile(x: Value, repeats: Value) -> Value:
    counts = listed("repeats", repeats)
    if len(counts) != x.ndim:
        raise ValueError(f"its repeats {counts} do not fit a tensor of shape {x.shape}")
    if is_known(x) and not is_symbolic(repeats):
        limits.require_memory("its result", x.nbytes * math.prod(counts))
        return np.tile(x, counts)
    pairs = list(zip(counts, x.shape, strict=True))
    spaced = traced(x).reshape([size for _, n in pairs for size in (1, n)])
    return jnp.broadcast_to(spaced, sum(pairs, ())).reshape([count * n for count, n in pairs])


def _range(start: Value, limit: Value, delta: Value) -> Value:
    pairs = zip(("start", "limit", "delta"), (start, limit, delta), strict=True)
    first, end, step = (setting(*pair).item() for pair in pairs)
    if not any(map(is_symbolic, (start, limit, delta))):
        count = max(0, math.ceil((end - first) / step))
        limits.require_memory("its result", 8 * count)
        return (first + step * np.arange(count)).astype(start.dtype)
    if any(isinstance(x, RealSize | float) for x in (first, end, step)):
        count = (
            RealSize.of(end).subtract(RealSize.of(first)).divide(RealSize.of(step)).ceil().numerator
        )
    else:
        count = -((first - end) // step)
    first, step = traced(start).reshape(()), traced(delta).reshape(())
    return first + step * lax.iota(first.dtype, max_dim(0, count))


def _pad(
    x: Value,
    given: Value = None,
    fill: Value = None,
    axes: Value = None,
    *,
    mode: str = "constant",
    pads: Any = None,
    value: float = 0.0,
) -> Array:
    x, amounts = traced(x), listed("pads", given if pads is None else pads)
    along = checks.axis_indices("axes", None if axes is None else listed("axes", axes), x.ndim)
    pairs = zip(amounts[: len(along)], amounts[len(along) :], strict=True)
    widths = list(
        (dict.fromkeys(range(x.ndim), (0, 0)) | dict(zip(along, pairs, strict=True))).values()
    )
    if fill is None or not fill.size:
        fill = np.asarray(value).astype(x.dtype)
    fill = traced(setting("", fill) if isinstance(fill, QTensor) else fill).reshape(())
    if mode == "constant":
        return lax.pad(x, fill, [(before, after, 0) for before, after in widths])
    if any(min(pair) < 0 for pair in widths):
        x = lax.pad(x, fill, [(min(before, 0), min(after, 0), 0) for before, after in widths])
    for size, pair in zip(x.shape, widths, strict=True):
        # An open size gets its bound from this test.
        if mode == "reflect" and not isinstance(size, int) and size <= max(pair):
            raise ValueError(f"it reflects {max(pair)} values of an axis of {size}")
    return jnp.pad(x, [(max(before, 0), max(after, 0)) for before, after in widths], mode)


def _depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Array:
    (n, c, h, w), b = x.shape, blocksize
    if mode == "CRD":
        return pixel_shuffle(traced(x), b)
    blocks = traced(x).reshape(n, b, b, c // b**2, h, w).transpose(0, 3, 4, 1, 5, 2)
    return blocks.reshape(n, c // b**2, h * b, w * b)


def _space_to_depth(x: Value, *, blocksize: int) -> Array:
    (n, c, h, w), b = x.shape, blocksize
    blocks = traced(x).reshape(n, c, h // b, b, w // b, b).transpose(0, 3, 5, 1, 2, 4)
    return blocks.reshape(n, c * b**2, h // b, w // b)


def _trilu(x: Value, k: Value = None, *, upper: int = 1) -> Array:
    x = traced(x)
    row, column = (lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - axis) for axis in (2, 1))
    diagonal = row if k is None else row + traced(k).reshape(()).astype(jnp.int32)
    return jnp.where(column >= diagonal if upper else column <= diagonal, x, jnp.zeros((), x.dtype))


def _if(condition: Value, *, then_branch: Callable[[], Any], else_branch: Callable[[], Any]) -> Any:
    if is_known(condition):
        return then_branch() if single("condition", condition) else else_branch()
    return lax.cond(
        traced(condition).reshape(()),
        lambda: list(map(traced, then_branch())),
        lambda: list(map(traced, else_branch())),
    )


OPERATORS = {
    "Constant": Operator(_constant),
    "ConstantOfShape": Operator(_constant_of_shape),
    "Shape": Operator(lambda x, *, start=0, end=None: known(x.shape[start:end])),
    "Size": Operator(lambda x: known(math.prod(x.shape))),
    "Range": Operator(_range),
    "Reshape": Operator(_reshape),
    "Flatten": Operator(flatten),
    "Squeeze": Operator(_squeeze),
    "Unsqueeze": Operator(_unsqueeze),
    "Transpose": Operator(_transpose),
    "Concat": Operator(_concat),
    "Split": Operator(_split, ignored=("num_outputs",)),
    "Expand": Operator(_expand),
    "Tile": Operator(_tile),
    "Pad": Operator(_pad, allowed={"mode": _PAD_MODES}),
    "DepthToSpace": Operator(_depth_to_space, allowed={"mode": ("DCR", "CRD")}),
    "SpaceToDepth": Operator(_space_to_depth),
    "Trilu": Operator(_trilu),
    "If": Operator(_if, "if the data decides, both branches need the same shapes"),
}
