"""The TFLite writer, through which rules emit operators and declare tensors."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import export

from jqnn.graph.dims import Dim, Sizes
from jqnn.graph.ops.arrays import ARRAY_OPS
from jqnn.interop.tflite_out.flatbuffer import OperatorEntry, Quantization, Subgraph, TensorEntry
from jqnn.interop.writing.indexing import sliced
from jqnn.interop.writing.tensors import Params, Tensor, Unsupported, constant, is_static
from jqnn.interop.writing.writer import Rule, Writer

Operand = Tensor | np.ndarray | None

_TYPES = ("float32", "bool", "int8", "uint8", "int16", "int32", "int64")
_MOVES = ("RESHAPE", "TRANSPOSE", "STRIDED_SLICE", "SQUEEZE", "EXPAND_DIMS", "PAD")
_SMALL = 2**16  # elements: a computed constant of up to this size may be larger than its operands
_INT4 = -8  # the lowest code


class TFLiteWriter(Writer):
    """A tensor with `params` has them in the file too. `example` gives each open size a value."""

    def __init__(
        self, rules: Mapping[str, Rule], traced: Callable[..., Tensor], example: Sizes
    ) -> None:
        super().__init__(rules, traced)
        self._example, self._counts = example, Counter[str]()
        self._entries: dict[str, TensorEntry] = {}
        self._operators: list[OperatorEntry] = []
        self.inputs: list[Tensor] = []  # as the file declares them
        self.differences: dict[str, str] = {}  # by place, why its codes can differ from jqnn's

    def __call__(self, op: str, *inputs: Any, **options: Any) -> Any:
        """What constants alone decide is computed here, and not each time that the file runs."""
        given = self._tensors(inputs)
        is_known = all(x is not None and x.content is not None and not x.params for x in given)
        if is_known and not any(map(export.is_symbolic_dim, jax.tree.leaves(options))):
            run, contents = ARRAY_OPS[op].run, [x.content for x in given]
            sizes = jax.tree.leaves(jax.eval_shape(lambda: run(*contents, **options)))
            if max(y.size for y in sizes) <= max(_SMALL, *(x.size for x in contents), 0):
                with jax.debug_nans(False):
                    return jax.tree.map(constant, run(*contents, **options))
        return super().__call__(op, *given, **options)

    def require_type(self, dtype: Any) -> None:
        if str(dtype) not in _TYPES:
            raise Unsupported(f"LiteRT does not compute on {dtype}")

    def empty(self, like: Tensor) -> Tensor:
        return constant(np.zeros(integers(*like.shape), like.dtype)).replace(params=like.params)

    def take(self, like: Tensor, x: Tensor, places: Tensor, axis: int) -> Tensor:
        line = places.content if places.ndim == 1 else None
        if line is not None and np.array_equal(line, np.arange(len(line)) + line[0]):
            return sliced(self, x, {axis: (int(line[0]), int(line[-1]) + 1)})
        if not places.ndim:  # LiteRT would give a vector's element the shape (1,)
            kept = Tensor.of("", x.replace(shape=(*x.shape[:axis], 1, *x.shape[axis + 1 :])))
            row = self("reshape", places, shape=(1,))
            y = self.take(kept.replace(params=like.params), x, row, axis)
            return self("reshape", y, shape=like.shape)
        return self.emit("GATHER", like, x, places, axis=axis)

    def emit(self, op: str, like: Tensor, *inputs: Operand, **options: Any) -> Tensor:
        """One operator, whose result has the shape, type and parameters of `like`."""
        return self.emit_many(op, [like], *inputs, **options)[0]

    def emit_many(
        self, op: str, likes: Sequence[Tensor], *inputs: Operand, **options: Any
    ) -> list[Tensor]:
        given = [None if x is None else self._entry(x) for x in inputs]
        results = [self.declared(self._name(op.lower()), like) for like in likes]
        self._operators.append(OperatorEntry(op, given, list(map(self._entry, results)), options))
        return results

    def declared(self, name: str, like: Tensor) -> Tensor:
        sizes = [n if is_static(n) else Dim(str(n)).evaluate(self._example) for n in like.shape]
        open_axes = tuple(axis for axis, n in enumerate(like.shape) if not is_static(n))
        grid = _quantization(like)
        self._entries[name] = TensorEntry(name, like.dtype.name, tuple(sizes), open_axes, grid)
        return Tensor.of(name, like).replace(params=like.params)

    def sizes(self, *values: Any) -> Tensor:
        """A vector of them. One that is open is read from the shape of an input that has it."""
        parts = []
        for size in values:
            places = [(x, a) for x in self.inputs for a, n in enumerate(x.shape) if n == size]
            if is_static(size) or not places:
                parts.append(constant(integers(size)))
                continue
            x, axis = places[0]
            like = constant(np.zeros(x.ndim, np.int32))
            shape = self.emit("SHAPE", like, x, out_type="INT32")
            parts.append(self("slice", shape, ranges=[(axis, axis + 1, 1)]))
        return self("concatenate", *parts, axis=0)

    def is_computed(self, x: Tensor) -> bool:
        """Whether it holds other values than an input's."""
        entry = self._entry(x)
        for op in reversed(self._operators):
            if entry in op.outputs:
                if op.name not in _MOVES:
                    return True
                entry = op.inputs[0] or entry
        return False

    def labelled(self, x: Tensor, params: Params) -> Tensor:
        """The same integers, as codes on another grid."""
        y = x.replace(params=params)
        if x.content is not None or (x.params is not None and is_same_grid(x.params, params)):
            return y
        entry = self._entry(x)
        if entry.quantization is None and not any(entry in op.inputs for op in self._operators):
            entry.quantization = _quantization(y)
            return y
        return self.emit("RESHAPE", y, x, shape_of(x.shape))

    def in_four_bits(self, weight: Tensor) -> Tensor:
        """A constant, packed if its codes have no more bits than that."""
        params = weight.params
        if params is None or params.low.min() < _INT4 or params.high.max() >= -_INT4:
            return weight
        entry = self._entry(weight)
        entry.type, self._entries[entry.name] = "int4", entry
        return weight.replace(source=entry.name)

    def finished(self, signature: str, outputs: Mapping[str, Tensor]) -> Subgraph:
        """Each output is a tensor of its own, and operators that none needs are left out."""
        sources, results = list(map(self._entry, self.inputs)), list[TensorEntry]()
        for name, y in outputs.items():
            if (entry := self._entry(y)).data is not None or entry in (*sources, *results):
                entry = self._entry(self.emit("RESHAPE", y, y, shape_of(y.shape)))
            entry.name = name
            results.append(entry)
        needed, operators = set[Any](results), []
        for op in reversed(self._operators):
            if needed.intersection(op.outputs):
                needed.update(op.inputs)
                operators.append(op)
        return Subgraph(signature, sources, results, operators[::-1])

    def _entry(self, x: Tensor | np.ndarray) -> TensorEntry:
        x = x if isinstance(x, Tensor) else constant(x)
        if isinstance(x.source, str):  # the result of a refused node has no entry
            return self._entries.get(x.source) or TensorEntry(x.source, x.dtype.name, ())
        return TensorEntry(
            self._name("constant"), x.dtype.name, x.shape, (), _quantization(x), x.content
        )

    def _name(self, kind: str) -> str:
        """A layer's result has the layer's name, which an import then gives the layer again."""
        is_layer = "conv" in kind or kind == "fully_connected"
        name = self.place if is_layer else f"{self.place}/{kind}"
        while (found := f"{name}_{n}" if (n := self._counts[name]) else name) in self._entries:
            self._counts[name] += 1
        self._counts[name] += 1
        return found


def _quantization(x: Tensor) -> Quantization | None:
    if (params := x.params) is None:
        return None
    if not params.is_constant:
        raise Unsupported("its scale is computed when the model runs")
    if params.block_size or params.scale.ndim > 1 or (params.axis is None) != params.is_uniform:
        raise Unsupported("its codes have a scale for each block")
    scale = np.ravel(params.scale.content).astype(np.float32)
    zero_point = np.broadcast_to(params.zero_point.content, scale.shape).astype(np.int64)
    if x.dtype == np.int16 and zero_point.any():
        raise Unsupported("LiteRT's int16 codes have no zero point")
    return Quantization(scale, zero_point, (params.axis or 0) % max(x.ndim, 1))


def is_same_grid(a: Params, b: Params) -> bool:
    pairs = (a.scale, b.scale), (a.zero_point, b.zero_point)
    return a.dtype == b.dtype and all(np.array_equal(x.content, y.content) for x, y in pairs)


def integers(*values: Any) -> np.ndarray:
    if not is_static(*values):
        raise Unsupported(f"it needs the size {next(n for n in values if not is_static(n))}")
    return np.array(values, np.int32)


def shape_of(sizes: Sequence[Any]) -> np.ndarray:
    """For RESHAPE, which works out one size by itself."""
    fixed = [size for size in sizes if is_static(size)]
    if len(fixed) == len(sizes) - 1 and math.prod(fixed):
        sizes = [size if is_static(size) else -1 for size in sizes]
    return integers(*sizes)
