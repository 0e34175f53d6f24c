"""Small helpers that every layer of the package shares."""

import contextlib
import difflib
import fnmatch
import hashlib
import importlib
import inspect
import mimetypes
import os
import re
import secrets
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np

T = TypeVar("T")
PathLike = str | os.PathLike[str]
PyTree: TypeAlias = Any
# Symbolic shapes such as "b, h, w, 3", nested as the arguments are.
Shapes: TypeAlias = str | Sequence[PyTree] | Mapping[str, PyTree] | None

# The distributions of each extra, for users who have no clone to install it from.
EXTRAS = {
    "demo": "scikit-learn optax",
    "gguf": "gguf",
    "litert": "ai-edge-litert flatbuffers tflite",
    "onnx": "onnx onnxruntime",
    "stablehlo": "flatbuffers",
    "tflite": "flatbuffers tflite",
    "torch": "torch",
    "zoo": "huggingface-hub tokenizers pillow",
}
# The formats of models, arrays and settings, which `mimetypes` may not know.
_FORMAT_SUFFIXES = frozenset(
    f".{name}"
    for names in (
        "jqnn safetensors onnx onnxtxt ort tflite lite litertlm task stablehlo mlir hlo",
        "gguf ggml pt pth pt2 pte ptl ckpt torchscript keras h5 hdf5 pb pbtxt msgpack eqx",
        "mlmodel mlpackage engine trt plan tensorrt rknn dlc hef mnn nnef caffemodel openvino",
        "npy npz mat pkl pickle joblib parquet arrow feather jsonl xlsx docx",
        "yaml yml toml md ipynb gz tgz bz2 xz zst 7z",
    )
    for name in names.split()
)


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to a mistyped one."""
    by_lower = {option.lower(): option for option in known}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower, n=1, cutoff=0)
    return f"Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""


def lookup(argument: str, name: Any, table: Mapping[str, T]) -> T:
    """`table[name]`, or an error that names the argument and lists the choices."""
    if isinstance(name, str) and name in table:
        return table[name]
    choices = ", ".join(map(repr, table))
    raise ValueError(f"{argument}={name!r} is not one of {choices}. {suggest(name, table)}")


def fits_layer(pattern: str, name: str) -> bool:
    """Whether a pattern fits a layer's name, or a part of the model that holds the layer."""
    name = name if "@" in pattern else without_steps(name)
    prefixes = [name[: cut.start()] for cut in re.finditer("[/:@]|$", name)]
    pattern = pattern.rstrip("/")
    return any(prefix == pattern or fnmatch.fnmatchcase(prefix, pattern) for prefix in prefixes)


def with_steps(name: str, steps: Iterable[int]) -> str:
    """The name of a layer at one step of the scans around it."""
    return name + "".join(f"@{step}" for step in steps)


def without_steps(name: str) -> str:
    return re.sub(r"(@\d+)+$", "", name)


def digest(array: Any) -> tuple[Any, ...]:
    """A key that is equal only for arrays of the same shape, type and content."""
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return array.shape, array.dtype, hashlib.sha256(content.data).digest()


def first_line(error: BaseException) -> str:
    """The type and the first line of another library's error."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def warn(message: str) -> None:
    """Warn, pointing at the first caller outside this package."""
    package = str(Path(__file__).parent) + os.sep
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def extra(module: str, name: str) -> Any:
    """Import an optional dependency, or raise an error that says how to install its extra."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ImportError(
            f"this needs the module {module.partition('.')[0]!r}, from the extra {name!r} of jqnn. "
            f"Install its packages with: pip install {EXTRAS[name]}"
        ) from error


def existing_file(path: PathLike, what: str) -> Path:
    """Return `path`, or raise if it is no file. The error calls it `what`."""
    file = Path(path)
    if file.is_dir():
        raise IsADirectoryError(f"{what} {str(file)!r} is a folder, not a file")
    if not file.exists():
        raise FileNotFoundError(f"{what} {str(file)!r} does not exist")
    return file


def writable_file(path: PathLike) -> Path:
    """Return `path` with links followed, or raise if no file can be written there."""
    file = Path(path).resolve()
    if file.is_dir():
        raise IsADirectoryError(f"cannot write {str(path)!r}: it is a folder")
    if not file.parent.is_dir():
        raise FileNotFoundError(f"cannot write {str(path)!r}: its folder does not exist")
    if file.exists() and not file.is_file():
        raise OSError(f"cannot write {str(path)!r}: it is a device or a pipe, not a file")
    if not os.access(file.parent, os.W_OK):
        raise PermissionError(f"cannot write {str(path)!r}: its folder is read-only")
    return file


def names_format(path: PathLike) -> bool:
    """Whether its suffix stands for a file format, as ".pt" does and ".bin" or ".v2" do not."""
    suffix = Path(path).suffix.lower()
    kind = mimetypes.MimeTypes().types_map[True].get(suffix)
    return suffix in _FORMAT_SUFFIXES or kind not in (None, "application/octet-stream")


def require_other_file(what: str, path: PathLike, inputs: Iterable[Path]) -> None:
    """Raise if `path` is one of `inputs`, by any name or link."""
    target = Path(path).resolve()
    for given in inputs if target.is_file() else ():
        if given.is_file() and target.samefile(given):
            raise ValueError(f"{what} {str(path)!r} would overwrite the input {str(given)!r}")


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Any]:
    """A binary stream whose content takes the place of `path` only once it is complete."""
    file = writable_file(path)
    partial = file.with_name(f".jqnn-{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if file.exists():
            shutil.copymode(file, partial)
        os.replace(partial, file)
    finally:
        partial.unlink(missing_ok=True)
