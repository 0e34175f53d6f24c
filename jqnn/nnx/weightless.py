"""The layers without weights."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jqnn._layers import operations, selection
from jqnn._layers.activations import ActivationLike
from jqnn._layers.convolution import Sizes
from jqnn._layers.layer import LayerConfig
from jqnn._layers.settings import OUTPUTS, OutputsLike
from jqnn.core import checks
from jqnn.nnx.base import Binary, Unary


class Quantize(Unary):
    """A layer that rounds floats to codes, for the layers that follow.

    Args:
        outputs: How they are rounded: an `Outputs` or a dict with its keys, or a fixed `QParams`.
        numerics: The runtime whose rounding to reproduce.
    """

    def __init__(self, outputs: OutputsLike = OUTPUTS, *, numerics: str = "onnx") -> None:
        super().__init__(LayerConfig.of(operations.InputRounding(), outputs, numerics))


class Dequantize(nnx.Module):
    """A layer that turns codes back into floats.

    Args:
        dtype: The type of the floats.
    """

    def __init__(self, dtype: DTypeLike = jnp.float32) -> None:
        self.dtype = dtype

    def __call__(self, inputs: Any) -> Array:
        """Dequantize the inputs.

        Args:
            inputs: The codes that another layer has returned.

        Returns:
            Their real values.
        """
        return selection.to_floats(inputs, self.dtype)


class Activation(Unary):
    """An elementwise function of codes, as a layer of its own.

    Args:
        function: A name such as "gelu", a pair such as `("elu", 0.5)`, or a function.
        outputs: How the result is quantized, as in `Linear`.
        numerics: The runtime whose rounding to reproduce.
    """

    def __init__(
        self, function: ActivationLike, *, outputs: OutputsLike = OUTPUTS, numerics: str = "onnx"
    ) -> None:
        super().__init__(LayerConfig.of(operations.Elementwise(), outputs, numerics, function))


class Add(Binary):
    """A layer that computes `activation(a + b)` on codes, as in a residual connection.

    Args:
        activation: A name, a pair or a function, as in `Linear`.
        outputs: How the result is quantized, as in `Linear`.
        numerics: The runtime whose rounding to reproduce.
    """

    def __init__(
        self,
        *,
        activation: ActivationLike = None,
        outputs: OutputsLike = OUTPUTS,
        numerics: str = "onnx",
    ) -> None:
        super().__init__(LayerConfig.of(operations.Sum(), outputs, numerics, activation))


class MaxPool(nnx.Module):
    """`nnx.max_pool` on codes.

    Args:
        window_shape: The window's size along each spatial axis.
        strides: The step along each spatial axis. As in Flax, the default is 1.
        padding: "VALID", "SAME", or a pair of amounts for each spatial axis.
    """

    def __init__(self, window_shape: Sizes, strides: Sizes = None, padding: Any = "VALID") -> None:
        self._windows = selection.Windows.of(window_shape, strides, padding)

    def __call__(self, inputs: Any) -> Any:
        """Take the largest value of each window.

        Args:
            inputs: The codes that another layer has returned.

        Returns:
            Codes with the scale and zero point of the inputs.
        """
        return selection.max_pool(inputs, self._windows)


class AvgPool(Unary):
    """`nnx.avg_pool` on codes.

    Args:
        window_shape: The window's size along each spatial axis.
        strides: The step along each spatial axis. As in Flax, the default is 1.
        padding: "VALID", "SAME", or a pair of amounts for each spatial axis.
        count_include_pad: Whether padding counts as zeros in the mean.
        outputs: How the result is quantized, as in `Linear`.
        numerics: The runtime whose rounding to reproduce.
    """

    def __init__(
        self,
        window_shape: Sizes,
        strides: Sizes = None,
        padding: Any = "VALID",
        count_include_pad: bool = True,
        *,
        outputs: OutputsLike = OUTPUTS,
        numerics: str = "onnx",
    ) -> None:
        windows = selection.Windows.of(window_shape, strides, padding)
        op = selection.WindowMean(windows, bool(count_include_pad))
        super().__init__(LayerConfig.of(op, outputs, numerics))


class GlobalAvgPool(Unary):
    """The mean of each channel, from `(batch, *space, channels)` to `(batch, channels)`.

    Args:
        outputs: How the result is quantized, as in `Linear`.
        numerics: The runtime whose rounding to reproduce.
    """

    def __init__(self, *, outputs: OutputsLike = OUTPUTS, numerics: str = "onnx") -> None:
        super().__init__(LayerConfig.of(selection.GlobalMean(), outputs, numerics))


class TopK(nnx.Module):
    """`jqnn.ops.top_k` as a layer. The values keep their gradient.

    Args:
        k: How many values to select.
        axis: The axis to select along.
        largest: Whether to select the largest values, or else the smallest.
        returns: "both", "values" or "indices".
        index_dtype: The type of the indices.
    """

    def __init__(
        self,
        k: int,
        *,
        axis: int = -1,
        largest: bool = True,
        returns: str = "both",
        index_dtype: DTypeLike = jnp.int32,
    ) -> None:
        self.k = checks.integer("k", k)
        self.axis, self.largest = axis, largest
        self.returns, self.index_dtype = returns, index_dtype

    def __call__(self, inputs: Any) -> Any:
        """Select the values.

        Args:
            inputs: Codes or floats.

        Returns:
            The values, their indices, or both, as `returns` says.
        """
        return selection.top_k(
            inputs, self.k, self.axis, self.largest, self.returns, self.index_dtype
        )
