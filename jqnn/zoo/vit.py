"""The Vision Transformer (Dosovitskiy et al., 2020) in Flax NNX."""

import functools

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from jqnn.data.pictures import Preprocessing
from jqnn.zoo.encoder import EncoderBlock
from jqnn.zoo.transformer import normalized, on_codes


class ViT(nnx.Module):
    """The Vision Transformer image classifier. The defaults are those of ViT-B/16.

    `load` reads checkpoints whose `model_type` is `vit`. Their preprocessing resizes the whole
    picture to the model's size, and one that crops or pads is refused. Without a
    `preprocessor_config.json`, pixels are scaled to the range from -1 to 1.

    Args:
        size: The side of a picture, or its height and width.
        patch: The side of a patch, or its height and width.
        channels: The number of channels of a picture.
        width: The size of the hidden states.
        hidden: The inner size of each MLP.
        depth: The number of transformer blocks.
        heads: The number of attention heads.
        num_classes: The number of classes. With 0, the model returns the last hidden states.
        activation: The MLP's activation: "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh",
            "quick_gelu", "relu", "silu" or "swish".
        qkv_bias: Whether the query, key and value layers have a bias.
        epsilon: The epsilon of the normalization layers.
        dtype: The type of the weights and activations. Normalization is always float32.
        preprocessing: How a picture becomes its input. It is kept as an attribute.
        rngs: The random streams that initialize the weights.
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
            EncoderBlock(width, hidden, heads, activation, linear, norm, qkv_bias)
            for _ in range(depth)
        )
        self.norm, self.classifier = norm(), linear(width, num_classes) if num_classes else None

    def __call__(self, x: Array) -> Array:
        """Classify a batch of pictures.

        Args:
            x: Preprocessed pictures of shape `(batch, size, size, channels)`.

        Returns:
            Float32 logits of shape `(batch, num_classes)`. With no classes, the hidden states of
            shape `(batch, 1 + patches, width)`.
        """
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
