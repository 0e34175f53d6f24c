"""A traced model with the plan's products written as named layers, and its tables marked."""

from collections.abc import Mapping

from jqnn.graph import control
from jqnn.graph.builder import Values
from jqnn.graph.control import reached, steps_between
from jqnn.graph.ir import Graph, Node
from jqnn.graph.passes.constants import fold_constants
from jqnn.graph.passes.products import Finder
from jqnn.graph.run import inputs_of
from jqnn.training.tracing.locations import Locations, TraceIndex

TABLE = "table"  # the op of a node that returns a rounded table. It has the option `location`.


def named(graph: Graph, names: TraceIndex, locations: Locations) -> Graph:
    """The graph with each layer's name on its product."""
    layers = {}
    for name, location in locations.layers.items():
        if (node := names.find(location.key, location.uses)) is None:
            raise _missing(name)
        layers[node.outputs] = name
    return control.map_nodes(graph, lambda node: node.replace(layer=layers.get(node.outputs, "")))


def rewritten(graph: Graph, names: TraceIndex, locations: Locations) -> Graph:
    """Turn the products of a `named` graph into layers, and insert a node for each table.

    Weights stay where the model computes them, so `scan` and `remat` treat them as in float.
    """
    values, activations = names.values, set[int]()
    for node in (node for node in graph.walk() if node.layer):
        side = locations.layers[node.layer].weight_side
        activations.update(value for at, value in enumerate(node.operands) if at != side)
    graph = _with_layers(graph, values, _WeightSource(names, activations))
    for node in (node for node in graph.walk() if node.layer):
        weight = inputs_of(node).get("weight")
        if locations.layers[node.layer].shape != (None if weight is None else values.shape(weight)):
            raise _missing(node.layer)
    return _with_tables(graph, names, locations)


def without_weights(graph: Graph, frozen: Mapping[str, bool]) -> Graph:
    """Drop the nodes that compute tables, and the weights of the layers that are `frozen`."""

    def stripped(node: Node) -> Node:
        if node.op == TABLE:
            return node.replace(inputs=(None,))
        has_codes = frozen.get(node.layer) and node.op != "dot"
        return node.replace(inputs=(node.input, None, *node.inputs[2:])) if has_codes else node

    return control.pruned(control.map_nodes(graph, stripped))


class _WeightSource:
    def __init__(self, names: TraceIndex, activations: set[int]) -> None:
        self._values, self._others = names.values, names.from_data | activations

    def is_weight(self, value: int) -> bool:
        return value not in self._others and self._values.is_float(value)

    def constant(self, weight: int) -> tuple[int, tuple[int, ...]]:
        return weight, ()


def _with_layers(graph: Graph, values: Values, weights: _WeightSource) -> Graph:
    graph = _with_numbers(graph, values)
    finder = Finder(graph, values, weights)
    for node in graph.nodes:
        if node.op in control.OPS:
            bodies = [_with_layers(b, values, weights) for b, _ in control.bindings(node)]
            node = control.with_subgraphs(node, bodies)
        if node.layer:
            finder.visit(node)
        else:
            finder.builder.add(node)
    return finder.builder.finish(graph.inputs, graph.outputs)


def _with_numbers(graph: Graph, values: Values) -> Graph:
    """Fold scalars into constants, since one may scale the weights that the data has picked."""
    nodes = []
    for node in graph.nodes:
        is_known = node.operands and all(values.scalar(v) is not None for v in node.operands)
        if is_known and len(node.outputs) == 1 and set(values.shape(node.output)) <= {1}:
            alone = fold_constants(Graph((), (node,), node.outputs), values)
            if not alone.nodes:
                values.constants[node.output] = values.constants[alone.outputs[0]]
                continue
        nodes.append(node)
    return Graph(graph.inputs, tuple(nodes), graph.outputs)


def _with_tables(graph: Graph, names: TraceIndex, locations: Locations) -> Graph:
    """Insert a node that rounds each table. A head that is tied to one rounds its own weight."""
    values, found = names.values, set[int]()
    weights = [node.operands[1] for node in graph.walk() if node.layer and node.op != "dot"]
    sources = steps_between((b, a) for a, b in control.edges(graph) if b not in names.from_data)
    for_layers = reached(weights, sources) - names.from_data

    def marked(node: Node) -> list[Node]:
        added, inputs = [], list(node.inputs)
        if node.layer or node.op in control.OPS or for_layers.intersection(node.outputs):
            return [node]
        for at, value in enumerate(node.inputs):
            if value is not None and (key := names.formula_of.get(value)) in locations.tables:
                found.add(key)
                inputs[at] = rounded = values.new(*values.types[value])
                options = {"location": locations.tables[key], "like": values.types[value]}
                added.append(Node(TABLE, (value,), (rounded,), options))
        return [*added, node.replace(inputs=tuple(inputs))]

    graph = control.map_nodes(graph, marked)
    for key in locations.tables.keys() - found:
        raise _missing(locations.tables[key].name)
    return graph


def _missing(name: str) -> ValueError:
    return ValueError(
        f"cannot find {name!r} in this call: the model must use its weights in training as it "
        "does in evaluation, and at these sizes as it does at those of the calibration"
    )
