"""Opening a model file of any format, by its content."""

from pathlib import Path
from typing import Any

from jqnn import interop
from jqnn._util import PathLike, existing_file
from jqnn.interop import files
from jqnn.model.entries import EntryPoints
from jqnn.model.qmodel import QModel
from jqnn.storage.file import load

_BY_SUFFIX = {".onnx": files.ONNX, ".tflite": files.TFLITE, ".lite": files.TFLITE}


def names_model_file(name: str) -> bool:
    return Path(name).suffix.lower() in (*_BY_SUFFIX, ".jqnn") or Path(name).is_file()


def format_of(path: PathLike) -> str:
    """What the file holds or, if that is no model, what its name says that it should."""
    kind = files.kind_of(file := existing_file(path, "the model file"))
    is_model = kind in (files.ONNX, files.TFLITE, files.JQNN)
    return kind if is_model else _BY_SUFFIX.get(file.suffix.lower(), files.JQNN)


def open_model(path: PathLike, **options: Any) -> QModel:
    """The one model of a file. `options` go to the importer."""
    if isinstance(found := open_any(path, **options), EntryPoints):
        raise ValueError(f"{str(path)!r} is already quantized, into the entry points {list(found)}")
    return found


def open_any(path: PathLike, **options: Any) -> QModel | EntryPoints:
    match format_of(path):
        case files.ONNX:
            return interop.from_onnx(path, **options)
        case files.TFLITE:
            return interop.from_tflite(path, **options)
    if (kind := files.kind_of(Path(path))) == files.LFS_POINTER:
        raise ValueError(f"{str(path)!r} is not a model. It is {files.LFS_POINTER}")
    if kind == files.GGUF:
        raise ValueError(f"{str(path)!r} is {kind}, for zoo.load and jqnn generate")
    if not isinstance(found := load(path), QModel | EntryPoints):
        raise ValueError(f"{str(path)!r} is not a model. It holds a tree of parameters")
    return found
