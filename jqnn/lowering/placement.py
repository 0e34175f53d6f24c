"""Deciding which tensors become codes, and writing that down as quantize and dequantize nodes.

The input of each chosen layer is quantized. Another node runs on integers when its inputs are
codes anyway and an integer node reads its result. So tensors stay int8 between layers, while
nothing is rounded only to be read as floats.

LiteRT's kernels give codes of the type that they take. For that target a layer's result is always
rounded, the model's outputs are, and all the ops between two layers work on one type.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jqnn.calibration.bias import kernel_qparams
from jqnn.core.convert import quantize
from jqnn.core.formats import label
from jqnn.core.qparams import QParams
from jqnn.graph.builder import Builder, Values
from jqnn.graph.ir import Graph, Node
from jqnn.graph.passes.rules import (
    GATHERS,
    activation_after,
    moves_values,
    quantized_inputs,
    tied_tables,
)
from jqnn.graph.sites import Site, Table
from jqnn.ops.products.epilogue import SAFE_DEPTH, can_overflow
from jqnn.spec.specs import LayerSpec, Spec

_ALSO_IN_LITERT = ("sub", "mul", "softmax")
_MOST_INT8_CLASSES = 500  # past about 511, LiteRT's int8 softmax stops the process on even scores


@dataclasses.dataclass(frozen=True)
class Placement:
    layers: Mapping[str, Spec]  # the input that each integer layer asks for
    integer: frozenset[int]  # the results of the nodes that run on integers
    observed: Mapping[int, Spec]  # the tensors that get parameters of their own, in order
    origins: Mapping[int, int]  # for a tensor of moved codes, the observed one that they come from
    measured: Mapping[int, int]  # the tensors whose values an observed one has to cover, in order
    requantized: frozenset[str]  # the layers that round their input again, to codes of their own
    tables: Mapping[int, Node]  # the look-ups that read an integer layer's codes, as `tied_tables`

    def input_of(self, layer: Node) -> tuple[int, Spec]:
        """The observed tensor that a layer's input comes from, and how the layer wants it."""
        return self.origins.get(layer.input, layer.input), self.layers[layer.layer]


def float_setting(spec: LayerSpec, for_litert: bool) -> str:
    """Name a setting that keeps any layer from taking and returning codes, or return ""."""
    weights, activations = spec.weights, spec.activations
    types = ("int8", "int16" if for_litert else "uint8")
    asked = {
        f"{activations.mode} activations": not spec.has_static_input,
        f"{label(activations.dtype)} activations": activations.dtype not in types,
        f"{label(weights.dtype)} weights": not weights.format.is_integer or weights.format.bits > 8,
        "weights in blocks": weights.block is not None,
        f"{weights.scale_dtype} scales": weights.scale_dtype != "float32",
        "a rescaled input": spec.rescale != "none",
        "a transformed input": spec.transform != "none",
        "weights with a zero point (set symmetric: true)": for_litert
        and not (weights.symmetric and weights.dtype.startswith("int")),
    }
    return next(filter(asked.get, asked), "")


def can_pass_codes(
    site: Site,
    spec: LayerSpec,
    for_litert: bool,
    table: Table | None = None,
    is_shared: bool = False,
) -> bool:
    """Whether a layer can take and return codes, rather than floats.

    `table` is the embedding table that has the same weight, if any. `is_shared` says that other
    entry points may read that table.
    """
    if site.is_nested or site.node.op not in ("conv", "linear") or float_setting(spec, for_litert):
        return False
    lookups = table.lookups if table else ()
    if any(is_shared or each.is_nested or each.node.op not in GATHERS for each in lookups):
        return False
    if site.weight.size <= SAFE_DEPTH * site.weight.shape[-1]:
        return True
    kernel = site.weight.astype(np.float32)
    return not can_overflow(quantize(kernel, kernel_qparams(kernel, None, 1.0, spec.weights)))


def place(
    graph: Graph,
    values: Values,
    layers: Mapping[str, Spec],
    fuse_all: bool,
    for_litert: bool = False,
) -> Placement:
    """Decide which tensors become codes, given the `layers` that ask for codes as their input."""

    def operands(node: Node) -> tuple[int, ...]:
        is_extra = for_litert and node.op in _ALSO_IN_LITERT and values.is_float(node.output)
        return node.operands if is_extra else quantized_inputs(node, values)

    def is_candidate(node: Node, coded: set[int]) -> bool:
        inputs = operands(node)
        return node.layer in layers if node.layer else bool(inputs) and coded.issuperset(inputs)

    coded = {node.input for node in graph.nodes if node.layer in layers}
    candidates = []
    for node in graph.nodes:
        if is_candidate(node, coded):
            candidates.append(node)
            coded.update(node.outputs)

    wanted: dict[int, Spec] = {}
    integer, ends = [], _ends(graph, candidates, layers) if for_litert else {}
    for node in reversed(candidates):
        wanted |= {v: ends[v] for v in node.outputs if v in ends and v not in wanted}
        asked = (
            [layers[node.layer]] if node.layer else [wanted[v] for v in node.outputs if v in wanted]
        )
        if asked:
            integer.append(node)
            for value in operands(node):
                wanted[value] = max(*asked, wanted.get(value, asked[0]), key=lambda s: s.fineness)
    if for_litert:
        wide = _wide_tensors(integer, operands, layers, values)
        wanted |= {value: widened(spec) for value, spec in wanted.items() if value in wide}
        giving_wide = (node.layer for node in integer if node.layer and node.output in wide)
        layers = {**layers, **{name: widened(layers[name]) for name in giving_wide}}

    results = frozenset(value for node in integer for value in node.outputs)
    origins: dict[int, int] = {}
    for node in reversed(integer):
        activation = activation_after(node, graph)
        if activation is not None and (fuse_all or activation.op == "clamp"):
            wanted.pop(node.output, None)
        if moves_values(node, values):
            origins.update(dict.fromkeys(node.outputs, origins.get(node.input, node.input)))
    order = (*graph.inputs, *graph.producers)
    observed = {value: wanted[value] for value in order if value in wanted and value not in origins}
    # What a slice or a maximum drops may saturate, so only what the moves pass on is measured.
    measured = {
        value: origins.get(value, value)
        for value in order
        if origins.get(value, value) in observed
        and any(
            reader is None or not origins.keys() & reader.outputs for reader in graph.readers[value]
        )
    }
    requantized = frozenset(
        node.layer
        for node in integer
        if node.layer and layers[node.layer] != observed[origins.get(node.input, node.input)]
    )
    tables = {v: layer for v, layer in tied_tables(graph, values).items() if layer.layer in layers}
    return Placement(layers, results, observed, origins, measured, requantized, tables)


def widened(spec: Spec) -> Spec:
    """Switch a spec to LiteRT's 16-bit codes, which have no zero point."""
    bits = spec.bits if spec.dtype == "int16" else 16
    return spec.replace(dtype="int16", bits=bits, symmetric=True)


def _ends(graph: Graph, nodes: Sequence[Node], layers: Mapping[str, Spec]) -> dict[int, Spec]:
    """Choose specs for the layers' results and the model's outputs, in case only floats follow."""
    specs, ends = dict[int, Spec](), set(graph.outputs)
    for node in nodes:
        if node.layer:
            own, clamp = layers[node.layer], activation_after(node, graph)
            ends.add((clamp if clamp and clamp.op == "clamp" else node).output)
            # Clipping suits the input of a sum, but the largest score is the one that counts.
            observer = "robust" if own.observer == "robust" else "minmax"
            spec = own.replace(bits=own.format.bits, observer=observer, clip=max(own.clip, 1.0))
        else:
            spec = next((specs[v] for v in node.operands if v in specs), None)  # type: ignore[assignment]
        specs |= dict.fromkeys(node.outputs, spec) if spec else {}
    return {value: spec for value, spec in specs.items() if value in ends}


def _wide_tensors(
    nodes: Sequence[Node],
    operands: Callable[[Node], Sequence[int]],
    layers: Mapping[str, Spec],
    values: Values,
) -> set[int]:
    """Find the tensors of the nodes that need 16 bits, and all that other ops connect to those."""

    def needs_wide(node: Node) -> bool:
        if node.op != "softmax":
            return bool(node.layer) and layers[node.layer].dtype == "int16"
        classes = values.shape(node.input)[node.options["axis"]]
        return not isinstance(classes, int) or classes > _MOST_INT8_CLASSES

    sides = [{*operands(node), *node.outputs} for node in nodes if not node.layer]
    wide = {value for node in filter(needs_wide, nodes) for value in (node.input, node.output)}
    while more := {value for side in sides if side & wide for value in side} - wide:
        wide |= more
    return wide


def insert_quantizers(
    graph: Graph,
    values: Values,
    placement: Placement,
    qparams_for: Callable[[int, Spec], QParams],
    numerics: str,
) -> Graph:
    """The float graph with each chosen tensor passing through its codes."""
    builder, rounded = Builder(values), dict[int, int]()
    constants: dict[int, int] = {}  # by identity

    def through_codes(value: int, qparams: QParams) -> int:
        like = values.types[value]
        if id(qparams) not in constants:
            constants[id(qparams)] = values.constant(qparams)
        inputs, coded = [value, constants[id(qparams)]], like._replace(dtype=qparams.dtype)
        codes = builder.emit("quantize", inputs, coded, numerics=numerics)
        return builder.emit("dequantize", [codes], like, dtype=str(like.dtype))

    def observe(value: int) -> None:
        if value in placement.observed:
            rounded[value] = through_codes(value, qparams_for(value, placement.observed[value]))
            if value in placement.integer:
                builder.alias(value, rounded[value])  # the floats will not exist

    for value in graph.inputs:
        observe(value)
    for node in graph.nodes:
        builder.scope = node.scope
        if placement.integer.intersection(node.outputs):
            inputs = tuple(None if v is None else rounded.get(v, v) for v in node.inputs)
            if node.layer in placement.requantized:  # by a constant of its own, even if it is equal
                own = copy.copy(qparams_for(*placement.input_of(node)))
                inputs = (through_codes(rounded.get(node.input, node.input), own), *inputs[1:])
            node = node.replace(inputs=inputs)
        builder.add(node)
        for value in node.outputs:
            observe(value)
    return builder.finish(graph.inputs, graph.outputs)
