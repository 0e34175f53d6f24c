"""Locating a plan's layers and tables in another trace of the model, at any depth of loops.

That trace has other sizes, and may be in training mode. In both, a product is identified by the
parameters that reach one of its operands, and a table by the ops that compute it from them.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jqnn._util import without_steps
from jqnn.graph import control
from jqnn.graph.builder import Values
from jqnn.graph.control import reached, steps_between
from jqnn.graph.dims import is_fixed
from jqnn.graph.ir import Graph, Node
from jqnn.graph.passes.embeddings import table_of
from jqnn.graph.run import FOREIGN, inputs_of, steps_of
from jqnn.graph.sites import Site
from jqnn.ptq.plan import Plan

_PRODUCTS = ("conv", "dot", "ragged_dot")


class TracedCall(NamedTuple):
    """One trace of the model. Its inputs are the model's leaves, a key and the data."""

    graph: Graph
    names: "TraceIndex"
    data: Sequence[int]
    leaves: Sequence[int]
    results: int  # how many of its outputs are no new state
    structure: Any  # of the results and the new state


class TraceIndex:
    """One trace's products and weights, under keys that are the same in other traces.

    `leaves` are the values of the model's parameters, and then of its state. `formulas` numbers
    each sequence of ops from them to a weight. Share it between traces to compare them.
    """

    def __init__(
        self,
        graph: Graph,
        values: Values,
        data: Iterable[int],
        leaves: Sequence[int],
        trained: int,
        formulas: Mapping[Any, int],
    ) -> None:
        self.values, self.formulas = values, dict(formulas)
        self.from_data = reached(data, steps_between(control.edges(graph)))
        self.products: dict[Any, Node] = {}
        self.formula_of: dict[int, int] = {leaf: ~at for at, leaf in enumerate(leaves)}
        self._made_of = {leaf: frozenset([at]) for at, leaf in enumerate(leaves[:trained])}
        # For each key less its count, the parameters that reach the other operand at each use.
        self.uses: dict[Any, list[frozenset[int]]] = {}
        self._visit(graph)

    def find(self, key: Any, uses: Sequence[frozenset[int]]) -> Node | None:
        """The product that had this key and these `uses` in another trace, or None if in doubt."""
        own = self.uses.get(key[:-1], [])
        if len(own) == len(uses):
            return self.products[key]
        shared = [at for at, other in enumerate(own) if other in uses]
        is_same = [own[at] for at in shared] == list(uses)
        return self.products[*key[:-1], shared[key[-1]]] if is_same else None

    def _visit(self, graph: Graph) -> None:
        for node in graph.nodes:
            sources = [self._made_of.get(value, frozenset()) for value in node.operands]
            if node.op in control.OPS:
                sources += self._enter(node)
            elif self.from_data.isdisjoint(node.operands):
                self._name_formula(node)
            if node.op in _PRODUCTS:
                sources = self._name_product(node, sources)
            self._made_of.update(dict.fromkeys(node.outputs, frozenset().union(*sources)))

    def _enter(self, node: Node) -> Iterator[frozenset[int]]:
        for body, positions in control.bindings(node):
            for position, inner in zip(positions, body.inputs, strict=True):
                self._made_of[inner] = self._made_of.get(
                    outer := node.operands[position], frozenset()
                )
                if position < control.carried(node).start and outer in self.formula_of:
                    self.formula_of[inner] = self.formula_of[outer]
            self._visit(body)
            yield from (self._made_of.get(value, frozenset()) for value in body.outputs)

    def _name_formula(self, node: Node) -> None:
        operands = tuple(map(self.formula_of.get, node.operands))
        options = node.options["primitive"] if node.op == FOREIGN else repr(node.options)
        for index, value in enumerate(node.outputs):
            key = node.op, options, operands, index, self.values.shape(value)
            self.formula_of[value] = self.formulas.setdefault(key, len(self.formulas))

    def _name_product(self, node: Node, sources: list[frozenset[int]]) -> list[frozenset[int]]:
        """Index a product. Return only its weight's sources, so that earlier ones do not count."""
        is_weight = [value not in self.from_data for value in node.operands]
        for side in (0, 1):
            key = node.op, side, is_weight[side], sources[side]
            uses = self.uses.setdefault(key, [])
            self.products[*key, len(uses)] = node
            uses.append(sources[1 - side])
        return [own for own, counts in zip(sources, is_weight, strict=True) if counts]


class LayerLocation(NamedTuple):
    key: Any  # among `TraceIndex.products`
    uses: Sequence[frozenset[int]]
    weight_side: int | None  # None if the data picks its weight, or it has none
    shape: tuple[int, ...] | None  # of its weight at one step
    # Among the scans around it, from the outside, those that the plan has unrolled with their
    # lengths, and those that step through its parameters.
    unrolled: Mapping[int, int]
    stacked: tuple[int, ...]


class TableLocation(NamedTuple):
    name: str
    moves: tuple[Node, ...]  # from the traced value to the table


class Locations:
    """`layers` has the sites that are wanted, by their names without steps."""

    def __init__(self, plan: Plan, names: TraceIndex, wanted: Iterable[str]) -> None:
        traced, sites = plan.planner.traced, plan.planner.sites.layers
        values, self.formulas = traced.values, names.formulas
        keys = {(node.output, key[1]): key for key, node in names.products.items()}
        scans = dict(_scans_around(traced.graph, ()))
        self.layers: dict[str, LayerLocation] = {}
        for name in dict.fromkeys(map(without_steps, wanted)):
            site = sites[name]
            result = values.products.get(name, site.node.output)
            side = _weight_side(site, names.products[keys[result, 1]], names)
            steps = [control.step_of(scan) for scan in scans[site.node.output]]
            lengths = (scan.options["length"] for scan in scans[site.node.output])
            self.layers[name] = LayerLocation(
                key := keys[result, 1 if side is None else side],
                names.uses[key[:-1]],
                side,
                None if site.weight is None else site.weight.shape[len(site.steps) :],
                {at: n for at, n in enumerate(lengths) if steps[at] in plan.unrolled},
                tuple(steps.index(s) for s in steps_of(site.node) if s not in plan.unrolled),
            )
        tables = {table.value: name for name, table in plan.tables.items()}
        for node in plan.graph.nodes:
            if node.outputs and (head := plan.placement.tables.get(node.output)) is not None:
                tables[table_of(node, plan.traced.values) or node.input] = head.layer
        self.tables = dict(_table(name, value, values, names) for value, name in tables.items())


def _scans_around(graph: Graph, scans: tuple[Node, ...]) -> Iterator[tuple[int, tuple[Node, ...]]]:
    for node in graph.nodes:
        yield from ((value, scans) for value in node.outputs)
        for body, _ in control.bindings(node) if node.op in control.OPS else ():
            yield from _scans_around(body, (*scans, node) if node.op == "scan" else scans)


def _weight_side(site: Site, product: Node, names: TraceIndex) -> int | None:
    if site.weight is None or (product.op == "dot" and "route" in inputs_of(site.node)):
        return None

    def is_weight(side: int) -> bool:
        shape: tuple = names.values.shape(value := product.operands[side])
        is_alike = is_fixed(shape) and np.prod((*site.steps, *shape)) == site.weight.size
        return is_alike and value not in names.from_data

    return int(is_weight(1) or not is_weight(0))


def _table(name: str, value: int, values: Values, names: TraceIndex) -> tuple[int, TableLocation]:
    moves: tuple[Node, ...] = ()
    while (source := values.sources.get(value, value)) not in names.formula_of:
        if value not in values.rearranged:
            break
        moves, value = (values.rearranged[value], *moves), values.rearranged[value].input
    if source not in names.formula_of or values.shape(source) != values.shape(value):
        raise ValueError(
            f"training cannot follow the table {name!r} back to the model's parameters. "
            f"Leave it float with the rule {{match: {name!r}, skip: true}}"
        )
    return names.formula_of[source], TableLocation(name, moves)
