"""`stack`: several models as one, with a leading axis on every leaf."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jqnn.core import checks
from jqnn.model.layers import form
from jqnn.model.qmodel import QModel, parts, with_constants


def stack(qmodels: Iterable[QModel]) -> QModel:
    """Stack models of one structure, so that `jax.vmap` runs them all with one compilation.

    Args:
        qmodels: Models with the same layers, types and granularities. Their weights, ranges and bit
            widths may differ.

    Returns:
        A `QModel` with a leading axis on every leaf. It can be called only under `jax.vmap`.

    Raises:
        ValueError: If the models differ in structure. The message names the first difference.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import jqnn
        >>> w, x = np.random.default_rng(0).normal(size=(2, 8, 8)).astype("float32")
        >>> recipes = [{"default": {"weights": {"bits": bits}}} for bits in (6, 8)]
        >>> models = jqnn.stack([jqnn.quantize_model(lambda x: x @ w, [x], r) for r in recipes])
        >>> jax.vmap(lambda qmodel: qmodel(x))(models).shape
        (2, 8, 8)
    """
    models = list(qmodels) if isinstance(qmodels, Iterable) else []
    if not models or not all(isinstance(model, QModel) for model in models):
        raise TypeError(f"qmodels must be a list of QModels, got {checks.brief(qmodels)}")
    if any(parts(model)[0].graph != parts(models[0])[0].graph for model in models):
        models = list(map(_renumbered, models))
    program, constants = parts(models[0])
    for index, (own_program, own) in enumerate(map(parts, models)):
        is_alike = (own_program.graph, own_program.signature) == (program.graph, program.signature)
        if not is_alike or form(own) != form(constants):
            raise ValueError(
                f"qmodels[{index}] cannot be stacked with qmodels[0]: "
                + _difference(models[0], models[index])
            )
    each = (parts(model)[1] for model in models)
    return with_constants(program, jax.tree.map(lambda *x: jnp.stack(x), *each))


def _renumbered(qmodel: QModel) -> QModel:
    """The model with its values numbered in order of appearance, so that graphs compare."""
    (program, constants), numbers = parts(qmodel), itertools.count()
    number = functools.cache(lambda _: next(numbers))
    graph, gains = program.graph.renumbered(number), tuple((n, number(v)) for n, v in program.gains)
    held = {number(value): content for value, content in constants.items()}
    return with_constants(dataclasses.replace(program, graph=graph, gains=gains), held)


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
