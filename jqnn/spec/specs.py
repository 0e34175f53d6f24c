"""The complete settings of one operand, and of one layer."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jqnn.core.choose import in_blocks, qparams_for_range
from jqnn.core.formats import Format, with_scales
from jqnn.core.qparams import QParams, with_scale
from jqnn.numerics.base import static
from jqnn.ops.products.float_io import InputFormat
from jqnn.spec.methods import READS, attribute

_BLOCK = 128
# Ordered from the likeliest to clip important values to the least likely.
_OBSERVERS = ("custom", "mse", "percentile", "moving_average", "minmax", "robust")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Spec:
    """How an operand is rounded. docs/guides/recipes.md explains each field.

    `bits` and `clip` are pytree leaves, so that other values of them compile nothing.
    """

    dtype: str = static("int8")
    bits: Any = 8
    symmetric: bool = static(True)
    clip: Any = 1.0
    observer: Any = static("minmax")  # a name or an object, as `rounding` is
    learn: bool = static(True)
    granularity: str = static("channel")
    block_size: Any = static(None)  # None for the format's usual one, and 0 for no blocks
    rounding: Any = static("nearest")
    mode: str = static("static")
    percentile: float = static(99.99)
    momentum: float = static(0.9)
    scale_dtype: str = static("float32")

    @property
    def format(self) -> Format:
        return with_scales(self.dtype, self.scale_dtype)

    @property
    def block(self) -> int | None:
        """How many neighbours in a weight's row share parameters, unless the whole row does."""
        if self.block_size == 0 or not (self.granularity == "block" or self.format.block):
            return None
        size = self.block_size[1] if isinstance(self.block_size, tuple) else self.block_size
        return size or self.format.block or _BLOCK

    @property
    def block_rows(self) -> int:
        """How many neighbouring rows share the parameters of a block."""
        return self.block_size[0] if self.block and isinstance(self.block_size, tuple) else 1

    @property
    def mirrors(self) -> bool:
        """Whether a search may negate a block's scale, where the mirrored levels fit better."""
        return self.format.is_mirrored and self.format.scales is None and self.block_rows == 1

    @property
    def reads(self) -> str:
        """What its rounding rule needs: the "weights", the layer's "inputs", or its "outputs"."""
        if isinstance(self.rounding, str):
            return READS[0] if self.rounding == "nearest" else READS[-1]
        return attribute(self.rounding.method, "reads", READS[1])

    @property
    def reads_data(self) -> bool:
        return self.reads != READS[0]

    @property
    def axis(self) -> int | None:
        """The axis of a weight `(out, depth)` along which its parameters vary."""
        return 1 if self.block else None if self.granularity == "tensor" else 0

    @property
    def fineness(self) -> tuple[Any, ...]:
        """A key that sorts activations' specs by how little they are likely to lose."""
        observer = self.observer if isinstance(self.observer, str) else "custom"
        ranging = self.clip, _OBSERVERS.index(observer), self.percentile, self.momentum
        return self.bits, not self.symmetric, self.dtype, *ranging, self.learn

    def covering(self, low: Any, high: Any, peak: Any = None) -> QParams:
        """Make parameters for the whole operand's range, or for ranges along a weight's `axis`.

        If the spec `mirrors`, a range with `low > high` gets a negative scale.
        """
        layout: dict[str, Any] = {"axis": self.axis, "block_size": self.block}
        own = {"symmetric": self.symmetric, "bits": self.bits, "scale_dtype": self.scale_dtype}
        low, high = self.shared(low, jnp.min), self.shared(high, jnp.max)
        if not self.mirrors:
            return qparams_for_range(low, high, self.dtype, peak=peak, **own, **layout)
        is_reversed = low > high
        low, high = (jnp.where(is_reversed, -end, end) for end in (low, high))
        found = qparams_for_range(low, high, self.dtype, peak=peak, **own, **layout)
        return with_scale(found, jnp.where(is_reversed, -found.scale, found.scale))

    def shared(self, x: Array, reduce: Callable[..., Array]) -> Array:
        """Reduce a value for each row's blocks over the rows that a 2-D block spans."""
        if (height := self.block_rows) == 1:
            return x
        return reduce(in_blocks(x, 0, height), 1).repeat(height, 0)[: len(x)]

    def for_ranges(self) -> "Spec":
        """Drop the rounding rule, so that specs which differ only in it compile once."""
        return self.replace(rounding="nearest")

    def input_format(self, numerics: str) -> InputFormat | None:
        """How a layer that takes floats rounds them, or None if it does not."""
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
    transform: Any = "none"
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
    def changes_input(self) -> bool:
        return self.rescale != "none" or self.transform != "none"

    @property
    def fits_weights_to_data(self) -> bool:
        return self.weights.reads_data or self.changes_input or self.correct_bias

    @property
    def structure(self) -> tuple[Any, ...]:
        """The settings that decide the layer's op and the types of its parameters."""
        w, x = self.weights, self.activations
        operands = w.dtype, w.symmetric, w.axis, w.block, x.mode, x.dtype, x.symmetric, x.bits
        changes = self.rescale != "none", self.transform, w.scale_dtype, w.block_rows
        return self.skip, self.products, self.correct_bias, *changes, *operands
