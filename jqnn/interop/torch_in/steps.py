"""The record of one run of a module, and the context that each operator's function receives."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.interop.faults import Faults
from jqnn.interop.integer import IntegerOps
from jqnn.interop.operators import Refusal


@dataclasses.dataclass(frozen=True)
class Value:
    """A tensor between two writes to it."""

    number: int


class Span(NamedTuple):
    """A slice, as a pytree."""

    start: Any
    stop: Any
    step: Any


class Result(NamedTuple):
    value: Value
    shape: tuple[int, ...]
    dtype: str
    qparams: QParams | None
    content: Any  # the tensor, if it does not depend on the inputs' values


class MemoryFormat(NamedTuple):
    """How a step's first tensors lay in memory. PyTorch picks some kernels by that."""

    is_contiguous: bool = True
    is_channels_last: bool = False


class Recorded(NamedTuple):
    operator: str
    node: str
    arguments: tuple[Any, ...]  # all of the schema's, in its order
    results: tuple[Result, ...] = ()
    layout: MemoryFormat = MemoryFormat()


@dataclasses.dataclass
class Run:
    inputs: list[Result] = dataclasses.field(default_factory=list)
    steps: list[Recorded] = dataclasses.field(default_factory=list)
    constants: dict[Value, Any] = dataclasses.field(default_factory=dict)  # the module's tensors
    refusals: list[Refusal] = dataclasses.field(default_factory=list)
    sizes: list[int] = dataclasses.field(default_factory=list)  # that its code read or computed
    literals: set[int] = dataclasses.field(default_factory=set)  # near a size made a plain int
    outputs: Any = None


@dataclasses.dataclass(frozen=True)
class OpContext:
    """The first argument of every operator's function."""

    ops: IntegerOps
    layout: MemoryFormat
    dtype: Any  # of the first result
    out: Any  # its parameters, if it is quantized
    faults: Faults

    def uses_qnnpack(self, q: QTensor) -> bool:
        """Whether that engine's own kernels take `q`. PyTorch's general ones take the rest."""
        return self.ops.numerics == "torch-qnnpack" and q.dtype.name == "uint8"


GENERAL = IntegerOps("torch-fbgemm")


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """`jax.tree.map`, for PyTorch's containers too. They become the plain ones."""
    if isinstance(tree, Mapping):
        return {key: mapped(function, child) for key, child in tree.items()}
    if not isinstance(tree, tuple | list):
        return None if tree is None else function(tree)
    children = [mapped(function, child) for child in tree]
    if hasattr(tree, "_make"):
        return tree._make(children)
    return children if isinstance(tree, list) else tuple(children)


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, tree)
    return found
