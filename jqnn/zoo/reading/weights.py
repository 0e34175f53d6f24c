"""Filling a model from the safetensors that PyTorch saved."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
from flax import nnx

from jqnn._util import first_line
from jqnn.zoo.reading.files import Files

_FILE = "model.safetensors"
_FLOATS = ("F32", "BF16", "F16", "F64")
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
    spare: str  # a pattern for the tensors that have no part in the result
    renames: Mapping[str, str] = dataclasses.field(default_factory=dict)  # ours to the file's
    outputs_first: bool = True  # whether the file's kernels are `(out, in, *window)`


class Weights:
    """The tensors of one file or of its shards. None is downloaded before one is asked for."""

    def __init__(self, files: Files) -> None:
        self._files, self._name = files, repr(files.name)

    def __contains__(self, key: str) -> bool:
        return key in self._places

    def read(self, key: str) -> np.ndarray:
        if key not in self:
            raise ValueError(f"the weights of {self._name} lack {key}, which its config calls for")
        file, own = self._places[key]
        if (dtype := file.get_slice(own).get_dtype()) not in _FLOATS:
            raise ValueError(f"{own} of {self._name} is {dtype}, not one of {', '.join(_FLOATS)}")
        return file.get_tensor(own)

    def fill(self, model: nnx.Module, blueprint: Blueprint) -> None:
        """Set every variable, from every tensor that is not spare."""
        state = nnx.state(model)
        variables = {}
        for (*owner, leaf), variable in nnx.to_flat_state(state):
            key = ".".join(map(str, (*owner, _TORCH_NAMES.get(str(leaf), leaf))))
            variables[_renamed(key, blueprint.renames)] = variable, leaf == "kernel"
        rest = self._places.keys() - variables.keys()
        if unused := sorted(self._places[k][1] for k in rest if not re.search(blueprint.spare, k)):
            raise ValueError(
                f"the weights of {self._name} hold {', '.join(unused[:3])}"
                f"{f' and {len(unused) - 3} more' if len(unused) > 3 else ''}, "
                f"for which the zoo's {type(model).__name__} of its config has no place"
            )
        for key, (variable, is_kernel) in variables.items():
            tensor = given = self.read(key)
            if is_kernel and blueprint.outputs_first and tensor.ndim > 1:
                tensor = tensor.transpose(*range(2, tensor.ndim), 1, 0)
            if tensor.shape != variable.shape:
                raise ValueError(
                    f"{key} of {self._name} has shape {given.shape}, which does not fit its "
                    f"config: in Flax's order, that calls for {variable.shape}"
                )
            variable.set_value(jnp.asarray(tensor.astype(variable.dtype, copy=False)))
        nnx.update(model, state)

    @functools.cached_property
    def _places(self) -> dict[str, tuple[Any, str]]:
        """Each tensor's open file, and its name there."""
        if self._files.find(_FILE):
            shards = [_FILE]
        elif self._files.find(index := f"{_FILE}.index.json"):
            shards = sorted({*self._files.config(index).get("weight_map", dict[str, str]).values()})
        else:
            raise ValueError(
                f"the model {self._name} has neither {_FILE} nor {index}. "
                "If its weights are in another format, save them as safetensors"
            )
        places: dict[str, tuple[Any, str]] = {}
        for shard in shards:
            try:
                file: Any = safetensors.safe_open(self._files.path(shard), "numpy")
            except safetensors.SafetensorError as error:
                raise ValueError(
                    f"cannot read {shard} of {self._name}: {first_line(error)}"
                ) from error
            for own in file.keys():  # noqa: SIM118, it is no dict
                if (key := _renamed(own, _SPELLINGS)) in places:
                    raise ValueError(f"the weights of {self._name} hold {key} twice")
                places[key] = file, own
        return places


def _renamed(key: str, renames: Mapping[str, str]) -> str:
    for old, new in renames.items():
        key = re.sub(old, new, key)
    return key
