"""Tracing a float `QModel`, such as an imported one, in order to quantize it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jqnn.core.qtensor import QTensor
from jqnn.graph.ir import Node
from jqnn.graph.run import Runner
from jqnn.kernels.pool import Pooling, plain_window_max
from jqnn.model.qmodel import QModel, parts


class _Plain(Runner):
    """Writes each op so that tracing finds it again."""

    def call(self, node: Node, arguments: Sequence[Any]) -> list[Any]:
        with jax.named_scope(node.scope or node.op):
            if node.op == "max_pool" and not isinstance(arguments[0], QTensor):
                return [plain_window_max(arguments[0], Pooling(*self.options(node)["pooling"]))]
            if node.op == "fma":
                return [arguments[0] * arguments[1] + arguments[2]]
            return super().call(node, arguments)


def as_function(qmodel: QModel) -> tuple[Callable[..., Any], dict[str, dict[str, Any]]]:
    """`apply(weights, *args)`, and the weights under their layers' names."""
    (program, constants), layers = parts(qmodel), qmodel.layers.values()
    if quantized := [layer.name for layer in layers if isinstance(layer.weight, QTensor)]:
        raise ValueError(
            f"the model is already quantized: its layer {quantized[0]!r} has integer weights. "
            "Give the float model"
        )
    signature, weights = program.signature, dict[str, dict[str, Any]]()
    places = {
        value: (node.layer, part)
        for node in reversed(program.graph.nodes)
        for part, value in zip(("kernel", "bias"), node.operands[1:], strict=False)
        if node.layer and value in constants
    }
    for value, (name, part) in places.items():
        weights.setdefault(name, {})[part] = constants[value]

    def apply(weights: dict[str, dict[str, Any]], *args: Any) -> Any:
        inputs = signature.leaves(args)
        given = {value: weights[name][part] for value, (name, part) in places.items()}
        runner = _Plain({**constants, **given}, signature.sizes([x.shape for x in inputs]))
        return signature.results.unflatten(runner.run(program.graph, *inputs))

    return apply, weights
