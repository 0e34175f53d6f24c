"""Pooling, top-k and dequantizing, for the tensors of both trainable and integer layers."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jqnn import ops
from jqnn._layers.activations import LayerOutput
from jqnn._layers.convolution import Sizes, padding_of, sizes, window_of
from jqnn._layers.operations import Operation, batched
from jqnn._layers.tensor import FakeQTensor, keeping_nan, require_quantized, with_float_gradient
from jqnn._util import lookup
from jqnn.core import checks
from jqnn.core.convert import dequantize, with_gradient
from jqnn.core.qtensor import QTensor, comparable
from jqnn.graph.calls import call_of_layer
from jqnn.kernels.pool import Pooling
from jqnn.kernels.windows import Pairs
from jqnn.ops.arguments import padding_pairs, require_uniform
from jqnn.ops.ordering import RETURNS
from jqnn.ops.pooling import pooled, spatial_pooling


@dataclasses.dataclass(frozen=True)
class Windows:
    """The arguments of Flax's pools."""

    window: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str | Pairs

    @classmethod
    def of(cls, window_shape: Any, strides: Sizes, padding: Any) -> Self:
        window = window_of("window_shape", window_shape)
        padding = padding_of(padding, window, ("SAME_LOWER",))
        if not isinstance(padding, str) and any(
            not 0 <= side < n for pair, n in zip(padding, window, strict=True) for side in pair
        ):
            raise ValueError(f"padding={padding} must be from 0 to less than the window {window}")
        return cls(window, sizes("strides", strides, window), padding)

    def on_codes(self, pool: Callable[[QTensor, Pooling], Any], x: QTensor) -> Any:
        def run(x: QTensor) -> Any:
            require_uniform("inputs", x, range(1, x.ndim - 1))
            pairs = padding_pairs(self.padding, x.shape[1:-1], self.window, self.strides)
            ones = (1,) * len(self.window)
            return pool(x, spatial_pooling(self.window, self.strides, pairs, ones, False)[0])

        return batched(run, x, len(self.window))

    def on_reals(self, reduce: Any, neutral: float, x: Array) -> Array:
        padding = self.padding if isinstance(self.padding, str) else ((0, 0), *self.padding, (0, 0))
        geometry = (1, *self.window, 1), (1, *self.strides, 1), padding
        return batched(
            lambda x: lax.reduce_window(x, np.float32(neutral), reduce, *geometry),
            x,
            len(self.window),
        )


@dataclasses.dataclass(frozen=True)
class WindowMean(Operation):
    windows: Windows
    count_include_pad: bool

    def on_codes(self, output: LayerOutput, *operands: Any) -> QTensor | Array:
        def pool(x: QTensor, pooling: Pooling) -> Any:
            options = {"pooling": pooling, "counts_padding": self.count_include_pad}
            return call_of_layer("q.avg_pool", x, output.out, **options, numerics=output.numerics)

        return self.windows.on_codes(pool, *operands)

    def on_reals(self, *operands: Any) -> Array:
        (x,), total = operands, functools.partial(self.windows.on_reals, lax.add, 0)
        if self.count_include_pad:
            return total(x) / math.prod(self.windows.window)
        return total(x) / total(jnp.ones_like(x))


class GlobalMean(Operation):
    def accept(self, *inputs: Any) -> tuple[Any, ...]:
        (x,) = super().accept(*inputs)
        if x.ndim < 3:
            raise ValueError(f"inputs must have shape (batch, *space, channels), got {x.shape}")
        return (x,)

    def on_codes(self, output: LayerOutput, *operands: Any) -> QTensor | Array:
        options = {"axes": tuple(range(1, operands[0].ndim - 1)), "how": "adaptive"}
        return call_of_layer("q.mean", *operands, output.out, **options, numerics=output.numerics)

    def on_reals(self, *operands: Any) -> Array:
        return operands[0].mean(range(1, operands[0].ndim - 1))


def max_pool(x: Any, windows: Windows) -> Any:
    if not isinstance(require_quantized("inputs", x), FakeQTensor):
        return windows.on_codes(_largest, x)
    exact = windows.on_codes(_largest, x.codes)
    return with_float_gradient(exact, windows.on_reals(lax.max, -np.inf, x.reals))


def _largest(x: QTensor, pooling: Pooling) -> QTensor:
    return pooled(x, call_of_layer("max_pool", comparable(x), pooling=pooling))


def top_k(x: Any, k: int, axis: int, largest: bool, returns: str, index_dtype: DTypeLike) -> Any:
    options: dict[str, Any] = {"axis": axis, "largest": largest, "index_dtype": index_dtype}
    if not isinstance(x, FakeQTensor):
        return ops.top_k(x, k, returns=returns, **options)
    values, indices = ops.top_k(x.codes, k, **options)
    values = with_float_gradient(
        values, jnp.take_along_axis(x.reals, indices.astype(jnp.int32), axis)
    )
    return (values, indices)[lookup("returns", returns, RETURNS)]


def to_floats(x: Any, dtype: DTypeLike) -> Array:
    if not isinstance(x, QTensor | FakeQTensor):
        raise TypeError(f"inputs must be quantized, got {checks.brief(x)}")
    if isinstance(x, QTensor):
        return dequantize(x, dtype)
    return with_gradient(keeping_nan(dequantize(x.codes, dtype), x.reals), x.reals.astype(dtype))
