"""`quantize_model`: trace, calibrate, insert quantizers, integerize."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from jqnn._util import PathLike
from jqnn.calibration.bias import mean_error
from jqnn.calibration.weights import quantize_bias
from jqnn.core.convert import dequantize
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.graph.ir import Node
from jqnn.graph.passes.placement import Coding
from jqnn.graph.qmodel import QModel
from jqnn.workflows.calibrate import Calibration, Calibrator
from jqnn.workflows.compensate import compensate
from jqnn.workflows.models import traceable
from jqnn.workflows.recipe import Recipe, as_recipe
from jqnn.workflows.shapes import Tracer


def quantize_model(
    model: Callable[..., Any],
    batches: Iterable[Any],
    recipe: Recipe | PathLike = "w8a8",
    *,
    variables: Any = None,
    inputs: Callable[[Any], Any] | None = None,
    shapes: Any = None,
    constraints: Sequence[str] = (),
) -> QModel:
    """An integer model that is called as `model` is, calibrated in one pass over `batches`.

    Args:
        model: A function, or a Flax NNX, Flax Linen or Equinox module, in evaluation mode.
        batches: Typical inputs. Each item is an array or a dict (one argument), or a tuple or
            list (positional arguments).
        recipe: A preset's name, the path of a YAML file, or a `Recipe`.
        variables: The weights of a Linen module, or the first argument of a function.
        inputs: Picks the model's arguments from each item, for example to drop labels.
        shapes: The symbolic shape of each argument as in `jax.export`, such as `"b, h, w, 3"`.
            By default the leading size is open, as is any that varies between batches.
        constraints: Bounds on the sizes named in `shapes`, such as `"t <= 1024"`.
    """
    recipe = as_recipe(recipe)
    tracer = Tracer(traceable(model, variables), shapes, constraints)
    return build(*Calibrator(tracer, [recipe])(batches, inputs))


def build(calibration: Calibration) -> QModel:
    plan, input_qparams = calibration.plan, dict[str, QParams]()

    def qparams_for(value: int, coding: Coding) -> QParams:
        covered = calibration.range(value, coding)
        return covered.qparams(coding.dtype, symmetric=not coding.asymmetric, bits=coding.bits)

    def bias_for(layer: Node, qparams: QParams, weight: QTensor) -> QTensor | None:
        (exact, bias), input_qparams[layer.layer] = plan.floats(layer), qparams
        if plan.settings[layer.layer].correct_bias:
            error = np.asarray(dequantize(weight)) - exact.astype(np.float32, copy=False)
            shift = mean_error(error, calibration.statistics.input_sums[layer.layer])
            bias = -shift if bias is None else bias - shift
        return None if bias is None else quantize_bias(bias.astype(np.float32), qparams, weight)

    program, constants = plan.assemble(qparams_for, plan.weight_clip, bias_for)
    compensate(calibration, program, constants, input_qparams)
    return QModel(program, constants)
