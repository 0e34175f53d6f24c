"""Matching a quantized model with its float original, layer by layer."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.linalg import norm

from jqnn._util import warn
from jqnn.core.convert import dequantize, fake_quantize
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.frontend.models import TrainingModeError
from jqnn.frontend.shapes import Tracer
from jqnn.frontend.trace import Traceable, Traced
from jqnn.graph import trees
from jqnn.graph.ir import Graph, Node
from jqnn.graph.signature import argument_names
from jqnn.model.layers import kernel_shape
from jqnn.model.qmodel import QModel, parts
from jqnn.ptq.equalize import divided_by_input, like_quantized

# Error-compensating rounding moves weights by about a step. Another checkpoint moves them further,
# and the weights of another training run point elsewhere altogether.
_MOST_STEPS, _MOST_CHANGE, _LEAST_COSINE = 2.0, 0.1, 0.5


class MismatchError(ValueError):
    def __init__(self, evidence: str) -> None:
        super().__init__(
            f"model and qmodel do not belong together: {evidence}. "
            "Pass the model and its weights just as they were when it was quantized"
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Pair:
    """One layer in both graphs, and what the quantized one holds."""

    exact: Node
    quantized: Node
    weight: Any
    bias: Any
    input_qparams: QParams | None
    output_qparams: QParams | None
    input_gain: Any = None


@dataclasses.dataclass(frozen=True)
class Paired:
    """The float model in the units of the quantized one, and with its order of leaves."""

    graph: Graph
    constants: Mapping[int, Any]
    layers: Sequence[Pair]
    output_order: Sequence[int]  # restores the float model's order, in which the first is special


class Pairing:
    """Traces the float model with the quantized one's open sizes, which gives the same layers."""

    def __init__(self, model: Traceable, qmodel: QModel) -> None:
        self._model, self._qmodel = model, qmodel
        self._program, self._constants = parts(qmodel)
        self._tracer: Tracer | None = None

    def leaves(self, index: int, args: tuple[Any, ...]) -> list[Any]:
        """A batch's arrays in the quantized model's order, once both models are seen to take it."""
        signature = self._program.signature
        try:
            leaves = signature.leaves(args)
            signature.sizes([leaf.shape for leaf in leaves])
        except (TypeError, ValueError) as error:
            has_extra = len(args) > len(signature.arguments.children())
            hint = ". To drop labels, pass inputs=lambda batch: batch[0]" if has_extra else ""
            raise type(error)(f"batch {index} does not fit qmodel: {error}{hint}") from None

        def like_args(items: Sequence[Any]) -> Any:
            order = _order(signature.names, argument_names(args))
            return jax.tree.unflatten(jax.tree.structure(args), [items[place] for place in order])

        if self._tracer is None:
            shapes = like_args([", ".join(map(str, t.shape)) for t in signature.types])
            self._tracer = Tracer(self._model, shapes, [c.text for c in signature.constraints])
        try:
            self._tracer.for_batch(index, like_args(leaves))
        except ValueError as error:
            if self._tracer.traced is not None or isinstance(error, TrainingModeError):
                raise
            raise MismatchError(f"qmodel takes batch {index}, but {error}".rstrip(".")) from error
        return leaves

    def paired(self) -> Paired:
        """The pairs, after the first call of `leaves`."""
        traced: Any = self._tracer and self._tracer.traced
        self._require_same_layers(traced)
        bodies = (body for node in traced.graph.nodes for body in node.subgraphs)
        if inner := [node.layer for body in bodies for node in body.walk() if node.layer]:
            warn(f"the report leaves out {_some(inner)}, inside a loop or branch. See sensitivity")
        try:
            traced = like_quantized(traced, self._qmodel)
        except ValueError as error:
            raise MismatchError(str(error)) from None
        graph, exact = traced.graph, _layers(traced.graph)
        pairs = [self._pair(exact[name], n) for name, n in _layers(self._program.graph).items()]
        _check_weights(pairs, traced.values.constants)

        # Saving turns a class into a dict, whose leaves come in another order.
        signatures = traced.signature, self._program.signature
        own, other = (trees.leaf_names(trees.skeleton(s.results)) for s in signatures)
        if sorted(own) != sorted(other):
            raise MismatchError(
                f"model returns {signatures[0].results}, qmodel {signatures[1].results}"
            )
        inputs = tuple(graph.inputs[i] for i in _order(*(s.names for s in signatures)))
        outputs = tuple(graph.outputs[i] for i in _order(own, other))
        graph = Graph(inputs, graph.nodes, outputs)
        return Paired(graph, traced.values.constants, pairs, _order(other, own))

    def _require_same_layers(self, traced: Traced) -> None:
        exact, quantized = _layers(traced.graph), _layers(self._program.graph)
        if exact.keys() != quantized.keys():
            sides = (("model", exact, quantized), ("qmodel", quantized, exact))
            extra = [(side, [n for n in own if n not in other]) for side, own, other in sides]
            raise MismatchError(
                ", and ".join(f"only {side} has {_some(names)}" for side, names in extra if names)
            )
        for name, node in exact.items():
            held = kernel_shape(quantized[name], self._held(quantized[name], 1).shape)
            shapes = traced.values.shape(node.operands[1]), held
            if shapes[0] != shapes[1]:
                raise MismatchError(
                    f"the weight of layer {name!r} has shape {shapes[0]} in model, "
                    f"but {shapes[1]} in qmodel"
                )

    def _pair(self, exact: Node, node: Node) -> Pair:
        weight, bias = self._held(node, 1), self._held(node, 2)
        if node.op.startswith("mixed."):
            return Pair(exact, node, weight, bias, None, None, self._held(node, 4))
        if not node.op.startswith("q."):
            return Pair(exact, node, weight, bias, None, None)
        # Codes keep their parameters through every move since the op that rounded them.
        source = self._program.graph.producers[node.input]
        while not isinstance(qparams := self._held(source, -1), QParams):
            source = self._program.graph.producers[source.input]
        return Pair(exact, node, weight, bias, qparams, self._held(node, 3))

    def _held(self, node: Node, place: int) -> Any:
        """The constant behind an input. A layer that no integer op took dequantizes its own."""
        value: Any = node.inputs[place]
        source = self._program.graph.producers.get(value)
        return self._constants.get(source.input if source and source.op == "dequantize" else value)


def _check_weights(pairs: Sequence[Pair], constants: Mapping[int, Any]) -> None:
    changed, unrelated = [], []
    for pair in pairs:
        exact, held, rounding = constants[pair.exact.operands[1]], pair.weight, 0.0
        if pair.quantized.op.startswith("mixed."):
            gain = 1 if pair.input_gain is None else np.asarray(pair.input_gain)
            exact = divided_by_input(exact, pair.exact, 1 / np.atleast_1d(gain))
            exact = exact.reshape(-1, exact.shape[-1]).T
        if isinstance(held, QTensor):
            steps = np.square(np.asarray(held.qparams.scale, np.float64))
            rounding = np.sqrt(steps.mean() * held.size)  # the norm of one step in every weight
            # Rounded alike, so that few bits and a tight range are not taken for other weights.
            exact, held = fake_quantize(exact.astype(np.float32), held.qparams), dequantize(held)
        a, b = (np.asarray(x, np.float64).ravel() for x in (exact, held))
        if norm(a - b) > max(_MOST_STEPS * rounding, _MOST_CHANGE * norm(a)):
            changed.append(pair.exact.layer)
        if a @ b < _LEAST_COSINE * norm(a) * norm(b):
            unrelated.append(pair.exact.layer)
    if 2 * len(unrelated) > len(pairs):
        raise MismatchError(f"they have unrelated weights in {_some(unrelated)}")
    if changed:
        warn(
            f"model and qmodel have other weights in {_some(changed)}, by more than rounding "
            "explains, and the report counts that as noise. Has one of them been trained further?"
        )


def _layers(graph: Graph) -> dict[str, Node]:
    return {node.layer: node for node in graph.nodes if node.layer and node.base != "embed"}


def _order(given: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Where each wanted leaf is among the given ones. Names may repeat if the order is the same."""
    return list(range(len(given)) if given == wanted else map(given.index, wanted))


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"layer{'s' * (len(names) > 1)} {', '.join(map(repr, names[:3]))}{more}"
