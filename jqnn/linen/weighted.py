"""The layers with weights."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax.typing import Initializer
from jax import Array
from jax.typing import DTypeLike

from jqnn._layers.activations import ActivationLike
from jqnn._layers.convolution import FORWARD_FIELDS, TRANSPOSED_FIELDS, Convolution, Sizes
from jqnn._layers.layer import Layer
from jqnn._layers.norm import require_foldable, require_plain
from jqnn._layers.operations import Lookup, Product, Shape
from jqnn._layers.settings import WEIGHTS, SpecLike
from jqnn.core import checks
from jqnn.linen.base import Holder, Variables, bound_variables, first_variables


class Kernel(Holder, kw_only=True):
    """A layer with a kernel."""

    use_bias: bool = True
    param_dtype: DTypeLike = jnp.float32
    kernel_init: Initializer = nn.initializers.lecun_normal()
    bias_init: Initializer = nn.initializers.zeros
    batch_norm: nn.BatchNorm | None = None
    activation: ActivationLike = None
    weights: SpecLike = WEIGHTS
    activations: SpecLike | None = None

    _flax: ClassVar[type]  # the layer that `from_float` takes
    _op: ClassVar[Callable[..., Product | Convolution]]
    _op_fields: ClassVar[tuple[str, ...]] = ()  # its arguments, which are fields of Flax's too

    def __call__(self, inputs: Any, use_running_average: bool | None = None) -> Any:
        """`use_running_average` goes to the BatchNorm."""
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
        """The module and variables for Flax's layer and the BatchNorm after it, both bound."""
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
        variables = first_variables(made._layer(nn.unbox(params["kernel"]).shape), params)
        if batch_norm is not None:
            for collection, arrays in bound_variables("batch_norm", batch_norm).items():
                variables.setdefault(collection, {})["batch_norm"] = arrays
        return made, variables

    @nn.nowrap
    def _operation(self) -> Product | Convolution:
        return type(self)._op(*(getattr(self, name) for name in self._op_fields))

    @nn.nowrap
    def _layer(self, shape: Shape) -> Layer:
        own = {name: getattr(self, name) for name in ("weights", "activations", "batch_norm")}
        op = self._operation()
        return Layer.of(op, self.outputs, self.numerics, self.activation, shape=shape, **own)


class Dense(Kernel):
    """`activation(batch_norm(inputs @ kernel + bias))`, with quantized weights.

    It takes `use_bias`, `param_dtype`, `kernel_init` and `bias_init` as in Flax, and these
    keywords, which `Conv` and `ConvTranspose` also take.

    Attributes:
        batch_norm: An `nn.BatchNorm` that follows the product, and is folded into the weights.
        activation: A name, a pair such as `("leaky_relu", 0.1)`, or an elementwise function. It
            comes before the only rounding.
        weights: How the kernel is quantized: a `Weights`, or a recipe's `weights` as a dict.
        activations: How the input is, as a recipe's `activations`. With it the layer takes floats,
            and by default gives floats. Without it the layer takes codes.
        outputs: How the result is: an `Outputs` or its dict, a fixed `QParams`, or None for floats.
        numerics: The runtime whose rounding to reproduce.
    """

    features: int

    _flax = nn.Dense
    _op = Product


class Conv(Kernel):
    """A quantized `nn.Conv`, with any number of spatial axes. `Dense` has the options."""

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


class ConvTranspose(Kernel):
    """A quantized `nn.ConvTranspose`. `Dense` has the options."""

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


class Embed(Holder):
    """`nn.Embed` with a quantized table. See `Dense`. Its `activations` are for `attend`."""

    num_embeddings: int
    features: int
    _: dataclasses.KW_ONLY
    param_dtype: DTypeLike = jnp.float32
    embedding_init: Initializer = nn.initializers.variance_scaling(
        1, "fan_in", "normal", out_axis=0
    )
    weights: SpecLike = WEIGHTS
    activations: SpecLike | None = None

    def __call__(self, inputs: Any) -> Any:
        """The rows at the integers `inputs`. A traced one past the table gives NaN as a float."""
        return self._with_table(inputs, attends=False)

    def attend(self, query: Any) -> Array:
        """The float product of `query` with each row of the same table."""
        return self._with_table(query, attends=True)

    @classmethod
    def from_float(cls, layer: nn.Embed, **options: Any) -> tuple[Self, Variables]:
        """The module and variables for Flax's layer, which is bound."""
        require_plain("layer", layer, nn.Embed)
        shape = layer.num_embeddings, layer.features
        made = cls(*shape, param_dtype=layer.param_dtype, **options, parent=None)
        return made, first_variables(made._layer(), bound_variables("layer", layer)["params"])

    @nn.nowrap
    def _layer(self) -> Layer:
        op = Lookup(checks.integer("num_embeddings", self.num_embeddings, minimum=1))
        own: dict[str, Any] = {"weights": self.weights, "activations": self.activations}
        shape = self.num_embeddings, self.features
        return Layer.of(op, self.outputs, self.numerics, shape=shape, **own)

    @nn.nowrap
    def _with_table(self, inputs: Any, attends: bool) -> Any:
        layer = self._layer()
        params = {"embedding": (self.embedding_init, layer.shape, self.param_dtype)}
        return self._apply(layer, inputs, params=params, attends=attends)
