"""Deciding which tensors become codes, and writing that down as quantize and dequantize nodes.

The input of each chosen layer is quantized. Another node runs on integers when its inputs are
codes anyway and an integer node reads its result. So tensors stay int8 between layers, while
nothing is rounded only to be read as floats.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.graph.builder import Builder, Values
from jqnn.graph.ir import Graph, Node, Type
from jqnn.graph.passes.rules import activation_after, coded_inputs, moves_values, tied_tables


class Coding(NamedTuple):
    """How a tensor is to be quantized. Of two, the greater is the finer."""

    bits: int
    asymmetric: bool
    dtype: str
    ranging: Any = ()  # how its range is found


@dataclasses.dataclass(frozen=True)
class Placement:
    layers: Mapping[str, Coding]  # the input that each integer layer asks for
    integer: frozenset[int]  # the results of the nodes that run on integers
    observed: Mapping[int, Coding]  # the tensors that get parameters of their own, in order
    origins: Mapping[int, int]  # for a tensor of moved codes, the observed one that they come from
    measured: Mapping[int, int]  # the tensors whose values an observed one has to cover, in order
    requantized: frozenset[str]  # the layers that round their input again, to codes of their own
    tables: Mapping[int, Node]  # the look-ups that read an integer layer's codes, as `tied_tables`

    def input_of(self, layer: Node) -> tuple[int, Coding]:
        """The observed tensor that a layer's input comes from, and how the layer wants it."""
        return self.origins.get(layer.input, layer.input), self.layers[layer.layer]


def place(graph: Graph, values: Values, layers: Mapping[str, Coding], fuse_all: bool) -> Placement:
    def is_candidate(node: Node, coded: set[int]) -> bool:
        inputs = coded_inputs(node, values)
        return node.layer in layers if node.layer else bool(inputs) and coded.issuperset(inputs)

    coded = {node.input for node in graph.nodes if node.layer in layers}
    candidates = []
    for node in graph.nodes:
        if is_candidate(node, coded):
            candidates.append(node)
            coded.update(node.outputs)

    wanted: dict[int, Coding] = {}
    integer = []
    for node in reversed(candidates):
        asked = (
            [layers[node.layer]] if node.layer else [wanted[v] for v in node.outputs if v in wanted]
        )
        if asked:
            integer.append(node)
            for value in coded_inputs(node, values):
                wanted[value] = max(*asked, wanted.get(value, asked[0]))

    results = frozenset(value for node in integer for value in node.outputs)
    origins: dict[int, int] = {}
    for node in reversed(integer):
        activation = activation_after(node, graph)
        if activation is not None and (fuse_all or activation.op == "clamp"):
            wanted.pop(node.output, None)
        if moves_values(node, values):
            origins.update(dict.fromkeys(node.outputs, origins.get(node.input, node.input)))
    order = (*graph.inputs, *graph.producers)
    observed = {value: wanted[value] for value in order if value in wanted and value not in origins}
    # What a slice or a maximum drops may saturate, so only what the moves pass on is measured.
    measured = {
        value: origins.get(value, value)
        for value in order
        if origins.get(value, value) in observed
        and any(
            reader is None or not origins.keys() & reader.outputs for reader in graph.readers[value]
        )
    }
    requantized = frozenset(
        node.layer
        for node in integer
        if node.layer and layers[node.layer] != observed[origins.get(node.input, node.input)]
    )
    tables = {v: layer for v, layer in tied_tables(graph, values).items() if layer.layer in layers}
    return Placement(layers, results, observed, origins, measured, requantized, tables)


def insert_quantizers(
    graph: Graph,
    values: Values,
    placement: Placement,
    qparams_for: Callable[[int, Coding], QParams],
    weights_for: Callable[[Node, QParams], tuple[QTensor, QTensor | None]],
    numerics: str,
) -> Graph:
    """The float graph with each chosen tensor and weight passing through its codes."""
    builder, rounded = Builder(values), dict[int, int]()
    constants: dict[int, int] = {}  # by identity, so that a shared weight is held once

    def constant(content: Any) -> int:
        if id(content) not in constants:
            constants[id(content)] = values.constant(content)
        return constants[id(content)]

    def dequantized(codes: int, like: Type) -> int:
        return builder.emit("dequantize", [codes], like, dtype=str(like.dtype))

    def through_codes(value: int, qparams: QParams) -> int:
        like = values.types[value]
        codes = builder.emit(
            "quantize",
            [value, constant(qparams)],
            like._replace(dtype=qparams.dtype),
            numerics=numerics,
        )
        return dequantized(codes, like)

    def observe(value: int) -> None:
        if value in placement.observed:
            rounded[value] = through_codes(value, qparams_for(value, placement.observed[value]))
            if value in placement.integer:
                builder.alias(value, rounded[value])  # the floats will not exist

    @functools.cache
    def weights(node: Node) -> tuple[int | None, ...]:
        qparams = qparams_for(*placement.input_of(node))
        weight, bias = weights_for(node, qparams)
        like = values.types[node.operands[1]]
        # Bias correction gives a bias to a layer that had none.
        return dequantized(constant(weight), like), (
            None
            if bias is None
            else dequantized(constant(bias), Type(bias.shape, np.dtype("float32")))
        )

    def layer_inputs(node: Node, x: int) -> tuple[int | None, ...]:
        if node.layer in placement.requantized:
            # A constant of its own, even if it is equal.
            x = through_codes(x, copy.copy(qparams_for(*placement.input_of(node))))
        return x, *weights(node)

    for value in graph.inputs:
        observe(value)
    for node in graph.nodes:
        builder.scope = node.scope
        if placement.integer.intersection(node.outputs):
            inputs = tuple(None if v is None else rounded.get(v, v) for v in node.inputs)
            x = rounded.get(node.input, node.input)
            node = node.replace(inputs=layer_inputs(node, x) if node.layer else inputs)
        elif node.outputs and node.output in placement.tables:
            weight: Any = weights(placement.tables[node.output])[0]
            node = node.replace(inputs=(builder.transpose(weight, (1, 0)), *node.inputs[1:]))
        builder.add(node)
        for value in node.outputs:
            observe(value)
    return builder.finish(graph.inputs, graph.outputs)
