"""Writing a model's graph with the rules for TFLite."""

import functools
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeVar

import jax
import numpy as np

from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.graph import control
from jqnn.graph.builder import Builder, Values
from jqnn.graph.dims import Sizes
from jqnn.graph.ir import Graph, Node
from jqnn.graph.ops.arrays import ARRAY_OPS
from jqnn.graph.ops.op import Kind
from jqnn.graph.passes.functions import is_scalar, known_function
from jqnn.graph.run import OPS, Runner, kind
from jqnn.interop.tflite_out.codes import dequantized, in_type, quantized
from jqnn.interop.tflite_out.flatbuffer import Subgraph
from jqnn.interop.tflite_out.integer_io import as_codes, output_as, returning_codes
from jqnn.interop.tflite_out.rules import arrays, float_io, integer, layers, shapes, windows
from jqnn.interop.tflite_out.rules.epilogue import activated
from jqnn.interop.tflite_out.writer import TFLiteWriter
from jqnn.interop.writing import arithmetic, indexing
from jqnn.interop.writing.tensors import Params, Tensor, Unsupported
from jqnn.interop.writing.walk import Walk
from jqnn.interop.writing.writer import Rule
from jqnn.model.qmodel import Program

T = TypeVar("T")
Sides = tuple[T, T]  # for the inputs, and for the outputs

_MODULES = (arithmetic, indexing, arrays, shapes, windows, layers, integer, float_io)
OPERATORS: Mapping[str, Rule] = MappingProxyType(
    {op: rule for module in _MODULES for op, rule in module.RULES.items()}
)


class TFLiteWalk(Walk):
    _writer: TFLiteWriter

    def __init__(self, program: Program, constants: Mapping[int, Any], example: Sizes) -> None:
        super().__init__(program, constants)
        self._graph = _without_nan_masks(self._graph)
        self._writer = TFLiteWriter(OPERATORS, self._traced, example)

    @property
    def differences(self) -> Mapping[str, str]:
        return self._writer.differences

    def run(self, signature: str, names: Sides[Sequence[str]], dtypes: Sides[np.dtype]) -> Subgraph:
        """An integer among `dtypes` replaces floats with the codes that they are rounded to."""
        w, inputs = self._writer, list(map(Tensor.of, names[0], self._inputs))
        if dtypes[0].kind != "f":
            pairs = zip(inputs, self._graph.inputs, strict=True)
            inputs = [as_codes(x, v, self._graph, self._constants, dtypes[0]) for x, v in pairs]
        if dtypes[1].kind != "f":
            self._graph = returning_codes(self._graph)
        outputs = dict(zip(names[1], self._outputs(inputs, "to_tflite"), strict=True))
        if dtypes[1].kind != "f":
            outputs = {name: output_as(w, name, y, dtypes[1]) for name, y in outputs.items()}
        return w.finished(signature, outputs)

    def _input(self, x: Tensor) -> Tensor:
        """Codes come with the model's own grid, whose type may not be theirs."""
        w, own, name = self._writer, x.params, str(x.source)
        given = own if own is None or own.dtype == x.dtype else in_type(own, x.dtype)
        w.inputs.append(x := w.declared(name, x.replace(params=given)))
        return x if own is None else quantized(w, x, own)

    def _write_op(self, node: Node, known: Mapping[int, Any], options: dict[str, Any]) -> Any:
        w, holds_rows = self._writer, OPS[node.op].holds_rows or node.op == "mixed.embed"
        if holds_rows and node.inputs[1] not in self._constants:
            raise Unsupported("its weight is picked when the model runs")
        inputs: list[Any] = [
            self._constants[value] if holds_rows and place == 1 else self._value(value, known)  # type: ignore[index]
            for place, value in enumerate(node.inputs)
        ]
        if (
            kind(node) is Kind.DATA_MOVEMENT
            and inputs[0].params
            and not inputs[0].params.is_uniform
        ):
            inputs[0] = dequantized(w, inputs[0])  # its scales would have to follow the move
        if node.op == "q.map":
            body = node.options["activation"]
            is_uniform = not isinstance(body, Graph) or is_scalar(body, self._constants)
            options["table"] = functools.partial(self._table, node) if is_uniform else None
        if node.op == "map" and (name := known_function(node.options["body"], self._constants)):
            return activated(w, inputs[0], name)
        if node.op in ARRAY_OPS and node.op != "map":
            return w(node.op, *inputs, **options)
        return OPERATORS[node.op](w, *inputs, **options)

    def _table(self, node: Node, source: Params) -> np.ndarray:
        """The node's own result for each code, from the lowest."""
        if node.inputs[-1] not in self._constants:
            raise Unsupported("its scale is computed when the model runs")
        info, graphs = np.iinfo(source.dtype), node.subgraphs
        rank = max((self._constants[v].ndim for body in graphs for v in body.constants), default=1)
        every = (
            np.arange(info.min, info.max + 1).astype(source.dtype).reshape(-1, *(1,) * (rank - 1))
        )
        qparams = QParams(source.scale.content, source.zero_point.content, source.dtype)
        call = functools.partial(Runner(self._constants, {}).call, node)
        with jax.debug_nans(False):
            (y,) = jax.jit(call)([QTensor(every, qparams), self._constants[node.inputs[-1]]])  # type: ignore[index]
        return np.asarray(y.values).ravel()


def _without_nan_masks(graph: Graph) -> Graph:
    """They would cost float operators around the whole model, for inputs that no sensor gives."""
    builder = Builder(Values())
    for node in graph.nodes:
        if node.op == "nan_where":
            builder.alias(node.output, node.input)
        elif node.op in control.OPS:
            bodies = [_without_nan_masks(body) for body, _ in control.bindings(node)]
            builder.add(control.with_subgraphs(node, bodies))
        else:
            builder.add(node)
    return builder.finish(graph.inputs, graph.outputs)
