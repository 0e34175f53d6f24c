"""Quantized layers for Flax Linen, for writing a quantized model by hand.

To quantize or train a model that exists already, use `jqnn.quantize_model` or `jqnn.prepare_qat`.

Each layer has two forms. The trainable form holds float weights and simulates their rounding.
`to_integer` converts it to the integer form, which holds codes and runs integer ops. In evaluation
mode, both return the same values. `Dense` describes the options that the layers share.

Integer layers pass `QTensor`s to each other. Trainable layers pass a `FakeQTensor`, which also
holds the real values that carry the gradient. Both can be reshaped, transposed and indexed.

One module serves both forms, and its variables decide which one runs. A call updates the ranges if
the "ranges" collection is mutable, and `init` observes nothing. Parameters have the names that Flax
gives them, so the variables of a float model fit its quantized counterpart.

The trainable form passes NaN on. Codes cannot hold NaN, so the integer form rounds it as the ops
do, though its `QModel` returns NaN again.
"""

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
