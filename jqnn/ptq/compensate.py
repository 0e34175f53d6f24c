"""Rounding weights layer by layer, each for the inputs that the layers before it really give."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from jqnn.calibration.rounding import compensated
from jqnn.calibration.weights import quantize_bias, weight_qparams
from jqnn.core.convert import to_reals
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.graph.builder import on_device
from jqnn.graph.ir import Graph, Node
from jqnn.graph.passes.rules import group_count
from jqnn.graph.run import Runner
from jqnn.graph.signature import Signature
from jqnn.model.qmodel import Program
from jqnn.ptq.calibrate import Calibration
from jqnn.ptq.plan import Plan, compensated_layers
from jqnn.ptq.statistics import geometry_of

_CLIPS = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5)  # that `observer: mse` tries


def compensate(
    calibration: Calibration,
    program: Program,
    constants: dict[int, Any],
    input_qparams: Mapping[str, QParams],
) -> None:
    """Replace the weights and biases of the layers with `rounding: gptq` in `constants`."""
    plan, samples = calibration.plan, calibration.samples
    names, signature = compensated_layers(plan), program.signature
    exact = _Cursor(plan.traced.graph, signature, plan.traced.values.constants, samples)
    rounded = _Cursor(program.graph, signature, constants, samples)
    for node in program.graph.nodes:
        if node.layer in names:
            layer, qparams = plan.layers[node.layer], input_qparams[node.layer]
            geometries = (geometry_of(layer, sizes) for sizes in exact.sizes)
            inputs = zip(exact.inputs(layer), rounded.inputs(node), geometries, strict=True)
            weight, bias = _rounded(plan, layer, qparams, inputs, len(samples))
            constants[node.operands[1]] = weight
            if bias is not None:
                constants[node.operands[2]] = quantize_bias(bias, qparams, weight)


def _rounded(
    plan: Plan, layer: Node, input_qparams: QParams, inputs: Any, pieces: int
) -> tuple[QTensor, Any]:
    (weight, bias), settings = plan.floats(layer), plan.settings[layer.layer]
    clips = np.float32(settings.weights.clip) * np.array(_CLIPS, np.float32)

    def ranges(target: Array) -> list[QParams]:
        return [
            weight_qparams(
                target, bias, input_qparams.scale, clip=clip, **plan.weight_coding(layer)
            )
            for clip in clips[: None if settings.weights.observer == "mse" else 1]
        ]

    groups = group_count(layer)
    codes, shift = compensated(weight, groups, inputs, pieces, ranges, settings.correct_bias)
    if not np.isfinite(np.asarray(shift)).all():
        raise ValueError(
            f"the inputs of layer {layer.layer!r} are too large for rounding: gptq, which squares "
            "them in float32. Give that layer rounding: nearest"
        )
    if not settings.correct_bias:
        return codes, bias
    return codes, np.asarray(shift) + (0 if bias is None else bias)


class _Cursor:
    """Runs a graph on every sample, as far as it is asked to, and keeps only what is still read."""

    def __init__(
        self, graph: Graph, signature: Signature, constants: Any, samples: Sequence[list[Any]]
    ) -> None:
        self._graph, self._constants, self._done = graph, constants, 0
        self._live = [dict(zip(graph.inputs, inputs, strict=True)) for inputs in samples]
        self.sizes = [signature.sizes([x.shape for x in inputs]) for inputs in samples]

    def inputs(self, layer: Node) -> Iterator[Array]:
        """What `layer` reads for each sample, as real values."""
        graph, end = self._graph, self._graph.positions[layer.output]
        nodes, self._done = graph.nodes[self._done : end], end
        later = {value for node in graph.nodes[end:] for value in node.operands}
        held = (*self._live[0], *(value for node in nodes for value in node.outputs))
        part = Graph(tuple(self._live[0]), nodes, tuple(value for value in held if value in later))
        # Not compiled: a layer checks its weights for overflow only while they are concrete.
        constants = on_device({v: self._constants[v] for v in part.constants})
        for index, sizes in enumerate(self.sizes):
            with jax.debug_nans(False):  # a step may hold a NaN that is never selected
                results = Runner(constants, sizes).run(part, *self._live[index].values())
            self._live[index] = dict(zip(part.outputs, results, strict=True))
            x = self._live[index][layer.input]
            yield jax.block_until_ready(to_reals(x) if isinstance(x, QTensor) else x)
