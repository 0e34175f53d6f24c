"""A Llama checkpoint in llama.cpp, through its C functions, in files from its own quantizer."""

import ctypes
import functools
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import llama_cpp as llama
import numpy as np
import safetensors
from huggingface_hub import hf_hub_download
from llama_cpp._logger import set_verbose

from _speed.rounds import Call, generating, quickest
from _speed.worker import Ready, Setting
from _speed.workloads import NEW_TOKENS, PROMPT, TOP_K, Language

_ATTENTIONS = (llama.LLAMA_FLASH_ATTN_TYPE_DISABLED, llama.LLAMA_FLASH_ATTN_TYPE_ENABLED)
_CACHE_TYPES = (llama.GGML_TYPE_F16, llama.GGML_TYPE_F32)


def write_floats(name: str, file: Path) -> None:
    """The hub's bfloat16 checkpoint as a float32 GGUF file, with no tokenizer."""
    config = json.loads(Path(hf_hub_download(name, "config.json")).read_text())
    depth, heads = config["num_hidden_layers"], config["num_attention_heads"]
    size = config["hidden_size"] // heads
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_block_count(depth)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(size)
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, depth)
    checkpoint = Path(hf_hub_download(name, "model.safetensors")).read_bytes()
    for key, tensor in sorted(safetensors.deserialize(checkpoint)):
        if tensor["dtype"] != "BF16":
            raise ValueError(f"{key} of {name} must be BF16, got {tensor['dtype']}")
        bits = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16
        values = bits.view(np.float32).reshape(tensor["shape"])
        if key.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighbouring channels, and the checkpoint the two halves of a head.
            halves = values.reshape(-1, 2, size // 2, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(names.get_name(key, try_suffixes=(".weight",)), values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _write_quantized(name: str, kind: str, file: Path) -> None:
    write_floats(name, floats := file.with_name("floats.gguf"))
    options = llama.llama_model_quantize_default_params()
    options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if llama.llama_model_quantize(bytes(floats), bytes(file), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantize {name} to {kind}")


def new_context(model: Any, threads: int, attention: int, cache_type: int) -> Any:
    options = llama.llama_context_default_params()
    options.n_ctx = len(PROMPT) + 2 + NEW_TOKENS
    options.n_batch = options.n_ubatch = len(PROMPT)
    options.n_threads = options.n_threads_batch = threads
    options.flash_attn_type, options.type_k, options.type_v = attention, cache_type, cache_type
    if not (context := llama.llama_init_from_model(model, options)):
        raise RuntimeError("llama.cpp could not make a context")
    return context


def generator(context: Any) -> Callable[[int], list[int]]:
    """It samples as `zoo.generate` does by default."""
    sampler = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    llama.llama_sampler_chain_add(sampler, llama.llama_sampler_init_top_k(TOP_K))
    llama.llama_sampler_chain_add(sampler, llama.llama_sampler_init_dist(0))
    prompt, last = (llama.llama_token * len(PROMPT))(*PROMPT), (llama.llama_token * 1)()

    def generate(count: int) -> list[int]:
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        tokens, given = [], prompt
        for _ in range(count):
            # Such a batch asks for the logits of its last token only.
            if status := llama.llama_decode(context, llama.llama_batch_get_one(given, len(given))):
                raise RuntimeError(f"llama_decode gave the status {status}")
            tokens.append(llama.llama_sampler_sample(sampler, context, -1))
            last[0], given = tokens[-1], last
        return tokens

    return generate


def build(workload: Language, setting: Setting, kind: str) -> Ready:
    set_verbose(False)
    llama.llama_backend_init()
    file = setting.kept(f"{kind}.gguf", functools.partial(_write_quantized, workload.name, kind))

    def start() -> Call:
        model = llama.llama_model_load_from_file(bytes(file), llama.llama_model_default_params())
        if not model:
            raise RuntimeError(f"llama.cpp could not load {file}")
        choices = itertools.product(_ATTENTIONS, _CACHE_TYPES)
        contexts = (new_context(model, setting.threads, *choice) for choice in choices)
        return quickest(generating(workload, generator(context)) for context in contexts)

    return Ready(f"llama-cpp-python {llama.__version__}", start)
