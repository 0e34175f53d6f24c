"""The sites of a float graph: each product of two operands and each look-up, at any depth."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jqnn._util import digest, with_steps, without_steps
from jqnn.graph import control
from jqnn.graph.builder import Values
from jqnn.graph.ir import Graph, Node
from jqnn.graph.passes.embeddings import is_embedding, is_row_lookup, table_of
from jqnn.graph.passes.fixed import is_fixed_matrix
from jqnn.graph.passes.layers import own_name
from jqnn.graph.run import inputs_of, steps_of
from jqnn.spec.rules import Roles


class Site(NamedTuple):
    node: Node
    weight: (
        Any  # an array with a leading axis for each step. None if both operands are activations.
    )
    steps: tuple[int, ...]  # the lengths of the scans that step through its parameters
    is_nested: bool  # in a loop or branch, as the model was written
    is_repeated: bool  # whether one call of the model may run a step more or less than once

    @property
    def uses(self) -> dict[str, tuple[int, ...]]:
        """Each of its steps, by the name that a rule can match."""
        return {with_steps(self.node.layer, at): at for at in np.ndindex(self.steps)}


class Table(NamedTuple):
    """An embedding table, and every node that reads it."""

    value: int
    lookups: list[Site]
    head: str | None  # the layer whose weight it also is


class Sites:
    """The layers and tables of a graph by name, in the order in which they first run.

    A product of two activations counts as a layer, though only `with_products` names it in a graph.
    If it `is_flat`, the steps of an unrolled scan count as if they had been written out.
    """

    def __init__(self, graph: Graph, values: Values, is_flat: bool = False) -> None:
        self._is_flat = is_flat
        self._values, self._names = values, Counter(node.layer for node in graph.walk())
        found = list(self._within(graph, {}, ()))
        self.layers = {site.node.layer: site for site in found if site.node.layer}
        self.tables: dict[str, Table] = {}
        self.other_lookups: list[int] = []  # their results. They read masks and the like.
        names: dict[int, str] = {}
        for site in found:
            table = None if site.node.layer else table_of(site.node, values)
            if table is None or not is_embedding(site.node, graph, values):
                self.other_lookups += site.node.outputs if table is not None else ()
                continue
            if table not in names:
                head = next((n for n, s in self.layers.items() if self._is_tied(s, table)), None)
                path = own_name(site.node, table, values)
                is_part = any(name.startswith(f"{path}/") for name in self.layers)
                if not path or (is_part and table not in values.paths):
                    path = f"{path}/embed_{len(names)}".lstrip("/")
                while head is None and (path in self.layers or path in self.tables):
                    path += ":table"
                names[table] = head or path
                self.tables.setdefault(names[table], Table(table, [], head))
            self.tables[names[table]].lookups.append(site)
        self.digest = functools.cache(lambda name, at: digest(self.layers[name].weight[at].T))

    @functools.cached_property
    def roles(self) -> Roles:
        layers = [site for site in self.layers.values() if site.weight is not None]
        untied = {name: table for name, table in self.tables.items() if table.head is None}
        heads = [self.layers[name].weight for name in self.tables.keys() - untied.keys()]
        lookups = (site for table in untied.values() for site in table.lookups)
        entries = {len(site.weight) for site in lookups if is_row_lookup(site.node, self._values)}
        # A last layer with one output for each entry of a table is a head too.
        last = (site for site in layers[-1:] if site.node.op == "linear")
        heads += [site.weight for site in last if site.weight.shape[-1] in entries]
        scoring = [site for site in layers if any(np.array_equal(site.weight, w) for w in heads)]
        products = [site for site in self.layers.values() if site.weight is None]
        names = (
            [use for site in some for use in site.uses] for some in (layers, scoring, products)
        )
        weighted, scorers, others = names
        return Roles(weighted, list(untied), scorers, others, functools.cache(self._is_fixed))

    def _is_tied(self, layer: Site, table: int) -> bool:
        is_matrix = layer.node.op == "linear" and not layer.steps
        is_equal = is_matrix and np.array_equal(layer.weight.T, self._values.constants[table])
        return is_equal and self._values.may_be_tied(layer.node.operands[1], table)

    def _is_fixed(self, use: str) -> bool:
        site = self.layers.get(use) or self.layers[without_steps(use)]
        return is_fixed_matrix(site.node, self._values)

    def _within(
        self, graph: Graph, lengths: Mapping[Any, Any], loops: tuple[Any, ...]
    ) -> Iterator[Site]:
        values, near = self._values, next((node for node in graph.nodes if node.layer), None)
        for node in graph.nodes:
            near, weight = node if node.layer else near, None
            if node.layer:
                weight = values.constants[inputs_of(node)["weight"]]
            elif (table := table_of(node, values)) is not None:
                weight = values.constants[table]
            elif _is_product(node, values):
                node = self._named(node, graph, near)
            if node.layer or weight is not None:
                steps = steps_of(node)
                is_step = node.layer != without_steps(node.layer)
                is_nested = bool(loops) or (is_step and not self._is_flat)
                is_repeated = not set(loops) <= set(steps)
                yield Site(
                    node, weight, tuple(map(lengths.__getitem__, steps)), is_nested, is_repeated
                )
            for body, _ in control.bindings(node) if node.op in control.OPS else ():
                step = control.step_of(node)
                inner = {**lengths, step: node.options.get("length")}
                yield from self._within(body, inner, (*loops, step))

    def _named(self, product: Node, graph: Graph, near: Node | None) -> Node:
        """It takes its place in the model, and its steps, from the layer before it."""
        layer = near.layer if near else ""
        base = without_steps(layer)
        name, step = base[: base.rfind("/") + 1] + "product", layer[len(base) :]
        count = self._names[name + step]
        self._names[name + step] += 1

        def unwidened(value: int) -> int:
            source = graph.producers.get(value)
            is_cast = source is not None and source.op == "convert"
            return (
                source.input
                if source and is_cast and self._values.dtype(source.input) == np.int8
                else value
            )

        inputs = (*map(unwidened, product.operands), *(steps_of(near) if near else ()))
        return product.replace(inputs=inputs, layer=name + f":{count}" * bool(count) + step)


def with_products(graph: Graph, sites: Mapping[str, Site]) -> Graph:
    """The graph in which those of the `sites` that multiply two activations are layers."""
    named = {site.node.outputs: site.node for site in sites.values() if site.weight is None}
    return control.map_nodes(graph, lambda node: named.get(node.outputs, node))


def _is_product(node: Node, values: Values) -> bool:
    are_activations = (values.is_float(v) and v not in values.constants for v in node.operands)
    return node.op == "dot" and bool(node.options["axes"][0][0]) and all(are_activations)
