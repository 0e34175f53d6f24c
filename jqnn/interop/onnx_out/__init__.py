"""A `QModel` as an ONNX file in QDQ form."""

from jqnn.interop.onnx_out.export import to_onnx
from jqnn.interop.onnx_out.walk import OPERATORS

__all__ = ["OPERATORS", "to_onnx"]
