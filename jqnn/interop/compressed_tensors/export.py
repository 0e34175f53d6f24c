"""`to_compressed_tensors`: the files of a checkpoint."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax import nnx

from jqnn._util import PathLike, replacing
from jqnn.data.text import Tokenizer
from jqnn.interop.compressed_tensors.architectures import in_transformers
from jqnn.interop.compressed_tensors.schemes import Scheme, Tensors, compressed
from jqnn.interop.language.codes import QuantizedMatrix
from jqnn.interop.language.folding import fold_rescaling
from jqnn.interop.language.weights import HEAD, ModelWeights, Part, weights_of
from jqnn.model.entries import EntryPoints
from jqnn.storage.checkpoint_files import read_header

_WEIGHTS, _TOKENIZER = "model.safetensors", ("tokenizer.json", "tokenizer_config.json")
_METADATA = {"format": "pt", "producer": "jqnn"}
_ROLES = {"start": "bos", "end": "eos", "padding": "pad", "unknown": "unk"}


def to_compressed_tensors(entries: EntryPoints | nnx.Module, folder: PathLike) -> None:
    """Write a language model as a compressed-tensors checkpoint, for vLLM and transformers.

    The folder gets `config.json`, `generation_config.json`, `model.safetensors` and the tokenizer's
    files. Linear layers keep their own codes and scales. Groups must divide a row, so groups of 128
    in a row of 576 become groups of 64 with the same scales. Embedding tables are written as floats
    of the model's type. A tied head stays tied, unless it quantizes or rescales its input.

    A `Llama` is written as the Llama, Mistral, Qwen2 or Qwen3 class of transformers, whichever
    computes the same steps. Its rotary scaling must be linear, or Llama 3's or YaRN with their
    usual settings. A `GPT2` is written as `OPTForCausalLM`, which computes the same function,
    because the format cannot compress GPT-2's `Conv1D` layers. `zoo.load` does not read that class
    back.

    Args:
        entries: The result of `jqnn.zoo.quantize`, also after `jqnn.save` and `jqnn.load`. A
            `zoo.GPT2` or `zoo.Llama` works too, as from `zoo.load` or `jqnn.quantize_params`.
        folder: The folder to write. It must be new, empty, or one that this function has written.

    Raises:
        ValueError: If the format cannot hold a layer, or no linear layer is quantized.
        FileExistsError: If the folder holds other files.
    """
    _require_free(folder := Path(folder))
    weights = weights_of(entries)
    _with_float_tables(weights)
    fold_rescaling(weights)
    config, parts = in_transformers(weights)
    tensors, schemes = _tensors(parts, weights.architecture.dtype)
    if not schemes:
        raise ValueError("entries has no quantized linear layer. Make it with zoo.quantize")
    floats = [name for name in parts if name not in schemes and _is_linear(name, parts[name])]
    config["quantization_config"] = _quantization(schemes, {*floats, HEAD} - schemes.keys())
    tokens = _special_tokens(weights.tokenizer)
    texts = {"config.json": _json(config | tokens), "generation_config.json": _json(tokens)}
    if (tokenizer := weights.tokenizer) is not None:
        own = _definition(tokenizer), _json(_settings(tokenizer, weights.architecture.context))
        texts |= zip(_TOKENIZER, own, strict=True)

    folder.mkdir(exist_ok=True)
    with replacing(folder / _WEIGHTS) as stream:
        stream.write(safetensors.numpy.save(tensors, _METADATA))
    for name, text in texts.items():
        with replacing(folder / name) as stream:
            stream.write(text.encode())
    for name in set(_TOKENIZER) - texts.keys():  # of the model that was there
        (folder / name).unlink(missing_ok=True)


def _require_free(folder: Path) -> None:
    name, weights = repr(str(folder)), folder / _WEIGHTS
    if not folder.exists():
        if not folder.resolve().parent.is_dir():
            raise FileNotFoundError(f"cannot write {name}: its folder does not exist")
    elif not folder.is_dir():
        raise NotADirectoryError(f"cannot write {name}: it is a file, not a folder")
    elif any(folder.iterdir()) and not (weights.is_file() and read_header(weights)[1] == _METADATA):
        raise FileExistsError(f"cannot write {name}: it holds other files. Give a new folder")


def _with_float_tables(weights: ModelWeights) -> None:
    """Most readers take no other. A tied head that does more than multiply gets its own codes."""
    table = weights.table
    own = table.inputs, table.input_gain, table.input_shift
    if HEAD not in weights.parts and any(x is not None for x in own):
        weights.parts[HEAD] = dataclasses.replace(table)
    for key, part in weights.parts.items():
        if key != HEAD and "/" not in key and isinstance(part.weight, QuantizedMatrix):
            rows = part.weight.reals() / (1 if part.input_gain is None else part.input_gain)
            weights.parts[key] = Part(part.name, rows)


def _is_linear(name: str, part: Part) -> bool:
    return len(part.weight.shape) == 2 and ".embed_" not in name


def _tensors(parts: dict[str, Part], dtype: str) -> tuple[Tensors, dict[str, Scheme]]:
    tensors, schemes = Tensors(), dict[str, Scheme]()
    for name, part in parts.items():
        if isinstance(part.weight, QuantizedMatrix):
            own, schemes[name] = compressed(part)
        else:
            own = {"weight": part.weight.astype(dtype) if part.weight.ndim == 2 else part.weight}
        own |= {} if part.bias is None else {"bias": part.bias}
        tensors |= {f"{name}.{key}": np.ascontiguousarray(x) for key, x in own.items()}
    return tensors, schemes


def _quantization(schemes: dict[str, Scheme], ignored: set[str]) -> dict[str, Any]:
    groups: dict[str, Scheme] = {}
    for name, scheme in schemes.items():
        group = groups.setdefault(json.dumps([scheme, name == HEAD]), {"targets": [], **scheme})
        group["targets"].append(name)
    if len(body := [group for group in groups.values() if HEAD not in group["targets"]]) == 1:
        body[0]["targets"] = ["Linear"]
    formats = {scheme["format"] for scheme in schemes.values()}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{n}": group for n, group in enumerate(groups.values())},
        "ignore": sorted(ignored),
    }


def _special_tokens(tokenizer: Tokenizer | None) -> dict[str, Any]:
    """A null overrides the class's default, which belongs to another tokenizer."""
    start, end, turn, padding = (
        getattr(tokenizer, role, None) for role in ("start", "end", "end_of_turn", "padding")
    )
    ends = end if turn is None else turn if end is None else [end, turn]
    return {"bos_token_id": start, "eos_token_id": ends, "pad_token_id": padding}


def _definition(tokenizer: Tokenizer) -> str:
    """transformers adds a start token only if a post-processor does, and GGUF files have none."""
    whole, start = json.loads(tokenizer.definition), tokenizer.start
    if not tokenizer.adds_start or start is None or whole.get("post_processor"):
        return tokenizer.definition
    text = _settings(tokenizer, 0)["bos_token"]
    first, second = (
        [{"SpecialToken": {"id": text, "type_id": at}}, {"Sequence": {"id": name, "type_id": at}}]
        for at, name in enumerate("AB")
    )
    special = {text: {"id": text, "ids": [start], "tokens": [text]}}
    template = {"single": first, "pair": first + second, "special_tokens": special}
    return _json(whole | {"post_processor": {"type": "TemplateProcessing", **template}})


def _settings(tokenizer: Tokenizer, context: int) -> dict[str, Any]:
    whole = json.loads(tokenizer.definition)
    pieces = whole["model"].get("vocab", {})
    is_scored = isinstance(pieces, list)  # a Unigram's pairs of text and score
    texts = dict(enumerate(x for x, _ in pieces) if is_scored else map(reversed, pieces.items()))
    texts |= {each["id"]: each["content"] for each in whole.get("added_tokens") or ()}
    ids = {short: getattr(tokenizer, role) for role, short in _ROLES.items()}
    ids["eos"] = ids["eos"] if tokenizer.end_of_turn is None else tokenizer.end_of_turn
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": context,
        "model_input_names": ["input_ids", "attention_mask"],
        "add_bos_token": tokenizer.adds_start,
        **{f"{short}_token": texts.get(index) for short, index in ids.items()},
        **({"chat_template": tokenizer.chat_template} if tokenizer.chat_template else {}),
    }


def _json(content: Any) -> str:
    return json.dumps(content, indent=2) + "\n"
