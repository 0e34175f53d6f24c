"""`quantize_model`: trace, plan, calibrate, fit, lower, check."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, overload

from jqnn._text import Progress
from jqnn._util import PathLike, PyTree, Shapes, lookup
from jqnn.core.checks import brief
from jqnn.frontend.handwritten import HandwrittenError
from jqnn.frontend.models import traceable
from jqnn.frontend.shapes import Tracer
from jqnn.model.entries import EntryPoints
from jqnn.model.qmodel import QModel
from jqnn.ptq.calibrate import Calibration, Calibrator
from jqnn.ptq.distributed import Peers
from jqnn.ptq.effects import require_effects
from jqnn.ptq.fitting.fitter import Fits, Fitter
from jqnn.ptq.handwritten import from_integer_layers
from jqnn.ptq.plan import Purpose
from jqnn.ptq.repair.search import checked
from jqnn.spec.recipe import Recipe, as_recipe, presets
from jqnn.spec.rules import Roles, layer_specs


@overload
def quantize_model(
    model: Callable[..., Any],
    batches: Iterable[Any],
    recipe: Recipe | PathLike | Mapping[str, Any] = ...,
    *,
    variables: PyTree = ...,
    inputs: Callable[[Any], Any] | None = ...,
    shapes: Shapes = ...,
    constraints: Sequence[str] = ...,
    distributed: bool = ...,
    progress: bool | None = ...,
) -> QModel: ...
@overload
def quantize_model(
    model: Mapping[str, Callable[..., Any]],
    batches: Mapping[str, Iterable[Any]],
    recipe: Recipe | PathLike | Mapping[str, Any] = ...,
    *,
    variables: PyTree = ...,
    inputs: Callable[[Any], Any] | Mapping[str, Callable[[Any], Any]] | None = ...,
    shapes: Shapes = ...,
    constraints: Sequence[str] | Mapping[str, Sequence[str]] = ...,
    distributed: bool = ...,
    progress: bool | None = ...,
) -> EntryPoints: ...
def quantize_model(
    model: Callable[..., Any] | Mapping[str, Callable[..., Any]],
    batches: Iterable[Any],
    recipe: Recipe | PathLike | Mapping[str, Any] = "auto",
    *,
    variables: PyTree = None,
    inputs: Callable[[Any], Any] | Mapping[str, Callable[[Any], Any]] | None = None,
    shapes: Shapes = None,
    constraints: Sequence[str] | Mapping[str, Sequence[str]] = (),
    distributed: bool = False,
    progress: bool | None = None,
) -> QModel | EntryPoints:
    """Quantize a trained model, using a few batches of typical inputs.

    jqnn traces the model, calibrates it on `batches`, rounds its weights and measures the result
    against the float model. The model needs no edit and is not changed.

    A model that is built from the integer layers of `jqnn.nnx` or `jqnn.linen` keeps its codes and
    ranges, and its batches supply only the shapes.

    Args:
        model: A function, or a Flax, Equinox, Keras or Hugging Face model in evaluation mode. A
            dict of functions that share weights, such as prefill and decode, is quantized
            together. The first one that uses a weight decides how it is rounded.
        batches: Typical inputs, as any iterable. Each item is an array, a tuple or list of
            positional arguments, or a dict. A dict is passed as keyword arguments if its keys name
            the model's parameters, and otherwise as one argument. If `model` is a dict, this is a
            dict with the same keys, and `inputs`, `shapes` and `constraints` may be too.
        recipe: A preset's name, the path of a YAML file, a dict or a `Recipe`. The default starts
            from static int8 and repairs the layers that lose too much accuracy.
        variables: The variables of a Linen module, or the first argument of a function
            `apply(params, x)`.
        inputs: A function that picks the model's arguments from each item of `batches`, such as
            `lambda batch: batch[0]` to drop labels.
        shapes: The symbolic shape of each argument as in `jax.export`, such as `"b, h, w, 3"`. By
            default the result accepts any leading size, any length of tokens, and any size along
            an axis that varies between the batches.
        constraints: Bounds on the sizes named in `shapes`, such as `["t <= 1024"]`.
        distributed: Whether to calibrate on the batches of all the processes that
            `jax.distributed` has joined. Each must make this call, and all get the same model.
        progress: Whether to write each stage to standard error. By default only a recipe with
            `repair: all` does, such as `auto`: on a terminal, or after some seconds.

    Returns:
        A `QModel`, which is called as `model` is. For a dict of models, `EntryPoints` with the same
        keys, which hold each shared weight once.

    Raises:
        ValueError: If there are no batches, the model is in training mode or computes NaN, a rule
            of the recipe matches no layer, or a setting has no effect.

    Examples:
        >>> import jqnn, numpy as np
        >>> random = np.random.default_rng(0)
        >>> weight = random.normal(size=(16, 4)).astype("float32")
        >>> batches = list(random.normal(size=(4, 32, 16)).astype("float32"))
        >>> qmodel = jqnn.quantize_model(lambda x: x @ weight, batches)
        >>> qmodel(batches[0]).shape
        (32, 4)
        >>> qmodel.summary().sqnr_db > 30  # the signal-to-quantization-noise ratio, in decibels
        True
    """
    with Peers(distributed) as peers:
        given = {"batches": batches, "inputs": inputs, "shapes": shapes, "constraints": constraints}
        recipe = as_recipe(recipe)
        say = Progress(progress, is_expected=recipe.repair == "all")
        return _quantized(model, variables, recipe, peers, say, **given)


def _quantized(
    model: Any, variables: Any, recipe: Recipe, peers: Peers, say: Progress, **data: Any
) -> Any:
    def calibrated(
        model: Any, batches: Any, inputs: Any, shapes: Any, constraints: Any, purpose: Purpose
    ) -> Any:
        tracer = Tracer(traceable(model, variables), shapes, constraints or ())
        review = require_effects if purpose == "model" else None
        try:
            return Calibrator(tracer, [recipe], purpose, review, say)(batches, inputs, peers)[0]
        except HandwrittenError:
            if recipe not in map(Recipe.load, presets()):
                raise ValueError(
                    "recipe has no effect, since the model is made of jqnn's own layers. "
                    "Give those the settings as weights= and activations="
                ) from None
        return from_integer_layers(tracer, batches, inputs, recipe.target == "litert")

    if not isinstance(model, Mapping) or callable(model):
        found = calibrated(model, **data, purpose="model")
        return found if isinstance(found, QModel) else checked([found], peers, say)[0]
    calibrations = {}
    for name, arguments in _by_entry(model, **data).items():
        try:
            calibrations[name] = calibrated(model[name], **arguments, purpose="entry point")
        except (TypeError, ValueError) as error:
            error.args = (f"entry point {name!r}: {error}",)
            raise
    finished = [name for name, each in calibrations.items() if isinstance(each, QModel)]
    if len(finished) == len(calibrations):
        return EntryPoints(calibrations)
    if finished:
        raise ValueError(
            f"of the entry points {list(model)}, only {finished} have jqnn's own layers"
        )
    # A rule has to fit a layer of one of them, and a setting has to have an effect in one.
    plans = [each.plan for each in calibrations.values()]
    layer_specs(recipe, Roles([name for plan in plans for name in plan.specs]))
    require_effects(plans)
    qmodels = checked(list(calibrations.values()), peers, say)
    return EntryPoints(dict(zip(calibrations, qmodels, strict=True)))


def _by_entry(models: Mapping[str, Any], **arguments: Any) -> dict[str, dict[str, Any]]:
    """Split the arguments by entry point. An argument that is not a dict applies to all."""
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


def settled(
    recipe: Any, model: Callable[..., Any], batches: Sequence[Any], **options: Any
) -> Recipe:
    """Resolve a recipe with `repair: all` to the plain recipe that `quantize_model` arrives at."""
    if (recipe := as_recipe(recipe)).repair != "all":
        return recipe
    return quantize_model(model, batches, recipe, **options).summary().recipe or recipe


def build(calibration: Calibration) -> QModel:
    """Build the model exactly as the recipe says, without measuring or repairing it."""
    fitter, qparams_for = Fitter(calibration, Fits()), functools.cache(calibration.qparams)
    fitter.fit_layers(qparams_for)
    return calibration.plan.lowered(qparams_for, fitter.parameters())
