"""Recognizing means and average pools, which JAX traces as a sum and a division."""

import math

import jax
import numpy as np

from jqnn.graph.builder import Values, rewrite_each
from jqnn.graph.dims import Size, is_fixed, product
from jqnn.graph.ir import Graph, Node
from jqnn.kernels.pool import Pooling
from jqnn.ops.pooling import window_sizes

_SPREADING = ("convert", "reshape", "broadcast")


def find_means(graph: Graph, values: Values) -> Graph:
    return rewrite_each(graph, values, "div", _as_mean)


def _as_mean(division: Node, graph: Graph, values: Values) -> Node | None:
    total, divisor = division.operands
    summing = graph.producers.get(total)
    if summing is None or not values.is_float(total):
        return None
    if values.shape(total) != values.shape(division.output):
        return None
    mean = summing.replace(outputs=division.outputs)
    if summing.op == "reduce_sum":
        shape = values.shape(summing.input)
        count = product(tuple(shape[axis] for axis in summing.options["axes"]))
        return (
            mean.replace(op="mean") if count and _number(divisor, graph, values) == count else None
        )
    if summing.op == "sum_pool" and is_fixed(summing.options["pooling"][0]):
        for counts_padding in (True, False):
            if _is_window_size(divisor, summing, counts_padding, graph, values):
                options = {**summing.options, "counts_padding": counts_padding}
                return mean.replace(op="avg_pool", options=options)
    return None


def _number(value: int, graph: Graph, values: Values) -> Size | float | None:
    """The constant or symbolic size that every element of `value` holds."""
    while (node := graph.producers.get(value)) is not None and node.op in _SPREADING:
        value = node.input
    return node.options["size"] if node is not None and node.op == "size" else values.scalar(value)


def _is_window_size(
    divisor: int, summing: Node, counts_padding: bool, graph: Graph, values: Values
) -> bool:
    pooling, shape = Pooling(*summing.options["pooling"]), values.shape(summing.input)
    if divisor not in values.constants:
        # With open sizes, the count of each window is a pooling of ones that has yet to run.
        counting = graph.producers.get(divisor)
        if counting is None or (counting.op, counting.options) != (summing.op, summing.options):
            return False
        return not counts_padding and _number(counting.input, graph, values) == 1
    if counts_padding:
        return bool(np.all(values.constants[divisor] == math.prod(pooling.window)))
    pooled: tuple = tuple(s if w != 1 else 1 for s, w in zip(shape, pooling.window, strict=True))
    if not is_fixed((pooled, *pooling)):
        return False
    with jax.ensure_compile_time_eval():
        sizes = np.asarray(window_sizes(pooled, pooling, counts_padding))
    return bool(np.all(values.constants[divisor] == sizes))
