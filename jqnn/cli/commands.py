"""The commands that quantize and run models."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
from typer import Argument, Option

import jqnn
from jqnn._text import printable
from jqnn._util import replacing, writable_file
from jqnn.cli import output, sources
from jqnn.cli.options import (
    BatchSize,
    Data,
    File,
    ImageSize,
    Json,
    Keys,
    Mean,
    Model,
    Out,
    RecipeName,
    Std,
    app,
    require_other_file,
)
from jqnn.data.examples import Arrays, Examples, from_arrays
from jqnn.graph import trees
from jqnn.graph.qmodel import QModel, parts
from jqnn.interop.opening import open_model
from jqnn.interop.ports import ports
from jqnn.workflows.evaluate import evaluate, predict
from jqnn.workflows.models import traceable

_CALIBRATE_EVERY = 8


@app.command()
def quantize(
    model: Model,
    data: Data,
    recipe: RecipeName = "w8a8",
    out: Out = None,
    key: Keys = None,
    image_size: ImageSize = None,
    mean: Mean = None,
    std: Std = None,
    calibrate_every: Annotated[
        int, Option(min=2, help="Calibrate on every nth example, and compare on the others.")
    ] = _CALIBRATE_EVERY,
    batch_size: BatchSize = 16,
    as_json: Json = False,
) -> None:
    """Quantize a model, and report its size, speed and agreement with float."""
    require_other_file("--out", out, data, Path(recipe), sources.file_of(model))
    job = _Job(model, recipe, out, calibrate_every, batch_size)
    module, variables = sources.load_model(model)
    examples, metadata = sources.examples_for_model(
        module, data, key or (), sources.picture_changes(image_size, mean, std)
    )
    output.show(job.run(module, variables, examples, metadata), as_json)


@app.command()
def report(
    model: Model,
    data: Data,
    file: Annotated[
        Path | None, Argument(metavar="[FILE]", help="MODEL as jqnn saved it after quantizing.")
    ] = None,
    recipe: Annotated[
        str | None, Option(help="Without FILE: the preset or YAML file to quantize with (w8a8).")
    ] = None,
    html: Annotated[Path | None, Option(help="Write a page with plots to this file.")] = None,
    key: Keys = None,
    image_size: ImageSize = None,
    mean: Mean = None,
    std: Std = None,
    calibrate_every: Annotated[
        int | None,
        Option(min=2, help="Without FILE: calibrate on every nth example (8), and leave it out."),
    ] = None,
    batch_size: BatchSize = 16,
    as_json: Json = False,
) -> None:
    """Show which layers lose the most accuracy to quantization."""
    for option, value in (("--recipe", recipe), ("--calibrate-every", calibrate_every)):
        if file is not None and value is not None:
            raise ValueError(
                f"{option} {value} cannot change {str(file)!r}, which is already quantized: "
                "leave out one of the two"
            )
    if html is not None:
        writable_file(html)
    source = file or Path(recipe or "w8a8")
    require_other_file("--html", html, data, source, sources.file_of(model))
    saved = None if file is None else open_model(file)
    job = _Job(model, recipe or "w8a8", None, calibrate_every or _CALIBRATE_EVERY, batch_size)
    module, variables = sources.load_model(model)
    examples, _ = sources.examples_for_model(
        module, data, key or (), sources.picture_changes(image_size, mean, std), saved
    )
    if saved is None:
        qmodel, _, examples = job.quantize(module, variables, examples)
    else:
        qmodel = saved

    if size := _fixed_batch_size(qmodel):
        if len(examples) < size:
            raise ValueError(f"the model takes batches of {size}, but has {len(examples)} examples")
        examples = examples.only(examples.indices[: len(examples) // size * size])
    batches = _batches(examples, size or batch_size, "Comparing")
    result = jqnn.report(module, qmodel, batches, variables=variables)
    if html is not None:
        result.save_html(html)
    output.show(result, as_json)


@app.command()
def demo(recipe: RecipeName = "w8a8", out: Out = None, as_json: Json = False) -> None:
    """Train a small CNN on handwritten digits and quantize it. Needs no network and no files."""
    from jqnn.zoo import digits

    job = _Job("a CNN for handwritten digits", recipe, out, _CALIBRATE_EVERY, 100)
    model, pictures = digits.train(lambda epochs: output.tracked(epochs, "Training"))
    output.show(job.run(model, None, from_arrays([pictures], "the digits"), {}), as_json)


@app.command()
def run(
    file: File,
    data: Data,
    out: Annotated[Path | None, Option(help="Write the outputs to a .npy or .npz file.")] = None,
    key: Keys = None,
    image_size: ImageSize = None,
    mean: Mean = None,
    std: Std = None,
    batch_size: BatchSize = 16,
    as_json: Json = False,
) -> None:
    """Run a model file on pictures or arrays."""
    require_other_file("--out", out, data, file)
    qmodel = open_model(file)
    signature = parts(qmodel)[0].signature
    names = [name or "output" for name in trees.leaf_names(trees.skeleton(signature.results))]
    if len(own := [port.name for port in ports(qmodel, "outputs")]) == len(set(own)) == len(names):
        names = own
    if out is not None and writable_file(out).suffix != ".npz" and len(names) > 1:
        raise ValueError(f"--out {str(out)!r} must be a .npz file, to hold the outputs {names}")
    examples = sources.examples_for_saved(
        qmodel, data, key or (), sources.picture_changes(image_size, mean, std)
    )
    size = _fixed_batch_size(qmodel) or min(batch_size, len(examples))

    def call(*arrays: np.ndarray) -> Any:
        is_complete = len(arrays) == len(signature.types)
        return qmodel(*(signature.arguments.unflatten(arrays) if is_complete else arrays))

    results = predict(call, _batches(examples, size, "Running"), size)
    outputs = dict(zip(names, jax.tree.leaves(results), strict=True))
    if out is not None:
        _write(out, outputs)
    labels = list(map(examples.name, examples.indices))
    if as_json:
        output.show(
            {"examples": labels, "outputs": {n: y.tolist() for n, y in outputs.items()}}, True
        )
    else:
        print(output.predictions(labels, outputs) if out is None else f"wrote {printable(out)}")


@app.command()
def inspect(file: File, as_json: Json = False) -> None:
    """Show the layers of a model file, and what stayed float."""
    output.show(open_model(file).summary(), as_json)


class _Job:
    """One run of quantizing and measuring. Its options are checked before any slow work."""

    def __init__(
        self, name: str, recipe: str, out: Path | None, every: int, batch_size: int
    ) -> None:
        self._name, self._recipe_name, self._out = name, recipe, out
        self._every, self._batch_size, self._recipe = every, batch_size, jqnn.Recipe.load(recipe)
        if out is not None:
            writable_file(out)

    def quantize(
        self, model: Any, variables: Any, examples: Examples
    ) -> tuple[QModel, Examples, Examples]:
        """The quantized model, the examples that calibrated it, and the others."""
        if len(examples) < 2:
            raise ValueError(
                "the data holds 1 example, but calibrating and comparing need one each"
            )
        calibration = examples.only(examples.indices[:: self._every])
        others = examples.only([index for index in examples.indices if index % self._every])
        batches = _batches(calibration, self._batch_size, "Calibrating")
        qmodel = jqnn.quantize_model(model, batches, self._recipe, variables=variables)
        return qmodel, calibration, others

    def run(
        self, model: Any, variables: Any, examples: Examples, metadata: dict[str, str]
    ) -> output.Outcome:
        qmodel, calibration, others = self.quantize(model, variables, examples)
        size = min(self._batch_size, len(calibration))
        original, summary = traceable(model, variables), qmodel.summary()
        measured = evaluate(original, qmodel, _batches(others, size, "Comparing"), size)
        if self._out is not None:
            jqnn.save(qmodel, self._out, metadata=metadata)
        return output.Outcome(
            model=self._name,
            recipe=self._recipe_name,
            calibration_examples=len(calibration),
            evaluation_examples=len(others),
            quantized_bytes=qmodel.nbytes,
            packed_bytes=qmodel.packed_nbytes,
            file=None if self._out is None else str(self._out),
            file_bytes=None if self._out is None else self._out.stat().st_size,
            integer_share=summary.integer_share,
            float_ops=len(summary.float_ops),
            speedup=measured.float_ms / measured.quantized_ms,
            **dataclasses.asdict(measured),
        )


def _fixed_batch_size(qmodel: QModel) -> int | None:
    leading = parts(qmodel)[0].signature.types[0].shape[:1]
    return leading[0] if leading and isinstance(leading[0], int) else None


def _batches(examples: Examples, size: int, verb: str) -> Iterator[Arrays]:
    description = f"{verb} on {len(examples)} examples"
    return output.tracked(examples.batches(size), description, -(-len(examples) // size))


def _write(path: Path, outputs: dict[str, Any]) -> None:
    with replacing(path) as stream:
        if path.suffix == ".npz":
            np.savez(stream, **outputs)
        else:
            np.save(stream, *outputs.values())
