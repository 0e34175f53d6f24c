"""Identifying a graph's activations in a way that holds in both training and evaluation mode.

The modes differ only in BatchNorm and dropout, which scale and shift one tensor by something that
is not an activation. A sequence of such ops, and of ops that only move values, is a chain. Every
other op on activations is an anchor, and is the same in both modes. An anchor is identified by its
layer's name, or else by its weights if it has any, or else by the anchors that feed it.
"""

import enum
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jqnn.graph.builder import Values
from jqnn.graph.ir import Graph, Node
from jqnn.graph.jaxpr import KEPT_COPIES
from jqnn.graph.passes.rules import CONTRACTIONS, moves_values

RESULT = "result"  # the op of an anchor that stands for the model's caller
_AFFINE = ("add", "sub", "mul", "div", "neg")


class Role(enum.Enum):
    MOVE = enum.auto()
    AFFINE = enum.auto()
    NOISE = enum.auto()  # affine, or a selection, with random numbers


class Link(NamedTuple):
    node: Node
    role: Role
    input: int
    output: int


class Anchors:
    """`names` numbers the anchors. Share it between graphs to compare them.

    `weights` gives the position of each trained weight. The graph's outputs after the first
    `results` are its new state.
    """

    def __init__(
        self,
        graph: Graph,
        values: Values,
        data: Sequence[int],
        weights: Mapping[int, int],
        results: int,
        names: Mapping[Any, int],
    ) -> None:
        self.graph, self.values, self.names = graph, values, dict(names)
        self.active = _activations(graph, data, results)
        self.results = [Node(RESULT, (value,), ()) for value in graph.outputs[:results]]
        self.nodes: dict[int, Node] = {}
        self._steps: dict[int, Link] = {}
        self._roots = {value: ("input", index) for index, value in enumerate(data)}
        self._uses = Counter[Any]()

        made_of = {value: frozenset([position]) for value, position in weights.items()}
        random: set[int] = set()
        for node in (*graph.nodes, *self.results):
            others = [value for value in node.operands if value not in self.active]
            used = frozenset().union(*(made_of.get(value, ()) for value in others))
            is_random = any(value in random or self._is_key(value) for value in others)
            if self.active.intersection(node.outputs or node.operands):
                self._follow(node, used, is_random)
            else:
                made_of.update(dict.fromkeys(node.outputs, used))
                random.update(node.outputs if is_random else ())

    def chain(self, value: int) -> list[Link]:
        """The steps that lead to `value` from an anchor or an input, the last one first."""
        steps = []
        while value in self._steps:
            steps.append(self._steps[value])
            value = steps[-1].input
        return steps

    def _follow(self, node: Node, weights: frozenset[int], is_random: bool) -> None:
        tensors = [value for value in node.operands if value in self.active]
        role = self._role(node, tensors[0], is_random) if len(tensors) == 1 else None
        if role is not None:
            for value in node.outputs:
                self._steps[value] = Link(node, role, tensors[0], value)
                self._roots[value] = self._roots[tensors[0]]
            return
        is_layer = node.op in CONTRACTIONS and len(tensors) == 1
        fed_by = node.layer or (weights if is_layer else tuple(map(self._roots.get, tensors)))
        key = (node.options.get("primitive", node.op), fed_by)
        name = self.names.setdefault((key, self._uses[key]), len(self.names))
        self._uses[key] += 1
        self.nodes[name] = node
        self._roots.update({value: (name, i) for i, value in enumerate(node.outputs)})  # type: ignore[misc]

    def _role(self, node: Node, tensor: int, is_random: bool) -> Role | None:
        if is_random and node.op in (*_AFFINE, "select"):
            return Role.NOISE
        if node.op in _AFFINE:
            return Role.AFFINE
        is_copy = node.op == "convert" or node.options.get("primitive") in KEPT_COPIES
        is_move = node.op != RESULT and node.input == tensor and moves_values(node, self.values)
        return Role.MOVE if is_copy or is_move else None

    def _is_key(self, value: int) -> bool:
        dtype = self.values.dtype(value)
        return dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def _activations(graph: Graph, data: Sequence[int], results: int) -> set[int]:
    """The values on the way from the data to the results, leaving out the batch's statistics."""
    to_state, statistics = set(graph.outputs[results:]), set()
    for node in reversed(graph.nodes):
        if to_state.intersection(node.outputs):
            if node.op == "reduce_sum" and 0 in node.options["axes"]:
                statistics.add(node.output)
            elif node.op not in CONTRACTIONS:
                to_state.update(node.operands)

    fed = set(data)
    for node in graph.nodes:
        if fed.intersection(node.operands):
            fed.update(set(node.outputs) - statistics)
    active = fed.intersection(graph.outputs[:results])
    for node in reversed(graph.nodes):
        if active.intersection(node.outputs):
            active.update(fed.intersection(node.operands))
    return active
