"""Gradients of products, computed by products of 8-bit codes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqnn._util import lookup
from jqnn.core import checks
from jqnn.core.sharding import placed, spec_of
from jqnn.kernels.lanes import is_plain
from jqnn.kernels.transposed import spaced
from jqnn.kernels.windows import all_taps
from jqnn.numerics.exact import as_float
from jqnn.numerics.platforms import if_cpu
from jqnn.ops.products.backward.codes import CODE_TYPES, nearest, stochastic
from jqnn.ops.products.backward.product import Labels, rounded_product
from jqnn.ops.products.convolution import Geometry, output_shape
from jqnn.ops.products.matmul import split_axes

# Of the cotangent, both operands, a static option and the format.
Gradient = Callable[[Array, Array, Array, Any, str], Array]


def checked_backward(format: Any, name: str = "backward") -> str | None:
    """The argument `backward=`: "int8", "fp8", or None for float."""
    if format is not None:
        lookup(name, format, CODE_TYPES)
    return format


def with_backward(y: Array, lhs: Array, rhs: Array, dimension_numbers: Any, format: str) -> Array:
    """`y`, with the gradient of `lax.dot_general(lhs, rhs, dimension_numbers)` in 8 bits.

    No gradient goes into `y`, which the caller computes in any way.
    """
    lhs, rhs = checks.real_array("lhs", lhs), checks.real_array("rhs", rhs)
    labels = labels_of(lhs, rhs, dimension_numbers)
    checks.shape("y", y, [(*lhs.shape, *rhs.shape)[label] for label in labels[2]])
    return _attach(y, lhs, rhs, (_by_lhs, _by_rhs), labels, format)


def labels_of(lhs: Array, rhs: Array, dimension_numbers: Any) -> tuple[Any, Any, Any]:
    """Each axis is named by its first place among the axes of `lhs` and then `rhs`."""
    (batch, rows, inner), (paired, columns, summed) = split_axes(lhs, rhs, dimension_numbers)
    shared = dict(zip((*paired, *summed), (*batch, *inner), strict=True))
    right = tuple(shared.get(axis, lhs.ndim + axis) for axis in range(rhs.ndim))
    return tuple(range(lhs.ndim)), right, (*batch, *rows, *(right[axis] for axis in columns))


def with_conv_backward(y: Array, x: Array, kernel: Array, geometry: Geometry, format: str) -> Array:
    """`with_backward` for `x` with channels last, and a kernel `(*window, in // groups, out)`."""
    x, kernel = checks.real_array("x", x), checks.real_array("kernel", kernel)
    checks.shape("y", y, output_shape(x, kernel, geometry))
    return _attach(y, x, kernel, (_by_input, _by_kernel), geometry, format)


def _attach(
    y: Array, a: Array, b: Array, gradients: tuple[Gradient, Gradient], option: Any, format: str
) -> Array:
    lookup("backward", format, CODE_TYPES)
    y = lax.stop_gradient(y)
    # In a `shard_map`, this makes an operand vary as `y` does, so that JAX adds up its gradient.
    a, b = (jnp.where(True, x, lax.full_like(y, 0, x.dtype, ())) for x in (a, b))
    return _attached(y, a, b, gradients, option, format)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4, 5))
def _attached(y: Array, a: Array, b: Array, gradients: Any, option: Any, format: str) -> Array:
    return y


def _forward(y: Array, a: Array, b: Array, *static: Any) -> tuple[Array, tuple[Array, Array]]:
    return _attached(y, a, b, *static), (a, b)


def _backward(gradients: Any, option: Any, format: str, operands: Any, g: Array) -> tuple[Any, ...]:
    def of(x: Array, gradient: Gradient) -> Array:
        if 0 in g.shape or 0 in x.shape:
            return jnp.zeros_like(x)

        def run(g: Array, a: Array, b: Array) -> Array:
            return gradient(g, a, b, option, format).astype(x.dtype)

        return placed(run, (g, *operands), lambda: spec_of(x))

    return None, *map(of, operands, gradients)


_attached.defvjp(_forward, _backward)


def _product(g: Array, other: Array, labels: Labels, format: str) -> Array:
    """Rounding has no derivative, so a second derivative is that of the product, in 8 bits too."""
    y = rounded_product(*lax.stop_gradient((g, other)), labels, (stochastic, nearest), format)
    return _attach(y, g, other, (_by_lhs, _by_rhs), labels, format)


def _by_lhs(g: Array, lhs: Array, rhs: Array, labels: Labels, format: str) -> Array:
    left, right, out = labels
    return _product(g, rhs, (out, right, left), format)


def _by_rhs(g: Array, lhs: Array, rhs: Array, labels: Labels, format: str) -> Array:
    left, right, out = labels
    return _product(g, lhs, (out, left, right), format)


# A convolution is a product of its windows: position, group, tap, input and output channel.
_WINDOWS, _KERNEL, _RESULT = "pgti", "tigo", "pgo"
_CPU_CHUNK, _OTHER_CHUNK = 2**21, 2**25  # values of windows


@jax.jit(static_argnums=(3, 4))
def _by_input(g: Array, x: Array, kernel: Array, geometry: Geometry, format: str) -> Array:
    *window, channels, out = kernel.shape
    widths = geometry.groups, out // geometry.groups
    weights = kernel.reshape(-1, channels, *widths)

    def run(g: Array, x: Array) -> Array:
        by_windows = _product(g.reshape(-1, *widths), weights, (_RESULT, _KERNEL, _WINDOWS), format)
        return jax.vjp(lambda x: _windows(x, window, geometry), as_float(x))[1](by_windows)[0]

    return _in_chunks(run, g, x, window, lambda dx: dx.reshape(x.shape))


@jax.jit(static_argnums=(3, 4))
def _by_kernel(g: Array, x: Array, kernel: Array, geometry: Geometry, format: str) -> Array:
    *window, _, out = kernel.shape
    widths = geometry.groups, out // geometry.groups

    def run(g: Array, x: Array) -> Array:
        windows = _windows(x, window, geometry)
        return _product(g.reshape(-1, *widths), windows, (_RESULT, _WINDOWS, _KERNEL), format)

    return _in_chunks(run, g, x, window, lambda dw: dw.sum(0)).reshape(kernel.shape)


def _in_chunks(
    run: Callable[[Array, Array], Array],
    g: Array,
    x: Array,
    window: Sequence[int],
    join: Callable[[Array], Array],
) -> Array:
    """`run` on a few examples at a time, whose windows stay in cache, and `join` of its stack."""
    values = math.prod((*g.shape[1:-1], *window, x.shape[-1]))
    if not is_plain(g, x) or len(x) * values <= _CPU_CHUNK:
        return join(run(g, x)[None])

    def chunked(most: int) -> Array:
        size = max(n for n in range(1, max(most // values, 1) + 1) if len(x) % n == 0)
        chunks = [each.reshape(-1, size, *each.shape[1:]) for each in (g, x)]
        return join(lax.map(lambda pair: run(*pair), chunks))

    return if_cpu(lambda: chunked(_CPU_CHUNK), lambda: chunked(_OTHER_CHUNK))


def _windows(x: Array, window: Sequence[int], geometry: Geometry) -> Array:
    strides, padding, dilation, gaps, groups = geometry
    padded = spaced(x, jnp.zeros((), x.dtype), padding, gaps)
    taps = all_taps(padded, window, strides, dilation, first=1)
    return jnp.stack([tap.reshape(-1, groups, x.shape[-1] // groups) for tap in taps], 2)
