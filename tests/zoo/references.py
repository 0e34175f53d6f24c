"""Small models as transformers and timm save them, and what those libraries compute with them.

    python -m tests.zoo.references tests/zoo/references.npz

Needs transformers and timm. For each case, the file keeps the config, the tensors' names and
shapes, and the result. The weights are drawn from their names.
"""

import functools
import json
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

TOKENS = np.random.default_rng(0).integers(0, 19, (2, 12))
MASK = np.int64(np.arange(12) < np.array([[12], [7]]))
TYPES = np.int64(np.arange(12) > np.array([[5], [2]]))

LAYERS = {"hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2}
LAYERS |= {"num_attention_heads": 4}
TEXT = LAYERS | {"vocab_size": 19, "max_position_embeddings": 64}
LLAMA = TEXT | {"num_key_value_heads": 2}
GPT2 = {"vocab_size": 19, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
VIT = LAYERS | {"image_size": 16, "patch_size": 4}
OLD = {"original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SLIDING = {"use_sliding_window": True, "sliding_window": 3}
SMALL = {"layers": [1, 2, 1, 1], "channels": [16, 16, 32, 48]}


def spelt_as_in_4(scaling):
    return {"rope_parameters": None, "layer_types": None, "rope_theta": 50, "rope_scaling": scaling}


# The class, the arguments of its config, and then changes to the saved file. None removes a key.
TRANSFORMERS = {
    "gpt2": ("GPT2LMHeadModel", GPT2),
    "gpt2-body": ("GPT2Model", GPT2 | {"activation_function": "relu", "scale_attn_weights": False}),
    "gpt2-untied": (
        "GPT2LMHeadModel",
        GPT2
        | {"tie_word_embeddings": False, "n_inner": 8, "scale_attn_by_inverse_layer_idx": True},
    ),
    "llama": ("LlamaForCausalLM", TEXT),
    "llama-tied": ("LlamaForCausalLM", LLAMA | {"tie_word_embeddings": True, "head_dim": 6}),
    "llama-biases": (
        "LlamaForCausalLM",
        LLAMA | {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu_pytorch_tanh"},
    ),
    "llama3": ("LlamaForCausalLM", LLAMA | {"rope_parameters": LLAMA3 | OLD | {"rope_theta": 50}}),
    "llama3-4": ("LlamaForCausalLM", LLAMA, spelt_as_in_4(LLAMA3 | OLD)),
    "llama-linear": ("LlamaForCausalLM", LLAMA, spelt_as_in_4({"type": "linear", "factor": 3.0})),
    "llama-dynamic": ("LlamaForCausalLM", LLAMA, spelt_as_in_4({"type": "dynamic", "factor": 2.0})),
    "mistral": ("MistralForCausalLM", LLAMA | {"sliding_window": 4, "rms_norm_eps": 0.1}),
    "mistral-whole": ("MistralForCausalLM", LLAMA | {"sliding_window": None, "head_dim": 4}),
    "qwen2": ("Qwen2ForCausalLM", LLAMA, spelt_as_in_4(None) | {"sliding_window": 3}),
    "qwen2-sliding": (
        "Qwen2ForCausalLM",
        LLAMA | SLIDING | {"max_window_layers": 1},
        spelt_as_in_4({"type": "yarn", "factor": 2.0} | OLD),
    ),
    "qwen3": ("Qwen3ForCausalLM", LLAMA | {"head_dim": 12, "tie_word_embeddings": True}),
    "qwen3-sliding": (
        "Qwen3ForCausalLM",
        LLAMA
        | SLIDING
        | {"layer_types": ["sliding_attention", "full_attention"], "attention_bias": True}
        | {"head_dim": 8, "rope_parameters": {"rope_type": "yarn", "factor": 4, "beta_fast": 2}},
    ),
    "bert": ("BertModel", TEXT),
    "bert-pretraining": ("BertForPreTraining", TEXT | {"hidden_act": "quick_gelu"}),
    "bert-labels": ("BertForTokenClassification", TEXT | {"layer_norm_eps": 0.1}),
    "bert-answers": ("BertForQuestionAnswering", TEXT | {"type_vocab_size": 3}),
    "vit": ("ViTForImageClassification", VIT),
    "vit-body": ("ViTModel", VIT | {"qkv_bias": False, "hidden_act": "gelu_fast"}),
    "vit-5": (
        "ViTForImageClassification",
        VIT | {"image_size": [8, 12], "patch_size": [2, 4], "num_channels": 1, "num_labels": 5},
    ),
}
TIMM = {
    "resnet18": SMALL,
    "resnet26": SMALL | {"num_classes": 0},
    "resnet34": {"channels": [8, 8, 8, 8], "in_chans": 1},
    "resnet10t": {"channels": [8, 16, 16, 16]},
    "resnet50d": SMALL,
    "resnet101s": SMALL,
    "resnet152": {"channels": [4, 4, 4, 4]},
    "wide_resnet50_2": SMALL,
    "resnext50_32x4d": SMALL,
    "mobilenetv2_050": {},
    "mobilenetv2_140": {},
    "mobilenetv2_110d": {},
    "mobilenetv3_small_050": {"num_classes": 0},
    "mobilenetv3_small_100": {},
    "mobilenetv3_large_075": {},
    "tf_mobilenetv3_large_100": {},
    "tf_mobilenetv3_small_minimal_100": {},
}


def pictures(height=66, width=52, channels=3):
    """Odd and even sides meet the strides. The second is brighter, so that its result differs."""
    x = np.random.default_rng(0).normal(size=(2, height, width, channels))
    return np.float32(x * np.reshape([1, 3], (2, 1, 1, 1)))


def drawn(name, shape):
    x = np.random.default_rng(zlib.crc32(name.encode())).uniform(-1, 1, shape)
    if len(shape) > 1:
        return np.float32(x * 2 / np.sqrt(np.prod(shape[1:])))
    return np.asarray(x / 4 + name.endswith(("weight", "running_var")), np.float32)


def write(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


@functools.cache
def _stored():
    with np.load(Path(__file__).with_suffix(".npz")) as file:
        return dict(file), json.loads(file["files"].tobytes())


def stored(case):
    """Its config, its tensors and its result."""
    results, files = _stored()
    config, shapes = files[case]
    return config, {name: drawn(name, shape) for name, shape in shapes.items()}, results[case]


def inputs(config):
    if "architecture" in config:
        return (pictures(channels=config["pretrained_cfg"]["input_size"][0]),)
    if config["model_type"] == "vit":
        return (pictures(*np.broadcast_to(config["image_size"], 2), config["num_channels"]),)
    return (TOKENS, MASK, TYPES) if config["model_type"] == "bert" else (TOKENS,)


def _redrawn(folder, changes=None):
    config, changes = json.loads((folder / "config.json").read_text()), changes or {}
    config = {k: v for k, v in (config | changes).items() if changes.get(k, 0) is not None}
    shapes = {name: x.shape for name, x in load_file(folder / "model.safetensors").items()}
    write(folder, config, {name: drawn(name, shape) for name, shape in shapes.items()})
    return config, shapes


def from_transformers(folder, case, name, arguments, changes=None):
    import torch
    import transformers

    kind = getattr(transformers, name)
    model = kind(kind.config_class(**json.loads(json.dumps(arguments))))
    model.save_pretrained(folder, save_original_format=case != "vit-5")
    config, shapes = _redrawn(folder, changes)
    given = [torch.from_numpy(x) for x in inputs(config)]
    if config["model_type"] == "bert":
        result = transformers.BertModel.from_pretrained(folder)(*given)
    elif config["model_type"] == "vit":
        result = kind.from_pretrained(folder)(given[0].permute(0, 3, 1, 2))
    else:
        result = transformers.AutoModelForCausalLM.from_pretrained(folder)(*given)
    return (config, shapes), result[0].detach().numpy()


def from_timm(folder, name, arguments):
    import timm
    import torch
    from timm.models._hub import save_for_hf

    model = timm.create_model(name, **{"num_classes": 7} | arguments)
    save_for_hf(model, folder, safe_serialization=True)
    config, shapes = _redrawn(folder)
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    result = model(torch.from_numpy(*inputs(config)).permute(0, 3, 1, 2))
    return (config, shapes), result.detach().numpy()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        made = {k: from_transformers(Path(root, k), k, *v) for k, v in TRANSFORMERS.items()}
        made |= {k: from_timm(Path(root, k), k, v) for k, v in TIMM.items()}
    files = json.dumps({case: own for case, (own, _) in made.items()}).encode()
    results = {case: result for case, (_, result) in made.items()}
    np.savez_compressed(sys.argv[1], files=np.frombuffer(files, np.uint8), **results)
