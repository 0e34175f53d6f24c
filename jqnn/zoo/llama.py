"""A Llama-style decoder (Touvron et al., 2023) in Flax NNX, with its checkpoints' layer names."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jqnn.data.text import Tokenizer
from jqnn.ops.cache import KVCache
from jqnn.zoo.decoder import LanguageModel, causal_attention, head_size, normalized, split_heads

Linear = Callable[[int, int], nnx.Linear]
Turn = tuple[Array, Array]  # the cosine and sine of each position's angles


def _rotated(x: Array, turn: Turn) -> Array:
    (cos, sin), (a, b) = turn, jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


class Attention(nnx.Module):
    def __init__(self, width: int, size: int, key_heads: int, linear: Linear) -> None:
        self.size, self.q_proj, self.o_proj = size, linear(width, width), linear(width, width)
        self.k_proj, self.v_proj = (linear(width, key_heads * size) for _ in range(2))

    def __call__(self, x: Array, turn: Turn, cache: KVCache | None) -> tuple[Array, KVCache]:
        q, k, v = (split_heads(f(x), self.size) for f in (self.q_proj, self.k_proj, self.v_proj))
        y, cache = causal_attention(_rotated(q, turn), _rotated(k, turn), v, cache)
        return self.o_proj(y), cache


class MLP(nnx.Module):
    def __init__(self, width: int, hidden: int, linear: Linear) -> None:
        self.gate_proj, self.up_proj = linear(width, hidden), linear(width, hidden)
        self.down_proj = linear(hidden, width)

    def __call__(self, x: Array) -> Array:
        return self.down_proj(nnx.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nnx.Module):
    def __init__(self, attention: Attention, mlp: MLP, norm: Callable[[], nnx.RMSNorm]) -> None:
        self.input_layernorm, self.self_attn = norm(), attention
        self.post_attention_layernorm, self.mlp = norm(), mlp

    def __call__(self, x: Array, turn: Turn, cache: KVCache | None) -> tuple[Array, KVCache]:
        y, cache = self.self_attn(normalized(self.input_layernorm, x), turn, cache)
        x = x + y
        return x + self.mlp(normalized(self.post_attention_layernorm, x)), cache


class Llama(LanguageModel):
    """A decoder with rotary positions and grouped queries. The defaults are SmolLM2-135M's."""

    def __init__(
        self,
        *,
        vocabulary: int = 49152,
        context: int = 8192,
        width: int = 576,
        hidden: int = 1536,
        depth: int = 30,
        heads: int = 9,
        key_heads: int = 3,
        rope_base: float = 100_000.0,
        epsilon: float = 1e-5,
        dtype: DTypeLike = jnp.float32,
        tokenizer: Tokenizer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        size = head_size(width, heads)
        if size % 2 or key_heads < 1 or heads % key_heads:
            raise ValueError(
                f"width={width} must be a multiple of twice heads={heads}, "
                f"and heads of key_heads={key_heads}"
            )
        self.context, self.tokenizer, self.rope_base = context, tokenizer, rope_base
        self.cache_shape = (depth, key_heads, size)
        linear = functools.partial(nnx.Linear, use_bias=False, param_dtype=dtype, rngs=rngs)
        norm = functools.partial(nnx.RMSNorm, width, epsilon=epsilon, rngs=rngs)
        self.embed_tokens = nnx.Embed(vocabulary, width, param_dtype=dtype, rngs=rngs)
        self.layers = nnx.List(
            Block(Attention(width, size, key_heads, linear), MLP(width, hidden, linear), norm)
            for _ in range(depth)
        )
        self.norm = norm()

    def _table(self) -> Array:
        return self.embed_tokens.embedding[...]

    def _hidden(
        self, tokens: Array, positions: Array, caches: Sequence[KVCache | None]
    ) -> tuple[Array, list[KVCache]]:
        size = self.cache_shape[-1]
        rates = (self.rope_base ** -(np.arange(0, size, 2) / size)).astype(np.float32)
        angles = positions.astype(jnp.float32)[:, :, None, None] * rates[None, None, None]
        x, turn, filled = self.embed_tokens(tokens), (jnp.cos(angles), jnp.sin(angles)), []
        for block, cache in zip(self.layers, caches, strict=True):
            x, cache = block(x, turn, cache)
            filled.append(cache)
        return normalized(self.norm, x), filled
