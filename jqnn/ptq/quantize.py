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
from jqnn.ptq.handwritten import as_written
from jqnn.ptq.plan import Purpose
from jqnn.ptq.repair.search import checked
from jqnn.spec.recipe import Recipe, as_recipe, presets
from jqnn.spec.rules import Roles, layer_specs

Model = Callable[..., Any]
Picker = Callable[[Any], Any]


@overload
def quantize_model(
    model: Model,
    batches: Iterable[Any],
    recipe: Recipe | PathLike = ...,
    *,
    variables: PyTree = ...,
    inputs: Picker | None = ...,
    shapes: Shapes = ...,
    constraints: Sequence[str] = ...,
    distributed: bool = ...,
    progress: bool | None = ...,
) -> QModel: ...
@overload
def quantize_model(
    model: Mapping[str, Model],
    batches: Mapping[str, Iterable[Any]],
    recipe: Recipe | PathLike = ...,
    *,
    variables: PyTree = ...,
    inputs: Picker | Mapping[str, Picker] | None = ...,
    shapes: Shapes = ...,
    constraints: Sequence[str] | Mapping[str, Sequence[str]] = ...,
    distributed: bool = ...,
    progress: bool | None = ...,
) -> EntryPoints: ...
def quantize_model(
    model: Model | Mapping[str, Model],
    batches: Iterable[Any],
    recipe: Recipe | PathLike = "auto",
    *,
    variables: PyTree = None,
    inputs: Picker | Mapping[str, Picker] | None = None,
    shapes: Shapes = None,
    constraints: Sequence[str] | Mapping[str, Sequence[str]] = (),
    distributed: bool = False,
    progress: bool | None = None,
) -> QModel | EntryPoints:
    """A `QModel` that is called as `model` is, calibrated in one pass over `batches`.

    For a dict of models, it gives `EntryPoints` that hold the weights they share once. `batches`
    is then a dict with the same keys, as `inputs`, `shapes` and `constraints` may be. The first
    entry point that has a weight decides how it is rounded.

    A model of `jqnn.nnx` or `jqnn.linen` layers in their integer form keeps its codes and ranges.
    Its batches give only the shapes.

    Args:
        model: A function, or a Flax, Equinox, Keras or Hugging Face model, in evaluation mode.
        batches: Typical inputs. Each item is an array, a tuple or list (positional arguments),
            or a dict (keywords if its keys name the model's parameters, or else one argument).
        recipe: A preset's name, the path of a YAML file, or a `Recipe`. The default starts from
            static int8, measures the result, and repairs the layers that need it.
        variables: The weights of a Linen module, or the first argument of a function.
        inputs: Picks the model's arguments from each item, for example to drop labels.
        shapes: The symbolic shape of each argument as in `jax.export`, such as `"b, h, w, 3"`.
            By default the leading size is open, as are the length of tokens and any size that
            varies between batches.
        constraints: Bounds on the sizes named in `shapes`, such as `"t <= 1024"`.
        distributed: Every process that `jax.distributed` has joined makes this call, with its own
            batches. All get the model that is calibrated on all the batches.
        progress: Whether to write each stage to standard error. By default `auto` does that on a
            terminal, or once it has run for some seconds.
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
        return as_written(tracer, batches, inputs, recipe.target == "litert")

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
    written = [name for name, each in calibrations.items() if isinstance(each, QModel)]
    if len(written) == len(calibrations):
        return EntryPoints(calibrations)
    if written:
        raise ValueError(
            f"of the entry points {list(model)}, only {written} have jqnn's own layers"
        )
    # A rule has to fit a layer of one of them, and a setting has to have an effect in one.
    plans = [each.plan for each in calibrations.values()]
    layer_specs(recipe, Roles([name for plan in plans for name in plan.specs]))
    require_effects(plans)
    qmodels = checked(list(calibrations.values()), peers, say)
    return EntryPoints(dict(zip(calibrations, qmodels, strict=True)))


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


def settled(recipe: Any, model: Model, batches: Sequence[Any], **options: Any) -> Recipe:
    """A plain recipe. For one like `auto`, that is the one that `quantize_model` arrives at."""
    if (recipe := as_recipe(recipe)).repair != "all":
        return recipe
    return quantize_model(model, batches, recipe, **options).summary().recipe or recipe


def build(calibration: Calibration) -> QModel:
    """The model as the recipe has it, with no check."""
    fitter, qparams_for = Fitter(calibration, Fits()), functools.cache(calibration.qparams)
    fitter.fit_layers(qparams_for)
    return calibration.plan.lowered(qparams_for, fitter.parameters())
