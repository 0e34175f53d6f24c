"""Initializing low-rank adapters, and writing them into a `QModel`."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn._util import without_steps
from jqnn.calibration.fit import stacked
from jqnn.calibration.weights import chosen
from jqnn.core.convert import quantize, to_reals
from jqnn.core.qtensor import QTensor
from jqnn.graph import control
from jqnn.graph.ir import Graph, Node
from jqnn.graph.run import OPS, inputs_of, steps_of
from jqnn.graph.sites import Site
from jqnn.model.qmodel import QModel, parts
from jqnn.ops.products.float_io import CHANGES
from jqnn.spec.recipe import Recipe
from jqnn.spec.rules import changed, dotted
from jqnn.spec.specs import LayerSpec, Spec
from jqnn.training.layers import as_rows, window_of
from jqnn.training.weights import rescaled_rows


class Adapter(NamedTuple):
    """The two matrices. Their leading axes are the layer's steps and experts, if it has any."""

    a: Array  # (..., *window, in, rank)
    b: Array  # (..., rank, out), times the adapter's scale


def initial(site: Site, rank: int, key: Array) -> dict[str, Array]:
    *shape, out = site.weight.shape
    lead = len(shape) - 1 - window_of(site.node)
    limit = math.prod(shape[lead:]) ** -0.5
    a = jax.random.uniform(key, (*shape, rank), jnp.float32, -limit, limit)
    return {"a": a, "b": jnp.zeros((*shape[:lead], rank, out), jnp.float32)}


def scaled(params: Mapping[str, Array], scales: np.ndarray) -> Adapter:
    b = params["b"]
    return Adapter(
        params["a"], b * np.expand_dims(scales, tuple(range(scales.ndim, b.ndim))).astype(b.dtype)
    )


def nodes(layer: Node) -> tuple[Node, Node]:
    """The two float products of the layer's adapter, without their inputs and outputs."""
    options = {"dtype": layer.options["dtype"], "precision": layer.options.get("precision")}
    window = {"geometry": layer.options["geometry"]} if layer.base == "conv" else {}
    second = "experts" if layer.base == "experts" else "linear"
    return Node(layer.base, (), (), options | window), Node(second, (), (), options)


def merged_spec(merge: Any) -> Spec | None:
    """The spec that `merge=` asks for, or None to keep the adapters apart."""
    if not isinstance(merge, bool | Mapping):
        raise TypeError(f"merge must be True, False or a dict of settings, got {merge!r}")
    if isinstance(merge, bool):
        return Spec() if merge else None
    if "rounding" in merge or "learn" in merge:
        raise ValueError(f"merge={merge!r}: merging has no data, so it takes no rounding or learn")
    return changed(
        LayerSpec(), dotted(Recipe.from_dict({"default": {"weights": merge}}).default)
    ).weights


def beside(base: QModel, adapters: Mapping[str, Adapter]) -> QModel:
    def adapted(node: Node, adapter: Adapter, new: Callable[..., int], _: Any) -> list[Node]:
        x, route = node.input, (inputs_of(node).get("route"),) * (node.base == "experts")
        whole, found = without_steps(node.layer), [node.replace(outputs=(new(),))]
        for part, weight, letter in zip(nodes(node), adapter, "ab", strict=True):
            inputs = (x, new(weight), None, *route, *steps_of(node))
            name, x = f"{whole}/lora_{letter}{node.layer[len(whole) :]}", new()
            found.append(
                Node(part.op, inputs, (x,), part.options, node.scope, name, "it is an adapter")
            )
        why = "it adds an adapter's result"
        return [*found, Node("add", (found[0].output, x), node.outputs, {}, node.scope, "", why)]

    return _changed(base, adapters, adapted)


def merged(base: QModel, adapters: Mapping[str, Adapter], spec: Spec) -> QModel:
    """A table that is tied to a layer keeps the weight as it was."""

    sums: dict[Any, dict[str, Any]] = {}

    def adapted(node: Node, adapter: Adapter, new: Callable[..., int], held: Any) -> list[Node]:
        (a, b), window = adapter, window_of(node)
        own = {key: held[value] for key, value in inputs_of(node).items() if value in held}
        change = jnp.matmul(b.swapaxes(-1, -2), as_rows(a, window), precision="highest")
        if isinstance(weight := own["weight"], QTensor):
            found = _with_change(own, change, len(steps_of(node)), spec)
        else:
            change = change.swapaxes(-1, -2).reshape(weight.shape)
            found = {"weight": weight + change.astype(weight.dtype)}
        found["weight"] = sums.setdefault((id(adapter), id(weight)), found)["weight"]
        replaced = {OPS[node.op].inputs.index(key): new(x) for key, x in found.items()}
        return [node.replace(inputs=tuple(replaced.get(*each) for each in enumerate(node.inputs)))]

    return _changed(base, adapters, adapted)


def _with_change(own: Mapping[str, Any], change: Array, steps: int, spec: Spec) -> dict[str, Any]:
    """The weight of a quantized layer with a change `(..., out, depth)`, and its bias."""
    found, old, parts = {}, own["weight"], []
    if "input_shift" in own:
        shift = lax.broadcast_in_dim(
            own["input_shift"], change.shape, (*range(steps), change.ndim - 1)
        )
        found["bias"] = own["bias"] + (change * shift).sum(-1)
    for index, at in enumerate(np.ndindex(change.shape[:-2])):
        changes = {key: own[key][at[:steps]] for key in CHANGES if key in own}
        before = to_reals(old[at] if at else old)
        rows = before + rescaled_rows(change[at], changes, 1)
        # On the old levels, the nearest code would mostly be the old one, and lose the change.
        # On any others, stochastic rounding would only double the noise.
        key = jax.random.key(index) if _keeps_levels(before, spec) else None
        parts.append(quantize(rows, chosen(rows, spec), key=key))
    return found | {"weight": stacked(parts, change.shape[:-2])}


def _keeps_levels(rows: Array, spec: Spec) -> bool:
    """Whether `spec` would round most of these values, apart from zeros, to themselves."""
    again = to_reals(quantize(rows, chosen(rows, spec)))
    same = (abs(again - rows) < 1e-3 * abs(rows)).sum()
    return bool(2 * same > jnp.count_nonzero(rows))


def _changed(
    base: QModel, adapters: Mapping[str, Adapter], adapted: Callable[..., list[Node]]
) -> QModel:
    """Replace each adapted layer by the nodes of `adapted(layer, adapter, new, constants)`.

    `new()` makes a value of the graph, and `new(array)` a constant.
    """
    program, constants = parts(base)
    constants, graph = dict(constants), program.graph
    graphs: list[Graph] = [graph, *(each for node in graph.walk() for each in node.subgraphs)]
    numbers = itertools.count(
        1 + max(v for g in graphs for v in (*g.inputs, *g.producers, *constants))
    )

    held: dict[int, int] = {}  # by identity, so that what layers share is held once

    def new(content: Any = None) -> int:
        if content is None:
            return next(numbers)
        constants[value := held.setdefault(id(content), next(numbers))] = content
        return value

    def change(node: Node) -> Node | list[Node]:
        return (
            adapted(node, adapters[node.layer], new, constants) if node.layer in adapters else node
        )

    graph = control.map_nodes(graph, change)
    return QModel(dataclasses.replace(program, graph=graph), constants)
