"""The zoo's language models from GGUF files. Absent keys have llama.cpp's defaults."""

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from jqnn._util import PathLike, existing_file
from jqnn.zoo.gpt2 import GPT2
from jqnn.zoo.llama import Llama
from jqnn.zoo.reading.config import Config, Positive
from jqnn.zoo.reading.files import HUB_NAME, Files
from jqnn.zoo.reading.gguf import blocks
from jqnn.zoo.reading.gguf.file import PART, GGUFTensor, names_gguf, read_model
from jqnn.zoo.reading.gguf.tokenizer import read_tokenizer
from jqnn.zoo.reading.rope import rope_options
from jqnn.zoo.reading.weights import Blueprint, LazyTensor, WeightReader

_Size = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
_TABLE, _HEAD, _STRETCH = "token_embd.weight", "output.weight", "rope_freqs.weight"
_SIZES = {
    "context": "context_length",
    "width": "embedding_length",
    "hidden": "feed_forward_length",
    "depth": "block_count",
    "heads": "attention.head_count",
}
_LINEARS = {
    **{f"{each}_proj": f"attn_{each}" for each in "qkv"},
    **{f"{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")},
    "o_proj": "attn_output",
}
_LLAMA_NAMES = {
    "^embed_tokens": "token_embd",
    "^norm": "output_norm",
    "^lm_head": "output",
    "^layers": "blk",
    r"(self_attn|mlp)\.": "",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    r"\b([qk]_norm)": r"attn_\1",
    **_LINEARS,
}
_GPT2_NAMES = {
    "^wte": "token_embd",
    "^wpe": "position_embd",
    "^ln_f": "output_norm",
    "^lm_head": "output",
    r"^h\.": "blk.",
    "ln_1": "attn_norm",
    "ln_2": "ffn_norm",
    r"attn\.c_attn": "attn_qkv",
    r"attn\.c_proj": "attn_output",
    r"mlp\.c_fc": "ffn_up",
    r"mlp\.c_proj": "ffn_down",
}


def locate(name: PathLike) -> tuple[Files, str] | None:
    """The folder or hub model that holds the GGUF file which `name` stands for, and that file."""
    if not isinstance(name, str | os.PathLike):
        return None
    path = Path(os.path.expanduser(text := os.fspath(name)))
    if text and path.is_dir():
        found = [] if (path / "config.json").exists() else sorted(path.glob("*.gguf"))
        models = [x.name for x in found if not (p := PART.fullmatch(x.name)) or int(p[2]) == 1]
        if len(models) > 1:
            raise ValueError(f"{text!r} has several GGUF files. Give one of {', '.join(models)}")
        return (Files(path, ()), models[0]) if models else None
    if not names_gguf(path):
        return None
    *owner, file = text.split("/", 2)
    is_hub = isinstance(name, str) and len(owner) == 2 and HUB_NAME.fullmatch("/".join(owner))
    if is_hub and not os.path.isdir(owner[0]):
        return Files("/".join(owner), ()), file
    return Files(existing_file(path, "the model").parent, ()), path.name


def read(files: Files, file: str, name: str) -> tuple[Blueprint, WeightReader]:
    config, tensors = read_model(files, file, name)
    kind = config.choice("general.architecture", ("llama", "qwen2", "qwen3", "gpt2"))
    config.require(**{"general.type": "model", f"{kind}.attention.causal": True})
    config.require(**{f"{kind}.expert_count": 0})
    for key, tensor in tensors.items():
        if tensor.kind not in blocks.KINDS:
            raise ValueError(
                f"{key} of {name!r} has the type {tensor.kind}, but the zoo reads only "
                f"{', '.join(blocks.KINDS)}"
            )
    if _TABLE not in tensors:
        raise ValueError(f"the weights of {name!r} lack {_TABLE}")
    options = {ours: config.get(f"{kind}.{key}", _Size) for ours, key in _SIZES.items()}
    if options["depth"] > len(tensors):
        config.refuse(f"{kind}.block_count", f"but only {len(tensors)} tensors")
    if options["width"] != tensors[_TABLE].shape[-1]:
        config.refuse(f"{kind}.embedding_length", f"but {_TABLE} is {tensors[_TABLE].shape}")
    options |= {"vocabulary": tensors[_TABLE].shape[0], "tied": _HEAD not in tensors}
    heads: dict[str, int] = {}  # of the tensors whose rows are interleaved

    def index() -> dict[str, LazyTensor]:
        return {key: LazyTensor(functools.partial(_tensor, key, tensors, heads)) for key in tensors}

    weights = WeightReader(name, index, is_compact=True)
    if kind == "gpt2":
        options["epsilon"] = config.get("gpt2.attention.layer_norm_epsilon", Positive)
        config.require(**{"gpt2.attention.head_count_kv": options["heads"]})
    else:
        options |= _llama_options(config, kind, options, tensors, weights)
        heads |= {"q": options["heads"], "k": options["key_heads"]} if kind == "llama" else {}
    options["tokenizer"] = read_tokenizer(config, kind)

    def make(**given: Any) -> Any:
        try:
            return (GPT2 if kind == "gpt2" else Llama)(**options, **given)
        except ValueError as error:
            raise ValueError(f"the sizes of {name!r} do not fit together: {error}") from error

    if kind == "gpt2":
        return Blueprint(make, "^$", _GPT2_NAMES), weights
    return Blueprint(make, f"^{_STRETCH}$", _LLAMA_NAMES), weights


def _tensor(key: str, tensors: Mapping[str, GGUFTensor], heads: Mapping[str, int]) -> Any:
    """Decode a tensor. "llama" interleaves the halves of each query and key head, so undo that."""
    kind, shape, stored = tensors[key]
    data = stored.whole()
    if (found := re.fullmatch(r"blk\.\d+\.attn_([qk])\.\w+", key)) and heads:
        if len(shape) > 2 or shape[0] % (2 * heads[found[1]]):
            raise ValueError(f"its shape {shape} does not hold {heads[found[1]]} heads")
        order = np.arange(shape[0]).reshape(heads[found[1]], -1, 2).swapaxes(1, 2).ravel()
        data = data.reshape(shape[0], -1)[order].reshape(data.shape)
    return blocks.decoded(kind, data, shape)


def _llama_options(
    config: Config,
    kind: str,
    sizes: Mapping[str, Any],
    tensors: Mapping[str, GGUFTensor],
    weights: WeightReader,
) -> dict[str, Any]:
    size = config.get(f"{kind}.attention.key_length", _Size, sizes["width"] // sizes["heads"])
    if not 0 < size * sizes["heads"] <= max(tensor.shape[0] for tensor in tensors.values()):
        config.refuse(f"{kind}.attention.head_count", f"but no tensor has such heads of {size}")
    config.require(
        **{f"{kind}.{x}": size for x in ("attention.value_length", "rope.dimension_count")}
    )
    rope = _rope_options(config, f"{kind}.rope.", size, sizes["context"])
    if _STRETCH in weights:
        stretch = np.float64(weights.reals(_STRETCH))
        if stretch.shape != (size // 2,) or not (np.isfinite(stretch) & (stretch > 0)).all():
            raise ValueError(f"{_STRETCH} of {config.where} must be {size // 2} positive numbers")
        rope["rope_stretch"] = tuple((stretch * rope["rope_stretch"]).tolist())
    return rope | {
        "key_heads": config.get(f"{kind}.attention.head_count_kv", _Size, sizes["heads"]),
        "head_size": size,
        "epsilon": config.get(f"{kind}.attention.layer_norm_rms_epsilon", Positive),
        "biased": [ours for ours, theirs in _LINEARS.items() if f"blk.0.{theirs}.bias" in tensors],
        "normalizes_heads": kind == "qwen3",
    }


def _rope_options(config: Config, prefix: str, size: int, context: int) -> dict[str, Any]:
    """Translate GGUF's rotary keys into those of transformers, and read these."""
    kind = config.choice(f"{prefix}scaling.type", ("none", "linear", "yarn"), "linear")
    factor = config.get(f"{prefix}scale_linear", float, 0.0)  # the early name
    factor = config.get(f"{prefix}scaling.factor", float, factor) or 1.0
    rope: dict[str, Any] = {"rope_theta": config.get(f"{prefix}freq_base", Positive, 10_000.0)}
    if kind != "none":
        rope |= {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        original = config.get(f"{prefix}scaling.original_context_length", _Size, context)
        rope["original_max_position_embeddings"] = original
        rope |= config.options(
            Positive, **{end: f"{prefix}scaling.yarn_{end}" for end in ("beta_fast", "beta_slow")}
        )
        config.require(**{f"{prefix}scaling.yarn_log_multiplier": 0})
        config.require(**{f"{prefix}scaling.yarn_{x}_factor": 1 for x in ("ext", "attn")})
    options = rope_options(Config(config.where, {"rope_parameters": rope}), size, context)
    options["rope_gain"] *= config.get(f"{prefix}scaling.attn_factor", Positive, 1.0)
    return options
