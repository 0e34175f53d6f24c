"""`prepare_qat`, and the pure functions that it gives."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jqnn._util import PathLike, PyTree, Shapes
from jqnn.core import checks
from jqnn.core.qparams import QParams
from jqnn.frontend.trace import retrace
from jqnn.model.qmodel import QModel
from jqnn.ops.products.backward.gradients import checked_backward
from jqnn.ptq.plan import Plan, Planner
from jqnn.spec.recipe import Recipe, as_recipe
from jqnn.spec.specs import Spec
from jqnn.training.distillation import distillation_loss
from jqnn.training.fake import FakeModel, FakeRounding
from jqnn.training.modes import Modes, modes
from jqnn.training.ranges import Ranges, with_ranges
from jqnn.training.simulation import (
    Simulation,
    Start,
    copied,
    require_finite,
    require_like,
    require_static,
    start,
)
from jqnn.training.tracing.quantizers import Quantizers, quantizer_names


def prepare_qat(
    model: Callable[..., Any],
    batches: Iterable[Any],
    recipe: Recipe | PathLike = "w8a8",
    *,
    variables: PyTree = None,
    flags: Mapping[str, tuple[Any, Any]] | None = None,
    seed: int = 0,
    inputs: Callable[[Any], Any] | None = None,
    shapes: Shapes = None,
    constraints: Sequence[str] = (),
    backward: str | None = None,
) -> "QAT":
    """Make `model` trainable with its quantization simulated. `model` itself does not change.

    Training starts from what `quantize_model` makes of the same arguments, with any recipe.

    Args:
        flags: For each argument or attribute that sets the model's mode, its value in evaluation
            and in training, as in `{"phase": ("test", "fit")}`. Usual names such as `train` and
            `deterministic` are found without it.
        seed: Starts the random numbers for dropout, unless the model holds its own.
        backward: "int8" or "fp8" computes the gradients of the quantized layers in that format,
            with stochastic rounding. By default they are float.

    Returns:
        The parameters and the state to start from, with functions to run and convert them.
    """
    recipe, seed = as_recipe(recipe), checks.integer("seed", seed)
    backward, found = checked_backward(backward), modes(model, variables, flags)
    begun = start(found, "weights", recipe, batches, inputs, shapes, constraints)
    return QAT(found, begun, seed, backward)


class QAT:
    """A model in training, as pure functions of `params` and `state`, which start as those here.

    `params["model"]` holds the model's parameters, and `params["clips"]` the logarithm of what
    training has multiplied each range by. `state` holds the model's state, the moving average of
    each activation's extremes, what calibration has fitted, and a random key.
    """

    def __init__(self, model: Modes, begun: Start, seed: int, backward: str | None) -> None:
        self._plan = plan = begun.calibration.plan
        self._ranges = Ranges(begun)
        self._model = dataclasses.replace(model, params=None, state=None)
        self._simulation = Simulation(model, plan, plan.sites)
        self._fake = FakeModel(begun, self._simulation.places, backward)
        original, trained = self._simulation.original(plan), len(jax.tree.leaves(model.params))
        self._quantizers = Quantizers(plan, original, trained)
        leaves = [original.names.values.constants[leaf] for leaf in original.leaves]
        self._teacher = jax.tree.unflatten(jax.tree.structure((model.params, model.state)), leaves)
        self.params = {
            "model": copied(model.params),
            "clips": self._fake.clips | self._ranges.clips,
        }
        self.state = {
            "model": copied(model.state),
            **self._ranges.state,
            "fitted": self._fake.fitted,
            "key": jax.random.key_data(jax.random.key(seed)),
        }
        self._compiled = jax.jit(self._apply, static_argnums=3)

    def apply(
        self, params: Any, state: Any, *args: Any, train: bool = False, **kwargs: Any
    ) -> tuple[Any, Any]:
        """The model's outputs with its quantization simulated, and the new state.

        The model's arguments go by position or by name. With `train`, BatchNorm and dropout are in
        training mode and the ranges follow the data. Without it nothing in `state` changes, and the
        outputs are those of `convert`.
        """
        self._check(params, state)
        leaves = self._simulation.signature.leaves(args, kwargs)
        outputs, changed = self._compiled(params, state, leaves, require_static(train))
        return outputs, {**state, **changed} if train else state

    def distill(
        self,
        params: Any,
        state: Any,
        *args: Any,
        train: bool = True,
        teacher: Any = None,
        kind: str = "auto",
        temperature: Any = None,
        where: Array | None = None,
        **kwargs: Any,
    ) -> tuple[Array, Any]:
        """A loss that draws `apply`'s outputs to those of the float model, and the new state.

        Args:
            teacher: Parameters like `qat.params`, by default the model's own. Pass a large model's
                through `jit` as an argument, or they are compiled in as constants.
            kind: "kl" takes the outputs' last axis for logits, and gives their Kullback-Leibler
                divergence. "mse" gives the squared error, as a share of the outputs' own size.
                "auto" is "kl" for the logits of a language model, and otherwise "mse".
            temperature: Softens the logits. Giving one implies "kl".
            where: Which examples or tokens count. Its shape leads that of the outputs.
        """
        outputs, state = self.apply(params, state, *args, train=train, **kwargs)
        held = self._teacher
        if teacher is not None:
            require_like("teacher", teacher, self.params, "qat.params")
            held = teacher["model"], held[1]
        signature, sites = self._simulation.signature, self._plan.all_sites.layers
        given = signature.arguments.unflatten(signature.leaves(args, kwargs))
        targets, _ = self._model.call(
            *jax.tree.map(jnp.asarray, held), jax.random.key(0), False, *given
        )
        heads = (site for site in sites.values() if site.uses.keys() & self._plan.roles.heads)
        sizes = {site.weight.shape[-1] for site in heads}
        return distillation_loss(outputs, targets, sizes, kind, temperature, where), state

    def convert(self, params: Any, state: Any) -> QModel:
        """The quantized model."""
        self._check(params, state)
        require_finite(params, state)
        model = self._model.evaluated(params["model"], state["model"], "weights")
        plan = Plan(Planner(retrace(model, self._simulation.signature)), self._plan.recipe)
        ends = self._ranges.ends(params["clips"], state)
        names, qparams = quantizer_names(plan), self._ranges.qparams(ends)

        def qparams_for(value: int, spec: Spec) -> QParams:
            own = qparams[names[value, spec]]
            zero_point = np.asarray(own.zero_point).round().astype(int)
            return QParams(own.scale, zero_point, own.dtype, bits=own.bits, narrow=own.narrow)

        fitted = self._fake.converted(plan, params["clips"], state["fitted"])
        return plan.lowered(functools.cache(qparams_for), with_ranges(fitted, plan, ends))

    def _apply(self, params: Any, state: Any, data: list[Any], train: bool) -> tuple[Any, Any]:
        simulation, ranges, held = self._simulation, self._ranges, (params["model"], state["model"])
        key, next_key = jax.random.split(jax.random.wrap_key_data(state["key"]))
        call = self._quantizers.insert(simulation.trace(held, key, data, train))
        call, leaves = simulation.with_layers(call), jax.tree.leaves(held)
        ends = ranges.ends(params["clips"], state)
        rounding = FakeRounding(
            self._fake, leaves, params["clips"], state["fitted"], ends, ranges.qparams(ends)
        )
        seen = ranges.unseen() if train else {}
        outputs, changed, seen = simulation.run(call, [*leaves, key, *data], rounding, seen)
        if not train:
            return outputs, None
        followed = ranges.followed(state["ranges"], seen)
        return outputs, {"model": changed, "ranges": followed, "key": jax.random.key_data(next_key)}

    def _check(self, params: Any, state: Any) -> None:
        require_like("params", params, self.params, "qat.params")
        require_like("state", state, self.state, "qat.state")
