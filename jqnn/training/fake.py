"""Fake quantization of a plan's weights and activations, and its initial state."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jqnn._layers.norm import unfolded
from jqnn._layers.quantizers import scale_shape
from jqnn._layers.tensor import simulated
from jqnn.core.convert import as_real, with_gradient
from jqnn.core.qparams import QParams
from jqnn.core.qtensor import QTensor
from jqnn.graph.ir import Node
from jqnn.graph.passes.rules import group_count
from jqnn.numerics.exact import as_float, pin
from jqnn.ops.products.float_io import CHANGES, Parameters, as_kernel, rescaled
from jqnn.ptq.plan import Plan
from jqnn.spec.specs import Spec
from jqnn.training import weights
from jqnn.training.folding import FoldedAffine
from jqnn.training.layers import (
    LayerOp,
    as_rows,
    at_steps,
    by_row,
    in_float32,
    product,
    rounded,
    window_of,
)
from jqnn.training.simulation import InitialFit
from jqnn.training.tracing.locations import Locations
from jqnn.training.tracing.quantizers import quantizer_names
from jqnn.training.tracing.runner import Observe, Steps

# What calibration has fitted to one weight, with an axis for each of its steps: its
# `weights.WeightState`, the `CHANGES` of its input, and a bias's "correction".
Fitted = dict[str, Array]
_WEIGHT_STATE = ("shares", "bits", "learns", "offset")


class FakeModel:
    """`fitted` and `clips` are where training starts. Layers that share codes share a clip."""

    def __init__(self, initial: InitialFit, locations: Locations, backward: str | None) -> None:
        self.plan = plan = initial.calibration.plan
        self.backward, self.fitted, self.clips = backward, dict[str, Fitted](), dict[str, Array]()
        self.operations = {name: LayerOp.of(plan, name) for name in plan.sites}
        self.owners: dict[str, str] = {}
        self.foldings: dict[str, FoldedAffine] = {}
        first: dict[Any, str] = {}
        for name in dict.fromkeys((*plan.sites, *plan.tables)):
            if (found := initial.fitted[name]).weight is None:
                continue
            value = plan.sites[name].node.operands[1] if name in plan.sites else name
            self.owners[name] = first.setdefault((value, id(found.weight)), name)
            self.fitted[name] = self._fitted(name, found)
            if (site := plan.sites.get(name)) and not site.is_nested and site.node.op != "experts":
                self.foldings[name] = FoldedAffine(
                    plan, name, locations.layers[name].weight_side == 0
                )
        # The layers whose weights the model holds with the inputs' axis last.
        weighted = ((n, site.weight) for n, site in plan.sites.items() if site.weight is not None)
        self.in_rows = {name for name, w in weighted if w.strides[-2] < w.strides[-1]}
        names = quantizer_names(plan)
        self.inputs = {n: names[plan.placement.input_of(node)] for n, node in plan.layers.items()}

    def specs(self, name: str) -> list[Spec]:
        """The spec of a weight at each step of its scans."""
        uses = self.plan.sites[name].uses if name in self.plan.sites else [name]
        return [self.plan.specs[use].weights for use in uses]

    def weight_state(
        self, name: str, clips: Mapping[str, Array], fitted: Mapping[str, Fitted]
    ) -> Fitted:
        owner = self.owners[name]
        own = {key: x for key, x in fitted[owner].items() if key in _WEIGHT_STATE}
        return own | ({"clip": clips[key]} if (key := f"{owner}/weight") in clips else {})

    def converted(
        self, plan: Plan, clips: Mapping[str, Array], fitted: Mapping[str, Fitted]
    ) -> dict[str, Parameters]:
        """The codes and biases for `plan`, which was made from the trained parameters."""

        @functools.cache
        def codes(name: str) -> Any:
            rows, own = _rows(plan, name, fitted[name]), self.weight_state(name, clips, fitted)
            return weights.codes(rows, own, self.specs(name)[0], plan.recipe.numerics)

        found = {}
        for name, own in fitted.items():
            terms = (*_bias_terms(plan, name, own), own.get("correction"))
            given = [np.asarray(term, np.float64) for term in terms if term is not None]
            bias = jnp.asarray(sum(given), jnp.float32) if given else None
            found[name] = Parameters(codes(self.owners[name]), bias, *map(own.get, CHANGES))
        return found

    def _fitted(self, name: str, found: Parameters) -> Fitted:
        plan, specs = self.plan, self.specs(name)
        own = {key: x for key, x in zip(CHANGES, found.changes, strict=True) if x is not None}
        if found.bias is not None and plan.spec(name).correct_bias:
            rest = sum(np.asarray(x, np.float64) for x in _bias_terms(plan, name, own))
            own["correction"] = jnp.asarray(np.asarray(found.bias) - rest, jnp.float32)
        if self.owners[name] == name:
            own |= weights.weight_state(rows := _rows(plan, name, own), found.weight, specs)
            if any(spec.learn for spec in specs):
                shape = scale_shape(rows.shape, specs[0])
                self.clips[f"{name}/weight"] = jnp.zeros(shape, jnp.float32)
        return own


@dataclasses.dataclass(frozen=True)
class FakeQuantizer:
    """The `Simulator` of QAT, for the parameters and the state of one call."""

    model: FakeModel
    leaves: Sequence[Array]
    clips: Mapping[str, Array]
    fitted: Mapping[str, Fitted]
    ends: Mapping[str, Array]  # of each static range
    qparams: Mapping[str, QParams]

    def activation(self, name: str, x: Array) -> Array:
        return simulated(x, self.qparams[name], self.model.plan.recipe.numerics)

    def table(self, name: str, table: Array | None) -> Array:
        assert table is not None
        own = self.fitted[name]
        rows = weights.rescaled_rows(as_float(table).reshape(-1, table.shape[-1]), own, 1)
        return rescaled(self._rounded(name, (), rows, False, None)[0], None, own.get("input_gain"))

    def layer(
        self, name: str, at: Steps, node: Node, inputs: dict[str, Any], observe: Observe
    ) -> Array:
        model, plan = self.model, self.model.plan
        if name not in plan.sites:
            return product(node, inputs)
        own, operation = at_steps(self.fitted.get(name, {}), at), model.operations[name]
        operands, held = dict(inputs), inputs | own
        for operand, format in operation.formats.items():
            x, key = inputs[operand], model.inputs.get(name, f"{name}/{operand}")
            if format is not None or own.keys() & CHANGES:
                x = rescaled(x, *map(own.get, CHANGES))
            if name not in plan.layers:  # or else it was rounded on its way here
                observe(key, at, x)
                x = rounded(x, node, operand, format, at_steps(self.qparams.get(key), at))
            operands[operand] = x
            held |= {f"{operand}_range": self.ends[key][at]} if key in self.ends else {}
        if node.op == "dot":
            y = product(in_float32(node), jax.tree.map(as_float, operands), model.backward)
        else:
            y, held["weight"], held["bias"] = self._weighted(name, at, node, operands)
        y, folding = as_real(y, node.options["dtype"]), model.foldings.get(name)
        # Between codes, the converted model runs another op. This one then only saves time.
        is_exact = operation.rounds_inputs and (name not in plan.layers or model.backward)
        return (
            operation.exact(node, held, y) if is_exact and not (folding and folding.has_gain) else y
        )

    def _weighted(
        self, name: str, at: Steps, node: Node, inputs: dict[str, Any]
    ) -> tuple[Array, QTensor, Array | None]:
        """Its result, its codes, and what it adds beside the model's own bias."""
        model, own, kernel = self.model, at_steps(self.fitted[name], at), as_float(inputs["weight"])
        window, plain = kernel.shape[: window_of(node)], as_rows(kernel, window_of(node))
        rows = weights.rescaled_rows(plain, own, group_count(node))
        folding, passes_codes = model.foldings.get(name), name in model.plan.layers
        has_gain = folding is not None and folding.has_gain
        gain: Any
        gain, bias = (
            folding(self.leaves) if folding and (has_gain or passes_codes) else (None, None)
        )
        added, room = own.get("correction", jnp.zeros(rows.shape[:-1], jnp.float32)), None
        if passes_codes:
            room = bias + added, lax.stop_gradient(self.qparams[model.inputs[name]].scale)
        folded, by_columns = rows * gain[:, None] if has_gain else rows, name not in model.in_rows
        reals, codes = self._rounded(name, at, folded, by_columns, room)
        if room is not None:  # its bias is an integer too
            step = room[1] * codes.qparams.scale
            added = jnp.round(room[0] / step) * step - bias
        if has_gain:
            reals, added = unfolded(reals.T, rows.T, gain).T, unfolded(added, 0 * added, gain)
        if (shift := own.get("input_shift")) is not None:
            added += with_gradient(_of_shift(*lax.stop_gradient((plain, shift))), plain @ shift)

        weight = as_kernel(reals, window).astype(inputs["input"].dtype)
        y = product(in_float32(node), inputs | {"weight": weight}, model.backward)
        if not (passes_codes or own.keys() & {"correction", "input_shift"}):
            return y, codes, None
        return y + by_row(added, y, inputs.get("route")), codes, added

    def _rounded(self, name: str, at: Steps, rows: Array, by_columns: bool, room: Any) -> Any:
        model, numerics = self.model, self.model.plan.recipe.numerics
        own = at_steps(model.weight_state(name, self.clips, self.fitted), at)
        return weights.fake_rounded(rows, own, model.specs(name)[0], numerics, by_columns, room)


def _plain_rows(plan: Plan, name: str) -> np.ndarray:
    if name not in plan.sites:
        table = plan.tables[name].lookups[0].weight
        return table.reshape(-1, table.shape[-1]).astype(np.float32, copy=False)
    site = plan.sites[name]
    return as_rows(site.weight, window_of(site.node)).astype(np.float32, copy=False)


def _rows(plan: Plan, name: str, own: Fitted) -> np.ndarray:
    """A weight at all its steps, as it is rounded."""
    rows = _plain_rows(plan, name)
    if not (changes := {key: np.asarray(own[key]) for key in CHANGES if key in own}):
        return rows
    site = plan.sites[name]
    each = [
        weights.rescaled_rows(rows[at], at_steps(changes, at), group_count(site.node))
        for at in np.ndindex(site.steps)
    ]
    return np.reshape(each, rows.shape)


def _bias_terms(plan: Plan, name: str, own: Fitted) -> list[np.ndarray]:
    """A layer's own bias, and what makes up for the shift of its input."""
    bias = plan.bias(name) if name in plan.sites else None
    terms = [] if bias is None else [bias]
    if "input_shift" in own:
        rows, shift = _plain_rows(plan, name), own["input_shift"]
        each = [_of_shift(rows[at], shift[at]) for at in np.ndindex(shift.shape[:-1])]
        terms.append(np.reshape(each, rows.shape[:-1]))
    return terms


@jax.jit
def _of_shift(rows: Array, shift: Array) -> Array:
    """`rows @ shift`, summed pairwise so that training and conversion find the same last bit."""
    terms = pin(rows * lax.broadcast_to_rank(shift, rows.ndim))
    depth = 1 << (terms.shape[-1] - 1).bit_length()
    terms = jnp.pad(terms, [(0, 0)] * (rows.ndim - 1) + [(0, depth - terms.shape[-1])])
    while depth := depth // 2:
        terms = terms[..., :depth] + terms[..., depth:]
    return terms[..., 0]
