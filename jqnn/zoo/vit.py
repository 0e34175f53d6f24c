"""The Vision Transformer (Dosovitskiy et al., 2020) in Flax NNX."""

import functools

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jqnn.data.pictures import Preprocessing
from jqnn.zoo.decoder import normalized, on_codes
from jqnn.zoo.encoder import Block


class ViT(nnx.Module):
    """Pictures of shape `(batch, size, size, channels)` to logits. The defaults are ViT-B/16's.

    Args:
        size, patch: A side, or a height and a width.
        num_classes: With 0, the result is the last hidden states, `(batch, 1 + patches, width)`.
    """

    def __init__(
        self,
        *,
        size: int | tuple[int, int] = 224,
        patch: int | tuple[int, int] = 16,
        channels: int = 3,
        width: int = 768,
        hidden: int = 3072,
        depth: int = 12,
        heads: int = 12,
        num_classes: int = 1000,
        activation: str = "gelu",
        qkv_bias: bool = True,
        epsilon: float = 1e-12,
        dtype: DTypeLike = jnp.float32,
        preprocessing: Preprocessing | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        sides, window = (tuple(np.broadcast_to(each, 2).tolist()) for each in (size, patch))
        self.shape, self.preprocessing = (*sides, channels), preprocessing
        linear = functools.partial(nnx.Linear, param_dtype=dtype, rngs=rngs)
        norm = functools.partial(nnx.LayerNorm, width, epsilon=epsilon, rngs=rngs)
        self.patches = nnx.Conv(
            channels, width, window, window, padding="VALID", param_dtype=dtype, rngs=rngs
        )
        self.cls_token, self.position_embeddings = (
            nnx.Param(nnx.initializers.normal(0.02)(rngs.params(), (1, tokens, width), dtype))
            for tokens in (1, (sides[0] // window[0]) * (sides[1] // window[1]) + 1)
        )
        self.blocks = nnx.List(
            Block(width, hidden, heads, activation, linear, norm, qkv_bias) for _ in range(depth)
        )
        self.norm, self.classifier = norm(), linear(width, num_classes) if num_classes else None

    def __call__(self, x: Array) -> Array:
        if x.shape[1:] != self.shape:
            raise ValueError(f"x must be (batch, {str(self.shape)[1:]}, got {x.shape}")
        return self._outputs(x)

    @on_codes
    def _outputs(self, x: Array) -> Array:
        first, positions = self.cls_token[...], self.position_embeddings[...]
        batch, (_, tokens, width) = x.shape[0], positions.shape
        x = self.patches(x.astype(first.dtype)).reshape(batch, tokens - 1, width)
        x = jnp.concatenate([jnp.broadcast_to(first, (batch, 1, width)), x], axis=1) + positions
        for block in self.blocks:
            x = x + block.attention(normalized(block.norm1, x))
            x = x + block.mlp(normalized(block.norm2, x))
        if self.classifier is None:
            return normalized(self.norm, x).astype(jnp.float32)
        return self.classifier(normalized(self.norm, x[:, 0])).astype(jnp.float32)
