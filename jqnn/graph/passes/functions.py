"""Identifying the function that an activation's subgraph computes, however it is written."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jqnn.graph.builder import Values
from jqnn.graph.ir import Graph
from jqnn.graph.run import Runner
from jqnn.ops.functions import FUNCTIONS

_KNOWN = ("sigmoid", "tanh", "silu", "hardswish", "gelu", "gelu_tanh", "elu")
# The two forms of GELU differ by 5e-4, and float32's rounding by far less than this.
_TOLERANCE = 2e-5
_FAR = np.geomspace(8, 2.0**20, 35)
_POINTS = np.concatenate([-_FAR, np.linspace(-8, 8, 1025), _FAR]).astype(np.float32)


class Affine(NamedTuple):
    """clip(gain * x + offset, low, high)."""

    gain: np.ndarray | np.float64
    offset: np.ndarray | np.float64
    low: Any = -math.inf
    high: Any = math.inf

    def times(self, factor: Any) -> "Affine":
        with np.errstate(invalid="ignore"):
            ends = self.low * factor, self.high * factor
        bounds = np.where(factor == 0, 0, (np.minimum(*ends), np.maximum(*ends)))
        return Affine(self.gain * factor, self.offset * factor, *bounds)

    def plus(self, term: Any) -> "Affine":
        return Affine(self.gain, self.offset + term, self.low + term, self.high + term)

    def clipped(self, low: Any, high: Any) -> "Affine":
        return Affine(*self[:2], *(np.clip(end, low, high) for end in self[2:]))


def is_scalar(body: Graph, constants: Mapping[int, Any]) -> bool:
    """Whether it is the same function at every place of its tensor."""
    return all(math.prod(constants[value].shape) == 1 for value in body.constants)


def known_function(body: Graph, constants: Mapping[int, Any]) -> str | None:
    """The name of the activation whose values it has, if any."""
    if not is_scalar(body, constants):
        return None
    rank = max((constants[value].ndim for value in body.constants), default=1)
    x = _POINTS.reshape((1,) * (rank - 1) + (-1,))
    with jax.ensure_compile_time_eval(), jax.debug_nans(False):
        try:
            (y,) = Runner(constants, {}).run(body, x)
        except TypeError:  # it computes in another type
            return None
        close = functools.partial(np.allclose, np.ravel(y), rtol=_TOLERANCE, atol=_TOLERANCE)
        return next((name for name in _KNOWN if close(_values_of(name))), None)


@functools.cache
def _values_of(name: str) -> np.ndarray:
    return np.asarray(FUNCTIONS[name](jax.device_put(_POINTS)))


def affine_form(body: Graph, constants: Mapping[int, Any]) -> Affine | None:
    """If it only scales, shifts and clamps, to bounds that are the same everywhere."""
    found, value = Affine(np.float64(1), np.float64(0)), body.inputs[0]
    for node in body.nodes:
        others = [v for v in node.operands if v != value]
        if len(others) != len(node.operands) - 1 or not constants.keys() >= set(others):
            return None
        numbers = [np.asarray(constants[v], np.float64) for v in others]
        match node.op, node.input == value, numbers:
            case "add", _, [term]:
                found = found.plus(term)
            case "sub", is_first, [term]:
                found = found.plus(-term) if is_first else found.times(-1).plus(term)
            case "mul", _, [factor]:
                found = found.times(factor)
            case "div", True, [divisor] if divisor.all():
                found = found.times(1 / divisor)
            case "neg", _, _:
                found = found.times(-1)
            case "max", _, [bound]:
                found = found.clipped(bound, math.inf)
            case "min", _, [bound]:
                found = found.clipped(-math.inf, bound)
            case "clamp", _, _:
                found = found.clipped(*node.options["bounds"])
            case _:
                return None
        value = node.output
    gain, offset, low, high = np.broadcast_arrays(*found)
    # A channel without a gain is one number, which any bounds around it leave as it is.
    offset, varies = np.where(gain == 0, np.clip(offset, low, high), offset), gain != 0
    if not (varies.any() and np.isfinite([gain, offset]).all()):
        return None
    ends = float(low[varies][0]), float(high[varies][0])
    is_alike = np.where(
        varies, (low == ends[0]) & (high == ends[1]), np.clip(offset, *ends) == offset
    )
    return Affine(gain, offset, *ends) if is_alike.all() else None


def split_maps(graph: Graph, values: Values) -> Graph:
    """Part each function that differs between channels into its affine steps and the others."""
    nodes = []
    for node in graph.nodes:
        varies = node.op == "map" and not is_scalar(node.options["body"], values.constants)
        parts = _parts(node.options["body"], values.constants) if varies else []
        if len(parts) < 2 or not all(values.is_float(part.outputs[0]) for part in parts):
            nodes.append(node)
            continue
        inputs = [node.inputs, *(part.outputs for part in parts)]
        outputs = [*inputs[1:-1], node.outputs]
        for part, x, y in zip(parts, inputs, outputs, strict=False):
            nodes.append(node.replace(inputs=x, outputs=y, options={"body": part}))
    return Graph(graph.inputs, tuple(nodes), graph.outputs)


def _parts(body: Graph, constants: Mapping[int, Any]) -> list[Graph]:
    """Runs of steps that pass on one tensor, and are all affine or all the same everywhere."""
    parts: list[Graph] = []
    start, source = 0, body.inputs[0]
    for stop, node in enumerate(body.nodes, 1):
        read = {value for later in body.nodes[stop:] for value in later.operands}
        if read & {source, *(each.output for each in body.nodes[start : stop - 1])}:
            continue
        part = Graph((source,), body.nodes[start:stop], node.outputs)
        start, source = stop, node.output
        joined = parts and Graph(parts[-1].inputs, parts[-1].nodes + part.nodes, part.outputs)
        if joined and (is_scalar(joined, constants) or affine_form(joined, constants)):
            parts[-1] = joined
        else:
            parts.append(part)
    return parts
