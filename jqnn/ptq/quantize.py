"""`quantize_model`: trace, calibrate, insert quantizers, integerize."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jqnn._util import PathLike, lookup
from jqnn.calibration.bias import mean_error
from jqnn.calibration.weights import quantize_bias
from jqnn.core.checks import brief
from jqnn.core.convert import dequantize
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.frontend.models import traceable
from jqnn.frontend.shapes import Tracer
from jqnn.graph.ir import Node
from jqnn.lowering.placement import Coding
from jqnn.model.entries import EntryPoints
from jqnn.model.qmodel import QModel
from jqnn.ptq.calibrate import Calibration, Calibrator
from jqnn.ptq.compensate import compensate
from jqnn.ptq.distributed import Peers
from jqnn.ptq.effects import require_effects
from jqnn.ptq.mix import Fits, Mixer
from jqnn.ptq.plan import Plan, Purpose
from jqnn.spec.recipe import Recipe, as_recipe, layer_settings


def quantize_model(
    model: Callable[..., Any] | Mapping[str, Callable[..., Any]],
    batches: Iterable[Any],
    recipe: Recipe | PathLike = "w8a8",
    *,
    variables: Any = None,
    inputs: Any = None,
    shapes: Any = None,
    constraints: Sequence[str] | Mapping[str, Sequence[str]] = (),
    distributed: bool = False,
) -> Any:
    """A `QModel` that is called as `model` is, calibrated in one pass over `batches`.

    For a dict of models, it gives `EntryPoints` that hold the weights they share once. `batches`
    is then a dict with the same keys, as `inputs`, `shapes` and `constraints` may be. The first
    entry point that has a weight decides how it is rounded.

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
        distributed: Every process that `jax.distributed` has joined makes this call, with its own
            batches. All get the model that is calibrated on all the batches.
    """
    with Peers(distributed) as peers:
        given = {"batches": batches, "inputs": inputs, "shapes": shapes, "constraints": constraints}
        return _quantized(model, variables, as_recipe(recipe), peers, **given)


def _quantized(model: Any, variables: Any, recipe: Recipe, peers: Peers, **data: Any) -> Any:
    def calibrated(
        model: Any, batches: Any, inputs: Any, shapes: Any, constraints: Any, purpose: Purpose
    ) -> Calibration:
        tracer = Tracer(traceable(model, variables), shapes, constraints or ())
        review = require_effects if purpose == "model" else None
        return Calibrator(tracer, [recipe], purpose, review)(batches, inputs, peers)[0]

    if not isinstance(model, Mapping) or callable(model):
        return build(calibrated(model, **data, purpose="model"))
    given = _by_entry(model, **data)
    mixers, fits, plans = {}, Fits(), list[Plan]()
    for name, arguments in given.items():
        try:
            calibration = calibrated(model[name], **arguments, purpose="entry point")
        except (TypeError, ValueError) as error:
            error.args = (f"entry point {name!r}: {error}",)
            raise
        mixers[name] = _calibrated_mixer(calibration, fits)
        plans.append(calibration.plan)
    # A rule has to fit a layer of one of them, and a setting has to have an effect in one.
    layer_settings(recipe, [name for plan in plans for name in plan.settings])
    require_effects(plans)
    return EntryPoints({name: mixer.model() for name, mixer in mixers.items()})


def _by_entry(models: Mapping[str, Any], **arguments: Any) -> dict[str, dict[str, Any]]:
    """Each entry point's arguments. One that is no dict serves them all."""
    if not models or not all(isinstance(name, str) for name in models):
        raise TypeError(f"model must map names to models, got the keys {list(models)}")
    batches = arguments["batches"]
    if not isinstance(batches, Mapping) or batches.keys() != models.keys():
        got = f"the keys {list(batches)}" if isinstance(batches, Mapping) else brief(batches)
        raise ValueError(f"batches must be a dict with the keys {list(models)}, got {got}")
    for argument, given in arguments.items():
        for name in given if isinstance(given, Mapping) else ():
            lookup(f"a key of {argument}", name, models)
    return {
        name: {a: v.get(name) if isinstance(v, Mapping) else v for a, v in arguments.items()}
        for name in models
    }


def build(calibration: Calibration) -> QModel:
    return _calibrated_mixer(calibration, Fits()).model()


def _calibrated_mixer(calibration: Calibration, fits: Fits) -> Mixer:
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
    mixer = Mixer(plan, program, constants, fits)
    mixer.calibrate(calibration.samples)
    return mixer
