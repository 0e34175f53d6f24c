"""BERT (Devlin et al., 2019) in Flax NNX."""

import functools

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jqnn.data.text import Tokenizer
from jqnn.zoo.encoder import EncoderBlock
from jqnn.zoo.tokens import checked_tokens, table_rows
from jqnn.zoo.transformer import normalized, on_codes


class BERT(nnx.Module):
    """The BERT encoder, which returns a hidden state for each token. The defaults are BERT-Base's.

    `load` reads checkpoints whose `model_type` is `bert`. It leaves out their pooler and task head,
    and the pooling of a sentence-transformers model. It refuses relative positions and
    `is_decoder`.

    Args:
        vocabulary: The number of different tokens.
        context: The longest sequence that it takes. It is kept as an attribute.
        segments: The number of token types.
        width: The size of the hidden states.
        hidden: The inner size of each MLP.
        depth: The number of transformer blocks.
        heads: The number of attention heads.
        activation: The MLP's activation: "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh",
            "quick_gelu", "relu", "silu" or "swish".
        epsilon: The epsilon of the normalization layers.
        dtype: The type of the weights and activations. Normalization is always float32.
        tokenizer: Its tokenizer, which is kept as an attribute.
        rngs: The random streams that initialize the weights.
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
            EncoderBlock(width, hidden, heads, activation, linear, norm) for _ in range(depth)
        )

    def __call__(
        self,
        input_ids: ArrayLike,
        attention_mask: ArrayLike | None = None,
        token_type_ids: ArrayLike | None = None,
    ) -> Array:
        """Encode a batch, such as `bert(**bert.tokenizer.encode_batch(texts))`.

        Args:
            input_ids: Token ids of shape `(batch, length)`.
            attention_mask: 0 for padding and 1 elsewhere, of the same shape. Without it, every
                token is attended to.
            token_type_ids: Each token's type, of the same shape. By default all are 0.

        Returns:
            The last hidden states, as float32 of shape `(batch, length, width)`.
        """
        rows = self._rows("input_ids", input_ids, self.word_embeddings)
        shape = rows.shape
        types = jnp.zeros(shape, jnp.int32) if token_type_ids is None else token_type_ids
        mask = None if attention_mask is None else jnp.asarray(attention_mask).astype(bool)
        for name, given in (("attention_mask", mask), ("token_type_ids", jnp.asarray(types))):
            if given is not None and given.shape != shape:
                raise ValueError(f"{name} has shape {given.shape}, but input_ids has {shape}")
        types = self._rows("token_type_ids", types, self.token_type_embeddings)
        return self._states(rows, types, mask)

    @on_codes
    def _states(self, rows: Array, types: Array, mask: Array | None) -> Array:
        x = self.word_embeddings(rows) + self.token_type_embeddings(types)
        x += self.position_embeddings(jnp.arange(rows.shape[1], dtype=jnp.int32)[None])
        x = normalized(self.norm, x)
        for block in self.blocks:
            x = normalized(block.norm1, x + block.attention(x, mask))
            x = normalized(block.norm2, x + block.mlp(x))
        return x.astype(jnp.float32)

    @property
    def _max_tokens(self) -> int:
        """Tracing bounds an open length by this. Past it, the results would be NaN."""
        return self.context

    def _rows(self, name: str, tokens: ArrayLike, table: nnx.Embed) -> Array:
        count = table.num_embeddings
        return table_rows(checked_tokens(name, tokens, count, self.context), count)
