"""The loss of distillation: the distance of a model's outputs from the float model's."""

from collections.abc import Container, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn._util import lookup
from jqnn.core import checks
from jqnn.numerics.exact import as_float

_KINDS = dict.fromkeys(("auto", "kl", "mse"))
_MASK = -1e8  # a target below this rules something out


def distillation_loss(
    outputs: Any,
    targets: Any,
    vocabularies: Container[int],
    kind: str,
    temperature: Any,
    where: Array | None,
) -> Array:
    """The mean over float outputs. One whose last size is in `vocabularies` holds token logits."""
    lookup("kind", kind, _KINDS)
    if temperature is not None:
        if kind == "mse":
            raise ValueError(f"temperature={temperature} has no effect with kind='mse'")
        if not checks.is_traced(temperature) and not 0 < temperature < np.inf:
            raise ValueError(f"temperature must be positive, got {temperature}")
        kind = "kl"
    pairs = _paired(outputs, lax.stop_gradient(targets))
    floats = [(as_float(y), as_float(t)) for y, t in pairs if checks.is_float(t)]
    floats = [(jnp.atleast_1d(y), jnp.atleast_1d(t)) for y, t in floats]
    logits = [pair for pair in floats if kind == "kl" or pair[0].shape[-1] in vocabularies]
    uses_logits = bool(logits) and kind != "mse"
    if not (chosen := logits if uses_logits else floats):
        raise ValueError("the model has no float output to compare")
    weights = [_weights(where, y) for y, _ in chosen]
    if all(own is None for own in weights) and where is not None:
        shapes = [y.shape for y, _ in chosen]
        raise ValueError(f"where has shape {np.shape(where)}, which leads no output of {shapes}")
    losses = [
        _divergence(*pair, own, 1.0 if temperature is None else temperature)
        if uses_logits
        else _relative_error(*pair, own)
        for pair, own in zip(chosen, weights, strict=True)
    ]
    return jnp.stack(losses).mean()


def _paired(outputs: Any, targets: Any) -> Iterator[tuple[Array, Array]]:
    """Pair outputs by their path, or else by shape, since training mode may return extra ones."""
    left = dict(jax.tree.leaves_with_path(outputs))
    for path, target in jax.tree.leaves_with_path(targets):
        alike = [own for own, y in left.items() if jnp.shape(y) == jnp.shape(target)]
        if alike:
            yield left.pop(path if path in alike else alike[0]), target


def _weights(where: Any, y: Array) -> Array | None:
    if where is None or np.shape(where) != y.shape[: np.ndim(where)]:
        return None
    return lax.broadcast_in_dim(jnp.asarray(where).astype(bool), y.shape, range(np.ndim(where)))


def _divergence(y: Array, target: Array, where: Array | None, temperature: Any) -> Array:
    """The KL divergence times the squared temperature, which keeps the gradient's size."""
    if y.shape[-1] < 2:
        raise ValueError(f"kind='kl' needs logits of two classes or more, got shape {y.shape}")
    if where is not None:
        y, target = (jnp.where(where, x, 0) for x in (y, target))
    found, wanted = (jax.nn.log_softmax(x / temperature) for x in (y, target))
    terms = jnp.exp(wanted) * jnp.where(jnp.isneginf(wanted), 0, wanted - found)
    rows = y.size // y.shape[-1] if where is None else as_float(where).sum() / y.shape[-1]
    return terms.sum() / jnp.maximum(rows, 1) * temperature**2


def _relative_error(y: Array, target: Array, where: Array | None) -> Array:
    """The squared error relative to the target's power. Masks such as -1e9 count in neither."""
    counts = (target > _MASK) | jnp.isnan(target)
    counts = counts if where is None else counts & where
    error, size = (jnp.square(jnp.where(counts, x, 0)).sum() for x in (y - target, target))
    return error / jnp.where(size > 0, size, 1)
