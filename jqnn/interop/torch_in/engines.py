"""Which of PyTorch's engines a module runs on, and where jqnn does not follow that engine."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from jqnn._util import lookup
from jqnn.interop.torch_in import packed
from jqnn.interop.torch_in.steps import MemoryFormat, Run
from jqnn.interop.torch_in.tensors import pytorch
from jqnn.numerics.pytorch import Pt2e

# "x86" packs each layer for fbgemm or, given VNNI, for oneDNN.
_NUMERICS = {"qnnpack": "torch-qnnpack", "onednn": "torch-x86", "fbgemm": "torch-fbgemm"}
_CLAMPS = ("relu6", "hardtanh", "clamp")


class Engine(NamedTuple):
    name: str
    numerics: str
    inexact: tuple[str, ...] = ()  # the layers that `numerics` does not cover

    def caveats(self, run: Run) -> Iterator[str]:
        if self.inexact:
            yield (
                f"jqnn reproduces oneDNN only for plain convolutions, so {self.inexact[0]!r} and "
                "layers like it can be one step off. Pass numerics='torch-x86' to accept that"
            )
        clamps = [
            step.node
            for step in run.steps
            if step.layout == MemoryFormat(is_contiguous=False, is_channels_last=True)
            and step.operator.removesuffix(" (quantized)").rpartition("::")[2] in _CLAMPS
            and step.results[0].dtype == "quint8"
        ]
        if clamps and self._scrambles_clamps():
            yield (
                f"PyTorch's {self.name} engine returns the values of a channels-last ReLU6, "
                f"Hardtanh or clamp in the wrong order, first at {clamps[0]!r}. jqnn keeps them "
                "in order, so its results differ from PyTorch's"
            )

    def _scrambles_clamps(self) -> bool:
        torch = pytorch()
        x = torch.arange(6.0).reshape(1, 1, 2, 3).permute(0, 3, 1, 2)
        with packed.under(self.name):
            y = torch.quantize_per_tensor(x, 1.0, 0, torch.quint8).clamp(0, 6)
        return not torch.equal(y.dequantize(), x)


def find_engine(module: Any, numerics: str | None) -> Engine:
    layers = [(packed.engine_of(p), path, p) for path, p in packed.packed_layers(module)]
    paths = {name: path for name, path, _ in reversed(layers)}
    name = next(filter(paths.__contains__, _NUMERICS), pytorch().backends.quantized.engine)
    if numerics is not None:
        lookup("numerics", numerics, dict.fromkeys((*_NUMERICS.values(), Pt2e.name)))
        return Engine(name, numerics)
    if "qnnpack" in paths and len(paths) > 1:
        found = ", ".join(f"{path!r} for {engine}" for engine, path in paths.items())
        raise ValueError(f"the module is packed for several engines ({found}): pass numerics=")
    inexact = (
        path
        for engine, path, p in layers
        if engine == "onednn" and (packed.is_linear(p) or packed.is_transposed(p))
    )
    return Engine(name, _NUMERICS.get(name, "torch-fbgemm"), tuple(inexact))
