"""Quantizing a checkpoint's tensors one slab at a time, without the model."""

import os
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
    warn,
    writable_file,
)
from jqnn.calibration.slabs import from_rows, joined, quantized_slabs, slab_spans
from jqnn.core import checks
from jqnn.core.qtensor import QTensor
from jqnn.ptq.params.rules import TABLE, is_matrix, matched_tables, roles_of, row_axes, weight_specs
from jqnn.spec.recipe import Recipe, as_recipe
from jqnn.spec.specs import Spec
from jqnn.storage import checkpoint_files as files
from jqnn.storage.checkpoint_files import Stored, StoredMatrix
from jqnn.storage.file import loading, require_version
from jqnn.storage.tensors import Constant, Tensors, decode_constant, encode_constant

FORMAT_VERSION = 1
_VERSION, _CONTENTS = "jqnn.checkpoint.version", "jqnn.checkpoint"
_FLOATS = ("float16", "bfloat16", "float32", "float64")
_PIECE_BYTES = 1000  # the most that a slab adds to the header, besides its name and shape


class _TensorRecord(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A tensor of the source. It was copied, unless it has slabs of `StoredMatrix(first, end)`."""

    shape: tuple[int, ...] = ()
    first: int = 0
    end: int = 0
    slabs: list[Constant] = []


def quantize_checkpoint(
    source: PathLike,
    destination: PathLike,
    recipe: Recipe | PathLike | Mapping[str, Any] = "w4",
    *,
    out_axis: int = 0,
    embeddings: Sequence[str] | None = None,
) -> None:
    """Quantize the weights in a safetensors checkpoint, without loading the model.

    Tensors are read and written piece by piece, so the checkpoint may be larger than memory.
    Vectors, integers and whatever the recipe skips are copied. Read the result with
    `load_checkpoint`.

    Args:
        source: A safetensors file, an index of shards, or a folder that holds either.
        destination: The `.safetensors` file to write. It appears only once it is complete.
        recipe: A preset's name, a path, a dict or a `Recipe` that needs no data. Only `weights` and
            `skip` apply. Its rules match the tensors' names.
        out_axis: The axis of a weight's output channels: 0 for PyTorch's `(out, in, *window)`, or
            -1 for Flax's `(*window, in, out)`.
        embeddings: Patterns for the embedding tables, which are `(entries, width)` with either
            `out_axis`. The default is the matrices named `wte`, `wpe` or `*embed*`.

    Examples:
        >>> import jqnn, numpy as np, tempfile
        >>> from safetensors.numpy import save_file
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     source, destination = f"{folder}/float.safetensors", f"{folder}/w8.safetensors"
        ...     save_file({"fc.weight": np.ones((4, 8), "float32")}, source)
        ...     jqnn.quantize_checkpoint(source, destination, "w8")
        ...     print(jqnn.load_checkpoint(destination)["fc.weight"].dtype)
        int8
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
    floats = {name: x.shape for name, x in tensors.items() if x.dtype.name in _FLOATS}
    weights = {name: shape for name, shape in floats.items() if is_matrix(shape)}
    flat = [name for name, shape in weights.items() if len(shape) == 2]
    tables = list(filter(TABLE.search, flat))
    tables = tables if embeddings is None else matched_tables(flat, embeddings)
    roles = roles_of(list(tensors), weights, tables)
    jobs = {
        name: _job(tensors[name], spec, 0 if name in tables else out_axis)
        for name, spec in weight_specs(as_recipe(recipe), roles, weights, "a checkpoint").items()
    }
    if not jobs:
        warn(f"nothing was quantized: the recipe covers no float matrix of {str(source)!r}")

    with replacing(destination) as stream:
        writer, contents = files.StreamWriter(stream, _header_room(tensors, jobs)), {}
        for name, tensor in tensors.items():
            if name in jobs:
                contents[name] = _write_slabs(writer, name, *jobs[name])
            else:
                contents[name] = _TensorRecord()
                writer.add(f"{name}/copy", tensor, tensor.chunks())
        text = msgspec.json.encode(contents).decode()
        writer.finish({_VERSION: str(FORMAT_VERSION), _CONTENTS: text})


def load_checkpoint(path: PathLike) -> dict[str, QTensor | np.ndarray]:
    """Read a file that `quantize_checkpoint` wrote.

    Args:
        path: The file.

    Returns:
        The tensors, with the names and shapes that they had in the source. Each quantized one is a
        `QTensor`, and each copied one is a NumPy array of its original type.

    Raises:
        ValueError: If the file is damaged, or was not written by `quantize_checkpoint`.
    """
    file = existing_file(path, "the checkpoint")
    limits.require_memory(repr(str(path)), file.stat().st_size)
    tensors, metadata = files.read_header(file)
    require_version(path, metadata.get(_VERSION), FORMAT_VERSION, "from jqnn.quantize_checkpoint")
    if not files.is_intact(tensors, metadata):
        raise ValueError(f"{str(path)!r} is damaged: its content does not match its checksum")
    with loading(path):
        contents = msgspec.json.decode(metadata[_CONTENTS], type=dict[str, _TensorRecord])
        return {key: _read(key, entry, tensors) for key, entry in contents.items()}


def _job(tensor: Stored, spec: Spec, out_axis: int) -> tuple[StoredMatrix, Spec]:
    rank = len(tensor.shape)
    in_axis, summed = (1, range(1, rank)) if out_axis == 0 else (rank - 2, range(rank - 1))
    axes, spec = row_axes(tensor.shape, spec, in_axis, summed)
    return StoredMatrix(tensor, axes.start, axes.stop), spec


def _header_room(
    tensors: Mapping[str, Stored], jobs: Mapping[str, tuple[StoredMatrix, Any]]
) -> int:
    room = _PIECE_BYTES
    for name, tensor in tensors.items():
        pieces = (
            len(slab_spans(jobs[name][0].shape, unit=jobs[name][1].block_rows))
            if name in jobs
            else 0
        )
        # A slab's five leaves each carry the name. The contents do too, escaped twice.
        text = len(msgspec.json.encode((name, tensor.shape)))
        format = len(jobs[name][1].format.name) if name in jobs else 0
        room += pieces * (_PIECE_BYTES + format + 5 * text) + _PIECE_BYTES // 4 + 3 * text
    return room


def _write_slabs(
    writer: files.StreamWriter, name: str, rows: StoredMatrix, spec: Spec
) -> _TensorRecord:
    entry = _TensorRecord(rows.tensor.shape, rows.first, rows.end)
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


def _read(name: str, entry: _TensorRecord, tensors: Mapping[str, Stored]) -> QTensor | np.ndarray:
    if not entry.slabs:
        return tensors[f"{name}/copy"].whole()

    def slab(prefix: str, description: Constant) -> QTensor:
        keys = description.tensor_names(prefix)
        return decode_constant(prefix, description, {key: tensors[key].whole() for key in keys})

    rows = joined([slab(f"{name}/{index}", each) for index, each in enumerate(entry.slabs)])
    return from_rows(rows, entry.shape, range(entry.first, entry.end))
