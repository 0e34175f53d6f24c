"""The layers with weights."""

from collections.abc import Mapping, Sequence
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
from jqnn._layers.settings import OUTPUTS, WEIGHTS, OutputsLike, SpecLike
from jqnn.core import checks
from jqnn.nnx.base import Holder, Unary

LECUN, ZEROS = nnx.initializers.lecun_normal(), nnx.initializers.zeros
_EMBED = nnx.initializers.variance_scaling(1.0, "fan_in", "normal", out_axis=0)


class Kernel(Unary):
    """A layer with a kernel."""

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
        kernel_init: Initializer = LECUN,
        bias_init: Initializer = ZEROS,
        batch_norm: nnx.BatchNorm | None = None,
        activation: ActivationLike = None,
        weights: SpecLike = WEIGHTS,
        activations: SpecLike | None = None,
        outputs: OutputsLike = OUTPUTS,
        numerics: str = "onnx",
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features = checks.integer("in_features", in_features, minimum=1)
        self.out_features = checks.integer("out_features", out_features, minimum=1)
        shape = op.weight_shape(in_features, out_features)
        if mask is not None:
            checks.shape("mask", jnp.asarray(mask), shape)
        own = {"weights": weights, "activations": activations, "batch_norm": batch_norm}
        layer = Layer.of(op, outputs, numerics, activation, shape=shape, **own)
        first = {"kernel": op.initializer(kernel_init)(rngs.params(), shape, param_dtype)}
        if use_bias:
            init = op.initializer(bias_init)
            first["bias"] = init(rngs.params(), op.bias_shape(out_features), param_dtype)
        super().__init__(layer, {name: nnx.Param(x) for name, x in first.items()}, mask, batch_norm)

    @classmethod
    def from_float(
        cls, layer: Any, batch_norm: nnx.BatchNorm | None = None, **options: Any
    ) -> Self:
        """The trainable form of Flax's layer and the BatchNorm after it. Both are copied."""
        fields = ("in_features", "out_features", "use_bias", *cls._copied)
        own = {"batch_norm": batch_norm and nnx.clone(batch_norm), "kernel_init": ZEROS}
        return _copy(cls, layer, cls._flax, fields, **options, **own)


class Linear(Kernel):
    """`activation(batch_norm(inputs @ kernel + bias))`, with quantized weights.

    Args:
        **options: `rngs`, `use_bias`, `param_dtype`, `kernel_init` and `bias_init`, as in Flax, and
            these, which `Conv` and `ConvTranspose` also take.
        batch_norm: An `nnx.BatchNorm` that follows the product, and is folded into the weights.
        activation: A name, a pair such as `("leaky_relu", 0.1)`, or an elementwise function. It
            comes before the only rounding.
        weights: How the kernel is quantized: a `Weights`, or a recipe's `weights` as a dict.
        activations: How the input is, as a recipe's `activations`. With it the layer takes floats,
            and by default gives floats. Without it the layer takes codes.
        outputs: How the result is: an `Outputs` or its dict, a fixed `QParams`, or None for floats.
        numerics: The runtime whose rounding to reproduce.
    """

    _flax = nnx.Linear

    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(Product(), in_features, out_features, None, **options)


class Conv(Kernel):
    """A quantized `nnx.Conv`, with any number of spatial axes. `Linear` has the options."""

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


class ConvTranspose(Kernel):
    """A quantized `nnx.ConvTranspose`. `Linear` has the options."""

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
    """`nnx.Embed` with a quantized table. See `Linear`. Its `activations` are for `attend`."""

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        param_dtype: DTypeLike = jnp.float32,
        embedding_init: Initializer = _EMBED,
        weights: SpecLike = WEIGHTS,
        activations: SpecLike | None = None,
        outputs: OutputsLike = OUTPUTS,
        numerics: str = "onnx",
        rngs: nnx.Rngs,
    ) -> None:
        self.num_embeddings = checks.integer("num_embeddings", num_embeddings, minimum=1)
        self.features = checks.integer("features", features, minimum=1)
        table = embedding_init(rngs.params(), (num_embeddings, features), param_dtype)
        own: dict[str, Any] = {"weights": weights, "activations": activations}
        layer = Layer.of(Lookup(num_embeddings), outputs, numerics, shape=table.shape, **own)
        super().__init__(layer, {"embedding": nnx.Param(table)})

    def __call__(self, inputs: Any) -> Any:
        """The rows at the integers `inputs`. A traced one past the table gives NaN as a float."""
        return self._apply(inputs)

    def attend(self, query: Any) -> Array:
        """The float product of `query` with each row of the same table."""
        return self._apply(query, layer=self._layer.attending())

    @classmethod
    def from_float(cls, layer: nnx.Embed, **options: Any) -> Self:
        """The trainable form of Flax's layer, which is copied."""
        fields = ("num_embeddings", "features")
        return _copy(cls, layer, nnx.Embed, fields, **options, embedding_init=ZEROS)


def _copy(cls: type, layer: Any, kind: type, fields: Sequence[str], **options: Any) -> Any:
    """A `cls` with the `fields` and the parameters of `layer`, which is Flax's `kind`."""
    require_plain("layer", layer, kind)
    made = cls(**{name: getattr(layer, name) for name in fields}, **options, rngs=nnx.Rngs(0))
    return copy_parameters(layer, made, options)


def copy_parameters(layer: Any, made: Any, options: Mapping[str, Any]) -> Any:
    """`made`, with the parameters of Flax's `layer`. `options` are those of `from_float`."""
    for name in options.keys() & {"param_dtype", "bias_init", "out_kernel_init", "out_bias_init"}:
        raise TypeError(f"from_float copies the layer's parameters, so it takes no {name}")
    for name in ("kernel", "bias", "embedding"):
        if hasattr(made, name):
            param, shape = getattr(layer, name), getattr(made, name).shape
            meaning = f"{shape} (for a stack of layers, use nnx.vmap)"
            checks.shape(f"layer.{name}", param[...], shape, meaning)
            setattr(made, name, nnx.clone(param))
    return made
