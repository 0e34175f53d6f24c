"""The base class of `QAT` and `LoRA`, which runs one call of the model."""

import abc
import dataclasses
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import jax
import numpy as np
from jax import Array

from jqnn._util import PyTree
from jqnn.core import checks
from jqnn.frontend.trace import retrace
from jqnn.graph import trees
from jqnn.graph.builder import Training
from jqnn.ptq.plan import Plan, Planner
from jqnn.training.modes import Modes
from jqnn.training.ranges import Ranges
from jqnn.training.simulation import InitialFit, Simulation
from jqnn.training.tracing.locations import TracedCall
from jqnn.training.tracing.runner import Simulator


class Prepared(abc.ABC):
    """A model that is prepared for training. It keeps none of the float model's arrays."""

    params: dict[str, Any]
    state: dict[str, Any]
    _name: ClassVar[str]  # what error messages call the object

    def __init__(self, model: Modes, initial: InitialFit, layers: Iterable[str]) -> None:
        plan = initial.calibration.plan
        self._model = dataclasses.replace(model, params=None, state=None)
        self._recipe, self._ranges = plan.recipe, Ranges(initial)
        self._simulation = Simulation(model, plan, layers)
        self._compiled = jax.jit(self._apply, static_argnums=3)

    def apply(
        self, params: PyTree, state: PyTree, *args: Any, train: bool = False, **kwargs: Any
    ) -> tuple[Any, PyTree]:
        """Run the model with its quantization. This is a pure function, for `jit` and `grad`.

        Args:
            params: The trainable parameters, with the structure of `self.params`.
            state: The state, with the structure of `self.state`.
            *args: The model's inputs.
            train: Whether BatchNorm and dropout are in training mode, and static ranges follow the
                data. It must be static under `jit`.
            **kwargs: The model's inputs by name.

        Returns:
            The model's outputs and the new state. Without `train`, the state is unchanged and the
            outputs are those of the converted model, up to rounding. NaN in an input or a weight
            reaches the outputs.
        """
        self._check(params, state)
        leaves = self._simulation.signature.leaves(args, kwargs)
        if checks.is_traced(train):
            raise TypeError(
                "train must be True or False, got a traced value: make it static in jit"
            )
        outputs, changed = self._compiled(params, state, leaves, bool(train))
        return outputs, {**state, **changed} if train else state

    @abc.abstractmethod
    def _trace(
        self, params: PyTree, state: PyTree, key: Array, data: list[Any], train: bool
    ) -> tuple[TracedCall, list[Any], Simulator]:
        """The call with its layers found, the model's leaves, and what computes those layers."""

    def _apply(self, params: PyTree, state: PyTree, data: list[Any], train: bool) -> Any:
        key, next_key = jax.random.split(jax.random.wrap_key_data(state["key"]))
        call, leaves, simulator = self._trace(params, state, key, data, train)
        seen = self._ranges.unseen() if train else {}
        outputs, changed, seen = self._simulation.run(call, [*leaves, key, *data], simulator, seen)
        if not train:
            return outputs, None
        followed = self._ranges.followed(state["ranges"], seen)
        return outputs, {"model": changed, "ranges": followed, "key": jax.random.key_data(next_key)}

    def _plan_for(self, params: PyTree, state: PyTree, training: Training) -> Plan:
        """The recipe's plan for the model with these parameters and this state of its own."""
        model = self._model.evaluated(params, state, training)
        return Plan(Planner(retrace(model, self._simulation.signature)), self._recipe)

    def _check(self, params: PyTree, state: PyTree) -> None:
        require_like("params", params, self.params, f"{self._name}.params")
        require_like("state", state, self.state, f"{self._name}.state")


def copied(tree: Any) -> Any:
    """A training step may donate what it is given, which must leave the model's own arrays."""
    return jax.tree.map(lambda x: x.copy(), tree)


def require_like(name: str, given: Any, own: Mapping[str, Any], like: str) -> None:
    if not isinstance(given, Mapping) or given.keys() != own.keys():
        got = list(given) if isinstance(given, Mapping) else checks.brief(given)
        keys, got = reprlib.repr(list(own)), reprlib.repr(got) if isinstance(got, list) else got
        raise TypeError(f"{name} must be like {like}, with the keys {keys}, got {got}")


def require_finite(params: Any, state: Any) -> None:
    names, leaves = trees.leaf_names((params, state)), jax.tree.leaves((params, state))
    for name, leaf in zip(names, leaves, strict=True):
        if checks.is_float(leaf) and not checks.is_traced(leaf) and not np.isfinite(leaf).all():
            raise ValueError(f"{name[2:]!r} holds NaN or infinity: training has diverged")
