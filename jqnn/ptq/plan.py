"""What a recipe means for one trace of a model: each site's settings, and the model they give."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jqnn.core.qparams import QParams
from jqnn.frontend.trace import Traced
from jqnn.graph.builder import Values
from jqnn.graph.ir import Graph, Node
from jqnn.graph.passes import simplify_unrolled
from jqnn.graph.passes.functions import split_maps
from jqnn.graph.passes.regions import find_softmaxes
from jqnn.graph.passes.unroll import unrolled
from jqnn.graph.run import inputs_of, steps_of
from jqnn.graph.sites import Site, Sites, with_products
from jqnn.lowering.dry_run import DryRun
from jqnn.lowering.explain import explain_floats
from jqnn.lowering.integerize import integerize
from jqnn.lowering.layers import FloatIO, insert_weights
from jqnn.lowering.litert import with_litert_kernels
from jqnn.lowering.nans import carry_nans
from jqnn.lowering.placement import can_pass_codes, float_setting, insert_quantizers, place
from jqnn.model.qmodel import Program, QModel
from jqnn.ops.products.float_io import Parameters
from jqnn.ptq import diagnose, rotation
from jqnn.ptq.equalize import equalizing_gains, rescaled
from jqnn.spec.recipe import Recipe
from jqnn.spec.rules import layer_specs
from jqnn.spec.specs import LayerSpec, Spec

Purpose = Literal["model", "entry point"]

_SKIPPED = "the recipe skips it"


class Use(NamedTuple):
    """A quantized site at one step of the scans around it."""

    site: Site
    at: tuple[int, ...]
    spec: LayerSpec
    on_samples: LayerSpec  # `spec`, less what the statistics of all the batches decide

    @property
    def reads_samples(self) -> bool:
        return self.on_samples.fits_weights_to_data or self.on_samples.has_static_input

    @property
    def has_streamed_mean(self) -> bool:
        """Whether its bias is corrected for the mean input of all the batches."""
        return (
            self.site.weight is not None and self.spec.correct_bias > self.on_samples.correct_bias
        )


class _Variant(NamedTuple):
    """A trace after the rewrites that a recipe asks for: equalization, unrolling and rotations."""

    traced: Traced
    gains: dict[str, np.ndarray]  # of equalization
    sites: Sites
    folded: frozenset[str]  # the layers whose rotations are folded into weights


class Planner:
    """What the plans of several recipes for one trace have in common, computed once."""

    def __init__(self, traced: Traced, purpose: Purpose = "model") -> None:
        self.traced, self.purpose = traced, purpose
        # Each with the constants that lowering has added to it.
        self.programs: dict[Any, tuple[Program, dict[int, Any]]] = {}
        self.last_fits: dict[Any, Any] = {}  # for each weight, the latest fit that needed no data
        self.variant = functools.cache(self._variant)
        self.sites = self.variant(frozenset(), frozenset(), frozenset(), False).sites
        tables = {name: table.lookups[0] for name, table in self.sites.tables.items()}
        for name, (node, weight, *_) in (tables | self.sites.layers).items():
            held = weight, traced.values.constants.get(inputs_of(node).get("bias", -1))
            if not all(np.isfinite(x).all() for x in held if x is not None):
                raise ValueError(f"layer {name!r} has NaN or infinity in its weights")

    def unrolls_all(self, for_litert: bool) -> bool:
        """Whether every scan around a layer is unrolled, so that codes can pass between steps."""
        return for_litert and not self.traced.values.training

    def _variant(
        self,
        equalized: frozenset[str],
        steps: frozenset[int],
        rotated: frozenset[str],
        for_litert: bool,
    ) -> _Variant:
        gains = equalizing_gains(self.traced, equalized) if equalized else {}
        is_flat = self.unrolls_all(for_litert)
        traced = without_scans(rescaled(self.traced, gains), steps, is_flat)
        if for_litert:  # LiteRT has kernels for softmax and for single functions
            traced = _rewritten(_rewritten(traced, find_softmaxes), split_maps)
        traced = rotation.folded(traced, rotated := rotated and rotation.foldable(traced, rotated))
        return _Variant(traced, gains, Sites(traced.graph, traced.values, is_flat), rotated)


def _to_fold(planner: Planner, specs: Mapping[str, LayerSpec]) -> frozenset[str]:
    """Find the layers whose rotations may be folded. Training and static ranges rule that out."""
    sites = planner.sites
    is_ranged = any(specs[n].has_static_input and not specs[n].skip for n in sites.roles.layers)
    if planner.traced.values.training or is_ranged:
        return frozenset()
    return frozenset(
        name
        for name, site in sites.layers.items()
        if site.node.op == "linear" and not site.is_nested and name not in sites.tables
        if (specs[name].transform, specs[name].rescale, specs[name].skip)
        == ("hadamard", "none", False)
    )


def _with_all_codes(qparams_for: Callable[[int, Spec], QParams], value: int, spec: Spec) -> QParams:
    """Use the lowest code of a symmetric range too. Omitting it costs LiteRT another operator."""
    own = qparams_for(value, spec)
    return QParams(own.scale, own.zero_point, own.dtype, bits=own.bits) if own.narrow else own


def without_scans(traced: Traced, steps: frozenset[int], is_flat: bool) -> Traced:
    """Unroll the scans of `steps`. If `is_flat`, also simplify them, so that codes can pass."""
    if not steps:
        return traced
    traced = _rewritten(traced, functools.partial(unrolled, steps=steps))
    return _rewritten(traced, simplify_unrolled) if is_flat else traced


def _rewritten(traced: Traced, rewrite: Callable[[Graph, Values], Graph]) -> Traced:
    graph = rewrite(traced.graph, values := traced.values.copy())
    values.constants = {value: values.constants[value] for value in graph.constants}
    return dataclasses.replace(traced, graph=graph, values=values)


class Plan:
    """What one recipe does to one trace: which sites are quantized, and where codes pass.

    `specs` has an entry for each step of a site. The entries of one site have the same `structure`.
    """

    def __init__(self, planner: Planner, recipe: Recipe) -> None:
        self.planner, self.recipe, self.purpose = planner, recipe, planner.purpose
        self.for_litert = recipe.target == "litert"
        specs = layer_specs(recipe, planner.sites.roles, self.purpose != "entry point")
        is_flat = planner.unrolls_all(self.for_litert)
        uneven = frozenset(
            step
            for site in planner.sites.layers.values()
            if is_flat or len({specs[use].structure for use in site.uses}) > 1
            for step in steps_of(site.node)
        )
        equalized = frozenset(name for name, s in specs.items() if s.equalize and not s.skip)
        self.unrolled = uneven  # the scans that are gone, by the values that counted their steps
        variant = planner.variant(equalized, uneven, _to_fold(planner, specs), self.for_litert)
        self.traced, self._gains, self.all_sites, self.folded = variant
        self.roles, self._equalizing = self.all_sites.roles, equalized
        self.specs = layer_specs(recipe, self.roles, is_whole=False) if uneven else specs
        self.specs |= {n: dataclasses.replace(self.specs[n], transform="none") for n in self.folded}

        self.sites: dict[str, Site] = {}  # those that are quantized
        self._skipped: dict[str, str] = {}
        asked: dict[str, Spec] = {}  # the inputs of the layers that pass codes
        has_adapters = self.traced.values.training == "adapters"  # which add floats to a result
        is_shared = self.purpose == "entry point"
        for name, site in self.all_sites.layers.items():
            spec, table = self.spec(name), self.all_sites.tables.get(name)
            rounds_both = spec.products and not spec.skip and spec.activations.mode != "float"
            if site.weight is None and not rounds_both:
                continue
            if reason := self._why_float(site):
                self._skipped[name] = reason
            else:
                self.sites[name] = site
                if not has_adapters and can_pass_codes(
                    site, spec, self.for_litert, table, is_shared
                ):
                    asked[name] = spec.activations
                if self.for_litert and (setting := float_setting(spec, True)):
                    raise ValueError(
                        f"recipe: target: litert has no kernel for layer {name!r} with {setting}"
                    )
        self.tables = {
            name: table
            for name, table in self.all_sites.tables.items()
            if (name in self.sites.keys() - asked.keys() if table.head else not specs[name].skip)
        }
        fuse_all = recipe.fuse_activations == "all"
        given = self.traced.graph, self.traced.values
        self.placement = place(*given, asked, fuse_all, self.for_litert)
        self.graph = with_products(self.traced.graph, self.sites)
        self.spare_nbytes = 0  # of parameters that the recipe by itself would not need

    def spec(self, name: str) -> LayerSpec:
        """Return the settings of a site's first step."""
        return self.specs[next(iter(self.all_sites.layers[name].uses))]

    @functools.cached_property
    def layers(self) -> dict[str, Node]:
        """The sites whose inputs placement rounds, so that calibration observes them."""
        return {name: self.sites[name].node for name in self.placement.layers}

    @functools.cached_property
    def uses(self) -> dict[str, Use]:
        """Each step of each quantized site, by the name that rules match."""
        return {
            name: Use(site, at, self.specs[name], self._on_samples(site, self.specs[name]))
            for site in self.sites.values()
            for name, at in site.uses.items()
        }

    @property
    def reads_samples(self) -> bool:
        return any(use.reads_samples for use in self.uses.values())

    @property
    def is_robust(self) -> bool:
        """Whether some range leaves out padding and outliers."""
        return any(use.spec.is_robust for use in self.uses.values())

    @property
    def has_ranges(self) -> bool:
        """Whether the model's accuracy depends on its calibration data."""
        specs = (use.spec for use in self.uses.values())
        return any(spec.has_static_input or spec.weights.reads_data for spec in specs)

    @functools.cached_property
    def equalized(self) -> frozenset[str]:
        """The layers whose weights equalization has changed."""
        choices = self._equalizing, self.unrolled, frozenset[str](), self.for_litert
        unrotated = self.planner.variant(*choices).sites
        before, after = self.planner.sites.layers, unrotated.layers
        changed = (n for n, s in before.items() if not s.is_nested and s.node != after[n].node)
        return frozenset(changed)

    def bias(self, name: str) -> np.ndarray | None:
        return self.traced.values.constants.get(inputs_of(self.sites[name].node).get("bias", -1))

    def requantize(self, names: frozenset[str]) -> None:
        """Give these layers an input quantizer of their own, whether they need it or not."""
        added = (names & self.layers.keys()) - self.placement.requantized
        self.spare_nbytes += sum(
            QParams(1, dtype=self.placement.layers[n].dtype).nbytes for n in added
        )
        self.placement = dataclasses.replace(self.placement, requantized=names)

    def warn_of_floats(self) -> None:
        values, unasked = self.traced.values, [n for n, w in self._skipped.items() if w != _SKIPPED]
        decided = {
            site.node.output
            for name, table in self.all_sites.tables.items()
            if name in self.tables or self.specs[name].skip
            for site in table.lookups
        }
        decided |= {*self.placement.tables, *self.all_sites.other_lookups}
        explained = explain_floats(self.graph, values, self._skipped)
        diagnose.warn_of_float_weights(explained, values, unasked, decided)
        diagnose.warn_of_multiplied_tables(self.tables, self.graph, values)

    def lowered(
        self, qparams_for: Callable[[int, Spec], QParams], fitted: Mapping[str, Parameters]
    ) -> QModel:
        """Build the model. Plans that differ only in values share one program."""
        values, numerics = self.traced.values.copy(), self.recipe.numerics
        if self.for_litert:
            qparams_for = functools.cache(functools.partial(_with_all_codes, qparams_for))
        graph = insert_quantizers(self.graph, values, self.placement, qparams_for, numerics)
        inputs = {n: qparams_for(*self.placement.input_of(x)) for n, x in self.layers.items()}
        graph = insert_weights(graph, values, self.placement, fitted, inputs)
        gains = tuple((name, values.constant(gain)) for name, gain in self._gains.items())
        float_io, names = FloatIO(values), [name for name in self.sites if name not in self.layers]
        for name in names:
            float_io.add_layer(self.sites[name], fitted[name], self.spec(name), numerics)
        for name, table in self.tables.items():
            float_io.add_table(name, table, fitted[name])
        held, structure = set(values.constants), jax.tree.structure(values.constants)
        key = graph, gains, tuple(float_io.nodes.items()), structure, self.for_litert
        if key not in self.planner.programs:
            dry_run = DryRun(values, dict(self.traced.signature.example), compares_values=False)
            # A model reaches ONNX Runtime in QDQ form, so it rounds as that form does.
            rounding = "onnx-qdq" if numerics == "onnx" else numerics
            graph = integerize(graph, values, dry_run, rounding)
            if self.for_litert:
                graph = with_litert_kernels(graph, values)
            graph = explain_floats(graph, values, self._skipped | dict.fromkeys(names, ""))
            graph = carry_nans(graph, values, [n for n in names if self.spec(n).has_static_input])
            graph = float_io.replace_in(graph)
            self.planner.programs[key] = (
                Program(graph, self.traced.signature, (), gains, tuple(sorted(self.folded))),
                {v: content for v, content in values.constants.items() if v not in held},
            )
        program, added = self.planner.programs[key]
        return QModel(program, values.constants | added)

    def _on_samples(self, site: Site, spec: LayerSpec) -> LayerSpec:
        if site.weight is None:
            return LayerSpec(correct_bias=False, activations=spec.activations)
        corrects = spec.correct_bias and spec.weights.reads_data
        if site.node.layer in self.layers:
            return dataclasses.replace(spec, correct_bias=corrects, activations=Spec(mode="float"))
        # A few huge tokens would decide the mean of all the batches, but pictures have none.
        is_picture = site.node.op == "conv" and not site.is_nested
        return dataclasses.replace(spec, correct_bias=corrects) if is_picture else spec

    def _why_float(self, site: Site) -> str:
        if self.spec(site.node.layer).skip:
            return _SKIPPED
        return "it has no weights" if site.weight is not None and site.weight.size == 0 else ""
