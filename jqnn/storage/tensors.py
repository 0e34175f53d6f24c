"""Encoding an array, `QParams` or `QTensor` for a file. See docs/reference/file-format.md."""

from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from jqnn import _limits as limits
from jqnn.core import checks
from jqnn.core.formats import format_of
from jqnn.core.packed import PackedQTensor, Packing
from jqnn.core.packing import Repeats, pack, packed_width, repeats_of, scale_codes, scale_of, unpack
from jqnn.core.qparams import QParams, fitted
from jqnn.core.qtensor import QTensor
from jqnn.graph.ops.keys import GENERATORS, generator_of, is_key

Tensors = dict[str, np.ndarray]


class _Strict(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class _QParams(_Strict):
    dtype: str
    axis: int | None = None
    block_size: int | tuple[int, int] | None = None
    narrow: bool = False
    stack: int = 0  # how many leading axes of the leaves are stack axes
    repeats: Repeats | None = None
    has_unit: bool = False  # whether its scales are codes, times the tensor "unit"


class _Packing(_Strict):
    bits: int
    shape: tuple[int, ...]


class _Matrix(_Strict):
    packing: Packing
    parts: dict[str, str | None]  # each with its `view`


class Constant(_Strict):
    """An array has only values, a `QParams` only qparams, and a `QTensor` both."""

    has_values: bool
    qparams: _QParams | None = None
    packing: _Packing | None = None  # for codes that use fewer bits than memory gives them
    spare: int | None = None  # for codes that are packed in memory too
    view: str | None = None  # the values' type, if safetensors holds them as another
    matrix: _Matrix | None = None  # a `PackedQTensor`, which has nothing else

    def tensor_names(self, name: int | str) -> list[str]:
        if self.matrix is not None:
            return [f"{name}/{part}/values" for part in self.matrix.parts]
        parameters: tuple[str, ...] = ("scale", "zero_point", "bits") if self.qparams else ()
        parameters += ("unit",) if self.qparams and self.qparams.has_unit else ()
        return [f"{name}/{part}" for part in (*("values",) * self.has_values, *parameters)]


def encode_constant(name: int | str, content: Any, tensors: Tensors) -> Constant:
    """Add the tensors of `content` under `name`, and describe them."""
    if isinstance(content, PackedQTensor):
        if content.ndim != 2:
            raise ValueError(f"a file cannot hold a stack of packed matrices, {content.shape}")
        parts = content.parts.items()
        views = {key: encode_constant(f"{name}/{key}", x, tensors).view for key, x in parts}
        return Constant(False, matrix=_Matrix(content.packing, views))
    qparams = content if isinstance(content, QParams) else getattr(content, "qparams", None)
    entry = Constant(has_values=qparams is not content)
    if entry.has_values:
        if isinstance(content, QTensor):
            entry.spare = content.tree_flatten()[1]
        data = content if qparams is None else content.data
        if is_key(data.dtype):
            data, entry.view = jax.random.key_data(data), type_name(data.dtype)
        array = np.asarray(data, order="C")
        if (width := packed_width(content)) is not None:
            array, entry.packing = (
                pack(np.asarray(content.values), width),
                _Packing(width, content.shape),
            )
        elif _is_small(array.dtype):
            array, entry.view = array.view(np.uint8), array.dtype.name
        elif array.dtype.kind == "c":
            array, entry.view = np.stack([array.real, array.imag], -1), array.dtype.name
        tensors[f"{name}/values"] = array
    if qparams is not None:
        entry.qparams = _encode_qparams(name, qparams, tensors)
    return entry


def decode_constant(name: int | str, entry: Constant, tensors: Tensors) -> Any:
    if entry.matrix is not None:
        parts = {
            key: decode_constant(f"{name}/{key}", Constant(True, view=view), tensors)
            for key, view in entry.matrix.parts.items()
        }
        return PackedQTensor(parts, entry.matrix.packing)
    qparams = None if entry.qparams is None else _decode_qparams(name, entry.qparams, tensors)
    if qparams is not None and not entry.has_values:
        return qparams
    array = tensors[f"{name}/values"]
    if entry.view is not None:
        array = _viewed(array, named_type(entry.view))
    if qparams is None:
        return array
    if entry.packing is not None:
        array = unpack(array, entry.packing.bits, entry.packing.shape, qparams.format.codes)
        if entry.spare is not None:
            return QTensor(array, qparams)
    if entry.spare is None:
        q = QTensor(array, qparams)
        # A stack of scalars is not packed.
        is_same = q.tree_flatten()[1] is None
        return q if is_same else QTensor.tree_unflatten(None, (q.values, q.qparams))
    count = 8 // qparams.format.bits
    if array.dtype != np.uint8 or not array.shape or count < 2 or not 0 <= entry.spare < count:
        raise ValueError(
            f"{checks.brief(array)} is not packed {qparams.dtype} with {entry.spare} spare codes"
        )
    shape = (*array.shape[:-1], array.shape[-1] * count - entry.spare)
    return QTensor.tree_unflatten(entry.spare, (jnp.asarray(array), fitted(qparams, shape)))


def type_name(dtype: Any) -> str:
    if not is_key(dtype):
        return str(dtype)
    if (generator := generator_of(dtype)) is None:
        raise ValueError(f"a file cannot hold keys of the type {dtype}")
    return f"key<{generator}>"


def named_type(name: str) -> Any:
    generator = name.removeprefix("key<").removesuffix(">")
    return jax.random.key_dtype(generator) if generator in GENERATORS else jnp.dtype(name)


def _viewed(array: np.ndarray, dtype: Any) -> Any:
    if is_key(dtype):
        return jax.random.wrap_key_data(jnp.asarray(array), impl=generator_of(dtype))
    if dtype.kind == "c" and array.dtype == np.finfo(dtype).dtype and array.shape[-1:] == (2,):
        return array.view(dtype)[..., 0]
    if array.dtype != np.uint8 or not _is_small(dtype):
        raise ValueError(f"{checks.brief(array)} does not hold values of {dtype}")
    return array.view(dtype)


def _is_small(dtype: np.dtype) -> bool:
    """Whether this is one of the one-byte types that NumPy itself does not have."""
    return dtype.itemsize == 1 and dtype.name not in ("bool", "int8", "uint8")


def _encode_qparams(name: int | str, qparams: QParams, tensors: Tensors) -> _QParams:
    repeats, leaves = repeats_of(qparams), map(np.asarray, qparams.tree_flatten()[0])
    scale, *rest = map(repeats.once, leaves) if repeats else leaves
    scale, unit = scale_codes(scale, qparams.format)
    tensors[f"{name}/scale"] = np.asarray(scale, order="C")
    if unit is not None:
        tensors[f"{name}/unit"] = unit
    for leaf, array in zip(("zero_point", "bits"), rest, strict=True):
        is_uniform = array.size > 0 and np.all(array == array.flat[0])
        tensors[f"{name}/{leaf}"] = np.asarray(array.flat[0] if is_uniform else array, order="C")
    static = (qparams.axis, qparams.block_size, qparams.narrow, len(qparams.stack_shape))
    return _QParams(str(qparams.dtype), *static, repeats, unit is not None)


def _decode_qparams(name: int | str, entry: _QParams, tensors: Tensors) -> QParams:
    scale, zero_point, bits = (tensors[f"{name}/{n}"] for n in ("scale", "zero_point", "bits"))
    unit = tensors[f"{name}/unit"] if entry.has_unit else None
    scale = scale_of(scale, unit, format_of(entry.dtype))
    if (repeats := entry.repeats) is not None:
        limits.require_memory(
            "its scales", scale.nbytes // scale.shape[repeats.axis] * repeats.length
        )
        each = (repeats.restored(x) if x.ndim else x for x in (scale, zero_point, bits))
        scale, zero_point, bits = each

    def build(scale: Any, zero_point: Any, bits: Any, **granularity: Any) -> QParams:
        return QParams(
            scale, zero_point, entry.dtype, bits=bits, narrow=entry.narrow, **granularity
        )

    granularity = {"axis": entry.axis, "block_size": entry.block_size}
    if not entry.stack:
        return build(scale, zero_point, bits, **granularity)
    # The values are checked as one vector, and the shapes as one member of the stack.
    checked = build(*(x.ravel() for x in np.broadcast_arrays(scale, zero_point, bits)), axis=0)
    member = build(np.ones(scale.shape[entry.stack :], np.float32), 0, None, **granularity)
    leaves = (leaf.reshape(scale.shape) for leaf in jax.tree.leaves(checked))
    return QParams.tree_unflatten(member.tree_flatten()[1], leaves)
