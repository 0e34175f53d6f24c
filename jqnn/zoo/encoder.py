"""The block of BERT and ViT, in which every token sees all the others."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jqnn._util import lookup
from jqnn.zoo.transformer import ACTIVATIONS, Linear, size_of_heads, split_heads


class EncoderBlock(nnx.Module):
    """Attention and an MLP. The model calls each, since BERT normalizes after and ViT before."""

    def __init__(
        self,
        width: int,
        hidden: int,
        heads: int,
        activation: str,
        linear: Linear,
        norm: Callable[[], nnx.LayerNorm],
        qkv_bias: bool = True,
    ) -> None:
        self.size, self.norm1, self.norm2 = size_of_heads(width, heads), norm(), norm()
        self.activation = lookup("activation", activation, ACTIVATIONS)
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            linear(width, width, use_bias=bias) for bias in (qkv_bias, qkv_bias, qkv_bias, True)
        )
        self.fc1, self.fc2 = linear(width, hidden), linear(hidden, width)

    def attention(self, x: Array, mask: Array | None = None) -> Array:
        """`mask` is `(batch, tokens)`, and False for padding."""
        q, k, v = (split_heads(f(x), self.size) for f in (self.q_proj, self.k_proj, self.v_proj))
        scores = jnp.einsum("bthd,bshd->bhts", q, k, preferred_element_type=jnp.float32)
        scores /= math.sqrt(self.size)
        if mask is not None:  # not -inf, or a row of nothing but padding would be NaN
            scores = jnp.where(mask[:, None, None], scores, jnp.finfo(jnp.float32).min)
        weights = jax.nn.softmax(scores).astype(x.dtype)
        return self.o_proj(jnp.einsum("bhts,bshd->bthd", weights, v).reshape(x.shape))

    def mlp(self, x: Array) -> Array:
        return self.fc2(self.activation(self.fc1(x)))
