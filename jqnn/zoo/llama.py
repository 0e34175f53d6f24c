"""A Llama-style decoder (Touvron et al., 2023) in Flax NNX, with its checkpoints' layer names."""

import functools
from collections.abc import Callable, Collection, Sequence

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jqnn._util import lookup
from jqnn.data.text import Tokenizer
from jqnn.model.language import Architecture
from jqnn.ops.cache import KVCache
from jqnn.zoo.decoder import LanguageModel, causal_attention
from jqnn.zoo.rope_scaling import settings_for
from jqnn.zoo.transformer import ACTIVATIONS, for_each_layer, normalized, size_of_heads, split_heads

_LINEARS = dict.fromkeys(f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down"))
Linear = Callable[[str, int, int], nnx.Linear]  # its name says whether it has a bias
Norm = Callable[[int], nnx.RMSNorm]
Rotary = tuple[Array, Array]  # the cosine and sine of each position's angles


def _rotated(x: Array, rotary: Rotary) -> Array:
    (cos, sin), (a, b) = rotary, jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


class LlamaAttention(nnx.Module):
    def __init__(
        self,
        width: int,
        heads: int,
        key_heads: int,
        size: int,
        window: int | None,
        linear: Linear,
        norm: Norm | None,
    ) -> None:
        self.size, self.window = size, window
        self.q_proj = linear("q_proj", width, heads * size)
        self.o_proj = linear("o_proj", heads * size, width)
        self.k_proj = linear("k_proj", width, key_heads * size)
        self.v_proj = linear("v_proj", width, key_heads * size)
        self.q_norm = norm(size) if norm else None
        self.k_norm = norm(size) if norm else None

    def __call__(self, x: Array, rotary: Rotary, cache: KVCache | None) -> tuple[Array, KVCache]:
        q, k, v = (split_heads(f(x), self.size) for f in (self.q_proj, self.k_proj, self.v_proj))
        if self.q_norm is not None and self.k_norm is not None:
            q, k = normalized(self.q_norm, q), normalized(self.k_norm, k)
        q, k = _rotated(q, rotary), _rotated(k, rotary)
        y, cache = causal_attention(q, k, v, cache, window=self.window)
        return self.o_proj(y), cache


class LlamaMLP(nnx.Module):
    def __init__(self, width: int, hidden: int, activation: str, linear: Linear) -> None:
        self.activation = lookup("activation", activation, ACTIVATIONS)
        self.gate_proj = linear("gate_proj", width, hidden)
        self.up_proj = linear("up_proj", width, hidden)
        self.down_proj = linear("down_proj", hidden, width)

    def __call__(self, x: Array) -> Array:
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))


class LlamaBlock(nnx.Module):
    def __init__(
        self, attention: LlamaAttention, mlp: LlamaMLP, norm: Callable[[], nnx.RMSNorm]
    ) -> None:
        self.input_layernorm, self.self_attn = norm(), attention
        self.post_attention_layernorm, self.mlp = norm(), mlp

    def __call__(self, x: Array, rotary: Rotary, cache: KVCache | None) -> tuple[Array, KVCache]:
        y, cache = self.self_attn(normalized(self.input_layernorm, x), rotary, cache)
        x = x + y
        return x + self.mlp(normalized(self.post_attention_layernorm, x)), cache


class Llama(LanguageModel):
    """A language model of the Llama family. The default sizes are those of SmolLM2-135M.

    It has rotary position embeddings (RoPE) and grouped-query attention. `load` reads checkpoints
    whose `model_type` is `llama`, `mistral`, `qwen2` or `qwen3`, with RoPE scaling of the kinds
    `linear`, `dynamic`, `llama3` and `yarn`. It refuses other scaling, `partial_rotary_factor` and
    task heads. For a GGUF file it also follows `rope_freqs.weight`, and YaRN's betas, which
    llama.cpp may ignore.

    Args:
        vocabulary: The number of different tokens.
        context: The longest sequence that it takes. It is kept as an attribute.
        width: The size of the hidden states.
        hidden: The inner size of each MLP.
        depth: The number of transformer blocks.
        heads: The number of query heads.
        key_heads: The number of key and value heads.
        head_size: The size of each head. By default it is `width // heads`.
        activation: The MLP's activation: "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh",
            "quick_gelu", "relu", "silu" or "swish".
        biased: The names of the layers that have a bias. In Qwen2, these are "q_proj", "k_proj" and
            "v_proj".
        normalizes_heads: Whether each head's queries and keys are normalized, as in Qwen3.
        windows: For each block, the length of its sliding window, or None for full attention.
        tied: Whether the output head is the embedding table.
        rope_base: The base of the rotary frequencies, which configs call `rope_theta`.
        rope_stretch: What those frequencies are divided by: one number, or `head_size // 2`.
        rope_gain: What queries and keys are multiplied by as they are rotated.
        epsilon: The epsilon of the normalization layers.
        dtype: The type of the weights and activations. Normalization is always float32.
        tokenizer: Its tokenizer, which is kept as an attribute.
        rngs: The random streams that initialize the weights.
    """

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
        head_size: int | None = None,
        activation: str = "silu",
        biased: Collection[str] = (),
        normalizes_heads: bool = False,
        windows: Sequence[int | None] | None = None,
        tied: bool = True,
        rope_base: float = 100_000.0,
        rope_stretch: float | Sequence[float] = 1.0,
        rope_gain: float = 1.0,
        epsilon: float = 1e-5,
        dtype: DTypeLike = jnp.float32,
        tokenizer: Tokenizer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        size = size_of_heads(width, heads) if head_size is None else head_size
        if size % 2 or key_heads < 1 or heads % key_heads:
            raise ValueError(
                f"the size of a head must be even, got {size}, "
                f"and heads={heads} a multiple of key_heads={key_heads}"
            )
        if np.shape(rope_stretch) not in ((), (size // 2,)):
            raise ValueError(f"rope_stretch={rope_stretch!r} must be 1 or {size // 2} numbers")
        for name in biased:
            lookup("biased", name, _LINEARS)
        self.context, self.tokenizer, self.rope_gain = context, tokenizer, rope_gain
        self.cache_shape = (depth, key_heads, size)
        stretch = np.broadcast_to(np.asarray(rope_stretch, np.float64), size // 2)
        self.rates = tuple((rope_base ** -(np.arange(0, size, 2) / size) / stretch).tolist())
        # One of the whole context hides nothing.
        windows = [
            n if n and n < context else None for n in for_each_layer("windows", windows, depth)
        ]
        self.architecture = Architecture(
            family="llama",
            vocabulary=vocabulary,
            context=context,
            width=width,
            hidden=hidden,
            depth=depth,
            heads=heads,
            key_heads=key_heads,
            head_size=size,
            activation=activation,
            epsilon=float(epsilon),
            dtype=jnp.dtype(dtype).name,
            windows=tuple(windows),
            rope_base=float(rope_base),
            rope_stretch=tuple(stretch.tolist()),
            rope_gain=float(rope_gain),
            rope_scaling=tuple(settings_for(rope_base, stretch, rope_gain, context).items()),
        )

        def linear(name: str, inputs: int, outputs: int) -> nnx.Linear:
            has_bias = name in biased
            return nnx.Linear(inputs, outputs, use_bias=has_bias, param_dtype=dtype, rngs=rngs)

        def block(window: int | None) -> LlamaBlock:
            own = norm if normalizes_heads else None
            attention = LlamaAttention(width, heads, key_heads, size, window, linear, own)
            return LlamaBlock(
                attention, LlamaMLP(width, hidden, activation, linear), lambda: norm(width)
            )

        norm = functools.partial(nnx.RMSNorm, epsilon=epsilon, rngs=rngs)
        table = functools.partial(nnx.Embed, vocabulary, width, param_dtype=dtype, rngs=rngs)
        self.embed_tokens = table()
        self.layers = nnx.List(map(block, windows))
        self.norm, self.lm_head = norm(width), None if tied else table()

    def _table(self) -> Array:
        return self.embed_tokens.embedding[...]

    def _hidden(
        self, tokens: Array, positions: Array, caches: Sequence[KVCache | None]
    ) -> tuple[Array, list[KVCache]]:
        angles = positions.astype(jnp.float32)[:, :, None, None] * np.float32([[[self.rates]]])
        rotary = jnp.cos(angles), jnp.sin(angles)
        if self.rope_gain != 1:
            rotary = rotary[0] * self.rope_gain, rotary[1] * self.rope_gain
        x, filled = self.embed_tokens(tokens), []
        for block, cache in zip(self.layers, caches, strict=True):
            x, cache = block(x, rotary, cache)
            filled.append(cache)
        return normalized(self.norm, x), filled
