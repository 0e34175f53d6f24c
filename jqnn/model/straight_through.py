"""A model's derivative by the straight-through estimator, which is zero where codes clamp."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jqnn.core import checks
from jqnn.core.convert import to_reals, with_gradient
from jqnn.core.qparams import QParams, reach, spread
from jqnn.core.qtensor import QTensor
from jqnn.graph.ir import Graph, Node
from jqnn.graph.ops.arrays import ARRAY_OPS
from jqnn.graph.ops.float_io import simulated
from jqnn.graph.ops.integer import activation_of
from jqnn.graph.run import Runner, at_step
from jqnn.numerics.exact import as_float

_SAME_VALUES = ("quantize", "dequantize", "requantize", "clip", "map")
_IN_FLOATS: dict[str, Callable[..., Any]] = {
    "q.pad": lambda x, *, widths: lax.pad(x, x.dtype.type(0), widths),
    "q.relu": jax.nn.relu,
    "q.join": ARRAY_OPS["concatenate"].run,
    "q.neg": lax.neg,
    **{f"q.{op}": ARRAY_OPS[op].run for op in ("rank", "top_k", "sort")},
}


class _Codes(NamedTuple):
    """Codes, and their real values with the derivative that codes cannot have."""

    q: QTensor
    reals: Array


def applies(graph: Graph) -> bool:
    """Whether the graph rounds floats, and never computes on the bare integers of its codes."""
    nodes = list(graph.walk())
    return any(node.op == "quantize" or node.options.get("codes") for node in nodes) and not any(
        node.op in ("codes", "qtensor", "q.fused", "q.adaptive_avg_pool")
        or (node.op.startswith("q.") and node.options.get("dtype") == "int32")
        for node in nodes
    )


class StraightThrough(Runner):
    """Gives the results that a `Runner` gives, each with the derivative of its op in floats."""

    def call(self, node: Node, arguments: Sequence[Any]) -> list[Any]:
        rounds = node.options.get("codes")
        if not (rounds or node.op == "quantize" or any(isinstance(x, _Codes) for x in arguments)):
            return super().call(node, arguments)
        given = [x.q if isinstance(x, _Codes) else x for x in arguments]
        exact = super().call(node, lax.stop_gradient(given))
        if node.base in ("argmax", "argmin"):
            return exact
        if rounds:
            smooth = [simulated(node.base, at_step(node, arguments), self.options(node), passing)]
        else:
            smooth = self._in_floats(node, arguments)
        return list(map(_with_derivative, exact, smooth))

    def _in_floats(self, node: Node, arguments: Sequence[Any]) -> list[Any]:
        reals = list(map(_reals, arguments))
        options: Mapping[str, Any] = self.options(node)
        if node.op in _IN_FLOATS:
            results = _IN_FLOATS[node.op](*reals, **options)
            return results if isinstance(results, list) else [results]
        if node.base in _SAME_VALUES:
            y = reals[0]
        elif not node.op.startswith("q."):  # data movement
            return super().call(node, reals)
        else:
            run = ARRAY_OPS[node.base].run
            own = {key: options[key] for key in inspect.signature(run).parameters if key in options}
            if node.base in ("conv", "linear", "dot"):
                own |= {"dtype": "float32", "precision": None}
            y = run(*reals[:-1], **own)
        function = "activation" in options and activation_of(
            options["activation"], options["dtype"]
        )
        return [function(y) if function else y]


def passing(q: QTensor, x: Array) -> Array:
    """The real values of `q`, with the derivative of `x` wherever it was not clamped."""
    return _with_derivative(q, x).reals


def _reals(x: Any) -> Any:
    if isinstance(x, _Codes):
        return x.reals
    if isinstance(x, QTensor):
        return to_reals(x)
    return None if isinstance(x, QParams) else x


def _with_derivative(exact: Any, smooth: Array) -> Any:
    if not isinstance(exact, QTensor):
        return with_gradient(exact, smooth.astype(exact.dtype)) if checks.is_float(exact) else exact
    reals, smooth = to_reals(exact), as_float(smooth)
    if exact.qparams.format.is_integer:  # a value further than a step from its code was clamped
        step = as_float(spread(exact.qparams, exact.qparams.scale, exact.shape))
        passes = jnp.abs(smooth - reals) <= step
    else:
        low, high, margin = reach(exact.qparams, exact.shape)
        passes = (smooth >= low - margin) & (smooth <= high + margin)
    return _Codes(exact, with_gradient(reals, jnp.where(passes, smooth, 0)))
