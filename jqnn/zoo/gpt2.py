"""GPT-2 (Radford et al., 2019) in Flax NNX, with the layer names of its checkpoints."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jqnn.data.text import Tokenizer
from jqnn.ops.cache import KVCache
from jqnn.zoo.decoder import LanguageModel, causal_attention, head_size, normalized, split_heads

Linear = Callable[[int, int], nnx.Linear]


class Attention(nnx.Module):
    def __init__(self, width: int, size: int, linear: Linear) -> None:
        self.size, self.c_attn, self.c_proj = size, linear(width, 3 * width), linear(width, width)

    def __call__(self, x: Array, cache: KVCache | None) -> tuple[Array, KVCache]:
        q, k, v = jnp.split(split_heads(self.c_attn(x), self.size), 3, axis=2)
        y, cache = causal_attention(q, k, v, cache)
        return self.c_proj(y), cache


class MLP(nnx.Module):
    def __init__(self, width: int, linear: Linear) -> None:
        self.c_fc, self.c_proj = linear(width, 4 * width), linear(4 * width, width)

    def __call__(self, x: Array) -> Array:
        return self.c_proj(nnx.gelu(self.c_fc(x), approximate=True))


class Block(nnx.Module):
    def __init__(
        self, width: int, size: int, linear: Linear, norm: Callable[[], nnx.LayerNorm]
    ) -> None:
        self.ln_1, self.attn = norm(), Attention(width, size, linear)
        self.ln_2, self.mlp = norm(), MLP(width, linear)

    def __call__(self, x: Array, cache: KVCache | None) -> tuple[Array, KVCache]:
        y, cache = self.attn(normalized(self.ln_1, x), cache)
        x = x + y
        return x + self.mlp(normalized(self.ln_2, x)), cache


class GPT2(LanguageModel):
    """A decoder with learned positions. The default sizes are those of the smallest GPT-2."""

    def __init__(
        self,
        *,
        vocabulary: int = 50257,
        context: int = 1024,
        width: int = 768,
        depth: int = 12,
        heads: int = 12,
        epsilon: float = 1e-5,
        dtype: DTypeLike = jnp.float32,
        tokenizer: Tokenizer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        size = head_size(width, heads)
        self.context, self.tokenizer, self.cache_shape = context, tokenizer, (depth, heads, size)
        linear = functools.partial(nnx.Linear, param_dtype=dtype, rngs=rngs)
        norm = functools.partial(nnx.LayerNorm, width, epsilon=epsilon, rngs=rngs)
        self.wte = nnx.Embed(vocabulary, width, param_dtype=dtype, rngs=rngs)
        self.wpe = nnx.Embed(context, width, param_dtype=dtype, rngs=rngs)
        self.h = nnx.List([Block(width, size, linear, norm) for _ in range(depth)])
        self.ln_f = norm()

    def _table(self) -> Array:
        return self.wte.embedding[...]

    def _hidden(
        self, tokens: Array, positions: Array, caches: Sequence[KVCache | None]
    ) -> tuple[Array, list[KVCache]]:
        x, filled = self.wte(tokens) + self.wpe(positions), []
        for block, cache in zip(self.h, caches, strict=True):
            x, cache = block(x, cache)
            filled.append(cache)
        return normalized(self.ln_f, x), filled
