"""The ops that importers call. Each is its namesake in `jqnn.ops`, as one node of the graph.

Tensors are channels-last. Anything else that an importer does with `jax.numpy`, `jqnn.quantize`,
`jqnn.dequantize` or the moves of `jqnn.ops` becomes nodes as well.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jqnn.core import checks
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.graph.calls import call
from jqnn.interop.arrays import same_rank
from jqnn.kernels.pool import Pooling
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

    def mean(self, q: QTensor, axes: Sequence[int], keepdims: bool, out: Output) -> Any:
        axes = tuple(sorted({checks.axis_index("axis", axis, q.ndim) for axis in axes}))
        require_rescalable([q.qparams], out)
        y = call("q.mean", q, out, axes=axes, how="mean", numerics=self.numerics)
        return y.reshape([1 if a in axes else n for a, n in enumerate(q.shape)]) if keepdims else y

    def avg_pool(
        self, q: QTensor, pooling: Pooling, counts_padding: bool, out: Output, **options: Any
    ) -> Any:
        """`options` are the `overhang` and `channels_first` of `window_mean`."""
        settings = {"pooling": pooling, "counts_padding": counts_padding, **options}
        return call("q.avg_pool", q, out, numerics=self.numerics, **settings)

    def adaptive_avg_pool(self, q: QTensor, size: Sequence[int], out: Output) -> Any:
        return call("q.adaptive_avg_pool", q, out, size=tuple(size), numerics=self.numerics)

    def _stage(
        self, activation: Activation = None, dtype: str = "float32", **more: Any
    ) -> dict[str, Any]:
        option = (lambda x: [activation(x)]) if callable(activation) else activation
        return {"activation": option, "dtype": dtype, "numerics": self.numerics, **more}
