"""What a recipe means for one trace of a model: its layers, its codes, and how to assemble them."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jqnn.calibration.weights import least_error_clip, weight_qparams
from jqnn.core.convert import quantize
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.frontend.trace import Traced
from jqnn.graph.ir import Node
from jqnn.graph.passes.embeddings import is_lookup
from jqnn.graph.passes.nested import Site, sites
from jqnn.lowering.dry_run import Trial
from jqnn.lowering.explain import explain_floats
from jqnn.lowering.integerize import integerize
from jqnn.lowering.nans import carry_nans
from jqnn.lowering.placement import Coding, insert_quantizers, place
from jqnn.model.qmodel import Program
from jqnn.ops.products.epilogue import SAFE_DEPTH, can_overflow
from jqnn.ptq import diagnose
from jqnn.ptq.equalize import equalizing_gains, rescaled
from jqnn.ptq.mixed_plan import Inventory, has_ranges, is_mixed
from jqnn.spec.recipe import Recipe, layer_settings

Purpose = Literal["model", "entry point", "training"]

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

    def __init__(self, traced: Traced, purpose: Purpose = "model") -> None:
        self.traced, self.purpose = traced, purpose
        self.programs: dict[Any, Program] = {}
        self.clips: dict[Any, Any] = {}
        self.equalized = functools.cache(self._equalized)
        inventory, constants = self.equalized(frozenset())[2], traced.values.constants
        tables = {name: table.lookups[0] for name, table in inventory.tables.items()}
        for name, (node, weight, *_) in (tables | inventory.layers).items():
            if not all(
                np.isfinite(x).all() for x in (weight, *(constants[v] for v in node.operands[2:]))
            ):
                raise ValueError(f"layer {name!r} has NaN or infinity in its weights")

    def _equalized(self, names: frozenset[str]) -> tuple[Traced, dict[str, np.ndarray], Inventory]:
        gains = equalizing_gains(self.traced, names) if names else {}
        traced = rescaled(self.traced, gains)
        return traced, gains, Inventory(sites(traced.graph, traced.values), traced.values)


class Plan:
    def __init__(self, planner: Planner, recipe: Recipe) -> None:
        self._planner, self.recipe, self.purpose = planner, recipe, planner.purpose
        self.roles = planner.equalized(frozenset())[2].roles
        self.settings = layer_settings(recipe, self.roles, planner.purpose != "entry point")
        equalized = frozenset(n for n, s in self.settings.items() if s.equalize and not s.skip)
        self.traced, self._gains, self._inventory = planner.equalized(equalized)
        self.layers: dict[str, Node] = {}  # those whose input and result can be codes
        self.mixed: dict[str, Site] = {}
        self._skipped: dict[str, str] = {}
        for name, site in self._inventory.layers.items():
            table, shares = self._inventory.tables.get(name), planner.purpose == "entry point"
            mixes = is_mixed(self.settings[name], site, table, shares)
            if why := self._why_float(site, mixes):
                self._skipped[name] = why
            elif mixes:
                self.mixed[name] = site
            else:
                self.layers[name] = site.node
        self.tables = {
            name: table
            for name, table in self._inventory.tables.items()
            if planner.purpose != "training"
            and (name in self.mixed if table.head else not self.settings[name].skip)
        }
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
        explained = explain_floats(self.traced.graph, self.traced.values, self._skipped)
        unasked = [name for name, why in self._skipped.items() if why != _SKIPPED]
        values = self.traced.values
        decided = {node.output for node in explained.walk() if is_lookup(node, values)}
        for name, table in self._inventory.tables.items():
            if name not in self.tables and not self.settings[name].skip:
                decided.difference_update(site.node.output for site in table.lookups)
        diagnose.warn_of_float_weights(
            explained, values, unasked, {*decided, *self.placement.tables}
        )

    @functools.cached_property
    def equalized(self) -> frozenset[str]:
        """The layers whose weights equalization has changed."""
        before = self._planner.equalized(frozenset())[2].layers
        return frozenset(n for n, s in self._inventory.layers.items() if s.node != before[n].node)

    @property
    def has_ranges(self) -> bool:
        """Whether the model is only as good as its calibration data."""
        return bool(self.layers) or any(has_ranges(self.settings[name]) for name in self.mixed)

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
        rounding = tuple(n for n in self.mixed if self.settings[n].activations.mode == "static")
        key = (graph, gains, tuple(self.mixed), rounding, jax.tree.structure(values.constants))
        if key not in self._planner.programs:
            trial = Trial(values, dict(self.traced.signature.example), compares_values=False)
            # A model reaches ONNX Runtime in QDQ form, so it rounds as that form does.
            graph = integerize(graph, values, trial, "onnx-qdq" if numerics == "onnx" else numerics)
            graph = explain_floats(graph, values, self._skipped | dict.fromkeys(self.mixed, ""))
            graph = carry_nans(graph, values, rounding)
            self._planner.programs[key] = Program(graph, self.traced.signature, gains=gains)
        return self._planner.programs[key], values.constants

    def _why_float(self, site: Site, mixes: bool) -> str:
        layer, weight = site.node, site.weight
        if self.settings[layer.layer].skip:
            return _SKIPPED
        if weight.size == 0:
            return "it has no weights"
        if mixes and self._planner.purpose == "training":
            if site.is_nested:
                return "training does not reach into loops and branches"
            raise ValueError(
                f"the recipe makes {layer.layer!r} a mixed layer, which cannot be trained. Give "
                "it static int8 activations, and int8 weights with as few bits as you need"
            )
        if mixes:
            return ""
        is_deep = weight.size > SAFE_DEPTH * weight.shape[-1]
        if is_deep and can_overflow(self.rounded(layer, 1.0, self.weight_clip(layer))):
            return "its sums could overflow int32"
        return ""


def compensated_layers(plan: Plan) -> list[str]:
    """The layers with `rounding: gptq`. A weight that several share has no one input to suit."""
    return [
        name
        for name, layer in plan.layers.items()
        if plan.settings[name].weights.rounding == "gptq"
        and len(plan.traced.graph.readers[layer.operands[1]]) == 1
        and layer not in plan.placement.tables.values()
    ]


def _coding(settings: Any) -> Coding:
    rank = _OBSERVERS.index(settings.observer)
    ranging = Ranging(settings.clip, rank, settings.percentile, settings.momentum, settings.learn)
    return Coding(settings.bits, not settings.symmetric, settings.dtype, ranging)
