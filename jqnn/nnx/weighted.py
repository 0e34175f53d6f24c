"""The layers with weights."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from flax import nnx
from flax.typing import Initializer
from jax import Array
from jax.typing import DTypeLike

from jqnn._layers.activations import ActivationLike
from jqnn._layers.convolution import FORWARD_FIELDS, TRANSPOSED_FIELDS, Convolution, Sizes
from jqnn._layers.layer import Layer
from jqnn._layers.norm import require_plain
from jqnn._layers.operations import Lookup, Product
from jqnn._layers.settings import OUTPUTS, WEIGHTS, OutputsLike, Weights
from jqnn.core import checks
from jqnn.nnx.base import Holder, Unary

_LECUN, _ZEROS = nnx.initializers.lecun_normal(), nnx.initializers.zeros
_EMBED = nnx.initializers.variance_scaling(1.0, "fan_in", "normal", out_axis=0)


class _Kernel(Unary):
    _flax: ClassVar[type]  # the layer that `from_float` takes
    _copied: ClassVar[tuple[str, ...]] = ()  # its fields, beyond those that every such layer has

    def __init__(
        self,
        op: Product | Convolution,
        in_features: int,
        out_features: int,
        mask: Any = None,
        *,
        use_bias: bool = True,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Initializer = _LECUN,
        bias_init: Initializer = _ZEROS,
        batch_norm: nnx.BatchNorm | None = None,
        activation: ActivationLike = None,
        weights: Weights = WEIGHTS,
        outputs: OutputsLike = OUTPUTS,
        numerics: str = "onnx",
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features = checks.integer("in_features", in_features, minimum=1)
        self.out_features = checks.integer("out_features", out_features, minimum=1)
        shape = op.weight_shape(in_features, out_features)
        if mask is not None:
            checks.shape("mask", jnp.asarray(mask), shape)
        params = {"kernel": nnx.Param(kernel_init(rngs.params(), shape, param_dtype))}
        if use_bias:
            params["bias"] = nnx.Param(bias_init(rngs.params(), (out_features,), param_dtype))
        layer = Layer.of(op, outputs, numerics, activation, weights, batch_norm)
        super().__init__(layer, params, out_features, mask, batch_norm)

    @classmethod
    def from_float(
        cls, layer: Any, batch_norm: nnx.BatchNorm | None = None, **options: Any
    ) -> Self:
        """The trainable form of Flax's layer and the BatchNorm after it. Both are copied."""
        fields = ("in_features", "out_features", "use_bias", *cls._copied)
        own = {"batch_norm": batch_norm and nnx.clone(batch_norm), "kernel_init": _ZEROS}
        return _copy(cls, layer, cls._flax, fields, **options, **own)


class Linear(_Kernel):
    """`activation(batch_norm(inputs @ kernel + bias))`, on quantized inputs.

    Args:
        **options: `rngs`, `use_bias`, `param_dtype`, `kernel_init` and `bias_init`, as in Flax, and
            these, which `Conv` and `ConvTranspose` also take.
        batch_norm: An `nnx.BatchNorm` that follows the product, and is folded into the weights.
        activation: A name, a pair such as `("leaky_relu", 0.1)`, or an elementwise function. It
            comes before the only rounding.
        weights: How the kernel is quantized.
        outputs: How the result is quantized: an `Outputs`, a fixed `QParams`, or None for floats.
        numerics: The runtime whose rounding to reproduce.
    """

    _flax = nnx.Linear

    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(Product(), in_features, out_features, None, **options)


class Conv(_Kernel):
    """`nnx.Conv` on quantized inputs, with any number of spatial axes. `Linear` has the options."""

    _flax = nnx.Conv
    _copied = (*FORWARD_FIELDS, "mask")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Sizes,
        strides: Sizes = 1,
        *,
        padding: Any = "SAME",
        input_dilation: Sizes = 1,
        kernel_dilation: Sizes = 1,
        feature_group_count: int = 1,
        mask: Array | None = None,
        **options: Any,
    ) -> None:
        op = Convolution.forward(
            kernel_size, strides, padding, input_dilation, kernel_dilation, feature_group_count
        )
        super().__init__(op, in_features, out_features, mask, **options)


class ConvTranspose(_Kernel):
    """`nnx.ConvTranspose` on quantized inputs. `Linear` has the options."""

    _flax = nnx.ConvTranspose
    _copied = (*TRANSPOSED_FIELDS, "mask")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: Sizes,
        strides: Sizes = None,
        *,
        padding: Any = "SAME",
        kernel_dilation: Sizes = None,
        transpose_kernel: bool = False,
        mask: Array | None = None,
        **options: Any,
    ) -> None:
        op = Convolution.transposed(
            kernel_size, strides, padding, kernel_dilation, transpose_kernel
        )
        super().__init__(op, in_features, out_features, mask, **options)


class Embed(Holder):
    """`nnx.Embed` with a quantized table. See `Linear` for `weights`, `outputs` and `numerics`."""

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        param_dtype: DTypeLike = jnp.float32,
        embedding_init: Initializer = _EMBED,
        weights: Weights = WEIGHTS,
        outputs: OutputsLike = OUTPUTS,
        numerics: str = "onnx",
        rngs: nnx.Rngs,
    ) -> None:
        self.num_embeddings = checks.integer("num_embeddings", num_embeddings, minimum=1)
        self.features = checks.integer("features", features, minimum=1)
        table = embedding_init(rngs.params(), (num_embeddings, features), param_dtype)
        layer = Layer.of(Lookup(num_embeddings), outputs, numerics, weights=weights)
        super().__init__(layer, {"embedding": nnx.Param(table)}, num_embeddings)

    def __call__(self, inputs: Any) -> Any:
        """The rows at the integers `inputs`. A traced one past the table gives NaN as a float."""
        return self._apply(inputs)

    def attend(self, query: Any) -> Array:
        """The float product of a quantized `query` with each row of the same table."""
        return self._apply(query, layer=self._layer.attending())

    @classmethod
    def from_float(cls, layer: nnx.Embed, **options: Any) -> Self:
        """The trainable form of Flax's layer, which is copied."""
        fields = ("num_embeddings", "features")
        return _copy(cls, layer, nnx.Embed, fields, **options, embedding_init=_ZEROS)


def _copy(cls: type, layer: Any, kind: type, fields: Sequence[str], **options: Any) -> Any:
    """A `cls` with the `fields` and the parameters of `layer`, which is Flax's `kind`."""
    require_plain("layer", layer, kind)
    for name in options.keys() & {"param_dtype", "bias_init"}:
        raise TypeError(f"from_float copies the layer's parameters, so it takes no {name}")
    made = cls(**{name: getattr(layer, name) for name in fields}, **options, rngs=nnx.Rngs(0))
    for name in ("kernel", "bias", "embedding"):
        if hasattr(made, name):
            param, shape = getattr(layer, name), getattr(made, name).shape
            meaning = f"{shape} (for a stack of layers, use nnx.vmap)"
            checks.shape(f"layer.{name}", param[...], shape, meaning)
            setattr(made, name, nnx.clone(param))
    return made
