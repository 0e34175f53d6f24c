"""Checking a file that the command will write, before any slow work."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import jqnn
from jqnn._util import names_format, require_other_file, writable_file
from jqnn.cli import model_files, sources
from jqnn.core.qtensor import QTensor
from jqnn.data.pictures import find_pictures, has_picture_suffix
from jqnn.interop import files
from jqnn.interop.loading import format_of, names_model_file
from jqnn.model.qmodel import QModel

MODELS = (".jqnn", ".onnx", ".tflite", ".gguf", ".stablehlo", ".safetensors")
ARRAYS = (".npy", ".npz")
RECIPES = (".yaml", ".yml")
PAGES = (".html", ".htm")


def require_safe(
    option: str,
    path: Path | None,
    suffixes: Sequence[str],
    *inputs: Path | str | None,
    model: str | None = None,
) -> None:
    """Raise if `path` is a file that the command reads, or names a format not among `suffixes`.

    `inputs` are files and folders of pictures. `model` is the MODEL argument.
    """
    if path is None:
        return
    target, suffix = writable_file(path), path.suffix.lower()
    written = {option: path}
    if suffix == ".onnx":
        written[f"the external data of {option}"] = target.with_name(f"{target.name}.data")
    is_code = model is not None and not sources.is_saved(model)
    given = [*inputs, _source_of(model) if model and not names_model_file(model) else model]
    for what, file in written.items():
        require_other_file(what, file, _files_in(map(Path, filter(None, given))))
    if suffix not in suffixes and (names_format(path) or has_picture_suffix(path)):
        raise ValueError(
            f"{option} {str(path)!r} names the format {suffix}, which this command cannot write. "
            f"It writes {', '.join(suffixes)}"
        )
    if is_code and target.exists() and _may_be_read(target, suffixes):
        raise ValueError(
            f"{option} {str(path)!r} would overwrite a file that {model!r} may read, and that is "
            "no earlier result. Name another file, or remove this one"
        )


def _source_of(factory: str) -> str:
    source = factory.rpartition(":")[0]
    return source if source.endswith(".py") else f"{source.replace('.', '/')}.py"


def _files_in(inputs: Iterable[Path]) -> Iterator[Path]:
    for path in inputs:
        if path.is_dir():
            yield from find_pictures(path)
        elif path.is_file():
            yield path
            if format_of(path) == files.ONNX:
                yield from model_files.external_data(path)


def _may_be_read(file: Path, suffixes: Sequence[str]) -> bool:
    """Code can read any file: a module, its weights, or the hub's cache. So go by the content."""
    kind = files.kind_of(file)
    if kind == files.JQNN:
        return not _is_quantized(file)
    if kind == files.ONNX:
        return not model_files.is_own_onnx(file)
    if kind == files.GGUF:
        from jqnn.zoo.reading.gguf.file import holds_codes

        return not holds_codes(file)
    if file.stat().st_size == 0 or (suffixes == PAGES and kind == files.WEB_PAGE):
        return False
    return file.suffix.lower() not in suffixes or file.stat().st_nlink > 1


def _is_quantized(file: Path) -> bool:
    try:
        found = jqnn.load(file)
    except ValueError:
        return False
    return not isinstance(found, QModel) or any(
        isinstance(layer.weight, QTensor) for layer in found.layers.values()
    )
