"""Quantizing a model on examples, and measuring the result."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jqnn
from jqnn._util import writable_file
from jqnn.cli import output
from jqnn.data.examples import Arrays, Examples
from jqnn.graph.qmodel import QModel
from jqnn.workflows.evaluate import evaluate
from jqnn.workflows.models import traceable

CALIBRATE_EVERY, BATCH_SIZE = 8, 16


class Job:
    """One run of quantizing and measuring. Its options are checked before any slow work."""

    def __init__(
        self,
        name: str,
        recipe: str | None,
        out: Path | None,
        every: int | None,
        batch_size: int | None,
    ) -> None:
        self._name, self._recipe, self._out = name, recipe, out
        self._every, self.batch_size = every or CALIBRATE_EVERY, batch_size or BATCH_SIZE
        if recipe is not None:
            jqnn.Recipe.load(recipe)
        if out is not None:
            writable_file(out)

    def recipe(self, model: Any) -> str:
        """The zoo's transformers name a default, since no fixed range suits their activations."""
        return self._recipe or getattr(model, "default_recipe", "w8a8")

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
        batches = tracked_batches(calibration, self.batch_size, "Calibrating")
        qmodel = jqnn.quantize_model(model, batches, self.recipe(model), variables=variables)
        return qmodel, calibration, others

    def run(
        self, model: Any, variables: Any, examples: Examples, metadata: dict[str, str]
    ) -> output.Outcome:
        qmodel, calibration, others = self.quantize(model, variables, examples)
        size = min(self.batch_size, len(calibration))
        original, summary = traceable(model, variables), qmodel.summary()
        measured = evaluate(original, qmodel, tracked_batches(others, size, "Comparing"), size)
        if self._out is not None:
            jqnn.save(qmodel, self._out, metadata=metadata)
        return output.Outcome(
            model=self._name,
            recipe=self.recipe(model),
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


def tracked_batches(examples: Examples, size: int, verb: str) -> Iterator[Arrays]:
    description = f"{verb} on {len(examples)} examples"
    return output.tracked(examples.batches(size), description, -(-len(examples) // size))
