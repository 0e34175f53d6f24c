"""`QTensor`s in `flax.serialization`, which knows only the types that are registered with it."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jqnn.core import checks


@functools.cache
def register_with_flax(cls: type) -> None:
    """Called once Flax is loaded, because importing it along with jqnn would be too slow."""
    from flax import serialization

    serialization.register_serialization_state(cls, _state, _restored, override=True)


def _state(q: Any) -> dict[str, Any]:
    if _is_packed(q):
        return q.parts | {"format": _format(q)}
    names = ("data", "scale", "zero_point", "bits")
    leaves = (q.data, *q.qparams.tree_flatten()[0])
    return dict(zip(names, leaves, strict=True)) | {"format": _format(q)}


def _is_packed(q: Any) -> bool:
    return hasattr(q, "packing")  # its module imports this one


def _format(q: Any) -> str:
    """The static settings of `q`, as text."""
    if _is_packed(q):
        return " ".join(map(str, (*q.packing, *sorted(q.parts))))
    return " ".join(map(str, (*q.qparams.tree_flatten()[1], q.tree_flatten()[1])))


def _restored(like: Any, state: Any) -> Any:
    if not isinstance(state, dict) or state.get("format") != _format(like):
        raise ValueError(
            f"the saved state is not quantized as its target is, a {checks.brief(like)}. "
            "Quantize the target with the recipe that the saved tree had"
        )
    if _is_packed(like):
        return like.replace(**{name: jnp.asarray(state[name]) for name in like.parts})
    leaves = [state[name] for name in _state(like) if name != "format"]
    qparams = type(like.qparams).tree_unflatten(like.qparams.tree_flatten()[1], leaves[1:])
    return jax.tree.map(
        jnp.asarray, like.tree_unflatten(like.tree_flatten()[1], (leaves[0], qparams))
    )
