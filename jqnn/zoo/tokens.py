"""Checking token ids."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn.core import checks


def checked_tokens(name: str, tokens: Any, vocabulary: int, context: int, held: int = 0) -> Array:
    tokens = checks.exact_array(name, tokens)
    checks.integers(name, tokens)
    checks.rank(name, tokens, 2, "(batch, length)")
    if not checks.is_traced(tokens):
        require_known(name, np.asarray(tokens), vocabulary)
    length = tokens.shape[1]
    if isinstance(length, int) and not 0 < length <= context - held:
        raise ValueError(
            f"{name} has length {length}{f', after {held} in the cache' if held else ''}, "
            f"but the model takes 1 to {context} in all"
        )
    return tokens


def table_rows(tokens: Array, vocabulary: int) -> Array:
    """Map invalid ids past the table's end, where a look-up is NaN. A negative id would wrap."""
    rows = tokens if tokens.dtype.itemsize > 4 else tokens.astype(jnp.int32)
    return jnp.where((rows >= 0) & (rows < vocabulary), rows, vocabulary).astype(jnp.int32)


def int32_tokens(name: str, tokens: Any) -> np.ndarray:
    if isinstance(tokens, str):
        raise TypeError(
            f"{name} must be token ids, got the text {checks.brief(tokens)}. "
            "Use the tokenizer's encode, or its windows for a file"
        )
    tokens = checks.exact_array(name, tokens)
    if tokens.size:  # an empty list is floats, and the caller has a better message for it
        checks.integers(name, tokens)
    given = np.asarray(tokens)
    checks.require_all(name, given, given == given.astype(np.int32), "within int32")
    return given.astype(np.int32)


def require_known(name: str, tokens: np.ndarray, vocabulary: int) -> None:
    is_known = (tokens >= 0) & (tokens < vocabulary)
    checks.require_all(name, tokens, is_known, f"from 0 to {vocabulary - 1}")
