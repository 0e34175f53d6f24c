"""Pretrained models from the Hugging Face hub, or from a folder that is laid out as they are."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jqnn._util import PathLike
from jqnn.zoo.bert import BERT
from jqnn.zoo.gpt2 import GPT2
from jqnn.zoo.llama import Llama
from jqnn.zoo.mobilenet import MobileNet
from jqnn.zoo.reading import timm, transformers
from jqnn.zoo.reading.files import Files
from jqnn.zoo.reading.weights import Weights
from jqnn.zoo.resnet import ResNet
from jqnn.zoo.vit import ViT


def names() -> tuple[str, ...]:
    """Some hub names that `load` takes, for each of its classes."""
    return (
        "timm/resnet18.a1_in1k",
        "timm/resnet50.a1_in1k",
        "timm/mobilenetv3_small_100.lamb_in1k",
        "google/vit-base-patch16-224",
        "google-bert/bert-base-uncased",
        "sentence-transformers/all-MiniLM-L6-v2",
        "openai-community/gpt2",
        "distilbert/distilgpt2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    )


def load(
    name: PathLike, *, dtype: DTypeLike = jnp.float32
) -> ResNet | MobileNet | ViT | BERT | GPT2 | Llama:
    """A pretrained model in evaluation mode, from a hub name or a folder.

    Args:
        name: Its `config.json` decides the class. A setting or a tensor that would change the
            result, and that the class cannot follow, is an error.
        dtype: A transformer may have `jnp.bfloat16`, whatever type its files hold.

    Returns:
        A Flax NNX model. Its `preprocessing` prepares a picture for it, or its `tokenizer` a text.
    """
    _require_dtype(name, dtype, "float32", "bfloat16")
    files = Files(name, names())
    config, weights = files.config("config.json"), Weights(files)
    is_timm = config.get("model_type", str, "timm_wrapper") == "timm_wrapper"
    if is_timm and "architecture" in config.values:
        _require_dtype(name, dtype, "float32")
        blueprint = timm.blueprint(config)
    else:
        blueprint = transformers.blueprint(config, files, weights)
    model: Any = nnx.eval_shape(lambda: blueprint.make(dtype=jnp.dtype(dtype), rngs=nnx.Rngs(0)))
    weights.fill(model, blueprint)
    model.eval()
    return model


def _require_dtype(name: PathLike, dtype: DTypeLike, *known: str) -> None:
    if not any(dtype == each or dtype == np.dtype(each) for each in known):
        raise ValueError(f"dtype={dtype!r} must be {' or '.join(known)} for {str(name)!r}")
