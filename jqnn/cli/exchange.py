"""The commands that take models to other runtimes, and compare with those."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from jqnn._text import byte_size, printable
from jqnn._util import lookup
from jqnn.cli import model_files, output, sources, targets
from jqnn.cli.job import fixed_batch_size
from jqnn.cli.options import Entry, File, ImageSize, Json, Keys, Mean, Std, app, refuse
from jqnn.interop.verification import require_foreign, verify_imported

_SUFFIXES = (".onnx", ".stablehlo", ".jqnn")


@app.command()
def export(
    file: File,
    target: Annotated[
        Path | None, Argument(metavar="[OUT]", help="Ends in .onnx, .stablehlo or .jqnn.")
    ] = None,
    out: Annotated[Path | None, Option(help="The same as OUT.")] = None,
    entry: Entry = None,
    inexact: Annotated[
        bool,
        Option("--inexact", help="For ONNX: its quickest kernels, which may give other results."),
    ] = False,
    weight_dtype: Annotated[
        str | None,
        Option(help="For ONNX: int8 is quicker, but is inexact on x86 CPUs without VNNI."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a model as ONNX, as StableHLO for CPU, CUDA and TPU, or in jqnn's own format."""
    if (path := target or out) is None or (target and out):
        raise ValueError("name the file to write once, as in: jqnn export model.jqnn model.onnx")
    lookup(f"the suffix of {str(path)!r}", path.suffix.lower(), dict.fromkeys(_SUFFIXES))
    targets.require_safe("the output", path, _SUFFIXES, file)
    if (kind := model_files.format_for(path)) != "onnx":
        why = f"is for ONNX files, unlike {str(path)!r}"
        refuse(why, inexact=inexact or None, weight_dtype=weight_dtype)
    found = model_files.read(file)
    model = found if kind == "jqnn" and entry is None else sources.pick(found, file, entry)
    options = {
        "exact": not inexact,
        "weight_dtype": "auto" if weight_dtype is None else weight_dtype,
    }
    written = model_files.write(model, path, model.metadata, **options)
    nbytes = written.nbytes if written else path.stat().st_size
    if as_json:
        floats = {"float_ops": [op._asdict() for op in written.float_ops]} if written else {}
        output.show({"file": str(path), "format": kind, "bytes": nbytes, **floats}, True)
    else:
        print(written or f"{printable(path)}, {byte_size(nbytes)}")


@app.command()
def verify(
    context: typer.Context,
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
    source = context.get_parameter_source("examples")
    asked = examples if source and source.name == "COMMANDLINE" else None
    if data is None:
        refuse("needs --data", examples=asked)
    qmodel = sources.pick(model_files.read(require_foreign(file)), file, None)
    inputs = tuple[Any, ...]()
    if data is not None:
        found = sources.examples_for_saved(qmodel, data, key or (), changes)
        if asked is not None and asked > len(found):
            refuse(f"is more than the {len(found)} that {str(data)!r} holds", examples=asked)
        count = fixed_batch_size(qmodel, "--examples", asked) or examples
        inputs = found.read(found.indices[:count])
    result = verify_imported(file, qmodel, inputs)
    output.show(result, as_json)
    if strict and result.first_difference is not None:
        raise typer.Exit(1)
