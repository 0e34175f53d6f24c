"""Filling a model from the tensors of its files, under the names that PyTorch gives them."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jqnn import _limits as limits
from jqnn._util import first_line, warn
from jqnn.core import convert
from jqnn.core.qtensor import QTensor
from jqnn.storage.checkpoint_files import Stored, read_header
from jqnn.zoo.reading.files import Files
from jqnn.zoo.rounding import InputRounding, RoundingLinear

_FILE = "model.safetensors"
_FLOATS = ("float32", "bfloat16", "float16", "float64")
_TORCH_NAMES = {
    **dict.fromkeys(("kernel", "scale", "embedding"), "weight"),
    "mean": "running_mean",
    "var": "running_var",
}
# A model with a head puts its body under one of these. Early BERTs have TensorFlow's names.
_SPELLINGS = {
    r"^(transformer|model|bert|vit|timm_model)\.": "",
    r"LayerNorm\.gamma$": "LayerNorm.weight",
    r"LayerNorm\.beta$": "LayerNorm.bias",
}


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """How to make a model, and where its checkpoint has each variable."""

    make: Callable[..., nnx.Module]  # takes `dtype` and `rngs`
    unused_keys: str  # a pattern for the tensors that do not affect the result
    renames: Mapping[str, str] = dataclasses.field(default_factory=dict)  # ours to the file's
    outputs_first: bool = True  # whether the file's float kernels are `(out, in, *window)`


class LazyTensor(NamedTuple):
    """A tensor that is yet to be read. A quantized one is `(out, in)`."""

    read: Callable[[], Any]
    inputs: InputRounding | None = None  # of the layer whose weight it is


class WeightReader:
    """The tensors of a model's files. `index` is not called before one is asked for.

    Args:
        is_compact: Whether matrices stay as small as their files have them.
    """

    def __init__(
        self, name: str, index: Callable[[], Mapping[str, LazyTensor]], is_compact: bool = False
    ) -> None:
        self._name, self._index, self._is_compact = repr(name), index, is_compact

    def __contains__(self, key: str) -> bool:
        return key in self._by_key

    def read(self, key: str) -> Any:
        if key not in self:
            raise ValueError(f"the weights of {self._name} lack {key}, which its config calls for")
        own, entry = self._by_key[key]
        try:
            with jax.core.eval_context():  # as under `nnx.eval_shape`
                tensor = entry.read()
        except (ValueError, TypeError) as error:
            raise ValueError(f"cannot read {own} of {self._name}: {error}") from error
        if not isinstance(tensor, QTensor) and tensor.dtype.name not in _FLOATS:
            raise ValueError(
                f"{own} of {self._name} is {tensor.dtype}, not one of {', '.join(_FLOATS)}"
            )
        return tensor

    def is_quantized(self, key: str) -> bool:
        return self._is_compact and isinstance(self.read(key), QTensor)

    def reals(self, key: str) -> np.ndarray:
        return _reals(self.read(key))

    def fill(self, model: nnx.Module, blueprint: Blueprint, dequantize: bool = False) -> None:
        """Set every variable, and raise if a tensor is left over that could change the result."""
        state, keeps = nnx.state(model), self._is_compact and not dequantize
        variables, roundings = {}, {}
        for path, variable in nnx.to_flat_state(state):
            key = ".".join(map(str, (*path[:-1], _TORCH_NAMES.get(str(path[-1]), path[-1]))))
            variables[_renamed(key, blueprint.renames)] = variable, path
        self._require_used(self._by_key.keys() - variables.keys(), blueprint, model)
        for key, (variable, path) in variables.items():
            tensor = given = self.read(key)
            is_coded = isinstance(tensor, QTensor)
            if path[-1] == "kernel" and (blueprint.outputs_first or is_coded) and tensor.ndim > 1:
                tensor = tensor.transpose(*range(2, tensor.ndim), 1, 0)
            if tensor.shape != variable.shape:
                raise ValueError(
                    f"{key} of {self._name} has shape {given.shape}, which does not fit its "
                    f"config: in Flax's order, that calls for {variable.shape}"
                )
            is_kept = keeps and path[-1] in ("kernel", "embedding") and tensor.ndim == 2
            if not (is_kept and is_coded):
                tensor = _reals(tensor)
                is_smaller = is_kept and tensor.itemsize < variable.dtype.itemsize
                tensor = jnp.asarray(tensor if is_smaller else tensor.astype(variable.dtype))
            variable.set_value(tensor)
            if keeps and (rounding := self._by_key[key][1].inputs):
                roundings[path[:-1]] = rounding
        nnx.update(model, state)
        if keeps:
            self._adapt_layers(model, roundings)

    def _require_used(self, rest: set[str], blueprint: Blueprint, model: nnx.Module) -> None:
        def is_harmless(key: str) -> bool:
            # AutoGPTQ gives a bias of zeros to each layer that had none.
            is_bias = self._is_compact and key.endswith(".bias")
            return bool(re.search(blueprint.unused_keys, key)) or (
                is_bias and not self.reals(key).any()
            )

        if unused := sorted(self._by_key[key][0] for key in rest if not is_harmless(key)):
            raise ValueError(
                f"the weights of {self._name} hold {', '.join(unused[:3])}"
                f"{f' and {len(unused) - 3} more' if len(unused) > 3 else ''}, "
                f"for which the zoo's {type(model).__name__} of its config has no place"
            )

    def _adapt_layers(self, model: nnx.Module, roundings: Mapping[Any, InputRounding]) -> None:
        modules: dict[Any, Any] = dict(nnx.iter_graph(model))
        for layer in modules.values():
            if isinstance(layer, nnx.Linear):  # it computes in that type, whatever it holds
                layer.dtype = layer.param_dtype
        for path, rounding in roundings.items():
            if isinstance(layer := modules[path], nnx.Linear):
                setattr(modules[path[:-1]], path[-1], RoundingLinear(layer, rounding))
            else:
                warn(f"{self._name} quantizes the input of {path[-1]}, which jqnn leaves float")

    @functools.cached_property
    def _by_key(self) -> dict[str, tuple[str, LazyTensor]]:
        """Each tensor's name in its file, and its entry."""
        places: dict[str, tuple[str, LazyTensor]] = {}
        for own, entry in self._index().items():
            if (key := _renamed(own, _SPELLINGS)) in places:
                raise ValueError(f"the weights of {self._name} hold {key} twice")
            places[key] = own, entry
        return places


def stored_tensors(files: Files) -> dict[str, Stored]:
    """Those of a model's one safetensors file, or of its shards."""
    name = repr(files.name)
    if files.find(_FILE):
        shards = [_FILE]
    elif files.find(index := f"{_FILE}.index.json"):
        shards = sorted({*files.config(index).get("weight_map", dict[str, str]).values()})
    else:
        raise ValueError(
            f"the model {name} has neither {_FILE} nor {index}. "
            "If its weights are in another format, save them as safetensors"
        )
    found: dict[str, Stored] = {}
    for shard, path in zip(shards, map(files.path, shards), strict=True):
        try:
            tensors, _ = read_header(path)
        except ValueError as error:
            raise ValueError(f"cannot read {shard} of {name}: {first_line(error)}") from error
        if twice := found.keys() & tensors.keys():
            raise ValueError(f"the weights of {name} hold {min(twice)} twice")
        found |= tensors
    limits.require_memory(f"the model {name}", sum(files.path(x).stat().st_size for x in shards))
    return found


def plain_entries(tensors: Mapping[str, Stored]) -> dict[str, LazyTensor]:
    return {name: LazyTensor(tensor.whole) for name, tensor in tensors.items()}


def _reals(tensor: Any) -> np.ndarray:
    if not isinstance(tensor, QTensor):
        return tensor
    with jax.core.eval_context():
        return np.asarray(convert.dequantize(tensor))


def _renamed(key: str, renames: Mapping[str, str]) -> str:
    for old, new in renames.items():
        key = re.sub(old, new, key)
    return key
