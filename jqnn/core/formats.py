"""The types that codes are stored in."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from jqnn._util import lookup

_FORMATS = {name: np.dtype(name) for name in ("int8", "uint8", "int16", "uint16", "int32")}
MIN_BITS = 2


def storage_dtype(dtype: Any) -> np.dtype:
    """The storage type that a `dtype=` argument names."""
    try:
        name = dtype if isinstance(dtype, str) else np.dtype(dtype).name
    except TypeError:
        name = dtype
    return lookup("dtype", name, _FORMATS)


def storage_bits(dtype: np.dtype) -> int:
    return jnp.iinfo(dtype).bits


def code_range(dtype: np.dtype, bits: Any, narrow: bool) -> tuple[Any, Any]:
    """The lowest and highest code, for `bits` given as an int or an int32 array."""
    info = jnp.iinfo(dtype)
    unused = info.bits - bits
    return (info.min >> unused) + int(narrow), info.max >> unused
