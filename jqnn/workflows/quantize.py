"""`quantize_model`: trace, calibrate, insert quantizers, integerize."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jqnn._util import PathLike, warn
from jqnn.calibration.bias import mean_error
from jqnn.calibration.weights import quantize_bias, weight_qparams
from jqnn.core.choose import qparams_for_range
from jqnn.core.convert import dequantize, quantize
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.data.batches import arguments
from jqnn.graph.ir import Node
from jqnn.graph.passes.explain import explain_floats
from jqnn.graph.passes.integerize import integerize
from jqnn.graph.passes.placement import Coding, insert_quantizers, place
from jqnn.graph.passes.trial import Trial
from jqnn.graph.qmodel import Program, QModel
from jqnn.graph.trace import Traced
from jqnn.ops.epilogue import SAFE_DEPTH, can_overflow
from jqnn.workflows import diagnose
from jqnn.workflows.calibrate import Probe, Statistics
from jqnn.workflows.models import traceable
from jqnn.workflows.recipe import Recipe, as_recipe, layer_settings
from jqnn.workflows.shapes import Tracer

_SKIPPED = "the recipe skips it"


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
    variety = diagnose.Variety()
    plan, statistics = _calibrate(tracer, map(variety.see, arguments(batches, inputs)), recipe)
    if tracer.why_fixed:
        warn(
            f"the model takes only {', '.join(map(str, plan.traced.signature.types))}, since its "
            f"code needs fixed sizes ({tracer.why_fixed}). If it takes one example at a time, "
            "quantize jax.vmap(model); else see shapes= and constraints="
        )
    diagnose.warn_of_training(plan.traced.graph, plan.traced.values)
    diagnose.warn_of_constant_tensors(statistics.ranges, plan.probe.labels, variety)
    return plan.build(statistics)


def _calibrate(
    tracer: Tracer, batches: Iterable[Any], recipe: Recipe
) -> tuple["_Plan", Statistics]:
    plan = current = statistics = None
    for index, args in enumerate(batches):
        if any(leaf.shape[:1] == (0,) for leaf in jax.tree.leaves(args)[:1]):
            continue  # no examples
        traced = tracer.for_batch(index, args)
        if current is None or traced is not current.traced:
            current = plan if plan and plan.traced is traced else _Plan(traced, recipe)
        if plan is not None and current.probe.labels != plan.probe.labels:
            raise ValueError(
                f"batch {index} has new sizes, with which the model runs other ops than before. "
                "Name the sizes that vary in shapes=, or give batches of one shape"
            )
        plan = current if traced is tracer.traced else plan
        found = current.probe(index, args)
        statistics = found if statistics is None else statistics.merge(found)
    if plan is None or statistics is None:
        raise ValueError("batches is empty: calibration needs at least one batch of typical inputs")
    return plan, statistics


class _Plan:
    """What a recipe means for one trace of a model."""

    def __init__(self, traced: Traced, recipe: Recipe) -> None:
        self.traced, self._numerics = traced, recipe.numerics
        self._constants = traced.values.constants
        layers = [node for node in traced.graph.nodes if node.layer]
        self._settings = layer_settings(recipe, (node.layer for node in layers))
        self._weights: dict[Any, QTensor] = {}
        self._skipped = {n.layer: why for n in layers if (why := self._why_float(n))}
        codings = {
            name: Coding(s.activations.bits, not s.activations.symmetric, s.activations.dtype)
            for name, s in self._settings.items()
            if name not in self._skipped
        }
        fuse_all = recipe.fuse_activations == "all"
        self._placement = place(traced.graph, traced.values, codings, fuse_all)
        corrected = [
            n for n in layers if n.layer in codings and self._settings[n.layer].correct_bias
        ]
        self.probe = Probe(traced, list(self._placement.measured), corrected)

    def build(self, statistics: Statistics) -> QModel:
        graph, values = self.traced.graph, self.traced.values
        origins = np.array(list(self._placement.measured.values()))
        lows, highs = map(np.asarray, statistics.ranges)

        @functools.cache
        def qparams_for(value: int, coding: Coding) -> QParams:
            low, high = lows[origins == value].min(), highs[origins == value].max()
            symmetric = not coding.asymmetric
            return qparams_for_range(low, high, coding.dtype, symmetric=symmetric, bits=coding.bits)

        weights_for = functools.partial(self._quantized, statistics)
        graph = insert_quantizers(
            graph, values, self._placement, qparams_for, weights_for, self._numerics
        )
        trial = Trial(values, dict(self.traced.signature.example))
        graph = integerize(graph, values, trial, self._numerics)
        graph = explain_floats(graph, values, self._skipped)
        unasked = [name for name, why in self._skipped.items() if why != _SKIPPED]
        diagnose.warn_of_float_weights(graph, values, unasked)
        return QModel(Program(graph, self.traced.signature), values.constants)

    def _why_float(self, layer: Node) -> str:
        if self._settings[layer.layer].skip:
            return _SKIPPED
        for value in layer.operands[1:]:
            if not np.isfinite(self._constants[value]).all():
                raise ValueError(f"layer {layer.layer!r} has NaN or infinity in its weights")
        weight = self._constants[layer.operands[1]]
        if weight.size == 0:
            return "it has no weights"
        is_deep = weight.size > SAFE_DEPTH * weight.shape[-1]
        if is_deep and can_overflow(self._weight(layer, None, 1.0)):
            return "its sums could overflow int32"
        return ""

    def _quantized(
        self, statistics: Statistics, layer: Node, input_qparams: QParams
    ) -> tuple[QTensor, QTensor | None]:
        bias = None if layer.inputs[2] is None else self._constants[layer.inputs[2]]
        weight = self._weight(layer, bias, float(input_qparams.scale))
        if layer.layer in statistics.input_sums:
            exact = self._constants[layer.operands[1]].astype(np.float32, copy=False)
            shift = mean_error(
                np.asarray(dequantize(weight)) - exact, statistics.input_sums[layer.layer]
            )
            bias = -shift if bias is None else bias - shift
        return weight, None if bias is None else quantize_bias(bias, input_qparams, weight)

    def _weight(self, layer: Node, bias: Any, input_scale: float) -> QTensor:
        """The same object for all the layers that share a weight and its settings."""
        value, settings = layer.operands[1], self._settings[layer.layer].weights
        qparams = weight_qparams(
            self._constants[value],
            bias,
            input_scale,
            dtype=settings.dtype,
            bits=settings.bits,
            symmetric=settings.symmetric,
            per_channel=settings.granularity == "channel",
        )
        key = (value, settings, np.asarray(qparams.scale).tobytes())
        if key not in self._weights:
            self._weights[key] = quantize(self._constants[value], qparams, numerics=self._numerics)
        return self._weights[key]
