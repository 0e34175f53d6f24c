"""Writing small TFLite files, with the `tflite` package alone."""

import dataclasses

import flatbuffers
import numpy as np
import tflite

_ENUMS = {
    "padding": tflite.Padding,
    "fused_activation_function": tflite.ActivationFunctionType,
    "weights_format": tflite.FullyConnectedOptionsWeightsFormat,
    "mode": tflite.MirrorPadMode,
}
_OPTIONS = {
    "CONV_2D": "Conv2D",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "BATCH_MATMUL": "BatchMatMul",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
    "L2_NORMALIZATION": "L2Norm",
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D", "L2_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("MEAN", "SUM"), "Reducer"),
    **{f"REDUCE_{name}": "Reducer" for name in ("MAX", "MIN", "PROD", "ANY", "ALL")},
}


@dataclasses.dataclass(eq=False)
class Tensor:
    type: str
    scale: object = None
    zero_point: object = 0
    axis: int = 0
    shape: tuple = ()  # the runtime works out those of results by itself
    data: bytes | None = None
    name: str | None = None
    fields: dict = dataclasses.field(default_factory=dict)

    def like(self):
        return Tensor(self.type, self.scale, self.zero_point, self.axis)


def constant(array, scale=None, zero_point=0, axis=0):
    array = np.int32(array) if isinstance(array, int | list) else np.asarray(array)
    return Tensor(array.dtype.name, scale, zero_point, axis, array.shape, array.tobytes())


class File:
    """A model under construction. Each result that no node reads becomes an output."""

    def __init__(self):
        self.inputs, self.feeds, self.nodes = [], [], []

    def input(self, examples, scale=None, zero_point=0, **more):
        """An input of one example, to be fed all of `examples`."""
        tensor = Tensor(examples.dtype.name, scale, zero_point, 0, (1, *examples.shape[1:]))
        self.inputs.append(dataclasses.replace(tensor, **more))
        self.feeds.append(examples)
        return self.inputs[-1]

    def op(self, name, inputs, out=None, **options):
        """`out` defaults to the first input's type and parameters. Arrays become constants."""
        inputs = [x if isinstance(x, Tensor | None) else constant(x) for x in inputs]
        out = inputs[0].like() if out is None else Tensor(out) if isinstance(out, str) else out
        outputs = out if isinstance(out, list) else [out]
        for index, tensor in enumerate(outputs):
            if tensor.name is None:
                tensor.name = f"{name.lower()}_{len(self.nodes)}_{index}"
        self.nodes.append((name, inputs, outputs, options))
        return out

    def write(self, path, subgraphs=1, by_offset=False):
        return write(path, [self] * subgraphs, by_offset=by_offset)

    def _subgraph(self, b, names, buffer):
        """Its table, and the indices of its inputs and outputs."""
        read = [x for _, inputs, _, _ in self.nodes for x in inputs if x is not None]
        made = [y for _, _, outputs, _ in self.nodes for y in outputs]
        inner = [x for *_, options in self.nodes for x in options.get("intermediates", ())]
        places = {x: i for i, x in enumerate(dict.fromkeys([*self.inputs, *read, *made, *inner]))}

        def indices(tensors):
            return np.int32([places.get(x, -1) for x in tensors])

        tensors = [_tensor(b, x, index, buffer(x.data)) for x, index in places.items()]
        operators = [
            _table(
                b,
                "Operator",
                opcode_index=names.index(name),
                inputs=indices(inputs),
                outputs=indices(outputs),
                intermediates=indices(options["intermediates"])
                if "intermediates" in options
                else None,
                **_options(b, name, {k: v for k, v in options.items() if k != "intermediates"}),
            )
            for name, inputs, outputs, options in self.nodes
        ]
        ports = {
            "inputs": indices(self.inputs),
            "outputs": indices(y for y in made if y not in read),
        }
        return _table(b, "SubGraph", tensors=tensors, operators=operators, **ports), ports


def write(path, files, keys=(), by_offset=False):
    """One subgraph for each file. A signature calls its ports `inputs_0`, `outputs_0` and so on."""
    content, after = _content(files, keys, 2 if by_offset else None)
    if by_offset:
        content, after = _content(files, keys, len(content))
    path.write_bytes(content + after)
    return path


def _content(files, keys, offset):
    b, after = flatbuffers.Builder(), bytearray()
    names = list(dict.fromkeys(name for f in files for name, *_ in f.nodes))
    description = b.CreateString("A model that one of jqnn's tests wrote")
    buffers = [_table(b, "Buffer")]

    def buffer(data):
        if data is None or offset is None:
            buffers.append(_table(b, "Buffer", data=data))
        else:
            buffers.append(_table(b, "Buffer", offset=offset + len(after), size=len(data)))
            after.extend(data)
        return len(buffers) - 1

    graphs, ports = zip(*(f._subgraph(b, names, buffer) for f in files), strict=True)
    signatures = []
    for index, key in enumerate(keys):
        maps = {
            side: [
                _table(b, "TensorMap", name=f"{side}_{at}", tensor_index=int(tensor))
                for at, tensor in enumerate(tensors)
            ]
            for side, tensors in ports[index].items()
        }
        signatures.append(
            _table(b, "SignatureDef", signature_key=key, subgraph_index=index, **maps)
        )
    parts = {"operator_codes": [_code(b, name) for name in names], "buffers": buffers}
    parts |= {"subgraphs": list(graphs), "signature_defs": signatures or None}
    b.Finish(_table(b, "Model", version=3, description=description, **parts), b"TFL3")
    return bytes(b.Output()), bytes(after)


def _camel(name):
    return name.title().replace("_", "")


def _table(b, kind, **fields):
    values = {key: _field(b, value) for key, value in fields.items() if value is not None}
    getattr(tflite, f"{kind}Start")(b)
    for key, value in values.items():
        getattr(tflite, f"{kind}Add{_camel(key)}")(b, value)
    return getattr(tflite, f"{kind}End")(b)


def _field(b, value):
    match value:
        case str():
            return b.CreateString(value)
        case bytes():
            b.Prep(16, len(value))
            return b.CreateByteVector(value)
        case np.ndarray():
            return b.CreateNumpyVector(value)
        case list():
            value = [_field(b, item) for item in value]
            b.StartVector(4, len(value), 4)
            for table in reversed(value):
                b.PrependUOffsetTRelative(table)
            return b.EndVector()
        case (kind, fields):
            return _table(b, kind, **fields)
    return value


def _tensor(b, x, index, buffer):
    quantization = None
    if x.scale is not None:
        scale, zero_point = np.broadcast_arrays(np.ravel(x.scale), x.zero_point)
        parameters = {"scale": np.float32(scale), "zero_point": np.int64(zero_point)}
        quantization = "QuantizationParameters", {**parameters, "quantized_dimension": x.axis}
    return _table(
        b,
        "Tensor",
        name=f"t{index}" if x.name is None else x.name,
        type=getattr(tflite.TensorType, x.type.upper()),
        shape=np.int32(x.shape),
        buffer=buffer,
        quantization=quantization,
        **x.fields,
    )


def _code(b, name):
    code = getattr(tflite.BuiltinOperator, name, tflite.BuiltinOperator.CUSTOM)
    custom = name if code == tflite.BuiltinOperator.CUSTOM else None
    codes = {"builtin_code": code, "deprecated_builtin_code": min(code, 127)}
    codes["version"] = 2 if name == "BROADCAST_TO" else 1  # the first that the runtime has
    return _table(b, "OperatorCode", custom_code=custom, **codes)


def _options(b, name, options):
    if not options:
        return {}
    kind = f"{_OPTIONS.get(name, _camel(name))}Options"
    fields = {k: getattr(_ENUMS[k], v) if k in _ENUMS else v for k, v in options.items()}
    return {
        "builtin_options_type": getattr(tflite.BuiltinOptions, kind),
        "builtin_options": _table(b, kind, **fields),
    }
