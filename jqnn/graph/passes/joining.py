"""Keeping codes with their parameters, where a jaxpr passes them on as separate arrays."""

from typing import Any

import numpy as np

from jqnn.core.qparams import QParams, is_uniform
from jqnn.graph.builder import Builder, Values
from jqnn.graph.ir import Graph, Node
from jqnn.graph.ops.op import Kind
from jqnn.graph.run import kind


def join_codes(graph: Graph, values: Values) -> Graph:
    """Drop each step from a `QTensor` to its codes and back, and move the tensor in between."""
    builder, first = Builder(values), dict[Any, int]()
    for value in sorted(graph.constants):
        if isinstance(content := values.constants[value], QParams) and is_uniform(content):
            leaves, static = content.tree_flatten()
            key = (*static, *((x.dtype, np.asarray(x).item()) for x in leaves))
            builder.alias(value, first.setdefault(key, value))
    uniform = set(first.values())

    tensors: dict[int, int] = {}  # for bare codes, the tensor that holds them
    qparams: dict[int, int] = {}  # for a tensor, its parameters
    joined: dict[tuple[int, ...], int] = {}  # for codes and parameters, the tensor made of them
    for node in graph.nodes:
        source = tensors.get(node.input) if node.operands else None
        own = None if source is None else qparams[source]
        if node.op == "qtensor" and source is not None and own == builder[node.operands[1]]:
            builder.alias(node.output, source)
        elif node.op == "qtensor" and (pair := builder.renamed(node).operands) in joined:
            builder.alias(node.output, joined[pair])
        elif kind(node) is Kind.DATA_MOVEMENT and source is not None and own in uniform:
            moved = tuple(values.new(*values.types[value]) for value in node.outputs)
            builder.add(node.replace(inputs=(source, *node.inputs[1:]), outputs=moved))
            for tensor, codes in zip(moved, node.outputs, strict=True):
                builder.add(Node("codes", (tensor,), (codes,), scope=node.scope))
                tensors[codes], qparams[tensor] = tensor, qparams[source]
        else:
            builder.add(node)
            if node.op == "codes" and builder[node.input] in qparams:
                tensors[node.output] = builder[node.input]
            elif kind(node) is Kind.INTEGER and node.inputs[-1] is not None:
                qparams[node.output] = builder[node.operands[-1]]
            if node.op == "qtensor":
                joined[pair] = node.output
    return builder.finish(graph.inputs, graph.outputs)
