"""Bias correction: removing the mean error that rounding a layer's weights adds to its output.

That error is Σ (rounded - exact weight) × (the mean input that the weight meets), and inputs
after a ReLU are far from zero on average (Nagel et al., 2019).
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.kernels.transposed import spaced
from jqnn.kernels.windows import taps_along
from jqnn.numerics.exact import as_float
from jqnn.ops.products.convolution import Geometry


class InputSums(NamedTuple):
    """What each weight of a layer has met, and how many times."""

    total: np.ndarray  # float64, (*window, in)
    uses: int

    def merge(self, other: "InputSums") -> "InputSums":
        return InputSums(self.total + other.total, self.uses + other.uses)


def sums_per_example(
    x: Array, window: tuple[int, ...], geometry: Geometry | None
) -> tuple[Array, int]:
    """`(batch, *window, in)` sums, and the number of terms over the whole batch.

    Adding up the examples in float64 afterwards keeps the result from depending on the batching.
    """
    x = as_float(jnp.atleast_2d(x))
    if geometry is None:
        return x.sum(tuple(range(1, x.ndim - 1))), math.prod(x.shape[:-1])
    x, uses = spaced(x, jnp.float32(0), geometry.padding, geometry.input_dilation), x.shape[0]
    for axis, sliding in enumerate(
        zip(window, geometry.strides, geometry.dilation, strict=True), 1
    ):
        taps = taps_along(x, axis, *sliding)
        x, uses = jnp.stack([tap.sum(axis) for tap in taps], axis), uses * taps[0].shape[axis]
    return x, uses


def mean_error(weight_error: np.ndarray, sums: InputSums) -> np.ndarray:
    """Each output channel's mean error, for weights of shape `(*window, in // groups, out)`."""
    *window, depth, features = weight_error.shape
    groups = sums.total.shape[-1] // depth
    means = sums.total.reshape(math.prod(window), groups, depth) / max(sums.uses, 1)
    errors = weight_error.reshape(math.prod(window), depth, groups, features // groups)
    return np.einsum("tgd,tdgf->gf", means, errors).reshape(features)
