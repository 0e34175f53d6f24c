"""The configs that Hugging Face's transformers writes. Absent keys have its defaults."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from jqnn.data.pictures import FILTERS, Preprocessing
from jqnn.zoo.bert import BERT
from jqnn.zoo.gpt2 import GPT2
from jqnn.zoo.llama import Llama
from jqnn.zoo.reading.config import Config, Count, Positive, Size
from jqnn.zoo.reading.files import Files
from jqnn.zoo.reading.rope import rope_options
from jqnn.zoo.reading.tokenizer import read_tokenizer
from jqnn.zoo.reading.weights import Blueprint, WeightReader
from jqnn.zoo.transformer import ACTIVATIONS
from jqnn.zoo.vit import ViT

_SIZES = {
    "width": "hidden_size",
    "hidden": "intermediate_size",
    "depth": "num_hidden_layers",
    "heads": "num_attention_heads",
}
_TEXT_SIZES = {**_SIZES, "vocabulary": "vocab_size", "context": "max_position_embeddings"}
_GPT2_SIZES = {
    "vocabulary": "vocab_size",
    "context": "n_positions",
    "width": "n_embd",
    "depth": "n_layer",
    "heads": "n_head",
}
_QWEN_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096}
_LLAMA_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "sliding_window": 4096},
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": {**_QWEN_DEFAULTS, "head_dim": 128},
}
_ENCODER_NAMES = {
    "^blocks": "encoder.layer",
    "o_proj": "attention.output.dense",
    "fc1": "intermediate.dense",
    "fc2": "output.dense",
}
_PROJECTIONS = {"q_proj": "query", "k_proj": "key", "v_proj": "value"}
_BERT_NAMES = {
    **_ENCODER_NAMES,
    **{ours: f"attention.self.{theirs}" for ours, theirs in _PROJECTIONS.items()},
    r"^(\w+_embeddings)": r"embeddings.\1",
    "^norm": "embeddings.LayerNorm",
    "norm1": "attention.output.LayerNorm",
    "norm2": "output.LayerNorm",
}
_VIT_NAMES = {
    "^patches": "embeddings.patch_embeddings.projection",
    "^(cls_token|position_embeddings)": r"embeddings.\1",
    "^norm": "layernorm",
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
}
_VIT_4_NAMES = _ENCODER_NAMES | {k: f"attention.attention.{v}" for k, v in _PROJECTIONS.items()}
_VIT_5_NAMES = {"^blocks": "layers", r"(\w_proj)": r"attention.\1", r"(fc\d)": r"mlp.\1"}
_HEAD = "lm_head.weight"


def blueprint(config: Config, files: Files, weights: WeightReader) -> Blueprint:
    kind = config.choice("model_type", _FAMILIES)
    config.require(per_layer_config={}, pruned_heads={})
    config.require(add_cross_attention=False, is_causal=kind not in ("bert", "vit"))
    if any(key.startswith("AutoModel") for key in config.section("auto_map").values):
        config.refuse("auto_map", "so it needs code of its own")
    if files.folder and files.find("adapter_config.json"):
        raise ValueError(f"{files.name!r} has an adapter_config.json: merge the adapter first")
    return _FAMILIES[kind](config, files, weights)


def _gpt2(config: Config, files: Files, weights: WeightReader) -> Blueprint:
    sizes = {ours: config.get(key, Size) for ours, key in _GPT2_SIZES.items()}
    config.require(**{_TEXT_SIZES[ours]: size for ours, size in sizes.items()})  # their aliases
    is_scaled = config.get("scale_attn_weights", bool, True)
    scale = 1 / math.sqrt(sizes["width"] / sizes["heads"]) if is_scaled else 1.0
    fades = config.get("scale_attn_by_inverse_layer_idx", bool, False)
    options: dict[str, Any] = sizes | {
        "hidden": config.get("n_inner", Size, None),
        "epsilon": config.get("layer_norm_epsilon", Positive, 1e-5),
        "activation": config.choice("activation_function", ACTIVATIONS, "gelu_new"),
        "scales": [scale / (1 + fades * layer) for layer in range(sizes["depth"])],
        "tokenizer": read_tokenizer(config, files),
    }
    tied, renames = _tying(config.under(tie_word_embeddings=True), weights, "wte.weight")
    make = functools.partial(GPT2, **options, tied=tied)
    return Blueprint(make, rf"\.attn\.(masked_)?bias$|^{_HEAD}", renames, outputs_first=False)


def _llama(config: Config, files: Files, weights: WeightReader) -> Blueprint:
    kind = config.get("model_type", str)
    config = config.under(**_LLAMA_DEFAULTS[kind])
    sizes = {ours: config.get(key, Size) for ours, key in _TEXT_SIZES.items()}
    size = config.get("head_dim", Size, sizes["width"] // sizes["heads"])
    biased = [*_PROJECTIONS] if kind == "qwen2" else []
    if kind in ("llama", "qwen3") and config.get("attention_bias", bool, False):
        biased += [*_PROJECTIONS, "o_proj"]
    if kind == "llama" and config.get("mlp_bias", bool, False):
        biased += ["gate_proj", "up_proj", "down_proj"]
    options: dict[str, Any] = sizes | {
        "key_heads": config.get("num_key_value_heads", Size, sizes["heads"]),
        "head_size": size,
        "epsilon": config.get("rms_norm_eps", Positive, 1e-6),
        "activation": config.choice("hidden_act", ACTIVATIONS, "silu"),
        "biased": biased,
        "normalizes_heads": kind == "qwen3",
        "windows": _windows(config, kind, sizes["depth"]),
        **rope_options(config, size, sizes["context"]),
        "tokenizer": read_tokenizer(config, files),
    }
    tied, renames = _tying(config, weights, "embed_tokens.weight")
    make = functools.partial(Llama, **options, tied=tied)
    return Blueprint(make, rf"rotary_emb\.inv_freq$|^{_HEAD}", renames)


def _windows(config: Config, kind: str, depth: int) -> list[int | None]:
    is_qwen = kind.startswith("qwen")
    if kind == "llama":
        config.require(sliding_window=None)
    has_window = not is_qwen or config.get("use_sliding_window", bool, False)
    window = config.get("sliding_window", Size, None) if has_window else None
    first = config.get("max_window_layers", Count, 28) if is_qwen else 0
    types = [f"{'sliding' if window and n >= first else 'full'}_attention" for n in range(depth)]
    if not (is_qwen and window):
        config.require(layer_types=types)
    types = config.get("layer_types", list[Literal["full_attention", "sliding_attention"]], types)
    if len(types) != depth:
        config.refuse("layer_types", f"but {depth} layers")
    return [window if each == "sliding_attention" else None for each in types]


def _tying(config: Config, weights: WeightReader, table: str) -> tuple[bool, dict[str, str]]:
    """Whether the head is the table, which a checkpoint may then hold under either name."""
    tied = config.get("tie_word_embeddings", bool, False)
    if not tied or _HEAD not in weights:
        return tied, {}
    if table in weights and weights.is_quantized(_HEAD):  # so it differs from the table
        return False, {}
    if table in weights and not np.array_equal(weights.reals(table), weights.reals(_HEAD)):
        config.refuse("tie_word_embeddings", f"but {_HEAD} differs from {table}")
    return tied, {} if table in weights else {table: _HEAD}


def _encoder_options(config: Config) -> dict[str, Any]:
    activation = config.choice("hidden_act", ACTIVATIONS, "gelu")
    return config.options(Positive, epsilon="layer_norm_eps") | {"activation": activation}


def _bert(config: Config, files: Files, _: WeightReader) -> Blueprint:
    config.require(position_embedding_type="absolute", is_decoder=False)
    options = config.options(Size, **_TEXT_SIZES, segments="type_vocab_size")
    options |= _encoder_options(config) | {"tokenizer": read_tokenizer(config, files)}
    # What lies outside the body reads the hidden states, and does not change them.
    unused_keys = r"^(pooler|cls|classifier|qa_outputs)\.|^embeddings\.(position|token_type)_ids$"
    return Blueprint(functools.partial(BERT, **options), unused_keys, _BERT_NAMES)


def _vit(config: Config, files: Files, weights: WeightReader) -> Blueprint:
    options = config.options(Size, **_SIZES, channels="num_channels") | _encoder_options(config)
    for ours, key in (("size", "image_size"), ("patch", "patch_size")):
        is_pair = isinstance(config.values.get(key), list)  # msgspec crashes on their union
        options |= config.options(tuple[Size, Size] if is_pair else Size, **{ours: key})
    config.require(head_dim=options.get("width", 768) // options.get("heads", 12))
    options["qkv_bias"] = config.get("qkv_bias", bool, True)
    options["preprocessing"] = _pictures(
        files, options.get("size", 224), options.get("channels", 3)
    )
    has_head = "classifier.bias" in weights or any(
        "Classification" in name for name in config.get("architectures", list[str], [])
    )
    options["num_classes"] = len(weights.read("classifier.bias")) if has_head else 0
    blocks = _VIT_5_NAMES if "layers.0.mlp.fc1.weight" in weights else _VIT_4_NAMES
    unused_keys = r"^pooler\.|^embeddings\.mask_token$"
    return Blueprint(functools.partial(ViT, **options), unused_keys, _VIT_NAMES | blocks)


def _pictures(files: Files, size: int | tuple[int, int], channels: int) -> Preprocessing | None:
    if channels not in (1, 3):
        return None
    file = "preprocessor_config.json"
    config = files.config(file) if files.find(file) else Config(file, {})
    config.require(do_resize=True, do_rescale=True, rescale_factor=1 / 255)
    config.require(do_center_crop=False, do_pad=False)
    height, width = np.broadcast_to(size, 2).tolist()
    if height != width or config.get("size", Any, None) not in (height, [height, width]):
        config.require(size={"height": height, "width": width})
    mean, std = (
        config.get(key, float | tuple[float, ...], 0.5) for key in ("image_mean", "image_std")
    )
    if not config.get("do_normalize", bool, True):
        mean, std = 0.0, 1.0
    mean, std = ((x,) * channels if isinstance(x, float) else x for x in (mean, std))
    resample = config.get("resample", Literal[0, 1, 2, 3, 4, 5], FILTERS.index("bilinear"))
    return Preprocessing(size, 1.0, mean, std, FILTERS[resample], crop=False)


_FAMILIES: dict[str, Callable[[Config, Files, WeightReader], Blueprint]] = {
    "gpt2": _gpt2,
    **dict.fromkeys(_LLAMA_DEFAULTS, _llama),
    "bert": _bert,
    "vit": _vit,
}
