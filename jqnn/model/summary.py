"""What a quantized model holds and computes, as data and as text."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from jqnn._text import byte_size, counted, table
from jqnn.core.formats import format_of
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.graph.ir import Graph, Node
from jqnn.graph.signature import Signature
from jqnn.model.check import Check, Repair
from jqnn.model.layers import kernel_shape
from jqnn.model.work import Call, operand_dtypes, work_by_node
from jqnn.ops.products.float_io import InputFormat, Parameters
from jqnn.spec.recipe import Recipe

_MOST_FLOAT_ROWS = 20
_OPS = {"map": "elementwise", "call": "linear_solve"}


@dataclasses.dataclass(frozen=True)
class LayerSummary:
    name: str
    op: str
    weight_shape: tuple[int, ...]
    input_dtype: str
    weight_dtype: str
    output_dtype: str
    weight_bits: int | None  # None unless the codes are narrower than their type
    nbytes: int
    multiply_adds: int
    input_bits: int | None = None  # as `weight_bits`


@dataclasses.dataclass(frozen=True)
class FloatOp:
    """Work that stayed in floating point."""

    name: str  # of the layer, or else of the place in the model
    op: str
    reason: str
    multiply_adds: int


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """A description of a quantized model, from `QModel.summary`. It prints as a table.

    `sqnr_db` and the fields after it record what `quantize_model` measured. They are saved with the
    model, but a copy with other parameters has their defaults.

    Attributes:
        inputs: The types and shapes of the call for which multiply-adds are counted.
        layers: One record for each layer, with `name`, `op`, `weight_shape`, `input_dtype`,
            `weight_dtype`, `output_dtype`, `nbytes`, `multiply_adds`, `weight_bits` and
            `input_bits`. The last two are None unless the codes are narrower than their type.
        float_ops: One record for each op that stayed float, with `name` (of its layer or its place
            in the model), `op`, `reason` and `multiply_adds`.
        nbytes: The bytes that the model's parameters take in memory.
        packed_nbytes: The bytes that they take in a file, where narrow codes are packed.
        multiply_adds: The number of multiply-adds in one call. It counts matrix products,
            convolutions, products that are written as sums, and the textbook cost of linear solves,
            factorizations and FFTs. Each step of a loop counts, and each branch counts once.
        integer_share: The share of the multiply-adds, from 0 to 1, whose operands are both
            integers. A weight-only layer multiplies floats, so it adds nothing to this.
        has_open_loops: Whether a loop's length depends on the data. Such a loop counts as one step.
        sqnr_db: The signal-to-quantization-noise ratio of the worst output against the float model,
            in decibels, or None if nothing was measured. Higher is better.
        checked_examples: The number of calibration examples on which `sqnr_db` was measured.
        is_held_out: Whether those examples had no part in choosing the ranges and weights.
        repairs: One record for each change that was made to the recipe, with `layer`, `remedy` and
            `reason`.
        recipe: The recipe with those repairs as rules. It reproduces the model from the same
            batches, without a search.
    """

    inputs: tuple[str, ...]
    layers: tuple[LayerSummary, ...]
    float_ops: tuple[FloatOp, ...]
    nbytes: int
    multiply_adds: int
    integer_share: float
    packed_nbytes: int = 0
    has_open_loops: bool = False
    sqnr_db: float | None = None
    checked_examples: int = 0
    is_held_out: bool = False
    repairs: tuple[Repair, ...] = ()
    recipe: Recipe | None = None

    def __repr__(self) -> str:
        header = (
            "layer",
            "op",
            "weight shape",
            "input",
            "weight",
            "output",
            "bytes",
            "multiply-adds",
        )
        rows = [
            (
                *(layer.name, layer.op, "x".join(map(str, layer.weight_shape))),
                f"{layer.input_bits} bits" if layer.input_bits else layer.input_dtype,
                f"{layer.weight_bits} bits" if layer.weight_bits else layer.weight_dtype,
                layer.output_dtype,
                *(layer.nbytes, layer.multiply_adds),
            )
            for layer in self.layers
        ]
        # Rounded down, so that 100% means all of them.
        share = math.floor(self.integer_share * 1000) / 1000
        size, packed = byte_size(self.nbytes), byte_size(self.packed_nbytes)
        size += f" in memory and {packed} in a file" * (packed != size)
        lines = [
            table(header, rows),
            "",
            f"{counted(len(self.layers), 'layer')}, {size}. {share:.1%} of "
            f"{self.multiply_adds:,} multiply-adds are in integers, for {', '.join(self.inputs)}.",
        ]
        if self.has_open_loops:
            lines.append("A loop whose length depends on the data counts as one step.")
        if self.sqnr_db is not None:
            examples = f"{'held-out ' * self.is_held_out}calibration example"
            where = counted(self.checked_examples, examples)
            lines.append(f"Its outputs have an SQNR of {self.sqnr_db:.1f} dB, on {where}.")
        repairs = list(map(dataclasses.astuple, self.repairs))
        repaired = ["", "Repaired:", table(("layer", "remedy", "reason"), repairs)] * bool(repairs)
        if not self.float_ops:
            is_whole = self.integer_share == 1 or not self.multiply_adds
            rest = "The others are in layers whose inputs or weights are not integers."
            return "\n".join([*lines, "Nothing stayed float." if is_whole else rest, *repaired])
        floats = table(("where", "op", "count", "reason"), _float_rows(self.float_ops))
        return "\n".join([*lines, *repaired, "", "Stayed float:", floats])


def _float_rows(ops: Sequence[FloatOp]) -> list[tuple[Any, ...]]:
    """A row for each op and reason. A long list names only the first place of each."""
    is_long = len({(op.name, op.op, op.reason) for op in ops}) > _MOST_FLOAT_ROWS
    places: dict[tuple[Any, ...], list[str]] = {}
    for op in ops:
        places.setdefault((is_long or op.name, op.op, op.reason), []).append(op.name)
    return [
        (names[0] + ", ..." * (len(set(names)) > 1), op, len(names), reason)
        for (_, op, reason), names in places.items()
    ]


def summarize(
    graph: Graph,
    signature: Signature,
    calls: Sequence[Call],
    constants: Mapping[int, Any],
    nbytes: int,
    packed_nbytes: int,
    held: Mapping[str, Mapping[str, Any]],
    check: Check | None,
) -> Summary:
    """Build a summary. `held` has each layer's inputs by name, with None for activations."""
    layers, float_ops, place = [], [], "at the start"
    producers = {value: node for node in graph.walk() for value in node.outputs}
    found = list(work_by_node(graph, calls, constants, dict(signature.example)))
    for (node, inputs, results), work, _ in found:
        if node.layer:
            layer = _layer(node, inputs, results, work.total, held[node.layer])
            bits = _input_bits(node, inputs[0], producers, constants)
            layers.append(dataclasses.replace(layer, input_bits=bits))
            place = f"after {node.layer}"
        if node.why_float or (work.integer < work.total and not node.layer):
            op = _OPS.get(node.op, node.options.get("primitive", node.op))
            why = node.why_float or "its operands are not integers"
            float_ops.append(FloatOp(node.layer or node.scope or place, op, why, work.total))
    total, integer = (sum(step.work[side] for step in found) for side in range(2))
    return Summary(
        tuple(f"{x.dtype}{list(x.shape)}" for x in signature.example_inputs()),
        tuple(layers),
        tuple(float_ops),
        nbytes,
        total,
        integer / total if total else 0.0,
        packed_nbytes,
        any(step.is_open and step.work.total for step in found),
        **(vars(check) if check else {}),
    )


def _narrowed(qparams: QParams) -> int | None:
    bits = int(qparams.bits.max())
    return bits if bits < qparams.format.bits else None


def _input_bits(
    node: Node, x: Any, producers: Mapping[int, Node], constants: Mapping[int, Any]
) -> int | None:
    """The width of a layer's input codes, if it is less than their type's."""
    if not isinstance(x, QTensor):
        own = InputFormat(*codes) if (codes := node.options.get("codes")) else None
        return own.bits if own and own.bits and own.bits < format_of(own.dtype).bits else None
    source = producers.get(node.input)
    while source is not None and source.operands:  # back to the op that made the codes
        given = [c for c in map(constants.get, source.operands) if isinstance(c, QParams)]
        if given:
            return _narrowed(given[-1])
        source = producers.get(source.operands[0])
    return None


def _layer(
    node: Node, inputs: list[Any], results: list[Any], work: int, held: Mapping[str, Any]
) -> LayerSummary:
    # An imported layer may compute its weight, and a product of two activations has none.
    w = inputs[1] if held.get("weight") is None else held["weight"]
    own = (held.get(name) for name in Parameters._fields[1:])
    parts = [x for x in (w if "weight" in held else None, *own) if x is not None]
    nbytes = sum(x.nbytes if hasattr(x, "nbytes") else x.size * x.dtype.itemsize for x in parts)
    shape = kernel_shape(node, w.shape) if "weight" in held else ()
    dtypes = *operand_dtypes(node, inputs), str(results[0].dtype)
    bits = _narrowed(w.qparams) if isinstance(w, QTensor) and w.size else None
    return LayerSummary(node.layer, node.base, shape, *dtypes, bits, nbytes, work)
