"""Running a graph."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import jax

from jqnn.core import checks
from jqnn.core.qparams import QParams, is_uniform
from jqnn.core.qtensor import QTensor, member
from jqnn.graph.dims import Sizes, resolve
from jqnn.graph.ir import Graph, Node
from jqnn.graph.ops.arrays import ARRAY_OPS
from jqnn.graph.ops.data_movement import DATA_MOVEMENT_OPS, move
from jqnn.graph.ops.float_io import FLOAT_IO_OPS, rounded_operands
from jqnn.graph.ops.integer import INTEGER_OPS
from jqnn.graph.ops.keys import RANDOM_OPS
from jqnn.graph.ops.op import Kind, Op
from jqnn.graph.ops.special import MATH_OPS
from jqnn.ops.products.float_io import Parameters

# A primitive that jqnn has no op for. It runs through its `call`, but cannot be saved.
FOREIGN = "foreign"

OPS = MappingProxyType(
    {
        **ARRAY_OPS,
        **INTEGER_OPS,
        **MATH_OPS,
        **FLOAT_IO_OPS,
        **DATA_MOVEMENT_OPS,
        **RANDOM_OPS,
        FOREIGN: Op(lambda *inputs, call, params, **_: call(inputs, params)),
    }
)

Watcher = Callable[[Node, list[Any], list[Any]], None]


def calling(function: Callable[..., Any]) -> dict[str, Any]:
    """The options of a foreign node that gives `function(*inputs)`."""
    return {"call": lambda inputs, _: [function(*inputs)], "params": ()}


def kind(node: Node) -> Kind:
    return OPS[node.op].kind


def mixed_axes(node: Node, rank: int) -> list[int]:
    """The axes of its first input along which values mix or move."""
    along = OPS[node.op].along or OPS.get(node.base, OPS[node.op]).along
    return list(along(node.options, rank) if along else range(rank))


def inputs_of(node: Node) -> dict[str, int]:
    """The values that a product reads, by their names."""
    pairs = zip(OPS[node.op].inputs, node.inputs, strict=False)
    return {name: value for name, value in pairs if value is not None}


def steps_of(node: Node) -> tuple[Any, ...]:
    """The values that say at which step of each scan a product is."""
    names = OPS[node.op].inputs
    return node.inputs[len(names) :] if names else ()


def at_step(node: Node, arguments: Sequence[Any]) -> dict[str, Any]:
    """A product's arguments by name, with the parameters of the step that it is at."""
    names = OPS[node.op].inputs
    named = dict(zip(names, arguments, strict=False))
    own = [name for name in names if name in Parameters._fields]
    for step in arguments[len(names) :]:
        named.update(zip(own, member(map(named.get, own), step), strict=True))
    return named


def has_static_range(node: Node) -> bool:
    """Whether it rounds floats to codes whose range is fixed."""
    return node.op == "quantize" or not inputs_of(node).keys().isdisjoint(
        ("input_range", "other_range")
    )


def static_operands(
    node: Node, arguments: Sequence[Any], options: Any
) -> list[tuple[Any, QParams]]:
    """The floats that a node rounds to a fixed range, each with the parameters of its codes."""
    if node.op == "quantize":
        return [(arguments[0], arguments[1])]
    pairs = rounded_operands(at_step(node, arguments), **options) if has_static_range(node) else []
    return [(x, q.qparams) for x, q in pairs if isinstance(q, QTensor) and checks.is_float(x)]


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
        self._constants, self.sizes = constants, sizes
        self._prepared, self._watch = prepared or {}, watch

    def watched(self, watch: Watcher) -> "Runner":
        return Runner(self._constants, self.sizes, self._prepared, watch)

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
        if op.kind is Kind.DATA_MOVEMENT and isinstance(arguments[0], QTensor):
            return move(node.op, arguments[0], arguments[1:], options)
        if steps_of(node):

            def run() -> Any:
                return self._results(node, list(at_step(node, arguments).values()), options)

            # The backward pass picks the step's weight again, or the scan would stack a copy.
            is_traced = op.holds_rows and checks.is_traced(arguments[-1])
            return jax.checkpoint(run, prevent_cse=False)() if is_traced else run()
        return self._results(node, arguments, options)

    def _results(self, node: Node, arguments: Sequence[Any], options: Any) -> list[Any]:
        op = OPS[node.op]
        if op.prepare is not None:
            arguments = [self._prepared.get(node.output), *arguments]
        results = op.run(*arguments, **options)
        return results if isinstance(results, list) else [results]

    def options(self, node: Node) -> dict[str, Any]:
        return {name: self._bound(option) for name, option in node.options.items()}

    def _bound(self, option: Any) -> Any:
        if isinstance(option, Graph):
            return functools.partial(self.run, option)
        if type(option) is tuple:
            return tuple(map(self._bound, option))
        return resolve(option, self.sizes)


def prepare_all(graph: Graph, constants: Mapping[Any, Any], sizes: Sizes) -> dict[int, Any]:
    """Each node's multipliers and folded biases, so that calls need not compute them."""
    runner, prepared = Runner(constants, sizes), {}
    # Tensors whose uniform parameters are constants, even though their codes are not.
    quantized: dict[Any, QTensor] = {}
    for node in graph.nodes:
        op, out = OPS[node.op], constants.get(node.inputs[-1] if node.inputs else None)
        is_known = isinstance(out, QParams) and is_uniform(out)
        if op.prepare is not None and (is_known or node.inputs[-1] is None):
            tensors = node.operands[: 2 if node.op == "q.add" else 1]
            others = node.operands[len(tensors) :]
            if quantized.keys() >= set(tensors) and constants.keys() >= set(others):
                arguments = (quantized.get(v, constants.get(v)) for v in node.inputs)
                prepared[node.output] = op.prepare(*arguments, **runner.options(node))
        if op.kind is Kind.INTEGER and is_known:
            quantized[node.output] = QTensor.tree_unflatten(None, (None, out))
        elif (
            op.kind is Kind.DATA_MOVEMENT or node.op in ("q.pad", "q.relu", "q.join")
        ) and node.input in quantized:
            quantized.update(dict.fromkeys(node.outputs, quantized[node.input]))
    return prepared
