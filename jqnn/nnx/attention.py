"""Multi-head attention."""

from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer
from jax import Array
from jax.typing import DTypeLike

from jqnn._layers import attention
from jqnn._layers.attention import Projection
from jqnn._layers.norm import require_plain
from jqnn._layers.settings import WEIGHTS, OutputsLike, SpecLike
from jqnn.nnx.base import Binary
from jqnn.nnx.weighted import LECUN, ZEROS, Kernel, copy_parameters


class MultiHeadAttention(nnx.Module):
    """`nnx.MultiHeadAttention` with quantized projections and products. It takes floats or codes.

    The arguments that are not listed are Flax's, as are the names and shapes of its parameters.

    Args:
        weights: How the four kernels are quantized.
        activations: How the input of each projection is quantized. By default that is static int8.
        products: How the two products of activations are: as `activations` by default, not at all
            for False, or as a dict says.
        outputs: How the result is quantized. By default it is float.
        numerics: The runtime whose rounding to reproduce.

    >>> options = {"weights": {"dtype": "int4"}, "activations": {"mode": "dynamic"}}
    >>> layer = MultiHeadAttention(2, 8, **options, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((1, 5, 8)), is_causal=True).shape
    (1, 5, 8)
    """

    cached_key: nnx.Cache[Array] | None
    cached_value: nnx.Cache[Array] | None
    cache_index: nnx.Cache[Array] | None

    def __init__(
        self,
        num_heads: int,
        in_features: int,
        qkv_features: int | None = None,
        out_features: int | None = None,
        num_kv_heads: int | None = None,
        in_kv_features: int | None = None,
        *,
        param_dtype: DTypeLike = jnp.float32,
        broadcast_dropout: bool = True,
        dropout_rate: float = 0.0,
        deterministic: bool | None = None,
        kernel_init: Initializer = LECUN,
        out_kernel_init: Initializer | None = None,
        bias_init: Initializer = ZEROS,
        out_bias_init: Initializer | None = None,
        use_bias: bool = True,
        decode: bool | None = None,
        normalize_qk: bool = False,
        weights: SpecLike = WEIGHTS,
        activations: SpecLike | None = None,
        products: SpecLike | bool | None = None,
        outputs: OutputsLike = None,
        numerics: str = "onnx",
        rngs: nnx.Rngs,
    ) -> None:
        width, in_kv, out = (
            in_features if n is None else n for n in (qkv_features, in_kv_features, out_features)
        )
        groups = num_heads if num_kv_heads is None else num_kv_heads
        self.num_heads, self.num_kv_heads, self.decode = num_heads, groups, bool(decode)
        self.head_dim = size = attention.head_size(width, num_heads, groups)
        own: dict[str, Any] = {"use_bias": use_bias, "param_dtype": param_dtype, "rngs": rngs}
        own |= {"weights": weights, "activations": attention.input_settings(activations)}
        own |= {"numerics": numerics, "kernel_init": kernel_init, "bias_init": bias_init}
        self.query = Kernel(Projection(num_heads), in_features, width, **own)
        self.key = Kernel(Projection(groups), in_kv, groups * size, **own)
        self.value = Kernel(Projection(groups), in_kv, groups * size, **own)
        self.query_ln, self.key_ln = (
            nnx.LayerNorm(size, use_bias=False, param_dtype=param_dtype, rngs=rngs)
            if normalize_qk
            else nnx.data(None)
            for _ in range(2)
        )
        own["kernel_init"] = out_kernel_init or kernel_init
        own["bias_init"] = out_bias_init or bias_init
        self.out = Kernel(Projection(num_heads, True), width, out, outputs=outputs, **own)
        layers = attention.product_layers(products, activations, numerics)
        self.scores, self.mix = map(nnx.data, list(map(Binary, layers)) or (None, None))
        self.dropout = nnx.Dropout(
            dropout_rate,
            broadcast_dims=(0,) if broadcast_dropout else (),
            deterministic=bool(deterministic),
            rngs=rngs if dropout_rate else None,
        )
        self.cached_key, self.cached_value, self.cache_index = (nnx.data(None) for _ in range(3))

    def __call__(
        self,
        inputs_q: Any,
        inputs_k: Any = None,
        inputs_v: Any = None,
        *,
        mask: Array | None = None,
        deterministic: bool | None = None,
        rngs: Any = None,
        sow_weights: bool = False,
        decode: bool | None = None,
        is_causal: bool = False,
    ) -> Any:
        """As Flax's. With `decode`, it takes as many positions as the cache has room for."""

        def decoded(key: Array, value: Array) -> attention.Cache | None:
            if not (self.decode if decode is None else decode):
                return None
            held: Any = self.cached_key, self.cached_value, self.cache_index
            if held[0] is None:
                raise ValueError("decode=True needs a cache: call init_cache first")
            cache = attention.appended(tuple(x[...] for x in held), key, value)
            for variable, array in zip(held, cache, strict=True):
                variable[...] = array
            return cache

        parts = attention.Parts(
            [getattr(self, name) for name in attention.PROJECTIONS],
            [each for each in (self.scores, self.mix) if each is not None],
            [each for each in (self.query_ln, self.key_ln) if each is not None],
            decoded,
            lambda w: sow_weights and self.sow(nnx.Intermediate, "attention_weights", w),
            lambda w: self.dropout(w, deterministic=deterministic, rngs=rngs),
        )
        inputs = inputs_q, inputs_k, inputs_v
        return attention.attend(parts, self.head_dim, inputs, mask, is_causal)

    def init_cache(self, input_shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> None:
        """Start an empty cache for decoding inputs of at most this shape."""
        shape = (*input_shape[:-1], self.num_kv_heads, self.head_dim)
        self.cached_key, self.cached_value = (nnx.Cache(jnp.zeros(shape, dtype)) for _ in range(2))
        self.cache_index = nnx.Cache(jnp.zeros((), jnp.int32))

    def set_view(self, decode: bool | None = None) -> None:
        """What `nnx.view` calls.

        Args:
            decode: Whether a call uses the cache.
        """
        self.decode = self.decode if decode is None else decode

    @classmethod
    def from_float(cls, layer: nnx.MultiHeadAttention, **options: Any) -> Self:
        """The trainable form of Flax's layer, which is copied without its cache."""
        require_plain("layer", layer, nnx.MultiHeadAttention)
        attention.require_usual(layer, nnx.dot_product_attention)
        fields = (*attention.FIELDS, "in_features", "num_kv_heads", "in_kv_features")
        own = {name: getattr(layer, name) for name in fields}
        made = cls(**own, **options, kernel_init=ZEROS, rngs=nnx.Rngs(0))
        for name in attention.PROJECTIONS:
            copy_parameters(getattr(layer, name), getattr(made, name), options)
        if layer.normalize_qk:
            made.query_ln, made.key_ln = nnx.clone((layer.query_ln, layer.key_ln))
        made.dropout.rngs = nnx.data(nnx.clone(layer.rngs))
        return made
