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
        content, after = self._content(subgraphs, 2 if by_offset else None)
        if by_offset:
            content, after = self._content(subgraphs, len(content))
        path.write_bytes(content + after)
        return path

    def _content(self, subgraphs, offset):
        b, after = flatbuffers.Builder(), b""
        read = [x for _, inputs, _, _ in self.nodes for x in inputs if x is not None]
        made = [y for _, _, outputs, _ in self.nodes for y in outputs]
        places = {x: i for i, x in enumerate(dict.fromkeys([*self.inputs, *read, *made]))}
        names = list(dict.fromkeys(name for name, *_ in self.nodes))

        def indices(tensors):
            return np.int32([places.get(x, -1) for x in tensors])

        description = b.CreateString("A model that one of jqnn's tests wrote")
        buffers, tensors = [_table(b, "Buffer")], []
        for x, index in places.items():
            if x.data is None or offset is None:
                buffers.append(_table(b, "Buffer", data=x.data))
            else:
                buffers.append(_table(b, "Buffer", offset=offset + len(after), size=len(x.data)))
                after += x.data
            tensors.append(_tensor(b, x, index))
        operators = [
            _table(
                b,
                "Operator",
                opcode_index=names.index(name),
                inputs=indices(inputs),
                outputs=indices(outputs),
                **_options(b, name, options),
            )
            for name, inputs, outputs, options in self.nodes
        ]
        outputs = indices(y for y in made if y not in read)
        parts = {"tensors": tensors, "operators": operators, "outputs": outputs}
        graph = _table(b, "SubGraph", inputs=indices(self.inputs), **parts)
        parts = {"operator_codes": [_code(b, name) for name in names], "buffers": buffers}
        graphs = [graph] * subgraphs
        root = _table(b, "Model", version=3, description=description, subgraphs=graphs, **parts)
        b.Finish(root, b"TFL3")
        return bytes(b.Output()), after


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
            b.StartVector(4, len(value), 4)
            for table in reversed(value):
                b.PrependUOffsetTRelative(table)
            return b.EndVector()
        case (kind, fields):
            return _table(b, kind, **fields)
    return value


def _tensor(b, x, index):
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
        buffer=index + 1,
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
