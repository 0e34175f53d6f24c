"""Any model as a pure function of its parameters, its state and its mode."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jqnn._util import suggest
from jqnn.core import checks
from jqnn.graph.trace import Traceable
from jqnn.workflows.models import is_module, traceable

Flags = Mapping[str, Sequence[Any]]  # the value in evaluation, and in training

_USUAL_FLAGS: Flags = {
    **dict.fromkeys(("train", "training", "is_training"), (False, True)),
    **dict.fromkeys(("deterministic", "use_running_average", "inference"), (True, False)),
}


@dataclasses.dataclass(frozen=True)
class Modes:
    """`call(params, state, key, train, *args)` gives the outputs and the new state."""

    params: Any
    state: Any
    call: Callable[..., tuple[Any, Any]]

    def evaluated(self, params: Any, state: Any) -> Traceable:
        """The model in evaluation mode. Its weights are the leaves of `params`, then of `state`."""

        def apply(held: Any, *args: Any) -> Any:
            return self.call(*held, jax.random.key(0), False, *args)[0]

        # Copies, since weights that start as one array are trained apart.
        model = traceable(apply, jax.tree.map(lambda x: x.copy(), (params, state)))
        paths = [path.partition("/")[2] for path in model.paths]
        return dataclasses.replace(model, paths=paths, is_trained=True)


def modes(model: Any, variables: Any, flags: Any) -> Modes:
    traceable(model, variables)  # refuses what is not a model
    pairs = flags.values() if isinstance(flags, Mapping) else [flags]
    if flags is not None and not all(isinstance(p, tuple | list) and len(p) == 2 for p in pairs):
        raise TypeError(f"flags must map names to (in evaluation, in training), got {flags!r}")
    owner = getattr(model, "__self__", model)
    if is_module(owner, "flax.nnx"):
        method = type(owner).__call__ if owner is model else model.__func__
        found = _from_nnx(owner, method, flags or {})
    elif is_module(model, "flax.linen"):
        module, held = model.unbind() if variables is None else (model, variables)
        found = _from_linen(module, held, flags or {})
    else:
        found = _from_tree(model, variables, flags or {})
    if not jax.tree.leaves(found.params):
        raise ValueError(
            "the model shows no weights to train. Write it as apply(params, x), and pass variables="
        )
    params, state = jax.tree.map(jax.numpy.asarray, (found.params, found.state))
    return Modes(params, state, found.call)


def _from_nnx(module: Any, method: Callable[..., Any], flags: Flags) -> Modes:
    from flax import nnx

    held = {name for _, node in nnx.iter_graph(module) for name in getattr(node, "__dict__", ())}
    keywords = _Keywords(method, flags, held)
    graphdef, params, *rest = nnx.split(module, nnx.Param, ...)

    def call(params: Any, state: Any, key: Any, train: bool, *args: Any) -> tuple[Any, Any]:
        copy = nnx.merge(graphdef, params, state, copy=True)
        (copy.train if train else copy.eval)()
        if own := {name: pair[train] for name, pair in flags.items() if name in held}:
            copy.set_attributes(**own)
        results = method(copy, *args, **keywords(train, key, rngs=nnx.Rngs(key)))
        return results, nnx.state(copy, nnx.Not(nnx.Param)) if train else state

    return Modes(params, rest[0], call)


def _from_linen(module: Any, variables: Mapping[str, Any], flags: Flags) -> Modes:
    fields = {field.name for field in dataclasses.fields(module)}
    keywords = _Keywords(module.__call__, flags, fields)

    def call(params: Any, state: Any, key: Any, train: bool, *args: Any) -> tuple[Any, Any]:
        own = {name: pair[train] for name, pair in keywords.flags.items() if name in fields}
        # Linen draws from "params" for any stream that it is not given.
        keys = dict(zip(("params", "dropout", "argument"), jax.random.split(key, 3), strict=True))
        given = keywords(train, keys.pop("argument"))
        apply, held = module.clone(**own).apply, {"params": params, **state}
        if not train:
            return apply(held, *args, **given), state
        results, changed = apply(held, *args, **given, rngs=keys, mutable=list(state))
        return results, {**state, **changed}

    state = {name: held for name, held in variables.items() if name != "params"}
    return Modes(variables.get("params", {}), state, call)


def _from_tree(model: Any, variables: Any, flags: Flags) -> Modes:
    """A function of `variables`, or a callable pytree such as an Equinox module."""
    tree, keywords = model if variables is None else variables, _Keywords(model, flags, set())
    structure: Any
    leaves, structure = jax.tree.flatten(tree)
    is_trained = [isinstance(x, jax.Array | np.ndarray) and checks.is_float(x) for x in leaves]

    def call(params: Any, state: Any, key: Any, train: bool, *args: Any) -> tuple[Any, Any]:
        given = iter(jax.tree.leaves(params))
        held = structure.unflatten(
            next(given) if t else x for x, t in zip(leaves, is_trained, strict=True)
        )
        if is_module(held, "equinox"):
            held = sys.modules["equinox"].nn.inference_mode(held, not train)
        if variables is None:
            return held(*args, **keywords(train, key)), state
        return model(held, *args, **keywords(train, key)), state

    params = structure.unflatten(x if t else None for x, t in zip(leaves, is_trained, strict=True))
    return Modes(params, {}, call)


class _Keywords:
    """The keyword arguments that tell a function its mode, and give it random numbers."""

    def __init__(self, function: Any, flags: Flags, attributes: set[str]) -> None:
        try:
            self._parameters = dict(inspect.signature(function).parameters)
        except (TypeError, ValueError):
            self._parameters = {}
        self.flags, known = {**_USUAL_FLAGS, **flags}, attributes.union(self._parameters)
        takes_any = any(p.kind is p.VAR_KEYWORD for p in self._parameters.values())
        unknown = [name for name in flags if name not in known]
        if unknown and not takes_any:
            raise ValueError(
                f"flags names {unknown[0]!r}, which is no argument or attribute of the model. "
                f"{suggest(unknown[0], known)}"
            )
        self._passed = [name for name in self.flags if name in self._parameters or name in unknown]

    def __call__(self, train: bool, key: Any, **others: Any) -> dict[str, Any]:
        random = {
            name: value
            for name, value in {"key": key, "rng": key, **others}.items()
            if name in self._parameters
            and (train or self._parameters[name].default is inspect.Parameter.empty)
        }
        return {name: self.flags[name][train] for name in self._passed} | random
