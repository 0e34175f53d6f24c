"""From the bytes of a TFLite file to a `Model`. Nothing in the file is trusted."""

import functools
import inspect
import math
import re
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import flatbuffers
import numpy as np
import tflite

from jqnn import _limits as limits
from jqnn._util import PathLike, first_line
from jqnn.interop import files
from jqnn.interop.tflite_in.model import CODE_TYPES, TYPES, Model, Node, Tensor, storage

_SCHEMA_VERSION = 3
_MOST_AXES = 32
_ENUMS = {
    "padding": tflite.Padding,
    "fused_activation_function": tflite.ActivationFunctionType,
    "weights_format": tflite.FullyConnectedOptionsWeightsFormat,
    "mode": tflite.MirrorPadMode,
}
# Fields of schemas that are newer than the `tflite` package, by their table and place.
_NEWER_FIELDS = {("FullyConnectedOptions", 5): "quant_spec", ("Tensor", 10): "external_buffer"}


class _Fault(Exception):
    """The file contradicts itself."""


class _Content(bytes):
    """Bytes that refuse a slice past their end, where `flatbuffers` would get a shorter string."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) and key.stop >= len(self):  # a zero follows each string
            raise _Fault(f"it has {len(self):,} bytes, and refers to byte {key.stop:,}")
        return super().__getitem__(key)


def read(path: PathLike) -> Model:
    content = _Content(files.model_file(path, files.TFLITE).read_bytes())
    try:
        return _model(content)
    except _Fault as fault:
        cause = str(fault)
    except (struct.error, TypeError, ValueError, IndexError, OverflowError) as error:
        cause = f"a part of it lies outside its {len(content):,} bytes ({first_line(error)})"
    raise ValueError(f"{str(path)!r} is truncated or corrupted: {cause}")


def _model(content: _Content) -> Model:
    root = tflite.Model.GetRootAs(content, 0)
    if root.Version() != _SCHEMA_VERSION:
        raise _Fault(f"its schema version is {root.Version()}, not {_SCHEMA_VERSION}")
    _visit_descriptions(root)
    buffers = [_buffer(entry, content) for entry in _each(root, "Buffers")]
    operators = [_operator_name(code, content) for code in _each(root, "OperatorCodes")]
    subgraphs = list(_each(root, "Subgraphs"))
    main = _pick(subgraphs, 0, "subgraph")
    if max(main.OperatorsLength(), main.TensorsLength()) > limits.NODES.most:
        raise _Fault(f"it lists more than jqnn's limit of {limits.NODES.most:,} nodes or tensors")
    entries = list(_each(main, "Tensors"))
    names = _unique([_text(entry.Name()) for entry in entries])
    tensors = [_tensor(*pair, buffers) for pair in zip(entries, names, strict=True)]
    inputs, outputs = (
        tuple(_pick(tensors, index, "tensor") for index in _numbers(main, side).tolist())
        for side in ("Inputs", "Outputs")
    )
    if not outputs:
        raise _Fault("it has no outputs")
    return Model(
        tuple(tensors),
        tuple(_node(entry, operators, tensors) for entry in _each(main, "Operators")),
        inputs,
        outputs,
        tuple(_text(each.Name()) or f"subgraph {i}" for i, each in enumerate(subgraphs))[1:],
        tuple(
            tensor.name
            for tensor, entry in zip(tensors, entries, strict=True)
            if tensor.scales.size > 1 and tensor.axis != entry.Quantization().QuantizedDimension()
        ),
    )


def _visit_descriptions(root: Any) -> None:
    """The model needs none of these, but they can be the part that a short file lacks."""
    root.Description()
    _numbers(root, "MetadataBuffer")
    for code in _each(root, "OperatorCodes"):
        code.Version()
        code.CustomCode()
    for entry in _each(root, "Metadata"):
        entry.Name()
    for signature in _each(root, "SignatureDefs"):
        signature.SignatureKey()
        for port in (*_each(signature, "Inputs"), *_each(signature, "Outputs")):
            port.Name()


def _each(table: Any, field: str) -> Iterator[Any]:
    return map(getattr(table, field), range(getattr(table, f"{field}Length")()))


def _numbers(table: Any, field: str) -> np.ndarray:
    """A view of a vector, so a false length allocates nothing."""
    is_absent = table is None or getattr(table, f"{field}IsNone")()
    return np.zeros(0, np.uint8) if is_absent else getattr(table, f"{field}AsNumpy")()


@functools.cache
def _field_count(kind: str) -> int:
    builder = flatbuffers.Builder(0)
    getattr(tflite, f"{kind}Start")(builder)
    return len(builder.current_vtable)


def _unknown_field(*readers: Any) -> str:
    """The first field that these tables have and the schema lacks. It may change the result."""
    for reader in filter(None, readers):
        kind, table = type(reader).__name__, reader._tab
        start = table.Pos - struct.unpack_from("<i", table.Bytes, table.Pos)[0]
        count = struct.unpack_from("<H", table.Bytes, start)[0] // 2 - 2
        for place in range(_field_count(kind), count):
            name, offset = _NEWER_FIELDS.get((kind, place)), table.Offset(4 + 2 * place)
            if offset and (name != "quant_spec" or table.VectorLen(offset)):
                return f"the field {name}" if name else f"the unknown field {place} of {kind}"
    return ""


def _pick(items: Sequence[Any], index: int, kind: str) -> Any:
    if not 0 <= index < len(items):
        raise _Fault(f"it refers to {kind} {index:,}, and has {len(items):,}")
    return items[index]


def _text(raw: bytes | None) -> str:
    return (raw or b"").decode(errors="replace")


def _enum_name(enum: type, number: int) -> str:
    names = (name for name, value in vars(enum).items() if value == number and name[0] != "_")
    return next(names, f"number {number}")


def _unique(names: Sequence[str]) -> list[str]:
    """An empty or repeated name gets the tensor's index."""
    given, unique = set(names), dict[str, None]()
    for index, name in enumerate(names):
        if not name or name in unique:
            name = f"{name or 'tensor'}#{index}"
            while name in given:
                name += "#"
        unique[name] = None
    return list(unique)


def _buffer(entry: Any, content: _Content) -> np.ndarray:
    if entry.Offset() > 1:  # large models keep their weights after the flatbuffer
        return np.frombuffer(content, np.uint8, entry.Size(), entry.Offset())
    return _numbers(entry, "Data")


def _operator_name(code: Any, content: _Content) -> str:
    # The runtime takes the larger of two fields. `BuiltinCode` would hide the newer one.
    place = code._tab.Offset(10)
    newer = struct.unpack_from("<i", content, code._tab.Pos + place)[0] if place else 0
    name = _enum_name(tflite.BuiltinOperator, max(newer, code.DeprecatedBuiltinCode()))
    if name == "CUSTOM":
        return f"the custom operator {_text(code.CustomCode())}"
    return name if name.isupper() else f"builtin {name}"


def _tensor(entry: Any, name: str, buffers: Sequence[np.ndarray]) -> Tensor:
    sizes, signature = _numbers(entry, "Shape"), _numbers(entry, "ShapeSignature")
    if max(sizes.size, signature.size) > _MOST_AXES or np.any(sizes < 0):
        raise _Fault(f"the tensor {name!r} has an impossible shape")
    shape = tuple(sizes.tolist())
    type_name = _enum_name(tflite.TensorType, entry.Type()).lower()
    quantization = entry.Quantization()
    for unused in ("Min", "Max"):  # reading them shows whether the file is whole
        _numbers(quantization, unused)
    lacks = {
        f"a tensor of type {type_name}": type_name not in TYPES,
        "a variable tensor": entry.IsVariable(),
        "a sparse tensor": entry.Sparsity() is not None,
        "blockwise or custom quantization": quantization and quantization.DetailsType(),
    }
    unsupported = next((what for what, is_needed in lacks.items() if is_needed), "")
    unsupported = unsupported or _unknown_field(entry, quantization)
    raw = _pick(buffers, entry.Buffer(), "buffer") if entry.Buffer() else np.zeros(0, np.uint8)
    is_constant = not unsupported and (raw.size > 0 or 0 in shape)
    has_codes = not unsupported and type_name in CODE_TYPES
    return Tensor(
        name,
        type_name,
        shape,
        tuple(np.flatnonzero(signature < 0).tolist()),
        _data(raw, type_name, shape, name) if is_constant else None,
        *_parameters(quantization if has_codes else None, shape, name),
        unsupported,
    )


def _data(raw: np.ndarray, type_name: str, shape: tuple[int, ...], name: str) -> np.ndarray:
    count, dtype = math.prod(shape), storage(type_name)
    needed = (count + 1) // 2 if type_name == "int4" else count * dtype.itemsize
    if raw.size < needed:
        raise _Fault(f"{name!r} is {type_name}{list(shape)}, but has {raw.size:,} bytes")
    if type_name == "int4":  # two codes in a byte, the lower half first
        halves = np.stack([raw[:needed] << 4, raw[:needed]], -1).view(np.int8) >> 4
        return halves.ravel()[:count].reshape(shape)
    return raw[:needed].copy().view(dtype).reshape(shape)


def _parameters(
    quantization: Any, shape: tuple[int, ...], name: str
) -> tuple[np.ndarray, np.ndarray, int]:
    scales, zero_points = _numbers(quantization, "Scale"), _numbers(quantization, "ZeroPoint")
    if scales.size == 0 or (scales.size == 1 and scales[0] == 0):
        return scales[:0], zero_points[:0], 0
    axis = quantization.QuantizedDimension() if scales.size > 1 and len(shape) > 1 else 0
    if scales.size > 1 and shape[axis : axis + 1] != (scales.size,):
        raise _Fault(f"{name!r} has {scales.size:,} scales for axis {axis} of the shape {shape}")
    if zero_points.size not in (1, scales.size):
        raise _Fault(f"{name!r} has {scales.size:,} scales and {zero_points.size:,} zero points")
    if not np.all(np.isfinite(scales) & (scales >= 0)):
        raise _Fault(f"{name!r} has a scale that is negative or not finite")
    return scales, np.broadcast_to(zero_points, scales.shape), axis


def _node(entry: Any, operators: Sequence[str], tensors: Sequence[Tensor]) -> Node:
    inputs, outputs = (_numbers(entry, side).tolist() for side in ("Inputs", "Outputs"))
    _numbers(entry, "CustomOptions")
    options = _options_table(entry)
    return Node(
        _pick(operators, entry.OpcodeIndex(), "operator code"),
        tuple(None if index == -1 else _pick(tensors, index, "tensor") for index in inputs),
        tuple(_pick(tensors, index, "tensor") for index in outputs),
        _options(options) if options else {},
        _unknown_field(entry, options),
    )


def _options_table(entry: Any) -> Any:
    kind = getattr(tflite, _enum_name(tflite.BuiltinOptions, entry.BuiltinOptionsType()), None)
    table = entry.BuiltinOptions()
    if kind is None or table is None:
        return None
    reader = kind()
    reader.Init(table.Bytes, table.Pos)
    return reader


def _options(reader: Any) -> dict[str, Any]:
    """Every field of a node's options, under the schema's name for it."""
    kind, options = type(reader), dict[str, Any]()
    for field, method in vars(kind).items():
        key = re.sub("(?<=.)(?=[A-Z])", "_", field).lower()
        if hasattr(kind, f"{field}AsNumpy"):
            options[key] = tuple(_numbers(reader, field).tolist())
        elif inspect.isfunction(method) and method.__code__.co_argcount == 1:
            value = method(reader)
            options[key] = _enum_name(_ENUMS[key], value) if key in _ENUMS else value
    return options
