"""Any JAX callable as a pure function of named weights."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jqnn._util import first_line
from jqnn.core import checks
from jqnn.frontend.keywords import Keywords
from jqnn.frontend.retracing import as_function
from jqnn.frontend.trace import Traceable, symbolic_shapes
from jqnn.graph import trees
from jqnn.model.qmodel import QModel, parts

TRAINING_REMEDY = (
    "Switch it to evaluation first: model.eval() in Flax NNX, use_running_average=True and "
    "deterministic=True in Linen, eqx.nn.inference_mode(model) in Equinox"
)
# What Flax and Equinox say when a layer updates its statistics or asks for a dropout key.
_TRAINING_SIGNS = (
    *("Cannot mutate BatchStat", "Cannot mutate RngCount", "Cannot mutate RngStream"),
    *("Cannot update variable", 'needs PRNG for "dropout"'),
    *("Dropout requires a key", "`deterministic` is False"),
)


class TrainingModeError(ValueError):
    def __init__(self, evidence: str) -> None:
        super().__init__(f"the model is in training mode: {evidence}. {TRAINING_REMEDY}")


def traceable(model: Any, variables: Any = None) -> Traceable:
    """The model with its weights taken out, so that tracing can tell which is which."""
    if isinstance(model, type):
        raise TypeError(f"model must be an instance, got the class {model.__name__}")
    if not callable(model):
        raise TypeError(f"model must be a function or a callable module, got {checks.brief(model)}")
    if isinstance(model, QModel) and variables is None:
        apply, weights = as_function(model)
        sizes = symbolic_shapes(parts(model)[0].signature)
        return dataclasses.replace(_from_tree(weights, apply), sizes=sizes)
    owner = getattr(model, "__self__", model)
    if is_module(owner, "flax.nnx"):
        if variables is not None:
            raise ValueError("variables= is for Linen modules: an NNX module holds its own weights")
        return _from_nnx(owner, None if owner is model else model.__func__)
    if is_module(model, "flax.linen"):
        if variables is None and model.scope is None:
            raise ValueError("a Linen module needs its weights: pass variables=")
        module, variables = model.unbind() if variables is None else (model, variables)
        needed = Keywords(module.__call__, {}).for_evaluation
        return _from_tree(variables, lambda v, *args: module.apply(v, *args, **needed(len(args))))
    if variables is not None:
        return _from_tree(variables, model)
    return _from_tree(model, lambda rebuilt, *args: rebuilt(*args))


def is_module(model: Any, library: str) -> bool:
    """A library that nobody has imported has no instances, so it need not be imported here."""
    return library in sys.modules and isinstance(model, sys.modules[library].Module)


def _from_tree(tree: Any, call: Callable[..., Any]) -> Traceable:
    leaves, structure = jax.tree.flatten(tree)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | np.ndarray)]
    if checks.is_traced(leaves):
        raise TypeError("the model holds traced values: call this outside jit, vmap and grad")

    def apply(weights: Sequence[Any], *args: Any) -> Any:
        filled = dict(enumerate(leaves)) | dict(zip(places, weights, strict=True))
        try:
            return call(jax.tree.unflatten(structure, filled.values()), *args)
        except Exception as error:
            if any(sign in str(error) for sign in _TRAINING_SIGNS):
                raise TrainingModeError(
                    f"it raised {first_line(error).split(' (http')[0]}"
                ) from error
            raise

    names = trees.leaf_names(tree)
    return Traceable(apply, [leaves[i] for i in places], [names[i] for i in places])


def _from_nnx(module: Any, method: Callable[..., Any] | None) -> Traceable:
    from flax import nnx

    # Unlike flattening, `split` keeps a shared weight as one.
    graphdef, state = nnx.split(module)

    def call(traced_state: Any, *args: Any) -> Any:
        copy = nnx.merge(graphdef, traced_state, copy=True)
        # Other layers than dropout may draw a key without using it, as `nnx.RNN` does.
        dropouts = [
            path
            for path, node in nnx.iter_graph(copy)
            if isinstance(node, nnx.Dropout | nnx.MultiHeadAttention)
        ]

        def mutable(path: tuple[Any, ...], x: Any) -> bool:
            is_dropout = any(path[: len(prefix)] == prefix for prefix in dropouts)
            return isinstance(x, nnx.BatchStat) or (is_dropout and isinstance(x, nnx.RngCount))

        before = jax.tree.leaves(nnx.state(copy, mutable))
        function = copy if method is None else functools.partial(method, copy)
        results = function(*args, **Keywords(function, {}).for_evaluation(len(args)))
        after = nnx.state(copy, mutable)
        pairs = zip(trees.leaf_names(after), before, jax.tree.leaves(after), strict=True)
        for name, old, new in pairs:
            if old is not new:
                raise TrainingModeError(f"a call changes {name.removesuffix('/value')!r}")
        return results

    return _from_tree(state, call)
