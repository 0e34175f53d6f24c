"""A layer's weight `(out, depth)`, stored as codes and decoded by the file's own operators."""

import jax.numpy as jnp
import numpy as np

from jqnn.core.convert import to_reals
from jqnn.core.formats import FLOAT8
from jqnn.core.layout import Layout
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.interop.onnx_out.codes import signed
from jqnn.interop.onnx_out.tensors import carried
from jqnn.interop.onnx_out.writer import OnnxWriter
from jqnn.interop.writing.indexing import sliced
from jqnn.interop.writing.tensors import FLOAT, Tensor, constant

# DequantizeLinear has no codebooks, and neither float4 nor 2-bit integers at the file's opset.
_NATIVE = ("int4", "uint4", "int8", "uint8", "int16", "uint16", *FLOAT8)


class WeightRows:
    """`is_table` says that an embedding reads it too, so that both must read one constant."""

    def __init__(self, q: QTensor, is_table: bool) -> None:
        self.q, self.is_table, self.format = q, is_table, q.qparams.format
        self._columns: Tensor | None = None
        layout = Layout.of(q.qparams, q.shape)
        layout = layout.unblocked() if layout.block and layout.block[0] == 0 else layout
        # Both have two axes, of length 1 where the values share them.
        self.scale, zero_point = (np.asarray(leaf) for leaf in layout.leaves[:2])
        self.zero_point = zero_point
        if not self.format.is_affine:
            self.zero_point = np.round(zero_point.astype(np.float64)).astype(np.int32)
        self.block = layout.block[1] if layout.block else 1 if layout.varies(1) else None

    @property
    def suits_nbits(self) -> bool:
        """Whether DequantizeLinear would bring on MatMulNBits, which rounds its input to int8."""
        return self.format.is_integer and self.format.bits in (4, 8) and not self.is_table

    def columns(self, w: OnnxWriter) -> Tensor:
        """The real values as `(depth, out)`, written once."""
        self._columns = self._columns or self._decoded(w)
        return self._columns

    def _decoded(self, w: OnnxWriter) -> Tensor:
        if w.exact and self.suits_nbits:
            return self._folded(w)
        out, format = self.q.shape[0], self.format
        dtype = format.codes if format.integers is None else format.integers
        if self.is_table or format.codebook or dtype.name not in _NATIVE:
            return w("transpose", self.reals(w), order=(1, 0))
        leaves, layout = [self.scale.astype(FLOAT), self.zero_point.astype(dtype)], {}
        if self.block:
            leaves = [np.broadcast_to(x, (out, x.shape[1])).T for x in leaves]
            layout = {"axis": 0, "block_size": self.block}
        else:
            leaves = [x.reshape(-1 if x.size > 1 else ()) for x in leaves]
        codes = np.asarray(self.q.values).T.astype(dtype)
        name = w.emit("DequantizeLinear", codes, *leaves[: 1 + self.format.is_integer], **layout)
        return Tensor(name, codes.shape, FLOAT, (0, 1))

    def _folded(self, w: OnnxWriter) -> Tensor:
        """`columns` in few steps, since ONNX Runtime holds the result of each while it loads."""
        out, depth = self.q.shape
        block = min(self.block or depth, depth)
        codes = np.pad(np.asarray(self.q.values).T, ((0, -depth % block), (0, 0)))
        codes = codes.reshape((-1, block, out) if self.block else (depth, out))
        y = w.cast(codes.astype(self.format.integers), FLOAT)
        zero_point, scale = (
            x.T[:, None] if self.block else x.T for x in (self.zero_point, self.scale)
        )
        if zero_point.any():
            y = w.emit("Sub", y, w.cast(zero_point.astype(self.format.integers), FLOAT))
        reals = Tensor.of(w.emit("Mul", y, scale.astype(FLOAT)), codes).replace(dtype=FLOAT)
        return sliced(w, w("reshape", reals, shape=(codes.size // out, out)), {0: (0, depth)})

    def reals(self, w: OnnxWriter, ids: Tensor | None = None) -> Tensor:
        """The real values, or only those of the rows `ids`, in plain arithmetic."""
        y = self._levels(w, ids)
        if self.zero_point.any():
            held = self.zero_point.dtype if self.format.is_affine else self.format.codes
            y = w("sub", y, self._spread(w, self.zero_point.astype(held), ids))
        return w("mul", y, self._spread(w, self.scale.astype(FLOAT), ids))

    def _levels(self, w: OnnxWriter, ids: Tensor | None) -> Tensor:
        data, spare = np.asarray(self.q.data), self.q.tree_flatten()[1]
        if spare is None and self.format.is_integer:
            return w("convert", _picked(w, constant(data), ids), dtype="float32")
        # A table says what each byte stands for, which is one level or several.
        every_byte = jnp.asarray(np.arange(256, dtype=np.uint8).view(data.dtype)[:, None])
        plain = QParams(1.0, dtype=self.format.dtype)
        table = to_reals(QTensor.tree_unflatten(spare and 0, (every_byte, plain)))
        places = w("convert", _picked(w, constant(data.view(np.uint8)), ids), dtype="int32")
        y = _picked(w, constant(table), places)
        y = w("reshape", y, shape=(*y.shape[:-2], y.shape[-2] * y.shape[-1]))
        return sliced(w, y, {y.ndim - 1: (0, self.q.shape[1])}) if spare else y

    def _spread(self, w: OnnxWriter, leaf: np.ndarray, ids: Tensor | None) -> Tensor:
        """A parameter in float32, which broadcasts against the rows."""
        if leaf.size == 1:
            return constant(leaf.reshape(()).astype(FLOAT))
        rows = constant(np.broadcast_to(leaf, (self.q.shape[0], leaf.shape[1])))
        y = w("convert", _picked(w, rows, ids), dtype="float32")
        if not self.block:
            return y
        blocks = np.arange(self.q.shape[1], dtype=np.int32) // np.int32(self.block)
        name = w.emit("Gather", w.arranged(y), blocks, axis=-1)
        return Tensor(name, (*y.shape[:-1], len(blocks)), FLOAT, tuple(range(y.ndim)))

    def bytes(self, is_signed: bool) -> tuple[np.ndarray, np.ndarray]:
        """8-bit codes and each row's zero point, both moved to int8 or to uint8."""
        zero_point = np.broadcast_to(self.zero_point[:, 0], self.q.shape[:1])
        leaves = np.asarray(self.q.values), zero_point.astype(self.format.codes)
        codes, zeros = (signed(constant(x)) if is_signed else carried(x) for x in leaves)
        return codes, zeros


def _picked(w: OnnxWriter, table: Tensor, ids: Tensor | None) -> Tensor:
    if ids is None:
        return table.held_in(w.name(table))  # named, or a cast would widen it in the file
    shape = (*ids.shape, *table.shape[1:])
    name = w.emit("Gather", table, w.arranged(ids), axis=0)
    return Tensor(name, shape, table.dtype, tuple(range(len(shape))))
