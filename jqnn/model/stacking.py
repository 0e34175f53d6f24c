"""Several models as one, with a leading axis on every leaf."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jqnn.core import checks
from jqnn.graph.ir import Graph
from jqnn.model.layers import form
from jqnn.model.qmodel import QModel, parts


def stack(qmodels: Iterable[QModel]) -> QModel:
    """An ensemble, to run as `jax.vmap(lambda qmodel: qmodel(x))(ensemble)`.

    The models must have the same layers and types. Their weights, ranges and bit widths may differ.
    """
    models = list(qmodels) if isinstance(qmodels, Iterable) else []
    if not models or not all(isinstance(model, QModel) for model in models):
        raise TypeError(f"qmodels must be a list of QModels, got {checks.brief(qmodels)}")
    if any(parts(model)[0].graph != parts(models[0])[0].graph for model in models):
        models = list(map(_renumbered, models))
    (constants, prepared), program = models[0].tree_flatten()
    children = [model.tree_flatten()[0] for model in models]
    for index, model in enumerate(models):
        (own, _), own_program = model.tree_flatten()
        is_alike = (own_program.graph, own_program.signature) == (program.graph, program.signature)
        if not is_alike or form(own) != form(constants):
            raise ValueError(
                f"qmodels[{index}] cannot be stacked with qmodels[0]: "
                + _difference(models[0], model)
            )
    # What was prepared in different forms is left out, and computed in each call.
    shared = [v for v in prepared if all(form(p.get(v)) == form(prepared[v]) for _, p in children)]
    trees = [(own, {value: ready[value] for value in shared}) for own, ready in children]
    return QModel.tree_unflatten(program, jax.tree.map(lambda *x: jnp.stack(x), *trees))


def _renumbered(qmodel: QModel) -> QModel:
    """With values numbered as they first appear, whichever way the model was made."""
    (program, constants), numbers = parts(qmodel), dict[int, int]()

    def number(values: Iterable[Any]) -> tuple[Any, ...]:
        return tuple(v if v is None else numbers.setdefault(v, len(numbers)) for v in values)

    def renumber(item: Any) -> Any:
        if not isinstance(item, Graph):
            return tuple(map(renumber, item)) if type(item) is tuple else item
        inputs, nodes = number(item.inputs), []
        for node in item.nodes:
            options = {name: renumber(node.options[name]) for name in sorted(node.options)}
            places = {"inputs": number(node.inputs), "outputs": number(node.outputs)}
            nodes.append(node.replace(options=options, **places))
        return Graph(inputs, tuple(nodes), number(item.outputs))

    graph, gains = renumber(program.graph), tuple((n, number([v])[0]) for n, v in program.gains)
    held = {numbers[value]: content for value, content in constants.items()}
    return QModel(dataclasses.replace(program, graph=graph, gains=gains), held)


def _difference(a: QModel, b: QModel) -> str:
    if list(a.layers) != list(b.layers):
        return (
            f"it has the layers {checks.brief(list(b.layers))}, not {checks.brief(list(a.layers))}"
        )
    for ours, theirs in zip(a.layers.values(), b.layers.values(), strict=True):
        for part in ("weight", "bias", "gain"):
            x, y = getattr(ours, part), getattr(theirs, part)
            if form(x) != form(y):
                return (
                    f"the {part} of layer {ours.name!r} has another shape, type, symmetry or "
                    f"granularity: {_described(y)}, not {_described(x)}"
                )
    return "its inputs differ, or the steps between its layers, such as an activation's slope"


def _described(x: Any) -> str:
    return f"{checks.brief(x)} with {x.qparams}" if hasattr(x, "qparams") else checks.brief(x)
