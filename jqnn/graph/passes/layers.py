"""Naming the layers, and folding the affine steps after them."""

import itertools
import math
import re
from collections import Counter

import numpy as np

from jqnn.graph import control
from jqnn.graph.builder import Builder, Values
from jqnn.graph.dims import is_fixed
from jqnn.graph.ir import Graph, Node
from jqnn.graph.passes.rules import tied_tables

_FORMULA = re.compile(r"(^|/)[\w. ]*(,[\w. ]*)+(->[\w. ]*)?$")


def name_layers(graph: Graph, values: Values) -> Graph:
    """Name each layer by its weight's path, else by its name stack, else by its position."""
    unnamed = {op: itertools.count() for op in ("conv", "linear", "experts")}
    uses = Counter[str]()

    def named(node: Node) -> Node:
        if node.base not in unnamed or not _is_layer(node, values):
            return node
        name = own_name(node, node.operands[1], values) or f"{node.base}_{next(unnamed[node.base])}"
        uses[name] += 1
        name = f"{name}:{uses[name] - 1}" if uses[name] > 1 else name
        values.products[name] = values.sources.get(node.output, node.output)
        return node.replace(layer=name)

    return control.map_nodes(graph, named)


def own_name(node: Node, weight: int, values: Values) -> str:
    """The path of its weight, or else its name stack, to which `einsum` adds its formula."""
    parts = values.paths.get(weight, "").split("/")
    # Only the last "value" is Flax's box. One before it is a layer, as in attention.
    parts = parts[:-1] if parts[-1] == "value" else parts
    path = "/".join(part for part in parts if part not in ("params", "kernel"))
    return path or _FORMULA.sub("", node.scope)


def _is_layer(node: Node, values: Values) -> bool:
    is_float = all(map(values.is_float, node.operands[:2]))
    return node.operands[1] in values.constants and (node.op != node.base or is_float)


def fold_affine(graph: Graph, values: Values) -> Graph:
    """Fold the constant per-channel steps after a layer, such as BatchNorm, into the layer."""
    builder, folded = Builder(values), set[int]()
    tied = {layer.layer for layer in tied_tables(graph, values).values()}
    for node in graph.nodes:
        if node.layer and node.op != "experts" and len(node.operands) == 2:
            # A tied table has to stay one tensor, and frozen codes cannot follow BatchNorm.
            is_fixed_weight = node.layer in tied or values.training == "adapters"
            builder.add(_absorb(node, graph, values, folded, not is_fixed_weight))
        elif folded.intersection(node.outputs):
            builder.alias(node.output, next(v for v in node.operands if v not in values.constants))
        else:
            builder.add(node)
    return builder.finish(graph.inputs, graph.outputs)


def _absorb(layer: Node, graph: Graph, values: Values, folded: set[int], takes_gain: bool) -> Node:
    x, w = layer.operands
    weight = values.constants[w]
    features, value = weight.shape[-1], layer.output
    gain, shift = np.ones(features), np.zeros(features)
    has_bias, chain = False, [value]
    while (node := graph.sole_reader(value)) is not None:
        if node.op not in ("reshape", "convert") or not values.is_float(node.output):
            step = _affine_step(node, value, features, values)
            if (
                step is None
                or not np.isfinite(np.stack(step)).all()
                or (not takes_gain and np.any(step[0] != 1))
            ):
                break
            gain, shift = gain * step[0], shift * step[0] + step[1]
            has_bias |= node.op in ("add", "sub")
            folded.add(node.output)
        chain.append(value := node.output)
    ends = [v for v in chain if v in folded][-1:]
    for earlier in chain[: chain.index(ends[0])] if ends else ():
        values.stands_for(earlier, ends[0])
    dtype = np.float64 if weight.dtype == np.float64 else np.float32
    if np.any(gain != 1):
        w = values.constant((weight.astype(np.float64) * gain).astype(dtype))
    return layer.replace(inputs=(x, w, values.constant(shift.astype(dtype)) if has_bias else None))


def _affine_step(
    node: Node, value: int, features: int, values: Values
) -> tuple[np.ndarray, np.ndarray] | None:
    """The gain and shift of each channel, if that is all that `node` applies to `value`."""
    ones, zeros = np.ones(features), np.zeros(features)
    if node.op == "neg":
        return -ones, zeros
    if (
        node.op not in ("add", "sub", "mul", "div")
        or values.types[node.output] != values.types[value]
    ):
        return None
    comes_first = node.input == value
    constant = _per_channel(node.operands[comes_first], value, features, values)
    if constant is None:
        return None
    if node.op == "div":
        return (1 / constant, zeros) if comes_first and constant.all() else None
    if node.op == "sub":
        return (ones, -constant) if comes_first else (-ones, constant)
    return (constant, zeros) if node.op == "mul" else (ones, constant)


def _per_channel(operand: int, value: int, features: int, values: Values) -> np.ndarray | None:
    """A constant as one number per channel. A reshape may have split the channels into axes."""
    if operand not in values.constants:
        return None
    constant, shape = values.constants[operand].astype(np.float64), values.shape(value)
    if constant.size == 1:
        return np.full(features, constant.item())
    for first in reversed(range(len(shape))):
        tail: tuple = shape[first:]
        if (
            is_fixed(tail)
            and math.prod(tail) == features
            and math.prod(constant.shape[:first]) == 1
        ):
            return np.broadcast_to(constant.reshape(constant.shape[first:]), tail).reshape(features)
    return None
