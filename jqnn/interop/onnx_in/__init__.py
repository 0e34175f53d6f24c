"""Importing ONNX models, with the arithmetic of ONNX Runtime's CPU kernels."""

from jqnn.interop.onnx_in.importer import from_onnx
from jqnn.interop.onnx_in.interpreter import OPERATORS

__all__ = ["OPERATORS", "from_onnx"]
