"""The base class of the ONNX and TFLite writers, which every rule receives."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import export

from jqnn._util import first_line
from jqnn.graph.ops.arrays import ARRAY_OPS
from jqnn.graph.ops.op import Kind
from jqnn.interop.writing.tensors import Tensor, Unsupported, constant

Rule = Callable[..., Any]


class MissingRule(str):
    """The name of an op without a rule."""


class Writer(abc.ABC):
    """Calling it writes one of the graph's array ops, so that rules can build on each other.

    An array rule takes the writer, a nameless `Tensor` with the result's shape and type, and the
    op's inputs and options.
    """

    def __init__(self, rules: Mapping[str, Rule], traced: Callable[..., Tensor]) -> None:
        self.rules = rules
        self.traced = traced  # writes a JAX function of tensors, step by step
        self.place = ""  # what new nodes are named after
        # Why the integer op at hand will run in float, under "", or why a named part of it will.
        self.float_reasons: dict[str, str] = {}

    @abc.abstractmethod
    def require_type(self, dtype: Any) -> None:
        """Raise `Unsupported` for a type that the format cannot compute on."""

    @abc.abstractmethod
    def empty(self, like: Tensor) -> Tensor:
        """A tensor without elements."""

    def arranged(self, x: Tensor) -> Tensor:
        """`x` with its axes in their natural order."""
        return x

    @abc.abstractmethod
    def take(self, like: Tensor, x: Tensor, places: Tensor, axis: int) -> Tensor:
        """`numpy.take`, for int32 places that lie within the axis."""

    def __call__(self, op: str, *inputs: Any, **options: Any) -> Any:
        tensors = self._tensors(inputs)
        types = [x and jax.ShapeDtypeStruct(x.shape, x.dtype) for x in tensors]
        like = _result(op, types, options)
        for leaf in jax.tree.leaves((types, like)):
            self.require_type(leaf.dtype)
        params = tensors[0].params if ARRAY_OPS[op].kind is Kind.DATA_MOVEMENT else None
        like = jax.tree.map(lambda x: Tensor.of("", x).replace(params=params), like)
        if all(y.is_empty for y in jax.tree.leaves(like)):
            return jax.tree.map(self.empty, like)
        if op not in self.rules:
            raise Unsupported(MissingRule(op))
        return self.rules[op](self, like, *tensors, **options)

    def _tensors(self, inputs: Sequence[Any]) -> list[Any]:
        """A number or a size among the inputs takes the type of the last tensor."""
        dtype = next((x.dtype for x in reversed(inputs) if isinstance(x, Tensor)), None)
        return [x if x is None or isinstance(x, Tensor) else self._number(x, dtype) for x in inputs]

    def _number(self, number: Any, dtype: Any) -> Tensor:
        if export.is_symbolic_dim(number):
            return self("size", size=number, dtype=dtype.name)
        return constant(np.array(number, dtype))


def _result(op: str, types: Sequence[Any], options: Mapping[str, Any]) -> Any:
    if op == "reshape":  # JAX cannot always tell that a product of sizes is not negative
        return jax.ShapeDtypeStruct(tuple(options["shape"]), types[0].dtype)
    try:
        return jax.eval_shape(functools.partial(ARRAY_OPS[op].run, **options), *types)
    except jax.errors.InconclusiveDimensionOperation as error:
        raise Unsupported(f"its sizes need constraints: {first_line(error)}") from None


def float_result(op: str, *inputs: Tensor | None, **options: Any) -> Tensor:
    """A nameless result of the array op, as if its inputs were float32."""
    types = [x and jax.ShapeDtypeStruct(x.shape, np.float32) for x in inputs]
    return Tensor.of("", jax.eval_shape(functools.partial(ARRAY_OPS[op].run, **options), *types))
