"""The complete settings of one operand, and of one layer."""

import dataclasses
from typing import Any

import jax

from jqnn.core.choose import qparams_for_range
from jqnn.core.formats import MX_BLOCK, Format, format_of
from jqnn.core.qparams import QParams
from jqnn.numerics.base import static
from jqnn.ops.products.float_io import InputFormat

_BLOCK = 128
# From the one that is likeliest to clip what matters.
_OBSERVERS = ("mse", "percentile", "moving_average", "minmax", "robust")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Spec:
    """How an operand is rounded. docs/recipes.md explains each field.

    `bits` and `clip` are pytree leaves, so that other values of them compile nothing.
    """

    dtype: str = static("int8")
    bits: Any = 8
    symmetric: bool = static(True)
    clip: Any = 1.0
    observer: str = static("minmax")
    learn: bool = static(True)
    granularity: str = static("channel")
    block_size: int | None = static(None)  # None for the format's usual one, and 0 for no blocks
    rounding: str = static("nearest")
    mode: str = static("static")
    percentile: float = static(99.99)
    momentum: float = static(0.9)

    @property
    def format(self) -> Format:
        return format_of(self.dtype)

    @property
    def block(self) -> int | None:
        """How many neighbours in a weight's row share parameters, unless the whole row does."""
        if self.block_size == 0 or not (self.granularity == "block" or self.format.is_mx):
            return None
        return self.block_size or (MX_BLOCK if self.format.is_mx else _BLOCK)

    @property
    def axis(self) -> int | None:
        """The axis of a weight `(out, depth)` along which its parameters vary."""
        return 1 if self.block else None if self.granularity == "tensor" else 0

    @property
    def fineness(self) -> tuple[Any, ...]:
        """Of two specs for an activation, the one that likely loses less has the greater."""
        ranging = self.clip, _OBSERVERS.index(self.observer), self.percentile, self.momentum
        return self.bits, not self.symmetric, self.dtype, *ranging, self.learn

    def covering(self, low: Any, high: Any) -> QParams:
        """Parameters for a range of the whole operand, or for those along `axis` of a weight."""
        layout: dict[str, Any] = {"axis": self.axis, "block_size": self.block}
        return qparams_for_range(
            low, high, self.dtype, symmetric=self.symmetric, bits=self.bits, **layout
        )

    def input_format(self, numerics: str) -> InputFormat | None:
        """How a layer that takes floats rounds them, if it does."""
        bits = None if self.bits == self.format.bits else self.bits
        rounds = self.mode != "float"
        return InputFormat(self.dtype, self.symmetric, bits, numerics) if rounds else None

    def replace(self, **changes: Any) -> "Spec":
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True)
class LayerSpec:
    """How a layer is quantized. Its `activations` are its input."""

    skip: bool = False
    correct_bias: bool = True
    equalize: bool = False
    rescale: str = "none"
    products: bool = False
    weights: Spec = Spec()
    activations: Spec = Spec(symmetric=False)

    @property
    def has_static_input(self) -> bool:
        return self.activations.mode == "static"

    @property
    def is_robust(self) -> bool:
        return self.has_static_input and self.activations.observer == "robust"

    @property
    def fits_weights_to_data(self) -> bool:
        return self.weights.rounding == "gptq" or self.rescale != "none" or self.correct_bias

    @property
    def structure(self) -> tuple[Any, ...]:
        """What decides the layer's op and the types of its parameters."""
        w, x = self.weights, self.activations
        operands = w.dtype, w.symmetric, w.axis, w.block, x.mode, x.dtype, x.symmetric, x.bits
        return self.skip, self.products, self.correct_bias, self.rescale != "none", *operands
