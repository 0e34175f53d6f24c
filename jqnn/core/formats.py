"""The formats that codes are stored in."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from jqnn._util import lookup

MIN_BITS = 2
MX_BLOCK = 32

# Quantiles of the normal distribution, as QLoRA defines them (Dettmers et al., 2023).
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)


@dataclasses.dataclass(frozen=True)
class Format:
    """What a `dtype=` argument stands for."""

    dtype: Any  # NumPy's type where there is one, or else the name
    bits: int
    codes: np.dtype  # the type of `QTensor.values`
    is_integer: bool = False  # evenly spaced, with a zero point
    is_mx: bool = False  # its scales are powers of two
    codebook: tuple[float, ...] = ()  # if codes are indices: 2**bits rising levels, with 0

    @property
    def name(self) -> str:
        return str(self.dtype)

    @property
    def is_float(self) -> bool:
        return bool(jnp.issubdtype(self.codes, jnp.floating))

    @property
    def is_plain(self) -> bool:
        """Whether the codes are integers of whole bytes."""
        return self.is_integer and self.bits >= 8

    @property
    def largest(self) -> float:
        """The highest level of a format that is not an integer."""
        return float(jnp.finfo(self.codes).max if self.is_float else self.codebook[-1])

    @property
    def reach(self) -> float:
        """`largest`, and half the step that leads to it."""
        if not self.is_float:
            return self.largest + (self.codebook[-1] - self.codebook[-2]) / 2
        info = jnp.finfo(self.codes)
        return self.largest + 2.0 ** (info.maxexp - info.nmant - 2)


def _integer(name: str) -> Format:
    dtype = np.dtype(name)
    info = jnp.iinfo(dtype)
    codes = dtype if info.bits >= 8 else np.dtype("int8" if info.min else "uint8")
    return Format(dtype, info.bits, codes, is_integer=True)


def _float(name: str) -> Format:
    return Format(np.dtype(name), jnp.finfo(name).bits, np.dtype(name))


_INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "int4", "uint4", "int2", "uint2")
_FLOATS = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn")
FORMATS = {
    each.name: each
    for each in (
        *map(_integer, _INTEGERS),
        Format("nf4", 4, np.dtype("uint8"), codebook=_NF4),
        *map(_float, _FLOATS),
        Format("mxfp4", 4, np.dtype("float4_e2m1fn"), is_mx=True),
        Format("mxfp8", 8, np.dtype("float8_e4m3fn"), is_mx=True),
    )
}
_NAMES = {
    **FORMATS,
    **dict.fromkeys(("fp8", "fp8_e4m3", "e4m3"), FORMATS["float8_e4m3fn"]),
    **dict.fromkeys(("fp8_e5m2", "e5m2"), FORMATS["float8_e5m2"]),
}
_TYPES = {each.dtype: each for each in FORMATS.values() if isinstance(each.dtype, np.dtype)}


def format_of(dtype: Any) -> Format:
    """The format that a `dtype=` argument names."""
    if isinstance(dtype, np.dtype) and dtype in _TYPES:  # `dtype.name` is slow
        return _TYPES[dtype]
    try:
        name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    except TypeError:
        name = dtype
    return lookup("dtype", name, _NAMES)


def storage_dtype(dtype: Any) -> Any:
    """A `dtype=` argument as `QParams.dtype` holds it."""
    return format_of(dtype).dtype


def require_integer(name: str, dtype: Any) -> None:
    """Raise unless the format is evenly spaced, as integer arithmetic needs."""
    if not format_of(dtype).is_integer:
        raise TypeError(
            f"{name} must have integer codes here, got {dtype}. Compute on jqnn.dequantize(q), "
            "and round the result with jqnn.quantize"
        )


def code_range(dtype: Any, bits: Any, narrow: bool) -> tuple[Any, Any]:
    """The lowest and highest code, for `bits` given as an int or an int32 array."""
    require_integer("a tensor", dtype)
    info = jnp.iinfo(dtype)
    unused = info.bits - bits
    return (info.min >> unused) + int(narrow), info.max >> unused
