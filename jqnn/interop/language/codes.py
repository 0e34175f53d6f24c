"""A quantized matrix in the layout from which the writers pack it."""

import dataclasses
from typing import Self

import numpy as np

from jqnn.core.formats import Format, label
from jqnn.core.levels import every_level
from jqnn.core.qtensor import QTensor


@dataclasses.dataclass(frozen=True)
class QuantizedMatrix:
    """`values` is `(out, in)`. `scale` and `zero` have a column for each `block` of a row."""

    values: np.ndarray
    scale: np.ndarray
    zero: np.ndarray
    block: int
    format: Format
    bits: int

    @classmethod
    def of(cls, name: str, q: QTensor, is_transposed: bool) -> Self:
        qparams, values = q.qparams, np.asarray(q.values)
        axis, block = qparams.axis, qparams.block_size
        leaves = [np.asarray(leaf) for leaf in (qparams.scale, qparams.zero_point)]
        if block is None:
            leaves = [leaf.reshape((-1, 1) if axis == -2 else (1, -1)) for leaf in leaves]
        elif axis == (-1 if is_transposed else -2):  # each output has its own copy
            leaves = [leaf.repeat(block, axis).take(range(q.shape[axis]), axis) for leaf in leaves]
            block = None
        if is_transposed:
            values, leaves = np.ascontiguousarray(values.T), [leaf.T for leaf in leaves]
        (out, depth), blocks = values.shape, leaves[0].shape[1]
        if blocks > 1 and block in (None, 1):
            raise ValueError(f"layer {name!r} has other scales from one input to the next")
        scale, zero = (np.broadcast_to(leaf, (out, blocks)) for leaf in leaves)
        if qparams.format.is_integer:  # training leaves zero points as floats
            zero = np.round(zero).astype(np.int32)
        bits = int(np.max(qparams.bits))
        return cls(values, scale, zero, block if blocks > 1 else depth, qparams.format, bits)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __getitem__(self, rows: np.ndarray | slice) -> Self:
        values, scale, zero = (x[rows] for x in (self.values, self.scale, self.zero))
        return dataclasses.replace(self, values=values, scale=scale, zero=zero)

    def __str__(self) -> str:
        name = label(self.format.name)
        name += f" of {self.bits} bits" * (self.bits != self.format.bits)
        blocks = f"blocks of {self.block}" if self.scale.shape[1] > 1 else "whole rows"
        return f"{name} in {blocks}" + ", with zero points" * bool(self.zero.any())

    def in_blocks(self, size: int) -> Self:
        """The same codes, where each part of a block repeats its parameters."""
        columns = np.arange(0, self.shape[1], size) // self.block
        scale, zero = self.scale[:, columns], self.zero[:, columns]
        return dataclasses.replace(self, scale=scale, zero=zero, block=size)

    def levels(self) -> np.ndarray:
        """What the scales multiply, in float32."""
        is_index = bool(self.format.codebook)
        table = every_level(self.format).astype(np.float32) if is_index else None
        levels = self.values.astype(np.float32) if table is None else table[self.values]
        return levels - self._spread(self.zero) if self.zero.any() else levels

    def reals(self) -> np.ndarray:
        return self.levels() * self._spread(self.scale)

    def _spread(self, leaf: np.ndarray) -> np.ndarray:
        return leaf.astype(np.float32).repeat(self.block, 1)[:, : self.shape[1]]
