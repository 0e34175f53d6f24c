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
from jqnn._layers.layer import LayerConfig
from jqnn._layers.norm import require_plain
from jqnn._layers.operations import DenseProduct, Lookup
from jqnn._layers.settings import OUTPUTS, WEIGHTS, OutputsLike, Weights
from jqnn.core import checks
from jqnn.nnx.base import QuantizedModule, Unary

LECUN, ZEROS = nnx.initializers.lecun_normal(), nnx.initializers.zeros
_EMBED = nnx.initializers.variance_scaling(1.0, "fan_in", "normal", out_axis=0)


class KernelModule(Unary):
    """The base class of linear layers and convolutions."""

    _flax: ClassVar[type]  # the layer that `from_float` takes
    _copied: ClassVar[tuple[str, ...]] = ()  # its fields, beyond those that every such layer has

    def __init__(
        self,
        op: DenseProduct | Convolution,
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
        weights: Weights | Mapping[str, Any] = WEIGHTS,
        activations: Mapping[str, Any] | None = None,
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
        layer = LayerConfig.of(op, outputs, numerics, activation, shape=shape, **own)
        first = {"kernel": op.initializer(kernel_init)(rngs.params(), shape, param_dtype)}
        if use_bias:
            init = op.initializer(bias_init)
            first["bias"] = init(rngs.params(), op.bias_shape(out_features), param_dtype)
        super().__init__(layer, {name: nnx.Param(x) for name, x in first.items()}, mask, batch_norm)

    @classmethod
    def from_float(
        cls, layer: Any, batch_norm: nnx.BatchNorm | None = None, **options: Any
    ) -> Self:
        """Make the trainable form of a float Flax layer.

        Args:
            layer: Flax's layer of the same kind.
                A subclass, or a layer with its own product, is refused.
            batch_norm: The `BatchNorm` that follows it.
            **options: `activation` and the settings of quantization, such as `weights`.

        Returns:
            The new layer, with copies of the parameters.
        """
        fields = ("in_features", "out_features", "use_bias", *cls._copied)
        own = {"batch_norm": batch_norm and nnx.clone(batch_norm), "kernel_init": ZEROS}
        return _copy(cls, layer, cls._flax, fields, **options, **own)


class Linear(KernelModule):
    """A quantized `nnx.Linear`, which computes `activation(batch_norm(inputs @ kernel + bias))`.

    It computes in float32 and int32, so it takes no `dtype`, `precision` or `dot_general`. With
    static 8-bit codes and no blocks, an output may sum at most 33,025 products, so that int32
    cannot overflow. The integer form keeps a float32 bias, which the op rounds.

    Args:
        in_features: The number of input features.
        out_features: The number of output features.
        **options: The keyword arguments below.

    Keyword Args:
        rngs (nnx.Rngs): The random numbers for the initializers. It is required.
        use_bias (bool): Whether to add a bias.
        param_dtype (DTypeLike): The type of the float parameters.
        kernel_init (Initializer): The kernel's initializer.
        bias_init (Initializer): The bias's initializer.
        batch_norm (BatchNorm | None): Flax's `BatchNorm`, to follow the product. The weights are
            rounded with its running statistics folded in, as they are in the integer form.
        activation (str | tuple | Callable | None): A name such as "relu", a pair such as
            `("leaky_relu", 0.1)`, or an elementwise function. It comes before the result is
            rounded. At a kink, a named one has PyTorch's derivative.
        weights (Weights | dict): How the kernel is quantized: a `Weights`, or a dict like a
            recipe's `weights`. The default is int8 per channel.
        activations (dict | None): How the input is quantized, as a dict like a recipe's
            `activations`. Its `mode` is "static", "dynamic" or "float". With it, the layer takes
            floats. Without it, the layer takes the codes of the layer before.
        outputs (Outputs | dict | QParams | None): How the result is quantized: an `Outputs` or a
            dict with its keys, a fixed `QParams`, or None for floats. The default is int8 codes, or
            floats if the layer has `activations`.
        numerics (str): The runtime whose rounding to reproduce, such as "onnx" or "litert".

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jqnn import nnx as qnn
        >>> layer = qnn.Linear(4, 2, weights={"bits": 4}, outputs=None, rngs=nnx.Rngs(0))
        >>> model, x = nnx.Sequential(qnn.Quantize(), layer), jnp.ones((3, 4))
        >>> model(x).shape  # in training mode, this also observes the input's range
        (3, 2)
        >>> qnn.to_integer(model).layers[1].kernel.dtype
        dtype('int8')
    """

    _flax = nnx.Linear

    def __init__(self, in_features: int, out_features: int, **options: Any) -> None:
        super().__init__(DenseProduct(), in_features, out_features, None, **options)


class Conv(KernelModule):
    """A quantized `nnx.Conv`, with channels last and any number of spatial axes.

    Args:
        in_features: The number of input channels.
        out_features: The number of output channels.
        kernel_size: The window's size along each spatial axis. One number means one axis.
        strides: The step along each spatial axis.
        padding: "SAME", "VALID", "CIRCULAR", "REFLECT", "CAUSAL", or the amounts, as in Flax.
        input_dilation: The spacing of the input's values.
        kernel_dilation: The spacing of the kernel's values.
        feature_group_count: The number of groups into which the channels are split.
        mask: An array of the kernel's shape, which multiplies it.
        **options: `rngs` and the other keyword arguments of `Linear`, such as `weights`,
            `batch_norm` and `activation`.
    """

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


class ConvTranspose(KernelModule):
    """A quantized `nnx.ConvTranspose`.

    Args:
        in_features: The number of input channels.
        out_features: The number of output channels.
        kernel_size: The window's size along each spatial axis. One number means one axis.
        strides: The factor of upsampling along each spatial axis.
        padding: "SAME", "VALID", "CIRCULAR", or the amounts, as in Flax.
        kernel_dilation: The spacing of the kernel's values.
        transpose_kernel: Whether to flip the kernel's window and swap its channel axes.
        mask: An array of the kernel's shape, which multiplies it.
        **options: `rngs` and the other keyword arguments of `Linear`, such as `weights`,
            `batch_norm` and `activation`.
    """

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


class Embed(QuantizedModule):
    """A quantized `nnx.Embed`, by default with a scale for each row of its table.

    Args:
        num_embeddings: The number of rows.
        features: The size of each row.
        param_dtype: The type of the float table.
        embedding_init: The table's initializer.
        weights: How the table is quantized, as in `Linear`.
        activations: How the input of `attend` is quantized, as in `Linear`.
        outputs: How the result is quantized, as in `Linear`.
        numerics: The runtime whose rounding to reproduce.
        rngs: The random numbers for the initializers.
    """

    def __init__(
        self,
        num_embeddings: int,
        features: int,
        *,
        param_dtype: DTypeLike = jnp.float32,
        embedding_init: Initializer = _EMBED,
        weights: Weights | Mapping[str, Any] = WEIGHTS,
        activations: Mapping[str, Any] | None = None,
        outputs: OutputsLike = OUTPUTS,
        numerics: str = "onnx",
        rngs: nnx.Rngs,
    ) -> None:
        self.num_embeddings = checks.integer("num_embeddings", num_embeddings, minimum=1)
        self.features = checks.integer("features", features, minimum=1)
        table = embedding_init(rngs.params(), (num_embeddings, features), param_dtype)
        own: dict[str, Any] = {"weights": weights, "activations": activations}
        layer = LayerConfig.of(Lookup(num_embeddings), outputs, numerics, shape=table.shape, **own)
        super().__init__(layer, {"embedding": nnx.Param(table)})

    def __call__(self, inputs: Any) -> Any:
        """Look up rows of the table.

        Args:
            inputs: Integer indices. One outside the table is an error. If it is traced, its row
                is NaN, or the nearest row where the integer form returns codes.

        Returns:
            The rows as codes, or as floats if `outputs` is None.
        """
        return self._apply(inputs)

    def attend(self, query: Any) -> Array:
        """Multiply by the transposed table, as an output layer with tied weights does.

        Args:
            query: Codes, or floats if the layer has `activations`. Its last size is `features`.

        Returns:
            Floats, with one score for each row of the table.
        """
        return self._apply(query, layer=self._layer.attending())

    @classmethod
    def from_float(cls, layer: nnx.Embed, **options: Any) -> Self:
        """Make the trainable form of a float Flax layer.

        Args:
            layer: An `nnx.Embed`.
            **options: The settings of quantization, such as `weights` and `outputs`.

        Returns:
            The new layer, with copies of the parameters.
        """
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
