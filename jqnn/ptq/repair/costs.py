"""Estimates of the noise that a layer adds to the outputs, under any settings.

They run in NumPy on the rows of a `Study`, so that trying a remedy compiles nothing. Any format
counts as even steps of its width. The model that they lead to is then measured.
"""

import collections
from collections.abc import Iterable
from typing import Any

import numpy as np

from jqnn.calibration import patches
from jqnn.calibration.observers import Range
from jqnn.calibration.rescaling import Rescaling, Use, best_rescaling, by_channel
from jqnn.graph.ir import Node
from jqnn.graph.passes.rules import group_count
from jqnn.lowering.placement import why_floats_pass
from jqnn.ptq.calibrate import Calibration
from jqnn.ptq.ranges import width
from jqnn.ptq.repair.sensitivity import Rows, Study
from jqnn.spec.specs import LayerSpec, Spec

_LEFT_BY_GPTQ = 0.6  # of the noise that rounding to nearest adds
_FLOAT_BITS = 7  # a float of one byte, which spends some on its exponent


class Costs:
    """Each is a share of the signal's power."""

    def __init__(self, calibration: Calibration, study: Study) -> None:
        self._calibration, self._plan, self._study = calibration, calibration.plan, study
        self._between = self._between_layers()
        self._rescalings: dict[Any, Rescaling] = {}

    def of(self, name: str, spec: LayerSpec) -> tuple[float, float]:
        """What rounding the activations costs, and the weights, at one step of a layer."""
        if spec.skip:
            return 0, 0
        if name not in self._plan.uses:  # a table
            return 0, self._study.energy.get(name, 0) * _steps(spec.weights) ** -2 / 3
        if (rows := self._study.rows.get(name)) is None:
            return 0, 0
        site, at, *_ = self._plan.uses[name]
        kernel, groups = site.weight[at], group_count(site.node)
        kernel = kernel[0] if site.node.op == "experts" else kernel  # one stands for all
        weight = kernel.reshape(-1, kernel.shape[-1]).T[rows.columns].astype(np.float32)
        passes_codes = name in self._plan.layers and not why_floats_pass(site, spec, None, False)
        rescaling = self._rescaling(name, spec, weight, rows)
        x, weight = rescaling.inputs(rows.x), rescaling.rows(weight, groups)

        low, high = (f(x, (1, 2), keepdims=True) for f in (np.min, np.max))
        if passes_codes:
            value, _ = self._plan.placement.input_of(site.node)
            low, high = self._calibration.range(value, spec.activations)
        elif spec.has_static_input:
            ends = rescaling.inputs(np.stack([rows.low, rows.high])[None]) * spec.activations.clip
            is_plain = spec.rescale == "none" and not spec.is_robust
            low, high = self._study.usual[name].seen if is_plain else (ends.min(), ends.max())
        taps, g = weight.shape[1] * groups // x.shape[-1], rows.g.reshape(len(x), groups, -1)

        def noise(x: np.ndarray, weight: np.ndarray) -> float:
            slopes = g.swapaxes(0, 1) @ weight.reshape(groups, -1, weight.shape[1])
            each = (patches.by_group(x[:, :taps], groups) * slopes).sum((0, 2), np.float64)
            return float(each @ each)

        by_input = self._between[name] * passes_codes
        if spec.activations.mode != "float":
            by_input += noise(_rounded(x, low, high, spec.activations) - x, weight)
        x = x - np.median(x, 0) if spec.correct_bias else x
        by_weight = noise(x, _rounded_weight(weight, spec.weights) - weight)
        return by_input, by_weight * (_LEFT_BY_GPTQ if spec.weights.rounding == "gptq" else 1)

    def _rescaling(self, name: str, spec: LayerSpec, weight: np.ndarray, rows: Rows) -> Rescaling:
        if spec.rescale == "none":
            return Rescaling()
        if (key := (name, spec.rescale)) not in self._rescalings:
            node, form = self._plan.uses[name].site.node, spec.activations.input_format("onnx")
            use = Use(group_count(node), spec, form, name in self._plan.tables, node.op != "conv")
            if spec.rescale == "channel":
                self._rescalings[key] = by_channel(weight, rows.low, rows.high, use)
            else:
                self._rescalings[key] = best_rescaling(weight, rows.x, use)
        return self._rescalings[key]

    def _between_layers(self) -> dict[str, float]:
        """What the codes cost that other ops read, by the layer that would end that with floats."""
        graph, placement = self._plan.graph, self._plan.placement
        found = collections.defaultdict[str, float](float)

        def before(node: Node) -> Iterable[Node | None]:
            return (graph.producers.get(v) for v in node.operands if v in placement.integer)

        def after(node: Node) -> Iterable[Node | None]:
            return (n for v in node.outputs if v in placement.integer for n in graph.readers[v])

        def is_reading(node: Node, value: int) -> bool:
            is_coded = not placement.integer.isdisjoint((value, *node.outputs))
            return is_coded and not node.layer and placement.origins.keys().isdisjoint(node.outputs)

        for value, spec in placement.observed.items():
            readers = [node for node in graph.readers[value] if node and is_reading(node, value)]
            if owner := _nearest_layer(readers, before) or _nearest_layer(readers, after):
                step = width(self._calibration.range(value, spec)) / _steps(spec)
                found[owner] += self._study.energy.get(value, 0) * step**2 / 12
        return found


def _nearest_layer(nodes: list[Node], neighbours: Any) -> str:
    while nodes and not any(node.layer for node in nodes):
        nodes = list({id(n): n for node in nodes for n in neighbours(node) if n}.values())
    return next((node.layer for node in nodes if node.layer), "")


def _steps(spec: Spec) -> float:
    return 2.0 ** (spec.bits if spec.format.is_integer else min(spec.bits, _FLOAT_BITS)) - 1


def _rounded(x: np.ndarray, low: Any, high: Any, spec: Spec) -> np.ndarray:
    low, high = Range(np.minimum(low, 0), np.maximum(high, 0))
    if spec.symmetric:
        low, high = -(reach := np.maximum(-low, high)), reach
    step = np.maximum((high - low) / np.float32(_steps(spec) - spec.symmetric), np.float32(1e-37))
    return np.round(np.clip(x, low, high) / step) * step


def _rounded_weight(rows: np.ndarray, spec: Spec) -> np.ndarray:
    size, axis = spec.block or rows.shape[1], None if spec.axis is None else 1
    blocks = np.split(rows, range(size, rows.shape[1], size), 1)
    ends = ((x.min(axis, keepdims=True), x.max(axis, keepdims=True)) for x in blocks)
    return np.hstack([_rounded(x, *own, spec) for x, own in zip(blocks, ends, strict=True)])
