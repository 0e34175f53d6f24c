"""Turning any supported model into a pure function of named weights."""

import dataclasses
import functools
import operator
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jqnn._util import first_line
from jqnn.core import checks
from jqnn.core.packed import PackedQTensor
from jqnn.frontend.holders import Keras, with_params
from jqnn.frontend.keywords import Keywords
from jqnn.frontend.retracing import as_function
from jqnn.frontend.trace import Traceable, symbolic_shapes
from jqnn.graph import control, jaxpr, trees
from jqnn.graph.builder import Values
from jqnn.graph.containers import KeywordArgs
from jqnn.graph.ops.op import Kind
from jqnn.graph.run import kind
from jqnn.graph.signature import Convention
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
        (apply, weights), own = as_function(model), parts(model)[0].signature
        found = _from_tree(weights, apply, own.parameters)
        return dataclasses.replace(found, sizes=symbolic_shapes(own), bound=own.bound)
    owner = getattr(model, "__self__", model)
    if is_module(owner, "flax.nnx"):
        if variables is not None:
            raise ValueError("variables= is for Linen modules: an NNX module holds its own weights")
        found = _from_nnx(owner, None if owner is model else model.__func__, Keywords(model, {}))
        return dataclasses.replace(found, max_tokens=getattr(owner, "_max_tokens", None))
    if is_module(model, "flax.linen"):
        if variables is None and model.scope is None:
            raise ValueError("a Linen module needs its weights: pass variables=")
        module, variables = model.unbind() if variables is None else (model, variables)
        return _evaluated(variables, module.apply, Keywords(module.__call__, {}))
    if is_module(model, "keras", "Layer"):
        keras = Keras(model, variables)
        held, keywords = keras.params | keras.state, Keywords(model.call, {})
        return _evaluated(held, lambda *args, **kwargs: keras(*args, **kwargs)[0], keywords)
    model, variables = with_params(model, variables)
    if variables is not None:
        return _evaluated(variables, model, Keywords(model, {}, skipped=1))
    return _evaluated(model, operator.call, Keywords(model, {}))


def is_module(model: Any, library: str, base: str = "Module") -> bool:
    """Whether `model` is a module of `library`, without importing that library."""
    return library in sys.modules and isinstance(model, getattr(sys.modules[library], base))


def _evaluated(tree: Any, function: Callable[..., Any], keywords: Keywords) -> Traceable:
    """For `function(tree, ...)`, whose other parameters are the `keywords`."""
    flags = keywords.for_evaluation()

    def call(held: Any, *args: Any) -> Any:
        return keywords.call(functools.partial(function, held), args, flags)

    return with_keywords(tree, call, keywords, flags)


def with_keywords(
    tree: Any, call: Callable[..., Any], keywords: Keywords, flags: Mapping[str, Any]
) -> Traceable:
    """For `call(tree, *args)`, which takes a `KeywordArgs` and gives the model these `flags`."""
    model, decided = _from_tree(tree, call, keywords.described(flags)), dict[Any, bool]()

    def runs(argument: Any) -> bool:
        try:
            jax.eval_shape(model.apply, model.weights, argument)
        except Exception as error:  # the model's own code can raise anything
            return isinstance(error, TrainingModeError)
        return True

    def bound(args: tuple[Any, ...]) -> tuple[Any, ...]:
        """A dict whose keys name parameters gives keywords, unless the model takes it whole."""
        is_dict = (
            len(args) == 1 and isinstance(args[0], Mapping) and type(args[0]) is not KeywordArgs
        )
        named = keywords.named(args[0]) if is_dict else None
        if named and tuple(named) not in decided:
            # `**kwargs` fits any keys, so it is no sign that they are meant.
            is_meant = not named.keys().isdisjoint(model.parameters.ordered)
            decided[tuple(named)] = not runs(args[0]) and (is_meant or runs(named))
        return (named,) if named and decided[tuple(named)] else args

    return dataclasses.replace(
        model, apply=lambda weights, *args: model.apply(weights, *bound(args)), bound=bound
    )


def _from_tree(tree: Any, call: Callable[..., Any], parameters: Convention) -> Traceable:
    is_packed = PackedQTensor.__instancecheck__
    if any(map(is_packed, jax.tree.leaves(tree, is_packed))):
        raise ValueError(
            "the model is already quantized: it holds the codes of its checkpoint. Give the float "
            "model, which zoo.load(name, dequantize=True) makes from those codes"
        )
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

    # Equinox's wrappers keep their module in `_fun`.
    names = [re.sub(r"(?<![^/])_fun/", "", name) for name in trees.leaf_names(tree)]
    weights, paths = [leaves[i] for i in places], [names[i] for i in places]
    return Traceable(apply, weights, paths, parameters=parameters)


def _decodes(node: Any) -> bool:
    return type(node).__module__ == "jqnn.nnx.attention" and node.decode


def _from_nnx(module: Any, method: Callable[..., Any] | None, keywords: Keywords) -> Traceable:
    from flax import nnx

    # Unlike flattening, `split` keeps a shared weight as one.
    graphdef, state = nnx.split(module)

    def run(traced_state: Any, args: Any, kwargs: Any) -> tuple[Any, dict[str, Any]]:
        """The results, and the training state that the call has changed."""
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

        if any(_decodes(node) for _, node in nnx.iter_graph(copy)):
            raise ValueError(
                "it has attention with decode=True, and a QModel keeps no state between calls. "
                "Give a function that takes and returns the cache"
            )
        before = jax.tree.leaves(nnx.state(copy, mutable))
        function = copy if method is None else functools.partial(method, copy)
        results = function(*args, **kwargs)
        after = nnx.state(copy, mutable)
        pairs = zip(trees.leaf_names(after), before, jax.tree.leaves(after), strict=True)
        return results, {name: new for name, old, new in pairs if old is not new}

    def call(traced_state: Any, /, *args: Any, **kwargs: Any) -> Any:
        results, changed = run(traced_state, args, kwargs)
        if changed:  # `remat` also writes back what it has not changed
            closed = jax.make_jaxpr(lambda: run(traced_state, args, kwargs)[1])()
            graph, _, _ = jaxpr.read_in_place(closed, Values())
            for name, value in zip(sorted(changed), graph.outputs, strict=True):
                if any(
                    kind(n) is Kind.ELEMENTWISE
                    for n in control.pruned(graph.giving([value])).walk()
                ):
                    raise TrainingModeError(f"a call changes {name.removesuffix('/value')!r}")
        return results

    return _evaluated(state, call, keywords)
