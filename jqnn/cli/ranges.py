"""Noticing data that lies outside the ranges that a model was calibrated for."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn._util import warn
from jqnn.core import checks
from jqnn.core.qparams import reach
from jqnn.data.examples import Arrays
from jqnn.graph.ir import Graph, Node
from jqnn.graph.ops.op import Kind
from jqnn.graph.run import Runner, has_static_range, inputs_of, kind, static_operands
from jqnn.model.qmodel import QModel, parts
from jqnn.numerics.exact import as_float
from jqnn.ops.products.float_io import CHANGES

_MOST_CLIPPED = 0.5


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


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _QuantizerInput:
    """The values that reach one of a model's first quantizers, and its range."""

    values: Array
    low: Array
    high: Array
    margin: Array
    inputs: frozenset[int] = dataclasses.field(metadata={"static": True})
    after_float_steps: bool = dataclasses.field(metadata={"static": True})


class _Value(NamedTuple):
    content: Any
    inputs: frozenset[int] = frozenset()  # the model's inputs that it comes from
    is_computed: bool = False  # False if it was only reshaped, sliced or the like


class RangeCheck:
    """Runs a model's float steps up to its first quantizers, and counts what those clip."""

    def __init__(self, qmodel: QModel) -> None:
        self._program, self._constants = parts(qmodel)
        self._counts: dict[Any, np.ndarray] = {}
        self._ends: dict[Any, np.ndarray] = {}

    def watching(self, batches: Iterable[Arrays], size: int | None = None) -> Iterator[Arrays]:
        """Yield the batches, and count each one afterwards. Short ones are padded to `size`."""
        measure, signature = jax.jit(self._measure), self._program.signature
        has_ranges = any(map(has_static_range, self._program.graph.walk()))
        for arrays in batches:
            yield arrays
            if has_ranges:
                count = len(arrays[0])
                filled = [x[np.arange(size or count) % count] for x in arrays]
                inputs = signature.leaves(signature.arguments.unflatten(filled))
                for key, figures in measure(self._constants, inputs).items():
                    counts, self._ends[key] = np.asarray(figures, np.float64)
                    self._counts[key] = self._counts.get(key, 0) + counts * count / len(filled[0])

    def findings(self, names: Sequence[str]) -> list[OutOfRange]:
        """Warn of each input's worst clipping. `names` are those of the arrays, if known."""
        worst: dict[int, OutOfRange] = {}
        for key, counts in self._counts.items():
            (index, _, is_later), (outside, nonzero) = key, counts.tolist()
            if outside > nonzero * (worst[index].share if index in worst else _MOST_CLIPPED):
                name = f"input {names[index]!r}" if names else self._program.signature.names[index]
                low, high = self._ends[key].tolist()
                worst[index] = OutOfRange(name, outside / nonzero, low, high, is_later)
        for finding in worst.values():
            warn(str(finding))
        return list(worst.values())

    def _measure(self, constants: Mapping[int, Any], inputs: list[Array]) -> dict[Any, Array]:
        runner = Runner(constants, self._program.signature.sizes([x.shape for x in inputs]))

        @functools.cache
        def reached(nan_input: int | None) -> list[_QuantizerInput]:
            arrays = (x * np.nan if index == nan_input else x for index, x in enumerate(inputs))
            given = [_Value(x, frozenset([index])) for index, x in enumerate(arrays)]
            return _quantizer_inputs(self._program.graph, given, constants, runner)

        found = {}
        for place, each in enumerate(reached(None)):
            x, margin = each.values, each.margin
            for index in each.inputs:
                counted = x != 0
                if len(each.inputs) > 1 and checks.is_float(inputs[index]):
                    # Where inputs are joined, NaN shows which values come from this one.
                    counted &= jnp.isnan(reached(index)[place].values)
                outside = counted & ((x < each.low - margin) | (x > each.high + margin))
                counts = [mask.sum(dtype=jnp.float32) for mask in (outside, counted)]
                ends = [each.low.min(), each.high.max()]
                found[index, place, each.after_float_steps] = jnp.array([counts, ends])
        return found


def _quantizer_inputs(
    graph: Graph, given: Sequence[_Value | None], constants: Mapping[int, Any], runner: Runner
) -> list[_QuantizerInput]:
    """Run the nodes up to the first quantizers. None in `given` is a value from a quantizer."""
    known = {value: _Value(constants[value]) for value in graph.constants}
    known |= {v: each for v, each in zip(graph.inputs, given, strict=True) if each is not None}
    found = []
    for node in graph.nodes:
        operands = [known.get(value) for value in node.operands]
        if any(has_static_range(inner) for body in node.subgraphs for inner in body.walk()):
            found += _in_scan(node, operands, constants, runner) if node.op == "scan" else []
            continue
        if len(own := [each for each in operands if each is not None]) < len(operands):
            continue
        arguments = [None if value is None else known[value].content for value in node.inputs]
        inputs = frozenset[int]().union(*(each.inputs for each in own))
        is_computed = any(each.is_computed and each.inputs for each in own)
        if has_static_range(node):
            # A quantizer whose parameters come from the inputs has no fixed range.
            if inputs and not (node.op == "quantize" and own[-1].inputs):
                is_computed |= not inputs_of(node).keys().isdisjoint(CHANGES)
                for x, qparams in static_operands(node, arguments, runner.options(node)):
                    found.append(
                        _QuantizerInput(as_float(x), *reach(qparams, x.shape), inputs, is_computed)
                    )
        elif kind(node) is not Kind.INTEGER or not inputs:
            is_computed |= kind(node) is not Kind.DATA_MOVEMENT
            results = (_Value(y, inputs, is_computed) for y in runner.call(node, arguments))
            known.update(zip(node.outputs, results, strict=True))
    return found


def _in_scan(
    node: Node, operands: Sequence[_Value | None], constants: Mapping[int, Any], runner: Runner
) -> list[_QuantizerInput]:
    """Run a scan's body on every step's data, with the first step's state and weights."""
    start = node.options["fixed"] + node.options["carried"]
    stacks = {i: each for i, each in enumerate(operands) if i >= start and each is not None}
    data = {place: each.content for place, each in stacks.items() if each.inputs}

    def step(rows: dict[int, Any]) -> list[_QuantizerInput]:
        given, first = list(operands), -1 if node.options["reverse"] else 0
        for place, each in stacks.items():
            given[place] = each._replace(
                content=rows[place] if place in rows else each.content[first]
            )
        return _quantizer_inputs(node.options["body"], given, constants, runner)

    return jax.vmap(step)(data) if data else step({})
