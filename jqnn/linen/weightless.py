"""The layers without weights. `Dense` describes `outputs`, `activation` and `numerics`."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.typing import DTypeLike

from jqnn._layers import operations, selection
from jqnn._layers.activations import ActivationLike
from jqnn._layers.convolution import Sizes
from jqnn._layers.layer import Layer
from jqnn._layers.settings import OUTPUTS, OutputsLike
from jqnn.core import checks
from jqnn.linen.base import Holder


class Quantize(Holder):
    """Rounds floats, for the layers that follow."""

    outputs: OutputsLike = OUTPUTS

    def __call__(self, inputs: Any) -> Any:
        return self._apply(Layer.of(operations.Rounding(), self.outputs, self.numerics), inputs)


class Dequantize(nn.Module):
    """The real values of a layer's result, in either form."""

    dtype: DTypeLike = jnp.float32

    def __call__(self, inputs: Any) -> Array:
        return selection.to_floats(inputs, self.dtype)


class Activation(Holder):
    """An activation by itself: a name, a pair such as `("elu", 0.5)`, or a function."""

    function: ActivationLike

    def __call__(self, inputs: Any) -> Any:
        layer = Layer.of(operations.Elementwise(), self.outputs, self.numerics, self.function)
        return self._apply(layer, inputs)


class Add(Holder, kw_only=True):
    """`activation(a + b)`. Shapes broadcast."""

    activation: ActivationLike = None

    def __call__(self, a: Any, b: Any) -> Any:
        layer = Layer.of(operations.Sum(), self.outputs, self.numerics, self.activation)
        return self._apply(layer, a, b)


class MaxPool(nn.Module):
    """`nn.max_pool`, whose strides default to 1. The result has its input's parameters."""

    window_shape: Sizes
    strides: Sizes = None
    padding: Any = "VALID"

    def __call__(self, inputs: Any) -> Any:
        windows = selection.Windows.of(self.window_shape, self.strides, self.padding)
        return selection.max_pool(inputs, windows)


class AvgPool(Holder):
    """`nn.avg_pool`, whose strides default to 1."""

    window_shape: Sizes
    strides: Sizes = None
    padding: Any = "VALID"
    count_include_pad: bool = True

    def __call__(self, inputs: Any) -> Any:
        windows = selection.Windows.of(self.window_shape, self.strides, self.padding)
        op = selection.WindowMean(windows, bool(self.count_include_pad))
        return self._apply(Layer.of(op, self.outputs, self.numerics), inputs)


class GlobalAvgPool(Holder):
    """The mean of each channel: from `(batch, *space, channels)` to `(batch, channels)`."""

    def __call__(self, inputs: Any) -> Any:
        return self._apply(Layer.of(selection.GlobalMean(), self.outputs, self.numerics), inputs)


class TopK(nn.Module):
    """`jqnn.ops.top_k` of a layer's result, quantized or float. The values keep their gradient."""

    k: int
    _: dataclasses.KW_ONLY
    axis: int = -1
    largest: bool = True
    returns: str = "both"
    index_dtype: DTypeLike = jnp.int32

    def __call__(self, inputs: Any) -> Any:
        k = checks.integer("k", self.k)
        return selection.top_k(inputs, k, self.axis, self.largest, self.returns, self.index_dtype)
