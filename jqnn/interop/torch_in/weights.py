"""The layers of a PT2E model that have quantized weights, but for which no integer op was found."""

from typing import Any

import numpy as np

from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.graph.builder import Builder, Values
from jqnn.graph.ir import Graph, Node
from jqnn.graph.ops.float_io import FLOAT_IO_OPS
from jqnn.graph.ops.op import Kind
from jqnn.graph.run import kind
from jqnn.interop.arrays import transposed_weight


def keep_codes(graph: Graph, values: Values) -> Graph:
    """Such a linear layer takes floats, and decodes its weights as it multiplies."""
    builder = Builder(values)
    for node in graph.nodes:
        weight = _coded_weight(node, graph, values) if node.op == "linear" else None
        if weight is not None:
            rows = values.constant(_packed(transposed_weight(weight, (1, 0))))
            inputs = (node.input, rows, *node.inputs[2:])
            absent = (None,) * (len(FLOAT_IO_OPS["mixed.linear"].inputs) - len(inputs))
            options = {**node.options, "codes": None}
            node = node.replace(op="mixed.linear", inputs=inputs + absent, options=options)
        builder.add(node)
    return builder.finish(graph.inputs, graph.outputs)


def decoded_layers(graph: Graph) -> list[str]:
    """The convolutions that multiply floats, since their weights are dequantized first."""

    def is_decoded(value: int) -> bool:
        while (node := graph.producers.get(value)) is not None and kind(node) is Kind.DATA_MOVEMENT:
            value = node.input
        return node is not None and node.op == "dequantize"

    return [
        node.scope for node in graph.nodes if node.op == "conv" and is_decoded(node.operands[1])
    ]


def _coded_weight(layer: Node, graph: Graph, values: Values) -> QTensor | None:
    source = graph.producers.get(layer.operands[1])
    if source is None or source.op != "dequantize":
        return None
    weight = values.constants.get(source.input)
    return weight if weight is not None and weight.dtype.itemsize == 1 else None


def _packed(q: QTensor) -> QTensor:
    """PyTorch gives each code of 4 bits a byte."""
    own = q.qparams
    if np.any(np.asarray(own.bits) != 4):
        return q
    layout: dict[str, Any] = {"axis": own.axis, "block_size": own.block_size, "narrow": own.narrow}
    dtype = own.format.name.replace("8", "4")
    return QTensor(np.asarray(q.values), QParams(own.scale, own.zero_point, dtype, **layout))
