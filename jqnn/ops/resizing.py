"""Resizing the spatial axes of a tensor."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim

from jqnn._util import lookup
from jqnn.core.convert import requantize, to_reals
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.numerics import runtime
from jqnn.numerics.exact import as_float, divide, pin
from jqnn.ops.arguments import in_channels_last, per_axis, spatial_rank
from jqnn.ops.functions import finish_reals
from jqnn.ops.shape import take

# Where output i of m lies among n inputs, as (a * i + b) / c. The nearest adds d to b.
_COORDINATES: dict[str, Callable[[int, int], tuple[int, int, int, int]]] = {
    "half_pixel": lambda n, m: (2 * n, n - m, 2 * m, m),
    "align_corners": lambda n, m: (2 * n - 2, 0, 2 * max_dim(m - 1, 1), m - 1),
    "asymmetric": lambda n, m: (n, 0, m, 0),
}


def resize(
    q: QTensor,
    size: int | Sequence[int],
    *,
    method: str = "nearest",
    coordinates: str = "half_pixel",
    channels_first: bool = False,
    out_qparams: QParams | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """Resize the spatial axes, without antialiasing.

    Args:
        q: The quantized input, of shape `(batch, *space, channels)`.
        size: The spatial size of the result: one number, or one for each axis.
        method: "nearest" or "linear".
        coordinates: How the input and output positions line up: "half_pixel", "asymmetric" or
            "align_corners". "half_pixel" matches `jax.image.resize` and PyTorch's linear and
            nearest-exact modes. "asymmetric" matches PyTorch's nearest mode.
        channels_first: Whether the input and the result are `(batch, channels, *space)`.
        out_qparams: The parameters of the result, or None.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".

    Returns:
        A `QTensor` with `out_qparams`. Without them, "nearest" returns a `QTensor` with the
        parameters of `q`, and "linear" returns float32 values.
    """
    sizes = per_axis("size", size, spatial_rank("q", q))
    is_linear = lookup("method", method, {"nearest": False, "linear": True})
    mapping, arithmetic = lookup("coordinates", coordinates, _COORDINATES), runtime(numerics)

    def run(q: QTensor, out_qparams: QParams | None) -> QTensor | Array:
        x = to_reals(q) if is_linear else None
        for axis, m in reversed(list(enumerate(sizes, 1))):
            n = q.shape[axis]
            if n == 0 or (isinstance(n * m, int) and 2 * n * m + m >= 2**31):
                raise ValueError(f"size={size} cannot be sampled from an axis of length {n}")
            a, b, c, d = (jnp.asarray(term, jnp.int32) for term in mapping(n, m))
            position, last = a * jnp.arange(m, dtype=jnp.int32) + b, jnp.asarray(n - 1, jnp.int32)
            if x is None:
                q = take(q, jnp.minimum((position + d) // c, last), axis)
            else:
                x = _interpolated(x, axis, jnp.maximum(position, 0), c, last)
        if x is not None:
            return finish_reals(x, None, out_qparams, arithmetic)
        return q if out_qparams is None else requantize(q, out_qparams, numerics=numerics)

    return in_channels_last(run, q, out_qparams, channels_first)


def _interpolated(x: Array, axis: int, position: Array, unit: Array, last: Array) -> Array:
    index, share = position // unit, divide(as_float(position % unit), as_float(unit))
    low, high = (jnp.take(x, jnp.minimum(i, last), axis, mode="clip") for i in (index, index + 1))
    return pin(low + pin((high - low) * lax.broadcast_in_dim(share, low.shape, (axis,))))
