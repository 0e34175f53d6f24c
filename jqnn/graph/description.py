"""A model as a JSON description and named tensors. docs/file-format.md specifies both."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from jqnn.core.packing import pack, packed_width, unpack
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.graph import trees
from jqnn.graph.dims import Dim
from jqnn.graph.ir import Graph, Node, Type
from jqnn.graph.qmodel import Program
from jqnn.graph.run import FOREIGN, OPS
from jqnn.graph.signature import Signature

Tensors = dict[str, np.ndarray]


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


class _QParams(_Strict):
    dtype: str
    axis: int | None = None
    block_size: int | None = None
    narrow: bool = False


class _Packing(_Strict):
    bits: int
    shape: tuple[int, ...]


class _Constant(_Strict):
    """An array has only values, a `QParams` only qparams, and a `QTensor` both."""

    has_values: bool
    qparams: _QParams | None = None
    packing: _Packing | None = None


class Description(_Strict):
    graph: _Graph
    constants: dict[int, _Constant]
    arguments: Any
    inputs: list[_Input]
    constraints: list[str]
    example: dict[str, int]
    results: Any
    metadata: dict[str, str]
    gains: dict[str, int] = {}


def describe(program: Program, constants: Mapping[int, Any]) -> tuple[Description, Tensors]:
    signature, tensors = program.signature, Tensors()
    shapes = [[d.text if isinstance(d, Dim) else d for d in t.shape] for t in signature.types]
    description = Description(
        graph=_encode_graph(program.graph),
        constants={v: _encode_constant(v, constants[v], tensors) for v in sorted(constants)},
        arguments=trees.encode(trees.skeleton(signature.arguments)),
        inputs=[_Input(s, str(t.dtype)) for s, t in zip(shapes, signature.types, strict=True)],
        constraints=[constraint.text for constraint in signature.constraints],
        example=dict(signature.example),
        results=trees.encode(trees.skeleton(signature.results)),
        metadata=dict(program.metadata),
        gains=dict(program.gains),
    )
    return description, tensors


def rebuild(description: Description, tensors: Tensors) -> tuple[Program, dict[int, Any]]:
    graph = _decode_graph(description.graph)
    # A dict sorts its keys, so leaves may come in another order than in the class it replaced.
    input_order, arguments = jax.tree.flatten(trees.decode(description.arguments))
    output_order, results = jax.tree.flatten(trees.decode(description.results))
    inputs = [description.inputs[index] for index in input_order]
    signature = Signature(
        arguments,
        tuple(
            Type(tuple(Dim(d) if isinstance(d, str) else d for d in x.shape), jnp.dtype(x.dtype))
            for x in inputs
        ),
        tuple(map(Dim, description.constraints)),
        tuple(description.example.items()),
        results,
    )
    graph = Graph(
        tuple(graph.inputs[index] for index in input_order),
        graph.nodes,
        tuple(graph.outputs[index] for index in output_order),
    )
    constants = {
        v: _decode_constant(v, entry, tensors) for v, entry in description.constants.items()
    }
    metadata, gains = tuple(description.metadata.items()), tuple(description.gains.items())
    return Program(graph, signature, metadata, gains), constants


def _encode_graph(graph: Graph) -> _Graph:
    nodes = []
    for node in graph.nodes:
        options = {name: _encode_option(option) for name, option in node.options.items()}
        texts = (node.scope, node.layer, node.why_float)
        nodes.append(_Node(node.op, node.inputs, node.outputs, options, *texts))
    return _Graph(graph.inputs, nodes, graph.outputs)


def _decode_graph(graph: _Graph) -> Graph:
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
        case dict():
            raise ValueError(f"{option!r} is not an option")
    return option


def _encode_constant(value: int, content: Any, tensors: Tensors) -> _Constant:
    qparams = content if isinstance(content, QParams) else getattr(content, "qparams", None)
    width = packed_width(content)
    if qparams is not content:
        array = np.asarray(content.values if isinstance(content, QTensor) else content, order="C")
        tensors[f"{value}/values"] = array if width is None else pack(array, width)
    if qparams is None:
        return _Constant(has_values=True)
    tensors[f"{value}/scale"] = np.asarray(qparams.scale, order="C")
    for name in ("zero_point", "bits"):
        array = np.asarray(getattr(qparams, name), order="C")
        is_uniform = array.size > 0 and np.all(array == array.flat[0])
        tensors[f"{value}/{name}"] = np.asarray(array.flat[0]) if is_uniform else array
    static = _QParams(str(qparams.dtype), qparams.axis, qparams.block_size, qparams.narrow)
    packing = None if width is None else _Packing(width, content.shape)
    return _Constant(qparams is not content, static, packing)


def _decode_constant(value: int, entry: _Constant, tensors: Tensors) -> Any:
    if entry.qparams is None:
        return tensors[f"{value}/values"]
    leaves: dict[str, Any] = {
        name: tensors[f"{value}/{name}"] for name in ("scale", "zero_point", "bits")
    }
    qparams = QParams(**leaves, **msgspec.structs.asdict(entry.qparams))
    if not entry.has_values:
        return qparams
    codes = tensors[f"{value}/values"]
    if entry.packing is not None:
        codes = unpack(codes, entry.packing.bits, entry.packing.shape, qparams.dtype)
    return QTensor(codes, qparams)
