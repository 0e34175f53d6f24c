"""Making a `QModel` of a model that is built from jqnn's integer Flax layers."""

from collections.abc import Callable, Iterable
from typing import Any

from jqnn._util import warn
from jqnn.frontend.batches import arguments, example_count
from jqnn.frontend.handwritten import HandwrittenError, user_scope
from jqnn.frontend.shapes import Tracer
from jqnn.graph import control
from jqnn.graph.calls import MAPPED, TRAINABLE
from jqnn.graph.run import has_static_range
from jqnn.lowering.explain import explain_floats
from jqnn.lowering.litert import with_litert_kernels
from jqnn.lowering.nans import carry_nans
from jqnn.model.qmodel import Program, QModel


def from_integer_layers(
    tracer: Tracer,
    batches: Iterable[Any] = (),
    inputs: Callable[[Any], Any] | None = None,
    for_litert: bool = False,
) -> QModel:
    """Convert the traced model as it is, for the shapes seen so far and those of `batches`."""
    tracer.takes_layers = True
    for index, args in enumerate(arguments(batches, inputs)):
        if example_count(args):
            tracer.for_batch(index, args)
    if (traced := tracer.traced) is None:
        raise ValueError("batches is empty: give one with the shapes of typical inputs")
    graph, values = traced.graph, traced.values.copy()
    if any(TRAINABLE in node.scope for node in graph.walk()):
        raise HandwrittenError(TRAINABLE)
    if mapped := next((node for node in graph.walk() if MAPPED in node.scope), None):
        where = user_scope(mapped.scope.partition(MAPPED)[0]).rstrip("/")
        raise ValueError(
            f"the model maps a layer{f' in {where!r}' * bool(where)} over its weights or ranges "
            "with vmap, which a QModel cannot hold. Use a loop or a scan, or convert each member"
        )
    tracer.warn_if_fixed()
    layers = [node for node in graph.walk() if node.layer]
    floats = {node.layer: "it is no layer of jqnn's" for node in layers if node.op == node.base}
    if floats:
        warn(
            f"these layers stay float: {', '.join(floats)}. A model of jqnn's own layers is taken "
            "as it is written, so replace them with those of jqnn.nnx or jqnn.linen"
        )
    graph = control.map_nodes(graph, lambda node: node.replace(scope=user_scope(node.scope)))
    if for_litert:
        graph = with_litert_kernels(graph, values)
    own = {node.layer: "" for node in layers}
    graph = explain_floats(graph, values, own | floats)
    graph = control.map_nodes(graph, lambda n: n.replace(why_float="") if "." in n.op else n)
    graph = carry_nans(graph, values, [node.layer for node in layers if has_static_range(node)])
    return QModel(Program(graph, traced.signature), values.constants)
