"""Building graphs. Every pass reads one graph and builds the next."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jqnn.core import checks
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.graph.dims import Shape, resolve
from jqnn.graph.ir import Graph, Node, Type

Training = Literal["", "weights", "adapters"]  # what will be trained, if anything


class Values:
    """What is known about each numbered value while a model is being rewritten."""

    def __init__(self, training: Training = "") -> None:
        self.training = training
        self.types: list[Type] = []
        self.constants: dict[int, Any] = {}
        self.paths: dict[int, str] = {}  # where in the model a constant came from
        self.formulas: set[int] = set()  # constants that were computed from indices: not weights
        self.sources: dict[int, int] = {}  # for a value that a pass made, the traced one like it
        self.rearranged: dict[int, Node] = {}  # for such a constant, the node that it replaces
        self.products: dict[str, int] = {}  # for each layer, the result of its traced product

    def copy(self) -> "Values":
        """For rewriting a graph in more than one way."""
        copied = Values()
        vars(copied).update({name: copy.copy(held) for name, held in vars(self).items()})
        return copied

    def new(self, shape: Iterable[Any], dtype: Any) -> int:
        self.types.append(Type(tuple(shape), dtype))
        return len(self.types) - 1

    def like(self, value: int, shape: Iterable[Any]) -> int:
        """A new value for the same numbers in another arrangement."""
        new = self.new(shape, self.dtype(value))
        self.stands_for(new, value)
        return new

    def stands_for(self, new: int, old: int) -> None:
        self.sources[new] = self.sources.get(old, old)

    def constant(self, content: Any, path: str = "") -> int:
        qparams = getattr(content, "qparams", content)
        dtype = qparams.format.codes if isinstance(qparams, QParams) else content.dtype
        value = self.new(getattr(content, "shape", ()), dtype)
        self.constants[value] = content
        if path:
            self.paths[value] = path
        return value

    def shape(self, value: int) -> Shape:
        return self.types[value].shape

    def dtype(self, value: int) -> Any:
        return self.types[value].dtype

    def is_float(self, value: int) -> bool:
        """Whether it holds real values. Floats of one byte are codes."""
        dtype = self.dtype(value)
        return bool(jnp.issubdtype(dtype, jnp.floating)) and jnp.dtype(dtype).itemsize > 1

    def is_weight(self, value: int) -> bool:
        return value in self.constants and value not in self.formulas and self.is_float(value)

    def may_be_tied(self, a: int, b: int) -> bool:
        """Whether two weights that are equal now will stay so."""
        return not self.training or self.paths.get(a) == self.paths.get(b)

    def scalar(self, value: int) -> float | None:
        """The number that a constant holds, if it holds just one."""
        content = self.constants.get(value)
        if isinstance(content, np.ndarray) and content.size == 1 and not np.iscomplexobj(content):
            return float(content.reshape(()))
        return None


class Builder:
    """Collects the nodes of a new graph, in which some old values may stand for others."""

    def __init__(self, values: Values) -> None:
        self.values = values
        self.scope = ""
        self._nodes: list[Node] = []
        self._aliases: dict[int, int] = {}
        self._cache: dict[tuple[Any, ...], int] = {}
        self._reshaped_from: dict[int, int] = {}

    def __getitem__(self, value: int) -> int:
        """The value that now stands for `value`."""
        return self._aliases.get(value, value)

    def alias(self, old: int, new: int) -> None:
        self._aliases[old] = self[new]

    def renamed(self, node: Node) -> Node:
        return node.replace(inputs=tuple(v if v is None else self[v] for v in node.inputs))

    def add(self, node: Node) -> None:
        self._nodes.append(self.renamed(node))

    def inline(self, graph: Graph, inputs: Sequence[int]) -> tuple[int, ...]:
        """Add a graph's nodes, and give its results."""
        for inner, outer in zip(graph.inputs, inputs, strict=True):
            self.alias(inner, outer)
        for node in graph.nodes:
            self.add(node)
        return tuple(self[value] for value in graph.outputs)

    def emit(self, op: str, inputs: Sequence[int | None], result: Type, /, **options: Any) -> int:
        output = self.values.new(*result)
        self.add(Node(op, tuple(inputs), (output,), options, self.scope))
        return output

    def reshape(self, value: int, shape: Iterable[Any]) -> int:
        value, shape = self._reshaped_from.get(self[value], self[value]), tuple(shape)
        if shape == self.values.shape(value):
            return value
        result = self._rearranged("reshape", value, shape, shape=shape)
        self._reshaped_from[result] = value
        return result

    def transpose(self, value: int, order: Iterable[int]) -> int:
        value, order = self[value], tuple(map(int, order))
        if list(order) == sorted(order):
            return value
        shape = tuple(self.values.shape(value)[axis] for axis in order)
        return self._rearranged("transpose", value, shape, order=order)

    def _rearranged(self, op: str, value: int, result: Shape, /, **options: Any) -> int:
        """Each rearrangement of a value is made once; that of a constant, right away."""
        key, values = (op, value, *options.values()), self.values
        if key not in self._cache:
            content = values.constants.get(value)
            if isinstance(content, np.ndarray):
                moved = getattr(content, op)(*resolve(tuple(options.values()), {}))
                self._cache[key] = new = values.constant(moved, values.paths.get(value, ""))
                values.rearranged[new] = Node(op, (value,), (new,), options)
            else:
                self._cache[key] = self.emit(
                    op, [value], Type(result, values.dtype(value)), **options
                )
        return self._cache[key]

    def finish(self, inputs: Iterable[int], outputs: Iterable[int]) -> Graph:
        """The graph, without the nodes that nothing needs."""
        results = tuple(self[value] for value in outputs)
        return Graph(tuple(inputs), tuple(self._nodes), results).pruned(has_effects)


def rewrite_each(
    graph: Graph, values: Values, op: str, rule: Callable[[Node, Graph, Values], Node | None]
) -> Graph:
    """Replace each node of `op` with what `rule` gives for it, if anything."""
    builder = Builder(values)
    for node in graph.nodes:
        builder.add((node.op == op and rule(node, graph, values)) or node)
    return builder.finish(graph.inputs, graph.outputs)


def has_effects(node: Node) -> bool:
    nested = (inner for graph in node.subgraphs for inner in graph.nodes)
    return node.options.get("has_effects", False) or any(map(has_effects, nested))


def on_host(array: Any) -> Any:
    """A constant as passes hold it. What has no NumPy form stays as it is."""
    if isinstance(array, QParams | QTensor) or jnp.issubdtype(array.dtype, jax.dtypes.extended):
        return array
    return np.asarray(array)


def on_device(constants: Any) -> Any:
    """Constants as JAX arrays. A NaN among them is a model's marker for bad input, not a fault."""
    with jax.debug_nans(False):
        return jax.tree.map(checks.as_array, constants)
