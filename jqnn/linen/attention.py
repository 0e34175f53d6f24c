"""Multi-head attention."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp
from flax import linen as nn
from flax.typing import Initializer
from jax import Array
from jax.typing import DTypeLike

from jqnn._layers import attention
from jqnn._layers.layer import LayerConfig
from jqnn._layers.norm import require_plain
from jqnn._layers.settings import WEIGHTS, OutputsLike, Weights
from jqnn.linen.base import (
    QuantizedModule,
    Variables,
    bound_variables,
    initial_variables,
    is_converting,
)
from jqnn.linen.weighted import KernelModule

_PRODUCTS = ("scores", "mix")


class _ProjectionModule(KernelModule):
    features: int
    heads: int
    joins_heads: bool = False

    _op = attention.Projection
    _op_fields = ("heads", "joins_heads")


class _ProductModule(QuantizedModule):
    layer: LayerConfig

    def __call__(self, a: Array, b: Array) -> Array:
        return self._apply(self.layer, a, b)


class MultiHeadAttention(nn.Module):
    """`nn.MultiHeadAttention` with quantized projections and products. The softmax is float.

    Its parameters have Flax's names and shapes, so a float checkpoint fits it.

    Attributes:
        num_heads: The number of heads.
        qkv_features: The size of all heads together. The default is the input's size.
        out_features: The size of the result. The default is the input's size.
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
        weights: How the four kernels are quantized, as in `Dense`.
        activations: How the input of each projection is quantized. The default is static int8.
        products: How the operands of the two products of activations are quantized. The default
            follows `activations`, False leaves them float, and a dict gives other settings. A
            dynamic range of the values spans all positions, including masked ones.
        outputs: How the result is quantized, as in `Dense`. The default is floats.
        numerics: The runtime whose rounding to reproduce.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jqnn import linen as qnn
        >>> options = {"weights": {"dtype": "int4"}, "activations": {"mode": "dynamic"}}
        >>> layer = qnn.MultiHeadAttention(2, **options)
        >>> layer.init_with_output(jax.random.key(0), jnp.ones((1, 5, 8)))[0].shape
        (1, 5, 8)
    """

    num_heads: int
    _: dataclasses.KW_ONLY
    param_dtype: DTypeLike = jnp.float32
    qkv_features: int | None = None
    out_features: int | None = None
    broadcast_dropout: bool = True
    dropout_rate: float = 0.0
    deterministic: bool | None = None
    kernel_init: Initializer = nn.initializers.lecun_normal()
    out_kernel_init: Initializer | None = None
    bias_init: Initializer = nn.initializers.zeros
    out_bias_init: Initializer | None = None
    use_bias: bool = True
    decode: bool = False
    normalize_qk: bool = False
    weights: Weights | Mapping[str, Any] = WEIGHTS
    activations: Mapping[str, Any] | None = None
    products: Mapping[str, Any] | bool | None = None
    outputs: OutputsLike = None
    numerics: str = "onnx"

    @nn.compact
    def __call__(
        self,
        inputs_q: Any,
        inputs_k: Any = None,
        inputs_v: Any = None,
        *,
        mask: Array | None = None,
        deterministic: bool | None = None,
        dropout_rng: Array | None = None,
        sow_weights: bool = False,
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
            dropout_rng: The random key for dropout in this call.
            sow_weights: Whether to record the attention weights as an intermediate.
            is_causal: Whether each query sees only the keys up to its own position.

        Returns:
            Floats of shape `(*batch, length, out_features)`, or codes if `outputs` is set.
        """
        width, out = (
            inputs_q.shape[-1] if n is None else n for n in (self.qkv_features, self.out_features)
        )
        size = attention.head_size(width, self.num_heads, self.num_heads)
        layers = attention.product_layers(self.products, self.activations, self.numerics)
        norms = ("query_ln", "key_ln") if self.normalize_qk else ()

        def dropout(weights: Array) -> Array:
            if not self.dropout_rate:
                return weights
            is_off = nn.merge_param("deterministic", self.deterministic, deterministic)
            key = self.make_rng("dropout") if dropout_rng is None and not is_off else dropout_rng
            shared = (0,) if self.broadcast_dropout else ()
            return nn.Dropout(self.dropout_rate, shared, is_off)(weights, rng=key)

        parts = attention.Parts(
            self._projections(width, out),
            [
                _ProductModule(layer, name=name)
                for name, layer in zip(_PRODUCTS, layers, strict=False)
            ],
            [nn.LayerNorm(use_bias=False, param_dtype=self.param_dtype, name=n) for n in norms],
            self._decoded,
            lambda w: sow_weights and self.sow("intermediates", "attention_weights", w),
            dropout,
        )
        return attention.attend(parts, size, (inputs_q, inputs_k, inputs_v), mask, is_causal)

    @classmethod
    def from_float(cls, layer: Any, **options: Any) -> tuple[Self, Variables]:
        """Make the trainable form of Flax's attention layer.

        Args:
            layer: An `nn.MultiHeadAttention`, bound to its variables.
            **options: The settings of quantization, such as `weights` and `outputs`.

        Returns:
            The new module and its variables.
        """
        is_short = type(layer) is nn.MultiHeadAttention
        require_plain("layer", layer, type(layer) if is_short else nn.MultiHeadDotProductAttention)
        attention.require_usual(layer, nn.dot_product_attention)
        own = {name: getattr(layer, name) for name in (*attention.FIELDS, "param_dtype")}
        made, variables = cls(**own, **options, parent=None), bound_variables("layer", layer)
        params = variables["params"]
        shapes = [nn.unbox(params[name]["kernel"]).shape for name in attention.PROJECTIONS]
        modules = made._projections(shapes[0][1] * shapes[0][2], shapes[3][2], parent=None)
        layers = {m.name: m._layer(shape) for m, shape in zip(modules, shapes, strict=True)}
        products = attention.product_layers(made.products, made.activations, made.numerics)
        for name, each in (layers | dict(zip(_PRODUCTS, products, strict=False))).items():
            for collection, arrays in initial_variables(each, params.get(name, {})).items():
                variables.setdefault(collection, {})[name] = arrays
        return made, variables

    @nn.nowrap
    def _projections(self, width: int, out: int, **own: Any) -> list[_ProjectionModule]:
        shared = ("use_bias", "param_dtype", "kernel_init", "bias_init", "weights", "numerics")
        own |= {name: getattr(self, name) for name in shared}
        own["activations"] = attention.input_settings(self.activations)
        names, heads = attention.PROJECTIONS[:3], self.num_heads
        firsts = [_ProjectionModule(width, heads, **own, name=name) for name in names]
        own["kernel_init"] = self.out_kernel_init or self.kernel_init
        own["bias_init"] = self.out_bias_init or self.bias_init
        return [
            *firsts,
            _ProjectionModule(out, heads, True, **own, outputs=self.outputs, name="out"),
        ]

    @nn.nowrap
    def _decoded(self, key: Array, value: Array) -> attention.Cache | None:
        """As in Flax, the first call makes the cache, with the length of its input."""
        if not self.decode:
            return None
        firsts = {"cached_key": key, "cached_value": value, "cache_index": jnp.int32(0)}
        is_ready = self.has_variable("cache", "cache_index")
        held: Any = [self.variable("cache", name, jnp.zeros_like, x) for name, x in firsts.items()]
        if not is_ready:
            return None
        cache = attention.appended(tuple(x.value for x in held), key, value)
        # `to_integer` runs the model only to find its layers.
        for variable, array in zip(held, cache, strict=True) if not is_converting(self) else ():
            variable.value = array
        return cache
