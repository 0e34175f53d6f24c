"""Turning dequantize → op → quantize into integer ops."""

from typing import Any

from jqnn.graph.builder import Builder, Values
from jqnn.graph.ir import Graph, Node
from jqnn.graph.passes.rules import ACTIVATIONS, activation_after, coded_inputs, moves_values


def integerize(graph: Graph, values: Values, numerics: str) -> Graph:
    """Every op between codes as an integer op. What does not fit a rule stays as it is."""
    rewrite = _Rewrite(graph, values, numerics)
    for node in graph.nodes:
        if not rewrite.replaced.intersection(node.outputs):
            rewrite.visit(node)
    return rewrite.builder.finish(graph.inputs, graph.outputs)


class _Rewrite:
    def __init__(self, graph: Graph, values: Values, numerics: str) -> None:
        self.graph, self.values, self.numerics = graph, values, numerics
        self.builder = Builder(values)
        self.codes: dict[int, int] = {}  # for each dequantized tensor, its codes
        self.replaced: set[int] = set()  # the results of nodes that an integer op has absorbed

    def visit(self, node: Node) -> None:
        inputs = node.operands if node.layer else coded_inputs(node, self.values)
        if node.op == "dequantize":
            self.codes[node.output] = node.input
        elif node.op == "quantize":
            node = node.replace(options={"numerics": self.numerics})
        elif inputs and self.codes.keys() >= set(inputs):
            if moves_values(node, self.values):
                return self._move(node)
            node = self._integer_form(node) or node
        self.builder.add(node)

    def _move(self, node: Node) -> None:
        """Move the codes, and dequantize afterwards."""
        source = self.codes[node.input]
        dtype = self.values.dtype(source)
        moved = tuple(self.values.new(self.values.shape(value), dtype) for value in node.outputs)
        op, rest = ("q.pad", ()) if node.op == "pad" else (node.op, node.inputs[1:])
        self.builder.add(node.replace(op=op, inputs=(source, *rest), outputs=moved))
        for codes, value in zip(moved, node.outputs, strict=True):
            options = {"dtype": str(self.values.dtype(value))}
            self.visit(Node("dequantize", (codes,), (value,), options, node.scope))

    def _integer_form(self, node: Node) -> Node | None:
        activation = node if node.op in ACTIVATIONS else activation_after(node, self.graph)
        last = activation or node
        if rounding := self._rounding(last):
            out, outputs = rounding.inputs[1], rounding.outputs
        elif node.layer:
            out, outputs = None, last.outputs
        else:
            return None
        self.replaced.update(last.outputs, outputs)

        inputs = tuple(None if value is None else self.codes[value] for value in node.inputs)
        options: dict[str, Any] = {"numerics": self.numerics}
        if node.op in ("mean", "avg_pool", "concatenate"):
            options |= node.options
        else:
            options |= {key: node.options[key] for key in node.options.keys() & {"geometry"}}
            options["dtype"] = str(
                self.values.dtype(activation.input if activation else node.output)
            )
            options["activation"] = activation and next(iter(activation.options.values()))
        op = "q.map" if node.op in ACTIVATIONS else f"q.{node.op}"
        return node.replace(op=op, inputs=(*inputs, out), outputs=outputs, options=options)

    def _rounding(self, node: Node) -> Node | None:
        """The quantize node that alone reads the result of `node`."""
        reader = self.graph.sole_reader(node.output)
        return reader if reader is not None and reader.op == "quantize" else None
