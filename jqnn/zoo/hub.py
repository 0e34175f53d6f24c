"""Pretrained weights from the Hugging Face hub."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx

from jqnn._util import first_line, lookup
from jqnn.data.pictures import Preprocessing
from jqnn.zoo.resnet import ResNet

# The depth of each stage, and whether its blocks are bottlenecks.
_RESNETS = {
    "timm/resnet18.a1_in1k": ((2, 2, 2, 2), False),
    "timm/resnet50.a1_in1k": ((3, 4, 6, 3), True),
}
_TORCH_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}


def names() -> tuple[str, ...]:
    """The hub names that `load` takes."""
    return tuple(_RESNETS)


def load(name: str) -> ResNet:
    """A pretrained model in evaluation mode. Its `preprocessing` prepares a picture for it."""
    depths, bottleneck = lookup("model", name, _RESNETS)
    config = json.loads(_download(name, "config.json").read_text("utf-8"))
    pictures = config["pretrained_cfg"]
    preprocessing = Preprocessing(
        size=pictures["input_size"][-1],
        crop_fraction=pictures["crop_pct"],
        mean=tuple(pictures["mean"]),
        std=tuple(pictures["std"]),
        interpolation=pictures["interpolation"],
    )
    model = nnx.eval_shape(
        lambda: ResNet(
            depths,
            bottleneck=bottleneck,
            num_classes=config["num_classes"],
            preprocessing=preprocessing,
            rngs=nnx.Rngs(0),
        )
    )
    _fill(model, safetensors.numpy.load_file(_download(name, "model.safetensors")))
    model.eval()
    return model


def _fill(model: nnx.Module, tensors: dict[str, np.ndarray]) -> None:
    """Set every variable from a PyTorch checkpoint, whose kernels are `(out, in, *window)`."""
    state = nnx.state(model)
    for (*owner, leaf), variable in nnx.to_flat_state(state):
        key = ".".join(map(str, (*owner, _TORCH_NAMES.get(str(leaf), leaf))))
        tensor = tensors[key]
        if leaf == "kernel":
            tensor = tensor.transpose(*range(2, tensor.ndim), 1, 0)
        if tensor.shape != variable.shape:
            raise ValueError(
                f"{key} has shape {tensor.shape}, but the model needs {variable.shape}"
            )
        variable.set_value(jnp.asarray(tensor))
    nnx.update(model, state)


def _download(name: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, file))
    except Exception as error:  # the client has many kinds of network error
        raise OSError(f"cannot download {file} of {name!r}: {first_line(error)}") from error
