"""The zoo's ResNet as a float ONNX model."""

from typing import Any

import _onnx_int8
import numpy as np
import onnx


def float_model(model: Any) -> onnx.ModelProto:
    """Channels first, with BatchNorm folded, as PyTorch's exporter would write it."""
    graph = _onnx_int8.Builder()
    node = graph.node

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
    return graph.model(x, (3, 224, 224), 1000)
