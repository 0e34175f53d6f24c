"""Writing a model's graph with the rules for ONNX."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from jqnn.graph.ir import Node
from jqnn.graph.ops.arrays import ARRAY_OPS
from jqnn.graph.ops.op import Kind
from jqnn.graph.run import kind
from jqnn.interop.onnx_out.codes import movable
from jqnn.interop.onnx_out.conditions import checked
from jqnn.interop.onnx_out.protos import Nodes
from jqnn.interop.onnx_out.rounding import ExactRounding
from jqnn.interop.onnx_out.rows import WeightRows
from jqnn.interop.onnx_out.rules import (
    bits,
    contractions,
    elementwise,
    float_io,
    indexing,
    integer,
    layers,
    pools,
    reductions,
    shapes,
)
from jqnn.interop.onnx_out.tensors import carrier
from jqnn.interop.onnx_out.writer import OnnxWriter
from jqnn.interop.writing import arithmetic
from jqnn.interop.writing import indexing as common_indexing
from jqnn.interop.writing.tensors import Tensor, Unsupported
from jqnn.interop.writing.walk import Walk
from jqnn.interop.writing.writer import Rule
from jqnn.model.qmodel import Program

OPERATORS: Mapping[str, Rule] = MappingProxyType(
    {
        op: rule
        for module in (
            arithmetic,
            common_indexing,
            elementwise,
            bits,
            shapes,
            indexing,
            reductions,
            pools,
            contractions,
            layers,
            integer,
            float_io,
        )
        for op, rule in module.RULES.items()
    }
)
_ON_ROWS = float_io.RULES.keys() - {"mixed.dot"}


class OnnxWalk(Walk):
    _writer: OnnxWriter

    def __init__(
        self,
        program: Program,
        constants: Mapping[int, Any],
        nodes: Nodes,
        inputs: Sequence[str],
        weight_dtype: str,
        exact: bool,
    ) -> None:
        super().__init__(program, constants)
        self._names, self._signature = inputs, program.signature
        self._writer = OnnxWriter(
            OPERATORS, nodes, program.signature, inputs, weight_dtype, exact, self._traced
        )
        self._known_rows: dict[int, WeightRows] = {}

    def run(self) -> tuple[list[Tensor], list[Tensor]]:
        """The model's inputs and outputs, in their own types and layouts."""
        w, inputs = self._writer, list(map(Tensor.of, self._names, self._inputs))
        outputs = list(map(w.arranged, self._outputs(inputs, "to_onnx")))
        names = checked(w, self._signature, [w.name(w.unpacked(y, y.dtype)) for y in outputs])
        return inputs, list(map(Tensor.held_in, outputs, names))

    def _input(self, x: Tensor) -> Tensor:
        return x if carrier(x.dtype) == x.dtype else self._writer.packed(x.source, x.dtype, x)

    def _write_op(self, node: Node, known: Mapping[int, Any], options: dict[str, Any]) -> Any:
        w = self._writer
        inputs: list[Any] = [
            self._rows(value) if place == 1 and node.op in _ON_ROWS else self._value(value, known)
            for place, value in enumerate(node.inputs)
        ]
        if kind(node) is Kind.DATA_MOVEMENT:
            inputs[0] = movable(w, inputs[0])
        if node.op in ARRAY_OPS and node.op != "map":
            return w(node.op, *inputs, **options)
        if w.exact and "numerics" in options:
            rounding = ExactRounding(w, node, self._constants, self._sizes, inputs, options)
            return rounding.write(OPERATORS[node.op])
        return OPERATORS[node.op](w, *inputs, **options)

    def _rows(self, value: Any) -> Any:
        if value not in self._constants:
            raise Unsupported("its weight is picked when the model runs")
        if (q := self._constants[value]).ndim > 2:
            return q
        if id(q) not in self._known_rows:  # a loop may use them again
            is_table = any(n.op == "mixed.embed" and value in n.inputs for n in self._graph.walk())
            self._known_rows[id(q)] = WeightRows(q, is_table)
        return self._known_rows[id(q)]
