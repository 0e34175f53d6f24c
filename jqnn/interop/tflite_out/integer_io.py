"""Integer inputs and outputs, for `input_dtype` and `output_dtype`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jqnn.graph.ir import Graph
from jqnn.graph.ops.op import Kind
from jqnn.graph.run import kind
from jqnn.interop.tflite_out.codes import in_type, is_plain, quantized
from jqnn.interop.tflite_out.writer import TFLiteWriter, is_same_grid
from jqnn.interop.writing.tensors import Tensor, constant


def as_codes(
    x: Tensor, value: int, graph: Graph, constants: Mapping[Any, Any], dtype: np.dtype
) -> Tensor:
    """An input in that type, with the grid to which the model rounds it after moves at most."""
    if not x.is_float:
        return x
    grids, pending = list[Any](), [value]
    while pending:
        for node in graph.readers.get(pending.pop(), ()):
            if node is not None and kind(node) is Kind.DATA_MOVEMENT:
                pending += node.outputs
            else:
                out = constants.get(node.inputs[1]) if node and node.op == "quantize" else None
                grids.append(constant(out) if out and out.format.is_integer else None)
    if not (is_plain(*grids) and all(is_same_grid(grids[0], each) for each in grids)):
        raise ValueError(
            f"input_dtype='{dtype}' does not fit the input {x.source!r}, which the model reads as "
            "floats before it rounds it. Take steps such as normalizing out of the model. It "
            "also needs a recipe with target: litert"
        )
    return x.replace(dtype=dtype, params=grids[0])


def returning_codes(graph: Graph) -> Graph:
    """Without the last step of each output that is dequantized."""
    sources = {v: node.input for v, node in graph.producers.items() if node.op == "dequantize"}
    return graph.giving(sources.get(value, value) for value in graph.outputs).pruned()


def output_as(w: TFLiteWriter, name: str, y: Tensor, dtype: np.dtype) -> Tensor:
    """Indices and other plain integers stay as they are."""
    if y.params is None and not y.is_float:
        return y
    if y.params is None or not is_plain(y.params):
        raise ValueError(
            f"output_dtype='{dtype}' does not fit the output {name!r}, which the model does not "
            "round to codes with one scale. The recipe 'litert' rounds the results of layers"
        )
    return y if y.dtype == dtype else quantized(w, y, in_type(y.params, dtype))
