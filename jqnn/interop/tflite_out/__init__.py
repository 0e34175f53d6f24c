"""A `QModel` as a TFLite file of builtin operators."""

from jqnn.interop.tflite_out.export import to_tflite
from jqnn.interop.tflite_out.walk import OPERATORS

__all__ = ["OPERATORS", "to_tflite"]
