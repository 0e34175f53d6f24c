"""The argument of every operator's function: a node, with the values of its inputs."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from types import MappingProxyType
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, export

from jqnn.core.qtensor import QTensor
from jqnn.graph.ops.arrays import usable
from jqnn.interop.faults import Faults
from jqnn.interop.integer import IntegerOps
from jqnn.interop.tflite_in.model import Tensor, TFLiteNode
from jqnn.numerics.tables import rounded

LITERT = IntegerOps("litert")

CLAMPS = MappingProxyType(
    {
        "NONE": None,
        "RELU": (0.0, math.inf),
        "RELU6": (0.0, 6.0),
        "RELU_N1_TO_1": (-1.0, 1.0),
    }
)

_SMALL = 2**24  # values: a tensor up to this size cannot exhaust the memory


@dataclasses.dataclass(frozen=True)
class Step:
    """`step[i]` is input i: codes or plain values.

    A constant is a NumPy array. So is a shape with open sizes, whose dtype is `object`.
    """

    node: TFLiteNode
    given: Sequence[Any]
    inexact: list[TFLiteNode]  # a function adds its node here if codes can differ, as its note says
    faults: Faults
    updates: dict[Tensor, Any] = dataclasses.field(default_factory=dict)  # variables' new values

    @functools.cached_property
    def values(self) -> Sequence[Any]:
        if self.is_constant:
            return self.given
        return [
            traced(value, self.tensor(index).dtype) if has_open_sizes(value) else value
            for index, value in enumerate(self.given)
        ]

    def __getitem__(self, index: int) -> Any:
        if (value := self.optional(index)) is None:
            raise ValueError(f"it lacks its input {index}")
        return value

    def optional(self, index: int) -> Any:
        return self.values[index] if index < len(self.values) else None

    def tensor(self, index: int) -> Tensor:
        if (tensor := self.node.inputs[index]) is None:
            raise ValueError(f"it lacks its input {index}")
        return tensor

    def option(self, name: str, default: Any = 0) -> Any:
        return self.node.options.get(name, default)

    def q(self, index: int) -> QTensor:
        return QTensor(self[index], self.tensor(index).qparams)

    def centred(self, index: int) -> Any:
        """q - z in int32."""
        return self[index].astype(np.int32) - np.int32(self.tensor(index).zero_point)

    def numbers(self, index: int) -> list[Any]:
        """A shape, or axes, which have to be known before the model runs."""
        tensor, value = self.tensor(index), self.given[index]
        if not on_host(value):
            raise ValueError(f"its input {tensor.name!r} must not depend on the data")
        return value.ravel().tolist()

    def number(self, index: int) -> Any:
        (number,) = self.numbers(index)
        return number

    @property
    def out(self) -> Tensor:
        return self.node.outputs[0]

    @property
    def dtype(self) -> np.dtype:
        """Of the result. int64 is int32 unless JAX is in 64-bit mode."""
        return usable(self.out.dtype.name)

    @property
    def has_codes(self) -> bool:
        return self.out.type in ("int8", "uint8") or self.has_wide_codes

    @property
    def has_wide_codes(self) -> bool:
        return self.out.type == "int16" and self.out.is_quantized

    @property
    def is_constant(self) -> bool:
        is_known = all(value is None or on_host(value) for value in self.given)
        return is_known and not self.node.variables

    @property
    def xp(self) -> Any:
        """NumPy for constants, which spares arithmetic on shapes a compilation for each step."""
        return np if self.is_constant else jnp

    @property
    def clamp(self) -> tuple[float, float] | None:
        """The fused activation."""
        return CLAMPS[self.option("fused_activation_function", "NONE")]

    def clamped(self, y: Any) -> Any:
        """A result after the fused activation, for kernels that do not apply it themselves."""
        if self.clamp is None:
            return y
        bounds = np.array(self.clamp, np.float32)
        if self.has_codes:
            bounds = rounded(bounds / self.out.scale) + self.out.zero_point
        low, high = bounds.tolist()
        if self.dtype.kind != "f":
            info = np.iinfo(self.dtype)
            low, high = int(max(low, info.min)), int(min(high, info.max))
        return jnp.clip(y, low, high)

    def codes(self, steps: Array) -> Array:
        """The result's codes, from int32 steps away from its zero point."""
        info, z = np.iinfo(self.dtype), self.out.zero_point
        low, high = max(info.min - z, -(2**31)), min(info.max - z, 2**31 - 1)
        return self.clamped((jnp.clip(steps, low, high) + z).astype(self.dtype))

    def look_up(self, table: np.ndarray, index: int = 0) -> Array:
        """Each code of an input replaced with its entry, where the lowest code's comes first."""
        places = self[index].astype(np.int32) - np.int32(np.iinfo(self[index].dtype).min)
        info = np.iinfo(self.dtype)
        entries = jnp.asarray(np.clip(table, info.min, info.max).astype(self.dtype))
        return jnp.take(entries, places, mode="clip")

    def require_plausible(self, shape: Sequence[Any], expected: Tensor) -> None:
        """A file's shapes may be stale, but a huge tensor that it does not announce is damage."""
        fixed = (size for size in shape if not export.is_symbolic_dim(size))
        if math.prod(fixed) > max(_SMALL, math.prod(expected.shape)):
            raise ValueError(
                f"the file seems corrupted: a tensor of shape {expected.shape} "
                f"would need the shape {tuple(shape)}"
            )


def on_host(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic)


def has_open_sizes(value: Any) -> bool:
    return on_host(value) and value.dtype == object


def traced(value: Any, dtype: np.dtype) -> Array:
    if not has_open_sizes(value):
        return jnp.asarray(value)
    return jnp.stack([jnp.asarray(size, usable(dtype.name)) for size in value.flat]).reshape(
        value.shape
    )


def every_code(tensor: Tensor) -> np.ndarray:
    info = np.iinfo(tensor.dtype)
    return np.arange(info.min, info.max + 1, dtype=np.int32)
