"""Folding Hadamard rotations into the weights (QuaRot; Ashkboos et al., 2024).

Sums, a factor for each row and the mean of squares all commute with a rotation. So a residual
stream with RMS norms can stay rotated: the layers that write to it turn their outputs, and those
that read it need no step at run time. Where anything else meets the stream, one is computed.
"""

import dataclasses
import functools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from jqnn.calibration.rotations import rotation_for
from jqnn.frontend.trace import Traced
from jqnn.graph.builder import Builder, Values
from jqnn.graph.ir import Graph, Node, Type
from jqnn.graph.passes.rules import tied_tables
from jqnn.ops.products.float_io import rotated


class _Stream(NamedTuple):
    """Tensors whose last axes can all be rotated alike."""

    tensors: set[int]
    inner: set[int]  # the results of the nodes that take them rotated
    readers: set[str]  # the layers among those
    computed: int  # how many rotations it needs at run time


def foldable(traced: Traced, names: Collection[str]) -> frozenset[str]:
    """Select the layers for which folding leaves fewer rotations to compute at run time."""
    graph = _without_gains(traced.graph, values := traced.values.copy(), names)
    streams = (own for own in _streams(graph, values, names) if own.computed < len(own.readers))
    return frozenset(name for own in streams for name in own.readers)


def folded(traced: Traced, names: Collection[str]) -> Traced:
    """Return an equivalent trace in which these `foldable` layers get rotated inputs."""
    if not names:
        return traced
    graph = _without_gains(traced.graph, values := traced.values.copy(), names)
    streams = list(_streams(graph, values, names))
    if missing := set(names).difference(*(own.readers for own in streams)):
        raise ValueError(f"the model has no layer {min(missing)!r} like the one that was rotated")
    tensors = {value for own in streams for value in own.tensors}
    inner = {value for own in streams for value in own.inner}
    builder, writers, rotated_values = Builder(values), _writers(graph, values), set[int]()

    def with_rotated(value: Any, axis: int) -> Any:
        if value is None:
            return None
        held = values.constants[value].swapaxes(axis, -1)
        new = np.asarray(rotated(np.float32(held), rotation_for(held.shape[-1])), held.dtype)
        return values.constant(new.swapaxes(axis, -1), values.paths.get(value, ""))

    @functools.cache
    def other_form(value: int) -> int:
        return _computed(builder, value, is_back=value in rotated_values)

    for node in graph.nodes:
        builder.scope, wants = node.scope, not inner.isdisjoint(node.outputs)
        inputs = [
            other_form(value) if value in tensors and (value in rotated_values) != wants else value
            for value in node.inputs
        ]
        if node.layer in names:
            inputs[1] = with_rotated(inputs[1], 0)
        if node.outputs and node.output in tensors & writers:
            inputs[1:] = (with_rotated(value, -1) for value in inputs[1:])
        if node.outputs and node.output in tensors & (writers if node.layer else inner):
            rotated_values.add(node.output)
        builder.add(node.replace(inputs=tuple(inputs)))
    graph = builder.finish(
        graph.inputs, [other_form(v) if v in rotated_values else v for v in graph.outputs]
    )
    values.constants = {value: values.constants[value] for value in graph.constants}
    return dataclasses.replace(traced, graph=graph, values=values)


def _computed(builder: Builder, value: int, is_back: bool) -> int:
    values, (shape, dtype) = builder.values, builder.values.types[value]
    channels: Any = shape[-1]
    matrix: Any = rotation_for(channels)
    values.formulas.add(held := values.constant(matrix.T if is_back else matrix))
    split = (*shape[:-1], channels // len(matrix), len(matrix))
    x, axes = builder.reshape(value, split), (((len(shape),), (0,)), ((), ()))
    if dtype != np.float32:
        x = builder.emit("convert", [x], Type(split, matrix.dtype), dtype="float32")
    options = {"axes": axes, "dtype": str(dtype), "precision": "highest"}
    return builder.reshape(builder.emit("dot", [x, held], Type(split, dtype), **options), shape)


def _without_gains(graph: Graph, values: Values, names: Collection[str]) -> Graph:
    """Fold each norm's gains into the named layers, since they do not commute with a rotation."""
    builder = Builder(values)

    @functools.cache
    def peeled(value: int) -> tuple[int | None, Any]:
        """Two factors of the value, of which the second is a constant for each channel."""
        held, node = values.constants.get(value), graph.producers.get(value)
        if node is not None and node.op == "map" and len((body := node.options["body"]).nodes) == 1:
            operands = (node.input if own in body.inputs else own for own in body.nodes[0].inputs)
            node = body.nodes[0].replace(inputs=tuple(operands), outputs=node.outputs)
        if isinstance(held, np.ndarray) and held.ndim and held.size == held.shape[-1] > 1:
            return None, np.float32(held).ravel()
        if node is None or not (node.op == "mul" or _is_cast(node, values)):
            return value, None
        rest, gains = (
            [x for x in each if x is not None]
            for each in zip(*map(peeled, node.operands), strict=True)
        )
        if not gains or not rest:
            return value, None
        if len(rest) < len(node.operands):
            return rest[0], np.prod(gains, 0)
        shape = max(map(values.shape, rest), key=lambda own: (len(own), own[-1:] != (1,)))
        like = Type((*values.shape(value)[:-1], shape[-1]), values.dtype(value))
        return builder.emit(node.op, rest, like, **node.options), np.prod(gains, 0)

    for node in graph.nodes:
        builder.scope = node.scope
        if node.layer in names:
            (x, gain), old = peeled(node.input), node.operands[1]
            if x is not None and gain is not None and values.types[x] == values.types[node.input]:
                new = (gain[:, None] * values.constants[old]).astype(values.dtype(old))
                weight = values.constant(new, values.paths.get(old, ""))
                node = node.replace(inputs=(x, weight, node.inputs[2]))
        builder.add(node)
    return builder.finish(graph.inputs, graph.outputs)


def _streams(graph: Graph, values: Values, names: Collection[str]) -> Iterator[_Stream]:
    seen, writers = set[int](), _writers(graph, values)
    for start in (node.input for node in graph.nodes if node.layer in names):
        channels = values.shape(start)[-1]
        if start in seen or not isinstance(channels, int) or rotation_for(channels) is None:
            continue
        tensors, inner, readers, computed, pending = set[int](), set[int](), set[str](), 0, [start]
        while pending:
            if (value := pending.pop()) in tensors:
                continue
            tensors.add(value)
            source, is_read_plain = graph.producers.get(value), False
            for node in (source, *graph.readers[value]):
                if (
                    node is not None
                    and (passed := _passed(node, graph, values))
                    and value in (*passed, node.output)
                ):
                    pending += (*passed, node.output)
                elif node is source:
                    computed += value not in writers
                    continue
                elif node is not None and node.layer in names:
                    readers.add(node.layer)
                elif node is None or not _is_power(node, graph, values):
                    is_read_plain = True
                    continue
                inner.add(node.output)
            computed += is_read_plain
        seen |= tensors
        yield _Stream(tensors, inner, readers, computed)


def _writers(graph: Graph, values: Values) -> set[int]:
    """The results of the layers whose outputs can be rotated through a weight of their own."""
    heads = {layer.output for layer in tied_tables(graph, values).values()}
    layers = (node for node in graph.nodes if node.layer and node.op == "linear")
    return {node.output for node in layers if graph.sole_reader(node.operands[1])} - heads


def _passed(node: Node, graph: Graph, values: Values) -> list[int]:
    """Find the operands through which a rotation passes to the result, if all of them have it."""
    if _is_cast(node, values):
        return [node.input]
    if node.op not in ("add", "sub", "mul", "div") or not values.is_float(node.output):
        return []
    shape = values.shape(node.output)
    if node.op in ("add", "sub"):
        own = [value for value in node.operands if not _is_zero(value, graph, values)]
    else:
        own = [value for value in node.operands if values.shape(value)[-1:] not in ((), (1,))]
        own = own if len(own) == 1 and (node.op == "mul" or own == [node.input]) else []
    return own if shape and all(values.shape(v)[-1:] == shape[-1:] for v in own) else []


def _is_cast(node: Node, values: Values) -> bool:
    return node.op == "convert" and values.is_float(node.input) and values.is_float(node.output)


def _is_zero(value: int, graph: Graph, values: Values) -> bool:
    node = graph.producers.get(value)
    if node is not None and node.op in ("reshape", "broadcast", "convert"):
        return _is_zero(node.input, graph, values)
    return values.scalar(value) == 0


def _is_power(node: Node, graph: Graph, values: Values) -> bool:
    """Whether it squares a tensor, only for the sums or means of its rows."""
    steps = node.options["body"].nodes if node.op == "map" else [node]
    steps = [step for step in steps if not _is_cast(step, values)]
    if len(steps) != 1 or len(set(steps[0].operands)) != 1:
        return False
    is_square = steps[0].op in ("square", "mul") or steps[0].options.get("power") == 2
    last = (len(values.shape(node.output)) - 1,)
    return is_square and all(
        reader is not None
        and reader.op in ("mean", "reduce_sum")
        and reader.options["axes"] == last
        for reader in graph.readers[node.output]
    )
