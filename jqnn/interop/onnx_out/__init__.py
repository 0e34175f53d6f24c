"""A `QModel` as an ONNX file in QDQ form."""

from jqnn.interop.onnx_out.export import to_onnx
from jqnn.interop.onnx_out.walk import OPERATORS
from jqnn.interop.writing.result import OnnxExport

__all__ = ["OPERATORS", "OnnxExport", "to_onnx"]
