"""Estimates of the noise that a layer adds to the outputs, under any settings.

They run in NumPy on the rows of a `Sensitivity`, so that trying a remedy compiles nothing. Every
format is approximated by evenly spaced levels. The model that they lead to is then measured.
"""

import collections
import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from jqnn.calibration import patches
from jqnn.calibration.observers import Range
from jqnn.calibration.rescaling import LayerContext, Rescaling, best_rescaling, by_channel
from jqnn.graph.ir import Node
from jqnn.graph.passes.rules import group_count
from jqnn.lowering.placement import can_pass_codes
from jqnn.ptq.calibrate import Calibration
from jqnn.ptq.ranges import width
from jqnn.ptq.repair.sensitivity import Sensitivity
from jqnn.spec.specs import LayerSpec, Spec

_LEFT_BY_GPTQ = 0.6  # of the noise that rounding to nearest adds
_UNSEEN = 2  # times the samples' range
_FLOAT_BITS = 7  # a float of one byte, which spends some on its exponent


class Costs:
    """The estimated noise of each layer, as a share of the signal's power."""

    def __init__(self, calibration: Calibration, sensitivity: Sensitivity) -> None:
        self._calibration = calibration
        self._plan = calibration.plan
        self._sensitivity = sensitivity
        self._between = self._between_layers()
        self._layer: dict[str, _LayerCosts] = {}

    def total(self) -> float:
        """Sum the noise of all the layers with their current settings."""
        with np.errstate(all="ignore"):
            return sum(sum(self.of(name, use.spec)) for name, use in self._plan.uses.items())

    def of(self, name: str, spec: LayerSpec) -> tuple[float, float]:
        """Estimate the noise from the activations and from the weights, at one step of a layer."""
        if spec.skip:
            return 0, 0
        if name not in self._plan.uses:  # a table
            return 0, self._sensitivity.energy.get(name, 0) * _steps(spec.weights) ** -2 / 3
        if name not in self._sensitivity.rows:
            return 0, 0
        if name not in self._layer:  # one at a time, since each holds some copies of its rows
            self._layer = {name: _LayerCosts(self._calibration, self._sensitivity, name)}
        site, layer = self._plan.uses[name].site, self._layer[name]
        passes_codes = name in self._plan.layers and can_pass_codes(
            site, spec, self._plan.for_litert
        )
        if spec.has_static_input and not passes_codes and self._has_unseen(name, spec):
            return math.inf, 0
        finer = _steps(spec.activations) / _steps(self._plan.specs[name].activations)
        between = self._between[name] * passes_codes / finer**2
        return between + layer.of_input(spec, passes_codes), layer.of_weight(spec)

    def _has_unseen(self, name: str, spec: LayerSpec) -> bool:
        """Whether a range from the samples would clip much of what all the batches held."""
        if name not in self._plan.layers:
            return False
        value, _ = self._plan.placement.input_of(self._plan.layers[name])
        ends = self._calibration.range(value, spec.activations.replace(clip=1.0))
        return width(ends) > _UNSEEN * width(self._sensitivity.inliers[name].seen)

    def _between_layers(self) -> dict[str, float]:
        """Charge the noise of the codes between layers to the layer that could avoid it."""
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
            if value in graph.outputs and value in placement.integer:
                readers.append(graph.producers[value])
            if owner := _nearest_layer(readers, before) or _nearest_layer(readers, after):
                step = width(self._calibration.range(value, spec)) / _steps(spec)
                found[owner] += self._sensitivity.energy.get(value, 0) * step**2 / 12
        return found


class _LayerCosts:
    """The estimates for one step of a layer, on its sampled rows and columns."""

    def __init__(self, calibration: Calibration, sensitivity: Sensitivity, name: str) -> None:
        site, at, *_ = calibration.plan.uses[name]
        self._calibration = calibration
        self._node = site.node
        self._groups = group_count(site.node)
        self._rows, self._seen = sensitivity.rows[name], sensitivity.inliers[name].seen
        kernel = site.weight[at][0] if site.node.op == "experts" else site.weight[at]
        self._weight = kernel.reshape(-1, kernel.shape[-1]).T[self._rows.columns].astype(np.float32)
        self._is_table, self._known = name in calibration.plan.all_sites.tables, dict[Any, Any]()

    @functools.cached_property
    def _gradients(self) -> np.ndarray:
        """The `g` of each row, as `(groups, rows, depth)`."""
        g = self._rows.g.reshape(len(self._rows.g), self._groups, -1).swapaxes(0, 1)
        return g @ self._weight.reshape(self._groups, -1, self._weight.shape[1])

    def of_input(self, spec: LayerSpec, passes_codes: bool) -> float:
        own, key = spec.activations, (spec.rescale, spec.activations, passes_codes)
        if own.mode != "float" and key not in self._known:
            rescaling, x, _ = self._rescaled(spec)
            ends = np.stack([self._rows.low, self._rows.high])[None]
            if passes_codes:
                value, _ = self._calibration.plan.placement.input_of(self._node)
                low, high = self._calibration.range(value, own)
            elif spec.has_static_input:
                is_plain = spec.rescale == "none" and not spec.is_robust
                ends = np.array(self._seen) if is_plain else rescaling.inputs(ends)
                low, high = ends.min() * own.clip, ends.max() * own.clip
            else:
                low, high = x.min((1, 2), keepdims=True), x.max((1, 2), keepdims=True)
            error = _rounded(x, low, high, own) - x
            self._known[key] = self._noise(error if (g := rescaling.gain) is None else error * g)
        return self._known.get(key, 0)

    def of_weight(self, spec: LayerSpec) -> float:
        own, kept = spec.weights.replace(rounding="nearest"), int(spec.is_robust)
        if (key := (spec.rescale, own, spec.correct_bias, kept)) not in self._known:
            (shift, gain, _), _, weight = self._rescaled(spec)
            rows, centre = self._rows, np.zeros((1, 1)) if shift is None else shift[None]
            centre = rows.total[kept] / rows.count[kept] if spec.correct_bias else centre
            g = rows.weight - rows.bias[:, None] * np.repeat(centre, len(weight) // len(centre), 0)
            g = Rescaling(gain=None if gain is None else 1 / gain).rows(g, self._groups)
            self._known[key] = float(np.square(g * (_rounded_weight(weight, own) - weight)).sum())
        return self._known[key] * (_LEFT_BY_GPTQ if spec.weights.reads_data else 1)

    def _noise(self, error: np.ndarray) -> float:
        taps = self._weight.shape[1] * self._groups // error.shape[-1]
        met = patches.by_group(error[:, :taps], self._groups)
        return float(np.square((met * self._gradients).sum((0, 2), np.float64)).sum())

    def _rescaled(self, spec: LayerSpec) -> tuple[Rescaling, np.ndarray, np.ndarray]:
        if spec.rescale not in self._known:
            rows, weight, form = self._rows, self._weight, spec.activations.input_format("onnx")
            context = LayerContext(
                self._groups, spec, form, self._is_table, self._node.op != "conv"
            )
            found = Rescaling()
            if spec.rescale == "channel":
                found = by_channel(weight, rows.low, rows.high, context)
            elif spec.rescale != "none":
                found = best_rescaling(weight, rows.x, context)
            operands = found.inputs(rows.x), found.rows(weight, self._groups)
            self._known[spec.rescale] = found, *operands
        return self._known[spec.rescale]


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
