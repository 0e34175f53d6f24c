"""Reading and writing model files, with what they remember of their data."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jqnn
from jqnn._util import PathLike, extra, replacing
from jqnn.interop import files
from jqnn.interop.loading import format_of, open_any
from jqnn.model.entries import EntryPoints
from jqnn.model.qmodel import QModel, parts

# Keys of a model's metadata: how pictures are prepared, and the names of its arrays.
PREPROCESSING, ARRAYS = "preprocessing", "arrays"
_IN_ONNX = {f"jqnn.{key}": key for key in (PREPROCESSING, ARRAYS)}
_FORMATS = {".onnx": "onnx", ".stablehlo": "stablehlo"}


def format_for(path: Path) -> str:
    return _FORMATS.get(path.suffix.lower(), "jqnn")


def read(path: PathLike) -> QModel | EntryPoints:
    found = open_any(path)
    if isinstance(found, EntryPoints) or format_of(path) != files.ONNX:
        return found
    entries = _onnx_model(path).metadata_props
    kept = [(_IN_ONNX[each.key], each.value) for each in entries if each.key in _IN_ONNX]
    if not kept:
        return found
    program, constants = parts(found)
    return QModel(dataclasses.replace(program, metadata=(*program.metadata, *kept)), constants)


def write(model: Any, path: Path, metadata: Mapping[str, str], **onnx_options: Any) -> Any:
    """Write the format that the suffix names. For ONNX, this gives the `OnnxExport`."""
    match format_for(path):
        case "jqnn":
            return jqnn.save(model, path, metadata=metadata)
        case "stablehlo":
            jqnn.interop.to_stablehlo(model, path)
            return None
    export = jqnn.interop.to_onnx(model, path, **onnx_options)
    kept = {name: metadata[key] for name, key in _IN_ONNX.items() if key in metadata}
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


def _onnx_model(path: PathLike) -> Any:
    extra("onnx", "onnx")
    from jqnn.interop.onnx_in.reading import read_model

    return read_model(path)
