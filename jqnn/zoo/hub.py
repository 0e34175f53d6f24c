"""Loading a pretrained model from the Hugging Face hub, a folder or a GGUF file."""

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
from jqnn.zoo.reading.weights import Blueprint, WeightReader
from jqnn.zoo.resnet import ResNet
from jqnn.zoo.vit import ViT


def names() -> tuple[str, ...]:
    """List some hub names to start with. `load` also takes other models of these architectures.

    Returns:
        The names, with at least one for each class of the zoo.
    """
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
    """Load a pretrained model from the Hugging Face hub, a folder or a GGUF file.

    The model's `config.json`, or the GGUF file's metadata, decides its class. The docstring of each
    class says which checkpoints it reads. Models with code of their own, unmerged adapters, pruned
    heads or cross-attention are refused.

    A folder has `config.json`, as transformers 4, transformers 5 or timm writes it, and
    `model.safetensors` or its shards. `tokenizer.json`, `tokenizer_config.json`,
    `chat_template.jinja` and `preprocessor_config.json` are read if they are there.

    Weights from GGUF files and from GPTQ, AWQ, compressed-tensors and FP8 checkpoints stay
    quantized, as `QTensor`s. A checkpoint's settings come from its `quantization_config`, or else
    from a folder's `quantize_config.json` or `quant_config.json`.

    Args:
        name: A hub name, a folder or a GGUF file. A folder comes before a hub model of the same
            name, and a `Path` is never looked up on the hub. A GGUF model is its file, any part of
            a split file, a folder with one such model and no `config.json`, or
            "owner/model/file.gguf" on the hub.
        dtype: The type that the model computes in, whatever its files hold. A transformer may have
            `jnp.bfloat16`.
        dequantize: Whether to turn quantized weights into floats, so that the model can be trained
            or quantized again. The model then quantizes no activations either.

    Returns:
        A Flax NNX model in evaluation mode. An image model has a `preprocessing` attribute, which
        is None unless it takes one or three channels. A text model has a `tokenizer` attribute,
        which is None if its files have no tokenizer.

    Raises:
        ValueError: If there is no such model, if a setting that would change the result is not
            supported, or if a tensor is missing or left over. The message names it.
        OSError: If a download fails.

    Examples:
        `zoo.load("openai-community/gpt2")` downloads a model. This example loads a local file:

        >>> import tempfile
        >>> from flax import nnx
        >>> from jqnn import interop, zoo
        >>> tiny = zoo.Llama(vocabulary=32, width=18, hidden=16, depth=1, rngs=nnx.Rngs(0))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     interop.to_gguf(tiny, f"{folder}/tiny.gguf")
        ...     model = zoo.load(f"{folder}/tiny.gguf")
        >>> type(model).__name__, model.context
        ('Llama', 8192)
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


def _from_config(files: Files, dtype: DTypeLike) -> tuple[Blueprint, WeightReader]:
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
