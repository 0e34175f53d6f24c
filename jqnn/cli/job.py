"""Quantizing a model on examples, and measuring the result."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jqnn
from jqnn.analysis.evaluate import evaluate
from jqnn.cli import model_files, output
from jqnn.cli.options import refuse
from jqnn.cli.ranges import RangeCheck
from jqnn.data.examples import Arrays, Examples
from jqnn.frontend.models import traceable
from jqnn.model.qmodel import QModel, parts
from jqnn.model.summary import Summary

CALIBRATE_EVERY, BATCH_SIZE = 8, 16

_RECIPES = {"tflite": "litert", "gguf": "gguf-q8"}  # for the formats that cannot hold all of auto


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
        if recipe is not None:
            jqnn.Recipe.load(recipe)
        if out is not None:
            model_files.require_writer(out)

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
