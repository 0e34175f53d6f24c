"""Operators that only move or pick values, of floats and of quantized tensors alike."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, export, lax

from jqnn.core.convert import quantize
from jqnn.core.qparams import is_uniform
from jqnn.core.qtensor import QTensor
from jqnn.interop.arrays import pixel_shuffle
from jqnn.interop.faults import OUT_OF_RANGE
from jqnn.interop.operators import Operator
from jqnn.interop.torch_in.steps import OpContext, Span
from jqnn.ops.ordering import ranked

_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_TIES = "Equal values come in the order of their indices; PyTorch has an order of its own."


def on_codes(function: Callable[..., Any]) -> Callable[..., Any]:
    """An operator from a function that moves the values of an array."""

    def run(_: OpContext, x: Any, *arguments: Any) -> Any:
        if not isinstance(x, QTensor):
            return function(x, *arguments)
        if not is_uniform(x.qparams):
            raise ValueError("its input is quantized per channel")
        return jax.tree.map(lambda y: QTensor(y, x.qparams), function(x.values, *arguments))

    return run


def _flatten(x: Array, first: int, last: int) -> Array:
    shape = x.shape or (1,)
    first, last = first % len(shape), last % len(shape)
    return x.reshape(*shape[:first], math.prod(shape[first : last + 1]), *shape[last + 1 :])


def _squeeze(x: Array, dims: Any = None) -> Array:
    axes = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    for axis in axes:
        if export.is_symbolic_dim(x.shape[axis]):
            raise ValueError(f"it drops the axis of size {x.shape[axis]} whenever that is 1")
    return x.squeeze(tuple(axis for axis in axes if x.shape[axis] == 1))


def _expand(x: Array, sizes: Sequence[Any], *_: Any) -> Array:
    own = (1,) * (len(sizes) - x.ndim) + x.shape
    return jnp.broadcast_to(
        x, [n if size == -1 else size for size, n in zip(sizes, own, strict=True)]
    )


def _along(x: Array, axis: int, entry: Any) -> Array:
    return x[(slice(None),) * (axis % x.ndim) + (entry,)]


def _slice(x: Array, axis: int, start: Any, stop: Any, step: int) -> Array:
    is_open = isinstance(stop, int) and stop >= 2**62  # how C++ says "to the end"
    return _along(x, axis, slice(start, None if is_open else stop, step))


def _split_with_sizes(x: Array, sizes: Sequence[Any], axis: int) -> list[Array]:
    ends = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [lax.slice_in_dim(x, start, stop, axis=axis % x.ndim) for start, stop in ends]


def _split(x: Array, size: Any, axis: int) -> list[Array]:
    whole, rest = divmod(x.shape[axis], size)
    return _split_with_sizes(x, [size] * int(whole) + [rest] * (int(rest) > 0), axis)


def _channel_shuffle(x: Array, groups: int) -> Array:
    batch, channels, *space = x.shape
    return x.reshape(batch, groups, channels // groups, *space).swapaxes(1, 2).reshape(x.shape)


def _gather(x: Array, axis: int, indices: Array, *_: Any) -> Array:
    spans = [slice(None if a == axis % x.ndim else n) for a, n in enumerate(indices.shape)]
    return jnp.take_along_axis(x[tuple(spans)], indices, axis, mode="clip")


def _index(key: Any) -> Any:
    def entry(e: Any) -> Any:
        return slice(*e) if isinstance(e, Span) else jnp.asarray(e) if isinstance(e, list) else e

    entries = tuple(map(entry, key if type(key) is tuple else (key,)))
    arrays = [i for i, e in enumerate(entries) if getattr(e, "ndim", 0)]
    numbers = [i for i, e in enumerate(entries) if isinstance(e, int) or getattr(e, "ndim", 1) == 0]
    picks = sorted(arrays + numbers)
    if arrays and numbers and picks != list(range(picks[0], picks[-1] + 1)):
        raise ValueError("it mixes numbers, slices and tensors: index in two steps")
    return entries


def _picking(move: Callable[..., Array], wraps: bool) -> Operator:
    def run(call: OpContext, x: Any, axis: int, indices: Any, *rest: Any) -> Any:
        if x.ndim and not export.is_symbolic_dim(indices):
            call.faults.note_indices(indices, x.shape[axis], wraps=wraps)
        return on_codes(move)(call, x, axis, indices, *rest)

    return Operator(run, OUT_OF_RANGE)


def _checked_index(call: OpContext, x: Any, key: Any) -> Any:
    """`_index`, once each tensor of indices in it has been compared with its axis."""
    entries, axis = _index(key), 0
    taken = [
        0 if e is None or e is ... else e.ndim if getattr(e, "dtype", None) == jnp.bool_ else 1
        for e in entries
    ]
    for entry, count in zip(entries, taken, strict=True):
        if type(entry) is int or (isinstance(entry, Array) and entry.dtype != jnp.bool_):
            call.faults.note_indices(entry, x.shape[axis], wraps=True)
        axis += x.ndim - sum(taken) if entry is ... else count
    return entries


def _get_item(call: OpContext, x: Any, key: Any) -> Any:
    entries = _checked_index(call, x, key)
    return on_codes(lambda x: x[entries])(call, x)


def _index_by_tensors(call: OpContext, x: Any, indices: Sequence[Any]) -> Any:
    if any(each is not None and each.dtype == jnp.bool_ for each in indices):
        raise ValueError("it indexes by a mask")
    return _get_item(call, x, tuple(slice(None) if each is None else each for each in indices))


def _set_item(call: OpContext, x: Any, key: Any, value: Any) -> Array:
    if isinstance(x, QTensor) or isinstance(value, QTensor):
        raise ValueError("it assigns to or from a quantized tensor")
    if getattr(key, "dtype", None) == jnp.bool_ and not jnp.ndim(value):
        return jnp.where(key.reshape(key.shape + (1,) * (x.ndim - key.ndim)), value, x)
    return x.at[_checked_index(call, x, key)].set(jnp.asarray(value).astype(call.dtype))


def pad(call: OpContext, x: Any, widths: Sequence[Any], mode: str, value: Any) -> Any:
    pairs = [*zip(widths[::2], widths[1::2], strict=True), *[(0, 0)] * x.ndim][: x.ndim][::-1]
    if mode != "constant":
        return on_codes(jnp.pad)(call, x, pairs, _PAD_MODES[mode])
    fill = jnp.asarray(value or 0, jnp.float32 if isinstance(x, QTensor) else x.dtype)
    if isinstance(x, QTensor):
        fill = quantize(fill, x.qparams, numerics=call.ops.numerics).values
    return on_codes(lax.pad)(call, x, fill, [(*pair, 0) for pair in pairs])


def _top_k(call: OpContext, x: Any, k: int | None, axis: int, largest: bool, *_: Any) -> Any:
    is_coded = isinstance(x, QTensor)
    values, indices = ranked(x.values if is_coded else x, k, axis % x.ndim, largest)
    return QTensor(values, x.qparams) if is_coded else values, indices


def _sort(call: OpContext, x: Any, *settings: Any) -> Any:
    return _top_k(call, x, None, *settings[-2:])


def _extreme(reduce: Callable[..., Array], find: Callable[..., Array]) -> Operator:
    def run(call: OpContext, x: Any, axis: int | None = None, keeps: bool = False) -> Any:
        values = on_codes(lambda x: reduce(x, axis, keepdims=keeps))(call, x)
        codes = x.values if isinstance(x, QTensor) else x
        return values if axis is None else (values, find(codes, axis, keepdims=keeps))

    return Operator(run)


def _same(_: OpContext, x: Any, *arguments: Any) -> Any:
    return x


_NO_DROPOUT = Operator(_same, allowed={"train": (False,)})

# A run skips these, so that it does not matter at which sizes PyTorch needs them.
COPIES = {
    **dict.fromkeys(("aten::alias", "aten::clone", "aten::contiguous"), Operator(_same)),
    **dict.fromkeys(("aten::detach", "aten::lift_fresh"), Operator(_same)),
    **dict.fromkeys(("aten::dropout", "aten::feature_dropout"), _NO_DROPOUT),
}

_OF_ARRAYS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("view", "reshape", "_unsafe_view"), lambda x, shape: x.reshape(shape)),
    "flatten": _flatten,
    "squeeze": _squeeze,
    "unsqueeze": jnp.expand_dims,
    "permute": jnp.transpose,
    "transpose": jnp.swapaxes,
    "t": jnp.transpose,
    "expand": _expand,
    "repeat": jnp.tile,
    "flip": jnp.flip,
    "roll": lambda x, shifts, axes: jnp.roll(x, shifts, axes or None),
    "slice": _slice,
    "split": _split,
    "split_with_sizes": _split_with_sizes,
    "chunk": lambda x, count, axis: _split(x, -(-x.shape[axis] // count), axis),
    "unbind": lambda x, axis: list(jnp.unstack(x, axis=axis)),
    "channel_shuffle": _channel_shuffle,
    "pixel_shuffle": pixel_shuffle,
}

MOVES = {
    **{f"aten::{name}": Operator(on_codes(move)) for name, move in _OF_ARRAYS.items()},
    "aten::select": _picking(_along, wraps=True),
}

OPERATORS = {
    **COPIES,
    **MOVES,
    "aten::index_select": _picking(_along, wraps=False),
    "aten::gather": _picking(_gather, wraps=False),
    "Tensor.__getitem__": Operator(_get_item, f"Not by a mask. {OUT_OF_RANGE}"),
    "aten::index": Operator(_index_by_tensors, f"Not by a mask. {OUT_OF_RANGE}"),
    "Tensor.__setitem__": Operator(_set_item, f"Not on quantized tensors. {OUT_OF_RANGE}"),
    "aten::pad": Operator(pad),
    "aten::constant_pad_nd": Operator(
        lambda call, x, widths, value: pad(call, x, widths, "constant", value)
    ),
    "aten::topk": Operator(_top_k, _TIES),
    "aten::sort": Operator(_sort, _TIES),
    "aten::max": _extreme(jnp.max, jnp.argmax),
    "aten::min": _extreme(jnp.min, jnp.argmin),
}
