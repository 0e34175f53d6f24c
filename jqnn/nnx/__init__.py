"""Quantized layers for Flax NNX, for writing a quantized model by hand.

To quantize or train a model that exists already, use `jqnn.quantize_model` or `jqnn.prepare_qat`.

Each layer has two forms. The trainable form holds float weights and simulates their rounding.
`to_integer` converts it to the integer form, which holds codes and runs integer ops. In evaluation
mode, both return the same values. `Linear` describes the options that the layers share.

Integer layers pass `QTensor`s to each other. Trainable layers pass a `FakeQTensor`, which also
holds the real values that carry the gradient. Both can be reshaped, transposed and indexed.

A layer starts in training mode, in which each call updates its ranges. They are `nnx.BatchStat`s,
and `model.eval()` freezes them. `nnx.view(model, update_ranges=True)`, or `False`, overrides the
mode for the ranges alone. A layer's `is_integer` tells which form it has.

The trainable form passes NaN on. Codes cannot hold NaN, so the integer form rounds it as the ops
do, though its `QModel` returns NaN again.
"""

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
