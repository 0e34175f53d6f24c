"""Conversions between real values and codes."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike, DTypeLike

from jqnn._util import warn
from jqnn.core import checks
from jqnn.core.levels import levels_of, nearest_codes, nearest_levels, neighbours
from jqnn.core.packed import PackedQTensor
from jqnn.core.primitives import as_primitive
from jqnn.core.qparams import QParams, fitted, grid, offset, spread
from jqnn.core.qtensor import QTensor, loose, require_qtensor
from jqnn.core.sharding import beside_codes, placed, spec_of
from jqnn.numerics import runtime
from jqnn.numerics.base import Grid, Numerics
from jqnn.numerics.exact import as_float, divide, hold, narrow, pin, reinterpreted


def quantize(
    x: ArrayLike, qparams: QParams, *, numerics: str = "onnx", key: Array | None = None
) -> QTensor:
    """Round real values to the codes of a low-precision format.

    Values outside the range saturate. With integer codes, NaN becomes the code that the runtime
    chooses, which is the lowest under "onnx". No gradient passes through codes, and asking for one
    warns. To train, use `fake_quantize`.

    Args:
        x: The real values.
        qparams: The scales, zero points and format. `choose_qparams` finds them from data.
        numerics: The runtime whose rounding to reproduce: "onnx", "onnx-qdq", "torch-x86",
            "torch-fbgemm", "torch-qnnpack", "torch-pt2e" or "litert". Under "onnx", the division is
            in the type of the scale, even if that is float16.
        key: A PRNG key, which makes the rounding stochastic. Each value then goes to one of its two
            neighbouring codes, with the probabilities that make it right on average.

    Returns:
        A `QTensor` with the shape of `x`.

    Raises:
        ValueError: If `qparams` does not fit the shape of `x`.

    Examples:
        >>> import jqnn
        >>> q = jqnn.quantize([0.2, 1.4, 1e9], jqnn.QParams(scale=0.5, zero_point=1))
        >>> q.values.tolist()
        [1, 4, 127]
        >>> jqnn.dequantize(q).tolist()
        [0.0, 1.5, 63.0]
    """
    x = checks.real_array("x", x)
    qparams, name = fitted(qparams, x.shape), runtime(numerics).name

    def run(x: Array, qparams: QParams, key: Array | None) -> QTensor:
        if key is not None:
            # This skips the primitive, which `integerize` would replace by rounding to nearest.
            return to_codes(x, qparams, runtime(numerics), _noise(key, x.shape))
        (codes,) = as_primitive(
            *("quantize", _codes, x, qparams),
            broadcasts=_broadcasts(qparams),
            converts_to=qparams.format.codes,
            numerics=name,
        )
        return QTensor(codes, qparams)

    return beside_codes(placed(run, (x, qparams, key), lambda: spec_of(x)))


def dequantize(q: QTensor, dtype: DTypeLike = jnp.float32) -> Array:
    """Convert a quantized tensor back to real values.

    Args:
        q: The tensor.
        dtype: The float type of the result. The values are computed in float32, and then clamped to
            what this type can hold.

    Returns:
        An array with the shape of `q`. For integer codes it is `(code - zero_point) * scale`.

    Examples:
        >>> import jqnn
        >>> q = jqnn.QTensor([1, 3], jqnn.QParams(scale=0.5, zero_point=1))
        >>> jqnn.dequantize(q).tolist()
        [0.0, 1.0]
    """
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"dtype must be a float type, got {jnp.dtype(dtype)}")
    if isinstance(q, PackedQTensor):
        return to_reals(q, jnp.dtype(dtype))
    broadcasts = _broadcasts(require_qtensor("q", q).qparams)
    name = jnp.dtype(dtype).name

    def run(q: QTensor) -> Array:
        return as_primitive(
            "dequantize",
            _reals,
            loose(q),
            broadcasts=broadcasts,
            converts_to=jnp.dtype(dtype),
            dtype=name,
        )[0]

    return placed(run, (q,), lambda: spec_of(q))


def requantize(q: QTensor, qparams: QParams, *, numerics: str = "onnx") -> QTensor:
    """Round a quantized tensor to other parameters, which may be of another format.

    Args:
        q: The tensor.
        qparams: The parameters of the result.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".

    Returns:
        A `QTensor` whose real values are near those of `q`. Values outside its range saturate.

    Examples:
        >>> import jqnn
        >>> q = jqnn.QTensor([10, 15], jqnn.QParams(0.5))
        >>> jqnn.requantize(q, jqnn.QParams(1.0, 100, "uint8")).values.tolist()
        [105, 108]
    """
    operands = q, fitted(qparams, require_qtensor("q", q).shape)
    return placed(
        lambda *given: _requantize(*given, runtime(numerics)), operands, lambda: spec_of(q)
    )


def fake_quantize(
    x: ArrayLike, qparams: QParams, *, numerics: str = "onnx", key: Array | None = None
) -> Array:
    """Simulate quantization in floats, with gradients for training.

    The result equals `dequantize(quantize(x, qparams))`. The gradient for `x` passes straight
    through wherever `x` is not clamped. The scale and a float zero point get the gradients of
    learned step size quantization (LSQ). Forward and reverse mode both work.

    Args:
        x: The real values.
        qparams: The scales, zero points and format, of any granularity.
        numerics: The runtime whose rounding to reproduce, such as "onnx", "torch-x86" or "litert".
        key: A PRNG key, which makes the rounding stochastic. The codes are those that `quantize`
            chooses with the same key.

    Returns:
        The rounded values, in the shape and float type of `x`.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jqnn
        >>> x, qparams = jnp.array([0.3, 0.8, 100.0]), jqnn.QParams(0.5)
        >>> jqnn.fake_quantize(x, qparams).tolist()
        [0.5, 1.0, 63.5]
        >>> jax.grad(lambda x: jqnn.fake_quantize(x, qparams).sum())(x).tolist()
        [1.0, 1.0, 0.0]
    """
    x = checks.real_array("x", x)
    noise = None if key is None else _noise(key, x.shape)
    run = functools.partial(_fake_quantize, runtime(numerics))
    return placed(run, (x, fitted(qparams, x.shape), noise), lambda: spec_of(x))


def as_real(reals: Array, dtype: DTypeLike) -> Array:
    """Float32 results in the caller's float type, saturating where that type is narrower."""
    if jnp.dtype(dtype).itemsize >= 4:
        return reals.astype(dtype)
    largest = float(jnp.finfo(dtype).max)
    return narrow(jnp.clip(reals, -largest, largest), dtype)


def exceeds_16_bits(qparams: QParams) -> bool:
    """Whether float32 cannot hold every code, so that no runtime's kernels apply."""
    return qparams.format.bits > 16


def has_kernels(*qparams: QParams) -> bool:
    """Whether the runtimes' integer arithmetic applies. If not, an op works on real values."""
    return all(each.format.is_integer and not exceeds_16_bits(each) for each in qparams)


@jax.jit(static_argnums=2)
def to_codes(x: Array, qparams: QParams, numerics: Numerics, noise: Array | None = None) -> QTensor:
    """`quantize` inside an op: as plain steps, and for parameters that are already `fitted`.

    With `noise` from 0 to 1, rounding is stochastic.
    """
    x = _end_of_gradient(x)
    if not qparams.format.is_integer:
        levels = _in_levels(x, qparams)
        levels = levels if noise is None else _random_levels(levels, qparams, noise)
        return QTensor(nearest_codes(levels, qparams.format), qparams)
    target = grid(qparams, x.shape)
    if noise is None:
        steps = numerics.steps(x, target)
    else:
        steps = _random_steps(x, target, noise, numerics)
    return QTensor(
        _wide_codes(steps, target) if exceeds_16_bits(qparams) else target.codes(steps), qparams
    )


def _noise(key: Any, shape: tuple[int, ...]) -> Array:
    try:
        return jax.random.uniform(key, shape, jnp.float32)
    except (TypeError, ValueError) as error:
        raise TypeError(f"key must be one PRNG key, got {checks.brief(key)}") from error


def _random_steps(x: Array, target: Grid, noise: Array, numerics: Numerics) -> Array:
    exact = divide(as_float(x), as_float(target.scale))
    below = jnp.floor(exact)
    # floor(exact + noise) would round the sum, and so favour the upper code.
    whole = below + as_float(noise < exact - below)
    return jnp.where(jnp.isnan(x), numerics.steps(x, target), whole)


def _in_levels(x: Array, qparams: QParams) -> Array:
    """`x / scale`, from a fractional zero point on. A zero keeps its sign, as floats can."""
    x, scale = as_float(x), as_float(spread(qparams, qparams.scale, x.shape))
    if qparams.format.is_mirrored:
        x, scale = jnp.where(scale < 0, -x, x), abs(scale)
    size = abs(divide(x, scale))
    steps = jnp.where(reinterpreted(x, jnp.int32) < 0, -size, size)
    return steps + offset(qparams, x.shape) if qparams.format.is_affine else steps


def _random_levels(steps: Array, qparams: QParams, noise: Array) -> Array:
    below, above = neighbours(steps, qparams.format)
    return jnp.where(noise * (above - below) < steps - below, above, below)


@jax.custom_jvp
def _end_of_gradient(x: Array) -> Array:
    return x


@functools.partial(_end_of_gradient.defjvp, symbolic_zeros=True)
def _warn_of_gradient(primals: tuple[Array], tangents: tuple[Any]) -> tuple[Array, Any]:
    if not isinstance(tangents[0], SymbolicZero):
        warn(
            f"{checks.brief(primals[0])} is rounded to integer codes, so its gradient is zero. "
            "To train, use jqnn.fake_quantize or the trainable layers. If no gradient is meant "
            "to pass here, apply jax.lax.stop_gradient to the values first"
        )
    return primals[0], tangents[0]


def _codes(x: Array, qparams: QParams, *, numerics: str) -> list[Array]:
    return [to_codes(x, qparams, runtime(numerics)).values]


def _reals(q: QTensor, *, dtype: str) -> list[Array]:
    return [to_reals(q, dtype)]


def _broadcasts(qparams: QParams) -> bool:
    """Whether the parameters also fit a batch of their tensors."""
    return qparams.block_size is None and not qparams.stack_shape


@jax.jit(static_argnums=2)
def _requantize(q: QTensor, qparams: QParams, numerics: Numerics) -> QTensor:
    if not has_kernels(q.qparams, qparams):
        return to_codes(to_reals(q), qparams, numerics)
    grids = grid(q.qparams, q.shape), grid(qparams, q.shape)
    return QTensor(numerics.requantize(q.values, *grids), qparams)


def _wide_codes(steps: Array, target: Grid) -> Array:
    """Saturating int32 arithmetic, for bounds that float32 cannot hold."""
    info, z = jnp.iinfo(jnp.int32), target.zero_point
    whole = jnp.round(steps).astype(jnp.int32)
    shifted = jnp.clip(whole, info.min - jnp.minimum(z, 0), info.max - jnp.maximum(z, 0)) + z
    shifted = jnp.where(steps >= 2.0**32, info.max, shifted)
    return jnp.clip(jnp.where(steps <= -(2.0**32), info.min, shifted), target.low, target.high)


@jax.jit(static_argnums=1)
def to_reals(q: QTensor, dtype: DTypeLike = "float32") -> Array:
    """`dequantize` inside an op: as plain steps."""
    if isinstance(q, PackedQTensor):
        return as_real(hold(q.reals()), dtype)
    if not q.qparams.format.is_integer:
        scale = as_float(spread(q.qparams, q.qparams.scale, q.shape))
        steps = levels_of(q.values, q.qparams.format) - offset(q.qparams, q.shape)
        return as_real(pin(steps * scale), dtype)
    source = grid(q.qparams, q.shape)
    if not exceeds_16_bits(q.qparams):
        return as_real(source.reals(q.values), dtype)
    # q - z can pass int32. Each half of it is exact in float32, so their sum rounds once.
    codes, z = q.values, source.zero_point
    steps = as_float((codes >> 16) - (z >> 16)) * 65536 + as_float((codes & 0xFFFF) - (z & 0xFFFF))
    return as_real(pin(steps * as_float(source.scale)), dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fake_quantize(numerics: Numerics, x: Array, qparams: QParams, noise: Array | None) -> Array:
    if noise is None:
        return dequantize(quantize(x, qparams, numerics=numerics.name), x.dtype)
    return dequantize(to_codes(x, qparams, numerics, noise), x.dtype)


@functools.partial(_fake_quantize.defjvp, symbolic_zeros=True)
def _fake_quantize_jvp(
    numerics: Numerics, primals: tuple[Array, QParams, Array | None], tangents: tuple[Any, ...]
) -> tuple[Array, Array]:
    (x, qparams, noise), (dx, dqparams, _) = primals, tangents
    y = _fake_quantize(numerics, x, qparams, noise)
    inside, by_scale, by_zero_point = _slopes(x, qparams, noise, numerics)
    dy = jnp.zeros(x.shape, jnp.float32)
    if not isinstance(dx, SymbolicZero):
        dy += jnp.where(inside, as_float(dx), 0)
    for tangent, slope in ((dqparams.scale, by_scale), (dqparams.zero_point, by_zero_point)):
        if not isinstance(tangent, SymbolicZero) and checks.is_float(tangent):
            dy += slope * spread(qparams, as_float(tangent), x.shape)
    return y, dy.astype(y.dtype)


@jax.jit(static_argnums=3)
def _slopes(
    x: Array, qparams: QParams, noise: Array | None, numerics: Numerics
) -> tuple[Array, Array, Array]:
    """Where `x` is not clamped, and the derivatives for the scale and the zero point."""
    if not (format := qparams.format).is_integer:
        steps = _in_levels(x, qparams)
        # As for integers, the range reaches half a step beyond the last level.
        inside = (steps >= format.lowest - format.margin) & (
            steps <= format.largest + format.margin
        )
        kept = (
            nearest_levels(steps, format)
            if noise is None
            else _random_levels(steps, qparams, noise)
        )
        by_scale = kept - jnp.where(inside, steps, offset(qparams, x.shape))
        scale = as_float(spread(qparams, qparams.scale, x.shape))
        return inside, by_scale, jnp.where(inside | (not format.is_affine), 0, -scale)
    target = grid(qparams, x.shape)
    scale, z = as_float(target.scale), as_float(target.zero_point)
    low, high = as_float(target.low) - z, as_float(target.high) - z
    nearest = jnp.round(numerics.steps(x, target))
    inside = (nearest >= low) & (nearest <= high)
    taken = nearest if noise is None else _random_steps(x, target, noise, numerics)
    kept = jnp.clip(taken, low, high)
    return inside, jnp.where(inside, kept - as_float(x) / scale, kept), jnp.where(inside, 0, -scale)


@jax.custom_jvp
def with_gradient(value: Array, guide: Array) -> Array:
    """`value`, with the derivative of `guide`. Unlike `guide + (value - guide)`, it is exact."""
    return value


@with_gradient.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return with_gradient(*primals), tangents[1]
