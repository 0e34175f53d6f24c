"""An ONNX file as plain nodes and NumPy arrays."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, TensorProto, helper, inliner, numpy_helper

from jqnn import _limits as limits
from jqnn._util import PathLike, first_line
from jqnn.interop import files


@dataclasses.dataclass(frozen=True)
class OnnxNode:
    name: str
    op: str  # after its domain, unless that is the default one
    opset: int
    inputs: tuple[str, ...]  # an absent optional one is ""
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]

    @property
    def subgraphs(self) -> list["OnnxGraph"]:
        return [value for value in self.attributes.values() if isinstance(value, OnnxGraph)]

    @property
    def reads(self) -> set[str]:
        """Its inputs, and what its subgraphs take from around them."""
        return set(filter(None, self.inputs)).union(*(graph.reads for graph in self.subgraphs))


@dataclasses.dataclass(frozen=True)
class Input:
    name: str
    shape: tuple[int | str, ...] | None  # an open size is its name, or ""
    dtype: np.dtype | None  # None unless it is a tensor


@dataclasses.dataclass(frozen=True)
class OnnxGraph:
    inputs: tuple[Input, ...]
    constants: Mapping[str, np.ndarray]
    nodes: tuple[OnnxNode, ...]
    outputs: tuple[str, ...]

    @functools.cached_property
    def names(self) -> list[str]:
        """Of every tensor that it defines."""
        made = (name for node in self.nodes for name in node.outputs if name)
        return [*(each.name for each in self.inputs), *self.constants, *made]

    @property
    def reads(self) -> set[str]:
        return set(self.outputs).union(*(node.reads for node in self.nodes)).difference(self.names)

    @functools.cached_property
    def producers(self) -> Mapping[str, OnnxNode]:
        return {name: node for node in self.nodes for name in node.outputs}

    @functools.cached_property
    def readings(self) -> Counter[str]:
        """How many nodes read each tensor. Being an output counts as one."""
        return Counter([*self.outputs, *(name for node in self.nodes for name in node.reads)])

    def constant(self, name: str) -> np.ndarray | None:
        """A weight, or the tensor of a Constant node."""
        node = self.producers.get(name)
        if node is not None and node.op == "Constant":
            return node.attributes.get("value")
        return self.constants.get(name)

    def giving(self, outputs: tuple[str, ...]) -> "OnnxGraph":
        """With these outputs, and only the nodes that they need."""
        needed, kept = set(outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                used = [name if name in needed else "" for name in node.outputs]
                kept.append(dataclasses.replace(node, outputs=tuple(used)))
                needed |= node.reads
        return dataclasses.replace(self, nodes=tuple(reversed(kept)), outputs=outputs)


def numpy_type(code: int) -> np.dtype:
    try:
        return np.dtype(helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise ValueError(f"{code} is not one of ONNX's tensor types") from None


def read_model(path: PathLike) -> onnx.ModelProto:
    """The file's model, without its external data."""
    file, damaged = files.model_file(path, files.ONNX), f"{str(path)!r} is cut short or damaged"
    try:
        model = onnx.load_model_from_string(file.read_bytes())
    except DecodeError as error:
        raise ValueError(f"{damaged}: it does not parse as an ONNX model") from error
    if not model.graph.output or not model.opset_import:
        raise ValueError(f"{damaged}: it lacks its graph or its operator sets")
    return model


def read_graph(path: PathLike) -> OnnxGraph:
    model = read_model(path)
    try:
        _require_within_limits(model)
        model = inliner.inline_local_functions(model) if model.functions else model
        opsets = {_domain(each.domain): each.version for each in model.opset_import}
        return _Reader(Path(path), opsets).graph(model.graph)
    except (ValueError, TypeError, KeyError, RuntimeError, onnx.checker.ValidationError) as error:
        cause = first_line(error).removeprefix("ValueError: ")
        raise ValueError(f"cannot read {str(path)!r}: {cause}") from error


def _require_within_limits(model: onnx.ModelProto) -> None:
    """Counts each function wherever it is called, since a few can stand for billions of nodes."""
    functions, count = {(f.domain, f.name, f.overload): f for f in model.functions}, 0

    def visit(nodes: Any, depth: int) -> None:
        nonlocal count
        limits.NESTING.require("its graph", depth)
        limits.NODES.require("its graph", count := count + len(nodes))
        for node in nodes:
            if (function := functions.get((node.domain, node.op_type, node.overload))) is not None:
                visit(function.node, depth + 1)
            for attribute in node.attribute:
                if attribute.type == AttributeProto.GRAPH:
                    visit(attribute.g.node, depth + 1)

    visit(model.graph.node, 0)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


@dataclasses.dataclass(frozen=True)
class _Reader:
    file: Path
    opsets: Mapping[str, int]

    def graph(self, graph: onnx.GraphProto) -> OnnxGraph:
        constants = {tensor.name: self.tensor(tensor) for tensor in graph.initializer}
        if graph.sparse_initializer:
            raise ValueError("it has sparse weights, which jqnn does not support")
        return OnnxGraph(
            tuple(_input(each) for each in graph.input if each.name not in constants),
            constants,
            tuple(map(self.node, graph.node)),
            tuple(each.name for each in graph.output),
        )

    def node(self, node: onnx.NodeProto) -> OnnxNode:
        domain = _domain(node.domain)
        name = str(node.name or next(filter(None, node.output), ""))
        if domain not in self.opsets and domain in ("", "com.microsoft"):
            raise ValueError(f"it is cut short or damaged: node {name!r} has no operator set")
        op = f"{domain}.{node.op_type}" if domain else str(node.op_type)
        attributes = {str(each.name): self.attribute(each) for each in node.attribute}
        opset = self.opsets.get(domain, 1)
        return OnnxNode(name, op, opset, tuple(node.input), tuple(node.output), attributes)

    def attribute(self, attribute: AttributeProto) -> Any:
        match attribute.type:
            case AttributeProto.TENSOR:
                return self.tensor(attribute.t)
            case AttributeProto.GRAPH:
                return self.graph(attribute.g)
            case AttributeProto.STRING:
                return attribute.s.decode(errors="replace")
        value = helper.get_attribute_value(attribute)
        return tuple(value) if isinstance(value, list) else value

    def tensor(self, tensor: TensorProto) -> np.ndarray:
        if tensor.data_location == TensorProto.EXTERNAL:
            content = self._external(tensor)
            tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, name=tensor.name)
            tensor.raw_data = content
        try:
            return numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(
                f"it is damaged: the data of {tensor.name!r} does not fit its type and its shape "
                f"{list(tensor.dims)}"
            ) from error

    def _external(self, tensor: TensorProto) -> bytes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, folder = entries.get("location", ""), self.file.parent
        what = f"the external data {location!r} of {tensor.name!r}"
        file = (folder / location).resolve()
        # A model hub's cache links the model and its data alike to a folder of contents.
        is_beside = ".." not in Path(location).parts and file.parent == self.file.resolve().parent
        if Path(location).is_absolute() or not (is_beside or file.is_relative_to(folder.resolve())):
            raise ValueError(f"{what} lies outside the model's folder")
        if not file.is_file():
            raise FileNotFoundError(f"cannot read {str(self.file)!r}: {what} does not exist")
        if (kind := files.kind_of(file)) == files.LFS_POINTER:
            raise ValueError(f"{what} is {kind}")
        size, start = file.stat().st_size, int(entries.get("offset", 0))
        length = int(entries.get("length", size - start))
        if not 0 <= start <= start + length <= size:
            raise ValueError(f"{what} is cut short: it has {size:,} of {start + length:,} bytes")
        limits.require_memory(what, length)
        with file.open("rb") as stream:
            stream.seek(start)
            return stream.read(length)


def _input(value: onnx.ValueInfoProto) -> Input:
    tensor = value.type.tensor_type
    sizes = (
        d.dim_value if d.dim_value > 0 or _is_zero(d) else d.dim_param for d in tensor.shape.dim
    )
    shape = tuple(sizes) if tensor.HasField("shape") else None
    return Input(value.name, shape, numpy_type(tensor.elem_type) if tensor.elem_type else None)


def _is_zero(dimension: Any) -> bool:
    return dimension.HasField("dim_value") and dimension.dim_value == 0
