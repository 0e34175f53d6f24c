"""BERT (Devlin et al., 2019) in Flax NNX."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jqnn.data.text import Tokenizer
from jqnn.zoo.decoder import head_size, normalized, split_heads


class Block(nnx.Module):
    def __init__(
        self,
        width: int,
        hidden: int,
        size: int,
        linear: Callable[[int, int], nnx.Linear],
        norm: Callable[[], nnx.LayerNorm],
    ) -> None:
        self.size, self.norm1, self.norm2 = size, norm(), norm()
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            linear(width, width) for _ in range(4)
        )
        self.fc1, self.fc2 = linear(width, hidden), linear(hidden, width)

    def __call__(self, x: Array, seen: Array | None) -> Array:
        q, k, v = (split_heads(f(x), self.size) for f in (self.q_proj, self.k_proj, self.v_proj))
        scores = jnp.einsum("bthd,bshd->bhts", q, k, preferred_element_type=jnp.float32)
        scores /= math.sqrt(self.size)
        if seen is not None:
            scores = jnp.where(seen[:, None, None], scores, jnp.finfo(jnp.float32).min)
        weights = jax.nn.softmax(scores).astype(x.dtype)
        y = self.o_proj(jnp.einsum("bhts,bshd->bthd", weights, v).reshape(x.shape))
        x = normalized(self.norm1, x + y)
        return normalized(self.norm2, x + self.fc2(nnx.gelu(self.fc1(x), approximate=False)))


class BERT(nnx.Module):
    """Tokens to their last hidden states. The defaults are BERT-Base's."""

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
            Block(width, hidden, head_size(width, heads), linear, norm) for _ in range(depth)
        )

    def __call__(
        self,
        input_ids: Array,
        attention_mask: Array | None = None,
        token_type_ids: Array | None = None,
    ) -> Array:
        """Arrays of shape `(batch, length)` to float32 states of `(batch, length, width)`."""
        input_ids = jnp.asarray(input_ids)
        positions = jnp.arange(input_ids.shape[1], dtype=jnp.int32)[None]
        segments = jnp.zeros_like(input_ids) if token_type_ids is None else token_type_ids
        x = self.word_embeddings(input_ids) + self.token_type_embeddings(jnp.asarray(segments))
        x = normalized(self.norm, x + self.position_embeddings(positions))
        seen = None if attention_mask is None else jnp.asarray(attention_mask) != 0
        for block in self.blocks:
            x = block(x, seen)
        return x.astype(jnp.float32)
