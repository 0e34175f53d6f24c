"""ResNet-18 quantized by PyTorch's FX or PT2E flow: its logits in PyTorch and after `from_torch`.

Every eighth picture calibrates. If any logit differs, each layer is then given PyTorch's own
input, to show where the difference starts. A PT2E model runs float kernels in PyTorch, so it is
also compared with itself on PyTorch's other convolution kernels.
"""

import argparse
import warnings
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor, nn
from torch.ao.quantization import get_default_qconfig_mapping, quantize_fx

import jqnn.zoo
from jqnn.interop.torch_in import from_torch, tensor_from_torch

NAME, BATCH = "timm/resnet18.a1_in1k", 25
PT2E = ("pt2e-x86", "pt2e-xnnpack")
SAFE_CODE = 128  # two products of larger codes with int8 weights can pass int16


class Block(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        stride = width // inputs
        self.conv1, self.bn1 = conv_and_norm(inputs, width, 3, stride)
        self.conv2, self.bn2 = conv_and_norm(width, width, 3, 1)
        self.downsample = nn.Sequential(*conv_and_norm(inputs, width, 1, 2) if stride > 1 else ())

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(nn.functional.relu(self.bn1(self.conv1(x)))))
        return nn.functional.relu(y + self.downsample(x))


def conv_and_norm(inputs: int, outputs: int, size: int, stride: int) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


def resnet18() -> nn.Module:
    layers = OrderedDict(zip(("conv1", "bn1"), conv_and_norm(3, 64, 7, 2), strict=True))
    layers.update(relu=nn.ReLU(), maxpool=nn.MaxPool2d(3, 2, 1))
    for stage, width in enumerate((64, 128, 256, 512), 1):
        layers[f"layer{stage}"] = nn.Sequential(
            Block(max(64, width // 2), width), Block(width, width)
        )
    layers.update(pool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, 1000))
    model = nn.Sequential(layers)
    model.load_state_dict(safetensors.torch.load_file(hf_hub_download(NAME, "model.safetensors")))
    return model.eval()


class Alone(nn.Module):
    """One node of a graph, as a module of its tensors."""

    def __init__(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.function, self.kwargs = function, kwargs
        self.settings = [x for x in args if not is_activation(x)]

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.function(*tensors, *self.settings, **self.kwargs)


def is_activation(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim > 1


class LayerByLayer(torch.fx.Interpreter):
    """Counts the codes that differ when each node gets PyTorch's input."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        super().__init__(module)
        self.imports: dict[str, Any] = {}
        self.counts: dict[str, Counter[str]] = {}

    def run_node(self, node: torch.fx.Node) -> Any:
        y = super().run_node(node)
        if node.op in ("call_module", "call_function") and y.is_quantized:
            args, kwargs = self.fetch_args_kwargs_from_env(node)
            function = self.fetch_attr(node.target) if node.op == "call_module" else node.target
            alone, tensors = Alone(function, args, kwargs).eval(), list(filter(is_activation, args))
            if node.name not in self.imports:
                self.imports[node.name] = from_torch(alone, *(t[:1] for t in tensors))
            self.compare(node.name, alone, tensors)
        return y

    def compare(self, name: str, alone: Alone, tensors: list[Tensor]) -> None:
        def differing(*inputs: Tensor) -> Tensor:
            given = (tensor_from_torch(t) if t.is_quantized else t.numpy() for t in inputs)
            return alone(*inputs).int_repr() != torch.tensor(
                np.asarray(self.imports[name](*given).values)
            )

        differs, counts = differing(*tensors), self.counts.setdefault(name, Counter())
        counts.update(codes=differs.numel(), differ=int(differs.sum()))
        if differs.any() and hasattr(alone.function, "weight"):
            x = tensors[0]
            counts["large"] += int((differs & reads_large_code(alone.function, x)).sum())
            clipped = x.int_repr().clamp(max=SAFE_CODE)
            safe = torch._make_per_tensor_quantized_tensor(clipped, x.q_scale(), x.q_zero_point())
            counts["clipped"] += int(differing(safe).sum())


def reads_large_code(layer: Any, x: Tensor) -> Tensor:
    """Which outputs have a code above `SAFE_CODE` among their inputs."""
    large = (x.int_repr() > SAFE_CODE).any(1, keepdim=True).float()
    if x.ndim == 4:
        large = nn.functional.max_pool2d(large, layer.kernel_size, layer.stride, layer.padding)
    return large > 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pictures", type=Path, help="a folder with one .jpg for each class")
    parser.add_argument(
        "flows", nargs="*", default=["fbgemm", "qnnpack", *PT2E], help=f"FX's engines, or {PT2E}"
    )
    parser.add_argument("--count", type=int, default=200, help="of the 875 held-out pictures")
    parser.add_argument("--threads", type=int, default=1, help="PyTorch's")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "(?s).*deprecated")
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    prepare, files = jqnn.zoo.load(NAME).preprocessing, sorted(options.pictures.glob("*.jpg"))
    classes = np.arange(len(files))
    held_out = classes[classes % 8 != 0]
    held_out = held_out[np.linspace(0, len(held_out) - 1, options.count).round().astype(int)]

    def batches(indices: np.ndarray) -> Iterator[Tensor]:
        for start in range(0, len(indices), BATCH):
            pictures = np.stack([prepare(files[i]) for i in indices[start : start + BATCH]])
            yield torch.tensor(pictures).permute(0, 3, 1, 2).contiguous()

    example = next(batches(classes[:1]))
    for flow in options.flows:
        module = (by_pt2e if flow in PT2E else by_fx)(flow, example, batches(classes[::8]))
        qmodel = from_torch(module, example)
        pairs = [(module(x).numpy(), qmodel(x.numpy())) for x in batches(held_out)]
        expected, found = map(np.concatenate, zip(*pairs, strict=True))
        is_same = (expected == found).all(1)
        top = [np.mean(logits.argmax(1) == held_out) for logits in (expected, found)]
        print(
            f"{flow}: identical logits for {is_same.sum()} of {len(is_same)} pictures. "
            f"Top-1 is {top[0]:.1%} in PyTorch and {top[1]:.1%} in jqnn.",
            flush=True,
        )
        if flow in PT2E:
            print(qmodel.summary())
            with torch.backends.mkldnn.flags(enabled=False), torch.backends.nnpack.flags(False):
                other = np.concatenate([module(x).numpy() for x in batches(held_out)])
            floats = np.concatenate([*map(resnet18(), batches(held_out))])
            others = {"jqnn": found, "PyTorch without oneDNN": other, "the float model": floats}
            compare_logits(expected, others)
            count_codes(module, list(batches(held_out[:BATCH])))
        elif not is_same.all():
            explain(module, batches(held_out[~is_same]))


def by_fx(engine: str, example: Tensor, batches: Iterator[Tensor]) -> torch.fx.GraphModule:
    torch.backends.quantized.engine = engine
    observed = quantize_fx.prepare_fx(resnet18(), get_default_qconfig_mapping(engine), (example,))
    for x in batches:
        observed(x)
    return quantize_fx.convert_fx(observed)


def by_pt2e(flow: str, example: Tensor, batches: Iterator[Tensor]) -> torch.fx.GraphModule:
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86
    from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack

    if flow == "pt2e-x86":
        config = x86.get_default_x86_inductor_quantization_config()
        quantizer = x86.X86InductorQuantizer().set_global(config)
    else:
        config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
        quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
    two = torch.cat([example, example])  # an export fixes a size of 1
    program = torch.export.export(resnet18(), (two,), dynamic_shapes=[{0: torch.export.Dim("b")}])
    observed = prepare_pt2e(program.module(), quantizer)
    for x in batches:
        observed(x)
    return convert_pt2e(observed)


def compare_logits(expected: np.ndarray, others: dict[str, np.ndarray]) -> None:
    print("| Against PyTorch | Same class | Pictures within 0.0001 | Largest difference | SQNR |")
    print("|---|---|---|---|---|")
    for name, logits in others.items():
        errors = abs(logits - expected)
        with np.errstate(divide="ignore"):
            sqnr = 10 * np.log10(np.square(expected).sum() / np.square(errors).sum())
        same, close = np.sum(logits.argmax(1) == expected.argmax(1)), np.sum(errors.max(1) < 1e-4)
        print(f"| {name} | {same} | {close} | {errors.max():.3f} | {sqnr:.1f} dB |")


class Codes(nn.Module):
    """The result of each quantize of a PT2E model. What follows it reads the `given` codes."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor, *given: Tensor) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}

        class Interpreter(torch.fx.Interpreter):
            def run_node(self, node: torch.fx.Node) -> Any:
                y = super().run_node(node)
                if str(node.target).startswith("quantized_decomposed.quantize"):
                    found[node.args[0].name] = y
                    return given[len(found) - 1] if given else y
                return y

        Interpreter(self.module).run(x)
        return found


def count_codes(module: torch.fx.GraphModule, batches: list[Tensor]) -> None:
    """How many codes differ after each layer, when all get PyTorch's input."""
    codes, first = Codes(module), batches[0][:1]
    layers = from_torch(codes, first, *codes(first).values())
    counts, largest = defaultdict[str, Counter[str]](Counter), 0
    for x in batches:
        expected = codes(x)
        for name, found in layers(x.numpy(), *(y.numpy() for y in expected.values())).items():
            steps = abs(np.asarray(found, np.int16) - expected[name].numpy())
            counts[name].update(codes=steps.size, differ=np.count_nonzero(steps))
            largest = max(largest, steps.max())
    print("| Quantized result of | Codes | Differ |\n|---|---|---|")
    for name, count in (*counts.items(), ("all", sum(counts.values(), Counter()))):
        if count["differ"]:
            print(f"| {name} | {count['codes']:,} | {count['differ']:,} |")
    print(f"The largest difference in steps is {largest}.", flush=True)


def explain(module: torch.fx.GraphModule, batches: Iterator[Tensor]) -> None:
    layers = LayerByLayer(module)
    for x in batches:
        layers.run(x)
    print(
        f"| Node | Codes | Differ | Of those, read a code above {SAFE_CODE} | Differ if clipped |"
    )
    print("|---|---|---|---|---|")
    for name, counts in layers.counts.items():
        if counts["differ"]:
            cells = (f"{counts[key]:,}" for key in ("codes", "differ", "large", "clipped"))
            print(f"| {name} | {' | '.join(cells)} |")
    same = sum(not counts["differ"] for counts in layers.counts.values())
    print(f"The other {same} nodes give identical codes.", flush=True)


if __name__ == "__main__":
    main()
