"""Sparse tensors. Their values are the leaves of a tree that has one level for each axis.

An axis that is cut into blocks has two levels. A level lists all its children, or some of them as
compressed sparse rows do.
"""

import math
from typing import Any

import numpy as np
import tflite

from jqnn.interop.tflite_in.flat import Fault, each, numbers, union


def places(sparsity: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    """Where each stored value lies in the flattened dense tensor."""
    order, blocked = (numbers(sparsity, field)[:99] for field in ("TraversalOrder", "BlockMap"))
    order, blocked, rank = order.tolist(), blocked.tolist(), len(shape)

    def require(holds: Any, what: str) -> None:
        if not holds:
            raise Fault(f"the sparse tensor {name!r} of shape {shape} has {what}")

    is_tree = sorted(order[:rank]) + sorted(order[rank:]) == list(range(rank + len(blocked)))
    require(is_tree and sparsity.DimMetadataLength() == len(order), f"the traversal order {order}")
    require(len(set(blocked) & set(range(rank))) == len(blocked), f"the block map {blocked}")
    levels = list(each(sparsity, "DimMetadata"))
    sizes, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(rank)]
    for index, axis in enumerate(blocked, rank):
        block = levels[order.index(index)].DenseSize()
        require(block > 0 and shape[axis] % block == 0, f"blocks of {block} along axis {axis}")
        sizes.append(block)
        strides.append(strides[axis])
        sizes[axis], strides[axis] = shape[axis] // block, strides[axis] * block

    found = np.zeros(1, np.int64)
    for axis, level in zip(order, levels, strict=True):
        size, stride = sizes[axis], strides[axis]
        if level.Format() == tflite.DimensionType.DENSE:
            require(level.DenseSize() == size, f"{level.DenseSize()} entries for {size}")
            found = (found[:, None] + np.arange(size) * stride).ravel()
            continue
        require(level.Format() == tflite.DimensionType.SPARSE_CSR, "a level of an unknown format")
        ends, indices = (_vector(level, field) for field in ("ArraySegments", "ArrayIndices"))
        counts = np.diff(ends)
        is_cut = ends.size == found.size + 1 and ends[0] == 0 and ends[-1] == indices.size
        require(is_cut and np.all(counts >= 0), "segments that do not divide its indices")
        require(np.all((indices >= 0) & (indices < size)), f"an index outside an axis of {size}")
        found = np.repeat(found, counts) + indices * stride
        require(np.unique(found).size == found.size, "an index twice")
    return found


def _vector(level: Any, field: str) -> np.ndarray:
    kind, table = getattr(level, f"{field}Type")(), getattr(level, field)()
    return numbers(union(tflite.SparseIndexVector, kind, table), "Values").astype(np.int64)
