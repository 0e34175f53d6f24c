"""Operations on quantized tensors.

Every op is a pure function that works under `jit`, `scan`, `vmap` and `jax.export`. The ops share
these conventions:

- An op that computes new values returns float32, or a `QTensor` if you pass `out_qparams`.
- An op that only selects or moves values returns a `QTensor`, in which each value keeps its
  parameters. The exception is `concatenate`, whose inputs may have different parameters.
- `numerics` names the runtime whose rounding is reproduced: "onnx" (the default), "onnx-qdq",
  "torch-x86", "torch-fbgemm", "torch-qnnpack", "torch-pt2e" or "litert".
- `activation` is any elementwise function, or one of the names that `elementwise` lists.
- Layouts are those of Flax: `(batch, *space, channels)` for inputs, `(*window, in // groups, out)`
  for kernels and `(in, out)` for matrices. `channels_first=True` selects those of PyTorch.
- Products, sums and means take integer codes of at most 16 bits.
"""

from jqnn.ops.activations import (
    clip,
    elementwise,
    elu,
    gelu,
    hardswish,
    leaky_relu,
    prelu,
    relu,
    relu6,
    sigmoid,
    silu,
    tanh,
)
from jqnn.ops.arithmetic import add, multiply, subtract
from jqnn.ops.means import mean
from jqnn.ops.normalization import layer_norm, rms_norm, softmax
from jqnn.ops.ordering import argmax, argmin, argsort, sort, top_k
from jqnn.ops.pooling import (
    adaptive_avg_pool,
    adaptive_max_pool,
    avg_pool,
    global_avg_pool,
    global_max_pool,
    max_pool,
)
from jqnn.ops.products.backward.dot import quantized_dot_general
from jqnn.ops.products.convolution import conv, conv_transpose
from jqnn.ops.products.einsum import einsum
from jqnn.ops.products.matmul import dot_general, linear
from jqnn.ops.resizing import resize
from jqnn.ops.shape import (
    broadcast_to,
    concatenate,
    embedding,
    expand_dims,
    flip,
    pad,
    reshape,
    split,
    squeeze,
    take,
    take_along_axis,
    transpose,
)

__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "add",
    "argmax",
    "argmin",
    "argsort",
    "avg_pool",
    "broadcast_to",
    "clip",
    "concatenate",
    "conv",
    "conv_transpose",
    "dot_general",
    "einsum",
    "elementwise",
    "elu",
    "embedding",
    "expand_dims",
    "flip",
    "gelu",
    "global_avg_pool",
    "global_max_pool",
    "hardswish",
    "layer_norm",
    "leaky_relu",
    "linear",
    "max_pool",
    "mean",
    "multiply",
    "pad",
    "prelu",
    "quantized_dot_general",
    "relu",
    "relu6",
    "reshape",
    "resize",
    "rms_norm",
    "sigmoid",
    "silu",
    "softmax",
    "sort",
    "split",
    "squeeze",
    "subtract",
    "take",
    "take_along_axis",
    "tanh",
    "top_k",
    "transpose",
]
