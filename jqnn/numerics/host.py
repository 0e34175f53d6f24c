"""Computing with concrete parameters, without compiling a program for every layer."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

_LEAST_LENGTH = 2048


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_per_channel(tree: Any, channels: int) -> bool:
    """Whether each leaf is concrete, and has one entry for each channel or one for all."""
    shapes = map(np.shape, jax.tree.leaves(tree))
    return not is_traced(tree) and all(shape in ((), (1,), (channels,)) for shape in shapes)


def at_common_length(function: Callable[..., Any], channels: int, *operands: Any) -> Any:
    """`function(*operands)` in NumPy arrays, for operands that are `is_per_channel`.

    The last channel is repeated up to a length that most layers share, so they share one program.
    """
    length = max(_LEAST_LENGTH, 1 << (channels - 1).bit_length())
    places = np.minimum(np.arange(length), channels - 1)

    def longer(leaf: Any) -> Any:
        return np.asarray(leaf).take(places, mode="clip") if np.ndim(leaf) else leaf

    def cut(leaf: Any) -> Any:
        return np.asarray(leaf)[:channels] if leaf.ndim else np.asarray(leaf)

    with jax.core.eval_context():
        return jax.tree.map(cut, function(*jax.tree.map(longer, operands)))


def beside(array: jax.Array, tree: Any) -> Any:
    """The leaves as JAX arrays, on the device of `array` if that is committed to it."""
    is_committed = isinstance(array, jax.Array) and array.committed
    with jax.core.eval_context():
        return jax.device_put(tree, next(iter(array.devices())) if is_committed else None)
