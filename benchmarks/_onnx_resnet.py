"""The zoo's ResNet as a float ONNX model, quantized by ONNX Runtime's own tools."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime import quantization


def float_model(model: Any) -> onnx.ModelProto:
    """Channels first, with BatchNorm folded, as PyTorch's exporter would write it."""
    nodes, weights = [], []

    def node(op: str, *inputs: Any, **attributes: Any) -> str:
        names = []
        for value in inputs:
            if not isinstance(value, str):
                weights.append(numpy_helper.from_array(np.asarray(value), f"w{len(weights)}"))
            names.append(value if isinstance(value, str) else weights[-1].name)
        nodes.append(helper.make_node(op, names, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def conv(x: str, layer: Any, norm: Any) -> str:
        gain = norm.scale[...] / np.sqrt(norm.var[...] + norm.epsilon)
        kernel = np.asarray(layer.kernel[...]) * np.asarray(gain)
        bias = norm.bias[...] - norm.mean[...] * gain
        geometry = {"strides": [layer.strides] * 2, "pads": [layer.padding] * 4}
        return node("Conv", x, kernel.transpose(3, 2, 0, 1), bias, **geometry)

    x = node("Relu", conv("x", model.conv1, model.bn1))
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (*model.layer1, *model.layer2, *model.layer3, *model.layer4):
        y = conv(node("Relu", conv(x, block.conv1, block.bn1)), block.conv2, block.bn2)
        x = node("Relu", node("Add", y, conv(x, *block.downsample) if block.downsample else x))
    x = node("Flatten", node("GlobalAveragePool", x))
    x = node("Gemm", x, model.fc.kernel[...].T, model.fc.bias[...], transB=1)
    pictures = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["batch", 3, 224, 224])
    logits = helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, ["batch", 1000])
    graph = helper.make_graph(nodes, "resnet", [pictures], [logits], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


class _Reader(quantization.CalibrationDataReader):
    def __init__(self, batches: Iterable[np.ndarray]) -> None:
        self._feeds = ({"x": channels_first(batch)} for batch in batches)

    def get_next(self) -> Any:
        return next(self._feeds, None)


def channels_first(batch: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(batch.transpose(0, 3, 1, 2))


def int8_session(
    model: Any, batches: Iterable[np.ndarray], folder: Path, threads: int
) -> onnxruntime.InferenceSession:
    """Static QDQ, per channel, with uint8 activations: its fastest form on x86."""
    onnx.save(float_model(model), folder / "float.onnx")
    quantization.quant_pre_process(
        folder / "float.onnx", folder / "ready.onnx", skip_symbolic_shape=True
    )
    quantization.quantize_static(
        folder / "ready.onnx",
        folder / "int8.onnx",
        _Reader(batches),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Spinning threads would take cores from the peer whose turn it is.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(folder / "int8.onnx", options, ["CPUExecutionProvider"])
