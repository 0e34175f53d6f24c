"""The application, and the options that its commands share."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import jqnn

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_PICTURES, _TEXT = "For pictures:", "For a text:"

Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A Hugging Face hub name, a model's folder, a float .onnx or .tflite file, or a "
        "function that returns the model, as module:function or file.py:function.",
    ),
]
File = Annotated[
    Path, Argument(metavar="FILE", help="A model that jqnn saved, or a .onnx or .tflite file.")
]
Data = Annotated[
    Path,
    Option(help="A folder of pictures, a .npy or .npz file, or a UTF-8 text for a language model."),
]
Entry = Annotated[str | None, Option(help="The entry point to use, if the file has several.")]
Window = Annotated[
    int | None,
    Option(
        min=2, help=f"{_TEXT} the tokens in each window. Default: 512, or for run as calibrated."
    ),
]
EvalWindows = Annotated[
    int | None,
    Option(min=1, help=f"{_TEXT} the most windows to score. Default: 16, or for run all."),
]
Keys = Annotated[
    list[str] | None,
    Option(help="The name of an array in the .npz file. Repeat it for each input, in order."),
]
RecipeName = Annotated[
    str | None,
    Option(
        help="A preset's name or a YAML file. Default: auto, but litert if --out is a .tflite "
        "file, and gguf-q8 if it is a .gguf file."
    ),
]
Out = Annotated[
    Path | None,
    Option(help="Save the quantized model as .jqnn, .onnx, .tflite, .gguf or .stablehlo."),
]
ImageSize = Annotated[int | None, Option(min=1, help=f"{_PICTURES} resize and crop to this side.")]
Mean = Annotated[
    str | None,
    Option(help=f"{_PICTURES} subtract this from pixels of 0 to 1. One number, or R,G,B."),
]
Std = Annotated[
    str | None, Option(help=f"{_PICTURES} divide by this after --mean. One number, or R,G,B.")
]
BatchSize = Annotated[
    int | None, Option(min=1, help="The examples in each batch. Default: 16, or 1 for a text.")
]
Dequantize = Annotated[
    bool,
    Option("--dequantize", help="Turn a quantized checkpoint or GGUF file into floats first."),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


@app.callback(invoke_without_command=True)
def _options(
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    """Quantize models, check their accuracy, and export them to other runtimes.

    A failure prints one line and exits with 1. Set JQNN_DEBUG=1 to see its traceback.
    """
    if version:
        print(jqnn.__version__)
        raise typer.Exit


def refuse(why: str, **options: object) -> None:
    """Raise for the first of these options that was given."""
    for name, value in options.items():
        if value is not None:
            value = value[0] if isinstance(value, list) and value else value
            raise ValueError(
                f"--{name.replace('_', '-')}{'' if value is True else f' {value}'} {why}"
            )
