"""Functional quantization for JAX."""

from jqnn import calibration, ops, testing
from jqnn.core.choose import choose_qparams
from jqnn.core.compare import Comparison, compare
from jqnn.core.convert import dequantize, fake_quantize, quantize, requantize
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.graph.file import load, save
from jqnn.graph.qmodel import Layer, QModel
from jqnn.graph.summary import Summary
from jqnn.workflows.quantize import quantize_model
from jqnn.workflows.recipe import Recipe
from jqnn.workflows.report import Report, report
from jqnn.workflows.rewrite import integerize

__version__ = "0.1.0"

__all__ = [
    "Comparison",
    "Layer",
    "QModel",
    "QParams",
    "QTensor",
    "Recipe",
    "Report",
    "Summary",
    "calibration",
    "choose_qparams",
    "compare",
    "dequantize",
    "fake_quantize",
    "integerize",
    "load",
    "ops",
    "quantize",
    "quantize_model",
    "report",
    "requantize",
    "save",
    "testing",
]
