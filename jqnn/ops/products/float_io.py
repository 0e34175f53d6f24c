"""Layers that take floats and give floats, with weights `(out, in)` of any format."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.core import checks
from jqnn.core.choose import qparams_for_range, value_range
from jqnn.core.convert import to_codes
from jqnn.core.formats import format_of
from jqnn.core.layout import Layout
from jqnn.core.qparams import checked_bits, fitted, with_scale
from jqnn.core.qtensor import QTensor, require_qtensor, stacked
from jqnn.core.sharding import placed, spec_of
from jqnn.kernels.reductions import SAFE_DEPTH, min_and_max
from jqnn.numerics import runtime
from jqnn.numerics.exact import as_float
from jqnn.numerics.platforms import if_accelerator
from jqnn.ops.arguments import codes_or_floats, varies
from jqnn.ops.functions import OutputStage
from jqnn.ops.products import convolution, general, general_conv, matmul
from jqnn.ops.products.matmul import has_int32_sums, product_spec
from jqnn.ops.products.precision import half_of


class Parameters(NamedTuple):
    """A layer gives `rescaled(x, input_shift, input_gain, input_rotation) @ weight.T + bias`.

    A range is the two ends that a static quantizer covers. A product of two activations has only
    ranges.
    """

    weight: Any = None  # (out, depth)
    bias: Any = None
    input_shift: Array | None = None  # never for a convolution, whose padding is 0
    input_gain: Array | None = None
    input_rotation: Array | None = None  # orthogonal, for each block of so many channels
    input_range: Array | None = None
    other_range: Array | None = None

    @property
    def changes(self) -> tuple[Any, Any, Any]:
        return self.input_shift, self.input_gain, self.input_rotation


CHANGES = ("input_shift", "input_gain", "input_rotation")


class InputFormat(NamedTuple):
    """How a layer rounds its input. A graph holds it as the option `codes`."""

    dtype: str
    symmetric: bool
    bits: int | None
    numerics: str

    def rounded(self, x: Array, span: Array | None, axes: Sequence[int] = (-1,)) -> QTensor:
        """With the range in `span`, or else with the range that `x` has over `axes`."""
        options: dict[str, Any] = {"symmetric": self.symmetric, "bits": self.bits}
        if span is None:
            return per_token(x, self.dtype, axes=tuple(axes), **options)
        qparams = qparams_for_range(span[0], span[1], self.dtype, **options)
        return to_codes(x, qparams, runtime(self.numerics))


def rescaled(
    x: Array,
    shift: Array | None,
    gain: Array | None,
    rotation: Array | None = None,
    half: str | None = None,
) -> Array:
    """Transform a layer's input to match its transformed weight. `half` is as in `rotated`."""
    x = as_float(x)
    x = x if shift is None else x - lax.broadcast_to_rank(shift, x.ndim)
    return rotated(x if gain is None else x / lax.broadcast_to_rank(gain, x.ndim), rotation, half)


def rotated(x: Any, rotation: Any, half: str | None = None) -> Any:
    """Multiply each block of the last axis by `rotation`, for an input or a weight's rows.

    An accelerator multiplies in the type `half`, if that is given.
    """
    if rotation is None:
        return x
    blocks = x.reshape(math.prod(x.shape) // len(rotation), len(rotation))
    exact = functools.partial(jnp.matmul, precision="highest")

    def in_half(*operands: Array) -> Array:
        return jnp.matmul(*(x.astype(half) for x in operands), preferred_element_type="float32")

    y = if_accelerator(in_half, exact, blocks, rotation) if half else exact(blocks, rotation)
    return y.reshape(x.shape)


def kernel_shape(shape: tuple[int, ...], window: tuple[int, ...]) -> tuple[int, ...]:
    """In Flax's layout, the shape of a weight `(..., out, depth)`."""
    return (*shape[:-2], *window, shape[-1] // math.prod(window), shape[-2])


def as_kernel(rows: Any, window: tuple[int, ...]) -> Any:
    """A weight `(..., out, depth)` in Flax's layout."""
    columns = rows.transpose(*range(rows.ndim - 2), -1, -2)
    if not window:
        return columns
    return placed(lambda w: w.reshape(kernel_shape(rows.shape, window)), (columns,), tuple)


def per_token(
    x: Any, dtype: Any, *, symmetric: bool, bits: Any = None, axes: Sequence[int] = (-1,)
) -> QTensor:
    """Dynamic quantization: the values along `axes` share a range, or each block of a format's.

    If one of them is not finite their scale is NaN, so that whatever is computed from them is.
    """
    x, dtype = checks.real_array("x", x), format_of(dtype).dtype
    over = checks.axis_indices("axes", tuple(axes), x.ndim)
    return placed(
        lambda x, bits: _per_token(x, bits, dtype, bool(symmetric), over),
        (x, checked_bits(bits, dtype)),
        lambda: spec_of(x),
    )


@jax.jit(static_argnums=(2, 3, 4))
def _per_token(
    x: Array, bits: Array, dtype: Any, symmetric: bool, axes: tuple[int, ...]
) -> QTensor:
    x = as_float(x)
    low, high = min_and_max(x, axes)
    if format_of(dtype).is_coarse:  # as in `choose_qparams`
        low = -(high := abs(x).mean(axes, keepdims=True))
    if block := format_of(dtype).block:
        layout: dict[str, Any] = {"axis": axes[-1], "block_size": block}
        least, most = value_range(x, axes[-1], block)
        own = qparams_for_range(least, most, dtype, peak=jnp.maximum(-low, high), **layout)
        scale = jnp.where(jnp.isfinite(low) & jnp.isfinite(high), own.scale, np.float32(np.nan))
        return to_codes(x, fitted(with_scale(own, scale), x.shape), runtime("onnx"))
    like = qparams_for_range(low, high, dtype, symmetric=symmetric, bits=bits, axis=0, block_size=1)
    scale, *rest = like.tree_flatten()[0]
    leaves = (jnp.where(jnp.isfinite(low) & jnp.isfinite(high), scale, np.float32(np.nan)), *rest)
    return to_codes(x, Layout(leaves, x.shape, like).qparams(), runtime("onnx"))


def project(
    x: Array | QTensor, rows: QTensor, out_sharding: Any = None, half: str | None = None
) -> Array:
    """`x @ rows.T` in float32, for `x` of shape `(..., in)`.

    Float `x` is used as it is. Integer codes meet integer weights in exact int32 sums, one for each
    block of the weight. `half` is the model's half precision, if `x` no longer has it.
    """
    x = codes_or_floats("x", x)
    checks.rank("rows", require_qtensor("rows", rows).data, 2, "(out, in)")
    if x.shape[-1:] != rows.shape[1:]:
        raise ValueError(f"x must have shape (..., {rows.shape[1]}), got {x.shape}")
    axes = ((), tuple(range(x.ndim - 1)), (x.ndim - 1,)), ((), (0,), (1,))
    return placed(
        lambda x, rows: general.contract(x, rows, *axes, "xw", half or half_of(x)),
        (x, rows),
        lambda: product_spec(x, rows, *axes),
        out_sharding,
    )


def multiply(a: QTensor, b: QTensor, numbers: Any) -> Array:
    """`dot_general` in float32. Neither operand's parameters vary along what is summed."""
    if all(isinstance(size, int) for size in b.shape):  # this form does not transpose `b`
        return general.contract(a, b, *matmul.split_axes(a, b, numbers), "ab", None)
    return matmul.multiply(a, b, numbers, OutputStage.of(None, None, "onnx"))  # type: ignore[return-value]


def convolve(
    x: Array | QTensor,
    rows: QTensor,
    window: Sequence[int],
    geometry: convolution.Geometry,
    half: str | None = None,
) -> Array:
    """A convolution whose Flax kernel is given as `kernel.reshape(-1, out).T`, in float32.

    Codes in `x` have their parameters per tensor or per example.
    """
    x, (out, depth) = codes_or_floats("x", x), rows.shape
    channels = x.shape[-1] // geometry.groups
    if depth != np.prod(window) * channels:
        raise ValueError(
            f"rows of shape {rows.shape} do not fit a window {tuple(window)} of {channels} channels"
        )
    if not has_int32_sums(x, rows, [1]) or depth > SAFE_DEPTH:
        return general_conv.convolve(x, rows, tuple(window), geometry, 0, half or half_of(x))
    assert isinstance(x, QTensor)
    kernel, stage = rows.T.reshape(*window, channels, out), OutputStage.of(None, None, "onnx")

    def run(x: QTensor) -> Any:
        return convolution.convolve(x, kernel, None, geometry, stage)

    if not varies(x, 0):
        return run(x)
    return jax.vmap(run)(stacked(x[:, None]))[:, 0]
