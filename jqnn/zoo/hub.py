"""Pretrained models from the Hugging Face hub, a folder that is laid out as they are, or GGUF."""

import os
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
from jqnn.zoo.reading import gguf, quantized, timm, transformers
from jqnn.zoo.reading.files import Files
from jqnn.zoo.reading.weights import Blueprint, Weights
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
    name: PathLike, *, dtype: DTypeLike = jnp.float32, dequantize: bool = False
) -> ResNet | MobileNet | ViT | BERT | GPT2 | Llama:
    """A pretrained model in evaluation mode, from a hub name, a folder or a GGUF file.

    GGUF, GPTQ, AWQ, compressed-tensors and FP8 weights keep their codes, as `QTensor`s.

    Args:
        name: Its `config.json` or its metadata decides the class. A setting or a tensor that would
            change the result, and that the class cannot follow, is an error. A file on the hub is
            "owner/model/file.gguf".
        dtype: A transformer may have `jnp.bfloat16`, whatever type its files hold.
        dequantize: Gives a float model from quantized files, to train or to quantize anew. Its
            weights have the codes' real values, and it rounds no input.

    Returns:
        A Flax NNX model. Its `preprocessing` prepares a picture for it, or its `tokenizer` a text.
    """
    _require_dtype(name, dtype, "float32", "bfloat16")
    if place := gguf.locate(name):
        blueprint, weights = gguf.read(*place, os.fspath(name))
    else:
        blueprint, weights = _from_config(Files(name, names()), dtype)
    model: Any = nnx.eval_shape(lambda: blueprint.make(dtype=jnp.dtype(dtype), rngs=nnx.Rngs(0)))
    weights.fill(model, blueprint, dequantize)
    model.eval()
    return model


def _from_config(files: Files, dtype: DTypeLike) -> tuple[Blueprint, Weights]:
    config = files.config("config.json")
    weights = quantized.weights(config, files)
    is_timm = config.get("model_type", str, "timm_wrapper") == "timm_wrapper"
    if is_timm and "architecture" in config.values:
        _require_dtype(files.name, dtype, "float32")
        config.require(quantization_config=None)
        return timm.blueprint(config), weights
    return transformers.blueprint(config, files, weights), weights


def _require_dtype(name: PathLike, dtype: DTypeLike, *known: str) -> None:
    if not any(dtype == each or dtype == np.dtype(each) for each in known):
        raise ValueError(f"dtype={dtype!r} must be {' or '.join(known)} for {str(name)!r}")
