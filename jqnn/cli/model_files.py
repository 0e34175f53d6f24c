"""Reading and writing model files, with metadata on how their inputs are prepared."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import jqnn
from jqnn._util import PathLike, extra, replacing
from jqnn.interop import files
from jqnn.interop.loading import format_of, open_any
from jqnn.model.entries import EntryPoints
from jqnn.model.qmodel import QModel, with_metadata

# Keys of a model's metadata: how pictures are prepared, and the names of its arrays.
PREPROCESSING, ARRAYS = "preprocessing", "arrays"
_IN_OTHERS = {f"jqnn.{key}": key for key in (PREPROCESSING, ARRAYS)}  # in ONNX and TFLite files
SUFFIXES = (".onnx", ".tflite", ".gguf", ".stablehlo", ".jqnn")


def format_for(path: Path) -> str:
    return suffix[1:] if (suffix := path.suffix.lower()) in SUFFIXES else "jqnn"


def require_writer(path: Path) -> None:
    """Raise if the package for the file's format is missing."""
    if (kind := format_for(path)) in ("onnx", "tflite", "gguf"):
        extra(kind, kind)


def read(path: PathLike) -> QModel | EntryPoints:
    found = open_any(path)
    if isinstance(found, EntryPoints) or (kind := format_of(path)) == files.JQNN:
        return found
    if kind == files.ONNX:
        entries = {each.key: each.value for each in _onnx_model(path).metadata_props}
    else:
        entries = _tflite_metadata(path)
    kept = [(key, entries[name]) for name, key in _IN_OTHERS.items() if name in entries]
    return with_metadata(found, kept)


def write(model: Any, path: Path, metadata: Mapping[str, str], **options: Any) -> Any:
    """Write the format that the suffix names, and return the writer's result, if any."""
    kept = {name: metadata[key] for name, key in _IN_OTHERS.items() if key in metadata}
    match format_for(path):
        case "jqnn":
            return jqnn.save(model, path, metadata=metadata)
        case "stablehlo":
            jqnn.interop.to_stablehlo(model, path)
            return None
        case "tflite":
            return jqnn.interop.to_tflite(model, path, metadata=kept, **options)
        case "gguf":
            return jqnn.interop.to_gguf(model, path, **options)
    export = jqnn.interop.to_onnx(model, path, **options)
    if not kept:
        return export
    content, before = _onnx_model(path), path.stat().st_size
    for key, value in kept.items():
        content.metadata_props.add(key=key, value=value)
    with replacing(path) as stream:
        added = stream.write(content.SerializeToString()) - before
    return dataclasses.replace(export, nbytes=export.nbytes + added)


def external_data(path: Path) -> set[Path]:
    """The files that hold an ONNX model's weights."""

    def locations(message: Any) -> Iterator[str]:
        if message.DESCRIPTOR.name == "TensorProto":
            yield from (each.value for each in message.external_data if each.key == "location")
            return
        for field, value in message.ListFields():
            if field.message_type is not None:
                for part in [value] if hasattr(value, "ListFields") else value:
                    yield from locations(part)

    return {path.parent / location for location in locations(_onnx_model(path))}


def is_own_onnx(path: Path) -> bool:
    try:
        return bool(_onnx_model(path).producer_name == "jqnn")
    except ValueError:
        return False


def _tflite_metadata(path: PathLike) -> dict[str, str]:
    """Read jqnn's metadata from a file that the importer has checked, but not its weights."""
    root = extra("tflite", "tflite").Model.GetRootAs(np.memmap(path, mode="r").data, 0)
    entries = map(root.Metadata, range(root.MetadataLength()))
    places = {(each.Name() or b"").decode(errors="replace"): each.Buffer() for each in entries}
    return {
        name: bytes(root.Buffers(place).DataAsNumpy()).decode(errors="replace")
        for name, place in places.items()
        if name in _IN_OTHERS and place < root.BuffersLength()
    }


def _onnx_model(path: PathLike) -> Any:
    extra("onnx", "onnx")
    from jqnn.interop.onnx_in.reading import read_model

    return read_model(path)
