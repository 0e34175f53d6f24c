"""Quantized layers for Flax NNX. They train with fake quantization, until `to_integer`."""

from jqnn._layers.settings import Outputs, Weights
from jqnn.nnx.attention import MultiHeadAttention
from jqnn.nnx.base import to_integer
from jqnn.nnx.weighted import Conv, ConvTranspose, Embed, Linear
from jqnn.nnx.weightless import (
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
    "Dequantize",
    "Embed",
    "GlobalAvgPool",
    "Linear",
    "MaxPool",
    "MultiHeadAttention",
    "Outputs",
    "Quantize",
    "TopK",
    "Weights",
    "to_integer",
]
