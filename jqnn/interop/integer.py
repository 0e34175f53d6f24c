"""The ops that importers call. Each is its namesake in `jqnn.ops`, as one node of the graph.

Tensors are channels-last. Anything else that an importer does with `jax.numpy`, `jqnn.quantize`,
`jqnn.dequantize` or the moves of `jqnn.ops` becomes nodes as well.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn.core import checks
from jqnn.core.qparams import QParams, with_axis
from jqnn.core.qtensor import QTensor
from jqnn.graph.calls import call
from jqnn.kernels.pool import Pooling, plain_window_max
from jqnn.ops.arguments import require_rescalable
from jqnn.ops.products.convolution import Geometry

Output = QParams | None
# A name of `jqnn.ops.elementwise`, a clamp's (low, high), a leaky slope, ("elu", alpha),
# or any elementwise function.
Activation = str | tuple[Any, float] | float | Callable[[Array], Array] | None


@dataclasses.dataclass(frozen=True)
class IntegerOps:
    """One runtime's ops. Without `out` they give floats, and with `dtype="int32"` raw sums."""

    numerics: str

    def conv(
        self, x: QTensor, w: QTensor, bias: Any, out: Output, geometry: Geometry, **stage: Any
    ) -> Any:
        return call("q.conv", x, w, bias, out, geometry=geometry, **self._stage(**stage))

    def linear(self, x: QTensor, w: QTensor, bias: Any, out: Output, **stage: Any) -> Any:
        return call("q.linear", x, w, bias, out, **self._stage(**stage))

    def matmul(self, a: QTensor, b: QTensor, out: Output, **stage: Any) -> Any:
        """`numpy.matmul`, of matrices or stacks of them."""
        if b.ndim == 2 and not checks.is_traced(b):
            return self.linear(a, b, None, out, **stage)
        require_rescalable([a.qparams, b.qparams], out)
        stack = lax.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        a, b = (
            QTensor(jnp.broadcast_to(q.values, stack + q.shape[-2:]), q.qparams) for q in (a, b)
        )
        batch = tuple(range(len(stack)))
        axes = (((a.ndim - 1,), (b.ndim - 2,)), (batch, batch))
        return call("q.dot", a, b, out, axes=axes, **self._stage(**stage))

    def combine(self, op: str, a: QTensor, b: QTensor, out: QParams, **stage: Any) -> QTensor:
        """The `op` add, sub or mul, with broadcasting."""
        require_rescalable([a.qparams, b.qparams], out, adds=op != "mul")
        return call(f"q.{op}", *same_rank(a, b), out, **self._stage(**stage))

    def elementwise(self, q: QTensor, activation: Activation, out: QParams) -> QTensor:
        return call("q.map", q, out, **self._stage(activation))

    def requantize(self, q: QTensor, out: QParams) -> QTensor:
        return call("q.requantize", q, out, numerics=self.numerics)

    def softmax(self, q: QTensor, axis: int, out: QParams) -> QTensor:
        axis = checks.axis_index("axis", axis, q.ndim)
        return call("q.softmax", q, out, axis=axis, numerics=self.numerics)

    def concatenate(self, parts: Sequence[QTensor], axis: int, out: QParams) -> QTensor:
        axis = checks.axis_index("axis", axis, parts[0].ndim)
        return call("q.concatenate", *parts, out, axis=axis, numerics=self.numerics)

    def mean(
        self, q: QTensor, axes: Sequence[int], keepdims: bool, out: Output, how: str = "mean"
    ) -> Any:
        """`how` is the kind of `Average`."""
        axes = tuple(sorted({checks.axis_index("axis", axis, q.ndim) for axis in axes}))
        require_rescalable([q.qparams], out)
        y = call("q.mean", q, out, axes=axes, how=how, numerics=self.numerics)
        return y.reshape([1 if a in axes else n for a, n in enumerate(q.shape)]) if keepdims else y

    def avg_pool(
        self, q: QTensor, pooling: Pooling, counts_padding: bool, out: Output, **options: Any
    ) -> Any:
        """`options` are the `overhang` and `channels_first` of `window_mean`."""
        settings = {"pooling": pooling, "counts_padding": counts_padding, **options}
        return call("q.avg_pool", q, out, numerics=self.numerics, **settings)

    def adaptive_avg_pool(self, q: QTensor, size: Sequence[int], out: Output) -> Any:
        return call("q.adaptive_avg_pool", q, out, size=tuple(size), numerics=self.numerics)

    def _stage(self, activation: Activation = None, dtype: str = "float32") -> dict[str, Any]:
        option = (lambda x: [activation(x)]) if callable(activation) else activation
        return {"activation": option, "dtype": dtype, "numerics": self.numerics}


def float_conv(x: Array, w: Any, bias: Any, geometry: Geometry) -> Array:
    return call("conv", x, w, bias, geometry=geometry, dtype=str(x.dtype), precision=None)


def float_linear(x: Array, w: Any, bias: Any) -> Array:
    return call("linear", x, w, bias, dtype=str(x.dtype), precision=None)


def max_pool(x: Any, pooling: Pooling) -> Any:
    """Of an array, or of a tensor that is quantized as a whole."""
    if isinstance(x, QTensor):
        return QTensor(plain_window_max(x.values, pooling), x.qparams)
    return plain_window_max(x, pooling)


def transposed_weight(w: Any, order: Sequence[int]) -> Any:
    """A constant stays one, where `jax.numpy` would trace the step."""
    if checks.is_traced(w) or not isinstance(w, QTensor):
        return w.transpose(order)
    if w.qparams.block_size is not None:
        with jax.ensure_compile_time_eval():
            return w.transpose(order)
    axis = w.qparams.axis
    qparams = w.qparams if axis is None else with_axis(w.qparams, list(order).index(axis % w.ndim))
    return QTensor(np.asarray(w.values).transpose(order), qparams)


def cast(x: Any, dtype: Any) -> Array:
    """As in ONNX Runtime and PyTorch on x86, a float becomes an int32 first, and then wraps."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if not (checks.is_float(x) and jnp.issubdtype(dtype, jnp.integer)):
        return x.astype(dtype)
    through = np.iinfo(np.int64 if dtype.itemsize > 4 else np.int32)
    x = x if x.dtype.itemsize > 2 else x.astype(np.float32)
    whole = jnp.where(abs(x) < -float(through.min), x.astype(through.dtype), through.min)
    if dtype.kind == "u" and dtype.itemsize == through.dtype.itemsize:
        return jnp.where(x > 0, x.astype(dtype), whole.astype(dtype))
    return whole.astype(dtype)


def same_rank(*tensors: Any) -> list[Any]:
    """Ready to broadcast, however strict JAX is set to be."""
    rank = max(x.ndim for x in tensors)
    return [x.reshape((1,) * (rank - x.ndim) + x.shape) if x.ndim else x for x in tensors]


def channels_last(x: Any) -> Any:
    return x.transpose(0, *range(2, x.ndim), 1)


def channels_first(x: Any) -> Any:
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))
