"""Turning whatever a user iterates over into checked positional arguments."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jqnn.core import checks
from jqnn.graph.signature import argument_names, plain


def arguments(
    batches: Any, inputs: Callable[[Any], Any] | None = None
) -> Iterator[tuple[Any, ...]]:
    """Each batch as a tuple of arguments whose arrays are finite and of JAX's types."""
    if hasattr(batches, "__array__") or isinstance(batches, Mapping):
        raise TypeError(
            f"batches must be an iterable of batches, got one {checks.brief(batches)}. "
            "For a single batch, pass [batch]"
        )
    if isinstance(batches, str | bytes) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise TypeError(f"batches must be an iterable of batches, got {checks.brief(batches)}")
    return (_arguments(index, inputs(b) if inputs else b) for index, b in enumerate(batches))


def example_count(args: Any) -> int:
    """The leading size of a batch's first array that has one."""
    return next((len(x) for x in jax.tree.leaves(args) if x.ndim), 1)


def _arguments(index: int, batch: Any) -> tuple[Any, ...]:
    args = plain(tuple(batch) if type(batch) in (tuple, list) else (batch,))
    leaves, structure = jax.tree.flatten(args)
    if not leaves:
        raise ValueError(f"batch {index} holds no arrays: got {checks.brief(batch)}")
    names = (f"batch {index}, {name}" for name in argument_names(args))
    return jax.tree.unflatten(structure, map(_array, names, leaves))


def _array(name: str, leaf: Any) -> Any:
    if checks.is_traced(leaf):
        raise TypeError(f"{name} is traced: calibrate outside jit, vmap and grad")
    if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return leaf
    given = np.asarray(leaf)
    is_inexact = jnp.issubdtype(given.dtype, jnp.inexact)
    if not (is_inexact or checks.is_integer(given) or given.dtype == bool):
        raise TypeError(
            f"{name} is {checks.brief(leaf)}, not an array of numbers. "
            + "Tokenize text first. " * isinstance(leaf, str)
            + "Pick the model's arguments with inputs=, as in inputs=lambda batch: batch[0]"
        )
    with np.errstate(over="ignore"):
        native = given.dtype if given.dtype.isnative else given.dtype.newbyteorder()
        array = given.astype(jax.dtypes.canonicalize_dtype(native), copy=False)
    if is_inexact:
        checks.require_all(name, given, np.isfinite(array), "finite, with no NaN or infinity")
    elif array is not given:
        checks.require_all(name, given, array == given, f"within {array.dtype}")
    return array
