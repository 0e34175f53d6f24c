"""How NNX holds a layer's arrays, and swaps them for those of the integer form."""

from typing import Any, TypeVar, overload

import jax.numpy as jnp
from flax import nnx

from jqnn._layers import integer, trainable
from jqnn._layers.activations import refuse_module
from jqnn._layers.layer import LayerConfig, Trainable
from jqnn._layers.norm import Norm, require_foldable
from jqnn._layers.quantizers import Arrays
from jqnn.core import checks
from jqnn.model.qmodel import QModel
from jqnn.ptq.quantize import quantize_model

Model = TypeVar("Model")


class QuantizedModule(nnx.Module):
    """A layer in either form. It starts in the trainable one, in training mode.

    Attributes:
        is_integer: Whether `to_integer` has converted it.
        use_running_average: Whether it is in evaluation mode. `eval` and `train` set this.
        update_ranges: Whether a call updates its ranges. None means only in training mode.
    """

    def __init__(
        self,
        layer: LayerConfig,
        params: dict[str, nnx.Param] | None = None,
        mask: Any = None,
        batch_norm: nnx.BatchNorm | None = None,
    ) -> None:
        require_foldable(batch_norm, nnx.BatchNorm)
        refuse_module(layer.activation, nnx.Module)
        self._layer, settings = layer.split()
        self._settings = tuple(settings)
        self.is_integer = False
        self.use_running_average = False
        self.update_ranges: bool | None = None
        factors = {name: nnx.Param(x) for name, x in layer.initial_factors().items()}
        traced = {name: nnx.Variable(x) for name, x in settings.items()}
        self._hold((params or {}) | factors | traced)
        self.ranges = nnx.Dict(
            {name: nnx.BatchStat(x) for name, x in layer.initial_ranges().items()}
        )
        self.mask = nnx.data(None if mask is None else nnx.Variable(jnp.asarray(mask)))
        self.batch_norm = nnx.data(batch_norm)

    def set_view(
        self, use_running_average: bool | None = None, update_ranges: bool | None = None
    ) -> None:
        """What `nnx.view` calls.

        Args:
            use_running_average: Evaluation mode, in which ranges are frozen.
            update_ranges: Updates or freezes the ranges, whatever the mode.
        """
        if use_running_average is not None:
            self.use_running_average = use_running_average
        if update_ranges is not None:
            self.update_ranges = update_ranges

    def _apply(self, *inputs: Any, layer: LayerConfig | None = None) -> Any:
        layer = layer or self._layer
        if self.is_integer:
            return integer.run(layer, self._arrays(), inputs)
        observes = self.update_ranges
        observes = not self.use_running_average if observes is None else bool(observes)
        is_frozen = self.batch_norm is None or self.batch_norm.use_running_average
        y, ranges = trainable.train(
            layer, self._trainable(), inputs, observes, None if is_frozen else self.batch_norm
        )
        if observes and layer.observes:
            for name, array in ranges.items():
                self.ranges[name][...] = array
        return y

    def _hold(self, variables: dict[str, Any]) -> None:
        self._names = tuple(variables)
        for name, variable in variables.items():
            setattr(self, name, variable)

    def _arrays(self) -> Arrays:
        return {name: getattr(self, name)[...] for name in self._names}

    def _trainable(self) -> Trainable:
        norm = None
        if self.batch_norm is not None:
            norm = Norm(*(_value(getattr(self.batch_norm, name)) for name in Norm._fields))
        ranges = {name: variable[...] for name, variable in self.ranges.items()}
        params = self._arrays()
        settings = {name: params.pop(name) for name in self._settings}
        return Trainable(params, ranges, settings, _value(self.mask), norm)

    def _convert(self, where: str) -> None:
        arrays = trainable.convert(self._layer, self._trainable())
        trainable.require_sound(where, arrays)
        for name in (*self._names, "ranges", "mask", "batch_norm"):
            delattr(self, name)
        self._hold({name: nnx.Variable(arrays[name]) for name in sorted(arrays)})
        self.is_integer, self.use_running_average, self.update_ranges = True, True, None


class Unary(QuantizedModule):
    def __call__(self, inputs: Any) -> Any:
        """Apply the layer.

        Args:
            inputs: The codes of another layer. `Quantize`, and a layer with `activations`, take
                floats.

        Returns:
            Codes, or floats if `outputs` is None. Codes are a `QTensor` in the integer form, and a
            `FakeQTensor` in the trainable one.
        """
        return self._apply(inputs)


class Binary(QuantizedModule):
    def __call__(self, a: Any, b: Any) -> Any:
        """Apply the layer to two operands.

        Args:
            a: The codes that another layer has returned.
            b: Other codes. The shapes broadcast.

        Returns:
            Codes, or floats if `outputs` is None.
        """
        return self._apply(a, b)


@overload
def to_integer(model: Model) -> Model: ...
@overload
def to_integer(model: Any, example: Any, /, *examples: Any) -> QModel: ...
def to_integer(model: Any, *examples: Any) -> Any:
    """Convert each jqnn layer of a model to its integer form. `model` itself does not change.

    The integer form holds codes, scales and a bias as plain `nnx.Variable`s, with any mask and
    BatchNorm folded in. It returns what the trainable form returns in evaluation mode. Layers that
    `nnx.vmap` has stacked stay stacked. To restore a checkpoint of the integer form, take its
    structure from `nnx.eval_shape(lambda: to_integer(make_model()))`.

    Args:
        model: A module with layers of `jqnn.nnx`.
        *examples: Typical arguments of the model. Only their shapes and types matter.

    Returns:
        A copy of the module. With `examples`, it is the `QModel` that runs that copy in evaluation
        mode, which `jqnn.save` and the exporters take. A scan over layers is then unrolled.

    Raises:
        ValueError: If the model has no such layer, or a layer has not observed a finite range.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from jqnn import nnx as qnn
        >>> layer = qnn.Linear(4, 2, activations={"mode": "dynamic"}, rngs=nnx.Rngs(0))
        >>> qnn.to_integer(layer, jnp.ones((1, 4))).summary().integer_share
        1.0
    """
    model = nnx.clone(model)
    layers = [
        (path, node) for path, node in nnx.iter_graph(model) if isinstance(node, QuantizedModule)
    ]
    if not layers:
        raise ValueError(
            f"model has no jqnn.nnx layer to convert, got {checks.brief(type(model))}. "
            "For a float model, see jqnn.quantize_model"
        )
    for path, layer in layers:
        if not layer.is_integer:
            layer._convert(f"layer {'/'.join(map(str, path)) or type(layer).__name__!r}")
    if not examples:
        return model
    model.eval()
    return quantize_model(model, [examples])


def _value(variable: Any) -> Any:
    return None if variable is None else variable[...]
