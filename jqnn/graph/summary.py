"""What a quantized model holds and computes, as data and as text."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jqnn._text import byte_size, table
from jqnn.core.packing import packed_width
from jqnn.graph.dims import Sizes, resolve
from jqnn.graph.ir import Graph, Node
from jqnn.graph.layers import kernel_shape
from jqnn.graph.passes import control
from jqnn.graph.signature import Signature

_MOST_FLOAT_ROWS = 20

Call = tuple[Node, list[Any], list[Any]]  # with the shapes and types of its inputs and results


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


@dataclasses.dataclass(frozen=True)
class FloatOp:
    """Work that stayed in floating point."""

    name: str  # of the layer, or else of the place in the model
    op: str
    reason: str
    multiply_adds: int


@dataclasses.dataclass(frozen=True, repr=False)
class Summary:
    """Prints as a table. Multiply-adds are counted for one call with the `inputs` shown."""

    inputs: tuple[str, ...]
    layers: tuple[LayerSummary, ...]
    float_ops: tuple[FloatOp, ...]
    nbytes: int
    multiply_adds: int
    integer_share: float  # of the multiply-adds, from 0 to 1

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
                layer.input_dtype,
                f"{layer.weight_bits} bits" if layer.weight_bits else layer.weight_dtype,
                layer.output_dtype,
                *(layer.nbytes, layer.multiply_adds),
            )
            for layer in self.layers
        ]
        # Rounded down, so that 100% means all of them.
        share = math.floor(self.integer_share * 1000) / 1000
        lines = [
            table(header, rows),
            "",
            f"{len(self.layers)} layers, {byte_size(self.nbytes)}. {share:.1%} of "
            f"{self.multiply_adds:,} multiply-adds are in integers, for {', '.join(self.inputs)}.",
        ]
        if not self.float_ops:
            return "\n".join([*lines, "Nothing stayed float."])
        floats = _float_rows(self.float_ops)
        return "\n".join(
            [*lines, "", "Stayed float:", table(("where", "op", "count", "reason"), floats)]
        )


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
    nbytes: int,
    held: Mapping[str, Sequence[Any]],
) -> Summary:
    """`held` has each layer's weight first, then its bias and the like."""
    by_node = {id(call[0]): call for call in calls}
    layers, float_ops, total, integer, place = [], [], 0, 0, "at the start"
    for node, times in _with_repeats(graph, dict(signature.example)):
        if id(node) not in by_node:
            continue
        _, inputs, results = by_node[id(node)]
        work = times * _multiply_adds(node, inputs, results)
        total += work
        integer += work if _is_on_integers(node, inputs) else 0
        if node.layer:
            layers.append(_layer(node, inputs, results, work, held[node.layer]))
            place = f"after {node.layer}"
        if node.why_float:
            op = "elementwise" if node.op == "map" else node.options.get("primitive", node.op)
            float_ops.append(FloatOp(node.layer or node.scope or place, op, node.why_float, work))
    shown = tuple(f"{x.dtype}{list(x.shape)}" for x in signature.example_inputs())
    share = integer / total if total else 0.0
    return Summary(shown, tuple(layers), tuple(float_ops), nbytes, total, share)


def _with_repeats(graph: Graph, sizes: Sizes, times: int = 1) -> Iterator[tuple[Node, int]]:
    """A scan counts every step, a while loop one step, and each branch once."""
    for node in graph.nodes:
        yield node, times
        for body in node.subgraphs if node.op in control.OPS else ():
            steps = resolve(node.options.get("length", 1), sizes)
            yield from _with_repeats(body, sizes, times * steps)


def _input_dtype(node: Node, inputs: list[Any]) -> str:
    return str((node.options.get("codes") or [inputs[0].dtype])[0])


def _is_on_integers(node: Node, inputs: list[Any]) -> bool:
    if node.op in ("mixed.linear", "mixed.conv"):
        return "int" in _input_dtype(node, inputs) and inputs[1].qparams.format.is_integer
    return not node.why_float


def _layer(
    node: Node, inputs: list[Any], results: list[Any], work: int, held: Sequence[Any]
) -> LayerSummary:
    # A float layer in a loop may compute its weight there.
    w = inputs[1] if held[0] is None else held[0]
    dtypes = _input_dtype(node, inputs), str(w.dtype), str(results[0].dtype)
    parts = (t for t in (w, *held[1:]) if t is not None)
    nbytes = sum(t.nbytes if hasattr(t, "nbytes") else t.size * t.dtype.itemsize for t in parts)
    shape = kernel_shape(node, w.shape)
    return LayerSummary(node.layer, node.base, shape, *dtypes, packed_width(w), nbytes, work)


def _multiply_adds(node: Node, inputs: list[Any], results: list[Any]) -> int:
    if node.base in ("conv", "linear"):
        return results[0].size * math.prod(kernel_shape(node, inputs[1].shape)[:-1])
    if node.base == "dot":
        return results[0].size * math.prod(inputs[0].shape[a] for a in node.options["axes"][0][0])
    return 0
