"""Functional quantization for JAX."""

from jqnn import ops
from jqnn.core.choose import choose_qparams
from jqnn.core.compare import Comparison, compare
from jqnn.core.convert import dequantize, fake_quantize, quantize
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.graph.file import load, save
from jqnn.graph.qmodel import Layer, QModel
from jqnn.graph.summary import Summary
from jqnn.workflows.quantize import quantize_model
from jqnn.workflows.recipe import Recipe

__version__ = "0.1.0"

__all__ = [
    "Comparison",
    "Layer",
    "QModel",
    "QParams",
    "QTensor",
    "Recipe",
    "Summary",
    "choose_qparams",
    "compare",
    "dequantize",
    "fake_quantize",
    "load",
    "ops",
    "quantize",
    "quantize_model",
    "save",
]
