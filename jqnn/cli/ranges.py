"""Noticing data that lies outside the ranges that a model was calibrated for."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn._util import warn
from jqnn.core import checks
from jqnn.core.qparams import fitted, grid
from jqnn.data.examples import Arrays
from jqnn.graph.ir import Graph, Node
from jqnn.graph.mixed_ops import InputCoding, rescaled
from jqnn.graph.op import Kind
from jqnn.graph.qmodel import QModel, parts
from jqnn.graph.run import Runner, kind
from jqnn.numerics.exact import as_float

_MOST = 0.5


@dataclasses.dataclass(frozen=True)
class OutOfRange:
    """An input most of whose values are clipped by the first quantizer that they meet."""

    input: str
    share: float  # of the values other than zero, which every range holds
    low: float
    high: float
    after_float_steps: bool  # if so, the range is not in the input's own units

    def __str__(self) -> str:
        steps = ", after the model's first float steps," if self.after_float_steps else ""
        return (
            f"{self.share:.0%} of the nonzero values of {self.input}{steps} lie outside the range "
            f"that the model was calibrated for, {self.low:.4g} to {self.high:.4g}, and are "
            "clipped. Scale the data as the calibration data was, or calibrate on data like it"
        )


class RangeCheck:
    """Runs a model's float steps up to its first quantizers, and counts what those clip."""

    def __init__(self, qmodel: QModel) -> None:
        program, self._constants = parts(qmodel)
        self._signature = program.signature
        self._steps, self._quantizers = _first_quantizers(program.graph, self._constants)
        self._counts, self._ends = np.zeros((2, len(self._quantizers), 2))

    def watching(self, batches: Iterable[Arrays], size: int | None = None) -> Iterator[Arrays]:
        """`batches`, each counted once the model has taken it. Short ones are filled to `size`."""
        measure = jax.jit(self._measure)
        for arrays in batches:
            yield arrays
            if self._quantizers:
                count = len(arrays[0])
                filled = [x[np.arange(size or count) % count] for x in arrays]
                inputs = self._signature.leaves(self._signature.arguments.unflatten(filled))
                counts, self._ends = np.asarray(measure(self._constants, inputs), np.float64)
                self._counts += counts * count / len(filled[0])

    def findings(self, names: Sequence[str]) -> list[OutOfRange]:
        """The worst for each input, with a warning. `names` are those of the arrays, if known."""
        worst: dict[int, OutOfRange] = {}
        rows = zip(self._quantizers, self._counts.tolist(), self._ends.tolist(), strict=True)
        for (node, index, _), (outside, nonzero), (low, high) in rows:
            least = worst[index].share if index in worst else _MOST
            if outside > least * nonzero:
                name = f"input {names[index]!r}" if names else self._signature.names[index]
                is_later = node.op != "quantize" or not self._only_moves(node.input)
                worst[index] = OutOfRange(name, outside / nonzero, low, high, is_later)
        for finding in worst.values():
            warn(str(finding))
        return list(worst.values())

    def _only_moves(self, value: int) -> bool:
        node = self._steps.producers.get(value)
        return node is None or (kind(node) is Kind.MOVE and self._only_moves(node.input))

    def _measure(self, constants: Mapping[int, Any], inputs: list[Array]) -> Array:
        runner = Runner(constants, self._signature.sizes([x.shape for x in inputs]))
        counts, ends = [], []
        values = runner.run(self._steps, *inputs)
        for place, (node, index, is_shared) in enumerate(self._quantizers):
            counted = values[place] != 0
            if is_shared and checks.is_float(inputs[index]):
                # Where inputs are joined, NaN shows which values come from this one.
                marked = [x * np.nan if i == index else x for i, x in enumerate(inputs)]
                counted &= jnp.isnan(runner.run(self._steps, *marked)[place])
            x, low, high, step = _range(node, values[place], constants)
            outside = counted & ((x < low - step / 2) | (x > high + step / 2))
            counts.append([outside.sum(dtype=jnp.float32), counted.sum(dtype=jnp.float32)])
            ends.append([low.min(), high.max()])
        return jnp.array([counts, ends])


def _first_quantizers(
    graph: Graph, constants: Mapping[int, Any]
) -> tuple[Graph, list[tuple[Node, int, bool]]]:
    """The float steps, and each quantizer after them with an input and whether others join it."""
    sources = {value: {index} for index, value in enumerate(graph.inputs)}
    steps, found = [], []
    for node in graph.nodes:
        if not all(value in sources or value in constants for value in node.operands):
            continue
        own = set[int]().union(*(sources.get(value, ()) for value in node.operands))
        if _has_fixed_range(node, constants):
            found += [(node, index, len(own) > 1) for index in sorted(own)]
        elif kind(node) is not Kind.INTEGER:
            steps.append(node)
            sources |= dict.fromkeys(node.outputs, own)
    return Graph(graph.inputs, tuple(steps), tuple(node.input for node, _, _ in found)), found


def _has_fixed_range(node: Node, constants: Mapping[Any, Any]) -> bool:
    if node.op == "quantize":
        return node.inputs[1] in constants and constants[node.inputs[1]].format.is_integer
    return node.op in ("mixed.linear", "mixed.conv") and node.inputs[-1] in constants


def _range(node: Node, x: Array, constants: Mapping[Any, Any]) -> tuple[Array, ...]:
    """The values that `node` rounds, the ends of its range, and the step between its codes."""
    if node.op == "quantize":
        qparams = constants[node.inputs[1]]
    else:
        shift, gain = map(constants.get, node.inputs[-3:-1])
        span = constants[node.inputs[-1]]
        x = rescaled(x, shift, gain)
        qparams = InputCoding(*node.options["codes"]).rounded(x, span).qparams
        if not qparams.format.is_integer:
            return x, -abs(span).max(), abs(span).max(), jnp.float32(0)
    codes = grid(fitted(qparams, x.shape), x.shape)
    step = as_float(codes.scale)
    low, high = (as_float(end - codes.zero_point) * step for end in (codes.low, codes.high))
    return as_float(x), low, high, step
