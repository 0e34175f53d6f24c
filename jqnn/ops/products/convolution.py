"""Convolution in any number of dimensions."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jqnn._util import lookup
from jqnn.core import checks
from jqnn.core.qparams import QParams, grid, is_uniform
from jqnn.core.qtensor import QTensor, require_qtensor
from jqnn.core.sharding import Spec, joined_spec, placed, spec_of
from jqnn.kernels.conv import suits_taps
from jqnn.kernels.conv_forms import Sliding
from jqnn.kernels.lanes import is_plain
from jqnn.kernels.pool import Pooling, plain_window_sum
from jqnn.kernels.transposed import spaced, transposed
from jqnn.kernels.windows import Pairs, extent, window_count
from jqnn.numerics.base import Grid, Numerics
from jqnn.numerics.platforms import if_accelerator
from jqnn.ops import shape
from jqnn.ops.arguments import (
    array_rank,
    codes_or_floats,
    in_channels_last,
    narrow_codes,
    output_grid,
    padding_pairs,
    per_axis,
    require_uniform,
)
from jqnn.ops.functions import OutputStage
from jqnn.ops.products import epilogue, general_conv, wide
from jqnn.ops.products.matmul import Prepared, has_kernel
from jqnn.ops.products.precision import half_of

_MOST_SUMS = 2**23  # of one chunk, which then stay in a GPU's cache
_MODES = {"zeros": "constant", "reflect": "reflect", "edge": "edge", "circular": "circular"}


class Geometry(NamedTuple):
    strides: tuple[int, ...]
    padding: Pairs
    dilation: tuple[int, ...]
    input_dilation: tuple[int, ...]  # zeros between the inputs, for a transposed convolution
    groups: int


def conv(
    x: QTensor | ArrayLike,
    w: QTensor,
    bias: QTensor | ArrayLike | None = None,
    *,
    strides: int | Sequence[int] = 1,
    padding: str | int | Sequence[int | Sequence[int]] = "VALID",
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    input_dilation: int | Sequence[int] = 1,
    channels_first: bool = False,
    out_qparams: QParams | None = None,
    activation: str | Callable[[Array], Array] | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """Apply a convolution with a quantized kernel: `activation(conv(x, w) + bias)`.

    It works with any number of spatial axes. If both operands are integer codes, their products are
    summed exactly. If `x` is floats, it computes in floats and has a gradient for `x`.

    Args:
        x: Floats or a `QTensor`, of shape `(batch, *space, in)`. Integer codes have at most 16
            bits, and are quantized per tensor.
        w: The kernel, of shape `(*window, in // groups, out)` and of any format. It is best
            quantized per tensor, per output channel, or in blocks along the input channels.
        bias: Floats or an int32 `QTensor`, of shape `(out,)`.
        strides: The step between windows: one number, or one for each spatial axis.
        padding: "VALID", "SAME", "SAME_LOWER", a number, or a number or `(before, after)` pair for
            each spatial axis.
        dilation: The step between the values in a window.
        groups: The number of independent groups into which the channels are split.
        padding_mode: What the padding holds: "zeros" (the real value 0), "reflect", "edge" or
            "circular".
        input_dilation: The step between the values of `x`. The gaps hold zeros.
        channels_first: Whether `x` and the result are `(batch, channels, *space)` and `w` is
            `(out, in // groups, *window)`, as in PyTorch.
        out_qparams: The parameters of the result, or None for a float32 result.
        activation: A name such as "relu", or any elementwise function. It is applied before the
            result is rounded.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".

    Returns:
        A `QTensor` with `out_qparams`, or float32 values without them.

    Raises:
        ValueError: If the shapes do not fit, or a sum of integers could overflow int32.

    Examples:
        >>> from jqnn import QParams, QTensor, ops
        >>> x = QTensor([[[1], [2], [3], [4]]], QParams(0.5))  # (batch, width, in)
        >>> w = QTensor([[[4]], [[4]]], QParams(0.25))  # (window, in, out)
        >>> y = ops.conv(x, w, padding="SAME", activation="relu", out_qparams=QParams(0.5))
        >>> y.shape, y.values.ravel().tolist()
        ((1, 4, 1), [3, 5, 7, 4])
    """
    inputs = codes_or_floats("x", x)
    w, rank = _kernel(inputs, w, channels_first)
    strides, dilation = per_axis("strides", strides, rank), per_axis("dilation", dilation, rank)
    gaps = per_axis("input_dilation", input_dilation, rank)
    mode = lookup("padding_mode", padding_mode, _MODES)
    if mode != "constant" and max(gaps) > 1:
        raise ValueError(f"padding_mode={padding_mode!r} needs input_dilation=1, got {gaps}")

    def run(x: Any, w: QTensor, bias: Any, out_qparams: QParams | None) -> QTensor | Array:
        space = list(map(extent, x.shape[1:-1], gaps))
        pairs = padding_pairs(padding, space, list(map(extent, w.shape, dilation)), strides)
        if mode != "constant":
            x, pairs = _padded(x, ((0, 0), *pairs, (0, 0)), mode), ((0, 0),) * rank
        geometry = Geometry(strides, pairs, dilation, gaps, groups)
        return _of_any(x, w, bias, geometry, OutputStage.of(activation, out_qparams, numerics))

    return _placed(run, (inputs, w, bias, out_qparams), channels_first)


def conv_transpose(
    x: QTensor | ArrayLike,
    w: QTensor,
    bias: QTensor | ArrayLike | None = None,
    *,
    strides: int | Sequence[int] = 1,
    padding: str | int | Sequence[int | Sequence[int]] = "VALID",
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    transpose_kernel: bool = False,
    channels_first: bool = False,
    out_qparams: QParams | None = None,
    activation: str | Callable[[Array], Array] | None = None,
    numerics: str = "onnx",
) -> QTensor | Array:
    """Apply a transposed convolution, as `jax.lax.conv_transpose` defines it.

    The arithmetic is that of `conv`.

    Args:
        x: Floats or a `QTensor`, of shape `(batch, *space, in)`. Integer codes have at most 16
            bits, and are quantized per tensor.
        w: The kernel, of shape `(*window, in // groups, out)` and of any format.
        bias: Floats or an int32 `QTensor`, of shape `(out,)`.
        strides: How far apart the input values are spread: one number, or one for each spatial
            axis.
        padding: "VALID", "SAME", or explicit padding as in `conv`, which goes around the spread
            input. "SAME" makes each axis `strides` times as long.
        dilation: The step between the values in a window.
        groups: The number of independent groups into which the channels are split.
        transpose_kernel: Whether `w` is the kernel of the convolution whose gradient this is, as in
            PyTorch. Its shape is then `(*window, out // groups, in)`.
        channels_first: Whether `x` and the result are `(batch, channels, *space)`. `w` is then
            `(out, in // groups, *window)`, or `(in, out // groups, *window)` with
            `transpose_kernel`.
        out_qparams: The parameters of the result, or None for a float32 result.
        activation: A name such as "relu", or any elementwise function. It is applied before the
            result is rounded.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".

    Returns:
        A `QTensor` with `out_qparams`, or float32 values without them.
    """
    inputs = codes_or_floats("x", x)
    w, rank = _kernel(inputs, w, channels_first)
    strides, dilation = per_axis("strides", strides, rank), per_axis("dilation", dilation, rank)
    if isinstance(padding, str):
        is_same = lookup("padding", padding.upper(), {"SAME": True, "VALID": False})
        spans = zip(map(extent, w.shape, dilation), strides, strict=True)
        padding = [transposed_padding(span, stride, is_same) for span, stride in spans]
    if transpose_kernel:
        w = _transposed_kernel(w, checks.integer("groups", groups, minimum=1))

    def run(x: Any, w: QTensor, bias: Any, out_qparams: QParams | None) -> QTensor | Array:
        ones = (1,) * rank
        geometry = Geometry(
            ones, padding_pairs(padding, ones, ones, ones), dilation, strides, groups
        )
        return _of_any(x, w, bias, geometry, OutputStage.of(activation, out_qparams, numerics))

    return _placed(run, (inputs, w, bias, out_qparams), channels_first)


def _placed(run: Callable[..., Any], operands: tuple[Any, ...], channels_first: bool) -> Any:
    """`run` with channels last. On a mesh, the result is split by example and output channel."""
    x, w, bias, out_qparams = operands

    def natural() -> Spec:
        claims = [(None, spec_of(x)[0]), *[(None, None)] * (x.ndim - 2)]
        claims.insert(1 if channels_first else len(claims), (spec_of(w)[-1], None))
        return joined_spec(claims)

    def turned(x: Any, w: QTensor, bias: Any, out: QParams | None) -> Any:
        return in_channels_last(lambda x, out: run(x, w, bias, out), x, out, channels_first)

    return placed(turned, (x, w, epilogue.checked_bias(bias, w.shape[-1]), out_qparams), natural)


def _of_any(
    x: Any, w: QTensor, bias: Any, geometry: Geometry, stage: OutputStage
) -> QTensor | Array:
    # The general form also takes 16-bit codes whose parameters differ between examples.
    if has_kernel(x, w, range(w.ndim - 1), stage) and (
        is_uniform(x.qparams) or not wide.is_wide(x, w)
    ):
        return convolve(x, w, bias, geometry, stage)
    _check_channels(x, w, geometry.groups)
    y = general_conv.convolve(x, w, w.shape[:-2], geometry, -1, half_of(x))
    return epilogue.of_reals(y, bias, stage)


def _padded(x: Any, pairs: Pairs, mode: str) -> Any:
    if isinstance(x, QTensor):
        return shape.pad(x, pairs, mode=mode)
    return jnp.pad(x, pairs, shape.PAD_MODES[mode])


def convolve(
    x: QTensor,
    w: QTensor,
    bias: Any,
    geometry: Geometry,
    stage: OutputStage,
    prepared: Prepared | None = None,
) -> QTensor | Array:
    """`conv` with its arguments normalized."""
    check_codes(x, w, groups := geometry.groups, stage.numerics)
    if prepared is None:
        out = output_grid(stage.out_qparams, output_shape(x, w, geometry))
        prepared = prepare(grid(x.qparams, x.shape), w, bias, out, stage, geometry)
    if isinstance(prepared, wide.WideEpilogue):
        return wide.contract(
            lambda x, w, part, raw: convolve(x, w, None, geometry, raw, part), x, w, prepared, stage
        )

    weights = epilogue.signed(w.values)
    if prepared.weight_zero is not None and suits_taps(w.shape, groups):
        zero = lax.broadcast_to_rank(prepared.weight_zero.ravel(), w.ndim)
        weights, prepared = weights.astype(jnp.int32) - zero, prepared._replace(weight_zero=None)

    def run(x: QTensor) -> Any:
        def input_sums() -> Array:
            sums = _window_sums(x, w.shape[:-1], geometry)
            return sums if groups == 1 else jnp.repeat(sums, w.shape[-1] // groups, axis=-1)

        return epilogue.finish(_accumulate(x, weights, geometry), input_sums, prepared, stage)

    def in_chunks(x: QTensor) -> QTensor:
        def one(codes: Array) -> Array:
            return run(QTensor(codes[None], x.qparams)).values[0]

        assert stage.out_qparams is not None
        return QTensor(lax.map(one, x.values, batch_size=size), stage.out_qparams)

    size = _chunk_size(x, output_shape(x, w, geometry), prepared, stage)
    return run(x) if size is None else if_accelerator(in_chunks, run, x)


def _chunk_size(
    x: QTensor, shape: tuple[int, ...], prepared: epilogue.Epilogue, stage: OutputStage
) -> int | None:
    """How many examples an accelerator takes at a time, if their sums are large.

    Its libraries write the sums to memory, where they take four times the room of the codes.
    """
    if not is_plain(x) or stage.keeps_sums or None in (stage.out_qparams, prepared.target):
        return None
    leaves = jax.tree.leaves((prepared, stage.out_qparams))
    if any(jnp.size(leaf) > shape[-1] or math.prod(jnp.shape(leaf)[:-1]) > 1 for leaf in leaves):
        return None  # a parameter may vary by example
    chunks = min(-(-math.prod(shape) // _MOST_SUMS), shape[0])
    return -(-shape[0] // chunks) if chunks > 1 else None


@jax.jit(static_argnums=(1, 2))
def _window_sums(x: QTensor, shape: tuple[int, ...], geometry: Geometry) -> Array:
    """Σ x over each window of `shape` and each group. Only a CPU's convolution is quick at that."""
    strides, padding, dilation, gaps, groups = geometry

    def plain() -> Array:
        codes = epilogue.signed(x.values).reshape(*x.shape[:-1], groups, shape[-1])
        zero = epilogue.signed_zero(grid(x.qparams, x.shape)).reshape(())
        pixels = spaced(codes.sum(-1, dtype=jnp.int32), zero * shape[-1], padding, gaps)
        window, steps, spacing = ((1, *each, 1) for each in (shape[:-1], strides, dilation))
        return plain_window_sum(pixels, Pooling(window, steps, ((0, 0),) * x.ndim, spacing))

    return if_accelerator(
        plain, lambda: _accumulate(x, jnp.ones((*shape, groups), jnp.int8), geometry)
    )


def check_codes(x: QTensor, w: QTensor, groups: int, numerics: Numerics) -> None:
    bits = numerics.product_bits
    _check_channels(narrow_codes("x", x, bits), narrow_codes("w", w, bits), groups)
    require_uniform("x", x, range(x.ndim))


def prepare(
    source: Grid, w: QTensor, bias: Any, out: Grid | None, stage: OutputStage, geometry: Geometry
) -> Prepared:
    if wide.is_wide(source, narrow_codes("w", w, stage.numerics.product_bits)):
        return wide.prepare(source, w, bias, out, stage)
    is_transposed = max(geometry.input_dilation) > 1
    return epilogue.prepare(
        source, w, bias, out, stage, groups=geometry.groups, is_transposed=is_transposed
    )


@jax.jit(static_argnums=2)
def _accumulate(x: QTensor, w: Array, geometry: Geometry) -> Array:
    # Padding stands for the real value 0, so it holds the zero point.
    zero = epilogue.signed_zero(grid(x.qparams, x.shape)).astype(jnp.int8).reshape(())
    codes = epilogue.signed(x.values)
    if x.shape[-1] < 16:
        # Fused with the padding, the op before would loop over these few channels, unvectorized.
        codes = lax.optimization_barrier(codes)
    strides, padding, dilation, gaps, groups = geometry
    return transposed(codes, zero, w, padding, gaps, Sliding(strides, dilation, groups))


def _kernel(x: Any, w: QTensor, channels_first: bool) -> tuple[QTensor, int]:
    """`w` in Flax's layout, and the number of spatial axes."""
    rank = array_rank("x", x)
    layout = "(out, in // groups, *window)" if channels_first else "(*window, in // groups, out)"
    checks.rank("w", require_qtensor("w", w), x.ndim, f"{layout} for x of shape {x.shape}")
    return w.transpose(*range(2, w.ndim), 1, 0) if channels_first else w, rank


def transposed_padding(span: int, stride: int, is_same: bool) -> tuple[int, int]:
    """What "SAME" or "VALID" puts around the spread input."""
    total = span + stride - 2 + (0 if is_same else max(span - stride, 0))
    before = -(-total // 2) if is_same and stride < span else span - 1
    return before, total - before


def _transposed_kernel(w: QTensor, groups: int) -> QTensor:
    *window, width, inputs = w.shape
    if inputs % groups:
        raise ValueError(f"groups={groups} must divide the {inputs} input channels of w")
    rank = len(window)
    split = shape.flip(w, range(rank)).reshape(*window, width, groups, inputs // groups)
    swapped = split.transpose(*range(rank), rank + 2, rank + 1, rank)
    return swapped.reshape(*window, inputs // groups, groups * width)


def _check_channels(x: QTensor, w: QTensor, groups: int) -> None:
    inputs, outputs = x.shape[-1], w.shape[-1]
    if inputs % checks.integer("groups", groups, minimum=1) or outputs % groups:
        raise ValueError(
            f"groups={groups} must divide {inputs} input and {outputs} output channels"
        )
    if w.shape[-2] * groups != inputs:
        raise ValueError(
            f"with groups={groups}, w reads {w.shape[-2] * groups} channels, but x has {inputs}"
        )


def output_shape(x: QTensor | Array, w: QTensor | Array, geometry: Geometry) -> tuple[int, ...]:
    dilated = map(extent, x.shape[1:-1], geometry.input_dilation)
    padded = [size + sum(pair) for size, pair in zip(dilated, geometry.padding, strict=True)]
    space = map(window_count, padded, w.shape, geometry.strides, geometry.dilation)
    return (x.shape[0], *space, w.shape[-1])
