"""The commands that quantize and run models."""

from pathlib import Path
from typing import Annotated, Any

import jax
import msgspec
import numpy as np
from typer import Argument, Option

import jqnn
from jqnn._text import printable
from jqnn._util import extra, replacing
from jqnn.cli import inputs, model_files, output, sources, targets, text
from jqnn.cli.job import BATCH_SIZE, CALIBRATE_EVERY, Job, fixed_batch_size, tracked_batches
from jqnn.cli.measuring import predict
from jqnn.cli.options import (
    BatchSize,
    Data,
    Dequantize,
    Entry,
    EvalWindows,
    File,
    ImageSize,
    Json,
    Keys,
    Mean,
    Model,
    Out,
    RecipeName,
    Std,
    Window,
    app,
    refuse,
)
from jqnn.cli.ranges import RangeCheck
from jqnn.data.examples import from_arrays
from jqnn.graph import trees
from jqnn.interop.loading import open_any
from jqnn.interop.ports import ports
from jqnn.model import chunks
from jqnn.model.qmodel import QModel, parts

_NOT_FOR_TEXT = "does not apply to a text"


@app.command()
def quantize(
    model: Model,
    data: Data,
    recipe: RecipeName = None,
    out: Out = None,
    save_recipe: Annotated[
        Path | None, Option(help="Write the settings that were chosen, as a .yaml recipe.")
    ] = None,
    key: Keys = None,
    image_size: ImageSize = None,
    mean: Mean = None,
    std: Std = None,
    calibrate_every: Annotated[
        int | None,
        Option(min=2, help="Calibrate on every nth example, and compare on the rest. Default: 8."),
    ] = None,
    batch_size: BatchSize = None,
    eval_data: Annotated[
        Path | None, Option(help="For a text: compare on this file, not the rest of --data.")
    ] = None,
    window: Window = None,
    calibration_windows: Annotated[
        int | None, Option(min=1, help="For a text: the windows to calibrate on. Default: 16.")
    ] = None,
    eval_windows: EvalWindows = None,
    int8_cache: Annotated[
        bool, Option("--int8-cache", help="Give a language model an int8 key-value cache.")
    ] = False,
    dequantize: Dequantize = False,
    as_json: Json = False,
) -> None:
    """Quantize a model, and report its size, speed and accuracy."""
    targets.require_safe("--out", out, targets.MODELS, data, eval_data, recipe, model=model)
    targets.require_safe("--save-recipe", save_recipe, targets.RECIPES, data, recipe, model=model)
    if out is not None and save_recipe is not None and out.resolve() == save_recipe.resolve():
        refuse("is --out too: name another file", save_recipe=save_recipe)
    job = Job(model, recipe, out, calibrate_every, batch_size, save_recipe)
    options = text.Options(eval_data, window, calibration_windows, eval_windows, int8_cache or None)
    module, variables = sources.load_float_model(model, dequantize)
    if text.is_text_for(module, data):
        refuse(_NOT_FOR_TEXT, key=key, image_size=image_size, mean=mean, std=std)
        refuse(_NOT_FOR_TEXT, calibrate_every=calibrate_every, batch_size=batch_size)
        output.show(text.quantize(model, module, job, data, out, options), as_json)
        return
    options.refuse(data)
    examples, metadata = inputs.examples_for_model(
        module, variables, data, key or (), inputs.picture_changes(image_size, mean, std)
    )
    output.show(job.run(module, variables, examples, metadata), as_json)


@app.command()
def report(
    model: Model,
    data: Data,
    file: Annotated[
        Path | None,
        Argument(
            metavar="[FILE]", help="The quantized model. Without it, MODEL is quantized first."
        ),
    ] = None,
    recipe: Annotated[
        str | None, Option(help="Without FILE: a preset's name or a YAML file. Default: auto.")
    ] = None,
    html: Annotated[
        Path | None, Option(help="Write the table and plots to this HTML file.")
    ] = None,
    key: Keys = None,
    image_size: ImageSize = None,
    mean: Mean = None,
    std: Std = None,
    calibrate_every: Annotated[
        int | None,
        Option(min=2, help="Without FILE: calibrate on every nth example. Default: 8."),
    ] = None,
    batch_size: BatchSize = None,
    window: Window = None,
    entry: Entry = None,
    dequantize: Dequantize = False,
    as_json: Json = False,
) -> None:
    """Show which layers lose the most accuracy to quantization."""
    if file is not None:
        why = f"cannot change {str(file)!r}, which is already quantized: leave out one of the two"
        refuse(why, recipe=recipe, calibrate_every=calibrate_every)
    targets.require_safe("--html", html, targets.PAGES, data, file, recipe, model=model)
    saved = None
    if file is None:
        refuse("picks an entry point of FILE, but there is no FILE", entry=entry)
    else:
        saved = text.pick(model_files.read(file), file, entry)
        fixed_batch_size(saved, "--batch-size", batch_size)
    job = Job(model, recipe, None, calibrate_every, batch_size)
    module, variables = sources.load_float_model(model, dequantize)
    if text.is_text_for(module, data):
        refuse(_NOT_FOR_TEXT, key=key, image_size=image_size, mean=mean, std=std)
        examples = text.examples(module, data, window)
        batch_size = batch_size or 1
    else:
        text.Options(window=window).refuse(data)
        changes = inputs.picture_changes(image_size, mean, std)
        examples, _ = inputs.examples_for_model(module, variables, data, key or (), changes, saved)
    if saved is None:
        qmodel, _, examples = job.quantize(module, variables, examples)
    else:
        qmodel = saved

    if size := fixed_batch_size(qmodel):
        if len(examples) < size:
            raise ValueError(f"the model takes batches of {size}, but has {len(examples)} examples")
        examples = examples.only(examples.indices[: len(examples) // size * size])
    size, ranges = size or batch_size or BATCH_SIZE, RangeCheck(qmodel)
    batches = tracked_batches(examples, size, "Comparing", joins_last=True)
    result = jqnn.report(module, qmodel, ranges.watching(batches), variables=variables)
    findings = {"out_of_range": ranges.findings(examples.keys)}
    if html is not None:
        result.save_html(html)
    output.show(msgspec.to_builtins(result) | findings if as_json else result, as_json)


@app.command()
def demo(recipe: RecipeName = None, out: Out = None, as_json: Json = False) -> None:
    """Train a small CNN on handwritten digits, and quantize it.

    It needs the extra "demo", but no network and no files.
    """
    for module in ("sklearn", "optax"):
        extra(module, "demo")
    from jqnn.zoo import digits

    targets.require_safe("--out", out, targets.MODELS, recipe)
    job = Job("a CNN for handwritten digits", recipe, out, CALIBRATE_EVERY, 100)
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
    batch_size: BatchSize = None,
    entry: Entry = None,
    window: Window = None,
    eval_windows: EvalWindows = None,
    as_json: Json = False,
) -> None:
    """Run a model on data, or measure its perplexity on a text."""
    targets.require_safe("--out", out, targets.ARRAYS, data, file)
    found, options = model_files.read(file), text.Options(window=window, eval_windows=eval_windows)
    if text.is_text_for(found, data):
        refuse(_NOT_FOR_TEXT, key=key, image_size=image_size, mean=mean, std=std)
        refuse(_NOT_FOR_TEXT, out=out, batch_size=batch_size, entry=entry)
        text.score(found, data, options, as_json)
        return
    options.refuse(data)
    qmodel = text.pick(found, file, entry)
    signature = parts(qmodel)[0].signature
    names = [name or "output" for name in trees.leaf_names(trees.skeleton(signature.results))]
    if len(own := [port.name for port in ports(qmodel, "outputs")]) == len(set(own)) == len(names):
        names = own
    if out is not None and out.suffix.lower() != ".npz" and len(names) > 1:
        raise ValueError(f"--out {str(out)!r} must be a .npz file, to hold the outputs {names}")
    examples = inputs.examples_for_saved(
        qmodel, data, key or (), inputs.picture_changes(image_size, mean, std)
    )
    fixed = fixed_batch_size(qmodel, "--batch-size", batch_size)
    size = fixed or min(batch_size or BATCH_SIZE, len(examples))
    # Copies that fill a short batch would change the results of examples that affect each other.
    fills = fixed is not None or chunks.can_split(parts(qmodel)[0].graph, signature)

    def call(*arrays: np.ndarray) -> Any:
        is_complete = len(arrays) == len(signature.types)
        return qmodel(*(signature.arguments.unflatten(arrays) if is_complete else arrays))

    ranges = RangeCheck(qmodel)
    batches = ranges.watching(tracked_batches(examples, size, "Running"), size if fills else None)
    results, findings = predict(call, batches, size, fills), ranges.findings(examples.keys)
    outputs = dict(zip(names, jax.tree.leaves(results), strict=True))
    if out is not None:
        _write(out, outputs)
    labels = list(map(examples.name, examples.indices))
    if as_json:
        values = {name: y.tolist() for name, y in outputs.items()}
        output.show({"examples": labels, "outputs": values, "out_of_range": findings}, True)
    else:
        print(output.predictions(labels, outputs) if out is None else f"wrote {printable(out)}")


@app.command()
def inspect(file: File, entry: Entry = None, as_json: Json = False) -> None:
    """Show the layers of a model file, and what stayed float."""
    found = open_any(file)
    if entry is not None or isinstance(found, QModel):
        output.show(sources.pick(found, file, entry).summary(), as_json)
    else:
        summaries = {name: qmodel.summary() for name, qmodel in found.items()}
        output.show(summaries if as_json else output.entries(summaries, found.nbytes), as_json)


def _write(path: Path, outputs: dict[str, Any]) -> None:
    with replacing(path) as stream:
        if path.suffix.lower() == ".npz":
            np.savez(stream, **outputs)
        else:
            np.save(stream, *outputs.values())
