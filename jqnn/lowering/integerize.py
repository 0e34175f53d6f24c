"""Turning dequantize → op → quantize into integer ops.

Going forward, each dequantize sinks below the ops that only move or order values. Each quantize
then looks back for an integer op that gives its codes. What fits no rule stays as it is.
"""

import math
from typing import Any

from jqnn.core.convert import exceeds_16_bits
from jqnn.core.qparams import is_uniform
from jqnn.core.qtensor import QTensor
from jqnn.graph import control
from jqnn.graph.builder import Builder, Values
from jqnn.graph.ir import Graph, Node
from jqnn.graph.ops.op import Kind
from jqnn.graph.passes.rules import ACTIVATIONS, moves_values
from jqnn.graph.run import kind
from jqnn.lowering.dry_run import DryRun
from jqnn.lowering.forms import ORDERING, elementwise_region, integer_form
from jqnn.lowering.loops import integerize_inside

_INTEGER_CONTRACTIONS = ("q.conv", "q.linear", "q.dot")
_GIVING_FLOAT32 = ("q.mean", "q.reduce_sum", "q.avg_pool", "q.gather_or_fill")
# Ops whose result is picked from these operands, so that rounding them first changes nothing.
_PICKING = {
    "concatenate": slice(None),
    "pad": slice(2),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, None, 2),
}


def integerize(
    graph: Graph, values: Values, dry_run: DryRun, numerics: str, faithful: bool = False
) -> Graph:
    """Replace every op between codes with an integer op.

    With `faithful`, the reference is the graph's own result rather than a runtime's. Moves then
    return identical codes, other ops stay within a step, and loops and branches are rewritten too.
    """
    rewrite = Rewrite(graph, values, dry_run, numerics, faithful)
    rewrite.visit_all()
    return rewrite.builder.finish(graph.inputs, graph.outputs)


class Rewrite:
    def __init__(
        self, graph: Graph, values: Values, dry_run: DryRun, numerics: str, faithful: bool
    ) -> None:
        self.graph, self.values, self.dry_run = graph, values, dry_run
        self.numerics, self.faithful = numerics, faithful
        self.builder = Builder(values)
        self.codes: dict[int, int] = {}  # for each dequantized tensor, its codes
        self._reals: set[int] = set()  # the real results of integer ops

    def inside(self, graph: Graph) -> "Rewrite":
        return Rewrite(graph, self.values, self.dry_run, self.numerics, self.faithful)

    def visit_all(self) -> None:
        for node in self.graph.nodes:
            self.builder.scope = node.scope
            if node.op in ("quantize", "dequantize") and not self._has_integers(node):
                if node.op == "quantize":
                    self.dry_run.run(self.builder.renamed(node))
                self.builder.add(node)
            elif node.op == "dequantize":
                self.dequantize(node.input, node.output)
            elif node.op == "quantize":
                self._quantize(node)
            elif node.op in control.OPS and self.faithful:
                integerize_inside(self, node)
            elif not (self._sink(node) or self._with_real_result(node)):
                node = self.builder.renamed(node)
                is_on_codes = kind(node) is Kind.DATA_MOVEMENT and (
                    node.input in self.dry_run.forms
                    or isinstance(self.values.constants.get(node.input), QTensor)
                )
                if is_on_codes or kind(node) is Kind.INTEGER or node.op == "qparams":
                    self.dry_run.run(node)
                self.builder.add(node)

    def _has_integers(self, conversion: Node) -> bool:
        """Whether its codes are integers. Around any others, the ops stay as they are."""
        form = self.dry_run.form(self.builder[conversion.operands[-1]])
        format = getattr(form, "qparams", form).format
        if not format.is_integer:
            neighbours = filter(None, self.graph.readers.get(conversion.output, ()))
            for value in (conversion.input, *(v for node in neighbours for v in node.outputs)):
                self.dry_run.refusals[value] = f"{format.name} codes are not integers"
        return format.is_integer

    def dequantize(self, codes: int, value: int) -> None:
        self.codes[value] = self.builder[codes]
        options = {"dtype": str(self.values.dtype(value))}
        self.builder.add(Node("dequantize", (codes,), (value,), options, self.builder.scope))

    def _sink(self, node: Node) -> bool:
        """Move or order the codes, and dequantize afterwards."""
        if not node.operands or node.input not in self.codes:
            return False
        source, rest, options = self.codes[node.input], node.inputs[1:], node.options
        if node.op == "clamp" and options["bounds"] == (0, math.inf):
            op, options = "q.relu", {}
        elif node.op == "map" and [step.op for step in options["body"].nodes] == ["neg"]:
            op, options = "q.neg", {}
        elif node.op == "concatenate" and self.codes.keys() >= set(node.operands):
            op, rest = "q.join", tuple(self.codes[value] for value in node.operands[1:])
            if not self.dry_run.share_grid([self.codes[value] for value in node.operands]):
                return False
        elif moves_values(node, self.values):
            op, rest = ("q.pad", ()) if node.op == "pad" else (node.op, rest)
        elif node.op in ORDERING:
            op = f"q.{node.op}"
        else:
            return False
        moved = node.outputs if kind(node) is Kind.DATA_MOVEMENT else node.outputs[:1]
        moved = tuple(filter(self.values.is_float, moved))
        gives_indices = any(self.graph.readers.get(v) for v in node.outputs[len(moved) :])
        if gives_indices and not self._is_lossless(node.input):
            self.dry_run.refusals[node.output] = "its float type cannot tell all the codes apart"
            return False
        results = [self.values.new(self.values.shape(v), self.values.dtype(source)) for v in moved]
        outputs = (*results, *node.outputs[len(moved) :])
        on_codes = node.replace(op=op, inputs=(source, *rest), outputs=outputs, options=options)
        if not self._add(on_codes, node.output):
            return False
        for codes, value in zip(results, moved, strict=True):
            self.dequantize(codes, value)
        return True

    def _is_lossless(self, value: int) -> bool:
        """Whether a dequantized tensor holds every code exactly."""
        q = self.dry_run.form(self.codes[value])
        floats = (self.values.dtype(value), q.qparams.scale.dtype)
        return q.dtype.itemsize <= 2 and all(dtype.itemsize >= 4 for dtype in floats)

    def _with_real_result(self, node: Node) -> bool:
        """Try an integer op with a float result. A later quantize may still replace it."""
        reader = self.graph.sole_reader(node.output) if node.outputs else None
        form = node.outputs and integer_form(node.output, self.graph, self.values, self.codes)
        if not form:
            return False
        if form.op in _INTEGER_CONTRACTIONS:
            if reader is not None and reader.op in ACTIVATIONS:
                return False  # it is added with that
            if reader is not None and not self.faithful and self._rounds_to_one_grid(reader):
                return False
        elif not (
            (self.faithful or form.op == "q.gather_or_fill")
            and form.op in _GIVING_FLOAT32
            and self.values.dtype(node.output) == "float32"
        ):
            return False
        is_added = self._add(self._completed(form, None, node.output), node.output)
        self._reals.update(node.outputs if is_added else ())
        return is_added

    def _rounds_to_one_grid(self, node: Node) -> bool:
        """Whether it is a quantize that any integer op can end with."""
        out = self.values.constants.get(node.operands[-1]) if node.op == "quantize" else None
        return out is not None and is_uniform(out) and not exceeds_16_bits(out)

    def _quantize(self, node: Node) -> None:
        codes = self._rounded(node.input, node)
        if codes is None:
            self.dry_run.run(node)
            self.builder.add(node)
        else:
            self.builder.alias(node.output, codes)

    def _rounded(self, value: int, quantizer: Node) -> int | None:
        """Compute the codes that `quantizer` would return for `value`, with integer ops alone."""
        out = quantizer.operands[1]
        result = self.values.new(self.values.shape(value), self.values.dtype(quantizer.output))
        if (picked := self._picked(value, quantizer)) is not None:
            return picked
        form = integer_form(value, self.graph, self.values, self.codes)
        # An op that something else reads as floats is not worth running twice.
        is_shared = value in self._reals and self.graph.sole_reader(value) is None
        is_exact = self.faithful and value in self.codes
        form = None if is_shared or is_exact else form
        if form is not None and self._add(self._completed(form, out, result), value):
            return result
        if value in self.codes and self._is_lossless(value):
            inputs = (self.codes[value], out)
            if self.dry_run.has_grid(*inputs):
                self._add(Node("q.clip", inputs, (result,)), value)
                return result
            if not self.faithful:
                self._add(Node("q.requantize", inputs, (result,), quantizer.options), value)
                return result
        return result if self.faithful and self._fuse(value, quantizer, result) else None

    def _picked(self, value: int, quantizer: Node) -> int | None:
        """Round the operands of an op that only picks among their values."""
        node, out = self.graph.producers.get(value), quantizer.operands[1]
        if node is None or value in self.codes or not is_uniform(self.dry_run.form(out)):
            return None
        is_move = kind(node) is Kind.DATA_MOVEMENT and len(node.outputs) == 1
        if not (self.faithful and (is_move or node.op in _PICKING)):
            return None
        places = range(len(node.inputs))[_PICKING.get(node.op, slice(1))]
        found = {place: self._rounded(node.operands[place], quantizer) for place in places}
        if all(codes is None for codes in found.values()):
            return None

        def typed(like: int) -> Any:
            return self.values.types[like]._replace(dtype=self.values.dtype(quantizer.output))

        inputs, emit = list(node.operands), self.builder.emit
        for place, codes in found.items():
            like = typed(inputs[place])
            if codes is None:
                codes = emit("quantize", [inputs[place], out], like, **quantizer.options)
            inputs[place] = emit("codes", [codes], like)
        picked, result = (
            emit(node.op, inputs, typed(value), **node.options),
            self.values.new(*typed(value)),
        )
        self._add(Node("qtensor", (picked, out), (result,)), value)
        return result

    def _fuse(self, value: int, quantizer: Node, result: int) -> bool:
        """Try to fuse an elementwise function of codes, integer results and smaller parameters."""
        values, sources = self.values, self.codes.keys() | self._reals
        body = elementwise_region(value, self.graph, values, sources)
        others = [v for v in body.inputs if v not in sources and values.is_float(v)]
        if sources.isdisjoint(body.inputs) or values.shape(value) in map(values.shape, others):
            return False
        inputs = (*(self.codes.get(v, v) for v in body.inputs), quantizer.operands[1])
        dtypes = tuple(str(values.dtype(v)) for v in body.inputs)
        options = {"body": body, "dtypes": dtypes, **quantizer.options}
        return self._add(Node("q.fused", inputs, (result,), options, self.builder.scope), value)

    def _completed(self, form: Node, out: int | None, result: int) -> Node:
        options = {**form.options, "numerics": self.numerics}
        if self.faithful and form.op in _INTEGER_CONTRACTIONS:
            options["within_step"] = True
        return form.replace(inputs=(*form.inputs, out), outputs=(result,), options=options)

    def _add(self, node: Node, subject: int) -> bool:
        is_accepted = self.dry_run.accepts(node, subject)
        if is_accepted:
            self.builder.add(node)
        return is_accepted
