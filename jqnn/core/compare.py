"""Measuring how far one result is from another."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from jqnn.core import checks
from jqnn.core.convert import dequantize
from jqnn.core.qtensor import QTensor


@dataclasses.dataclass(frozen=True)
class Comparison:
    """The difference between two results, in real values."""

    max_abs_diff: float
    mean_abs_diff: float
    match_ratio: float  # the share of elements that are exactly equal
    sqnr_db: float  # the reference's power over the difference's; infinite if there is none


def compare(a: QTensor | ArrayLike, b: QTensor | ArrayLike) -> Comparison:
    """Compare `b` with the reference `a`, on the host in float64.

    Each is an array, a `QTensor` (taken as its real values) or a pytree of them.

    >>> compare([1.0, 2.0], [1.0, 2.5]).match_ratio
    0.5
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
