"""What `GPT2` and `Llama` share: scoring, decoding steps and causal attention."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jqnn.core import checks
from jqnn.data.text import Tokenizer
from jqnn.ops.cache import KVCache
from jqnn.zoo.tokens import checked_tokens, table_rows
from jqnn.zoo.transformer import float_type, on_codes

Cache = tuple[KVCache, ...]


class LanguageModel(nnx.Module):
    """A decoder, whose output head is its embedding table unless it has an `lm_head`.

    Attributes:
        context: The longest sequence that it takes.
        tokenizer: Its tokenizer, if it came with one.
    """

    context: int
    tokenizer: Tokenizer | None
    cache_shape: tuple[int, int, int]  # layers, key heads and head size
    lm_head: nnx.Embed | None

    def __call__(self, tokens: Array) -> Array:
        """Compute the logits of the next token at every position.

        Args:
            tokens: Token ids of shape `(batch, length)`.

        Returns:
            Float32 logits of shape `(batch, length, vocabulary)`.

        Raises:
            ValueError: If a token is outside the vocabulary or past the context. Under `jit`, the
                values cannot be checked, so that sequence's logits are NaN from such a token on.
        """
        return self._score(self._checked(tokens))

    @on_codes
    def _score(self, tokens: Array) -> Array:
        positions = jnp.arange(tokens.shape[1], dtype=jnp.int32)[None]
        rows = table_rows(tokens, len(self._table()))
        x, _ = self._hidden(rows, positions, [None] * self.cache_shape[0])
        return self._logits(x, positions < self.context)

    def step(self, tokens: Array, cache: tuple[KVCache, ...]) -> tuple[Array, tuple[KVCache, ...]]:
        """Read a prompt or one more token, using a key-value cache.

        Args:
            tokens: Token ids of shape `(batch, length)`, which follow those in the cache.
            cache: The result of `cache`, or the cache that the last step returned.

        Returns:
            The last position's logits, of shape `(batch, vocabulary)`, and the new cache.

        Raises:
            ValueError: If the tokens do not fit the context or the cache. Under `jit`, the logits
                of such a sequence are NaN.
        """
        layers = self.cache_shape[0]
        if len(cache) != layers or not all(isinstance(own, KVCache) for own in cache):
            raise TypeError(
                f"cache must be {layers} KVCaches, as from model.cache(batch, capacity)"
            )
        held = 0 if checks.is_traced(cache[0].length) else int(np.asarray(cache[0].length).max())
        return self._step(self._checked(tokens, held), cache)

    @on_codes
    def _step(self, tokens: Array, cache: Cache) -> tuple[Array, Cache]:
        rows = table_rows(tokens, len(self._table()))
        x, caches = self._hidden(rows, cache[0].positions(rows.shape[1]), cache)
        length = caches[0].length
        fits = (length <= self.context) & (length <= caches[0].capacity)
        return self._logits(x[:, -1:][:, 0], fits), tuple(caches)

    def cache(
        self, batch: int, capacity: int, dtype: DTypeLike | None = None
    ) -> tuple[KVCache, ...]:
        """Create an empty key-value cache for `step`.

        Args:
            batch: The number of sequences.
            capacity: The most tokens of each sequence. The cache holds all of them, even if the
                model has a sliding window.
            dtype: "int8" or a float type. By default it is the model's type.

        Returns:
            A tuple with one `KVCache` for each layer.
        """
        if checks.integer("capacity", capacity, minimum=1) > self.context:
            raise ValueError(f"capacity={capacity} is more than the context of {self.context}")
        layers, heads, size = self.cache_shape
        dtype = float_type(self) if dtype is None else dtype
        return tuple(KVCache.create(batch, capacity, heads, size, dtype) for _ in range(layers))

    def _table(self) -> Array:
        raise NotImplementedError

    def _hidden(
        self, tokens: Array, positions: Array, caches: Sequence[KVCache | None]
    ) -> tuple[Array, list[KVCache]]:
        raise NotImplementedError

    def _logits(self, x: Array, is_valid: Array) -> Array:
        head = self._table() if self.lm_head is None else self.lm_head.embedding[...]
        head = head.astype(x.dtype)
        logits = jnp.einsum("...d,vd->...v", x, head, preferred_element_type=jnp.float32)
        # A NaN from further up would not survive being quantized.
        return jnp.where(is_valid[..., None], logits, jnp.nan)

    @property
    def _max_tokens(self) -> int:
        """Tracing bounds an open length by this. Past it, the results would be NaN."""
        return self.context

    def _checked(self, tokens: Any, held: int = 0) -> Array:
        """`tokens` as an array, once they are known to fit after `held` others."""
        return checked_tokens("tokens", tokens, len(self._table()), self.context, held)


def causal_attention(
    q: Array,
    k: Array,
    v: Array,
    cache: KVCache | None,
    scale: float | None = None,
    window: int | None = None,
) -> tuple[Array, KVCache]:
    """Heads of `(batch, tokens, heads, head_size)` to `(batch, tokens, width)`."""
    batch, tokens, heads, size = q.shape
    if cache is None:
        length = jnp.full((batch,), tokens, jnp.int32)
        cache = KVCache(k.swapaxes(1, 2), v.swapaxes(1, 2), None, None, length)
    else:
        cache = cache.append(k, v)
    y = cache.attend(q, scale=scale) if window is None else _attend_within(window, q, cache)
    return y.reshape(batch, tokens, heads * size), cache


def _attend_within(window: int, q: Array, cache: KVCache) -> Array:
    """`cache.attend`, where a token sees only the last `window` tokens, itself included."""
    (batch, tokens, heads, size), key_heads = q.shape, cache.keys.shape[1]
    keys, values = (
        held.astype(q.dtype) if scales is None else held.astype(scales.dtype) * scales[..., None]
        for held, scales in ((cache.keys, cache.key_scales), (cache.values, cache.value_scales))
    )
    rows = q.reshape(batch, tokens, key_heads, heads // key_heads, size).astype(keys.dtype)
    scores = jnp.einsum("bthgd,bhsd->bhgts", rows, keys, preferred_element_type=jnp.float32)
    slots = jnp.arange(cache.capacity, dtype=jnp.int32)[None, None]
    ages = ((cache.positions(tokens) - tokens)[..., None] - slots)[:, None, None]
    scores = jnp.where((ages >= 0) & (ages < window), scores / math.sqrt(size), -jnp.inf)
    weights = jax.nn.softmax(scores).astype(values.dtype)
    return jnp.einsum("bhgts,bhsd->bthgd", weights, values).astype(q.dtype)
