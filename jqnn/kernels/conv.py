"""int8 × int8 → int32 convolution of any rank, channels last: which form suits which case.

`x` is `(batch, *space, in)` and already padded; `w` is `(*window, in // groups, out)`.
"""

import functools
import math

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jqnn.kernels import conv_forms as forms
from jqnn.kernels.conv_forms import Sliding, as_matmul, output_shape
from jqnn.kernels.cpu import winograd
from jqnn.kernels.devices import if_prepacked, lacks_int8_dots
from jqnn.kernels.lanes import fills_lanes, is_plain, materialized
from jqnn.kernels.matmul import WORD
from jqnn.kernels.reductions import added
from jqnn.kernels.windows import is_at_most

_CACHE_BYTES = 1_000_000
_EXACT_DEPTH = 2**24 // 128**2  # float32 holds any sum of so many products of codes
_VECTOR = 32  # of channels, which cuDNN's quick kernels take together
_FEW_PRODUCTS = 9  # for each result
_FEW_CHANNELS = 16  # XLA declines its fast kernel unless the input or the result has more


def conv(x: Array, w: Array, sliding: Sliding) -> Array:
    """The convolution, in the form that suits the shapes and the platform."""
    shape = output_shape(x, w, sliding)
    if 0 in shape or 0 in w.shape:
        return jnp.zeros(shape, jnp.int32)
    if suits_taps(w.shape, sliding.groups):
        return forms.by_taps(x, w, sliding)
    # Other back ends may lack an int8 convolution with int32 sums, but all have the matmul.
    chosen = {"cpu": on_cpu, "cuda": _on_cuda, "tpu": forms.plain_conv, "default": as_matmul}
    return lax.platform_dependent(
        x, w, **{name: functools.partial(form, sliding=sliding) for name, form in chosen.items()}
    )


def _on_cuda(x: Array, w: Array, sliding: Sliding) -> Array:
    """cuDNN gives its int32 sums as float32, so channels go in parts whose sums are exact."""
    *window, channels, _ = w.shape
    most = _EXACT_DEPTH // math.prod(window)
    size = channels if channels <= most else most // _VECTOR * _VECTOR
    has_kernel = len(window) <= 2 and max(sliding.groups, *sliding.dilation) == 1
    if not size or not has_kernel or math.prod(window) == 1:
        return as_matmul(x, w, sliding)
    # XLA finds the int8 kernel only if nothing stands between the codes and the convolution.
    parts = (slice(start, start + size) for start in range(0, channels, size))
    pairs = (materialized((x[..., own], w[..., own, :])) for own in parts)
    return added(forms.plain_conv(a, b, sliding, jnp.float32).astype(jnp.int32) for a, b in pairs)


def suits_taps(shape: tuple[int, ...], groups: int) -> bool:
    """Whether weights of this shape run `by_taps`, where they may have any integer type."""
    if groups > 1:
        return shape[-2] == 1
    return math.prod(shape[:-1]) <= _FEW_PRODUCTS and fills_lanes(shape[-1])


def on_cpu(x: Array, w: Array, sliding: Sliding) -> Array:
    """Under `vmap`, JAX would turn several weights into groups, which have no fast kernel."""

    @custom_vmap
    def run(x: Array, w: Array) -> Array:
        return _unmapped(x, w, sliding)

    @run.def_vmap
    def _(size: int, is_mapped: list[bool], x: Array, w: Array) -> tuple[Array, bool]:
        if not is_mapped[1]:
            sums = on_cpu(x.reshape(size * x.shape[1], *x.shape[2:]), w, sliding)
            return sums.reshape(*x.shape[:2], *sums.shape[1:]), True
        if not is_mapped[0]:
            return lax.map(lambda w: on_cpu(x, w, sliding), w), True
        return lax.map(lambda pair: on_cpu(pair[0], pair[1], sliding), (x, w)), True

    return run(x, w)


def _unmapped(x: Array, w: Array, sliding: Sliding) -> Array:
    """XLA's fast CPU kernel takes only 2-D, ungrouped convolutions of 4n input channels."""
    *window, channels, features = w.shape
    width = output_shape(x, w, sliding)[-2]
    is_known = isinstance(width, int)
    if sliding.groups > 1:
        rewrite = forms.with_groups_joined
    elif math.prod(window) == 1:
        return as_matmul(x, w, sliding)
    elif len(window) == 1:
        rewrite = forms.as_one_row
    elif len(window) > 2:
        can_join = sliding.strides[-2] == 1 and is_known
        rewrite = forms.with_rows_joined if can_join else forms.with_depth_in_channels
    elif max(channels, features) <= _FEW_CHANNELS:
        if not is_known:
            return as_matmul(x, w, sliding)
        rewrite = forms.with_pixels_joined
    elif w.size > _CACHE_BYTES and is_at_most(width, 8):
        return as_matmul(x, w, sliding)  # that kernel reads all weights again for each short row
    elif is_plain(x) and _suits_blocks(w, sliding):
        rewrite = forms.with_strides_in_channels
    elif channels % WORD:
        rewrite = forms.with_whole_words
    else:
        return _on_kernel(x, w, sliding)
    return rewrite(_unmapped, x, w, sliding)


def _on_kernel(x: Array, w: Array, sliding: Sliding) -> Array:
    plain = functools.partial(forms.plain_conv, x, w, sliding)
    if lacks_int8_dots() and winograd.suits(x, w, sliding):
        return if_prepacked(lambda: winograd.conv(x, w, plain), plain)
    return plain()


def of_floats(x: Array, w: Array, sliding: Sliding) -> Array:
    """The same in float32 on a CPU. No form here adds zero weights, which would spread a NaN."""
    *window, channels, _ = w.shape
    if sliding.groups > 1:
        return (forms.by_taps if channels == 1 else forms.plain_conv)(x, w, sliding)
    if len(window) == 1:
        return forms.as_one_row(of_floats, x, w, sliding)
    if len(window) > 2:
        return forms.with_depth_in_channels(of_floats, x, w, sliding)
    return forms.plain_conv(materialized(x), materialized(w), sliding)


def _suits_blocks(w: Array, sliding: Sliding) -> bool:
    """Whether blocks of strides fill the words with no more zeros than added channels would."""
    *window, channels, _ = w.shape
    if channels >= WORD or sliding.dilation != (1, 1) or sliding.strides == (1, 1):
        return False
    grown = (taps + -taps % stride for taps, stride in zip(window, sliding.strides, strict=True))
    is_whole = math.prod(sliding.strides) * channels % WORD == 0
    return is_whole and math.prod(grown) * channels <= math.prod(window) * WORD
