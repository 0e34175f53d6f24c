"""`PackedQTensor`: a matrix that takes no more memory than it does in a published checkpoint."""

import json
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.core import checks, planes, subbyte
from jqnn.core.formats import MIN_BITS, Format, code_range, format_of
from jqnn.core.layout import Layout
from jqnn.core.levels import levels_of, nearest_codes
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.core.state_dicts import register_with_flax
from jqnn.numerics.exact import as_float

_FACTORS = ("scale", "subscale", "minimum", "subminimum")
_TINY = np.finfo(np.float32).tiny
_FAR = np.float32(2.0**32)  # a zero point beside which float32 cannot tell 8-bit codes apart


class Packing(NamedTuple):
    """What is static in a `PackedQTensor`."""

    dtype: str
    bits: int  # of a code in memory
    columns: int
    block: int  # how many neighbours in a row share their parameters
    is_transposed: bool = False

    @property
    def format(self) -> Format:
        return format_of(self.dtype)

    @property
    def has_planes(self) -> bool:
        return self.bits < self.format.bits

    @property
    def blocks(self) -> int:
        return -(-self.columns // self.block)

    @property
    def low(self) -> int:
        """The lowest code of an evenly spaced format."""
        return code_range(self.dtype, self.bits, False)[0] if self.format.is_integer else 0


class PackedQTensor(QTensor):
    """A `QTensor` whose leaves are the `parts` of a matrix, as small as its file had them.

    A row's values are `(level - zero_point) * scale * subscale + minimum * subminimum`. Only
    `scale` is required, and any factor may be 0 or negative. Each has a column for every block, or
    for every so many blocks. With an `order`, the codes' column `i` is the matrix's `order[i]`.

    Products, look-ups, `T` and `dequantize` read the parts. Any other use computes the `data` and
    `qparams` of an ordinary `QTensor` with the same real values:

    - A negative scale becomes positive, and its codes and zero point are mirrored. Only "iq4_nl"
      keeps the sign.
    - A scale of 0 becomes a valid one, with codes that stand for the block's value.
    - A minimum becomes the zero point of an affine format.
    - With an `order`, as GPTQ's act-order has, each value gets its own parameters. A product
      reorders its input instead.
    """

    parts: dict[str, Array]
    packing: Packing

    def __init__(self, parts: Mapping[str, Any], packing: Packing) -> None:
        given = {name: np.asarray(part) for name, part in parts.items()}
        _require_valid(given, packing)
        self._hold(jax.device_put(given), packing)

    @classmethod
    def of(cls, codes: np.ndarray, dtype: str, bits: int, block: int, **parts: Any) -> Self:
        """From a matrix that has one code for each value. Parts that are None are left out."""
        packing = Packing(dtype, bits, codes.shape[1], min(block, codes.shape[1]))
        if packing.has_planes:
            codes = planes.split((codes - packing.low).astype(np.uint8), bits)
        elif bits < 8:
            codes = planes.interleaved(codes.view(np.uint8), bits)
        kept = {name: part for name, part in parts.items() if part is not None}
        return cls({"codes": codes, **kept}, packing)

    @classmethod
    def unchecked(cls, packing: Packing, parts: Iterable[dict[str, Any]]) -> Self:
        q = object.__new__(cls)
        q._hold(*parts, packing)
        return q

    def _hold(self, *fields: Any) -> None:
        for name, field in zip(("parts", "packing"), fields, strict=True):
            object.__setattr__(self, name, field)
        if "flax.serialization" in sys.modules:
            register_with_flax(PackedQTensor)

    def replace(self, **parts: Array) -> Self:
        return self.unchecked(self.packing, [self.parts | parts])

    @property
    def shape(self) -> tuple[int, ...]:
        *stack, rows, _ = self.parts["codes"].shape
        own = (self.packing.columns, rows)
        return *stack, *(own if self.packing.is_transposed else own[::-1])

    @property
    def dtype(self) -> Any:
        return self.packing.format.dtype

    @property
    def nbytes(self) -> int:
        """The size of all its leaves."""
        return sum(part.size * part.dtype.itemsize for part in self.parts.values())

    @property
    def values(self) -> Array:
        return _values(self)

    @property
    def data(self) -> Array:  # type: ignore[override]
        is_packed = self._spare is not None
        return subbyte.packed(self.values, self.packing.format) if is_packed else self.values

    @property
    def qparams(self) -> QParams:  # type: ignore[override]
        return _qparams(self)

    @property
    def _spare(self) -> int | None:  # type: ignore[override]
        return subbyte.spare_codes(self.shape, self.packing.format)

    def transpose(self, *axes: Any) -> QTensor:
        if self.ndim != 2 or axes not in ((), (None,), (1, 0), ((1, 0),), ([1, 0],)):
            return super().transpose(*axes)
        turned = self.packing._replace(is_transposed=not self.packing.is_transposed)
        return self.unchecked(turned, [self.parts])

    def __getitem__(self, key: Any) -> QTensor:
        if key is Ellipsis:  # as an NNX variable is read
            return self
        if isinstance(key, slice) and self.ndim == 2 and not self.packing.is_transposed:
            return self.rows(np.arange(len(self), dtype=np.int32)[key])
        return super().__getitem__(key)

    def __repr__(self) -> str:
        parts = ", ".join(f"{name}={checks.brief(part)}" for name, part in self.parts.items())
        return f"PackedQTensor({parts}, {self.packing})"

    def rows(self, indices: Any, valid: Array | None = None) -> Self:
        """The stored rows at these clamped indices. Those that are not `valid` are NaN."""
        by_row = {name: part for name, part in self.parts.items() if name != "order"}
        taken = {name: jnp.take(part, indices, 0, mode="clip") for name, part in by_row.items()}
        if valid is not None:
            taken["scale"] = jnp.where(valid.reshape(-1, 1), as_float(taken["scale"]), np.nan)
        return self.replace(**taken)

    def stored(self) -> QTensor:
        """The rows in their stored order. Only products may use it: scales can be negative or 0."""
        scale, zero = self._scale_and_zero()
        qparams = self._laid_out((scale, zero), self.packing.block)
        shape, format = (self.parts["codes"].shape[0], self.packing.columns), self.packing.format
        spare = subbyte.spare_codes(shape, format)
        return QTensor.tree_unflatten(spare, (self._data(), qparams))

    def reals(self) -> Array:
        """In float32, rounded as the file's own formula is."""
        steps = self._levels()
        if "zero_point" in self.parts:
            steps -= self._by_value(self._factor("zero_point"))
        reals = steps * self._by_value(self._factor("scale"))
        if "minimum" in self.parts:
            reals += self._by_value(self._factor("minimum"))
        return self._arranged(reals)

    def _data(self) -> Array:
        codes, packing = self.parts["codes"], self.packing
        if codes.ndim != 2:
            raise ValueError(f"a stack of packed matrices, {self.shape}, needs vmap or scan")
        if not packing.has_planes:
            return codes
        low = packing.format.codes.type(packing.low)
        return planes.joined(codes, packing.bits, low)[:, : packing.columns]

    def _codes(self) -> Array:
        format = self.packing.format
        spare = subbyte.spare_codes((self.packing.columns,), format)
        return self._data() if spare is None else subbyte.unpacked(self._data(), format, spare)

    def _levels(self) -> Array:
        format = self.packing.format
        return as_float(self._codes()) if format.is_integer else levels_of(self._codes(), format)

    def _factor(self, name: str) -> Array:
        """A part times its sub-part, in float32, with a column for each block."""
        found = [as_float(self.parts[key]) for key in (name, f"sub{name}") if key in self.parts]
        first, *rest = (part.repeat(self.packing.blocks // part.shape[1], 1) for part in found)
        return first * rest[0] if rest else first

    def _scale_and_zero(self) -> tuple[Array, Array]:
        scale, format = self._factor("scale"), self.packing.format
        if format.is_affine:
            minimum = self._factor("minimum")
            # Where the scale is 0, every value is the minimum.
            flat = jnp.where(minimum == 0, _TINY, abs(minimum) / _FAR)
            scale = jnp.where(scale == 0, flat, scale)
            return scale, -minimum / scale
        if "zero_point" in self.parts:
            return scale, self._factor("zero_point").astype(format.codes)
        return scale, jnp.zeros((1, 1), format.codes if format.is_integer else jnp.int8)

    def _by_value(self, leaf: Array) -> Array:
        if leaf.shape[1] == 1:
            return leaf
        return leaf.repeat(self.packing.block, 1)[:, : self.packing.columns]

    def _arranged(self, x: Array) -> Array:
        """From the stored columns and axes to the matrix's own."""
        if "order" in self.parts and x.shape[1] > 1:
            x = jnp.take(x, jnp.argsort(self.parts["order"]), 1, mode="clip")
        return x.T if self.packing.is_transposed else x

    def _laid_out(self, leaves: Iterable[Array], block: int, is_turned: bool = False) -> QParams:
        shape = (self.parts["codes"].shape[0], self.packing.columns)
        format = self.packing.format
        bits = self.packing.bits if format.is_integer else format.bits
        spread = tuple(jnp.broadcast_arrays(*leaves, jnp.int32(bits)))
        like = QParams.tree_unflatten((self.dtype, None, None, False, 0), [None] * 3)
        is_blocked = block > 1 and spread[0].shape[1] > 1
        layout = Layout(spread, shape, like, (1, block) if is_blocked else None)
        return (layout.transpose((1, 0)) if is_turned else layout).qparams()

    def _mirrored(self, x: Array) -> Array:
        """Evenly spaced codes, or their zero point, for a scale of the other sign."""
        return (2 * self.packing.low + 2**self.packing.bits - 1) - x


@jax.jit
def _values(q: PackedQTensor) -> Array:
    """The file's codes, but where a scale is 0 or has a sign that the format does not allow."""
    format, codes = q.packing.format, q._codes()
    if format.is_mirrored:
        return q._arranged(codes)
    scale, zero = map(q._by_value, q._scale_and_zero())
    if not format.has_zero_point:
        return q._arranged(nearest_codes(q._levels() * jnp.sign(scale), format))
    codes = jnp.where(scale < 0, q._mirrored(codes), codes)
    return q._arranged(jnp.where(scale == 0, zero, codes) if format.is_integer else codes)


@jax.jit
def _qparams(q: PackedQTensor) -> QParams:
    (scale, zero), format, block = q._scale_and_zero(), q.packing.format, q.packing.block
    if format.has_zero_point:
        zero = jnp.where(scale < 0, q._mirrored(zero), zero)
    scale = scale if format.is_mirrored else abs(scale)
    leaves = [jnp.where(scale == 0, _TINY if format.is_mirrored else 1, scale), zero]
    if "order" in q.parts:
        places, block = jnp.argsort(q.parts["order"]) // block, 1
        leaves = [jnp.take(leaf, places, 1, mode="clip") for leaf in leaves]
    return q._laid_out(leaves, block, q.packing.is_transposed)


def _require_valid(parts: Mapping[str, np.ndarray], packing: Packing) -> None:
    format, (_, bits, columns, block, _) = packing.format, packing
    may_narrow = format.has_zero_point and format.bits == 8 and MIN_BITS <= bits < 8
    if not (bits == format.bits in (2, 4, 8) or may_narrow) or not 0 < block <= columns:
        raise ValueError(f"{packing} is not a valid way to pack a matrix")
    needed = {"codes", "scale", *["minimum"] * format.is_affine}
    others = {"subscale", "order", *["subminimum"] * format.is_affine}
    if not needed <= parts.keys() <= {*needed, *others, *["zero_point"] * format.is_integer}:
        raise ValueError(f"a matrix of {format.name} cannot have the parts {sorted(parts)}")
    codes = parts["codes"]
    length = -(-columns // 8) * bits if packing.has_planes else -(-columns * bits // 8)
    if codes.shape[1:] != (length,) or codes.dtype != (format.codes if bits == 8 else np.uint8):
        raise ValueError(f"{checks.brief(codes)} does not hold rows of {columns} {bits}-bit codes")
    for name in sorted(parts.keys() & {*_FACTORS, "zero_point"}):
        part = parts[name]
        fits = part.ndim == 2 and part.size and len(part) in (1, len(codes))
        if not fits or packing.blocks % part.shape[1] or part.itemsize > 4:
            raise ValueError(
                f"the {name} {checks.brief(part)} does not fit {len(codes)} rows of "
                f"{packing.blocks} blocks"
            )
        checks.require_all(name, part, np.isfinite(part), "finite")
    if (zero := parts.get("zero_point")) is not None:
        checks.integers("zero_point", zero)
        is_code = (zero >= packing.low) & (zero < packing.low + 2**bits)
        checks.require_all("zero_point", zero, is_code, f"a code of {bits} bits")
    if (order := parts.get("order")) is not None and (
        (order.dtype, order.shape) != (np.int32, (columns,))
        or (np.sort(order) != np.arange(columns)).any()
    ):
        raise ValueError(f"the order {checks.brief(order)} does not arrange {columns} columns")


# `tree_flatten` stays that of an ordinary `QTensor`, for code that takes one apart by hand.
jax.tree_util.register_pytree_with_keys(
    PackedQTensor,
    lambda q: ([(jax.tree_util.GetAttrKey("parts"), q.parts)], q.packing),
    PackedQTensor.unchecked,
    lambda q: ((q.parts,), q.packing),
)
jax.export.register_pytree_node_serialization(
    PackedQTensor,
    serialized_name="jqnn.PackedQTensor",
    serialize_auxdata=lambda packing: json.dumps(packing).encode(),
    deserialize_auxdata=lambda text: Packing(*json.loads(text)),
)
