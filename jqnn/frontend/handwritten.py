"""Simplifying the trace of a model that is built from jqnn's own Flax layers.

Its integer layers already are ops of the graph, and nothing may be folded into them. Its trainable
form is read without its rounding, which leaves the float model with the same layers.
"""

import functools
import re
from collections import Counter
from typing import Any

from jqnn._util import digest, without_steps
from jqnn.core.qtensor import QTensor
from jqnn.graph import control, passes
from jqnn.graph.builder import Builder, Values
from jqnn.graph.calls import INTEGER, ROUNDED, TRAINABLE
from jqnn.graph.ir import Graph, Node
from jqnn.graph.passes.activations import group_activations
from jqnn.graph.passes.constants import fold_constants, inline_kept, postpone_broadcasts
from jqnn.graph.passes.joining import join_codes
from jqnn.graph.passes.layers import own_name
from jqnn.graph.passes.masks import compute_causal_masks
from jqnn.graph.passes.means import find_means
from jqnn.graph.passes.products import find_layers
from jqnn.graph.passes.regions import attach_biases
from jqnn.graph.passes.unroll import unrolled

_OWN_SCOPES = re.compile(r"(^|/)jqnn\.(integer|trainable|rounded)\b")
_NAME = "\n"  # in a scope, before the name of a layer. Every pass keeps a node's scope.
_WEIGHTED = ("conv", "linear", "experts", "embed")


class HandwrittenError(ValueError):
    def __init__(self, form: str) -> None:
        self.form, step = form, "Convert it with to_integer, and then " * (form == TRAINABLE)
        super().__init__(
            "the model is made of jqnn's own layers, which hold their settings themselves. "
            f"{step}jqnn.quantize_model(model, [example]) gives its QModel"
        )


def form_of(graph: Graph) -> str:
    """`TRAINABLE` if any of jqnn's layers is, else `INTEGER` if it has such layers, else ""."""
    scopes = {node.scope for node in graph.walk()}
    return next((form for form in (TRAINABLE, INTEGER) if any(form in s for s in scopes)), "")


def simplify(graph: Graph, values: Values) -> Graph:
    """`passes.simplify`, unless the model has jqnn's layers."""
    if not (form := form_of(graph)):
        return passes.simplify(graph, values)
    graph = _with_sources(inline_kept(graph, values), values, set(values.constants))
    # Each step of a scan over layers becomes a layer, whose weights are then constants.
    scans = (node for node in graph.walk() if node.op == "scan" and form_of(*node.subgraphs))
    fixed = (node for node in scans if isinstance(node.options["length"], int))
    steps = {step for node in fixed if (step := control.step_of(node)) is not None}
    graph = control.map_nodes(unrolled(graph, values, steps), _name_in_scope)
    graph = find_layers(compute_causal_masks(_folded({}, graph, values), values), values)
    graph = find_means(attach_biases(graph, values), values)
    return _named(group_activations(graph, values), values, form)


def user_scope(scope: str) -> str:
    """A scope without the parts that jqnn's own layers add to it."""
    return _OWN_SCOPES.sub("", scope).lstrip("/")


def _with_sources(graph: Graph, values: Values, known: set[int]) -> Graph:
    """Name each product after its weight. `known` has the values that need no inputs."""

    def rank(value: int) -> tuple[bool, int]:
        parts = values.paths[value].split("/")[-2:]
        return not {"kernel", "embedding"}.isdisjoint(parts), len(values.shape(value))

    def inherit(results: Any, sources: Any) -> None:
        known.update(results)
        if named := [value for value in sources if value in values.paths]:
            values.paths.update(dict.fromkeys(results, values.paths[max(named, key=rank)]))

    nodes = []
    for node in graph.nodes:
        if node.op in control.OPS:
            for body, places in control.bindings(node):
                for place, inner in zip(places, body.inputs, strict=True):
                    if place not in control.carried(node) and node.operands[place] in known:
                        inherit([inner], [node.operands[place]])
            bodies = [_with_sources(body, values, known) for body, _ in control.bindings(node)]
            node = control.with_subgraphs(node, bodies)
        elif known.issuperset(node.operands):
            inherit(node.outputs, node.operands)
        elif node.base in (*_WEIGHTED, "dot") and (own := known.intersection(node.operands[:2])):
            plain = node.replace(scope=user_scope(node.scope))
            name = own_name(plain, own.pop(), values).removeprefix("integer/")
            node = node.replace(layer="" if name == "integer" else name)
        nodes.append(node)
    return Graph(graph.inputs, tuple(nodes), graph.outputs)


def _name_in_scope(node: Node) -> Node:
    return node.replace(scope=node.scope + _NAME + node.layer, layer="") if node.layer else node


def _folded(first: dict[Any, int], graph: Graph, values: Values) -> Graph:
    """Drop the rounding of trainable layers, and merge equal weights into their `first` one."""
    builder = Builder(values)
    for node in graph.nodes:
        if node.op == "select" and ROUNDED in node.scope:
            builder.alias(node.output, node.operands[-1])
        else:
            builder.add(node)
    graph = builder.finish(graph.inputs, graph.outputs)
    graph = fold_constants(postpone_broadcasts(graph, values), values)
    builder, inner = Builder(values), functools.partial(_folded, first)
    for value in sorted(graph.constants):  # a layer that runs twice builds its weight twice
        if isinstance(q := values.constants[value], QTensor):
            (leaves, static), spare = q.qparams.tree_flatten(), q.tree_flatten()[1]
            key = (*map(digest, (q.data, *leaves)), static, spare, values.paths.get(value))
            builder.alias(value, first.setdefault(key, value))
    for node in graph.nodes:
        builder.add(control.within(builder.renamed(node), values, inner))
    return join_codes(builder.finish(graph.inputs, graph.outputs), values)


def _named(graph: Graph, values: Values, form: str) -> Graph:
    """Name the layers as `quantize_model` would name those of a float model."""
    uses, near = Counter[str](), ""
    # A table that is also a head goes by the head's name.
    tables = {node.inputs[1] for node in graph.walk() if node.op == "mixed.linear"}

    @functools.cache
    def unnamed(op: str, weight: int) -> str:
        uses[op] += 1
        return f"{op}_{uses[op] - 1}"

    def named(node: Node) -> Node:
        nonlocal near
        scope, _, name = node.scope.partition(_NAME)
        node = node.replace(scope=scope)
        if form == TRAINABLE and node.op != node.base:
            return node  # codes that decide something, such as an order
        if node.op == "mixed.dot":
            base = without_steps(near)
            name = base[: base.rfind("/") + 1] + "product" + near[len(base) :]
        elif (
            node.base not in _WEIGHTED
            or node.inputs[1] not in values.constants
            or (node.base == "embed" and node.inputs[1] in tables)
        ):
            return node
        elif node.base == "embed":
            tables.add(node.inputs[1])
        name = name or unnamed(node.base, node.operands[1])
        base, count = without_steps(name), uses[f"/{name}"]
        uses[f"/{name}"] += 1
        near = name if node.op != "mixed.dot" else near
        return node.replace(layer=base + f":{count}" * bool(count) + name[len(base) :])

    return control.map_nodes(graph, named)
