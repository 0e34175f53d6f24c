"""What the zoo's transformers share."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jqnn.core import checks
from jqnn.data.text import Tokenizer
from jqnn.ops.cache import KVCache

Cache = tuple[KVCache, ...]
DEFAULT_RECIPE = "w8a8-dynamic"


class LanguageModel(nnx.Module):
    """A decoder whose output head is its embedding table.

    A token outside the vocabulary, or past the `context` or the cache's capacity, is an error.
    Where it cannot be, because it is traced, the logits of its sequence are NaN from there on.

    Attributes:
        context: The longest sequence that it takes.
        tokenizer: Turns text into its tokens, if it is pretrained.
    """

    default_recipe = DEFAULT_RECIPE
    context: int
    tokenizer: Tokenizer | None
    cache_shape: tuple[int, int, int]  # layers, key heads and head size

    def __call__(self, tokens: Array) -> Array:
        """`(batch, length)` tokens to float32 logits of shape `(batch, length, vocabulary)`."""
        tokens = self.checked(tokens)
        positions = jnp.arange(tokens.shape[1], dtype=jnp.int32)[None]
        x, _ = self._hidden(self._rows(tokens), positions, [None] * self.cache_shape[0])
        return self._logits(x, positions < self.context)

    def step(self, tokens: Array, cache: Cache) -> tuple[Array, Cache]:
        """Reads a prompt or one more token. Gives the last token's logits, and the new cache."""
        layers = self.cache_shape[0]
        if len(cache) != layers or not all(isinstance(own, KVCache) for own in cache):
            raise TypeError(
                f"cache must be {layers} KVCaches, as from model.cache(batch, capacity)"
            )
        held = 0 if checks.is_traced(cache[0].length) else int(np.asarray(cache[0].length).max())
        tokens = self.checked(tokens, held)
        x, caches = self._hidden(self._rows(tokens), cache[0].positions(tokens.shape[1]), cache)
        length = caches[0].length
        fits = (length <= self.context) & (length <= caches[0].capacity)
        return self._logits(x[:, -1:][:, 0], fits), tuple(caches)

    def cache(self, batch: int, capacity: int, dtype: DTypeLike | None = None) -> Cache:
        """An empty `KVCache` for each layer: of the model's own type, or `dtype="int8"`."""
        if checks.integer("capacity", capacity, minimum=1) > self.context:
            raise ValueError(f"capacity={capacity} is more than the context of {self.context}")
        layers, heads, size = self.cache_shape
        dtype = self._table().dtype if dtype is None else dtype
        return tuple(KVCache.create(batch, capacity, heads, size, dtype) for _ in range(layers))

    def _rows(self, tokens: Array) -> Array:
        """A table gives NaN for a row past its end, but would count a negative one from there."""
        rows = tokens if tokens.dtype.itemsize > 4 else tokens.astype(jnp.int32)
        vocabulary = len(self._table())
        return jnp.where((rows >= 0) & (rows < vocabulary), rows, vocabulary).astype(jnp.int32)

    def _table(self) -> Array:
        raise NotImplementedError

    def _hidden(
        self, tokens: Array, positions: Array, caches: Sequence[KVCache | None]
    ) -> tuple[Array, list[KVCache]]:
        raise NotImplementedError

    def _logits(self, x: Array, is_valid: Array) -> Array:
        logits = jnp.einsum("...d,vd->...v", x, self._table(), preferred_element_type=jnp.float32)
        # A NaN from further up would not survive being quantized.
        return jnp.where(is_valid[..., None], logits, jnp.nan)

    def checked(self, tokens: Any, held: int = 0) -> Array:
        """`tokens` as an array, once they are known to fit after `held` others."""
        tokens = checks.exact_array("tokens", tokens)
        checks.integers("tokens", tokens)
        checks.rank("tokens", tokens, 2, "(batch, length)")
        if not checks.is_traced(tokens):
            require_known("tokens", np.asarray(tokens), len(self._table()))
        length = tokens.shape[1]
        if isinstance(length, int) and not 0 < length <= self.context - held:
            raise ValueError(
                f"tokens has length {length}{f', after {held} in the cache' if held else ''}, "
                f"but the model takes 1 to {self.context} in all"
            )
        return tokens


def int32_tokens(name: str, tokens: Array) -> np.ndarray:
    checks.integers(name, tokens)
    given = np.asarray(tokens)
    checks.require_all(name, given, given == given.astype(np.int32), "within int32")
    return given.astype(np.int32)


def require_known(name: str, tokens: np.ndarray, vocabulary: int) -> None:
    is_known = (tokens >= 0) & (tokens < vocabulary)
    checks.require_all(name, tokens, is_known, f"from 0 to {vocabulary - 1}")


def causal_attention(q: Array, k: Array, v: Array, cache: KVCache | None) -> tuple[Array, KVCache]:
    """Heads of `(batch, tokens, heads, head_size)` to `(batch, tokens, width)`."""
    batch, tokens, heads, size = q.shape
    if cache is None:
        length = jnp.full((batch,), tokens, jnp.int32)
        cache = KVCache(k.swapaxes(1, 2), v.swapaxes(1, 2), None, None, length)
    else:
        cache = cache.append(k, v)
    return cache.attend(q).reshape(batch, tokens, heads * size), cache


def head_size(width: int, heads: int) -> int:
    if heads < 1 or width % heads:
        raise ValueError(f"width={width} must be a multiple of heads={heads}")
    return width // heads


def split_heads(x: Array, size: int) -> Array:
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size)


def normalized(norm: nnx.LayerNorm | nnx.RMSNorm, x: Array) -> Array:
    """Norms hold and compute float32, whatever the model's type."""
    return norm(x.astype(jnp.float32)).astype(x.dtype)
