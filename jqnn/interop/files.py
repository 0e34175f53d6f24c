"""Telling model files apart by their first bytes."""

from pathlib import Path

from jqnn import _limits as limits
from jqnn._util import PathLike, existing_file

ONNX, TFLITE, JQNN = "an ONNX model", "a TFLite model", "a safetensors file"
GGUF = "a GGUF model"
PRODUCER = "jqnn"  # as its TFLite files name it
LFS_POINTER = "a Git LFS pointer (fetch the real file with git lfs pull)"
WEB_PAGE = "a web page or XML (the download may have failed)"

_HINTS = {
    ONNX: "use from_onnx",
    TFLITE: "use from_tflite",
    GGUF: "use zoo.load",
    JQNN: "if jqnn saved it, use jqnn.load",
}
_OTHERS = {
    b"version https://git-lfs": LFS_POINTER,
    b"PK\x03\x04": "a zip archive, as PyTorch and Keras write",
    b"\x89HDF": "an HDF5 file",
    b"\x1f\x8b": "a gzip archive",
    b"GGUF": GGUF,
    b"\x93NUMPY": "a NumPy array",
    b"<": WEB_PAGE,
}


def kind_of(file: Path) -> str:
    """What a file seems to hold."""
    with file.open("rb") as stream:
        start = stream.read(64)
    if start[4:8] == b"TFL3":
        return TFLITE
    if start[4:8] == b"ORTM":
        return "a model in ONNX Runtime's own .ort format"
    if start[5:9] == b"\0\0\0{":
        return JQNN
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    for signature, kind in _OTHERS.items():
        if text.startswith(signature):
            return kind
    # ONNX has no signature, but its first field is its version.
    return ONNX if start[:1] == b"\x08" else "of another format" if start else "empty"


def model_file(path: PathLike, expected: str) -> Path:
    """`path`, once it is known to start as that kind of file does."""
    file = existing_file(path, "the model file")
    if (kind := kind_of(file)) != expected:
        hint = f": {_HINTS[kind]}" if kind in _HINTS else ""
        raise ValueError(f"{str(path)!r} is not {expected}. It is {kind}{hint}")
    if expected == ONNX:
        limits.ONNX_BYTES.require(repr(str(path)), file.stat().st_size)
    limits.require_memory(repr(str(path)), file.stat().st_size)
    return file
