"""Choosing the transformers class for a model, with its config and its names for the weights."""

import dataclasses
import json
import math
from typing import Any

import numpy as np

from jqnn._util import warn
from jqnn.core import checks
from jqnn.data.word_patterns import QWEN2
from jqnn.interop.language.weights import HEAD, ModelWeights, Part
from jqnn.model.language import Architecture

Config = dict[str, Any]

_QKV, _MLP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj", "down_proj")
_OPT_NAMES = {"wte": "embed_tokens", "wpe": "embed_positions", "ln_f": "final_layer_norm"}
_OPT_BLOCK_NAMES = {
    "ln_1": "self_attn_layer_norm",
    "attn/c_proj": "self_attn.out_proj",
    "ln_2": "final_layer_norm",
    "mlp/c_fc": "fc1",
    "mlp/c_proj": "fc2",
}
_OPT_EPSILON, _OPT_OFFSET = 1e-5, 2  # it never reads the first rows of its positions


def in_transformers(weights: ModelWeights) -> tuple[Config, dict[str, Part]]:
    a = weights.architecture
    config, parts = (_opt if a.family == "gpt2" else _llama)(weights)
    sizes = {
        "vocab_size": a.vocabulary,
        "max_position_embeddings": a.context,
        "hidden_size": a.width,
        "num_hidden_layers": a.depth,
        "num_attention_heads": a.heads,
        "tie_word_embeddings": HEAD not in weights.parts,
        **dict.fromkeys(("dtype", "torch_dtype"), a.dtype),
    }
    return config | sizes, parts | ({HEAD: weights.parts[HEAD]} if HEAD in weights.parts else {})


def _llama(weights: ModelWeights) -> tuple[Config, dict[str, Part]]:
    a, biased = weights.architecture, weights.biased
    if not a.rope_scaling:
        raise ValueError(
            f"the model has rope_stretch={checks.brief(a.rope_stretch)} and "
            f"rope_gain={a.rope_gain}, which none of the usual rope_scaling settings gives"
        )
    # transformers gives every Qwen2 model Qwen's way to split a text.
    is_qwen = not weights.tokenizer or json.dumps(QWEN2) in weights.tokenizer.definition
    name, config, with_bias = _llama_class(a, set(biased), any(weights.named("q_norm")), is_qwen)
    for key in sorted(biased.keys() - set(with_bias)):
        biased[key].refuse(f"has a bias, for which {name}ForCausalLM has no place")
    if name == "Qwen2" and not is_qwen:
        warn(
            "only Qwen2's class has these windows: read its tokenizer with PreTrainedTokenizerFast"
        )
    for part in (part for part in weights.named(*with_bias) if part.bias is None):
        part.bias = np.zeros(part.weight.shape[0], np.float32)
    scaling = dict(a.rope_scaling)
    config |= {
        "architectures": [f"{name}ForCausalLM"],
        "model_type": name.lower(),
        "intermediate_size": a.hidden,
        "num_key_value_heads": a.key_heads,
        "head_dim": a.head_size,
        "hidden_act": a.activation,
        "rms_norm_eps": a.epsilon,
        "rope_theta": a.rope_base,
        "rope_scaling": None if scaling["rope_type"] == "default" else scaling,
    }
    body = (pair for pair in weights.parts.items() if pair[0] != HEAD)
    return config, {f"model.{key.replace('/', '.')}": part for key, part in body}


def _llama_class(
    a: Architecture, biased: set[str], normalizes_heads: bool, is_qwen: bool
) -> tuple[str, Config, tuple[str, ...]]:
    """Its name, its own settings, and the layers that then have a bias."""
    if len(sizes := set(a.windows) - {None}) > 1:
        raise ValueError(f"the model has windows={a.windows}, but a config has only one size")
    window = next(iter(sizes), None)
    qwen = {
        "use_sliding_window": window is not None,
        "sliding_window": window,
        "max_window_layers": a.windows.index(window) if window else a.depth,
        "layer_types": [f"{'sliding' if own else 'full'}_attention" for own in a.windows],
    }
    attention = (*_QKV, "o_proj") if biased & {*_QKV, "o_proj"} else ()
    if normalizes_heads:
        return "Qwen3", qwen | {"attention_bias": bool(attention)}, attention
    if window and not biased and None not in a.windows:
        return "Mistral", {"sliding_window": window}, ()
    if window or (is_qwen and biased == set(_QKV)):
        return "Qwen2", qwen, _QKV
    mlp = _MLP if biased & set(_MLP) else ()
    return "Llama", {"attention_bias": bool(attention), "mlp_bias": bool(mlp)}, attention + mlp


def _opt(weights: ModelWeights) -> tuple[Config, dict[str, Part]]:
    """GPT-2's own class has `Conv1D`s, which cannot be compressed. OPT's takes the same steps."""
    a, parts = weights.architecture, {}
    if not math.isclose(a.epsilon, _OPT_EPSILON):
        raise ValueError(
            f"the model has epsilon={a.epsilon}, but a GPT-2 is written as OPTForCausalLM, "
            f"whose norms have {_OPT_EPSILON}"
        )
    positions = weights.parts["wpe"]
    positions.weight = np.pad(positions.weight, ((_OPT_OFFSET, 0), (0, 0)))
    for key, name in _OPT_NAMES.items():
        parts[f"model.decoder.{name}"] = weights.parts[key]
    for index, scale in enumerate(a.scales):
        block = f"model.decoder.layers.{index}"
        gain = 1.0 if scale is None else scale * math.sqrt(a.head_size)
        for place, name in enumerate(_QKV):
            own = _rows(weights.parts[f"h/{index}/attn/c_attn"], place * a.width, a.width)
            parts[f"{block}.self_attn.{name}"] = own if place else _times(own, gain)
        for key, name in _OPT_BLOCK_NAMES.items():
            parts[f"{block}.{name}"] = weights.parts[f"h/{index}/{key}"]
    config = {
        "architectures": ["OPTForCausalLM"],
        "model_type": "opt",
        "ffn_dim": a.hidden,
        "word_embed_proj_dim": a.width,
        "activation_function": a.activation,
        "do_layer_norm_before": True,
    }
    return config, parts


def _rows(part: Part, first: int, count: int) -> Part:
    rows = slice(first, first + count)
    bias = None if part.bias is None else part.bias[rows]
    return dataclasses.replace(part, weight=part.weight[rows], bias=bias)


def _times(part: Part, gain: float) -> Part:
    if not math.isclose(gain, 1, rel_tol=1e-6):
        part.divide_outputs(np.full(part.weight.shape[0], 1 / gain, np.float32))
    return part
