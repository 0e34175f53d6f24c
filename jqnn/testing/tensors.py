"""Assertions on `QTensor`s."""

from collections.abc import Iterator
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from jqnn.core import checks
from jqnn.core.formats import MIN_BITS, Format, code_range
from jqnn.core.levels import every_level, levels_of
from jqnn.core.qparams import QParams, fitted, grid, offset, spread
from jqnn.core.qtensor import QTensor
from jqnn.numerics.exact import as_float, power_of_two_below


def assert_valid(q: Any) -> None:
    """Assert that quantized tensors have valid parameters, and codes within their range.

    Use it to catch the NaN scale that stands for an invalid traced parameter. To check traced
    values, run the calling function under `checkify` or `chex.chexify`.

    Args:
        q: A `QTensor`, or a pytree that holds at least one.

    Raises:
        AssertionError: If a scale, zero point, width or code is invalid, or the parameters do not
            fit the shape.

    Examples:
        >>> import jqnn
        >>> jqnn.testing.assert_valid(jqnn.QTensor([7, -8], jqnn.QParams(0.5, bits=4)))
    """
    for name, tensor in _tensors("q", q):
        qparams, leaves = tensor.qparams, jax.tree.leaves(tensor.qparams)
        chex.assert_type(tensor.values, qparams.format.codes, custom_message=f"{name}.values")
        chex.assert_type([qparams.scale, qparams.bits], [float, int], custom_message=name)
        chex.assert_equal_shape(leaves, custom_message=f"the parameters of {name}")
        try:
            qparams = fitted(qparams, tensor.shape, f"{name}.qparams")
        except ValueError as error:
            raise AssertionError(str(error)) from None
        with jax.ensure_compile_time_eval():  # a concrete tensor needs no checkify
            conditions = list(_conditions(tensor, qparams))
        for part, values, valid, requirement in conditions:
            if checks.is_traced(valid):
                message = f"{name}.{part} must be {requirement}"
                checkify.check(valid.all(), message.replace("{", "{{").replace("}", "}}"))
                continue
            try:
                checks.require_all(f"{name}.{part}", np.asarray(values), valid, requirement)
            except ValueError as error:
                raise AssertionError(str(error)) from None


def assert_equal(a: Any, b: Any) -> None:
    """Assert that two quantized tensors have the same format, codes, scales and zero points.

    Args:
        a: The expected `QTensor`, or a pytree that holds at least one.
        b: The actual one, with the same structure. Any other leaves must be equal too.

    Raises:
        AssertionError: If they differ.
        TypeError: If they are traced.
    """
    for name, x, y in _pairs(a, b):
        if x.dtype != y.dtype:
            raise AssertionError(f"{name} must have codes of the type {x.dtype}, got {y.dtype}")
        parts = ("scale", "zero_point", "codes")
        for part, *both in zip(parts, _spread(x), _spread(y), strict=True):
            chex.assert_trees_all_equal(*both, custom_message=f"the {part} of {name}")


def assert_within_steps(a: Any, b: Any, steps: float = 1) -> None:
    """Assert that the real values of two tensors are at most a few quantization steps apart.

    For integer codes, a step is the scale of `a`. In codebooks and float formats, it is the
    distance from one level to the next.

    Args:
        a: The expected `QTensor`, or a pytree that holds at least one.
        b: The actual values, with the same structure. They may have other parameters, or be floats.
        steps: The largest distance that is allowed.

    Raises:
        AssertionError: If any values are further apart. The message names the worst pair.
        TypeError: If they are traced.

    Examples:
        >>> import jqnn
        >>> jqnn.testing.assert_within_steps(jqnn.QTensor([4], jqnn.QParams(0.5)), [2.4])
    """
    if not steps >= 0:
        raise ValueError(f"steps must be at least 0, got {steps}")
    for name, x, y in _pairs(a, b, takes_reals=True):
        (scale, zero, _), format = _spread(x), x.qparams.format
        given, own = _reals(y), _reals(x)
        distance = np.abs(given - own) / scale
        # Real values that come as floats have been rounded once.
        slack = 1e-9 if isinstance(y, QTensor) else 2.0**-23 * np.abs(own) / scale
        if not format.is_integer:
            distance = np.abs(
                _level_position(given / scale + zero, format)
                - _level_position(own / scale + zero, format)
            )
            slack = 1e-5
        is_far = ~(distance <= steps + slack)
        if is_far.any():
            worst = tuple(map(int, np.unravel_index(distance.argmax(), distance.shape)))
            raise AssertionError(
                f"{is_far.sum()} of {is_far.size} values of {name} are more than {steps} steps "
                f"apart: {own[worst]:g} and {given[worst]:g} at index {worst} "
                f"are {distance[worst]:g} steps apart"
            )


def _reals(q: Any) -> np.ndarray:
    if not isinstance(q, QTensor):
        return np.asarray(q, np.float64)
    scale, zero_point, codes = _spread(q)
    return (codes - zero_point) * scale


def _spread(q: QTensor) -> list[np.ndarray]:
    """The scale, the zero point and the code or level of each value, in float64."""
    qparams = q.qparams
    parts: tuple[Any, ...]
    if qparams.format.is_integer:
        own = grid(qparams, q.shape)
        parts = own.scale, own.zero_point, q.values
    else:
        scale, zero = spread(qparams, qparams.scale, q.shape), offset(qparams, q.shape)
        parts = scale, zero, levels_of(q.values, qparams.format)
    return [np.broadcast_to(np.asarray(part, np.float64), q.shape) for part in parts]


def _level_position(steps: np.ndarray, format: Format) -> np.ndarray:
    """Where values lie among the levels, counted from the lowest. Beyond them, steps go on."""
    levels = every_level(format)
    below = np.clip(np.searchsorted(levels, steps) - 1, 0, len(levels) - 2)
    return below + (steps - levels[below]) / np.diff(levels)[below]


def _conditions(q: QTensor, qparams: QParams) -> Iterator[tuple[str, Any, Any, str]]:
    scale, bits, format = as_float(qparams.scale), qparams.bits, qparams.format
    size = abs(scale) if format.is_mirrored else scale
    is_usable = jnp.isfinite(scale) & (size >= np.finfo(np.float32).tiny)
    yield "qparams.scale", qparams.scale, is_usable, "positive, finite and not subnormal"
    if format.is_mx:
        yield "qparams.scale", qparams.scale, scale == power_of_two_below(scale), "a power of two"
    least, most = MIN_BITS if format.is_integer else format.bits, format.bits
    yield "qparams.bits", bits, (bits >= least) & (bits <= most), f"from {least} to {most}"
    if not format.is_integer:
        zero = qparams.zero_point
        allowed = (jnp.isfinite(zero), "finite") if format.is_affine else (zero == 0, "0")
        yield "qparams.zero_point", zero, *allowed
        if format.codebook:
            yield "values", q.values, q.values <= len(format.codebook) - 1, "indices of its levels"
        yield "values", q.values, jnp.isfinite(levels_of(q.values, format)), "finite"
        return
    low, high = map(as_float, code_range(qparams.dtype, bits, narrow=False))
    zero_point = jnp.round(as_float(qparams.zero_point))
    is_code = (zero_point >= low) & (zero_point <= high)
    yield "qparams.zero_point", qparams.zero_point, is_code, "within the range of the codes"
    own, codes = grid(qparams, q.shape), q.values.astype(jnp.int32)
    yield "values", q.values, (codes >= own.low) & (codes <= own.high), "within bits and narrow"


def _is_tensor(node: Any) -> bool:
    return isinstance(node, QTensor)


def _tensors(argument: str, tree: Any) -> list[tuple[str, QTensor]]:
    leaves = jax.tree.leaves_with_path(tree, _is_tensor)
    found = [(argument + jax.tree_util.keystr(path), q) for path, q in leaves if _is_tensor(q)]
    if not found:
        raise AssertionError(f"{argument} holds no QTensor: got {checks.brief(tree)}")
    return found


def _pairs(a: Any, b: Any, takes_reals: bool = False) -> Iterator[tuple[str, QTensor, Any]]:
    """The `QTensor`s of `a` with their partners in `b`. Any other leaves must be equal."""
    if checks.is_traced((a, b)):
        raise TypeError("a and b are traced, but comparing needs values: call it outside jit")
    _tensors("a", a)
    structure: Any
    leaves, structure = jax.tree.flatten_with_path(a, _is_tensor)
    try:
        others = structure.flatten_up_to(b)
    except (TypeError, ValueError) as error:
        raise AssertionError(f"a and b differ in structure: {error}") from None
    for (path, x), y in zip(leaves, others, strict=True):
        name = "b" + jax.tree_util.keystr(path)
        if not _is_tensor(x):
            chex.assert_trees_all_equal(x, y, custom_message=name)
            continue
        if not _is_tensor(y) and not takes_reals:
            raise AssertionError(f"{name} is not a QTensor: got {checks.brief(y)}")
        y = y if _is_tensor(y) else np.asarray(y)
        chex.assert_equal_shape([x.values, getattr(y, "values", y)], custom_message=name)
        yield name, x, y
