"""The layers without weights."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.typing import DTypeLike

from jqnn._layers import operations, selection
from jqnn._layers.activations import ActivationLike
from jqnn._layers.convolution import Sizes
from jqnn._layers.layer import LayerConfig
from jqnn._layers.settings import OUTPUTS, OutputsLike
from jqnn.core import checks
from jqnn.linen.base import QuantizedModule


class Quantize(QuantizedModule):
    """A layer that rounds floats to codes, for the layers that follow.

    Attributes:
        outputs: How they are rounded: an `Outputs` or a dict with its keys, or a fixed `QParams`.
        numerics: The runtime whose rounding to reproduce.
    """

    outputs: OutputsLike = OUTPUTS

    def __call__(self, inputs: Any) -> Any:
        """Round the inputs.

        Args:
            inputs: Floats.

        Returns:
            Their codes.
        """
        return self._apply(
            LayerConfig.of(operations.InputRounding(), self.outputs, self.numerics), inputs
        )


class Dequantize(nn.Module):
    """A layer that turns codes back into floats.

    Attributes:
        dtype: The type of the floats.
    """

    dtype: DTypeLike = jnp.float32

    def __call__(self, inputs: Any) -> Array:
        """Dequantize the inputs.

        Args:
            inputs: The codes that another layer has returned.

        Returns:
            Their real values.
        """
        return selection.to_floats(inputs, self.dtype)


class Activation(QuantizedModule):
    """An elementwise function of codes, as a layer of its own.

    Attributes:
        function: A name such as "gelu", a pair such as `("elu", 0.5)`, or a function.
        outputs: How the result is quantized, as in `Dense`.
        numerics: The runtime whose rounding to reproduce.
    """

    function: ActivationLike

    def __call__(self, inputs: Any) -> Any:
        """Apply the layer.

        Args:
            inputs: The codes that another layer has returned.

        Returns:
            Codes, or floats if `outputs` is None.
        """
        layer = LayerConfig.of(operations.Elementwise(), self.outputs, self.numerics, self.function)
        return self._apply(layer, inputs)


class Add(QuantizedModule, kw_only=True):
    """A layer that computes `activation(a + b)` on codes, as in a residual connection.

    Attributes:
        activation: A name, a pair or a function, as in `Dense`.
        outputs: How the result is quantized, as in `Dense`.
        numerics: The runtime whose rounding to reproduce.
    """

    activation: ActivationLike = None

    def __call__(self, a: Any, b: Any) -> Any:
        """Apply the layer to two operands.

        Args:
            a: The codes that another layer has returned.
            b: Other codes. The shapes broadcast.

        Returns:
            Codes, or floats if `outputs` is None.
        """
        layer = LayerConfig.of(operations.Sum(), self.outputs, self.numerics, self.activation)
        return self._apply(layer, a, b)


class MaxPool(nn.Module):
    """`nn.max_pool` on codes.

    Attributes:
        window_shape: The window's size along each spatial axis.
        strides: The step along each spatial axis. As in Flax, the default is 1.
        padding: "VALID", "SAME", or a pair of amounts for each spatial axis.
    """

    window_shape: Sizes
    strides: Sizes = None
    padding: Any = "VALID"

    def __call__(self, inputs: Any) -> Any:
        """Take the largest value of each window.

        Args:
            inputs: The codes that another layer has returned.

        Returns:
            Codes with the scale and zero point of the inputs.
        """
        windows = selection.Windows.of(self.window_shape, self.strides, self.padding)
        return selection.max_pool(inputs, windows)


class AvgPool(QuantizedModule):
    """`nn.avg_pool` on codes.

    Attributes:
        window_shape: The window's size along each spatial axis.
        strides: The step along each spatial axis. As in Flax, the default is 1.
        padding: "VALID", "SAME", or a pair of amounts for each spatial axis.
        count_include_pad: Whether padding counts as zeros in the mean.
        outputs: How the result is quantized, as in `Dense`.
        numerics: The runtime whose rounding to reproduce.
    """

    window_shape: Sizes
    strides: Sizes = None
    padding: Any = "VALID"
    count_include_pad: bool = True

    def __call__(self, inputs: Any) -> Any:
        """Apply the layer.

        Args:
            inputs: The codes that another layer has returned.

        Returns:
            Codes, or floats if `outputs` is None.
        """
        windows = selection.Windows.of(self.window_shape, self.strides, self.padding)
        op = selection.WindowMean(windows, bool(self.count_include_pad))
        return self._apply(LayerConfig.of(op, self.outputs, self.numerics), inputs)


class GlobalAvgPool(QuantizedModule):
    """The mean of each channel, from `(batch, *space, channels)` to `(batch, channels)`.

    Attributes:
        outputs: How the result is quantized, as in `Dense`.
        numerics: The runtime whose rounding to reproduce.
    """

    def __call__(self, inputs: Any) -> Any:
        """Apply the layer.

        Args:
            inputs: The codes that another layer has returned.

        Returns:
            Codes, or floats if `outputs` is None.
        """
        return self._apply(
            LayerConfig.of(selection.GlobalMean(), self.outputs, self.numerics), inputs
        )


class TopK(nn.Module):
    """`jqnn.ops.top_k` as a layer. The values keep their gradient.

    Attributes:
        k: How many values to select.
        axis: The axis to select along.
        largest: Whether to select the largest values, or else the smallest.
        returns: "both", "values" or "indices".
        index_dtype: The type of the indices.
    """

    k: int
    _: dataclasses.KW_ONLY
    axis: int = -1
    largest: bool = True
    returns: str = "both"
    index_dtype: DTypeLike = jnp.int32

    def __call__(self, inputs: Any) -> Any:
        """Select the values.

        Args:
            inputs: Codes or floats.

        Returns:
            The values, their indices, or both, as `returns` says.
        """
        k = checks.integer("k", self.k)
        return selection.top_k(inputs, k, self.axis, self.largest, self.returns, self.index_dtype)
