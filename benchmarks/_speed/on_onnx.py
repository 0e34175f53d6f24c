"""The workloads in ONNX Runtime, quantized by its own tools."""

import functools
from collections.abc import Callable
from typing import Any

import _onnx_int8
import numpy as np
import onnx
import onnxruntime

from _speed.networks import SLOPE, Conv, Head, Linear, MaxPool, Residual
from _speed.worker import Ready, Setting
from _speed.workloads import ONNX_FILE, Model


def float_model(workload: Model) -> onnx.ModelProto:
    graph, random, rank = _onnx_int8.Builder(), np.random.default_rng(0), len(workload.shape) - 2

    def weights(*shape: int) -> list[np.ndarray]:
        drawn = random.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape)
        return [np.float32(drawn), np.float32(random.normal(0, 0.1, shape[0]))]

    def window(layer: Conv | MaxPool) -> dict[str, list[int]]:
        sizes = {"kernel_shape": layer.size, "strides": layer.stride}
        return {name: [n] * rank for name, n in sizes.items()} | {
            "pads": [layer.padding] * 2 * rank
        }

    def run(layers: tuple[Any, ...], x: str) -> str:
        for layer in layers:
            match layer:
                case Conv(inputs, outputs, size):
                    own = weights(outputs, inputs // layer.groups, *[size] * rank)
                    x = graph.node("Conv", x, *own, group=layer.groups, **window(layer))
                case Linear(inputs, outputs):
                    x = graph.node("Gemm", x, *weights(outputs, inputs), transB=1)
                case MaxPool():
                    x = graph.node("MaxPool", x, **window(layer))
                case Residual(main, shortcut):
                    x = graph.node("Add", run(main, x), run(shortcut, x))
                case Head(averages):
                    x = graph.node("Flatten", graph.node("GlobalAveragePool", x) if averages else x)
            match getattr(layer, "activation", None):
                case "relu":
                    x = graph.node("Relu", x)
                case "leaky_relu":
                    x = graph.node("LeakyRelu", x, alpha=SLOPE)
        return x

    _, *space, channels = workload.shape
    return graph.model(run(workload.layers, "x"), (channels, *space), workload.layers[-1].outputs)


def build(workload: Model, setting: Setting) -> Ready:
    random = np.random.default_rng(0)
    if "jqnn, from ONNX" in workload.engines:
        file, x = setting.data / ONNX_FILE, random.integers(0, 256, workload.shape, np.uint8)
    else:
        x = _onnx_int8.channels_first(random.standard_normal(workload.shape, np.float32))
        file = _onnx_int8.quantized(float_model(workload), [x[:1]], setting.folder)

    def start() -> Callable[[], object]:
        session = _onnx_int8.session(file, setting.threads)
        return functools.partial(session.run, None, {session.get_inputs()[0].name: x})

    return Ready(f"ONNX Runtime {onnxruntime.__version__}", start)
