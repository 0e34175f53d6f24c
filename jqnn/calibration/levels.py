"""Rounding in real values, for searches that need no codes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jqnn.core.formats import Format, code_range
from jqnn.core.levels import nearest_levels, neighbours
from jqnn.core.qparams import QParams
from jqnn.numerics.exact import as_float


class Levels(NamedTuple):
    """The values that codes can stand for. Each array is `(rows or 1, blocks or 1)`."""

    scale: Array
    low: Array  # in steps of the scale, for codes that have a zero point
    high: Array

    @classmethod
    def of(cls, qparams: QParams) -> "Levels":
        scale, format = as_float(qparams.scale), qparams.format
        low = high = scale
        if format.has_zero_point:
            low, high = (as_float(end) - as_float(qparams.zero_point) for end in code_ends(qparams))
        return cls(*(x.reshape((*scale.shape, 1, 1)[:2]) for x in (scale, low, high)))

    def nearest(self, x: Array, format: Format) -> Array:
        if format.has_zero_point:
            return self._whole(jnp.round, x, format)
        return nearest_levels(x / self.scale, format) * self.scale

    def neighbours(self, x: Array, format: Format) -> tuple[Array, Array]:
        if format.has_zero_point:
            return self._whole(jnp.floor, x, format), self._whole(jnp.ceil, x, format)
        a, b = (level * self.scale for level in neighbours(x / self.scale, format))
        return (jnp.minimum(a, b), jnp.maximum(a, b)) if format.is_mirrored else (a, b)

    def _whole(self, whole: Callable[[Array], Array], x: Array, format: Format) -> Array:
        steps = x / self.scale
        steps = whole(steps - self.low) + self.low if format.is_affine else whole(steps)
        return jnp.clip(steps, self.low, self.high) * self.scale


def code_ends(qparams: QParams) -> tuple[Any, Any]:
    """The lowest and the highest code of a format that has a zero point."""
    if (format := qparams.format).is_affine:
        return format.lowest, format.largest
    return code_range(qparams.dtype, qparams.bits, qparams.narrow)
