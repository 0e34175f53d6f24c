"""A float `QModel`, such as an imported one, as a model to quantize."""

from collections.abc import Sequence
from typing import Any

import jax

from jqnn.core.qtensor import QTensor
from jqnn.graph.ir import Node
from jqnn.graph.qmodel import QModel, parts
from jqnn.graph.run import Runner
from jqnn.graph.trace import Traceable, symbolic_shapes
from jqnn.kernels.pool import Pooling, plain_window_max


class _Plain(Runner):
    """Writes each op so that tracing finds it again."""

    def call(self, node: Node, arguments: Sequence[Any]) -> list[Any]:
        with jax.named_scope(node.scope or node.op):
            if node.op == "max_pool" and not isinstance(arguments[0], QTensor):
                return [plain_window_max(arguments[0], Pooling(*self.options(node)["pooling"]))]
            return super().call(node, arguments)


def float_traceable(qmodel: QModel) -> Traceable:
    """Its layers keep their names, and its sizes stay as open as they are."""
    (program, constants), layers = parts(qmodel), qmodel.layers.values()
    if coded := [layer.name for layer in layers if isinstance(layer.weight, QTensor)]:
        raise ValueError(
            f"the model is already quantized: its layer {coded[0]!r} has integer weights. "
            "Give the float model"
        )
    signature = program.signature
    names = {node.operands[1]: node.layer for node in reversed(program.graph.nodes) if node.layer}

    def apply(weights: Sequence[Any], *args: Any) -> Any:
        inputs = signature.leaves(args)
        sizes = signature.sizes([x.shape for x in inputs])
        runner = _Plain({**constants, **dict(zip(names, weights, strict=True))}, sizes)
        return signature.results.unflatten(runner.run(program.graph, *inputs))

    weights, paths = [constants[v] for v in names], [f"{name}/kernel" for name in names.values()]
    return Traceable(apply, weights, paths, sizes=symbolic_shapes(signature))
