"""What layers compute. Each operation is written as a graph's op, and in floats for gradients."""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jqnn._layers.activations import LayerOutput
from jqnn._layers.tensor import FakeQTensor, require_quantized
from jqnn.core import checks
from jqnn.core.qtensor import QTensor
from jqnn.graph.calls import call_of_layer
from jqnn.numerics.exact import as_float
from jqnn.ops.arithmetic import common_shape
from jqnn.ops.products.float_io import InputFormat

Shape = tuple[int, ...]


class Floats(NamedTuple):
    """The inputs of an op that takes floats, and how it rounds them."""

    inputs: Sequence[Array]
    spans: Sequence[Array | None]  # the ends of each static range
    format: InputFormat | None

    @property
    def options(self) -> dict[str, Any]:
        return {"codes": self.format and tuple(self.format), "dtype": "float32"}


@dataclasses.dataclass(frozen=True)
class Operation:
    """Static options, compared by value. With weights, the operands are `(x, weight, bias)`."""

    def accept(self, *inputs: Any) -> tuple[Any, ...]:
        """The layer's inputs, once they are known to be of the right kind."""
        return tuple(require_quantized("inputs", x) for x in inputs)

    def on_codes(self, output: LayerOutput, *operands: Any) -> QTensor | Array:
        """The integer form. By default it only applies the activation and rounds."""
        return output.of_reals(operands[0])

    def on_reals(self, *operands: Any) -> Array:
        """The float result before the activation. By default that is the input."""
        return operands[0]


class SumOfProducts(Operation, abc.ABC):
    """An operation that sums products, and may round its own inputs for that."""

    roles: ClassVar[tuple[str, ...]] = ("input",)

    def summed_axes(self, *inputs: Any) -> Sequence[Sequence[int]]:
        """For each input, the axes over which it has one dynamic range."""
        return [(-1,)]

    @abc.abstractmethod
    def on_floats(self, given: Floats, *parameters: Any) -> Array:
        """The integer form for any format. A weight is a matrix `(out, depth)`."""


class Weighted(SumOfProducts):
    """An operation with a weight, and perhaps a bias."""

    weight_name: ClassVar[str] = "kernel"

    def matrix_shape(self, shape: Shape) -> tuple[int, int]:
        """`(out, depth)`, for Flax's weight of this shape."""
        return shape[-1], math.prod(shape[:-1])

    def arranged(self, weight: Array) -> Array:
        """Flax's weight with its output channels last, as `on_reals` and `on_codes` take it."""
        return weight

    def bias_shape(self, out_features: int) -> Shape:
        return (out_features,)

    def initializer(self, init: Callable[..., Array]) -> Callable[..., Array]:
        """`init` for the kernel or the bias, as Flax's layer calls it."""
        return init


class InputRounding(Operation):
    def accept(self, *inputs: Any) -> tuple[Any, ...]:
        if isinstance(inputs[0], QTensor | FakeQTensor):
            raise TypeError("inputs is quantized already: put a Dequantize layer before this one")
        return (as_float(checks.real_array("inputs", inputs[0])),)


class Elementwise(Operation):
    def on_codes(self, output: LayerOutput, *operands: Any) -> QTensor | Array:
        return output.fused("q.map", *operands)


class Sum(Operation):
    def accept(self, *inputs: Any) -> tuple[Any, ...]:
        a, b = super().accept(*inputs)
        rank = len(common_shape(a, b))
        return tuple(x.reshape((1,) * (rank - x.ndim) + x.shape) for x in (a, b))

    def on_codes(self, output: LayerOutput, *operands: Any) -> QTensor | Array:
        return output.fused("q.add", *operands)

    def on_reals(self, *operands: Any) -> Array:
        return jnp.add(*operands)


class DenseProduct(Weighted):
    def weight_shape(self, in_features: int, out_features: int) -> Shape:
        return in_features, out_features

    def on_codes(self, output: LayerOutput, *operands: Any) -> QTensor | Array:
        return output.fused("q.linear", *operands)

    def on_floats(self, given: Floats, *parameters: Any) -> Array:
        operands = (*given.inputs, *parameters, None, None, *given.spans)
        return call_of_layer("mixed.linear", *operands, **given.options)

    def on_reals(self, *operands: Any) -> Array:
        x, w, bias = operands
        checks.shape("inputs", x, (..., w.shape[0]), f"(..., {w.shape[0]})")
        return plus(jnp.tensordot(x, w, 1), bias)


class TableProduct(DenseProduct):
    """An embedding's table, as the output layer. Its rows are its output channels."""

    weight_name = "embedding"

    def matrix_shape(self, shape: Shape) -> tuple[int, int]:
        return shape[0], shape[1]

    def arranged(self, weight: Array) -> Array:
        return weight.T


@dataclasses.dataclass(frozen=True)
class Lookup(TableProduct):
    entries: int

    def accept(self, *inputs: Any) -> tuple[Any, ...]:
        ids = checks.numbers("inputs", inputs[0])
        checks.integers("inputs", ids)
        if not checks.is_traced(ids):
            valid = (ids >= 0) & (ids < self.entries)
            checks.require_all("inputs", ids, valid, f"from 0 to {self.entries - 1}")
        return (jnp.asarray(ids),)

    def on_codes(self, output: LayerOutput, *operands: Any) -> QTensor | Array:
        """A traced index cannot be refused, so one past the table gives NaN, or codes clamp it."""
        ids, table, _ = operands
        options = {"row": table.shape[1:], "fill": None if output.out else math.nan}
        return output.of_reals(
            call_of_layer("mixed.embed", ids[..., None], table, None, **options, dtype="float32")
        )

    def on_reals(self, *operands: Any) -> Array:
        ids, columns, _ = operands
        rows, ids = jnp.take(columns.T, ids, axis=0, mode="clip"), ids.astype(int)[..., None]
        return jnp.where((ids >= 0) & (ids < self.entries), rows, jnp.nan)


def plus(y: Array, bias: Array | None) -> Array:
    return y if bias is None else y + lax.broadcast_to_rank(bias, y.ndim)


def batched(function: Callable[[Any], Any], x: Any, rank: int) -> Any:
    """`function` of `(batch, *space, channels)`, for any number of batch axes, as in Flax."""
    if x.ndim < rank + 1:
        raise ValueError(
            f"inputs must have shape (..., *space, channels) with {rank} spatial axes, "
            f"got {x.shape}"
        )
    batch, example = x.shape[: -rank - 1], x.shape[-rank - 1 :]
    if len(batch) == 1:
        return function(x)
    y = function(x.reshape(math.prod(batch), *example))
    return y.reshape(*batch, *y.shape[1:])
