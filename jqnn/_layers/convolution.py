"""Flax's convolutions, with their arguments brought to those of `ops.conv`."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax

from jqnn import ops
from jqnn._layers.activations import LayerOutput
from jqnn._layers.operations import Floats, Shape, Weighted, batched, plus
from jqnn._util import lookup
from jqnn.core import checks
from jqnn.core.qtensor import QTensor
from jqnn.graph.calls import call_of_layer
from jqnn.kernels.conv_forms import channels_last
from jqnn.kernels.windows import Pairs, extent
from jqnn.ops.arguments import padding_pairs, per_axis
from jqnn.ops.products.convolution import Geometry, transposed_padding
from jqnn.ops.shape import PAD_MODES

Sizes = int | Sequence[int] | None

# The arguments of `Convolution.forward` and `.transposed`, which are fields of Flax's layers.
FORWARD_FIELDS = (
    *("kernel_size", "strides", "padding"),
    *("input_dilation", "kernel_dilation", "feature_group_count"),
)
TRANSPOSED_FIELDS = ("kernel_size", "strides", "padding", "kernel_dilation", "transpose_kernel")

_COPIES = {"CIRCULAR": "circular", "REFLECT": "reflect"}


@dataclasses.dataclass(frozen=True)
class Convolution(Weighted):
    """Extend the input with copies of itself, spread it, pad it with zeros, and convolve."""

    window: tuple[int, ...]
    strides: tuple[int, ...]
    padding: str | Pairs
    input_dilation: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int = 1
    copies: tuple[str, Pairs] | None = None  # a mode of `ops.pad`, and its widths
    transpose_kernel: bool = False

    @classmethod
    def forward(
        cls,
        kernel_size: Any,
        strides: Sizes,
        padding: Any,
        input_dilation: Sizes,
        kernel_dilation: Sizes,
        feature_group_count: int,
    ) -> Self:
        window = window_of("kernel_size", kernel_size)
        gaps = sizes("input_dilation", input_dilation, window)
        dilation = sizes("kernel_dilation", kernel_dilation, window)
        spans, copies = list(map(extent, window, dilation)), None
        padding = padding_of(padding, window, ("SAME_LOWER", "CAUSAL", *_COPIES))
        if isinstance(padding, str) and max(gaps) > 1:
            raise ValueError(f"input_dilation={gaps} needs padding in numbers, got {padding!r}")
        if padding == "CAUSAL":
            if len(window) != 1:
                raise ValueError(f"padding='CAUSAL' needs a 1-D kernel_size, got {window}")
            padding = ((spans[0] - 1, 0),)
        elif isinstance(padding, str) and padding in _COPIES:
            copies = _COPIES[padding], tuple(((span - 1) // 2, span // 2) for span in spans)
            padding = "VALID"
        groups = checks.integer("feature_group_count", feature_group_count, minimum=1)
        return cls(
            window, sizes("strides", strides, window), padding, gaps, dilation, groups, copies
        )

    @classmethod
    def transposed(
        cls,
        kernel_size: Any,
        strides: Sizes,
        padding: Any,
        kernel_dilation: Sizes,
        transpose_kernel: bool,
    ) -> Self:
        window = window_of("kernel_size", kernel_size)
        gaps = sizes("strides", strides, window)
        dilation = sizes("kernel_dilation", kernel_dilation, window)
        axes, copies = list(zip(map(extent, window, dilation), gaps, strict=True)), None
        padding = padding_of(padding, window, ("CIRCULAR",))
        if padding == "CIRCULAR":
            widths, padding = zip(*(_periodic(*a, transpose_kernel) for a in axes), strict=True)
            copies = "circular", widths
        elif isinstance(padding, str):
            padding = tuple(transposed_padding(*axis, padding == "SAME") for axis in axes)
        ones = (1,) * len(window)
        return cls(window, ones, padding, gaps, dilation, 1, copies, bool(transpose_kernel))

    def weight_shape(self, in_features: int, out_features: int) -> Shape:
        if in_features % self.groups or out_features % self.groups:
            raise ValueError(
                f"feature_group_count={self.groups} must divide {in_features} input "
                f"and {out_features} output features"
            )
        channels = (in_features // self.groups, out_features)
        return *self.window, *(channels[::-1] if self.transpose_kernel else channels)

    def matrix_shape(self, shape: Shape) -> tuple[int, int]:
        out = shape[-1 - self.transpose_kernel]
        return out, math.prod(shape) // out

    def summed_axes(self, *inputs: Any) -> Sequence[Sequence[int]]:
        return [range(-min(len(self.window) + 1, inputs[0].ndim), 0)]

    def arranged(self, weight: Array) -> Array:
        if not self.transpose_kernel:
            return weight
        return jnp.flip(weight, range(len(self.window))).swapaxes(-1, -2)

    def on_codes(self, output: LayerOutput, *operands: Any) -> QTensor | Array:
        def run(x: QTensor, geometry: Geometry) -> QTensor | Array:
            return output.fused("q.conv", x, *operands[1:], geometry=geometry)

        return self._convolved(run, operands[0])

    def on_floats(self, given: Floats, *parameters: Any) -> Array:
        def run(x: Array, geometry: Geometry) -> Array:
            options = {"window": self.window, "geometry": geometry, **given.options}
            return call_of_layer("mixed.conv", x, *parameters, None, None, *given.spans, **options)

        return self._convolved(run, *given.inputs)

    def on_reals(self, *operands: Any) -> Array:
        x, w, bias = operands
        features = w.shape[-2] * self.groups
        checks.shape("inputs", x, (..., features), f"(..., *space, {features})")

        def run(x: Array, geometry: Geometry) -> Array:
            y = lax.conv_general_dilated(
                *(x, w, self.strides, geometry.padding, self.input_dilation, self.dilation),
                dimension_numbers=channels_last(x.ndim),
                feature_group_count=self.groups,
            )
            return plus(y, bias)

        return self._convolved(run, x)

    def _convolved(self, run: Callable[[Any, Geometry], Any], x: Any) -> Any:
        """`run` on one batch of codes or floats, which has its copies already."""

        def on_batch(x: Any) -> Any:
            if self.copies is not None:
                mode, widths = self.copies[0], ((0, 0), *self.copies[1], (0, 0))
                is_codes = isinstance(x, QTensor)
                x = ops.pad(x, widths, mode) if is_codes else jnp.pad(x, widths, PAD_MODES[mode])
            space = list(map(extent, x.shape[1:-1], self.input_dilation))
            spans = list(map(extent, self.window, self.dilation))
            pairs = padding_pairs(self.padding, space, spans, self.strides)
            gaps = self.input_dilation
            return run(x, Geometry(self.strides, pairs, self.dilation, gaps, self.groups))

        return batched(on_batch, x, len(self.window))


def window_of(name: str, value: Any) -> tuple[int, ...]:
    """As in Flax, one number means one spatial axis."""
    window = tuple(value) if isinstance(value, Sequence) else (value,)
    if not window:
        raise ValueError(f"{name} needs at least one spatial axis, got {value!r}")
    return per_axis(name, window, len(window))


def sizes(name: str, value: Sizes, window: tuple[int, ...]) -> tuple[int, ...]:
    return per_axis(name, 1 if value is None else value, len(window))


def padding_of(padding: Any, window: tuple[int, ...], extra: tuple[str, ...]) -> Any:
    """A pair for each axis, or a name: "SAME", "VALID" or one of `extra`."""
    if isinstance(padding, str):
        return lookup("padding", padding.upper(), {n: n for n in ("SAME", "VALID", *extra)})
    return padding_pairs(padding, window, window, window)


def _periodic(span: int, stride: int, is_flipped: bool) -> tuple[tuple[int, int], tuple[int, int]]:
    """The copies and the zeros around one axis of a circular transposed convolution.

    Flax wraps the ends of the full result around and adds them. Extending the input gives the
    same sums before they are rounded. The result starts `shift` into the full one.
    """
    shift = (max(span - stride, 0) + bool(is_flipped)) // 2
    before, zeros_before = divmod(span - 1 - shift, stride)
    after, zeros_after = divmod(shift + stride - 1, stride)
    return (before, after), (zeros_before, zeros_after)
