"""Pretrained weights from the Hugging Face hub."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors
from flax import nnx
from jax.typing import DTypeLike
from PIL import Image

from jqnn._util import first_line, lookup
from jqnn.data.pictures import Preprocessing
from jqnn.data.text import Tokenizer
from jqnn.zoo.bert import BERT
from jqnn.zoo.gpt2 import GPT2
from jqnn.zoo.llama import Llama
from jqnn.zoo.mobilenet import MobileNet
from jqnn.zoo.resnet import ResNet
from jqnn.zoo.vit import ViT

Config = Mapping[str, Any]
Maker = Callable[..., nnx.Module]  # takes `rngs`

_TORCH_NAMES = {
    **dict.fromkeys(("kernel", "scale", "embedding"), "weight"),
    "mean": "running_mean",
    "var": "running_var",
}
_VIT_NAMES = {
    "^patches": "vit.embeddings.patch_embeddings.projection",
    "^(cls_token|position_embeddings)": r"vit.embeddings.\1",
    "^blocks": "vit.encoder.layer",
    "^norm": "vit.layernorm",
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "q_proj": "attention.attention.query",
    "k_proj": "attention.attention.key",
    "v_proj": "attention.attention.value",
    "o_proj": "attention.output.dense",
    "fc1": "intermediate.dense",
    "fc2": "output.dense",
}
# Keys of a config that change a model, with the one value that ours has. Each is the default too.
_RESNET_FIXED = {"global_pool": "avg", "model_args": {}}
_VIT_FIXED = {"hidden_act": "gelu", "qkv_bias": True, "num_channels": 3}
_VIT_PICTURES_FIXED = {
    **dict.fromkeys(("do_resize", "do_rescale", "do_normalize"), True),
    "do_center_crop": False,
    "rescale_factor": 1 / 255,
}
_GPT2_FIXED = {
    **dict.fromkeys(("scale_attn_weights", "tie_word_embeddings"), True),
    **dict.fromkeys(("scale_attn_by_inverse_layer_idx", "add_cross_attention"), False),
    "activation_function": "gelu_new",
}
_LLAMA_FIXED = {
    **dict.fromkeys(("attention_bias", "mlp_bias", "rope_interleaved"), False),
    **dict.fromkeys(("rope_scaling", "rope_parameters", "sliding_window")),
    "hidden_act": "silu",
}


@dataclasses.dataclass(frozen=True)
class _Entry:
    maker: Callable[[str, Config], Maker]
    renames: Mapping[str, str] = dataclasses.field(default_factory=dict)  # ours to the file's
    outputs_first: bool = True  # whether the file's kernels are `(out, in, *window)`
    dtypes: tuple[str, ...] = ("float32", "bfloat16")


def _require(name: str, config: Config, fixed: Config) -> None:
    for key, value in fixed.items():
        if config.get(key) not in (None, value):
            raise ValueError(
                f"the config of {name!r} has {key}={config[key]!r}, "
                f"but the zoo's model is built for {value!r}"
            )


def _resnet(architecture: str, depths: tuple[int, ...], bottleneck: bool) -> _Entry:
    def maker(name: str, config: Config) -> Maker:
        pictures = config["pretrained_cfg"]
        _require(name, config, {**_RESNET_FIXED, "architecture": architecture})
        side = pictures["input_size"][-1]
        _require(name, pictures, {"crop_mode": "center", "input_size": [3, side, side]})
        preprocessing = Preprocessing(
            size=side,
            crop_fraction=pictures["crop_pct"],
            mean=tuple(pictures["mean"]),
            std=tuple(pictures["std"]),
            interpolation=pictures["interpolation"],
        )
        options = {"num_classes": config["num_classes"], "preprocessing": preprocessing}
        return lambda dtype, rngs: ResNet(depths, bottleneck=bottleneck, **options, rngs=rngs)

    return _Entry(maker, dtypes=("float32",))


def _vit(name: str, config: Config) -> Maker:
    pictures = json.loads(_text(name, "preprocessor_config.json"))
    side = config["image_size"]
    size = {"height": side, "width": side} if isinstance(pictures["size"], dict) else side
    _require(name, config, _VIT_FIXED)
    _require(name, pictures, {**_VIT_PICTURES_FIXED, "size": size})
    mean, std = (tuple(pictures[key]) for key in ("image_mean", "image_std"))
    interpolation = Image.Resampling(pictures.get("resample", Image.Resampling.BILINEAR)).name
    return functools.partial(
        ViT,
        size=side,
        patch=config["patch_size"],
        width=config["hidden_size"],
        hidden=config["intermediate_size"],
        depth=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        num_classes=len(config["id2label"]),
        epsilon=config["layer_norm_eps"],
        preprocessing=Preprocessing(side, 1.0, mean, std, interpolation.lower(), crop=False),
    )


def _gpt2(name: str, config: Config) -> Maker:
    _require(name, config, {**_GPT2_FIXED, "n_inner": 4 * config["n_embd"]})
    return functools.partial(
        GPT2,
        vocabulary=config["vocab_size"],
        context=config["n_positions"],
        width=config["n_embd"],
        depth=config["n_layer"],
        heads=config["n_head"],
        epsilon=config["layer_norm_epsilon"],
        tokenizer=Tokenizer(_text(name, "tokenizer.json"), config["eos_token_id"]),
    )


def _llama(name: str, config: Config) -> Maker:
    size = config["hidden_size"] // config["num_attention_heads"]
    given = {"tie_word_embeddings": False, **config}
    _require(name, given, {**_LLAMA_FIXED, "head_dim": size, "tie_word_embeddings": True})
    return functools.partial(
        Llama,
        vocabulary=config["vocab_size"],
        context=config["max_position_embeddings"],
        width=config["hidden_size"],
        hidden=config["intermediate_size"],
        depth=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        key_heads=config["num_key_value_heads"],
        rope_base=float(config["rope_theta"]),
        epsilon=config["rms_norm_eps"],
        tokenizer=Tokenizer(_text(name, "tokenizer.json"), config["eos_token_id"]),
    )


def _mobilenet(name: str, config: Config) -> Maker:
    pictures = config["pretrained_cfg"]
    mean, std = tuple(pictures["mean"]), tuple(pictures["std"])
    preprocessing = Preprocessing(224, pictures["crop_pct"], mean, std, pictures["interpolation"])
    return lambda dtype, rngs: MobileNet(preprocessing=preprocessing, rngs=rngs)


def _bert(name: str, config: Config) -> Maker:
    tokenizer = Tokenizer(_text(name, "tokenizer.json"))
    return functools.partial(BERT, width=384, hidden=1536, depth=6, tokenizer=tokenizer)


_BERT_NAMES = {
    r"^(\w+_embeddings)": r"embeddings.\1",
    "^norm": "embeddings.LayerNorm",
    "^blocks": "encoder.layer",
    "norm1": "attention.output.LayerNorm",
    "norm2": "output.LayerNorm",
    "q_proj": "attention.self.query",
    "k_proj": "attention.self.key",
    "v_proj": "attention.self.value",
    "o_proj": "attention.output.dense",
    "fc1": "intermediate.dense",
    "fc2": "output.dense",
}
_MODELS = {
    "timm/mobilenetv3_small_100.lamb_in1k": _Entry(_mobilenet, dtypes=("float32",)),
    "sentence-transformers/all-MiniLM-L6-v2": _Entry(_bert, _BERT_NAMES),
    "timm/resnet18.a1_in1k": _resnet("resnet18", (2, 2, 2, 2), bottleneck=False),
    "timm/resnet50.a1_in1k": _resnet("resnet50", (3, 4, 6, 3), bottleneck=True),
    "google/vit-base-patch16-224": _Entry(_vit, _VIT_NAMES),
    "openai-community/gpt2": _Entry(_gpt2, outputs_first=False),
    "distilbert/distilgpt2": _Entry(_gpt2, {"^": "transformer."}, outputs_first=False),
    "HuggingFaceTB/SmolLM2-135M-Instruct": _Entry(_llama, {"^": "model."}),
}


def names() -> tuple[str, ...]:
    """The hub names that `load` takes."""
    return tuple(_MODELS)


def load(name: str, *, dtype: DTypeLike = jnp.float32) -> ResNet | ViT | GPT2 | Llama:
    """A pretrained model in evaluation mode. A transformer may have `dtype=jnp.bfloat16`.

    Its `preprocessing` prepares a picture for it, or its `tokenizer` a text.
    """
    entry = lookup("model", name, _MODELS)
    if not any(dtype == known or dtype == np.dtype(known) for known in entry.dtypes):
        raise ValueError(f"dtype={dtype!r} must be {' or '.join(entry.dtypes)} for {name!r}")
    make = entry.maker(name, json.loads(_text(name, "config.json")))
    model: Any = nnx.eval_shape(lambda: make(dtype=jnp.dtype(dtype), rngs=nnx.Rngs(0)))
    with safetensors.safe_open(_download(name, "model.safetensors"), "numpy") as file:
        _fill(model, file.get_tensor, entry)
    model.eval()
    return model


def _fill(model: nnx.Module, read: Callable[[str], np.ndarray], entry: _Entry) -> None:
    """Set every variable from a PyTorch checkpoint."""
    state = nnx.state(model)
    for (*owner, leaf), variable in nnx.to_flat_state(state):
        key = ".".join(map(str, (*owner, _TORCH_NAMES.get(str(leaf), leaf))))
        for ours, theirs in entry.renames.items():
            key = re.sub(ours, theirs, key)
        tensor = read(key)
        if leaf == "kernel" and entry.outputs_first:
            tensor = tensor.transpose(*range(2, tensor.ndim), 1, 0)
        if tensor.shape != variable.shape:
            raise ValueError(
                f"{key} has shape {tensor.shape}, but the model needs {variable.shape}"
            )
        variable.set_value(jnp.asarray(tensor.astype(variable.dtype, copy=False)))
    nnx.update(model, state)


def _text(name: str, file: str) -> str:
    return _download(name, file).read_text("utf-8")


def _download(name: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, file))
    except Exception as error:  # the client has many kinds of network error
        raise OSError(f"cannot download {file} of {name!r}: {first_line(error)}") from error
