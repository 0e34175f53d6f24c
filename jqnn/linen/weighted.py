"""The layers with weights."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax.typing import Initializer
from jax import Array
from jax.typing import DTypeLike

from jqnn._layers.activations import ActivationLike
from jqnn._layers.convolution import FORWARD_FIELDS, TRANSPOSED_FIELDS, Convolution, Sizes
from jqnn._layers.layer import LayerConfig
from jqnn._layers.norm import require_foldable, require_plain
from jqnn._layers.operations import DenseProduct, Lookup, Shape
from jqnn._layers.settings import WEIGHTS, Weights
from jqnn.core import checks
from jqnn.linen.base import QuantizedModule, Variables, bound_variables, initial_variables


class KernelModule(QuantizedModule, kw_only=True):
    """The base class of linear layers and convolutions."""

    use_bias: bool = True
    param_dtype: DTypeLike = jnp.float32
    kernel_init: Initializer = nn.initializers.lecun_normal()
    bias_init: Initializer = nn.initializers.zeros
    batch_norm: nn.BatchNorm | None = None
    activation: ActivationLike = None
    weights: Weights | Mapping[str, Any] = WEIGHTS
    activations: Mapping[str, Any] | None = None

    _flax: ClassVar[type]  # the layer that `from_float` takes
    _op: ClassVar[Callable[..., DenseProduct | Convolution]]
    _op_fields: ClassVar[tuple[str, ...]] = ()  # its arguments, which are fields of Flax's too

    def __call__(self, inputs: Any, use_running_average: bool | None = None) -> Any:
        """Apply the layer.

        Args:
            inputs: The codes of another layer, or floats if this one has `activations`.
            use_running_average: The mode of `batch_norm`, unless that has its own.

        Returns:
            Codes, or floats if `outputs` is None. Codes are a `QTensor` in the integer form, and a
            `FakeQTensor` in the trainable one.
        """
        op, features = self._operation(), checks.integer("features", self.features, minimum=1)
        shape = np.shape(inputs)
        if not shape:
            raise ValueError(f"inputs must have an axis of features, got {checks.brief(inputs)}")
        layer = self._layer(op.weight_shape(shape[-1], features))
        params = {"kernel": (op.initializer(self.kernel_init), layer.shape, self.param_dtype)}
        if self.use_bias:
            init = op.initializer(self.bias_init)
            params["bias"] = (init, op.bias_shape(features), self.param_dtype)
        return self._apply(
            *(layer, inputs),
            params=params,
            mask=getattr(self, "mask", None),
            batch_norm=self.batch_norm,
            use_running_average=use_running_average,
        )

    @classmethod
    def from_float(
        cls, layer: Any, batch_norm: nn.BatchNorm | None = None, **options: Any
    ) -> tuple[Self, Variables]:
        """Make the trainable form of a float Flax layer.

        Args:
            layer: Flax's layer of the same kind, bound to its variables.
                A subclass, or a layer with its own product, is refused.
            batch_norm: The `BatchNorm` that follows it, bound to its variables.
            **options: `activation` and the settings of quantization, such as `weights`.

        Returns:
            The new module and its variables.
        """
        require_plain("layer", layer, cls._flax)
        require_foldable(batch_norm, nn.BatchNorm)
        names = ("features", "use_bias", "param_dtype", "mask", *cls._op_fields)
        made = cls(
            **{name: getattr(layer, name) for name in names if hasattr(layer, name)},
            **options,
            batch_norm=batch_norm and batch_norm.copy(parent=None),
            parent=None,
        )
        params = bound_variables("layer", layer)["params"]
        variables = initial_variables(made._layer(nn.unbox(params["kernel"]).shape), params)
        if batch_norm is not None:
            for collection, arrays in bound_variables("batch_norm", batch_norm).items():
                variables.setdefault(collection, {})["batch_norm"] = arrays
        return made, variables

    @nn.nowrap
    def _operation(self) -> DenseProduct | Convolution:
        return type(self)._op(*(getattr(self, name) for name in self._op_fields))

    @nn.nowrap
    def _layer(self, shape: Shape) -> LayerConfig:
        own = {name: getattr(self, name) for name in ("weights", "activations", "batch_norm")}
        op = self._operation()
        return LayerConfig.of(op, self.outputs, self.numerics, self.activation, shape=shape, **own)


class Dense(KernelModule):
    """A quantized `nn.Dense`, which computes `activation(batch_norm(inputs @ kernel + bias))`.

    It computes in float32 and int32, so it takes no `dtype`, `precision` or `dot_general`. With
    static 8-bit codes and no blocks, an output may sum at most 33,025 products, so that int32
    cannot overflow. The integer form keeps a float32 bias, which the op rounds.

    Attributes:
        features: The number of output features.
        use_bias: Whether to add a bias.
        param_dtype: The type of the float parameters.
        kernel_init: The kernel's initializer.
        bias_init: The bias's initializer.
        batch_norm: Flax's `BatchNorm`, to follow the product. The weights are rounded with its
            running statistics folded in, as they are in the integer form.
        activation: A name such as "relu", a pair such as `("leaky_relu", 0.1)`, or an elementwise
            function. It comes before the result is rounded. At a kink, a named one has PyTorch's
            derivative.
        weights: How the kernel is quantized: a `Weights`, or a dict like a recipe's `weights`. The
            default is int8 per channel.
        activations: How the input is quantized, as a dict like a recipe's `activations`. Its `mode`
            is "static", "dynamic" or "float". With it, the layer takes floats. Without it, the
            layer takes the codes of the layer before.
        outputs: How the result is quantized: an `Outputs` or a dict with its keys, a fixed
            `QParams`, or None for floats. The default is int8 codes, or floats if the layer has
            `activations`.
        numerics: The runtime whose rounding to reproduce, such as "onnx" or "litert".

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jqnn import linen as qnn
        >>> layer = qnn.Dense(2, weights={"bits": 4}, activations={"mode": "dynamic"})
        >>> x = jnp.ones((3, 4))
        >>> variables = layer.init(jax.random.key(0), x)
        >>> qnn.to_integer(layer, variables, x)["integer"]["kernel"].dtype
        dtype('int8')
    """

    features: int

    _flax = nn.Dense
    _op = DenseProduct


class Conv(KernelModule):
    """A quantized `nn.Conv`, with channels last and any number of spatial axes.

    Attributes:
        features: The number of output channels.
        kernel_size: The window's size along each spatial axis. One number means one axis.
        strides: The step along each spatial axis.
        padding: "SAME", "VALID", "CIRCULAR", "REFLECT", "CAUSAL", or the amounts, as in Flax.
        input_dilation: The spacing of the input's values.
        kernel_dilation: The spacing of the kernel's values.
        feature_group_count: The number of groups into which the channels are split.
        mask: An array of the kernel's shape, which multiplies it.
        use_bias: Whether to add a bias.
        param_dtype: The type of the float parameters.
        kernel_init: The kernel's initializer.
        bias_init: The bias's initializer.
        batch_norm: Flax's `BatchNorm`, to fold into the weights.
        activation: A name, a pair or a function, as in `Dense`.
        weights: How the kernel is quantized, as in `Dense`.
        activations: How the input is quantized, as in `Dense`.
        outputs: How the result is quantized, as in `Dense`.
        numerics: The runtime whose rounding to reproduce.
    """

    features: int
    kernel_size: Sizes
    strides: Sizes = 1
    padding: Any = "SAME"
    input_dilation: Sizes = 1
    kernel_dilation: Sizes = 1
    feature_group_count: int = 1
    mask: Array | None = dataclasses.field(default=None, kw_only=True)

    _flax = nn.Conv
    _op = staticmethod(Convolution.forward)
    _op_fields = FORWARD_FIELDS


class ConvTranspose(KernelModule):
    """A quantized `nn.ConvTranspose`.

    Attributes:
        features: The number of output channels.
        kernel_size: The window's size along each spatial axis. One number means one axis.
        strides: The factor of upsampling along each spatial axis.
        padding: "SAME", "VALID", "CIRCULAR", or the amounts, as in Flax.
        kernel_dilation: The spacing of the kernel's values.
        transpose_kernel: Whether to flip the kernel's window and swap its channel axes.
        mask: An array of the kernel's shape, which multiplies it.
        use_bias: Whether to add a bias.
        param_dtype: The type of the float parameters.
        kernel_init: The kernel's initializer.
        bias_init: The bias's initializer.
        batch_norm: Flax's `BatchNorm`, to fold into the weights.
        activation: A name, a pair or a function, as in `Dense`.
        weights: How the kernel is quantized, as in `Dense`.
        activations: How the input is quantized, as in `Dense`.
        outputs: How the result is quantized, as in `Dense`.
        numerics: The runtime whose rounding to reproduce.
    """

    features: int
    kernel_size: Sizes
    strides: Sizes = None
    padding: Any = "SAME"
    kernel_dilation: Sizes = None
    transpose_kernel: bool = dataclasses.field(default=False, kw_only=True)
    mask: Array | None = dataclasses.field(default=None, kw_only=True)

    _flax = nn.ConvTranspose
    _op = staticmethod(Convolution.transposed)
    _op_fields = TRANSPOSED_FIELDS


class Embed(QuantizedModule):
    """A quantized `nn.Embed`, by default with a scale for each row of its table.

    Attributes:
        num_embeddings: The number of rows.
        features: The size of each row.
        param_dtype: The type of the float table.
        embedding_init: The table's initializer.
        weights: How the table is quantized, as in `Dense`.
        activations: How the input of `attend` is quantized, as in `Dense`.
        outputs: How the result is quantized, as in `Dense`.
        numerics: The runtime whose rounding to reproduce.
    """

    num_embeddings: int
    features: int
    _: dataclasses.KW_ONLY
    param_dtype: DTypeLike = jnp.float32
    embedding_init: Initializer = nn.initializers.variance_scaling(
        1, "fan_in", "normal", out_axis=0
    )
    weights: Weights | Mapping[str, Any] = WEIGHTS
    activations: Mapping[str, Any] | None = None

    def __call__(self, inputs: Any) -> Any:
        """Look up rows of the table.

        Args:
            inputs: Integer indices. One outside the table is an error. If it is traced, its row
                is NaN, or the nearest row where the integer form returns codes.

        Returns:
            The rows as codes, or as floats if `outputs` is None.
        """
        return self._with_table(inputs, attends=False)

    def attend(self, query: Any) -> Array:
        """Multiply by the transposed table, as an output layer with tied weights does.

        Args:
            query: Codes, or floats if the layer has `activations`. Its last size is `features`.

        Returns:
            Floats, with one score for each row of the table.
        """
        return self._with_table(query, attends=True)

    @classmethod
    def from_float(cls, layer: nn.Embed, **options: Any) -> tuple[Self, Variables]:
        """Make the trainable form of a float Flax layer.

        Args:
            layer: An `nn.Embed`, bound to its variables.
            **options: The settings of quantization, such as `weights` and `outputs`.

        Returns:
            The new module and its variables.
        """
        require_plain("layer", layer, nn.Embed)
        shape = layer.num_embeddings, layer.features
        made = cls(*shape, param_dtype=layer.param_dtype, **options, parent=None)
        return made, initial_variables(made._layer(), bound_variables("layer", layer)["params"])

    @nn.nowrap
    def _layer(self) -> LayerConfig:
        op = Lookup(checks.integer("num_embeddings", self.num_embeddings, minimum=1))
        own: dict[str, Any] = {"weights": self.weights, "activations": self.activations}
        shape = self.num_embeddings, self.features
        return LayerConfig.of(op, self.outputs, self.numerics, shape=shape, **own)

    @nn.nowrap
    def _with_table(self, inputs: Any, attends: bool) -> Any:
        layer = self._layer()
        params = {"embedding": (self.embedding_init, layer.shape, self.param_dtype)}
        return self._apply(layer, inputs, params=params, attends=attends)
