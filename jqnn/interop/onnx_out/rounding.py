"""Giving an op's own codes where ONNX Runtime's form of it would round some otherwise.

The op itself says what they are. An op on one or two 8-bit codes becomes a table of its results,
and any other is traced to plain arithmetic. A layer keeps its integer sums.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jqnn.core.convert import to_codes, to_reals
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.graph.dims import Sizes, is_fixed
from jqnn.graph.ir import Node
from jqnn.graph.run import OPS, Runner
from jqnn.interop.onnx_out.codes import is_plain
from jqnn.interop.onnx_out.rules.epilogue import stage_of
from jqnn.interop.onnx_out.rules.pools import is_global
from jqnn.interop.onnx_out.tensors import ASK_INEXACT, carried
from jqnn.interop.onnx_out.writer import OnnxWriter
from jqnn.interop.writing.tensors import Params, Tensor, Unsupported, constant, is_static
from jqnn.interop.writing.writer import Rule
from jqnn.kernels.pool import Pooling
from jqnn.numerics import runtime

ROUND_AS_ONNX = ("onnx", "onnx-qdq")

_LAYERS = ("q.conv", "q.linear", "q.dot")
_ELEMENTWISE = ("q.map", "q.requantize", "q.add", "q.sub", "q.mul")
# As a float operator, one of these would add real values, and so round a tie either way.
_SUMS = ("q.add", "q.mul", "q.mean", "q.reduce_sum", "q.avg_pool", "q.adaptive_avg_pool")
# These add a zero point before they round, so int8 and the file's uint8 part at some ties.
_SIGNED = ("q.add", "q.mul", "q.avg_pool", "q.adaptive_avg_pool")
_FLOAT_ERROR = 1e-6  # bounds that of ONNX Runtime's activations, for values up to 1


@dataclasses.dataclass(frozen=True)
class ExactRounding:
    """One node that has `numerics`, with its inputs and options as its rule takes them."""

    w: OnnxWriter
    node: Node
    constants: Mapping[int, Any]
    sizes: Sizes
    inputs: Sequence[Any]
    options: dict[str, Any]

    @property
    def runner(self) -> Runner:
        return Runner(self.constants, self.sizes)

    @property
    def _steps(self) -> list[str]:
        """The ops of its activation, if that is a subgraph."""
        return [node.op for body in self.node.subgraphs for node in body.walk()]

    def write(self, rule: Rule) -> Tensor:
        out, op, numerics = self.inputs[-1], self.node.op, self.options["numerics"]
        options = self.options
        if op == "q.map" and self._steps == ["logistic"] and options["dtype"] == "float32":
            options = {**options, "activation": "sigmoid"}  # which has an integer kernel
        y = rule(self.w, *self.inputs, **options)
        if out is None or y.is_empty:
            return y
        if op in _ELEMENTWISE and self._depends_on_codes_alone():
            return self._looked_up(y)
        is_foreign = numerics not in ROUND_AS_ONNX
        is_signed = numerics == "onnx" and op in _SIGNED and out.dtype == np.int8
        is_signed = is_signed and not self._is_global_pool()
        runs_in_float = "" in self.w.float_reasons
        if op in _LAYERS:
            if runs_in_float or not is_foreign:
                return y
        elif not (is_foreign or is_signed or (runs_in_float and op in _SUMS)):
            return y
        reason = f"it is written out step by step, to round as {numerics!r} does"
        try:
            codes = self._layer(rule) if op in _LAYERS else self._spelled(self._run, self.inputs)
        except Unsupported as error:
            raise Unsupported(
                f"ONNX cannot round as {numerics!r} here ({', '.join(error.args)}), so codes would "
                f"be a step apart; {ASK_INEXACT}"
            ) from None
        self.w.float_reasons["rounding" if op in _LAYERS else ""] = reason
        return codes.replace(params=out)

    def _run(self, *arguments: Any, **changes: Any) -> Any:
        if self.node.op == "quantize":  # which would stay whole in a trace
            x, out = arguments
            return to_codes(x, out, runtime(self.options["numerics"])).values
        node = self.node.replace(options={**self.node.options, **changes})
        return self.runner.call(node, arguments)[0].values

    def _spelled(self, function: Callable[..., Any], inputs: Sequence[Any]) -> Tensor:
        leaves, structure = jax.tree.flatten(list(map(_as_tree, inputs)))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]

        def of_tensors(*arrays: Any) -> Any:
            given = iter(arrays)
            filled = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
            return function(*jax.tree.unflatten(structure, filled))

        return self.w.traced(of_tensors, *tensors)

    def _is_global_pool(self) -> bool:
        """Such a pool is a mean, which rounds before it adds the zero point."""
        if "pooling" not in self.options:
            return set(self.options.get("size", ())) == {1}
        return is_global(self.inputs[0], Pooling(*self.options["pooling"]))

    def _depends_on_codes_alone(self) -> bool:
        """Whether one table serves every place and every run."""
        *operands, out = self.inputs
        bodies = self.node.subgraphs
        return (
            all(p and is_plain(p) and p.is_constant for p in (*(x.params for x in operands), out))
            and all(self.constants[v].size == 1 for body in bodies for v in body.constants)
            and all(is_fixed(tuple(n.options.values())) for body in bodies for n in body.walk())
        )

    def _looked_up(self, y: Tensor) -> Tensor:
        """`y`, if it has the op's result for all codes, and else a table of those."""
        w, (*operands, out) = self.w, self.inputs
        stage = stage_of(out, self.options)
        # Both sides take the same steps here, each of which rounds once.
        is_arithmetic = stage.bounds is not None or isinstance(stage.activation, float)
        if is_arithmetic and self.options["numerics"] == "onnx-qdq":
            return y
        # Every combination of codes, in the order of the bytes that the file holds them in.
        grids = np.indices((256,) * len(operands)).reshape(len(operands), -1, *[1] * (y.ndim - 1))
        every = [
            QTensor((codes + np.iinfo(x.dtype).min).astype(x.dtype), _as_tree(x.params))
            for x, codes in zip(operands, grids, strict=True)
        ]
        # Compiled, as the model is: XLA may round a function otherwise than its steps alone do.
        table, in_runtime = (
            np.asarray(jax.jit(functools.partial(self._run, numerics=name))(*every, _as_tree(out)))
            for name in (self.options["numerics"], "onnx-qdq")
        )
        is_kept = np.array_equal(table, in_runtime)
        if is_kept and (is_arithmetic or self._is_clear_of_ties(every, _as_tree(out))):
            return y
        w.float_reasons.clear()
        places, *others = (
            w(
                "convert",
                x.replace(dtype=np.dtype(np.uint8), source=w.name(x), params=None),
                dtype="int32",
            )
            for x in operands
        )
        for other in others:
            rank = max(places.ndim, other.ndim)
            places, other = (
                w("reshape", x, shape=(1,) * (rank - x.ndim) + x.shape) for x in (places, other)
            )
            places = w("add", w("mul", places, 256), other)
        # For single bytes, this is several times as quick as Gather.
        flat = w.emit(
            "GatherElements", carried(table.ravel()), w.emit("Reshape", places, np.int64([-1]))
        )
        name = w.emit("Reshape", flat, w.sizes(places.stored(places.shape)), allowzero=1)
        return places.replace(source=name, dtype=out.dtype, params=out)

    def _is_clear_of_ties(self, every: Sequence[QTensor], out: QParams) -> bool:
        """Whether no result is so near a tie that the last bits of a float function decide it."""
        # Errors can grow from step to step, and a table is quicker than several steps anyway.
        if len(every) > 1 or len(self._steps) > 1 or self.options["dtype"] != "float32":
            return False
        x = np.asarray(to_reals(every[0]))
        y = np.asarray(self.runner.call(self.node, [*every, None])[0], np.float32)
        error = _FLOAT_ERROR * np.maximum(np.maximum(abs(x), abs(y)), 1)
        ends = (to_codes(y + side * error, out, runtime("onnx")).values for side in (-1, 1))
        return bool(np.isfinite(y).all()) and np.array_equal(*ends)

    def _layer(self, rule: Rule) -> Tensor:
        w, (x, kernel, *rest, out), options = self.w, self.inputs, self.options
        plain = {**options, "activation": None, "dtype": "int32"}
        sums = rule(w, x, kernel, *[None] * (len(rest) + 1), **plain)
        if self.node.op == "q.dot":  # it ends as a linear layer does
            kernel = constant(np.zeros((1, 1), kernel.dtype)).replace(params=kernel.params)
        trees = list(map(_as_tree, (x.params, kernel, *(rest or [None]), out)))
        if any(isinstance(leaf, Tensor) for leaf in jax.tree.leaves(trees)):
            raise Unsupported("its weights or parameters are computed when the model runs")
        source, weights, bias, grid = trees
        own = {k: v for k, v in self.runner.options(self.node).items() if k != "axes"}
        prepare: Any = OPS["q.conv"].prepare
        codes = QTensor.tree_unflatten(None, (None, source))
        whole, bare = (prepare(codes, weights, b, grid, **own) for b in (bias, None))
        whole = whole._replace(offset=whole.offset - bare.offset)  # only the bias is left to add
        terms = jax.tree.map(lambda leaf: lax.broadcast_to_rank(leaf, sums.ndim), whole)
        if terms.target is not None:
            return w.traced(lambda s: terms.rescale.codes(s + terms.offset, terms.target), sums)
        real_bias = np.float32(0) if terms.real_bias is None else terms.real_bias
        y = w.traced(
            lambda s: (s + terms.offset).astype(jnp.float32) * terms.sum_scale + real_bias, sums
        )
        y = stage_of(out, options).activated(w, y)
        return w.traced(lambda y: to_codes(y, grid, runtime(options["numerics"])).values, y)


def _as_tree(x: Tensor | Params | None) -> Any:
    """What jqnn's op takes, with a `Tensor` for each array that is not a constant."""
    if isinstance(x, Params):
        steps = int(np.max(x.high)) - int(np.min(x.low))
        static = (x.dtype, x.axis, x.block_size, steps % 2 == 0, x.scale.ndim)
        if not is_static(*x.scale.shape):
            raise Unsupported("its number of scales is open")
        bits = jnp.full(x.scale.shape, steps.bit_length(), jnp.int32)
        return QParams.tree_unflatten(static, (_as_tree(x.scale), _as_tree(x.zero_point), bits))
    if x is None:
        return None
    array = x.replace(params=None) if x.content is None else jnp.asarray(x.content)
    return array if x.params is None else QTensor.tree_unflatten(None, (array, _as_tree(x.params)))
