"""Matching a quantized model with its float original, layer by layer."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy.linalg import norm

from jqnn._util import warn, without_steps
from jqnn.core.convert import dequantize, fake_quantize
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.frontend.models import TrainingModeError
from jqnn.frontend.shapes import Tracer
from jqnn.frontend.trace import Traceable, Traced
from jqnn.graph import control, trees
from jqnn.graph.ir import Graph, Node
from jqnn.graph.run import OPS, steps_of
from jqnn.graph.signature import argument_names
from jqnn.graph.sites import Site, Sites, with_products
from jqnn.model.layers import Layer, kernel_shape
from jqnn.model.parameters import held_by_layers
from jqnn.model.qmodel import Program, QModel, parts
from jqnn.ops.products.float_io import rotated
from jqnn.ptq.equalize import divided_by_input, rescaled
from jqnn.ptq.plan import without_scans
from jqnn.ptq.rotation import folded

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

    exact: Site
    quantized: Node  # which reads its constants directly, also in a scan
    rank: int  # of its result at one step
    weight: Any
    bias: Any
    input_qparams: QParams | None = None
    output_qparams: QParams | None = None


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
            leaves = signature.leaves(args := signature.bound(args))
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
            self._tracer.takes_layers = True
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
        quantized = {node.layer: (node, held) for node, held in held_by_layers(self._program.graph)}
        quantized = {name: own for name, own in quantized.items() if own[0].base != "embed"}
        try:
            traced = _like_quantized(traced, self._program, self._constants, quantized)
        except ValueError as error:
            raise MismatchError(str(error)) from None
        found = Sites(traced.graph, traced.values).layers
        exact = {n: site for n, site in found.items() if site.weight is not None or n in quantized}
        _require_same_layers(exact, quantized)
        graph = with_products(traced.graph, exact)
        pairs = [self._pair(exact[name], *own, traced) for name, own in quantized.items()]
        _check_weights(pairs, self._qmodel.layers)
        _, shown = control.exposed(graph, lambda *_: (), iter(()))
        if hidden := [name for name in exact if name not in shown]:
            warn(
                f"the report leaves out {_some(hidden)}, in a branch or while loop. See sensitivity"
            )
        pairs = [pair for pair in pairs if pair.quantized.layer in shown]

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

    def _pair(self, exact: Site, node: Node, held: Mapping[str, int], traced: Traced) -> Pair:
        producers, own = self._program.graph.producers, {}
        for name, value in held.items():
            # A layer that no integer op took dequantizes its own weight.
            source = producers.get(value)
            own[name] = self._constants.get(
                source.input if source and source.op == "dequantize" else value
            )
        if exact.weight is not None:
            shapes = exact.weight.shape, kernel_shape(node, own["weight"].shape)  # type: ignore[union-attr]
            if shapes[0] != shapes[1]:
                raise MismatchError(
                    f"the weight of layer {node.layer!r} has shape {shapes[0]} in model, "
                    f"but {shapes[1]} in qmodel"
                )
        qparams, source = None, node
        # Codes keep their parameters through every move since the op that rounded them.
        while node.op.startswith("q.") and not isinstance(qparams, QParams):
            source = producers[source.input]
            qparams = self._constants.get(source.inputs[-1])  # type: ignore[arg-type]
        direct = node.replace(inputs=tuple(map(held.get, OPS[node.op].inputs)))
        rank = len(traced.values.shape(exact.node.output))
        return Pair(
            exact, direct, rank, own.get("weight"), own.get("bias"), qparams, own.get("output")
        )


def _like_quantized(
    traced: Traced, program: Program, constants: Any, names: Collection[str]
) -> Traced:
    """The float model, rescaled, rotated and unrolled as the quantized one is."""
    traced = rescaled(traced, {name: np.asarray(constants[value]) for name, value in program.gains})
    depths = {without_steps(name): name[len(without_steps(name)) :].count("@") for name in names}
    steps = (s for node in traced.graph.walk() for s in steps_of(node)[: depths.get(node.layer, 0)])
    is_flat = any("@" in node.layer and node.op.startswith("q.") for node in program.graph.nodes)
    return folded(without_scans(traced, frozenset(steps), is_flat), program.folded)


def _require_same_layers(exact: Collection[str], quantized: Collection[str]) -> None:
    sides = (("model", exact, quantized), ("qmodel", quantized, exact))
    extra = [(side, [n for n in own if n not in other]) for side, own, other in sides]
    if found := [f"only {side} has {_some(names)}" for side, names in extra if names]:
        raise MismatchError(", and ".join(found))


def _check_weights(pairs: Sequence[Pair], layers: Mapping[str, Layer]) -> None:
    changed, unrelated = [], []
    uses = [(p.exact, *use) for p in pairs if p.weight is not None for use in p.exact.uses.items()]
    layer_of = functools.lru_cache(1)(layers.__getitem__)
    for site, name, at in uses:
        layer, exact, rounding = layer_of(site.node.layer), site.weight[at], 0.0
        held = layer.weight[at] if at else layer.weight
        if layer.input_gain is not None:
            exact = divided_by_input(exact, site.node, 1 / np.asarray(layer.input_gain)[at])
        if layer.input_rotation is not None:
            exact = np.asarray(rotated(exact.swapaxes(-1, -2), layer.input_rotation[at])).swapaxes(
                -1, -2
            )
        if isinstance(held, QTensor):
            steps = np.square(np.asarray(held.qparams.scale, np.float64))
            rounding = np.sqrt(steps.mean() * held.size)  # the norm of one step in every weight
            rounding *= np.diff(held.qparams.format.codebook or (0, 1)).mean()
            # Rounded alike, so that few bits and a tight range are not taken for other weights.
            exact, held = fake_quantize(exact.astype(np.float32), held.qparams), dequantize(held)
        a, b = (np.asarray(x, np.float64).ravel() for x in (exact, held))
        if norm(a - b) > max(_MOST_STEPS * rounding, _MOST_CHANGE * norm(a)):
            changed.append(name)
        if a @ b < _LEAST_COSINE * norm(a) * norm(b):
            unrelated.append(name)
    if 2 * len(unrelated) > len(uses):
        raise MismatchError(f"they have unrelated weights in {_some(unrelated)}")
    if changed:
        warn(
            f"model and qmodel have other weights in {_some(changed)}, by more than rounding "
            "explains, and the report counts that as noise. Has one of them been trained further?"
        )


def _order(given: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """Where each wanted leaf is among the given ones. Names may repeat if the order is the same."""
    return list(range(len(given)) if given == wanted else map(given.index, wanted))


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"layer{'s' * (len(names) > 1)} {', '.join(map(repr, names[:3]))}{more}"
