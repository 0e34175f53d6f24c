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

Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A hub name, a model's folder, module:factory, or a float .onnx or .tflite file.",
    ),
]
File = Annotated[
    Path, Argument(metavar="FILE", help="A .onnx or .tflite file, or a model that jqnn saved.")
]
Data = Annotated[
    Path, Option(help="A folder of pictures, a .npy or .npz file, or a text for a language model.")
]
Entry = Annotated[str | None, Option(help="Which of the file's entry points, if it has several.")]
Window = Annotated[int | None, Option(min=2, help="The tokens in each window of a text.")]
EvalWindows = Annotated[int | None, Option(min=1, help="The most windows of a text to score.")]
Keys = Annotated[list[str] | None, Option(help="An array of the .npz file; repeat for each input.")]
RecipeName = Annotated[str | None, Option(help="A preset's name or a YAML file (auto).")]
Out = Annotated[
    Path | None,
    Option(help="Save the result as .jqnn, .onnx, .tflite, .gguf or .stablehlo."),
]
ImageSize = Annotated[int | None, Option(min=1, help="Bring pictures to this size.")]
Mean = Annotated[str | None, Option(help="Subtract these from pictures of 0 to 1: R,G,B or grey.")]
Std = Annotated[str | None, Option(help="Then divide by these.")]
BatchSize = Annotated[int | None, Option(min=1, help="Examples in each batch (16).")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


@app.callback(invoke_without_command=True)
def _options(
    version: Annotated[bool, Option("--version", help="Print the version.")] = False,
) -> None:
    """Quantize JAX models, and run them."""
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
