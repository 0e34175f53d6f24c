"""What a recipe means for one trace of a model: its layers, its codes, and how to assemble them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jqnn.calibration.weights import least_error_clip, weight_qparams
from jqnn.core.convert import quantize
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.graph.ir import Graph, Node
from jqnn.graph.passes.explain import explain_floats
from jqnn.graph.passes.integerize import integerize
from jqnn.graph.passes.placement import Coding, insert_quantizers, place
from jqnn.graph.passes.trial import Trial
from jqnn.graph.qmodel import Program
from jqnn.graph.trace import Traced
from jqnn.ops.epilogue import SAFE_DEPTH, can_overflow
from jqnn.workflows import diagnose
from jqnn.workflows.equalize import equalizing_gains, rescaled
from jqnn.workflows.recipe import Recipe, layer_settings

_SKIPPED = "the recipe skips it"
_OBSERVERS = ("mse", "percentile", "moving_average", "minmax")  # from the narrowest, as a rule


class Ranging(NamedTuple):
    """How the range of an activation is found. Of two, the greater is likely the wider."""

    clip: float
    rank: int
    percentile: float
    momentum: float
    learn: bool

    @property
    def observer(self) -> str:
        return _OBSERVERS[self.rank]

    def averaged(self) -> "Ranging":
        return self._replace(clip=1.0, rank=_OBSERVERS.index("moving_average"))


class Planner:
    """Plans for one trace. What several recipes have in common is worked out once."""

    def __init__(self, traced: Traced) -> None:
        self.traced = traced
        self.programs: dict[Any, Program] = {}
        self.clips: dict[Any, Any] = {}
        self.equalized = functools.cache(self._equalized)
        for layer in (node for node in traced.graph.nodes if node.layer):
            if not all(np.isfinite(traced.values.constants[v]).all() for v in layer.operands[1:]):
                raise ValueError(f"layer {layer.layer!r} has NaN or infinity in its weights")

    def _equalized(self, names: frozenset[str]) -> tuple[Traced, dict[str, np.ndarray]]:
        gains = equalizing_gains(self.traced, names)
        return rescaled(self.traced, gains), gains


class Plan:
    def __init__(self, planner: Planner, recipe: Recipe) -> None:
        self._planner, self.recipe = planner, recipe
        names = (node.layer for node in planner.traced.graph.nodes if node.layer)
        self.settings = layer_settings(recipe, names)
        equalized = frozenset(n for n, s in self.settings.items() if s.equalize and not s.skip)
        self.traced, self._gains = planner.equalized(equalized)
        layers = [node for node in self.traced.graph.nodes if node.layer]
        self._skipped = {n.layer: why for n in layers if (why := self._why_float(n))}
        self.layers = {n.layer: n for n in layers if n.layer not in self._skipped}  # integer ones
        codings = {name: _coding(self.settings[name].activations) for name in self.layers}
        fuse_all = recipe.fuse_activations == "all"
        self.placement = place(self.traced.graph, self.traced.values, codings, fuse_all)
        self.spare_nbytes = 0  # of parameters that the recipe by itself would not need

    def requantize(self, names: frozenset[str]) -> None:
        """Give these layers an input quantizer of their own, whether they need it or not."""
        added = (names & self.layers.keys()) - self.placement.requantized
        self.spare_nbytes += sum(
            QParams(1, dtype=self.placement.layers[n].dtype).nbytes for n in added
        )
        self.placement = dataclasses.replace(self.placement, requantized=names)

    def warn_of_floats(self) -> None:
        graph, values, tables = self.traced.graph, self.traced.values, self.placement.tables
        nodes = tuple(node for node in graph.nodes if tables.keys().isdisjoint(node.outputs))
        explained = explain_floats(Graph((), nodes, ()), values, self._skipped)
        unasked = [name for name, why in self._skipped.items() if why != _SKIPPED]
        diagnose.warn_of_float_weights(explained, values, unasked)

    def floats(self, layer: Node) -> tuple[np.ndarray, np.ndarray | None]:
        """A layer's weight and bias."""
        constants = self.traced.values.constants
        return constants[layer.operands[1]], constants.get(layer.inputs[2])  # type: ignore[arg-type]

    def weight_coding(self, layer: Node) -> dict[str, Any]:
        """The arguments of `weight_qparams` that the recipe sets, but for `clip`."""
        settings = self.settings[layer.layer].weights
        coding = {name: getattr(settings, name) for name in ("dtype", "bits", "symmetric")}
        return {**coding, "per_channel": settings.granularity == "channel"}

    def weight_clip(self, layer: Node) -> Any:
        """The share of the weight's range that the recipe keeps, when rounding to nearest."""
        settings, coding = self.settings[layer.layer].weights, self.weight_coding(layer)
        if settings.observer == "minmax":
            return np.float32(settings.clip)
        weight, clips = self.floats(layer)[0], self._planner.clips
        if (key := (id(weight), *coding.values())) not in clips:
            clips[key] = np.asarray(least_error_clip(weight, **coding))
        return clips[key] * np.float32(settings.clip)

    def rounded(self, layer: Node, input_scale: Any, clip: Any) -> QTensor:
        """A layer's weight, rounded to nearest."""
        weight, bias = self.floats(layer)
        qparams = weight_qparams(weight, bias, input_scale, clip=clip, **self.weight_coding(layer))
        return quantize(weight, qparams, numerics=self.recipe.numerics)

    def assemble(
        self,
        qparams_for: Callable[[int, Coding], QParams],
        clip_for: Callable[[Node], Any],
        bias_for: Callable[[Node, QParams, QTensor], QTensor | None],
    ) -> tuple[Program, dict[int, Any]]:
        """The integer program and its constants. Plans that differ only in values share one."""
        values, numerics, held = self.traced.values.copy(), self.recipe.numerics, dict[Any, Any]()

        def weights_for(layer: Node, input_qparams: QParams) -> tuple[QTensor, QTensor | None]:
            weight = self.rounded(layer, input_qparams.scale, clip_for(layer))
            leaves, form = jax.tree.flatten(weight.qparams)
            key = (layer.operands[1], form, *(np.asarray(leaf).tobytes() for leaf in leaves))
            weight = held.setdefault(key, weight)  # layers that share a weight share its codes
            return weight, bias_for(layer, input_qparams, weight)

        graph = insert_quantizers(
            self.traced.graph,
            values,
            self.placement,
            functools.cache(qparams_for),
            weights_for,
            numerics,
        )
        gains = tuple((name, values.constant(gain)) for name, gain in self._gains.items())
        key = (graph, gains, jax.tree.structure(values.constants))
        if key not in self._planner.programs:
            trial = Trial(values, dict(self.traced.signature.example), compares_values=False)
            # A model reaches ONNX Runtime in QDQ form, so it rounds as that form does.
            graph = integerize(graph, values, trial, "onnx-qdq" if numerics == "onnx" else numerics)
            graph = explain_floats(graph, values, self._skipped)
            self._planner.programs[key] = Program(graph, self.traced.signature, gains=gains)
        return self._planner.programs[key], values.constants

    def _why_float(self, layer: Node) -> str:
        if self.settings[layer.layer].skip:
            return _SKIPPED
        weight = self.floats(layer)[0]
        if weight.size == 0:
            return "it has no weights"
        is_deep = weight.size > SAFE_DEPTH * weight.shape[-1]
        if is_deep and can_overflow(self.rounded(layer, 1.0, self.weight_clip(layer))):
            return "its sums could overflow int32"
        return ""


def _coding(settings: Any) -> Coding:
    rank = _OBSERVERS.index(settings.observer)
    ranging = Ranging(settings.clip, rank, settings.percentile, settings.momentum, settings.learn)
    return Coding(settings.bits, not settings.symmetric, settings.dtype, ranging)
