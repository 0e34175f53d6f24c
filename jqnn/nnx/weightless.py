"""The layers without weights. `Linear` describes `outputs`, `activation` and `numerics`."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jqnn._layers import operations, selection
from jqnn._layers.activations import ActivationLike
from jqnn._layers.convolution import Sizes
from jqnn._layers.layer import Layer
from jqnn._layers.settings import OUTPUTS, OutputsLike
from jqnn.core import checks
from jqnn.nnx.base import Binary, Unary


class Quantize(Unary):
    """Rounds floats, for the layers that follow."""

    def __init__(self, outputs: OutputsLike = OUTPUTS, *, numerics: str = "onnx") -> None:
        super().__init__(Layer.of(operations.Rounding(), outputs, numerics))


class Dequantize(nnx.Module):
    """The real values of a layer's result, in either form."""

    def __init__(self, dtype: DTypeLike = jnp.float32) -> None:
        self.dtype = dtype

    def __call__(self, inputs: Any) -> Array:
        return selection.to_floats(inputs, self.dtype)


class Activation(Unary):
    """An activation by itself: a name, a pair such as `("elu", 0.5)`, or a function."""

    def __init__(
        self, function: ActivationLike, *, outputs: OutputsLike = OUTPUTS, numerics: str = "onnx"
    ) -> None:
        super().__init__(Layer.of(operations.Elementwise(), outputs, numerics, function))


class Add(Binary):
    """`activation(a + b)`. Shapes broadcast."""

    def __init__(
        self,
        *,
        activation: ActivationLike = None,
        outputs: OutputsLike = OUTPUTS,
        numerics: str = "onnx",
    ) -> None:
        super().__init__(Layer.of(operations.Sum(), outputs, numerics, activation))


class MaxPool(nnx.Module):
    """`nnx.max_pool`, whose strides default to 1. The result has its input's parameters."""

    def __init__(self, window_shape: Sizes, strides: Sizes = None, padding: Any = "VALID") -> None:
        self._windows = selection.Windows.of(window_shape, strides, padding)

    def __call__(self, inputs: Any) -> Any:
        return selection.max_pool(inputs, self._windows)


class AvgPool(Unary):
    """`nnx.avg_pool`, whose strides default to 1."""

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
        super().__init__(Layer.of(op, outputs, numerics))


class GlobalAvgPool(Unary):
    """The mean of each channel: from `(batch, *space, channels)` to `(batch, channels)`."""

    def __init__(self, *, outputs: OutputsLike = OUTPUTS, numerics: str = "onnx") -> None:
        super().__init__(Layer.of(selection.GlobalMean(), outputs, numerics))


class TopK(nnx.Module):
    """`jqnn.ops.top_k` of a layer's result, quantized or float. The values keep their gradient."""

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
        return selection.top_k(
            inputs, self.k, self.axis, self.largest, self.returns, self.index_dtype
        )
