"""Writing a model's graph, one node at a time."""

import abc
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jqnn._text import printable
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.graph import control, jaxpr
from jqnn.graph.builder import Values
from jqnn.graph.dims import is_fixed, resolve
from jqnn.graph.ir import Graph, Node
from jqnn.graph.passes.constants import fold_constants, postpone_broadcasts
from jqnn.graph.run import Runner, at_step, inputs_of, steps_of
from jqnn.interop.symbolic import symbolic_inputs, symbolic_sizes
from jqnn.interop.writing.indexing import row_of, stack
from jqnn.interop.writing.result import FloatStep
from jqnn.interop.writing.tensors import Tensor, Unsupported, constant
from jqnn.interop.writing.writer import MissingRule, Writer
from jqnn.model.qmodel import Program
from jqnn.ops.products.float_io import Parameters

_PRODUCTS = ("conv", "linear", "dot", "experts")
INTEGER_PRODUCTS = ("q.conv", "q.linear", "q.dot")


class UnsupportedOps(ValueError):
    """The error for a model that cannot be written. `lines` has one entry for each op."""

    def __init__(self, message: str, lines: Sequence[str] = ()) -> None:
        super().__init__("\n  ".join([message, *lines]))
        self.lines = lines


class Walk(abc.ABC):
    """It unrolls scans, inlines subgraphs, and lists what is float or cannot be written.

    A format's own walk sets `_writer`, and says how an input enters and how a node is written.
    """

    _writer: Writer

    def __init__(self, program: Program, constants: Mapping[int, Any]) -> None:
        self._graph, self._constants = program.graph, dict(constants)
        self._sizes = symbolic_sizes(program.signature)
        self._inputs = symbolic_inputs(program.signature, self._sizes)
        self.float_ops: dict[Any, FloatStep] = {}  # once, however many steps a scan has
        self.float_layers: dict[str, Node] = {}

    @abc.abstractmethod
    def _input(self, x: Tensor) -> Tensor:
        """An input as the rules take it."""

    @abc.abstractmethod
    def _write_op(self, node: Node, known: Mapping[int, Any], options: dict[str, Any]) -> Any:
        """The node's result, or a list of them."""

    def _outputs(self, inputs: Sequence[Tensor], caller: str) -> list[Tensor]:
        """Write every node. One error names all that `caller` cannot write."""
        refusals, place = dict[str, dict[str, None]](), "at the start"
        known = dict(zip(self._graph.inputs, inputs, strict=True))
        for value, x in known.items():
            try:
                self._writer.require_type(x.dtype)
                self._writer.place = str(x.source)
                known[value] = self._input(x)
            except Unsupported as error:
                refusals.setdefault(f"input ({error})", {})[str(x.source)] = None
        for node in self._graph.nodes:
            where = node.layer or node.scope or place
            try:
                self._visit(node, known, where)
            except Unsupported as error:
                for problem in error.args:
                    label = (
                        problem if isinstance(problem, MissingRule) else f"{node.op} ({problem})"
                    )
                    refusals.setdefault(label, {})[where] = None
                known.update(zip(node.outputs, self._stand_ins[id(node)], strict=True))
            place = f"after {node.layer}" if node.layer else place
        if refusals:
            lines = [printable(f"{op}: {', '.join(places)}") for op, places in refusals.items()]
            raise UnsupportedOps(f"{caller} cannot write these ops:", lines)
        self._writer.place = "output"
        return [self._value(value, known) for value in self._graph.outputs]

    def _value(self, value: int | None, known: Mapping[int, Any]) -> Any:
        if value is None or value in known:
            return known.get(value)  # type: ignore[arg-type]
        content = self._constants[value]
        if not isinstance(content, QTensor | QParams):
            self._writer.require_type(content.dtype)
        return constant(content)

    def _visit(self, node: Node, known: dict[int, Any], where: str) -> None:
        if missing := self._missing(node):
            raise Unsupported(*missing)
        if node.op in ("scan", "switch"):
            results = (self._scan if node.op == "scan" else self._switch)(node, known, where)
            known.update(zip(node.outputs, results, strict=True))
            return
        self._writer.place, self._writer.float_reasons = node.layer or node.scope or node.op, {}
        self._write(node, known)
        self._note_floats(node, where)

    def _body(self, body: Graph, given: Sequence[Any], where: str) -> list[Tensor]:
        """What is not a `Tensor` among its inputs is a constant."""
        known: dict[int, Any] = {}
        for value, x in zip(body.inputs, given, strict=True):
            (known if isinstance(x, Tensor) else self._constants)[value] = x
        for node in body.nodes:
            self._visit(node, known, node.layer or node.scope or where)
        return [self._value(value, known) for value in body.outputs]

    def _scan(self, node: Node, known: Mapping[int, Any], where: str) -> list[Tensor]:
        """Unrolled, so that each step's weights are constants that a runtime can pack."""
        w, loop, length = self._writer, control.carried(node), node.options["length"]
        if not (isinstance(length, int) and length):
            raise Unsupported(f"it cannot be unrolled {length} times")
        given = [known[v] if v in known else self._constants[v] for v in node.operands]
        carry, outputs = [self._value(node.operands[place], known) for place in loop], {}
        for step in range(length)[:: -1 if node.options["reverse"] else 1]:
            rows = (
                row_of(w, x, step) if isinstance(x, Tensor) else x[step] for x in given[loop.stop :]
            )
            results = self._body(node.options["body"], [*given[: loop.start], *carry, *rows], where)
            carry, outputs[step] = results[: len(loop)], results[len(loop) :]
        each = zip(*(outputs[step] for step in range(length)), strict=True)
        return [*carry, *(stack(w, rows) for rows in each)]

    def _switch(self, node: Node, known: Mapping[int, Any], where: str) -> list[Tensor]:
        """Every branch runs, and the index picks among their results."""
        w, index = self._writer, self._value(node.input, known)
        given = [known[v] if v in known else self._constants[v] for v in node.operands[1:]]
        results = [self._body(branch, given, where) for branch in node.options["branches"]]
        return [w("select", index, *cases) for cases in zip(*results, strict=True)]

    def _write(self, node: Node, known: dict[int, Any]) -> None:
        if self._is_constant(node):
            arguments = [self._constants[value] for value in node.operands]
            (self._constants[node.output],) = Runner(self._constants, {}).call(node, arguments)
            return
        if steps_of(node):
            own = at_step(node, list(map(self._constants.get, node.inputs)))  # type: ignore[arg-type]
            held = {
                ~v: own[name] for name, v in inputs_of(node).items() if name in Parameters._fields
            }
            self._constants |= held
            node = node.replace(
                inputs=tuple(
                    ~v if v is not None and ~v in held else v for v in node.inputs[: len(own)]
                )
            )
        if node.op == "qparams":
            node = node.replace(inputs=(*node.inputs[:2], self._unspread(node.operands[2])))
        options = {name: self._bound(option) for name, option in node.options.items()}
        options.pop("exact", None)  # each of a file's nodes rounds by itself
        results = self._write_op(node, known, options)
        results = results if isinstance(results, list) else [results]
        known.update(zip(node.outputs, results, strict=True))

    def _missing(self, node: Node) -> list[MissingRule]:
        nested = (inner for graph in node.subgraphs for inner in graph.walk())
        return [
            MissingRule(each.options.get("primitive", each.op))
            for each in (node, *nested)
            if each.op not in self._writer.rules and each.op not in ("scan", "switch")
        ]

    def _unspread(self, value: int) -> int:
        """What it repeats, as `vmap` does with a number of bits."""
        while (node := self._graph.producers.get(value)) and node.op in ("broadcast", "reshape"):
            value = node.input
        return value

    def _is_constant(self, node: Node) -> bool:
        """A weight is moved now, so that its parameters can follow. Steps are counted now too."""
        is_move = node.op in ("reshape", "transpose") and isinstance(
            self._constants.get(node.input), QTensor
        )
        is_count = node.op == "iota" and len(node.options["shape"]) == 1
        return (is_move or is_count) and is_fixed(tuple(node.options.values()))

    def _bound(self, option: Any) -> Any:
        if isinstance(option, Graph):
            return functools.partial(self._inline, option)
        return resolve(option, self._sizes)

    def _inline(self, body: Graph, *inputs: Tensor) -> list[Tensor]:
        known = dict(zip(body.inputs, inputs, strict=True))
        for node in body.nodes:
            if node.op not in self._writer.rules:
                raise Unsupported(MissingRule(node.options.get("primitive", node.op)))
            self._write(node, known)
        return [self._value(value, known) for value in body.outputs]

    def _traced(self, function: Callable[..., Any], *tensors: Tensor) -> Tensor:
        values, types = Values(), (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in tensors)
        graph = jaxpr.read(jax.make_jaxpr(function)(*types), [], values)
        graph = fold_constants(postpone_broadcasts(graph, values), values)
        inner = copy.copy(self)
        inner._graph, inner._constants = graph, values.constants
        return inner._inline(graph, *(x.replace(params=None) for x in tensors))[0]

    def _note_floats(self, node: Node, where: str) -> None:
        reasons = self._writer.float_reasons
        if node.why_float or node.op in _PRODUCTS:
            reasons[""] = ": ".join(filter(None, ("float in jqnn too", node.why_float)))
        op = "elementwise" if node.op in ("map", "q.map", "q.fused") else node.base
        for part, why in reasons.items():
            self.float_ops[node.outputs, part] = FloatStep(where, part or op, why)
        if "" in reasons and (node.layer or node.op in INTEGER_PRODUCTS):
            self.float_layers[where] = node

    @functools.cached_property
    def _stand_ins(self) -> dict[int, list[Any]]:
        """Each node's results without their content, so that the walk can pass a refused node."""
        results: dict[int, list[Any]] = {}

        def stand_in(x: Any) -> Any:
            if isinstance(x, QParams):
                return constant(QParams(1.0, dtype=x.dtype if x.format.is_integer else "int8"))
            if not isinstance(x, QTensor):
                return Tensor.of("refused", x)
            params = stand_in(x.qparams)
            return Tensor.of("refused", x).replace(dtype=params.dtype, params=params)

        def watch(node: Node, _: list[Any], outputs: list[Any]) -> None:
            results[id(node)] = list(map(stand_in, outputs))

        runner = Runner(self._constants, self._sizes, watch=watch)
        jax.eval_shape(functools.partial(runner.run, self._graph), *self._inputs)
        return results
