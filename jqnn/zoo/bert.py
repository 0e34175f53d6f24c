"""BERT (Devlin et al., 2019) in Flax NNX."""

import functools

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jqnn.data.text import Tokenizer
from jqnn.zoo.decoder import checked_tokens, normalized, on_codes, table_rows
from jqnn.zoo.encoder import Block


class BERT(nnx.Module):
    """Tokens to their last hidden states. The defaults are BERT-Base's.

    Args:
        context: The longest sequence that it takes.
        segments: The number of token types.
    """

    def __init__(
        self,
        *,
        vocabulary: int = 30522,
        context: int = 512,
        segments: int = 2,
        width: int = 768,
        hidden: int = 3072,
        depth: int = 12,
        heads: int = 12,
        activation: str = "gelu",
        epsilon: float = 1e-12,
        dtype: DTypeLike = jnp.float32,
        tokenizer: Tokenizer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.context, self.tokenizer = context, tokenizer
        linear = functools.partial(nnx.Linear, param_dtype=dtype, rngs=rngs)
        norm = functools.partial(nnx.LayerNorm, width, epsilon=epsilon, rngs=rngs)
        self.word_embeddings, self.position_embeddings, self.token_type_embeddings = (
            nnx.Embed(rows, width, param_dtype=dtype, rngs=rngs)
            for rows in (vocabulary, context, segments)
        )
        self.norm = norm()
        self.blocks = nnx.List(
            Block(width, hidden, heads, activation, linear, norm) for _ in range(depth)
        )

    def __call__(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
    ) -> Array:
        """Arrays of shape `(batch, length)` to float32 states of shape `(batch, length, width)`.

        The mask is 0 for padding. Without one, every token counts, and without types all are 0.
        """
        rows = self._rows("input_ids", input_ids, self.word_embeddings)
        shape = rows.shape
        types = jnp.zeros(shape, jnp.int32) if token_type_ids is None else token_type_ids
        seen = None if attention_mask is None else jnp.asarray(attention_mask).astype(bool)
        for name, given in (("attention_mask", seen), ("token_type_ids", jnp.asarray(types))):
            if given is not None and given.shape != shape:
                raise ValueError(f"{name} has shape {given.shape}, but input_ids has {shape}")
        types = self._rows("token_type_ids", types, self.token_type_embeddings)
        return self._states(rows, types, seen)

    @on_codes
    def _states(self, rows: Array, types: Array, seen: Array | None) -> Array:
        x = self.word_embeddings(rows) + self.token_type_embeddings(types)
        x += self.position_embeddings(jnp.arange(rows.shape[1], dtype=jnp.int32)[None])
        x = normalized(self.norm, x)
        for block in self.blocks:
            x = normalized(block.norm1, x + block.attention(x, seen))
            x = normalized(block.norm2, x + block.mlp(x))
        return x.astype(jnp.float32)

    def _rows(self, name: str, tokens: ArrayLike, table: nnx.Embed) -> Array:
        count = table.num_embeddings
        return table_rows(checked_tokens(name, tokens, count, self.context), count)
