"""Quantizing a checkpoint's tensors one slab at a time, without the model."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from jqnn import _limits as limits
from jqnn._util import (
    PathLike,
    existing_file,
    names_format,
    replacing,
    require_other_file,
    suggest,
    warn,
    writable_file,
)
from jqnn.calibration.weights import joined, quantized_slabs, slab_spans
from jqnn.core import checks
from jqnn.core.qtensor import QTensor
from jqnn.spec.effects import DEFAULTS, Reader, Unread, ignored, refuse, unread_by_weights
from jqnn.spec.recipe import Recipe, Rule, as_recipe
from jqnn.spec.rules import Roles, layer_specs
from jqnn.spec.specs import LayerSpec, Spec
from jqnn.storage import checkpoint_files as files
from jqnn.storage.checkpoint_files import Rows, Stored
from jqnn.storage.file import loading, require_version
from jqnn.storage.tensors import Constant, Tensors, decode_constant, encode_constant

FORMAT_VERSION = 1
_VERSION, _CONTENTS = "jqnn.checkpoint.version", "jqnn.checkpoint"
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_TABLE = re.compile(r"(^|[./])(wte|wpe|\w*embed\w*)([./](weight|embedding))?$", re.IGNORECASE)
_HEAD = re.compile(r"(^|[./])lm_head([./](weight|kernel))?$")
_ONLY_WEIGHTS = "in a checkpoint only weights are rounded. Use jqnn.quantize_model"
_LEAST_BLOCK = 16  # in a kernel with fewer input channels, scales for blocks would outweigh codes
_PIECE_BYTES = 800  # the most that a slab adds to the header, besides its name and shape


class _Entry(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A tensor of the source. It was copied, unless it has slabs of `Rows(first, end)`."""

    shape: tuple[int, ...] = ()
    first: int = 0
    end: int = 0
    slabs: list[Constant] = []


class _DottedRule(Rule, frozen=True, kw_only=True):
    def matches(self, name: str) -> bool:
        """In a checkpoint, dots separate the parts of a name too."""
        return any(Rule.matches(self, name[: cut.start()]) for cut in re.finditer(r"\.|$", name))


def quantize_checkpoint(
    source: PathLike,
    destination: PathLike,
    recipe: Recipe | PathLike = "w4",
    *,
    out_axis: int = 0,
    embeddings: Sequence[str] | None = None,
) -> None:
    """Quantize the weights of a safetensors checkpoint, in memory that does not grow with it.

    Vectors, integers and what the recipe skips are copied. `destination` appears only once it is
    complete, and `load_checkpoint` reads it.

    Args:
        source: A safetensors file, an index of shards, or a folder that holds either.
        recipe: Its rules match the tensors' names. It may set only `weights` and `skip`.
        out_axis: Where a weight has its output channels: 0 for PyTorch's `(out, in, *window)`,
            or -1 for Flax's `(*window, in, out)`.
        embeddings: Patterns for the embedding tables, which are `(entries, width)` with either
            `out_axis`. By default, the matrices named `wte`, `wpe` or like `*embed*`.
    """
    if checks.integer("out_axis", out_axis) not in (0, -1):
        raise ValueError(f"out_axis must be 0 (PyTorch's layout) or -1 (Flax's), got {out_axis}")
    (tensors, parts), _ = files.read_source(source), writable_file(destination)
    recipes = [Path(recipe)] if isinstance(recipe, str | os.PathLike) else []
    require_other_file("destination", destination, [*parts, *recipes])
    suffix = Path(destination).suffix.lower()
    if suffix not in (".safetensors", ".jqnn") and names_format(destination):
        raise ValueError(
            f"destination={str(destination)!r} names the format {suffix}, "
            "but a checkpoint is written as .safetensors"
        )
    weights = {name: tensor for name, tensor in tensors.items() if _is_weight(tensor)}
    tables = _tables(weights, embeddings)
    jobs = {
        name: _job(tensors[name], spec, 0 if name in tables else out_axis)
        for name, spec in _specs(as_recipe(recipe), tensors, weights, tables).items()
    }
    if not jobs:
        warn(f"nothing was quantized: the recipe covers no float matrix of {str(source)!r}")

    with replacing(destination) as stream:
        writer, contents = files.Writer(stream, _header_room(tensors, jobs)), {}
        for name, tensor in tensors.items():
            if name in jobs:
                contents[name] = _write_slabs(writer, name, *jobs[name])
            else:
                contents[name] = _Entry()
                writer.add(f"{name}/copy", tensor, tensor.chunks())
        text = msgspec.json.encode(contents).decode()
        writer.finish({_VERSION: str(FORMAT_VERSION), _CONTENTS: text})


def load_checkpoint(path: PathLike) -> dict[str, QTensor | np.ndarray]:
    """What `quantize_checkpoint` wrote, with the names and shapes of its source.

    A tensor that was copied is a NumPy array of its own type.
    """
    file = existing_file(path, "the checkpoint")
    limits.require_memory(repr(str(path)), file.stat().st_size)
    tensors, metadata = files.read_header(file)
    require_version(path, metadata.get(_VERSION), FORMAT_VERSION, "from jqnn.quantize_checkpoint")
    if not files.is_intact(tensors, metadata):
        raise ValueError(f"{str(path)!r} is damaged: its content does not match its checksum")
    with loading(path):
        contents = msgspec.json.decode(metadata[_CONTENTS], type=dict[str, _Entry])
        return {key: _read(key, entry, tensors) for key, entry in contents.items()}


def _is_weight(tensor: Stored) -> bool:
    is_matrix = sum(size > 1 for size in tensor.shape) > 1 and 0 not in tensor.shape
    return is_matrix and tensor.dtype.name in _FLOATS


def _tables(weights: Mapping[str, Stored], patterns: Sequence[str] | None) -> list[str]:
    matrices = [name for name, tensor in weights.items() if len(tensor.shape) == 2]
    if patterns is None:
        return list(filter(_TABLE.search, matrices))
    found: list[str] = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (matched := list(filter(_DottedRule(match=pattern).matches, matrices))):
            raise ValueError(
                f"embeddings: {pattern!r} fits no matrix. {suggest(pattern, matrices)}"
            )
        found += matched
    return found


def _specs(
    recipe: Recipe, tensors: Mapping[str, Stored], weights: Mapping[str, Stored], tables: list[str]
) -> dict[str, Spec]:
    """The spec of each weight that is not skipped."""
    if recipe.repair == "all":
        raise ValueError(
            "the recipe has repair: all, as 'auto' does, which needs the model and data. "
            "Use jqnn.quantize_model, or a recipe such as 'w4'"
        )
    for index, rule in enumerate(recipe.rules):
        if rule.match in (":first", ":last"):
            raise ValueError(
                f"recipe rules[{index}]: a checkpoint does not say which layer is {rule.match!r}. "
                "Match the tensor by its name"
            )
    # Without a head of its own, the model scores its tokens with their table.
    entries = max((weights[name].shape[0] for name in tables), default=0)
    tied = [name for name in tables if weights[name].shape[0] == entries]
    heads = list(filter(_HEAD.search, weights)) or tied
    rules = tuple(_DottedRule(**msgspec.structs.asdict(rule)) for rule in recipe.rules)
    roles = Roles(list(tensors), [name for name in tables if name not in heads], heads)
    with_dots = msgspec.structs.replace(recipe, rules=rules)
    settings = layer_specs(with_dots, roles)

    found = {}
    for name in (name for name in weights if not settings[name].skip):
        own = settings[name]
        asked = {
            f"rounding: {own.weights.rounding}": own.weights.rounding != "nearest",
            f"rescale: {own.rescale}": own.rescale != "none",
            "equalize: true": own.equalize,
        }
        if any(asked.values()):
            raise ValueError(
                f"the recipe gives tensor {name!r} {' and '.join(filter(asked.get, asked))}, which "
                "needs the model and data. Use jqnn.quantize_model, or a recipe such as 'w4'"
            )
        found[name] = own.weights

    def unread(name: str, spec: LayerSpec) -> Unread:
        yield [k for k in DEFAULTS if not k.startswith("weights.") or "learn" in k], _ONLY_WEIGHTS
        if spec.skip or name not in weights:
            yield DEFAULTS, "it fits no float matrix or kernel that is quantized"
        yield from unread_by_weights(spec.weights)

    if weights:
        own_keys = dict.fromkeys(("numerics", "fuse_activations", "samples"), _ONLY_WEIGHTS)
        refuse(recipe, ignored([Reader(roles, unread, own_keys)], with_dots))
    return found


def _job(tensor: Stored, spec: Spec, out_axis: int) -> tuple[Rows, Spec]:
    """Blocks run along the input channels alone, so that `QParams` can hold them in any rank."""
    rank = len(tensor.shape)
    if spec.block:
        in_axis = 1 if out_axis == 0 else rank - 2
        if rank == 2 or tensor.shape[in_axis] >= _LEAST_BLOCK:
            return Rows(tensor, in_axis, in_axis + 1), spec
        spec = spec.replace(granularity="channel", block_size=0)
    return (Rows(tensor, 1, rank) if out_axis == 0 else Rows(tensor, 0, rank - 1)), spec


def _header_room(tensors: Mapping[str, Stored], jobs: Mapping[str, tuple[Rows, Any]]) -> int:
    room = _PIECE_BYTES
    for name, tensor in tensors.items():
        pieces = len(slab_spans(jobs[name][0].shape)) if name in jobs else 0
        # A slab's four leaves each carry the name. The contents do too, escaped twice.
        text = len(msgspec.json.encode((name, tensor.shape)))
        room += pieces * (_PIECE_BYTES + 4 * text) + _PIECE_BYTES // 4 + 3 * text
    return room


def _write_slabs(writer: files.Writer, name: str, rows: Rows, spec: Spec) -> _Entry:
    entry = _Entry(rows.tensor.shape, rows.first, rows.end)
    try:
        for index, slab in enumerate(quantized_slabs(rows, spec)):
            leaves: Tensors = {}
            entry.slabs.append(encode_constant(f"{name}/{index}", slab, leaves))
            for key, leaf in leaves.items():
                writer.add(key, leaf, [leaf])
    except ValueError as error:
        raise ValueError(
            f"cannot quantize tensor {name!r}: {error}. A rule with skip: true copies it"
        ) from error
    return entry


def _read(name: str, entry: _Entry, tensors: Mapping[str, Stored]) -> QTensor | np.ndarray:
    if not entry.slabs:
        return tensors[f"{name}/copy"].whole()

    def slab(prefix: str, description: Constant) -> QTensor:
        keys = description.tensor_names(prefix)
        return decode_constant(prefix, description, {key: tensors[key].whole() for key in keys})

    rows = joined([slab(f"{name}/{index}", each) for index, each in enumerate(entry.slabs)])
    axes = range(len(entry.shape))
    order = [*axes[: entry.first], *axes[entry.end :], *axes[entry.first : entry.end]]
    if len(order) > 2 or rows.size != math.prod(entry.shape):
        rows = rows.reshape([entry.shape[axis] for axis in order])
    return rows if order == list(axes) else rows.transpose(np.argsort(order).tolist())
