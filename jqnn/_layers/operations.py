"""What layers compute. Each operation is written twice: on codes, and on floats for gradients."""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, lax

from jqnn import ops
from jqnn._layers.tensor import FakeQTensor, require_quantized
from jqnn.core import checks
from jqnn.core.convert import dequantize, quantize
from jqnn.core.qtensor import QTensor
from jqnn.numerics.exact import as_float
from jqnn.ops.arguments import narrow_codes, require_uniform
from jqnn.ops.arithmetic import common_shape
from jqnn.ops.products.epilogue import SAFE_DEPTH


@dataclasses.dataclass(frozen=True)
class Operation(abc.ABC):
    """Static options, compared by value. With weights, the operands are `(x, weight, bias)`."""

    def accept(self, *inputs: Any) -> tuple[Any, ...]:
        """The layer's inputs, once they are known to be of the right kind."""
        return tuple(require_quantized("inputs", x) for x in inputs)

    @abc.abstractmethod
    def on_codes(self, *operands: Any, **stage: Any) -> QTensor | Array:
        """`stage` is the `out_qparams` and `numerics` of the ops, and any `activation`."""

    def on_reals(self, *operands: Any) -> Array:
        """The result before its activation: the input, for a layer that has only that."""
        return operands[0]


class Weighted(Operation):
    """An operation with a weight, and perhaps a bias."""

    weight_name: ClassVar[str] = "kernel"
    channel_axis: ClassVar[int] = -1

    @property
    def weight_rank(self) -> int:
        return 2

    def arranged(self, weight: Array) -> Array:
        """Flax's weight in the layout of the op."""
        return weight

    def accept(self, *inputs: Any) -> tuple[Any, ...]:
        # Training does not run the op, and must not succeed where the integer form would fail.
        (x,) = super().accept(*inputs)
        codes = narrow_codes("inputs", x.codes if isinstance(x, FakeQTensor) else x, 8)
        require_uniform("inputs", codes, range(codes.ndim))
        return (x,)


class Rounding(Operation):
    def accept(self, *inputs: Any) -> tuple[Any, ...]:
        if isinstance(inputs[0], QTensor | FakeQTensor):
            raise TypeError("inputs is quantized already: put a Dequantize layer before this one")
        return (as_float(checks.real_array("inputs", inputs[0])),)

    def on_codes(self, *operands: Any, **stage: Any) -> QTensor:
        return quantize(operands[0], stage["out_qparams"], numerics=stage["numerics"])


class Elementwise(Operation):
    def on_codes(self, *operands: Any, **stage: Any) -> QTensor | Array:
        return ops.elementwise(operands[0], stage.pop("activation"), **stage)


class Sum(Operation):
    def accept(self, *inputs: Any) -> tuple[Any, ...]:
        a, b = super().accept(*inputs)
        common_shape(a, b)
        return a, b

    def on_codes(self, *operands: Any, **stage: Any) -> QTensor | Array:
        return ops.add(*operands, **stage)

    def on_reals(self, *operands: Any) -> Array:
        rank = max(x.ndim for x in operands)
        return jnp.add(*(lax.broadcast_to_rank(x, rank) for x in operands))


class Product(Weighted):
    def weight_shape(self, in_features: int, out_features: int) -> tuple[int, ...]:
        return summable((in_features, out_features), in_features)

    def on_codes(self, *operands: Any, **stage: Any) -> QTensor | Array:
        return ops.linear(*operands, **stage)

    def on_reals(self, *operands: Any) -> Array:
        x, w, bias = operands
        checks.shape("inputs", x, (..., w.shape[0]), f"(..., {w.shape[0]})")
        return plus(jnp.tensordot(x, w, 1), bias)


@dataclasses.dataclass(frozen=True)
class Lookup(Weighted):
    entries: int

    weight_name = "embedding"
    channel_axis = 0

    def accept(self, *inputs: Any) -> tuple[Any, ...]:
        ids = checks.numbers("inputs", inputs[0])
        checks.integers("inputs", ids)
        if not checks.is_traced(ids):
            valid = (ids >= 0) & (ids < self.entries)
            checks.require_all("inputs", ids, valid, f"from 0 to {self.entries - 1}")
        return (ids,)

    def on_codes(self, *operands: Any, **stage: Any) -> QTensor | Array:
        ids, table, _ = operands
        rows = ops.embedding(table, ids, **stage)
        return self._found(ids, dequantize(rows)) if stage["out_qparams"] is None else rows

    def on_reals(self, *operands: Any) -> Array:
        ids, table, _ = operands
        return self._found(ids, jnp.take(table, ids, axis=0, mode="clip"))

    def _found(self, ids: Array, rows: Array) -> Array:
        """A traced index cannot be refused, so one past the table gives NaN."""
        ids = jnp.asarray(ids).astype(int)[..., None]
        return jnp.where((ids >= 0) & (ids < self.entries), rows, jnp.nan)


class Attention(Weighted):
    """An embedding's table as the output layer."""

    weight_name = "embedding"
    channel_axis = 0

    def on_codes(self, *operands: Any, **stage: Any) -> QTensor | Array:
        return ops.linear(operands[0], operands[1].T, **stage)

    def on_reals(self, *operands: Any) -> Array:
        return Product().on_reals(operands[0], operands[1].T, None)


def summable(shape: tuple[int, ...], depth: int) -> tuple[int, ...]:
    """A kernel's shape, refused now if the integer op would refuse it after training."""
    if depth > SAFE_DEPTH:
        raise ValueError(
            f"a kernel of shape {shape} sums {depth} products, and more than {SAFE_DEPTH} could "
            "overflow int32. Split the layer and add the parts"
        )
    return shape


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
