"""Cross-layer equalization (Nagel et al., 2019).

ReLU(g·y) = g·ReLU(y) for g > 0. So a layer can multiply an output channel by g if the next layers
divide their weights for it by g, and the float model stays the same. With the right gains, no
channel's weights are tiny beside those that share their scale.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping

import numpy as np

from jqnn.frontend.trace import Traced
from jqnn.graph.builder import Values
from jqnn.graph.ir import Graph, Node
from jqnn.graph.passes.rules import group_count, tied_tables

_MOST_ROUNDS, _SETTLED = 50, 1e-3
# A channel with no weights to speak of still has a bias, which a large gain would blow up.
_MOST_GAIN = 2.0**10


def equalizing_gains(traced: Traced, names: Collection[str]) -> dict[str, np.ndarray]:
    """The gains of those named layers whose outputs only other named layers read."""
    graph, constants = traced.graph, traced.values.constants
    names = set(names) - {layer.layer for layer in tied_tables(graph, traced.values).values()}
    pairs = [
        (layer, readers)
        for layer in graph.nodes
        if layer.layer in names and layer.op != "experts"
        if (readers := _readers(layer, graph, traced.values))
        if all(reader.layer in names for reader in readers)
    ]
    layers = {node.layer: node for layer, readers in pairs for node in (layer, *readers)}
    # Only the largest weight between each input and each output channel matters.
    peaks = {name: _peaks(constants[node.operands[1]]) for name, node in layers.items()}
    gains = {layer.layer: np.ones(peaks[layer.layer].shape[-1]) for layer, _ in pairs}
    for _ in range(_MOST_ROUNDS):
        change = 0.0
        for layer, readers in pairs:
            name, so_far = layer.layer, gains[layer.layer]
            given = peaks[name].max(0)
            read = np.max([_by_input(peaks[r.layer], r, len(given)) for r in readers], 0)
            is_live = (given > 0) & (read > 0)
            gain = np.sqrt(np.divide(read, given, out=np.ones_like(given), where=is_live))
            gain = np.clip(gain * so_far, 1 / _MOST_GAIN, _MOST_GAIN) / so_far
            gains[name], peaks[name] = so_far * gain, peaks[name] * gain
            for reader in readers:
                peaks[reader.layer] = divided_by_input(peaks[reader.layer], reader, gain)
            change = max(change, np.abs(gain - 1).max())
        if change < _SETTLED:
            break
    return {name: gain.astype(np.float32) for name, gain in gains.items()}


def rescaled(traced: Traced, gains: Mapping[str, np.ndarray]) -> Traced:
    """The same function, with the output channels of some layers multiplied by `gains`."""
    if not gains:
        return traced
    graph, values = traced.graph, traced.values.copy()
    layers = {node.layer: node for node in graph.nodes if node.layer}
    for name, gain in gains.items():
        readers = _readers(layers[name], graph, values) if name in layers else []
        if not readers or values.shape(layers[name].output)[-1] != len(gain):
            raise ValueError(f"the model has no layer {name!r} like the one that was equalized")
        x, *held = layers[name].inputs
        scaled = (v if v is None else values.constant(values.constants[v] * gain) for v in held)
        layers[name] = layers[name].replace(inputs=(x, *scaled))
        for reader in (layers[node.layer] for node in readers):
            weight = values.constant(
                divided_by_input(values.constants[reader.operands[1]], reader, gain)
            )
            layers[reader.layer] = reader.replace(inputs=(reader.input, weight, reader.inputs[2]))
    nodes = tuple(layers.get(node.layer, node) for node in graph.nodes)
    graph = Graph(graph.inputs, nodes, graph.outputs)
    values.constants = {value: values.constants[value] for value in graph.constants}
    return dataclasses.replace(traced, graph=graph, values=values)


def _readers(layer: Node, graph: Graph, values: Values) -> list[Node]:
    """The layers that read `layer`'s channels, or none if anything else would notice a gain."""
    found, pending = [], [layer.output]
    while pending:
        for node in graph.readers[pending.pop()]:
            if node is not None and node.layer and node.op != "experts":
                found.append(node)
            elif node is not None and _keeps_gains(node, values):
                pending.append(node.output)
            else:
                return []
    is_tied = any(len(graph.readers[node.operands[1]]) > 1 for node in (layer, *found))
    return [] if is_tied else found


def _keeps_gains(node: Node, values: Values) -> bool:
    """Whether each channel passes by itself through a function f with f(g·x) = g·f(x)."""
    options, shape = node.options, values.shape(node.input)
    if node.op == "clamp":
        return all(bound == 0 or math.isinf(bound) for bound in options["bounds"])
    if node.op in ("max_pool", "avg_pool"):
        return tuple(setting[-1] for setting in options["pooling"]) == (1, 1, (0, 0), 1)
    if node.op in ("mean", "reduce_max"):
        return len(shape) - 1 not in options["axes"]
    if node.op == "pad":
        return options["widths"][-1] == (0, 0, 0) and values.scalar(node.operands[1]) == 0
    if node.op == "reshape":  # flattening repeats the channels along the last axis
        old, new = shape[-1], (*options["shape"], None)[len(options["shape"]) - 1]
        return isinstance(old, int) and isinstance(new, int) and new % old == 0
    return node.op == "leaky_relu"


def _peaks(weight: np.ndarray) -> np.ndarray:
    return np.abs(weight).reshape(-1, *weight.shape[-2:]).max(0).astype(np.float64)


def _by_input(peaks: np.ndarray, layer: Node, channels: int) -> np.ndarray:
    by_group = peaks.reshape(len(peaks), group_count(layer), -1).max(2)
    return by_group.T.reshape(-1, channels).max(0)


def divided_by_input(weight: np.ndarray, layer: Node, gain: np.ndarray) -> np.ndarray:
    """`weight`, for inputs that have been multiplied by `gain`."""
    (depth, features), groups = weight.shape[-2:], group_count(layer)
    by_group = np.resize(gain, (groups, depth)).T
    return weight / np.repeat(by_group, features // groups, 1)
