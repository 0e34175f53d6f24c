"""`to_gguf`: the architecture, and each tensor under llama.cpp's name for it."""

import collections
import math

import gguf
import numpy as np
from flax import nnx
from gguf import GGMLQuantizationType as Type

from jqnn._util import PathLike, replacing, writable_file
from jqnn.core import checks
from jqnn.interop.gguf_out.blocks import packed
from jqnn.interop.gguf_out.vocabulary import add_vocabulary
from jqnn.interop.language.folding import fold_rescaling
from jqnn.interop.language.weights import HEAD, ModelWeights, Part, weights_of
from jqnn.model.entries import EntryPoints
from jqnn.model.language import Architecture

_QKV = {"q_proj", "k_proj", "v_proj"}
_ACTIVATIONS = {"gpt2": ("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "llama": ("silu", "swish")}
_FILE_TYPES = {"F32": "ALL_F32", "MXFP4": "MOSTLY_MXFP4_MOE"}


def to_gguf(
    entries: EntryPoints | nnx.Module, path: PathLike, *, context: int | None = None
) -> None:
    """Write a language model as a GGUF file, for llama.cpp.

    The file holds the model's own codes and scales, so nothing is rounded twice. It also holds the
    tokenizer and the chat template. Without a tokenizer, the file takes only token ids. The presets
    "gguf-q4" and "gguf-q8" produce weights of GGUF's types, and float weights are written as they
    are. It needs the extra `gguf`.

    A `GPT2` is written as the architecture "gpt2", and needs the tanh form of GELU and the usual
    scaling of attention. A `Llama` needs SiLU. It is written as "qwen3" if it normalizes its heads,
    as "qwen2" if only its queries, keys and values have biases and that architecture fits, and
    otherwise as "llama". "qwen3" takes no other biases, and only linear or YaRN rotary scaling.

    Args:
        entries: The result of `jqnn.zoo.quantize`, also after `jqnn.save` and `jqnn.load`. A
            `zoo.GPT2` or `zoo.Llama` works too, as from `zoo.load` or `jqnn.quantize_params`.
        path: The file to write. An existing file is replaced only once the new one is complete.
        context: A shorter context length for a `Llama`. llama.cpp ignores sliding windows in these
            architectures, so a model that has one needs a context no longer than the window.

    Raises:
        ValueError: If GGUF has no type for a layer, or llama.cpp lacks a step of the model or of
            its tokenizer. The message names the layer or the setting.
    """
    writable_file(path)
    weights = weights_of(entries)
    fold_rescaling(weights)
    _require_steps(weights)
    writer = gguf.GGUFWriter(None, name := _name(weights))
    _add_sizes(writer, weights.architecture, _context(weights.architecture, context))
    if name != "gpt2":
        _add_rope(writer, weights.architecture)
    if name == "llama":
        for part in weights.named("q_proj", "k_proj"):
            _interleave(part, weights.architecture.head_size)
    _add_tensors(writer, weights)
    add_vocabulary(writer, weights.tokenizer, weights.architecture.vocabulary)
    with replacing(path) as stream:
        try:
            writer.write_header_to_file(stream.name)
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def _require_steps(weights: ModelWeights) -> None:
    a = weights.architecture
    if a.activation not in _ACTIVATIONS[a.family]:
        raise ValueError(
            f"the model has activation={a.activation!r}, but llama.cpp's {a.family} computes "
            f"{_ACTIVATIONS[a.family][0]!r}"
        )
    for index, scale in enumerate(a.scales):
        if scale is not None and not math.isclose(scale, a.head_size**-0.5, rel_tol=1e-6):
            raise ValueError(
                f"layer 'h/{index}/attn' multiplies its scores by {scale} (the model's scales), "
                f"but llama.cpp's gpt2 by {a.head_size**-0.5}"
            )
    for part in weights.parts.values():
        if part.inputs is not None:
            part.refuse(
                f"rounds its input to {part.inputs.dtype}, for which GGUF has no place. "
                "Use activations: {mode: float}, as the presets gguf-q4 and gguf-q8 do"
            )


def _name(weights: ModelWeights) -> str:
    """Of llama.cpp's architectures, the one that has all the model's steps."""
    a, biased = weights.architecture, weights.biased
    if a.family == "gpt2":
        return "gpt2"
    if any(weights.named("q_norm")):
        for name in sorted(biased.keys() - _QKV):
            biased[name].refuse("has a bias, for which llama.cpp's qwen3 has no place")
        if not _has_rope_keys(a):
            raise ValueError(
                f"the model has rope_stretch={checks.brief(a.rope_stretch)}, but llama.cpp's "
                "qwen3 takes only linear scaling or YaRN"
            )
        return "qwen3"
    is_qwen = biased.keys() == _QKV and a.heads * a.head_size == a.width and _has_rope_keys(a)
    return "qwen2" if is_qwen else "llama"


def _context(a: Architecture, given: int | None) -> int:
    context = a.context if given is None else checks.integer("context", given, minimum=1)
    if context > a.context or (a.family == "gpt2" and context != a.context):
        most = "" if a.family == "gpt2" else "at most "
        raise ValueError(f"context={context} must be {most}the model's own, {a.context}")
    for index, window in enumerate(a.windows):
        if window is not None and window < context:
            raise ValueError(
                f"layer 'layers/{index}/self_attn' has a sliding window of {window} tokens, which "
                f"llama.cpp would ignore. With context={window}, the file is for texts that short"
            )
    return context


def _add_sizes(writer: gguf.GGUFWriter, a: Architecture, context: int) -> None:
    writer.add_type("model")
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(a.vocabulary)
    writer.add_context_length(context)
    writer.add_embedding_length(a.width)
    writer.add_feed_forward_length(a.hidden)
    writer.add_block_count(a.depth)
    writer.add_head_count(a.heads)
    if a.family == "gpt2":
        writer.add_layer_norm_eps(a.epsilon)
        return
    writer.add_layer_norm_rms_eps(a.epsilon)
    writer.add_head_count_kv(a.key_heads)
    writer.add_key_length(a.head_size)
    writer.add_value_length(a.head_size)


def _has_rope_keys(a: Architecture) -> bool:
    is_even = len(set(a.rope_stretch)) == 1
    return is_even or dict(a.rope_scaling).get("rope_type") == "yarn"


def _add_rope(writer: gguf.GGUFWriter, a: Architecture) -> None:
    writer.add_rope_dimension_count(a.head_size)
    writer.add_rope_freq_base(a.rope_base)
    gain, factor = a.rope_gain, max(a.rope_stretch)
    if not _has_rope_keys(a):
        writer.add_tensor("rope_freqs.weight", np.array(a.rope_stretch, np.float32))
    elif len(set(a.rope_stretch)) > 1:
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(factor)
        original = dict(a.rope_scaling)["original_max_position_embeddings"]
        writer.add_rope_scaling_orig_ctx_len(int(original))
        gain /= 1 + 0.1 * math.log(factor)  # which llama.cpp applies by itself
    elif factor != 1:
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(factor)
    if not math.isclose(gain, 1, rel_tol=1e-6):
        writer.add_rope_scaling_attn_factors(gain)


def _interleave(part: Part, size: int) -> None:
    """llama.cpp's llama rotates neighbours in a head, where the zoo's pairs its two halves."""
    order = np.arange(part.weight.shape[0]).reshape(-1, 2, size // 2).swapaxes(1, 2).ravel()
    part.weight, part.bias = part.weight[order], None if part.bias is None else part.bias[order]


def _add_tensors(writer: gguf.GGUFWriter, weights: ModelWeights) -> None:
    a, counts = weights.architecture, collections.Counter[Type]()
    kind = gguf.MODEL_ARCH.GPT2 if a.family == "gpt2" else gguf.MODEL_ARCH.QWEN3
    names = gguf.get_tensor_name_map(kind, a.depth)
    body = "transformer." if a.family == "gpt2" else "model."
    for key in list(weights.parts):
        part = weights.parts.pop(key)  # so that its unpacked codes are freed
        name = names[body * (key != HEAD) + key.replace("/", ".")]
        content, dtype = packed(part)
        writer.add_tensor(f"{name}.weight", content, raw_dtype=dtype)
        counts[dtype] += math.prod(part.weight.shape) * ("/" in key)
        if part.bias is not None:
            writer.add_tensor(f"{name}.bias", np.ascontiguousarray(part.bias, np.float32))
    usual = counts.most_common(1)[0][0].name
    writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES.get(usual, f"MOSTLY_{usual}")])
