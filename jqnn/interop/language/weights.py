"""The named weights of a language model, from its entry points or from its module."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from jqnn.core import checks
from jqnn.core.qtensor import QTensor
from jqnn.data.text import Tokenizer
from jqnn.graph.run import OPS
from jqnn.interop.language.codes import QuantizedMatrix
from jqnn.model import language
from jqnn.model.entries import EntryPoints
from jqnn.model.language import SCORE, Architecture, Description
from jqnn.model.parameters import held_by_layers
from jqnn.model.qmodel import QModel, parts
from jqnn.ops.products.float_io import InputFormat

HEAD = "lm_head"
TABLES = {"gpt2": "wte", "llama": "embed_tokens"}


@dataclasses.dataclass
class Part:
    """A layer, a table or a norm. A matrix is `(out, in)`, and a table has a row for each token."""

    name: str
    weight: Any  # `QuantizedMatrix` or floats
    bias: np.ndarray | None = None
    inputs: InputFormat | None = None  # how it rounds them
    input_range: np.ndarray | None = None
    input_shift: np.ndarray | None = None
    input_gain: np.ndarray | None = None

    def refuse(self, why: str) -> NoReturn:
        raise ValueError(f"layer {self.name!r} {why}")

    def divide_outputs(self, gain: np.ndarray) -> None:
        """Through its scales, if it has codes."""
        self.bias = None if self.bias is None else self.bias / gain
        if isinstance(self.weight, QuantizedMatrix):
            scale = self.weight.scale.astype(np.float32) / gain[:, None]
            self.weight = dataclasses.replace(self.weight, scale=scale)
        else:
            self.weight = (self.weight.astype(np.float32).T / gain).T


@dataclasses.dataclass
class ModelWeights:
    """`parts` goes by the names of the zoo's modules. A tied head is the table's part."""

    architecture: Architecture
    tokenizer: Tokenizer | None
    parts: dict[str, Part]

    @property
    def table(self) -> Part:
        return self.parts[TABLES[self.architecture.family]]

    def named(self, *ends: str) -> Iterator[Part]:
        """The parts of each block that have one of these names."""
        return (part for key, part in self.parts.items() if key.rpartition("/")[2] in ends)

    @property
    def biased(self) -> dict[str, Part]:
        """For each name within a block, the first part that has a bias."""
        found = reversed([part for part in self.parts.values() if part.bias is not None])
        return {part.name.rpartition("/")[2]: part for part in found}


def weights_of(model: Any) -> ModelWeights:
    """From the result of `zoo.quantize`, or from a `zoo.GPT2` or `zoo.Llama`."""
    if isinstance(getattr(model, "architecture", None), Architecture):
        found = ModelWeights(model.architecture, model.tokenizer, {})
        _add_parameters(found.parts, language.parameters_of(model))
        return _checked(found)
    if not isinstance(model, EntryPoints):
        raise TypeError(
            "entries must be the result of zoo.quantize, or a zoo.GPT2 or zoo.Llama, "
            f"got {checks.brief(model)}"
        )
    if (description := language.description_of(model)) is None or SCORE not in model:
        raise ValueError(
            f"entries has the entry points {list(model)}, but no description of a language model "
            "in its metadata. Make it with zoo.quantize"
        )
    found = ModelWeights(description.architecture, description.tokenizer(), _layers(model[SCORE]))
    _add_parameters(found.parts, _others(model[SCORE], description))
    _settle_biases(_checked(found))
    return found


def _settle_biases(found: ModelWeights) -> None:
    """A recipe may add biases, even of zeros. Layers of one name all keep one, or none does."""
    head = found.parts.get(HEAD, found.table)
    if head.bias is not None and head.bias.any():
        head.refuse(
            "has a bias, for which a head has no place in these files. Give it correct_bias: false "
            "and rescale: none, as the presets gguf-q4, gguf-q8, w4 and w8 do"
        )
    head.bias = None
    for name in found.biased if found.architecture.family == "llama" else ():
        is_biased = any(part.bias is not None and part.bias.any() for part in found.named(name))
        for part in found.named(name):
            zeros = np.zeros(part.weight.shape[0], np.float32)
            part.bias = None if not is_biased else zeros if part.bias is None else part.bias


def _layers(qmodel: QModel) -> dict[str, Part]:
    (program, constants), found = parts(qmodel), {}
    for node, held in held_by_layers(program.graph):
        own = {key: constants.get(value) for key, value in held.items()}
        part = Part(node.layer, own.get("weight"))
        if part.weight is None:
            part.refuse("rounds a product of two activations, for which no file has a place")
        if own.get("input_rotation") is not None or node.layer in program.folded:
            part.refuse("needs a rotation to be computed as it runs. Use transform: none")
        is_rows = OPS[node.op].holds_rows or node.base == "embed"
        part.weight = _matrix(part.name, part.weight, not is_rows)
        part.inputs = (codes := node.options.get("codes")) and InputFormat(*codes)
        # Values that change nothing are dropped. Nothing equals NaN, so the first two always stay.
        idle = {"bias": np.nan, "input_range": np.nan, "input_shift": 0, "input_gain": 1}
        for key, nothing in idle.items():
            if own.get(key) is not None and (np.asarray(own[key]) != nothing).any():
                setattr(part, key, np.asarray(own[key], np.float32))
        found[node.layer.removesuffix("/embedding")] = part
    return found


def _others(qmodel: QModel, description: Description) -> dict[str, Any]:
    constants, found = language.other_constants(qmodel), {}
    shapes = _shapes(description.architecture)
    for name, place in description.places.items():
        shape = shapes.get(name.rpartition("/")[0], (0,))
        if isinstance(place, float):
            found[name] = np.broadcast_to(np.float32(place), shape)
        elif place in constants and constants[place].size == math.prod(shape):
            found[name] = np.asarray(constants[place]).reshape(shape)
        else:
            raise ValueError(f"the quantized model no longer holds {name!r} as it was")
    return found


def _add_parameters(found: dict[str, Part], parameters: dict[str, Any]) -> None:
    for name, x in parameters.items():
        owner, _, kind = name.rpartition("/")
        part = found.setdefault(owner, Part(name if kind == "embedding" else owner, None))
        if kind == "bias":
            part.bias = np.asarray(x, np.float32)
        elif kind in ("kernel", "embedding", "scale"):
            part.weight = _matrix(part.name, x, kind == "kernel")
        else:
            part.refuse(f"holds {kind!r}, a step that is not written")


def _matrix(name: str, x: Any, is_transposed: bool) -> Any:
    if isinstance(x, QTensor):
        return QuantizedMatrix.of(name, x, is_transposed)
    return np.asarray(x).T if is_transposed else np.asarray(x)


def _shapes(a: Architecture) -> dict[str, tuple[int, ...]]:
    """Of the weight of every part that a model may have."""
    width, queries, keys = a.width, a.heads * a.head_size, a.key_heads * a.head_size
    found: dict[str, tuple[int, ...]]
    block: dict[str, tuple[int, ...]]
    if a.family == "gpt2":
        blocks, found = "h", {"wpe": (a.context, width), "ln_f": (width,)}
        block = dict.fromkeys(("ln_1", "ln_2"), (width,))
        block |= {"attn/c_attn": (3 * width, width), "attn/c_proj": (width, width)}
        block |= {"mlp/c_fc": (a.hidden, width), "mlp/c_proj": (width, a.hidden)}
    else:
        blocks, found = "layers", {"norm": (width,)}
        block = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,))
        block |= {f"self_attn/{x}_norm": (a.head_size,) for x in "qk"}
        block |= {"self_attn/q_proj": (queries, width), "self_attn/o_proj": (width, queries)}
        block |= {f"self_attn/{x}_proj": (keys, width) for x in "kv"}
        block |= {f"mlp/{x}_proj": (a.hidden, width) for x in ("gate", "up")}
        block |= {"mlp/down_proj": (width, a.hidden)}
    found |= dict.fromkeys((TABLES[a.family], HEAD), (a.vocabulary, width))
    return found | {f"{blocks}/{n}/{key}": x for n in range(a.depth) for key, x in block.items()}


def _checked(found: ModelWeights) -> ModelWeights:
    """With its parts in one order, once they are those of its architecture and no others."""
    shapes = _shapes(found.architecture)
    for key, part in found.parts.items():
        if getattr(part.weight, "shape", None) != shapes.get(key, ...):
            part.refuse(f"is no part of the zoo's {found.architecture.family} as it was made")
        floats = part.weight.scale if isinstance(part.weight, QuantizedMatrix) else part.weight
        if not all(np.isfinite(x).all() for x in (floats, part.bias) if x is not None):
            part.refuse("has NaN or infinity in its weights")
    for key in shapes:
        if key not in found.parts and not key.endswith((HEAD, "q_norm", "k_norm")):
            raise ValueError(f"the model lacks the layer {key!r}")
    found.parts = {key: found.parts[key] for key in shapes if key in found.parts}
    return found
