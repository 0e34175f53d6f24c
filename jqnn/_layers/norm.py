"""Folding a BatchNorm into the weights of the layer before it."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jqnn._layers.operations import plus
from jqnn.core import checks
from jqnn.core.convert import with_gradient
from jqnn.numerics.exact import as_float, product, ratio

# Below this, the folded weights say nothing about the ones they came from.
_LEAST_FACTOR = 2.0**-40
# The fields by which Flax's layers take another product than that of `lax`.
_HOOKS = ("dot_general", "dot_general_cls", "conv_general_dilated", "conv_general_dilated_cls")


class Norm(NamedTuple):
    """A BatchNorm's running statistics and parameters."""

    mean: Array
    var: Array
    scale: Array | None
    bias: Array | None

    def fold(self, epsilon: float, weight: Array, bias: Array | None) -> tuple[Array, Array, Array]:
        """The weight and bias that give the normalized result, and each channel's factor."""
        checks.shape("batch_norm's mean", self.mean, weight.shape[-1:])
        deviation = jnp.sqrt(lax.optimization_barrier(as_float(self.var)) + epsilon)
        gamma = jnp.ones_like(deviation) if self.scale is None else as_float(self.scale)
        factor = with_gradient(ratio(gamma, deviation), gamma / deviation)
        centred = plus(-as_float(self.mean), bias)
        beta = None if self.bias is None else as_float(self.bias)
        return _times(weight, factor), plus(_times(centred, factor), beta), factor


def unfolded(rounded: Array, weight: Array, factor: Array) -> Array:
    """The rounded weights without the factor, for a pass that takes the batch's own statistics.

    A channel whose gamma is 0 keeps its float weights, so that gamma has a gradient to leave 0 by.
    """
    factor = lax.broadcast_to_rank(factor, weight.ndim)
    is_live = abs(factor) > _LEAST_FACTOR
    return jnp.where(is_live, rounded / jnp.where(is_live, factor, 1), weight)


def require_foldable(batch_norm: Any, kind: type) -> None:
    if batch_norm is None:
        return
    require_plain("batch_norm", batch_norm, kind)
    if batch_norm.axis not in (-1, (-1,), [-1]):
        raise ValueError(f"batch_norm must have axis=-1, got axis={batch_norm.axis}")


def require_plain(name: str, module: Any, kind: type) -> None:
    """Raise unless `module` computes what Flax's own class does. A subclass might not."""
    if type(module) is not kind:
        found = f"{type(module).__module__}.{type(module).__name__}"
        raise TypeError(f"{name} must be exactly {kind.__module__}.{kind.__name__}, got {found}")
    for hook in _HOOKS:
        if getattr(module, hook, None) not in (None, getattr(lax, hook, None)):
            raise ValueError(
                f"{name} has {hook}={checks.brief(getattr(module, hook))}, "
                "which an integer op cannot follow"
            )


def _times(x: Array, factor: Array) -> Array:
    """A product that rounds alike in every program, so that conversion finds the same codes."""
    factor = lax.broadcast_to_rank(factor, x.ndim)
    return with_gradient(product(x, factor), x * factor)
