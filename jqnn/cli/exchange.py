"""The commands that take models to other runtimes, and compare with those."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import jqnn
from jqnn._text import byte_size, printable
from jqnn._util import lookup, writable_file
from jqnn.cli import output, sources
from jqnn.cli.options import Entry, File, ImageSize, Json, Keys, Mean, Std, app, require_other_file
from jqnn.graph.qmodel import parts
from jqnn.interop.opening import open_any, open_model
from jqnn.interop.verification import require_foreign, verify_imported

_FORMATS = {".onnx": "onnx", ".stablehlo": "stablehlo", ".jqnn": "jqnn"}


@app.command()
def export(
    file: File,
    target: Annotated[
        Path | None, Argument(metavar="[OUT]", help="Ends in .onnx, .stablehlo or .jqnn.")
    ] = None,
    out: Annotated[Path | None, Option(help="The same as OUT.")] = None,
    entry: Entry = None,
    as_json: Json = False,
) -> None:
    """Write a model as ONNX, as StableHLO for CPU, CUDA and TPU, or in jqnn's own format."""
    if (path := target or out) is None or (target and out):
        raise ValueError("name the file to write once, as in: jqnn export model.jqnn model.onnx")
    kind = lookup(f"the suffix of {str(path)!r}", path.suffix.lower(), _FORMATS)
    writable_file(path)
    require_other_file("the output", path, file)
    found, written = open_any(file), None
    if kind == "jqnn":
        jqnn.save(found if entry is None else sources.pick(found, file, entry), path)
    elif kind == "onnx":
        written = jqnn.interop.to_onnx(sources.pick(found, file, entry), path)
    else:
        jqnn.interop.to_stablehlo(sources.pick(found, file, entry), path)
    nbytes = written.nbytes if written else path.stat().st_size
    if as_json:
        floats = {"float_ops": [op._asdict() for op in written.float_ops]} if written else {}
        output.show({"file": str(path), "format": kind, "bytes": nbytes, **floats}, True)
    else:
        print(written or f"{printable(path)}, {byte_size(nbytes)}")


@app.command()
def verify(
    file: Annotated[Path, Argument(metavar="FILE", help="A .onnx or .tflite file.")],
    data: Annotated[
        Path | None, Option(help="Pictures, or a .npy or .npz file. By default, random examples.")
    ] = None,
    examples: Annotated[int, Option(min=1, help="How many of the examples in --data.")] = 8,
    key: Keys = None,
    image_size: ImageSize = None,
    mean: Mean = None,
    std: Std = None,
    strict: Annotated[bool, Option("--strict", help="Exit with 1 if anything differs.")] = False,
    as_json: Json = False,
) -> None:
    """Run a file in jqnn and in its own runtime, and name the first layer that differs."""
    changes = sources.picture_changes(image_size, mean, std)
    if data is None and (key or changes):
        raise ValueError("--key, --image-size, --mean and --std need --data")
    qmodel, inputs = open_model(require_foreign(file)), tuple[Any, ...]()
    if data is not None:
        found = sources.examples_for_saved(qmodel, data, key or (), changes)
        leading = parts(qmodel)[0].signature.types[0].shape[0]
        inputs = found.read(found.indices[: leading if isinstance(leading, int) else examples])
    result = verify_imported(file, qmodel, inputs)
    output.show(result, as_json)
    if strict and result.first_difference is not None:
        raise typer.Exit(1)
