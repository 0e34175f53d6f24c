"""Models that hold their weights but are not pytrees, such as Hugging Face's and Keras's."""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import jax


def with_params(model: Any, variables: Any) -> tuple[Callable[..., Any], Any]:
    """`apply(params, ...)` and `params`, for a method that may be given its object's `params`.

    Any other model comes back as it is.
    """
    function = model.func if isinstance(model, functools.partial) else model
    owner: Any = getattr(function, "__self__", function)
    try:
        signature = inspect.signature(model)
    except (TypeError, ValueError):
        return model, variables
    found = list(signature.parameters.values())
    own = next((p for p in found[1:] if p.name == "params" and p.default is None), None)
    if own is None or "params" not in dir(owner) or not jax.tree_util.all_leaves([owner]):
        return model, variables
    if (held := owner.params if variables is None else variables) is None:
        return model, variables

    def apply(params: Any, /, *args: Any, **kwargs: Any) -> Any:
        return model(*args, params=params, **kwargs)

    at = found.index(own)
    later = (p.replace(kind=max(p.kind, p.KEYWORD_ONLY)) for p in found[at + 1 :])
    first = inspect.Parameter("params", own.POSITIONAL_ONLY)
    apply.__signature__ = inspect.Signature([first, *found[:at], *later])  # type: ignore[attr-defined]
    return apply, held


class Keras:
    """A Keras model as a pure function of `params` and `state`: its variables, by their paths."""

    def __init__(self, model: Any, variables: Any) -> None:
        import keras

        if variables is not None:
            raise ValueError("variables= is for Linen modules: a Keras model holds its own weights")
        if (backend := keras.backend.backend()) != "jax":
            raise ValueError(
                f"Keras runs on {backend!r}: set KERAS_BACKEND=jax before importing it"
            )
        if not model.built:
            raise ValueError(f"the Keras model {model.name!r} is not built: call it once first")
        uses = Counter[str]()

        def path(variable: Any) -> str:
            # The model's own name is often numbered by how many were made before it.
            name = variable.path.removeprefix(f"{model.name}/")
            uses[name] += 1
            layer, slash, part = name.rpartition("/")
            return name if uses[name] == 1 else f"{layer}:{uses[name] - 1}{slash}{part}"

        self._model = model
        self._trained = {path(v): v for v in model.trainable_variables}
        self._others = {path(v): v for v in model.non_trainable_variables}
        self.params, self.state = (
            {name: v.value for name, v in own.items()} for own in (self._trained, self._others)
        )

    def __call__(self, held: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """The outputs and the new state, from the variables of both kinds."""
        import keras

        # Unlike `stateless_call`, this also casts the inputs and hands `training` down.
        given = [(v, held[name]) for name, v in (self._trained | self._others).items()]
        with keras.StatelessScope(given) as scope:
            results = self._model(*args, **kwargs)
        return results, {name: scope.get_current_value(v) for name, v in self._others.items()}
