"""Putting each fitted layer into the graph, in the form that placement has chosen for it."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jqnn._util import digest
from jqnn.calibration.bias import quantize_bias, with_room
from jqnn.core.convert import dequantize, quantize
from jqnn.core.qparams import QParams, with_axis
from jqnn.core.qtensor import QTensor
from jqnn.graph import control
from jqnn.graph.builder import Builder, Values
from jqnn.graph.ir import Graph, Node, Type
from jqnn.graph.ops.float_io import op_for
from jqnn.graph.passes.embeddings import is_row_lookup
from jqnn.graph.run import OPS, inputs_of, steps_of
from jqnn.graph.sites import Site, Table
from jqnn.lowering.placement import Placement
from jqnn.ops.products.float_io import Parameters
from jqnn.spec.specs import LayerSpec

_PRECISIONS = ("default", "high", "highest")


def insert_weights(
    graph: Graph,
    values: Values,
    placement: Placement,
    fitted: Mapping[str, Parameters],
    input_qparams: Mapping[str, QParams],
) -> Graph:
    """Give the layers that pass codes their quantized weights and biases."""
    builder, held = Builder(values), dict[Any, int]()
    layers = {node.layer: node for node in graph.nodes if node.layer in placement.layers}

    def dequantized(codes: int, like: Type) -> int:
        return builder.emit("dequantize", [codes], like, dtype=str(like.dtype))

    @functools.cache
    def parameters(name: str) -> tuple[int, int | None]:
        weight, (rows, bias, *_) = layers[name].operands[1], fitted[name]
        kernel = _as_kernel(rows, values.shape(weight), bias, input_qparams[name])
        # Layers that share a weight share its codes.
        if (key := (weight, id(rows), np.asarray(kernel.qparams.scale).tobytes())) not in held:
            held[key] = values.constant(kernel)
        if bias is not None:
            codes = values.constant(quantize_bias(bias, input_qparams[name], kernel))
            bias = dequantized(codes, Type(bias.shape, np.dtype("float32")))
        return dequantized(held[key], values.types[weight]), bias

    for node in graph.nodes:
        builder.scope = node.scope
        if node.layer in layers:
            node = node.replace(inputs=(node.input, *parameters(node.layer)))
        elif node.outputs and (head := placement.tables.get(node.output)) is not None:
            table = builder.transpose(parameters(head.layer)[0], (1, 0))
            node = node.replace(inputs=(table, *node.inputs[1:]))
        builder.add(node)
    return builder.finish(graph.inputs, graph.outputs)


def _as_kernel(rows: QTensor, shape: Any, bias: Any, input_qparams: QParams) -> QTensor:
    """Convert a weight to Flax's layout, with scales for which int32 holds the bias."""
    qparams = rows.qparams if rows.qparams.axis is None else with_axis(rows.qparams, -1)
    kernel = QTensor(np.asarray(rows.values).T.reshape(shape), qparams)
    peaks = np.abs(np.asarray(rows.values, np.int16).T - np.asarray(qparams.zero_point)).max(0)
    roomy = with_room(kernel.qparams, peaks[None], bias, input_qparams.scale)
    is_same = np.array_equal(roomy.scale, qparams.scale)
    return kernel if is_same else quantize(dequantize(kernel), roomy)


def layer_options(site: Site, spec: LayerSpec, numerics: str) -> dict[str, Any]:
    """Return the node options of a layer that takes and returns floats."""
    own, input_format = site.node.options, spec.activations.input_format(numerics)
    options = {key: own[key] for key in ("dtype", "geometry", "axes") if key in own}
    if precision := own["precision"]:
        is_pair = isinstance(precision, tuple)
        options["precision"] = max(precision, key=_PRECISIONS.index) if is_pair else precision
    if site.node.op == "conv":
        options["window"] = site.weight.shape[len(site.steps) : -2]
    return {"codes": input_format and tuple(input_format), **options}


class FloatIO:
    """The nodes that replace float layers and look-ups, and still take and give floats."""

    def __init__(self, values: Values) -> None:
        self._values, self._held = values, dict[Any, int]()
        self.nodes: dict[int, Node] = {}  # by the result of the node that each replaces
        self._tables: dict[int, int] = {}  # likewise, for a node that is given a whole table
        self._rotations: dict[Any, Any] = {}

    def add_layer(self, site: Site, parameters: Parameters, spec: LayerSpec, numerics: str) -> None:
        op = op_for(site.node.op, rotation := parameters.input_rotation)
        if rotation is not None:  # most layers have the same one
            shared = self._rotations.setdefault(digest(rotation), rotation)
            parameters = parameters._replace(input_rotation=shared)
        options = layer_options(site, spec, numerics)
        inputs = tuple(self._hold(getattr(parameters, name, None)) for name in OPS[op].inputs)
        self.nodes[site.node.output] = site.node.replace(op=op, inputs=inputs, options=options)

    def add_table(self, name: str, table: Table, parameters: Parameters) -> None:
        held = self._hold(parameters.weight), self._hold(parameters.input_gain)
        for index, (node, weight, *_) in enumerate(table.lookups):
            options: dict[str, Any] = {
                "row": weight.shape,
                "fill": None,
                "dtype": str(weight.dtype),
            }
            if is_row_lookup(node, self._values):
                sizes, collapsed = enumerate(node.options["sizes"]), node.options["axes"][1]
                options["row"] = tuple(size for axis, size in sizes if axis not in collapsed)
                options["fill"], outputs = node.options.get("fill"), node.outputs
            else:
                self._tables[node.output] = table.value
                outputs = (self._values.new(*self._values.types[table.value]),)
            layer = "" if table.head or index else name
            new = Node("mixed.embed", (None, *held), outputs, options, node.scope, layer)
            self.nodes[node.output] = new

    def replace_in(self, graph: Graph) -> Graph:
        def replaced(old: Node) -> Node | list[Node]:
            new = self.nodes.get(old.output) if old.outputs else None
            if new is None or old.op.startswith("q."):  # it has found codes for its operands
                return old
            if (table := self._tables.get(old.output)) is not None:
                inputs = tuple(new.output if value == table else value for value in old.inputs)
                return [new, old.replace(inputs=inputs)]
            given = {"indices": old.inputs[1], **inputs_of(old)}
            pairs = zip(OPS[new.op].inputs, new.inputs, strict=True)
            own = (held if name in Parameters._fields else given.get(name) for name, held in pairs)
            return new.replace(inputs=(*own, *steps_of(old)))

        return control.map_nodes(graph, replaced)

    def _hold(self, content: Any) -> int | None:
        """Add a constant once for each identity, so that a shared weight is held once."""
        if content is not None and id(content) not in self._held:
            self._held[id(content)] = self._values.constant(content)
        return self._held.get(id(content))
