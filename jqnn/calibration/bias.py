"""A layer's bias: correcting it, and holding it as the int32 that joins the layer's sums.

Rounding adds Σ (rounded - exact weight) × (the mean input that the weight meets) to each output,
and inputs after a ReLU are far from zero on average (Nagel et al., 2019).
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.calibration import patches
from jqnn.calibration.slabs import rows_of, slab_spans
from jqnn.calibration.weights import chosen
from jqnn.core.convert import quantize, to_reals
from jqnn.core.qparams import QParams, with_axis, with_scale
from jqnn.core.qtensor import QTensor
from jqnn.kernels.transposed import spaced
from jqnn.kernels.windows import taps_along
from jqnn.numerics.exact import as_float
from jqnn.ops.products.convolution import Geometry
from jqnn.spec.specs import Spec

# A bias is an int32 in steps of (input scale × weight scale). Those steps must be coarse enough
# to reach it with room to spare, and must not be subnormal.
MOST_BIAS_STEPS = 2.0**29
_LEAST_STEP = 2.0**-100


class InputSums(NamedTuple):
    """The sum of the inputs that each weight of a layer has multiplied, and their number."""

    total: np.ndarray  # float64, (*window, in)
    uses: int

    def merge(self, other: "InputSums") -> "InputSums":
        return InputSums(self.total + other.total, self.uses + other.uses)

    def mean(self, groups: int) -> np.ndarray:
        """As `(groups, depth)`."""
        rows = self.total.reshape(1, -1, self.total.shape[-1]) / max(self.uses, 1)
        return patches.by_group(rows, groups)[:, 0]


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


def correction(q: QTensor, rows: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Return the mean error of each output from rounding `rows` to `q`, given the mean inputs."""
    parts, held = [], jax.device_get(q)
    for span in slab_spans(rows.shape, is_whole=len(mean) > 1):
        error = rows[span.start : span.stop].astype(np.float32) - np.asarray(
            _reals(rows_of(held, span))
        )
        error = error.reshape(len(mean), -1, mean.shape[1])
        parts.append(np.einsum("gfd,gd->gf", error, mean.astype(np.float64)).ravel())
    return np.concatenate(parts)


_reals = jax.jit(to_reals)


def quantize_bias(bias: Any, input_qparams: QParams, weight: QTensor) -> QTensor:
    step = as_float(input_qparams.scale) * as_float(weight.qparams.scale)
    return quantize(as_float(bias), QParams(step, dtype="int32", axis=weight.qparams.axis))


def kernel_qparams(kernel: Array, bias: Array | None, input_scale: Any, spec: Spec) -> QParams:
    """`chosen` and then `with_room`, for floats that have their output channels last."""
    qparams = chosen(kernel.reshape(-1, kernel.shape[-1]).T, spec)
    qparams = qparams if spec.axis is None else with_axis(qparams, -1)
    return with_room(qparams, kernel, bias, input_scale)


@jax.jit
def with_room(qparams: QParams, kernel: Array, bias: Array | None, input_scale: Any) -> QParams:
    """Raise the scale wherever the weights are so tiny that int32 could not hold their bias."""
    peak = abs(as_float(kernel)).reshape(-1, kernel.shape[-1]).max(0, initial=0)
    reach = jnp.zeros_like(peak) if bias is None else abs(as_float(bias))
    if qparams.axis is None:
        peak, reach = peak.max(initial=0), reach.max(initial=0)
    least = jnp.maximum(reach / MOST_BIAS_STEPS, _LEAST_STEP) / as_float(input_scale)
    is_tiny = jnp.where(peak > 0, qparams.scale < least, reach > 0)
    return with_scale(qparams, jnp.where(is_tiny, 2 * least, qparams.scale))
