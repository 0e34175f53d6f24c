"""What a TFLite file holds, once it has been read."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jqnn.core.qparams import QParams

CODE_TYPES = ("int4", "int8", "uint8", "int16", "uint16", "int32")
TYPES = (*CODE_TYPES, "uint32", "int64", "bool", "float16", "float32")

# Channels of zeros can have a scale of 0. Up to this one, every multiplier rounds to 0 as well.
_LEAST_CHANNEL_SCALE = np.float32(2.0**-100)


@dataclasses.dataclass(frozen=True, eq=False)
class Tensor:
    name: str  # unique in the model
    type: str
    shape: tuple[int, ...]
    open_axes: tuple[int, ...]  # those that the file lets a runtime resize
    data: np.ndarray | None
    scales: np.ndarray  # empty if it is not quantized
    zero_points: np.ndarray
    axis: int
    unsupported: str  # what jqnn cannot do with it, if anything
    is_variable: bool = False  # an LSTM's state, which the runtime keeps between calls
    is_sparse: bool = False  # in the file. Its `data` is dense.

    @property
    def dtype(self) -> np.dtype:
        return storage(self.type)

    @property
    def is_quantized(self) -> bool:
        return self.scales.size > 0

    @property
    def scale(self) -> np.float32:
        return self._only(self.scales)

    @property
    def zero_point(self) -> int:
        return int(self._only(self.zero_points))

    @functools.cached_property
    def qparams(self) -> QParams:
        return self.qparams_along(self.axis)

    def qparams_along(self, axis: int) -> QParams:
        """Its parameters, once its channels have moved to `axis`."""
        if self.scales.size <= 1:
            return QParams(self.scale, self.zero_point, self.dtype)
        scales = np.where(self.scales < 0, np.nan, np.maximum(self.scales, _LEAST_CHANNEL_SCALE))
        return QParams(scales, self.zero_points, self.dtype, axis=axis)

    def can_take(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == len(self.shape) and all(
            axis in self.open_axes or size == self.shape[axis] for axis, size in enumerate(shape)
        )

    def _only(self, parameters: np.ndarray) -> Any:
        if parameters.size != 1:
            raise ValueError(f"the tensor {self.name!r} has {parameters.size} scales, and needs 1")
        return parameters[0]


def storage(type_name: str) -> np.dtype:
    return np.dtype("int8" if type_name == "int4" else type_name)


@dataclasses.dataclass(frozen=True, eq=False)
class TFLiteNode:
    operator: str
    inputs: tuple[Tensor | None, ...]  # None where an optional one is left out
    outputs: tuple[Tensor, ...]
    options: Mapping[str, Any]
    unknown: str  # a field that it has and jqnn cannot read, if any
    intermediates: tuple[Tensor, ...] = ()  # they only hold the parameters of its inner values

    @property
    def operands(self) -> list[Tensor]:
        return [tensor for tensor in self.inputs if tensor is not None]

    @property
    def variables(self) -> list[Tensor]:
        return [tensor for tensor in self.operands if tensor.is_variable]

    @property
    def name(self) -> str:
        """The converter names a tensor after every op that it fused, with ";" between them."""
        whole = self.outputs[0].name if self.outputs else self.operator
        return whole.split(";")[0] or whole


@dataclasses.dataclass(frozen=True)
class Model:
    tensors: tuple[Tensor, ...]
    nodes: tuple[TFLiteNode, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    other_subgraphs: tuple[str, ...]
    repaired: tuple[str, ...]  # vectors whose `quantized_dimension` was not 0
    signature: str | None = None  # its key
    index: int = 0  # of its subgraph
    # What the signature calls the inputs and outputs.
    input_keys: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)
    output_keys: Mapping[str, Tensor] = dataclasses.field(default_factory=dict)
    # Converters call a batch open even if a reshape fixes it. jqnn's own files mean it.
    is_own: bool = False

    def holds_one_example(self, tensor: Tensor) -> bool:
        return tensor.shape[:1] == (1,) and not (self.is_own and 0 in tensor.open_axes)

    @property
    def takes_one_example(self) -> bool:
        return any(map(self.holds_one_example, self.inputs))

    def nodes_for(self, results: Iterable[Tensor]) -> list[TFLiteNode]:
        """Those that `results` depend on, in order."""
        needed, nodes = set(results), []
        for node in reversed(self.nodes):
            if not node.outputs or needed.intersection((*node.outputs, *node.variables)):
                needed.update(node.operands)
                nodes.append(node)
        return nodes[::-1]
