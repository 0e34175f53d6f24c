"""The formats that codes are stored in.

A format's name says all about it, so a graph or a file that holds the name needs nothing else.
"""

import dataclasses
import functools
import re
from collections.abc import Iterable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jqnn._util import lookup
from jqnn.core import checks

MIN_BITS = 2
HALVES = ("float16", "bfloat16")
_MOST_BITS = 8  # of an index into a codebook

# Quantiles of the normal distribution, as QLoRA defines them (Dettmers et al., 2023).
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_IQ4_NL = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)  # of GGUF


class Codebook(str):
    """A format of your own, in which each code selects one of the given levels.

    A real value is a level times the scale. Pass a codebook wherever a `dtype` is expected, also in
    a recipe. It is a string that spells out its levels, so a saved model loads without your code.

    Args:
        levels: From 2 to 256 different finite numbers, in any order. They need not be symmetric or
            include 0.

    Examples:
        >>> import jqnn
        >>> codebook = jqnn.Codebook([1, -1, 0.25, -0.25])
        >>> q = jqnn.quantize([0.3, -0.9], jqnn.QParams(1.0, dtype=codebook))
        >>> jqnn.dequantize(q).tolist()
        [0.25, -1.0]
    """

    __slots__ = ()

    def __new__(cls, levels: ArrayLike | Iterable[float]) -> Self:
        if checks.is_traced(given := checks.numbers("levels", _listed(levels))):
            raise TypeError("levels must be concrete, got a traced value: a format is static")
        with np.errstate(over="ignore"):
            floats = given.astype(np.float32) + np.float32(0)  # which makes -0 a 0
        checks.require_all("levels", given, np.isfinite(floats), "finite in float32")
        if given.ndim != 1 or not 2 <= len(np.unique(floats)) == len(given) <= 2**_MOST_BITS:
            raise ValueError(
                f"levels must be a list of 2 to {2**_MOST_BITS} different numbers, "
                f"got {checks.brief(given.tolist())}"
            )
        return super().__new__(cls, f"codebook[{','.join(map(str, np.sort(floats)))}]")

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (self.levels,)

    def __repr__(self) -> str:
        return f"Codebook({self.removeprefix('codebook').replace(',', ', ')})"

    @property
    def levels(self) -> tuple[float, ...]:
        """The levels in ascending order, rounded to float32."""
        return tuple(float(np.float32(text)) for text in _listed(self))


def _listed(levels: Any) -> Any:
    if isinstance(levels, str) and re.fullmatch(r"codebook\[[-+.,e\d]*]", levels):
        return list(map(float, levels[len("codebook[") : -1].split(",")))
    return list(levels) if isinstance(levels, Iterable) and not hasattr(levels, "ndim") else levels


def float_type(exponent: int, mantissa: int) -> str:
    """Define a float format of up to 8 bits, one of which is the sign.

    The format has subnormal numbers and the usual exponent bias. All its codes are finite, unless
    it is one of the two float8 standards, E4M3 and E5M2.

    Args:
        exponent: The number of exponent bits, at least 1.
        mantissa: The number of mantissa bits, which may be 0.

    Returns:
        The name of the format, to pass as a `dtype`.

    Raises:
        ValueError: If the format would have more than 8 bits.

    Examples:
        >>> import jqnn
        >>> jqnn.float_type(3, 2)
        'float6_e3m2fn'
    """
    exponent = checks.integer("exponent", exponent, minimum=1)
    mantissa = checks.integer("mantissa", mantissa, minimum=0)
    if (bits := 1 + exponent + mantissa) > _MOST_BITS:
        raise ValueError(
            f"exponent={exponent} and mantissa={mantissa} make {bits} bits with the sign, "
            f"but a float type has at most {_MOST_BITS}"
        )
    return f"float{bits}_e{exponent}m{mantissa}" + "fn" * ((exponent, mantissa) != (5, 2))


@dataclasses.dataclass(frozen=True)
class Format:
    """What a `dtype=` argument stands for."""

    dtype: Any  # NumPy's type where there is one, or else the name
    bits: int
    codes: np.dtype  # the type of `QTensor.values`
    integers: np.dtype | None = None  # their type, if levels are even and the zero point is one
    codebook: tuple[float, ...] = ()  # the rising levels, if codes are indices
    ties_to_even: bool = False  # counted from the level 0. Other codebooks take the lower level.
    is_affine: bool = False  # its zero point is any number
    is_mx: bool = False  # its scales are powers of two
    is_mirrored: bool = False  # its scales may be negative, which mirrors uneven levels
    scales: "Format | None" = None  # the format of its scales, if they are quantized too
    block: int | None = None  # the size of a block, if its standard has one

    @property
    def name(self) -> str:
        return str(self.dtype)

    @property
    def is_integer(self) -> bool:
        return self.integers is not None

    @property
    def is_float(self) -> bool:
        """Whether the codes are of a float type themselves."""
        return bool(jnp.issubdtype(self.codes, jnp.floating))

    @property
    def is_plain(self) -> bool:
        """Whether the codes are integers of whole bytes."""
        return self.is_integer and self.bits >= 8

    @property
    def has_zero_point(self) -> bool:
        return self.is_integer or self.is_affine

    @property
    def has_zero(self) -> bool:
        """Whether a code stands for exactly 0."""
        return not self.is_affine and (not self.codebook or 0 in self.codebook)

    @property
    def is_coarse(self) -> bool:
        """Whether it has so few levels that covering the extremes would lose most values."""
        return 0 < len(self.codebook) <= 3

    @property
    def largest(self) -> float:
        """The highest level of a format that is not an integer."""
        return float(jnp.finfo(self.codes).max if self.is_float else self.codebook[-1])

    @property
    def lowest(self) -> float:
        return -self.largest if self.is_float else self.codebook[0]

    @property
    def margin(self) -> float:
        """Half the step that leads to `largest`."""
        if not self.is_float:
            return (self.codebook[-1] - self.codebook[-2]) / 2
        info = jnp.finfo(self.codes)
        return 2.0 ** (info.maxexp - info.nmant - 2)


def _integer(name: str) -> Format:
    dtype = np.dtype(name)
    info = jnp.iinfo(dtype)
    codes = dtype if info.bits >= 8 else np.dtype("int8" if info.min else "uint8")
    return Format(dtype, info.bits, codes, integers=dtype)


def _float(name: str) -> Format:
    return Format(np.dtype(name), jnp.finfo(name).bits, np.dtype(name))


def _indexed(name: str, levels: Iterable[float], **options: Any) -> Format:
    codebook = tuple(map(float, levels))
    return Format(
        name, (len(codebook) - 1).bit_length(), np.dtype("uint8"), codebook=codebook, **options
    )


def _small_float(exponent: int, mantissa: int) -> Format:
    power, fraction = np.divmod(np.arange(2 ** (exponent + mantissa)), 2**mantissa)
    digits = (power > 0) + fraction / 2**mantissa
    sizes = np.ldexp(digits, np.maximum(power, 1) + 1 - 2 ** (exponent - 1))
    return _indexed(float_type(exponent, mantissa), [*-sizes[:0:-1], *sizes], ties_to_even=True)


def _mx(name: str, elements: Format) -> Format:
    return dataclasses.replace(elements, dtype=name, is_mx=True, block=32)


_INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "int4", "uint4", "int2", "uint2")
FLOAT8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz")
_E2M1, _E4M3 = _float("float4_e2m1fn"), _float("float8_e4m3fn")
FORMATS = {
    each.name: each
    for each in (
        *map(_integer, _INTEGERS),
        *map(_float, FLOAT8),
        *(_E2M1, _small_float(2, 3), _small_float(3, 2)),
        *(_mx("mxfp4", _E2M1), _mx("mxfp8", _E4M3)),
        *(_mx("mxfp6_e2m3", _small_float(2, 3)), _mx("mxfp6_e3m2", _small_float(3, 2))),
        dataclasses.replace(_E2M1, dtype="nvfp4", scales=_E4M3, block=16),
        *(_indexed("nf4", _NF4), _indexed("ternary", (-1, 0, 1)), _indexed("binary", (-1, 1))),
        _indexed("iq4_nl", _IQ4_NL, is_mirrored=True, block=32),
        *(_indexed(f"affine{bits}", range(2**bits), is_affine=True) for bits in (2, 3, 4, 8)),
    )
}
_NAMES = {
    **FORMATS,
    **dict.fromkeys(("fp8", "fp8_e4m3", "e4m3"), FORMATS["float8_e4m3fn"]),
    **dict.fromkeys(("fp8_e5m2", "e5m2"), FORMATS["float8_e5m2"]),
    "fp6": FORMATS["float6_e2m3fn"],
    "fp4": _E2M1,
}
# Floats that the kernels widen as they read them. Nothing is quantized to these.
_HELD = {f"held_{name}": dataclasses.replace(_float(name), dtype=f"held_{name}") for name in HALVES}
_TYPES = {each.dtype: each for each in FORMATS.values() if isinstance(each.dtype, np.dtype)}


def format_of(dtype: Any) -> Format:
    """The format that a `dtype=` argument names."""
    if isinstance(dtype, np.dtype) and dtype in _TYPES:  # `dtype.name` is slow
        return _TYPES[dtype]
    try:
        name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    except TypeError:
        name = dtype
    return _named(str(name)) if isinstance(name, str) else lookup("dtype", name, _NAMES)


@functools.lru_cache(1024)
def _named(name: str) -> Format:
    if name in _NAMES or name in _HELD:
        return _NAMES.get(name) or _HELD[name]
    codes, _, scales = name.partition("*")
    if scales:
        return with_scales(codes, scales)
    if name.startswith("codebook["):
        return _indexed(str(codebook := Codebook(name)), codebook.levels)  # type: ignore[arg-type]
    if fields := re.fullmatch(r"float\d_e(\d)m(\d)fn", name):
        exponent, mantissa = map(int, fields.groups())
        if float_type(exponent, mantissa) == name:
            return _small_float(exponent, mantissa)
    return lookup("dtype", name, _NAMES)


def with_scales(dtype: Any, scale_dtype: Any) -> Format:
    """The format whose scales are held as `scale_dtype`. Only a float8 type makes it another."""
    format = format_of(dtype)
    if (name := scale_name(scale_dtype)) == "float32":
        return format
    if format.is_mx or format.scales is not None:
        raise ValueError(f"scale_dtype={name!r} does not fit {format.name}, which has its own")
    if name in HALVES:
        return format
    return dataclasses.replace(format, dtype=f"{format.name}*{name}", scales=FORMATS[name])


def scale_name(scale_dtype: Any) -> str:
    """A `scale_dtype=` argument by its full name."""
    names = {name: name for name in ("float32", *HALVES)}
    names |= {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
    names |= {name: each.name for name, each in _NAMES.items() if each.name in FLOAT8}
    is_type = isinstance(scale_dtype, type | np.dtype)
    return lookup("scale_dtype", np.dtype(scale_dtype).name if is_type else scale_dtype, names)


def label(dtype: Any) -> str:
    """A type's name as tables show it, with the number of a codebook's levels in their place."""
    return re.sub(r"\[.*]", lambda levels: str(levels[0].count(",") + 1), str(dtype))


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
    info = jnp.iinfo(format_of(dtype).integers)
    unused = info.bits - bits
    return (info.min >> unused) + int(narrow), info.max >> unused
