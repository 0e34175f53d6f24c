"""Running a graph."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from jqnn.core.qtensor import QTensor
from jqnn.graph.array_ops import ARRAY_OPS
from jqnn.graph.dims import Sizes, resolve
from jqnn.graph.integer_ops import INTEGER_OPS
from jqnn.graph.ir import Graph, Node
from jqnn.graph.op import Kind, Op

# A primitive that jqnn has no op for. It runs through its `call`, but cannot be saved.
FOREIGN = "foreign"

OPS = MappingProxyType(
    {
        **ARRAY_OPS,
        **INTEGER_OPS,
        FOREIGN: Op(lambda *inputs, call, params, **_: call(inputs, params)),
    }
)

Watcher = Callable[[Node, list[Any], list[Any]], None]


def kind(node: Node) -> Kind:
    return OPS[node.op].kind


class Runner:
    """Runs graphs over one set of constants and sizes.

    `prepared` holds the results of `prepare` by the node's output; any that are missing are
    computed on the way. `watch` sees each node with its inputs and results.
    """

    def __init__(
        self,
        constants: Mapping[int, Any],
        sizes: Sizes,
        prepared: Mapping[int, Any] | None = None,
        watch: Watcher | None = None,
    ) -> None:
        self._constants, self._sizes = constants, sizes
        self._prepared, self._watch = prepared or {}, watch

    def run(self, graph: Graph, *inputs: Any) -> list[Any]:
        known = {value: self._constants[value] for value in graph.constants}
        known.update(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            arguments = [None if value is None else known[value] for value in node.inputs]
            results = self.call(node, arguments)
            known.update(zip(node.outputs, results, strict=True))
            if self._watch is not None:
                self._watch(node, arguments, results)
        return [known[value] for value in graph.outputs]

    def call(self, node: Node, arguments: Sequence[Any]) -> list[Any]:
        op, options = OPS[node.op], self.options(node)
        if op.kind is Kind.MOVE and isinstance(arguments[0], QTensor):
            q, *rest = arguments
            return [QTensor(codes, q.qparams) for codes in self.call(node, [q.values, *rest])]
        if op.prepare is not None:
            is_ready = node.output in self._prepared
            plan = self._prepared[node.output] if is_ready else op.prepare(*arguments, **options)
            arguments = [plan, *arguments]
        results = op.run(*arguments, **options)
        return results if isinstance(results, list) else [results]

    def options(self, node: Node) -> dict[str, Any]:
        return {name: self._bound(option) for name, option in node.options.items()}

    def _bound(self, option: Any) -> Any:
        if isinstance(option, Graph):
            return functools.partial(self.run, option)
        if type(option) is tuple:
            return tuple(map(self._bound, option))
        return resolve(option, self._sizes)


def prepare_all(graph: Graph, constants: Mapping[int, Any], sizes: Sizes) -> dict[int, Any]:
    """Each node's multipliers and folded biases, so that calls need not compute them."""
    runner, prepared = Runner(constants, sizes), {}
    # A tensor's parameters are constants even though its codes are not.
    known: dict[int | None, Any] = dict(constants.items())
    for node in graph.nodes:
        op, arguments = OPS[node.op], [known.get(value) for value in node.inputs]
        if op.prepare is not None:
            prepared[node.output] = op.prepare(*arguments, **runner.options(node))
        if op.kind is Kind.INTEGER and arguments[-1] is not None:
            known[node.output] = QTensor.tree_unflatten(None, (None, arguments[-1]))
        elif op.kind is Kind.MOVE or node.op == "q.pad":
            known.update(dict.fromkeys(node.outputs, arguments[0]))
    return prepared
