"""Rewrites of a graph. Each takes a graph and its `Values`, and returns the next graph."""

from jqnn.graph import control
from jqnn.graph.builder import Values
from jqnn.graph.ir import Graph
from jqnn.graph.passes.activations import group_activations
from jqnn.graph.passes.constants import fold_constants, inline_kept, postpone_broadcasts
from jqnn.graph.passes.joining import join_codes
from jqnn.graph.passes.layers import fold_affine, name_layers
from jqnn.graph.passes.layout import cancel_transposes
from jqnn.graph.passes.masks import compute_causal_masks
from jqnn.graph.passes.means import find_means
from jqnn.graph.passes.products import find_layers
from jqnn.graph.passes.regions import attach_biases, find_softmaxes


def simplify(graph: Graph, values: Values) -> Graph:
    """A traced float graph as named channels-last layers, activations and pools."""
    for rewrite in (
        inline_kept,
        postpone_broadcasts,
        fold_constants,
        compute_causal_masks,
        find_layers,
        cancel_transposes,
        name_layers,
        fold_affine,
        find_means,
    ):
        graph = rewrite(graph, values)
    return group_activations(graph, values, keeps_tables=True)


def simplify_unrolled(graph: Graph, values: Values) -> Graph:
    """What `simplify` leaves undone in a scan's body, once its steps stand in the graph itself."""
    for rewrite in (postpone_broadcasts, fold_constants, fold_affine, find_means):
        graph = rewrite(graph, values)
    return group_activations(graph, values, keeps_tables=True)


def simplify_imported(graph: Graph, values: Values) -> Graph:
    """The same for another runtime's model, whose arithmetic has to stay as it is."""
    graph = fold_constants(postpone_broadcasts(graph, values), values, keep=("dequantize",))
    graph = cancel_transposes(find_softmaxes(graph, values), values, through_codes=True)
    for rewrite in (join_codes, attach_biases, find_means, group_activations):
        graph = rewrite(graph, values)
    return graph


def simplify_regions(graph: Graph, values: Values) -> Graph:
    """The same for a graph that quantizes by itself, whose weights have to stay codes."""
    graph = fold_constants(
        postpone_broadcasts(graph, values), values, keep=("dequantize", *control.OPS)
    )
    nodes = tuple(control.within(node, values, simplify_regions) for node in graph.nodes)
    graph = Graph(graph.inputs, nodes, graph.outputs)
    for rewrite in (
        find_softmaxes,
        cancel_transposes,
        attach_biases,
        find_means,
        group_activations,
    ):
        graph = rewrite(graph, values)
    return graph
