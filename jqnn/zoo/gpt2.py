"""GPT-2 (Radford et al., 2019) in Flax NNX, with the layer names of its checkpoints."""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jqnn._util import lookup
from jqnn.data.text import Tokenizer
from jqnn.model.language import Architecture
from jqnn.ops.cache import KVCache
from jqnn.zoo.decoder import LanguageModel, causal_attention
from jqnn.zoo.transformer import (
    ACTIVATIONS,
    Linear,
    for_each_layer,
    normalized,
    size_of_heads,
    split_heads,
)


class GPT2Attention(nnx.Module):
    def __init__(self, width: int, size: int, scale: float | None, linear: Linear) -> None:
        self.size, self.scale = size, scale
        self.c_attn, self.c_proj = linear(width, 3 * width), linear(width, width)

    def __call__(self, x: Array, cache: KVCache | None) -> tuple[Array, KVCache]:
        q, k, v = jnp.split(split_heads(self.c_attn(x), self.size), 3, axis=2)
        y, cache = causal_attention(q, k, v, cache, self.scale)
        return self.c_proj(y), cache


class GPT2MLP(nnx.Module):
    def __init__(self, width: int, hidden: int, activation: str, linear: Linear) -> None:
        self.activation = lookup("activation", activation, ACTIVATIONS)
        self.c_fc, self.c_proj = linear(width, hidden), linear(hidden, width)

    def __call__(self, x: Array) -> Array:
        return self.c_proj(self.activation(self.c_fc(x)))


class GPT2Block(nnx.Module):
    def __init__(
        self,
        attention: Callable[[], GPT2Attention],
        mlp: Callable[[], GPT2MLP],
        norm: Callable[[], nnx.LayerNorm],
    ) -> None:
        self.ln_1, self.attn = norm(), attention()
        self.ln_2, self.mlp = norm(), mlp()

    def __call__(self, x: Array, cache: KVCache | None) -> tuple[Array, KVCache]:
        y, cache = self.attn(normalized(self.ln_1, x), cache)
        x = x + y
        return x + self.mlp(normalized(self.ln_2, x)), cache


class GPT2(LanguageModel):
    """The GPT-2 language model. The default sizes are those of the smallest one.

    `load` reads checkpoints whose `model_type` is `gpt2`, with a tied or untied head, `n_inner` and
    both settings that scale attention. It refuses those with a task head.

    Args:
        vocabulary: The number of different tokens.
        context: The longest sequence that it takes. It is kept as an attribute.
        width: The size of the hidden states.
        depth: The number of transformer blocks.
        heads: The number of attention heads.
        hidden: The inner size of each MLP. By default it is four times `width`.
        activation: The MLP's activation: "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh",
            "quick_gelu", "relu", "silu" or "swish".
        scales: For each block, the factor of its attention scores. By default it is
            `head_size ** -0.5`.
        tied: Whether the output head is the embedding table.
        epsilon: The epsilon of the normalization layers.
        dtype: The type of the weights and activations. Normalization is always float32.
        tokenizer: Its tokenizer, which is kept as an attribute.
        rngs: The random streams that initialize the weights.
    """

    def __init__(
        self,
        *,
        vocabulary: int = 50257,
        context: int = 1024,
        width: int = 768,
        depth: int = 12,
        heads: int = 12,
        hidden: int | None = None,
        activation: str = "gelu_new",
        scales: Sequence[float] | None = None,
        tied: bool = True,
        epsilon: float = 1e-5,
        dtype: DTypeLike = jnp.float32,
        tokenizer: Tokenizer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        size, hidden = size_of_heads(width, heads), hidden or 4 * width
        self.architecture = Architecture(
            family="gpt2",
            vocabulary=vocabulary,
            context=context,
            width=width,
            hidden=hidden,
            depth=depth,
            heads=heads,
            key_heads=heads,
            head_size=size,
            activation=activation,
            epsilon=float(epsilon),
            dtype=jnp.dtype(dtype).name,
            scales=tuple(for_each_layer("scales", scales, depth)),
        )
        self.context, self.tokenizer, self.cache_shape = context, tokenizer, (depth, heads, size)
        linear = functools.partial(nnx.Linear, param_dtype=dtype, rngs=rngs)
        norm = functools.partial(nnx.LayerNorm, width, epsilon=epsilon, rngs=rngs)
        table = functools.partial(nnx.Embed, features=width, param_dtype=dtype, rngs=rngs)
        mlp = functools.partial(GPT2MLP, width, hidden, activation, linear)
        self.wte, self.wpe = table(vocabulary), table(context)
        self.h = nnx.List(
            GPT2Block(functools.partial(GPT2Attention, width, size, scale, linear), mlp, norm)
            for scale in self.architecture.scales
        )
        self.ln_f, self.lm_head = norm(), None if tied else table(vocabulary)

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
