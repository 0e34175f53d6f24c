"""Quantizing a model on examples, and measuring the result."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import UNSET

import jqnn
from jqnn.cli import model_files, output
from jqnn.cli.measuring import evaluate
from jqnn.cli.options import refuse
from jqnn.cli.ranges import RangeCheck
from jqnn.data.examples import Arrays, Examples
from jqnn.frontend.models import traceable
from jqnn.model.qmodel import QModel, parts
from jqnn.model.summary import Summary

CALIBRATE_EVERY, BATCH_SIZE = 8, 16

_RECIPES = {"tflite": "litert", "gguf": "gguf-q8"}  # these formats cannot hold all that auto does


class Job:
    """One run of quantizing and measuring. Its options are checked before any slow work."""

    def __init__(
        self,
        name: str,
        recipe: str | None,
        out: Path | None,
        every: int | None,
        batch_size: int | None,
        recipe_out: Path | None = None,
    ) -> None:
        suited = _RECIPES.get(model_files.format_for(out), "auto") if out else "auto"
        self._name, self.recipe, self._out = name, recipe or suited, out
        self._every, self._batch_size = every or CALIBRATE_EVERY, batch_size
        self._recipe_out = recipe_out
        settings = jqnn.Recipe.load(self.recipe)
        if out is not None:
            model_files.require_writer(out)
            if model_files.format_for(out) == "gguf" and (why := _unfit_for_gguf(settings)):
                refuse(f"{why}, which GGUF cannot hold. Use gguf-q4 or gguf-q8", recipe=recipe)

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
        size = self._batch_size or BATCH_SIZE
        batches = tracked_batches(calibration, size, "Calibrating", joins_last=True)
        qmodel = jqnn.quantize_model(model, batches, self.recipe, variables=variables)
        return qmodel, calibration, others

    def save_recipe(self, summary: Summary) -> None:
        if self._recipe_out is not None and summary.recipe is not None:
            summary.recipe.save(self._recipe_out)

    def run(
        self, model: Any, variables: Any, examples: Examples, metadata: dict[str, str]
    ) -> output.Outcome:
        if self._out is not None and model_files.format_for(self._out) == "gguf":
            refuse("holds only a language model, which takes a text as --data", out=self._out)
        qmodel, calibration, others = self.quantize(model, variables, examples)
        size = fixed_batch_size(qmodel) or self._batch_size or min(BATCH_SIZE, len(calibration))
        original, summary = traceable(model, variables), qmodel.summary()
        self.save_recipe(summary)
        ranges = RangeCheck(qmodel)
        batches = ranges.watching(tracked_batches(others, size, "Comparing"), size)
        measured, file_bytes = evaluate(original, qmodel, batches, size), None
        if self._out is not None:
            export = model_files.write(qmodel, self._out, metadata)
            file_bytes = export.nbytes if export else self._out.stat().st_size
        return output.Outcome(
            model=self._name,
            recipe=self.recipe,
            calibration_examples=len(calibration),
            evaluation_examples=len(others),
            quantized_bytes=qmodel.nbytes,
            packed_bytes=qmodel.packed_nbytes,
            file=None if self._out is None else str(self._out),
            file_bytes=file_bytes,
            integer_share=summary.integer_share,
            float_ops=len(summary.float_ops),
            repairs=summary.repairs,
            speedup=measured.float_ms / measured.quantized_ms,
            out_of_range=ranges.findings(examples.keys),
            **dataclasses.asdict(measured),
        )


def _unfit_for_gguf(recipe: jqnn.Recipe) -> str | None:
    """Why `to_gguf` is sure to refuse the result. It finds any other reason after calibration."""
    rules = [rule for rule in recipe.rules if rule.match not in (":embeddings", ":head")]

    def given(*path: str) -> list[Any]:
        found: list[Any] = [recipe.default, *rules]
        for name in path:
            found = [value for each in found if (value := getattr(each, name)) is not UNSET]
        return found

    if any(given("skip")):
        return None
    if "float" not in given("activations", "mode"):
        return "quantizes activations"
    if recipe.default.transform == "hadamard" and "none" not in given("transform"):
        return "rotates the layers' inputs"
    is_mx = any(dtype.startswith("mx") for dtype in given("weights", "dtype"))
    return None if is_mx or given("weights", "scale_dtype") else "has float32 scales"


def tracked_batches(
    examples: Examples, size: int, verb: str, joins_last: bool = False
) -> Iterator[Arrays]:
    """`joins_last` avoids a last batch of one, for which a model's code may do something else."""
    groups = examples.groups(size, joins_last)
    description = f"{verb} on {len(examples)} examples"
    return output.tracked(map(examples.read, groups), description, len(groups))


def fixed_batch_size(qmodel: QModel, option: str = "", given: int | None = None) -> int | None:
    """The size of batch, if the model takes only one. `option` may not ask for another."""
    leading = parts(qmodel)[0].signature.types[0].shape[:1]
    size = leading[0] if leading and isinstance(leading[0], int) else None
    if size is not None and given not in (None, size):
        raise ValueError(f"{option} {given} cannot apply: the model takes only batches of {size}")
    return size
