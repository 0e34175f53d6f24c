"""Tracing an importer's interpreter into a `QModel`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jqnn import _limits as limits
from jqnn._util import first_line, warn
from jqnn.frontend.trace import BATCH, Traceable, trace
from jqnn.graph import control
from jqnn.graph.builder import Values
from jqnn.graph.ir import Graph, Node
from jqnn.graph.ops.exact_steps import ARITHMETIC
from jqnn.graph.passes import simplify_imported
from jqnn.graph.passes.constants import fold_constants
from jqnn.graph.passes.layers import name_layers
from jqnn.graph.signature import Convention
from jqnn.interop.ports import ports_in
from jqnn.lowering.clamps import clamp_codes
from jqnn.lowering.dry_run import DryRun
from jqnn.lowering.explain import computes_floats
from jqnn.lowering.integerize import integerize
from jqnn.model.qmodel import Program, QModel

Function = Callable[..., Any]


def build(
    function: Function,
    args: tuple[Any, ...],
    shapes: Any = None,
    constraints: Sequence[str] = (),
    *,
    metadata: Mapping[str, str],
    fuse_as: str | None = None,
    finish: Callable[[Graph, Values], Graph] = lambda graph, _: graph,
) -> QModel:
    """The model that `function(*args)` computes. Its layers are named by their name stacks.

    Args:
        args: Arrays, or their shapes and types, at sizes at which the model runs.
        shapes, constraints: As in `jax.export`. None fixes every size.
        fuse_as: The runtime, if it runs dequantize → op → quantize as an integer op.
        finish: A last pass, which sees each quantized weight as one constant.
    """
    for array in jax.tree.leaves(args):
        limits.require_shape(array.shape)
    names = tuple(port.name for port in ports_in(metadata, "inputs"))
    parameters = Convention(names if len(set(names)) == len(args) else ())
    model = Traceable(lambda _, *arrays: function(*arrays), parameters=parameters)
    traced = trace(model, args, shapes, constraints, _simplified)
    graph, values = traced.graph, traced.values
    if fuse_as is not None:
        dry_run = DryRun(values, dict(traced.signature.example))
        graph = clamp_codes(integerize(graph, values, dry_run, fuse_as), values, dry_run)
    graph = control.map_nodes(_as_written(graph, values, ("mean", "avg_pool")), _in_float32)
    graph = name_layers(finish(fold_constants(graph, values, keep=("dequantize",)), values), values)
    nodes = (
        node.replace(why_float="the original does it in float")
        if computes_floats(node, values)
        else node
        for node in graph.nodes
    )
    graph = Graph(graph.inputs, tuple(nodes), graph.outputs)
    return QModel(Program(graph, traced.signature, tuple(metadata.items())), values.constants)


def _simplified(graph: Graph, values: Values) -> Graph:
    return simplify_imported(_as_written(graph, values, (*ARITHMETIC, "convert")), values)


def _as_written(graph: Graph, values: Values, ops: tuple[str, ...]) -> Graph:
    """These ops round as in a runtime, since their last bit can move a code or a floor."""

    def exact(node: Node) -> Node:
        if node.op not in ops or not values.is_float(node.output):
            return node
        if node.op == "convert" and values.dtype(node.output).itemsize > 2:
            return node
        return node.replace(options={**node.options, "exact": True})

    return control.map_nodes(graph, exact)


def _in_float32(node: Node) -> Node:
    """A runtime's products take all of float32, which an accelerator does only if it is asked."""
    if "precision" not in node.options:
        return node
    return node.replace(options={**node.options, "precision": "highest"})


def build_for_any_batch(
    function: Function, args: tuple[Any, ...], shapes: tuple[str, ...] = (), **options: Any
) -> QModel:
    """`build` for a function of a fixed batch. If that holds one example, it takes any number.

    Each example gets what it would get alone, whatever the function does with its leading axis,
    and the results are joined along theirs. `shapes` has every size of each argument, if some
    after the first are open.
    """
    single = [x.shape[:1] == (1,) for x in args]
    # Beside larger inputs, a vector of one number is a setting rather than a batch.
    larger = [is_single and x.ndim > 1 for x, is_single in zip(args, single, strict=True)]
    batched = larger if any(larger) else single
    if not any(batched):
        return build(function, args, shapes or None, **options)

    def for_batch(*arrays: Any) -> Any:
        examples = [x[:, None] if b else x for x, b in zip(arrays, batched, strict=True)]
        results = jax.vmap(function, [0 if b else None for b in batched])(*examples)
        return jax.tree.map(_joined, results)

    given = shapes or [", ".join(map(str, x.shape)) for x in args]
    batch_shapes = tuple(
        f"{BATCH},{shape.partition(',')[2]}" if is_batched else shape
        for shape, is_batched in zip(given, batched, strict=True)
    )
    try:
        return build(for_batch, args, batch_shapes, **options)
    except Exception as error:  # a fault of the model itself is raised again below
        cause = first_line(error)
    model = build(function, args, shapes or None, **options)
    warn(f"the model takes only batches of 1; use jax.vmap for more. Others fail with {cause}")
    return model


def _joined(y: Any) -> Any:
    if y.ndim < 2:
        raise ValueError("an output is a single number, with no axis for the examples")
    return y.reshape(y.shape[0] * y.shape[1], *y.shape[2:])
