"""How Linen holds a layer's arrays. One module serves both forms: its variables say which."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import traverse_util
from flax.core import meta

from jqnn._layers import integer, trainable
from jqnn._layers.activations import refuse_module
from jqnn._layers.layer import LayerConfig, Trainable
from jqnn._layers.norm import Norm, require_foldable
from jqnn._layers.quantizers import Arrays
from jqnn._layers.settings import OUTPUTS, OutputsLike
from jqnn.core import checks

RANGES, INTEGER = "ranges", "integer"
_FOLDED = "folded"  # marks a BatchNorm for `to_integer` to drop
_CONVERTED = "converted"  # marks an integer layer that holds nothing else

Variables = dict[str, Any]


class QuantizedModule(nn.Module, kw_only=True):
    """A layer that has the integer form if it has variables in the "integer" collection.

    The trainable form updates its ranges when the "ranges" collection is mutable.
    """

    outputs: OutputsLike = OUTPUTS
    numerics: str = "onnx"

    @nn.compact
    def _apply(
        self,
        layer: LayerConfig,
        *inputs: Any,
        params: Mapping[str, tuple[Any, ...]] | None = None,
        mask: Any = None,
        batch_norm: nn.BatchNorm | None = None,
        use_running_average: bool | None = None,
        attends: bool = False,
    ) -> Any:
        """Hold the arrays of `layer`, and run it on them, or the layer that `attends` to its table.

        `params` has the arguments of `self.param` for each name.
        """
        layer, settings = layer.split()
        acting = layer.attending() if attends else layer
        require_foldable(batch_norm, nn.BatchNorm)
        refuse_module(layer.activation, nn.Module)
        if converted := self.variables.get(INTEGER):
            return integer.run(acting, settings | dict(converted), inputs)

        arrays = {name: self.param(name, *how) for name, how in (params or {}).items()}
        for name, first in layer.initial_factors().items():
            arrays[name] = self.param(name, nn.initializers.zeros, first.shape, first.dtype)
        held = {
            name: self.variable(RANGES, name, lambda first=first: first)
            for name, first in layer.initial_ranges().items()
        }
        norm = None if batch_norm is None else self._norm(batch_norm, layer, use_running_average)
        mask = None if mask is None else jnp.asarray(mask)
        state = Trainable(arrays, {name: x.value for name, x in held.items()}, settings, mask, norm)

        observes = self.is_initializing() or self.is_mutable_collection(RANGES)
        if is_converting(self):
            return integer.run(acting, self._convert(layer, state, batch_norm), inputs)
        normalize = None
        if batch_norm is not None and not nn.merge_param(
            "use_running_average", batch_norm.use_running_average, use_running_average
        ):
            normalize = functools.partial(batch_norm, use_running_average=use_running_average)
        y, ranges = trainable.train(acting, state, inputs, observes, normalize)
        if observes and acting.observes and not self.is_initializing():
            for name, array in ranges.items():
                held[name].value = array
        return y

    @nn.nowrap
    def _norm(self, batch_norm: nn.BatchNorm, layer: LayerConfig, mode: bool | None) -> Norm:
        if self.is_initializing():
            batch_norm(jnp.zeros((1, layer.matrix_shape[0]), jnp.float32), mode)
        variables = meta.unbox(batch_norm.variables)
        found = {**variables.get("params", {}), **variables.get("batch_stats", {})}
        used = {
            "mean": True,
            "var": True,
            "scale": batch_norm.use_scale,
            "bias": batch_norm.use_bias,
        }
        if missing := [name for name in used if used[name] and name not in found]:
            raise ValueError(
                f"batch_norm at {'/'.join(batch_norm.path)!r} lacks {missing}: "
                "pass its 'params' and 'batch_stats'"
            )
        return Norm._make(found[name] if used[name] else None for name in Norm._fields)

    @nn.nowrap
    def _convert(
        self, layer: LayerConfig, state: Trainable, batch_norm: nn.BatchNorm | None
    ) -> Arrays:
        arrays = trainable.convert(layer, state) or {_CONVERTED: jnp.ones((), bool)}
        for name, array in arrays.items():
            self.put_variable(INTEGER, name, array)
        if batch_norm is not None:
            batch_norm.put_variable(INTEGER, _FOLDED, jnp.ones((), bool))
        return arrays


def is_converting(module: nn.Module) -> bool:
    """`to_integer` makes one collection mutable. `True` or a `DenyList` makes others so too."""
    is_mutable, others = module.is_mutable_collection, ("params", "batch_stats", "intermediates")
    return is_mutable(INTEGER) and not any(map(is_mutable, (RANGES, *others)))


def bound_variables(name: str, module: nn.Module) -> Variables:
    if module.scope is None or not module.variables:
        raise ValueError(
            f"{name} has no variables: pass {name}.bind(variables), or a submodule of a bound model"
        )
    return {collection: dict(arrays) for collection, arrays in module.variables.items()}


def initial_variables(layer: LayerConfig, params: Mapping[str, Any]) -> Variables:
    """The variables of a trainable layer that starts from the `params` of a float one."""
    found = {"params": {**params, **layer.initial_factors()}, RANGES: layer.initial_ranges()}
    return {collection: arrays for collection, arrays in found.items() if arrays}


def to_integer(
    model: nn.Module, variables: Mapping[str, Any], *args: Any, **kwargs: Any
) -> Variables:
    """Convert the variables of each jqnn layer of a model to its integer form.

    A layer's codes, scales and bias go to the "integer" collection, with any mask and BatchNorm
    folded in, and its float variables are dropped. The model then returns what the trainable form
    returns in evaluation mode. Any `nn.scan` or `nn.vmap` around a layer must list "ranges" and
    "integer" in its `variable_axes`.

    Args:
        model: A module with layers of `jqnn.linen`.
        variables: Its trained variables, including the "ranges" collection.
        *args: Typical arguments of `model.apply`, which is traced to find the layers.
        **kwargs: Its keyword arguments.

    Returns:
        The new variables, for `model.apply`. `jqnn.quantize_model(model, [args], variables=...)`
        makes a `QModel` of them.

    Raises:
        ValueError: If the model has no such layer, or a layer has not observed a finite range.
    """
    convert = jax.jit(lambda given: model.apply(given, *args, **kwargs, mutable=INTEGER)[1])
    layers = _by_module(convert(variables).get(INTEGER, {}))
    if not layers:
        raise ValueError(
            f"model has no jqnn.linen layer to convert, got {checks.brief(type(model))}. "
            "For a float model, see jqnn.quantize_model"
        )
    kept: dict[tuple[str, ...], Any] = {}
    for collection in variables.keys() - {INTEGER}:
        for path, arrays in _by_module(variables[collection]).items():
            if path in layers:
                continue
            if collection == RANGES:
                raise ValueError(
                    f"layer {'/'.join(path)!r} was not converted. The call must reach it, and "
                    f"any nn.scan or nn.vmap around it must list {INTEGER!r} in variable_axes"
                )
            kept |= {(collection, *path, name): x for name, x in arrays.items()}
    for path, arrays in layers.items():
        trainable.require_sound(f"layer {'/'.join(path) or type(model).__name__!r}", arrays)
        kept |= {(INTEGER, *path, name): x for name, x in arrays.items() if name != _FOLDED}
    return traverse_util.unflatten_dict(dict(sorted(kept.items())))


def _by_module(collection: Mapping[str, Any]) -> dict[tuple[str, ...], Arrays]:
    modules: dict[tuple[str, ...], Arrays] = {}
    for (*path, name), array in traverse_util.flatten_dict(dict(collection)).items():
        modules.setdefault(tuple(path), {})[name] = array
    return modules
