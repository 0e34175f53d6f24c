"""Export models to other runtimes, and import models from them.

| Format | Export | Import | Extra |
|---|---|---|---|
| ONNX | `to_onnx` | `from_onnx` | `onnx` |
| TFLite | `to_tflite` | `from_tflite` | `tflite` |
| StableHLO | `to_stablehlo` | | `stablehlo`, to write a file |
| GGUF | `to_gguf` | `jqnn.zoo.load` | `gguf` and `zoo` |
| compressed-tensors | `to_compressed_tensors` | `jqnn.zoo.load` | `zoo` |
| PyTorch | | `from_torch` | `torch` |

`verify` checks an ONNX or TFLite file against its own runtime, which for TFLite needs the extra
`litert`. Install an extra in a clone of jqnn, as in `pip install ".[onnx]"`. If one is missing,
the `ImportError` names it.
"""

import importlib
import importlib.util
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from jqnn._util import extra

if TYPE_CHECKING:
    from jqnn.interop.compressed_tensors import to_compressed_tensors
    from jqnn.interop.gguf_out import to_gguf
    from jqnn.interop.onnx_in import from_onnx
    from jqnn.interop.onnx_out import to_onnx
    from jqnn.interop.stablehlo import to_stablehlo
    from jqnn.interop.tflite_in import from_tflite
    from jqnn.interop.tflite_out import to_tflite
    from jqnn.interop.torch_in import from_torch, tensor_from_torch, tensor_to_torch
    from jqnn.interop.verification import Verification, verify
    from jqnn.interop.writing.result import OnnxExport, TFLiteExport

__all__ = [
    "OnnxExport",
    "TFLiteExport",
    "Verification",
    "from_onnx",
    "from_tflite",
    "from_torch",
    "tensor_from_torch",
    "tensor_to_torch",
    "to_compressed_tensors",
    "to_gguf",
    "to_onnx",
    "to_stablehlo",
    "to_tflite",
    "verify",
]

# Each name's module, and the extra without which that cannot be imported.
_HOMES = MappingProxyType(
    {
        "from_onnx": ("onnx_in", "onnx"),
        "from_tflite": ("tflite_in", "tflite"),
        "to_tflite": ("tflite_out", "tflite"),
        "to_gguf": ("gguf_out", "gguf"),
        "to_compressed_tensors": ("compressed_tensors", None),
        "to_stablehlo": ("stablehlo", None),
        "to_onnx": ("onnx_out", "onnx"),
        **dict.fromkeys(("OnnxExport", "TFLiteExport"), ("writing.result", None)),
        **dict.fromkeys(("Verification", "verify"), ("verification", None)),
        **dict.fromkeys(("from_torch", "tensor_from_torch", "tensor_to_torch"), ("torch_in", None)),
    }
)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, needed = _HOMES[name]
    if needed is not None:
        extra(needed, needed)
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)


def __dir__() -> list[str]:
    # `help` reads every name that is listed here, and would stop at one whose extra is missing.
    usable = (
        name
        for name, (_, needed) in _HOMES.items()
        if needed is None or importlib.util.find_spec(needed)
    )
    return sorted({*globals(), *usable})
