"""Computing a causal mask at the input's length, where the model slices a stored one."""

import functools

import numpy as np

from jqnn.graph.builder import Builder, Values
from jqnn.graph.dims import Shape, is_fixed
from jqnn.graph.ir import Graph, Node, Type

_INDEX = np.dtype("int32")


def compute_causal_masks(graph: Graph, values: Values) -> Graph:
    """Replace such slices, since a stored mask of 8,192 positions would take 67 MB."""
    builder = Builder(values)

    @functools.cache
    def is_triangle(value: int) -> bool:
        whole = values.constants.get(value)
        if not isinstance(whole, np.ndarray) or whole.dtype != bool or whole.ndim < 2:
            return False
        rows, columns = whole.shape[-2:]
        return whole.size == rows * columns and bool(
            np.all(whole == np.tri(rows, columns, 0, bool))
        )

    @functools.cache
    def triangle(shape: Shape) -> int:
        options = {"shape": shape, "dtype": _INDEX.name}
        places = [
            builder.emit("iota", [], Type(shape, _INDEX), axis=len(shape) - back, **options)
            for back in (2, 1)
        ]
        return builder.emit("ge", places, Type(shape, np.dtype(bool)))

    for node in graph.nodes:
        if _is_open_corner(node, values) and is_triangle(node.input):
            builder.scope = node.scope
            builder.alias(node.output, triangle(values.shape(node.output)))
        else:
            builder.add(node)
    return builder.finish(graph.inputs, graph.outputs)


def _is_open_corner(node: Node, values: Values) -> bool:
    """Whether it takes the first few along each axis, as many as an open size says."""
    if node.op == "slice":
        is_corner = all((start, step) == (0, 1) for start, _, step in node.options["ranges"])
    elif node.op in ("gather", "dynamic_slice"):
        starts = [values.constants.get(value) for value in node.operands[1:]]
        is_corner = node.options["sizes"] == values.shape(node.output) and all(
            start is not None and start.ndim < 2 and not start.any() for start in starts
        )
    else:
        return False
    return is_corner and not is_fixed(values.shape(node.output))
