"""Importing TFLite models, with the arithmetic of LiteRT's reference kernels."""

from jqnn.interop.tflite_in.importer import from_tflite
from jqnn.interop.tflite_in.runtime import run_in_runtime
from jqnn.interop.tflite_in.table import OPERATORS

__all__ = ["OPERATORS", "from_tflite", "run_in_runtime"]
