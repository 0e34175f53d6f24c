"""What a recipe means for the layers that take and give floats, and for embedding tables."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jqnn.graph.builder import Values
from jqnn.graph.passes.layers import layer_path
from jqnn.graph.passes.nested import Site
from jqnn.spec.recipe import Roles

_BYTES = ("int8", "uint8")


class Table(NamedTuple):
    """An embedding table, and every look-up in it."""

    lookups: list[Site]
    head: str | None  # the layer whose weight it also is


class Inventory:
    """The named layers and embedding tables of a trace, at any depth."""

    def __init__(self, sites: Sequence[Site], values: Values) -> None:
        self.layers = {site.node.layer: site for site in sites if site.node.layer}
        self.tables: dict[str, Table] = {}
        names: dict[int, str] = {}
        for site in (site for site in sites if not site.node.layer):
            if (table := site.node.input) not in names:
                head = next((n for n, s in self.layers.items() if _is_tied(s, site)), None)
                path = layer_path(values.paths.get(table, "")) or f"embed_{len(names)}"
                while head is None and (path in self.layers or path in self.tables):
                    path += ":table"
                names[table] = head or path
                self.tables.setdefault(names[table], Table([], head))
            self.tables[names[table]].lookups.append(site)

    @property
    def roles(self) -> Roles:
        layers, untied = list(self.layers), [n for n, t in self.tables.items() if t.head is None]
        heads = [table.head for table in self.tables.values() if table.head is not None]
        entries = {len(self.tables[name].lookups[0].weight) for name in untied}
        for name in layers[-1:]:  # one output for each entry of a table
            site = self.layers[name]
            if site.node.op == "linear" and site.weight.shape[-1] in entries and name not in heads:
                heads.append(name)
        weights = [self.layers[name].weight for name in heads]
        uses = (
            n for n, s in self.layers.items() if any(np.array_equal(s.weight, w) for w in weights)
        )
        return Roles(layers, untied, list(uses))


def is_mixed(settings: Any, site: Site, table: Table | None, shares_weights: bool) -> bool:
    """Whether a layer is beyond the integer ops, which keep codes between layers.

    Entry points can share those ops' weights only where each rounds them to nearest by itself.
    """
    weights, activations = settings.weights, settings.activations
    return (
        any(each.is_nested for each in (site, *(table.lookups if table else ())))
        or activations.mode != "static"
        or settings.rescale != "none"
        or weights.granularity == "block"
        or not (weights.dtype in _BYTES and activations.dtype in _BYTES)
        or (shares_weights and (table is not None or weights.rounding == "gptq"))
    )


def needs_data(settings: Any) -> bool:
    """Whether a mixed layer looks at its inputs."""
    return has_ranges(settings) or settings.rescale != "none" or settings.correct_bias


def has_ranges(settings: Any) -> bool:
    """Whether poor calibration data would spoil a mixed layer."""
    return settings.activations.mode == "static" or settings.weights.rounding == "gptq"


def _is_tied(layer: Site, lookup: Site) -> bool:
    return layer.node.op == "linear" and np.array_equal(layer.weight.T, lookup.weight)
