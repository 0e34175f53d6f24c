"""The workloads in ONNX Runtime, quantized by its own tools."""

import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import _onnx_int8
import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnxruntime import quantization

from _speed.networks import SLOPE, Conv, Head, Linear, MaxPool, Residual
from _speed.rounds import quickest
from _speed.worker import Ready, Setting
from _speed.workloads import ONNX_FILE, PROMPT, Language, Model

_VERSION = f"ONNX Runtime {onnxruntime.__version__}"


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


def _fused(model: onnx.ModelProto) -> onnx.ModelProto:
    """With attention as one operator. The other fusions are left to the session."""
    from onnxruntime.transformers.optimizer import FusionOptions, optimize_by_fusion

    options = FusionOptions("bert")
    options.enable_embed_layer_norm = options.enable_skip_layer_norm = False
    options.enable_bias_gelu = options.enable_shape_inference = False
    fused = optimize_by_fusion(model, "bert", optimization_options=options).model
    fused.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return fused


def _encoder(workload: Language, setting: Setting) -> Ready:
    """Dynamic int8, with or without the fusions of its optimizer for transformers."""
    tokens = np.int64([PROMPT])
    feed = {"input_ids": tokens, "attention_mask": 0 * tokens + 1, "token_type_ids": 0 * tokens}

    def write(is_fused: bool, file: Path) -> None:
        model = onnx.load(hf_hub_download(workload.onnx, "onnx/model.onnx"))
        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}  # of the fused operators
        quantization.quantize_dynamic(
            _fused(model) if is_fused else model, file, extra_options=options
        )

    files = [
        setting.kept(name, functools.partial(write, is_fused))
        for name, is_fused in (("int8.onnx", False), ("fused-int8.onnx", True))
    ]
    # The fusion of a residual sum and its norm can be slower than the two steps.
    choices = itertools.product(files, ([], ["SkipLayerNormFusion"]))
    sessions = (_onnx_int8.session(file, setting.threads, off) for file, off in choices)
    calls = (functools.partial(session.run, None, feed) for session in sessions)
    return Ready(_VERSION, lambda: quickest(calls))


def build(workload: Model | Language, setting: Setting) -> Ready:
    if isinstance(workload, Language):
        return _encoder(workload, setting)
    random = np.random.default_rng(0)
    if "jqnn, from ONNX" in workload.engines:
        file, x = setting.data / ONNX_FILE, random.integers(0, 256, workload.shape, np.uint8)
    else:
        x = _onnx_int8.channels_first(random.standard_normal(workload.shape, np.float32))
        file = setting.kept(
            "int8.onnx",
            lambda new: _onnx_int8.quantized(float_model(workload), [x[:1]], new.parent),
        )

    def start() -> Callable[[], object]:
        session = _onnx_int8.session(file, setting.threads)
        return functools.partial(session.run, None, {session.get_inputs()[0].name: x})

    return Ready(_VERSION, start)
