"""A graph's tensors by name, with the types that the file gives them.

JAX may hold a tensor in another type: int64 in int32, and 4 or 2 bits in a byte. Like ONNX
Runtime, this also computes float16 in float32, and does not round between such nodes.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jqnn.core import checks
from jqnn.core.qtensor import QTensor
from jqnn.interop.onnx_in.operators import conversions, indexing, quantized, shapes
from jqnn.interop.onnx_in.reading import OnnxNode, numpy_type
from jqnn.interop.onnx_in.values import Value, is_symbolic, usable

_CASTS = ("Cast", "CastLike")
_MOVES = {*shapes.OPERATORS, *indexing.OPERATORS, *_CASTS, "Identity", "Dropout", "Where"}
_ON_CODES = {*conversions.OPERATORS, *quantized.OPERATORS} - {"com.microsoft.MatMulNBits"}
_LAYERS = ("Conv", "ConvTranspose", "MatMul", "Gemm")
# The input whose type the results have, where it is not the first.
_TYPED_BY = {
    **dict.fromkeys(("Where", "CastLike", "RMSNormalization", "SimplifiedLayerNormalization"), 1),
    **dict.fromkeys(("OneHot", "com.microsoft.EmbedLayerNormalization"), 2),
    **dict.fromkeys(("QuantizeLinear", "com.microsoft.QuantizeLinear"), 2),
}
# The results that are positions or sizes, and those that are statistics in float32.
_INT64 = {("ArgMax", 0), ("ArgMin", 0), ("TopK", 1), ("Shape", 0), ("Size", 0)}
_STATISTICS = {
    (f"{prefix}{kind}LayerNormalization", place)
    for prefix in ("", "com.microsoft.Skip")
    for kind in ("", "Simplified")
    for place in (1, 2)
}


def _is_half(dtype: np.dtype) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating)) and dtype.itemsize == 2


def _held_type(x: Value) -> np.dtype:
    """A `QTensor` is a weight that has been dequantized to float32."""
    return np.dtype(np.float32) if isinstance(x, QTensor) else x.dtype


class Tensors:
    def __init__(self, values: Mapping[str, Value], types: Mapping[str, Any]) -> None:
        self._values = dict(values)
        self.types = {name: types.get(name, _held_type(x)) for name, x in values.items()}
        self._cast: set[str] = set()  # float32 that was cast to float16, and is not rounded yet

    def __getitem__(self, name: str) -> Value:
        """The tensor, with half floats rounded to their type."""
        if name not in self._values:
            raise ValueError(f"nothing defines the tensor {name!r} before it is used")
        x = self._values[name]
        return x.astype(self.types[name]) if self._is_wide(name) else x

    def operands(self, node: OnnxNode, names: Sequence[str]) -> list[Value]:
        """The inputs, in the types that the node computes in."""
        wide = {name for name in names if name in self._values and self._is_wide(name)}
        wide -= self._cast if node.op in _MOVES else set()
        widens = bool(wide) if node.op in _MOVES else True

        def operand(place: int, name: str) -> Value:
            if node.op in _ON_CODES or not widens:
                return self[name]
            x = self._values[name] if name in wide else self[name]
            is_weight = node.op in _LAYERS and place == 1 and isinstance(x, np.ndarray)
            return x.astype(np.float32) if _is_half(_held_type(x)) and not is_weight else x

        return [operand(*pair) if pair[1] else None for pair in enumerate(names)]

    def keep(self, node: OnnxNode, operands: list[Value], results: list[Value]) -> None:
        for place, (name, y) in enumerate(zip(node.outputs, results, strict=False)):
            dtype = self.type_of(node, place, y)
            if dtype == np.float16 and checks.is_traced(y):
                if node.op in _CASTS and self.types[node.inputs[0]] == np.float32:
                    y = operands[0] if checks.is_traced(operands[0]) else y
                    self._cast.add(name)
            elif _is_half(dtype) and _held_type(y) == np.float32:
                y = y.astype(dtype)
            self._values[name], self.types[name] = y, dtype

    def type_of(self, node: OnnxNode, place: int, y: Value) -> np.dtype:
        """The file's type for that result of the node."""
        if (node.op, place) in _INT64:
            return np.dtype(np.int64)
        if code := node.attributes.get("to") or node.attributes.get("output_dtype"):
            return numpy_type(code)
        like = self.types.get((*node.inputs, "", "", "")[_TYPED_BY.get(node.op, 0)])
        if like is None or (node.op, place) in _STATISTICS or node.op == "ConstantOfShape":
            return _held_type(y)
        holders = (usable(like), np.float32) if _is_half(like) else (usable(like),)
        return like if is_symbolic(y) or _held_type(y) in holders else _held_type(y)

    def _is_wide(self, name: str) -> bool:
        return _is_half(self.types[name]) and self._values[name].dtype == np.float32
