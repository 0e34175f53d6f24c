"""Functional quantization for JAX.

Start with `quantize_model`, which turns a float model and some typical inputs into a `QModel`.
`report` finds the layers that lose accuracy, and `prepare_qat` and `prepare_lora` train with
quantization. `jqnn.interop` exports and imports models, `jqnn.zoo` loads pretrained ones, and
`jqnn.ops` computes on single quantized tensors.
"""

import importlib
from types import ModuleType

from jqnn import calibration, interop, ops, testing
from jqnn.analysis.report import Report, report
from jqnn.analysis.search import search_recipe, sensitivity
from jqnn.analysis.sweeps import Sweep, sweep
from jqnn.core.choose import choose_qparams
from jqnn.core.compare import Comparison, compare
from jqnn.core.convert import dequantize, fake_quantize, quantize, requantize
from jqnn.core.formats import Codebook, float_type
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.model.entries import EntryPoints
from jqnn.model.layers import Layer
from jqnn.model.qmodel import QModel
from jqnn.model.sharding import shard
from jqnn.model.stacking import stack
from jqnn.model.summary import Summary
from jqnn.ops.cache import KVCache
from jqnn.ptq.checkpoint import load_checkpoint, quantize_checkpoint
from jqnn.ptq.integerize import integerize
from jqnn.ptq.params.lift import lift
from jqnn.ptq.params.quantize import quantize_params
from jqnn.ptq.quantize import quantize_model
from jqnn.spec.recipe import Recipe
from jqnn.storage.file import load, save
from jqnn.training.lora import LoRA, prepare_lora
from jqnn.training.qat import QAT, prepare_qat

__version__ = "0.1.0"


def __getattr__(name: str) -> ModuleType:
    """The layers load on first use, since importing Flax is slow."""
    if name in ("linen", "nnx"):
        return importlib.import_module(f"jqnn.{name}")
    raise AttributeError(f"module 'jqnn' has no attribute {name!r}")


__all__ = [
    "QAT",
    "Codebook",
    "Comparison",
    "EntryPoints",
    "KVCache",
    "Layer",
    "LoRA",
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
    "float_type",
    "integerize",
    "interop",
    "lift",
    "load",
    "load_checkpoint",
    "ops",
    "prepare_lora",
    "prepare_qat",
    "quantize",
    "quantize_checkpoint",
    "quantize_model",
    "quantize_params",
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
