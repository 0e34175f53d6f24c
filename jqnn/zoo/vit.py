"""The Vision Transformer (Dosovitskiy et al., 2020) in Flax NNX."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jqnn.data.pictures import Preprocessing
from jqnn.zoo.decoder import DEFAULT_RECIPE, head_size, normalized, split_heads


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

    def __call__(self, x: Array) -> Array:
        y = normalized(self.norm1, x)
        q, k, v = (split_heads(f(y), self.size) for f in (self.q_proj, self.k_proj, self.v_proj))
        scores = jnp.einsum("bthd,bshd->bhts", q, k, preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(scores / math.sqrt(self.size)).astype(x.dtype)
        x = x + self.o_proj(jnp.einsum("bhts,bshd->bthd", weights, v).reshape(x.shape))
        return x + self.fc2(nnx.gelu(self.fc1(normalized(self.norm2, x)), approximate=False))


class ViT(nnx.Module):
    """Pictures of shape `(batch, size, size, 3)` to logits. The defaults are ViT-B/16's."""

    default_recipe = DEFAULT_RECIPE

    def __init__(
        self,
        *,
        size: int = 224,
        patch: int = 16,
        width: int = 768,
        hidden: int = 3072,
        depth: int = 12,
        heads: int = 12,
        num_classes: int = 1000,
        epsilon: float = 1e-12,
        dtype: DTypeLike = jnp.float32,
        preprocessing: Preprocessing | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.size, self.preprocessing = size, preprocessing
        linear = functools.partial(nnx.Linear, param_dtype=dtype, rngs=rngs)
        norm = functools.partial(nnx.LayerNorm, width, epsilon=epsilon, rngs=rngs)
        self.patches = nnx.Conv(
            3, width, (patch, patch), patch, padding="VALID", param_dtype=dtype, rngs=rngs
        )
        self.cls_token, self.position_embeddings = (
            nnx.Param(nnx.initializers.normal(0.02)(rngs.params(), (1, tokens, width), dtype))
            for tokens in (1, (size // patch) ** 2 + 1)
        )
        self.blocks = nnx.List(
            Block(width, hidden, head_size(width, heads), linear, norm) for _ in range(depth)
        )
        self.norm, self.classifier = norm(), linear(width, num_classes)

    def __call__(self, x: Array) -> Array:
        if x.shape[1:] != (self.size, self.size, 3):
            raise ValueError(f"x must be (batch, {self.size}, {self.size}, 3), got {x.shape}")
        first, positions = self.cls_token[...], self.position_embeddings[...]
        batch, (_, tokens, width) = x.shape[0], positions.shape
        x = self.patches(x.astype(first.dtype)).reshape(batch, tokens - 1, width)
        x = jnp.concatenate([jnp.broadcast_to(first, (batch, 1, width)), x], axis=1) + positions
        for block in self.blocks:
            x = block(x)
        return self.classifier(normalized(self.norm, x[:, 0])).astype(jnp.float32)
