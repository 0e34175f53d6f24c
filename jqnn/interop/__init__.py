"""Models from and to PyTorch, ONNX and TFLite. Each format's packages load on first use."""

import importlib
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from jqnn._util import extra

if TYPE_CHECKING:
    from jqnn.interop.onnx_in import from_onnx
    from jqnn.interop.onnx_out import OnnxExport, to_onnx
    from jqnn.interop.stablehlo import to_stablehlo
    from jqnn.interop.tflite_in import from_tflite
    from jqnn.interop.torch_in import from_torch, tensor_from_torch, tensor_to_torch
    from jqnn.interop.verification import Verification, verify

__all__ = [
    "OnnxExport",
    "Verification",
    "from_onnx",
    "from_tflite",
    "from_torch",
    "tensor_from_torch",
    "tensor_to_torch",
    "to_onnx",
    "to_stablehlo",
    "verify",
]

# Each name's module, and the extra without which that cannot be imported.
_HOMES = MappingProxyType(
    {
        "from_onnx": ("onnx_in", "onnx"),
        "from_tflite": ("tflite_in", "tflite"),
        "to_stablehlo": ("stablehlo", None),
        **dict.fromkeys(("OnnxExport", "to_onnx"), ("onnx_out", "onnx")),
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
    return sorted({*globals(), *__all__})
