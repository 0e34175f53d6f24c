"""Giving each step of an integer graph a form for which LiteRT has a kernel.

The grids and weights that this adds do not depend on the model's ranges.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jqnn.calibration.bias import MOST_BIAS_STEPS
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.graph import control
from jqnn.graph.builder import Builder, Values
from jqnn.graph.dims import is_fixed
from jqnn.graph.ir import Graph, Node, Type
from jqnn.graph.ops.exact_steps import ARITHMETIC
from jqnn.graph.ops.op import Kind
from jqnn.graph.passes.functions import Affine, affine_form, known_function
from jqnn.graph.run import kind

_HARD_GATE = Affine(np.float64(1 / 6), np.float64(0.5), 0.0, 1.0)
# A gain below this share of its channel's offset would make the bias too many steps of the sums.
_LEAST_GAIN = 2.0**-10
# Products of int16 and int8 that int32 holds beside a fitted bias.
_MOST_TERMS = (2**31 - 1 - int(MOST_BIAS_STEPS)) // 2**22
MOST_INT16_TERMS = 2**16 - 1  # of a sum in int32
# These read their operands' grids as they run. Others were built for the grid that they had.
_TAKING_ANY_GRID = ("q.add", "q.sub", "q.mul", "dequantize")


def fixed_grid(function: str, dtype: Any) -> QParams:
    """Return the only parameters that LiteRT allows for a "sigmoid", "tanh" or "softmax"."""
    if dtype == np.int16:
        return QParams(2.0**-15, 0, dtype)
    lowest = np.iinfo(dtype).min
    return (
        QParams(2.0**-7, lowest + 128, dtype)
        if function == "tanh"
        else QParams(2.0**-8, lowest, dtype)
    )


def with_litert_kernels(graph: Graph, values: Values) -> Graph:
    rewrite = _KernelRewrite(graph, values)
    for node in graph.nodes:
        rewrite.visit(node)
    return _rounding_as_litert(rewrite.builder.finish(graph.inputs, graph.outputs), values)


def _rounding_as_litert(graph: Graph, values: Values) -> Graph:
    """Make float arithmetic round after each step, and integer ops round as LiteRT's kernels do."""

    def option(key: str, value: Any) -> Any:
        if isinstance(value, Graph):
            return _rounding_as_litert(value, values)
        if key == "codes" and value:
            return (*value[:-1], "litert")
        return "litert" if key == "numerics" else value

    def changed(node: Node) -> Node:
        if node.op in ARITHMETIC and values.dtype(node.output) == np.float32:
            return node.replace(options={"exact": True})
        if node.op in control.OPS:
            return node
        return node.replace(options={k: option(k, v) for k, v in node.options.items()})

    return control.map_nodes(graph, changed)


class _KernelRewrite:
    def __init__(self, graph: Graph, values: Values) -> None:
        self.builder, self._graph, self._values = Builder(values), graph, values
        self._grids: dict[int, Any] = {}  # the parameters of each tensor of codes

    def visit(self, node: Node) -> None:
        builder = self.builder
        builder.scope, node = node.scope, builder.renamed(node)
        out = self._values.constants.get(node.inputs[-1]) if node.inputs else None  # type: ignore[arg-type]
        if kind(node) is Kind.INTEGER and isinstance(out, QParams):
            self._grids[node.output] = node.inputs[-1]
            is_alike = self._values.dtype(node.input) == out.dtype
            if is_alike and (codes := self._replaced(node)) is not None:
                return builder.alias(node.output, codes)
            if node.op == "q.conv" and out.dtype == np.int16 and self._fits_int32(node):
                node = node.replace(options={**node.options, "wraps": True})
        elif node.operands and node.input in self._grids and _keeps_grid(node):
            self._grids.update(dict.fromkeys(node.outputs, self._grids[node.input]))
        return builder.add(node)

    def _fits_int32(self, conv: Node) -> bool:
        """Whether no sum of 16-bit codes can wrap in LiteRT's quicker kernel, whatever they are."""
        shape: tuple = self._values.shape(conv.operands[1])
        *window, depth, _ = shape
        is_fitted = conv.inputs[2] is None or self._values.dtype(conv.inputs[2]) == np.int32
        has_kernel = depth != 1 or conv.options["geometry"][-1] == 1
        is_narrow = self._values.dtype(conv.operands[1]) == np.int8 and is_fixed(shape)
        return is_fitted and has_kernel and is_narrow and math.prod((*window, depth)) <= _MOST_TERMS

    def _replaced(self, node: Node) -> int | None:
        if node.op == "q.map" and not isinstance(node.options["activation"], tuple | float):
            return self._activation(node)
        if node.op == "q.softmax":
            return self._through(node, self._fixed("softmax", node), **node.options)
        if node.op == "q.mean" and self._values.dtype(node.input) == np.int16:
            return self._in_stages(node)
        if node.op == "q.avg_pool" and node.input in self._grids:  # a pool keeps its grid
            return self._through(node, self._grids[node.input], **node.options)
        return None

    def _in_stages(self, mean: Node) -> int | None:
        """Take a mean along one axis at a time, if the whole sum could overflow int32."""
        x, axes = mean.input, sorted(mean.options["axes"])
        sizes: Any = tuple(self._values.shape(x)[axis] for axis in axes)
        if x not in self._grids or (is_fixed(sizes) and math.prod(sizes) <= MOST_INT16_TERMS):
            return None
        for axis in reversed(axes):
            shape, grid = self._values.shape(x), self._grids[x]
            like = Type((*shape[:axis], *shape[axis + 1 :]), self._values.dtype(x))
            x = self._emit(
                "q.mean", [x, mean.inputs[-1] if axis == axes[0] else grid], like, axes=(axis,)
            )
        return x

    def _activation(self, node: Node) -> int | None:
        body, x, out = node.options["activation"], node.input, node.inputs[-1]
        is_graph = isinstance(body, Graph)
        if is_graph and (affine := affine_form(body, self._values.constants)) is not None:
            return self._affine(node, affine, out)
        name = known_function(body, self._values.constants) if is_graph else body
        if name in ("sigmoid", "tanh"):
            return self._through(node, self._fixed(name, node), activation=name, dtype="float32")
        gate = None
        if name == "silu":
            gate = self._on_codes("q.map", [x, self._fixed("sigmoid", node)], node, "sigmoid")
        elif name == "hardswish" and self._values.dtype(x) == np.int16:
            gate = self._affine(node, _HARD_GATE, self._fixed("sigmoid", node))
        if gate is not None:
            return self._on_codes("q.mul", [x, gate, out], node, None)
        return self._on_codes("q.map", [x, out], node, name) if name else None

    def _affine(self, node: Node, affine: Affine, out: Any) -> int | None:
        """Write an affine step as a 1x1 depthwise convolution, with a gain and bias per channel."""
        values, shape = self._values, self._values.shape(node.input)
        varies_elsewhere = any(math.prod(x.shape[:-1]) > 1 for x in (affine.gain, affine.offset))
        if len(shape) < 2 or not isinstance(channels := shape[-1], int) or varies_elsewhere:
            return None
        gain, offset = (np.resize(x, channels) for x in (affine.gain, affine.offset))
        reach = np.maximum(abs(gain), _LEAST_GAIN * abs(offset))
        scale = np.where(reach > 2.0**-60, reach, 1) / 127
        x = self.builder.reshape(node.input, (shape[0], 1, channels) if len(shape) == 2 else shape)
        ones = (1,) * (len(values.shape(x)) - 2)
        codes = np.round(gain / scale).astype(np.int8).reshape(*ones, 1, channels)
        weight = QTensor(codes, QParams(scale.astype(np.float32), axis=-1))
        held = map(values.constant, (weight, offset.astype(np.float32)))
        geometry = ones, ((0, 0),) * len(ones), ones, ones, channels
        bounds = affine.low, affine.high
        y = self._on_codes("q.conv", [x, *held, out], node, bounds, geometry=geometry)
        self._grids[result := self.builder.reshape(y, shape)] = out
        return result

    def _through(self, node: Node, grid: int, **options: Any) -> int:
        """Emit the op with the kernel's own output grid, and requantize if a reader needs that."""
        like = self._values.types[node.output]
        y = self._emit(node.op, [node.input, grid], like, **options)
        if self._takes_any_grid(node.output):
            return y
        return self._emit("q.requantize", [y, node.inputs[-1]], like)

    def _takes_any_grid(self, value: int) -> bool:
        return all(
            reader is not None
            and (
                reader.op in _TAKING_ANY_GRID
                or (
                    kind(reader) is Kind.DATA_MOVEMENT
                    and all(map(self._takes_any_grid, reader.outputs))
                )
            )
            for reader in self._graph.readers.get(value, ())
        )

    def _fixed(self, function: str, node: Node) -> int:
        return self._values.constant(fixed_grid(function, self._values.dtype(node.output)))

    def _on_codes(
        self, op: str, inputs: Sequence[Any], node: Node, activation: Any, **options: Any
    ) -> int:
        like = Type(self._values.shape(inputs[0]), self._values.dtype(node.output))
        return self._emit(op, inputs, like, activation=activation, dtype="float32", **options)

    def _emit(self, op: str, inputs: Sequence[Any], like: Type, /, **options: Any) -> int:
        result = self.builder.emit(op, inputs, like, **options | {"numerics": "litert"})
        self._grids[result] = inputs[-1]
        return result


def _keeps_grid(node: Node) -> bool:
    return kind(node) is Kind.DATA_MOVEMENT or node.op in ("q.pad", "q.relu", "q.join")
