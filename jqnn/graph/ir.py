"""The graph: nodes that call ops on numbered values.

A value is an array, a `QTensor` or a `QParams`. One that no input or node defines is a constant,
which the graph's owner holds. Graphs are immutable, and compare and hash by structure.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from jqnn.graph.dims import Shape


class Type(NamedTuple):
    shape: Shape
    dtype: Any

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclasses.dataclass(frozen=True)
class Node:
    """One call of an op. An option is a number, a string, a `Dim`, a `Graph` or a tuple of them."""

    op: str
    inputs: tuple[int | None, ...]  # None stands for an absent optional input
    outputs: tuple[int, ...]
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)
    scope: str = ""  # the name stack where it was traced
    layer: str = ""  # its name, if it has weights
    why_float: str = ""

    @property
    def base(self) -> str:
        """The op, whichever numbers it runs on: "conv" for "q.conv" and "mixed.conv" too."""
        return self.op.rpartition(".")[2]

    @property
    def operands(self) -> tuple[int, ...]:
        return tuple(value for value in self.inputs if value is not None)

    @property
    def input(self) -> int:
        return self.operands[0]

    @property
    def output(self) -> int:
        return self.outputs[0]

    @property
    def subgraphs(self) -> tuple["Graph", ...]:
        flat = [v for o in self.options.values() for v in (o if type(o) is tuple else (o,))]
        return tuple(value for value in flat if isinstance(value, Graph))

    def replace(self, **changes: Any) -> "Node":
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True)
class Graph:
    """Nodes in an order in which they can run. A subgraph sees only its inputs and constants."""

    inputs: tuple[int, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.inputs, tuple(node.outputs for node in self.nodes), self.outputs))

    @functools.cached_property
    def producers(self) -> Mapping[int, Node]:
        return {value: node for node in self.nodes for value in node.outputs}

    @functools.cached_property
    def positions(self) -> Mapping[int, int]:
        """The index of the node that defines each value."""
        return {value: i for i, node in enumerate(self.nodes) for value in node.outputs}

    @functools.cached_property
    def readers(self) -> Mapping[int, list[Node | None]]:
        """Each reading of each value. None stands for the graph's caller."""
        readers: dict[int, list[Node | None]] = defaultdict(list)
        for node in self.nodes:
            for value in node.operands:
                readers[value].append(node)
        for value in self.outputs:
            readers[value].append(None)
        return readers

    @functools.cached_property
    def constants(self) -> frozenset[int]:
        """The values that it or its subgraphs read but do not define."""
        read = {*self.outputs, *(value for node in self.nodes for value in node.operands)}
        nested = (graph.constants for node in self.nodes for graph in node.subgraphs)
        return frozenset(read.difference(self.inputs, self.producers)).union(*nested)

    @functools.cached_property
    def from_inputs(self) -> frozenset[int]:
        """The values that depend on the inputs' contents, and not only on their sizes."""
        found = set(self.inputs)
        for node in self.nodes:
            found.update(() if found.isdisjoint(node.operands) else node.outputs)
        return frozenset(found)

    def sole_reader(self, value: int) -> Node | None:
        """The node that reads `value`, if nothing else does."""
        readers = self.readers.get(value, [])
        return readers[0] if len(readers) == 1 else None

    def pruned(self, is_kept: Callable[[Node], bool] = lambda node: False) -> "Graph":
        """Without the nodes that the outputs do not need."""
        needed, nodes = set(self.outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs) or is_kept(node):
                needed.update(node.operands)
                nodes.append(node)
        return Graph(self.inputs, tuple(reversed(nodes)), self.outputs)

    def giving(self, outputs: Iterable[int]) -> "Graph":
        return Graph(self.inputs, self.nodes, tuple(outputs))

    def renumbered(self, number: Callable[[int], int]) -> "Graph":
        """With other numbers for its values, which are asked for as they first appear."""

        def numbers(values: Iterable[Any]) -> tuple[Any, ...]:
            return tuple(value if value is None else number(value) for value in values)

        def option(item: Any) -> Any:
            if isinstance(item, Graph):
                return item.renumbered(number)
            return tuple(map(option, item)) if type(item) is tuple else item

        inputs, nodes = numbers(self.inputs), []
        for node in self.nodes:
            options = {name: option(node.options[name]) for name in sorted(node.options)}
            places = {"inputs": numbers(node.inputs), "outputs": numbers(node.outputs)}
            nodes.append(node.replace(options=options, **places))
        return Graph(inputs, tuple(nodes), numbers(self.outputs))

    def walk(self) -> Iterator[Node]:
        """Every node, those of subgraphs included."""
        for node in self.nodes:
            yield node
            for graph in node.subgraphs:
                yield from graph.walk()
