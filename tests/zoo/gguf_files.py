"""GGUF files, made with the `gguf` package from checkpoints that transformers would save."""

import gguf
import numpy as np

from tests.zoo import references

Type = gguf.GGMLQuantizationType
# Where a block holds its float16 numbers.
HALVES = {
    **dict.fromkeys(("Q8_0", "Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS"), slice(0, 2)),
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), slice(0, 4)),
    **dict.fromkeys(("Q3_K", "Q6_K"), slice(-2, None)),
    "Q2_K": slice(-4, None),
}
KINDS = (*HALVES, "MXFP4")


def random_blocks(kind, shape, seed=0):
    """Bytes with every field drawn. Scales have either sign, and some are 0."""
    rng, (block, size) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[Type[kind]]
    data = rng.integers(0, 256, (shape[0] * shape[1] // block, size), np.uint8)
    if kind == "MXFP4":
        data[:, 0] = rng.integers(118, 124, len(data))
    else:
        halves = rng.normal(size=data[:, HALVES[kind]].view(np.float16).shape)
        halves[::7, 0] = 0
        data[:, HALVES[kind]] = np.float16(halves * 1e-3).view(np.uint8)
    return data.reshape(shape[0], -1)


def llama(width=256, rows=32):
    """A config and float tensors, wide enough for any type."""
    sizes = {"hidden_size": width, "intermediate_size": width, "vocab_size": rows}
    config = {"model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 4, **sizes}
    config |= {"num_key_value_heads": 2, "max_position_embeddings": 64, "rms_norm_eps": 1e-5}
    shapes = dict.fromkeys(("model.embed_tokens", "lm_head"), (rows, width))
    for name in ("q", "k", "v", "o", "gate", "up", "down"):
        owner = "self_attn" if len(name) == 1 else "mlp"
        shapes[f"model.layers.0.{owner}.{name}_proj"] = (width // (1 + (name in "kv")), width)
    for name in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        shapes[f"model.{name}"] = (width,)
    return config, {f"{name}.weight": references.drawn(name, x) for name, x in shapes.items()}


def converted(config, tensors):
    """The metadata and the tensors that llama.cpp's converter makes of a checkpoint."""
    kind = config["model_type"].replace("mistral", "llama")
    if kind == "gpt2":
        depth, heads = config["n_layer"], {}
        keys = {"context_length": config["n_positions"], "embedding_length": config["n_embd"]}
        keys |= {"feed_forward_length": config.get("n_inner") or 4 * config["n_embd"]}
        keys |= {"attention.head_count": config["n_head"]}
        keys |= {"attention.layer_norm_epsilon": config["layer_norm_epsilon"]}
    else:
        depth = config["num_hidden_layers"]
        heads = {"q": config["num_attention_heads"], "k": config["num_key_value_heads"]}
        rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
        keys = {
            "context_length": config["max_position_embeddings"],
            "embedding_length": config["hidden_size"],
            "feed_forward_length": config["intermediate_size"],
            "attention.head_count": heads["q"],
            "attention.head_count_kv": heads["k"],
            "attention.key_length": config.get("head_dim"),
            "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
            "rope.freq_base": float(rope.get("rope_theta", config.get("rope_theta", 1e4))),
        }
        if (scaling := rope.get("rope_type", rope.get("type"))) in ("linear", "yarn"):
            keys |= {"rope.scaling.type": scaling, "rope.scaling.factor": float(rope["factor"])}
            original = rope.get("original_max_position_embeddings")
            keys["rope.scaling.original_context_length"] = original
    architecture = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}[kind]
    names, found = gguf.get_tensor_name_map(architecture, depth), {}
    for name, x in tensors.items():
        if kind == "gpt2" and ".c_" in name:
            x = x.T
        if kind == "llama" and ("q_proj" in name or "k_proj" in name):
            halves = x.reshape(heads["q" if "q_proj" in name else "k"], 2, -1, *x.shape[1:])
            x = halves.swapaxes(1, 2).reshape(x.shape)
        found[names.get_name(name, (".weight", ".bias"))] = x
    keys = {f"{kind}.{key}": value for key, value in (keys | {"block_count": depth}).items()}
    return {"general.architecture": kind, **keys}, found


def write(path, keys, tensors, **options):
    """A tensor is an array, or a type's name and its bytes. None leaves a key or a tensor out."""
    writer = gguf.GGUFWriter(path, keys["general.architecture"], **options)
    for key, value in keys.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, x in tensors.items():
        if isinstance(x, tuple):
            writer.add_tensor(name, x[1], raw_dtype=Type[x[0]])
        elif x is not None:
            writer.add_tensor(name, np.ascontiguousarray(x))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantized(kind, width=256):
    """A Llama whose matrices are all of one type: its metadata, its tensors and their values."""
    keys, tensors = converted(*llama(width))
    reals = dict(tensors)
    for seed, (name, x) in enumerate(reals.items()):
        if x.ndim == 2:
            data = random_blocks(kind, x.shape, seed)
            tensors[name], reals[name] = (kind, data), gguf.dequantize(data, Type[kind])
    return keys, tensors, reals
