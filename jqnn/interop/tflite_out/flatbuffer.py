"""The tensors and operators of a TFLite file, and the bytes that hold them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
import tflite

from jqnn._util import digest
from jqnn.interop.files import PRODUCER

_SCHEMA_VERSION = 3
_ALIGNMENT = 16  # of a buffer, which kernels read in place

_ENUMS = {
    "padding": tflite.Padding,
    "fused_activation_function": tflite.ActivationFunctionType,
    **dict.fromkeys(("output_type", "out_type", "quantized_bias_type"), tflite.TensorType),
}
# The tables of options that are not named after their operator.
_OPTIONS = {
    "CONV_2D": "Conv2D",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "BATCH_MATMUL": "BatchMatMul",
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("MEAN", "SUM"), "Reducer"),
    **{f"REDUCE_{name}": "Reducer" for name in ("MAX", "MIN", "PROD", "ANY", "ALL")},
}
# The version in which an operator first took float32, int8 and int16. A runtime that lacks a
# file's version refuses it, where it might otherwise misread the options.
_VERSIONS = {
    "CONV_2D": (1, 3, 4),
    "DEPTHWISE_CONV_2D": (2, 3, 5),
    "TRANSPOSE_CONV": (4, 4, 4),
    "FULLY_CONNECTED": (6, 6, 7),
    "DEQUANTIZE": (1, 2, 3),
    "QUANTIZE": (1, 1, 2),
    "SUB": (1, 2, 5),
    "GELU": (1, 2, 3),
    "TRANSPOSE": (1, 2, 5),
    **dict.fromkeys(("ADD", "SOFTMAX", "LOGISTIC", "TANH", "MEAN", "RELU", "RELU6"), (1, 2, 3)),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D", "CONCATENATION", "PAD", "PADV2"), (1, 2, 3)),
    **dict.fromkeys(("MUL", "MAXIMUM", "MINIMUM", "GATHER"), (1, 2, 4)),
    **dict.fromkeys(("REDUCE_MAX", "REDUCE_MIN"), (1, 2, 3)),
    "LEAKY_RELU": (1, 1, 2),
    "STRIDED_SLICE": (1, 2, 2),
}
_FOR_INT4 = {"CONV_2D": 7, "DEPTHWISE_CONV_2D": 7, "FULLY_CONNECTED": 10, "DEQUANTIZE": 6}
_FOR_BIAS_TYPE = {"CONV_2D": 8, "FULLY_CONNECTED": 11, "TRANSPOSE_CONV": 5}
_FOR_GROUPS, _FOR_CHANNELS = 6, 5  # of CONV_2D, and of DEQUANTIZE


class Quantization(NamedTuple):
    scale: np.ndarray
    zero_point: np.ndarray
    quantized_dimension: int


@dataclasses.dataclass(eq=False)
class TensorEntry:
    """One tensor."""

    name: str
    type: str
    shape: tuple[int, ...]
    open_axes: tuple[int, ...] = ()
    quantization: Quantization | None = None
    data: np.ndarray | None = None


class OperatorEntry(NamedTuple):
    name: str
    inputs: Sequence[TensorEntry | None]
    outputs: Sequence[TensorEntry]
    options: Mapping[str, Any]

    @property
    def version(self) -> int:
        given = [x for x in self.inputs if x is not None]
        types = {x.type for x in (*given, *self.outputs)}
        column = 2 if "int16" in types else 1 if "int8" in types else 0
        found = [_VERSIONS.get(self.name, (1, 1, 1))[column]]
        if "quantized_bias_type" in self.options:
            found.append(_FOR_BIAS_TYPE[self.name])
        if "int4" in types:
            found.append(_FOR_INT4[self.name])
        if self.name == "CONV_2D" and given[0].shape[-1] != given[1].shape[-1]:
            found.append(_FOR_GROUPS)
        if self.name == "DEQUANTIZE" and (grid := given[0].quantization) and grid.scale.size > 1:
            found.append(_FOR_CHANNELS)
        return max(found)


class Subgraph(NamedTuple):
    signature: str
    inputs: Sequence[TensorEntry]
    outputs: Sequence[TensorEntry]
    operators: Sequence[OperatorEntry]

    @property
    def entries(self) -> dict[TensorEntry, int]:
        used = (x for op in self.operators for x in (*op.inputs, *op.outputs) if x is not None)
        return {x: index for index, x in enumerate(dict.fromkeys((*self.inputs, *used)))}


def serialized(subgraphs: Sequence[Subgraph], metadata: Mapping[str, str]) -> bytes:
    """Equal constants share a buffer, also between signatures."""
    b = flatbuffers.Builder()
    buffers, known = [_table(b, "Buffer")], dict[Any, int]()
    codes = dict[tuple[str, int], int]()

    def buffer(content: np.ndarray) -> int:
        if (key := digest(content)) not in known:
            known[key] = len(buffers)
            buffers.append(_table(b, "Buffer", data=content.tobytes()))
        return known[key]

    graphs, signatures = [], []
    for index, graph in enumerate(subgraphs):
        places = graph.entries

        def indices(entries: Any, places: Any = places) -> np.ndarray:
            return np.array([places.get(x, -1) for x in entries], np.int32)

        operators = [
            _table(
                b,
                "Operator",
                opcode_index=codes.setdefault((op.name, op.version), len(codes)),
                inputs=indices(op.inputs),
                outputs=indices(op.outputs),
                **_options(b, op),
            )
            for op in graph.operators
        ]
        tensors = [_tensor(b, x, 0 if x.data is None else buffer(_stored(x))) for x in places]
        sides = {"inputs": graph.inputs, "outputs": graph.outputs}
        ends = {side: indices(entries) for side, entries in sides.items()}
        parts = {"name": graph.signature, "tensors": tensors, "operators": operators}
        graphs.append(_table(b, "SubGraph", **parts, **ends))
        named = {
            side: [_table(b, "TensorMap", name=x.name, tensor_index=places[x]) for x in entries]
            for side, entries in sides.items()
        }
        key = {"signature_key": graph.signature, "subgraph_index": index}
        signatures.append(_table(b, "SignatureDef", **key, **named))
    notes = [
        _table(b, "Metadata", name=name, buffer=buffer(np.frombuffer(text.encode(), np.uint8)))
        for name, text in metadata.items()
    ]
    root = _table(
        b,
        "Model",
        version=_SCHEMA_VERSION,
        description=PRODUCER,
        operator_codes=[_code(b, *each) for each in codes],
        subgraphs=graphs,
        signature_defs=signatures,
        buffers=buffers,
        metadata=notes,
    )
    b.Finish(root, b"TFL3")
    return bytes(b.Output())


def _stored(x: TensorEntry) -> np.ndarray:
    assert x.data is not None
    if x.type != "int4":
        return x.data.ravel()
    halves = np.pad(x.data.ravel(), (0, x.data.size % 2)).view(np.uint8)
    return halves[0::2] & 15 | halves[1::2] << 4


def _tensor(b: Any, x: TensorEntry, buffer: int) -> int:
    signature = [-1 if axis in x.open_axes else size for axis, size in enumerate(x.shape)]
    grid = x.quantization and _table(b, "QuantizationParameters", **x.quantization._asdict())
    return _table(
        b,
        "Tensor",
        name=x.name,
        type=getattr(tflite.TensorType, x.type.upper()),
        shape=np.array(x.shape, np.int32),
        shape_signature=np.array(signature, np.int32) if x.open_axes else None,
        has_rank=True,
        buffer=buffer,
        quantization=grid,
    )


def _code(b: Any, name: str, version: int) -> int:
    code = getattr(tflite.BuiltinOperator, name)
    older = min(code, tflite.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return _table(
        b, "OperatorCode", builtin_code=code, deprecated_builtin_code=older, version=version
    )


def _options(b: Any, op: OperatorEntry) -> dict[str, int]:
    if not op.options:
        return {}
    kind = f"{_OPTIONS.get(op.name, _camel(op.name))}Options"
    fields = {k: getattr(_ENUMS[k], v) if k in _ENUMS else v for k, v in op.options.items()}
    return {
        "builtin_options_type": getattr(tflite.BuiltinOptions, kind),
        "builtin_options": _table(b, kind, **fields),
    }


def _table(b: Any, kind: str, /, **fields: Any) -> int:
    """A list among the fields holds other tables."""
    offsets = {key: _field(b, value) for key, value in fields.items() if value is not None}
    getattr(tflite, f"{kind}Start")(b)
    for key, value in offsets.items():
        getattr(tflite, f"{kind}Add{_camel(key)}")(b, value)
    return int(getattr(tflite, f"{kind}End")(b))


def _field(b: Any, value: Any) -> Any:
    if isinstance(value, str):
        return b.CreateString(value)
    if isinstance(value, np.ndarray):
        return b.CreateNumpyVector(value)
    if isinstance(value, bytes):
        b.Prep(_ALIGNMENT, len(value))
        return b.CreateByteVector(value)
    if isinstance(value, list):
        b.StartVector(4, len(value), 4)
        for offset in reversed(value):
            b.PrependUOffsetTRelative(offset)
        return b.EndVector()
    return value


def _camel(name: str) -> str:
    return name.title().replace("_", "")
