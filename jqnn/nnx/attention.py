"""Multi-head attention."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer
from jax import Array
from jax.typing import DTypeLike

from jqnn._layers import attention
from jqnn._layers.attention import Projection
from jqnn._layers.norm import require_plain
from jqnn._layers.settings import WEIGHTS, OutputsLike, Weights
from jqnn.nnx.base import Binary
from jqnn.nnx.weighted import LECUN, ZEROS, KernelModule, copy_parameters


class MultiHeadAttention(nnx.Module):
    """`nnx.MultiHeadAttention` with quantized projections and products. The softmax is float.

    Its parameters have Flax's names and shapes, so a float checkpoint fits it.

    Args:
        num_heads: The number of heads.
        in_features: The size of the queries' input.
        qkv_features: The size of all heads together. The default is the input's size.
        out_features: The size of the result. The default is the input's size.
        num_kv_heads: The number of heads of keys and values, for grouped queries.
        in_kv_features: The size of the keys' and values' input, if it is another.
        param_dtype: The type of the float parameters.
        broadcast_dropout: Whether all examples and heads share one dropout mask.
        dropout_rate: The share of the attention weights to drop.
        deterministic: Whether dropout is off.
        kernel_init: The kernels' initializer.
        out_kernel_init: Another initializer for the output projection's kernel.
        bias_init: The biases' initializer.
        out_bias_init: Another initializer for the output projection's bias.
        use_bias: Whether the projections add a bias.
        decode: Whether calls use a float cache of keys and values, as in Flax.
        normalize_qk: Whether queries and keys pass a layer norm.
        weights: How the four kernels are quantized, as in `Linear`.
        activations: How the input of each projection is quantized. The default is static int8.
        products: How the operands of the two products of activations are quantized. The default
            follows `activations`, False leaves them float, and a dict gives other settings. A
            dynamic range of the values spans all positions, including masked ones.
        outputs: How the result is quantized, as in `Linear`. The default is floats.
        numerics: The runtime whose rounding to reproduce.
        rngs: The random numbers for the initializers and for dropout.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jqnn import nnx as qnn
        >>> options = {"weights": {"dtype": "int4"}, "activations": {"mode": "dynamic"}}
        >>> layer = qnn.MultiHeadAttention(2, 8, **options, rngs=nnx.Rngs(0))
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
        weights: Weights | Mapping[str, Any] = WEIGHTS,
        activations: Mapping[str, Any] | None = None,
        products: Mapping[str, Any] | bool | None = None,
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
        self.query = KernelModule(Projection(num_heads), in_features, width, **own)
        self.key = KernelModule(Projection(groups), in_kv, groups * size, **own)
        self.value = KernelModule(Projection(groups), in_kv, groups * size, **own)
        self.query_ln, self.key_ln = (
            nnx.LayerNorm(size, use_bias=False, param_dtype=param_dtype, rngs=rngs)
            if normalize_qk
            else nnx.data(None)
            for _ in range(2)
        )
        own["kernel_init"] = out_kernel_init or kernel_init
        own["bias_init"] = out_bias_init or bias_init
        self.out = KernelModule(Projection(num_heads, True), width, out, outputs=outputs, **own)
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
        """Apply attention.

        When decoding, a call may hold several positions, such as a whole prompt. Passing the end of
        the cache is an error, or returns NaN under `jit`.

        Args:
            inputs_q: Floats or codes of shape `(*batch, length, features)`, for the queries.
            inputs_k: The input for the keys. The default is `inputs_q`.
            inputs_v: The input for the values. The default is `inputs_k`.
            mask: True where a query may see a key, broadcast to `(*batch, heads, queries, keys)`.
            deterministic: Whether dropout is off in this call.
            rngs: The random numbers for dropout in this call.
            sow_weights: Whether to record the attention weights as an intermediate.
            decode: Whether this call uses the cache.
            is_causal: Whether each query sees only the keys up to its own position.

        Returns:
            Floats of shape `(*batch, length, out_features)`, or codes if `outputs` is set.
        """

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
        """Start an empty cache for decoding.

        Args:
            input_shape: `(*batch, length, features)`, with the most positions to be decoded.
            dtype: The float type of the cache.
        """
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
        """Make the trainable form of Flax's attention layer, without its cache.

        Args:
            layer: An `nnx.MultiHeadAttention`.
            **options: The settings of quantization, such as `weights` and `outputs`.

        Returns:
            The new layer, with copies of the parameters.
        """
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
