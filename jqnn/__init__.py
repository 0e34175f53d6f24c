"""Functional quantization for JAX."""

import importlib
from types import ModuleType

from jqnn import calibration, interop, ops, testing
from jqnn.core.choose import choose_qparams
from jqnn.core.compare import Comparison, compare
from jqnn.core.convert import dequantize, fake_quantize, quantize, requantize
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.graph.entries import EntryPoints
from jqnn.graph.file import load, save
from jqnn.graph.layers import Layer
from jqnn.graph.qmodel import QModel
from jqnn.graph.sharding import shard
from jqnn.graph.stacking import stack
from jqnn.graph.summary import Summary
from jqnn.ops.cache import KVCache
from jqnn.workflows.checkpoint import load_checkpoint, quantize_checkpoint
from jqnn.workflows.quantize import quantize_model
from jqnn.workflows.recipe import Recipe
from jqnn.workflows.report import Report, report
from jqnn.workflows.rewrite import integerize
from jqnn.workflows.search import search_recipe, sensitivity
from jqnn.workflows.sweeps import Sweep, sweep
from jqnn.workflows.training.qat import QAT, prepare_qat

__version__ = "0.1.0"


def __getattr__(name: str) -> ModuleType:
    """The layers load on first use, since importing Flax is slow."""
    if name in ("linen", "nnx"):
        return importlib.import_module(f"jqnn.{name}")
    raise AttributeError(f"module 'jqnn' has no attribute {name!r}")


__all__ = [
    "QAT",
    "Comparison",
    "EntryPoints",
    "KVCache",
    "Layer",
    "QModel",
    "QParams",
    "QTensor",
    "Recipe",
    "Report",
    "Summary",
    "Sweep",
    "calibration",
    "choose_qparams",
    "compare",
    "dequantize",
    "fake_quantize",
    "integerize",
    "interop",
    "load",
    "load_checkpoint",
    "ops",
    "prepare_qat",
    "quantize",
    "quantize_checkpoint",
    "quantize_model",
    "report",
    "requantize",
    "save",
    "search_recipe",
    "sensitivity",
    "shard",
    "stack",
    "sweep",
    "testing",
]
