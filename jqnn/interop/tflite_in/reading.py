"""From the bytes of a TFLite file to a `Model`. Nothing in the file is trusted."""

import dataclasses
import functools
import inspect
import math
import re
import struct
from collections.abc import Sequence
from typing import Any

import flatbuffers
import numpy as np
import tflite

from jqnn import _limits as limits
from jqnn._util import PathLike, first_line, lookup
from jqnn.interop import files
from jqnn.interop.tflite_in import sparsity
from jqnn.interop.tflite_in.flat import Fault, each, enum_name, numbers, pick, text, union
from jqnn.interop.tflite_in.model import CODE_TYPES, TYPES, Model, Tensor, TFLiteNode, storage

_SCHEMA_VERSION = 3
_MOST_AXES = 32
_SPARSE_BYTES, _SPARSE_RATIO = 2**24, 1000
_ENUMS = {
    "padding": tflite.Padding,
    "fused_activation_function": tflite.ActivationFunctionType,
    "weights_format": tflite.FullyConnectedOptionsWeightsFormat,
    "mode": tflite.MirrorPadMode,
}
# Fields of schemas that are newer than the `tflite` package, by their table and place.
_NEWER_FIELDS = {("FullyConnectedOptions", 5): "quant_spec", ("Tensor", 10): "external_buffer"}


class _Content(bytes):
    """Bytes that refuse a slice past their end, where `flatbuffers` would get a shorter string."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) and key.stop >= len(self):  # a zero follows each string
            raise Fault(f"it has {len(self):,} bytes, and refers to byte {key.stop:,}")
        return super().__getitem__(key)


class _TooLarge(Exception):
    pass


class _Buffers:
    """The file's constants. A few bytes of a sparse one can stand for any number of zeros."""

    def __init__(self, buffers: Sequence[np.ndarray], file_size: int) -> None:
        self._buffers, self._expanded = buffers, 0
        self._most = max(_SPARSE_BYTES, _SPARSE_RATIO * file_size)

    def __getitem__(self, index: int) -> np.ndarray:
        return pick(self._buffers, index, "buffer") if index else np.zeros(0, np.uint8)

    def reserve(self, name: str, nbytes: int) -> None:
        self._expanded += nbytes
        try:
            what = f"the dense form of its sparse tensors, up to {name!r},"
            limits.Limit(self._most, "bytes for a file of this size").require(what, self._expanded)
            limits.require_memory(what, self._expanded)
        except ValueError as error:
            raise _TooLarge(error) from None


def read(path: PathLike, signature: str | None = None) -> Model:
    """One signature's subgraph, or else the first."""
    return chosen(read_all(path), signature)


def chosen(found: dict[str | None, Model], signature: str | None) -> Model:
    keyed = {key: model for key, model in found.items() if key is not None}
    if signature is not None and not keyed:
        raise ValueError(f"signature={signature!r} was given, but the file has no signatures")
    return found[None] if signature is None else lookup("signature", signature, keyed)


def read_all(path: PathLike) -> dict[str | None, Model]:
    """Each signature's subgraph by its key, and the first subgraph under None."""
    content = _Content(files.model_file(path, files.TFLITE).read_bytes())
    try:
        return _models(content)
    except Fault as fault:
        cause = str(fault)
    except _TooLarge as error:
        raise ValueError(f"{str(path)!r}: {error}") from None
    except (struct.error, TypeError, ValueError, IndexError, OverflowError) as error:
        cause = f"a part of it lies outside its {len(content):,} bytes ({first_line(error)})"
    raise ValueError(f"{str(path)!r} is truncated or corrupted: {cause}")


def _models(content: _Content) -> dict[str | None, Model]:
    root = tflite.Model.GetRootAs(content, 0)
    if root.Version() != _SCHEMA_VERSION:
        raise Fault(f"its schema version is {root.Version()}, not {_SCHEMA_VERSION}")
    _visit_descriptions(root)
    buffers = _Buffers([_buffer(entry, content) for entry in each(root, "Buffers")], len(content))
    operators = [_operator_name(code, content) for code in each(root, "OperatorCodes")]
    subgraphs, signatures = list(each(root, "Subgraphs")), list(each(root, "SignatureDefs"))
    indices = [signature.SubgraphIndex() for signature in signatures]
    # Each signature becomes a model of its own, even if others have its subgraph.
    read = [pick(subgraphs, index, "subgraph") for index in [0] * (0 not in indices) + indices]
    for side in ("Operators", "Tensors"):
        if sum(getattr(graph, f"{side}Length")() for graph in read) > limits.NODES.most:
            raise Fault(
                f"it lists more than jqnn's limit of {limits.NODES.most:,} nodes or tensors"
            )
    is_own = text(root.Description()) == files.PRODUCER
    plain = {at: _model(subgraphs[at], operators, buffers) for at in {0, *indices}}
    plain = {at: dataclasses.replace(model, is_own=is_own) for at, model in plain.items()}
    others = (text(g.Name()) or f"subgraph {i}" for i, g in enumerate(subgraphs) if i not in plain)
    found: dict[str | None, Model] = {}
    for signature, index in zip(signatures, indices, strict=True):
        if (key := text(signature.SignatureKey())) in found:
            raise Fault(f"it has two signatures called {key!r}")
        model = plain[index]
        found[key] = dataclasses.replace(
            model,
            signature=key,
            index=index,
            input_keys=_keys(signature, "Inputs", model),
            output_keys=_keys(signature, "Outputs", model),
        )
    first = found[key] if indices == [0] else plain[0]
    return found | {None: dataclasses.replace(first, other_subgraphs=tuple(others))}


def _keys(signature: Any, side: str, model: Model) -> dict[str, Tensor]:
    ports = each(signature, side)
    return {text(port.Name()): pick(model.tensors, port.TensorIndex(), "tensor") for port in ports}


def _model(graph: Any, operators: Sequence[str], buffers: _Buffers) -> Model:
    entries = list(each(graph, "Tensors"))
    names = _unique([text(entry.Name()) for entry in entries])
    tensors = [_tensor(*pair, buffers) for pair in zip(entries, names, strict=True)]
    inputs, outputs = (
        tuple(pick(tensors, index, "tensor") for index in numbers(graph, side).tolist())
        for side in ("Inputs", "Outputs")
    )
    if not outputs:
        raise Fault("it has no outputs")
    return Model(
        tuple(tensors),
        tuple(_node(entry, operators, tensors) for entry in each(graph, "Operators")),
        inputs,
        outputs,
        (),
        tuple(
            tensor.name
            for tensor, entry in zip(tensors, entries, strict=True)
            if tensor.scales.size > 1 and tensor.axis != entry.Quantization().QuantizedDimension()
        ),
    )


def _visit_descriptions(root: Any) -> None:
    """The model needs none of these, but they can be the part that a short file lacks."""
    root.Description()
    numbers(root, "MetadataBuffer")
    for code in each(root, "OperatorCodes"):
        code.Version()
        code.CustomCode()
    for entry in each(root, "Metadata"):
        entry.Name()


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
    return numbers(entry, "Data")


def _operator_name(code: Any, content: _Content) -> str:
    # The runtime takes the larger of two fields. `BuiltinCode` would hide the newer one.
    place = code._tab.Offset(10)
    newer = struct.unpack_from("<i", content, code._tab.Pos + place)[0] if place else 0
    name = enum_name(tflite.BuiltinOperator, max(newer, code.DeprecatedBuiltinCode()))
    if name == "CUSTOM":
        return f"the custom operator {text(code.CustomCode())}"
    return name if name.isupper() else f"builtin {name}"


def _tensor(entry: Any, name: str, buffers: _Buffers) -> Tensor:
    sizes, signature = numbers(entry, "Shape"), numbers(entry, "ShapeSignature")
    if max(sizes.size, signature.size) > _MOST_AXES or np.any(sizes < 0):
        raise Fault(f"the tensor {name!r} has an impossible shape")
    shape = tuple(sizes.tolist())
    type_name = enum_name(tflite.TensorType, entry.Type()).lower()
    quantization, sparse = entry.Quantization(), entry.Sparsity()
    for unused in ("Min", "Max"):  # reading them shows whether the file is whole
        numbers(quantization, unused)
    lacks = {
        f"a tensor of type {type_name}": type_name not in TYPES,
        "blockwise or custom quantization": quantization and quantization.DetailsType(),
    }
    unsupported = next((what for what, is_needed in lacks.items() if is_needed), "")
    unsupported = unsupported or _unknown_field(entry, quantization, sparse)
    raw, data = buffers[entry.Buffer()], None
    if not unsupported and sparse is not None:
        buffers.reserve(name, math.prod(size or 1 for size in shape) * storage(type_name).itemsize)
        places = sparsity.places(sparse, shape, name)
        data = np.zeros(shape, storage(type_name))
        data.flat[places] = _data(raw, type_name, places.shape, name)
    elif not unsupported and (raw.size > 0 or 0 in shape):
        data = _data(raw, type_name, shape, name)
    has_codes = not unsupported and type_name in CODE_TYPES
    return Tensor(
        name,
        type_name,
        shape,
        tuple(np.flatnonzero(signature < 0).tolist()),
        data,
        *_parameters(quantization if has_codes else None, shape, name),
        unsupported,
        bool(entry.IsVariable()),
        sparse is not None,
    )


def _data(raw: np.ndarray, type_name: str, shape: tuple[int, ...], name: str) -> np.ndarray:
    count, dtype = math.prod(shape), storage(type_name)
    needed = (count + 1) // 2 if type_name == "int4" else count * dtype.itemsize
    if raw.size < needed:
        raise Fault(f"{name!r} is {type_name}{list(shape)}, but has {raw.size:,} bytes")
    if type_name == "int4":  # two codes in a byte, the lower half first
        halves = np.stack([raw[:needed] << 4, raw[:needed]], -1).view(np.int8) >> 4
        return halves.ravel()[:count].reshape(shape)
    return raw[:needed].copy().view(dtype).reshape(shape)


def _parameters(
    quantization: Any, shape: tuple[int, ...], name: str
) -> tuple[np.ndarray, np.ndarray, int]:
    scales, zero_points = numbers(quantization, "Scale"), numbers(quantization, "ZeroPoint")
    if scales.size == 0 or (scales.size == 1 and scales[0] == 0):
        return scales[:0], zero_points[:0], 0
    axis = quantization.QuantizedDimension() if scales.size > 1 and len(shape) > 1 else 0
    if scales.size > 1 and shape[axis : axis + 1] != (scales.size,):
        raise Fault(f"{name!r} has {scales.size:,} scales for axis {axis} of the shape {shape}")
    if zero_points.size not in (1, scales.size):
        raise Fault(f"{name!r} has {scales.size:,} scales and {zero_points.size:,} zero points")
    if not np.all(np.isfinite(scales) & (scales >= 0)):
        raise Fault(f"{name!r} has a scale that is negative or not finite")
    return scales, np.broadcast_to(zero_points, scales.shape), axis


def _node(entry: Any, operators: Sequence[str], tensors: Sequence[Tensor]) -> TFLiteNode:
    inputs, outputs = (numbers(entry, side).tolist() for side in ("Inputs", "Outputs"))
    numbers(entry, "CustomOptions")
    options = union(tflite.BuiltinOptions, entry.BuiltinOptionsType(), entry.BuiltinOptions())
    return TFLiteNode(
        pick(operators, entry.OpcodeIndex(), "operator code"),
        tuple(None if index == -1 else pick(tensors, index, "tensor") for index in inputs),
        tuple(pick(tensors, index, "tensor") for index in outputs),
        _options(options) if options else {},
        _unknown_field(entry, options),
        tuple(pick(tensors, index, "tensor") for index in numbers(entry, "Intermediates").tolist()),
    )


def _options(reader: Any) -> dict[str, Any]:
    """Every field of a node's options, under the schema's name for it."""
    kind, options = type(reader), dict[str, Any]()
    for field, method in vars(kind).items():
        key = re.sub("(?<=.)(?=[A-Z])", "_", field).lower()
        if hasattr(kind, f"{field}AsNumpy"):
            options[key] = tuple(numbers(reader, field).tolist())
        elif inspect.isfunction(method) and method.__code__.co_argcount == 1:
            value = method(reader)
            options[key] = enum_name(_ENUMS[key], value) if key in _ENUMS else value
    return options
