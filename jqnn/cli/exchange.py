"""The commands that take models to other runtimes, and compare with those."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import jqnn
from jqnn._text import byte_size, printable
from jqnn._util import lookup
from jqnn.cli import inputs, model_files, output, sources, targets
from jqnn.cli.job import fixed_batch_size
from jqnn.cli.options import Entry, File, ImageSize, Json, Keys, Mean, Std, app, refuse
from jqnn.interop.verification import require_foreign, verify_imported

_CHECKPOINT = "compressed-tensors"
_NAMES = {"onnx": "ONNX", "tflite": "TFLite", "gguf": "GGUF"}
_CODES = "int8, uint8 or int16 codes in place of floats"


@app.command()
def export(
    file: File,
    target: Annotated[
        Path | None,
        Argument(
            metavar="[OUT]", help="The file to write: .onnx, .tflite, .gguf, .stablehlo or .jqnn."
        ),
    ] = None,
    out: Annotated[Path | None, Option(help="The same as OUT.")] = None,
    entry: Entry = None,
    inexact: Annotated[
        bool,
        Option("--inexact", help="For ONNX: use its fastest kernels, whose results may differ."),
    ] = False,
    weight_dtype: Annotated[
        str | None,
        Option(help="For ONNX: int8 or uint8. int8 is faster, but inexact on x86 without VNNI."),
    ] = None,
    input_dtype: Annotated[str | None, Option(help=f"For TFLite: take {_CODES}.")] = None,
    output_dtype: Annotated[str | None, Option(help=f"For TFLite: return {_CODES}.")] = None,
    size: Annotated[
        list[str] | None,
        Option(help="For TFLite: fix a symbolic dimension, as in batch=1. Repeat for each."),
    ] = None,
    context: Annotated[
        int | None, Option(min=1, help="For GGUF: limit the context to this many tokens.")
    ] = None,
    checkpoint: Annotated[
        bool, Option(f"--{_CHECKPOINT}", help="Write OUT as a folder for vLLM and transformers.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write a model for another runtime, or in jqnn's own format."""
    if (path := target or out) is None or (target and out):
        raise ValueError("name the file to write once, as in: jqnn export model.jqnn model.onnx")
    kind = _CHECKPOINT if checkpoint else model_files.format_for(path)
    if not checkpoint:
        suffixes = model_files.SUFFIXES
        lookup(f"the suffix of {str(path)!r}", path.suffix.lower(), dict.fromkeys(suffixes))
        targets.require_safe("the output", path, suffixes, file)
    given: dict[str, dict[str, Any]] = {
        "onnx": {"inexact": inexact or None, "weight_dtype": weight_dtype},
        "tflite": {"input_dtype": input_dtype, "output_dtype": output_dtype, "size": size or None},
        "gguf": {"context": context},
    }
    for other in (name for name in given if name != kind):
        refuse(f"is for {_NAMES[other]} files, unlike {str(path)!r}", **given[other])
    options = {key: value for key, value in given.get(kind, {}).items() if value is not None}
    options |= {"exact": False} if options.pop("inexact", None) else {}
    options |= {"sizes": dict(map(_size, options.pop("size")))} if size else {}
    if kind in ("gguf", _CHECKPOINT):
        refuse(f"cannot apply: {kind} holds a whole language model", entry=entry)
    found = model_files.read(file)
    holds_one = kind in ("onnx", "stablehlo") or entry is not None
    model: Any = sources.pick(found, file, entry) if holds_one else found
    written = None
    if checkpoint:
        jqnn.interop.to_compressed_tensors(model, path)
    else:
        written = model_files.write(model, path, model.metadata, **options)
    parts = path.iterdir() if checkpoint else [path]
    nbytes = written.nbytes if written else sum(each.stat().st_size for each in parts)
    if as_json:
        floats = {"float_ops": [op._asdict() for op in written.float_ops]} if written else {}
        output.show({"file": str(path), "format": kind, "bytes": nbytes, **floats}, True)
    else:
        print(written or f"{printable(path)}, {byte_size(nbytes)}")


def _size(text: str) -> tuple[str, int]:
    name, _, number = map(str.strip, text.partition("="))
    if not number.isdecimal():
        raise ValueError(f"--size {text!r} must be a name and a number, as in batch=1")
    return name, int(number)


@app.command()
def verify(
    context: typer.Context,
    file: Annotated[Path, Argument(metavar="FILE", help="A .onnx or .tflite file.")],
    data: Annotated[
        Path | None, Option(help="Pictures, or a .npy or .npz file. By default, random examples.")
    ] = None,
    examples: Annotated[int, Option(min=1, help="How many examples of --data to use.")] = 8,
    entry: Entry = None,
    key: Keys = None,
    image_size: ImageSize = None,
    mean: Mean = None,
    std: Std = None,
    strict: Annotated[bool, Option("--strict", help="Exit with 1 if anything differs.")] = False,
    as_json: Json = False,
) -> None:
    """Compare a file's results in jqnn and in its own runtime."""
    changes = inputs.picture_changes(image_size, mean, std)
    if data is None and (key or changes):
        raise ValueError("--key, --image-size, --mean and --std need --data")
    source = context.get_parameter_source("examples")
    asked = examples if source and source.name == "COMMANDLINE" else None
    if data is None:
        refuse("needs --data", examples=asked)
    model = model_files.read(require_foreign(file))
    arrays, is_whole = tuple[Any, ...](), entry is None and data is None
    qmodel: Any = model if is_whole else sources.pick(model, file, entry)
    if data is not None:
        found = inputs.examples_for_saved(qmodel, data, key or (), changes)
        if asked is not None and asked > len(found):
            refuse(f"is more than the {len(found)} that {str(data)!r} holds", examples=asked)
        count = fixed_batch_size(qmodel, "--examples", asked) or examples
        arrays = found.read(found.indices[:count])
    result = verify_imported(file, qmodel, arrays, entry)
    output.show(result, as_json)
    if strict and result.first_difference is not None:
        raise typer.Exit(1)
