"""Quantized layers for Flax Linen. They train with fake quantization, until `to_integer`."""

from jqnn._layers.settings import Outputs, Weights
from jqnn.linen.attention import MultiHeadAttention
from jqnn.linen.base import to_integer
from jqnn.linen.weighted import Conv, ConvTranspose, Dense, Embed
from jqnn.linen.weightless import (
    Activation,
    Add,
    AvgPool,
    Dequantize,
    GlobalAvgPool,
    MaxPool,
    Quantize,
    TopK,
)

__all__ = [
    "Activation",
    "Add",
    "AvgPool",
    "Conv",
    "ConvTranspose",
    "Dense",
    "Dequantize",
    "Embed",
    "GlobalAvgPool",
    "MaxPool",
    "MultiHeadAttention",
    "Outputs",
    "Quantize",
    "TopK",
    "Weights",
    "to_integer",
]
