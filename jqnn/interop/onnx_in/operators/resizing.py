"""ONNX's Resize: one axis at a time, a weighted sum of a few neighbours."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.errors import InconclusiveDimensionOperation

from jqnn._util import warn
from jqnn.core import checks
from jqnn.interop.arrays import take
from jqnn.interop.onnx_in.real_sizes import RealSize
from jqnn.interop.onnx_in.values import Value, along, listed, traced
from jqnn.interop.operators import Operator
from jqnn.numerics.exact import ratio

_NEAREST = {
    "round_prefer_floor": lambda xp, position: xp.ceil(position - 0.5),
    "round_prefer_ceil": lambda xp, position: xp.floor(position + 0.5),
    "floor": lambda xp, position: xp.floor(position),
    "ceil": lambda xp, position: xp.ceil(position),
}
_COORDINATES = (
    *("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"),
    *("align_corners", "asymmetric", "tf_half_pixel_for_nn"),
)


def _positions(n: Any, m: Any, scale: float | None, coordinates: str) -> tuple[Any, Any]:
    """Where each of `m` outputs lies among `n` inputs, in float32 as ONNX Runtime has it."""
    xp, over = (np, np.divide) if isinstance(n, int) and isinstance(m, int) else (jnp, ratio)
    index, (n, m) = xp.arange(m).astype(np.float32), (xp.asarray(v, np.float32) for v in (n, m))
    factor = over(m, n) if scale is None else np.float32(scale)
    centred = over(index + 0.5, factor)
    match coordinates:
        case "asymmetric":
            return xp, over(index, factor)
        case "align_corners":
            return xp, over(index * (n - 1), xp.maximum(m - 1, 1))
        case "tf_half_pixel_for_nn":
            return xp, centred
        case "pytorch_half_pixel":
            return xp, xp.where(m > 1, centred - 0.5, 0)
        case "half_pixel_symmetric":
            return xp, n / 2 * (1 - over(m, n * factor)) + centred - 0.5
    return xp, centred - 0.5


def _cubic(xp: Any, distance: Any, a: float) -> Any:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return xp.where(distance <= 1, near, far)


def _scaled(size: Any, scale: float) -> Any:
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    try:
        return RealSize(size).multiply(RealSize.of(scale)).truncated()
    except InconclusiveDimensionOperation:
        raise ValueError(f"{scale:.6g} times the open size {size} rounds unevenly") from None


def _resize(
    x: Value,
    *inputs: Value,
    opset: int,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    axes: Any = None,
    scales: Any = None,
) -> Array:
    x, sizes, coordinates = traced(x), None, coordinate_transformation_mode
    if opset < 11:
        scales, coordinates, nearest_mode = scales or inputs[0], "asymmetric", ""
    else:
        scales, sizes = (*inputs, None, None)[1:3]
    over = checks.axis_indices("axes", axes, x.ndim)
    if sizes is not None and sizes.size:
        targets = [(size, None) for size in listed("sizes", sizes)]
    else:
        pairs = zip(over, listed("scales", scales), strict=True)
        targets = [(_scaled(x.shape[axis], scale), scale) for axis, scale in pairs]

    if all(x.shape[axis] == size for axis, (size, _) in zip(over, targets, strict=True)):
        return x  # as the runtime does, whatever the scales
    own = x.dtype
    if mode != "nearest" and not checks.is_float(x):
        if mode != "linear":
            raise ValueError(f"mode={mode!r} is not supported on {own}, only on floats")
        warn(f"a linear Resize of {own} can be a step off: the runtime has two ways to round it")
        x = x.astype(jnp.float32)
    for axis, (m, scale) in zip(over, targets, strict=True):
        if (n := x.shape[axis]) == m and scale in (None, 1):
            continue
        xp, positions = _positions(n, m, scale, coordinates)
        pick = functools.partial(take, x, axis=axis)
        if mode == "nearest":
            rule = nearest_mode or ("floor" if (scale or 1) >= 1 else "ceil")
            x = pick(_NEAREST[rule](xp, positions))
            continue
        taps = [xp.floor(positions) + k for k in ((0, 1) if mode == "linear" else (-1, 0, 1, 2))]
        distances = [abs(positions - tap) for tap in taps]
        weights = [1 - d if mode == "linear" else _cubic(xp, d, cubic_coeff_a) for d in distances]
        if exclude_outside:
            inside = [(tap >= 0) & (tap < xp.asarray(n, np.float32)) for tap in taps]
            weights = [xp.where(*pair, 0) for pair in zip(inside, weights, strict=True)]
            weights = [weight / sum(weights) for weight in weights]
        spread = (along(weight, axis, x.ndim).astype(x.dtype) for weight in weights)
        x = functools.reduce(jnp.add, map(jnp.multiply, map(pick, taps), spread))
    return x.astype(own)


_RESIZE = Operator(
    _resize,
    "on integers, linear can be a step off and cubic is refused",
    {
        "mode": ("nearest", "linear", "cubic"),
        "coordinate_transformation_mode": _COORDINATES,
        "nearest_mode": tuple(_NEAREST),
        "antialias": (0,),
        "keep_aspect_ratio_policy": ("stretch",),
    },
    ignored=("extrapolation_value",),
)
OPERATORS = {"Resize": _RESIZE, "Upsample": _RESIZE}
