"""Running an ONNX graph with the table of operators.

A rule takes a node's inputs by position, and its attributes by name. It may also ask for the
`opset`, and for the number of `outputs`.
"""

import collections
import contextlib
import functools
import inspect
import typing
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import jax
import numpy as np

from jqnn import _limits as limits
from jqnn.core import checks
from jqnn.core.qtensor import QTensor
from jqnn.interop.onnx_in import (
    attention,
    conversions,
    elementwise,
    indexing,
    layers,
    quantized,
    reductions,
    resizing,
    shapes,
)
from jqnn.interop.onnx_in.reading import Graph, Node
from jqnn.interop.onnx_in.values import Value, is_known, is_symbolic, known
from jqnn.interop.operators import Refusal, at_node

_TABLES = (
    *(conversions, quantized, layers, elementwise, reductions),
    *(shapes, indexing, resizing, attention),
)
OPERATORS = MappingProxyType({op: row for table in _TABLES for op, row in table.OPERATORS.items()})
OLDEST_OPSET = 7  # broadcasting had other rules before


def refusals(graph: Graph) -> Iterator[Refusal]:
    for node in graph.nodes:
        if node.op not in OPERATORS:
            yield Refusal(node.op, node.name)
        elif why := _why_not(node):
            yield Refusal(node.op, node.name, why)
        for subgraph in node.subgraphs:
            yield from refusals(subgraph)


def run(graph: Graph, given: Mapping[str, Value]) -> list[Value]:
    tensors = collections.ChainMap(dict(graph.constants), dict(given))

    def value(name: str) -> Value:
        if name not in tensors:
            raise ValueError(f"nothing defines the tensor {name!r} before it is used")
        return tensors[name]

    for node in graph.nodes:
        with at_node(node.name, node.op):
            inputs = [value(name) if name else None for name in node.inputs[: _used(node.inputs)]]
            results = _results(node, inputs, tensors)
            if len(results) < _used(node.outputs):
                raise ValueError(f"it has {len(node.outputs)} outputs, but gives {len(results)}")
            for y in results:
                limits.require_shape(y.shape)
                if isinstance(y, np.ndarray):  # it may be a view, which a later node would fill
                    limits.require_memory("its result", y.nbytes)
            tensors.update(zip(node.outputs, results, strict=False))
    return list(map(value, graph.outputs))


def _results(node: Node, inputs: list[Value], tensors: Mapping[str, Value]) -> list[Value]:
    rule = OPERATORS[node.op].run
    facts: dict[str, Any] = {"opset": node.opset, "outputs": len(node.outputs)}
    attributes = {key: fact for key, fact in facts.items() if key in _keywords(rule)}
    for key, value in node.attributes.items():
        attributes[key] = (
            functools.partial(run, value, tensors) if isinstance(value, Graph) else value
        )
    # What only depends on constants is computed now, since it may go on to decide a shape.
    is_constant = is_known(*inputs) and not any(map(is_symbolic, inputs)) and not node.subgraphs
    timing = jax.ensure_compile_time_eval() if is_constant else contextlib.nullcontext()
    with timing, np.errstate(all="ignore"):
        results = rule(*inputs, **attributes)
    return [
        y if isinstance(y, QTensor) or checks.is_traced(y) else known(y)
        for y in (results if isinstance(results, list | tuple) else [results])
    ]


def _used(names: tuple[str, ...]) -> int:
    """How many there are, up to the last that is not absent."""
    return max((index + 1 for index, name in enumerate(names) if name), default=0)


def _why_not(node: Node) -> str:
    row, counts = OPERATORS[node.op], {"inputs": _used(node.inputs), "outputs": _used(node.outputs)}
    if "." not in node.op and node.opset < OLDEST_OPSET:
        return f"opset {node.opset}"
    unknown = [key for key in node.attributes if key not in _keywords(row.run)]
    return (
        f"the attribute {unknown[0]!r}" if unknown else row.why_not({**node.attributes, **counts})
    )


@functools.cache
def _keywords(rule: Callable[..., Any]) -> frozenset[str]:
    """The attributes that a rule knows. Any other could change the result, so it is refused."""
    names: list[str] = []
    for parameter in inspect.signature(rule).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY:
            names.append(parameter.name)
        elif parameter.kind is parameter.VAR_KEYWORD:
            names += typing.get_args(parameter.annotation)[0].__annotations__
    return frozenset(names)
