"""Telling a fixed transform, such as a DFT or a Hadamard matrix, from learned weights."""

import numpy as np

from jqnn.graph.builder import Values
from jqnn.graph.ir import Node

_COLUMNS = 64  # the columns that are compared
_ORTHOGONAL = 0.05  # of the correlation that chance gives two columns


def is_fixed_matrix(layer: Node, values: Values) -> bool:
    """Whether it was computed from indices, or is orthogonal in a way that training never leaves.

    A matrix among the model's parameters may start out orthogonal, so that one also has to repeat
    a few magnitudes.
    """
    if (value := layer.operands[1]) in values.formulas:
        return True
    if values.training and value in values.paths:
        return False
    weight = values.constants[value]
    columns = weight.reshape(-1, weight.shape[-1]) if weight.size else np.zeros((0, 0))
    columns = columns if len(columns) >= columns.shape[1] else columns.T
    some = columns[:, :: max(columns.shape[1] // _COLUMNS, 1)].astype(np.float64)
    some = some[:, some.any(0)]
    if some.shape[1] < 4:
        return False
    some /= np.linalg.norm(some, axis=0)
    pairs = abs(some.T @ some)[np.triu_indices(some.shape[1], 1)]
    if np.median(pairs) > _ORTHOGONAL / np.sqrt(len(some)):
        return False
    levels = np.unique(np.round(abs(columns.astype(np.float32)) / abs(columns).max(), 5))
    return value not in values.paths or len(levels) <= len(columns) + 1
