"""Encoding a model as JSON and named tensors. See docs/reference/file-format.md."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import msgspec

from jqnn import _limits as limits
from jqnn.graph import trees
from jqnn.graph.dims import Dim
from jqnn.graph.ir import Graph, Node, Type
from jqnn.graph.run import FOREIGN, OPS
from jqnn.graph.signature import Convention, Signature
from jqnn.model.check import Check
from jqnn.model.qmodel import Program
from jqnn.storage import consistency
from jqnn.storage.tensors import (
    Constant,
    Tensors,
    decode_constant,
    encode_constant,
    named_type,
    type_name,
)


class _Strict(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class _Node(_Strict):
    op: str
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]
    options: dict[str, Any] = {}
    scope: str = ""
    layer: str = ""
    why_float: str = ""


class _Graph(_Strict):
    inputs: tuple[int, ...]
    nodes: list[_Node]
    outputs: tuple[int, ...]


class _Input(_Strict):
    shape: list[int | str]
    dtype: str


class ModelDescription(_Strict):
    graph: _Graph
    constants: dict[int, Constant]
    arguments: Any
    inputs: list[_Input]
    constraints: list[str]
    example: dict[str, int]
    results: Any
    metadata: dict[str, str]
    gains: dict[str, int] = {}
    check: Check | None = None
    stored: dict[int, int] = {}  # the number of a constant's tensors, if that is not its own
    parameters: tuple[str, ...] = ()
    settings: dict[str, bool | None] = {}
    aliases: dict[str, int] = {}
    guessed: tuple[str, ...] = ()
    folded: tuple[str, ...] = ()


def describe(
    program: Program, constants: Mapping[int, Any], stored: Mapping[int, int], tensors: Tensors
) -> ModelDescription:
    """Describe a model, and add its tensors to `tensors` under their numbers in `stored`."""
    signature = program.signature
    shapes = [[d.text if isinstance(d, Dim) else d for d in t.shape] for t in signature.types]
    return ModelDescription(
        graph=_encode_graph(program.graph),
        constants={
            v: encode_constant(stored.get(v, v), constants[v], tensors) for v in sorted(constants)
        },
        arguments=trees.encode(trees.skeleton(signature.arguments)),
        inputs=[
            _Input(s, type_name(t.dtype)) for s, t in zip(shapes, signature.types, strict=True)
        ],
        constraints=[constraint.text for constraint in signature.constraints],
        example=dict(signature.example),
        results=trees.encode(trees.skeleton(signature.results), has_records=True),
        metadata=dict(program.metadata),
        gains=dict(program.gains),
        stored=dict(stored),
        parameters=signature.parameters.ordered,
        settings=dict(signature.parameters.settings),
        aliases=dict(signature.parameters.aliases),
        guessed=signature.guessed,
        folded=program.folded,
    )


def rebuild(description: ModelDescription, tensors: Tensors) -> tuple[Program, dict[int, Any]]:
    graph = _decode_graph(description.graph)
    consistency.require_within_limits(graph)
    consistency.require_defined(graph, description.constants)
    # A dict sorts its keys, so leaves may come in another order than in the class it replaced.
    input_order, arguments = jax.tree.flatten(trees.decode(description.arguments))
    output_order, results = jax.tree.flatten(trees.decode(description.results))
    consistency.require_order("arguments", input_order, len(graph.inputs), len(description.inputs))
    consistency.require_order("results", output_order, len(graph.outputs))
    inputs = [description.inputs[index] for index in input_order]
    signature = Signature(
        arguments,
        tuple(
            Type(tuple(Dim(d) if isinstance(d, str) else d for d in x.shape), named_type(x.dtype))
            for x in inputs
        ),
        tuple(map(Dim, description.constraints)),
        tuple(description.example.items()),
        results,
        Convention(
            description.parameters,
            tuple(description.settings.items()),
            tuple(description.aliases.items()),
        ),
        description.guessed,
    )
    for example in signature.example_inputs():
        limits.require_shape(example.shape)
    graph = Graph(
        tuple(graph.inputs[index] for index in input_order),
        graph.nodes,
        tuple(graph.outputs[index] for index in output_order),
    )
    constants = {
        v: decode_constant(description.stored.get(v, v), entry, tensors)
        for v, entry in description.constants.items()
    }
    metadata, gains = tuple(description.metadata.items()), tuple(description.gains.items())
    return Program(graph, signature, metadata, gains, description.folded), constants


def _encode_graph(graph: Graph) -> _Graph:
    nodes = []
    for node in graph.nodes:
        options = {name: _encode_option(option) for name, option in node.options.items()}
        texts = (node.scope, node.layer, node.why_float)
        nodes.append(_Node(node.op, node.inputs, node.outputs, options, *texts))
    return _Graph(graph.inputs, nodes, graph.outputs)


def _decode_graph(graph: _Graph) -> Graph:
    limits.NODES.require("the graph", len(graph.nodes))
    nodes = []
    for node in graph.nodes:
        if node.op not in OPS or node.op == FOREIGN:
            raise ValueError(
                f"it uses the op {node.op!r}, which this version of jqnn does not have"
            )
        options = {name: _decode_option(option) for name, option in node.options.items()}
        texts = (node.scope, node.layer, node.why_float)
        nodes.append(Node(node.op, node.inputs, node.outputs, options, *texts))
    return Graph(graph.inputs, tuple(nodes), graph.outputs)


def _encode_option(option: Any) -> Any:
    match option:
        case tuple():
            return list(map(_encode_option, option))
        case Dim():
            return {"size": option.text}
        case Graph():
            return {"graph": _encode_graph(option)}
        case float() if not math.isfinite(option):
            return {"float": str(option)}
        case complex():
            return {"complex": str(option)}
    return option


def _decode_option(option: Any) -> Any:
    match option:
        case list():
            return tuple(map(_decode_option, option))
        case {"size": str(text)}:
            return Dim(text)
        case {"graph": graph}:
            return _decode_graph(msgspec.convert(graph, _Graph))
        case {"float": str(text)}:
            return float(text)
        case {"complex": str(text)}:
            return complex(text)
        case dict():
            raise ValueError(f"{option!r} is not an option")
    return option
