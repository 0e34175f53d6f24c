"""The workloads in PyTorch's FX flow, with whichever of its x86 engines is the quickest."""

import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx
from torch.ao.quantization.fx.custom_config import PrepareCustomConfig

from _speed.networks import SLOPE, Conv, Head, Linear, MaxPool, Residual
from _speed.rounds import seconds_per_call
from _speed.worker import Ready, Setting
from _speed.workloads import Layer, Model

_ENGINES = ("x86", "fbgemm", "onednn")
_ACTIVATIONS = {"relu": nn.ReLU, "relu6": nn.ReLU6, "leaky_relu": lambda: nn.LeakyReLU(SLOPE)}
_PLAIN_OPS = {
    "top_k": lambda x: torch.topk(x, 50),
    "sort": torch.sort,
    "leaky_relu": lambda x: torch.ops.quantized.leaky_relu(x, SLOPE, False, 0.05, 131),
}


class Sum(nn.Module):
    def __init__(self, main: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.main, self.shortcut = main, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.main(x) + self.shortcut(x)


def network(layers: tuple[Any, ...], rank: int) -> nn.Module:
    def of_rank(name: str, *arguments: Any, **options: Any) -> nn.Module:
        return getattr(nn, f"{name}{rank}d")(*arguments, **options)

    parts = []
    for layer in layers:
        match layer:
            case Conv(inputs, outputs, size, stride, is_transposed=True):
                padding = (size - stride) // 2
                parts.append(of_rank("ConvTranspose", inputs, outputs, size, stride, padding))
            case Conv():
                parts.append(of_rank("Conv", *layer[:4], layer.padding, groups=layer.groups))
            case Linear(inputs, outputs):
                parts.append(nn.Linear(inputs, outputs))
            case MaxPool():
                parts.append(of_rank("MaxPool", *layer))
            case Residual(main, shortcut):
                parts.append(Sum(network(main, rank), network(shortcut, rank)))
            case Head(averages):
                parts += [*[of_rank("AdaptiveAvgPool", 1)] * averages, nn.Flatten()]
        if activation := getattr(layer, "activation", None):
            parts.append(_ACTIVATIONS[activation]())
    return nn.Sequential(*parts).eval()


def build(workload: Model | Layer, setting: Setting) -> Ready:
    warnings.simplefilter("ignore")
    torch.set_num_threads(setting.threads)
    torch.set_grad_enabled(False)
    version, rank = f"PyTorch {torch.__version__}", len(workload.shape) - 2
    x, config = torch.randn(workload.shape).movedim(-1, 1), PrepareCustomConfig()
    if isinstance(workload, Model):
        model, given = network(workload.layers, rank), x
    else:
        x = x.contiguous() if workload.channels_first else x
        given = torch.quantize_per_tensor(x, 0.02, 131, torch.quint8)
        if isinstance(workload.op, str):
            return Ready(version, lambda: functools.partial(_PLAIN_OPS[workload.op], given))
        model = network((workload.op,), rank)
        config.set_input_quantized_indexes([0]).set_output_quantized_indexes([0])

    def converted(engine: str) -> Callable[[], object]:
        torch.backends.quantized.engine = engine
        mapping = get_default_qconfig_mapping(engine)
        # The default for oneDNN has a scale for each channel, which this layer refuses.
        mapping.set_object_type(nn.ConvTranspose2d, torch.ao.quantization.default_qconfig)
        observed = quantize_fx.prepare_fx(copy.deepcopy(model), mapping, (x[:1],), config)
        observed(x[:1])
        return functools.partial(quantize_fx.convert_fx(observed), given)

    def best_of_rounds(engine: str) -> float:
        call = converted(engine)
        return min(seconds_per_call(call) for _ in range(3))

    call = converted(min(_ENGINES, key=best_of_rounds))
    return Ready(version, lambda: call)
