"""Collecting ONNX nodes and constants, and saving them as a file."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from jqnn._util import digest, replacing

OPSET, _IR_VERSION = 21, 10
_LARGEST_INLINE = 2**31 - 2**26  # protobuf's limit, less some room for the nodes
_SMALLEST_EXTERNAL = 1024  # shape inference has to read the small constants
_PAGE = 4096

Port = tuple[str, tuple[Any, ...], np.dtype]  # an input's or output's name, shape and type


class Nodes:
    """Named nodes and constants. What is asked for twice is written once."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.producers: dict[str, onnx.NodeProto] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._constants: dict[str, np.ndarray] = {}
        self._written: dict[Any, Any] = {}
        self._counts = dict.fromkeys(reserved, 1)

    def constant(self, array: np.ndarray, stem: str) -> str:
        array = np.asarray(array, order="C")
        key = digest(array)
        # With `session.x64quantprecision`, ONNX Runtime fails on int8 that two layers share.
        if key not in self._written or array.dtype == np.int8:
            self._written[key] = self._fresh(stem)
            self._constants[self._written[key]] = array
        return self._written[key]

    def add(
        self, op: str, inputs: Sequence[str], count: int, stem: str, attributes: Mapping[str, Any]
    ) -> list[str]:
        """The names of the node's `count` results."""
        key = (op, *inputs, repr(attributes))
        # Each reader of codes gets its own, or two ops could merge and then not be fused.
        if key not in self._written or op == "DequantizeLinear":
            outputs = self._written[key] = [self._fresh(stem) for _ in range(count)]
            self._append(helper.make_node(op, inputs, outputs, outputs[0], **attributes))
        return self._written[key]

    def expose(self, value: str, name: str) -> None:
        self._append(helper.make_node("Identity", [value], [name], name))

    def save(
        self,
        file: Path,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        external_data: bool | None,
    ) -> list[Path]:
        """Write what the outputs depend on, and return the files."""
        needed, nodes = {name for name, _, _ in outputs}, []
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        constants = {name: array for name, array in self._constants.items() if name in needed}
        nbytes = sum(array.nbytes for array in constants.values())
        if external_data is False and nbytes > _LARGEST_INLINE:
            raise ValueError(f"external_data=False, but one ONNX file cannot hold {nbytes:,} bytes")

        def write(initializers: Iterable[onnx.TensorProto]) -> None:
            given, found = ([_value_info(*port) for port in side] for side in (inputs, outputs))
            graph = helper.make_graph(nodes[::-1], "jqnn", given, found, [*initializers])
            opsets = [helper.make_opsetid("", OPSET)]
            model = helper.make_model(
                graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="jqnn"
            )
            stream.write(model.SerializeToString())

        with replacing(file) as stream:
            if not (external_data or nbytes > _LARGEST_INLINE):
                write(numpy_helper.from_array(array, name) for name, array in constants.items())
                return [file]
            beside = file.with_name(f"{file.name}.data")
            with replacing(beside) as data:
                write(_external(*each, data, beside.name) for each in constants.items())
        return [file, beside]

    def _append(self, node: onnx.NodeProto) -> None:
        self._nodes.append(node)
        self.producers.update(dict.fromkeys(node.output, node))

    def _fresh(self, stem: str) -> str:
        name = stem
        while name in self._counts:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._counts[name] = 1
        return name


def element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _value_info(name: str, shape: tuple[Any, ...], dtype: np.dtype) -> onnx.ValueInfoProto:
    sizes = [size if isinstance(size, int) else str(size) for size in shape]
    return helper.make_tensor_value_info(name, element_type(dtype), sizes)


def _external(name: str, array: np.ndarray, data: Any, location: str) -> onnx.TensorProto:
    """A constant whose bytes go to the stream `data`, aligned so that a runtime can map them."""
    if array.nbytes < _SMALLEST_EXTERNAL:
        return numpy_helper.from_array(array, name)
    # ONNX packs its 4-bit types, for which NumPy takes a byte each.
    content = (
        array.data
        if array.dtype.isbuiltin == 1
        else memoryview(numpy_helper.from_array(array).raw_data)
    )
    data.write(bytes(-data.tell() % _PAGE))
    tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=element_type(array.dtype))
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", data.tell()), ("length", content.nbytes)):
        tensor.external_data.add(key=key, value=str(value))
    data.write(content)
    return tensor
