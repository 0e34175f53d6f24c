"""Checking that new weights still suit the ranges that a model was calibrated with.

The calibration data is gone, so new weights are compared with the old ones. They may be rounded,
pruned or slightly perturbed, but must lead to outputs of about the same range.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jqnn.core import checks
from jqnn.core.convert import to_reals
from jqnn.core.qparams import QParams, spread
from jqnn.core.qtensor import QTensor
from jqnn.graph import control
from jqnn.graph.ir import Graph, Node
from jqnn.graph.ops.op import Kind
from jqnn.graph.run import inputs_of, kind
from jqnn.model.layers import Layers
from jqnn.model.parameters import held_by_layers
from jqnn.numerics.exact import as_float

_MOST_GROWTH = 0.25  # of one output channel, and of all the layers together
_MOST_SHIFT = 3.0  # of a channel's sum, in norms: about as many deviations of its output
_LEAST_SIZE = 0.5  # halving a tensor wastes one bit of its range


def suits_ranges(
    graph: Graph, constants: Mapping[int, Any], weights: Mapping[str, tuple[Any, Any]]
) -> Array | None:
    """Raise for weights that do not suit the ranges. For traced ones, return whether they do.

    `weights` maps each changed layer to its calibrated weight and its new one.
    """
    layers, ranged = Layers(graph, constants, {}), _before_ranges(graph, constants)
    held = {node.layer: own.get("weight") for node, own in held_by_layers(graph)}
    answers, total = [], jnp.float32(1)
    with jax.ensure_compile_time_eval():
        for name, (old, new) in weights.items():
            layer = layers[name]
            if held[name] not in ranged and layer.input_shift is None:
                continue
            is_near, growth = _drift(old, new)
            if held[name] in ranged:
                total *= 1 + growth
                is_near &= total <= 1 + _MOST_GROWTH
            else:  # its bias makes up for the shift, with the old weights
                is_near |= jnp.all(layer.input_shift == 0)
            if checks.is_traced(is_near):
                answers.append(is_near)
            elif not is_near:
                raise ValueError(
                    f"weights[{name!r}] is too far from the layer's own weight: the model's ranges "
                    "were calibrated with that, and would clip or waste the new outputs. To "
                    "calibrate again, give the float model these weights and call quantize_model"
                )
    return jnp.stack(answers).all() if answers else None


def with_nan_outputs(graph: Graph, are_float: Sequence[bool], flag: int) -> Graph:
    """The graph whose float outputs are NaN if `flag` is true. Values above that must be free."""
    outputs = [flag + 1 + place if own else None for place, own in enumerate(are_float)]
    pairs = list(zip(graph.outputs, outputs, strict=True))
    nodes = (Node("nan_where", (old, flag), (new,)) for old, new in pairs if new is not None)
    return Graph(graph.inputs, (*graph.nodes, *nodes), tuple(new or old for old, new in pairs))


def _before_ranges(graph: Graph, constants: Mapping[int, Any]) -> set[int]:
    """The values that lead to a tensor which is rounded to a fixed range."""
    rounded = []
    for node in graph.walk():
        own = inputs_of(node)
        if kind(node) is Kind.INTEGER and isinstance(constants.get(node.inputs[-1]), QParams):  # type: ignore[arg-type]
            rounded.append(node.output)
        rounded += (own[name] for name in ("input", "other") if f"{name}_range" in own)
    backwards = ((later, earlier) for earlier, later in control.edges(graph))
    return control.reached(rounded, control.steps_between(backwards))


@jax.jit
def _drift(old: QTensor | Array, new: QTensor | Array) -> tuple[Array, Array]:
    """Whether `new` is near `old`, and by what share it is larger, beyond all rounding."""
    (a, b), (old_slack, new_slack) = zip(_with_slack(old), _with_slack(new), strict=True)
    a, b, slack = (x.reshape(-1, x.shape[-1]) for x in (a, b, old_slack + new_slack))
    excess = b - jnp.clip(b, jnp.minimum(a, 0) - slack, jnp.maximum(a, 0) + slack)
    sizes, norm = jnp.linalg.norm(a, axis=0), jnp.linalg.norm(a)
    allowed = _MOST_GROWTH * jnp.maximum(sizes, jnp.median(sizes))
    is_large = (jnp.linalg.norm(jnp.abs(b) + slack) >= _LEAST_SIZE * norm) | jnp.all(b == 0)
    is_near = jnp.all(jnp.linalg.norm(excess, axis=0) <= allowed) & is_large
    # Inputs of one sign add up every change of one sign, however small each is.
    shift = jnp.sum(b - jnp.clip(b, a - slack, a + slack), axis=0)
    room = _MOST_SHIFT * jnp.maximum(sizes, jnp.median(sizes)) + jnp.abs(a.sum(0))
    is_near &= jnp.all(jnp.abs(shift) <= room)
    return is_near, jnp.sum(excess * a) / jnp.where(norm > 0, norm, 1) ** 2


def _with_slack(w: QTensor | Array) -> tuple[Array, Array]:
    """Real values, and how far rounding may have moved each."""
    if not isinstance(w, QTensor):
        return as_float(w), jnp.zeros(w.shape, jnp.float32)
    reals, step = to_reals(w), as_float(spread(w.qparams, w.qparams.scale, w.shape))
    slack = step / 2 if w.qparams.format.is_integer else (abs(step) + jnp.abs(reals)) / 4
    return reals, jnp.broadcast_to(slack, w.shape)
