"""Which float nodes only rearrange values, and which ones can run on integers."""

import math

import numpy as np

from jqnn.graph.builder import Values
from jqnn.graph.dims import is_fixed
from jqnn.graph.ir import Graph, Node
from jqnn.graph.ops.op import Kind
from jqnn.graph.run import kind
from jqnn.ops.means import sum_fits_int32

CONTRACTIONS = ("conv", "linear", "dot")
ACTIVATIONS = ("clamp", "leaky_relu", "map")
GATHERS = ("gather", "gather_or_fill")
_TAKES_ACTIVATION = ("conv", "linear", "add")
# Each has a pole, or gives NaN for part of a range.
_STEEP = (
    *("log", "log1p", "sqrt", "rsqrt", "cbrt", "pow", "tan"),
    *("asin", "acos", "acosh", "atanh", "erf_inv", "lgamma", "digamma"),
)


def group_count(layer: Node) -> int:
    return layer.options["geometry"][-1] if layer.op == "conv" else 1


def moves_values(node: Node, values: Values) -> bool:
    """Whether `node` does to codes exactly what it does to real values."""
    if node.op == "pad":
        return values.scalar(node.operands[1]) == 0
    # Where there is nothing to choose from, the result is an infinity, which has no code.
    if node.op == "max_pool":
        window, _, padding, _ = node.options["pooling"]
        return not is_fixed((window, padding)) or all(
            max(p) < w for w, p in zip(window, padding, strict=True)
        )
    if node.op in ("reduce_max", "reduce_min") and 0 in values.shape(node.input):
        return False
    return kind(node) is Kind.DATA_MOVEMENT


def quantized_inputs(node: Node, values: Values) -> tuple[int, ...]:
    """The tensors that the integer form of `node` reads as codes; none if it has no such form."""
    tensors: tuple[int, ...] = ()
    if node.op in ("add", "concatenate"):
        tensors = node.operands
    elif node.op == "mean":
        sizes: tuple = tuple(values.shape(node.input)[axis] for axis in node.options["axes"])
        tensors = (
            () if is_fixed(sizes) and not sum_fits_int32(math.prod(sizes), 8) else node.operands
        )
    elif node.op == "map" and _can_be_steep(node.options["body"], values):
        tensors = ()
    elif node.layer or node.op in ("avg_pool", *ACTIVATIONS) or moves_values(node, values):
        tensors = node.operands[:1]
    return tensors if all(map(values.is_float, (*tensors, *node.outputs))) else ()


def _can_be_steep(body: Graph, values: Values) -> bool:
    """Whether a function may have a pole, beside which one step of its input is far too coarse."""
    return any(
        node.op in _STEEP
        or (node.op == "div" and node.operands[1] not in values.constants)
        or (node.op == "integer_pow" and node.options["power"] < 0)
        for node in body.nodes
    )


def tied_tables(graph: Graph, values: Values) -> dict[int, Node]:
    """By the result of each embedding look-up, the layer whose weight is its table, transposed."""
    layers, constants = (
        [node for node in graph.nodes if node.op == "linear" and node.layer],
        values.constants,
    )
    return {
        node.output: layer
        for node in graph.nodes
        if node.op in GATHERS and values.is_weight(node.input)
        for layer in reversed(layers)
        if np.array_equal(constants[node.input].T, constants[layer.operands[1]])
        if values.may_be_tied(node.input, layer.operands[1])
    }


def addend_before_relu(value: int, graph: Graph) -> int | None:
    """b, if `value` is only read as the a of relu(a + b). Below -b, its size changes nothing."""
    add = graph.sole_reader(value)
    clamp = graph.sole_reader(add.output) if add is not None and add.op == "add" else None
    if add is None or clamp is None or clamp.op != "clamp" or clamp.options["bounds"][0] < 0:
        return None
    return add.operands[add.input == value]


def activation_after(node: Node, graph: Graph) -> Node | None:
    """The activation that `node` could apply before it rounds."""
    reader = graph.sole_reader(node.output) if node.op in _TAKES_ACTIVATION else None
    return reader if reader is not None and reader.op in ACTIVATIONS else None
