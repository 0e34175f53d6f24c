"""Running an ONNX graph with the table of operators.

A rule takes a node's inputs by position, and its attributes by name. It may also ask for the
`opset`, the number of `outputs`, the `types` that the file gives its inputs, and the `faults`.
An attribute that its row allows or ignores need not be among its parameters.
"""

import contextlib
import dataclasses
import functools
import inspect
import typing
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jqnn import _limits as limits
from jqnn.core import checks
from jqnn.core.qtensor import QTensor
from jqnn.interop.faults import Faults, holds_int64_in_32_bits, require_small_factor
from jqnn.interop.onnx_in.operators import (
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
from jqnn.interop.onnx_in.reading import OnnxGraph, OnnxNode
from jqnn.interop.onnx_in.tensors import Tensors
from jqnn.interop.onnx_in.values import Value, is_known, is_symbolic, known, traced
from jqnn.interop.operators import Refusal, at_node

_TABLES = (
    *(conversions, quantized, layers, elementwise, reductions),
    *(shapes, indexing, resizing, attention),
)
OPERATORS = MappingProxyType({op: row for table in _TABLES for op, row in table.OPERATORS.items()})
OLDEST_OPSET = 7  # broadcasting had other rules before
_FACTS = ("opset", "outputs", "types", "faults")
# Operators whose integers can grow, with how many of their inputs are data if not all are.
_GROWING = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Pow", "MatMul", "Gemm", "Einsum")),
    **dict.fromkeys(("ReduceSum", "ReduceProd", "ReduceSumSquare", "ReduceL1", "CumSum"), 1),
}


def refusals(graph: OnnxGraph) -> Iterator[Refusal]:
    for node in graph.nodes:
        if node.op not in OPERATORS:
            yield Refusal(node.op, node.name)
        elif why := _why_not(node):
            yield Refusal(node.op, node.name, why)
        for subgraph in node.subgraphs:
            yield from refusals(subgraph)


def run(graph: OnnxGraph, given: Mapping[str, Value], types: Mapping[str, Any]) -> list[Value]:
    tensors, faults = Tensors({**given, **graph.constants}, types), Faults()
    for node in (_as_quotient(node, graph) for node in graph.nodes):
        with at_node(node.name, node.op):
            inputs = tensors.operands(node, node.inputs[: _used(node.inputs)])
            results = _results(node, inputs, tensors, faults)
            if len(results) < _used(node.outputs):
                raise ValueError(f"it has {len(node.outputs)} outputs, but gives {len(results)}")
            for y in results:
                limits.require_shape(y.shape)
                if isinstance(y, np.ndarray):  # it may be a view, which a later node would fill
                    limits.require_memory("its result", y.nbytes)
            if tensors.type_of(node, 0, results[0]) == np.int64 and holds_int64_in_32_bits():
                _note_overflow(node, inputs, results[0], tensors, faults)
            tensors.keep(node, inputs, results)
    outputs = [tensors[name] for name in graph.outputs]
    return [faults.applied(traced(y)) for y in outputs] if faults else outputs


def _as_quotient(node: OnnxNode, graph: OnnxGraph) -> OnnxNode:
    """The runtime rewrites `(1 / a) * b` as `b / a`, which rounds otherwise."""
    is_product = node.op == "Mul" and len(node.inputs) == 2
    for name, other in (node.inputs, node.inputs[::-1]) if is_product else ():
        inverse = graph.producers.get(name)
        if inverse is not None and inverse.op == "Div" and graph.readings[name] == 1:
            one = graph.constant(inverse.inputs[0])
            if one is not None and checks.is_float(one) and one.shape == () and one == 1:
                return dataclasses.replace(node, op="Div", inputs=(other, inverse.inputs[1]))
    return node


def _note_overflow(
    node: OnnxNode, inputs: list[Value], y: Value, tensors: Tensors, faults: Faults
) -> None:
    if y.dtype != np.int32:  # NumPy computed it, in 64 bits
        return
    if node.op in ("Cast", "CastLike"):
        if tensors.types[node.inputs[0]] == np.uint32 or checks.is_float(inputs[0]):
            reals = traced(inputs[0]).astype(np.float32)
            faults.note_overflow(jnp.where(jnp.isfinite(reals), reals, 0))
    elif node.op in _GROWING:
        for factor in (x for x in inputs if node.op == "Mul" and is_known(x)):
            require_small_factor(0 if is_symbolic(factor) else factor)
        data = inputs[: _GROWING[node.op]]
        floats = [(traced(x) if is_symbolic(x) else x).astype(np.float32) for x in data]
        faults.note_overflow(_results(node, floats + inputs[len(data) :], tensors, faults)[0])


def _results(node: OnnxNode, inputs: list[Value], tensors: Tensors, faults: Faults) -> list[Value]:
    rule, types = OPERATORS[node.op].run, [tensors.types.get(name) for name in node.inputs]
    facts = zip(_FACTS, (node.opset, len(node.outputs), types, faults), strict=True)
    attributes: dict[str, Any] = {key: fact for key, fact in facts if key in _keywords(rule)}
    for key, value in node.attributes.items():
        if key in _keywords(rule):
            attributes[key] = _branch(value, tensors) if isinstance(value, OnnxGraph) else value
    # What only depends on constants is computed now, since it may go on to decide a shape.
    is_constant = is_known(*inputs) and not any(map(is_symbolic, inputs)) and not node.subgraphs
    timing = jax.ensure_compile_time_eval() if is_constant else contextlib.nullcontext()
    with timing, np.errstate(all="ignore"):
        results = rule(*inputs, **attributes)
    return [
        y if isinstance(y, QTensor) or checks.is_traced(y) else known(y)
        for y in (results if isinstance(results, list | tuple) else [results])
    ]


def _branch(graph: OnnxGraph, outer: Tensors) -> Callable[[], list[Value]]:
    given = {name: outer[name] for name in sorted(graph.reads)}
    return functools.partial(run, graph, given, outer.types)


def _used(names: tuple[str, ...]) -> int:
    """How many there are, up to the last that is not absent."""
    return max((index + 1 for index, name in enumerate(names) if name), default=0)


def _why_not(node: OnnxNode) -> str:
    row, counts = OPERATORS[node.op], {"inputs": _used(node.inputs), "outputs": _used(node.outputs)}
    if "." not in node.op and node.opset < OLDEST_OPSET:
        return f"opset {node.opset}"
    # QLinearSoftmax has an attribute of the name `opset`.
    taken = _keywords(row.run).union(row.allowed, row.ignored).difference(counts, _FACTS[1:])
    unknown = [key for key in node.attributes if key not in taken]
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
