"""Pure functions on `QTensor`s.

An op that computes new values returns floats unless it is given `out_qparams`. An op that only
selects or moves values returns a `QTensor` with its input's parameters.
"""

from jqnn.ops.activations import (
    clip,
    elementwise,
    elu,
    gelu,
    hardswish,
    leaky_relu,
    relu,
    relu6,
    sigmoid,
    silu,
    tanh,
)
from jqnn.ops.arithmetic import add
from jqnn.ops.convolution import conv
from jqnn.ops.matmul import linear
from jqnn.ops.pooling import avg_pool, max_pool, mean
from jqnn.ops.shape import concatenate, reshape, transpose

__all__ = [
    "add",
    "avg_pool",
    "clip",
    "concatenate",
    "conv",
    "elementwise",
    "elu",
    "gelu",
    "hardswish",
    "leaky_relu",
    "linear",
    "max_pool",
    "mean",
    "relu",
    "relu6",
    "reshape",
    "sigmoid",
    "silu",
    "tanh",
    "transpose",
]
