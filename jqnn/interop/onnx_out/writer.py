"""The ONNX writer, through which rules emit nodes, casts and transposes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jqnn.graph.signature import Signature
from jqnn.interop.onnx_out.protos import Nodes, element_type
from jqnn.interop.onnx_out.sizes import Sizes
from jqnn.interop.onnx_out.tensors import INT8_OFFSET, carried, carrier
from jqnn.interop.writing.tensors import Tensor, Unsupported
from jqnn.interop.writing.writer import Rule, Writer

Operand = Tensor | str | np.ndarray | np.generic | None

# In QDQ form these stand between a DequantizeLinear and a QuantizeLinear, which runtimes drop.
_BETWEEN_PAIRS = ("MaxPool", "Reshape", "Transpose")
# ONNX Runtime's optimizer moves other nodes across these.
_TRANSPARENT = (*_BETWEEN_PAIRS, "Slice", "Squeeze", "Unsqueeze", "Cast")
_SAFE_WEIGHT = np.iinfo(np.int16).max // (2 * 255)


class OnnxWriter(Writer):
    def __init__(
        self,
        rules: Mapping[str, Rule],
        nodes: Nodes,
        signature: Signature,
        inputs: Sequence[str],
        weight_dtype: str,
        exact: bool,
        traced: Callable[..., Tensor],
    ) -> None:
        super().__init__(rules, traced)
        self.nodes, self._weight_dtype, self.exact = nodes, weight_dtype, exact
        self.sizes = Sizes(signature, inputs, self.emit)

    def require_type(self, dtype: Any) -> None:
        if jax.dtypes.issubdtype(dtype, jax.dtypes.extended):
            raise Unsupported(f"ONNX has no type {dtype}")
        if np.dtype(dtype).kind == "c":
            raise Unsupported("ONNX does not compute on complex numbers")

    def take(self, like: Tensor, x: Tensor, places: Tensor, axis: int) -> Tensor:
        if places.ndim == 1:  # it keeps every axis in its place
            return like.held_in(self.emit("Gather", x, places, axis=x.places[axis]), x.order)
        return like.held_in(self.emit("Gather", self.arranged(x), self.arranged(places), axis=axis))

    def emit(self, op: str, *inputs: Operand, **attributes: Any) -> str:
        """One ONNX node. A `Tensor` goes in as it is held, and a NumPy array as it is."""
        x = inputs[0]
        if op in _BETWEEN_PAIRS and isinstance(x, Tensor) and x.params and x.dtype.itemsize == 1:
            grid = (x.params.scale, x.params.zero_point)
            moved = self.emit(
                op, self.emit("DequantizeLinear", x, *grid), *inputs[1:], **attributes
            )
            return self.emit("QuantizeLinear", moved, *grid)
        return self.emit_many(op, 1, *inputs, **attributes)[0]

    def emit_many(self, op: str, count: int, *inputs: Operand, **attributes: Any) -> list[str]:
        names = list(map(self.name, inputs))
        while not names[-1]:
            names.pop()
        return self.nodes.add(op, names, count, f"{self.place}/{op}", attributes)

    def name(self, x: Operand) -> str:
        if isinstance(x, Tensor):
            x = x.source if isinstance(x.source, str) else carried(x.source)
        if x is None or isinstance(x, str):
            return x or ""
        return self.nodes.constant(np.asarray(x), f"{self.place}/constant")

    def arranged(self, x: Tensor, order: Sequence[int] | None = None) -> Tensor:
        """`x` held in that order of its axes; by default, in the natural one."""
        order = tuple(range(x.ndim) if order is None else order)
        moves = [x.places[axis] for axis in order]
        if order == x.order:
            return x
        if isinstance(x.source, np.ndarray):
            return x.replace(source=x.source.transpose(moves), order=order)
        return x.held_in(self.emit("Transpose", x, perm=moves), order)

    def aligned(self, *tensors: Tensor) -> tuple[list[Tensor], tuple[int, ...]]:
        """Operands that broadcast together, in the order of the one with the most axes to move."""
        lead = max(
            tensors, key=lambda x: (x.ndim, x.content is None, sum(size != 1 for size in x.shape))
        )
        return [self.arranged(x, lead.order) if x.ndim else x for x in tensors], lead.order

    def cast(self, name: Operand, dtype: Any) -> str:
        return self.emit("Cast", name, to=element_type(dtype))

    def unpacked(self, x: Tensor, dtype: Any) -> Operand:
        """The values of `x` in a plain ONNX tensor of that type."""
        if isinstance(x.source, np.ndarray) and np.can_cast(x.dtype, dtype):
            return x.source.astype(dtype)
        name, held = self.name(x), carrier(x.dtype)
        if x.dtype == np.int8:
            held = np.dtype(np.int32)
            name = self.emit("Sub", self.cast(name, held), np.int32(INT8_OFFSET))
        return name if held == dtype else self.cast(name, dtype)

    def packed(self, name: Operand, held: Any, like: Tensor) -> Tensor:
        """A plain ONNX tensor of the type `held`, rounded to the type of `like`."""
        if like.dtype == np.int8:
            whole = name if held == np.int32 else self.cast(name, np.int32)
            name, held = self.emit("Add", whole, np.int32(INT8_OFFSET)), np.int32
        elif like.is_float and held != like.dtype:
            name, held = self.cast(name, like.dtype), like.dtype
        if held != carrier(like.dtype):
            name = self.cast(name, carrier(like.dtype))
        return like.held_in(self.name(name))

    def fenced(self, x: Tensor, *producers: str) -> Tensor:
        """`x` behind a no-op if one of `producers` made it, so that no optimizer joins the two."""
        node = self.nodes.producers.get(x.source) if isinstance(x.source, str) else None
        while node is not None and node.op_type in _TRANSPARENT:
            node = self.nodes.producers.get(node.input[0])
        is_exposed = node is not None and node.op_type in producers
        return x.held_in(self.emit("Max", x)) if is_exposed else x

    def empty(self, like: Tensor) -> Tensor:
        """A tensor without elements. ONNX Runtime's optimizer mistakes ops that make one."""
        nothing = carried(np.zeros(0, like.dtype))
        return like.held_in(self.emit("Reshape", nothing, self.sizes(like.shape), allowzero=1))

    def stores_signed(self, steps: np.ndarray, is_quick: bool) -> bool:
        """Whether weights go into the file as int8, given as that type holds them.

        Without VNNI, ONNX Runtime adds pairs of uint8 x int8 products in a saturating int16.
        """
        if self._weight_dtype != "auto":
            return self._weight_dtype == "int8"
        is_safe = steps.min(initial=0) >= -_SAFE_WEIGHT and steps.max(initial=0) <= _SAFE_WEIGHT
        return bool(is_safe) or (is_quick and not self.exact)


def working_type(dtype: np.dtype) -> np.dtype:
    """A type with the values of `dtype`, for which ONNX Runtime has all its kernels."""
    if dtype == np.uint64:
        raise Unsupported("ONNX Runtime does not compute on uint64")
    if dtype.kind in "biu":
        return np.dtype(np.int32 if np.can_cast(dtype, np.int32) else np.int64)
    return carrier(dtype)


def integers(*values: int) -> np.ndarray:
    return np.array(values, np.int64)
