"""Any model as a pure function of its parameters, its state and its mode."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jqnn._util import warn
from jqnn.core import checks
from jqnn.frontend.holders import Keras, with_params
from jqnn.frontend.keywords import Flags, Keywords
from jqnn.frontend.models import is_module, traceable, with_keywords
from jqnn.frontend.retracing import as_function
from jqnn.frontend.trace import Traceable
from jqnn.graph.builder import Training
from jqnn.model.language import metadata_of
from jqnn.model.qmodel import QModel


@dataclasses.dataclass(frozen=True)
class Modes:
    """`call(params, state, key, train, *args)` gives the outputs and the new state."""

    params: Any
    state: Any
    call: Callable[..., tuple[Any, Any]]
    keywords: Keywords
    max_tokens: int | None = None
    metadata: tuple[tuple[str, str], ...] = ()  # for the converted model

    def evaluated(self, params: Any, state: Any, training: Training) -> Traceable:
        """The model in evaluation mode. Its weights are the leaves of `params`, then of `state`."""

        def apply(held: Any, *args: Any) -> Any:
            return self.call(*held, jax.random.key(0), False, *args)[0]

        # Copies, since weights that start as one array are trained apart.
        held = jax.tree.map(lambda x: x.copy(), (params, state))
        model = with_keywords(held, apply, self.keywords, self.keywords.in_mode(False, ...))
        paths = [path.partition("/")[2] for path in model.paths]
        return dataclasses.replace(
            model, paths=paths, training=training, max_tokens=self.max_tokens
        )


def modes(model: Any, variables: Any, flags: Any) -> Modes:
    most = traceable(model, variables).max_tokens  # this also refuses what is not a model
    pairs = flags.values() if isinstance(flags, Mapping) else [flags]
    if flags is not None and not all(isinstance(p, tuple | list) and len(p) == 2 for p in pairs):
        raise TypeError(f"flags must map names to (in evaluation, in training), got {flags!r}")
    found = _by_library(model, variables, flags or {})
    if not jax.tree.leaves(found.params):
        raise ValueError(
            "the model shows no weights to train. Write it as apply(params, x), and pass variables="
        )
    params, state = jax.tree.map(jnp.asarray, (found.params, found.state))
    return dataclasses.replace(
        found, params=params, state=state, max_tokens=most, metadata=metadata_of(model)
    )


def _by_library(model: Any, variables: Any, flags: Flags) -> Modes:
    if isinstance(model, QModel):
        model, variables = as_function(model)
    if is_module(model, "keras", "Layer"):
        return _from_keras(Keras(model, variables), Keywords(model.call, flags))
    is_partial = isinstance(model, functools.partial) and not model.args
    function, options = (model.func, model.keywords) if is_partial else (model, {})
    owner = getattr(function, "__self__", function)
    if is_module(owner, "flax.nnx"):
        method = type(owner).__call__ if owner is function else function.__func__
        return _from_nnx(owner, functools.partial(method, **options), flags)
    if is_module(variables, "flax.nnx"):
        return _from_nnx(variables, model, flags)
    if is_module(owner, "flax.linen") and (owner is model or function == owner.apply):
        module, held = owner.unbind() if variables is None else (owner, variables)
        return _from_linen(module, held, options, flags)
    model, variables = with_params(model, variables)
    if isinstance(variables, Mapping) and "batch_stats" in variables:
        raise ValueError(
            "variables holds 'batch_stats', which a plain function cannot update. Pass the Linen "
            "module itself, or functools.partial(module.apply, method=...)"
        )
    return _from_tree(model, variables, flags)


def _from_nnx(module: Any, method: Callable[..., Any], flags: Flags) -> Modes:
    from flax import nnx

    def parts(module: Any) -> list[Any]:
        return [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.Module)]

    attributes = [name for part in parts(module) for name in vars(part)]
    keywords = Keywords(method, flags, attributes, skipped=1)
    graphdef, params, *rest = nnx.split(module, nnx.Param, ...)

    def call(params: Any, state: Any, key: Any, train: bool, *args: Any) -> tuple[Any, Any]:
        copy = nnx.merge(graphdef, params, state, copy=True)
        (copy.train if train else copy.eval)()
        for part in parts(copy):
            for name in vars(part).keys() & keywords.flags:
                if name in flags or isinstance(getattr(part, name), bool):
                    setattr(part, name, keywords.flags[name][train])
        settings = keywords.in_mode(train, key, rngs=nnx.Rngs(key))
        results = keywords.call(functools.partial(method, copy), args, settings)
        return results, nnx.state(copy, nnx.Not(nnx.Param)) if train else state

    return Modes(params, rest[0], call, keywords)


def _from_linen(
    module: Any, variables: Mapping[str, Any], options: Mapping[str, Any], flags: Flags
) -> Modes:
    method = options.get("method") or "__call__"
    function = getattr(module, method if isinstance(method, str) else method.__name__, None)
    keywords = Keywords(function, flags, _fields(module))

    def in_mode(train: bool) -> Any:
        values = {name: pair[train] for name, pair in keywords.flags.items()}
        # Linen takes a flag as a field or as an argument, but not as both.
        cleared = dict.fromkeys(_fields(module).keys() & keywords.passed)
        unset = _fields(module).keys() & values
        return _with_fields(module, values, {}).clone(**{n: values[n] for n in unset} | cleared)

    def call(params: Any, state: Any, key: Any, train: bool, *args: Any) -> tuple[Any, Any]:
        # Linen draws from "params" for any stream that it is not given.
        keys = dict(zip(("params", "dropout", "argument"), jax.random.split(key, 3), strict=True))
        settings = keywords.in_mode(train, keys.pop("argument"))
        apply = functools.partial(in_mode(train).apply, {"params": params, **state}, **options)
        if not train:
            return keywords.call(apply, args, settings), state
        settings |= {"rngs": keys, "mutable": list(state)}
        results, changed = keywords.call(apply, args, settings)
        return results, {**state, **changed}

    state = {name: held for name, held in variables.items() if name != "params"}
    has_field = _fields(module).keys() & keywords.flags or (
        _with_fields(module, dict.fromkeys(keywords.flags), {}) is not module
    )
    if "batch_stats" in state and not (keywords.passed or has_field):
        warn(
            "the model has BatchNorm, but no flag for its mode was found, so it will train in "
            'evaluation mode. Name the flag, as in flags={"train": (False, True)}'
        )
    return Modes(variables.get("params", {}), state, call, keywords)


def _from_keras(model: Keras, keywords: Keywords) -> Modes:
    def call(params: Any, state: Any, key: Any, train: bool, *args: Any) -> tuple[Any, Any]:
        function = functools.partial(model, params | state)
        settings = {"training": train} | keywords.in_mode(train, key)
        results, changed = keywords.call(function, args, settings)
        return results, changed if train else state

    return Modes(model.params, model.state, call, keywords)


def _fields(module: Any) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(module) if field.name != "parent")
    return {name: getattr(module, name) for name in names}


def _with_fields(node: Any, values: Mapping[str, Any], done: dict[int, Any]) -> Any:
    """A Linen module and those in its fields, with new `values` for the fields that are set."""
    if type(node) in (list, tuple):
        items = [_with_fields(item, values, done) for item in node]
        return node if all(a is b for a, b in zip(items, node, strict=True)) else type(node)(items)
    if not is_module(node, "flax.linen"):
        return node
    if id(node) not in done:  # a module that is used twice stays one module
        old = _fields(node)
        new = {
            name: values[name]
            if name in values and x is not None
            else _with_fields(x, values, done)
            for name, x in old.items()
        }
        done[id(node)] = node if all(new[name] is old[name] for name in old) else node.clone(**new)
    return done[id(node)]


def _from_tree(model: Any, variables: Any, flags: Flags) -> Modes:
    """A function of `variables`, or a callable pytree such as an Equinox module."""
    # Equinox's wrappers show the signature of what they wrap, but take no keywords.
    is_wrapper = is_module(model, "equinox") and hasattr(model, "__wrapped__")
    keywords = Keywords(None if is_wrapper else model, flags, skipped=variables is not None)
    structure: Any
    leaves, structure = jax.tree.flatten(model if variables is None else variables)
    is_trained = [isinstance(x, jax.Array | np.ndarray) and checks.is_float(x) for x in leaves]
    others = [None if trained else x for x, trained in zip(leaves, is_trained, strict=True)]

    def call(params: Any, state: Any, key: Any, train: bool, *args: Any) -> tuple[Any, Any]:
        given, pairs = iter(jax.tree.leaves(params)), zip(others, is_trained, strict=True)
        held = structure.unflatten(next(given) if trained else x for x, trained in pairs)
        if is_module(held, "equinox"):
            held = sys.modules["equinox"].nn.inference_mode(held, not train)
        function = held if variables is None else functools.partial(model, held)
        return keywords.call(function, args, keywords.in_mode(train, key)), state

    params = structure.unflatten(x if t else None for x, t in zip(leaves, is_trained, strict=True))
    return Modes(params, {}, call, keywords)
