"""Measuring how far one result is from another."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from jqnn.core import checks
from jqnn.core.convert import dequantize
from jqnn.core.qtensor import QTensor


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The difference between two results, as `compare` returns it.

    Attributes:
        max_abs_diff: The largest absolute difference between real values.
        mean_abs_diff: The mean absolute difference.
        match_ratio: The share of elements that are exactly equal, from 0 to 1.
        sqnr_db: The signal-to-quantization-noise ratio in decibels: the power of the reference over
            that of the difference. Higher is better, and equal results have infinity.
    """

    max_abs_diff: float
    mean_abs_diff: float
    match_ratio: float
    sqnr_db: float


def compare(a: Any, b: Any) -> Comparison:
    """Measure how far a result is from a reference.

    A `QTensor` counts as its real values, and all leaves of a pytree are measured together. The
    comparison runs on the host in float64, so call it outside `jit` and `vmap`.

    Args:
        a: The reference: an array, a `QTensor` or a pytree of them.
        b: The result, with the same structure and shapes.

    Returns:
        The absolute differences, the share of equal values and the signal-to-quantization-noise
        ratio (SQNR).

    Raises:
        ValueError: If the structures or shapes differ.
        TypeError: If a value is traced.

    Examples:
        >>> import jqnn
        >>> result = jqnn.compare([3.0, 4.0], [3.0, 4.5])
        >>> result.max_abs_diff, result.match_ratio, result.sqnr_db
        (0.5, 0.5, 20.0)
    """
    references, results = _arrays("a", a), _arrays("b", b)
    shapes = [{path: x.shape for path, x in side.items()} for side in (references, results)]
    if shapes[0] != shapes[1]:
        shown = [side.get("", side) for side in shapes]
        raise ValueError(f"a and b must have the same shapes, got {shown[0]} and {shown[1]}")
    if not any(x.size for x in references.values()):
        return Comparison(0.0, 0.0, 1.0, math.inf)
    reference, result = (
        np.concatenate([side[path].ravel() for path in references], dtype=np.float64)
        for side in (references, results)
    )
    equal = reference == result
    with np.errstate(all="ignore"):
        difference = np.where(equal, 0, np.abs(reference - result))
        sqnr = sqnr_db(np.square(reference).sum(), np.square(difference).sum())
    return Comparison(float(difference.max()), float(difference.mean()), float(equal.mean()), sqnr)


def sqnr_db(signal_power: float, noise_power: float) -> float:
    with np.errstate(all="ignore"):
        return float(10 * np.log10(signal_power / noise_power)) if noise_power else math.inf


def _is_array(node: Any) -> bool:
    is_list = isinstance(node, list | tuple)
    if is_list and node and all(map(np.isscalar, jax.tree.leaves(node))):
        return all(isinstance(item, list | tuple) or np.isscalar(item) for item in node)
    return isinstance(node, QTensor)


def _arrays(name: str, tree: Any) -> dict[str, np.ndarray]:
    if checks.is_traced(tree):
        raise TypeError(f"{name} is traced, but compare needs values: call it outside jit and vmap")
    arrays = {}
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=_is_array):
        array = np.asarray(dequantize(leaf) if isinstance(leaf, QTensor) else leaf)
        key = jax.tree_util.keystr(path)
        arrays[key] = array if array.dtype == bool else checks.numbers(name + key, array)
    return arrays
